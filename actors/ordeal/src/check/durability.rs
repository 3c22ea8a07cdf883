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

/// Deletes look alike, so writes cannot simply be looked up. There must be a pairing that uses every
/// request that is owed, and one that uses every write. It then follows that one pairing does both.
fn every_write_is_stored_once(chronicle: &Chronicle<'_>) -> Verdict {
    let skew = chronicle.scenario.faults.skew();
    let requests: Vec<_> =
        chronicle.sightings.iter().flat_map(|call| requests(chronicle, call)).collect();
    let mut writes: Vec<_> = chronicle
        .logged()
        .flat_map(|record| record.effects.iter().map(move |effect| (record, &**effect)))
        .collect();

    let owed: Vec<_> = requests.iter().filter(|request| request.is_owed).collect();
    if let Some(Request { call, cell, verb, .. }) =
        unpaired(&owed, &writes, |request, write| request.fits(*write, skew))
    {
        return Err(format!("{verb:?} of {cell:?} was acknowledged but not stored, {call}"));
    }

    // Removing what is dead already is a reap, which nobody has to ask for.
    writes.retain(|(record, effect)| {
        effect.verb != Verb::Remove
            || chronicle.value(&effect.cell, &record.seen, record.stored.time.after(skew)).is_some()
    });
    let stray = unpaired(&writes, &requests, |write, request| request.fits(*write, skew));
    stray.map_or(Ok(()), |(_, effect)| {
        Err(format!("{effect:?} was refused, made before or never asked for"))
    })
}

/// One of `all` that is left over when as many as possible have a partner of their own.
fn unpaired<'a, A, B>(
    all: &'a [A],
    partners: &[B],
    fits: impl Fn(&A, &B) -> bool,
) -> Option<&'a A> {
    fn place(
        one: usize,
        choices: &[Vec<usize>],
        taken_by: &mut [Option<usize>],
        tried: &mut [bool],
    ) -> bool {
        choices[one].iter().any(|&partner| {
            let is_free = !std::mem::replace(&mut tried[partner], true)
                && taken_by[partner].is_none_or(|rival| place(rival, choices, taken_by, tried));
            if is_free {
                taken_by[partner] = Some(one);
            }
            is_free
        })
    }
    let choices = |one| (0..partners.len()).filter(|at| fits(one, &partners[*at])).collect();
    let choices: Vec<_> = all.iter().map(choices).collect();
    let mut taken_by = vec![None; partners.len()];
    let is_left =
        |one: &usize| !place(*one, &choices, &mut taken_by, &mut vec![false; partners.len()]);
    (0..all.len()).find(is_left).map(|one| &all[one])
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
            // It may also have forgotten a commit that its caller is still trying to make.
            let again = intents.iter().filter(|_| chronicle.is_rewound_during(call)).map(request);
            intents
                .iter()
                .map(request)
                .chain(again.map(|again| Request { is_owed: false, ..again }))
                .collect()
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

impl Request<'_> {
    fn fits(&self, (record, effect): (&Record, &Effect), skew: Duration) -> bool {
        let Self { call, cell, verb, ttl, deadline, .. } = self;
        (call.began.tick..=*deadline).contains(&record.stored.tick)
            && (call.place.site, *cell, verb) == (record.site, &effect.cell, &effect.verb)
            && ttl.map_or(effect.expires == Millis::NEVER, |ttl| {
                let clock = clock(call, skew);
                (clock.start().after(ttl)..=clock.end().after(ttl)).contains(&effect.expires)
            })
    }
}
