//! The test cluster's start-up time beside ractor's spawns, and the pace of virtual time.
//!
//! Run it with `cargo bench --bench sim`.
#![allow(clippy::disallowed_methods, reason = "a benchmark reads the real clock")]

mod support;

use std::time::{Duration, Instant};

use futures::future::join_all;
use grainery::{
    Grain, Persistent, Result,
    sim::{self, Sim},
};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use support::{is_selected, spread};
use tokio::runtime::Runtime;

const ROUNDS: u64 = 15;
const CLUSTERS_PER_ROUND: u32 = 100;
const SPAWNS_PER_ROUND: u32 = 10_000;
const IDLE_TIME: Duration = Duration::from_secs(3600);
const CHAOS_SEEDS_PER_ROUND: u64 = 20;

#[derive(Grain)]
#[grain(name = "counter", key = u64)]
struct Counter {
    count: Persistent<u64>,
}

#[grainery::methods]
impl Counter {
    pub async fn add(&mut self, n: u64) -> Result<u64> {
        self.count.update(|count| *count += n).await?;
        Ok(*self.count)
    }
}

struct Peer;

impl Actor for Peer {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(
        &self,
        _: ActorRef<()>,
        (): (),
    ) -> std::result::Result<(), ActorProcessingErr> {
        Ok(())
    }
}

fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

fn passes(seed: u64, test: impl AsyncFn(Sim) -> Result<()>) {
    assert_eq!(sim::run(seed, test).outcome, Ok(()));
}

/// The time of one spawn, from a task on a worker. Stopping the actors is not counted.
fn ractor_spawn(runtime: &Runtime) -> Duration {
    let spawning = runtime.spawn(async {
        let (began, mut actors) = (Instant::now(), Vec::new());
        for _ in 0..SPAWNS_PER_ROUND {
            actors.push(Actor::spawn(None, Peer, ()).await.expect("an unnamed actor spawns"));
        }
        let time = began.elapsed();
        for (actor, ended) in actors {
            actor.stop(None);
            ended.await.expect("the actor stops");
        }
        time / SPAWNS_PER_ROUND
    });
    runtime.block_on(spawning).expect("the spawning task finishes")
}

/// The time to build a whole simulation, start three silos, stop them gracefully and drop it all.
fn start_and_stop(round: u64) -> Duration {
    let once = |seed| {
        passes(seed, async |sim: Sim| {
            let cluster = sim.cluster().silos(3).grain::<Counter>().start().await?;
            assert_eq!(cluster.client().members().len(), 3);
            cluster.stop_all().await;
            assert!(cluster.silos().is_empty());
            Ok(())
        });
    };
    timed(|| (round * 1000..).take(CLUSTERS_PER_ROUND as usize).for_each(once)) / CLUSTERS_PER_ROUND
}

/// Virtual seconds for each real one.
fn idle_pace(round: u64) -> f64 {
    let time = timed(|| {
        passes(round, async |sim: Sim| {
            let cluster = sim.cluster().silos(3).grain::<Counter>().start().await?;
            sim.advance(IDLE_TIME).await;
            assert_eq!(cluster.grain::<Counter>(1).add(1).await?, 1);
            assert_eq!(cluster.client().members().len(), 3);
            Ok(())
        });
    });
    IDLE_TIME.div_duration_f64(time)
}

/// Seeds a second, each with three clusters of three silos, 900 writes and the default chaos.
fn chaos_pace(round: u64) -> f64 {
    let test = async |sim: Sim| {
        let mut counters = Vec::new();
        for _ in 0..3 {
            let cluster = sim.cluster().silos(3).grain::<Counter>().start().await?;
            counters.extend((0..5).map(|key| cluster.grain::<Counter>(key)));
        }
        let writers = counters.iter().map(async |counter| {
            let mut acknowledged = 0;
            for _ in 0..60 {
                acknowledged += u64::from(counter.add(1).await.is_ok());
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            (counter, acknowledged)
        });
        for (counter, acknowledged) in sim.chaos().during(join_all(writers)).await? {
            assert!((acknowledged..=60).contains(&counter.add(0).await?));
        }
        Ok(())
    };
    let seeds = round * CHAOS_SEEDS_PER_ROUND..(round + 1) * CHAOS_SEEDS_PER_ROUND;
    CHAOS_SEEDS_PER_ROUND as f64 / timed(|| seeds.for_each(|seed| passes(seed, test))).as_secs_f64()
}

fn report(name: &str, unit: &str, measure: impl FnMut(u64) -> f64) {
    if is_selected(name) {
        let [low, median, high] = spread((0..ROUNDS).map(measure).collect());
        println!("{name}: {median:.0} ({low:.0} to {high:.0}) {unit}");
    }
}

fn main() {
    let peer = support::runtime();
    report("start and stop 3 silos", "microseconds", |n| start_and_stop(n).as_secs_f64() * 1e6);
    report("start and stop 3 silos", "ractor spawns' time; the goal is at most 100", |n| {
        start_and_stop(n).div_duration_f64(ractor_spawn(&peer))
    });
    report("idle cluster of 3 silos", "times real time; the goal is 100000", idle_pace);
    report("chaos on 3 clusters of 3 silos", "seeds a second", chaos_pace);
}
