//! Point reads and scans of a full tree.

use tempfile::TempDir;

use super::{ROUNDS, SPAN, Target};
use crate::{
    data::{Data, keys, scramble},
    load::{CALLERS, Load, Numbers},
    report::{Sample, prepared_row},
    systems::{
        Client,
        System::{self, Embedded, Grpc, Postgres, Sled, Valkey, ValkeyPipelined},
        process::directory,
    },
};

const USUAL: Data = Data::USUAL;

pub async fn run() {
    point_reads("point reads in process", &[Embedded, Sled], USUAL, 2).await;
    point_reads(
        "point reads from a server",
        &[Grpc, ValkeyPipelined, Valkey, Postgres],
        USUAL,
        CALLERS,
    )
    .await;
    point_reads(
        "point reads with a 200 B shared prefix",
        &[Embedded, Sled],
        Data { prefix_bytes: 200, ..USUAL },
        2,
    )
    .await;
    for (name, systems) in
        [("full scan in process", [Embedded, Sled]), ("full scan from a server", [Grpc, Postgres])]
    {
        let prepare = async |system| Full::load(system, USUAL).await;
        prepared_row(name, ROUNDS, &systems, prepare, async |full| {
            Sample::of(keys(), async { assert_eq!(full.readers(1)[0].scan().await, keys()) }).await
        })
        .await;
    }
}

async fn point_reads(name: &str, systems: &[System], data: Data, callers: usize) {
    let prepare = async |system| (Full::load(system, data).await, Numbers::default());
    let count = keys();
    prepared_row(name, ROUNDS, systems, prepare, async |(full, numbers)| {
        let load =
            Load::start(&full.readers(callers), numbers, None, move |reader, n| async move {
                let n = scramble(n) % count;
                assert!(reader.holds(&data.key(n), data.value(n)).await, "record {n} is wrong");
            });
        load.run_for(SPAN).await
    })
    .await;
}

enum Full {
    Store(Target),
    /// A row for each key, with sled's default settings.
    Sled {
        db: sled::Db,
        _directory: TempDir,
    },
}

impl Full {
    async fn load(system: System, data: Data) -> Self {
        if system != Sled {
            return Self::Store(Target::loaded(system, data, keys()).await);
        }
        let directory = directory();
        let db = sled::open(&directory).unwrap();
        for n in 0..keys() {
            db.insert(data.key(n), data.value(n)).unwrap();
        }
        db.flush().unwrap();
        Self::Sled { db, _directory: directory }
    }

    fn readers(&self, callers: usize) -> Vec<Reader> {
        let reader = |caller: usize| match self {
            Self::Store(target) => Reader::Store(target.clients[caller].clone()),
            Self::Sled { db, .. } => Reader::Sled(sled::Tree::clone(db)),
        };
        (0..callers).map(reader).collect()
    }
}

#[derive(Clone)]
enum Reader {
    Store(Client),
    Sled(sled::Tree),
}

impl Reader {
    async fn holds(&self, key: &[u8], value: &[u8]) -> bool {
        match self {
            Self::Store(store) => store.get(key).await.as_deref() == Some(value),
            Self::Sled(db) => db.get(key).unwrap().as_deref() == Some(value),
        }
    }

    async fn scan(&self) -> u64 {
        match self {
            Self::Store(store) => store.scan(b"", None).await,
            Self::Sled(db) => db.iter().filter(Result::is_ok).count() as u64,
        }
    }
}
