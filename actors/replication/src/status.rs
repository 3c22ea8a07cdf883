//! What an operator sees.

use std::{fmt, time::SystemTime};

use bytes::Bytes;
use grainery_tree::{
    Staged, Stats,
    model::{Origin, SiteId, Vector},
};
use serde::{Deserialize, Serialize};

use crate::{Hints, ReplicationError};

/// One tree's replication, as one site sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TreeStatus {
    /// The tree's logical name.
    pub tree: String,
    /// Its vector, size and log.
    pub stats: Stats,
    /// Its running or last bootstrap.
    pub bootstrap: BootstrapStatus,
    /// Shipping to each peer.
    pub peers: Vec<PeerStatus>,
    /// Records that this site was sent and cannot apply.
    pub dead_letters: Vec<DeadLetter>,
}

impl TreeStatus {
    /// Whether each peer, when last heard from, held exactly what this site holds now, and nothing
    /// is wrong or under way.
    pub fn is_converged(&self) -> bool {
        let agrees = |peer: &PeerStatus| {
            peer.last_ack.is_some() && peer.problem.is_none() && peer.acked == self.stats.vector
        };
        self.dead_letters.is_empty()
            && !self.bootstrap.phase.is_running()
            && !self.stats.bootstrapping
            && self.peers.iter().all(agrees)
    }
}

/// Shipping to one peer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerStatus {
    /// The peer's id.
    pub site: String,
    /// The cursor: what the peer has acknowledged.
    pub acked: Vector,
    /// How many of this site's records the peer has not acknowledged.
    pub lag: u64,
    /// How many records the peer was last known to have that this site lacks.
    pub behind: u64,
    /// Batches awaiting their acks.
    pub in_flight: usize,
    /// How many may be.
    pub window: usize,
    /// The most records in the next batch.
    pub batch_size: usize,
    /// The hints in force.
    pub hints: Hints,
    /// Whether other sites' records are being sent too.
    pub relaying: bool,
    /// When the peer last answered this activation of the shipper.
    pub last_ack: Option<SystemTime>,
    /// Why shipping is not getting through.
    pub problem: Option<ReplicationError>,
}

impl PeerStatus {
    pub(crate) fn compare_with(&mut self, local: &Vector) {
        // What the peer wrote itself is no lag, unless it has turned out to have lost it.
        let mut held = self.acked.clone();
        if !self.relaying {
            held.join(&local.only(SiteId::of(&self.site)));
        }
        self.lag = local.ahead_of(&held);
        self.behind = self.acked.ahead_of(local);
    }
}

/// A record that a receiver cannot apply. Its origin's later records wait behind it, and it stays
/// listed until it is applied, a re-seed covers it, or its sender loses it or is removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The site that sent it.
    pub from: String,
    /// Who wrote it.
    pub origin: Origin,
    /// Its sequence number.
    pub seq: u64,
    /// Its key, unless the fault lies with all of its origin's records.
    pub key: Option<Bytes>,
    /// Why it cannot be applied.
    pub reason: String,
}

impl fmt::Display for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "record {} of {} from site `{}`", self.seq, self.origin, self.from)?;
        if let Some(key) = &self.key {
            write!(f, ", for the key `{}`,", key.escape_ascii())?;
        }
        write!(f, " cannot be applied: {}", self.reason)
    }
}

/// Where a tree's bootstrap stands. One that succeeds passes through the first five in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// None has ever been started.
    #[default]
    Idle,
    /// The source is opening an export.
    RequestingSnapshot,
    /// Chunks are being fetched and staged.
    ApplyingSnapshot,
    /// The staged snapshot is being merged into the tree.
    IncrementalHandoff,
    /// It has finished, and pushes keep the tree current.
    LiveIncremental,
    /// It gave up, and changed nothing.
    Failed,
}

impl Phase {
    /// Whether a bootstrap is under way.
    pub fn is_running(self) -> bool {
        matches!(self, Self::RequestingSnapshot | Self::ApplyingSnapshot | Self::IncrementalHandoff)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A tree's running or last bootstrap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BootstrapStatus {
    /// Where it stands.
    pub phase: Phase,
    /// The site that it reads from, while it runs.
    pub source: Option<String>,
    /// Why it was started.
    pub cause: Option<Cause>,
    /// How much has been staged.
    pub progress: Progress,
    /// How often it has retried after a transient fault.
    pub retries: u32,
    /// How many rows had been staged when the drain was last resumed from its cursor.
    pub resumed_at_row: Option<u64>,
    /// Why it failed, or last retried.
    pub last_error: Option<ReplicationError>,
}

/// How much of a snapshot has been staged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Rows staged.
    pub rows: u64,
    /// Bytes staged.
    pub bytes: u64,
    /// The source's estimate of its rows, or 0 before the export is open.
    pub expected_rows: u64,
    /// Its estimate of their bytes.
    pub expected_bytes: u64,
}

impl From<&Staged> for Progress {
    fn from(staged: &Staged) -> Self {
        Self {
            rows: staged.rows,
            bytes: staged.bytes,
            expected_rows: staged.export.rows,
            expected_bytes: staged.export.bytes,
        }
    }
}

/// Why, when and from where a bootstrap was started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The site that it reads from.
    pub source: String,
    /// What started it.
    pub reason: Reason,
    /// When.
    pub at: SystemTime,
}

/// What starts a bootstrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// An operator asked for it.
    Operator,
    /// The tree is new here, and a peer's snapshot is the quicker or only way to fill it.
    NewSite,
    /// A peer's log no longer holds records that this site lacks.
    FellOff,
    /// A commit arrived for a transaction whose prepared rows this site had given up.
    LostPrepares,
    /// An operator asked for some key ranges to be mended.
    Repair,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.reason {
            Reason::Operator => "an operator asked for a snapshot of",
            Reason::NewSite => "the tree was new here, so it took a snapshot of",
            Reason::FellOff => "this site fell off the log of",
            Reason::LostPrepares => "this site lacked the rows of a transaction sent by",
            Reason::Repair => "an operator asked for a repair from",
        };
        write!(f, "{what} site `{}`", self.source)
    }
}
