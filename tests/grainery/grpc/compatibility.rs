//! Sites of different releases. An older one is played by messages that lack the newer fields.

use std::future::ready;

use async_trait::async_trait;
use bytes::Bytes;
use grainery::{
    replication::{
        FlowContext, FlowControlPolicy, Hints, PeerStatus, PolicyError, PushTransport,
        ReplicationError, ReplicationOptions, Replicator, SnapshotRequest, SnapshotTransport,
    },
    tree::Tree,
};
use prost::Message;

use super::support::{raw::*, *};

const HINTS: Hints = Hints { suggested_batch_size: Some(7), pause_for_ms: Some(1) };
/// Field 99, holding the number 1.
const NEWER_FIELD: &[u8] = &[0x98, 0x06, 0x01];

#[derive(Clone, PartialEq, Message)]
struct AckWithoutHints {
    #[prost(bytes, repeated, tag = "1")]
    vector: Vec<Vec<u8>>,
    #[prost(string, repeated, tag = "2")]
    peers: Vec<String>,
    #[prost(bytes, optional, tag = "3")]
    refusal: Option<Vec<u8>>,
}

struct Hinting;

#[async_trait]
impl FlowControlPolicy for Hinting {
    async fn evaluate(&self, _: FlowContext<'_>) -> Result<Hints, PolicyError> {
        Ok(HINTS)
    }
}

/// Ships to a site that hints, changing each message on its way there and back.
async fn ship_through(there: fn(Bytes) -> Bytes, back: fn(Bytes) -> Bytes) -> PeerStatus {
    let silo_a = receiver(|replication| replication.flow_policy(Hinting)).await;
    let a = Site::serve(silo_a, secrets(), listen().await, |it| it);
    let raw = Raw::open(&a.url).await;
    let relay = impostor(move |path, request| {
        let raw = raw.clone();
        async move { raw.call(&path, AS_PEER, there(request.into_inner())).await.map(back) }
    });
    let to_a = peers(secrets(), "a", &relay.await).build().unwrap();
    let b = silo(replication("b").peer("a").transport(to_a)).await;

    fill(&Tree::open(&b, SHARED).unwrap(), 20).await;
    let replicator = Replicator::new(&b).unwrap();
    replicator.sync(SHARED).await.unwrap();
    assert_eq!(entries(&a.remote(SHARED).await, ..).await.len(), 20);
    replicator.status(SHARED).await.unwrap().peers.remove(0)
}

#[tokio::test]
async fn hints_work_once_both_sites_know_them() {
    let peer = ship_through(|push| push, |ack| ack).await;
    assert_eq!((peer.hints, peer.batch_size), (HINTS, 7));
}

/// The same ack is what an older receiver sends, and what an older sender reads of a newer one's.
#[tokio::test]
async fn either_site_can_be_the_one_that_knows_no_hints() {
    let through_the_old_message = |ack: Bytes| {
        let old = AckWithoutHints::decode(ack.clone()).unwrap();
        assert!(old.peers == ["b"] && old.encoded_len() < ack.len());
        old.encode_to_vec().into()
    };
    let peer = ship_through(|push| push, through_the_old_message).await;
    let configured = ReplicationOptions::default().ship_batch_size;
    assert_eq!((peer.hints, peer.batch_size), (Hints::NONE, configured));
}

#[tokio::test]
async fn fields_of_a_later_release_are_ignored_both_ways() {
    let extended = |message: Bytes| [&message, NEWER_FIELD].concat().into();
    assert_eq!(ship_through(extended, extended).await.hints, HINTS);
}

#[tokio::test]
async fn a_payload_of_a_later_format_is_refused_by_its_version() {
    // Field 3 is the ack's refusal, and field 1 the digests.
    for (field, is_push) in [(0x1A, true), (0x0A, false)] {
        let url = impostor(move |_, _| ready(Ok(vec![field, 2, 200, 0].into()))).await;
        let caller = peers(secrets(), "a", &url).build().unwrap();
        let error = match is_push {
            true => caller.push(heartbeat(route(SHARED))).await.unwrap_err(),
            false => caller.digests(route(SHARED), Vec::new()).await.unwrap_err(),
        };
        assert_says(error, "version 200");
    }
    let url = impostor(|_, _| ready(Ok(Bytes::new()))).await;
    let caller = peers(secrets(), "a", &url).build().unwrap();
    let error = caller.metadata(SnapshotRequest::whole(route(SHARED))).await.unwrap_err();
    assert!(matches!(error, ReplicationError::Malformed(_)), "{error:?}");
}
