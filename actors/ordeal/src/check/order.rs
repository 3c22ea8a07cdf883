//! Every log takes records once each, in causal order, and no two records ever share a number.
//!
//! Checking that also compiles the chronicle that the other checkers read.

use std::{collections::BTreeMap, rc::Rc};

use bytes::Bytes;
use grainery_tree::{
    Mode,
    model::{self, Action, Hlc, Millis, Op, SiteId, Stamp, Tally, TxId, split_member_key},
};

use super::{
    Verdict,
    chronicle::{Chronicle, Record},
    ensure,
    model::Effect,
};
use crate::{
    coverage::{Coverage, Path},
    evidence::{Cell, Dot, Fact, Marks, Shown, Sighting, Verb},
    scenario::{SITE_NAMES, Scenario},
};

pub(super) fn compile<'a>(
    scenario: &'a Scenario,
    tree: usize,
    sightings: &'a [Sighting],
    coverage: &mut Coverage,
) -> Verdict<Chronicle<'a>> {
    let sightings: Vec<_> = sightings.iter().filter(|seen| seen.place.tree == tree).collect();
    let is_upheaval = |it: &&Sighting| matches!(it.fact, Fact::Rewound { .. } | Fact::Forked);
    let chronicle = Chronicle {
        scenario,
        plan: &scenario.trees[tree],
        sightings: sightings.clone(),
        upheavals: sightings.iter().copied().filter(is_upheaval).collect(),
        records: Vec::new(),
        exposed: vec![vec![(0, 0)]; scenario.silos.len()],
        effects: BTreeMap::new(),
        states: vec![vec![(0, Rc::default())]; scenario.silos.len()],
    };
    let (known, prepared, committed) = Default::default();
    let mut compiler = Compiler { chronicle, coverage, known, prepared, committed };
    for sighting in sightings {
        compiler.take(sighting).map_err(|how| format!("{how}, {sighting}"))?;
    }
    Ok(compiler.chronicle)
}

struct Compiler<'a, 'c> {
    chronicle: Chronicle<'a>,
    coverage: &'c mut Coverage,
    /// Each record's place in the chronicle, and its bytes.
    known: BTreeMap<Dot, (usize, Vec<u8>)>,
    prepared: Vec<(TxId, Effect)>,
    committed: Vec<TxId>,
}

impl Compiler<'_, '_> {
    fn take(&mut self, sighting: &Sighting) -> Verdict {
        match &sighting.fact {
            Fact::Logged { frames, .. } => {
                let mut records = frames.iter().flat_map(|frame| frame.records());
                records.try_for_each(|(record, stamp)| self.log(sighting, record, stamp))?;
            }
            Fact::Merged(cut) => {
                let is_known =
                    |(origin, seq): (&_, &_)| self.known.contains_key(&Dot(*origin, *seq));
                ensure!(
                    cut.0.iter().all(is_known),
                    "a snapshot at {cut:?} has records that no log had"
                );
                let mut held = Marks::clone(&self.held(sighting));
                self.coverage.count(Path::Bootstrap);
                if !cut.include(&held) {
                    self.coverage.count(Path::MergeOverUnsentWrites);
                }
                held.add(cut);
                self.enter(sighting, held);
            }
            Fact::Restored { backup, marks, hlc } => self.restore(sighting, backup, marks, *hlc)?,
            Fact::Rewound { to } => {
                let site = sighting.place.site;
                let then = Marks::clone(
                    &self.chronicle.states[site][self.chronicle.state_at(site, *to)].1,
                );
                if !then.include(&self.held(sighting)) {
                    self.coverage.count(Path::RecordsLostWithDisk);
                }
                self.enter(sighting, then);
            }
            _ => {}
        }
        Ok(())
    }

    fn log(&mut self, sighting: &Sighting, record: model::Record<'_>, stamp: Stamp<'_>) -> Verdict {
        let (dot, held) = (Dot(stamp.origin, stamp.seq), self.held(sighting));
        ensure!(dot.1 == held.of(dot.0) + 1, "{dot:?} was logged by a site that held {held:?}");
        let is_own = dot.0.site == SiteId::of(SITE_NAMES[sighting.place.site]);
        let mut bytes = Vec::new();
        record.write(&mut bytes);
        if let Some((index, original)) = self.known.get(&dot) {
            let Record { hlc, seen, .. } = &self.chronicle.records[*index];
            ensure!(
                (*hlc, original) == (stamp.hlc, &bytes),
                "two different records are both {dot:?}"
            );
            ensure!(held.include(seen), "{dot:?} needs {seen:?}, but its receiver held {held:?}");
            if is_own {
                self.coverage.count(Path::OwnRecordsReturned);
            }
        } else {
            ensure!(is_own, "{dot:?} arrived before its author had stored it");
            self.known.insert(dot, (self.chronicle.records.len(), bytes));
            self.author(sighting, record, stamp, held.clone())?;
        }
        let mut held = Marks::clone(&held);
        held.0.insert(dot.0, dot.1);
        self.enter(sighting, held);
        Ok(())
    }

    fn author(
        &mut self,
        sighting: &Sighting,
        record: model::Record<'_>,
        stamp: Stamp<'_>,
        seen: Rc<Marks>,
    ) -> Verdict {
        let (dot, hlc) = (Dot(stamp.origin, stamp.seq), stamp.hlc);
        for (origin, seq) in &seen.0 {
            let earlier = &self.chronicle.records[self.known[&Dot(*origin, *seq)].0];
            ensure!(
                earlier.hlc < hlc,
                "{dot:?} is stamped no later than {:?}, which it saw",
                earlier.dot
            );
        }
        let mode = self.chronicle.mode();
        let mut effects: Vec<_> =
            record.ops().iter().map(|op| effect(mode, op, stamp, &seen)).collect();
        match record {
            model::Record::Prepare(tx, _) => {
                self.prepared.extend(effects.drain(..).map(|it| (tx, it)))
            }
            model::Record::Commit(tx, _) => {
                self.committed.push(tx);
                let prepared =
                    self.prepared.iter().filter(|it| it.0 == tx && it.1.is_within(&seen));
                effects.extend(prepared.map(|(_, prepared)| match prepared.verb {
                    Verb::Increment(_) => {
                        Effect { dot, hlc, spares_own_record: true, ..prepared.clone() }
                    }
                    _ => Effect { dot, hlc, replaces: Some(seen.clone()), ..prepared.clone() },
                }));
            }
            model::Record::Abort(tx) if self.committed.contains(&tx) => {
                self.coverage.count(Path::CommitForgotten);
            }
            model::Record::Write(_) | model::Record::Abort(_) => {}
        }
        self.file(sighting, dot, hlc, seen, effects);
        Ok(())
    }

    /// A restore is one write by a new origin, which empties every cell and refills the backup's.
    fn restore(&mut self, sighting: &Sighting, backup: &Marks, marks: &Marks, hlc: Hlc) -> Verdict {
        let seen = self.held(sighting);
        let origin = marks.0.keys().find(|origin| seen.of(**origin) == 0);
        let dot = Dot(*origin.ok_or("a restore has no origin of its own")?, 1);
        let (mut effects, mut held) = (Vec::new(), Marks::clone(&seen));
        for cell in &self.chronicle.plan.cells {
            let verb = match self.chronicle.value(cell, backup, Millis(0)) {
                Some(Shown::Value(value)) => Verb::Put(value),
                Some(Shown::Count(count)) => Verb::Increment(count),
                None => Verb::Remove,
            };
            let (cell, replaces) = (cell.clone(), Some(seen.clone()));
            effects.push(Effect {
                cell,
                verb,
                expires: Millis::NEVER,
                dot,
                hlc,
                replaces,
                spares_own_record: false,
            });
        }
        self.known.insert(dot, (self.chronicle.records.len(), Vec::new()));
        self.file(sighting, dot, hlc, seen, effects);
        self.coverage.count(Path::Restore);
        held.0.insert(dot.0, dot.1);
        self.enter(sighting, held);
        Ok(())
    }

    fn file(
        &mut self,
        sighting: &Sighting,
        dot: Dot,
        hlc: Hlc,
        seen: Rc<Marks>,
        effects: Vec<Effect>,
    ) {
        let effects: Vec<_> = effects.into_iter().map(Rc::new).collect();
        for effect in &effects {
            self.chronicle.effects.entry(effect.cell.clone()).or_default().push(effect.clone());
        }
        let (site, stored) = (sighting.place.site, sighting.ended);
        let is_restore = matches!(sighting.fact, Fact::Restored { .. });
        self.chronicle.records.push(Record { dot, hlc, site, stored, seen, effects, is_restore });
    }

    fn held(&self, sighting: &Sighting) -> Rc<Marks> {
        self.chronicle.states[sighting.place.site].last().expect("a site begins empty").1.clone()
    }

    fn enter(&mut self, sighting: &Sighting, held: Marks) {
        self.chronicle.states[sighting.place.site].push((sighting.ended.tick, held.into()));
    }
}

fn effect(mode: Mode, op: Op<&[u8]>, stamp: Stamp<'_>, seen: &Rc<Marks>) -> Effect {
    let stored = Bytes::copy_from_slice(op.key);
    let (key, member) =
        if mode == Mode::OrSet { split_member_key(&stored) } else { (stored, Bytes::new()) };
    let (verb, replaces) = match op.action {
        Action::Put(value) => (Verb::Put(Bytes::copy_from_slice(value)), true),
        Action::Delete => (Verb::Delete, true),
        Action::Remove => (Verb::Remove, true),
        Action::Count(tally) => {
            let tally = Tally::decode(tally).expect("the record was checked as it was decoded");
            tally
                .amount()
                .map_or((Verb::Delete, true), |by| (Verb::Increment(by), tally != Tally::of(by)))
        }
    };
    Effect {
        cell: Cell { key, member },
        verb,
        expires: op.expires,
        dot: Dot(stamp.origin, stamp.seq),
        hlc: stamp.hlc,
        replaces: replaces.then(|| seen.clone()),
        spares_own_record: false,
    }
}
