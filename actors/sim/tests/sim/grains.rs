use grainery::{Error, Fault, Grain, Persistent, Result, storage::StorageError};
use grainery_sim::{self as sim, Point, Sim};

use crate::fixtures::*;

#[sim::test]
async fn a_deactivated_grain_comes_back_with_its_state(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    cluster.deactivate(&counter).await?;
    assert_eq!((cluster.silo_of(&counter), diary(&cluster)), (None, vec!["closed".into()]));
    assert_eq!(counter.get().await?, 5);
    assert_eq!(cluster.activations(&counter), 2);

    cluster.grain::<Counter>("other").get().await?;
    assert_eq!(cluster.active().len(), 2);
    cluster.deactivate_all().await;
    assert_eq!(cluster.active(), []);
    Ok(())
}

#[sim::test]
async fn a_moved_grain_lives_where_it_was_sent(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    let away = other_than(home, &cluster);
    cluster.move_to(&counter, away).await?;
    assert_eq!(counter.get().await?, 5);
    assert_eq!(cluster.silos_of(&counter), [away]);
    Ok(())
}

#[sim::test]
async fn the_stale_one_of_two_activations_cannot_write(sim: Sim) -> Result<()> {
    let (cluster, counter, home) = counter_at_five(&sim).await?;
    let away = other_than(home, &cluster);
    cluster.duplicate(&counter, away).await?;
    assert_eq!(cluster.silos_of(&counter).len(), 2);
    cluster.on(home).grain::<Counter>("visits").add(1).await?;
    let stale = cluster.on(away).grain::<Counter>("visits").add(1).await;
    assert!(matches!(stale, Err(Error::MaybeRan(Fault::Storage(StorageError::Conflict(_))))));
    Ok(())
}

#[sim::test]
async fn a_hold_stops_a_grain_at_each_point(sim: Sim) -> Result<()> {
    let cluster = counters(&sim, 2).await?;
    let counter = cluster.grain::<Counter>("held");
    let points = [Point::Activating, Point::BeforeWrite, Point::AfterWrite, Point::Deactivating];
    let holds = points.map(|point| cluster.hold(&counter, point));
    let life = tokio::spawn({
        let counter = counter.clone();
        async move { counter.add(1).await.and(counter.deactivate().await) }
    });
    let mut seen = Vec::new();
    for hold in holds {
        hold.reached().await;
        sim.settle().await;
        let stored = format!("{:?}", cluster.backup().await?);
        seen.push((cluster.activations(&counter), stored != "a backup of 0 rows"));
        assert!(!life.is_finished() && diary(&cluster).is_empty());
    }
    assert_eq!(seen, [(0, false), (1, false), (1, true), (1, true)]);
    life.await.unwrap()
}

#[derive(Grain)]
#[grain(name = "counter", key = String)]
struct FakeCounter {}

#[grainery::methods]
impl FakeCounter {
    pub fn get(&self) -> u64 {
        42
    }
}

#[sim::test]
async fn a_fake_stands_in_for_a_grain_type(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(2).grain::<Counter>().grain::<FakeCounter>().start().await?;
    assert_eq!(cluster.grain::<Counter>("any").get().await?, 42);
    Ok(())
}

#[derive(Grain)]
#[grain(name = "archivist", key = ())]
struct Archivist {
    #[state(provider = "archive")]
    filed: Persistent<u64>,
}

#[grainery::methods]
impl Archivist {
    pub async fn file(&mut self) -> Result<u64> {
        self.filed.update(|filed| *filed += 1).await?;
        Ok(*self.filed)
    }
}

#[sim::test]
async fn a_named_provider_shares_the_faults_and_the_backups(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().named_storage("archive").grain::<Archivist>().start().await?;
    let archivist = cluster.grain::<Archivist>(());
    archivist.file().await?;
    let backup = cluster.backup().await?;
    cluster.disk().lose_next_reply();
    assert!(archivist.file().await.is_err());
    assert_eq!(archivist.file().await?, 3);
    cluster.restore(&backup).await?;
    assert_eq!(archivist.file().await?, 2);
    Ok(())
}

#[sim::test(seeds = 32)]
async fn a_grain_can_be_moved_again_and_again(sim: Sim) -> Result<()> {
    let (cluster, counter, _) = counter_at_five(&sim).await?;
    let mut dice = sim.dice();
    for _ in 0..10 {
        let silo = *dice.pick(&cluster.silos());
        cluster.move_to(&counter, silo).await?;
        assert_eq!(cluster.silos_of(&counter), [silo]);
    }
    Ok(())
}
