//! The stores that are timed, behind one interface.

pub mod embedded;
mod postgres;
pub mod process;
pub mod served;
mod valkey;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;

use self::{embedded::Embedded, postgres::Postgres, served::Served, valkey::Valkey};
use crate::data::Record;

pub type Client = Arc<dyn Store>;

/// A write is on disk when it returns. A failed call ends the benchmark.
#[async_trait]
pub trait Store: Send + Sync {
    async fn put(&self, key: &[u8], value: &[u8]);
    async fn get(&self, key: &[u8]) -> Option<Bytes>;
    /// Writes new keys in the quickest way that the store has.
    async fn load(&self, records: Vec<Record>);
    async fn atomic(&self, records: Vec<Record>);
    async fn count(&self) -> u64;
    async fn increment(&self, key: &[u8], by: i64) -> i64;
    async fn add(&self, set: &[u8], member: &[u8]);
    /// Reads all of a set's members, and counts them.
    async fn members(&self, set: &[u8]) -> u64;

    /// Reads keys and values in order, and counts them.
    async fn scan(&self, _from: &[u8], _limit: Option<u64>) -> u64 {
        panic!("this store keeps its keys in no order")
    }

    async fn delete_range(&self, _from: &[u8], _to: &[u8]) -> u64 {
        panic!("this store keeps its keys in no order")
    }
}

#[async_trait(?Send)]
pub trait Server {
    async fn connect(&self) -> Client;
    /// Kills it, starts it again and waits until it answers.
    async fn restart(&mut self);
    /// An empty server that is ready to follow this one.
    async fn standby(&self) -> Box<dyn Replica>;

    /// The most memory that its process has held, in MiB.
    fn peak_memory(&self) -> f64;
}

#[async_trait(?Send)]
pub trait Replica: Server {
    /// Returns once it holds a durable copy of what the primary held.
    async fn seed(&mut self);
    async fn detach(&mut self);
    async fn reattach(&mut self);
}

#[derive(Clone, Copy, PartialEq)]
pub enum System {
    Embedded,
    EmbeddedOnPostgres,
    /// `grainery serve`, with all callers on one connection.
    Grpc,
    GrpcTls,
    GrpcConnections,
    /// As a generated client in another language would call it.
    GrpcUnary,
    CommandLine,
    Valkey,
    ValkeyPipelined,
    Postgres,
    Sled,
}

impl System {
    pub fn is_peer(self) -> bool {
        matches!(self, Self::Valkey | Self::ValkeyPipelined | Self::Postgres | Self::Sled)
    }

    /// How to install its server, if that is not found.
    pub fn missing(self) -> Option<&'static str> {
        match self {
            Self::Valkey | Self::ValkeyPipelined => valkey::program().err(),
            Self::Postgres | Self::EmbeddedOnPostgres => postgres::programs().err(),
            _ => None,
        }
    }

    /// An empty server, which will have no replica.
    pub async fn alone(self) -> Box<dyn Server> {
        self.start(false).await
    }

    pub async fn with_standby(self) -> (Box<dyn Server>, Box<dyn Replica>) {
        let primary = self.start(true).await;
        let standby = primary.standby().await;
        (primary, standby)
    }

    /// A client for each caller.
    pub async fn clients(self, server: &dyn Server, callers: usize) -> Vec<Client> {
        let mut clients = vec![server.connect().await];
        let shares =
            matches!(self, Self::Grpc | Self::GrpcTls | Self::GrpcUnary | Self::ValkeyPipelined);
        while clients.len() < callers {
            clients.push(if shares { clients[0].clone() } else { server.connect().await });
        }
        clients
    }

    async fn start(self, replicated: bool) -> Box<dyn Server> {
        match self {
            Self::Embedded => Box::new(Embedded::on_sled(replicated).await),
            Self::EmbeddedOnPostgres => {
                Box::new(Embedded::on_postgres(Postgres::start(false).await).await)
            }
            Self::Valkey | Self::ValkeyPipelined => Box::new(Valkey::start(self).await),
            Self::Postgres => Box::new(Postgres::start(replicated).await),
            Self::Sled => panic!("bare sled has no server"),
            _ => Box::new(Served::start(self, replicated).await),
        }
    }
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Embedded => "embedded",
            Self::EmbeddedOnPostgres => "embedded, stored in PostgreSQL",
            Self::Grpc => "gRPC",
            Self::GrpcTls => "gRPC with TLS",
            Self::GrpcConnections => "gRPC, a connection for each caller",
            Self::GrpcUnary => "gRPC, an RPC for each call",
            Self::CommandLine => "command line",
            Self::Valkey => "Valkey",
            Self::ValkeyPipelined => "Valkey, pipelined",
            Self::Postgres => "PostgreSQL",
            Self::Sled => "bare sled",
        })
    }
}
