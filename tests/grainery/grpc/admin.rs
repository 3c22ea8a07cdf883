use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use grainery::{grpc::MAX_MESSAGE_BYTES, replication::Replicator};
use tonic::Code;

use super::support::*;

#[tokio::test]
async fn the_status_lists_replicated_and_local_trees() {
    let [a, _b] = Site::pair().await;
    let client = a.connect().await;
    client.tree(SHARED).put("key", "value").await.unwrap();
    client.tree("counters").increment("n", 1).await.unwrap();
    Replicator::new(&a.silo).unwrap().sync(SHARED).await.unwrap();

    let status = client.status(None).await.unwrap();
    let trees = status.trees.iter().map(|tree| (&*tree.tree, &*tree.mode, tree.replicated));
    assert_eq!(Vec::from_iter(trees), [("counters", "pn-counter", false), (SHARED, "lww", true)]);
    let shared = &status.trees[1];
    assert_eq!((&*status.site, &*shared.peers[0].site, shared.peers[0].lag), ("a", "b", 0));
    assert!(shared.converged && shared.wal_bytes > 0);
    assert_eq!(failure(client.status(Some("misspelt")).await).0, Code::NotFound);
}

#[tokio::test]
async fn a_reseed_is_awaited_rate_limited_and_forced() {
    let [a, b] = Site::pair().await;
    fill(&a.tree(SHARED), 2000).await;
    let (client, tree) = (b.connect().await, b.remote(SHARED).await);
    assert!(tree.reseed("a", false, true).await.unwrap().triggered);
    let status = client.status(Some(SHARED)).await.unwrap().trees.remove(0);
    assert_eq!(status.phase, "LiveIncremental");
    assert_eq!(entries(&tree, ..).await, entries(&a.remote(SHARED).await, ..).await);

    let too_soon = tree.reseed("a", false, true).await.unwrap();
    assert!(!too_soon.triggered && too_soon.retry_after_ms.is_some());
    assert!(tree.reseed("a", true, true).await.unwrap().triggered);
    assert_says(failure(tree.reseed("z", true, true).await).1, "no peer `z`");
    assert_says(
        failure(client.tree("local").reseed("a", true, true).await).1,
        "does not replicate",
    );
}

#[tokio::test]
async fn verify_names_the_ranges_that_differ() {
    let a = Site::alone().await;
    fill(&a.tree(SHARED), 100).await;
    let b = Site::linked("b", listen().await, "a", &a.url).await;
    let tree = b.remote(SHARED).await;
    tree.reseed("a", true, true).await.unwrap();
    let same = tree.verify("a").await.unwrap();
    assert_eq!((same.differing.len(), same.rows, same.conclusive), (0, 100, true));
    tree.repair("a", vec![Default::default()]).await.unwrap();

    // Site a reaches nobody, so this stays there.
    a.tree(SHARED).put("key 00050", "changed").await.unwrap();
    let found = hurried(tree.verify("a")).await.unwrap();
    let [range] = &found.differing[..] else { panic!("{found:?}") };
    assert!(grainery::tree::KeyRange::from(range.clone()).contains(b"key 00050"));
    assert!(!found.conclusive);
}

#[tokio::test]
async fn a_backup_is_restored_however_its_bytes_are_cut() {
    let site = Site::alone().await;
    fill(&site.tree("t"), 500).await;
    let (tree, copy) = (site.remote("t").await, site.remote("copy").await);
    let parts: Vec<_> = tree.backup().await.unwrap().try_collect().await.unwrap();
    let file = Bytes::from(parts.concat());

    copy.put("old", "kept until a restore succeeds").await.unwrap();
    let oversized = vec![0; MAX_MESSAGE_BYTES + 1].into();
    for damaged in [Bytes::new(), file.slice(..file.len() - 1), oversized] {
        assert_eq!(failure(copy.restore(stream::iter([damaged])).await).0, Code::DataLoss);
        assert_eq!(entries(&copy, ..).await.len(), 1);
    }
    let pieces: Vec<_> = file.chunks(1001).map(Bytes::copy_from_slice).collect();
    let spawned = copy.clone();
    tokio::spawn(async move { spawned.restore(stream::iter(pieces).boxed()).await.unwrap() })
        .await
        .unwrap();
    assert_eq!(entries(&copy, ..).await, entries(&tree, ..).await);
    assert_eq!(failure(site.remote("misspelt").await.backup().await.map(drop)).0, Code::NotFound);
}
