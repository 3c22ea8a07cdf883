use crate::support::*;

#[sim::test(seeds = 2)]
async fn concurrent_increments_each_see_a_value_of_their_own(sim: Sim) -> Outcome {
    let options = TreeOptions { checkpoint_bytes: 4096, ..small(Mode::PnCounter) };
    let (_cluster, tree) = site(&sim, options).await?;
    let increments = futures::stream::iter(0..100).map(|_| tree.increment("hits", 1));
    let mut seen: Vec<_> = increments.buffer_unordered(10).try_collect().await?;
    seen.sort();
    assert_eq!(seen, Vec::from_iter(1..=100));
    assert_eq!(tree.increment("hits", -130).await?, -30);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_deleted_counter_starts_again_from_zero(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::PnCounter)).await?;
    tree.increment("n", 5).await?;
    cluster.restart_all().await?;
    tree.increment("n", 2).await?;
    tree.checkpoint().await?;
    tree.delete("n").await?;
    tree.delete("never written").await?;
    assert_eq!((tree.counter("n").await?, contents(&tree).await?), (None, vec![]));
    assert_eq!(tree.increment("n", 0).await?, 0);
    assert_eq!(tree.counter("n").await?, Some(0));

    tree.atomic([Write::increment("n", 4), Write::delete("n"), Write::increment("n", 3)]).await?;
    assert_eq!(tree.counter("n").await?, Some(3));
    assert_eq!(tree.increment("n", i64::MAX).await, Err(TreeError::Overflow));
    assert_eq!(tree.counter("n").await?, Some(3));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn sets_keep_their_members_apart_whatever_bytes_their_keys_hold(sim: Sim) -> Outcome {
    let (_cluster, tree) = site(&sim, small(Mode::OrSet)).await?;
    for (set, member) in [("a", "\0x"), ("a\0", "x"), ("a", "y"), ("a", "y"), ("ab", "")] {
        tree.add(set, member).await?;
    }
    assert_eq!(contents(&tree).await?, ["a=\0x", "a=y", "a\0=x", "ab="]);
    tree.checkpoint().await?;
    tree.remove("a", "y").await?;
    assert_eq!((tree.contains("a", "y").await?, tree.contains("a\0", "x").await?), (false, true));
    assert_eq!(tree.members("a").try_collect::<Vec<_>>().await?, ["\0x"]);

    tree.write((0..200).map(|n| Write::add("a", key(n)))).await?;
    tree.delete("a").await?;
    assert_eq!(contents(&tree).await?, ["a\0=x", "ab="]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn entries_expire_in_every_mode(sim: Sim) -> Outcome {
    let resolver = std::sync::Arc::new(|tree: &str| tree.parse().ok());
    let (cluster, values) = start(&sim, 1, Trees::new("a").resolver(resolver)).await?;
    let sets = Tree::open(&cluster.client(), "or-set")?;
    let counters = Tree::open(&cluster.client(), "pn-counter")?;
    values.put_with_ttl("k", "1", MINUTE).await?;
    values.put_with_ttl("renewed", "1", MINUTE).await?;
    values.put("renewed", "2").await?;
    sets.add_with_ttl("k", "1", MINUTE).await?;
    sets.add("k", "stays").await?;
    counters.increment_with_ttl("k", 1, MINUTE).await?;
    for tree in [&values, &sets, &counters] {
        tree.checkpoint().await?;
    }

    sim.advance(59 * SECOND).await;
    for tree in [&values, &sets, &counters] {
        assert_eq!(contents(tree).await?[0], "k=1");
    }
    sim.advance(SECOND).await;
    assert_eq!(
        (values.get("k").await?, contents(&values).await?),
        (None, vec!["renewed=2".into()])
    );
    assert_eq!(
        (sets.contains("k", "1").await?, contents(&sets).await?),
        (false, vec!["k=stays".into()])
    );
    assert_eq!((counters.counter("k").await?, contents(&counters).await?), (None, vec![]));
    assert_eq!(counters.increment("k", 7).await?, 7);
    assert_eq!(counters.counter("k").await?, Some(7));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_tree_is_never_used_in_another_mode(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, TreeOptions::default()).await?;
    let wrong = |expected| TreeError::WrongMode { expected, found: Mode::Lww };
    assert_eq!(tree.increment("k", 1).await, Err(wrong(Mode::PnCounter)));
    assert_eq!(tree.contains("k", "m").await, Err(wrong(Mode::OrSet)));
    tree.put("k", "v").await?;
    cluster.stop_all().await;

    let trees = Trees::new("a").defaults(TreeOptions::new(Mode::OrSet));
    let changed = sim.cluster().name("changed").storage(cluster.storage());
    let changed = changed.with(|silo| trees.install(silo)).start().await?;
    assert_eq!(Tree::open(&changed.client(), "t")?.add("k", "m").await, Err(wrong(Mode::OrSet)));
    Ok(())
}
