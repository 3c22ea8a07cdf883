//! The arena's keys in order, as a few sorted runs that are merged as they grow. Adding a key then
//! touches only memory that is in the processor's cache, which inserting into one tree does not.

use std::cmp::Ordering;

use grainery_model::KeyRange;
use itertools::Itertools;

use super::arena::{Arena, Id};
use crate::pages::leading_word;

/// Runs are powers of two between these, and the keys after the last are a run too.
const SHORTEST_RUN: usize = 1 << 6;
/// Bounds how long one merge holds up the writers.
const LONGEST_RUN: usize = 1 << 16;

/// A key's first twelve bytes, at which most comparisons end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(4))]
struct Head(u64, u32);

impl Head {
    fn of(key: &[u8]) -> Self {
        let second = leading_word(key.get(size_of::<u64>()..).unwrap_or_default());
        Self(leading_word(key), (second >> 32) as u32)
    }
}

type Spot = (Head, Id);

#[derive(Default)]
pub(super) struct Order(Vec<Spot>);

impl Order {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The key must be new.
    pub fn add(&mut self, arena: &Arena, key: &[u8], id: Id) {
        let last_run = self.len() - self.len() % SHORTEST_RUN;
        self.0.insert(last_run + before(arena, &self.0[last_run..], key), (Head::of(key), id));
        let count = self.len();
        if count.is_multiple_of(2 * SHORTEST_RUN) {
            let merged = LONGEST_RUN.min(1 << count.trailing_zeros());
            // This sort finds the runs that are there, and only merges them.
            self.0[count - merged..].sort_by(|a, b| compare(arena, a, b));
        }
    }

    pub fn range<'a>(
        &'a self,
        arena: &'a Arena,
        range: &KeyRange,
    ) -> impl Iterator<Item = Id> + use<'a> {
        let within = self.runs().map(|run| {
            let run = &run[before(arena, run, &range.start)..];
            &run[..range.end.as_ref().map_or(run.len(), |end| before(arena, run, end))]
        });
        let within: Vec<_> = within.collect();
        within.into_iter().kmerge_by(|a, b| compare(arena, a, b).is_lt()).map(|(_, id)| *id)
    }

    /// In no particular order.
    pub fn ids(&self) -> impl Iterator<Item = Id> {
        self.0.iter().map(|(_, id)| *id)
    }

    fn runs(&self) -> impl Iterator<Item = &[Spot]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let power = LONGEST_RUN.min(1 << rest.len().checked_ilog2()?);
            rest.split_off(..if power < SHORTEST_RUN { rest.len() } else { power })
        })
    }
}

#[inline]
fn compare(arena: &Arena, a: &Spot, b: &Spot) -> Ordering {
    a.0.cmp(&b.0).then_with(|| arena.key(a.1).cmp(arena.key(b.1)))
}

/// How many of the run's keys come before `key`.
fn before(arena: &Arena, run: &[Spot], key: &[u8]) -> usize {
    let head = Head::of(key);
    run.partition_point(|spot| spot.0.cmp(&head).then_with(|| arena.key(spot.1).cmp(key)).is_lt())
}
