use std::{pin::pin, time::Duration};

use futures::{FutureExt, future::join_all};
use grainery::{Context, Deferred, Error, Fault, Grain, GrainError, Persistent, Promise, Result};
use grainery_sim::{self as sim, Sim};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("short by {0}")]
struct Short(u64);

impl GrainError for Short {}

#[derive(Grain)]
#[grain(name = "till", key = u64)]
struct Till {
    ctx: Context<Self>,
    cash: Persistent<u64>,
    waiting: Vec<Promise<u64>>,
}

#[grainery::methods]
impl Till {
    pub async fn take(&mut self, amount: u64) -> Result<u64, Short> {
        *self.cash = self.cash.checked_sub(amount).ok_or_else(|| Short(amount - *self.cash))?;
        self.cash.save().await?;
        Ok(*self.cash)
    }

    pub fn check(&self, amount: u64) -> std::result::Result<(), Short> {
        self.cash.checked_sub(amount).map(drop).ok_or(Short(amount))
    }

    pub async fn break_down(&mut self, after_waiting: bool) {
        *self.cash = 666;
        if after_waiting {
            tokio::time::sleep(SECOND).await;
        }
        panic!("jammed");
    }

    pub fn break_down_later(&mut self) {
        *self.cash = 666;
        self.ctx.spawn(async { panic!("jammed") });
    }

    pub async fn ask_counter(&mut self) -> Result<u64> {
        self.ctx.grain::<Counter>("nobody hosts it").get().await
    }

    pub async fn relay(&mut self, hops: u64) -> Result<u64> {
        match hops {
            0 => Ok(*self.ctx.key()),
            _ => self.ctx.grain::<Till>(self.ctx.key() + 1).relay(hops - 1).await,
        }
    }

    pub fn next_customer(&mut self) -> Deferred<u64> {
        let (promise, reply) = Deferred::new();
        self.waiting.push(promise);
        reply
    }

    pub fn serve(&mut self, customer: u64) {
        self.waiting.drain(..).for_each(|promise| promise.resolve(Ok(customer)));
    }

    pub fn echo(&self, bytes: bytes::Bytes) -> usize {
        bytes.len()
    }
}

/// The same till through its own silo, where nothing is serialized, and through the client.
async fn near_and_far(sim: &Sim) -> Result<(sim::Cluster, [TillRef; 2])> {
    let cluster = sim.cluster().grain::<Till>().start().await?;
    let tills = [cluster.on(cluster.silos()[0]).grain::<Till>(1), cluster.grain::<Till>(1)];
    Ok((cluster, tills))
}

#[sim::test(seeds = 32)]
async fn turns_never_overlap_and_keep_each_callers_order(sim: Sim) -> Result<()> {
    let (cluster, log) = counters(&sim, 3).await?;
    sim.between(&cluster, &cluster).reorder(0.3).duplicate(0.3);
    let callers =
        cluster.silos().into_iter().map(|silo| {
            let counter = cluster.on(silo).grain::<Counter>("c");
            async move {
                join_all((0..20).map(|n| counter.work(format!("{silo}:{n}"), SECOND / 100))).await
            }
        });
    assert!(join_all(callers).await.concat().iter().all(Result::is_ok));
    let lines = log.lines();
    assert!(lines.chunks(2).all(|turn| turn[0].replace("began", "ended") == turn[1]), "{lines:?}");
    for silo in cluster.silos() {
        let own = lines.iter().step_by(2).filter(|line| line.starts_with(&format!("{silo}:")));
        assert!(own.cloned().eq((0..20).map(|n| format!("{silo}:{n} began"))), "{lines:?}");
    }
    Ok(())
}

#[sim::test]
async fn dropping_a_call_never_stops_its_turn(sim: Sim) -> Result<()> {
    let (cluster, log) = counters(&sim, 1).await?;
    let (_, counter) = hosted(&cluster, "c").await?;
    assert!(counter.work("inline".into(), SECOND).now_or_never().is_none());
    assert!(counter.work("queued".into(), SECOND).now_or_never().is_none());
    sim.advance(MINUTE).await;
    assert_eq!(log.lines(), ["inline began", "inline ended", "queued began", "queued ended"]);
    Ok(())
}

#[sim::test]
async fn a_slow_call_times_out_and_carries_on_and_an_expired_one_never_runs(
    sim: Sim,
) -> Result<()> {
    let (cluster, log) = counters(&sim, 1).await?;
    let (_, near) = hosted(&cluster, "c").await?;
    let (far, began) = (cluster.grain::<Counter>("c"), sim.elapsed());
    let (slow, queued, remote) = tokio::join!(biased; near.work("slow".into(), MINUTE), near.note("late".into()), far.note("late".into()));
    assert_eq!((sim.elapsed() - began).as_secs(), 30);
    assert_eq!((slow, queued), (maybe_ran(Fault::Timeout), not_run(Fault::Timeout)));
    assert_eq!(remote.unwrap_err().fault(), Some(&Fault::Timeout));
    sim.advance(MINUTE).await;
    assert_eq!(log.lines(), ["slow began", "slow ended"]);
    Ok(())
}

#[sim::test]
async fn a_grains_own_error_keeps_its_type(sim: Sim) -> Result<()> {
    for till in near_and_far(&sim).await?.1 {
        assert_eq!(till.take(3).await, Err(Error::Grain(Short(3))));
        assert_eq!(till.check(4).await, Err(Error::Grain(Short(4))));
        assert_eq!(till.take(0).await, Ok(0));
    }
    Ok(())
}

#[sim::test]
async fn a_method_that_passes_on_a_refusal_did_run(sim: Sim) -> Result<()> {
    for till in near_and_far(&sim).await?.1 {
        assert_eq!(till.ask_counter().await, maybe_ran(Fault::UnknownGrain("counter".into())));
    }
    Ok(())
}

#[sim::test]
async fn a_call_whose_reply_is_lost_is_not_sent_again(sim: Sim) -> Result<()> {
    let (cluster, _) = counters(&sim, 1).await?;
    let (silo, near) = hosted(&cluster, "c").await?;
    sim.one_way(silo, cluster.client_id()).lose(1.0);
    assert!(matches!(cluster.grain::<Counter>("c").add(1).await, Err(Error::MaybeRan(_))));
    assert_eq!(near.get().await?, 1);
    Ok(())
}

#[sim::test]
async fn a_panic_fails_its_call_and_discards_only_that_activation(sim: Sim) -> Result<()> {
    sim.allow_panics();
    let (cluster, tills) = near_and_far(&sim).await?;
    let bystander = cluster.grain::<Till>(2);
    bystander.take(0).await.unwrap();
    for (till, waits) in tills.iter().flat_map(|till| [(till, false), (till, true)]) {
        till.take(0).await.unwrap();
        let (broken, next) = tokio::join!(biased; till.break_down(waits), till.take(0));
        assert_eq!((broken, next), (maybe_ran(Fault::Panicked("jammed".into())), Ok(0)));
    }
    tills[0].break_down_later().await?;
    sim.settle().await;
    assert_eq!(tills[0].take(0).await, Ok(0));
    assert_eq!((cluster.activations(&tills[0]), cluster.activations(&bystander)), (6, 1));
    Ok(())
}

#[sim::test]
async fn a_full_queue_refuses_calls(sim: Sim) -> Result<()> {
    let log = Log::default();
    let small = builder(&sim, 1, &log).grain_with::<Counter>(|options| options.queue_limit = 4);
    let cluster = small.start().await?;
    let (_, counter) = hosted(&cluster, "c").await?;
    let mut results = pin!(join_all((0..10).map(|n| counter.work(n.to_string(), SECOND))));
    assert!(results.as_mut().now_or_never().is_none());
    assert_eq!(counter.post("one more".into()), not_run(Fault::Overloaded));
    assert_eq!(results.await, [vec![Ok(()); 5], vec![not_run(Fault::Overloaded); 5]].concat());
    assert_eq!(log.lines().len(), 10);
    counter.note("room again".into()).await
}

#[sim::test(seeds = 16)]
async fn one_way_calls_arrive_once_and_in_order(sim: Sim) -> Result<()> {
    let (cluster, log) = counters(&sim, 3).await?;
    sim.between(&cluster, &cluster).reorder(0.3).duplicate(0.3);
    let counter = cluster.grain::<Counter>("c");
    let lines: Vec<_> = (0..50).map(|n| n.to_string()).collect();
    lines.iter().try_for_each(|line| counter.post(line.clone()))?;
    assert!(log.lines().is_empty());
    counter.get().await?;
    assert_eq!(log.lines(), lines);
    Ok(())
}

#[sim::test]
async fn a_deferred_reply_frees_the_grain_and_ends_with_its_activation(sim: Sim) -> Result<()> {
    for till in near_and_far(&sim).await?.1 {
        let (first, second, _) =
            tokio::join!(biased; till.next_customer(), till.next_customer(), till.serve(7));
        assert_eq!((first, second), (Ok(7), Ok(7)));
        let (abandoned, _) = tokio::join!(biased; till.next_customer(), till.deactivate());
        assert_eq!(abandoned, maybe_ran(Fault::Aborted));
        assert_eq!(till.next_customer().await, maybe_ran(Fault::Timeout));
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_chain_of_thousands_of_grains_does_not_overflow_the_stack(sim: Sim) -> Result<()> {
    let cluster =
        sim.cluster().grain_with::<Till>(|options| options.call_timeout = HOUR).start().await?;
    let first = cluster.on(cluster.silos()[0]).grain::<Till>(0);
    // Cold, and then with every grain ready to run inline.
    assert_eq!((first.relay(3000).await?, first.relay(3000).await?), (3000, 3000));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_hot_caller_lets_other_tasks_run(sim: Sim) -> Result<()> {
    let (cluster, log) = counters(&sim, 1).await?;
    let (_, counter) = hosted(&cluster, "c").await?;
    let other = log.clone();
    tokio::spawn(async move { other.add("other task") });
    for _ in 0..5000 {
        counter.get().await?;
    }
    assert_eq!(log.lines(), ["other task"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_message_over_the_limit_is_refused(sim: Sim) -> Result<()> {
    let (_, [_, far]) = near_and_far(&sim).await?;
    let huge = far.echo(vec![0; grainery::transport::MAX_FRAME_BYTES].into()).await;
    assert!(matches!(huge, Err(Error::NotRun(Fault::Codec(_)))), "{huge:?}");
    assert_eq!(far.echo(vec![0; 1 << 20].into()).await?, 1 << 20);
    Ok(())
}

#[derive(serde::Deserialize)]
struct Unwritable;

impl serde::Serialize for Unwritable {
    fn serialize<S: serde::Serializer>(&self, _: S) -> std::result::Result<S::Ok, S::Error> {
        panic!("not today")
    }
}

macro_rules! nap {
    () => {
        tokio::time::sleep(Duration::from_secs(1)).await
    };
}

#[derive(Grain)]
#[grain(name = "sink", key = ())]
struct Sink;

#[grainery::methods]
impl Sink {
    pub fn take(&self, _value: Option<Unwritable>) {}

    pub async fn wait_unseen(&self) {
        nap!();
    }
}

#[sim::test(seeds = 1)]
async fn a_wait_that_a_macro_hides_suspends_the_turn(sim: Sim) -> Result<()> {
    let cluster = sim.cluster().silos(1).grain::<Sink>().start().await?;
    let sink = cluster.on(cluster.silos()[0]).grain::<Sink>(());
    sink.take(None).await?;
    sink.wait_unseen().await
}

#[sim::test(seeds = 1)]
async fn an_argument_that_panics_as_it_is_sent_fails_only_its_call(sim: Sim) -> Result<()> {
    sim.allow_panics();
    let cluster = sim.cluster().grain::<Sink>().start().await?;
    let sink = cluster.grain::<Sink>(());
    assert_eq!(sink.take(Some(Unwritable)).await, not_run(Fault::Codec("not today".into())));
    sink.take(None).await
}

#[derive(Grain)]
#[grain(name = "counter", key = String)]
struct FakeCounter;

#[grainery::methods]
impl FakeCounter {
    pub fn get(&self) -> u64 {
        42
    }

    pub fn add(&self, _text: String) {}
}

#[sim::test]
async fn another_version_of_a_grain_serves_the_methods_that_it_shares(sim: Sim) -> Result<()> {
    let cluster = builder(&sim, 2, &Log::default()).grain::<FakeCounter>().start().await?;
    for counter in [hosted(&cluster, "c").await?.1, cluster.grain::<Counter>("c")] {
        assert_eq!(counter.get().await?, 42);
        assert_eq!(
            counter.stay(Duration::ZERO).await,
            not_run(Fault::UnknownMethod("stay".into()))
        );
        assert!(matches!(counter.add(1).await, Err(Error::NotRun(Fault::Codec(_)))));
    }
    Ok(())
}

#[derive(Grain)]
#[grain(name = "optional", key = ())]
struct Optional;

#[grainery::methods]
impl Optional {
    #[cfg(false)]
    pub fn absent(&self, _: NoSuchType) {}

    #[cfg(false)]
    #[reminder]
    fn never(&mut self) {}

    #[cfg(false)]
    #[on_activate]
    fn unused(&mut self) {}

    #[cfg(test)]
    pub fn present(&self) {}

    #[cfg(test)]
    #[reminder]
    fn daily(&mut self) {}
}

#[test]
fn a_method_that_is_configured_out_is_not_part_of_its_grain() {
    use grainery::Methods;

    assert!(Optional::handler("present").is_some() && Optional::handler("absent").is_none());
    assert_eq!(Optional::REMINDERS, ["daily"]);
}
