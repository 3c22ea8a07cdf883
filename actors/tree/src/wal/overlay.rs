//! Overlays: pages of newer rows that lie on top of a run of leaves.
//!
//! Scattered writes touch nearly every leaf, so folding them all would rewrite the whole tree at
//! each checkpoint. A large tree instead stores most of them as overlays, and folds a part of
//! itself each time.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use grainery_model::{KeyRange, Page, Patch};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::stored::Checkpoint;
use crate::{
    Result,
    pages::{PageId, PageRef},
    shelf::Shelf,
};

const FILTER_BITS_PER_KEY: usize = 10;
const FILTER_PROBES: u64 = 4;
const CACHED_STACKS: usize = 4;

/// A stack's rows in key order, each as a patch that replaces whatever the leaves hold.
pub(super) type Overlaid = Arc<[(Bytes, Patch)]>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Overlay {
    pub page: PageRef,
    /// A Bloom filter of its keys.
    filter: Bytes,
}

impl Overlay {
    pub fn new(stored: PageRef, page: &Page) -> Self {
        let mut filter = vec![0; (page.row_count() * FILTER_BITS_PER_KEY).div_ceil(8)];
        for (key, _) in page.slices() {
            probes(xxh3_64(key), filter.len()).for_each(|(byte, bit)| filter[byte] |= bit);
        }
        Self { page: stored, filter: filter.into() }
    }

    fn may_hold(&self, hash: u64) -> bool {
        let is_set =
            |(byte, bit)| self.filter.get::<usize>(byte).is_none_or(|held| held & bit != 0_u8);
        probes(hash, self.filter.len()).all(is_set)
    }
}

fn probes(hash: u64, bytes: usize) -> impl Iterator<Item = (usize, u8)> {
    (0..FILTER_PROBES).map(move |n| {
        let mixed = hash.wrapping_add(n.wrapping_mul(hash.rotate_left(32)));
        let bit = ((u128::from(mixed) * (8 * bytes as u128)) >> 64) as usize;
        (bit / 8, 1 << (bit % 8))
    })
}

/// The overlays on one range, oldest first. No leaf lies partly within it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stack {
    pub range: KeyRange,
    pub overlays: Vec<Overlay>,
}

impl Stack {
    pub fn pages(&self) -> impl Iterator<Item = &PageRef> {
        self.overlays.iter().map(|overlay| &overlay.page)
    }

    /// The overlays that may hold the key, newest first.
    pub fn candidates(&self, key: &[u8]) -> Vec<PageId> {
        let (hash, newest_first) = (xxh3_64(key), self.overlays.iter().rev());
        newest_first
            .filter(|overlay| overlay.may_hold(hash))
            .map(|overlay| overlay.page.id)
            .collect()
    }
}

/// The stacks that were read last, since a walk needs each for many pieces.
#[derive(Default)]
pub(super) struct StackCache(Mutex<VecDeque<(Bytes, Overlaid)>>);

impl Checkpoint {
    /// The stack whose range holds the key, or else the next one.
    pub fn stack_from(&self, key: &[u8]) -> Option<&Stack> {
        self.stacks.get(self.stacks.partition_point(|stack| !stack.range.ends_after(key)))
    }

    pub fn stack_at(&self, key: &[u8]) -> Option<&Stack> {
        self.stack_from(key).filter(|stack| *stack.range.start <= *key)
    }

    /// Its leaves' pages and its overlays'.
    pub fn all_pages(&self) -> impl Iterator<Item = &PageRef> {
        self.pages.iter().chain(self.overlays())
    }

    pub fn overlays(&self) -> impl Iterator<Item = &PageRef> {
        self.stacks.iter().flat_map(Stack::pages)
    }

    pub async fn overlaid(&self, shelf: &Shelf, stack: &Stack) -> Result<Overlaid> {
        let cache = &self.cache.0;
        if let Some((_, rows)) = cache.lock().iter().find(|(start, _)| *start == stack.range.start)
        {
            return Ok(rows.clone());
        }
        let mut rows = Vec::new();
        for overlay in stack.overlays.iter().rev() {
            rows.extend(shelf.listed_page(overlay.page.id).await?.rows());
        }
        let mut order: Vec<_> = (0..rows.len()).collect();
        order.sort_by_key(|at| &rows[*at].0);
        order.dedup_by_key(|at| &rows[*at].0);
        let taken = order.into_iter().map(|at| std::mem::take(&mut rows[at]));
        let rows: Overlaid = taken.map(|(key, row)| (key, Patch::replacing(row))).collect();
        let mut cache = cache.lock();
        cache.truncate(CACHED_STACKS - 1);
        cache.push_front((stack.range.start.clone(), rows.clone()));
        Ok(rows)
    }
}
