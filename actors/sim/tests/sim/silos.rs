use grainery::{Ending, Result};
use grainery_sim::{self as sim, Point, Sim};

use crate::fixtures::*;

#[sim::test(seeds = 32)]
async fn a_count_outlives_its_silo(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    cluster.kill(home);
    sim.advance(MINUTE).await;
    assert_eq!(counter.add(1).await?, 6);
    assert_ne!(cluster.silo_of(&counter), Some(home));
    assert_eq!(cluster.ending(home), Some(Ending::Killed));
    assert_eq!(diary(&cluster), [""; 0], "a kill runs no hook");
    Ok(())
}

#[sim::test]
async fn a_killed_silo_writes_nothing_more(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    let hold = cluster.hold(&counter, Point::BeforeWrite);
    let (added, ()) = tokio::join!(counter.add(1), async {
        hold.reached().await;
        cluster.kill(home);
        hold.release();
    });
    assert!(matches!(added, Err(grainery::Error::MaybeRan(_))), "{added:?}");
    assert_eq!(counter.get().await?, 5);
    Ok(())
}

#[sim::test]
async fn a_stopped_silo_runs_hooks_and_stays_stopped(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    cluster.stop(home).await;
    assert_eq!(diary(&cluster), ["closed"]);
    assert_eq!(counter.add(1).await?, 6);
    sim.recover().await?;
    assert_eq!(cluster.ending(home), Some(Ending::Stopped));
    cluster.restart(home).await?;
    assert_eq!(cluster.silos().len(), 3);
    Ok(())
}

#[sim::test]
async fn an_added_silo_is_known_to_all(sim: Sim) -> Result<()> {
    let cluster = counters(&sim, 2).await?;
    let added = cluster.add_silo().await?;
    assert_eq!(added.to_string(), "silo-3");
    assert!(cluster.silos().iter().all(|silo| cluster.on(*silo).members().len() == 3));
    Ok(())
}

#[sim::test]
async fn a_paused_silo_answers_once_resumed(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    cluster.pause(home);
    let call = tokio::spawn(async move { counter.add(1).await });
    sim.advance(2 * SECOND).await;
    assert!(!call.is_finished());
    cluster.resume(home);
    assert_eq!(call.await.unwrap()?, 6);
    Ok(())
}

#[sim::test]
async fn recovery_restarts_a_silo_that_was_declared_dead(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    let before = cluster.on(home).id();
    cluster.pause(home);
    sim.advance(2 * MINUTE).await;
    sim.recover().await?;
    assert_eq!(cluster.silos().len(), 3);
    assert_ne!(cluster.on(home).id(), before);
    assert_eq!(counter.get().await?, 5);
    Ok(())
}

#[sim::test]
async fn the_client_outlives_a_restart_of_every_silo(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.restart_all().await?;
    assert_eq!(counter.add(1).await?, 6);
    assert_eq!(cluster.activations(&counter), 2);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_skewed_clock_survives_a_restart_but_not_recovery(sim: Sim) -> Result<()> {
    let cluster = counters(&sim, 2).await?;
    let [fast, slow] = cluster.silos()[..] else { panic!("two silos") };
    cluster.set_clock_ahead(fast, MINUTE);
    cluster.set_clock_behind(slow, SECOND);
    cluster.restart(fast).await?;
    assert_eq!(cluster.on(fast).now(), sim.now() + MINUTE);
    assert_eq!(cluster.on(slow).now(), sim.now() - SECOND);
    sim.recover().await?;
    assert_eq!(cluster.on(fast).now(), sim.now());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn clusters_share_nothing_not_even_a_name(sim: Sim) -> Result<()> {
    let (first, counter, _) = counter_at_five(&sim).await?;
    let second = counters(&sim, 1).await?;
    assert_eq!(second.grain::<Counter>("visits").add(1).await?, 1);
    assert_eq!(counter.get().await?, 5);
    let error = sim.cluster().name(first.name()).start().await.unwrap_err();
    assert!(error.to_string().contains("already a cluster named \"cluster-1\""), "{error}");
    Ok(())
}

#[sim::test(real_time)]
async fn the_same_cluster_runs_on_real_time_and_sled(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    cluster.disk().lose_next_reply();
    assert!(counter.add(1).await.is_err());
    cluster.stop(home).await;
    assert_eq!(counter.add(1).await?, 7);
    let backup = cluster.backup().await?;
    counter.add(1).await?;
    cluster.restore(&backup).await?;
    sim.until(10 * SECOND, async || counter.get().await == Ok(7)).await
}

#[sim::test(seeds = 1)]
async fn a_spawned_task_can_drive_the_cluster(sim: Sim) -> Result<()> {
    let driver = tokio::spawn(async move {
        let (cluster, counter, home) = counter_at_five(&sim).await?;
        cluster.stop(home).await;
        cluster.restart(home).await?;
        cluster.deactivate_all().await;
        cluster.lose_disk().await?;
        sim.recover().await?;
        sim.settle().await;
        counter.get().await
    });
    assert_eq!(driver.await.unwrap()?, 0);
    Ok(())
}
