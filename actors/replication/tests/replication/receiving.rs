//! The receiver: its policy, early batches, decorators and dead letters.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::Client;
use grainery_tree::{Applied, Staged, Stop, model::Records};

use crate::support::*;

#[sim::test(seeds = 2)]
async fn the_policy_hears_of_every_push_and_its_hints_ride_the_ack(sim: Sim) -> Outcome {
    let (tap, policy) = (Tap::default(), ScriptedPolicy::default());
    let sites = pair(&sim).configure_with_link(tap.at("a")).configure(policy.at("b"));
    let sites = sites.start().await?;
    sites.converge(MINUTE).await?;
    let heartbeats = policy.take_asked();
    assert!(!heartbeats.is_empty() && heartbeats.iter().all(|asked| asked.entry_count == 0));

    policy.hint(Some(9), Some(4));
    sites.cluster("b").disk().slow(70 * MS);
    load(&sites.t("a"), 0..5).await?;
    sim.advance(SECOND).await;
    let asked = policy.take_asked().remove(0);
    assert_eq!((&*asked.tree, &*asked.origin, asked.entry_count), (T, "a", 5));
    assert!(asked.apply_duration >= 70 * MS);

    let again = tap.take_batches().remove(0).push;
    let ack = Link(sites.cluster("a").links()).push(again).await?;
    assert_eq!(ack.hints, Hints { suggested_batch_size: Some(9), pause_for_ms: Some(4) });
    assert_eq!(policy.take_asked()[0].entry_count, 5, "duplicates count too");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_policy_that_fails_panics_or_hangs_never_fails_a_push(sim: Sim) -> Outcome {
    sim.allow_panics();
    let (logs, tap, policy) = (Logs::capture(), Tap::default(), ScriptedPolicy::default());
    let sites = pair(&sim).configure_with_link(tap.at("a")).configure(policy.at("b"));
    let sites = sites.start().await?;
    let moods =
        [(Mood::Fail, "out of order"), (Mood::Panic, "panicked"), (Mood::Hang, "timed out")];
    for (n, (mood, cause)) in moods.into_iter().enumerate() {
        sites.converge(MINUTE).await?;
        tap.take_answers();
        policy.set(mood);
        load(&sites.t("a"), n..n + 1).await?;
        assert_eq!(sites.agree().await?.len(), n + 1);
        for answer in tap.take_answers() {
            assert_eq!(answer.map(|ack| (ack.refusal, ack.hints)), Ok((None, Hints::NONE)));
        }
        assert!(logs.count(&["WARN", "policy failed", cause]) > 0);
    }
    policy.hint(Some(2), None);
    sim.advance(11 * SECOND).await;
    assert_eq!(sites.peer("a", "b").await?.batch_size, 2, "the next push asks again");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn the_policy_is_consulted_concurrently_for_different_origins(sim: Sim) -> Outcome {
    let policy = ScriptedPolicy::default();
    let sites = trio(&sim, small(Mode::Lww)).configure(policy.at("b"));
    let sites = sites.options(|options| options.policy_timeout = 20 * SECOND).start().await?;
    sites.converge(MINUTE).await?;
    policy.set(Mood::Hang);
    policy.take_asked();
    let (a, c) = (sites.t("a"), sites.t("c"));
    tokio::try_join!(a.put("a", ""), c.put("c", ""))?;
    sim.advance(SECOND).await;
    let mut origins: Vec<_> = policy.take_asked().into_iter().map(|asked| asked.origin).collect();
    origins.sort();
    assert_eq!(origins, ["a", "c"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn an_early_batch_waits_for_the_one_before_it_but_not_for_long(sim: Sim) -> Outcome {
    for (delay, refusals) in [(100 * MS, 0), (2 * SECOND, 1)] {
        let tap = Tap::default();
        tap.on_batch(move |n| if n == 0 { Fate::Delay(delay) } else { Fate::Deliver });
        let (a, b) = (format!("a{refusals}"), format!("b{refusals}"));
        let sites = linked(&sim, [&a, &b], small(Mode::Lww)).options(|options| {
            (options.ship_batch_size, options.ship_max_in_flight) = (1, 2);
        });
        let sites = sites.configure_with_link(tap.everywhere()).start().await?;
        sites.converge(MINUTE).await?;
        sites.t(&a).write([Write::put("key", "first"), Write::put("key", "second")]).await?;
        sites.agree().await?;
        assert_eq!(text(&sites.t(&b), "key").await?.unwrap(), "second");
        let refused = tap.take_answers().into_iter().flatten().filter_map(|ack| ack.refusal);
        assert_eq!(refused.collect::<Vec<_>>(), vec![Refusal::Gap; refusals]);
        assert_eq!(sites.metric(&b, "apply_fifo_violations_total"), 1.0);
    }
    Ok(())
}

/// Counts what arrives. While `strict` it rejects each batch's first record, and while `closed`
/// every chunk.
#[derive(Clone, Default)]
struct Customs {
    records: Arc<AtomicUsize>,
    chunks: Arc<AtomicUsize>,
    strict: Arc<AtomicBool>,
    closed: Arc<AtomicBool>,
}

struct Inspected(Customs, Arc<dyn Applier>);

impl Customs {
    fn at_b(&self) -> impl Fn(&str, ReplicationBuilder) -> ReplicationBuilder + use<> {
        let customs = self.clone();
        move |site, builder| match site {
            "b" => builder.decorate_applier(|inner| Inspected(customs.clone(), inner)),
            _ => builder,
        }
    }
}

#[async_trait]
impl Applier for Inspected {
    async fn apply(&self, node: &Client, push: &Push) -> Result<Applied> {
        if !self.0.strict.load(Relaxed) {
            self.0.records.fetch_add(push.count as usize, Relaxed);
            return self.1.apply(node, push).await;
        }
        let records = Records::decode(&push.records)?;
        let (record, stamp) = records.frames[0].records().next().unwrap();
        let key = Bytes::copy_from_slice(record.ops().iter().next().unwrap().key);
        let stop = Stop::Rejected {
            origin: stamp.origin,
            seq: stamp.seq,
            key,
            reason: "contraband".into(),
        };
        let stats = Tree::open(node, T)?.stats().await?;
        let (vector, wal_state) = (stats.vector, stats.wal_state);
        Ok(Applied { vector, applied: 0, duplicates: 0, stop: Some(stop), wal_state })
    }

    async fn stage(&self, node: &Client, tree: &str, chunks: Vec<Bytes>) -> Result<Staged> {
        if self.0.closed.load(Relaxed) {
            return Err(ReplicationError::Other("contraband".into()));
        }
        self.0.chunks.fetch_add(chunks.len(), Relaxed);
        self.1.stage(node, tree, chunks).await
    }
}

#[sim::test(seeds = 2)]
async fn a_decorator_sees_pushed_records_and_seeded_chunks(sim: Sim) -> Outcome {
    let customs = Customs::default();
    let sites = pair(&sim).configure(customs.at_b()).start().await?;
    load(&sites.t("a"), 0..100).await?;
    sites.agree().await?;
    assert_eq!((customs.records.load(Relaxed), customs.chunks.load(Relaxed)), (100, 0));
    sites.seed("b", "a").await?;
    assert!(customs.chunks.load(Relaxed) > 1);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_dead_letter_is_listed_and_blocks_convergence_until_it_is_covered(sim: Sim) -> Outcome {
    let customs = Customs::default();
    customs.strict.store(true, Relaxed);
    let sites = pair(&sim).configure(customs.at_b()).start().await?;
    sites.t("a").put("parcel", "x").await?;
    sim.advance(MINUTE).await;
    sites.cluster("b").deactivate(&grains::hwm_store(T)).await?;

    let status = sites.status("b").await?;
    let [letter] = &status.dead_letters[..] else { panic!("{status:?}") };
    assert_eq!((letter.key.as_deref(), &*letter.reason), (Some(&b"parcel"[..]), "contraband"));
    assert!(!status.is_converged() && !sites.status("a").await?.is_converged());
    let problem = sites.peer("a", "b").await?.problem.unwrap().to_string();
    assert!(problem.contains("`parcel`") && problem.contains("contraband"), "{problem}");

    customs.closed.store(true, Relaxed);
    assert!(sites.seed("b", "a").await.is_err());
    assert!(sites.t("b").stats().await?.vector.is_empty(), "a refused chunk blocks the pin");

    customs.closed.store(false, Relaxed);
    sites.seed("b", "a").await?;
    assert_eq!(sites.agree().await?.len(), 1);
    assert_eq!(sites.status("b").await?.dead_letters, []);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_damaged_batch_is_refused_whole(sim: Sim) -> Outcome {
    let tap = Tap::default();
    tap.on_batch(|_| Fate::Fail);
    let sites = pair(&sim).configure_with_link(tap.at("a")).start().await?;
    load(&sites.t("a"), 0..5).await?;
    sim.advance(SECOND).await;
    let push = tap.take_batches().remove(0).push;
    let mut records = push.records.to_vec();
    records[40] ^= 1;
    let answer =
        Link(sites.cluster("a").links()).push(Push { records: records.into(), ..push }).await;
    assert!(matches!(answer, Err(ReplicationError::Malformed(_))), "{answer:?}");
    assert_eq!(contents(&sites.t("b")).await?, []);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_dead_letter_goes_when_its_sender_loses_it_or_is_removed(sim: Sim) -> Outcome {
    let customs = Customs::default();
    customs.strict.store(true, Relaxed);
    let sites = pair(&sim).configure(customs.at_b()).start().await?;
    sites.t("a").put("parcel", "x").await?;
    sim.advance(MINUTE).await;
    assert_eq!(sites.status("b").await?.dead_letters.len(), 1);
    match sim.seed() % 2 {
        0 => sites.cluster("a").lose_disk().await?,
        _ => sites.remove("a").await?,
    }
    Ok(sites.converge(MINUTE).await?)
}
