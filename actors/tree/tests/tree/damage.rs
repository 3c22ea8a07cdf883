use grainery::storage::{Batch, ETag};
use grainery_tree::model::{Format, FormatError};

use crate::support::*;

async fn overwrite(cluster: &Cluster, key: Bytes, value: Option<Vec<u8>>) -> Outcome {
    let mut batch = Batch::new(ETag(1));
    batch.writes.push((key, value.map(Bytes::from)));
    Ok(cluster.storage().commit(batch).await?)
}

/// Flips a bit of a stored row, or with odd seeds deletes it.
async fn spoil(sim: &Sim, cluster: &Cluster, (key, value): (Bytes, Bytes)) -> Outcome {
    cluster.deactivate_all().await;
    let mut flipped = value.to_vec();
    flipped[value.len() / 2] ^= 1;
    overwrite(cluster, key, sim.seed().is_multiple_of(2).then_some(flipped)).await
}

async fn page_of(cluster: &Cluster, key: &str) -> Outcome<(Bytes, Bytes)> {
    let pages = stored(cluster, PAGES).await?;
    Ok(pages.into_iter().find(|(_, page)| utf8(page).contains(key)).unwrap())
}

#[track_caller]
fn names<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let Err(TreeError::Format(FormatError::Damaged { what, .. })) = &result else {
        panic!("{result:?}")
    };
    assert!(what.starts_with(expected) && what.ends_with("of the tree \"t\""), "{what}");
}

#[sim::test(seeds = 2)]
async fn a_damaged_page_is_named_and_never_served_and_a_repair_mends_it(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let (_other, twin) = other_site(&sim, TreeOptions::default()).await?;
    load(&tree, 0..100, "x").await?;
    push(&tree, &twin).await?;
    tree.checkpoint().await?;
    spoil(&sim, &cluster, page_of(&cluster, &key(50)).await?).await?;

    names(tree.get(key(50)).await, "page");
    names(tree.get_many([key(0), key(50)]).await, "page");
    names(contents(&tree).await, "page");
    names(backup(&tree).await, "page");
    names(seed(&tree, &twin, Vec::new()).await, "page");
    assert_eq!(text(&tree, &key(0)).await?.unwrap(), "x");

    let theirs = twin.replica().digests(KeyRange::all(), 10).await?.ranges;
    let mine =
        tree.replica().digests_of(theirs.iter().map(|part| part.range.clone()).collect()).await?;
    let differing = theirs.into_iter().filter(|part| !mine.ranges.contains(part));
    let differing: Vec<_> = differing.map(|part| part.range).collect();
    assert!((1..=4).contains(&differing.len()));
    tree.put(key(50), "since").await?;
    names(tree.checkpoint().await, "page");
    seed(&twin, &tree, differing).await?;
    assert_eq!(
        contents(&tree).await?,
        [loaded(0..50, "x"), loaded(50..51, "since"), loaded(51..100, "x")].concat()
    );
    Ok(())
}

#[sim::test(seeds = 1)]
async fn checkpoints_that_keep_failing_say_why_and_do_not_fill_the_disk(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..100, "x").await?;
    tree.checkpoint().await?;
    let file = backup(&tree).await?;
    spoil(&sim, &cluster, page_of(&cluster, &key(99)).await?).await?;
    let pages = stored(&cluster, PAGES).await?.len();

    for _ in 0..2 {
        load(&tree, 0..100, "y").await?;
    }
    names(tree.put("one more", "").await, "page");
    sim.advance(MINUTE).await;
    assert!(stored(&cluster, PAGES).await?.len() <= 2 * pages);
    restore(&tree, &file).await?;
    tree.put(key(100), "x").await?;
    assert_eq!(contents(&tree).await?, loaded(0..101, "x"));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_tree_whose_own_rows_are_damaged_does_not_open(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..10, "x").await?;
    tree.checkpoint().await?;
    load(&tree, 10..20, "x").await?;
    let rows = [
        (LOG, "log row 2"),
        ("tree/rows/t\0c", "checkpoint 1"),
        ("tree/rows/t\0m", "the state"),
        ("tree/head/", "the head"),
    ];
    for (prefix, name) in rows {
        cluster.deactivate_all().await;
        let (key, value) = stored(&cluster, prefix).await?.remove(0);
        spoil(&sim, &cluster, (key.clone(), value.clone())).await?;
        names(tree.get("k").await, name);
        names(tree.put("k", "").await, name);
        names(tree.replica().read_log(query(&Vector::default())).await, name);
        overwrite(&cluster, key, Some(value.to_vec())).await?;
        assert_eq!(contents(&tree).await?, loaded(0..20, "x"));
    }
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_damaged_row_of_the_old_log_is_never_shipped_and_peers_fall_off(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    tree.replica().retain("b", Vector::default()).await?;
    load(&tree, 0..10, "x").await?;
    tree.checkpoint().await?;
    spoil(&sim, &cluster, stored(&cluster, LOG).await?.remove(0)).await?;

    names(tree.replica().read_log(query(&Vector::default())).await, "log row 1");
    sim.settle().await;
    assert!(tree.replica().read_log(query(&Vector::default())).await?.fell_off);
    assert_eq!(contents(&tree).await?, loaded(0..10, "x"));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_newer_format_is_refused_as_such(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let newer = Format { name: "", magic: *b"GN", version: 2 }.seal(0, |_| {});
    overwrite(&cluster, "tree/head/t".into(), Some(newer.to_vec())).await?;
    let refusal = tree.get("k").await.unwrap_err().to_string();
    assert!(refusal.contains("format version 2") && refusal.contains("upgrade"), "{refusal}");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_re_seed_from_a_site_that_has_every_write_replaces_a_damaged_page(sim: Sim) -> Outcome {
    let (cluster, tree) = site(&sim, small(Mode::Lww)).await?;
    let (_other, source) = other_site(&sim, TreeOptions::default()).await?;
    load(&source, 0..50, "x").await?;
    push(&source, &tree).await?;
    tree.checkpoint().await?;
    spoil(&sim, &cluster, page_of(&cluster, &key(20)).await?).await?;
    seed(&source, &tree, Vec::new()).await?;
    assert_eq!(contents(&tree).await?, loaded(0..50, "x"));
    Ok(())
}
