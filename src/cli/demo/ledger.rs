//! The demo's own record of what was acknowledged, which shares nothing with the trees.

use std::{collections::BTreeMap, fmt, time::SystemTime};

use bytes::Bytes;
use futures::TryStreamExt;
use grainery::tree::{Entry, Tree, Value, Write};

use crate::cli::{
    Result,
    output::{self, Unit, counted, quoted},
};

const BATCH_BYTES: usize = 2 << 20;

pub struct Ledger(BTreeMap<Bytes, Held>);

struct Held {
    value: Value,
    expires_at: Option<SystemTime>,
}

impl Ledger {
    /// Writes the records to the tree. Where a key repeats, the later record wins.
    pub async fn load(tree: &Tree, records: Vec<Entry>) -> Result<Self> {
        let bar = output::progress("Loading", Unit::Rows, Some(records.len() as u64));
        let mut rest = &*records;
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |record: &&Entry| {
                let has_room = bytes < BATCH_BYTES;
                bytes += size(&record.key, &record.value);
                has_room
            };
            let batch: Vec<_> = rest.iter().take_while(fits).map(as_write).collect();
            rest = &rest[batch.len()..];
            tree.write(batch).await?;
            bar.set_position((records.len() - rest.len()) as u64);
        }
        let held = |Entry { key, value, expires_at }| (key, Held { value, expires_at });
        Ok(Self(records.into_iter().map(held).collect()))
    }

    pub fn extend(&mut self, values: BTreeMap<Bytes, Bytes>) {
        let held = |(key, value)| (key, Held { value: Value::Bytes(value), expires_at: None });
        self.0.extend(values.into_iter().map(held));
    }

    pub fn has(&self, key: &[u8]) -> bool {
        self.0.contains_key(key)
    }

    pub fn keys(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(key, held)| size(key, &held.value)).sum()
    }

    /// Walks the tree and the ledger side by side.
    pub async fn compare(&self, tree: &Tree) -> Result<Comparison> {
        let bar = output::progress("Comparing", Unit::Rows, Some(self.keys()));
        let (mut scan, mut expected) = (tree.scan(..), self.0.iter().peekable());
        let mut found = Comparison::default();
        loop {
            let entry = scan.try_next().await?;
            let is_skipped =
                |(key, _): &(&Bytes, _)| entry.as_ref().is_none_or(|it| **key < it.key);
            while let Some((key, held)) = expected.next_if(is_skipped) {
                if held.expires_at.is_none_or(|time| time > output::now()) {
                    found.differs(key, "is missing");
                }
            }
            let Some(entry) = entry else { return Ok(found) };
            match expected.next_if(|(key, _)| **key == entry.key) {
                None => found.differs(&entry.key, "should not be there"),
                Some((_, held)) if held.value != entry.value => {
                    found.differs(&entry.key, "has another value");
                }
                Some((_, held)) if held.expires_at != entry.expires_at => {
                    found.differs(&entry.key, "expires at another time");
                }
                Some(_) => found.same += 1,
            }
            bar.inc(1);
        }
    }
}

fn size(key: &[u8], value: &Value) -> usize {
    1 + key.len() + value.bytes().map_or(0, Bytes::len)
}

fn as_write(record: &Entry) -> Write {
    let write = Write::put(&record.key, record.value.bytes().map_or(&[][..], |bytes| bytes));
    record.expires_at.into_iter().fold(write, Write::expires_at)
}

#[derive(Default)]
pub struct Comparison {
    same: u64,
    different: u64,
    first: Option<String>,
}

impl Comparison {
    pub fn matches(&self) -> bool {
        self.different == 0
    }

    fn differs(&mut self, key: &[u8], how: &str) {
        self.different += 1;
        self.first.get_or_insert_with(|| format!("{} {how}", quoted(key)));
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.first {
            None => {
                write!(f, "all {} keys, loaded or written since, are as acknowledged", self.same)
            }
            Some(first) => write!(f, "{} wrong, and first {first}", counted(self.different, "key")),
        }
    }
}
