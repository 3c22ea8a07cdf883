//! A tree as of one position of its log: a checkpoint's pages, and the changes since.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use grainery::Client;
use grainery_model::{KeyRange, Millis, Mode, Patch};
use parking_lot::RwLock;

use super::{Located, changes::Changes, overlay::Stack, stored::Checkpoint};
use crate::{Result, TreeError, leaf::Leaf, pages::PageRef, shelf::Shelf, snapshot::Piece};

/// What a version takes in a page besides its key and value.
const VERSION_BYTES: usize = 16;
const MEASURED_CHANGES: usize = 16_384;
const LARGE_ROW_BYTES: u64 = 32 << 10;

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

    /// The leaf's page that serves a key.
    pub fn page(&self, key: &[u8]) -> Option<&PageRef> {
        self.checkpoint.pages.get(self.checkpoint.pages.route(key))
    }

    /// Where the checkpoint has the key.
    pub fn locate_stored(&self, client: &Client, key: &[u8]) -> Located {
        let Checkpoint { pages, leaves, .. } = &*self.checkpoint;
        let overlays = self.checkpoint.stack_at(key).map(|stack| stack.candidates(key));
        let index = pages.route(key);
        let page = pages.get(index).map(|page| page.id);
        let leaves = leaves.get_or_init(|| pages.iter().map(|_| OnceLock::new()).collect());
        let leaf =
            page.map(|page| leaves[index].get_or_init(|| client.grain::<Leaf>(page.0)).clone());
        Located { overlays: overlays.unwrap_or_default(), page, leaf, patch: None }
    }

    pub fn locate(&self, client: &Client, key: &[u8]) -> Located {
        let stored = self.locate_stored(client, key);
        let patch = self.changes.read().get(key, self.position);
        Located { patch: patch.map(|patch| patch.onto(&self.checkpoint.ledger.vector)), ..stored }
    }

    /// Before this moment none of its rows is deleted or expired.
    pub fn dead_from(&self) -> Millis {
        self.changes.read().dead_from.min(self.checkpoint.dead_from)
    }

    /// The start of a range, up to where it enters or leaves a stack.
    pub fn unbroken(&self, rest: &KeyRange) -> KeyRange {
        let end = self.checkpoint.stack_from(&rest.start).and_then(|Stack { range, .. }| {
            if range.start <= rest.start { range.end.clone() } else { Some(range.start.clone()) }
        });
        rest.intersect(&KeyRange { start: Bytes::new(), end })
    }

    /// The start of a range: up to the end of its first leaf, or of `patch_bytes` of changes.
    pub async fn piece(&self, shelf: &Shelf, rest: &KeyRange, patch_bytes: usize) -> Result<Piece> {
        let range = self.unbroken(rest);
        let Some(stack) = self.checkpoint.stack_at(&range.start) else {
            return Ok(self.piece_over(&[], &range, patch_bytes));
        };
        match self.checkpoint.overlaid(shelf, stack).await {
            Ok(overlaid) => Ok(self.piece_over(&overlaid, &range, patch_bytes)),
            Err(TreeError::Format(damage)) => Ok(Piece::damaged(range, damage)),
            Err(other) => Err(other),
        }
    }

    fn piece_over(
        &self,
        overlaid: &[(Bytes, Patch)],
        rest: &KeyRange,
        patch_bytes: usize,
    ) -> Piece {
        let (pages, changes) = (&self.checkpoint.pages, self.changes.read());
        let index = pages.route(&rest.start);
        let mut leaf = pages.range(index).intersect(rest);
        // A large value is left alone when keys are added after it.
        let is_one_large_row = |page: &&PageRef| page.rows == 1 && page.bytes >= LARGE_ROW_BYTES;
        if let Some(page) =
            pages.get(index).filter(is_one_large_row).filter(|page| leaf.contains(&page.last))
        {
            leaf.end = KeyRange::single(&page.last).end;
        }
        let older = overlaid[overlaid.partition_point(|(key, _)| *key < leaf.start)..].iter();
        let mut older = older.take_while(|(key, _)| leaf.ends_after(key)).peekable();
        let mut newer = changes.range(&leaf, self.position).peekable();
        let (mut patches, mut bytes, mut end) = (Vec::<(Bytes, Patch)>::new(), 0, leaf.end.clone());
        loop {
            let is_first =
                |(key, _): &&(Bytes, Patch)| newer.peek().is_none_or(|next| *key <= next.0);
            let next = older.next_if(is_first).cloned();
            let Some((key, patch)) = next.or_else(|| newer.next()) else { break };
            if bytes >= patch_bytes && patches.last().is_some_and(|(last, _)| *last != key) {
                end = Some(key);
                break;
            }
            bytes += packed_size(&key, &patch);
            patches.push((key, patch.onto(&self.checkpoint.ledger.vector)));
        }
        let range = KeyRange { start: leaf.start.clone(), end };
        let page = pages.get(index).filter(|page| page.overlaps(&range));
        let overlaid_from =
            if overlaid.is_empty() { Millis::NEVER } else { self.checkpoint.dead_from };
        let patched_from =
            if patches.is_empty() { Millis::NEVER } else { changes.dead_from.min(overlaid_from) };
        Piece {
            page: page.map(|page| page.id),
            is_plain: patches.is_empty() && page.is_some_and(|page| page.is_within(&range)),
            bytes: bytes + page.map_or(0, |page| page.bytes as usize),
            dead_from: page.map_or(patched_from, |page| page.dead_from.min(patched_from)),
            range,
            patches,
            damage: None,
        }
    }

    /// All the pieces of a range, in order.
    pub fn pieces<'a>(
        &'a self,
        shelf: &'a Shelf,
        range: KeyRange,
        patch_bytes: usize,
    ) -> impl Stream<Item = Result<Piece>> + Send {
        stream::try_unfold(Some(range), move |rest: Option<KeyRange>| async move {
            let Some(rest) = rest.filter(|rest| !rest.is_empty()) else { return Ok(None) };
            let piece = self.piece(shelf, &rest, patch_bytes).await?;
            let rest = rest.after(&piece.range);
            Ok(Some((piece, rest)))
        })
    }

    /// The first pieces of a range, to about `stride` bytes.
    pub async fn stride(
        &self,
        shelf: &Shelf,
        range: KeyRange,
        stride: usize,
        leaf_bytes: usize,
    ) -> Result<Vec<Piece>> {
        let mut rest = std::pin::pin!(self.pieces(shelf, range, stride.min(leaf_bytes * 3 / 4)));
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        while bytes < stride
            && let Some(piece) = rest.try_next().await?
        {
            bytes += piece.bytes;
            pieces.push(piece);
        }
        Ok(pieces)
    }

    /// About how many rows and bytes a range holds.
    pub fn measure(&self, range: &KeyRange) -> (u64, u64) {
        let overlays = self.checkpoint.overlays().filter(|page| page.overlaps(range));
        let pages = self.checkpoint.pages.overlapping(range).chain(overlays);
        let changes = self.changes.read();
        // A change among a page's keys is more likely to replace a row than to add one.
        let step = changes.key_count() / MEASURED_CHANGES + 1;
        let added = changes.every(step, range, self.position).filter_map(|(key, patch)| {
            let is_new =
                self.page(&key).is_none_or(|page| !(&page.first..=&page.last).contains(&&key));
            is_new.then(|| (step as u64, (step * packed_size(&key, &patch)) as u64))
        });
        let parts = pages.map(|page| (page.rows, page.bytes)).chain(added);
        parts.fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1))
    }
}

/// About how much the versions that a patch adds take in a page.
pub(super) fn packed_size(key: &[u8], patch: &Patch) -> usize {
    let values = patch.adds().versions().iter().filter_map(|version| version.value.as_ref());
    key.len() + VERSION_BYTES + values.map(Bytes::len).sum::<usize>()
}
