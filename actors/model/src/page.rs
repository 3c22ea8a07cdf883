//! Rows packed in key order: the unit that is stored, cached and shipped.

use std::{iter::Peekable, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{
    Format, FormatError, Hlc, Millis, Mode, Origin, Patch, Row, Tally, Version,
    codec::{Parsed, Put, Reader},
};

const PAGE: Format = Format { name: "a page", magic: *b"GP", version: 1 };
const CHECKSUM_BYTES: usize = 4;
const HAS_VALUE: u64 = 1;
const HAS_EXPIRY: u64 = 2;
const FLAG_BITS: u32 = 2;

type SliceRow<'a> = Row<&'a [u8]>;

/// One or more rows in key order, checked and immutable. Clones share the bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Bytes", into = "Bytes")]
pub struct Page(Arc<Contents>);

#[derive(Debug, PartialEq, Eq)]
struct Contents {
    bytes: Bytes,
    mode: Mode,
    origins: SmallVec<[Origin; 2]>,
    summary: Summary,
    /// Where the rows start in `bytes`.
    start: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Summary {
    rows: usize,
    /// Where the last row starts, counted from the first.
    last: usize,
    dead_from: Millis,
}

impl Summary {
    const EMPTY: Self = Self { rows: 0, last: 0, dead_from: Millis::NEVER };

    #[inline]
    fn add(&mut self, offset: usize, dead_from: Millis) {
        *self =
            Self { rows: self.rows + 1, last: offset, dead_from: self.dead_from.min(dead_from) };
    }
}

impl Page {
    /// Checks the checksum and every row.
    pub fn decode(bytes: Bytes) -> Result<Self, FormatError> {
        let (mode, origins, length, summary) = PAGE.parse(&bytes, |reader| {
            let (mode, origins) = (Mode::read(reader)?, reader.list(Origin::read)?);
            let rows = reader.rest();
            let summary = check_rows(rows, mode, &origins)?;
            Ok((mode, origins.into(), rows.len(), summary))
        })?;
        let start = bytes.len() - CHECKSUM_BYTES - length;
        Ok(Self(Arc::new(Contents { bytes, mode, origins, summary, start })))
    }

    /// The stored and shipped form.
    pub fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }

    /// The mode of its tree.
    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    /// How many rows it holds.
    pub fn row_count(&self) -> usize {
        self.0.summary.rows
    }

    /// Its lowest key.
    pub fn first_key(&self) -> &[u8] {
        self.key_at(0)
    }

    /// Its highest key.
    pub fn last_key(&self) -> &[u8] {
        self.key_at(self.0.summary.last)
    }

    /// The earliest moment from which one of its rows is deleted or expired.
    pub fn dead_from(&self) -> Millis {
        self.0.summary.dead_from
    }

    /// Its rows, as slices of the page.
    pub fn slices(&self) -> impl Iterator<Item = (&[u8], Row<&[u8]>)> {
        let mut reader = self.reader(0);
        std::iter::from_fn(move || read_row(&mut reader, &self.0.origins).ok())
    }

    /// Its rows, sharing the page's bytes.
    pub fn rows(&self) -> Rows {
        Rows::new(self.mode(), Some(self.clone()), Vec::new())
    }

    #[inline]
    fn reader(&self, offset: usize) -> Reader<'_> {
        let Contents { bytes, start, .. } = &*self.0;
        Reader(&bytes[start + offset..bytes.len() - CHECKSUM_BYTES])
    }

    /// Where the rest of `reader` starts, counted from the first row.
    #[inline]
    fn offset_of(&self, reader: Reader<'_>) -> usize {
        self.0.bytes.len() - CHECKSUM_BYTES - self.0.start - reader.0.len()
    }

    #[inline]
    fn key_at(&self, offset: usize) -> &[u8] {
        self.reader(offset).blob().unwrap_or_default()
    }

    /// The row at `offset`, and the offset of the next.
    #[inline(always)]
    pub(crate) fn row_at(&self, offset: usize) -> Option<(&[u8], SliceRow<'_>, usize)> {
        let mut reader = self.reader(offset);
        let (key, row) = read_row(&mut reader, &self.0.origins).ok()?;
        Some((key, row, self.offset_of(reader)))
    }
}

impl TryFrom<Bytes> for Page {
    type Error = FormatError;

    fn try_from(bytes: Bytes) -> Result<Self, FormatError> {
        Self::decode(bytes)
    }
}

impl From<Page> for Bytes {
    fn from(page: Page) -> Self {
        page.bytes().clone()
    }
}

#[inline(always)]
fn read_row<'a>(reader: &mut Reader<'a>, origins: &[Origin]) -> Parsed<(&'a [u8], Row<&'a [u8]>)> {
    let (key, mut row) = (reader.blob()?, Row::default());
    for _ in 0..reader.varint()? {
        let tag = reader.varint()?;
        let origin = *origins.get((tag >> FLAG_BITS) as usize).ok_or("an origin is not listed")?;
        let (seq, hlc) = (reader.varint()?, Hlc(reader.fixed()?));
        let expires = if tag & HAS_EXPIRY == 0 { Millis::NEVER } else { Millis(reader.varint()?) };
        let value = if tag & HAS_VALUE == 0 { None } else { Some(reader.blob()?) };
        row.0.push(Version { origin, seq, hlc, expires, value });
    }
    Ok((key, row))
}

fn check_rows(rows: &[u8], mode: Mode, origins: &[Origin]) -> Parsed<Summary> {
    let (mut reader, mut summary, mut previous) = (Reader(rows), Summary::EMPTY, None);
    while summary.rows == 0 || !reader.0.is_empty() {
        let offset = rows.len() - reader.0.len();
        let (key, row) = read_row(&mut reader, origins)?;
        if previous.replace(key).is_some_and(|previous| previous >= key) {
            return Err("its keys are out of order");
        }
        if row.is_empty() || !row.0.is_sorted_by(|a, b| a.origin < b.origin) {
            return Err("a row's versions are missing or out of order");
        }
        if mode == Mode::PnCounter
            && row.0.iter().any(|v| v.value.and_then(Tally::decode).is_none())
        {
            return Err("a counter holds no tally");
        }
        summary.add(offset, row.dead_from(mode));
    }
    Ok(summary)
}

/// A page's rows with patches applied, in key order.
#[derive(Debug)]
pub struct Rows {
    mode: Mode,
    page: Option<Page>,
    offset: usize,
    patches: Peekable<std::vec::IntoIter<(Bytes, Patch)>>,
}

impl Rows {
    /// `patches` are in key order, and those of one key in the order they were made.
    pub fn new(mode: Mode, page: Option<Page>, patches: Vec<(Bytes, Patch)>) -> Self {
        Self { mode, page, offset: 0, patches: patches.into_iter().peekable() }
    }

    /// Skips the page's rows before `key`.
    pub fn starting_at(mut self, key: &[u8]) -> Self {
        while let Some((held, _, next)) = self.page.as_ref().and_then(|p| p.row_at(self.offset))
            && held < key
        {
            self.offset = next;
        }
        self
    }

    /// Packs the rows before `end`. Those that no patch touches are copied straight across.
    pub fn pack(mut self, end: Option<&[u8]>, packer: &mut Packer) {
        let page = self.page.clone();
        packer.rows.reserve(page.as_ref().map_or(0, |page| 2 * page.bytes().len()));
        loop {
            let limit = self.patches.peek().map(|(key, _)| &key[..]).into_iter().chain(end).min();
            while let Some((key, row, next)) = page.as_ref().and_then(|p| p.row_at(self.offset))
                && limit.is_none_or(|limit| key < limit)
            {
                packer.push(key, &row);
                self.offset = next;
            }
            match self.next() {
                Some((key, row)) if end.is_none_or(|end| *key < *end) => packer.push(&key, &row),
                _ => return,
            }
        }
    }
}

impl Iterator for Rows {
    type Item = (Bytes, Row);

    #[inline]
    fn next(&mut self) -> Option<(Bytes, Row)> {
        loop {
            let stored =
                self.page.as_ref().and_then(|page| Some((page, page.row_at(self.offset)?)));
            let (key, mut row) = match (stored, self.patches.peek()) {
                (Some((page, (key, row, next))), patch) if patch.is_none_or(|p| *key <= *p.0) => {
                    self.offset = next;
                    (page.bytes().slice_ref(key), row.share(page.bytes()))
                }
                (_, patch) => (patch?.0.clone(), Row::default()),
            };
            while let Some((_, patch)) = self.patches.next_if(|(patched, _)| *patched == key) {
                patch.apply(self.mode, &mut row);
            }
            if !row.is_empty() {
                return Some((key, row));
            }
        }
    }
}

/// Packs rows, given in key order, into pages.
#[derive(Debug)]
pub struct Packer {
    mode: Mode,
    page_bytes: usize,
    origins: Vec<Origin>,
    rows: Vec<u8>,
    /// Where each row starts, and when it is dead from.
    starts: Vec<(usize, Millis)>,
    pages: Vec<Page>,
}

impl Packer {
    /// A page ends with the row that takes it to `page_bytes`.
    pub fn new(mode: Mode, page_bytes: usize) -> Self {
        let (origins, rows, starts, pages) = Default::default();
        Self { mode, page_bytes, origins, rows, starts, pages }
    }

    /// Adds a row, unless it is empty.
    pub fn push(&mut self, key: &[u8], row: &Row<impl AsRef<[u8]>>) {
        if row.is_empty() {
            return;
        }
        self.starts.push((self.rows.len(), row.dead_from(self.mode)));
        self.rows.blob(key);
        self.rows.list(&row.0, |version, out| {
            let listed = self.origins.iter().position(|origin| *origin == version.origin);
            let index = listed.unwrap_or_else(|| {
                self.origins.push(version.origin);
                self.origins.len() - 1
            });
            let expires = version.expires != Millis::NEVER;
            let flags =
                u64::from(version.value.is_some()) * HAS_VALUE + u64::from(expires) * HAS_EXPIRY;
            out.varint((index as u64) << FLAG_BITS | flags);
            out.varint(version.seq);
            out.fixed(version.hlc.0);
            if expires {
                out.varint(version.expires.0);
            }
            if let Some(value) = &version.value {
                out.blob(value.as_ref());
            }
        });
        if self.rows.len() >= self.page_bytes {
            self.end_pages(usize::MAX);
        }
    }

    /// Takes the pages that are full.
    pub fn take_full(&mut self) -> Vec<Page> {
        std::mem::take(&mut self.pages)
    }

    /// Ends the last page and takes all that are left.
    pub fn finish(&mut self) -> Vec<Page> {
        self.end_pages(usize::MAX);
        self.take_full()
    }

    /// The same, but a last page over `most_bytes` is cut into even ones of about `part_bytes`.
    pub fn finish_within(&mut self, most_bytes: usize, part_bytes: usize) -> Vec<Page> {
        let size = self.rows.len() + self.overhead();
        self.end_pages(if size > most_bytes {
            size / size.div_ceil(part_bytes.max(1))
        } else {
            usize::MAX
        });
        self.take_full()
    }

    fn overhead(&self) -> usize {
        size_of::<Origin>() * self.origins.len() + 10
    }

    fn end_pages(&mut self, page_bytes: usize) {
        let mut rest = &self.starts[..];
        while let Some(&(first, _)) = rest.first() {
            let starts;
            (starts, rest) =
                rest.split_at(rest.partition_point(|(start, _)| start - first < page_bytes.max(1)));
            let rows = &self.rows[first..rest.first().map_or(self.rows.len(), |(next, _)| *next)];
            let bytes = PAGE.seal(rows.len() + self.overhead(), |out| {
                out.push(self.mode as u8);
                out.list(&self.origins, |origin, out| origin.write(out));
                out.extend_from_slice(rows);
            });
            let mut summary = Summary::EMPTY;
            starts.iter().for_each(|(start, dead_from)| summary.add(start - first, *dead_from));
            let (start, origins) =
                (bytes.len() - CHECKSUM_BYTES - rows.len(), self.origins[..].into());
            self.pages.push(Page(Arc::new(Contents {
                bytes,
                mode: self.mode,
                origins,
                summary,
                start,
            })));
        }
        self.origins.clear();
        self.rows.clear();
        self.starts.clear();
    }
}
