//! A tree as of one position of its log: a checkpoint's pages, and the changes since.

use std::sync::Arc;

use bytes::Bytes;
use grainery_model::{KeyRange, Millis, Mode, Patch};
use parking_lot::RwLock;

use super::{Located, changes::Changes, stored::Checkpoint};
use crate::{pages::PageRef, snapshot::Piece};

/// What a version takes in a page besides its key and value.
const VERSION_BYTES: usize = 16;

#[derive(Clone)]
pub(super) struct View {
    pub checkpoint: Arc<Checkpoint>,
    pub changes: Arc<RwLock<Changes>>,
    pub position: u64,
}

impl View {
    pub fn new(checkpoint: Arc<Checkpoint>, changes: Changes, position: u64) -> Self {
        Self { checkpoint, changes: Arc::new(RwLock::new(changes)), position }
    }

    /// The checkpoint alone.
    pub fn bare(checkpoint: Arc<Checkpoint>, mode: Mode) -> Self {
        Self::new(checkpoint, Changes::new(mode), 0)
    }

    /// The page that serves a key.
    pub fn page(&self, key: &[u8]) -> Option<&PageRef> {
        self.checkpoint.pages.get(self.checkpoint.pages.route(key))
    }

    pub fn locate(&self, key: Bytes) -> Located {
        let page = self.page(&key).map(|page| page.id);
        Located { page, patch: self.changes.read().get(key, self.position) }
    }

    /// Before this moment none of its rows is deleted or expired.
    pub fn dead_from(&self) -> Millis {
        self.changes.read().dead_from.min(self.checkpoint.pages.dead_from.unwrap_or(Millis::NEVER))
    }

    /// The start of a range: up to the end of its first leaf, or of `patch_bytes` of changes.
    pub fn piece(&self, rest: &KeyRange, patch_bytes: usize) -> Piece {
        let (pages, changes) = (&self.checkpoint.pages, self.changes.read());
        let index = pages.route(&rest.start);
        let mut range = pages.range(index).intersect(rest);
        let (mut patches, mut bytes, mut cut) = (Vec::new(), 0, None);
        for (key, patch) in changes.range(&range, self.position) {
            if bytes >= patch_bytes.max(1) {
                cut = Some(key.clone());
                break;
            }
            bytes += key.len() + packed_size(&patch);
            patches.push((key.clone(), patch));
        }
        range.end = cut.or(range.end);
        let page = pages.get(index).filter(|page| page.overlaps(&range));
        let patched_from = if patches.is_empty() { Millis::NEVER } else { changes.dead_from };
        Piece {
            page: page.map(|page| page.id),
            is_plain: patches.is_empty() && page.is_some_and(|page| page.is_within(&range)),
            bytes: bytes + page.map_or(0, |page| page.bytes as usize),
            dead_from: page.map_or(patched_from, |page| page.dead_from.min(patched_from)),
            range,
            patches,
        }
    }

    /// All the pieces of a range, in order.
    pub fn pieces(
        &self,
        range: KeyRange,
        patch_bytes: usize,
    ) -> impl Iterator<Item = Piece> + use<> {
        let (view, mut rest) = (self.clone(), Some(range));
        std::iter::from_fn(move || {
            let range = rest.take().filter(|rest| !rest.is_empty())?;
            let piece = view.piece(&range, patch_bytes);
            rest = range.after(&piece.range);
            Some(piece)
        })
    }

    /// The first pieces of a range, to about `stride` bytes.
    pub fn stride(&self, range: KeyRange, stride: usize, leaf_bytes: usize) -> Vec<Piece> {
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        for piece in self.pieces(range, stride.min(leaf_bytes * 3 / 4)) {
            bytes += piece.bytes;
            pieces.push(piece);
            if bytes >= stride {
                break;
            }
        }
        pieces
    }

    /// About how many rows and bytes a range holds.
    pub fn measure(&self, range: &KeyRange) -> (u64, u64) {
        let pages = self.checkpoint.pages.overlapping(range).map(|page| (page.rows, page.bytes));
        let changes = self.changes.read();
        // A change among a page's keys is more likely to replace a row than to add one.
        let added = changes.range(range, self.position).filter_map(|(key, patch)| {
            let is_new =
                self.page(key).is_none_or(|page| !(&page.first..=&page.last).contains(&key));
            is_new.then(|| (1, (key.len() + packed_size(&patch)) as u64))
        });
        pages.chain(added).fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1))
    }
}

fn packed_size(patch: &Patch) -> usize {
    let values = patch.adds().versions().iter().filter_map(|version| version.value.as_ref());
    VERSION_BYTES + values.map(Bytes::len).sum::<usize>()
}
