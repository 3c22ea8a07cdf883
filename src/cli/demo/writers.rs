//! Tasks that write throughout the run, each to keys of its own.

use std::collections::BTreeMap;

use bytes::Bytes;
use grainery::tree::{Tree, Write};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::ledger::Ledger;
use crate::cli::{Result, error::Attempt};

const WRITERS: u64 = 4;
const KEYS_EACH: usize = 1000;
const VALUE_BYTES: usize = 100;
/// Keys at both ends of the tree, so that writes land behind the snapshot's scan and ahead of it.
const PREFIXES: [&str; 2] = ["!writer", "~writer"];

/// A key's new value, or `None` to delete it.
type Change = (Bytes, Option<Bytes>);

pub struct Writers {
    tasks: JoinSet<Result<Writer>>,
    stop: CancellationToken,
}

impl Writers {
    /// Returns once each has filled its keys, so that the snapshot holds some that are then deleted.
    pub async fn start(tree: &Tree, ledger: &Ledger) -> Result<Self> {
        let (mut tasks, stop) = (JoinSet::new(), CancellationToken::new());
        for number in 0..WRITERS {
            let mut writer = Writer::new(tree, number, ledger);
            let filling = writer.keys.clone().into_iter().map(|key| (key, Some(writer.value())));
            let filling = filling.collect();
            writer.write(filling).await?;
            tasks.spawn(writer.run(stop.clone()));
        }
        Ok(Self { tasks, stop })
    }

    /// Enters what was acknowledged in the ledger, and gives the number of writes.
    pub async fn stop(mut self, ledger: &mut Ledger) -> Result<u64> {
        self.stop.cancel();
        let mut writes = 0;
        while let Some(writer) = self.tasks.join_next().await {
            let writer = writer.cannot("finish a writer")??;
            writes += writer.writes;
            ledger.extend(writer.acknowledged);
        }
        Ok(writes)
    }
}

struct Writer {
    tree: Tree,
    keys: Vec<Bytes>,
    rng: ChaCha8Rng,
    acknowledged: BTreeMap<Bytes, Bytes>,
    writes: u64,
}

impl Writer {
    fn new(tree: &Tree, number: u64, ledger: &Ledger) -> Self {
        let keys = (0..).map(|n| Bytes::from(format!("{}/{number}/{n}", PREFIXES[n % 2])));
        Self {
            tree: tree.clone(),
            keys: keys.filter(|key| !ledger.has(key)).take(KEYS_EACH).collect(),
            rng: ChaCha8Rng::seed_from_u64(number),
            acknowledged: BTreeMap::new(),
            writes: 0,
        }
    }

    async fn run(mut self, stop: CancellationToken) -> Result<Self> {
        while !stop.is_cancelled() {
            let [key, second, third] = self.three_keys();
            let changes = match self.rng.random_range(0..4) {
                0 => vec![(key, None)],
                1 => vec![(key, None), (second, Some(self.value())), (third, Some(self.value()))],
                _ => vec![(key, Some(self.value()))],
            };
            self.write(changes).await?;
        }
        Ok(self)
    }

    async fn write(&mut self, changes: Vec<Change>) -> Result<()> {
        let as_write = |(key, value): &Change| match value {
            Some(value) => Write::put(key, value),
            None => Write::delete(key),
        };
        match &*changes {
            [(key, Some(value))] => self.tree.put(key, value).await?,
            [(key, None)] => self.tree.delete(key).await?,
            several => self.tree.atomic(several.iter().map(as_write).collect::<Vec<_>>()).await?,
        }
        self.writes += 1;
        for (key, value) in changes {
            match value {
                Some(value) => self.acknowledged.insert(key, value),
                None => self.acknowledged.remove(&key),
            };
        }
        Ok(())
    }

    fn three_keys(&mut self) -> [Bytes; 3] {
        let first = self.rng.random_range(0..KEYS_EACH);
        [0, 1, 2].map(|offset| self.keys[(first + offset) % KEYS_EACH].clone())
    }

    fn value(&mut self) -> Bytes {
        format!("{:0VALUE_BYTES$}", self.rng.random::<u64>()).into()
    }
}
