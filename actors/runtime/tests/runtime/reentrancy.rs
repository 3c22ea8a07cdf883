use futures::future::join_all;
use grainery::{Context, Error, Fault, Grain, Result, Schedule};
use grainery_sim::{self as sim, Cluster, Sim};

use crate::support::*;

#[derive(Grain)]
#[grain(name = "ring", key = String)]
struct Ring {
    ctx: Context<Self>,
    #[inject]
    log: Log,
}

#[grainery::methods]
impl Ring {
    /// Calls each grain on the path in turn, through the same method.
    pub async fn exclusive(&mut self, mut path: Vec<String>) -> Result<()> {
        let Some(next) = path.pop() else { return Ok(()) };
        self.ctx.grain::<Ring>(next).exclusive(path).await
    }

    #[reentrant(chain)]
    pub async fn chained(&self, name: String, mut path: Vec<String>) -> Result<()> {
        self.log.add(format!("{name} in {}", self.ctx.key()));
        tokio::time::sleep(SECOND).await;
        let Some(next) = path.pop() else { return Ok(()) };
        self.ctx.grain::<Ring>(next).chained(name, path).await
    }

    #[reentrant]
    pub async fn shared(&self, name: String) {
        self.log.add(format!("{name} began"));
        tokio::time::sleep(SECOND).await;
        self.log.add(format!("{name} ended"));
    }

    #[reentrant]
    pub async fn shared_then_exclusive(&self) -> Result<()> {
        self.ctx.this().exclusive(Vec::new()).await
    }

    pub fn note(&mut self, line: String) {
        self.log.add(line);
    }

    #[one_way]
    pub fn post(&mut self) {
        self.log.add("posted");
    }

    pub async fn call_self_without_waiting(&mut self) -> Result<()> {
        let this = self.ctx.this();
        this.post()?;
        self.ctx.spawn(async move { this.note("spawned".into()).await.unwrap() });
        tokio::time::sleep(SECOND).await;
        Ok(())
    }

    /// Stops waiting for `other`, which calls back once this turn is over.
    pub async fn give_up_on(&mut self, other: String) {
        let other = self.ctx.grain::<Ring>(other);
        let _ = tokio::time::timeout(SECOND, other.call_back_late(self.ctx.key().clone())).await;
    }

    pub async fn call_back_late(&mut self, caller: String) -> Result<()> {
        tokio::time::sleep(2 * SECOND).await;
        self.ctx.grain::<Ring>(caller).note("called back".into()).await
    }

    pub fn start_timer(&mut self) {
        self.ctx.timer(Schedule::every(SECOND), Self::call_self);
    }

    async fn call_self(&mut self) -> Result<()> {
        let error = self.ctx.this().note("unreachable".into()).await.unwrap_err();
        self.log.add(error.to_string());
        Ok(())
    }
}

async fn rings(sim: &Sim) -> Result<(Cluster, Log)> {
    let log = Log::default();
    Ok((builder(sim, 3, &log).grain::<Ring>().start().await?, log))
}

fn path(keys: &str) -> Vec<String> {
    keys.chars().rev().map(String::from).collect()
}

#[sim::test(seeds = 16)]
async fn a_cycle_fails_at_once_and_lists_its_grains(sim: Sim) -> Result<()> {
    let (cluster, _) = rings(&sim).await?;
    let ring = |key: char| cluster.grain::<Ring>(key.to_string());
    for key in "zabc".chars() {
        cluster.move_to(&ring(key), *sim.dice().pick(&cluster.silos())).await?;
    }
    let began = sim.elapsed();
    let cycle = "abca".chars().map(|key| ring(key).id()).collect();
    assert_eq!(ring('z').exclusive(path("abca")).await, maybe_ran(Fault::Cycle(cycle)));
    assert!(sim.elapsed() - began < SECOND);
    ring('a').exclusive(path("bc")).await
}

#[sim::test]
async fn reentrant_turns_overlap_each_other_but_wait_their_turn(sim: Sim) -> Result<()> {
    let (cluster, log) = rings(&sim).await?;
    let ring = cluster.grain::<Ring>("r");
    let shared = |name: &str| ring.shared(name.into());
    tokio::try_join!(biased; shared("a"), shared("b"), ring.note("alone".into()), shared("c"), shared("d"))?;
    let kinds: Vec<_> =
        log.lines().iter().map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect();
    assert_eq!(kinds.join(" "), "began began ended ended alone began began ended ended");
    Ok(())
}

#[sim::test(seeds = 16)]
async fn a_chain_may_reenter_while_other_callers_wait(sim: Sim) -> Result<()> {
    let (cluster, log) = rings(&sim).await?;
    let ring = cluster.grain::<Ring>("a");
    let calls = ["first", "second"].map(|name| ring.chained(name.into(), path("ba")));
    assert_eq!(join_all(calls).await, [Ok(()), Ok(())]);
    let expected =
        ["first in a", "first in b", "first in a", "second in a", "second in b", "second in a"];
    assert_eq!(log.lines(), expected);
    Ok(())
}

#[sim::test]
async fn a_reentrant_turn_cannot_wait_for_an_exclusive_one(sim: Sim) -> Result<()> {
    let result = rings(&sim).await?.0.grain::<Ring>("a").shared_then_exclusive().await;
    assert!(matches!(result, Err(Error::MaybeRan(Fault::Cycle(_)))), "{result:?}");
    Ok(())
}

#[sim::test]
async fn a_call_that_nobody_waits_for_is_no_cycle(sim: Sim) -> Result<()> {
    let (cluster, log) = rings(&sim).await?;
    let ring = cluster.grain::<Ring>("a");
    ring.call_self_without_waiting().await?;
    ring.give_up_on("b".into()).await?;
    ring.chained("busy".into(), path("c")).await?;
    sim.advance(MINUTE).await;
    assert_eq!(["posted", "spawned", "called back"].map(|line| log.count(line)), [1, 1, 1]);
    Ok(())
}

#[sim::test]
async fn a_timer_that_calls_its_own_grain_does_not_hold_up_deactivation(sim: Sim) -> Result<()> {
    let (cluster, log) = rings(&sim).await?;
    let ring = cluster.grain::<Ring>("a");
    ring.start_timer().await?;
    sim.advance(SECOND * 3 / 2).await;
    tokio::time::timeout(SECOND, ring.deactivate()).await.expect("nothing hangs")?;
    assert_eq!(log.lines(), ["the call did not run: it would wait for itself: ring/a -> ring/a"]);
    Ok(())
}
