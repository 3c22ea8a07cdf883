//! The WAL, leaf and registry grains, through deactivation and failure.

use grainery::observe::Point;

use crate::support::*;

#[sim::test(seeds = 2)]
async fn the_wal_replays_what_no_checkpoint_holds(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    load(&tree, 0..10, "folded").await?;
    tree.checkpoint().await?;
    load(&tree, 5..15, "logged").await?;
    let before = tree.stats().await?;

    cluster.deactivate(wal()).await?;
    assert_eq!(cluster.silo_of(wal()), None);
    assert_eq!(contents(&tree).await?, [loaded(0..5, "folded"), loaded(5..15, "logged")].concat());
    assert_eq!((tree.stats().await?, cluster.activations(wal())), (before, 2));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn writes_in_flight_survive_the_wal_being_moved(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::PnCounter)).await?;
    let writes = futures::stream::iter(0..60).map(|_| tree.increment("n", 1)).buffer_unordered(8);
    let moves = async {
        for silo in cluster.silos() {
            sim.advance(15 * MS).await;
            cluster.move_to(wal(), silo).await?;
        }
        grainery::Result::<()>::Ok(())
    };
    let (written, moved) = tokio::join!(writes.try_collect::<Vec<_>>(), moves);
    moved?;
    assert_eq!((written?.len(), tree.counter("n").await?), (60, Some(60)));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn concurrent_writes_share_commits(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    cluster.disk().slow(50 * MS);
    futures::future::try_join_all((0..64).map(|n| tree.put(key(n), "x"))).await?;
    assert!(stored(&cluster, LOG).await?.len() <= 2);
    assert_eq!(contents(&tree).await?, loaded(0..64, "x"));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_write_is_neither_seen_nor_shipped_before_it_is_durable(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    tree.put("k", "old").await?;
    let before = tree.stats().await?.vector;
    cluster.disk().stall();
    let cut = async {
        sim.advance(SECOND).await;
        assert_eq!(contents(&tree).await?, ["k=old"]);
        assert_eq!(text(&tree, "k").await?.unwrap(), "old");
        assert_eq!(tree.replica().read_log(query(&before)).await?.count, 0);
        cluster.power_cut();
        cluster.disk().heal();
        Outcome::Ok(cluster.restart_all().await?)
    };
    let (written, cut) = tokio::join!(tree.put("k", "new"), cut);
    cut?;
    assert!(matches!(written, Err(TreeError::MaybeWritten(_))));
    assert_eq!(contents(&tree).await?, ["k=old"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_write_whose_reply_is_lost_is_not_made_twice(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::PnCounter)).await?;
    cluster.disk().of_grain(wal()).lose_next_reply();
    assert!(matches!(tree.increment("n", 1).await, Err(TreeError::MaybeWritten(_))));
    assert_eq!(tree.increment("n", 1).await?, 2);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_full_disk_fails_writes_until_there_is_room(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..50, "x").await?;
    cluster.disk().fill();
    assert!(tree.put("more", "x").await.unwrap_err().to_string().contains("storage is full"));
    assert!(tree.checkpoint().await.unwrap_err().to_string().contains("storage is full"));
    assert_eq!(contents(&tree).await?, loaded(0..50, "x"));
    cluster.disk().heal();
    load(&tree, 50..60, "x").await?;
    tree.checkpoint().await?;
    assert_eq!(contents(&tree).await?, loaded(0..60, "x"));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn two_activations_of_the_wal_lose_no_write(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..20, "x").await?;
    let home = cluster.silo_of(wal()).unwrap();
    let away = cluster.silos().into_iter().find(|silo| *silo != home).unwrap();
    cluster.duplicate(wal(), away).await?;
    let rival = Tree::open(&cluster.on(away), "t")?;
    assert_eq!((contents(&rival).await?.len(), cluster.silos_of(wal()).len()), (20, 2));

    for n in 20..30 {
        let writer = if n % 2 == 0 { &tree } else { &rival };
        writer.put(key(n), "x").await?;
        writer.checkpoint().await?;
    }
    cluster.restart_all().await?;
    assert_eq!(contents(&tree).await?, loaded(0..30, "x"));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn a_checkpoint_that_dies_leaves_the_tree_whole_and_no_page_behind(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..60, "old").await?;
    tree.checkpoint().await?;
    load(&tree, 0..60, "new").await?;
    let hold = cluster.hold(wal(), *sim.dice().pick(&[Point::BeforeWrite, Point::AfterWrite]));
    let (done, ()) = tokio::join!(tree.checkpoint(), async { cluster.kill(hold.reached().await) });
    done?;
    assert_eq!(contents(&tree).await?, loaded(0..60, "new"));
    sim.settle().await;
    assert_eq!(stored(&cluster, PAGES).await?.len(), tree.stats().await?.leaves);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_leaf_splits_as_it_grows_and_reloads_its_page(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..5, "x").await?;
    tree.checkpoint().await?;
    assert_eq!(tree.stats().await?.leaves, 1);
    load(&tree, 5..100, "x").await?;
    tree.checkpoint().await?;
    assert!(tree.stats().await?.leaves >= 4);
    assert!(stored(&cluster, PAGES).await?.iter().all(|(_, page)| page.len() <= 512));

    cluster.deactivate_all().await;
    assert_eq!(text(&tree, &key(50)).await?.unwrap(), "x");
    let [leaf] = &leaves(&cluster)[..] else { panic!("a read wakes one leaf") };
    cluster.deactivate(leaf).await?;
    assert_eq!(text(&tree, &key(50)).await?.unwrap(), "x");
    assert_eq!(cluster.activations(leaf), 2);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn cold_leaves_make_way_so_that_a_tree_can_outgrow_memory(sim: Sim) -> Outcome {
    let trees = Trees::new("a").defaults(small(Mode::Lww));
    let cluster = sim.cluster().options(|options| options.max_weight = 4096);
    let cluster = cluster.with(|silo| trees.install(silo)).start().await?;
    let tree = Tree::open(&cluster.client(), "t")?;
    load(&tree, 0..1000, "x").await?;
    tree.checkpoint().await?;
    cluster.deactivate_all().await;

    for n in (0..1000).step_by(10) {
        assert_eq!(text(&tree, &key(n)).await?.unwrap(), "x");
    }
    assert_eq!(contents(&tree).await?, loaded(0..1000, "x"));
    sim.settle().await;
    let stats = tree.stats().await?;
    assert!(stats.leaf_bytes > 5 * 4096 && stats.unfolded_bytes == 0);
    assert!(leaves(&cluster).len() < stats.leaves / 4, "{} of {stats:?}", leaves(&cluster).len());
    Ok(())
}

#[sim::test(seeds = 2)]
async fn the_registry_remembers_outcomes_until_they_lapse(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    let (mut kept, mut dropped) = (tree.begin(), tree.begin());
    let ids = [kept.id(), dropped.id()];
    let statuses =
        async || futures::future::try_join_all(ids.map(|id| tree.transaction_status(id))).await;
    kept.prepare([Write::put("kept", "")]).await?;
    dropped.prepare([Write::put("dropped", "")]).await?;
    assert_eq!(statuses().await?, [TxStatus::InFlight; 2]);
    kept.commit().await?;
    dropped.abort().await?;

    cluster.deactivate(grain("tree.registry")).await?;
    assert_eq!(statuses().await?, [TxStatus::Committed, TxStatus::Aborted]);
    assert_eq!(cluster.activations(grain("tree.registry")), 2);
    sim.advance(61 * MINUTE).await;
    assert_eq!(statuses().await?, [TxStatus::Indeterminate; 2]);
    tree.begin().abort().await?;
    sim.settle().await;
    assert_eq!(stored(&cluster, "tree/rows/t\0d").await?.len(), 1, "lapsed decisions are pruned");
    assert_eq!(contents(&tree).await?, ["kept="]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_large_value_is_not_rewritten_for_its_neighbours(sim: Sim) -> Outcome {
    let (cluster, tree) = other_site(&sim, TreeOptions::default()).await?;
    tree.put("a", vec![1; 100_000]).await?;
    tree.checkpoint().await?;
    let page = stored(&cluster, PAGES).await?.remove(0);
    tree.put("a\0", "next").await?;
    tree.checkpoint().await?;
    assert!(stored(&cluster, PAGES).await?.contains(&page));
    tree.put("a", "small").await?;
    tree.checkpoint().await?;
    assert_eq!(contents(&tree).await?, ["a=small", "a\0=next"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn the_log_is_found_whole_after_a_crash_however_far_it_is_past_its_head(sim: Sim) -> Outcome {
    let (cluster, tree) = other_site(&sim, TreeOptions::default()).await?;
    let mut written = 0;
    for count in [1, 2, 63, 64, 65, 66] {
        for n in written..written + count {
            tree.put(key(n), "x").await?;
        }
        written += count;
        cluster.restart_all().await?;
        assert_eq!(contents(&tree).await?, loaded(0..written, "x"));
    }
    Ok(())
}
