//! The envelope that every stored or shipped item wears, and the primitives inside it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Bytes that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum FormatError {
    /// They fail their checksum or make no sense.
    #[error("{what} is damaged: {why}")]
    Damaged {
        /// What was being read.
        what: String,
        /// What is wrong with it.
        why: String,
    },
    /// A later release wrote them.
    #[error("{what} has format version {found}, but this build reads up to {known}; upgrade it")]
    Newer {
        /// What was being read.
        what: String,
        /// Its version.
        found: u8,
        /// The newest version that this build knows.
        known: u8,
    },
}

impl FormatError {
    /// Says more exactly what was being read.
    pub fn of(mut self, name: String) -> Self {
        let (Self::Damaged { what, .. } | Self::Newer { what, .. }) = &mut self;
        *what = name;
        self
    }
}

/// A kind of item. Its bytes are two letters, a version, a body, and a CRC-32 of all of those.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// What errors call it.
    pub name: &'static str,
    /// The two letters.
    pub magic: [u8; 2],
    /// The version that this build writes.
    pub version: u8,
}

impl Format {
    /// Wraps the body that `write` appends, which should come to about `size` bytes.
    pub fn seal(&self, size: usize, write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
        let mut out = Vec::with_capacity(size + 7);
        out.extend([self.magic[0], self.magic[1], self.version]);
        write(&mut out);
        out.extend(crc32fast::hash(&out).to_le_bytes());
        out.into()
    }

    /// Checks the envelope and returns the body.
    pub fn open<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], FormatError> {
        let Some((checked @ [a, b, version, body @ ..], sum)) = bytes.split_last_chunk() else {
            return Err(self.damaged("it is cut short"));
        };
        if [*a, *b] != self.magic {
            return Err(self.damaged("it does not start as one should"));
        }
        if crc32fast::hash(checked) != u32::from_le_bytes(*sum) {
            return Err(self.damaged("its checksum does not match"));
        }
        if *version > self.version {
            let (what, found, known) = (self.name.into(), *version, self.version);
            return Err(FormatError::Newer { what, found, known });
        }
        Ok(body)
    }

    /// The error for an item of this kind that makes no sense.
    pub fn damaged(&self, why: impl ToString) -> FormatError {
        FormatError::Damaged { what: self.name.into(), why: why.to_string() }
    }

    /// Opens the envelope and has `read` consume the whole body.
    pub(crate) fn parse<'a, T>(
        &self,
        bytes: &'a [u8],
        read: impl FnOnce(&mut Reader<'a>) -> Parsed<T>,
    ) -> Result<T, FormatError> {
        Reader(self.open(bytes)?).whole(read).map_err(|why| self.damaged(why))
    }
}

/// A value, or why the bytes hold none.
pub(crate) type Parsed<T> = Result<T, &'static str>;

const CUT_SHORT: &str = "a field runs past the end";

/// The bytes that are still to be read.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn whole<T>(mut self, read: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let value = read(&mut self)?;
        self.0.is_empty().then_some(value).ok_or("there are bytes after its end")
    }

    #[inline]
    pub fn byte(&mut self) -> Parsed<u8> {
        self.0.split_off_first().copied().ok_or(CUT_SHORT)
    }

    #[inline]
    pub fn fixed(&mut self) -> Parsed<u64> {
        let (number, rest) = self.0.split_first_chunk().ok_or(CUT_SHORT)?;
        self.0 = rest;
        Ok(u64::from_le_bytes(*number))
    }

    #[inline]
    pub fn varint(&mut self) -> Parsed<u64> {
        match *self.0 {
            [small @ ..0x80, ref rest @ ..] => {
                self.0 = rest;
                Ok(small.into())
            }
            _ => self.long_varint(),
        }
    }

    #[inline]
    fn long_varint(&mut self) -> Parsed<u64> {
        let (mut number, mut shift) = (0, 0);
        while shift < u64::BITS {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
            shift += 7;
        }
        Err("a number is too long")
    }

    #[inline]
    pub fn blob(&mut self) -> Parsed<&'a [u8]> {
        let length = usize::try_from(self.varint()?).map_err(|_| CUT_SHORT)?;
        self.0.split_off(..length).ok_or(CUT_SHORT)
    }

    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    /// The list grows only as items are read, so a false count allocates nothing.
    pub fn list<T>(&mut self, mut read: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        (0..self.varint()?).map(|_| read(self)).collect()
    }

    pub fn option<T>(&mut self, read: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<Option<T>> {
        (self.byte()? != 0).then(|| read(self)).transpose()
    }
}

/// The inverse of [`Reader`].
pub(crate) trait Put {
    fn fixed(&mut self, number: u64);
    fn varint(&mut self, number: u64);
    fn blob(&mut self, bytes: &[u8]);
    fn list<T>(&mut self, items: &[T], write: impl FnMut(&T, &mut Self));
    fn option<T>(&mut self, item: Option<T>, write: impl FnOnce(T, &mut Self));
}

impl Put for Vec<u8> {
    #[inline]
    fn fixed(&mut self, number: u64) {
        self.extend_from_slice(&number.to_le_bytes());
    }

    #[inline]
    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.push(number as u8);
    }

    #[inline]
    fn blob(&mut self, bytes: &[u8]) {
        self.varint(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }

    fn list<T>(&mut self, items: &[T], mut write: impl FnMut(&T, &mut Self)) {
        self.varint(items.len() as u64);
        items.iter().for_each(|item| write(item, self));
    }

    fn option<T>(&mut self, item: Option<T>, write: impl FnOnce(T, &mut Self)) {
        self.push(item.is_some().into());
        if let Some(item) = item {
            write(item, self);
        }
    }
}
