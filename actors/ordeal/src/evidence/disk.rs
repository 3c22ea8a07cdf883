//! The tap on a site's storage. It reads rows by their documented format as they become durable.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::storage::{Batch, MEMBERSHIP_KEY, Memory, Row, Storage, StorageError};
use grainery_tree::{
    Staged,
    model::{Base, Format, Ledger, Records},
};
use parking_lot::Mutex;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tokio::sync::Notify;

use super::{Evidence, Fact, Place};
use crate::{
    coverage::Path,
    scenario::{SITE_NAMES, Scenario},
};

const ROWS: &[u8] = b"tree/rows/";
const RESTORE_SLOT: [u8; 8] = 1_u64.to_be_bytes();
const NOTE: Format = Format { name: "a row", magic: *b"GN", version: 1 };

/// A delicate moment, at which clients and faults like to strike.
#[derive(Clone, Copy)]
pub(crate) enum Cue {
    Logged,
    Decided,
    Folded,
    Checkpointed,
    Exporting,
    Staged,
    Drained,
    Merged,
}

impl Cue {
    pub const ALL: [Self; 8] = {
        use Cue::*;
        [Logged, Decided, Folded, Checkpointed, Exporting, Staged, Drained, Merged]
    };
}

/// What a site's simulated disk writes on.
pub(crate) struct Platter {
    site: usize,
    scenario: Arc<Scenario>,
    evidence: Evidence,
    rows: Mutex<Memory>,
    cues: [Notify; Cue::ALL.len()],
    splits: AtomicUsize,
    rewinds: AtomicUsize,
    /// By source. Each stream from it holds a clone.
    drains: [Arc<()>; SITE_NAMES.len()],
}

/// A platter's rows at one tick. The default is an empty disk.
#[derive(Default)]
pub(crate) struct Image {
    rows: Memory,
    tick: u64,
}

/// The kinds of a tree's rows that the tap reads or counts, by the letter in their keys.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub(crate) enum Kind {
    State = b'm',
    Log = b'l',
    Checkpoint = b'c',
    Unlisted = b'u',
    Decision = b'd',
    Staging = b's',
    StagedPages = b'p',
    StagedTail = b't',
}

/// A row that a commit has stored. The rest of its key comes after its kind.
struct Stored {
    tree: usize,
    kind: u8,
    rest: Bytes,
    value: Bytes,
}

#[derive(Deserialize, PartialEq)]
enum StagingPhase {
    Filling,
    Installed,
    Finished,
    Discarded,
}

impl Platter {
    pub fn new(site: usize, scenario: Arc<Scenario>, evidence: Evidence) -> Self {
        let (rows, cues, splits, rewinds, drains) = Default::default();
        Self { site, scenario, evidence, rows, cues, splits, rewinds, drains }
    }

    pub async fn wait_for(&self, cue: Cue) {
        self.cues[cue as usize].notified().await;
    }

    pub fn give(&self, cue: Cue) {
        self.cues[cue as usize].notify_waiters();
    }

    /// How many leaves have split so far.
    pub fn splits(&self) -> usize {
        self.splits.load(Relaxed)
    }

    /// How often an image has been put back.
    pub fn rewinds(&self) -> usize {
        self.rewinds.load(Relaxed)
    }

    /// A token to hold while this site drains an export of `source`.
    pub fn drains_from(&self, source: usize) -> Arc<()> {
        self.drains[source].clone()
    }

    pub fn image(&self) -> Image {
        Image { rows: self.rows().fork(), tick: self.evidence.now().tick }
    }

    /// Replaces all but the membership table, which the site's client goes on using.
    pub async fn put_back(&self, image: Image) {
        if let Ok(Some(members)) = self.read(MEMBERSHIP_KEY).await {
            let mut batch = Batch::new(members.etag);
            batch.put(MEMBERSHIP_KEY, members.value);
            image.rows.commit(batch).await.expect("memory takes an unconditional write");
        }
        *self.rows.lock() = image.rows;
        self.rewinds.fetch_add(1, Relaxed);
        for tree in 0..self.scenario.trees.len() {
            self.evidence.saw(self.place(tree), Fact::Rewound { to: image.tick });
        }
    }

    /// The sizes of a tree's rows of one kind.
    pub async fn sizes(&self, tree: usize, kind: Kind) -> Vec<usize> {
        self.sizes_under(self.prefix(tree, kind)).await
    }

    /// Whether a restore whose caller died has left its rows, which stay until the next restore.
    pub async fn has_half_a_restore(&self, tree: usize) -> bool {
        let listings = [self.prefix(tree, Kind::StagedPages), RESTORE_SLOT.to_vec()].concat();
        !self.sizes_under(listings).await.is_empty()
    }

    /// The sizes of a tree's pages.
    pub async fn page_sizes(&self, tree: usize) -> Vec<usize> {
        let hash = grainery_tree::model::SiteId::of(&self.scenario.trees[tree].name).0;
        self.sizes_under([&b"tree/page/"[..], &hash.to_be_bytes()].concat()).await
    }

    async fn sizes_under(&self, prefix: Vec<u8>) -> Vec<usize> {
        let end = [&prefix[..], &[u8::MAX; 32]].concat();
        let rows = self.scan(&prefix, &end, usize::MAX).await.expect("memory can be read");
        rows.iter().map(|(_, row)| row.value.len()).collect()
    }

    fn rows(&self) -> Memory {
        self.rows.lock().clone()
    }

    fn stored(&self, key: &Bytes, value: &Bytes) -> Option<Stored> {
        let key = key.strip_prefix(ROWS).map(|rest| key.slice_ref(rest))?;
        self.scenario.trees.iter().enumerate().find_map(|(tree, plan)| {
            let [0, kind, rest @ ..] = key.strip_prefix(plan.name.as_bytes())? else { return None };
            Some(Stored { tree, kind: *kind, rest: key.slice_ref(rest), value: value.clone() })
        })
    }

    /// The records of a commit were accepted before any merge in it took effect.
    async fn witness(&self, commit: &[Stored]) {
        let all = |kind: Kind| commit.iter().filter(move |row| row.kind == kind as u8);
        for Stored { tree, rest, value, .. } in all(Kind::Log) {
            let records = Records::decode_over(value, &self.base(*tree, rest).await);
            let frames = records.expect("a row of the log can be decoded").frames;
            let (row_bytes, log_bytes) =
                (value.len(), self.sizes(*tree, Kind::Log).await.iter().sum());
            self.evidence.saw(self.place(*tree), Fact::Logged { frames, row_bytes, log_bytes });
        }
        for staging in all(Kind::Staging) {
            self.witness_staging(staging, all(Kind::Checkpoint).next());
        }
        let stacks = |checkpoint: &Stored| field::<Vec<IgnoredAny>>(&checkpoint.value, 5);
        if all(Kind::Checkpoint).any(|checkpoint| !stacks(checkpoint).is_empty()) {
            self.evidence.reached(Path::Overlay);
        }
        if all(Kind::Unlisted).count() > 1 {
            self.splits.fetch_add(1, Relaxed);
        }
        let cues = [
            (Kind::Log, Cue::Logged),
            (Kind::Decision, Cue::Decided),
            (Kind::Unlisted, Cue::Folded),
            (Kind::Checkpoint, Cue::Checkpointed),
        ];
        cues.into_iter()
            .filter(|(kind, _)| all(*kind).count() > 0)
            .for_each(|(_, cue)| self.give(cue));
    }

    /// What the vectors in the log's row at this position are written as differences from.
    async fn base(&self, tree: usize, position: &[u8]) -> Base {
        let state = self.read(&self.prefix(tree, Kind::State)).await.ok().flatten();
        let bases: Vec<(u64, Base)> = field(&state.expect("a log has a state").value, 3);
        let base = bases.into_iter().rfind(|(first, _)| first.to_be_bytes()[..] <= *position);
        base.map(|(_, base)| base).unwrap_or_default()
    }

    fn prefix(&self, tree: usize, kind: Kind) -> Vec<u8> {
        [ROWS, self.scenario.trees[tree].name.as_bytes(), &[0, kind as u8]].concat()
    }

    fn witness_staging(&self, row: &Stored, checkpoint: Option<&Stored>) {
        let Staged { export, rows, complete, .. } = field(&row.value, 0);
        let (place, cut) = (self.place(row.tree), (&export.vector).into());
        let is_restore = *row.rest == RESTORE_SLOT;
        match (field(&row.value, 1), checkpoint) {
            (StagingPhase::Filling, _) => {
                self.evidence.saw(place, Fact::Staged { export: export.id, rows });
                self.give(if complete { Cue::Drained } else { Cue::Staged });
            }
            (StagingPhase::Installed, Some(checkpoint)) if is_restore => {
                let Ledger { vector, hlc, .. } = field(&checkpoint.value, 3);
                self.evidence
                    .saw(place, Fact::Restored { backup: cut, marks: (&vector).into(), hlc });
            }
            (StagingPhase::Installed, Some(_)) if export.ranges.is_empty() => {
                self.evidence.saw(place, Fact::Merged(cut));
                self.give(Cue::Merged);
            }
            _ => {}
        }
    }

    fn place(&self, tree: usize) -> Place {
        Place { site: self.site, tree }
    }
}

/// One field of a row that holds a short MessagePack array.
fn field<T: DeserializeOwned>(row: &[u8], index: usize) -> T {
    let fields = &NOTE.open(row).expect("a tree's row is sealed")[1..];
    let mut fields = rmp_serde::Deserializer::from_read_ref(fields);
    let skipped = (0..index).try_for_each(|_| IgnoredAny::deserialize(&mut fields).map(drop));
    skipped.and_then(|()| T::deserialize(&mut fields)).expect("it has its documented fields")
}

#[async_trait]
impl Storage for Platter {
    async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError> {
        self.rows().read(key).await
    }

    async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError> {
        self.rows().scan(from, to, limit).await
    }

    async fn commit(&self, batch: Batch) -> Result<(), StorageError> {
        let stored =
            batch.writes.iter().filter_map(|(key, value)| self.stored(key, value.as_ref()?));
        let stored: Vec<_> = stored.collect();
        self.rows().commit(batch).await?;
        self.witness(&stored).await;
        Ok(())
    }
}
