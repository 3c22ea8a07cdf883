//! An editor that was cut off saves its old copy, long after its lock has passed to another.

use std::time::{Duration, SystemTime};

use grainery::{
    Context, Grain, Persistent, Result,
    sim::{Cluster, Mishap, SiloId, Sim},
};
use serde::{Deserialize, Serialize};

use crate::Version;

pub const SYMPTOM: &str = "a stale write erased a newer one";

const LOCK_TIME: Duration = Duration::from_secs(5);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Text {
    lines: Vec<String>,
    /// Counts how often the page has been locked.
    lock: u64,
    locked_until: Option<SystemTime>,
}

#[derive(Grain)]
#[grain(name = "page", key = String)]
struct Page {
    ctx: Context<Self>,
    text: Persistent<Text>,
    #[inject]
    version: Version,
}

#[grainery::methods]
impl Page {
    /// Locks the page and gives a copy to edit, unless another editor has the lock.
    pub async fn check_out(&mut self) -> Result<Option<Text>> {
        let now = self.ctx.now();
        if self.text.locked_until.is_some_and(|until| now < until) {
            return Ok(None);
        }
        self.text.lock += 1;
        self.text.locked_until = Some(now + LOCK_TIME);
        self.text.save().await?;
        Ok(Some(self.text.clone()))
    }

    /// Saves an edited copy and unlocks the page. Says whether the copy was accepted.
    pub async fn check_in(&mut self, copy: Text) -> Result<bool> {
        if self.version == Version::Fixed && copy.lock != self.text.lock {
            return Ok(false);
        }
        self.text.update(|text| (text.lines, text.locked_until) = (copy.lines, None)).await?;
        Ok(true)
    }

    pub fn lines(&self) -> Vec<String> {
        self.text.lines.clone()
    }
}

/// Adds lines to the page from one silo, and gives those that were accepted.
async fn edit(sim: &Sim, cluster: &Cluster, silo: SiloId) -> Vec<String> {
    let page = || cluster.on(silo).grain::<Page>("minutes");
    let (mut dice, mut accepted) = (sim.dice(), Vec::new());
    for number in 0..15 {
        sim.advance(dice.millis(0..4000)).await;
        let Ok(Some(mut copy)) = page().check_out().await else { continue };
        let line = format!("line {number} from {silo}");
        copy.lines.push(line.clone());
        sim.advance(SECOND).await;
        // Saving the same copy again looks harmless.
        let mut saved = page().check_in(copy.clone()).await;
        while saved.is_err() {
            sim.advance(SECOND).await;
            saved = page().check_in(copy.clone()).await;
        }
        accepted.extend((saved == Ok(true)).then_some(line));
    }
    accepted
}

pub async fn test(sim: Sim, version: Version) -> Result<()> {
    let cluster = sim.cluster().silos(3).grain::<Page>().service(version).start().await?;
    let silos = cluster.silos();
    let editing =
        async { tokio::join!(edit(&sim, &cluster, silos[0]), edit(&sim, &cluster, silos[1])) };
    let (first, second) = sim.chaos().only([Mishap::Partition]).during(editing).await?;
    let lines = cluster.grain::<Page>("minutes").lines().await?;
    let erased: Vec<_> = first.iter().chain(&second).filter(|line| !lines.contains(line)).collect();
    assert!(erased.is_empty(), "{SYMPTOM}: {erased:?}");
    Ok(())
}
