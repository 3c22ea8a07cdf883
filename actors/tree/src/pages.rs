//! Pages in storage, and the ordered list of them that makes up a tree.
//!
//! A page is written once, under a fresh id, and never changed. So any copy of it is current, and
//! a list of pages is a snapshot for as long as they are kept.

use std::{fmt, ops::Deref};

use bytes::Bytes;
use grainery::storage::Batch;
use grainery_model::{KeyRange, Millis, Mode, Packer, Page, Rows, SiteId};
use serde::{Deserialize, Serialize};

use crate::{
    Result, TreeError,
    link::Retry,
    shelf::{self, Kind, Shelf},
};

/// Names a page, and the leaf that serves it: a hash of the tree's name, then a random number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PageId(pub u128);

impl PageId {
    pub fn new(tree: &str, number: u64) -> Self {
        Self(u128::from(SiteId::of(tree).0) << 64 | u128::from(number))
    }

    pub fn number(self) -> u64 {
        self.0 as u64
    }

    pub fn key(self) -> Bytes {
        [&b"tree/page/"[..], &self.0.to_be_bytes()].concat().into()
    }
}

impl fmt::Display for PageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "page {:032x}", self.0)
    }
}

/// What is known of a page without reading it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PageRef {
    pub id: PageId,
    pub first: Bytes,
    pub last: Bytes,
    pub bytes: u64,
    pub rows: u64,
    pub dead_from: Millis,
}

impl PageRef {
    pub fn overlaps(&self, range: &KeyRange) -> bool {
        range.start <= self.last && range.ends_after(&self.first)
    }

    pub fn is_within(&self, range: &KeyRange) -> bool {
        range.contains(&self.first) && range.contains(&self.last)
    }
}

impl Shelf {
    /// Adds the pages to a batch, under fresh ids.
    pub fn put_pages(&self, batch: &mut Batch, pages: &[Page]) -> Vec<PageRef> {
        let put = |page: &Page| {
            let id = PageId::new(&self.tree, batch.etag.0.wrapping_add(batch.writes.len() as u64));
            batch.put(id.key(), page.bytes().clone());
            PageRef {
                id,
                first: Bytes::copy_from_slice(page.first_key()),
                last: Bytes::copy_from_slice(page.last_key()),
                bytes: page.bytes().len() as u64,
                rows: page.row_count() as u64,
                dead_from: page.dead_from(),
            }
        };
        pages.iter().map(put).collect()
    }

    /// Stores pages for a coming checkpoint, marked so that they are swept up if it never comes.
    pub async fn write_unlisted(&self, owner: u64, pages: &[Page]) -> Result<Vec<PageRef>> {
        let mut batch = self.store.batch();
        let written = self.put_pages(&mut batch, pages);
        for page in &written {
            batch.put(self.key(Kind::Unlisted, &[owner, page.id.number()]), Bytes::new());
        }
        if !written.is_empty() {
            self.store.commit(batch).await?;
        }
        Ok(written)
    }

    /// Reads a page that may have been dropped since its snapshot was taken.
    pub async fn read_page(&self, id: PageId) -> Result<Page> {
        let row = self.store.read(&id.key()).await?.ok_or(TreeError::SnapshotExpired)?;
        Page::decode(row.value).map_err(|error| self.name(error, &id.to_string()))
    }

    /// Reads a page that nothing can have dropped.
    pub async fn listed_page(&self, id: PageId) -> Result<Page> {
        Retry::Faults.run(|| self.read_page(id)).await.map_err(|error| self.expect_page(id, error))
    }

    /// The page that a row of [`Kind::Unlisted`] marks.
    pub fn marked_page(&self, mark: &[u8]) -> PageId {
        let [number] = shelf::numbers(mark);
        PageId::new(&self.tree, number)
    }

    /// Turns the absence of a page that nothing can have dropped into damage.
    pub fn expect_page(&self, id: PageId, error: TreeError) -> TreeError {
        match error {
            TreeError::SnapshotExpired => self.missing(&id.to_string()),
            TreeError::Format(error) => self.name(error, &id.to_string()),
            other => other,
        }
    }
}

/// Packs the rows before `end` into one page if they fit in a leaf, and otherwise into even pages
/// with room to grow.
pub(crate) fn pack(mode: Mode, rows: Rows, end: Option<&[u8]>, leaf_bytes: usize) -> Vec<Page> {
    let mut packer = Packer::new(mode, usize::MAX);
    rows.pack(end, &mut packer);
    packer.finish_within(leaf_bytes, filled(leaf_bytes))
}

/// How full a new page is made.
pub(crate) fn filled(leaf_bytes: usize) -> usize {
    leaf_bytes - leaf_bytes / 8
}

/// A tree's pages in key order. Each serves the keys from its first up to the next one's first,
/// and the first page also serves those before it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<PageRef>", into = "Vec<PageRef>")]
pub(crate) struct PageList {
    pages: Vec<PageRef>,
    /// What all the first keys begin with, and the next eight bytes of each.
    shared: Bytes,
    heads: Vec<u64>,
    pub bytes: u64,
}

impl PageList {
    /// The index of the page that serves the key, or 0 if there are no pages.
    pub fn route(&self, key: &[u8]) -> usize {
        let Some(rest) = key.strip_prefix(&*self.shared) else {
            return if *key < *self.shared { 0 } else { self.pages.len().saturating_sub(1) };
        };
        let head = leading_word(rest);
        let mut after = self.heads.partition_point(|first| *first <= head);
        if after > 0 && self.heads[after - 1] == head {
            let alike = self.heads[..after].partition_point(|first| *first < head);
            after = alike + self.pages[alike..after].partition_point(|page| *page.first <= *key);
        }
        after.saturating_sub(1)
    }

    /// The keys that the page at `index` serves.
    pub fn range(&self, index: usize) -> KeyRange {
        let first = |index: usize| self.pages.get(index).map(|page| page.first.clone());
        KeyRange {
            start: first(index).filter(|_| index > 0).unwrap_or_default(),
            end: first(index + 1),
        }
    }

    /// The pages that hold keys in the range.
    pub fn overlapping(&self, range: &KeyRange) -> impl Iterator<Item = &PageRef> {
        let from = self.pages.iter().skip(self.route(&range.start));
        from.skip_while(|page| page.last < range.start)
            .take_while(|page| range.ends_after(&page.first))
    }
}

/// The first eight bytes, padded with zeros, as a number that sorts as they do.
pub(crate) fn leading_word(key: &[u8]) -> u64 {
    let padded = || std::array::from_fn(|n| key.get(n).copied().unwrap_or(0));
    u64::from_be_bytes(key.first_chunk().copied().unwrap_or_else(padded))
}

impl From<Vec<PageRef>> for PageList {
    fn from(pages: Vec<PageRef>) -> Self {
        let shared = pages.first().zip(pages.last()).map_or_else(Bytes::new, |(a, b)| {
            a.first.slice(..a.first.iter().zip(&b.first).take_while(|(a, b)| a == b).count())
        });
        let head =
            |page: &PageRef| leading_word(page.first.get(shared.len()..).unwrap_or_default());
        Self {
            heads: pages.iter().map(head).collect(),
            bytes: pages.iter().map(|page| page.bytes).sum(),
            shared,
            pages,
        }
    }
}

impl From<PageList> for Vec<PageRef> {
    fn from(list: PageList) -> Self {
        list.pages
    }
}

impl Deref for PageList {
    type Target = [PageRef];

    fn deref(&self) -> &[PageRef] {
        &self.pages
    }
}
