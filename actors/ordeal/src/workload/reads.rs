//! The operations that read.

use std::time::Duration;

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use grainery_sim::Dice;
use grainery_tree::{Entry, KeyRange, Mode, Result, Tree, Value};
use tokio::time::sleep;

use crate::{
    coverage::Path,
    evidence::{Cell, Fact, Moment, Shown},
    world::Door,
};

impl Door<'_> {
    pub(super) async fn get(&self, dice: &mut Dice) -> Result<()> {
        let (began, cell) = (self.now(), dice.pick(&self.plan().cells));
        let shown = match self.tree.mode() {
            Mode::Lww if dice.chance(0.7) => self.tree.get(&cell.key).await?.map(Shown::Value),
            Mode::Lww => {
                self.tree.get_versioned(&cell.key).await?.map(|got| Shown::Value(got.value))
            }
            Mode::OrSet => self.tree.contains(&cell.key, &cell.member).await?.then_some(PRESENT),
            Mode::PnCounter => self.tree.counter(&cell.key).await?.map(Shown::Count),
        };
        self.file_read(began, vec![cell.clone()], shown.map(|shown| (cell.clone(), shown)));
        Ok(())
    }

    /// Reads several values, or a set's members. Counters can be read together only by a scan.
    pub(super) async fn get_many(&self, dice: &mut Dice) -> Result<()> {
        let began = self.now();
        match self.tree.mode() {
            Mode::Lww => {
                let asked: Vec<_> =
                    self.plan().cells.iter().filter(|_| dice.chance(0.7)).cloned().collect();
                let values = self.tree.get_many(asked.iter().map(|cell| &cell.key)).await?;
                let found = asked.clone().into_iter().zip(values);
                self.file_read(
                    began,
                    asked,
                    found.filter_map(|(cell, value)| Some((cell, Shown::Value(value?)))),
                );
            }
            Mode::OrSet => {
                let key = &dice.pick(&self.plan().cells).key;
                let members: Vec<_> = self.tree.members(key).try_collect().await?;
                let found =
                    members.into_iter().map(|member| (Cell { key: key.clone(), member }, PRESENT));
                self.file_read(began, self.cells_in(&KeyRange::single(key)), found);
            }
            Mode::PnCounter => self.scan(KeyRange::all(), Duration::ZERO).await?,
        }
        Ok(())
    }

    /// The snapshot is taken by the time the first entry comes, however slowly the rest are read.
    pub(crate) async fn scan(&self, range: KeyRange, pause: Duration) -> Result<()> {
        let (began, asked, mut found) = (self.now(), self.cells_in(&range), Vec::new());
        let mut entries = self.tree.scan(range);
        while let Some(entry) = entries.try_next().await? {
            found.push(finding(entry));
            if found.len() <= 3 && !pause.is_zero() {
                sleep(pause).await;
            }
        }
        self.file_read(began, asked, found);
        Ok(())
    }

    /// A backup is a read too. Restoring it to a new tree shows what it holds.
    pub(super) async fn back_up(&self, serial: u32) -> Result<()> {
        let began = self.now();
        let copy = Tree::open(&self.node, &format!("{}-copy-{serial}", self.plan().name))?;
        let file: Vec<_> = self.tree.backup().try_collect().await?;
        let disk = &self.world.platters[self.place.site];
        let rewinds = disk.rewinds();
        copy.restore(stream::iter(file.into_iter().map(Ok))).await?;
        let found: Vec<_> = copy.scan(KeyRange::all()).map_ok(finding).try_collect().await?;
        if disk.rewinds() == rewinds {
            self.world.evidence.reached(Path::BackupRead);
            // The restore drops what has expired by the clock of whichever silo runs it.
            let (asked, skew) = (self.plan().cells.clone(), self.world.scenario.faults.skew());
            self.file(began, Fact::Read { asked, found, skew });
        }
        Ok(())
    }

    /// Puts the tree back to how it was a while ago. The disk's tap sees what comes of that.
    pub(super) async fn roll_back(&self, by: Duration) -> Result<()> {
        let file: Vec<_> = self.tree.backup().try_collect().await?;
        sleep(by).await;
        self.tree.restore(stream::iter(file.into_iter().map(Ok))).await
    }

    fn file_read(
        &self,
        began: Moment,
        asked: Vec<Cell>,
        found: impl IntoIterator<Item = (Cell, Shown)>,
    ) {
        self.file(began, Fact::Read { asked, found: found.into_iter().collect(), skew: self.skew });
    }
}

const PRESENT: Shown = Shown::Value(Bytes::new());

fn finding(Entry { key, value, .. }: Entry) -> (Cell, Shown) {
    let (member, shown) = match value {
        Value::Bytes(value) => (Bytes::new(), Shown::Value(value)),
        Value::Counter(count) => (Bytes::new(), Shown::Count(count)),
        Value::Member(member) => (member, PRESENT),
    };
    (Cell { key, member }, shown)
}
