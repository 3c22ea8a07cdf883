use grainery::observe::Point;

use crate::support::*;

fn puts(keys: std::ops::Range<usize>, value: &str) -> impl Iterator<Item = Write> {
    keys.map(move |n| Write::put(key(n), value))
}

#[sim::test(seeds = 2)]
async fn prepared_writes_stay_unseen_until_they_commit_as_one(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..60, "old").await?;
    let mut transaction = tree.begin();
    transaction.prepare(puts(0..30, "new")).await?;
    tree.checkpoint().await?;
    transaction.prepare(puts(30..60, "new")).await?;
    cluster.deactivate_all().await;
    assert_eq!(contents(&tree).await?, loaded(0..60, "old"));

    tree.put(key(7), "between").await?;
    transaction.commit().await?;
    assert_eq!(contents(&tree).await?, loaded(0..60, "new"));
    let (first, last) = (tree.get_versioned(key(0)).await?, tree.get_versioned(key(59)).await?);
    assert_eq!(first, last, "the commit stamps every key");
    Ok(())
}

#[sim::test(seeds = 3)]
async fn readers_never_see_two_atomic_writes_mixed(sim: Sim) -> Outcome {
    let options = TreeOptions { wal_max_bytes: 2048, checkpoint_bytes: 8192, ..small(Mode::Lww) };
    let (_cluster, tree) = site(&sim, options).await?;
    load(&tree, 0..40, "start").await?;
    let write = async |name: &str| {
        for round in 0..5 {
            tree.atomic(puts(0..40, &format!("{name}{round}"))).await?;
        }
        Ok(())
    };
    let read = async {
        for _ in 0..20 {
            let many = tree.get_many((0..40).map(key)).await?;
            assert!(many.iter().all(|value| *value == many[0]), "{many:?}");
            let scanned: Vec<_> = tree.scan(..).map_ok(|entry| entry.value).try_collect().await?;
            assert_eq!(scanned, vec![scanned[0].clone(); 40]);
        }
        Result::<()>::Ok(())
    };
    tokio::try_join!(write("a"), write("b"), read)?;
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_transaction_whose_caller_is_gone_is_aborted(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let mut transaction = tree.begin();
    transaction.prepare(puts(0..5, "x")).await?;
    cluster.kill(cluster.silo_of(wal()).unwrap());
    tree.stats().await?;
    sim.advance(32 * SECOND).await;
    assert_eq!(tree.stats().await?.transactions, 0);
    assert_eq!(tree.transaction_status(transaction.id()).await?, TxStatus::Aborted);
    assert_eq!(transaction.commit().await, Err(TreeError::Aborted));
    assert_eq!(contents(&tree).await?, [""; 0]);
    Ok(())
}

#[sim::test(seeds = 4)]
async fn a_commit_that_dies_is_seen_at_once_or_never(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let mut transaction = tree.begin();
    transaction.prepare(puts(0..40, "x")).await?;
    let (id, is_stored) = (transaction.id(), sim.seed().is_multiple_of(2));
    let hold = cluster.hold(wal(), if is_stored { Point::AfterWrite } else { Point::BeforeWrite });
    tokio::select! {
        biased;
        _ = hold.reached() => cluster.power_cut(),
        _ = transaction.commit() => panic!("the log is held"),
    }
    drop(hold);
    cluster.restart_all().await?;
    let kept = if is_stored { 40 } else { 1 };
    tree.put(key(0), "later").await?;
    for _ in 0..2 {
        assert_eq!(contents(&tree).await?, [loaded(0..1, "later"), loaded(1..kept, "x")].concat());
        sim.advance(2 * MINUTE).await;
    }
    let expected = if is_stored { TxStatus::Committed } else { TxStatus::Aborted };
    assert_eq!(
        (tree.transaction_status(id).await?, tree.stats().await?.transactions),
        (expected, 0)
    );
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_transaction_with_a_failed_prepare_cannot_commit(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let mut transaction = tree.begin();
    transaction.prepare(puts(0..5, "x")).await?;
    assert!(transaction.prepare([Write::increment("n", 1)]).await.is_err());
    assert_eq!(transaction.commit().await, Err(TreeError::Aborted));
    assert_eq!((contents(&tree).await?, tree.stats().await?.transactions), (vec![], 0));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn prepared_increments_count_once_at_their_commit(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::PnCounter)).await?;
    let mut transfer = tree.begin();
    transfer.prepare([Write::increment("from", -5), Write::increment("to", 5)]).await?;
    assert_eq!(tree.increment("to", 1).await?, 1);
    transfer.commit().await?;
    cluster.restart_all().await?;
    assert_eq!(contents(&tree).await?, ["from=-5", "to=6"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_prepare_never_clears_an_increment_that_is_yet_to_commit(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::PnCounter)).await?;
    let mut transaction = tree.begin();
    transaction
        .prepare([Write::increment("n", 1).ttl(Duration::ZERO), Write::increment("n", 10)])
        .await?;
    tree.increment("n", 100).await?;
    transaction.commit().await?;
    assert_eq!(tree.counter("n").await?, Some(111));
    Ok(())
}
