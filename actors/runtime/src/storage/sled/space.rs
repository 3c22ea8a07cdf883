//! Which blocks of the file of values are free. It is worked out from the heads, and never stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

#[derive(Default)]
pub(super) struct Space {
    /// Each gap's end, by its start.
    gaps: BTreeMap<u32, u32>,
    /// Their lengths and starts.
    by_length: BTreeSet<(u32, u32)>,
    /// Every block from here on is free.
    pub end: u32,
}

impl Space {
    pub fn around(mut used: Vec<Range<u32>>) -> Self {
        used.sort_unstable_by_key(|blocks| blocks.start);
        let mut space = Self::default();
        for blocks in used {
            space.add_gap(space.end..blocks.start);
            space.end = space.end.max(blocks.end);
        }
        space
    }

    /// The first of `count` blocks in the smallest gap that has them, or else at the end.
    pub fn take(&mut self, count: u32) -> Option<u32> {
        let Some(&(length, start)) = self.by_length.range((count, 0)..).next() else {
            let end = self.end.checked_add(count)?;
            return Some(std::mem::replace(&mut self.end, end));
        };
        self.remove_gap(start..start + length);
        self.add_gap(start + count..start + length);
        Some(start)
    }

    pub fn give_back(&mut self, mut blocks: Range<u32>) {
        while let Some((&start, &end)) = self.gaps.range(..=blocks.end).next_back()
            && end >= blocks.start
        {
            self.remove_gap(start..end);
            blocks = blocks.start.min(start)..blocks.end.max(end);
        }
        if blocks.end >= self.end {
            self.end = self.end.min(blocks.start);
        } else {
            self.add_gap(blocks);
        }
    }

    fn add_gap(&mut self, gap: Range<u32>) {
        if !gap.is_empty() {
            self.gaps.insert(gap.start, gap.end);
            self.by_length.insert((gap.end - gap.start, gap.start));
        }
    }

    fn remove_gap(&mut self, gap: Range<u32>) {
        self.gaps.remove(&gap.start);
        self.by_length.remove(&(gap.end - gap.start, gap.start));
    }
}
