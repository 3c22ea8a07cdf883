//! Which rows the log has, and which of them hold which records.
//!
//! Each commit group is one row, and rows are numbered from 1. A mark every so many bytes cuts
//! them into segments, which are what is searched for, cached and trimmed.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use grainery_model::{Base, Frame, Vector};
use serde::{Deserialize, Serialize};

const LONGEST_SEGMENT: u64 = 256 << 10;
const MOST_SEGMENT_ROWS: u64 = 256;
const MOST_UNSHARED_ORIGINS: usize = 16;
const CACHED_BYTES: usize = 4 << 20;

/// The log up to and including a row.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Mark<V = Vector> {
    pub position: u64,
    /// The size of all rows so far, trimmed ones included.
    pub bytes: u64,
    pub vector: V,
}

/// Stores marks with their vectors as differences from the last.
pub(super) mod compactly {
    use grainery_model::{Base, Difference};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Mark;

    pub fn serialize<S: Serializer>(marks: &[Mark], out: S) -> Result<S::Ok, S::Error> {
        let base = Base::from(marks.last().map(|last| last.vector.clone()).unwrap_or_default());
        let shorten = |&Mark { position, bytes, ref vector }: &Mark| Mark {
            position,
            bytes,
            vector: base.difference(vector),
        };
        (&base, Vec::from_iter(marks.iter().map(shorten))).serialize(out)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Vec<Mark>, D::Error> {
        let (base, marks) = <(Base, Vec<Mark<Difference>>)>::deserialize(input)?;
        let restore =
            |Mark { position, bytes, vector }| Mark { position, bytes, vector: base.with(vector) };
        Ok(marks.into_iter().map(restore).collect())
    }
}

/// What rows' vectors are stored as differences from, each with the first position to use it.
/// Each restart adds an origin, and this keeps the old ones out of every row.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Bases(Vec<(u64, Base)>);

impl Bases {
    pub fn at(&self, position: u64) -> Base {
        let earlier = &self.0[..self.0.partition_point(|(first, _)| *first <= position)];
        earlier.last().map(|(_, base)| base.clone()).unwrap_or_default()
    }

    pub fn latest(&self) -> Base {
        self.at(u64::MAX)
    }

    /// Makes the vector the base from `position` on, if it has strayed far from the last.
    pub fn renew(&mut self, position: u64, vector: &mut Vector) -> bool {
        let has_strayed = vector.unshared() > MOST_UNSHARED_ORIGINS;
        if has_strayed {
            self.0.push((position, Base::from(vector.clone())));
            *vector = self.latest().into();
        }
        has_strayed
    }

    fn forget_before(&mut self, position: u64) {
        self.0.drain(..self.0.partition_point(|(first, _)| *first <= position).saturating_sub(1));
    }
}

pub(super) enum Segment<'a> {
    Held(&'a [Frame]),
    /// The positions of its rows.
    Stored(Range<u64>),
}

pub(super) struct Log {
    /// All up to here is trimmed.
    pub start: Mark,
    /// The end of each closed segment.
    marks: VecDeque<Mark>,
    pub end: Mark,
    /// What it cannot supply: all before its start, and what handoffs have brought.
    pub floor: Vector,
    pub bases: Bases,
    segment_bytes: u64,
    /// The frames after the last mark.
    open: Vec<Frame>,
    /// Closed segments, by their first position, oldest in use first.
    cache: VecDeque<(u64, Arc<[Frame]>, usize)>,
}

impl Log {
    /// A log that ends at the last of the marks.
    pub fn new(start: Mark, marks: &[Mark], floor: Vector, bases: Bases, max_bytes: u64) -> Self {
        let marks: VecDeque<_> =
            marks.iter().filter(|mark| mark.position > start.position).cloned().collect();
        let end = marks.back().unwrap_or(&start).clone();
        let segment_bytes = LONGEST_SEGMENT.min(max_bytes / 8);
        Self {
            start,
            marks,
            end,
            floor,
            bases,
            segment_bytes,
            open: Vec::new(),
            cache: VecDeque::new(),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.end.bytes - self.start.bytes
    }

    /// Notes a durable row, after which the tree's vector is `vector`.
    pub fn push(&mut self, frames: Vec<Frame>, bytes: usize, vector: &Vector) {
        self.end.position += 1;
        self.end.bytes += bytes as u64;
        self.end.vector.clone_from(vector);
        self.open.extend(frames);
        let last = self.last_mark();
        if self.end.bytes - last.bytes >= self.segment_bytes
            || self.end.position - last.position >= MOST_SEGMENT_ROWS
        {
            self.close_segment();
        }
    }

    /// Puts a mark at the end, and returns all that there are.
    pub fn cut(&mut self) -> Vec<Mark> {
        self.close_segment();
        self.marks.iter().cloned().collect()
    }

    fn close_segment(&mut self) {
        let first = self.last_mark().position + 1;
        if first <= self.end.position {
            self.marks.push_back(self.end.clone());
            let frames = std::mem::take(&mut self.open).into();
            self.remember(first, frames);
        }
    }

    fn last_mark(&self) -> &Mark {
        self.marks.back().unwrap_or(&self.start)
    }

    pub fn remember(&mut self, first: u64, frames: Arc<[Frame]>) {
        let size = frames.iter().map(|frame| frame.size() + size_of::<Frame>()).sum();
        self.cache.push_back((first, frames, size));
        while self.cache.len() > 1
            && self.cache.iter().map(|held| held.2).sum::<usize>() > CACHED_BYTES
        {
            self.cache.pop_front();
        }
    }

    /// The first segment that holds a record which the reader lacks.
    pub fn find(&self, has: impl Fn(&Vector) -> bool) -> Segment<'_> {
        let index = self.marks.partition_point(|mark| has(&mark.vector));
        let Some(end) = self.marks.get(index) else { return Segment::Held(&self.open) };
        let first =
            index.checked_sub(1).map_or(&self.start, |before| &self.marks[before]).position + 1;
        match self.cache.iter().find(|held| held.0 == first) {
            Some((_, frames, _)) => Segment::Held(frames),
            None => Segment::Stored(first..end.position + 1),
        }
    }

    /// The end of the first closed segment.
    pub fn oldest(&self) -> Option<&Mark> {
        self.marks.front()
    }

    /// Forgets that segment.
    pub fn trim(&mut self) {
        if let Some(mark) = self.marks.pop_front() {
            self.floor.join(&mark.vector);
            self.cache.retain(|held| held.0 > mark.position);
            self.bases.forget_before(mark.position + 1);
            self.start = mark;
        }
    }
}
