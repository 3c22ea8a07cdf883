//! A tree's state on its way to another site or to a file.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Base, Format, FormatError, Frame, Hlc, KeyRange, Mode, Ops, Origin, Packer, Page, Prepared,
    Row, TxId, Vector,
    codec::{Parsed, Put, Reader},
};

const EXPORT: Format = Format { name: "an export's description", magic: *b"GE", version: 1 };
const CHUNK: Format = Format { name: "a chunk of an export", magic: *b"GC", version: 1 };

/// Names one export. It is drawn at random, so it is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ExportId(pub u64);

impl fmt::Display for ExportId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// What an export holds: the source's rows and prepares exactly as they were at `vector`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    /// Its name.
    pub id: ExportId,
    /// The tree's mode.
    pub mode: Mode,
    /// The source's vector at the start cut.
    pub vector: Vector,
    /// The source's clock at the start cut.
    pub hlc: Hlc,
    /// Versions stamped later are left out, unless this is [`Hlc::ZERO`].
    pub as_of: Hlc,
    /// The keys that it is limited to. With no ranges it holds the whole tree.
    pub ranges: Vec<KeyRange>,
    /// About how many bytes of pages there are.
    pub bytes: u64,
    /// About how many rows there are.
    pub rows: u64,
}

impl Export {
    /// The shipped form.
    pub fn encode(&self) -> Bytes {
        EXPORT.seal(128, |out| {
            out.push(self.mode as u8);
            self.vector.write(out);
            for number in [self.id.0, self.hlc.0, self.as_of.0, self.bytes, self.rows] {
                out.fixed(number);
            }
            out.list(&self.ranges, |range, out| {
                out.blob(&range.start);
                out.option(range.end.as_ref(), |end, out| out.blob(end));
            });
        })
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(bytes: &Bytes) -> Result<Self, FormatError> {
        let key = |reader: &mut Reader<'_>| reader.blob().map(Bytes::copy_from_slice);
        EXPORT.parse(bytes, |reader| {
            Ok(Self {
                mode: Mode::read(reader)?,
                vector: Vector::read(reader)?,
                id: ExportId(reader.fixed()?),
                hlc: Hlc(reader.fixed()?),
                as_of: Hlc(reader.fixed()?),
                bytes: reader.fixed()?,
                rows: reader.fixed()?,
                ranges: reader.list(|r| Ok(KeyRange { start: key(r)?, end: r.option(key)? }))?,
            })
        })
    }

    /// The stored keys that it covers, as ranges that are in order and apart.
    pub fn stored_ranges(&self) -> Vec<KeyRange> {
        stored_ranges(self.mode, &self.ranges)
    }
}

fn stored_ranges(mode: Mode, ranges: &[KeyRange]) -> Vec<KeyRange> {
    match ranges {
        [] => vec![KeyRange::all()],
        _ => KeyRange::normalize(ranges.iter().map(|range| mode.stored_range(range)).collect()),
    }
}

/// Ends an export. Without it the export is incomplete.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trailer {
    /// The end cut: the start cut and every record of the tail.
    pub vector: Vector,
    /// The source's clock at the end cut.
    pub hlc: Hlc,
}

/// One part of an export. All prepares come before any page, and pages come in key order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The export that it belongs to.
    pub export: ExportId,
    /// The tree's mode.
    pub mode: Mode,
    /// The cursor that it answers.
    pub cursor: Bytes,
    /// The cursor that asks for the chunk after it.
    pub next: Bytes,
    /// Prepares that were open at the start cut.
    pub prepared: Vec<Prepared>,
    /// Rows as they were at the start cut.
    pub pages: Vec<Page>,
    /// Records applied since the start cut, in order.
    pub tail: Vec<Frame>,
    /// Present in the last chunk only.
    pub trailer: Option<Trailer>,
}

impl Chunk {
    /// The shipped form. Pages and records are copied as they are.
    pub fn encode(&self) -> Bytes {
        let pages = self.pages.iter().map(|page| page.bytes().len() + 5);
        let size: usize = pages.chain(self.tail.iter().map(Frame::size)).sum();
        CHUNK.seal(size + self.cursor.len() + self.next.len() + 256, |out| {
            out.push(self.mode as u8);
            out.fixed(self.export.0);
            out.blob(&self.cursor);
            out.blob(&self.next);
            out.list(&self.prepared, |prepared, out| {
                prepared.tx.write(out);
                prepared.origin.write(out);
                out.varint(prepared.seq);
                out.fixed(prepared.hlc.0);
                out.blob(&prepared.ops);
            });
            out.list(&self.pages, |page, out| out.blob(page.bytes()));
            Frame::write_all(&self.tail, None, out);
            out.option(self.trailer.as_ref(), |trailer, out| {
                trailer.vector.write(out);
                out.fixed(trailer.hlc.0);
            });
        })
    }

    /// Checks every page and record. They share `bytes`.
    pub fn decode(bytes: &Bytes) -> Result<Self, FormatError> {
        let blob = |reader: &mut Reader<'_>| reader.blob().map(|blob| bytes.slice_ref(blob));
        let mut pages = Vec::new();
        let mut chunk = CHUNK.parse(bytes, |reader| {
            let mode = Mode::read(reader)?;
            let (export, cursor, next) = (ExportId(reader.fixed()?), blob(reader)?, blob(reader)?);
            let prepared = reader.list(|reader| read_prepared(reader, mode, bytes))?;
            pages = reader.list(blob)?;
            let tail = Frame::read_all(reader, mode, &Base::default(), bytes)?;
            let trailer = reader
                .option(|r| Ok(Trailer { vector: Vector::read(r)?, hlc: Hlc(r.fixed()?) }))?;
            Ok(Self { export, mode, cursor, next, prepared, pages: Vec::new(), tail, trailer })
        })?;
        chunk.pages = pages.into_iter().map(Page::decode).collect::<Result<_, _>>()?;
        match chunk.pages.iter().all(|page| page.mode() == chunk.mode) {
            true => Ok(chunk),
            false => Err(CHUNK.damaged("a page is of another merge mode")),
        }
    }

    /// The rows of all its pages, by stored key.
    pub fn rows(&self) -> impl Iterator<Item = (Bytes, Row)> + '_ {
        self.pages.iter().flat_map(Page::rows)
    }

    /// Leaves out keys outside `ranges` and versions stamped after `as_of`, where these are given.
    /// A part of a tree has no use for the tail, so that goes too. A prepare stays even if none of
    /// its keys does, because its commit counts it.
    pub fn restrict(mut self, mode: Mode, ranges: &[KeyRange], as_of: Hlc) -> Self {
        if ranges.is_empty() && as_of == Hlc::ZERO {
            return self;
        }
        let ranges = stored_ranges(mode, ranges);
        let latest = if as_of == Hlc::ZERO { Hlc(u64::MAX) } else { as_of };
        let wanted = |key: &[u8]| {
            let at = ranges.partition_point(|range| !range.ends_after(key));
            ranges.get(at).is_some_and(|range| range.contains(key))
        };
        self.prepared.retain_mut(|prepared| {
            let mut ops = Vec::new();
            Ops(&prepared.ops).iter().filter(|op| wanted(op.key)).for_each(|op| op.write(&mut ops));
            prepared.ops = ops.into();
            prepared.hlc <= latest
        });
        let restrict = |page: &Page| {
            let mut packer = Packer::new(mode, usize::MAX);
            for (key, mut row) in page.slices().filter(|(key, _)| wanted(key)) {
                row.retain(|version| version.hlc <= latest);
                packer.push(key, &row);
            }
            packer.finish()
        };
        Self { pages: self.pages.iter().flat_map(restrict).collect(), tail: Vec::new(), ..self }
    }
}

fn read_prepared(reader: &mut Reader<'_>, mode: Mode, buffer: &Bytes) -> Parsed<Prepared> {
    let (tx, origin) = (TxId::read(reader)?, Origin::read(reader)?);
    let (seq, hlc, ops) = (reader.varint()?, Hlc(reader.fixed()?), reader.blob()?);
    Ops(ops).check(mode)?;
    Ok(Prepared { tx, origin, seq, hlc, ops: buffer.slice_ref(ops) })
}
