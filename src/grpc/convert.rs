//! Between the generated messages and the types of trees and replication.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{Stream, stream};
use grainery_replication::{Ack, Hints, Push, ReplicationError, Route, SnapshotRequest, wire};
use grainery_tree::{
    Entry, KeyRange, TreeError, Value, Write,
    model::{Origin, SiteId, Vector},
};

use super::proto::{
    self,
    entry::Content,
    lattice,
    mutation::{Change, Expiry},
};

/// Rounds up, so that a short time to live does not become none.
pub(super) fn millis(span: Duration) -> u64 {
    span.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

pub(super) fn unix_millis(time: SystemTime) -> u64 {
    millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

fn time_at(unix_millis: u64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(unix_millis))
}

pub(super) fn owned(bytes: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(bytes.as_ref())
}

/// Cuts part of a file to fit the 4 MiB messages that most gRPC libraries read.
pub(super) fn pieces(data: Bytes) -> impl Stream<Item = Bytes> {
    stream::iter(data.chunks(3 << 20).map(|piece| data.slice_ref(piece)).collect::<Vec<_>>())
}

pub(super) fn each<A, B: From<A>>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(B::from).collect()
}

impl From<KeyRange> for proto::Range {
    fn from(range: KeyRange) -> Self {
        Self { from: range.start, to: range.end }
    }
}

impl From<proto::Range> for KeyRange {
    fn from(range: proto::Range) -> Self {
        Self { start: range.from, end: range.to }
    }
}

impl From<Entry> for proto::Entry {
    fn from(entry: Entry) -> Self {
        let content = Some(match entry.value {
            Value::Bytes(value) => Content::Value(value),
            Value::Counter(counter) => Content::Counter(counter),
            Value::Member(member) => Content::Member(member),
        });
        Self { key: entry.key, content, expires_at_ms: entry.expires_at.map(unix_millis) }
    }
}

impl proto::Entry {
    /// `None` if it holds a kind of value that this release does not know.
    pub(super) fn into_entry(self) -> Option<Entry> {
        let value = match self.content? {
            Content::Value(value) => Value::Bytes(value),
            Content::Counter(counter) => Value::Counter(counter),
            Content::Member(member) => Value::Member(member),
        };
        Some(Entry { key: self.key, value, expires_at: self.expires_at_ms.and_then(time_at) })
    }
}

/// The change that gives an empty tree this entry.
impl From<Entry> for proto::Mutation {
    fn from(entry: Entry) -> Self {
        let change = Some(match entry.value {
            Value::Bytes(value) => Change::Put(value),
            Value::Counter(counter) => Change::Increment(counter),
            Value::Member(member) => Change::Add(member),
        });
        let expiry = entry.expires_at.map(|time| Expiry::ExpiresAtMs(unix_millis(time)));
        Self { key: entry.key, change, expiry }
    }
}

impl proto::Mutation {
    /// Sets a value.
    pub fn put(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self::of(key, Change::Put(owned(value)))
    }

    /// Deletes a value or a counter.
    pub fn delete(key: impl AsRef<[u8]>) -> Self {
        Self::of(key, Change::Delete(true))
    }

    /// Adds to a counter.
    pub fn increment(key: impl AsRef<[u8]>, by: i64) -> Self {
        Self::of(key, Change::Increment(by))
    }

    /// Adds a member to a set.
    pub fn add(key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Self {
        Self::of(key, Change::Add(owned(member)))
    }

    /// Removes a member from a set.
    pub fn remove(key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Self {
        Self::of(key, Change::Remove(owned(member)))
    }

    /// Makes what it writes expire.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { expiry: Some(Expiry::TtlMs(millis(ttl))), ..self }
    }

    fn of(key: impl AsRef<[u8]>, change: Change) -> Self {
        Self { key: owned(key), change: Some(change), expiry: None }
    }
}

impl TryFrom<proto::Mutation> for Write {
    type Error = TreeError;

    fn try_from(
        proto::Mutation { key, change, expiry }: proto::Mutation,
    ) -> Result<Self, TreeError> {
        let write = match change {
            Some(Change::Put(value)) => Self::put(key, value),
            Some(Change::Delete(true)) => Self::delete(key),
            Some(Change::Increment(by)) => Self::increment(key, by),
            Some(Change::Add(member)) => Self::add(key, member),
            Some(Change::Remove(member)) => Self::remove(key, member),
            Some(Change::Delete(false)) | None => {
                return Err(TreeError::Invalid("a mutation names no change".into()));
            }
        };
        let too_late = || TreeError::Invalid("an expiry is out of range".into());
        Ok(match expiry {
            Some(Expiry::TtlMs(ttl)) => write.ttl(Duration::from_millis(ttl)),
            Some(Expiry::ExpiresAtMs(at)) => write.expires_at(time_at(at).ok_or_else(too_late)?),
            None => write,
        })
    }
}

impl From<Route> for lattice::Route {
    fn from(Route { tree, from, to }: Route) -> Self {
        Self { tree, from, to }
    }
}

impl From<SnapshotRequest> for lattice::MetadataRequest {
    fn from(SnapshotRequest { route, as_of, ranges }: SnapshotRequest) -> Self {
        Self { route: Some(route.into()), as_of: as_of.0, ranges: each(ranges) }
    }
}

impl From<Push> for lattice::PushRequest {
    fn from(push: Push) -> Self {
        Self {
            route: Some(push.route.into()),
            identity: push.identity,
            mode: push.mode.to_string(),
            records: push.records,
            count: push.count,
            vector: marks(&push.vector),
            floor: marks(&push.floor),
            relaying: push.relaying,
            greeting: push.greeting,
        }
    }
}

impl lattice::PushRequest {
    pub(super) fn into_push(self, route: Route) -> Result<Push, ReplicationError> {
        let mode =
            self.mode.parse().map_err(|why| ReplicationError::Malformed(format!("{why}")))?;
        Ok(Push {
            route,
            identity: self.identity,
            mode,
            records: self.records,
            count: self.count,
            vector: vector(self.vector),
            floor: vector(self.floor),
            relaying: self.relaying,
            greeting: self.greeting,
        })
    }
}

impl From<Ack> for lattice::Ack {
    fn from(ack: Ack) -> Self {
        Self {
            vector: marks(&ack.vector),
            peers: ack.peers,
            refusal: ack.refusal.as_ref().map(wire::encode),
            suggested_batch_size: ack.hints.suggested_batch_size,
            pause_for_ms: ack.hints.pause_for_ms,
        }
    }
}

impl TryFrom<lattice::Ack> for Ack {
    type Error = ReplicationError;

    fn try_from(ack: lattice::Ack) -> Result<Self, ReplicationError> {
        let lattice::Ack { suggested_batch_size, pause_for_ms, .. } = ack;
        Ok(Self {
            vector: vector(ack.vector),
            peers: ack.peers,
            refusal: ack.refusal.map(|refusal| wire::decode(&refusal)).transpose()?,
            hints: Hints { suggested_batch_size, pause_for_ms },
        })
    }
}

fn marks(vector: &Vector) -> Vec<lattice::Mark> {
    let mark =
        |(Origin { site, incarnation }, seq)| lattice::Mark { site: site.0, incarnation, seq };
    vector.iter().map(mark).collect()
}

fn vector(marks: Vec<lattice::Mark>) -> Vector {
    let origin =
        |mark: &lattice::Mark| Origin { site: SiteId(mark.site), incarnation: mark.incarnation };
    marks.iter().map(|mark| (origin(mark), mark.seq)).collect()
}
