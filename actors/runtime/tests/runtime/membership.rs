use std::cell::Cell;

use futures::future::{join_all, try_join_all};
use grainery::{Ending, Error, Placement, Result};
use grainery_sim::{self as sim, Cluster, Sim};

use crate::support::*;

async fn add_to_all(cluster: &Cluster, count: u32) -> Result<Vec<u64>> {
    try_join_all((0..count).map(async |n| cluster.grain::<Counter>(n.to_string()).add(1).await))
        .await
}

fn sizes(cluster: &Cluster) -> Vec<usize> {
    cluster.silos().into_iter().map(|silo| cluster.on(silo).members().len()).collect()
}

#[sim::test(seeds = 16)]
async fn grains_stay_where_they_are_when_silos_join(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 1).await?;
    for round in 1..=4 {
        let (added, _) = tokio::try_join!(add_to_all(&cluster, 30), cluster.add_silo())?;
        assert_eq!(added, [round; 30]);
    }
    assert_eq!(add_to_all(&cluster, 30).await?, [5; 30]);
    assert!(cluster.active().iter().all(|grain| cluster.activations(grain) == 1));
    sim.settle().await;
    assert_eq!(sizes(&cluster), [5; 5]);
    Ok(())
}

#[sim::test(seeds = 16)]
async fn a_killed_silos_grains_answer_again_within_five_seconds(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    add_to_all(&cluster, 30).await?;
    cluster.kill(cluster.silos()[0]);
    let added = tokio::time::timeout(5 * SECOND, add_to_all(&cluster, 30)).await.expect("in time");
    assert_eq!((added?, sizes(&cluster)), (vec![2; 30], vec![2, 2]));
    Ok(())
}

#[sim::test(seeds = 16)]
async fn a_silo_that_is_cut_off_is_voted_out_by_the_majority(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    let (silo, _) = hosted(&cluster, "c").await?;
    cluster.isolate(silo);
    sim.advance(14 * SECOND).await;
    assert_eq!(sizes(&cluster), [3, 3, 3], "three probes have not been missed yet");
    sim.advance(MINUTE).await;
    assert_eq!((cluster.ending(silo), sizes(&cluster)), (Some(Ending::Evicted), vec![2, 2]));
    assert_eq!(cluster.grain::<Counter>("c").add(1).await?, 1);
    Ok(())
}

#[sim::test]
async fn a_short_partition_kills_nobody(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    for silo in cluster.silos().repeat(2) {
        cluster.isolate(silo);
        sim.advance(9 * SECOND).await;
        sim.heal();
        sim.advance(20 * SECOND).await;
    }
    assert_eq!(sizes(&cluster), [3, 3, 3]);
    Ok(())
}

#[sim::test]
async fn the_last_silo_carries_on_alone(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    add_to_all(&cluster, 20).await?;
    cluster.silos()[1..].iter().for_each(|silo| cluster.pause(*silo));
    sim.advance(MINUTE).await;
    assert_eq!(add_to_all(&cluster, 20).await?, [2; 20]);
    Ok(())
}

#[sim::test(seeds = 16)]
async fn a_silo_that_wakes_up_dead_serves_nothing_stale(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    let (silo, stale) = hosted(&cluster, "c").await?;
    cluster.pause(silo);
    sim.advance(MINUTE).await;
    cluster.grain::<Counter>("c").add(1).await?;
    cluster.resume(silo);
    let read = stale.get().await;
    assert!(read.is_err(), "{read:?}");
    assert_eq!(cluster.ending(silo), Some(Ending::Evicted));
    Ok(())
}

#[sim::test(seeds = 24)]
async fn nobody_takes_over_while_a_dead_silo_could_still_serve(sim: Sim) -> Result<()> {
    let log = Log::default();
    let hasty = |options: &mut grainery::SiloOptions| {
        (options.probe_interval, options.probe_timeout) = (SECOND / 10, SECOND / 10);
    };
    let cluster = builder(&sim, 3, &log).options(hasty).start().await?;
    let (silo, stale) = hosted(&cluster, "c").await?;
    sim.advance(sim.dice().range(0..2000) * SECOND / 1000).await;
    cluster.isolate(silo);
    cluster.disk().of_silo(silo).disconnect();
    sim.advance(SECOND).await;
    cluster.on(others(&cluster, silo)[0]).grain::<Counter>("c").add(1).await?;
    assert!(stale.get().await.is_err());
    Ok(())
}

#[sim::test]
async fn a_cluster_waits_out_a_storage_outage(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    let (_, counter) = hosted(&cluster, "c").await?;
    cluster.disk().disconnect();
    sim.advance(MINUTE).await;
    let began = sim.elapsed();
    let read = async { counter.get().await.map(|_| (sim.elapsed() - began).as_secs()) };
    let (waited, ()) = tokio::join!(read, async {
        sim.advance(10 * SECOND).await;
        cluster.disk().heal();
    });
    assert_eq!((waited?, sizes(&cluster), cluster.activations(&counter)), (10, vec![3; 3], 1));
    Ok(())
}

#[sim::test(seeds = 32)]
async fn a_rolling_restart_runs_the_hooks_and_fails_no_call(sim: Sim) -> Result<()> {
    let (cluster, log) = counters(&sim, 3).await?;
    let done = Cell::new(false);
    let load = async {
        let mut rounds = 0;
        while !done.get() {
            rounds += 1;
            assert_eq!(add_to_all(&cluster, 12).await?, [rounds; 12]);
        }
        Ok(())
    };
    let roll = async {
        for silo in cluster.silos() {
            sim.advance(SECOND / 10).await;
            cluster.stop(silo).await;
            assert_eq!(cluster.ending(silo), Some(Ending::Stopped));
            cluster.restart(silo).await?;
        }
        done.set(true);
        Result::<()>::Ok(())
    };
    tokio::try_join!(load, roll)?;
    assert!((0..12).all(|n| log.count(&format!("{n} left: SiloStopping")) >= 1));
    Ok(())
}

#[sim::test]
async fn a_call_waits_while_the_whole_cluster_restarts(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 2).await?;
    add_to_all(&cluster, 5).await?;
    cluster.stop_all().await;
    let (added, ()) = tokio::try_join!(add_to_all(&cluster, 5), async {
        sim.advance(10 * SECOND).await;
        cluster.restart_all().await
    })?;
    assert_eq!(added, [2; 5]);
    Ok(())
}

#[sim::test(seeds = 64)]
async fn under_chaos_no_acknowledged_write_is_lost_and_no_read_is_stale(sim: Sim) -> Result<()> {
    let placement =
        sim.dice().pick(&[Placement::Hash, Placement::Random, Placement::PreferLocal]).clone();
    let cluster = builder(&sim, 3, &Log::default())
        .grain_with::<Counter>(|options| options.placement = placement);
    let cluster = cluster.start().await?;
    // For each counter: the highest value acknowledged, and how many additions may have run.
    let bounds: [(Cell<u64>, Cell<u64>); 3] = Default::default();
    let caller = async |_| {
        let mut dice = sim.dice();
        while sim.elapsed() < MINUTE {
            let key = dice.range(0..bounds.len());
            let nodes: Vec<_> = cluster
                .silos()
                .into_iter()
                .map(|silo| cluster.on(silo))
                .chain([cluster.client()])
                .collect();
            let (counter, (acknowledged, attempted)) =
                (dice.pick(&nodes).grain::<Counter>(key.to_string()), &bounds[key]);
            let (floor, step) = (acknowledged.get(), u64::from(dice.chance(0.5)));
            attempted.set(attempted.get() + step);
            match if step == 1 { counter.add(1).await } else { counter.get().await } {
                Ok(value) => {
                    assert!(
                        (floor + step..=attempted.get()).contains(&value),
                        "{key} is {value}, after {floor}"
                    );
                    acknowledged.set(acknowledged.get().max(value));
                }
                Err(Error::NotRun(_)) => attempted.set(attempted.get() - step),
                Err(_) => {}
            }
            sim.advance(dice.range(0..2000) * SECOND / 1000).await;
        }
    };
    sim.chaos().during(join_all((0..4).map(caller))).await?;
    sim.advance(MINUTE).await;
    for (key, (acknowledged, attempted)) in bounds.iter().enumerate() {
        let value = cluster.grain::<Counter>(key.to_string()).add(0).await?;
        assert!((acknowledged.get()..=attempted.get()).contains(&value));
    }
    Ok(())
}

#[sim::test]
async fn clusters_in_one_process_share_nothing(sim: Sim) -> Result<()> {
    let start = |name| builder(&sim, 2, &Log::default()).name(name).start();
    let (east, west) = tokio::try_join!(start("east"), start("west"))?;
    east.grain::<Counter>("c").add(1).await?;
    east.power_cut();
    assert_eq!((west.grain::<Counter>("c").add(10).await?, sizes(&west)), (10, vec![2, 2]));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_rare_sweep_does_not_forget_which_calls_a_busy_client_has_made(sim: Sim) -> Result<()> {
    let log = Log::default();
    let cluster = builder(&sim, 1, &log).options(|options| options.sweep_interval = HOUR);
    let cluster = cluster.start().await?;
    sim.advance(HOUR - SECOND - sim.elapsed()).await;
    sim.between(&cluster, &cluster).duplicate(1.0);
    let mut calls = 0;
    while sim.elapsed() < HOUR + SECOND {
        cluster.grain::<Counter>("busy").note("called".into()).await?;
        calls += 1;
    }
    assert_eq!(log.count("called"), calls);
    Ok(())
}
