//! What callers and the log say to each other.

use std::time::Duration;

use bytes::Bytes;
use grainery_model::{Hlc, KeyRange, Millis, Mode, Origin, Patch, Stop, Vector};
use serde::{Deserialize, Serialize};

use crate::{leaf::LeafRef, pages::PageId};

/// The pressure on a tree's log, as [`GateOptions`](crate::GateOptions) defines it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WalState {
    /// It keeps up.
    #[default]
    Healthy,
    /// It takes every write, but senders should slow down.
    Throttled,
    /// Writes wait at the gate, and fail if that takes too long.
    Saturated,
}

/// A tree on one site. Only durable writes are counted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// What its values are.
    pub mode: Mode,
    /// The records that it has applied.
    pub vector: Vector,
    /// The records that its log can no longer supply.
    pub floor: Vector,
    /// Who its next write will be from.
    pub origin: Origin,
    /// Whether reads are refused until a first bootstrap ends.
    pub bootstrapping: bool,
    /// How many leaves it has.
    pub leaves: usize,
    /// How many pages of newer rows lie on top of those, until they are folded in.
    pub overlays: usize,
    /// The rows in both, dead and replaced ones included. Writes since the last checkpoint are not.
    pub rows: u64,
    /// The size of their pages.
    pub leaf_bytes: u64,
    /// The size of the log.
    pub wal_bytes: u64,
    /// The pressure on the log.
    pub wal_state: WalState,
    /// Bytes of writes that wait for the gate or for their commit.
    pub queued_bytes: usize,
    /// About how much memory the writes since the last checkpoint take.
    pub unfolded_bytes: usize,
    /// How many transactions have prepared and not ended.
    pub transactions: usize,
    /// How many exports are open.
    pub exports: usize,
}

/// Asks the log for records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogQuery {
    /// The records that are not wanted.
    pub after: Vector,
    /// Whether other sites' records are wanted too.
    pub relay: bool,
    /// The most records to return.
    pub max_records: usize,
    /// The most bytes to return, except that one record always fits.
    pub max_bytes: usize,
    /// How long to wait if there is none. The log waits for 20 seconds at most.
    pub wait: Duration,
}

/// The answer to a [`LogQuery`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogBatch {
    /// The records, for [`Replica::apply`](crate::Replica::apply). Empty if there are none.
    pub records: Bytes,
    /// How many there are.
    pub count: usize,
    /// The query's vector, raised to cover them.
    pub through: Vector,
    /// The records that the tree has applied.
    pub vector: Vector,
    /// The records that its log can no longer supply.
    pub floor: Vector,
    /// Whether some of those were asked for.
    pub fell_off: bool,
}

/// What came of applying a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applied {
    /// The records that the tree now holds durably.
    pub vector: Vector,
    /// How many of the batch's were new.
    pub applied: u64,
    /// How many it had already.
    pub duplicates: u64,
    /// Why it did not take the rest.
    pub stop: Option<Stop>,
    /// The pressure on the log.
    pub wal_state: WalState,
}

/// Asks for an export. The default is the whole tree as it is now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportRequest {
    /// The peer that it seeds, for whom the log is then kept.
    pub peer: Option<String>,
    /// Versions stamped later are left out, unless this is [`Hlc::ZERO`].
    pub as_of: Hlc,
    /// The keys that it is limited to, if there are any ranges.
    pub ranges: Vec<KeyRange>,
}

/// Where a key's row is: in the first of these pages that has it, with this change on top.
#[derive(Serialize, Deserialize)]
pub(crate) struct Located {
    pub overlays: Vec<PageId>,
    pub page: Option<PageId>,
    /// That page's leaf, which saves a caller on the same silo from looking it up.
    #[serde(skip)]
    pub leaf: Option<LeafRef>,
    pub patch: Option<Patch>,
}

/// An increment of a counter, or with no amount its deletion.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Count {
    pub key: Bytes,
    pub amount: Option<i64>,
    pub expires: Millis,
}
