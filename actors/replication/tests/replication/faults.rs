//! The ways in which a protocol of floors and clock readings loses data. Each test is the shortest
//! history that shows one.

use grainery_tree::{TxStatus, model::Hlc};

use crate::support::*;

fn two(sim: &Sim, tree: TreeOptions) -> SitesBuilder {
    linked(sim, ["a", "b"], tree)
}

async fn values(tree: &Tree, keys: [&str; 2]) -> Outcome<[Option<String>; 2]> {
    let values = tree.get_many(keys).await?;
    Ok([0, 1].map(|n| values[n].as_ref().map(|value| String::from_utf8_lossy(value).into())))
}

fn both(value: &str) -> [Option<String>; 2] {
    [Some(value.into()), Some(value.into())]
}

async fn commit(tree: &Tree, writes: impl IntoIterator<Item = Write>) -> Outcome {
    let mut transaction = tree.begin();
    for write in writes {
        transaction.prepare([write]).await?;
    }
    Ok(transaction.commit().await?)
}

#[sim::test(seeds = 6)]
async fn a_key_deleted_and_trimmed_from_the_log_is_gone_after_a_reseed(sim: Sim) -> Outcome {
    let mode = MODES[sim.seed() as usize % 3];
    let (sites, tap) = staged(two(&sim, forgetful(mode))).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    a.write([insert(mode, "doomed")]).await?;
    tap.carry("a", "b").await;
    a.delete("doomed").await?;
    outrun_log(&a).await?;
    b.write([insert(mode, "unsent")]).await?;
    assert_eq!(keys_of(&b).await?, ["doomed", "unsent"]);
    if sim.seed() % 2 == 1 {
        // Then the write that must survive is in the receiver's rows alone.
        outrun_log(&b).await?;
    }

    sites.seed("b", "a").await?;
    assert_eq!(keys_of(&b).await?, ["unsent"]);
    tap.open();
    sites.agree().await?;
    assert_eq!(keys_of(&a).await?, ["unsent"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_delete_below_the_pinned_floor_is_not_lost(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim)).await?;
    let a = sites.t("a");
    a.put("doomed", "x").await?;
    tap.carry("a", "b").await;
    a.write([Write::delete("doomed"), Write::put("later", "x")]).await?;
    sites.seed("b", "a").await?;
    assert_eq!(keys_of(&sites.t("b")).await?, ["later"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_write_behind_the_scan_is_not_lost(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    sites.t("a").put_many([(key(0), "new"), (key(199), "new")]).await?;
    finish(&sites, &tap).await?;
    assert_eq!(values(&sites.t("b"), [&key(0), &key(199)]).await?, both("new"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_transaction_on_both_sides_of_the_scan_is_not_torn(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    commit(&sites.t("a"), [Write::put(key(0), "new"), Write::put(key(199), "new")]).await?;
    finish(&sites, &tap).await?;
    assert_eq!(values(&sites.t("b"), [&key(0), &key(199)]).await?, both("new"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_pin_never_lowers_the_vector(sim: Sim) -> Outcome {
    let (sites, tap) = staged(trio(&sim, small(Mode::PnCounter))).await?;
    sites.t("a").increment("n", 10).await?;
    sites.t("c").increment("n", 1).await?;
    tap.carry("c", "b").await;
    sites.seed("b", "a").await?;
    assert!(sites.t("b").stats().await?.vector.covers(&sites.t("c").stats().await?.vector));

    let again = tap.take_batches().remove(0).push;
    Link(sites.cluster("c").links()).push(again).await?;
    assert_eq!(sites.t("b").counter("n").await?, Some(11));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn no_reader_sees_a_row_without_the_rest_of_its_transaction(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim)).await?;
    let (a, b, ends) = (sites.t("a"), sites.t("b"), ["a", "z"]);
    load(&a, 0..100).await?;
    commit(&a, ends.map(|end| Write::put(end, "old"))).await?;
    tap.carry("a", "b").await;
    commit(&a, ends.map(|end| Write::put(end, "new"))).await?;

    sites.replicator("b").bootstrap(T, "a").await?;
    let mut reads = 0;
    while values(&b, ends).await? == both("old") {
        reads += 1;
    }
    assert_eq!(values(&b, ends).await?, both("new"));
    assert!(reads > 10, "the reader must overlap the drain");
    Ok(())
}

#[sim::test(seeds = 3)]
async fn a_seeded_key_expires_with_its_original(sim: Sim) -> Outcome {
    let mode = MODES[sim.seed() as usize % 3];
    let (sites, _) = unshipped(two(&sim, small(mode))).await?;
    let expiry = sim.now() + MINUTE;
    sites.t("a").write([insert(mode, "brief").expires_at(expiry)]).await?;
    sim.advance(30 * SECOND).await;
    sites.seed("b", "a").await?;
    sim.advance(expiry.duration_since(sim.now())? - 100 * MS).await;
    assert_eq!(keys_of(&sites.t("b")).await?, ["brief"]);
    sim.advance(100 * MS).await;
    assert_eq!(contents(&sites.t("b")).await?, []);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_site_that_has_not_enrolled_the_tree_reports_no_empty_success(sim: Sim) -> Outcome {
    let only_at_a = |site: &str, builder: ReplicationBuilder| match site {
        "a" => builder.enrol(T),
        _ => builder,
    };
    let sites = Sites::builder(&sim, ["a", "b"]).configure(only_at_a).start().await?;
    load(&sites.t("a"), 0..5).await?;
    let refusal = ReplicationError::NotEnrolled { site: "b".into(), tree: T.into() };
    assert_eq!(sites.seed("b", "a").await, Err(refusal));
    assert!(sites.t("b").stats().await?.vector.is_empty());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_key_overwritten_after_the_cut_is_not_left_out(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    sites.t("a").put(key(199), "new").await?;
    sites.t("a").checkpoint().await?;
    finish(&sites, &tap).await?;
    assert_eq!(contents(&sites.t("b")).await?, contents(&sites.t("a")).await?);
    assert_eq!(tap.opens()[0].1.as_of, Hlc::ZERO);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_decision_that_has_aged_out_leaves_no_row_pending(sim: Sim) -> Outcome {
    let tree = TreeOptions { decision_retention: MINUTE, ..forgetful(Mode::Lww) };
    let (sites, _) = unshipped(two(&sim, tree)).await?;
    let a = sites.t("a");
    let mut transaction = a.begin();
    transaction.prepare([Write::put("x", "new"), Write::put("y", "new")]).await?;
    let id = transaction.id();
    transaction.commit().await?;
    outrun_log(&a).await?;
    sim.advance(2 * MINUTE).await;
    assert_eq!(a.transaction_status(id).await?, TxStatus::Indeterminate);

    sites.seed("b", "a").await?;
    assert_eq!(values(&sites.t("b"), ["x", "y"]).await?, both("new"));
    assert_eq!(stored(&sites.t("b")).await?.prepares, 0);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_reseed_drops_prepares_that_were_settled_meanwhile(sim: Sim) -> Outcome {
    let (sites, tap) = staged(two(&sim, forgetful(Mode::Lww))).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    let (mut committed, mut aborted) = (a.begin(), a.begin());
    committed.prepare([Write::put("committed", "x")]).await?;
    aborted.prepare([Write::put("aborted", "x")]).await?;
    tap.carry("a", "b").await;
    assert_eq!(stored(&b).await?, Stored { rows: 0, prepares: 2 });

    committed.commit().await?;
    aborted.abort().await?;
    outrun_log(&a).await?;
    sites.seed("b", "a").await?;
    assert_eq!((keys_of(&b).await?, stored(&b).await?.prepares), (vec!["committed".into()], 0));
    Ok(())
}

/// Sites that ship one record a batch, with the first batch arriving well after the others.
async fn overtaken(sim: &Sim) -> Outcome<Sites> {
    let tap = Tap::default();
    tap.on_batch(|n| if n == 0 { Fate::Delay(SECOND) } else { Fate::Deliver });
    let sites = pair(sim).options(|options| {
        (options.ship_batch_size, options.ship_max_in_flight) = (1, 4);
    });
    let sites = sites.configure_with_link(tap.at("a")).start().await?;
    sites.converge(MINUTE).await?;
    Ok(sites)
}

#[sim::test(seeds = 1)]
async fn a_record_that_is_overtaken_is_not_dropped(sim: Sim) -> Outcome {
    let sites = overtaken(&sim).await?;
    load(&sites.t("a"), 0..2).await?;
    assert_eq!(sites.agree().await?.len(), 2);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_commit_that_overtakes_its_prepares_shows_none_singly(sim: Sim) -> Outcome {
    let sites = overtaken(&sim).await?;
    commit(&sites.t("a"), ["x", "y"].map(|key| Write::put(key, "new"))).await?;
    while values(&sites.t("b"), ["x", "y"]).await? == [None, None] {
        sim.advance(5 * MS).await;
    }
    assert_eq!(values(&sites.t("b"), ["x", "y"]).await?, both("new"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_transaction_resent_after_its_decision_is_forgotten_counts_once(sim: Sim) -> Outcome {
    let tap = Tap::default();
    tap.on_batch(|_| Fate::LoseAck);
    let tree = TreeOptions { decision_retention: MINUTE, ..small(Mode::PnCounter) };
    let sites = two(&sim, tree).configure_with_link(tap.at("a")).start().await?;
    commit(&sites.t("a"), [Write::increment("n", 1), Write::increment("n", 10)]).await?;
    sim.advance(5 * MINUTE).await;
    sites.t("b").checkpoint().await?;
    sites.cluster("b").restart_all().await?;

    let batches = tap.take_batches();
    assert!(!batches.is_empty());
    for sent in batches {
        assert_eq!(Link(sites.cluster("a").links()).push(sent.push).await?.refusal, None);
    }
    assert_eq!(sites.t("b").counter("n").await?, Some(11));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_range_delete_and_a_concurrent_write_end_alike_everywhere(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim)).await?;
    sites.t("a").put("seen", "x").await?;
    tap.carry("a", "b").await;
    sites.t("b").put("unseen", "x").await?;
    assert_eq!(sites.t("a").delete_range(..).await?, 1);
    tap.open();
    sites.agree().await?;
    assert_eq!(keys_of(&sites.t("a")).await?, ["unseen"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_tombstone_outlives_every_write_that_it_must_beat(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim)).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    a.put("key", "earlier").await?;
    sim.advance(SECOND).await;
    b.delete("key").await?;

    // Site a acknowledges the delete, but its own write is still to come.
    tap.on_push(|push| if push.route.from == "b" { Fate::Deliver } else { Fate::Fail });
    sim.advance(3 * MINUTE).await;
    assert_eq!(stored(&b).await?.rows, 1);

    tap.open();
    assert_eq!(sites.agree().await?, []);
    sim.advance(3 * MINUTE).await;
    assert_eq!((stored(&a).await?.rows, stored(&b).await?.rows), (0, 0));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_write_from_a_silo_with_a_slow_clock_passes_the_floor(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim).silos(2)).await?;
    let cluster = sites.cluster("a");
    sites.t("a").put("key", "before").await?;
    sites.seed("b", "a").await?;
    cluster.silos().into_iter().for_each(|silo| cluster.set_clock_behind(silo, MINUTE));
    cluster.deactivate_all().await;
    sites.t("a").put_many([("key", "after"), ("other", "after")]).await?;
    tap.open();
    sites.agree().await?;
    assert_eq!(values(&sites.t("b"), ["key", "other"]).await?, both("after"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_gap_is_noticed_though_nothing_more_is_written(sim: Sim) -> Outcome {
    let (sites, tap) = staged(two(&sim, forgetful(Mode::Lww))).await?;
    sites.t("a").put("first", "x").await?;
    tap.carry("a", "b").await;
    sites.t("a").put("trimmed", "x").await?;
    outrun_log(&sites.t("a")).await?;
    tap.carry("a", "b").await;
    assert_eq!(keys_of(&sites.t("b")).await?, ["first", "trimmed"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_site_that_lost_its_disk_counts_on_from_where_it_was(sim: Sim) -> Outcome {
    let (sites, tap) = staged(two(&sim, small(Mode::PnCounter))).await?;
    sites.t("a").increment("n", 1).await?;
    tap.carry("a", "b").await;
    sites.cluster("a").lose_disk().await?;
    assert_eq!(sites.t("a").increment("n", 1).await?, 1);
    tap.open();
    assert_eq!(sites.agree().await?, [("n".into(), Value::Counter(2))]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn interleaved_transactions_do_not_mix(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim)).await?;
    let (mut first, mut second) = (sites.t("a").begin(), sites.t("b").begin());
    first.prepare([Write::put("x", "first")]).await?;
    second.prepare([Write::put("x", "second"), Write::put("y", "second")]).await?;
    first.prepare([Write::put("y", "first")]).await?;
    first.commit().await?;
    second.commit().await?;
    tap.open();
    sites.agree().await?;
    assert_eq!(values(&sites.t("a"), ["x", "y"]).await?, both("second"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn replaying_the_tail_does_not_bring_a_removed_member_back(sim: Sim) -> Outcome {
    let (sites, tap) = staged(trio(&sim, small(Mode::OrSet))).await?;
    let source = sites.t("a");
    source.write((0..100).map(|n| Write::add(key(n), "x"))).await?;
    let mut removal = source.begin();
    removal.prepare([Write::remove("set", "x")]).await?;
    sites.t("c").add("set", "x").await?;

    tap.allow_chunks(2);
    sites.replicator("b").bootstrap(T, "a").await?;
    tap.carry("c", "a").await;
    assert!(source.contains("set", "x").await?);
    removal.commit().await?;
    finish(&sites, &tap).await?;
    assert!(!sites.t("b").contains("set", "x").await?);
    assert_eq!(contents(&sites.t("b")).await?, contents(&source).await?);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn transactions_with_equal_clock_readings_do_not_mix(sim: Sim) -> Outcome {
    let (sites, tap) = staged(pair(&sim)).await?;
    let (a, b, cluster) = (sites.t("a"), sites.t("b"), sites.cluster("a"));
    // From here on, both sites' clocks only count.
    cluster.set_clock_ahead(cluster.silos()[0], MINUTE);
    a.put("ahead", "x").await?;
    cluster.set_clock_ahead(cluster.silos()[0], Duration::ZERO);
    tap.carry("a", "b").await;
    commit(&a, [Write::put("x", "1 from a"), Write::put("y", "2 from a")]).await?;
    commit(&b, [Write::put("x", "2 from b"), Write::put("y", "1 from b")]).await?;
    let stamp = async |tree: &Tree, key| tree.get_versioned(key).await.unwrap().unwrap();
    let tied = [stamp(&a, "x").await, stamp(&a, "y").await, stamp(&b, "x").await];
    assert!(tied.iter().all(|version| version.hlc == tied[0].hlc));

    tap.open();
    sites.agree().await?;
    let winner = tied[0].origin.max(tied[2].origin);
    assert_eq!([stamp(&a, "x").await.origin, stamp(&a, "y").await.origin], [winner; 2]);
    Ok(())
}
