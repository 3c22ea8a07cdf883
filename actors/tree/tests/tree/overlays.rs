//! Trees that are far larger than what a checkpoint rewrites.

use std::collections::BTreeMap;

use crate::support::*;

const KEYS: usize = 1200;

fn cramped() -> TreeOptions {
    TreeOptions { leaf_bytes: 200, checkpoint_bytes: 3 << 10, ..TreeOptions::default() }
}

async fn large(sim: &Sim) -> Outcome<(Cluster, Tree, BTreeMap<String, String>)> {
    let (cluster, tree) = other_site(sim, cramped()).await?;
    load(&tree, 0..KEYS, "old").await?;
    tree.checkpoint().await?;
    Ok((cluster, tree, (0..KEYS).map(|n| (key(n), "old".into())).collect()))
}

async fn scatter(
    sim: &Sim,
    tree: &Tree,
    map: &mut BTreeMap<String, String>,
    rounds: usize,
) -> Outcome {
    let mut dice = sim.dice();
    for round in 0..rounds {
        let mut writes = Vec::new();
        for n in 0..40 {
            let (key, value) =
                (key(dice.range(0..KEYS + 20)), format!("v{round}.{}", dice.range(0..99)));
            writes.push(if n % 8 == 0 { Write::delete(&key) } else { Write::put(&key, &value) });
            if n % 8 == 0 {
                map.remove(&key)
            } else {
                map.insert(key, value)
            };
        }
        tree.write(writes).await?;
        sim.settle().await;
    }
    Ok(())
}

fn lines(map: &BTreeMap<String, String>) -> Vec<String> {
    map.iter().map(|(key, value)| format!("{key}={value}")).collect()
}

#[sim::test(seeds = 1)]
async fn scattered_writes_rewrite_only_a_part_and_the_rest_is_folded_in_a_lull(
    sim: Sim,
) -> Outcome {
    let (cluster, tree, mut map) = large(&sim).await?;
    let before = stored(&cluster, PAGES).await?;
    scatter(&sim, &tree, &mut map, 1).await?;
    let after = stored(&cluster, PAGES).await?;
    let rewritten: usize =
        before.iter().filter(|page| !after.contains(page)).map(|(_, page)| page.len()).sum();
    let stats = tree.stats().await?;
    assert!(
        stats.overlays > 0 && stats.unfolded_bytes == 0 && rewritten < 4 << 10,
        "{rewritten} {stats:?}"
    );

    sim.advance(MINUTE).await;
    let stats = tree.stats().await?;
    assert_eq!((stats.overlays, stored(&cluster, PAGES).await?.len()), (0, stats.leaves));
    assert_eq!(contents(&tree).await?, lines(&map));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn every_kind_of_read_sees_through_overlays(sim: Sim) -> Outcome {
    let (cluster, tree, mut map) = large(&sim).await?;
    // An open export keeps the tree from folding them by itself.
    tree.replica().open_export(ExportRequest::default()).await?;
    scatter(&sim, &tree, &mut map, 6).await?;
    tree.put(key(7), "logged").await?;
    map.insert(key(7), "logged".into());
    cluster.restart_all().await?;
    assert!(tree.stats().await?.overlays > 3);

    let values = tree.get_many((0..KEYS + 20).map(key)).await?;
    let expected = (0..KEYS + 20).map(|n| map.get(&key(n)).cloned().map(Bytes::from));
    assert!(values.into_iter().eq(expected));
    assert_eq!(contents(&tree).await?, lines(&map));
    let (_other, copy) = start(&sim, 1, Trees::new("c")).await?;
    seed(&tree, &copy, Vec::new()).await?;
    assert_eq!(
        tree.replica().digests(KeyRange::all(), 1).await?,
        copy.replica().digests(KeyRange::all(), 1).await?
    );

    copy.delete_range(key(100)..key(200)).await?;
    seed(&copy, &tree, Vec::new()).await?;
    map.retain(|held, _| !(key(100)..key(200)).contains(held));
    scatter(&sim, &tree, &mut map, 2).await?;
    tree.replica().reap(Vec::new()).await?;
    assert_eq!((contents(&tree).await?, tree.stats().await?.rows), (lines(&map), map.len() as u64));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_damaged_overlay_never_lets_the_older_row_show(sim: Sim) -> Outcome {
    let (cluster, tree, mut map) = large(&sim).await?;
    scatter(&sim, &tree, &mut map, 1).await?;
    let (_other, twin) = start(&sim, 1, Trees::new("c")).await?;
    tree.replica().open_export(ExportRequest::default()).await?;
    seed(&tree, &twin, Vec::new()).await?;
    cluster.deactivate_all().await;
    let is_overlay =
        |page: &Bytes| !utf8(page).contains("old") && utf8(page).matches("v0.").count() > 1;
    let (row, page) =
        stored(&cluster, PAGES).await?.into_iter().find(|(_, page)| is_overlay(page)).unwrap();
    let mut batch = grainery::storage::Batch::new(grainery::storage::ETag(1));
    batch.delete(row);
    cluster.storage().commit(batch).await?;

    let key = model::Page::decode(page)?.rows().next().unwrap().0;
    assert!(matches!(tree.get(&key).await, Err(TreeError::Format(_))));
    assert!(matches!(contents(&tree).await, Err(TreeError::Format(_))));
    let theirs = twin.replica().digests(KeyRange::all(), 20).await?.ranges;
    let mine =
        tree.replica().digests_of(theirs.iter().map(|part| part.range.clone()).collect()).await?;
    let differing = theirs.into_iter().filter(|part| !mine.ranges.contains(part));
    seed(&twin, &tree, differing.map(|part| part.range).collect()).await?;
    assert_eq!(contents(&tree).await?, lines(&map));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn many_trees_on_one_silo_share_a_bound_on_memory(sim: Sim) -> Outcome {
    let options = small(Mode::Lww);
    let (cluster, _) = other_site(&sim, options.clone()).await?;
    let trees =
        (0..10).map(|n| Tree::open(&cluster.client(), &key(n))).collect::<Result<Vec<_>>>()?;
    let mut unfolded = 0;
    for tree in &trees {
        load(tree, 0..100, "x").await?;
        sim.settle().await;
        unfolded += tree.stats().await?.unfolded_bytes;
    }
    assert!((1..=2 * options.checkpoint_bytes).contains(&unfolded), "{unfolded}");
    Ok(())
}
