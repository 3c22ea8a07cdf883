//! The rows as readers see them: the journal's changes, on top of the index.

use std::{
    fs::File,
    ops::Bound::{Excluded, Included},
};

use bytes::Bytes;

use super::{
    Result,
    head::{Body, Head},
    index::Index,
    journal::Changes,
    values,
};
use crate::storage::Row;

const SLICE_ROWS: usize = 256;
const SLICE_BYTES: usize = 256 << 10;

pub(super) struct Table {
    /// Or why the store cannot be used.
    pub index: Result<Index>,
    /// Only what has been synced.
    pub recent: Changes,
    pub values: File,
}

/// The start of a scan, and the key to go on from if there may be more.
pub(super) struct Slice {
    pub rows: Vec<(Bytes, Row)>,
    pub resume: Option<Vec<u8>>,
}

impl Table {
    pub fn index(&self) -> Result<&Index> {
        self.index.as_ref().map_err(Clone::clone)
    }

    pub fn head(&self, key: &[u8]) -> Result<Option<Head>> {
        let index = self.index()?;
        self.recent.get(key).map_or_else(|| index.get(key), |head| Ok(head.clone()))
    }

    pub fn read(&self, key: &[u8]) -> Result<Option<Row>> {
        self.head(key)?.map(|head| self.row(key, head)).transpose()
    }

    /// The heads from `from` up to `to`, which is later.
    pub fn heads<'a>(
        &'a self,
        from: &[u8],
        to: &[u8],
    ) -> Result<impl Iterator<Item = Result<(Bytes, Head)>> + use<'a>> {
        let is_current = |entry: &Result<(Bytes, Head)>| {
            !entry.as_ref().is_ok_and(|(key, _)| self.recent.contains_key(key))
        };
        let mut older = self.index()?.range(from, to).filter(is_current).peekable();
        let newer = self.recent.range::<[u8], _>((Included(from), Excluded(to)));
        let mut newer =
            newer.filter_map(|(key, head)| Some((key.clone(), head.clone()?))).peekable();
        Ok(std::iter::from_fn(move || {
            let is_first = |(key, _): &(Bytes, Head)| {
                older.peek().is_none_or(|next| next.as_ref().is_ok_and(|next| *key < next.0))
            };
            newer.next_if(is_first).map(Ok).or_else(|| older.next())
        }))
    }

    pub fn slice(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Slice> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for entry in self.heads(from, to)? {
            let (key, head) = entry?;
            let row = self.row(&key, head)?;
            bytes += row.value.len();
            rows.push((key.clone(), row));
            if rows.len() >= limit.min(SLICE_ROWS) || bytes >= SLICE_BYTES {
                return Ok(Slice { rows, resume: Some([&key[..], &[0]].concat()) });
            }
        }
        Ok(Slice { rows, resume: None })
    }

    fn row(&self, key: &[u8], Head { etag, body }: Head) -> Result<Row> {
        let value = match body {
            Body::Inline(value) => value,
            Body::Apart(extent) => values::read(&self.values, key, extent)?,
        };
        Ok(Row { etag, value })
    }
}
