//! Reading, holding and trimming the log, and the sequence gate.

use grainery_tree::model::*;

use crate::support::*;

#[sim::test(seeds = 1)]
async fn the_log_is_read_in_batches_of_the_size_asked_for(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    tree.replica().retain("b", Vector::default()).await?;
    for n in 0..10 {
        load(&tree, n * 30..n * 30 + 30, "x").await?;
    }
    cluster.restart_all().await?;
    for (max_records, max_bytes, expected) in
        [(70, 1 << 20, 70), (1000, 1, 1), (1000, 1 << 20, 300)]
    {
        let query = LogQuery { max_records, max_bytes, ..query(&Vector::default()) };
        let batch = tree.replica().read_log(query).await?;
        assert_eq!(
            (batch.count, batch.through.ahead_of(&Vector::default())),
            (expected, expected as u64)
        );
    }
    let (_other, peer) = other_site(&sim, small(Mode::Lww)).await?;
    push(&tree, &peer).await?;
    assert_eq!(contents(&peer).await?, loaded(0..300, "x"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_reader_of_the_log_is_woken_by_a_write(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let wait = async || {
        tree.replica().read_log(LogQuery { wait: 10 * SECOND, ..query(&Vector::default()) }).await
    };
    assert_eq!(wait().await?.count, 0);
    let began = sim.elapsed();
    let (batch, ()) = tokio::try_join!(wait(), async {
        sim.advance(SECOND).await;
        tree.put("k", "v").await
    })?;
    assert_eq!((batch.count, (sim.elapsed() - began).as_secs()), (1, 1));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_dead_peer_holds_the_log_only_up_to_its_limit(sim: Sim) -> Outcome {
    let (cluster, tree) =
        site(&sim, TreeOptions { wal_max_bytes: 4096, ..small(Mode::Lww) }).await?;
    tree.replica().retain("b", Vector::default()).await?;
    load(&tree, 0..10, "x").await?;
    tree.checkpoint().await?;
    assert!(tree.stats().await?.floor.is_empty());

    for n in 0..40 {
        futures::future::try_join_all((0..5).map(|_| load(&tree, n..n + 10, "x"))).await?;
        let on_disk: usize = stored(&cluster, LOG).await?.iter().map(|(_, row)| row.len()).sum();
        assert!(on_disk <= 4096, "{on_disk}");
    }
    assert!(tree.replica().read_log(query(&Vector::default())).await?.fell_off);
    assert!(tree.stats().await?.wal_bytes > 2048, "it keeps what fits");

    tree.replica().release("b").await?;
    tree.checkpoint().await?;
    let stats = tree.stats().await?;
    assert_eq!(
        (stats.wal_bytes, stats.floor, stored(&cluster, LOG).await?),
        (0, stats.vector, vec![])
    );
    Ok(())
}

#[sim::test(seeds = 1)]
async fn records_apply_once_and_in_order(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::PnCounter)).await?;
    let (_other, peer) = other_site(&sim, small(Mode::PnCounter)).await?;
    peer.write(vec![Write::increment("n", 1); 4]).await?;
    let read = async |after, max_records| {
        peer.replica().read_log(LogQuery { max_records, ..query(after) }).await
    };
    let none = Vector::default();
    let (first, all) = (read(&none, 2).await?, read(&none, 4).await?);
    let second = read(&first.through, 2).await?;

    for (batch, expected) in
        [(second, (0, 0, Some(Stop::Gap))), (first, (2, 0, None)), (all, (2, 2, None))]
    {
        let applied = tree.replica().apply(batch.records).await?;
        assert_eq!((applied.applied, applied.duplicates, applied.stop), expected);
    }
    assert_eq!(tree.counter("n").await?, Some(4));
    let own = tree.replica().read_log(LogQuery { relay: false, ..query(&none) }).await?;
    assert_eq!(own.count, 0);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_record_that_cannot_be_applied_is_named_and_stops_its_batch(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let (origin, mut body) = (Origin { site: SiteId::of("b"), incarnation: 1 }, Vec::new());
    for (key, size) in [("fine", 1), ("huge", limits::MAX_VALUE_BYTES + 1), ("after", 1)] {
        let mut ops = Vec::new();
        Op { key: key.into(), action: Action::Put(vec![b'x'; size]), expires: Millis::NEVER }
            .write(&mut ops);
        Record::Write(Ops(&ops)).write(&mut body);
    }
    let frame = Frame {
        origin,
        seen: Default::default(),
        hlc: Hlc::at(sim.now()),
        count: 3,
        body: body.into(),
    };
    let applied =
        tree.replica().apply(Records { mode: Mode::Lww, frames: vec![frame] }.encode()).await?;

    let Some(Stop::Rejected { seq: 2, key, reason, .. }) = applied.stop else {
        panic!("{applied:?}")
    };
    assert!(key == "huge" && reason.contains("over the limit"));
    assert_eq!(contents(&tree).await?, ["fine=x"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn storage_put_back_from_a_copy_never_reuses_a_sequence_number(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::PnCounter)).await?;
    let (_other, peer) = other_site(&sim, small(Mode::PnCounter)).await?;
    tree.increment("n", 1).await?;
    let copy = cluster.backup().await?;
    tree.increment("n", 10).await?;
    push(&tree, &peer).await?;
    let origin = tree.stats().await?.origin;

    cluster.restore(&copy).await?;
    assert_eq!(tree.increment("n", 100).await?, 101);
    assert_ne!(tree.stats().await?.origin, origin);
    push(&tree, &peer).await?;
    push(&peer, &tree).await?;
    assert_eq!((tree.counter("n").await?, peer.counter("n").await?), (Some(111), Some(111)));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn rows_put_back_under_a_running_silo_end_its_origin(sim: Sim) -> Outcome {
    let (cluster, tree) = other_site(&sim, small(Mode::Lww)).await?;
    tree.put("k", "1").await?;
    let (origin, copy) = (tree.stats().await?.origin, stored(&cluster, "tree/").await?);
    cluster.deactivate_all().await;
    tree.put("k", "2").await?;
    assert_eq!(tree.stats().await?.origin, origin, "a new activation alone keeps it");

    let mut batch = grainery::storage::Batch::new(grainery::storage::ETag(1));
    batch.writes.extend(stored(&cluster, "tree/").await?.into_iter().map(|(key, _)| (key, None)));
    batch.writes.extend(copy.into_iter().map(|(key, value)| (key, Some(value))));
    cluster.storage().commit(batch).await?;
    tree.put("k", "3").await?;
    assert_ne!(tree.get_versioned("k").await?.unwrap().origin, origin);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_write_costs_the_log_no_more_after_hundreds_of_origins(sim: Sim) -> Outcome {
    let (cluster, tree) = other_site(&sim, TreeOptions::default()).await?;
    let (_other, peer) = start(&sim, 1, Trees::new("c")).await?;
    tree.replica().retain("c", Vector::default()).await?;
    peer.put(key(0), "concurrent").await?;
    for n in 0..300 {
        tree.put(key(n % 100), n.to_string()).await?;
        tree.replica().renew_origin().await?;
        if n % 100 == 50 {
            tree.checkpoint().await?;
            cluster.restart_all().await?;
        }
    }
    let sizes = stored(&cluster, LOG).await?.into_iter().map(|(_, row)| row.len());
    assert_eq!(tree.stats().await?.vector.len(), 300);
    assert!(sizes.max() < Some(400));

    push(&peer, &tree).await?;
    cluster.restart_all().await?;
    push(&tree, &peer).await?;
    assert_eq!(
        contents(&peer).await?,
        Vec::from_iter((200..300).map(|n| format!("{}={n}", key(n % 100))))
    );
    let digest = async |tree: &Tree| tree.replica().digests(KeyRange::all(), 1).await;
    assert_eq!(digest(&tree).await?, digest(&peer).await?);
    Ok(())
}
