//! Users' writes, and how they get to the log.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use grainery_model::{Action, Millis, Mode, Op, Ops, Record, TxId, member_key};
use serde::{Deserialize, Serialize};

use crate::{
    Result, TreeError,
    limits::{self, MAX_KEY_BYTES, MAX_VALUE_BYTES},
    link::{Link, Retry},
    wal::Count,
};

/// The most that one call hands to the log, so that bulk writers take turns with others.
const PART_BYTES: usize = 256 << 10;
/// What a write costs besides its key and value.
const WRITE_OVERHEAD: usize = 8;

/// One change to one key, for [`Tree::write`](crate::Tree::write) and
/// [`Tree::atomic`](crate::Tree::atomic).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write<K = Bytes, V = Bytes> {
    key: K,
    verb: Verb<V>,
    expiry: Expiry,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verb<V> {
    Put(V),
    Delete,
    Increment(i64),
    Add(V),
    Remove(V),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Expiry {
    Never,
    After(Duration),
    At(SystemTime),
}

fn owned(bytes: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(bytes.as_ref())
}

impl Write {
    /// Stores a value.
    pub fn put(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self::new(owned(key), Verb::Put(owned(value)))
    }

    /// Deletes a value or a counter.
    pub fn delete(key: impl AsRef<[u8]>) -> Self {
        Self::new(owned(key), Verb::Delete)
    }

    /// Adds to a counter.
    pub fn increment(key: impl AsRef<[u8]>, amount: i64) -> Self {
        Self::new(owned(key), Verb::Increment(amount))
    }

    /// Adds a member to a set.
    pub fn add(key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Self {
        Self::new(owned(key), Verb::Add(owned(member)))
    }

    /// Removes a member from a set.
    pub fn remove(key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Self {
        Self::new(owned(key), Verb::Remove(owned(member)))
    }
}

impl<K: AsRef<[u8]>, V: AsRef<[u8]>> Write<K, V> {
    pub(crate) fn new(key: K, verb: Verb<V>) -> Self {
        Self { key, verb, expiry: Expiry::Never }
    }

    /// Makes the value, member or counter expire this long after it is written.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { expiry: Expiry::After(ttl), ..self }
    }

    /// Makes the value, member or counter expire at this time.
    pub fn expires_at(self, time: SystemTime) -> Self {
        Self { expiry: Expiry::At(time), ..self }
    }

    /// Checks it against the limits and the tree's mode, and returns its size.
    fn check(&self, link: &Link) -> Result<usize> {
        let key = self.key.as_ref().len();
        limits::within("a key's size in bytes", key, MAX_KEY_BYTES)?;
        let (mode, what, size, limit) = match &self.verb {
            Verb::Put(value) => {
                (Mode::Lww, "a value's size in bytes", value.as_ref().len(), MAX_VALUE_BYTES)
            }
            Verb::Add(member) | Verb::Remove(member) => {
                (Mode::OrSet, "a member's size in bytes", member.as_ref().len(), MAX_KEY_BYTES)
            }
            Verb::Increment(_) => return link.require(Mode::PnCounter).map(|()| key),
            Verb::Delete if link.mode() != Mode::OrSet => return Ok(key),
            Verb::Delete => {
                let advice = "a set cannot be deleted in a batch; remove members, or call `delete`";
                return Err(TreeError::Invalid(advice.into()));
            }
        };
        link.require(mode)?;
        limits::within(what, size, limit).map(|()| key + size)
    }
}

/// How writes become records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Shape {
    /// A record for each.
    Each,
    /// One record for all.
    Together,
    /// One prepare for all.
    Prepare(TxId),
}

/// Operations for one call to the log.
#[derive(Default)]
pub(crate) struct Packed {
    body: Vec<u8>,
    ops: u64,
    scratch: Vec<u8>,
}

impl Packed {
    pub fn push(&mut self, shape: Shape, op: &Op<impl AsRef<[u8]>>) {
        self.body.reserve(op.size() + 3 * WRITE_OVERHEAD);
        self.ops += 1;
        if shape != Shape::Each {
            return op.write(&mut self.body);
        }
        self.scratch.clear();
        self.scratch.reserve(op.size() + 2 * WRITE_OVERHEAD);
        op.write(&mut self.scratch);
        Record::Write(Ops(&self.scratch)).write(&mut self.body);
    }

    /// The records, and how many there are.
    pub fn into_records(self, shape: Shape) -> (Bytes, u64) {
        match shape {
            Shape::Each => (self.body.into(), self.ops),
            Shape::Together => single(Record::Write(Ops(&self.body))),
            Shape::Prepare(tx) => single(Record::Prepare(tx, Ops(&self.body))),
        }
    }
}

/// One record as the body of a frame, and its count.
pub(crate) fn single(record: Record<'_>) -> (Bytes, u64) {
    let mut body = Vec::with_capacity(record.ops().0.len() + 32);
    record.write(&mut body);
    (body.into(), 1)
}

/// What one call hands to the log. Counters' operations are worked out there, from their rows.
#[derive(Default)]
pub(crate) struct Part {
    packed: Packed,
    counts: Vec<Count>,
    bytes: usize,
}

/// Writes that have been checked, and cut into parts.
pub(crate) struct Plan {
    pub parts: Vec<Part>,
    pub writes: usize,
    pub bytes: usize,
}

impl Plan {
    /// Stops at the first write that is refused, or that `allow` refuses the totals after.
    pub fn new<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        link: &Link,
        shape: Shape,
        writes: impl IntoIterator<Item = Write<K, V>>,
        allow: impl Fn(&Self) -> Result<()>,
    ) -> Result<Self> {
        let part_bytes = PART_BYTES.min(link.options.wal_max_bytes as usize / 4);
        let (mut plan, mut now) = (Self { parts: Vec::new(), writes: 0, bytes: 0 }, None);
        for write in writes {
            let size = write.check(link)?;
            (plan.writes, plan.bytes) = (plan.writes + 1, plan.bytes + size);
            allow(&plan)?;
            let expires = match write.expiry {
                Expiry::Never => Millis::NEVER,
                Expiry::After(ttl) => now.get_or_insert_with(|| link.now()).after(ttl),
                Expiry::At(time) => time.into(),
            };
            let fits = plan.parts.pop_if(|part| part.bytes + size <= part_bytes);
            let mut part = fits.unwrap_or_default();
            part.bytes += size + WRITE_OVERHEAD;
            part.push(link.mode(), shape, &write, expires);
            plan.parts.push(part);
        }
        Ok(plan)
    }

    /// Sends the parts in order. Returns the value of the last counter written.
    pub async fn send(self, link: &Arc<Link>, shape: Shape) -> Result<i64> {
        // Giving up halfway through a batch would be worse than waiting.
        let retry = if self.parts.len() > 1 { Retry::Stubbornly } else { Retry::Afresh };
        let mut value = 0;
        for part in self.parts {
            value = part.send(link, shape, retry).await?;
        }
        Ok(value)
    }
}

impl Part {
    fn push(
        &mut self,
        mode: Mode,
        shape: Shape,
        write: &Write<impl AsRef<[u8]>, impl AsRef<[u8]>>,
        expires: Millis,
    ) {
        let key = write.key.as_ref();
        let mut push = |key: &[u8], action: Action<&[u8]>, expires| {
            self.packed.push(shape, &Op { key, action, expires });
        };
        match &write.verb {
            Verb::Put(value) => push(key, Action::Put(value.as_ref()), expires),
            Verb::Add(member) => push(&member_key(key, member.as_ref()), Action::Put(&[]), expires),
            Verb::Remove(member) => {
                push(&member_key(key, member.as_ref()), Action::Remove, Millis::NEVER)
            }
            Verb::Delete if mode == Mode::Lww => push(key, Action::Delete, Millis::NEVER),
            Verb::Delete => {
                self.counts.push(Count { key: owned(key), amount: None, expires: Millis::NEVER })
            }
            Verb::Increment(by) => {
                self.counts.push(Count { key: owned(key), amount: Some(*by), expires })
            }
        }
    }

    /// Whether it deletes a counter, which has to see the counter as it is at that very moment.
    pub fn clears_a_counter(&self) -> bool {
        self.counts.iter().any(|count| count.amount.is_none())
    }

    pub async fn send(self, link: &Arc<Link>, shape: Shape, retry: Retry) -> Result<i64> {
        if !self.counts.is_empty() {
            return Box::pin(link.run(retry, |link| count(link, shape, &self.counts))).await;
        }
        let (body, records) = &self.packed.into_records(shape);
        let append = |link: Arc<Link>| async move {
            link.wal
                .append(link.mode(), shape, body.clone(), *records)
                .await
                .map_err(TreeError::of_write)
        };
        link.run(retry, append).await.map(|()| 0)
    }
}

/// Fetches the counters' stored rows, for the log to bring up to date as it takes the writes.
async fn count(link: Arc<Link>, shape: Shape, counts: &[Count]) -> Result<i64> {
    let keys: Vec<_> = counts.iter().map(|count| count.key.clone()).collect();
    let (checkpoint, rows) = link.stored_rows(keys).await?;
    let counts = counts.iter().cloned().zip(rows).collect();
    link.wal.count(checkpoint, shape, counts).await.map_err(TreeError::of_write)
}
