use crate::support::*;

#[sim::test(seeds = 1)]
async fn a_scan_gives_its_range_from_leaves_and_log_alike(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    tree.put_many((0..300).step_by(2).map(|n| (key(n), "x"))).await?;
    tree.checkpoint().await?;
    tree.put_many((1..100).step_by(2).map(|n| (key(n), "x"))).await?;
    for (start, end) in [(0, 100), (17, 18), (31, 77), (50, 50), (60, 20)] {
        let found: Vec<_> = tree.scan(key(start)..key(end)).map_ok(line).try_collect().await?;
        assert_eq!(found, loaded(start..end, "x"));
    }
    assert_eq!(tree.scan(KeyRange::prefix("key 002")).count().await, 50);
    let hosts: std::collections::BTreeSet<_> =
        leaves(&cluster).iter().map(|leaf| cluster.silo_of(leaf)).collect();
    assert!(hosts.len() > 1, "the leaves are spread over the silos");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn many_unfolded_keys_of_every_shape_are_found_and_in_order(sim: Sim) -> Outcome {
    let ((_cluster, tree), mut dice) =
        (other_site(&sim, TreeOptions::default()).await?, sim.dice());
    let prefixes = ["", "k", "\0\0", "a prefix that fills the head/"];
    let mut write = || {
        let key = format!("{}{}", dice.pick(&prefixes), dice.range(0..100_000));
        let width = if dice.chance(0.001) { 5000 } else { 0 };
        (key, format!("{:width$}", dice.range(0..10)))
    };
    let writes: Vec<_> = (0..80_000).map(|_| write()).collect();
    tree.put_many(writes.iter().cloned()).await?;
    let map = std::collections::BTreeMap::from_iter(writes);
    assert_eq!(tree.stats().await?.leaves, 0);

    let line = |(key, value)| format!("{key}={value}");
    assert!(contents(&tree).await? == Vec::from_iter(map.iter().map(line)));
    for (key, value) in map.iter().step_by(5000) {
        assert_eq!(text(&tree, key).await?.as_ref(), Some(value));
        let next: Vec<_> = tree.scan(key..).take(3).map_ok(self::line).try_collect().await?;
        assert_eq!(next, Vec::from_iter(map.range(key.clone()..).take(3).map(line)));
    }
    Ok(())
}

/// Reads a little of a scan, disturbs the tree, and expects the rest as it was.
async fn undisturbed(sim: Sim, disturb: impl AsyncFn(&Cluster, &Tree) -> Outcome) -> Outcome {
    let options =
        TreeOptions { leaf_bytes: 4096, checkpoint_bytes: 1 << 20, ..TreeOptions::default() };
    let ((cluster, tree), old) = (site(&sim, options).await?, "old ".repeat(100));
    load(&tree, 0..300, &old).await?;
    tree.checkpoint().await?;
    load(&tree, 300..400, &old).await?;
    let mut scan = tree.scan(..).map_ok(line);
    let mut found = vec![scan.try_next().await?.unwrap()];
    disturb(&cluster, &tree).await?;
    found.extend(scan.try_collect::<Vec<_>>().await?);
    assert!(found == loaded(0..400, &old), "the scan saw {} entries", found.len());

    sim.advance(6 * MINUTE).await;
    tree.checkpoint().await?;
    assert_eq!(stored(&cluster, PAGES).await?.len(), tree.stats().await?.leaves, "old pages go");
    Ok(())
}

async fn rewrite(tree: &Tree) -> Outcome {
    load(tree, 0..500, &"new ".repeat(200)).await?;
    tree.delete_range(key(100)..key(200)).await?;
    Ok(tree.checkpoint().await?)
}

#[sim::test(seeds = 1)]
async fn a_scan_sees_one_moment_through_writes_and_splits(sim: Sim) -> Outcome {
    undisturbed(sim, async |_, tree| rewrite(tree).await).await
}

#[sim::test(seeds = 1)]
async fn a_scan_outlives_the_deactivation_of_every_grain(sim: Sim) -> Outcome {
    undisturbed(sim, async |cluster, tree| {
        cluster.deactivate_all().await;
        rewrite(tree).await?;
        cluster.deactivate_all().await;
        Ok(())
    })
    .await
}

#[sim::test(seeds = 2)]
async fn a_scan_outlives_the_silo_of_the_log(sim: Sim) -> Outcome {
    undisturbed(sim, async |cluster, tree| {
        load(tree, 390..410, "new").await?;
        cluster.kill(cluster.silo_of(wal()).unwrap());
        Ok(())
    })
    .await
}

#[sim::test(seeds = 1)]
async fn a_scan_that_is_left_idle_lets_its_pages_go_and_says_so(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..100, "old").await?;
    tree.checkpoint().await?;
    let mut scan = tree.scan(..);
    scan.try_next().await?;
    load(&tree, 0..100, "new").await?;
    tree.checkpoint().await?;
    let leaves = tree.stats().await?.leaves;
    assert!(stored(&cluster, PAGES).await?.len() > leaves);

    sim.advance(6 * MINUTE).await;
    assert_eq!(stored(&cluster, PAGES).await?.len(), leaves);
    assert_eq!(scan.try_collect::<Vec<_>>().await, Err(TreeError::SnapshotExpired));
    Ok(())
}
