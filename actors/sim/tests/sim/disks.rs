use grainery::{Error, Fault, Result, storage::StorageError};
use grainery_sim::{self as sim, Sim};

use crate::fixtures::*;

#[sim::test]
async fn a_write_fails_before_or_after_it_is_stored(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.disk().fail_next_write();
    cluster.add_silo().await?;
    assert!(counter.add(1).await.is_err(), "the fault waits for a grain's write");
    assert_eq!(counter.get().await?, 5);
    cluster.disk().lose_next_reply();
    assert!(counter.add(1).await.is_err());
    assert_eq!(counter.add(1).await?, 7);
    Ok(())
}

#[sim::test]
async fn a_narrowed_fault_spares_the_rest(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    let other = cluster.grain::<Counter>("other");
    let disk = || cluster.disk();
    disk().of_kind("stranger").fail_writes(1.0);
    disk().under("elsewhere").fail_writes(1.0);
    disk().of_silo(other_than(home, &cluster)).of_grain(&counter).fail_writes(1.0);
    disk().of_grain(&other).fail_writes(1.0);
    let (spared, hit) = tokio::join!(counter.add(1), other.add(1));
    assert!(spared.is_ok() && hit.is_err());

    for narrowed in [disk().of_kind("counter"), disk().of_silo(home), disk().under("$")] {
        disk().heal();
        narrowed.fail_next_write();
        assert!(counter.add(1).await.is_err());
        cluster.move_to(&counter, home).await?;
    }
    Ok(())
}

#[sim::test]
async fn a_full_disk_refuses_writes_until_it_is_healed(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.disk().fill();
    assert_eq!(counter.add(1).await, Err(Error::MaybeRan(Fault::Storage(StorageError::Full))));
    cluster.disk().heal();
    assert_eq!(counter.add(1).await?, 6);
    Ok(())
}

#[sim::test]
async fn failed_reads_fail_an_activation_and_spare_the_members(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.disk().fail_reads(1.0);
    sim.advance(MINUTE).await;
    assert_eq!(counter.get().await?, 5);
    cluster.deactivate_all().await;
    assert!(matches!(counter.get().await, Err(Error::NotRun(Fault::Activation(_)))));
    Ok(())
}

#[sim::test]
async fn silos_without_storage_stop_serving_until_it_is_back(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.disk().disconnect();
    sim.advance(MINUTE).await;
    assert!(counter.get().await.is_err());
    sim.recover().await?;
    assert_eq!(counter.get().await?, 5);
    Ok(())
}

#[sim::test]
async fn a_slow_disk_takes_its_latest_slowness(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.disk().slow(MINUTE).slow(3 * SECOND);
    let began = sim.elapsed();
    counter.add(1).await?;
    assert_eq!((sim.elapsed() - began).as_secs(), 3);
    Ok(())
}

#[sim::test]
async fn a_stalled_write_completes_on_healing_and_is_lost_in_a_power_cut(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.disk().stall();
    let (healed, ()) = tokio::join!(counter.add(1), async {
        sim.settle().await;
        cluster.disk().heal();
    });
    assert_eq!(healed?, 6);

    cluster.disk().stall();
    let (cut, ()) = tokio::join!(counter.add(1), async {
        sim.settle().await;
        cluster.power_cut();
    });
    assert!(cut.is_err());
    sim.recover().await?;
    assert_eq!(counter.get().await?, 6);
    Ok(())
}

#[sim::test]
async fn a_power_cut_loses_what_a_lying_disk_had_acknowledged(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    cluster.disk().stop_syncing().await?;
    counter.add(1).await?;
    cluster.restart(home).await?;
    assert_eq!(counter.get().await?, 6, "one silo's death leaves the disk's cache alone");
    cluster.restart_all().await?;
    assert_eq!(counter.get().await?, 5);
    Ok(())
}

#[sim::test]
async fn a_disk_can_be_lost_and_an_older_copy_put_back(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    let backup = cluster.backup().await?;
    cluster.lose_disk().await?;
    assert_eq!(counter.add(1).await?, 1);
    let newer = cluster.grain::<Counter>("newer");
    newer.add(1).await?;
    cluster.restore(&backup).await?;
    assert_eq!((counter.add(1).await?, newer.get().await?), (6, 0));
    Ok(())
}
