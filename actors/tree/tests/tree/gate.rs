use crate::support::*;

fn gated() -> TreeOptions {
    let gate =
        GateOptions { throttled_bytes: 4000, saturated_bytes: 16_000, ..GateOptions::default() };
    TreeOptions { gate, ..TreeOptions::default() }
}

fn put_later(tree: &Tree, n: usize, bytes: usize) -> tokio::task::JoinHandle<Result<()>> {
    let tree = tree.clone();
    tokio::spawn(async move { tree.put(key(n), vec![0; bytes]).await })
}

#[sim::test(seeds = 1)]
async fn the_state_follows_commit_latency_with_hysteresis(sim: Sim) -> Outcome {
    use WalState::*;
    let (cluster, tree) = site(&sim, gated()).await?;
    for (millis, expected) in [
        (200, Healthy),
        (300, Throttled),
        (200, Throttled),
        (1500, Throttled),
        (2100, Saturated),
        (1500, Saturated),
        (900, Throttled),
        (100, Healthy),
        (2100, Saturated),
    ] {
        cluster.disk().heal();
        cluster.disk().slow(millis * MS);
        tree.put("k", "v").await?;
        assert_eq!(tree.replica().wal_state().await?, expected, "at {millis} ms");
    }
    sim.advance(3 * SECOND).await;
    assert_eq!(tree.replica().wal_state().await?, Healthy, "an old reading ages out");
    Ok(())
}

#[sim::test(seeds = 2)]
async fn queued_bytes_close_the_gate_and_its_waiters_go_in_order(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, gated()).await?;
    tree.put("first", "").await?;
    cluster.disk().stall();
    let (mut writes, mut states) = (Vec::new(), Vec::new());
    for n in 0..8 {
        writes.push(put_later(&tree, n, 3000));
        sim.advance(10 * MS).await;
        states.push(tree.replica().wal_state().await?);
    }
    use WalState::*;
    assert_eq!(
        states,
        [Healthy, Throttled, Throttled, Throttled, Throttled, Saturated, Saturated, Saturated]
    );

    cluster.disk().heal();
    for (n, write) in writes.into_iter().enumerate() {
        write.await??;
        assert_eq!(tree.get_versioned(key(n)).await?.unwrap().seq, n as u64 + 2);
    }
    assert_eq!(tree.stats().await?.queued_bytes, 0);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn saturation_past_the_wait_budget_fails_local_and_pushed_writes_alike(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, gated()).await?;
    let (_other, peer) = other_site(&sim, gated()).await?;
    peer.put("pushed", "").await?;
    let records = peer.replica().read_log(query(&Vector::default())).await?.records;
    cluster.disk().of_grain(wal()).stall();
    let admitted = put_later(&tree, 0, 20_000);
    sim.advance(100 * MS).await;

    let (began, replica) = (sim.elapsed(), tree.replica());
    let (local, pushed) = tokio::join!(tree.put("local", ""), replica.apply(records.clone()));
    assert_eq!((local, pushed), (Err(TreeError::Saturated), Err(TreeError::Saturated)));
    assert_eq!((sim.elapsed() - began).as_secs(), gated().gate.wait_budget.as_secs());

    cluster.disk().heal();
    admitted.await??;
    assert_eq!(tree.get_many(["local", "pushed"]).await?, [None, None]);
    assert_eq!(replica.apply(records).await?.applied, 1);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn writers_wait_for_a_slow_checkpoint_rather_than_fill_memory(sim: Sim) -> Outcome {
    let options = small(Mode::Lww);
    let (cluster, tree) = site(&sim, options.clone()).await?;
    cluster.disk().under(PAGES).slow(SECOND);
    let mut most = 0;
    for n in 0..60 {
        load(&tree, n * 10..n * 10 + 10, "x").await?;
        most = most.max(tree.stats().await?.unfolded_bytes);
    }
    assert!(
        (2 * options.checkpoint_bytes..2 * options.checkpoint_bytes + 4096).contains(&most),
        "{most}"
    );
    Ok(())
}
