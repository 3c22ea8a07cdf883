//! Trees in the benchmark's own process.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use grainery::{
    Silo,
    grpc::{Keyring, Keyrings, Peers, Secrets, Services},
    replication::Replication,
    storage::{Sled, Storage},
    tree::{Mode, Tree, TreeOptions, Trees, Write},
};
use tempfile::TempDir;
use tokio::net::TcpListener;

use super::{
    Client, Replica, Server, Store,
    postgres::Postgres,
    process::{directory, peak_memory},
    served::{Network, RECORDS, Served, length},
};
use crate::data::Record;

pub struct Embedded {
    silo: Silo,
    network: Network,
    disk: Disk,
}

enum Disk {
    Sled { sled: Arc<Sled>, _directory: TempDir },
    Postgres { _server: Box<Postgres> },
}

impl Embedded {
    pub async fn on_sled(replicated: bool) -> Self {
        let directory = directory();
        let sled = Arc::new(Sled::open(directory.path().join("data")).unwrap());
        Self::start(sled.clone(), Disk::Sled { sled, _directory: directory }, replicated).await
    }

    pub(super) async fn on_postgres(server: Postgres) -> Self {
        let storage = grainery::postgres::Postgres::connect(&server.url(), "bench").await.unwrap();
        Self::start(Arc::new(storage), Disk::Postgres { _server: server.into() }, false).await
    }

    pub fn tree(&self, name: &str) -> Tree {
        Tree::open(&self.silo, name).unwrap()
    }

    async fn start(storage: Arc<dyn Storage>, disk: Disk, replicated: bool) -> Self {
        let (network, silo) = (Network::new(false), Silo::builder().storage(storage));
        let trees = Trees::new("a")
            .tree("sets", TreeOptions::new(Mode::OrSet))
            .tree("counters", TreeOptions::new(Mode::PnCounter));
        if !replicated {
            return Self { silo: trees.install(silo).start().await.unwrap(), network, disk };
        }
        let replication = Keyring::new(network.secret.as_str());
        let secrets = Secrets::new(Keyrings { replication, ..Keyrings::default() }).unwrap();
        let peers = Peers::builder(secrets.clone()).peer("b", network.url(1)).allow_plaintext(true);
        let replication = Replication::builder(trees).peer("b").enrol(RECORDS);
        let replication = replication.transport(peers.build().unwrap()).build().unwrap();
        let silo = replication.install(silo).start().await.unwrap();
        let listener = TcpListener::bind(("127.0.0.1", network.ports[0])).await.unwrap();
        let services = Services::new(&silo, secrets).unwrap().allow_plaintext(true);
        tokio::spawn(services.serve(listener, None).unwrap());
        Self { silo, network, disk }
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.silo.kill();
        if let Disk::Sled { sled, .. } = &self.disk {
            sled.close();
        }
    }
}

#[async_trait(?Send)]
impl Server for Embedded {
    async fn connect(&self) -> Client {
        let [records, sets, counters] = [RECORDS, "sets", "counters"].map(|name| self.tree(name));
        Arc::new(Local { records, sets, counters })
    }

    async fn restart(&mut self) {
        panic!("restarts are timed on a process of their own")
    }

    async fn standby(&self) -> Box<dyn Replica> {
        Box::new(Served::second(&self.network))
    }

    fn peak_memory(&self) -> f64 {
        peak_memory(std::process::id())
    }
}

struct Local {
    records: Tree,
    sets: Tree,
    counters: Tree,
}

#[async_trait]
impl Store for Local {
    async fn put(&self, key: &[u8], value: &[u8]) {
        self.records.put(key, value).await.unwrap();
    }

    async fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.records.get(key).await.unwrap()
    }

    async fn load(&self, records: Vec<Record>) {
        self.records.put_many(records).await.unwrap();
    }

    async fn atomic(&self, records: Vec<Record>) {
        let writes: Vec<_> =
            records.into_iter().map(|(key, value)| Write::put(key, value)).collect();
        self.records.atomic(writes).await.unwrap();
    }

    async fn count(&self) -> u64 {
        self.scan(b"", None).await
    }

    async fn increment(&self, key: &[u8], by: i64) -> i64 {
        self.counters.increment(key, by).await.unwrap()
    }

    async fn add(&self, set: &[u8], member: &[u8]) {
        self.sets.add(set, member).await.unwrap();
    }

    async fn members(&self, set: &[u8]) -> u64 {
        length(self.sets.members(set)).await
    }

    async fn scan(&self, from: &[u8], limit: Option<u64>) -> u64 {
        length(self.records.scan(from..).take(limit.map_or(usize::MAX, |limit| limit as usize)))
            .await
    }

    async fn delete_range(&self, from: &[u8], to: &[u8]) -> u64 {
        self.records.delete_range(from..to).await.unwrap()
    }
}
