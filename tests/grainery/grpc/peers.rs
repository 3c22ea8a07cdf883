use std::{collections::BTreeSet, future::ready, sync::Arc, time::Duration};

use grainery::{
    Client,
    grpc::{Keyring, Keyrings, Peers},
    replication::{
        Phase, PushTransport, ReplicationError, Replicator, SnapshotRequest, SnapshotTransport,
        contract,
    },
    tree::Tree,
};
use parking_lot::Mutex;
use tonic::{Code, Status};

use super::support::{raw::impostor, *};

async fn transport_to(server: Client) -> Peers {
    let (listener, url) = listen().await;
    tokio::spawn(plaintext(&server, secrets()).serve(listener, None).unwrap());
    peers(secrets(), contract::SERVER, &url).build().unwrap()
}

#[tokio::test]
async fn pushes_keep_the_transport_contract() {
    contract::check_push_transport(transport_to).await.unwrap();
}

#[tokio::test]
async fn snapshots_keep_the_transport_contract() {
    contract::check_snapshot_transport(transport_to).await.unwrap();
}

#[tokio::test]
async fn a_site_that_serves_nothing_is_seeded_by_one_that_lists_no_peers() {
    let source = Site::serve(silo(replication("a")).await, secrets(), listen().await, |it| it);
    fill(&source.tree(SHARED), 3000).await;
    let b = silo(replication("b").peer("a").transport(source.caller())).await;

    let replicator = Replicator::new(&b).unwrap();
    replicator.bootstrap(SHARED, "a").await.unwrap();
    assert_eq!(replicator.wait_for_bootstrap(SHARED).await.unwrap().phase, Phase::LiveIncremental);
    let last = Tree::open(&b, SHARED).unwrap().get("key 02999").await.unwrap();
    assert_eq!(last.unwrap(), vec![2999_u32 as u8; 100]);
}

#[tokio::test]
async fn a_wrong_secret_shows_in_the_status_until_it_is_mended() {
    let [a, b] = Site::pair().await;
    b.secrets.replace(Keyrings { replication: Keyring::new("another"), ..keyrings() }).unwrap();
    a.tree(SHARED).put("key", "value").await.unwrap();
    let (client, replicator) = (a.connect().await, Replicator::new(&a.silo).unwrap());
    hurried(replicator.sync(SHARED)).await.unwrap_err();
    let status = client.status(Some(SHARED)).await.unwrap().trees.remove(0);
    assert_says(status.peers[0].problem.as_ref().unwrap(), "refused this site's secret");
    assert_eq!((status.peers[0].lag, status.converged), (1, false));

    b.secrets.replace(keyrings()).unwrap();
    hurried(replicator.sync(SHARED)).await.unwrap();
    assert_eq!(b.remote(SHARED).await.get("key").await, Ok(value("value")));
}

#[tokio::test]
async fn pushes_and_snapshots_have_a_connection_each_and_share_their_settings() {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let record = seen.clone();
    let url = impostor(move |path, request| {
        let agent = request.metadata().get("user-agent").unwrap().to_str().unwrap();
        assert!(agent.starts_with("hooked for a"), "{agent}");
        record.lock().insert((request.remote_addr().unwrap(), path.ends_with("Push")));
        ready(Err(Status::unimplemented("")))
    });
    let caller = peers(secrets(), "a", &url.await)
        .configure(|site, endpoint| endpoint.user_agent(format!("hooked for {site}")).unwrap())
        .build()
        .unwrap();
    for _ in 0..3 {
        caller.push(heartbeat(route(SHARED))).await.unwrap_err();
        caller.metadata(SnapshotRequest::whole(route(SHARED))).await.unwrap_err();
        caller.digests(route(SHARED), Vec::new()).await.unwrap_err();
    }
    let seen = Vec::from_iter(seen.lock().clone());
    assert!(seen.len() == 2 && seen[0].0 != seen[1].0, "{seen:?}");
}

#[tokio::test]
async fn only_passing_faults_are_transient() {
    let passing = [Code::Unavailable, Code::DeadlineExceeded, Code::Aborted, Code::Cancelled];
    for code in (1..=16).map(Code::from_i32) {
        let url = impostor(move |_, _| ready(Err(Status::new(code, "no")))).await;
        let caller = peers(secrets(), "a", &url).build().unwrap();
        let error = caller.metadata(SnapshotRequest::whole(route(SHARED))).await.unwrap_err();
        assert_eq!(error.is_transient(), passing.contains(&code), "{code:?} became {error:?}");
    }
}

#[tokio::test]
async fn a_peer_that_has_stopped_or_fallen_silent_is_unavailable() {
    let site = Site::alone().await;
    let caller = site.caller();
    caller.push(heartbeat(route(SHARED))).await.unwrap();
    site.silo.kill();
    tokio::time::timeout(Duration::from_secs(60), site.server).await.unwrap().unwrap().unwrap();
    let error = caller.push(heartbeat(route(SHARED))).await.unwrap_err();
    assert!(matches!(error, ReplicationError::Unavailable(_)), "{error:?}");

    let (_never_accepts, url) = listen().await;
    let caller = peers(secrets(), "a", &url).build().unwrap();
    let error = hurried(caller.push(heartbeat(route(SHARED)))).await.unwrap_err();
    assert!(matches!(error, ReplicationError::Unavailable(_)), "{error:?}");
}
