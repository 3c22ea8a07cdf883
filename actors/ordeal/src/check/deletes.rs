//! No deleted key comes back: not from a stale copy, and not because its tombstone went too soon.

use std::collections::BTreeSet;

use grainery_tree::Mode;

use super::{
    Verdict,
    chronicle::{Chronicle, clock},
    ensure, model,
};
use crate::evidence::{Fact, Fate, Sighting, Verb};

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    for read in chronicle.reads() {
        for (cell, shown) in read.found {
            let is_live = |held: &&_| chronicle.value(cell, held, *read.clock.start()).is_some();
            ensure!(
                read.states.iter().any(is_live),
                "{cell:?} was gone, yet is {shown:?} in {read}"
            );
        }
    }
    chronicle
        .sightings
        .iter()
        .try_for_each(|call| a_range_delete_misses_nothing(chronicle, call))?;
    match chronicle.mode() {
        Mode::Lww if chronicle.plan.is_replicated => no_tombstone_is_reaped_early(chronicle),
        _ => Ok(()),
    }
}

fn a_range_delete_misses_nothing(chronicle: &Chronicle<'_>, call: &Sighting) -> Verdict {
    let Fact::Cleared { cells, fate: Fate::Acknowledged, keys } = &call.fact else { return Ok(()) };
    let effects = chronicle.written_during(call).flat_map(|record| &record.effects);
    let erasing = Verb::erasing(chronicle.mode());
    let erased: BTreeSet<_> = effects.filter(|it| it.verb == erasing).map(|it| &it.cell).collect();
    let clock = clock(call, chronicle.scenario.faults.skew());
    let states = chronicle.held_during(call);
    // A counter that went with its disk in mid-call has left nothing to delete.
    let is_gone = |cell| {
        chronicle.is_rewound_during(call)
            && states.iter().any(|held| !chronicle.needs_deleting(cell, held))
    };
    let explains = |held| {
        let live =
            |now| cells.iter().filter(move |cell| chronicle.value(cell, held, now).is_some());
        let count = |now| live(now).map(|cell| &cell.key).collect::<BTreeSet<_>>().len() as u64;
        live(*clock.end()).all(|cell| erased.contains(cell) || is_gone(cell))
            && keys.is_none_or(|keys| (count(*clock.end())..=count(*clock.start())).contains(&keys))
    };
    let is_explained = states.iter().copied().any(explains);
    ensure!(is_explained, "a range delete of {keys:?} keys erased only {erased:?}, {call}");
    Ok(())
}

/// A tombstone must stay until every write that loses to it has met it. Only a site that has lost
/// its disk can have written one that no member's report told of.
fn no_tombstone_is_reaped_early(chronicle: &Chronicle<'_>) -> Verdict {
    for reaper in chronicle.logged() {
        for reap in reaper.effects.iter().filter(|effect| effect.verb == Verb::Remove) {
            let standing = model::standing(chronicle.effects_on(&reap.cell), &reaper.seen);
            let Some(tombstone) = model::winner(&standing) else { continue };
            let records = chronicle.records.iter().filter(|it| it.hlc <= tombstone.hlc);
            for record in records.filter(|it| !chronicle.is_ever_rewound(it.site)) {
                let revived = record.effects.iter().find(|it| {
                    it.cell == reap.cell
                        && matches!(it.verb, Verb::Put(_))
                        && it.rank() < tombstone.rank()
                        && !it.is_within(&reaper.seen)
                });
                ensure!(
                    revived.is_none(),
                    "{:?} reaped {tombstone:?} before {revived:?} came",
                    reap.dot
                );
            }
        }
    }
    Ok(())
}
