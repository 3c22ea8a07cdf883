//! Counters are exact: each increment counts once, until a delete or an expiry that saw it.

use grainery_tree::{Mode, model::Millis};

use super::{
    Verdict,
    chronicle::{Chronicle, clock},
    ensure,
};
use crate::evidence::{Fact, Intent, Marks, Shown, Sighting, Verb};

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    if chronicle.mode() != Mode::PnCounter {
        return Ok(());
    }
    for read in chronicle.reads() {
        for (cell, shown) in read.found {
            let sums = read.states.iter().map(|held| chronicle.value(cell, held, Millis(0)));
            let sums: Vec<_> = sums.flatten().collect();
            ensure!(sums.contains(shown), "{cell:?} is {shown:?}, not one of {sums:?}, in {read}");
        }
    }
    chronicle.sightings.iter().try_for_each(|call| an_increment_returns_the_sum(chronicle, call))
}

fn an_increment_returns_the_sum(chronicle: &Chronicle<'_>, call: &Sighting) -> Verdict {
    let Fact::Wrote { intents, count: Some(count), .. } = &call.fact else { return Ok(()) };
    let [Intent { cell, verb: verb @ Verb::Increment(amount), .. }] = &intents[..] else {
        return Ok(());
    };
    let clock = clock(call, chronicle.scenario.faults.skew());
    for record in
        chronicle.written_during(call).filter(|it| it.effects.iter().any(|it| it.verb == *verb))
    {
        let before =
            [*clock.start(), *clock.end()].map(|now| chronicle.value(cell, &record.seen, now));
        let follows = |before: &Option<Shown>| match before {
            Some(Shown::Count(before)) => before + amount == *count,
            _ => amount == count,
        };
        ensure!(before.iter().any(follows), "{amount} on top of {before:?} gave {count}, {call}");
        let mut held = Marks::clone(&record.seen);
        held.0.insert(record.dot.0, record.dot.1);
        let after = chronicle.value(cell, &held, Millis(0));
        ensure!(
            after == Some(Shown::Count(*count)),
            "{count} was returned but {after:?} stored, {call}"
        );
    }
    Ok(())
}
