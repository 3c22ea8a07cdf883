//! The bytes stored under a row's own key.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use crate::storage::{ETag, MAX_VALUE_BYTES, StorageError};

/// Larger pieces could make a sled node into a blob file, which sled never syncs.
pub(super) const PIECE_BYTES: usize = 64 << 10;

const INLINE: u8 = 0;
const SPLIT: u8 = 1;

pub(super) struct Head {
    pub etag: ETag,
    pub body: Body,
}

pub(super) enum Body {
    Inline(Bytes),
    Split(Split),
}

/// A value held in consecutively numbered pieces.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub first: u64,
    pub len: u32,
    pub checksum: u32,
}

impl Split {
    pub fn pieces(self) -> Range<u64> {
        self.first..self.first.saturating_add(u64::from(self.len).div_ceil(PIECE_BYTES as u64))
    }
}

impl Head {
    pub fn encode(&self, key: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(match &self.body {
            Body::Inline(value) => 13 + value.len(),
            Body::Split(_) => 29,
        });
        out.put_u64(self.etag.0);
        match &self.body {
            Body::Inline(value) => {
                out.put_u8(INLINE);
                out.put_slice(value);
            }
            Body::Split(split) => {
                out.put_u8(SPLIT);
                out.put_u64(split.first);
                out.put_u32(split.len);
                out.put_u32(split.checksum);
            }
        }
        out.put_u32(checksum(key, &out));
        out
    }

    pub fn decode(key: &[u8], stored: sled::IVec) -> Result<Self, StorageError> {
        Self::parse(key, Bytes::from_owner(stored)).ok_or_else(|| damaged(key))
    }

    fn parse(key: &[u8], mut stored: Bytes) -> Option<Self> {
        let expected = stored.split_off(stored.len().checked_sub(4)?).get_u32();
        if checksum(key, &stored) != expected {
            return None;
        }
        let etag = ETag(stored.try_get_u64().ok()?);
        let body = match stored.try_get_u8().ok()? {
            INLINE => Body::Inline(stored),
            SPLIT => Body::Split(Split {
                first: stored.try_get_u64().ok()?,
                len: stored.try_get_u32().ok().filter(|&len| len as usize <= MAX_VALUE_BYTES)?,
                checksum: stored.try_get_u32().ok()?,
            }),
            _ => return None,
        };
        Some(Self { etag, body })
    }

    pub fn split(&self) -> Option<Split> {
        match self.body {
            Body::Inline(_) => None,
            Body::Split(split) => Some(split),
        }
    }
}

/// A stored head's share of the table's digest: the checksum that ends it.
pub(super) fn digest(stored: &[u8]) -> u64 {
    stored.last_chunk().map_or(0, |&checksum| u32::from_be_bytes(checksum).into())
}

pub(super) fn damaged(key: &[u8]) -> StorageError {
    StorageError::Corrupt(format!("row {} fails its checksum", key.escape_ascii()))
}

fn checksum(key: &[u8], content: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(content);
    hasher.finalize()
}
