//! What a key holds, how a write changes it, and how two sites' copies merge.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

use crate::{Action, Hlc, Millis, Mode, Op, Origin, Stamp, Tally, Vector, codec::Put};

/// An origin's latest write to a key. `V` is owned bytes, or a slice of a page.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version<V = Bytes> {
    /// Who wrote it.
    pub origin: Origin,
    /// The number of the record that did.
    pub seq: u64,
    /// That record's clock reading.
    pub hlc: Hlc,
    /// When it stops being visible.
    pub expires: Millis,
    /// The value, or `None` for a tombstone. A member's is empty, and a counter's is a [`Tally`].
    pub value: Option<V>,
}

impl<V> Version<V> {
    /// Whether the record that wrote this version is within `vector`.
    pub fn is_covered_by(&self, vector: &Vector) -> bool {
        self.seq <= vector.get(self.origin)
    }

    fn rank(&self) -> (Hlc, Origin) {
        (self.hlc, self.origin)
    }
}

/// A key's concurrent versions: at most one for each origin, in order of origin.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row<V = Bytes>(pub(crate) SmallVec<[Version<V>; 1]>);

impl<V: Clone> Clone for Row<V> {
    #[inline]
    fn clone(&self) -> Self {
        match &self.0[..] {
            [only] => Self([only.clone()].into()),
            _ => Self(self.0.clone()),
        }
    }
}

impl<V> Default for Row<V> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<V: AsRef<[u8]>> Row<V> {
    /// All versions.
    pub fn versions(&self) -> &[Version<V>] {
        &self.0
    }

    /// Whether the key holds nothing, not even a tombstone.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The version that reads see: the highest clock reading, with the origin breaking ties.
    pub fn winner(&self) -> Option<&Version<V>> {
        self.0.iter().max_by_key(|version| version.rank())
    }

    /// The winner, unless it is a tombstone or has expired. The clock is read only if it matters.
    #[inline]
    pub fn into_live(self, now: impl FnOnce() -> Millis) -> Option<Version<V>> {
        let winner = self.0.into_iter().max_by_key(Version::rank)?;
        let expired = winner.expires != Millis::NEVER && winner.expires <= now();
        (winner.value.is_some() && !expired).then_some(winner)
    }

    /// The row's value as a counter, unless it is deleted or has expired.
    pub fn counter(&self, now: Millis) -> Option<i64> {
        Tally::value(self).filter(|_| self.winner().is_some_and(|winner| winner.expires > now))
    }

    /// The moment from which reads find nothing here.
    pub fn dead_from(&self, mode: Mode) -> Millis {
        match self.winner() {
            Some(_) if mode == Mode::PnCounter && Tally::value(self).is_none() => Millis(0),
            Some(Version { value: Some(_), expires, .. }) => *expires,
            _ => Millis(0),
        }
    }

    /// Whether it is dead at `now`, by a write that `stable` covers.
    pub fn can_be_reaped(&self, mode: Mode, stable: &Vector, now: Millis) -> bool {
        self.winner().is_some_and(|winner| winner.is_covered_by(stable))
            && self.dead_from(mode) <= now
    }

    /// Keeps the versions that `keep` accepts.
    pub fn retain(&mut self, mut keep: impl FnMut(&Version<V>) -> bool) {
        self.0.retain(|version| keep(version));
    }

    /// Merges two sites' rows, given each site's vector. A version stays if both have it or the
    /// other site has yet to hear of it. If it has heard and lacks it, a later write removed it.
    pub fn merge(mut self, my_vector: &Vector, theirs: Self, their_vector: &Vector) -> Self {
        let shared =
            |v: &Version<V>| theirs.0.iter().any(|t| (t.origin, t.seq) == (v.origin, v.seq));
        self.retain(|version| !version.is_covered_by(their_vector) || shared(version));
        for version in theirs.0.into_iter().filter(|version| !version.is_covered_by(my_vector)) {
            self.insert(version);
        }
        self
    }

    /// Adds a version, in place of any from the same origin.
    pub fn insert(&mut self, version: Version<V>) {
        match self.0.binary_search_by_key(&version.origin, |held| held.origin) {
            Ok(at) => self.0[at] = version,
            Err(at) => self.0.insert(at, version),
        }
    }

    /// A hash of the key and all that it holds. `scratch` saves an allocation for each row.
    pub fn digest(&self, key: &[u8], scratch: &mut Vec<u8>) -> u128 {
        scratch.clear();
        scratch.blob(key);
        for version in &self.0 {
            version.origin.write(scratch);
            [version.seq, version.hlc.0, version.expires.0]
                .into_iter()
                .for_each(|n| scratch.fixed(n));
            scratch.option(version.value.as_ref(), |value, out| out.blob(value.as_ref()));
        }
        xxh3_128(scratch)
    }
}

impl Row<&[u8]> {
    /// The same row, sharing the `buffer` that its values are slices of.
    #[inline]
    pub(crate) fn share(self, buffer: &Bytes) -> Row {
        let mut row = Row::default();
        for &Version { origin, seq, hlc, expires, value } in &self.0 {
            let value = value.map(|value| buffer.slice_ref(value));
            row.0.push(Version { origin, seq, hlc, expires, value });
        }
        row
    }
}

impl Row {
    /// Adds a later write: a counter's adds to its origin's tally, any other replaces its version.
    fn absorb(&mut self, mode: Mode, mut version: Version) {
        if mode == Mode::PnCounter
            && let Some(held) = self.0.iter().find(|held| held.origin == version.origin)
        {
            let sum = Tally::held_in(held.value.as_ref()).plus(&Tally::held_in(version.value));
            version.value = Some(sum.encode());
        }
        self.insert(version);
    }
}

/// The net effect of a run of writes on one key, worked out without reading the key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    removes: Removal,
    adds: Row,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Removal {
    #[default]
    Nothing,
    Covered(Arc<Vector>),
    Everything,
}

impl Patch {
    /// Turns any row into this one.
    pub fn replacing(row: Row) -> Self {
        Self { removes: Removal::Everything, adds: row }
    }

    /// The same patch for rows that `stored` covers, without a vector if it needs none there.
    pub fn onto(self, stored: &Vector) -> Self {
        match &self.removes {
            Removal::Covered(seen) if seen.covers(stored) => Self::replacing(self.adds),
            _ => self,
        }
    }

    /// Whether what it adds is something, and the whole of the row afterwards.
    pub fn is_whole_row(&self) -> bool {
        self.removes == Removal::Everything && !self.adds.is_empty()
    }

    /// Adds the effect of a later write.
    pub fn record(&mut self, mode: Mode, op: Op, stamp: &Stamp<'_>) {
        let Stamp { origin, seq, hlc, seen } = *stamp;
        if !matches!(op.action, Action::Count(_)) {
            self.adds.retain(|held| held.origin != origin && !held.is_covered_by(seen));
            self.also_remove(seen);
        }
        let value = match op.action {
            Action::Put(value) | Action::Count(value) => Some(value),
            Action::Delete => None,
            Action::Remove => return,
        };
        self.adds.absorb(mode, Version { origin, seq, hlc, expires: op.expires, value });
    }

    /// The effect of these writes and then later ones.
    pub fn then(mut self, mode: Mode, later: Self) -> Self {
        match &later.removes {
            Removal::Nothing => {}
            Removal::Covered(seen) => self.also_remove(seen),
            Removal::Everything => return later,
        }
        later.apply(mode, &mut self.adds);
        self
    }

    fn also_remove(&mut self, seen: &Arc<Vector>) {
        match &mut self.removes {
            Removal::Everything => {}
            Removal::Covered(removes) if !seen.covers(removes) => Arc::make_mut(removes).join(seen),
            removes => *removes = Removal::Covered(seen.clone()),
        }
    }

    /// Changes the row as the writes would have, one by one.
    pub fn apply(self, mode: Mode, row: &mut Row) {
        match &self.removes {
            Removal::Nothing => {}
            Removal::Covered(seen) => row.retain(|version| !version.is_covered_by(seen)),
            Removal::Everything => return *row = self.adds,
        }
        self.adds.0.into_iter().for_each(|version| row.absorb(mode, version));
    }

    /// The versions that the writes leave behind.
    pub fn adds(&self) -> &Row {
        &self.adds
    }
}
