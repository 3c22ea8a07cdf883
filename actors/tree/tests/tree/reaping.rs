use grainery_tree::model::SiteId;

use crate::support::*;

#[sim::test(seeds = 1)]
async fn a_tree_reaps_its_dead_rows_and_merges_the_emptied_leaves(sim: Sim) -> Outcome {
    let (cluster, tree) =
        site(&sim, TreeOptions { reap_interval: Some(MINUTE), ..small(Mode::Lww) }).await?;
    tree.write((0..100).map(|n| Write::put(key(n), "x").ttl(SECOND))).await?;
    load(&tree, 100..300, "x").await?;
    tree.write((100..300).filter(|n| n % 50 != 0).map(|n| Write::delete(key(n)))).await?;
    tree.checkpoint().await?;
    assert!(tree.stats().await?.leaves > 10);

    sim.advance(2 * MINUTE).await;
    let stats = tree.stats().await?;
    assert_eq!((stats.rows, stats.leaves, stored(&cluster, PAGES).await?.len()), (4, 1, 1));
    assert_eq!(contents(&tree).await?, [100, 150, 200, 250].map(|n| format!("{}=x", key(n))));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_tombstone_stays_until_every_site_has_it_and_this_one_has_theirs(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let (_other, peer) = other_site(&sim, small(Mode::Lww)).await?;
    let reap =
        async || tree.replica().reap(vec![(SiteId::of("b"), peer.stats().await?.vector)]).await;
    tree.replica().retain("b", Vector::default()).await?;
    tree.delete("k").await?;
    sim.advance(11 * MINUTE).await;
    assert_eq!(reap().await?, 0);
    peer.put("other", "").await?;
    push(&tree, &peer).await?;
    assert_eq!(reap().await?, 0);
    push(&peer, &tree).await?;
    assert_eq!(reap().await?, 1);

    push(&tree, &peer).await?;
    peer.checkpoint().await?;
    assert_eq!((tree.stats().await?.rows, peer.stats().await?.rows), (1, 1));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn a_key_that_is_written_during_a_reap_survives_it(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    tree.write((0..20).map(|n| Write::delete(key(n)))).await?;
    tree.checkpoint().await?;
    let revive = async {
        for n in 0..20 {
            tree.put(key(n), "back").await?;
        }
        Ok(())
    };
    let replica = tree.replica();
    let (reaped, ()) = tokio::try_join!(replica.reap(Vec::new()), revive)?;
    assert!((1..20).contains(&reaped), "the two overlap");
    assert_eq!(contents(&tree).await?, loaded(0..20, "back"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn an_expired_counter_is_not_reaped_under_a_prepared_increment(sim: Sim) -> Outcome {
    let options = TreeOptions { reap_interval: Some(10 * SECOND), ..small(Mode::PnCounter) };
    let (_cluster, tree) = site(&sim, options).await?;
    tree.write(["awaited", "idle"].map(|key| Write::increment(key, 5).ttl(SECOND))).await?;
    sim.advance(2 * SECOND).await;
    let mut transaction = tree.begin();
    transaction.prepare([Write::increment("awaited", 7)]).await?;
    sim.advance(20 * SECOND).await;
    transaction.commit().await?;
    assert_eq!(tree.counter("awaited").await?, Some(7));
    tree.checkpoint().await?;
    assert_eq!(tree.stats().await?.rows, 1, "the idle counter was reaped meanwhile");
    Ok(())
}
