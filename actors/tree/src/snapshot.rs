//! Reading a tree as it was at one position of its log, piece by piece.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use grainery_model::{FormatError, KeyRange, Millis, Mode, Page, Patch, Rows, Vector};
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    leaf::Leaf,
    link::{Link, Retry},
    pages::PageId,
};

/// A checkpoint's pages and the log up to a position. Both are durable, so a snapshot outlives
/// the activation that took it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub checkpoint: u64,
    pub position: u64,
    /// Names the reader, whose calls keep the snapshot alive.
    pub pin: u64,
}

/// A range of stored keys within one leaf, and the changes to it that the page lacks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub range: KeyRange,
    pub page: Option<PageId>,
    /// Whether the piece is exactly that page.
    pub is_plain: bool,
    /// About how many bytes its rows take.
    pub bytes: usize,
    /// Before this moment none of its rows is deleted or expired.
    pub dead_from: Millis,
    pub patches: Vec<(Bytes, Patch)>,
    /// Why its rows cannot be known: an overlay on its range could not be read.
    pub damage: Option<FormatError>,
}

impl Piece {
    pub fn damaged(range: KeyRange, damage: FormatError) -> Self {
        let (patches, dead_from, damage) = (Vec::new(), Millis::NEVER, Some(damage));
        Self { range, page: None, is_plain: false, bytes: 1, dead_from, patches, damage }
    }

    pub fn check(&self) -> Result<()> {
        self.damage.clone().map_or(Ok(()), |damage| Err(damage.into()))
    }

    /// The piece's rows, followed by any that the page has after its range.
    pub fn into_rows(self, mode: Mode, page: Option<Page>) -> (Rows, KeyRange) {
        (Rows::new(mode, page, self.patches).starting_at(&self.range.start), self.range)
    }
}

/// A snapshot that has just been taken.
#[derive(Serialize, Deserialize)]
pub(crate) struct Opened {
    pub snapshot: Snapshot,
    pub vector: Vector,
    /// Before this moment none of the tree's rows is deleted or expired.
    pub dead_from: Millis,
    pub pieces: Vec<Piece>,
}

/// Walks the pieces of a range. It asks for few at first, since many scans are short.
pub(crate) struct Walk {
    pub link: Arc<Link>,
    snapshot: Snapshot,
    /// The keys that no piece has been fetched for.
    rest: Option<KeyRange>,
    fetched: VecDeque<Piece>,
    stride: usize,
    longest_stride: usize,
    owns_pin: bool,
}

impl Walk {
    pub const FIRST_STRIDE: usize = 16 << 10;
    const LONGEST_STRIDE: usize = 2 << 20;

    /// Takes a snapshot of a range of stored keys. Its pieces come with the walk.
    pub async fn open(link: &Arc<Link>, range: KeyRange) -> Result<(Self, Opened)> {
        let range = &range;
        let open = |link: Arc<Link>| async move {
            link.wal.open_snapshot(range.clone()).await.map(|opened| (link.clone(), opened))
        };
        let (link, mut opened) = link.run(Retry::Faults, open).await?;
        let mut walk = Self::of(link, opened.snapshot, range.clone());
        walk.owns_pin = true;
        walk.take(std::mem::take(&mut opened.pieces));
        Ok((walk, opened))
    }

    /// Walks a snapshot that something else keeps alive.
    pub fn of(link: Arc<Link>, snapshot: Snapshot, range: KeyRange) -> Self {
        let (rest, fetched) = (Some(range), VecDeque::new());
        Self {
            link,
            snapshot,
            rest,
            fetched,
            stride: Self::FIRST_STRIDE,
            longest_stride: Self::LONGEST_STRIDE,
            owns_pin: false,
        }
    }

    /// Fetches about this much at a time, so that no piece is much larger.
    pub fn stride_by(&mut self, bytes: usize) {
        let bytes = bytes.clamp(1, Self::LONGEST_STRIDE);
        (self.stride, self.longest_stride) = (bytes, bytes);
    }

    /// About how many rows a range of the snapshot holds.
    pub async fn rows_in(&self, range: &KeyRange) -> Result<u64> {
        let (wal, snapshot) = (&self.link.wal, self.snapshot);
        Retry::Faults.run(|| async move { Ok(wal.rows_in(snapshot, range.clone()).await?) }).await
    }

    /// Moves to another range of the same snapshot.
    pub fn seek(&mut self, range: KeyRange) {
        (self.rest, self.fetched) = (Some(range), VecDeque::new());
    }

    pub async fn next(&mut self) -> Result<Option<Piece>> {
        if self.fetched.is_empty()
            && let Some(rest) = self.rest.as_ref().filter(|rest| !rest.is_empty())
        {
            self.stride = self.longest_stride.min(self.stride * 4);
            let (wal, snapshot, stride) = (&self.link.wal, self.snapshot, self.stride);
            let fetch = || async move { Ok(wal.pieces(snapshot, rest.clone(), stride).await?) };
            let pieces = Retry::Faults.run(fetch).await?;
            self.take(pieces);
        }
        Ok(self.fetched.pop_front())
    }

    /// The piece's page, from its leaf's memory.
    pub async fn cached_page(&self, piece: &Piece) -> Result<Option<Page>> {
        piece.check()?;
        let Some(id) = piece.page else { return Ok(None) };
        let leaf = &self.link.client.grain::<Leaf>(id.0);
        self.read(id, || async move { Ok(leaf.page().await?) }).await
    }

    /// The piece's page, from storage: a pass over a whole tree should not evict the hot leaves.
    pub async fn stored_page(&self, piece: &Piece) -> Result<Option<Page>> {
        piece.check()?;
        let Some(id) = piece.page else { return Ok(None) };
        tokio::task::consume_budget().await;
        self.read(id, || self.link.shelf.read_page(id)).await
    }

    async fn read<F: Future<Output = Result<Page>>>(
        &self,
        id: PageId,
        attempt: impl FnMut() -> F,
    ) -> Result<Option<Page>> {
        match Retry::Faults.run(attempt).await {
            Ok(page) => Ok(Some(page)),
            Err(error) => Err(self.link.explain(id, error).await),
        }
    }

    fn take(&mut self, pieces: Vec<Piece>) {
        self.rest =
            self.rest.take().zip(pieces.last()).and_then(|(rest, last)| rest.after(&last.range));
        self.fetched = pieces.into();
    }
}

impl Drop for Walk {
    fn drop(&mut self) {
        if self.owns_pin {
            // If this is lost, the pin lapses by itself.
            let _ = self.link.wal.unpin(self.snapshot);
        }
    }
}
