use std::collections::BTreeSet;

use futures::future::{join_all, pending, try_join_all};
use grainery::{Context, Grain, Persistent, Placement, Result, Schedule, storage::StorageError};
use grainery_sim::{self as sim, Cluster, Point, Sim};

use crate::support::*;

#[derive(Grain)]
#[grain(name = "leaver", key = String)]
struct Leaver {
    ctx: Context<Self>,
    saved: Persistent<u64>,
    #[inject]
    log: Log,
}

#[grainery::methods]
impl Leaver {
    #[on_activate]
    fn opened(&mut self) {
        if self.ctx.key() == "restless" {
            self.ctx.deactivate();
        }
    }

    pub fn get(&self) -> u64 {
        *self.saved
    }

    pub async fn work_with_a_timer(&mut self) {
        self.ctx.timer(Schedule::every(SECOND / 10), Self::tick);
        self.ctx.deactivate();
        tokio::time::sleep(SECOND).await;
        self.log.add("turn ended");
    }

    async fn tick(&mut self) -> Result<()> {
        self.log.add("tick");
        Ok(())
    }

    pub fn note(&mut self) {
        self.log.add("queued call");
    }

    #[on_deactivate]
    async fn closing(&mut self) -> Result<()> {
        tokio::time::sleep(SECOND).await;
        self.log.add("hook");
        match self.ctx.key().as_str() {
            "stuck" => {
                let (store, log) = (self.ctx.store(), self.log.clone());
                tokio::spawn(async move {
                    tokio::time::sleep(MINUTE).await;
                    let mut batch = store.batch();
                    batch.put("late", "write");
                    assert_eq!(store.commit(batch).await, Err(StorageError::Fenced));
                    log.add("fenced");
                });
                pending().await
            }
            "ping" => self.ctx.grain::<Leaver>("pong").note().await,
            "pong" => self.ctx.grain::<Leaver>("ping").note().await,
            _ => self.saved.update(|saved| *saved += 1).await,
        }
    }
}

async fn leavers(sim: &Sim) -> Result<(Cluster, Log)> {
    let log = Log::default();
    let patient = |options: &mut grainery::GrainOptions| options.call_timeout = 5 * MINUTE;
    Ok((builder(sim, 2, &log).grain_with::<Leaver>(patient).start().await?, log))
}

#[sim::test]
async fn an_idle_grain_is_collected_after_fifteen_minutes(sim: Sim) -> Result<()> {
    let log = Log::default();
    let patient = |options: &mut grainery::GrainOptions| options.call_timeout = HOUR;
    let cluster = builder(&sim, 2, &log).grain_with::<Counter>(patient).start().await?;
    let [idle, used, staying, busy] =
        ["idle", "used", "staying", "busy"].map(|key| cluster.grain::<Counter>(key));
    tokio::try_join!(idle.add(1), used.get(), staying.stay(40 * MINUTE))?;
    tokio::spawn(async move { busy.work("work".into(), 30 * MINUTE).await });
    let active_after = async |minutes| {
        sim.advance(minutes * MINUTE).await;
        cluster
            .active()
            .into_iter()
            .map(|grain| grain.key)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect::<Vec<_>>()
    };
    assert_eq!(active_after(14).await, ["busy", "idle", "staying", "used"]);
    used.get().await?;
    assert_eq!(active_after(2).await, ["busy", "staying", "used"]);
    assert_eq!(active_after(23).await, ["busy", "staying"]);
    assert_eq!(active_after(2).await, ["busy"]);
    assert!(active_after(5).await.is_empty());
    assert_eq!((log.count("idle left: Idle"), idle.get().await?), (1, 1));
    Ok(())
}

#[sim::test]
async fn turns_finish_then_timers_stop_then_the_hook_runs_then_the_queue_moves_on(
    sim: Sim,
) -> Result<()> {
    let (cluster, log) = leavers(&sim).await?;
    let leaver = cluster.grain::<Leaver>("l");
    let (.., saved) =
        tokio::try_join!(biased; leaver.work_with_a_timer(), leaver.note(), leaver.get())?;
    sim.advance(MINUTE).await;
    assert_eq!(log.lines(), ["turn ended", "hook", "queued call"]);
    assert_eq!((saved, cluster.activations(&leaver)), (1, 2));
    Ok(())
}

#[sim::test(seeds = 32)]
async fn no_call_is_lost_or_run_twice_when_a_grain_leaves_after_each(sim: Sim) -> Result<()> {
    let placement =
        sim.dice().pick(&[Placement::Hash, Placement::Random, Placement::PreferLocal]).clone();
    let cluster = builder(&sim, 3, &Log::default())
        .grain_with::<Counter>(|options| options.placement = placement);
    let cluster = cluster.start().await?;
    let callers = cluster.silos().into_iter().flat_map(|silo| [silo; 2]).map(|silo| {
        let counter = cluster.on(silo).grain::<Counter>("c");
        async move {
            let mut seen = Vec::new();
            for _ in 0..10 {
                seen.push(counter.add_and_leave().await?);
            }
            Result::<_>::Ok(seen)
        }
    });
    let mut seen = try_join_all(callers).await?.concat();
    seen.sort_unstable();
    assert!(seen.iter().copied().eq(1..=60), "{seen:?}");
    assert_eq!(cluster.activations(&cluster.grain::<Counter>("c")), 60);
    Ok(())
}

#[sim::test]
async fn a_grain_that_leaves_as_it_arrives_still_serves_its_calls(sim: Sim) -> Result<()> {
    let restless = leavers(&sim).await?.0.grain::<Leaver>("restless");
    assert_eq!(try_join_all((0..3).map(|_| restless.get())).await?, [0, 1, 2]);
    Ok(())
}

#[sim::test]
async fn deactivating_a_cold_grain_does_not_activate_it(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 2).await?;
    let counter = cluster.grain::<Counter>("c");
    counter.deactivate().await?;
    assert_eq!(cluster.activations(&counter), 0);
    Ok(())
}

#[sim::test]
async fn a_hook_that_never_returns_is_abandoned_and_fenced(sim: Sim) -> Result<()> {
    let (cluster, log) = leavers(&sim).await?;
    let stuck = cluster.grain::<Leaver>("stuck");
    stuck.get().await?;
    let began = sim.elapsed();
    stuck.deactivate().await?;
    assert_eq!((sim.elapsed() - began).as_secs(), 30);
    stuck.get().await?;
    sim.advance(MINUTE).await;
    assert_eq!(log.lines(), ["hook", "fenced"]);
    Ok(())
}

#[sim::test]
async fn hooks_that_call_each_other_end(sim: Sim) -> Result<()> {
    sim.allow_deadlocks();
    let (cluster, _) = leavers(&sim).await?;
    let pair = ["ping", "pong"].map(|key| cluster.grain::<Leaver>(key));
    try_join_all(pair.iter().map(|leaver| leaver.get())).await?;
    let both = try_join_all(pair.iter().map(|leaver| leaver.deactivate()));
    tokio::time::timeout(31 * SECOND, both).await.expect("the hooks' timeout bounds it").map(drop)
}

#[sim::test]
async fn a_crash_runs_no_hook(sim: Sim) -> Result<()> {
    let (cluster, log) = counters(&sim, 2).await?;
    cluster.kill(hosted(&cluster, "c").await?.0);
    sim.advance(HOUR).await;
    assert!(log.lines().is_empty());
    Ok(())
}

#[sim::test(seeds = 16)]
async fn a_moved_grain_takes_its_queue_along(sim: Sim) -> Result<()> {
    let (cluster, log) = counters(&sim, 3).await?;
    let (silo, near) = hosted(&cluster, "c").await?;
    let (far, target) = (cluster.grain::<Counter>("c"), others(&cluster, silo)[0]);
    let hold = cluster.hold(&far, Point::Deactivating);
    let (moved, added) = tokio::join!(cluster.move_to(&far, target), async {
        hold.reached().await;
        let adds = join_all([near.add(1), far.add(1), near.add(1)]);
        tokio::join!(adds, async {
            sim.advance(SECOND).await;
            hold.release()
        })
        .0
    });
    assert!(moved.is_ok() && added.iter().all(Result::is_ok), "{moved:?} {added:?}");
    assert_eq!((cluster.silos_of(&far), far.get().await?), (vec![target], 3));
    assert_eq!(log.lines(), ["c left: Moved"]);
    Ok(())
}

#[sim::test]
async fn the_coldest_grains_go_when_there_are_too_many(sim: Sim) -> Result<()> {
    let log = Log::default();
    let cluster =
        builder(&sim, 1, &log).options(|options| options.max_activations = 10).start().await?;
    for n in 0..30 {
        cluster.grain::<Counter>(format!("{n:02}")).add(1).await?;
        cluster.grain::<Counter>("hot").get().await?;
        sim.advance(SECOND).await;
        assert!(cluster.active().len() <= 10);
    }
    let left = log.lines();
    assert!(left.len() >= 21 && left.iter().all(|line| line.ends_with("Pressure")), "{left:?}");
    assert!(left.iter().all(|line| line[..2].parse::<usize>().unwrap() < left.len()), "{left:?}");
    Ok(())
}

#[sim::test]
async fn the_coldest_heavy_grains_go_when_memory_is_short(sim: Sim) -> Result<()> {
    let log = Log::default();
    let cluster =
        builder(&sim, 1, &log).options(|options| options.max_weight = 1000).start().await?;
    for (key, weight) in
        [("weightless", 0), ("old", 400), ("middle", 400), ("new", 400), ("newest", 400)]
    {
        cluster.grain::<Counter>(key).weigh(weight).await?;
        sim.advance(SECOND).await;
    }
    assert_eq!(log.lines(), ["old left: Pressure", "middle left: Pressure"]);
    Ok(())
}
