//! The log, the queues and memory stay within their limits, and nothing temporary stays for ever.

use futures::TryStreamExt;
use grainery_tree::{KeyRange, Mode, Stats, TreeError, model::Record};

use super::{Verdict, chronicle::Chronicle, ensure};
use crate::{
    evidence::{Fact, Kind, Place},
    workload::MOST_WRITES,
    world::World,
};

/// More than any one write of the workload weighs in memory.
const WRITE_WEIGHT: usize = 512;

/// The log takes a write or a batch whole, so a limit can be passed by one row.
pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    let (tree, shipping) = (&chronicle.plan.options, &chronicle.scenario.replication);
    let (mut largest_row, mut heaviest_row) = (0, 0);
    for sighting in &chronicle.sightings {
        match &sighting.fact {
            Fact::Logged { frames, row_bytes, log_bytes } => {
                let writes =
                    frames.iter().flat_map(|frame| frame.records()).map(
                        |(record, _)| match record {
                            Record::Commit(..) => MOST_WRITES,
                            other => other.ops().iter().count(),
                        },
                    );
                heaviest_row = heaviest_row.max(writes.sum::<usize>() * WRITE_WEIGHT);
                largest_row = largest_row.max(*row_bytes);
                let limit = tree.wal_max_bytes as usize + largest_row;
                ensure!(*log_bytes <= limit, "the log grew to {log_bytes} bytes, {sighting}");
            }
            Fact::Weighed { unfolded_bytes } => {
                let limit = 2 * tree.checkpoint_bytes + heaviest_row;
                ensure!(
                    *unfolded_bytes <= limit,
                    "changes took {unfolded_bytes} bytes, {sighting}"
                );
            }
            Fact::Pushed { records, in_flight } => {
                let count = records.iter().map(|frame| frame.count as usize).sum::<usize>();
                let bytes = records.iter().map(|frame| frame.body.len()).sum::<usize>();
                let fits = count <= shipping.ship_batch_size
                    && (count == 1 || bytes <= shipping.ship_batch_bytes);
                ensure!(fits, "a batch had {count} records in {bytes} bytes, {sighting}");
                ensure!(
                    *in_flight <= shipping.ship_max_in_flight,
                    "{in_flight} batches were in flight, {sighting}"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

/// Holds once a quiet tree has ended its transactions and exports, reaped its dead keys, trimmed
/// its log, and deleted every page that it does not use.
pub(crate) async fn audit(world: &World, place: Place) -> Verdict {
    let (door, disk) = (world.door(place), &world.platters[place.site]);
    let look = async {
        door.tree.checkpoint().await?;
        let live: Vec<_> = door.tree.scan(KeyRange::all()).try_collect().await?;
        Ok::<_, TreeError>((live.len() as u64, door.tree.stats().await?))
    };
    let (live, stats) = look.await.map_err(|error| format!("{place:?} says \"{error}\""))?;
    let Stats { transactions, exports, queued_bytes, wal_bytes, .. } = stats;
    ensure!(
        (transactions, exports, queued_bytes, wal_bytes) == (0, 0, 0, 0),
        "{place:?} has {stats:?}"
    );

    // Another site may add to a counter at any time, so a replicated one is never reaped.
    let keeps_the_dead = stats.mode == Mode::PnCounter && door.plan().is_replicated;
    ensure!(keeps_the_dead || stats.rows == live, "{place:?} has {live} live rows, and {stats:?}");

    if disk.has_half_a_restore(place.tree).await {
        return Ok(());
    }
    let pages = disk.page_sizes(place.tree).await.len();
    ensure!(
        pages == stats.leaves + stats.overlays,
        "{place:?} stores {pages} pages for {} leaves",
        stats.leaves
    );
    for (kind, most) in
        [(Kind::Log, 0), (Kind::Checkpoint, 1), (Kind::StagedPages, 0), (Kind::StagedTail, 0)]
    {
        let rows = disk.sizes(place.tree, kind).await.len();
        ensure!(rows <= most, "{place:?} still stores {rows} rows of the kind {kind:?}");
    }
    Ok(())
}
