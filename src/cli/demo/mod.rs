//! The guided run: one site seeds another through a silo's crash.

mod ledger;
mod site;
mod tripwire;
mod writers;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use grainery::{
    replication::{InProcess, Phase, Replicator, grains},
    tree::{Entry, Mode, Tree, Value},
};
use tokio::time::{Instant, sleep};

use self::{
    ledger::Ledger,
    site::{SILOS, Site, TREE},
    tripwire::Tripwire,
    writers::Writers,
};
use super::{
    Outcome, Result,
    error::{Attempt, fail},
    input, interruptible,
    output::{self, Unit, counted, roughly, say},
    records::Records,
};

const GENERATED_RECORDS: u64 = 200_000;
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Demo {
    /// Records in JSON Lines [default: generated ones]
    file: Option<PathBuf>,
    /// Keep the two sites' data here [default: a temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
}

impl Demo {
    pub async fn run(self) -> Result<Outcome> {
        let records = match &self.file {
            Some(path) => read(path)?,
            None => (0..GENERATED_RECORDS).map(generated).collect(),
        };
        match &self.dir {
            Some(dir) => {
                if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
                    fail!("{} is not empty; name a new or empty directory", dir.display());
                }
                interruptible(tell_the_story(records, dir)).await
            }
            None => {
                let dir = tempfile::tempdir().cannot("make a temporary directory")?;
                interruptible(tell_the_story(records, dir.path())).await
            }
        }
    }
}

fn read(path: &Path) -> Result<Vec<Entry>> {
    let (file, length) = input::open(path)?;
    let bar = output::progress("Checking", Unit::Bytes, length);
    Records::new(bar.wrap_read(file), path, Mode::Lww).collect()
}

fn generated(n: u64) -> Entry {
    let key = format!("sensor/{:03}/reading/{:06}", n % 500, n / 500);
    let value = format!(r#"{{"celsius": {}.{}, "sample": {n}}}"#, n * 7 % 40, n % 10);
    Entry { key: key.into(), value: Value::Bytes(value.into()), expires_at: None }
}

async fn tell_the_story(records: Vec<Entry>, dir: &Path) -> Result<Outcome> {
    let network = InProcess::default();
    let a = Site::start("a", dir, site::replication("a", "b", &network)).await?;
    network.serve("a", a.silo());
    say(format_args!("Site A is up: {SILOS} silos on sled."))?;

    let (tree, began, count) = (Tree::open(a.silo(), TREE)?, Instant::now(), records.len());
    let mut ledger = Ledger::load(&tree, records).await?;
    let keys = ledger.keys();
    let (count, took) = (counted(count as u64, "record"), roughly(began.elapsed()));
    say(format_args!("Loaded {count} in {took}."))?;

    let writers = Writers::start(&tree, &ledger).await?;
    say("Writers keep going at A, with puts, deletes and atomic writes.")?;

    let tripwire = Tripwire::new(ledger.bytes());
    let b = Site::start("b", dir, tripwire.arm(site::replication("b", "a", &network))).await?;
    say(format_args!("Site B is up: {SILOS} silos and no data. It bootstraps from A."))?;
    bootstrap_through_a_crash(&b, &tripwire, &network).await?;

    let writes = writers.stop(&mut ledger).await?;
    Replicator::new(a.silo())?.sync(TREE).await?;
    say(format_args!("The writers stop after {}, and B catches up.", counted(writes, "write")))?;

    tokio::join!(a.stop(), b.stop());
    say("Both sites stop, and each reopens from disk on its own.")?;
    let matches = [check("a", "b", dir, &ledger).await?, check("b", "a", dir, &ledger).await?];
    let keys = counted(keys, "distinct key");
    if matches.contains(&false) {
        say(format_args!("FAILED: {keys} loaded, but a site differs from what was acknowledged."))?;
        return Ok(Outcome::Negative);
    }
    say(format_args!("Passed: {keys} loaded, and both sites match what was acknowledged."))?;
    Ok(Outcome::Success)
}

async fn bootstrap_through_a_crash(
    b: &Site,
    tripwire: &Tripwire,
    network: &InProcess,
) -> Result<()> {
    let (began, coordinator) = (Instant::now(), grains::coordinator(TREE));
    let bar = tripwire.bar();
    Replicator::new(b.silo())?.bootstrap(TREE, "a").await?;
    let rows = tripwire.tripped(&Replicator::new(b.silo())?).await?;
    let Some(victim) = b.host_of(&coordinator) else { fail!("B's coordinator is on no silo") };
    victim.kill();
    let (killed, name) = (Instant::now(), victim.id().address);
    bar.suspend(|| {
        say(format_args!("Killed silo {name}, the coordinator's host, at row {rows}."))
    })?;

    // Any call would revive the coordinator, so nothing calls site B until its reminder has.
    let heir = loop {
        match b.host_of(&coordinator) {
            Some(silo) => break silo,
            None if killed.elapsed() > PATIENCE => fail!("B's coordinator was never revived"),
            None => sleep(POLL).await,
        }
    };
    let (name, took) = (heir.id().address, roughly(killed.elapsed()));
    bar.suspend(|| {
        say(format_args!("A reminder revived the coordinator on silo {name} in {took}."))
    })?;
    network.serve("b", heir);

    let status = Replicator::new(heir)?.wait_for_bootstrap(TREE).await?;
    bar.finish_and_clear();
    let (Phase::LiveIncremental, Some(resumed)) = (status.phase, status.resumed_at_row) else {
        fail!("the drain did not resume from its cursor: {status:?}");
    };
    let (rows, took) = (status.progress.rows, roughly(began.elapsed()));
    say(format_args!("The drain resumed at row {resumed} of {rows}. B went live after {took}."))
}

/// Reopens a site with no way to reach its peer, and says how it compares with the ledger.
async fn check(name: &str, peer: &str, dir: &Path, ledger: &Ledger) -> Result<bool> {
    let site = Site::start(name, dir, site::replication(name, peer, &InProcess::default())).await?;
    let comparison = ledger.compare(&Tree::open(site.silo(), TREE)?).await?;
    site.stop().await;
    say(format_args!("Site {}: {comparison}.", name.to_uppercase()))?;
    Ok(comparison.matches())
}
