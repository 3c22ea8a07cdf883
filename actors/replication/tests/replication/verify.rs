//! Finding and mending damage, and restoring a replicated tree from a backup.

use futures::{StreamExt, TryStreamExt};
use grainery_tree::model::{Chunk, Packer, Version};

use crate::support::*;

/// Site b was seeded with a wrong value for key 100, and without key 300.
async fn damaged(sim: &Sim) -> Outcome<(Sites, Tap)> {
    let (sites, tap) = staged(pair(sim)).await?;
    load(&sites.t("a"), 0..400).await?;
    tap.on_chunk(|chunk| {
        let (chunk, mut packer) = (Chunk::decode(&chunk).unwrap(), Packer::new(Mode::Lww, 256));
        for (name, mut row) in chunk.rows().filter(|(name, _)| *name != key(300)) {
            if name == key(100) {
                row.insert(Version { value: Some("rot".into()), ..row.versions()[0].clone() });
            }
            packer.push(&name, &row);
        }
        Some(Chunk { pages: packer.finish(), ..chunk }.encode())
    });
    sites.seed("b", "a").await?;
    tap.open();
    Ok((sites, tap))
}

fn covered(ranges: &[KeyRange]) -> Vec<usize> {
    (0..400).filter(|n| ranges.iter().any(|range| range.contains(key(*n).as_bytes()))).collect()
}

#[sim::test(seeds = 1)]
async fn sites_agree_however_their_leaves_are_cut(sim: Sim) -> Outcome {
    let sites = pair(&sim).trees(|site, trees| match site {
        "b" => trees.tree(T, TreeOptions::default()),
        _ => trees,
    });
    let sites = sites.start().await?;
    let agreement = |rows| Verification { differing: Vec::new(), rows, conclusive: true };
    assert_eq!(sites.replicator("b").verify(T, "a").await?, agreement(0));
    load(&sites.t("a"), 0..300).await?;
    sites.t("a").checkpoint().await?;
    sites.agree().await?;
    assert_eq!(sites.replicator("b").verify(T, "a").await?, agreement(300));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn damage_is_narrowed_down_and_only_those_ranges_are_fetched(sim: Sim) -> Outcome {
    let (sites, _) = damaged(&sim).await?;
    let operator = sites.replicator("b");
    let found = operator.verify(T, "a").await?;
    let suspects = covered(&found.differing);
    assert!(found.conclusive && suspects.len() <= 40, "{found:?}");
    assert!(suspects.contains(&100) && suspects.contains(&300));

    operator.repair(T, "a", found.differing).await?;
    let repair = operator.bootstrap_status(T).await?;
    assert_eq!(repair.cause.unwrap().reason, Reason::Repair);
    assert_eq!(repair.progress.rows, suspects.len() as u64);
    assert_eq!(operator.verify(T, "a").await?.differing, []);
    assert_eq!(sites.agree().await?.len(), 400);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_repair_keeps_writes_made_while_it_runs(sim: Sim) -> Outcome {
    let (sites, tap) = damaged(&sim).await?;
    let operator = sites.replicator("b");
    tap.allow_chunks(0);
    let meanwhile = async {
        sim.advance(SECOND).await;
        sites.t("b").write([Write::put(key(101), "newer"), Write::delete(key(102))]).await.unwrap();
        tap.allow_all_chunks();
    };
    tokio::join!(operator.repair(T, "a", vec![KeyRange::all()]), meanwhile).0?;
    assert_eq!(sites.agree().await?.len(), 399);
    assert_eq!(text(&sites.t("b"), &key(101)).await?.unwrap(), "newer");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_repair_does_not_undo_writes_that_the_peer_has_yet_to_get(sim: Sim) -> Outcome {
    let (sites, tap) = damaged(&sim).await?;
    tap.on_push(|_| Fate::Fail);
    sites.t("b").write([Write::put(key(101), "unsent"), Write::delete(key(102))]).await?;
    sites.t("b").checkpoint().await?;
    let _may_have_to_wait = sites.replicator("b").repair(T, "a", vec![KeyRange::all()]).await;
    assert_eq!(text(&sites.t("b"), &key(101)).await?.unwrap(), "unsent");
    assert_eq!(text(&sites.t("b"), &key(102)).await?, None);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn lag_is_not_reported_as_damage(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..10).await?;
    let found = sites.replicator("b").verify(T, "a").await?;
    assert!(!found.differing.is_empty() && !found.conclusive, "{found:?}");
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_restore_reaches_every_site_and_spares_only_writes_that_it_had_not_seen(
    sim: Sim,
) -> Outcome {
    let (sites, tap) = staged(trio(&sim, small(Mode::Lww))).await?;
    let a = sites.t("a");
    tap.open();
    a.put_many([("changed", "then"), ("deleted", "then")]).await?;
    let file: Vec<_> = a.backup().try_collect().await?;
    sites.agree().await?;
    let since =
        [Write::put("changed", "since"), Write::delete("deleted"), Write::put("added", "since")];
    sites.t("b").write(since).await?;
    sites.agree().await?;

    tap.on_push(|_| Fate::Fail);
    sites.t("c").put("unseen", "since").await?;
    a.restore(futures::stream::iter(file).map(Ok)).await?;
    tap.open();
    let expected = [("changed", "then"), ("deleted", "then"), ("unseen", "since")];
    assert_eq!(
        sites.agree().await?,
        expected.map(|(key, value)| (key.into(), Value::Bytes(value.into())))
    );
    Ok(())
}
