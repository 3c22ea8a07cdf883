//! The writes since a checkpoint, by key, readable as of any position that a reader has pinned.

mod arena;
mod history;
mod order;

use std::hash::BuildHasher;

use bytes::Bytes;
use foldhash::fast::RandomState;
use grainery_model::{Action, KeyRange, Millis, Mode, Op, Patch, Stamp, Tally};
use hashbrown::{HashMap, HashTable};
use smallvec::SmallVec;

use self::{
    arena::{Arena, Id},
    history::History,
    order::Order,
};

/// What a write takes in memory besides its key and value: in the arena, and in a history.
const PACKED_BYTES: usize = 72;
const HISTORY_BYTES: usize = 256;
/// What the first of a frame's writes takes besides.
const SPAN_BYTES: usize = 160;
/// A larger write is shared with the buffer that it came in, and not copied.
const LARGEST_PACKED: usize = 4 << 10;
/// How many writes are fetched from memory together, so that their cache misses overlap.
const FETCHED_AHEAD: usize = 16;

pub(super) struct Changes {
    pub mode: Mode,
    arena: Arena,
    /// Where a key has one, it counts instead of the arena's write.
    histories: HashMap<Id, History, RandomState>,
    /// Each key's hash and id. Neither table is ever walked, so no run depends on the hasher's seed.
    ids: HashTable<(u32, Id)>,
    hasher: RandomState,
    order: Order,
    /// An upper bound on the memory that they take.
    pub weight: usize,
    /// Before this moment none of them leaves a row deleted or expired.
    pub dead_from: Millis,
}

impl Changes {
    pub fn new(mode: Mode) -> Self {
        let (arena, histories, ids, hasher, order) = Default::default();
        Self { mode, arena, histories, ids, hasher, order, weight: 0, dead_from: Millis::NEVER }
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
        self.dead_from = self.dead_from.min(match &op.action {
            Action::Delete => Millis(0),
            Action::Count(tally) if Tally::decode(tally).is_some_and(|t| t.clears()) => Millis(0),
            _ => op.expires,
        });
        self.weight += op.size();
        let history = match self.find(&op.key) {
            Some(id) => {
                let first = || self.arena.patch(self.mode, id).into();
                self.histories.entry(id).or_insert_with(first)
            }
            None if op.size() <= LARGEST_PACKED => {
                self.add(position, &op, stamp);
                return;
            }
            None => {
                let id = self.add(position, &key_alone(&op.key), stamp);
                self.weight += op.key.len();
                self.histories.entry(id).or_default()
            }
        };
        // A small value must not keep the whole of its buffer alive.
        let is_small = op.size() <= LARGEST_PACKED;
        let own = |value: Bytes| if is_small { Bytes::copy_from_slice(&value) } else { value };
        let op = Op { action: op.action.map(own), ..op };
        history.record(self.mode, position, (op, stamp), is_read_within);
        self.weight += HISTORY_BYTES;
    }

    /// The net change to one key as of a position.
    pub fn get(&self, key: &[u8], position: u64) -> Option<Patch> {
        self.patch(self.find(key)?, position)
    }

    /// The net changes in a range as of a position, in key order.
    pub fn range(
        &self,
        range: &KeyRange,
        position: u64,
    ) -> impl Iterator<Item = (Bytes, Patch)> + use<'_> {
        self.every(1, range, position)
    }

    /// The same, but only one in every `step`.
    pub fn every(
        &self,
        step: usize,
        range: &KeyRange,
        position: u64,
    ) -> impl Iterator<Item = (Bytes, Patch)> + use<'_> {
        let mut ids = self.order.range(&self.arena, range).step_by(step);
        let fetched = std::iter::from_fn(move || {
            let next: SmallVec<[Id; FETCHED_AHEAD]> = ids.by_ref().take(FETCHED_AHEAD).collect();
            self.arena.fetch(&next);
            (!next.is_empty()).then_some(next)
        });
        fetched.flatten().filter_map(move |id| {
            let patch = self.patch(id, position)?;
            Some((self.arena.share(id, self.arena.key(id)), patch))
        })
    }

    pub fn key_count(&self) -> usize {
        self.order.len()
    }

    /// What is left once a checkpoint has taken all up to `position`, when they weighed `weight`.
    pub fn after(&self, position: u64, weight: usize) -> Self {
        let mut rest = Self::new(self.mode);
        if weight == self.weight {
            return rest;
        }
        let (first, history) = (self.arena.first_after(position), |id| self.histories.get(&id));
        let is_left =
            |id: &Id| *id >= first || history(*id).is_some_and(|it| it.ends_after(position));
        let mut left: Vec<_> = self.order.ids().filter(is_left).collect();
        left.sort_unstable();
        for id in left {
            let (written_at, op, stamp) = self.arena.write(id);
            match history(id) {
                None => _ = rest.add(written_at, &op, &stamp),
                Some(history) => {
                    let id = rest.add(written_at, &key_alone(op.key), &stamp);
                    rest.histories.insert(id, history.after(position));
                }
            }
        }
        Self { weight: self.weight - weight, dead_from: self.dead_from, ..rest }
    }

    fn patch(&self, id: Id, position: u64) -> Option<Patch> {
        match self.histories.get(&id) {
            Some(history) => history.at(self.mode, position),
            None => {
                Some(self.arena.patch(self.mode, id)).filter(|it| it.0 <= position).map(|it| it.1)
            }
        }
    }

    fn find(&self, key: &[u8]) -> Option<Id> {
        let hash = self.hasher.hash_one(key) as u32;
        let is_it = |&(held, id): &(u32, Id)| held == hash && self.arena.key(id) == key;
        self.ids.find(spread(hash), is_it).map(|(_, id)| *id)
    }

    fn add(&mut self, position: u64, op: &Op<impl AsRef<[u8]>>, stamp: &Stamp<'_>) -> Id {
        let (key, spans) = (op.key.as_ref(), self.arena.span_count());
        let (hash, id) = (self.hasher.hash_one(key) as u32, self.arena.push(position, op, stamp));
        self.ids.insert_unique(spread(hash), (hash, id), |(hash, _)| spread(*hash));
        self.order.add(&self.arena, key, id);
        self.weight += PACKED_BYTES + SPAN_BYTES * (self.arena.span_count() - spans);
        id
    }
}

/// Stands in the arena for a key whose writes are all in its history.
fn key_alone(key: &[u8]) -> Op<&[u8]> {
    Op { key, action: Action::Remove, expires: Millis::NEVER }
}

/// The table uses both the lowest and the highest bits.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
