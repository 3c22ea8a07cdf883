//! Finding the dead rows that no site can need any more.

use std::sync::Arc;

use bytes::Bytes;
use grainery_model::{KeyRange, Mode, SiteId, Vector};

use crate::{
    Result,
    link::{Link, Retry},
    snapshot::Walk,
};

const KEYS_PER_RECORD: usize = 1024;

pub(super) async fn reap(link: &Arc<Link>, reports: Vec<(SiteId, Vector)>) -> Result<u64> {
    let (mut walk, opened) = Walk::open(link, KeyRange::new([], [])).await?;
    let (link, now) = (walk.link.clone(), link.now());
    if !reports.iter().all(|(_, report)| opened.vector.covers(report)) {
        return Ok(0);
    }
    link.wal.abort_strangers(reports.iter().map(|(site, _)| *site).collect()).await?;
    // Another site may add to a counter at any time, and its total must then still be here.
    if opened.dead_from > now || (link.mode() == Mode::PnCounter && !reports.is_empty()) {
        return Ok(0);
    }
    let stable = reports.iter().fold(opened.vector, |stable, (_, report)| stable.meet(report));
    let (mut dead, mut reaped, mode) = (Vec::new(), 0, link.mode());
    let keys_per_record = KEYS_PER_RECORD.min(link.options.wal_max_bytes as usize / 256 + 1);
    walk.seek(KeyRange::all());
    loop {
        let piece = walk.next().await?;
        while dead.len() >= keys_per_record || (piece.is_none() && !dead.is_empty()) {
            let keys = dead.split_off(dead.len().saturating_sub(keys_per_record));
            reaped += Retry::Stubbornly.run(|| remove(&link, &stable, &keys)).await?;
        }
        let Some(piece) = piece else { break };
        if piece.dead_from <= now {
            let page = walk.stored_page(&piece).await?;
            let (rows, range) = piece.into_rows(mode, page);
            dead.extend(rows.take_while(|(key, _)| range.ends_after(key)).filter_map(
                |(key, row)| {
                    row.can_be_reaped(mode, &stable, now).then(|| Bytes::copy_from_slice(&key))
                },
            ));
        }
    }
    drop(walk);
    if reaped > 0 {
        link.wal.checkpoint().await?;
    }
    Ok(reaped)
}

/// The log looks at each row again, since it may have been written after the snapshot.
async fn remove(link: &Link, stable: &Vector, keys: &[Bytes]) -> Result<u64> {
    let (checkpoint, rows) = link.stored_rows(keys.to_vec()).await?;
    let rows = keys.iter().cloned().zip(rows).collect();
    Ok(link.wal.reap(checkpoint, stable.clone(), rows).await?)
}
