//! Each key is linearizable within a site.
//!
//! No search for an order is needed, because the disk gives one. It remains to find, for each key
//! that was read, a state with that value which is no older than any that an earlier answer showed.

use super::{Verdict, chronicle::Chronicle, ensure};
use crate::evidence::{Fact, Fate, Sighting};

/// Notes, answer by answer, how far each site has shown itself to be.
pub(super) fn expose(chronicle: &mut Chronicle<'_>) {
    for call in chronicle.sightings.clone() {
        let shown = least_state(chronicle, call).unwrap_or(0);
        let exposed = &mut chronicle.exposed[call.place.site];
        if exposed.last().is_some_and(|last| last.1 < shown) {
            exposed.push((call.ended.tick, shown));
        }
    }
}

/// The earliest state that accounts for an answer. If there is none, a checker will say so.
fn least_state(chronicle: &Chronicle<'_>, call: &Sighting) -> Option<usize> {
    let states = &chronicle.states[call.place.site];
    match &call.fact {
        Fact::Rewound { .. } => Some(chronicle.state_at(call.place.site, call.ended.tick)),
        Fact::Claimed(marks) => chronicle.window(call).find(|at| states[*at].1.include(marks)),
        Fact::Read { asked, .. } => {
            let read = chronicle.read(call)?;
            let shows_all = |at: &usize| {
                asked.iter().all(|cell| chronicle.can_show(&read, cell, &states[*at].1))
            };
            chronicle.window(call).find(shows_all)
        }
        Fact::Wrote { intents, fate: Fate::Acknowledged, .. } => {
            let first_match = intents.iter().filter_map(|intent| {
                let mut effects = chronicle.written_during(call).flat_map(|record| &record.effects);
                let made =
                    effects.find(|it| (&it.cell, &it.verb) == (&intent.cell, &intent.verb))?;
                chronicle.window(call).find(|at| made.is_within(&states[*at].1))
            });
            first_match.max()
        }
        _ => None,
    }
}

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    for read in chronicle.reads() {
        let mut asked = read.asked.iter();
        let is_in_order = read.found.iter().all(|(found, _)| asked.any(|cell| cell == found));
        ensure!(is_in_order, "{:?} has keys out of order or out of range, in {read}", read.found);
        for cell in read.asked {
            ensure!(
                read.states.iter().any(|held| chronicle.can_show(&read, cell, held)),
                "{cell:?} is {:?} in {read}, which began when it was {:?} at {:?}",
                read.shown(cell),
                chronicle.value(cell, read.states[0], *read.clock.start()),
                read.states[0],
            );
        }
    }
    Ok(())
}
