//! Finding one key in a page.

use xxhash_rust::xxh3::xxh3_64;

use crate::{Page, Row};

/// A page with a hash table for finding single keys.
#[derive(Debug)]
pub struct IndexedPage {
    page: Page,
    /// Each row's offset plus one, with part of its key's hash in the bits that offsets leave free.
    slots: Box<[u32]>,
    offset_mask: u32,
}

impl IndexedPage {
    /// Indexes the page.
    pub fn new(page: Page) -> Self {
        let offset_mask = u32::MAX >> (page.bytes().len() as u32).leading_zeros();
        let (mut slots, mut offset) = (vec![0; 2 * page.row_count()], 0);
        while let Some((key, _, next)) = page.row_at(offset) {
            let hash = xxh3_64(key);
            if let Some(free) = probes(hash, slots.len()).find(|at| slots[*at] == 0) {
                slots[free] = hash as u32 & !offset_mask | (offset as u32 + 1);
            }
            offset = next;
        }
        Self { page, slots: slots.into(), offset_mask }
    }

    /// The page itself.
    pub fn page(&self) -> &Page {
        &self.page
    }

    /// The key's row, which is empty if the page lacks the key.
    #[inline]
    pub fn get(&self, key: &[u8]) -> Row {
        let hash = xxh3_64(key);
        let taken =
            probes(hash, self.slots.len()).map(|at| self.slots[at]).take_while(|slot| *slot != 0);
        let alike = taken.filter(|slot| (slot ^ hash as u32) & !self.offset_mask == 0);
        let mut rows =
            alike.filter_map(|slot| self.page.row_at((slot & self.offset_mask) as usize - 1));
        rows.find(|(held, ..)| *held == key)
            .map(|(_, row, _)| row.share(self.page.bytes()))
            .unwrap_or_default()
    }
}

#[inline]
fn probes(hash: u64, slots: usize) -> impl Iterator<Item = usize> {
    let first = (((hash >> 32) * slots as u64) >> 32) as usize;
    (first..slots).chain(0..first)
}
