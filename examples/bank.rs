//! Transfers between accounts that neither lose nor make money, whatever fails.
//!
//! An account withdraws the amount and records the transfer in one write. It then delivers it,
//! and a reminder keeps trying until that has succeeded. Each side ignores a transfer that it has
//! seen, so any call can be sent again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::{join_all, try_join_all};
use grainery::{
    Context, Error, Grain, GrainError, Persistent, Result, Schedule,
    sim::{self, Cluster, Sim},
};
use serde::{Deserialize, Serialize};

const OPENING_BALANCE: u64 = 100;
const ACCOUNTS: u64 = 5;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Transfer {
    id: u64,
    to: u64,
    amount: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    received: u64,
    paid: u64,
    debited: BTreeSet<u64>,
    credited: BTreeSet<u64>,
    undelivered: BTreeMap<u64, Transfer>,
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[error("not enough money")]
struct Overdrawn;

impl GrainError for Overdrawn {}

#[derive(Grain)]
#[grain(name = "account", key = u64)]
struct Account {
    ctx: Context<Self>,
    ledger: Persistent<Ledger>,
}

#[grainery::methods]
impl Account {
    pub fn balance(&self) -> u64 {
        OPENING_BALANCE + self.ledger.received - self.ledger.paid
    }

    pub async fn pay(&mut self, transfer: Transfer) -> Result<(), Overdrawn> {
        if self.ledger.debited.contains(&transfer.id) {
            return Ok(());
        } else if transfer.amount > self.balance() {
            return Err(Overdrawn.into());
        }
        // The reminder comes first: a crash between the two writes then leaves nothing stranded.
        self.ctx.remind("deliver", Schedule::every(5 * SECOND).starting_in(Duration::ZERO)).await?;
        self.ledger.paid += transfer.amount;
        self.ledger.debited.insert(transfer.id);
        self.ledger.undelivered.insert(transfer.id, transfer);
        Ok(self.ledger.save().await?)
    }

    /// The calls are one-way, so two accounts that pay each other never wait for each other.
    #[reminder]
    async fn deliver(&mut self) -> Result<()> {
        for transfer in self.ledger.undelivered.values() {
            self.ctx.grain::<Account>(transfer.to).receive(*self.ctx.key(), *transfer)?;
        }
        if self.ledger.undelivered.is_empty() {
            self.ctx.forget("deliver").await?;
        }
        Ok(())
    }

    #[one_way]
    pub async fn receive(&mut self, from: u64, transfer: Transfer) -> Result<()> {
        if self.ledger.credited.insert(transfer.id) {
            self.ledger.update(|ledger| ledger.received += transfer.amount).await?;
        }
        self.ctx.grain::<Account>(from).confirm(transfer.id)
    }

    #[one_way]
    pub async fn confirm(&mut self, id: u64) -> Result<()> {
        self.ledger.update(|ledger| _ = ledger.undelivered.remove(&id)).await
    }
}

/// Sends a transfer until its fate is known. Returns whether it was paid.
async fn pay(cluster: &Cluster, from: u64, transfer: Transfer) -> bool {
    for _ in 0..200 {
        match cluster.grain::<Account>(from).pay(transfer).await {
            Ok(()) => return true,
            Err(Error::Grain(Overdrawn)) => return false,
            Err(Error::NotRun(_) | Error::MaybeRan(_)) => tokio::time::sleep(SECOND).await,
        }
    }
    panic!("the bank never came back");
}

async fn the_total_survives_chaos(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(3).grain::<Account>().start().await?;
    let mut dice = sim.dice();
    let transfers = (0..40).map(|id| {
        let (from, to) = (dice.range(0..ACCOUNTS), dice.range(0..ACCOUNTS));
        let (transfer, cluster) = (Transfer { id, to, amount: dice.range(1..60) }, &cluster);
        async move {
            tokio::time::sleep(SECOND * id as u32).await;
            pay(cluster, from, transfer).await.then_some((from, transfer))
        }
    });
    let paid: Vec<_> =
        sim.chaos().during(join_all(transfers)).await?.into_iter().flatten().collect();
    sim.advance(120 * SECOND).await;

    let balance = async |account| cluster.grain::<Account>(account).balance().await;
    let balances = try_join_all((0..ACCOUNTS).map(balance)).await?;
    assert_eq!(balances.iter().sum::<u64>(), ACCOUNTS * OPENING_BALANCE, "{balances:?}");
    assert!(!paid.is_empty());
    Ok(())
}

fn main() {
    let seeds = 0..100;
    match sim::search(seeds.clone(), the_total_survives_chaos) {
        None => println!("The total held through {} schedules of faults.", seeds.count()),
        Some(run) => panic!("seed {} failed: {:?}", run.seed, run.outcome),
    }
}

#[sim::test(seeds = 32)]
async fn the_total_is_kept(sim: Sim) -> Result<()> {
    the_total_survives_chaos(sim).await
}
