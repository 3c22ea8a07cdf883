//! What is timed.

pub mod features;
pub mod operations;
pub mod reads;
pub mod replication;
pub mod writes;
pub mod ycsb;

use std::time::Duration;

use crate::{
    data::Data,
    load::{CALLERS, Numbers},
    systems::{Client, Server, System},
};

const ROUNDS: usize = 3;
const SPAN: Duration = Duration::from_secs(1);

/// Each with the way of connecting that suits it best.
const EVERYONE: &[System] =
    &[System::Embedded, System::Grpc, System::ValkeyPipelined, System::Postgres];
const ORDERED: &[System] = &[System::Embedded, System::Grpc, System::Postgres];

/// A server with its callers' clients.
struct Target {
    clients: Vec<Client>,
    /// They go on from the last record that was loaded.
    numbers: Numbers,
    _server: Box<dyn Server>,
}

impl Target {
    async fn empty(system: System) -> Self {
        Self::loaded(system, Data::USUAL, 0).await
    }

    async fn loaded(system: System, data: Data, count: u64) -> Self {
        let server = system.alone().await;
        let clients = system.clients(&*server, CALLERS).await;
        data.load(&*clients[0], count).await;
        Self { clients, numbers: Numbers::from(count), _server: server }
    }
}
