//! Hashes of key ranges, for finding where two sites differ.

use std::sync::Arc;

use bytes::Bytes;
use grainery_model::{KeyRange, Vector};
use serde::{Deserialize, Serialize};

use crate::{Result, TreeError, limits, link::Link, snapshot::Walk};

/// Hashes taken from one snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digests {
    /// The records that the snapshot reflects.
    pub vector: Vector,
    /// The ranges, in the order they were asked for.
    pub ranges: Vec<RangeDigest>,
}

/// A hash of every version in a range, tombstones included. It does not depend on how the rows
/// are cut into leaves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeDigest {
    /// The keys that it covers.
    pub range: KeyRange,
    /// How many rows they hold.
    pub rows: u64,
    /// The hash. It is random where a page is damaged, so that it matches no other.
    pub hash: u128,
}

pub(super) async fn digests(
    link: &Arc<Link>,
    ranges: Vec<KeyRange>,
    parts: usize,
) -> Result<Digests> {
    limits::within("the number of ranges", ranges.len().max(parts), limits::MAX_RANGES)?;
    let (mut walk, opened) = Walk::open(link, KeyRange::new([], [])).await?;
    let mut digests = Vec::new();
    for range in ranges {
        let stored = &link.mode().stored_range(&range);
        let mut rows_per_part = u64::MAX;
        if parts > 1 {
            rows_per_part = walk.rows_in(stored).await?.div_ceil(parts as u64).max(1);
        }
        walk.seek(stored.clone());
        hash(&mut walk, range, rows_per_part, &mut digests).await?;
    }
    Ok(Digests { vector: opened.vector, ranges: digests })
}

async fn hash(
    walk: &mut Walk,
    range: KeyRange,
    rows_per_part: u64,
    out: &mut Vec<RangeDigest>,
) -> Result<()> {
    let (mode, mut scratch, mut previous) = (walk.link.mode(), Vec::new(), Bytes::new());
    let mut digest = RangeDigest { range, rows: 0, hash: 0 };
    while let Some(piece) = walk.next().await? {
        let page = match walk.stored_page(&piece).await {
            Err(TreeError::Format(error)) => {
                tracing::error!(%error, "a range differs because a page cannot be read");
                digest.hash = digest.hash.wrapping_add(walk.link.client.random().into());
                continue;
            }
            page => page?,
        };
        let (rows, range) = piece.into_rows(mode, page);
        for (key, row) in rows.take_while(|(key, _)| range.ends_after(key)) {
            if digest.rows >= rows_per_part && mode.user_key(&key) != mode.user_key(&previous) {
                let start = Bytes::copy_from_slice(&mode.user_key(&key));
                let range = KeyRange { end: digest.range.end.replace(start.clone()), start };
                out.push(std::mem::replace(&mut digest, RangeDigest { range, rows: 0, hash: 0 }));
            }
            digest.hash = digest.hash.wrapping_add(row.digest(&key, &mut scratch));
            (digest.rows, previous) = (digest.rows + 1, key);
        }
    }
    out.push(digest);
    Ok(())
}
