use crate::support::*;

#[sim::test(seeds = 2)]
async fn open_handles_follow_an_alias_there_and_back(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let next = Tree::open(&cluster.client(), "next")?;
    tree.put("k", "own").await?;
    next.put("k", "next").await?;

    tree.set_alias(Some("next")).await?;
    cluster.restart_all().await?;
    tree.atomic([Write::put("through", "alias")]).await?;
    assert_eq!(contents(&next).await?, ["k=next", "through=alias"]);
    assert_eq!(contents(&tree).await?, contents(&next).await?);
    assert_eq!(
        (tree.alias().await?.unwrap(), tree.stats().await?),
        ("next".into(), next.stats().await?)
    );

    tree.set_alias(None).await?;
    assert_eq!((tree.alias().await?, contents(&tree).await?), (None, vec!["k=own".into()]));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn an_alias_cannot_chain_loop_or_change_the_mode(sim: Sim) -> Outcome {
    let (cluster, tree) = start(&sim, 1, Trees::new("a").tree("sets", small(Mode::OrSet))).await?;
    let open = |name| Tree::open(&cluster.client(), name);
    assert!(matches!(tree.set_alias(Some("sets")).await, Err(TreeError::WrongMode { .. })));
    tree.set_alias(Some("next")).await?;
    for (name, target) in [("t", "t"), ("next", "t"), ("next", "other"), ("other", "t")] {
        assert!(matches!(open(name)?.set_alias(Some(target)).await, Err(TreeError::Invalid(_))));
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_transaction_is_never_split_by_a_change_of_alias(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let mut transaction = tree.begin();
    transaction.prepare([Write::put("first", "")]).await?;
    tree.set_alias(Some("next")).await?;
    transaction.prepare([Write::put("second", "")]).await?;
    assert_eq!(transaction.commit().await, Err(TreeError::Aborted));

    sim.advance(MINUTE).await;
    tree.set_alias(None).await?;
    for tree in [tree, Tree::open(&cluster.client(), "next")?] {
        assert_eq!((contents(&tree).await?, tree.stats().await?.transactions), (vec![], 0));
    }
    Ok(())
}
