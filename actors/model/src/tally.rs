//! One origin's share of a counter.

use bytes::Bytes;

use crate::{
    Origin, Row,
    codec::{Parsed, Put, Reader},
};

/// Some increments: how many, and their sum. Sums wrap, so that adding them always commutes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Total {
    count: u64,
    sum: i64,
}

impl Total {
    fn write(self, out: &mut Vec<u8>) {
        out.varint(self.count);
        out.varint(((self.sum << 1) ^ (self.sum >> 63)) as u64);
    }

    fn read(reader: &mut Reader<'_>) -> Parsed<Self> {
        let (count, zigzag) = (reader.varint()?, reader.varint()?);
        Ok(Self { count, sum: (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64) })
    }
}

/// What one origin has added to a counter, and how much of each origin's additions it has cleared.
///
/// Totals only grow. A delete notes the totals it saw, and reads subtract the highest such note,
/// so an increment that it did not see survives and two deletes do not subtract twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    added: Total,
    cleared: Vec<(Origin, Total)>,
}

impl Tally {
    /// One increment.
    pub fn of(amount: i64) -> Self {
        Self { added: Total { count: 1, sum: amount }, cleared: Vec::new() }
    }

    /// Clears every increment that `row` holds.
    pub fn clearing(row: &Row) -> Self {
        let cleared = uncleared(row).map(|(origin, added, _)| (origin, added)).collect();
        Self { added: Total::default(), cleared }
    }

    /// The effect of both.
    pub fn plus(mut self, other: &Self) -> Self {
        self.added.count = self.added.count.wrapping_add(other.added.count);
        self.added.sum = self.added.sum.wrapping_add(other.added.sum);
        self.cleared.extend(&other.cleared);
        self.cleared.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        self.cleared.dedup_by_key(|entry| entry.0);
        self
    }

    /// The sum of the increments in this tally alone, if it has any.
    pub fn amount(&self) -> Option<i64> {
        (self.added.count > 0).then_some(self.added.sum)
    }

    /// Whether it clears any increments.
    pub fn clears(&self) -> bool {
        !self.cleared.is_empty()
    }

    /// The bytes that a version or an operation holds.
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        self.added.write(&mut out);
        out.list(&self.cleared, |(origin, total), out| {
            origin.write(out);
            total.write(out);
        });
        out.into()
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let note = |reader: &mut Reader<'_>| Ok((Origin::read(reader)?, Total::read(reader)?));
        let read = |reader: &mut Reader<'_>| {
            Ok(Self { added: Total::read(reader)?, cleared: reader.list(note)? })
        };
        Reader(bytes).whole(read).ok()
    }

    /// A version's tally. Pages and records are checked as they are decoded, so it has one.
    pub(crate) fn held_in(value: Option<impl AsRef<[u8]>>) -> Self {
        value.and_then(|bytes| Self::decode(bytes.as_ref())).unwrap_or_default()
    }

    /// A counter's value, or `None` if every increment is cleared.
    pub(crate) fn value(row: &Row<impl AsRef<[u8]>>) -> Option<i64> {
        let shares = uncleared(row).map(|(_, added, cleared)| added.sum.wrapping_sub(cleared.sum));
        shares.reduce(i64::wrapping_add)
    }
}

/// Each origin that has increments left: all that it added, and the part that is cleared.
fn uncleared(row: &Row<impl AsRef<[u8]>>) -> impl Iterator<Item = (Origin, Total, Total)> {
    let tallies: Vec<_> =
        row.versions().iter().map(|v| (v.origin, Tally::held_in(v.value.as_ref()))).collect();
    let notes = tallies.iter().fold(Tally::default(), |all, (_, tally)| all.plus(tally)).cleared;
    tallies.into_iter().filter_map(move |(origin, tally)| {
        let note = notes.binary_search_by_key(&origin, |note| note.0);
        let cleared = note.map_or(Total::default(), |at| notes[at].1);
        (tally.added.count > cleared.count).then_some((origin, tally.added, cleared))
    })
}
