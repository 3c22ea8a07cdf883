//! One tree's past: every record, and which of them each site held at each tick.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive, rc::Rc, time::Duration};

use grainery_tree::{
    Mode,
    model::{Hlc, Millis},
};

use super::model::{self, Effect};
use crate::{
    coverage::{Coverage, Path},
    evidence::{Cell, Dot, Fact, Fate, Marks, Moment, Shown, Sighting, Verb},
    scenario::{Scenario, TreePlan},
};

pub(super) struct Chronicle<'a> {
    pub scenario: &'a Scenario,
    pub plan: &'a TreePlan,
    pub sightings: Vec<&'a Sighting>,
    /// Those of rewound disks and second activations.
    pub upheavals: Vec<&'a Sighting>,
    /// In the order in which they were first stored, so each comes after all that it has seen.
    pub records: Vec<Record>,
    pub effects: BTreeMap<Cell, Vec<Rc<Effect>>>,
    /// By site: what its disk held, from each tick on.
    pub states: Vec<Vec<(u64, Rc<Marks>)>>,
    /// By site: from each tick on, the latest of its states that some answer has given away.
    pub exposed: Vec<Vec<(u64, usize)>>,
}

pub(super) struct Record {
    pub dot: Dot,
    pub hlc: Hlc,
    pub site: usize,
    pub stored: Moment,
    /// What its site held just before.
    pub seen: Rc<Marks>,
    pub effects: Vec<Rc<Effect>>,
    pub is_restore: bool,
}

/// A read, with all that it could have seen.
pub(super) struct Read<'a> {
    sighting: &'a Sighting,
    pub asked: &'a [Cell],
    pub found: &'a [(Cell, Shown)],
    /// The states that it may have been answered from.
    pub states: Vec<&'a Marks>,
    /// What its node's clock may have shown.
    pub clock: RangeInclusive<Millis>,
}

impl Chronicle<'_> {
    pub fn mode(&self) -> Mode {
        self.plan.options.mode
    }

    pub fn effects_on(&self, cell: &Cell) -> &[Rc<Effect>] {
        self.effects.get(cell).map_or(&[], Vec::as_slice)
    }

    /// What a cell shows at a time, on a site that holds these records.
    pub fn value(&self, cell: &Cell, held: &Marks, now: Millis) -> Option<Shown> {
        model::value(self.effects_on(cell), held, now)
    }

    /// Whether a cell can show this while the clock is within a span. It expires at most once.
    pub fn can_show(&self, read: &Read<'_>, cell: &Cell, held: &Marks) -> bool {
        let ends = [*read.clock.start(), *read.clock.end()];
        ends.into_iter().any(|now| self.value(cell, held, now).as_ref() == read.shown(cell))
    }

    /// The index of the state that a site's disk was in at a tick.
    pub fn state_at(&self, site: usize, tick: u64) -> usize {
        self.states[site].partition_point(|state| state.0 <= tick) - 1
    }

    /// The states that a call may have been answered from. A stored record can stay unseen for a
    /// while, but not once any answer has shown it. A second activation is as stale as it is old.
    pub fn window(&self, call: &Sighting) -> RangeInclusive<usize> {
        let forks = self.overlapping(call).filter(|other| matches!(other.fact, Fact::Forked));
        let from = forks.map(|fork| fork.began).fold(call.began, Moment::min);
        let exposed = &self.exposed[call.place.site];
        let (_, first) = exposed[exposed.partition_point(|since| since.0 <= from.tick) - 1];
        first..=self.state_at(call.place.site, call.ended.tick)
    }

    /// What the site held in each of those.
    pub fn held_during(&self, call: &Sighting) -> Vec<&Marks> {
        self.states[call.place.site][self.window(call)].iter().map(|state| &*state.1).collect()
    }

    /// Whether the site's disk was swapped under a call.
    pub fn is_rewound_during(&self, call: &Sighting) -> bool {
        self.overlapping(call).any(|other| matches!(other.fact, Fact::Rewound { .. }))
    }

    pub fn is_ever_rewound(&self, site: usize) -> bool {
        self.upheavals
            .iter()
            .any(|it| it.place.site == site && matches!(it.fact, Fact::Rewound { .. }))
    }

    pub fn is_ever_forked(&self, site: usize) -> bool {
        self.upheavals.iter().any(|it| it.place.site == site && matches!(it.fact, Fact::Forked))
    }

    /// The records that came through a log, which all but restores do.
    pub fn logged(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|record| !record.is_restore)
    }

    /// The records that a call's site wrote itself while the call lasted.
    pub fn written_during(&self, call: &Sighting) -> impl Iterator<Item = &Record> {
        let (site, span) = (call.place.site, call.began..call.ended);
        self.logged().filter(move |record| record.site == site && span.contains(&record.stored))
    }

    pub fn reads(&self) -> impl Iterator<Item = Read<'_>> {
        self.sightings.iter().filter_map(|sighting| self.read(sighting))
    }

    pub fn read<'a>(&'a self, sighting: &'a Sighting) -> Option<Read<'a>> {
        let Fact::Read { asked, found, skew } = &sighting.fact else { return None };
        let (states, clock) = (self.held_during(sighting), clock(sighting, *skew));
        Some(Read { sighting, asked, found, states, clock })
    }

    /// Whether deleting the cell is known to need a record, which for a counter that was never
    /// written it does not.
    pub fn needs_deleting(&self, cell: &Cell, held: &Marks) -> bool {
        self.mode() != Mode::PnCounter || !model::standing(self.effects_on(cell), held).is_empty()
    }

    pub fn count_paths(&self, coverage: &mut Coverage) {
        let verbs = || self.logged().flat_map(|record| &record.effects).map(|effect| &effect.verb);
        if self.mode() != Mode::OrSet && verbs().any(|verb| *verb == Verb::Remove) {
            coverage.count(Path::Reap);
        }
        for sighting in &self.sightings {
            if let Fact::Wrote { intents, fate: Fate::Unknown, .. } = &sighting.fact
                && intents
                    .iter()
                    .any(|it| it.verb.is_unique() && verbs().any(|verb| *verb == it.verb))
            {
                coverage.count(Path::UnknownWriteMade);
            }
        }
    }

    fn overlapping(&self, call: &Sighting) -> impl Iterator<Item = &Sighting> {
        let (place, began, ended) = (call.place, call.began, call.ended);
        let overlaps =
            move |it: &&Sighting| it.place == place && it.began < ended && began < it.ended;
        self.upheavals.iter().copied().filter(overlaps)
    }
}

impl Read<'_> {
    pub fn shown(&self, cell: &Cell) -> Option<&Shown> {
        self.found.iter().find(|found| found.0 == *cell).map(|found| &found.1)
    }
}

impl fmt::Display for Read<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the read {}", self.sighting)
    }
}

/// What a clock that is off by up to `skew` may have shown during a call.
pub(super) fn clock(call: &Sighting, skew: Duration) -> RangeInclusive<Millis> {
    Millis(call.began.time.0 - skew.as_millis() as u64)..=call.ended.time.after(skew)
}
