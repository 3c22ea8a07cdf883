//! Durable writes to one site.

use std::time::Duration;

use super::{EVERYONE, ROUNDS, SPAN, Target};
use crate::{
    data::{Data, keys, skewed},
    load::{CALLERS, Load},
    report::{Sample, prepared_row, row},
    systems::System::{self, *},
};

pub async fn run() {
    let usual = Data::USUAL;
    puts("puts from 64 connections", &[GrpcConnections, Valkey, Postgres], usual, CALLERS).await;
    let shared = [Embedded, Grpc, GrpcTls, GrpcUnary, ValkeyPipelined, Valkey];
    puts("puts from 64 callers", &shared, usual, CALLERS).await;
    puts("puts from one caller", &[Embedded, Grpc, Valkey, Postgres], usual, 1).await;
    puts("puts of 10 B values", EVERYONE, Data::of_size(10), CALLERS).await;
    puts("puts of 1 MB values", &[Embedded, Grpc, Valkey, Postgres], Data::of_size(1_000_000), 8)
        .await;
    puts("puts with a 200 B shared prefix", EVERYONE, Data { prefix_bytes: 200, ..usual }, CALLERS)
        .await;
    puts("puts on the PostgreSQL provider", &[EmbeddedOnPostgres, Postgres], usual, CALLERS).await;
    skewed_puts().await;

    // Long enough to pay for its checkpoints.
    row("sustained puts into a full tree", 1, &[Embedded, Grpc, ValkeyPipelined], async |system| {
        let Target { clients, numbers, .. } = &Target::loaded(system, usual, keys()).await;
        let sample =
            Load::of_puts(clients, numbers, None, usual).run_for(Duration::from_secs(8)).await;
        usual.check(&*clients[0], numbers.taken()).await;
        sample
    })
    .await;

    row("bulk load", ROUNDS, &[Embedded, Grpc, Valkey, Postgres], async |system| {
        let server = system.alone().await;
        let store = server.connect().await;
        let sample = Sample::of(keys(), usual.load(&*store, keys())).await;
        usual.check(&*store, keys()).await;
        sample
    })
    .await;
}

async fn puts(name: &str, systems: &[System], data: Data, callers: usize) {
    prepared_row(
        name,
        ROUNDS,
        systems,
        Target::empty,
        async |Target { clients, numbers, .. }| {
            let sample =
                Load::of_puts(&clients[..callers], numbers, None, data).run_for(SPAN).await;
            data.check(&*clients[0], numbers.taken()).await;
            sample
        },
    )
    .await;
}

async fn skewed_puts() {
    let (data, count) = (Data::USUAL, keys() / 10);
    prepared_row("puts to skewed keys", ROUNDS, EVERYONE, Target::empty, async |target| {
        let Target { clients, numbers, .. } = target;
        let load = Load::start(clients, numbers, None, move |store, n| async move {
            let n = skewed(n, count);
            store.put(&data.key(n), data.value(n)).await;
        });
        let sample = load.run_for(SPAN).await;
        let written =
            std::collections::BTreeSet::from_iter((0..numbers.taken()).map(|n| skewed(n, count)));
        assert_eq!(clients[0].count().await, written.len() as u64);
        sample
    })
    .await;
}
