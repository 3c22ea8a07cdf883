//! The mixes of YCSB's core workloads, on records of 1,000 bytes.

use super::{EVERYONE, ORDERED, ROUNDS, SPAN, Target};
use crate::{
    data::{Data, keys, scramble, skewed},
    load::{Load, Numbers},
    report::prepared_row,
    systems::Client,
};

const DATA: Data = Data::of_size(1000);
const LONGEST_SCAN: u64 = 100;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Read,
    ReadLatest,
    Update,
    Insert,
    Scan,
    ReadModifyWrite,
}

pub async fn run() {
    use Operation::*;

    for (name, percent, first, second) in [
        ("YCSB A, half updates", 50, Read, Update),
        ("YCSB B, mostly reads", 95, Read, Update),
        ("YCSB C, only reads", 100, Read, Read),
        ("YCSB D, latest reads", 95, ReadLatest, Insert),
        ("YCSB E, short scans", 95, Scan, Insert),
        ("YCSB F, read-modify-write", 50, Read, ReadModifyWrite),
    ] {
        let (systems, loaded) = (if first == Scan { ORDERED } else { EVERYONE }, keys() / 10);
        let prepare =
            async |system| (Target::loaded(system, DATA, loaded).await, Numbers::default());
        prepared_row(name, ROUNDS, systems, prepare, async |(target, calls)| {
            let records = target.numbers.clone();
            let load = Load::start(&target.clients, calls, None, move |store, n| {
                let operation = if scramble(n) % 100 < percent { first } else { second };
                operation.run(store, n, loaded, records.clone())
            });
            let sample = load.run_for(SPAN).await;
            assert_eq!(target.clients[0].count().await, target.numbers.taken());
            sample
        })
        .await;
    }
}

impl Operation {
    /// A record holds the value of its number, or of the next.
    async fn run(self, store: Client, call: u64, loaded: u64, records: Numbers) {
        let n = match self {
            Self::Insert => records.take(),
            Self::ReadLatest => records.taken() - 1 - skewed(call, loaded),
            _ => skewed(call, loaded),
        };
        let (key, values) = (DATA.key(n), [DATA.value(n), DATA.value(n + 1)]);
        let read = async {
            let found = store.get(&key).await?;
            Some(values.iter().position(|value| *value == found).expect("a value that was written"))
        };
        match self {
            Self::Read => assert!(read.await.is_some()),
            // The newest may still be on their way.
            Self::ReadLatest => assert!(read.await.is_some() || n >= loaded),
            Self::Update | Self::Insert => store.put(&key, values[call as usize % 2]).await,
            Self::ReadModifyWrite => store.put(&key, values[1 - read.await.unwrap()]).await,
            Self::Scan => {
                let limit = 1 + call % LONGEST_SCAN;
                let found = store.scan(&key, Some(limit)).await;
                let is_near_the_end = key.starts_with(b"f");
                assert!(found == limit || (is_near_the_end && found > 0));
            }
        }
    }
}
