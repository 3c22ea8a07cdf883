use futures::TryStreamExt;
use grainery::{
    grpc::{MAX_MESSAGE_BYTES, MAX_MESSAGE_ITEMS, proto::Mutation},
    replication::{
        Handler, PushTransport, ReplicationError, Route, SnapshotRequest, SnapshotTransport,
        StreamRequest,
    },
    tree::{KeyRange, limits::MAX_VALUE_BYTES},
};
use tonic::Code;

use super::support::{raw::*, *};

const WRITE: &str = "/grainery.v1.Trees/Write";
const DIGESTS: &str = "/orleans.lattice.replication.LatticeRemoteSnapshot/GetDigests";

#[tokio::test]
async fn an_oversized_message_is_refused() {
    let site = Site::alone().await;
    let (raw, message) =
        (Raw::open(&site.url).await, bytes::Bytes::from(vec![0; MAX_MESSAGE_BYTES + 1]));
    for path in [WRITE, "/grainery.v1.Admin/Restore", PUSH, DIGESTS] {
        let refusal = raw.call(path, credentials(path), message.clone()).await.unwrap_err();
        assert_eq!(refusal.code(), Code::OutOfRange, "{path}: {refusal:?}");
    }
    let refusal = failure(site.remote("t").await.put("key", vec![0; MAX_VALUE_BYTES + 1]).await);
    assert_eq!(refusal.0, Code::InvalidArgument);
}

#[tokio::test]
async fn a_message_of_too_many_items_is_refused_before_they_are_read() {
    let site = Site::alone().await;
    let raw = Raw::open(&site.url).await;
    // Field 2 is a list in both, and each of these is an empty item.
    let message = [0x12, 0].repeat(2 * MAX_MESSAGE_ITEMS);
    for path in [WRITE, DIGESTS] {
        let refusal = raw.call(path, credentials(path), message.clone()).await.unwrap_err();
        assert_says(refusal.message(), "at most 250000 items");
    }
    let most = vec![Mutation::default(); MAX_MESSAGE_ITEMS];
    assert_says(failure(site.remote("t").await.write(most).await).1, "names no change");

    let ranges = vec![KeyRange::all(); Handler::MAX_RANGES + 1];
    assert_says(site.caller().digests(route(SHARED), ranges).await.unwrap_err(), "key ranges");
}

#[tokio::test]
async fn deep_nesting_is_refused() {
    let site = Site::alone().await;
    let raw = Raw::open(&site.url).await;
    for depth in [1000, 1_000_000] {
        // Each byte opens a group in field 15, which no message has.
        for path in [WRITE, PUSH] {
            let refusal = raw.call(path, credentials(path), vec![0x7B; depth]).await.unwrap_err();
            assert_says(refusal.message(), "recursion limit");
        }
    }
}

#[tokio::test]
async fn an_error_that_quotes_a_long_name_still_arrives() {
    let site = Site::alone().await;
    let route = Route::new(&"語".repeat(100_000), "b", "a");
    assert_says(site.caller().push(heartbeat(route)).await.unwrap_err(), "does not replicate");
}

#[tokio::test]
async fn exports_past_the_limit_are_refused_until_one_ends() {
    let slow = |options: &mut grainery::replication::ReplicationOptions| {
        options.bootstrap_bytes_per_second = std::num::NonZeroU64::new(1);
    };
    let silo = receiver(|replication| replication.options(slow)).await;
    let site = Site::serve(silo, secrets(), listen().await, |services| services.max_exports(1));
    fill(&site.tree(SHARED), 100).await;
    let (caller, tree) = (site.caller(), site.remote(SHARED).await);
    let snapshot = SnapshotRequest::whole(route(SHARED));
    let export = caller.metadata(snapshot.clone()).await.unwrap().export.id;
    let request = StreamRequest { snapshot, export, cursor: Default::default(), chunk_bytes: 1024 };
    let running = caller.stream(request.clone()).await.unwrap();

    let (second, backup) =
        hurried(async { tokio::join!(caller.stream(request), tree.backup()) }).await;
    assert!(matches!(second.err().unwrap(), ReplicationError::Unavailable(_)));
    assert_says(failure(backup.map(drop)).1, "the limit of 1 exports");
    assert_eq!(tree.put("key", "writes go on").await, Ok(()));

    drop(running);
    tree.backup().await.unwrap().try_collect::<Vec<_>>().await.unwrap();
}
