//! Sites that write and exchange records at random, to give the laws real histories.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use grainery_model::*;
use proptest::{prelude::*, test_runner::RngSeed};

/// The same cases on every run. `PROPTEST_CASES` asks for more.
pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub type Table = BTreeMap<Bytes, Row>;

#[derive(Clone, Debug, Default)]
pub struct Site {
    pub ledger: Ledger,
    pub rows: Table,
    pub log: Vec<Frame>,
}

impl Site {
    pub fn admit(&mut self, mode: Mode, frame: &Frame) -> Option<Stop> {
        let admission = self.ledger.admit(frame, Millis(0), Duration::MAX, |op, stamp| {
            let (row, mut patch) = (self.rows.entry(op.key.clone()).or_default(), Patch::default());
            patch.record(mode, op, stamp);
            patch.apply(mode, row);
        });
        self.rows.retain(|_, row| !row.is_empty());
        self.log.extend(admission.applied);
        admission.stop
    }

    pub fn pull(&mut self, mode: Mode, frames: &[Frame]) {
        frames.iter().for_each(|frame| assert_eq!(self.admit(mode, frame), None));
    }

    pub fn write(&mut self, mode: Mode, site: usize, now: u64, record: Record<'_>) {
        let (origin, mut body) = (Origin { site: SiteId(site as u64), incarnation: 0 }, Vec::new());
        record.write(&mut body);
        let (seen, hlc) = (Arc::new(self.ledger.vector.clone()), self.ledger.hlc.next(Millis(now)));
        self.pull(mode, &[Frame { origin, seen, hlc, count: 1, body: body.into() }]);
    }

    /// What a bootstrap does.
    pub fn merge(&self, other: &Self) -> Self {
        let row = |site: &Self, key| site.rows.get(key).cloned().unwrap_or_default();
        let merge =
            |key| row(self, key).merge(&self.ledger.vector, row(other, key), &other.ledger.vector);
        let rows = self.rows.keys().chain(other.rows.keys()).map(|key| (key.clone(), merge(key)));
        let mut ledger = self.ledger.clone();
        ledger.merge(&other.ledger);
        Self { ledger, rows: rows.filter(|(_, row)| !row.is_empty()).collect(), log: Vec::new() }
    }

    pub fn state(&self) -> (Ledger, Table) {
        (self.ledger.clone(), self.rows.clone())
    }

    pub fn op(&self, mode: Mode, key: u8, value: Option<i8>, expires: Millis) -> Vec<u8> {
        let key = Bytes::from(vec![key]);
        let held = self.rows.get(&key).cloned().unwrap_or_default();
        let action = match (mode, value) {
            (Mode::PnCounter, Some(amount)) => Action::Count(Tally::of(amount.into()).encode()),
            (Mode::PnCounter, None) => Action::Count(Tally::clearing(&held).encode()),
            (_, Some(value)) => Action::Put(vec![value as u8].into()),
            (Mode::Lww, None) => Action::Delete,
            (Mode::OrSet, None) => Action::Remove,
        };
        let mut ops = Vec::new();
        Op { key, action, expires }.write(&mut ops);
        ops
    }
}

#[derive(Clone, Debug)]
pub struct History {
    pub mode: Mode,
    pub sites: [Site; 3],
}

pub fn histories() -> impl Strategy<Value = History> {
    let mode = prop::sample::select(vec![Mode::Lww, Mode::OrSet, Mode::PnCounter]);
    let step = (0..3_usize, 0..10, 0..3_u8, any::<Option<i8>>(), 0..4_u64);
    (mode, prop::collection::vec(step, 0..40)).prop_map(|(mode, steps)| {
        let (mut sites, mut rounds) = (<[Site; 3]>::default(), [0; 3]);
        for (at, kind, key, value, now) in steps {
            let tx = TxId { began: Millis(rounds[at]), nonce: at as u64 };
            let ops =
                sites[at].op(mode, key, value, if now == 0 { Millis(9) } else { Millis::NEVER });
            let record = match kind {
                0..4 => Record::Write(Ops(&ops)),
                4 => Record::Prepare(tx, Ops(&ops)),
                5 | 6 => {
                    rounds[at] += 1;
                    let prepares = sites[at].ledger.prepares_of(tx);
                    if kind == 5 { Record::Commit(tx, prepares) } else { Record::Abort(tx) }
                }
                _ => {
                    let log = sites[usize::from(key)].log.clone();
                    sites[at].pull(mode, &log);
                    continue;
                }
            };
            sites[at].write(mode, at, now, record);
        }
        History { mode, sites }
    })
}
