//! Half-open ranges of keys.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The keys from `start` up to, but not including, `end`, in byte order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyRange {
    /// The first key in the range.
    pub start: Bytes,
    /// The first key after the range, or `None` if it has no end.
    pub end: Option<Bytes>,
}

impl KeyRange {
    /// Every key.
    pub fn all() -> Self {
        Self::default()
    }

    /// The keys with `start <= key < end`.
    pub fn new(start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> Self {
        Self { end: Some(Bytes::copy_from_slice(end.as_ref())), ..Self::starting_at(start) }
    }

    /// The keys from `start` on.
    pub fn starting_at(start: impl AsRef<[u8]>) -> Self {
        Self { start: Bytes::copy_from_slice(start.as_ref()), end: None }
    }

    /// The keys that begin with `prefix`.
    pub fn prefix(prefix: impl AsRef<[u8]>) -> Self {
        let prefix = prefix.as_ref();
        let last = prefix.iter().rposition(|byte| *byte != u8::MAX);
        let end = last.map(|at| [&prefix[..at], &[prefix[at] + 1]].concat().into());
        Self { end, ..Self::starting_at(prefix) }
    }

    /// Just this key.
    pub fn single(key: impl AsRef<[u8]>) -> Self {
        Self::new(key.as_ref(), [key.as_ref(), &[0]].concat())
    }

    /// Whether the key is in the range.
    #[inline]
    pub fn contains(&self, key: &[u8]) -> bool {
        *self.start <= *key && self.ends_after(key)
    }

    /// Whether the key comes before the range's end.
    #[inline]
    pub fn ends_after(&self, key: &[u8]) -> bool {
        self.end.as_deref().is_none_or(|end| key < end)
    }

    /// Whether no key is in the range.
    pub fn is_empty(&self) -> bool {
        !self.ends_after(&self.start)
    }

    /// The keys that are in both ranges.
    pub fn intersect(&self, other: &Self) -> Self {
        let end = [&self.end, &other.end].into_iter().flatten().min().cloned();
        Self { start: (&self.start).max(&other.start).clone(), end }
    }

    /// The keys of this range that come after `part`, if there are any.
    pub fn after(&self, part: &Self) -> Option<Self> {
        let start = part.end.clone().filter(|start| self.ends_after(start))?;
        Some(Self { start, end: self.end.clone() })
    }

    /// The same keys as `ranges`, as ranges that are in order, apart and not empty.
    pub fn normalize(mut ranges: Vec<Self>) -> Vec<Self> {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by(|a, b| a.start.cmp(&b.start));
        ranges.dedup_by(|next, kept| {
            let touches = kept.end.as_ref().is_none_or(|end| next.start <= *end);
            if touches {
                kept.end = kept.end.take().zip(next.end.take()).map(|(a, b)| a.max(b));
            }
            touches
        });
        ranges
    }
}

impl From<RangeFull> for KeyRange {
    fn from(_: RangeFull) -> Self {
        Self::all()
    }
}

impl<K: AsRef<[u8]>> From<Range<K>> for KeyRange {
    fn from(range: Range<K>) -> Self {
        Self::new(range.start, range.end)
    }
}

impl<K: AsRef<[u8]>> From<RangeFrom<K>> for KeyRange {
    fn from(range: RangeFrom<K>) -> Self {
        Self::starting_at(range.start)
    }
}

impl<K: AsRef<[u8]>> From<RangeTo<K>> for KeyRange {
    fn from(range: RangeTo<K>) -> Self {
        Self::new([], range.end)
    }
}
