//! No acknowledged write is lost, and nothing is written that nobody asked for.
//!
//! An acknowledged write is on its site's disk before its call returns, and is made only once. A
//! refused one never is. After that, reads must show it until something replaces it.

use std::time::Duration;

use grainery_tree::model::Millis;

use super::{
    Verdict,
    chronicle::{Chronicle, Record, clock},
    ensure,
    model::Effect,
};
use crate::evidence::{Cell, Fact, Fate, Intent, Sighting, Verb};

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    every_write_is_stored_once(chronicle)?;
    for read in chronicle.reads() {
        for cell in read.asked.iter().filter(|cell| read.shown(cell).is_none()) {
            let is_live = |held: &&_| chronicle.value(cell, held, *read.clock.end()).is_some();
            ensure!(!read.states.iter().all(is_live), "{cell:?} is missing from {read}");
        }
    }
    Ok(())
}

/// Leave for one write to be made.
struct Request<'a> {
    call: &'a Sighting,
    cell: &'a Cell,
    verb: Verb,
    ttl: Option<Duration>,
    /// The tick by which it must be made, if at all.
    deadline: u64,
    is_owed: bool,
}

/// Deletes look alike, so each stored write is put down to the fitting request that is most urgent.
/// If that leaves a request or a write over, so would any other pairing.
fn every_write_is_stored_once(chronicle: &Chronicle<'_>) -> Verdict {
    let mut requests: Vec<_> =
        chronicle.sightings.iter().flat_map(|call| requests(chronicle, call)).collect();
    let skew = chronicle.scenario.faults.skew();
    let writes: Vec<_> = chronicle
        .logged()
        .flat_map(|record| record.effects.iter().map(move |effect| (record, &**effect)))
        .collect();
    requests.sort_by_key(|request| request.deadline);

    let mut owed: Vec<_> = requests.iter().filter(|request| request.is_owed).collect();
    for (record, effect) in &writes {
        take_first(&mut owed, record, effect, skew);
    }
    if let Some(Request { call, cell, verb, .. }) = owed.first() {
        return Err(format!("{verb:?} of {cell:?} was acknowledged but not stored, {call}"));
    }

    let mut open: Vec<_> = requests.iter().collect();
    for (record, effect) in writes {
        let is_dead = || {
            chronicle.value(&effect.cell, &record.seen, record.stored.time.after(skew)).is_none()
        };
        let may_be_a_reap = effect.verb == Verb::Remove && is_dead();
        ensure!(
            may_be_a_reap || take_first(&mut open, record, effect, skew),
            "{effect:?} was stored at tick {}, though it was refused, made before or never asked for",
            record.stored.tick,
        );
    }
    Ok(())
}

fn requests<'a>(chronicle: &Chronicle<'_>, call: &'a Sighting) -> Vec<Request<'a>> {
    let deadline = |fate| if fate == Fate::Acknowledged { call.ended.tick } else { u64::MAX };
    match &call.fact {
        // A disk that has gone back may have forgotten the write that it now refuses.
        Fact::Wrote { fate: Fate::Refused, .. } if !chronicle.is_rewound_during(call) => Vec::new(),
        Fact::Wrote { intents, fate, .. } => {
            let (deadline, held) = (deadline(*fate), chronicle.held_during(call));
            let request = |Intent { cell, verb, ttl }: &'a Intent| {
                let is_needed = *verb != Verb::Delete
                    || held.iter().all(|held| chronicle.needs_deleting(cell, held));
                let is_owed = *fate == Fate::Acknowledged && is_needed;
                Request { call, cell, verb: verb.clone(), ttl: *ttl, deadline, is_owed }
            };
            intents.iter().map(request).collect()
        }
        Fact::Cleared { cells, fate, .. } => {
            let (verb, deadline) = (Verb::erasing(chronicle.mode()), deadline(*fate));
            let request = |cell| Request {
                call,
                cell,
                verb: verb.clone(),
                ttl: None,
                deadline,
                is_owed: false,
            };
            cells.iter().map(request).collect()
        }
        _ => Vec::new(),
    }
}

fn take_first(
    requests: &mut Vec<&Request<'_>>,
    record: &Record,
    effect: &Effect,
    skew: Duration,
) -> bool {
    let fits = |request: &&Request<'_>| {
        let Request { call, cell, verb, ttl, deadline, .. } = request;
        (call.place.site, *cell, verb) == (record.site, &effect.cell, &effect.verb)
            && (call.began.tick..=*deadline).contains(&record.stored.tick)
            && ttl.map_or(effect.expires == Millis::NEVER, |ttl| {
                let clock = clock(call, skew);
                (clock.start().after(ttl)..=clock.end().after(ttl)).contains(&effect.expires)
            })
    };
    requests.iter().position(fits).map(|at| requests.remove(at)).is_some()
}
