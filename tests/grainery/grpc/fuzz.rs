//! Real messages, damaged at random, in both directions.

use std::{error::Error, future::ready, sync::Arc};

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use grainery::{
    grpc::{
        Connection, Peers,
        proto::{self, Mutation, call},
    },
    replication::{Push, PushTransport, SnapshotRequest, SnapshotTransport, StreamRequest},
    tree::{ExportId, KeyRange, LogQuery, Tree},
};
use parking_lot::Mutex;
use prost::Message;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tonic::Code;

use super::support::{raw::*, *};

/// Raise it with `GRAINERY_FUZZ_ROUNDS`.
fn rounds() -> u64 {
    std::env::var("GRAINERY_FUZZ_ROUNDS").map_or(60, |rounds| rounds.parse().unwrap())
}

fn damaged(message: &[u8], seed: u64) -> Bytes {
    let (mut random, mut message) = (ChaCha8Rng::seed_from_u64(seed), message.to_vec());
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(0..=message.len());
        let end = message.len().min(at + 1);
        match random.random_range(0..6) {
            0 => message.truncate(at),
            1 => drop(message.drain(at..end)),
            2 => message.extend_from_within(at..),
            3 => message[at..].iter_mut().take(8).for_each(|byte| *byte = 0xFF),
            4 => message[at..end].fill(0),
            _ => message[at..end].fill(random.random()),
        }
    }
    message.into()
}

const CALLS: u64 = 15;

/// Makes each call that has one answer, whatever comes of it.
async fn call_everything(url: &str, caller: &Peers, push: &Push) {
    let range = KeyRange::new("key 00001", "key 00009");
    let snapshot =
        SnapshotRequest { ranges: vec![range.clone()], ..SnapshotRequest::whole(route(SHARED)) };
    _ = caller.push(push.clone()).await;
    let export = caller.metadata(snapshot.clone()).await.map_or(ExportId(1), |it| it.export.id);
    let request = StreamRequest { snapshot, export, cursor: Bytes::new(), chunk_bytes: 1 << 20 };
    _ = async { caller.stream(request).await?.try_next().await }.await;
    _ = caller.digests(route(SHARED), vec![range.clone()]).await;
    _ = caller.release(route(SHARED), ExportId(1)).await;

    let client = Connection::open(url, TOKEN, None).await.unwrap();
    let tree = client.tree("t");
    _ = tree.describe().await;
    _ = async { tree.scan(..).await?.try_collect::<Vec<_>>().await }.await;
    _ = tree.delete_range(range.clone()).await;
    _ = client.status(Some(SHARED)).await;
    _ = async { tree.backup().await?.try_next().await }.await;
    _ = tree.restore(stream::empty()).await;
    _ = tree.reseed("b", true, false).await;
    _ = tree.verify("b").await;
    _ = tree.repair("b", vec![range.into()]).await;
}

struct Recording {
    site: Site,
    push: Push,
    calls: Vec<(String, Bytes, Option<Bytes>)>,
}

async fn record() -> Recording {
    let (site, b) = (Site::alone().await, silo(replication("b")).await);
    let tree = Tree::open(&b, SHARED).unwrap();
    fill(&tree, 2).await;
    let (after, wait) = Default::default();
    let query = LogQuery { after, relay: false, max_records: 9, max_bytes: 9999, wait };
    let batch = tree.replica().read_log(query).await.unwrap();
    let push =
        Push { records: batch.records, count: 2, vector: batch.vector, ..heartbeat(route(SHARED)) };

    let (raw, calls) = (Raw::open(&site.url).await, Arc::new(Mutex::new(Vec::new())));
    let log = calls.clone();
    let url = impostor(move |path, request| {
        let (raw, log, request) = (raw.clone(), log.clone(), request.into_inner());
        async move {
            let answer = raw.call(&path, credentials(&path), request.clone()).await;
            log.lock().push((path, request, answer.clone().ok()));
            answer
        }
    });
    let url = url.await;
    call_everything(&url, &peers(secrets(), "a", &url).build().unwrap(), &push).await;
    let calls = calls.lock().clone();
    assert_eq!(calls.len(), CALLS as usize);
    Recording { site, push, calls }
}

#[tokio::test]
async fn a_server_answers_every_damaged_request() {
    let Recording { site, mut calls, .. } = record().await;
    let (key, ttl_ms) = (Bytes::from("key"), Some(u64::MAX));
    let write = |tree: &str, mutations, atomic| {
        call::Request::Write(proto::WriteRequest { tree: tree.into(), mutations, atomic })
    };
    let lasting = Mutation::put("key", "value").ttl(std::time::Duration::MAX);
    for request in [
        write("t", vec![lasting, Mutation::delete("gone")], true),
        write("sets", vec![Mutation::add("s", "x"), Mutation::remove("s", "y")], false),
        call::Request::Put(proto::PutRequest {
            tree: "t".into(),
            key: key.clone(),
            value: "v".into(),
            ttl_ms,
        }),
        call::Request::Increment(proto::IncrementRequest {
            tree: "counters".into(),
            key,
            by: i64::MIN,
            ttl_ms,
        }),
    ] {
        let call = proto::Call { id: 1, request: Some(request) };
        calls.push(("/grainery.v1.Trees/Exchange".into(), call.encode_to_vec().into(), None));
    }
    let (raw, mut accepted) = (Raw::open(&site.url).await, 0);
    for seed in 0..rounds() {
        for (path, request, _) in &calls {
            match raw.call(path, credentials(path), damaged(request, seed)).await {
                Ok(_) => accepted += 1,
                Err(status) => {
                    // A handler that panics resets its stream, and a grain that does says so.
                    let crashed = status.source().is_some() || status.message().contains("panic");
                    assert!(
                        !crashed && status.code() != Code::Unknown,
                        "seed {seed}, {path}: {status:?}"
                    );
                }
            }
        }
    }
    assert!(accepted > rounds(), "the damage leaves too little to reach the handlers");
    site.remote(SHARED).await.put("key", "value").await.unwrap();
    assert_eq!(entries(&site.remote(SHARED).await, ..).await.len(), 3);
}

#[tokio::test]
async fn a_caller_survives_every_damaged_answer() {
    let Recording { push, calls, .. } = record().await;
    let answered = Arc::new(Mutex::new(0));
    let seeds = answered.clone();
    let url = impostor(move |path, _| {
        let mut seed = seeds.lock();
        *seed += 1;
        let answer = calls.iter().find(|call| call.0 == path).and_then(|call| call.2.clone());
        ready(Ok(damaged(&answer.unwrap_or_default(), *seed)))
    });
    let url = url.await;
    let caller = peers(secrets(), "a", &url).build().unwrap();
    for _ in 0..rounds() {
        call_everything(&url, &caller, &push).await;
    }
    assert_eq!(*answered.lock(), CALLS * rounds());
}
