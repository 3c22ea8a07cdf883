//! The steps of a bootstrap, taken by hand.

use grainery_tree::model::Chunk;

use crate::support::*;

async fn digest(tree: &Tree) -> Result<Vec<RangeDigest>> {
    Ok(tree.replica().digests_of(vec![KeyRange::all(), KeyRange::prefix("key 0001")]).await?.ranges)
}

#[sim::test(seeds = 2)]
async fn an_export_resumes_after_crashes_on_both_sides_and_brings_its_tail(sim: Sim) -> Outcome {
    let (source, a) = site(&sim, small(Mode::Lww)).await?;
    let (target, b) = other_site(&sim, small(Mode::Lww)).await?;
    load(&a, 0..200, "old").await?;
    let mut open = a.begin();
    open.prepare([Write::put(key(0), "committed"), Write::put(key(199), "committed")]).await?;
    b.replica().set_bootstrapping(true).await?;
    let export = a.replica().open_export(ExportRequest::default()).await?;
    b.replica().begin_staging(export.clone()).await?;
    let first: Vec<_> =
        a.replica().export(export.id, Bytes::new(), 1024).take(3).try_collect().await?;
    assert_eq!(b.replica().stage(first[1].clone()).await, Err(TreeError::OutOfOrder));
    b.replica().stage_all(first).await?;
    assert_eq!(b.replica().handoff(export.id).await, Err(TreeError::Incomplete));

    open.commit().await?;
    a.delete_range(key(20)..key(150)).await?;
    a.checkpoint().await?;
    source.restart_all().await?;
    target.restart_all().await?;
    assert_eq!(b.get(key(0)).await, Err(TreeError::Bootstrapping));
    assert_eq!(backup(&b).await, Err(TreeError::Bootstrapping));
    stage(&a, &b, &export).await?;
    for _ in 0..2 {
        assert_eq!(b.replica().handoff(export.id).await?, a.stats().await?.vector);
    }
    assert_eq!((contents(&b).await?, digest(&b).await?), (contents(&a).await?, digest(&a).await?));
    assert_eq!(text(&b, &key(199)).await?.unwrap(), "committed");
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_handoff_drops_what_the_source_removed_and_keeps_what_it_never_saw(sim: Sim) -> Outcome {
    let (_source, a) = site(&sim, small(Mode::OrSet)).await?;
    let (target, b) = other_site(&sim, small(Mode::OrSet)).await?;
    a.write((0..100).map(|n| Write::add("s", key(n)))).await?;
    push(&a, &b).await?;
    a.write((0..50).map(|n| Write::remove("s", key(n)))).await?;
    b.write((60..100).map(|n| Write::remove("s", key(n)))).await?;
    b.add("s", key(5)).await?;
    b.checkpoint().await?;

    let meanwhile = async {
        for n in 200..220 {
            b.add("s", key(n)).await?;
        }
        Ok(())
    };
    tokio::try_join!(seed(&a, &b, Vec::new()), meanwhile)?;
    target.restart_all().await?;
    let expected: Vec<_> = [5..6, 50..60, 200..220].into_iter().flatten().map(key).collect();
    assert_eq!(b.members("s").try_collect::<Vec<_>>().await?, expected);
    assert_eq!(stored(&target, PAGES).await?.len(), b.stats().await?.leaves);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn digests_depend_on_rows_and_not_on_leaves(sim: Sim) -> Outcome {
    let (_source, a) = site(&sim, small(Mode::Lww)).await?;
    let (_target, b) = other_site(&sim, TreeOptions::default()).await?;
    load(&a, 0..100, "x").await?;
    push(&a, &b).await?;
    a.checkpoint().await?;
    assert_eq!(digest(&a).await?, digest(&b).await?);

    let parts = a.replica().digests(KeyRange::all(), 4).await?.ranges;
    assert_eq!(Vec::from_iter(parts.iter().map(|part| part.rows)), [25; 4]);
    b.delete(key(60)).await?;
    let theirs =
        b.replica().digests_of(parts.iter().map(|part| part.range.clone()).collect()).await?;
    assert_eq!(
        Vec::from_iter(parts.iter().zip(&theirs.ranges).map(|(a, b)| a == b)),
        [true, true, false, true]
    );
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_repair_waits_for_the_records_that_it_reflects_and_keeps_later_ones(sim: Sim) -> Outcome {
    let (_source, a) = site(&sim, small(Mode::OrSet)).await?;
    let (_target, b) = other_site(&sim, small(Mode::OrSet)).await?;
    a.write([Write::add("in", "removed"), Write::add("in", "stays"), Write::add("out", "x")])
        .await?;
    let mut open = a.begin();
    open.prepare([Write::add("out", "late")]).await?;
    open.prepare([Write::add("in", "late")]).await?;
    let ranges = vec![KeyRange::single("in")];
    let export = a.replica().open_export(ExportRequest { ranges, ..Default::default() }).await?;
    stage(&a, &b, &export).await?;
    assert_eq!(b.replica().handoff(export.id).await, Err(TreeError::Busy));

    open.commit().await?;
    push(&a, &b).await?;
    b.remove("in", "removed").await?;
    b.replica().handoff(export.id).await?;
    assert_eq!(contents(&b).await?, ["in=late", "in=stays", "out=late", "out=x"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_repair_from_a_site_that_gave_up_a_transaction_does_not_tear_it(sim: Sim) -> Outcome {
    let (_target, a) = site(&sim, TreeOptions::default()).await?;
    let impatient = TreeOptions { transaction_timeout: SECOND, ..TreeOptions::default() };
    let (_source, b) = other_site(&sim, impatient).await?;
    let mut open = a.begin();
    open.prepare([Write::put("first", "x")]).await?;
    push(&a, &b).await?;
    sim.advance(2 * SECOND).await;
    b.replica().reap(Vec::new()).await?;
    open.prepare([Write::put("second", "x")]).await?;
    open.commit().await?;
    push(&b, &a).await?;

    let repair = seed(&b, &a, vec![KeyRange::starting_at("a")]).await;
    assert_eq!(contents(&a).await?, ["first=x", "second=x"]);
    assert_eq!(repair, Err(TreeError::ExportGone));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn an_export_ends_though_writers_outrun_the_logs_limit(sim: Sim) -> Outcome {
    let (_source, a) = site(&sim, TreeOptions { wal_max_bytes: 2048, ..small(Mode::Lww) }).await?;
    load(&a, 0..100, "old").await?;
    let export = a.replica().open_export(ExportRequest::default()).await?;
    load(&a, 0..300, "new").await?;
    assert!(a.stats().await?.wal_bytes <= 2048);

    let chunks = a.replica().export(export.id, Bytes::new(), 1024).try_collect::<Vec<_>>().await?;
    let chunks: Vec<_> = chunks.iter().map(|chunk| Chunk::decode(chunk).unwrap()).collect();
    let values =
        chunks.iter().flat_map(Chunk::rows).map(|(_, row)| row.winner().unwrap().value.clone());
    assert_eq!(Vec::from_iter(values), vec![Some("old".into()); 100]);
    assert_eq!(chunks.last().unwrap().trailer.as_ref().unwrap().vector, export.vector);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn any_cursor_is_refused_or_leads_to_an_end(sim: Sim) -> Outcome {
    let (_source, tree) = other_site(&sim, small(Mode::Lww)).await?;
    load(&tree, 0..20, "x").await?;
    let id = tree.replica().open_export(ExportRequest::default()).await?.id;
    let first = tree.replica().export(id, Bytes::new(), 1).try_next().await?.unwrap();
    let cursor = Chunk::decode(&first)?.next;
    let note = model::Format { name: "", magic: *b"GN", version: 1 };
    let body = note.open(&cursor)?;

    let huge_list = [0xdd, 0xff, 0xff, 0xff, 0xff];
    for (at, new) in (0..body.len()).flat_map(|at| [(at, &[0x7f][..]), (at, &huge_list)]) {
        let forged = note.seal(0, |out| out.extend([&body[..at], new, &body[at + 1..]].concat()));
        assert!(tree.replica().export(id, forged, 1 << 20).take(5).count().await < 5, "{at}");
    }
    Ok(())
}
