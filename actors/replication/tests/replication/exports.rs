//! The sender's handler and the snapshot seams.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use grainery_runtime::Client;
use grainery_tree::{
    Export, ExportId,
    model::{Chunk, Hlc, Millis, Ops},
};
use parking_lot::Mutex;

use crate::support::*;

fn whole(tree: &str) -> SnapshotRequest {
    SnapshotRequest::whole(Route::new(tree, "b", "a"))
}

fn source(sites: &Sites) -> Handler {
    Handler::new(&sites.cluster("a").client())
}

async fn open(sites: &Sites, snapshot: SnapshotRequest) -> Outcome<(Export, Chunks)> {
    let export = source(sites).metadata(snapshot.clone()).await?.export;
    let request =
        StreamRequest { snapshot, export: export.id, cursor: Bytes::new(), chunk_bytes: 512 };
    Ok((export, source(sites).stream(request).await?))
}

async fn drain(chunks: Chunks) -> Outcome<Vec<Chunk>> {
    let chunks: Vec<_> = chunks.try_collect().await?;
    Ok(chunks.iter().map(Chunk::decode).collect::<Result<_, _>>()?)
}

async fn export(sites: &Sites, request: SnapshotRequest) -> Outcome<Vec<Chunk>> {
    drain(open(sites, request).await?.1).await
}

fn keys(chunks: &[Chunk]) -> Vec<String> {
    let rows = chunks.iter().flat_map(Chunk::rows);
    rows.map(|(key, _)| String::from_utf8_lossy(&key).into_owned()).collect()
}

#[sim::test(seeds = 2)]
async fn rows_keep_their_origin_clock_expiry_tombstones_and_concurrent_versions(
    sim: Sim,
) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim)).await?;
    let (a, b) = (sites.t("a"), sites.t("b"));
    a.put("both", "from a").await?;
    b.put("both", "from b").await?;
    b.put("plain", "x").await?;
    a.write([Write::put("deleted", "x"), Write::delete("deleted")]).await?;
    a.put_with_ttl("expired", "x", MS).await?;
    a.put_with_ttl("leased", "x", 10 * MINUTE).await?;
    tap.open();
    sites.converge(30 * SECOND).await?;

    let chunks = export(&sites, whole(T)).await?;
    assert_eq!(keys(&chunks), ["both", "deleted", "expired", "leased", "plain"]);
    let rows: Vec<_> = chunks.iter().flat_map(Chunk::rows).map(|(_, row)| row).collect();
    let [both, deleted, _, leased, plain] = &rows[..] else { unreachable!() };
    assert_eq!(both.versions().len(), 2);
    assert_eq!(deleted.winner().unwrap().value, None);
    assert_ne!(leased.winner().unwrap().expires, Millis::NEVER);
    let (plain, written) = (plain.winner().unwrap(), b.get_versioned("plain").await?.unwrap());
    assert_eq!((plain.origin, plain.seq, plain.hlc), (written.origin, written.seq, written.hlc));
    assert_eq!((plain.value.as_ref(), plain.expires), (Some(&written.value), Millis::NEVER));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn the_cuts_are_the_sources_own_and_later_writes_go_in_the_tail(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    let a = sites.t("a");
    load(&a, 0..100).await?;
    let (export, chunks) = open(&sites, whole(T)).await?;
    assert_eq!(export.vector, a.stats().await?.vector, "though no peer has acknowledged it");

    load(&a, 100..110).await?;
    let chunks = drain(chunks).await?;
    assert_eq!(keys(&chunks), (0..100).map(key).collect::<Vec<_>>());
    assert_eq!(
        chunks.iter().flat_map(|chunk| &chunk.tail).map(|frame| frame.count).sum::<u64>(),
        10
    );
    let (last, rest) = chunks.split_last().unwrap();
    assert_eq!(last.trailer.as_ref().unwrap().vector, a.stats().await?.vector);
    assert!(rest.iter().all(|chunk| chunk.trailer.is_none()));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn as_of_keeps_rows_stamped_up_to_it(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    let a = sites.t("a");
    for key in ["z", "m", "a"] {
        a.put(key, "x").await?;
    }
    let as_of = a.get_versioned("m").await?.unwrap().hlc;
    let (opened, chunks) = open(&sites, SnapshotRequest { as_of, ..whole(T) }).await?;
    a.put("later", "x").await?;
    let chunks = drain(chunks).await?;
    assert_eq!((opened.as_of, keys(&chunks)), (as_of, vec!["m".into(), "z".into()]));
    assert!(chunks.iter().all(|chunk| chunk.tail.is_empty()));
    let unbounded = SnapshotRequest { as_of: Hlc::ZERO, ..whole(T) };
    assert_eq!(keys(&export(&sites, unbounded).await?), ["a", "later", "m", "z"]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn undecided_transactions_come_first_and_decided_ones_are_plain_rows(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    let a = sites.t("a");
    load(&a, 0..50).await?;
    let (mut committed, mut aborted, mut undecided) = (a.begin(), a.begin(), a.begin());
    committed.prepare([Write::put("committed", "x")]).await?;
    aborted.prepare([Write::put("aborted", "x")]).await?;
    undecided.prepare([Write::put("undecided", "x").ttl(MINUTE), Write::delete(key(0))]).await?;
    committed.commit().await?;
    aborted.abort().await?;

    let chunks = export(&sites, whole(T)).await?;
    let [prepared] = &chunks[0].prepared[..] else { panic!("{:?}", chunks[0].prepared) };
    assert!(chunks[1..].iter().all(|chunk| chunk.prepared.is_empty()));
    let ops: Vec<_> = Ops(&prepared.ops).iter().collect();
    assert_eq!((prepared.tx, ops.len()), (undecided.id(), 2));
    assert!(ops[0].expires != Millis::NEVER && prepared.hlc > Hlc::ZERO);
    assert_eq!(keys(&chunks)[..2], ["committed".into(), key(0)]);
    assert_eq!(keys(&chunks).len(), 51);
    Ok(())
}

#[sim::test(seeds = 4)]
async fn a_stream_survives_splits_and_the_deactivation_of_its_source(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim).silos(3)).await?;
    let a = sites.t("a");
    load(&a, 0..100).await?;
    let (_, mut chunks) = open(&sites, whole(T)).await?;
    let mut seen = Vec::new();
    while let Some(chunk) = chunks.next().await {
        seen.push(Chunk::decode(&chunk?)?);
        if seen.len() < 4 {
            a.put_many((0..100).step_by(3).map(|n| (format!("{}+{}", key(n), seen.len()), "x")))
                .await?;
            a.checkpoint().await?;
            sites.cluster("a").deactivate_all().await;
        }
    }
    assert_eq!(keys(&seen), (0..100).map(key).collect::<Vec<_>>());
    Ok(())
}

/// Exports the tree `other` under any name, knows no ranges, and lists what it is asked to open.
#[derive(Clone, Default)]
struct Substitute(Arc<Mutex<Vec<SnapshotRequest>>>);

#[async_trait]
impl SnapshotProvider for Substitute {
    async fn open(&self, node: &Client, mut request: SnapshotRequest) -> Result<Export> {
        self.0.lock().push(request.clone());
        request.route = Route::new("other", "nobody", &request.route.to);
        TreeSnapshots.open(node, request).await
    }

    async fn stream(&self, node: &Client, mut request: StreamRequest) -> Result<Chunks> {
        request.snapshot.route.tree = "other".into();
        TreeSnapshots.stream(node, request).await
    }

    async fn release(&self, _: &Client, _: Route, _: ExportId) -> Result<()> {
        Ok(())
    }
}

async fn with_substitute(sim: &Sim) -> Outcome<(Sites, Substitute)> {
    let substitute = Substitute::default();
    let provider = substitute.clone();
    let sites = pair(sim).configure(move |_, builder| builder.snapshot_provider(provider.clone()));
    Ok((unshipped(sites).await?.0, substitute))
}

fn two_ranges() -> SnapshotRequest {
    let ranges = vec![KeyRange::new(key(10), key(12)), KeyRange::starting_at(key(99))];
    SnapshotRequest { ranges, ..whole(T) }
}

#[sim::test(seeds = 1)]
async fn ranges_include_their_start_and_exclude_their_end(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..100).await?;
    assert_eq!(keys(&export(&sites, two_ranges()).await?), [10, 11, 99].map(key));

    let ranges = vec![KeyRange::all(); Handler::MAX_RANGES + 1];
    let refused = source(&sites).metadata(SnapshotRequest { ranges, ..whole(T) }).await;
    assert!(matches!(refused, Err(ReplicationError::Invalid(_))));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_hosts_provider_serves_every_binding_and_gets_ranges_by_filtering(sim: Sim) -> Outcome {
    let (sites, substitute) = with_substitute(&sim).await?;
    load(&sites.tree("a", "other"), 0..100).await?;
    let (export, chunks) = open(&sites, two_ranges()).await?;
    assert_eq!(keys(&drain(chunks).await?), [10, 11, 99].map(key));
    assert_eq!((export.ranges, &substitute.0.lock()[..]), (two_ranges().ranges, &[whole(T)][..]));

    sites.seed("b", "a").await?;
    assert_eq!(contents(&sites.t("b")).await?.len(), 100);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_tree_that_is_not_enrolled_is_refused_before_it_is_read(sim: Sim) -> Outcome {
    let (sites, substitute) = with_substitute(&sim).await?;
    let link = Link(sites.cluster("b").links());
    for tree in ["local", "sys-users"] {
        let refusal = ReplicationError::NotEnrolled { site: "a".into(), tree: tree.into() };
        assert_eq!(link.metadata(whole(tree)).await, Err(refusal.clone()));
        assert_eq!(link.digests(whole(tree).route, vec![KeyRange::all()]).await, Err(refusal));
    }
    assert_eq!(substitute.0.lock().len(), 0);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_source_that_the_host_supplies_overrides_the_transport(sim: Sim) -> Outcome {
    let source = Substitute::default();
    let given = source.clone();
    let sites = pair(&sim).configure(move |_, builder| builder.bootstrap_source(given.clone()));
    let (sites, tap) = unshipped(sites).await?;
    load(&sites.tree("b", "other"), 0..10).await?;
    sites.seed("b", "archive").await?;
    assert_eq!(contents(&sites.t("b")).await?.len(), 10);
    assert_eq!((&*source.0.lock()[0].route.to, tap.opens().len()), ("archive", 0));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn without_a_transport_a_bootstrap_reads_the_local_provider(sim: Sim) -> Outcome {
    let builder = Replication::builder(grainery_tree::Trees::new("a")).enrol(T);
    let replication = builder.snapshot_provider(Substitute::default()).build()?;
    let node = sim.cluster().with(|silo| replication.install(silo)).start().await?.client();
    load(&Tree::open(&node, "other")?, 0..10).await?;
    let replicator = Replicator::new(&node)?;
    let refusal = replicator.bootstrap(T, "b").await.unwrap_err().to_string();
    assert!(refusal.contains("no snapshot transport"), "{refusal}");

    replicator.bootstrap(T, "a").await?;
    replicator.wait_for_bootstrap(T).await?;
    assert_eq!(contents(&Tree::open(&node, T)?).await?.len(), 10);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn providers_need_a_source_id(sim: Sim) -> Outcome {
    let sites = pair(&sim).start().await?;
    let (node, link) = (sites.cluster("b").client(), Link(sites.cluster("b").links()));
    let nameless = SnapshotRequest::whole(Route::new(T, "b", " "));
    let remote = RemoteSnapshots(Arc::new(link)).open(&node, nameless.clone()).await;
    for outcome in [remote, TreeSnapshots.open(&node, nameless).await] {
        assert!(matches!(outcome, Err(ReplicationError::Invalid(_))));
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn an_abandoned_export_lapses(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..100).await?;
    let (export, mut chunks) = open(&sites, whole(T)).await?;
    let cursor = Chunk::decode(&chunks.next().await.unwrap()?)?.next;
    drop(chunks);
    assert_eq!(sites.t("a").stats().await?.exports, 1);

    sim.advance(15 * MINUTE).await;
    let rest = StreamRequest { snapshot: whole(T), export: export.id, cursor, chunk_bytes: 512 };
    assert_eq!(
        source(&sites).stream(rest).await?.try_next().await,
        Err(ReplicationError::ExportGone)
    );
    assert_eq!(sites.t("a").stats().await?.exports, 0);
    Ok(())
}

/// Gives every export an upper bound.
struct Dated;

#[async_trait]
impl SnapshotProvider for Dated {
    async fn open(&self, node: &Client, request: SnapshotRequest) -> Result<Export> {
        TreeSnapshots.open(node, SnapshotRequest { as_of: Hlc(1), ..request }).await
    }

    async fn stream(&self, node: &Client, request: StreamRequest) -> Result<Chunks> {
        TreeSnapshots.stream(node, request).await
    }

    async fn release(&self, node: &Client, route: Route, export: ExportId) -> Result<()> {
        TreeSnapshots.release(node, route, export).await
    }
}

#[sim::test(seeds = 1)]
async fn an_as_of_export_is_never_pinned(sim: Sim) -> Outcome {
    let (sites, _) =
        unshipped(pair(&sim).configure(|_, site| site.snapshot_provider(Dated))).await?;
    load(&sites.t("a"), 0..5).await?;
    assert!(sites.seed("b", "a").await.unwrap_err().to_string().contains("as-of"));
    assert!(sites.t("b").stats().await?.vector.is_empty());
    Ok(())
}
