use crate::support::*;

#[sim::test(seeds = 2)]
async fn a_restore_brings_back_the_moment_of_the_backup(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..150, "saved").await?;
    tree.put_with_ttl("brief", "", MINUTE).await?;
    let mut open = tree.begin();
    open.prepare([Write::put("never committed", "")]).await?;
    let mut parts = tree.backup();
    let mut file = parts.try_next().await?.unwrap().to_vec();
    load(&tree, 100..200, "later").await?;
    tree.delete(key(3)).await?;
    file.extend(parts.try_collect::<Vec<_>>().await?.concat());

    let (_other, elsewhere) = other_site(&sim, TreeOptions::default()).await?;
    for target in [&tree, &elsewhere, &elsewhere] {
        restore(target, &file).await?;
        assert_eq!(
            contents(target).await?,
            [vec!["brief=".into()], loaded(0..150, "saved")].concat()
        );
    }
    tree.put(key(0), "after").await?;
    cluster.restart_all().await?;
    sim.advance(2 * MINUTE).await;
    assert_eq!(contents(&tree).await?, [loaded(0..1, "after"), loaded(1..150, "saved")].concat());
    sim.settle().await;
    let stats = tree.stats().await?;
    assert_eq!(
        (stats.exports, stored(&cluster, PAGES).await?.len()),
        (0, stats.leaves + stats.overlays)
    );
    Ok(())
}

#[sim::test(seeds = 1)]
async fn sets_and_counters_are_restored_and_can_be_changed_again(sim: Sim) -> Outcome {
    let resolver = std::sync::Arc::new(|tree: &str| tree.parse().ok());
    let (cluster, values) = start(&sim, 1, Trees::new("a").resolver(resolver)).await?;
    let sets = Tree::open(&cluster.client(), "or-set")?;
    let counters = Tree::open(&cluster.client(), "pn-counter")?;
    sets.write([Write::add("s", "a"), Write::add("s", "b")]).await?;
    counters
        .write([Write::increment("n", 5), Write::increment("gone", 1), Write::delete("gone")])
        .await?;
    let files = [backup(&sets).await?, backup(&counters).await?];
    sets.write([Write::remove("s", "a"), Write::add("s", "c")]).await?;
    counters.write(["n", "gone", "new"].map(|key| Write::increment(key, 100))).await?;

    restore(&sets, &files[0]).await?;
    restore(&counters, &files[1]).await?;
    sets.remove("s", "b").await?;
    assert_eq!(counters.increment("n", 1).await?, 6);
    assert_eq!([contents(&sets).await?, contents(&counters).await?], [["s=a"], ["n=6"]]);
    assert!(matches!(restore(&values, &files[0]).await, Err(TreeError::WrongMode { .. })));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_damaged_or_unfinished_file_changes_nothing(sim: Sim) -> Outcome {
    let (cluster, tree) = other_site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..30, "saved").await?;
    let file = backup(&tree).await?;
    load(&tree, 0..30, "now").await?;

    for at in (0..120).chain((120..file.len()).step_by(37)) {
        let mut flipped = file.clone();
        flipped[at] ^= 0x10;
        for bad in [&flipped, &file[..at]] {
            let refusal = restore(&tree, bad).await;
            assert!(
                matches!(refusal, Err(TreeError::Format(_) | TreeError::Incomplete)),
                "{at}: {refusal:?}"
            );
        }
    }
    assert!(restore(&tree, &[&file[..], b"more"].concat()).await.is_err());
    assert!(restore(&tree, &file.repeat(2)).await.is_err());
    assert_eq!(contents(&tree).await?, loaded(0..30, "now"));
    assert_eq!(stored(&cluster, PAGES).await?.len(), 0);
    Ok(())
}

/// The signature, and each item with its length before it.
fn items(file: &[u8]) -> (&[u8], Vec<Vec<u8>>) {
    let ((signature, mut rest), mut items) = (file.split_at(16), Vec::new());
    while let Some((length, after)) = rest.split_first_chunk() {
        let item;
        (item, rest) = after.split_at(u32::from_le_bytes(*length) as usize);
        items.push(item.to_vec());
    }
    (signature, items)
}

#[sim::test(seeds = 6)]
async fn nonsense_behind_mended_checksums_is_refused_or_leaves_a_sound_tree(sim: Sim) -> Outcome {
    let mut dice = sim.dice();
    let (_cluster, tree) = other_site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..4, "saved").await?;
    let file = backup(&tree).await?;
    let mut refusals = 0;
    for round in 0..50 {
        tree.put("round", round.to_string()).await?;
        let (before, (signature, mut items)) = (contents(&tree).await?, items(&file));
        let which = dice.range(0..items.len());
        let (item, format) = (&items[which], [*b"GE", *b"GC"][which.min(1)]);
        let mut body = item[3..item.len() - 4].to_vec();
        let at = dice.range(0..body.len());
        let nonsense = vec![*dice.pick(&[0, 1, 0x80, 0xff]); dice.range(0..10)];
        body.splice(at..body.len().min(at + dice.range(0..3)), nonsense);
        let format = model::Format { name: "an item", magic: format, version: 1 };
        items[which] = format.seal(0, |out| out.extend(body)).to_vec();

        let framed = |item: &Vec<u8>| [&(item.len() as u32).to_le_bytes()[..], item].concat();
        let bad = Vec::from_iter(signature.iter().copied().chain(items.iter().flat_map(framed)));
        let is_refused = restore(&tree, &bad).await.is_err();
        refusals += usize::from(is_refused);
        let after = contents(&tree).await?;
        assert!(if is_refused { after == before } else { after.len() <= 4 }, "{after:?}");
    }
    assert!(refusals > 0);
    Ok(())
}
