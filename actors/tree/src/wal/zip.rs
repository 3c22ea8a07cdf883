//! Reading two views side by side, and writing the pages that come of it.

use bytes::Bytes;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use grainery_model::{KeyRange, Packer, Page, Row, Rows};

use super::{engine::Engine, view::View};
use crate::{
    Result,
    link::Retry,
    pages::{self, PageId, PageRef},
    shelf::Shelf,
    snapshot::Piece,
};

const PATCH_BYTES: usize = 64 << 10;
const BYTES_PER_COMMIT: usize = 2 << 20;

/// One view, and the last page read from it.
pub(super) struct Side<'a> {
    shelf: &'a Shelf,
    pub view: &'a View,
    last: Option<(PageId, Page)>,
}

impl<'a> Side<'a> {
    pub fn new(shelf: &'a Shelf, view: &'a View) -> Self {
        Self { shelf, view, last: None }
    }

    /// The piece's rows, up to `end`.
    pub async fn rows(&mut self, piece: Piece, end: &KeyRange) -> Result<Vec<(Bytes, Row)>> {
        Ok(self.read(piece).await?.0.take_while(|(key, _)| end.ends_after(key)).collect())
    }

    /// The piece's rows and any after them in its page, with its range.
    pub async fn read(&mut self, piece: Piece) -> Result<(Rows, KeyRange)> {
        piece.check()?;
        let mut page = None;
        if let Some(id) = piece.page {
            if self.last.as_ref().is_none_or(|(last, _)| *last != id) {
                self.last = Some((id, self.shelf.listed_page(id).await?));
            }
            page = self.last.as_ref().map(|(_, page)| page.clone());
        }
        tokio::task::consume_budget().await;
        let mode = self.view.changes.read().mode;
        Ok(piece.into_rows(mode, page))
    }
}

/// Cuts the key space where either view's pieces end. The first piece of a pair gives its range.
pub(super) fn pairs<'a>(
    shelf: &'a Shelf,
    mine: &'a View,
    theirs: &'a View,
) -> BoxStream<'a, Result<(Piece, Piece)>> {
    let next = move |rest: Option<KeyRange>| async move {
        let Some(range) = rest else { return Ok(None) };
        let their_piece = theirs.piece(shelf, &range, PATCH_BYTES).await?;
        let my_piece = mine.piece(shelf, &their_piece.range, PATCH_BYTES).await?;
        let rest = range.after(&my_piece.range);
        Ok(Some(((my_piece, their_piece), rest)))
    };
    stream::try_unfold(Some(KeyRange::all()), next).boxed()
}

/// Every key of either side, with both rows. One of them may be empty.
pub(super) fn zip(
    mine: Vec<(Bytes, Row)>,
    theirs: Vec<(Bytes, Row)>,
) -> impl Iterator<Item = (Bytes, Row, Row)> {
    let (mut mine, mut theirs) = (mine.into_iter().peekable(), theirs.into_iter().peekable());
    std::iter::from_fn(move || {
        let key = mine.peek().into_iter().chain(theirs.peek()).map(|(key, _)| key).min()?.clone();
        let [my_row, their_row] = [&mut mine, &mut theirs].map(|side| {
            side.next_if(|(next, _)| *next == key).map(|(_, row)| row).unwrap_or_default()
        });
        Some((key, my_row, their_row))
    })
}

/// Lists pages in key order, storing those that are new.
pub(super) struct Builder<'a> {
    engine: &'a Engine,
    pub packer: Packer,
    unwritten: Vec<Page>,
    pages: Vec<PageRef>,
}

impl<'a> Builder<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        let packer = Packer::new(engine.options.mode, pages::filled(engine.options.leaf_bytes));
        Self { engine, packer, unwritten: Vec::new(), pages: Vec::new() }
    }

    /// Stores the pages that are full, once there are enough for a commit.
    pub async fn spill(&mut self) -> Result<()> {
        let full = self.packer.take_full();
        self.add(full).await
    }

    /// Stores pages, once there are enough for a commit.
    pub async fn add(&mut self, pages: Vec<Page>) -> Result<()> {
        self.unwritten.extend(pages);
        match self.unwritten.iter().map(|page| page.bytes().len()).sum::<usize>()
            >= BYTES_PER_COMMIT
        {
            true => self.write().await,
            false => Ok(()),
        }
    }

    /// Lists a page that is stored already.
    pub async fn adopt(&mut self, page: PageRef) -> Result<()> {
        self.pages.push(page);
        let before = self.packer.finish();
        self.add(before).await
    }

    pub async fn finish(mut self) -> Result<Vec<PageRef>> {
        self.unwritten.extend(self.packer.finish());
        self.write().await?;
        self.pages.sort_by(|a, b| a.first.cmp(&b.first));
        Ok(self.pages)
    }

    async fn write(&mut self) -> Result<()> {
        let (Engine { shelf, id, .. }, pages) = (self.engine, std::mem::take(&mut self.unwritten));
        self.pages.extend(Retry::Faults.run(|| shelf.write_unlisted(*id, &pages)).await?);
        Ok(())
    }
}
