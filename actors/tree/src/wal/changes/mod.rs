//! The writes since a checkpoint, by key, readable as of any position that a reader has pinned.

use std::{collections::BTreeMap, ops::Bound};

use bytes::Bytes;
use grainery_model::{Action, KeyRange, Millis, Mode, Op, Patch, Stamp, Tally};
use smallvec::SmallVec;

use crate::pages::leading_word;

/// What a change takes in memory besides its key and value.
const ENTRY_BYTES: usize = 256;

/// Most comparisons end at the head, without following the pointer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    head: (u64, u64),
    bytes: Bytes,
}

impl Key {
    fn new(bytes: Bytes) -> Self {
        let second = bytes.get(size_of::<u64>()..).unwrap_or_default();
        Self { head: (leading_word(&bytes), leading_word(second)), bytes }
    }
}

/// A key's patches, oldest first, each with the position of the log that it is complete at.
#[derive(Default)]
struct History(SmallVec<[(u64, Patch); 1]>);

impl History {
    fn at(&self, mode: Mode, position: u64) -> Option<Patch> {
        if let [(at, only)] = &self.0[..] {
            return (*at <= position).then(|| only.clone());
        }
        let visible = self.0.iter().take_while(|(at, _)| *at <= position);
        visible.map(|(_, patch)| patch.clone()).reduce(|earlier, later| earlier.then(mode, later))
    }

    fn compact(&mut self, mode: Mode, is_read_within: impl Fn(u64, u64) -> bool) {
        for later in (1..self.0.len()).rev() {
            if !is_read_within(self.0[later - 1].0, self.0[later].0) {
                let (position, patch) = self.0.remove(later);
                let earlier = &mut self.0[later - 1];
                *earlier = (position, std::mem::take(&mut earlier.1).then(mode, patch));
            }
        }
    }
}

pub(super) struct Changes {
    pub mode: Mode,
    keys: BTreeMap<Key, History>,
    /// An upper bound on the memory that they take.
    pub weight: usize,
    /// Before this moment none of them leaves a row deleted or expired.
    pub dead_from: Millis,
}

impl Changes {
    pub fn new(mode: Mode) -> Self {
        Self { mode, keys: BTreeMap::new(), weight: 0, dead_from: Millis::NEVER }
    }

    /// Adds a write that becomes visible at `position`. `is_read_within(a, b)` tells whether a
    /// reader may ask for a position from `a` up to, but not including, `b`.
    pub fn record(
        &mut self,
        position: u64,
        op: Op,
        stamp: &Stamp<'_>,
        is_read_within: impl Fn(u64, u64) -> bool,
    ) {
        self.weight += op.size() + ENTRY_BYTES;
        self.dead_from = self.dead_from.min(match &op.action {
            Action::Delete => Millis(0),
            Action::Count(tally) if Tally::decode(tally).is_some_and(|t| t.clears()) => Millis(0),
            _ => op.expires,
        });
        let history = self.keys.entry(Key::new(op.key.clone())).or_default();
        let is_open = history.0.last().is_some_and(|(at, _)| *at == position);
        let mut patch = is_open.then(|| history.0.pop()).flatten().unwrap_or_default().1;
        history.compact(self.mode, is_read_within);
        patch.record(self.mode, op, stamp);
        history.0.push((position, patch));
    }

    /// The net change to one key as of a position.
    pub fn get(&self, key: Bytes, position: u64) -> Option<Patch> {
        if self.keys.is_empty() {
            return None;
        }
        self.keys.get(&Key::new(key))?.at(self.mode, position)
    }

    /// The net changes in a range as of a position, in key order.
    pub fn range(
        &self,
        range: &KeyRange,
        position: u64,
    ) -> impl Iterator<Item = (&Bytes, Patch)> + use<'_> {
        self.every(1, range, position)
    }

    /// The same, but only one in every `step`.
    pub fn every(
        &self,
        step: usize,
        range: &KeyRange,
        position: u64,
    ) -> impl Iterator<Item = (&Bytes, Patch)> + use<'_> {
        let end = range.end.as_ref().map(|end| Key::new(end.max(&range.start).clone()));
        let bounds = (
            Bound::Included(Key::new(range.start.clone())),
            end.map_or(Bound::Unbounded, Bound::Excluded),
        );
        let histories = self.keys.range(bounds).step_by(step);
        histories
            .filter_map(move |(key, history)| Some((&key.bytes, history.at(self.mode, position)?)))
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// What is left once a checkpoint has taken all up to `position`, when they weighed `weight`.
    pub fn after(&self, position: u64, weight: usize) -> Self {
        if weight == self.weight {
            return Self::new(self.mode);
        }
        let later = self.keys.iter().filter_map(|(key, history)| {
            let first = history.0.iter().position(|(at, _)| *at > position)?;
            Some((key.clone(), History(history.0[first..].into())))
        });
        Self { keys: later.collect(), weight: self.weight - weight, ..*self }
    }
}
