//! Counters, sets, atomic writes, range deletes and many trees.

use futures::{StreamExt, stream};

use super::{EVERYONE, ORDERED, ROUNDS, SPAN, Target};
use crate::{
    data::{Data, keys},
    load::{CALLERS, Load, Numbers},
    report::{Sample, prepared_row, row},
    systems::{
        System::{self, Grpc},
        embedded::Embedded,
        served::{Served, length},
    },
};

const DATA: Data = Data::USUAL;
const ATOMIC_KEYS: u64 = 10;
const TREES: u64 = 1000;

pub async fn run() {
    counters("increments of one counter", 1).await;
    counters("increments of 1,000 counters", 1000).await;
    sets().await;
    atomic_writes().await;
    row("range delete", ROUNDS, ORDERED, delete_half).await;
    row("puts across 1,000 trees", ROUNDS, &[System::Embedded, Grpc], many_trees).await;
}

async fn counters(name: &str, count: u64) {
    prepared_row(
        name,
        ROUNDS,
        EVERYONE,
        Target::empty,
        async |Target { clients, numbers, .. }| {
            let load = Load::start(clients, numbers, None, move |store, n| async move {
                store.increment(&DATA.key(n % count), 1).await;
            });
            let sample = load.run_for(SPAN).await;
            let first = clients[0].increment(&DATA.key(0), 0).await;
            assert_eq!(first as u64, numbers.taken().div_ceil(count));
            sample
        },
    )
    .await;
}

async fn sets() {
    let members = keys() / 10;
    let large_set = async |system| {
        let target = Target::empty(system).await;
        let add = async |n| target.clients[n as usize % CALLERS].add(b"set", &DATA.key(n)).await;
        stream::iter(0..members).for_each_concurrent(1024, add).await;
        Target { numbers: Numbers::from(members), ..target }
    };
    prepared_row("additions to a large set", ROUNDS, EVERYONE, large_set, async |target| {
        let Target { clients, numbers, .. } = target;
        let load = Load::start(clients, numbers, None, |store, n| async move {
            store.add(b"set", &DATA.key(n)).await;
        });
        let sample = load.run_for(SPAN).await;
        assert_eq!(clients[0].members(b"set").await, numbers.taken());
        sample
    })
    .await;
    prepared_row("members of a large set", ROUNDS, EVERYONE, large_set, async |target| {
        Sample::of(members, async { assert_eq!(target.clients[0].members(b"set").await, members) })
            .await
    })
    .await;
}

async fn atomic_writes() {
    prepared_row("atomic writes of 10 keys", ROUNDS, EVERYONE, Target::empty, async |target| {
        let Target { clients, numbers, .. } = target;
        let load = Load::start(clients, numbers, None, |store, n| async move {
            store.atomic(DATA.records(n * ATOMIC_KEYS..(n + 1) * ATOMIC_KEYS)).await;
        });
        let sample = load.run_for(SPAN).await;
        DATA.check(&*clients[0], numbers.taken() * ATOMIC_KEYS).await;
        sample
    })
    .await;
}

async fn delete_half(system: System) -> Sample {
    let (server, count) = (system.alone().await, keys() / 5);
    let store = server.connect().await;
    DATA.load(&*store, count).await;
    let doomed = (0..count).filter(|&n| (b'4'..b'c').contains(&DATA.key(n)[0])).count() as u64;
    let sample =
        Sample::of(doomed, async { assert_eq!(store.delete_range(b"4", b"c").await, doomed) })
            .await;
    assert_eq!(store.count().await, count - doomed);
    sample
}

/// The time includes making the trees.
async fn many_trees(system: System) -> Sample {
    let (numbers, name) = (Numbers::default(), |n: u64| format!("tree {}", n % TREES));
    let (sample, in_first);
    if system == Grpc {
        let site = Served::start(system, false).await;
        let connection = site.connection().await;
        let load = Load::start(
            &vec![connection.clone(); CALLERS],
            &numbers,
            None,
            move |site, n| async move {
                site.tree(name(n)).put(DATA.key(n), DATA.value(n)).await.unwrap();
            },
        );
        sample = load.run_for(SPAN).await;
        in_first = length(connection.tree(name(0)).scan(..).await.unwrap()).await;
    } else {
        let site = Embedded::on_sled(false).await;
        let trees: std::sync::Arc<[_]> = (0..TREES).map(|n| site.tree(&name(n))).collect();
        let load = Load::start(&vec![trees; CALLERS], &numbers, None, |trees, n| async move {
            trees[(n % TREES) as usize].put(DATA.key(n), DATA.value(n)).await.unwrap();
        });
        sample = load.run_for(SPAN).await;
        in_first = length(site.tree(&name(0)).scan(..)).await;
    }
    assert_eq!(in_first, numbers.taken().div_ceil(TREES));
    sample
}
