//! The log's rows in storage, and reading them back.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, OnceLock},
};

use grainery::storage::Batch;
use grainery_model::{Frame, Ledger, Millis, Mode, Records, Vector};
use serde::{Deserialize, Serialize};

use super::{
    changes::Changes,
    fence::MOST_ROWS_PAST_THE_HEAD,
    log::{Bases, Mark},
    overlay::{Stack, StackCache},
    pins::{Lease, SavedPin},
};
use crate::{
    Result,
    leaf::LeafRef,
    pages::PageList,
    shelf::{self, Kind, Shelf},
};

const PART_BYTES: usize = 1 << 20;
const ROWS_PER_READ: u64 = 256;

#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub mode: Mode,
    /// The log goes at least this far.
    pub position: u64,
}

/// What callers have set.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Settings {
    pub aliased: bool,
    pub bootstrapping: bool,
    /// What each peer has acknowledged.
    pub holds: BTreeMap<String, Vector>,
}

/// All that changes seldom.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    pub settings: Settings,
    pub start: Mark,
    pub floor: Vector,
    pub bases: Bases,
    pub checkpoint: u64,
    /// Older checkpoints that readers may still use.
    pub kept: Vec<u64>,
    /// Older checkpoints whose pages are being deleted.
    pub retired: Vec<u64>,
    pub pins: Vec<SavedPin>,
    pub leases: Vec<Lease>,
}

/// The tree at one position of its log. Number 0 is the empty tree, which is not stored.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    pub number: u64,
    pub end: Mark,
    /// The log's marks up to there, which saves reading it at activation.
    #[serde(with = "super::log::compactly")]
    pub marks: Vec<Mark>,
    pub ledger: Ledger,
    pub pages: PageList,
    /// In key order, and apart.
    pub stacks: Vec<Stack>,
    /// Before this moment none of its rows is deleted or expired.
    pub dead_from: Millis,
    #[serde(skip)]
    pub cache: StackCache,
    /// Each page's leaf, once a read has referred to it.
    #[serde(skip)]
    pub leaves: OnceLock<Box<[OnceLock<LeafRef>]>>,
}

/// One row of the log.
pub(super) struct LogRow {
    pub position: u64,
    pub bytes: usize,
    pub frames: Vec<Frame>,
}

impl Shelf {
    pub(super) fn put_checkpoint(&self, batch: &mut Batch, checkpoint: &Checkpoint) {
        let bytes = shelf::note(checkpoint);
        for (part, slice) in (0..).zip(bytes.chunks(PART_BYTES)) {
            batch.put(
                self.key(Kind::Checkpoint, &[checkpoint.number, part]),
                bytes.slice_ref(slice),
            );
        }
    }

    pub(super) async fn checkpoint(
        &self,
        number: u64,
        bases: &Bases,
    ) -> Result<Option<Arc<Checkpoint>>> {
        if number == 0 {
            return Ok(Some(Arc::default()));
        }
        let rows = self.all(Kind::Checkpoint, &[number]).await?;
        let parts: Vec<&[u8]> = rows.iter().map(|(_, row)| &row.value[..]).collect();
        let decode = || self.decode(&parts.concat(), &format!("checkpoint {number}"));
        let mut found: Option<Checkpoint> = (!parts.is_empty()).then(decode).transpose()?;
        if let Some(Checkpoint { ledger, .. }) = &mut found {
            ledger.vector = bases.latest().share(&ledger.vector);
        }
        Ok(found.map(Arc::new))
    }

    /// Where the log ends, given a position that it is known to reach.
    pub(super) async fn last_row(&self, known: u64) -> Result<u64> {
        let (from, to) = (self.key(Kind::Log, &[known + 1]), self.key(Kind::Log, &[u64::MAX]));
        let later = self.store.scan(&from, &to, MOST_ROWS_PAST_THE_HEAD as usize).await?;
        Ok(later.last().map_or(known, |(key, _)| shelf::numbers::<1>(key)[0]))
    }

    /// The rows at these positions, every one of which must be there.
    pub(super) async fn log_rows(
        &self,
        mode: Mode,
        bases: &Bases,
        positions: Range<u64>,
    ) -> Result<Vec<LogRow>> {
        let (from, to) =
            (self.key(Kind::Log, &[positions.start]), self.key(Kind::Log, &[positions.end]));
        let limit = positions.end.saturating_sub(positions.start) as usize;
        let mut found = self.store.scan(&from, &to, limit).await?.into_iter();
        let decode = |position| {
            let what = || format!("log row {position}");
            let row = found.next().filter(|(key, _)| shelf::numbers(key) == [position]);
            let (_, row) = row.ok_or_else(|| self.missing(&what()))?;
            let records = Records::decode_over(&row.value, &bases.at(position))
                .map_err(|error| self.name(error, &what()))?;
            match records.mode == mode {
                true => Ok(LogRow { position, bytes: row.value.len(), frames: records.frames }),
                false => Err(self.damaged(&what(), "it is of another merge mode")),
            }
        };
        positions.map(decode).collect()
    }

    /// Applies the rows after a checkpoint, up to `last`. `each` sees a row once it is applied.
    pub(super) async fn replay(
        &self,
        mode: Mode,
        bases: &Bases,
        checkpoint: &Checkpoint,
        last: u64,
        mut each: impl FnMut(LogRow, &Ledger),
    ) -> Result<(Changes, Ledger)> {
        let (mut changes, mut ledger) = (Changes::new(mode), checkpoint.ledger.clone());
        ledger.vector = bases.latest().share(&ledger.vector);
        for first in (checkpoint.end.position + 1..=last).step_by(ROWS_PER_READ as usize) {
            for row in
                self.log_rows(mode, bases, first..(first + ROWS_PER_READ).min(last + 1)).await?
            {
                for frame in &row.frames {
                    let is_next = ledger.vector.get(frame.origin) == frame.seen.get(frame.origin);
                    let applied = ledger
                        .apply(frame, |op, stamp| changes.record(last, op, stamp, |_, _| false));
                    if !is_next || applied < frame.count {
                        let what = format!("log row {}", row.position);
                        return Err(self.damaged(&what, "it does not follow the row before it"));
                    }
                }
                each(row, &ledger);
            }
            tokio::task::consume_budget().await;
        }
        Ok((changes, ledger))
    }
}
