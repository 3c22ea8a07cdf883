//! The operations that write.

use std::time::Duration;

use grainery_sim::Dice;
use grainery_tree::{KeyRange, Mode, Result, Transaction, TreeError, TxStatus, Write};
use tokio::time::{sleep, timeout};

use super::Workload;
use crate::{
    coverage::Path,
    evidence::{Cell, Fact, Fate, Intent, Moment, Verb},
    world::Door,
};

pub(crate) const LONGEST_TTL: Duration = Duration::from_secs(6);
/// The most in one batch or transaction.
pub(crate) const MOST_WRITES: usize = 9;

impl Workload<'_> {
    pub(super) fn intents(&self, door: &Door<'_>, dice: &mut Dice) -> Vec<Intent> {
        (0..*dice.pick(&[2, 2, 3, 5, MOST_WRITES])).map(|_| self.intent(door, dice)).collect()
    }

    pub(super) fn intent(&self, door: &Door<'_>, dice: &mut Dice) -> Intent {
        let intent = self.filling(door, dice);
        if dice.chance(self.erasing) {
            return Intent { verb: Verb::erasing(door.tree.mode()), ..intent };
        }
        let ttl = dice
            .chance(self.expiring)
            .then(|| LONGEST_TTL.mul_f64(dice.range(0.0..1.0_f64).powi(2)));
        Intent { ttl, ..intent }
    }

    /// A write that leaves something in some cell.
    pub(crate) fn filling(&self, door: &Door<'_>, dice: &mut Dice) -> Intent {
        let cell = dice.pick(&door.plan().cells).clone();
        Intent { cell, verb: self.verb(door.tree.mode(), dice), ttl: None }
    }

    /// Fills a wide tree's cells and folds them into leaves, so that later writes are scattered.
    pub(super) async fn load(&self, door: &Door<'_>, dice: &mut Dice) -> Result<()> {
        let intent = |cell: &Cell| Intent {
            cell: cell.clone(),
            verb: self.verb(door.tree.mode(), dice),
            ttl: None,
        };
        door.batch(door.plan().cells.iter().map(intent).collect()).await?;
        door.tree.checkpoint().await
    }

    fn verb(&self, mode: Mode, dice: &mut Dice) -> Verb {
        let serial = self.next_serial();
        match mode {
            Mode::Lww => {
                let width = *dice.pick(&[0, 0, 0, 30, 120]);
                Verb::Put(format!("{serial:.<width$}").into())
            }
            Mode::OrSet => Verb::Put(Default::default()),
            // The random part keeps different sets of increments from having one sum.
            Mode::PnCounter => {
                Verb::Increment(dice.range(-9_999..9_999) * 10_000 + i64::from(serial))
            }
        }
    }
}

impl Door<'_> {
    /// One write, through the method that is made for it.
    pub(crate) async fn write(&self, intent: Intent) -> Result<()> {
        let (began, tree, key, member) =
            (self.now(), &self.tree, &intent.cell.key, &intent.cell.member);
        let (is_set, mut count) = (tree.mode() == Mode::OrSet, None);
        let result = match (&intent.verb, intent.ttl) {
            (Verb::Put(_), None) if is_set => tree.add(key, member).await,
            (Verb::Put(_), Some(ttl)) if is_set => tree.add_with_ttl(key, member, ttl).await,
            (Verb::Put(value), None) => tree.put(key, value).await,
            (Verb::Put(value), Some(ttl)) => tree.put_with_ttl(key, value, ttl).await,
            (Verb::Increment(by), None) => tree.increment(key, *by).await.map(|n| count = Some(n)),
            (Verb::Increment(by), Some(ttl)) => {
                tree.increment_with_ttl(key, *by, ttl).await.map(|n| count = Some(n))
            }
            (Verb::Delete, _) => tree.delete(key).await,
            (Verb::Remove, _) => tree.remove(key, member).await,
        };
        self.file(
            began,
            Fact::Wrote { intents: vec![intent], is_atomic: true, fate: fate(&result), count },
        );
        result
    }

    /// A batch that fails may have been made in part.
    pub(super) async fn batch(&self, intents: Vec<Intent>) -> Result<()> {
        let began = self.now();
        let result = self.tree.write(self.writes(&intents)).await;
        let fate = if result.is_ok() { Fate::Acknowledged } else { Fate::Unknown };
        self.file(began, Fact::Wrote { intents, is_atomic: false, fate, count: None });
        result
    }

    pub(super) async fn atomic(&self, intents: Vec<Intent>) -> Result<()> {
        let began = self.now();
        let result = self.tree.atomic(self.writes(&intents)).await;
        self.file(
            began,
            Fact::Wrote { intents, is_atomic: true, fate: fate(&result), count: None },
        );
        self.unless_refused_for_deleting_a_counter(result)
    }

    /// Prepares slowly and in parts. Then it commits, aborts, walks away, or gives up in mid-commit.
    pub(super) async fn transaction(
        &self,
        mut intents: Vec<Intent>,
        dice: &mut Dice,
    ) -> Result<()> {
        if self.tree.mode() == Mode::PnCounter {
            intents.retain(|intent| intent.verb != Verb::Delete);
        }
        let (began, mut transaction) = (self.now(), self.tree.begin());
        let id = transaction.id();
        let prepared = self.prepare(&mut transaction, &intents, dice).await;
        let (mut fate, result) = match dice.range(0..10) {
            _ if prepared.is_err() => (Fate::Refused, prepared),
            0 => (Fate::Refused, transaction.abort().await),
            1 => (Fate::Refused, Ok(())),
            2 => match timeout(dice.millis(0..12), transaction.commit()).await {
                Ok(result) => (fate(&result), result),
                Err(_) => (Fate::Unknown, Ok(())),
            },
            _ => {
                let result = transaction.commit().await;
                (fate(&result), result)
            }
        };
        if fate == Fate::Unknown && !self.world.scenario.faults.loses_disks() {
            fate = match self.tree.transaction_status(id).await {
                Ok(TxStatus::Committed) => Fate::Acknowledged,
                Ok(TxStatus::Aborted) => Fate::Refused,
                _ => Fate::Unknown,
            };
        }
        if result == Err(TreeError::Aborted) {
            self.world.evidence.reached(Path::TransactionTimedOut);
        }
        self.file(began, Fact::Wrote { intents, is_atomic: true, fate, count: None });
        result
    }

    pub(super) async fn clear(&self, range: KeyRange) -> Result<()> {
        let (began, cells) = (self.now(), self.cells_in(&range));
        let result = self.tree.delete_range(range).await;
        let fate = if result.is_ok() { Fate::Acknowledged } else { Fate::Unknown };
        self.file(began, Fact::Cleared { cells, fate, keys: result.clone().ok() });
        result.map(drop)
    }

    async fn prepare(
        &self,
        transaction: &mut Transaction,
        intents: &[Intent],
        dice: &mut Dice,
    ) -> Result<()> {
        for part in intents.chunks(dice.range(1..4)) {
            transaction.prepare(self.writes(part)).await?;
            sleep(Duration::from_millis(*dice.pick(&[0, 0, 5, 50, 400]))).await;
        }
        Ok(())
    }

    fn writes(&self, intents: &[Intent]) -> Vec<Write> {
        let write = |Intent { cell, verb, ttl }: &Intent| {
            let write = match verb {
                Verb::Put(_) if self.tree.mode() == Mode::OrSet => {
                    Write::add(&cell.key, &cell.member)
                }
                Verb::Put(value) => Write::put(&cell.key, value),
                Verb::Increment(by) => Write::increment(&cell.key, *by),
                Verb::Delete => Write::delete(&cell.key),
                Verb::Remove => Write::remove(&cell.key, &cell.member),
            };
            ttl.iter().fold(write, |write, ttl| write.ttl(*ttl))
        };
        intents.iter().map(write).collect()
    }

    /// Only an atomic write that fits one record can delete a counter, and these logs are tiny.
    fn unless_refused_for_deleting_a_counter(&self, result: Result<()>) -> Result<()> {
        match result {
            Err(TreeError::Invalid(_)) if self.tree.mode() == Mode::PnCounter => Ok(()),
            other => other,
        }
    }

    pub(super) fn now(&self) -> Moment {
        self.world.evidence.now()
    }

    pub(super) fn file(&self, began: Moment, fact: Fact) {
        self.world.evidence.saw_since(began, self.place, fact);
    }
}

fn fate(result: &Result<()>) -> Fate {
    match result {
        Ok(()) => Fate::Acknowledged,
        Err(TreeError::MaybeWritten(_)) => Fate::Unknown,
        Err(_) => Fate::Refused,
    }
}
