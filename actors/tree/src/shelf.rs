//! Where a tree's rows live in storage, and the form of those that are not pages or records.

use bytes::Bytes;
use grainery::storage::{ETag, Row, Store};
use grainery_model::{Format, FormatError, KeyRange};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Result, TreeError};

const HEADS: &str = "tree/head/";
const NOTE: Format = Format { name: "a row", magic: *b"GN", version: 1 };
const SCAN_ROWS: usize = 256;

/// A kind of row that a tree has many of.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Kind {
    /// The one row that says what is kept, and for whom.
    State = b'm',
    /// A commit group's records, by position.
    Log = b'l',
    /// A checkpoint, by its number and part.
    Checkpoint = b'c',
    /// Marks a page that no checkpoint lists yet, by the activation that asked for it and its id.
    Unlisted = b'u',
    /// A transaction's outcome, by its id.
    Decision = b'd',
    /// The state of a staging area, by its slot.
    Staging = b's',
    /// What staged chunks listed, by slot and part.
    StagedPages = b'p',
    /// The records that staged chunks brought, by slot and part.
    StagedTail = b't',
}

/// One tree's share of the site's storage.
#[derive(Clone)]
pub(crate) struct Shelf {
    pub tree: String,
    pub store: Store,
}

impl Shelf {
    /// The key of the row that every commit of the log depends on.
    pub fn head(&self) -> Bytes {
        format!("{HEADS}{}", self.tree).into()
    }

    /// Keys sort by their numbers. With fewer numbers than its kind has, this is a prefix.
    pub fn key(&self, kind: Kind, numbers: &[u64]) -> Bytes {
        let mut key = Vec::with_capacity(self.tree.len() + 11 + 8 * numbers.len());
        key.extend_from_slice(b"tree/rows/");
        key.extend_from_slice(self.tree.as_bytes());
        key.extend([0, kind as u8]);
        numbers.iter().for_each(|number| key.extend(number.to_be_bytes()));
        key.into()
    }

    /// The first `limit` rows of a kind whose numbers start with `numbers`.
    pub async fn first(
        &self,
        kind: Kind,
        numbers: &[u64],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>> {
        scan(&self.store, KeyRange::prefix(self.key(kind, numbers)), limit).await
    }

    /// All rows of a kind whose numbers start with `numbers`.
    pub async fn all(&self, kind: Kind, numbers: &[u64]) -> Result<Vec<(Bytes, Row)>> {
        self.first(kind, numbers, usize::MAX).await
    }

    /// Reads and decodes a row that [`note`] encoded.
    pub async fn read<T: DeserializeOwned>(
        &self,
        key: &[u8],
        what: &str,
    ) -> Result<Option<(T, ETag)>> {
        let row = self.store.read(key).await?;
        row.map(|row| Ok((self.decode(&row.value, what)?, row.etag))).transpose()
    }

    /// The inverse of [`note`].
    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8], what: &str) -> Result<T> {
        decode_note(bytes).map_err(|error| self.name(error, what))
    }

    /// Says which of this tree's rows could not be read.
    pub fn name(&self, error: FormatError, what: &str) -> TreeError {
        error.of(format!("{what} of the tree {:?}", self.tree)).into()
    }

    pub fn missing(&self, what: &str) -> TreeError {
        self.damaged(what, "it is missing")
    }

    pub fn damaged(&self, what: &str, why: &str) -> TreeError {
        self.name(NOTE.damaged(why), what)
    }
}

/// Encodes one of the tree's own small structures.
pub(crate) fn note(value: &impl Serialize) -> Bytes {
    NOTE.seal(128, |out| {
        rmp_serde::encode::write(out, value).expect("plain data can be written to memory");
    })
}

pub(crate) fn decode_note<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FormatError> {
    rmp_serde::from_slice(NOTE.open(bytes)?).map_err(|why| NOTE.damaged(why))
}

/// The numbers that end a key.
pub(crate) fn numbers<const N: usize>(key: &[u8]) -> [u64; N] {
    let words = key.as_rchunks().1;
    let word = |n: usize| words.get((words.len() + n).wrapping_sub(N));
    std::array::from_fn(|n| word(n).map_or(0, |word| u64::from_be_bytes(*word)))
}

/// The names of the trees that have been written to.
pub(crate) async fn tree_names(store: &Store) -> Result<Vec<String>> {
    let heads = scan(store, KeyRange::prefix(HEADS), usize::MAX).await?;
    Ok(heads.iter().map(|(key, _)| String::from_utf8_lossy(&key[HEADS.len()..]).into()).collect())
}

async fn scan(store: &Store, range: KeyRange, limit: usize) -> Result<Vec<(Bytes, Row)>> {
    let (mut from, to) = (range.start.to_vec(), range.end.unwrap_or_default());
    let mut rows = Vec::new();
    loop {
        let wanted = SCAN_ROWS.min(limit - rows.len());
        let found = store.scan(&from, &to, wanted).await?;
        let exhausted = found.len() < wanted;
        rows.extend(found);
        match rows.last() {
            Some((last, _)) if !exhausted && rows.len() < limit => from = [last, &[0][..]].concat(),
            _ => return Ok(rows),
        }
    }
}
