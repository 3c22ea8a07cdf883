//! Runs of records, as the log stores them and as sites ship them.

use std::sync::Arc;

use bytes::Bytes;

use crate::{
    Base, Difference, Format, FormatError, Hlc, Mode, Origin, Record, Stamp, Vector,
    codec::{Parsed, Put, Reader},
};

const RECORDS: Format = Format { name: "a batch of records", magic: *b"GR", version: 1 };

/// Consecutive records of one origin, written with nothing else arriving in between. Each has the
/// sequence number and the clock reading after the last one's, so they share one header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Who wrote them.
    pub origin: Origin,
    /// The author's vector just before the first record.
    pub seen: Arc<Vector>,
    /// The first record's clock reading.
    pub hlc: Hlc,
    /// How many records there are.
    pub count: u64,
    /// The records, as [`Record::write`] packs them.
    pub body: Bytes,
}

impl Frame {
    /// The sequence number of the last record.
    pub fn last_seq(&self) -> u64 {
        self.seen.get(self.origin) + self.count
    }

    /// The clock reading of the last record.
    pub fn last_hlc(&self) -> Hlc {
        Hlc(self.hlc.0 + self.count.saturating_sub(1))
    }

    /// The records, each with its stamp.
    pub fn records(&self) -> impl Iterator<Item = (Record<'_>, Stamp<'_>)> {
        let (origin, seen) = (self.origin, &self.seen);
        let (before, mut reader) = (seen.get(origin), Reader(&self.body));
        (0..self.count).map_while(move |n| {
            let stamp = Stamp { origin, seq: before + n + 1, hlc: Hlc(self.hlc.0 + n), seen };
            Some((Record::read(&mut reader).ok()?, stamp))
        })
    }

    /// The records that `vector` does not cover, if there are any.
    pub fn after(&self, vector: &Vector) -> Option<Self> {
        let skipped = vector.get(self.origin).saturating_sub(self.seen.get(self.origin));
        if skipped == 0 || skipped >= self.count {
            return (skipped < self.count).then(|| self.clone());
        }
        let mut seen = Vector::clone(&self.seen);
        seen.raise(self.origin, vector.get(self.origin));
        let body = self.body.slice(self.first(skipped, usize::MAX).body.len()..);
        let (hlc, count) = (Hlc(self.hlc.0 + skipped), self.count - skipped);
        Some(Self { origin: self.origin, seen: seen.into(), hlc, count, body })
    }

    /// The leading records that fit both limits. There may be none.
    pub fn first(&self, max_records: u64, max_bytes: usize) -> Self {
        if self.count <= max_records && self.body.len() <= max_bytes {
            return self.clone();
        }
        let (mut reader, mut count, mut length) = (Reader(&self.body), 0, 0);
        while count < max_records && Record::read(&mut reader).is_ok() {
            let end = self.body.len() - reader.0.len();
            if end > max_bytes {
                break;
            }
            (count, length) = (count + 1, end);
        }
        Self { count, body: self.body.slice(..length), ..self.clone() }
    }

    /// About its encoded size. That is no larger in a log whose base its vector shares.
    pub fn size(&self) -> usize {
        self.body.len() + Self::overhead(self.seen.unshared())
    }

    /// The same for a frame with no records, whose vector has this many entries of its own.
    pub fn overhead(origins: usize) -> usize {
        26 * origins + 56
    }

    /// Vectors are written as differences: from the base that the reader is known to have, or else
    /// from one that is written first.
    pub(crate) fn write_all(frames: &[Self], known: Option<&Base>, out: &mut Vec<u8>) {
        let first = frames.first().filter(|_| known.is_none());
        let given = first.map(|first| Vector::clone(&first.seen)).unwrap_or_default();
        given.write(out);
        let base = known.cloned().unwrap_or_else(|| given.into());
        out.list(frames, |frame, out| frame.write(&base, out));
    }

    pub(crate) fn read_all(
        reader: &mut Reader<'_>,
        mode: Mode,
        known: &Base,
        buffer: &Bytes,
    ) -> Parsed<Vec<Self>> {
        let given = Base::from(Vector::read(reader)?);
        let base = if given.is_empty() { known } else { &given };
        reader.list(|reader| Self::read(reader, mode, base, buffer))
    }

    fn write(&self, base: &Base, out: &mut Vec<u8>) {
        self.origin.write(out);
        base.difference(&self.seen).write(out);
        out.fixed(self.hlc.0);
        out.varint(self.count);
        out.blob(&self.body);
    }

    fn read(reader: &mut Reader<'_>, mode: Mode, base: &Base, buffer: &Bytes) -> Parsed<Self> {
        let (origin, seen) = (Origin::read(reader)?, base.with(Difference::read(reader)?));
        let (hlc, count, body) = (reader.fixed()?, reader.varint()?, reader.blob()?);
        if count == 0 || hlc.max(seen.get(origin)).checked_add(count).is_none() {
            return Err("a frame's numbers are out of range");
        }
        Reader(body)
            .whole(|body| (0..count).try_for_each(|_| Record::read(body)?.ops().check(mode)))?;
        Ok(Self { origin, seen: seen.into(), hlc: Hlc(hlc), count, body: buffer.slice_ref(body) })
    }
}

/// Frames in an order that respects their dependencies: a row of the log, or a shipped batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Records {
    /// The mode of the tree that they were written to.
    pub mode: Mode,
    /// The frames.
    pub frames: Vec<Frame>,
}

impl Records {
    /// How many records there are.
    pub fn count(&self) -> usize {
        self.frames.iter().map(|frame| frame.count as usize).sum()
    }

    /// The shipped form.
    pub fn encode(&self) -> Bytes {
        self.encode_over(None)
    }

    /// The same, but shorter, if the reader is known to have a base.
    pub fn encode_over(&self, known: Option<&Base>) -> Bytes {
        RECORDS.seal(self.frames.iter().map(Frame::size).sum(), |out| {
            out.push(self.mode as u8);
            Frame::write_all(&self.frames, known, out);
        })
    }

    /// Checks every record. The frames share `bytes`.
    pub fn decode(bytes: &Bytes) -> Result<Self, FormatError> {
        Self::decode_over(bytes, &Base::default())
    }

    /// The inverse of [`encode_over`](Self::encode_over).
    pub fn decode_over(bytes: &Bytes, known: &Base) -> Result<Self, FormatError> {
        RECORDS.parse(bytes, |reader| {
            let mode = Mode::read(reader)?;
            Ok(Self { mode, frames: Frame::read_all(reader, mode, known, bytes)? })
        })
    }
}
