//! How often the rare paths are reached. A search that never takes a path says nothing about it.

use std::{collections::BTreeMap, fmt, ops::AddAssign};

use grainery_runtime::{observe::Event, storage::StorageError};
use grainery_sim::{Entry, What};

macro_rules! paths {
    ($($path:ident: $words:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Path {
            $($path,)*
        }

        const PATHS: &[(Path, &str)] = &[$((Path::$path, $words),)*];
    };
}

paths! {
    Bootstrap: "a snapshot is merged into a tree",
    MergeOverUnsentWrites: "a merge meets writes that its source lacks",
    DrainResumed: "a drain resumes from its cursor",
    MutualBootstrap: "two sites drain each other at once",
    SplitDuringExport: "a leaf splits during an export",
    PreparesExported: "an export carries an open transaction",
    TailExported: "an export carries a tail of the log",
    ExportGone: "an export lapses in mid-drain",
    PushDuringBootstrap: "a push meets a bootstrap",
    Repair: "a range is repaired",
    BackupRead: "a backup is taken and read",
    Restore: "a backup is restored over a tree in use",
    Relay: "a site relays another's records",
    BatchOutOfOrder: "a batch is refused as out of order",
    DeadLetter: "a record is listed as a dead letter",
    FlowHint: "an ack asks its sender to slow down",
    Reap: "a dead key is reaped",
    LeavesMerged: "small leaves merge",
    Overlay: "a checkpoint leaves overlays on the leaves",
    TransactionTimedOut: "a commit comes after its transaction's abort",
    CommitForgotten: "a site that has lost a commit aborts its transaction",
    UnknownWriteMade: "a write of unknown fate was made",
    RecordsLostWithDisk: "a disk is lost or rewound with records on it",
    OwnRecordsReturned: "a site gets back its own lost records",
    StaleWriterFenced: "storage refuses a stale writer",
    SiloEvicted: "a silo finds itself declared dead",
}

/// For each rare path, how many seeds reached it.
#[derive(Clone, Debug, Default)]
pub struct Coverage(BTreeMap<Path, u64>);

impl Coverage {
    /// The paths that no seed reached, in words.
    pub fn missed(&self) -> Vec<&'static str> {
        PATHS.iter().filter(|(path, _)| !self.0.contains_key(path)).map(|path| path.1).collect()
    }

    /// Notes a path of one seed.
    pub(crate) fn count(&mut self, path: Path) {
        self.0.insert(path, 1);
    }

    /// Notes more paths of the same seed.
    pub(crate) fn include(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }

    /// Notes the path that an entry of one seed's trace shows, if any.
    pub(crate) fn follow(&mut self, entry: &Entry) {
        match &entry.what {
            What::Runtime(Event::Evicted) => self.count(Path::SiloEvicted),
            What::Runtime(Event::TurnEnded { method: "absorb", .. }) => {
                self.count(Path::LeavesMerged)
            }
            What::Runtime(Event::Wrote { result: Err(StorageError::Conflict(_)), .. }) => {
                self.count(Path::StaleWriterFenced);
            }
            _ => {}
        }
    }
}

impl AddAssign<&Self> for Coverage {
    fn add_assign(&mut self, other: &Self) {
        other.0.iter().for_each(|(path, seeds)| *self.0.entry(*path).or_default() += seeds);
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seeds = |path| self.0.get(path).copied().unwrap_or(0);
        PATHS.iter().try_for_each(|(path, words)| writeln!(f, "{:>8}  {words}", seeds(path)))
    }
}
