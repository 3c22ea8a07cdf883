use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use grainery::{Ending, Grain, Result};
use grainery_sim::{self as sim, Sim};
use serde::{Deserialize, Serialize};

use crate::fixtures::*;

#[sim::test]
async fn a_one_way_partition_loses_only_the_replies(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    sim.one_way(cluster.silos(), cluster.client_id()).partition();
    assert!(counter.add(1).await.is_err());
    sim.heal();
    assert_eq!(counter.get().await?, 6);

    sim.partition(cluster.silos(), cluster.client_id());
    assert!(counter.add(1).await.is_err());
    sim.heal();
    assert_eq!(counter.get().await?, 6);
    Ok(())
}

#[sim::test]
async fn an_isolated_silo_is_declared_dead(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    cluster.isolate(home);
    sim.until(2 * MINUTE, async || cluster.ending(home) == Some(Ending::Evicted)).await?;
    sim.until(MINUTE, async || cluster.client().members().len() == 2).await?;
    assert_eq!(counter.add(1).await?, 6);
    Ok(())
}

#[sim::test]
async fn held_calls_arrive_in_order_when_released(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    let route = sim.one_way(cluster.client_id(), home);
    route.hold();
    let (totals, ()) = tokio::join!(join_all((0..3).map(|_| counter.add(1))), async {
        sim.settle().await;
        assert_eq!(cluster.on(home).grain::<Counter>("visits").get().await, Ok(5));
        route.release();
    });
    assert_eq!(totals, [Ok(6), Ok(7), Ok(8)]);
    Ok(())
}

#[sim::test]
async fn repeated_and_reordered_frames_run_each_call_once(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    sim.between(&cluster, &cluster).duplicate(0.5).reorder(0.5);
    join_all((0..20).map(|_| counter.add(1))).await;
    sim.settle().await;
    assert_eq!(counter.get().await?, 25);
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct Parcel {
    #[serde(skip)]
    never_encoded: AtomicBool,
}

#[derive(Grain)]
#[grain(name = "porter", key = ())]
struct Porter {}

#[grainery::methods]
impl Porter {
    pub fn was_encoded(&self, parcel: Parcel) -> bool {
        !parcel.never_encoded.load(Ordering::Relaxed)
    }
}

#[sim::test]
async fn calls_between_silos_are_serialized(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(2).grain::<Porter>().start().await?;
    let parcel = || Parcel { never_encoded: true.into() };
    let porter = cluster.grain::<Porter>(());
    assert!(porter.was_encoded(parcel()).await?);
    let away = other_than(cluster.silo_of(&porter).unwrap(), &cluster);
    assert!(cluster.on(away).grain::<Porter>(()).was_encoded(parcel()).await?);
    Ok(())
}
