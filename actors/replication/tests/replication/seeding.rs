//! What a bootstrap does to the receiver's tree, and what its readers and writers see meanwhile.

use std::sync::Arc;

use grainery_tree::{Change, ChangeKind};
use parking_lot::Mutex;

use crate::support::*;

#[sim::test(seeds = 2)]
async fn a_first_bootstrap_refuses_reads_takes_writes_and_pins_only_at_its_end(
    sim: Sim,
) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    let b = sites.t("b");
    assert!(b.stats().await?.vector.is_empty());
    b.put("own", "x").await?;
    sites.cluster("b").restart_all().await?;
    assert_eq!(b.get(key(0)).await, Err(TreeError::Bootstrapping));
    assert_eq!(b.get("absent").await, Err(TreeError::Bootstrapping));
    assert!(contents(&b).await.is_err());

    finish(&sites, &tap).await?;
    assert_eq!(contents(&b).await?.len(), 201);
    assert!(b.stats().await?.vector.covers(&sites.t("a").stats().await?.vector));
    assert_eq!(sites.metric("b", "apply_fifo_violations_total"), 0.0);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_first_bootstrap_is_not_satisfied_by_a_peer_that_is_empty_too(sim: Sim) -> Outcome {
    let sites = trio(&sim, small(Mode::Lww)).options(|options| options.seed_threshold = 1);
    let (sites, tap) = staged(sites).await?;
    load(&sites.t("a"), 0..5).await?;
    tap.on_call(|_| Err(ReplicationError::Other("out of cheese".into())));
    tap.carry("a", "b").await;
    tap.on_call(|_| Ok(()));
    tap.carry("c", "b").await;
    assert_eq!(sites.t("b").get(key(0)).await, Err(TreeError::Bootstrapping));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_reseeded_site_serves_its_older_state_and_takes_pushes_meanwhile(sim: Sim) -> Outcome {
    let (sites, tap) = staged(trio(&sim, small(Mode::Lww))).await?;
    let b = sites.t("b");
    sites.t("a").put("old", "x").await?;
    tap.carry("a", "b").await;
    load(&sites.t("a"), 0..200).await?;
    tap.allow_chunks(3);
    sites.replicator("b").bootstrap(T, "a").await?;

    b.put("own", "x").await?;
    sites.t("c").put("pushed", "x").await?;
    tap.carry("c", "b").await;
    assert_eq!(keys_of(&b).await?, ["old", "own", "pushed"]);
    finish(&sites, &tap).await?;
    assert_eq!(contents(&b).await?.len(), 203);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn rows_keep_their_stamps_from_site_to_site_to_site(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(trio(&sim, small(Mode::Lww))).await?;
    sites.t("a").put_with_ttl("key", "value", HOUR).await?;
    sites.seed("b", "a").await?;
    sites.seed("c", "b").await?;
    let written = sites.t("a").get_versioned("key").await?;
    assert!(written.is_some());
    assert_eq!(sites.t("c").get_versioned("key").await?, written);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_write_after_a_bootstrap_is_stamped_later_than_all_that_it_brought(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    let a = sites.cluster("a");
    a.set_clock_ahead(a.silos()[0], MINUTE);
    sites.t("a").put("seeded", "x").await?;
    sites.seed("b", "a").await?;
    let b = sites.t("b");
    b.put("own", "x").await?;
    assert!(
        b.get_versioned("own").await?.unwrap().hlc > b.get_versioned("seeded").await?.unwrap().hlc
    );
    Ok(())
}

#[sim::test(seeds = 3)]
async fn both_sites_rows_merge_by_the_trees_mode_and_seeding_again_changes_nothing(
    sim: Sim,
) -> Outcome {
    let mode = MODES[sim.seed() as usize % 3];
    let (sites, tap) = staged(linked(&sim, ["a", "b"], small(mode))).await?;
    let (from_a, from_b, merged) = match mode {
        Mode::Lww => (Write::put("k", "a"), Write::put("k", "b"), vec![Value::Bytes("b".into())]),
        Mode::OrSet => {
            let members = ["a", "b"].map(|member| Value::Member(member.into()));
            (Write::add("k", "a"), Write::add("k", "b"), members.into())
        }
        Mode::PnCounter => {
            (Write::increment("k", 5), Write::increment("k", -2), vec![Value::Counter(3)])
        }
    };
    sites.t("a").write([from_a]).await?;
    sites.t("b").write([from_b]).await?;
    let merged: Vec<_> = merged.into_iter().map(|value| ("k".into(), value)).collect();
    for _ in 0..2 {
        sites.seed("b", "a").await?;
        assert_eq!(contents(&sites.t("b")).await?, merged);
    }
    tap.open();
    assert_eq!(sites.agree().await?, merged);
    assert_eq!(sites.replicator("b").verify(T, "a").await?.differing, [], "stamps included");
    Ok(())
}

#[sim::test(seeds = 4)]
async fn records_that_come_by_both_the_snapshot_and_the_log_count_once(sim: Sim) -> Outcome {
    let sites = linked(&sim, ["a", "b"], small(Mode::PnCounter)).start().await?;
    let a = sites.t("a");
    a.write((0..100).map(|n| Write::increment(key(n), 1))).await?;
    sites.replicator("b").bootstrap(T, "a").await?;
    for _ in 0..50 {
        a.write([Write::increment(key(0), 1), Write::increment(key(99), 1)]).await?;
    }
    let counters = sites.agree().await?;
    assert_eq!([&counters[0].1, &counters[99].1], [&Value::Counter(51); 2]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn the_first_push_after_a_pin_is_checked_against_it(sim: Sim) -> Outcome {
    let (sites, tap) = staged(trio(&sim, small(Mode::Lww))).await?;
    sites.t("a").put("cause", "x").await?;
    tap.carry("a", "c").await;
    sites.t("c").put("effect", "x").await?;
    tap.take_sent();
    tap.carry("c", "a").await;
    let push = Push { route: Route::new(T, "c", "b"), ..tap.take_batches().remove(0).push };

    let link = Link(sites.cluster("c").links());
    assert_eq!(link.push(push.clone()).await?.refusal, Some(Refusal::Gap));
    sites.seed("b", "a").await?;
    assert_eq!(link.push(push).await?.refusal, None);
    assert_eq!(keys_of(&sites.t("b")).await?, ["cause", "effect"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn seeded_prepares_stay_unseen_until_their_commit_is_pushed(sim: Sim) -> Outcome {
    let (sites, tap) = staged(linked(&sim, ["a", "b"], small(Mode::PnCounter))).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    a.increment("x", 1).await?;
    let mut transaction = a.begin();
    transaction.prepare([Write::increment("x", 10)]).await?;
    sites.seed("b", "a").await?;
    sites.cluster("b").restart_all().await?;
    transaction.prepare([Write::increment("y", 10)]).await?;
    tap.carry("a", "b").await;
    assert_eq!(contents(&b).await?, [("x".into(), Value::Counter(1))]);

    transaction.commit().await?;
    tap.carry("a", "b").await;
    assert_eq!((b.counter("x").await?, b.counter("y").await?), (Some(11), Some(10)));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_commit_between_the_prepared_rows_and_the_pages_is_not_lost(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim)).await?;
    let a = sites.t("a");
    load(&a, 0..100).await?;
    let mut transaction = a.begin();
    transaction.prepare([Write::delete(key(0)), Write::put("last", "x")]).await?;
    tap.allow_chunks(1);
    sites.replicator("b").bootstrap(T, "a").await?;
    sim.advance(SECOND).await;
    assert_eq!(sites.replicator("b").bootstrap_status(T).await?.progress.rows, 0);

    transaction.commit().await?;
    finish(&sites, &tap).await?;
    let keys = keys_of(&sites.t("b")).await?;
    assert_eq!((&*keys[0], &*keys[99]), (&*key(1), "last"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn observers_hear_of_seeded_changes_at_the_merge(sim: Sim) -> Outcome {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    let observer = Arc::new(move |_: &str, change: &Change| {
        log.lock().push((change.key.clone(), change.kind.clone()));
    });
    let sites = pair(&sim).trees(move |site, trees| match site {
        "b" => trees.observer(observer.clone()),
        _ => trees,
    });
    let (sites, tap) = staged(sites).await?;
    let a = sites.t("a");
    a.put_many([("doomed", "x"), ("kept", "x")]).await?;
    tap.carry("a", "b").await;
    assert_eq!(std::mem::take(&mut *heard.lock()).len(), 2);

    a.delete("doomed").await?;
    load(&a, 0..200).await?;
    tap.allow_chunks(3);
    sites.replicator("b").bootstrap(T, "a").await?;
    sim.advance(SECOND).await;
    assert_eq!(heard.lock().len(), 0);
    finish(&sites, &tap).await?;
    let heard = heard.lock();
    assert_eq!((heard.len(), &heard[0]), (201, &("doomed".into(), ChangeKind::Deleted)));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn sites_can_bootstrap_from_each_other_at_once(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..100).await?;
    load(&sites.t("b"), 100..300).await?;
    tokio::try_join!(sites.seed("a", "b"), sites.seed("b", "a"))?;
    for site in ["a", "b"] {
        assert_eq!(contents(&sites.t(site)).await?.len(), 300);
    }
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_source_that_is_reseeded_in_mid_export_still_gives_a_true_state(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(trio(&sim, small(Mode::Lww))).await?;
    load(&sites.t("a"), 0..200).await?;
    sites.t("c").put_many([(key(0), "from c"), (key(199), "from c")]).await?;
    tap.allow_chunks(3);
    sites.replicator("b").bootstrap(T, "a").await?;
    sim.advance(SECOND).await;

    // Behind the tap's back, so that only site b's stream stays held.
    let (from, into) = (sites.t("c").replica(), sites.t("a").replica());
    let export = from.open_export(Default::default()).await?;
    into.begin_staging(export.clone()).await?;
    into.stage_all(
        futures::TryStreamExt::try_collect(from.export(export.id, Default::default(), 512)).await?,
    )
    .await?;
    into.handoff(export.id).await?;

    finish(&sites, &tap).await?;
    let ends = sites.t("b").get_many([key(0), key(199)]).await?;
    let from_c = ends.iter().flatten().filter(|value| *value == "from c").count();
    assert_ne!(from_c, 1);
    tap.open();
    assert_eq!(sites.agree().await?[0].1, Value::Bytes("from c".into()));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn leaves_may_split_on_both_sides_during_an_export_and_its_merge(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim).silos(3)).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    load(&a, 0..100).await?;
    b.put("own", "x").await?;
    sites.replicator("b").bootstrap(T, "a").await?;
    let mut rounds = 0;
    while sites.replicator("b").phase(T).await?.is_running() {
        for (site, tree) in [("a", &a), ("b", &b)] {
            let keys = (0..100).step_by(10).map(|n| (format!("{}/{site}{rounds}", key(n)), "x"));
            tree.put_many(keys).await?;
            tree.checkpoint().await?;
        }
        rounds += 1;
    }
    assert!(rounds > 1);
    tap.open();
    assert_eq!(sites.agree().await?.len(), 101 + 20 * rounds);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_slow_bootstrap_ends_though_its_source_writes_many_times_its_log(sim: Sim) -> Outcome {
    let tree = TreeOptions { wal_max_bytes: 16 << 10, ..small(Mode::Lww) };
    let (sites, tap) = staged(linked(&sim, ["a", "b"], tree)).await?;
    let a = sites.t("a");
    load(&a, 0..1000).await?;
    sim.between(&sites.cluster("a"), &sites.cluster("b")).round_trip(SECOND);
    tap.open();
    let mut written = 0;
    while sites.replicator("b").phase(T).await? != Phase::LiveIncremental {
        a.put(key(written % 1000), [0; 1000]).await?;
        written += 1;
        assert!(written < 1000, "the bootstrap must end");
        sim.advance(500 * MS).await;
    }
    assert!(written > 64, "the log must turn over several times, but {written} kB were written");
    assert_eq!(sites.agree().await?.len(), 1000);
    assert_eq!(tap.opens().len(), 1);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn neither_a_dead_peer_nor_a_stalled_export_holds_the_log_past_its_limit(
    sim: Sim,
) -> Outcome {
    let tree = TreeOptions { wal_max_bytes: 16 << 10, ..small(Mode::Lww) };
    let (sites, tap) = mid_drain(&sim, linked(&sim, ["a", "b"], tree)).await?;
    let a = sites.t("a");
    for n in 0..100 {
        a.put(key(n), [0; 1000]).await?;
        sim.advance(100 * MS).await;
        assert!(a.stats().await?.wal_bytes <= 16 << 10);
    }
    tap.open();
    assert_eq!(sites.agree().await?.len(), 200);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn an_early_write_does_not_open_a_new_site_nor_close_its_source(sim: Sim) -> Outcome {
    let (sites, tap) = staged(linked(&sim, ["a", "b"], forgetful(Mode::Lww))).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    load(&a, 0..200).await?;
    b.put("own", "x").await?;
    outrun_log(&a).await?;
    outrun_log(&b).await?;
    tap.allow_chunks(0);
    tap.on_push(|_| Fate::Deliver);
    sim.advance(5 * SECOND).await;
    assert_eq!(sites.replicator("a").phase(T).await?, Phase::ApplyingSnapshot);
    assert_eq!(b.get(key(0)).await, Err(TreeError::Bootstrapping));
    assert!(a.get(key(0)).await?.is_some());

    tap.open();
    sites.agree().await?;
    assert_eq!(keys_of(&b).await?.len(), 201);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_handoff_needs_only_the_log_of_the_receiver_to_keep_its_unsent_writes(
    sim: Sim,
) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    load(&a, 0..500).await?;
    sites.seed("b", "a").await?;
    load(&a, 0..500).await?;
    b.put(key(250), "unsent").await?;

    // The receiver's own pages are not even read, so damage to them is cured too.
    let store = sites.cluster("b").client().store();
    let mut batch = store.batch();
    for (page, _) in store.scan(b"tree/page/", b"tree/page0", 1000).await? {
        batch.put(page, "rot");
    }
    store.commit(batch).await?;
    sites.cluster("b").deactivate_all().await;
    assert!(contents(&b).await.is_err());

    sites.seed("b", "a").await?;
    assert_eq!(contents(&b).await?.len(), 500);
    assert_eq!(text(&b, &key(250)).await?.unwrap(), "unsent");
    Ok(())
}
