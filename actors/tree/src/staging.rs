//! Where an export waits, on disk, until it is complete.
//!
//! Its pages are stored as they arrive, in the form that leaves read, so adopting them later is
//! only a matter of listing them. Every commit checks the tag of the area's state row.

use std::sync::Arc;

use bytes::Bytes;
use grainery::{
    Fault,
    storage::{Batch, ETag},
};
use grainery_model::{Chunk, Export, ExportId, Frame, Hlc, Prepared, Records};
use serde::{Deserialize, Serialize};

use crate::{
    Result, TreeError,
    link::{Link, Retry},
    pages::PageRef,
    shelf::{self, Kind, Shelf},
};

/// A merge can outlast a call's timeout many times over.
const MOST_HANDOFF_CALLS: usize = 1000;
const PARTS_PER_DELETE: usize = 16;

/// How far the staging of an export has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    /// What is being staged.
    pub export: Export,
    /// Asks the source for the next chunk.
    pub cursor: Bytes,
    /// The rows stored so far.
    pub rows: u64,
    /// The bytes of pages stored so far.
    pub bytes: u64,
    /// Whether the trailer has been stored.
    pub complete: bool,
}

/// A tree can stage a bootstrap and a restore at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Slot {
    Export,
    Restore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Filling,
    /// The tree has taken the pages. The tail is still to be applied.
    Installed,
    Finished,
    Discarded,
}

/// An area's state row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Staging {
    pub staged: Staged,
    pub phase: Phase,
    parts: u64,
    last_key: Option<Bytes>,
}

/// What one commit's chunks held, besides records.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub pages: Vec<PageRef>,
    pub prepared: Vec<Prepared>,
}

impl Shelf {
    pub async fn staging(&self, slot: Slot) -> Result<Option<(Staging, ETag)>> {
        self.read(&self.key(Kind::Staging, &[slot as u64]), "the staging area").await
    }

    /// Makes the batch replace the state row that had the tag `read`.
    pub fn put_staging(
        &self,
        batch: &mut Batch,
        slot: Slot,
        staging: &Staging,
        read: Option<ETag>,
    ) {
        let key = self.key(Kind::Staging, &[slot as u64]);
        batch.check(key.clone(), read).put(key, shelf::note(staging));
    }

    /// Makes the batch replace the rows that list what is staged by rows that list these pages.
    pub fn relist(&self, batch: &mut Batch, slot: Slot, old: Vec<Bytes>, pages: Vec<PageRef>) {
        batch.writes.extend(old.into_iter().map(|key| (key, None)));
        for (part, pages) in (0..).zip(pages.chunks(PARTS_PER_DELETE)) {
            let listing = Listing { pages: pages.to_vec(), prepared: Vec::new() };
            batch.put(self.key(Kind::StagedPages, &[slot as u64, part]), shelf::note(&listing));
        }
    }

    /// Everything that is staged, and the keys of the rows that list it.
    pub async fn staged_listing(
        &self,
        slot: Slot,
        staging: &Staging,
    ) -> Result<(Listing, Vec<Bytes>)> {
        let (mut all, mut keys) = (Listing::default(), Vec::new());
        for (key, row) in self.all(Kind::StagedPages, &[slot as u64]).await? {
            let part: Listing = self.decode(&row.value, "a list of staged pages")?;
            all.pages.extend(part.pages);
            all.prepared.extend(part.prepared);
            keys.push(key);
        }
        match keys.len() as u64 == staging.parts {
            true => Ok((all, keys)),
            false => Err(TreeError::ExportGone),
        }
    }
}

/// One slot of one tree.
pub(crate) struct Area {
    link: Arc<Link>,
    slot: Slot,
}

impl Area {
    pub fn new(link: Arc<Link>, slot: Slot) -> Self {
        Self { link, slot }
    }

    pub async fn staged(&self) -> Result<Option<Staged>> {
        let staging = Retry::Faults.run(|| self.link.shelf.staging(self.slot)).await?;
        let open = staging
            .filter(|(staging, _)| matches!(staging.phase, Phase::Filling | Phase::Installed));
        Ok(open.map(|(staging, _)| staging.staged))
    }

    pub async fn begin(&self, export: Export) -> Result<Staged> {
        self.link.require(export.mode)?;
        if export.as_of != Hlc::ZERO {
            let why =
                "an as-of export lacks keys that were overwritten later, so it cannot be staged";
            return Err(TreeError::Invalid(why.into()));
        }
        let by = export.hlc.lead(self.link.now());
        if self.slot == Slot::Export && by > self.link.options.max_clock_drift {
            return Err(TreeError::ClockAhead { by });
        }
        let staged = Staged { export, cursor: Bytes::new(), rows: 0, bytes: 0, complete: false };
        let fresh = &Staging { staged, phase: Phase::Filling, parts: 0, last_key: None };
        let begin = || async move {
            let tag = match self.link.shelf.staging(self.slot).await? {
                Some((held, _)) if held.is_of(fresh.staged.export.id) => return Ok(held.staged),
                Some((held, tag)) => Some(self.clear(held, tag, Phase::Discarded).await?),
                None => None,
            };
            self.commit(self.link.shelf.store.batch(), fresh, tag).await?;
            Ok(fresh.staged.clone())
        };
        Retry::Faults.run(begin).await
    }

    /// Stores consecutive chunks and the cursor after them in one commit. `renamed` gives the id
    /// that the chunks carry and the id that they are staged under, where these differ.
    pub async fn stage(
        &self,
        chunks: &[Bytes],
        renamed: Option<(ExportId, ExportId)>,
    ) -> Result<Staged> {
        let mut chunks = chunks.iter().map(Chunk::decode).collect::<Result<Vec<_>, _>>()?;
        for chunk in &mut chunks {
            self.link.require(chunk.mode)?;
            chunk.export =
                renamed.filter(|ids| ids.0 == chunk.export).map_or(chunk.export, |ids| ids.1);
        }
        Retry::Faults.run(|| self.try_stage(&chunks)).await
    }

    async fn try_stage(&self, chunks: &[Chunk]) -> Result<Staged> {
        let shelf = &self.link.shelf;
        let (mut staging, tag) = shelf.staging(self.slot).await?.ok_or(TreeError::ExportGone)?;
        if !chunks.iter().all(|chunk| staging.is_of(chunk.export)) {
            return Err(TreeError::ExportGone);
        }
        let repeated = chunks.iter().position(|chunk| chunk.next == staging.staged.cursor);
        let chunks = &chunks[repeated.map_or(0, |last| last + 1)..];
        if chunks.is_empty() {
            return Ok(staging.staged);
        }
        let (mut batch, mut listing, mut tail) =
            (shelf.store.batch(), Listing::default(), Vec::new());
        for chunk in chunks {
            staging.advance(chunk)?;
            listing.pages.extend(shelf.put_pages(&mut batch, &chunk.pages));
            listing.prepared.extend(chunk.prepared.iter().cloned());
            tail.push(&chunk.tail);
        }
        let part = [self.slot as u64, staging.parts];
        batch.put(shelf.key(Kind::StagedPages, &part), shelf::note(&listing));
        for (n, frames) in (0..).zip(tail).filter(|(_, frames)| !frames.is_empty()) {
            let records = Records { mode: self.link.mode(), frames: Vec::<Frame>::clone(frames) };
            batch.put(shelf.key(Kind::StagedTail, &[part[0], part[1], n]), records.encode());
        }
        staging.parts += 1;
        self.commit(batch, &staging, Some(tag)).await?;
        Ok(staging.staged)
    }

    /// Drops what is staged, if it is of this export or none is named.
    pub async fn discard(&self, only: Option<ExportId>) -> Result<()> {
        let discard = || async move {
            match self.link.shelf.staging(self.slot).await? {
                Some((held, tag))
                    if held.phase != Phase::Finished
                        && only.is_none_or(|id| held.staged.export.id == id) =>
                {
                    self.clear(held, tag, Phase::Discarded).await.map(drop)
                }
                _ => Ok(()),
            }
        };
        Retry::Faults.run(discard).await
    }

    /// Has the tree take the staged rows, then applies the tail and clears the area.
    pub async fn hand_off(&self, id: ExportId) -> Result<()> {
        let install = || async move { Ok(self.link.wal.install(self.slot, id).await?) };
        for calls_left in (0..MOST_HANDOFF_CALLS).rev() {
            match Retry::Faults.run(install).await {
                Err(TreeError::Unavailable(Fault::Timeout)) if calls_left > 0 => {}
                result => {
                    result?;
                    break;
                }
            }
        }
        Retry::Stubbornly.run(|| self.finish(id)).await
    }

    async fn finish(&self, id: ExportId) -> Result<()> {
        let shelf = &self.link.shelf;
        let Some((staging, tag)) =
            shelf.staging(self.slot).await?.filter(|(held, _)| held.is_of(id))
        else {
            return Ok(());
        };
        // Where the tail stops, for whatever reason, pushes take over and report it.
        'tail: for part in 0..staging.parts {
            for (_, row) in shelf.all(Kind::StagedTail, &[self.slot as u64, part]).await? {
                if self.link.wal.apply(row.value).await?.stop.is_some() {
                    break 'tail;
                }
            }
        }
        self.clear(staging, tag, Phase::Finished).await.map(drop)
    }

    /// Closes the area first, so that nothing can install pages that are being deleted.
    async fn clear(&self, mut staging: Staging, mut tag: ETag, phase: Phase) -> Result<ETag> {
        let (shelf, slot) = (&self.link.shelf, [self.slot as u64]);
        staging.phase = phase;
        loop {
            let mut batch = shelf.store.batch();
            let listings = shelf.first(Kind::StagedPages, &slot, PARTS_PER_DELETE).await?;
            let tails = shelf.first(Kind::StagedTail, &slot, PARTS_PER_DELETE).await?;
            let is_last = listings.len().max(tails.len()) < PARTS_PER_DELETE;
            for (_, row) in &listings {
                // A damaged list must not block every later bootstrap; its pages are lost space.
                let listing: Listing = shelf::decode_note(&row.value).unwrap_or_default();
                batch.writes.extend(listing.pages.iter().map(|page| (page.id.key(), None)));
            }
            batch.writes.extend(listings.into_iter().chain(tails).map(|(key, _)| (key, None)));
            tag = self.commit(batch, &staging, Some(tag)).await?;
            if is_last {
                return Ok(tag);
            }
        }
    }

    async fn commit(
        &self,
        mut batch: Batch,
        staging: &Staging,
        read: Option<ETag>,
    ) -> Result<ETag> {
        self.link.shelf.put_staging(&mut batch, self.slot, staging, read);
        Ok(self.link.shelf.store.commit(batch).await?)
    }
}

impl Staging {
    pub fn is_of(&self, id: ExportId) -> bool {
        self.staged.export.id == id && self.phase != Phase::Discarded
    }

    fn advance(&mut self, chunk: &Chunk) -> Result<()> {
        if self.staged.complete || chunk.cursor != self.staged.cursor {
            return Err(TreeError::OutOfOrder);
        }
        for page in &chunk.pages {
            let last = self.last_key.replace(Bytes::copy_from_slice(page.last_key()));
            if last.is_some_and(|last| *last >= *page.first_key()) {
                return Err(TreeError::OutOfOrder);
            }
            self.staged.rows += page.row_count() as u64;
            self.staged.bytes += page.bytes().len() as u64;
        }
        self.staged.cursor = Bytes::copy_from_slice(&chunk.next);
        self.staged.complete = chunk.trailer.is_some();
        Ok(())
    }
}
