//! Finds the key ranges in which two sites differ.

use std::time::Duration;

use grainery_tree::{KeyRange, RangeDigest, Replica};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::{Handler, ReplicationError, ReplicationOptions, Result, Route, SnapshotTransport};

/// The most parts that a differing range is cut into.
const FAN_OUT: usize = 64;
/// A range with no more rows than this is not cut again.
const SMALL_RANGE_ROWS: u64 = 16;
const MAX_ROUNDS: usize = 8;
/// How long writes in flight are given to land before the next round.
const SETTLING: Duration = Duration::from_millis(250);

/// How a tree compares with a peer's copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// The ranges whose rows differ, in order. Empty if the sites agree.
    pub differing: Vec<KeyRange>,
    /// How many of this site's rows were compared.
    pub rows: u64,
    /// Whether the differences are damage. If not, the sites had not yet applied the same records,
    /// and the differences may be only lag.
    pub conclusive: bool,
}

/// A range that matches once is cleared for good, so damage shows even while writes go on.
pub(crate) async fn compare(
    replica: &Replica,
    transport: &dyn SnapshotTransport,
    route: &Route,
    options: &ReplicationOptions,
) -> Result<Verification> {
    let whole = replica.digests(KeyRange::all(), FAN_OUT).await?;
    let rows = whole.ranges.iter().map(|digest| digest.rows).sum();
    let (mut ours, mut round) = (whole, 1);
    loop {
        let ranges = ours.ranges.iter().map(|digest| digest.range.clone()).collect();
        let theirs =
            timeout(options.peer_timeout, transport.digests(route.clone(), ranges)).await??;
        if theirs.ranges.len() != ours.ranges.len() {
            return Err(ReplicationError::Malformed("the peer hashed other ranges".into()));
        }
        let differing: Vec<RangeDigest> = std::iter::zip(ours.ranges, theirs.ranges)
            .filter_map(|(ours, theirs)| (ours.hash != theirs.hash).then_some(ours))
            .collect();
        let conclusive = differing.is_empty() || ours.vector == theirs.vector;
        let finer = cut(replica, &differing).await?;
        if round == MAX_ROUNDS || (conclusive && finer.len() == differing.len()) {
            return Ok(Verification { differing: joined(differing), rows, conclusive });
        }
        if !conclusive {
            sleep(SETTLING).await;
        }
        ours = replica.digests_of(finer).await?;
        round += 1;
    }
}

/// Cuts the larger ranges, into no more than one request can hold.
async fn cut(replica: &Replica, digests: &[RangeDigest]) -> Result<Vec<KeyRange>> {
    // The tree cuts into about as many parts as it is asked for, so leave it room.
    let parts = (Handler::MAX_RANGES / 2 / digests.len().max(1)).min(FAN_OUT);
    let mut ranges = Vec::new();
    for RangeDigest { range, rows, .. } in digests {
        if parts < 2 || *rows <= SMALL_RANGE_ROWS {
            ranges.push(range.clone());
        } else {
            let finer = replica.digests(range.clone(), parts).await?;
            ranges.extend(finer.ranges.into_iter().map(|digest| digest.range));
        }
    }
    Ok(ranges)
}

fn joined(digests: Vec<RangeDigest>) -> Vec<KeyRange> {
    let mut ranges: Vec<KeyRange> = Vec::new();
    for RangeDigest { range, .. } in digests {
        match ranges.last_mut() {
            Some(last) if last.end.as_ref() == Some(&range.start) => last.end = range.end,
            _ => ranges.push(range),
        }
    }
    ranges
}
