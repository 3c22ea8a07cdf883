//! Atomic writes are whole in every read: each takes effect with one record, and a read of several
//! keys shows them all as they were between two records.

use super::{
    Verdict,
    chronicle::{Chronicle, Record},
    ensure,
};
use crate::evidence::{Cell, Fact, Fate, Verb};

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    for call in &chronicle.sightings {
        let Fact::Wrote { intents, is_atomic: true, fate, .. } = &call.fact else { continue };
        let is_whole = |record: &Record| {
            let matters = |(cell, verb): &(&Cell, &Verb)| {
                **verb != Verb::Delete || chronicle.needs_deleting(cell, &record.seen)
            };
            let made = record.effects.iter().map(|effect| (&effect.cell, &effect.verb));
            made.filter(matters)
                .eq(intents.iter().map(|intent| (&intent.cell, &intent.verb)).filter(matters))
        };
        let is_part = |record: &&Record| {
            let mut unique = intents.iter().filter(|intent| intent.verb.is_unique());
            unique.any(|intent| record.effects.iter().any(|effect| effect.verb == intent.verb))
        };
        let is_owed =
            *fate == Fate::Acknowledged && intents.iter().any(|it| it.verb != Verb::Delete);
        ensure!(
            chronicle.logged().filter(is_part).all(is_whole)
                && (!is_owed || chronicle.written_during(call).any(is_whole)),
            "{intents:?} did not take effect in one step, {call}",
        );
    }
    for read in chronicle.reads() {
        let shows_all =
            |held: &&_| read.asked.iter().all(|cell| chronicle.can_show(&read, cell, held));
        ensure!(
            read.states.iter().any(shows_all),
            "{:?} is of no one moment, in {read}",
            read.found
        );
    }
    Ok(())
}
