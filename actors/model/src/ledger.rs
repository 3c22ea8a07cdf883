//! The sequence gate, and what a site must remember besides its rows.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Frame, Hlc, Millis, Op, Ops, Origin, Record, TxId, Vector};

/// Where a record stands in history.
#[derive(Clone, Copy, Debug)]
pub struct Stamp<'a> {
    /// Who wrote it.
    pub origin: Origin,
    /// Its number among that origin's records.
    pub seq: u64,
    /// Its clock reading.
    pub hlc: Hlc,
    /// What its author had applied, besides the earlier records of its frame.
    pub seen: &'a Arc<Vector>,
}

/// A prepare whose transaction has not ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prepared {
    /// Its transaction.
    pub tx: TxId,
    /// Who wrote it.
    pub origin: Origin,
    /// The number of its record.
    pub seq: u64,
    /// That record's clock reading.
    pub hlc: Hlc,
    /// Its operations; read them with [`Ops`].
    pub ops: Bytes,
}

/// Why a site did not apply the rest of a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// The next record follows or depends on one that has not arrived.
    Gap,
    /// The next record's clock reading is too far in this site's future.
    ClockAhead {
        /// Who wrote it.
        origin: Origin,
        /// How far ahead it is.
        by: Duration,
    },
    /// The next record commits prepares that were given up as orphans here. The commit wins, so
    /// its rows have to come by a bootstrap from the sender.
    NeedsSnapshot,
    /// The next record can never be applied to this tree.
    Rejected {
        /// Who wrote it.
        origin: Origin,
        /// Its sequence number.
        seq: u64,
        /// Its first key.
        key: Bytes,
        /// What is wrong.
        reason: String,
    },
}

/// What came of offering a frame to the gate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Admission {
    /// The records that were new, and are now applied.
    pub applied: Option<Frame>,
    /// How many had been applied before.
    pub duplicates: u64,
    /// Why the rest were not.
    pub stop: Option<Stop>,
}

/// Which records a site has applied, its clock, and the prepares that it holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// The records applied.
    pub vector: Vector,
    /// The highest clock reading among them.
    pub hlc: Hlc,
    /// Each open transaction's prepares, in the order they were written.
    pub prepared: BTreeMap<TxId, Vec<Prepared>>,
}

impl Ledger {
    /// The gate: drops covered records, applies those that are next and whose dependencies are
    /// covered, and refuses the rest. `effect` gets each operation that takes effect.
    pub fn admit(
        &mut self,
        frame: &Frame,
        now: Millis,
        max_drift: Duration,
        effect: impl FnMut(Op, &Stamp<'_>),
    ) -> Admission {
        let Some(new) = frame.after(&self.vector) else {
            return Admission { duplicates: frame.count, ..Admission::default() };
        };
        let (duplicates, by) = (frame.count - new.count, new.last_hlc().lead(now));
        let refused = |stop| Admission { applied: None, duplicates, stop: Some(stop) };
        if !self.vector.covers(&new.seen) {
            return refused(Stop::Gap);
        }
        if by > max_drift {
            return refused(Stop::ClockAhead { origin: new.origin, by });
        }
        let count = self.apply(&new, effect);
        let stop = (count < new.count).then_some(Stop::NeedsSnapshot);
        Admission { applied: (count > 0).then(|| new.first(count, usize::MAX)), duplicates, stop }
    }

    /// Applies records that are known to be next: a site's own, or those of its log. Returns how
    /// many, which is fewer than all only if a commit lacks its prepares.
    ///
    /// They are numbered from this ledger's vector, so a site can apply its own frame in parts
    /// while it still grows.
    pub fn apply(&mut self, frame: &Frame, mut effect: impl FnMut(Op, &Stamp<'_>)) -> u64 {
        let mut applied = 0;
        for (record, stamp) in frame.records() {
            let stamp = Stamp { seq: self.vector.get(frame.origin) + 1, ..stamp };
            let Stamp { origin, seq, hlc, .. } = stamp;
            let mut run = |ops: Ops<'_>, buffer: &Bytes| {
                ops.iter().for_each(|op| effect(op.share(buffer), &stamp));
            };
            match record {
                Record::Write(ops) => run(ops, &frame.body),
                Record::Prepare(tx, ops) => {
                    self.hold(Prepared { tx, origin, seq, hlc, ops: frame.body.slice_ref(ops.0) });
                }
                Record::Commit(tx, count) if count != self.prepares_of(tx) => break,
                Record::Commit(tx, _) => {
                    for prepared in self.prepared.remove(&tx).unwrap_or_default() {
                        run(Ops(&prepared.ops), &prepared.ops);
                    }
                }
                Record::Abort(tx) => drop(self.prepared.remove(&tx)),
            }
            self.vector.raise(origin, seq);
            self.hlc = self.hlc.max(hlc);
            applied += 1;
        }
        applied
    }

    /// How many of the transaction's prepares are held.
    pub fn prepares_of(&self, tx: TxId) -> u64 {
        self.prepared.get(&tx).map_or(0, |prepares| prepares.len() as u64)
    }

    /// Holds a prepare until its transaction ends.
    pub fn hold(&mut self, prepared: Prepared) {
        let held = self.prepared.entry(prepared.tx).or_default();
        let at = held.partition_point(|p| (p.hlc, p.origin) < (prepared.hlc, prepared.origin));
        held.insert(at, prepared);
    }

    /// Takes in another site's ledger. Prepares merge as [rows do](crate::Row::merge).
    pub fn merge(&mut self, theirs: &Self) {
        self.prepared.retain(|tx, mine| {
            let shared = theirs.prepared.get(tx).map_or(&[][..], Vec::as_slice);
            mine.retain(|p| {
                p.seq > theirs.vector.get(p.origin)
                    || shared.iter().any(|t| (t.origin, t.seq) == (p.origin, p.seq))
            });
            !mine.is_empty()
        });
        for prepared in theirs.prepared.values().flatten() {
            if prepared.seq > self.vector.get(prepared.origin) {
                self.hold(prepared.clone());
            }
        }
        self.vector.join(&theirs.vector);
        self.hlc = self.hlc.max(theirs.hlc);
    }
}
