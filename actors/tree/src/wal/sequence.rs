//! Giving writes their place in the log.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use grainery_model::{
    Action, Frame, Hlc, Ledger, Millis, Mode, Op, Ops, Origin, Patch, Record, Row, SiteId, Stamp,
    Stop, Tally, TxId, Vector,
};

use super::{Applied, Count, engine::Core};
use crate::{
    Change, Result, TreeError,
    limits::{self, MAX_PREPARED_BYTES},
    registry::Outcome,
    staging::Slot,
    write::{Packed, Shape, single},
};

impl Core {
    pub fn now(&self) -> Millis {
        self.client.now().into()
    }

    /// An upper bound on what a frame adds to the log besides its records.
    pub fn frame_overhead(&self) -> usize {
        Frame::overhead(self.ledger.vector.unshared() + 1)
    }

    /// Lends `admit` the ledger, and what to do with each operation that takes effect.
    fn enter<T>(
        &mut self,
        admit: impl FnOnce(&mut Ledger, &mut dyn FnMut(Op, &Stamp<'_>)) -> T,
    ) -> T {
        let (mut changes, mode) = (self.view.changes.write(), self.options.mode);
        let (position, durable, pins) = (self.sealed + 1, self.view.position, &self.pins);
        let value = admit(&mut self.ledger, &mut |op, stamp| {
            if self.is_observed {
                self.group.changes.extend(Change::of_op(mode, &op, stamp));
            }
            changes.record(position, op, stamp, |from, to| to > durable || pins.within(from, to));
        });
        self.weight = changes.weight;
        value
    }

    /// Adds this site's own records.
    fn append(&mut self, (body, count): (Bytes, u64)) {
        let (origin, hlc) = (self.origin, self.ledger.hlc.next(self.now()));
        let follows = |frame: &Frame| frame.origin == origin && hlc == Hlc(frame.last_hlc().0 + 1);
        if !self.group.open.as_ref().is_some_and(|(frame, _)| follows(frame)) {
            self.group.close_frame();
            self.group.bytes += self.frame_overhead();
        }
        let (frame, parts) = self.group.open.get_or_insert_with(|| {
            let seen = Arc::new(self.ledger.vector.clone());
            (Frame { origin, seen, hlc, count: 0, body: Bytes::new() }, Vec::new())
        });
        frame.count += count;
        self.group.bytes += body.len();
        let part = Frame { origin, seen: frame.seen.clone(), hlc, count, body };
        parts.push(part.body.clone());
        self.enter(|ledger, effect| ledger.apply(&part, effect));
    }

    /// Adds a user's records, which are for a tree in this mode.
    pub fn accept(&mut self, mode: Mode, shape: Shape, records: (Bytes, u64)) -> Result<()> {
        self.by_name()?.require(mode)?;
        if self.installing == Some(Slot::Restore) {
            return Err(TreeError::Busy);
        }
        if matches!(shape, Shape::Prepare(_)) {
            let held = self.ledger.prepared.values().flatten().map(|prepared| prepared.ops.len());
            if held.sum::<usize>() >= MAX_PREPARED_BYTES {
                return Err(TreeError::Saturated);
            }
        }
        if records.1 > 0 {
            self.append(records);
        }
        Ok(())
    }

    fn require(&self, expected: Mode) -> Result<()> {
        let found = self.options.mode;
        if found == expected { Ok(()) } else { Err(TreeError::WrongMode { expected, found }) }
    }

    /// Brings rows that were read from a checkpoint's pages up to the last accepted write.
    fn catch_up(&self, checkpoint: u64) -> Result<impl Fn(&Bytes, Row) -> Row + use<>> {
        let switches = self.flight.as_ref().is_some_and(|flight| flight.switches);
        if checkpoint != self.view.checkpoint.number || (switches && self.installing.is_some()) {
            return Err(TreeError::SnapshotExpired);
        }
        let (changes, mode) = (self.view.changes.clone(), self.options.mode);
        Ok(move |key: &Bytes, mut row: Row| {
            if let Some(patch) = changes.read().get(key, u64::MAX) {
                patch.apply(mode, &mut row);
            }
            row
        })
    }

    /// Changes counters, given their stored rows. Returns the value of the last.
    pub fn count(
        &mut self,
        checkpoint: u64,
        shape: Shape,
        counts: Vec<(Count, Row)>,
    ) -> Result<i64> {
        let (catch_up, now) = (self.by_name()?.catch_up(checkpoint)?, self.now());
        let (mut packed, mut rows, mut value) = (Packed::default(), BTreeMap::new(), 0);
        let seen = &Arc::default();
        let stamp = Stamp { origin: self.origin, seq: u64::MAX, hlc: Hlc(u64::MAX), seen };
        for (Count { key, amount, expires }, stored) in counts {
            let row = rows.entry(key.clone()).or_insert_with(|| catch_up(&key, stored));
            let tally = match (amount, row.counter(now)) {
                (Some(amount), Some(held)) => {
                    value = held.checked_add(amount).ok_or(TreeError::Overflow)?;
                    Tally::of(amount)
                }
                (Some(amount), None) => {
                    value = amount;
                    Tally::clearing(row).plus(&Tally::of(amount))
                }
                (None, _) if row.is_empty() => continue,
                (None, _) => Tally::clearing(row),
            };
            let op = Op { key, action: Action::Count(tally.encode()), expires };
            packed.push(shape, &op);
            // What is only prepared must not be cleared: other increments may come before it.
            if !matches!(shape, Shape::Prepare(_)) {
                let mut patch = Patch::default();
                patch.record(Mode::PnCounter, op, &stamp);
                patch.apply(Mode::PnCounter, row);
            }
        }
        self.accept(Mode::PnCounter, shape, packed.into_records(shape)).map(|()| value)
    }

    /// Removes those of the keys that are still dead by a write that `stable` covers.
    pub fn reap(
        &mut self,
        checkpoint: u64,
        stable: &Vector,
        rows: Vec<(Bytes, Row)>,
    ) -> Result<u64> {
        if self.installing.is_some() {
            return Err(TreeError::Busy);
        }
        let (catch_up, now, mode) = (self.catch_up(checkpoint)?, self.now(), self.options.mode);
        let (mut packed, mut reaped) = (Packed::default(), 0);
        // A prepared increment refers to its row's totals, which a reap would set back to zero.
        let prepares = self.ledger.prepared.values().flatten().filter(|_| mode == Mode::PnCounter);
        let awaited: BTreeSet<&[u8]> =
            prepares.flat_map(|prepared| Ops(&prepared.ops).iter().map(|op| op.key)).collect();
        for (key, stored) in rows {
            if !awaited.contains(&key[..])
                && catch_up(&key, stored).can_be_reaped(mode, stable, now)
            {
                packed.push(
                    Shape::Together,
                    &Op { key, action: Action::Remove, expires: Millis::NEVER },
                );
                reaped += 1;
            }
        }
        if reaped > 0 {
            self.append(packed.into_records(Shape::Together));
        }
        Ok(reaped)
    }

    /// Ends a transaction, unless that has been done. It commits only if all its prepares are here.
    pub fn settle(&mut self, tx: TxId, wish: Outcome) -> Result<Option<Outcome>> {
        let (record, outcome) = match (self.ledger.prepares_of(tx), wish) {
            (0, _) => return Ok(None),
            // The handoff may bring an abort, and the log after it has to replay either way.
            (_, Outcome::Commit { .. }) if self.installing.is_some() => {
                return Err(TreeError::Busy);
            }
            (held, Outcome::Commit { prepares }) if held == prepares => {
                (Record::Commit(tx, held), wish)
            }
            _ => (Record::Abort(tx), Outcome::Abort),
        };
        self.append(single(record));
        Ok(Some(outcome))
    }

    /// The transactions that have been open too long, each with the site that began it.
    pub fn overdue(&self) -> impl Iterator<Item = (TxId, SiteId)> {
        let (now, timeout) = (self.now(), self.options.transaction_timeout);
        self.ledger.prepared.iter().filter_map(move |(tx, prepares)| {
            let first = prepares.first()?;
            (Millis::from(first.hlc.time()).after(timeout) <= now)
                .then_some((*tx, first.origin.site))
        })
    }

    pub fn abort_strangers(&mut self, members: &[SiteId]) -> Result<()> {
        let is_stranger = |site| site != self.origin.site && !members.contains(&site);
        let orphans: Vec<_> = self.overdue().filter(|(_, site)| is_stranger(*site)).collect();
        orphans.into_iter().try_for_each(|(tx, _)| self.settle(tx, Outcome::Abort).map(drop))
    }

    pub fn fresh_origin(&self) -> Origin {
        Origin { incarnation: self.client.random(), ..self.origin }
    }

    /// Leaves the origin if another site has more of it: storage was put back under a running silo.
    pub fn guard_origin(&mut self, theirs: u64) {
        if theirs > self.ledger.vector.get(self.origin) {
            self.origin = self.fresh_origin();
        }
    }

    /// Adds other sites' records, as far as the sequence gate lets them.
    pub fn apply(
        &mut self,
        mode: Mode,
        frames: &[Frame],
        mut stop: Option<Stop>,
    ) -> Result<Applied> {
        self.by_name()?.require(mode)?;
        if self.installing.is_some() {
            return Err(TreeError::Busy);
        }
        let (now, drift, mut applied, mut duplicates) =
            (self.now(), self.options.max_clock_drift, 0, 0);
        for frame in frames {
            let is_own = frame.origin == self.origin;
            self.guard_origin(if is_own { frame.last_seq() } else { frame.seen.get(self.origin) });
            let frame =
                &Frame { seen: self.log.bases.latest().share(&frame.seen).into(), ..frame.clone() };
            let admission = self.enter(|ledger, effect| ledger.admit(frame, now, drift, effect));
            duplicates += admission.duplicates;
            if let Some(new) = admission.applied {
                applied += new.count;
                self.group.close_frame();
                self.group.bytes += new.size();
                self.group.frames.push(new);
            }
            if admission.stop.is_some() {
                stop = admission.stop;
                break;
            }
        }
        let (vector, wal_state) = (self.ledger.vector.clone(), self.wal_state());
        Ok(Applied { vector, applied, duplicates, stop, wal_state })
    }
}

/// Cuts the frames short at the first record that no site should have accepted.
pub(super) fn vet(mode: Mode, frames: &mut Vec<Frame>) -> Option<Stop> {
    let (index, before, stop) = frames.iter().enumerate().find_map(|(index, frame)| {
        (0..).zip(frame.records()).find_map(|(before, (record, Stamp { origin, seq, .. }))| {
            let (op, error) = record
                .ops()
                .iter()
                .find_map(|op| Some((op.key, limits::check_op(mode, &op).err()?)))?;
            let key =
                mode.user_key(&Bytes::copy_from_slice(&op[..op.len().min(limits::MAX_KEY_BYTES)]));
            Some((index, before, Stop::Rejected { origin, seq, key, reason: error.to_string() }))
        })
    })?;
    let good = frames[index].first(before, usize::MAX);
    frames.truncate(index);
    frames.extend((before > 0).then_some(good));
    Some(stop)
}
