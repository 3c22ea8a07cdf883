use futures::{StreamExt, TryStreamExt, stream};
use grainery::{Error, Fault, Grain, GrainError, Result, Streaming};
use grainery_sim::{self as sim, Cluster, Sim};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("ran dry")]
struct Dry;

impl GrainError for Dry {}

struct LogsItsDrop(Log);

impl Drop for LogsItsDrop {
    fn drop(&mut self) {
        self.0.add("freed");
    }
}

#[derive(Grain)]
#[grain(name = "spring", key = ())]
struct Spring {
    #[inject]
    log: Log,
}

#[grainery::methods]
impl Spring {
    pub fn count(&self, up_to: u64) -> Streaming<u64> {
        let guard = LogsItsDrop(self.log.clone());
        Streaming::new(stream::iter(0..up_to).map(move |n| {
            guard.0.add("made");
            Ok(n)
        }))
    }

    pub fn run_dry(&self) -> Streaming<u64, Dry> {
        Streaming::new(stream::iter([Ok(1), Ok(2), Err(Dry.into()), Ok(3)]))
    }

    pub fn burst(&self) -> Streaming<u64> {
        Streaming::new(stream::once(async { panic!("burst") }))
    }

    pub fn drip(&self, every: std::time::Duration) -> Streaming<u64> {
        Streaming::new(stream::iter(0..3).then(move |n| async move {
            tokio::time::sleep(every).await;
            Ok(n)
        }))
    }
}

/// The spring through its own silo, or through the client.
async fn spring(sim: &Sim) -> Result<(Cluster, SpringRef, Log)> {
    let log = Log::default();
    let cluster = builder(sim, 1, &log).grain::<Spring>().start().await?;
    let node = if sim.seed().is_multiple_of(2) {
        cluster.client()
    } else {
        cluster.on(cluster.silos()[0])
    };
    Ok((cluster, node.grain::<Spring>(()), log))
}

async fn ending(stream: Streaming<u64>) -> Result<u64> {
    stream.try_fold(0, async |count, _| Ok(count + 1)).await
}

#[sim::test]
async fn a_stream_gives_every_item_in_order(sim: Sim) -> Result<()> {
    let (cluster, spring, _) = spring(&sim).await?;
    sim.between(&cluster, &cluster).duplicate(0.5).reorder(0.5);
    for length in [0, 1, 256, 1000] {
        let items: Vec<_> = spring.count(length).await?.try_collect().await?;
        assert!(items.into_iter().eq(0..length));
    }
    Ok(())
}

#[sim::test]
async fn items_come_before_the_error_that_ends_them(sim: Sim) -> Result<(), Dry> {
    let items: Vec<_> = spring(&sim).await?.1.run_dry().await?.collect().await;
    assert_eq!(items, [Ok(1), Ok(2), Err(Error::Grain(Dry))]);
    Ok(())
}

#[sim::test]
async fn the_producer_runs_one_batch_ahead_and_is_freed_when_the_consumer_leaves(
    sim: Sim,
) -> Result<()> {
    let (_, spring, log) = spring(&sim).await?;
    let mut endless = spring.count(u64::MAX).await?;
    assert_eq!(endless.next().await, Some(Ok(0)));
    sim.advance(SECOND).await;
    assert_eq!((log.count("made"), log.count("freed")), (256, 0));
    drop(endless);
    sim.settle().await;
    assert_eq!(log.count("freed"), 1);
    Ok(())
}

#[sim::test]
async fn a_slow_producer_outlasts_call_and_idle_timeouts(sim: Sim) -> Result<()> {
    assert_eq!(ending(spring(&sim).await?.1.drip(HOUR / 3).await?).await, Ok(3));
    Ok(())
}

#[sim::test]
async fn an_idle_stream_expires_with_an_error(sim: Sim) -> Result<()> {
    let (_, spring, log) = spring(&sim).await?;
    let forgotten = spring.count(10).await?;
    sim.advance(30 * SECOND).await;
    assert_eq!(log.count("freed"), 0);
    sim.advance(30 * SECOND).await;
    assert_eq!(log.count("freed"), 1);
    assert_eq!(ending(forgotten).await, maybe_ran(Fault::Aborted));
    Ok(())
}

#[sim::test(seeds = 12)]
async fn a_waiting_consumer_hears_when_its_producer_fails(sim: Sim) -> Result<()> {
    sim.allow_panics();
    let (cluster, spring, _) = spring(&sim).await?;
    assert_eq!(ending(spring.burst().await?).await, maybe_ran(Fault::Aborted));

    let waiting = ending(spring.drip(HOUR).await?);
    let (deactivated, _) = tokio::join!(biased; waiting, spring.deactivate());
    assert_eq!(deactivated, maybe_ran(Fault::Aborted));

    let waiting = ending(spring.drip(HOUR).await?);
    let (killed, ()) = tokio::join!(waiting, async {
        sim.advance(SECOND).await;
        cluster.kill(cluster.silos()[0]);
    });
    assert_eq!(killed, maybe_ran(Fault::Aborted));
    Ok(())
}
