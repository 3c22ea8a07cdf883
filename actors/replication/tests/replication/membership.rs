//! Sites that join, leave, lose their disks, go back in time or run ahead of it.

use std::sync::Arc;

use grainery_runtime::observe::Event;
use grainery_tree::model::SiteId;

use crate::support::*;

#[sim::test(seeds = 2)]
async fn a_new_site_is_seeded_and_brings_what_it_writes(sim: Sim) -> Outcome {
    let sites = linked(&sim, ["a", "b"], forgetful(Mode::Lww)).start().await?;
    load(&sites.t("a"), 0..20).await?;
    sites.agree().await?;
    for site in ["a", "b"] {
        outrun_log(&sites.t(site)).await?;
    }
    sites.add("c").await?;
    load(&sites.t("c"), 20..25).await?;
    sites.agree().await?;
    assert_eq!(keys_of(&sites.t("b")).await?.len(), 25);
    assert_eq!(sites.replicator("c").phase(T).await?, Phase::LiveIncremental);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn an_absent_site_holds_tombstones_and_log_until_it_is_removed(sim: Sim) -> Outcome {
    let sites = trio(&sim, small(Mode::Lww)).start().await?;
    let a = sites.t("a");
    a.put("key", "x").await?;
    sites.agree().await?;
    sites.cluster("c").power_cut();
    a.delete("key").await?;
    sim.advance(5 * MINUTE).await;
    a.checkpoint().await?;
    let stats = a.stats().await?;
    assert!(stats.rows == 1 && stats.floor != stats.vector, "{stats:?}");

    sites.remove("c").await?;
    sim.advance(5 * MINUTE).await;
    a.checkpoint().await?;
    let stats = a.stats().await?;
    assert!(stats.rows == 0 && stats.floor == stats.vector, "{stats:?}");
    assert_eq!(stored(&sites.t("b")).await?.rows, 0);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_removed_site_is_refused_and_brings_back_no_reaped_key_when_it_rejoins(
    sim: Sim,
) -> Outcome {
    let sites = trio(&sim, small(Mode::Lww)).start().await?;
    sites.t("c").put("reaped", "x").await?;
    sites.agree().await?;
    sites.remove("c").await?;
    sites.t("a").delete("reaped").await?;
    sites.t("c").put("meanwhile", "x").await?;
    sim.advance(5 * MINUTE).await;
    assert_eq!(stored(&sites.t("a")).await?.rows, 0);
    let stranger = ReplicationError::UnknownPeer { site: "a".into(), peer: "c".into() };
    assert_eq!(sites.peer("c", "a").await?.problem, Some(stranger));

    sites.add("c").await?;
    sites.agree().await?;
    assert_eq!(keys_of(&sites.t("c")).await?, ["meanwhile"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn nothing_is_reaped_while_a_peer_knows_of_a_site_that_this_one_does_not(
    sim: Sim,
) -> Outcome {
    let sites = pair(&sim).configure(|site, builder| match site {
        "b" => builder.peer("c"),
        _ => builder,
    });
    let sites = sites.start().await?;
    sites.t("a").delete("key").await?;
    sim.advance(5 * MINUTE).await;
    assert_eq!(stored(&sites.t("a")).await?.rows, 1);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn the_hwm_store_keeps_its_marks_through_deactivation_and_a_power_cut(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim).silos(3)).await?;
    let (a, cluster, store) = (sites.t("a"), sites.cluster("a"), grains::hwm_store(T));
    a.delete("acknowledged").await?;
    tap.carry("a", "b").await;
    a.delete("unacknowledged").await?;
    sim.advance(2 * SECOND).await;
    cluster.deactivate(&store).await?;
    assert_eq!(cluster.silo_of(&store), None);
    cluster.restart_all().await?;

    // The peer is not heard from again, so only the stored mark can tell the two apart.
    sim.advance(3 * MINUTE).await;
    assert!(cluster.activations(&store) > 1);
    assert_eq!(stored(&a).await?.rows, 1);
    assert_eq!(sites.peer("a", "b").await?.acked.iter().map(|(_, seq)| seq).sum::<u64>(), 1);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn tombstones_and_expired_keys_are_reaped_under_steady_writes(sim: Sim) -> Outcome {
    let sites = pair(&sim).start().await?;
    sim.between(&sites.cluster("a"), &sites.cluster("b")).round_trip(2 * SECOND);
    sites.t("a").write([Write::delete("deleted"), Write::put("expired", "x").ttl(SECOND)]).await?;
    for _ in 0..200 {
        sites.t("a").put("from a", "x").await?;
        sites.t("b").put("from b", "x").await?;
        sim.advance(SECOND).await;
    }
    assert_eq!((stored(&sites.t("a")).await?.rows, stored(&sites.t("b")).await?.rows), (2, 2));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_reap_that_outlasts_its_interval_is_not_joined_by_others(sim: Sim) -> Outcome {
    let sites = pair(&sim).options(|options| options.reap_interval = 5 * SECOND).start().await?;
    sites.t("a").delete("key").await?;
    sites.agree().await?;
    let (a, stalled_at) = (sites.cluster("a"), sim.elapsed());
    a.disk().of_kind("tree.wal").stall();
    sim.advance(25 * SECOND).await;
    // Each pass makes this call once, as it begins.
    let begins_a_pass = |entry: &&sim::Entry| {
        matches!(&entry.what, sim::What::Runtime(Event::Called { method: "abort_strangers", .. }))
            && entry.host == Some(a.silos()[0])
            && entry.at > stalled_at
    };
    let passes = sim.trace().entries().filter(begins_a_pass).count();
    assert_eq!(passes, 1);

    a.disk().heal();
    sim.advance(MINUTE).await;
    sites.t("a").delete("later").await?;
    sim.advance(MINUTE).await;
    assert_eq!(stored(&sites.t("a")).await?.rows, 0);
    Ok(())
}

/// Site a has prepared a transaction that sites b and c hold.
async fn prepared_everywhere(sim: &Sim) -> Outcome<(Sites, Tap, grainery_tree::Transaction)> {
    let (sites, tap) = staged(trio(sim, small(Mode::Lww))).await?;
    let mut transaction = sites.t("a").begin();
    transaction.prepare([Write::put("x", "new"), Write::put("y", "new")]).await?;
    tap.carry("a", "b").await;
    tap.carry("a", "c").await;
    assert_eq!(sites.t("c").stats().await?.transactions, 1);
    Ok((sites, tap, transaction))
}

async fn settled(sim: &Sim, sites: &Sites) -> Outcome<usize> {
    sim.advance(3 * MINUTE).await;
    let keys = sites.agree().await?.len();
    for site in sites.names() {
        assert_eq!(sites.t(&site).stats().await?.transactions, 0, "on site {site}");
    }
    Ok(keys)
}

#[sim::test(seeds = 2)]
async fn prepares_orphaned_by_a_lost_disk_are_aborted_everywhere(sim: Sim) -> Outcome {
    let (sites, tap, _undecided) = prepared_everywhere(&sim).await?;
    sites.cluster("a").lose_disk().await?;
    tap.open();
    assert_eq!(settled(&sim, &sites).await?, 0);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn prepares_of_a_removed_site_are_aborted_everywhere(sim: Sim) -> Outcome {
    let (sites, tap, _undecided) = prepared_everywhere(&sim).await?;
    sites.cluster("a").power_cut();
    sites.remove("a").await?;
    tap.open();
    assert_eq!(settled(&sim, &sites).await?, 0);
    Ok(())
}

#[sim::test(seeds = 4)]
async fn a_commit_that_survives_on_one_site_wins_over_the_orphans_abort(sim: Sim) -> Outcome {
    let (sites, tap, transaction) = prepared_everywhere(&sim).await?;
    transaction.commit().await?;
    tap.carry("a", "c").await;
    sites.cluster("a").lose_disk().await?;
    tap.isolate("c");
    sim.advance(2 * MINUTE).await;
    assert_eq!(stored(&sites.t("b")).await?, Stored::default(), "the abort came first");

    tap.open();
    assert_eq!(settled(&sim, &sites).await?, 2);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn deleting_a_counter_takes_away_only_the_increments_that_it_saw(sim: Sim) -> Outcome {
    let (sites, tap) = staged(trio(&sim, small(Mode::PnCounter))).await?;
    tap.open();
    sites.t("a").write([Write::increment("n", 100), Write::increment("gone", 1)]).await?;
    sites.agree().await?;
    tap.on_push(|_| Fate::Fail);
    for site in ["a", "b"] {
        sites.t(site).delete_range(..).await?;
    }
    sites.t("c").increment("n", 7).await?;
    sites.seed("c", "b").await?;
    tap.open();
    sim.advance(3 * MINUTE).await;
    assert_eq!(sites.agree().await?, [("n".into(), Value::Counter(7))]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn the_vector_grows_only_when_a_restarted_site_writes(sim: Sim) -> Outcome {
    let sites = linked(&sim, ["a", "b"], small(Mode::PnCounter)).start().await?;
    for round in 1..=10 {
        for _ in 0..2 {
            sites.t("a").increment("n", 1).await?;
            sites.cluster("a").deactivate_all().await;
        }
        for site in ["a", "a", "b"] {
            sites.cluster(site).restart_all().await?;
        }
        assert_eq!(sites.agree().await?, [("n".into(), Value::Counter(2 * round))]);
    }
    let vector = sites.t("b").stats().await?.vector;
    assert_eq!((vector.len(), vector.only(SiteId::of("a")).len()), (10, 10));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn storage_put_back_from_a_copy_reuses_no_number_and_gets_its_writes_back(
    sim: Sim,
) -> Outcome {
    let (sites, tap) = staged(pair(&sim)).await?;
    let a = sites.t("a");
    a.put("in the copy", "x").await?;
    let copy = sites.cluster("a").backup().await?;
    a.put("shipped", "x").await?;
    tap.carry("a", "b").await;
    sites.cluster("a").restore(&copy).await?;
    a.put("written blind", "x").await?;
    tap.open();
    sites.agree().await?;
    assert_eq!(keys_of(&a).await?, ["in the copy", "shipped", "written blind"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_clock_far_ahead_is_reported_and_drags_no_other_site_along(sim: Sim) -> Outcome {
    let sites = pair(&sim).start().await?;
    let (a, b) = (sites.cluster("a"), sites.t("b"));
    a.set_clock_ahead(a.silos()[0], 10 * MINUTE);
    sites.t("a").put("early", "x").await?;
    sim.advance(MINUTE).await;
    let status = sites.status("b").await?;
    assert!(status.dead_letters[0].reason.contains("clock") && !status.is_converged());
    assert!(sites.peer("a", "b").await?.problem.unwrap().to_string().contains("clock"));
    assert!(sites.seed("b", "a").await.unwrap_err().to_string().contains("clock"));
    b.put("own", "x").await?;
    assert!(b.get_versioned("own").await?.unwrap().hlc.time() <= sim.now());

    // The record is taken once its time is near enough.
    a.set_clock_ahead(a.silos()[0], Duration::ZERO);
    assert_eq!(sites.agree().await?.len(), 2);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_resolver_gives_an_enrolled_tree_its_mode(sim: Sim) -> Outcome {
    let by_name = Arc::new(|tree: &str| tree.starts_with("n-").then_some(Mode::PnCounter));
    let sites =
        Sites::builder(&sim, ["a", "b"]).trees(move |_, trees| trees.resolver(by_name.clone()));
    let (sites, _) = unshipped(sites.configure(|_, site| site.enrol("n-visits").enrol(T))).await?;
    for site in ["a", "b"] {
        sites.tree(site, "n-visits").increment("n", 1).await?;
    }
    sites.replicator("b").bootstrap("n-visits", "a").await?;
    sites.replicator("b").wait_for_bootstrap("n-visits").await?;
    assert_eq!(sites.tree("b", "n-visits").counter("n").await?, Some(2));
    assert_eq!(sites.status("b").await?.stats.mode, Mode::Lww);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_commit_outlasts_a_reseed_from_a_site_that_aborted_it(sim: Sim) -> Outcome {
    let (sites, tap, transaction) = prepared_everywhere(&sim).await?;
    transaction.commit().await?;
    tap.carry("a", "c").await;
    sites.cluster("a").lose_disk().await?;
    tap.isolate("c");
    sim.advance(2 * MINUTE).await;
    sites.seed("c", "b").await?;
    assert_eq!(keys_of(&sites.t("c")).await?, ["x", "y"]);
    Ok(())
}
