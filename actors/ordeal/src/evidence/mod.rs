//! What was seen in a run, at the clients, on the disks and on the links. Nothing here judges it.

mod disk;
mod wire;

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use grainery_tree::{
    ExportId, Mode, TreeError,
    model::{Frame, Hlc, Millis, Origin, Vector},
};
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use self::{
    disk::{Cue, Image, Kind, Platter},
    wire::Wiretap,
};
use crate::coverage::{Coverage, Path};

/// One site's copy of one tree, by their numbers in the scenario.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub site: usize,
    pub tree: usize,
}

/// A point in the run. No two share a tick, so ticks order even what happens in one millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment {
    pub tick: u64,
    /// The true time.
    pub time: Millis,
}

/// What holds one value: a key, or one member of a set.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cell {
    pub key: Bytes,
    /// Empty unless the tree holds sets.
    pub member: Bytes,
}

/// What a write does to a cell.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verb {
    /// Stores a value that no other write stores, or adds a member with an empty one.
    Put(Bytes),
    /// Adds an amount that no other write adds.
    Increment(i64),
    /// Deletes a value or a counter.
    Delete,
    /// Removes a member, or reaps a dead cell.
    Remove,
}

/// What a cell was read to hold.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Shown {
    Value(Bytes),
    Count(i64),
}

/// A write as its client meant it.
#[derive(Clone, Debug)]
pub(crate) struct Intent {
    pub cell: Cell,
    pub verb: Verb,
    pub ttl: Option<Duration>,
}

/// What a client was told of its write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    Acknowledged,
    Refused,
    Unknown,
}

/// How many records of each origin a site holds. The checkers keep their own, so as not to rest on
/// the arithmetic of [`Vector`].
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Marks(pub BTreeMap<Origin, u64>);

#[derive(Debug)]
pub(crate) struct Sighting {
    pub place: Place,
    pub began: Moment,
    pub ended: Moment,
    pub fact: Fact,
}

#[derive(Debug)]
pub(crate) enum Fact {
    /// A client wrote. `count` is what a lone increment returned.
    Wrote { intents: Vec<Intent>, is_atomic: bool, fate: Fate, count: Option<i64> },
    /// A client deleted whatever these cells held, and may have been told how many keys that was.
    Cleared { cells: Vec<Cell>, fate: Fate, keys: Option<u64> },
    /// A client read these cells in one call, on a node whose clock may be off by `skew`.
    Read { asked: Vec<Cell>, found: Vec<(Cell, Shown)>, skew: Duration },
    /// A client got this error.
    Failed(TreeError),
    /// A comparison with a peer that held the same records found a difference.
    Differed { peer: usize },
    /// The site said that it holds these records: in an ack, or to a client.
    Claimed(Marks),
    /// The site's status gave this as its cursor for a peer.
    Cursor { peer: usize, marks: Marks },
    /// The site sent a batch, which made `in_flight` of them.
    Pushed { records: Vec<Frame>, in_flight: usize },
    /// A row of the log became durable, which made the log this large.
    Logged { frames: Vec<Frame>, row_bytes: usize, log_bytes: usize },
    /// This much of an export became durable in the staging area.
    Staged { export: ExportId, rows: u64 },
    /// A snapshot that was cut at these marks was merged into the tree.
    Merged(Marks),
    /// A backup that was cut at `backup` replaced the tree's rows, which left it with these marks.
    Restored { backup: Marks, marks: Marks, hlc: Hlc },
    /// The site's changes since its last checkpoint took this much memory.
    Weighed { unfolded_bytes: usize },
    /// The disk went back to how it was at this tick.
    Rewound { to: u64 },
    /// The site had a second activation forced on it, and so may serve stale reads.
    Forked,
}

/// Collects sightings from every part of a run.
#[derive(Clone)]
pub(crate) struct Evidence(Arc<Mutex<File>>);

struct File {
    epoch: SystemTime,
    began: Instant,
    ticks: u64,
    sightings: Vec<Sighting>,
    coverage: Coverage,
}

impl Evidence {
    /// `now` is the true time.
    pub fn new(now: SystemTime) -> Self {
        let (sightings, coverage) = Default::default();
        let file = File { epoch: now, began: Instant::now(), ticks: 0, sightings, coverage };
        Self(Arc::new(file.into()))
    }

    pub fn now(&self) -> Moment {
        let mut file = self.0.lock();
        file.ticks += 1;
        Moment { tick: file.ticks, time: (file.epoch + file.began.elapsed()).into() }
    }

    /// Files something that took no time.
    pub fn saw(&self, place: Place, fact: Fact) {
        self.saw_since(self.now(), place, fact);
    }

    /// Files something that has just ended.
    pub fn saw_since(&self, began: Moment, place: Place, fact: Fact) {
        let ended = self.now();
        self.0.lock().sightings.push(Sighting { place, began, ended, fact });
    }

    pub fn reached(&self, path: Path) {
        self.0.lock().coverage.count(path);
    }

    /// The sightings, in the order in which they ended, and the paths reached.
    pub fn take(&self) -> (Vec<Sighting>, Coverage) {
        let mut file = self.0.lock();
        (std::mem::take(&mut file.sightings), std::mem::take(&mut file.coverage))
    }
}

impl Verb {
    /// The verb that empties a cell.
    pub fn erasing(mode: Mode) -> Self {
        if mode == Mode::OrSet { Self::Remove } else { Self::Delete }
    }

    /// Whether only one write of the run has it.
    pub fn is_unique(&self) -> bool {
        matches!(self, Self::Increment(_)) || matches!(self, Self::Put(value) if !value.is_empty())
    }
}

impl Marks {
    pub fn of(&self, origin: Origin) -> u64 {
        self.0.get(&origin).copied().unwrap_or(0)
    }

    pub fn include(&self, other: &Self) -> bool {
        other.0.iter().all(|(origin, count)| self.of(*origin) >= *count)
    }

    pub fn add(&mut self, other: &Self) {
        for (origin, count) in &other.0 {
            self.0.insert(*origin, self.of(*origin).max(*count));
        }
    }
}

impl From<&Vector> for Marks {
    fn from(vector: &Vector) -> Self {
        Self(vector.iter().collect())
    }
}

impl fmt::Debug for Marks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(origin, seq)| Dot(*origin, *seq))).finish()
    }
}

/// Names a record by its origin and its number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Dot(pub Origin, pub u64);

impl fmt::Debug for Dot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Origin { site, incarnation }, seq) = *self;
        let mut names = crate::scenario::SITE_NAMES.into_iter();
        let name = names.find(|name| grainery_tree::model::SiteId::of(name) == site);
        write!(f, "{}.{:04x}#{seq}", name.unwrap_or("?"), incarnation as u16)
    }
}

impl fmt::Display for Sighting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at ticks {}..{} on {:?}", self.began.tick, self.ended.tick, self.place)
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "site {}, tree {}", crate::scenario::SITE_NAMES[self.site], self.tree)
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.key.escape_ascii())?;
        match self.member.is_empty() {
            true => Ok(()),
            false => write!(f, "/`{}`", self.member.escape_ascii()),
        }
    }
}
