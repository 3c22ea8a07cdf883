use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use futures::future::{join_all, pending, try_join_all};
use grainery::{Context, Error, Fault, Grain, Key, Persistent, Placement, Result, Schedule};
use grainery_sim::{self as sim, Point, Sim};
use proptest::prelude::*;
use uuid::Uuid;

use crate::support::*;

/// How many more activations fail, and in which way.
#[derive(Clone, Default)]
struct Trouble {
    errors: Arc<AtomicU32>,
    hangs: Arc<AtomicU32>,
}

fn take_one(count: &AtomicU32) -> bool {
    count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1)).is_ok()
}

#[derive(Grain)]
#[grain(name = "starter", key = (String, u64))]
struct Starter {
    ctx: Context<Self>,
    saved: Persistent<u64>,
    #[inject]
    log: Log,
    #[inject]
    trouble: Trouble,
}

#[grainery::methods]
impl Starter {
    #[on_activate]
    async fn opened(&mut self) -> Result<()> {
        self.log.add(format!("hook saw {}", *self.saved));
        tokio::time::sleep(SECOND / 10).await;
        if take_one(&self.trouble.errors) {
            return Err(Error::failed("no luck"));
        } else if take_one(&self.trouble.hangs) {
            pending::<()>().await;
        }
        self.ctx.timer(Schedule::once(MINUTE), Self::tick);
        Ok(())
    }

    async fn tick(&mut self) -> Result<()> {
        self.log.add("tick");
        Ok(())
    }

    pub async fn save(&mut self, value: u64) -> Result<()> {
        self.log.add("call");
        self.saved.update(|saved| *saved = value).await
    }

    pub fn whoami(&self) -> (String, u64) {
        self.ctx.key().clone()
    }
}

fn starters(sim: &Sim, log: &Log, trouble: &Trouble) -> sim::ClusterBuilder {
    builder(sim, 3, log).service(trouble.clone()).grain::<Starter>()
}

#[sim::test]
async fn a_grain_is_its_type_and_key(sim: Sim) -> Result<()> {
    let cluster = starters(&sim, &Log::default(), &Trouble::default()).start().await?;
    assert!(cluster.active().is_empty());
    for key in [("a/b", 1), ("a", 1), ("a%2Fb", 1), ("", 0), ("Å\n", u64::MAX)] {
        assert_eq!(cluster.grain::<Starter>(key).whoami().await?, (key.0.to_owned(), key.1));
    }
    cluster.grain::<Counter>("a/1").get().await?;
    assert_eq!(cluster.active().len(), 6);
    let too_long = cluster.grain::<Counter>("k".repeat(grainery::MAX_GRAIN_KEY_BYTES + 1));
    assert!(matches!(too_long.get().await, Err(Error::NotRun(Fault::Failed(_)))));
    Ok(())
}

#[test]
fn keys_survive_their_text_form() {
    let config = ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(a in "[%/2F5a]{0,8}", b in "[%/2F5a]{0,8}", n: i64, id: u128)| {
        let key = (a, (b, n), Uuid::from_u128(id));
        prop_assert_eq!(Key::from_text(&key.to_text()), Some(key));
    });
}

#[sim::test]
async fn state_is_loaded_before_the_hook_and_the_hook_runs_before_calls(sim: Sim) -> Result<()> {
    let log = Log::default();
    let cluster = starters(&sim, &log, &Trouble::default()).start().await?;
    let starter = cluster.grain::<Starter>(("s", 1));
    starter.save(7).await?;
    starter.deactivate().await?;
    starter.save(8).await?;
    assert_eq!(log.lines(), ["hook saw 0", "call", "hook saw 7", "call"]);
    Ok(())
}

#[sim::test(seeds = 48)]
async fn a_cold_grain_called_from_every_starting_silo_has_one_activation(sim: Sim) -> Result<()> {
    let log = Log::default();
    let placement =
        sim.dice().pick(&[Placement::Hash, Placement::Random, Placement::PreferLocal]).clone();
    let cluster = starters(&sim, &log, &Trouble::default())
        .silos(4)
        .grain_with::<Starter>(|options| options.placement = placement)
        .with(|silo| {
            silo.on_start(|client| async move {
                try_join_all((0..8).map(|n| {
                    let starter = client.grain::<Starter>(("shared", n));
                    async move { starter.save(1).await }
                }))
                .await
                .map(drop)
            })
        })
        .start()
        .await?;
    try_join_all([cluster.add_silo(), cluster.add_silo()]).await?;
    sim.advance(2 * MINUTE).await;
    assert_eq!((log.count("hook saw 0"), log.count("tick"), log.count("call")), (8, 8, 48));
    assert_eq!(cluster.active().into_iter().collect::<BTreeSet<_>>().len(), 8);
    Ok(())
}

#[sim::test]
async fn a_failed_activation_fails_its_queue_and_the_next_call_starts_afresh(
    sim: Sim,
) -> Result<()> {
    let (log, trouble) = (Log::default(), Trouble::default());
    let cluster = starters(&sim, &log, &trouble).start().await?;
    let starter = cluster.grain::<Starter>(("s", 1));
    trouble.errors.store(1, Ordering::Relaxed);
    for result in join_all((0..3).map(|n| starter.save(n))).await {
        assert_eq!(result, not_run(Fault::Activation(Box::new(Fault::Failed("no luck".into())))));
    }
    starter.save(9).await?;
    assert_eq!(log.lines(), ["hook saw 0", "hook saw 0", "call"]);
    Ok(())
}

#[sim::test]
async fn a_grain_whose_state_cannot_be_read_serves_nothing(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 2).await?;
    let counter = cluster.grain::<Counter>("c");
    counter.add(5).await?;
    counter.deactivate().await?;
    cluster.disk().fail_reads(1.0);
    assert!(matches!(counter.get().await, Err(Error::NotRun(Fault::Activation(_)))));
    cluster.disk().heal();
    assert_eq!(counter.get().await?, 5);
    Ok(())
}

#[sim::test]
async fn an_activation_that_hangs_times_out(sim: Sim) -> Result<()> {
    let (log, trouble) = (Log::default(), Trouble::default());
    let patient = |options: &mut grainery::GrainOptions| options.call_timeout = HOUR;
    let cluster = starters(&sim, &log, &trouble).grain_with::<Starter>(patient).start().await?;
    let starter = cluster.grain::<Starter>(("s", 1));
    trouble.hangs.store(1, Ordering::Relaxed);
    let began = sim.elapsed();
    assert_eq!(starter.save(1).await, not_run(Fault::Activation(Box::new(Fault::Timeout))));
    assert_eq!((sim.elapsed() - began).as_secs(), 30);
    starter.save(1).await
}

#[sim::test(seeds = 24)]
async fn calls_behind_a_slow_activation_all_end_when_its_silo_dies(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 3).await?;
    let counter = cluster.grain::<Counter>("c");
    let hold = cluster.hold(&counter, Point::Activating);
    let nodes = cluster.silos().into_iter().map(|silo| cluster.on(silo)).chain([cluster.client()]);
    let calls = join_all(nodes.map(|node| async move { node.grain::<Counter>("c").add(1).await }));
    let crash = async {
        let silo = hold.reached().await;
        sim.advance(SECOND).await;
        cluster.kill(silo);
    };
    let (results, ()) =
        tokio::time::timeout(Duration::from_secs(10), async { tokio::join!(calls, crash) })
            .await
            .expect("no caller waits for its timeout");
    assert!(results.iter().all(Result::is_err), "{results:?}");
    drop(hold);
    assert_eq!(counter.add(1).await?, 1);
    Ok(())
}

#[sim::test]
async fn a_missing_service_or_grain_type_is_named(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().grain::<Counter>().start().await?;
    let error = cluster.grain::<Counter>("c").get().await.unwrap_err().to_string();
    assert!(error.contains("`counter` needs a `runtime::support::Log`"), "{error}");
    let unknown = cluster.grain::<Starter>(("s", 1)).save(1).await;
    assert_eq!(unknown, not_run(Fault::UnknownGrain("starter".into())));
    Ok(())
}
