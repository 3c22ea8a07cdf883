//! What is kept under a row's key, in the journal and in the index.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use super::{BLOCK_BYTES, Result};
use crate::storage::{ETag, MAX_VALUE_BYTES, StorageError};

/// Larger values stay out of sled, which rewrites a whole node whenever it splits one.
const SMALL_BYTES: usize = 2 << 10;

const INLINE: u8 = 0;
const APART: u8 = 1;

#[derive(Clone)]
pub(super) struct Head {
    pub etag: ETag,
    pub body: Body,
}

#[derive(Clone)]
pub(super) enum Body {
    Inline(Bytes),
    Apart(Extent),
}

/// Where a value lies in the file of values.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub block: u32,
    pub len: u32,
    pub checksum: u32,
}

impl Extent {
    pub fn offset(self) -> u64 {
        u64::from(self.block) * BLOCK_BYTES as u64
    }

    pub fn blocks(self) -> Range<u32> {
        self.block..self.block.saturating_add(self.len.div_ceil(BLOCK_BYTES as u32))
    }
}

impl Head {
    /// Its value, if that is yet to be moved to the file of values.
    pub fn large_value(&self) -> Option<&Bytes> {
        match &self.body {
            Body::Inline(value) if value.len() > SMALL_BYTES => Some(value),
            _ => None,
        }
    }

    pub fn extent(&self) -> Option<Extent> {
        match self.body {
            Body::Inline(_) => None,
            Body::Apart(extent) => Some(extent),
        }
    }

    /// The row's share of the table's digest, which is the same wherever its value lies.
    pub fn digest(&self, key: &[u8]) -> u64 {
        checksum(key, &self.etag.0.to_be_bytes()).into()
    }

    pub fn size(&self) -> usize {
        13 + match &self.body {
            Body::Inline(value) => value.len(),
            Body::Apart(_) => 12,
        }
    }

    pub fn write(&self, key: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u64(self.etag.0);
        match &self.body {
            Body::Inline(value) => {
                out.put_u8(INLINE);
                out.put_slice(value);
            }
            Body::Apart(Extent { block, len, checksum }) => {
                out.put_u8(APART);
                [block, len, checksum].into_iter().for_each(|number| out.put_u32(*number));
            }
        }
        out.put_u32(checksum(key, &out[start..]));
    }

    pub fn decode(key: &[u8], stored: Bytes) -> Result<Self> {
        Self::parse(key, stored).ok_or_else(|| damaged(key))
    }

    fn parse(key: &[u8], mut stored: Bytes) -> Option<Self> {
        let expected = stored.split_off(stored.len().checked_sub(4)?).get_u32();
        if checksum(key, &stored) != expected {
            return None;
        }
        let etag = ETag(stored.try_get_u64().ok()?);
        let body = match stored.try_get_u8().ok()? {
            INLINE => Body::Inline(stored),
            APART => Body::Apart(Extent {
                block: stored.try_get_u32().ok()?,
                len: stored.try_get_u32().ok().filter(|&len| len as usize <= MAX_VALUE_BYTES)?,
                checksum: stored.try_get_u32().ok()?,
            }),
            _ => return None,
        };
        Some(Self { etag, body })
    }
}

pub(super) fn damaged(key: &[u8]) -> StorageError {
    StorageError::Corrupt(format!("row {} fails its checksum", key.escape_ascii()))
}

pub(super) fn checksum(key: &[u8], content: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(content);
    hasher.finalize()
}
