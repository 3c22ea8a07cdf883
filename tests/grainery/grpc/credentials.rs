use std::collections::BTreeSet;

use futures::TryStreamExt;
use grainery::{
    grpc::{Connection, Keyring, Keyrings, PeerAuthentication, Peers, Secrets},
    replication::{
        PushTransport, ReplicationError, Replicator, Route, SnapshotRequest, SnapshotTransport,
        StreamRequest,
    },
    tree::ExportId,
};
use tonic::Code;

use super::support::{raw::*, *};

fn ring(secret: &str, accepted: &[&str]) -> Keyring {
    Keyring {
        secret: Some(secret.into()),
        accepted: accepted.iter().map(|&it| it.into()).collect(),
    }
}

fn presenting(secret: &str, site: &Site) -> Peers {
    let secrets = Secrets::new(Keyrings { replication: Keyring::new(secret), ..keyrings() });
    peers(secrets.unwrap(), "a", &site.url).build().unwrap()
}

/// The errors of all five calls that a peer can make.
async fn refusals(peers: &Peers, route: Route) -> Vec<ReplicationError> {
    let snapshot = SnapshotRequest::whole(route.clone());
    let (export, cursor) = (ExportId(1), Default::default());
    let stream = StreamRequest { snapshot: snapshot.clone(), export, cursor, chunk_bytes: 1024 };
    vec![
        peers.push(heartbeat(route.clone())).await.unwrap_err(),
        peers.metadata(snapshot).await.unwrap_err(),
        async { peers.stream(stream).await?.try_next().await }.await.unwrap_err(),
        peers.release(route.clone(), export).await.unwrap_err(),
        peers.digests(route, Vec::new()).await.unwrap_err(),
    ]
}

#[tokio::test]
async fn every_rpc_of_every_shape_refuses_a_wrong_or_missing_credential() {
    let site = Site::alone().await;
    let raw = Raw::open(&site.url).await;
    let mut rpcs = raw.rpcs().await;
    let path = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo".into();
    rpcs.push(Rpc { path, shape: (true, true) });
    assert_eq!(rpcs.iter().map(|rpc| rpc.shape).collect::<BTreeSet<_>>().len(), 4);
    assert_eq!(rpcs.len(), 27, "{rpcs:#?}");

    let origin = (ORIGIN_HEADER, "b");
    let wrong: [Headers; 14] = [
        &[],
        &[origin],
        &[(AUTHORIZATION, "")],
        &[(AUTHORIZATION, "Bearer ")],
        &[(AUTHORIZATION, TOKEN)],
        &[(AUTHORIZATION, "Basic the-client-token")],
        &[(AUTHORIZATION, "Bearer the-client-toke")],
        &[(AUTHORIZATION, "Bearer the-client-token2")],
        &[(AUTHORIZATION, "Bearer the-replication-secret"), origin],
        &[(SECRET_HEADER, SECRET)],
        &[(SECRET_HEADER, ""), origin],
        &[(SECRET_HEADER, "the-replication-secre"), origin],
        &[(SECRET_HEADER, "THE-REPLICATION-SECRET"), origin],
        &[(SECRET_HEADER, TOKEN), origin],
    ];
    for Rpc { path, .. } in &rpcs {
        let other_side = if is_for_peers(path) { AS_CLIENT } else { AS_PEER };
        for headers in wrong.into_iter().chain([other_side]) {
            let refusal = raw.call(path, headers, "").await.unwrap_err();
            assert_eq!(refusal.code(), Code::Unauthenticated, "{path} with {headers:?}");
        }
        let code = raw.call(path, credentials(path), "").await.err().map(|status| status.code());
        assert!(matches!(code, None | Some(Code::InvalidArgument)), "{path} gave {code:?}");
    }
}

#[tokio::test]
async fn a_site_without_secrets_admits_nobody() {
    let nothing = Secrets::new(Keyrings::default()).unwrap();
    let site = Site::serve(receiver(|it| it).await, nothing, listen().await, |it| it);
    let raw = Raw::open(&site.url).await;
    let blank: Headers = &[(AUTHORIZATION, "Bearer "), (SECRET_HEADER, ""), (ORIGIN_HEADER, "b")];
    for path in [PUSH, "/grainery.v1.Admin/Status"] {
        for headers in [&[], blank, credentials(path)] {
            assert_eq!(
                raw.call(path, headers, "").await.unwrap_err().code(),
                Code::Unauthenticated
            );
        }
    }
}

#[tokio::test]
async fn a_withdrawn_token_stops_working_on_a_connection_that_is_open() {
    let site = Site::alone().await;
    let old = site.remote("t").await;
    let new = Connection::open(&site.url, "next", None).await.unwrap().tree("t");
    old.put("key", "first").await.unwrap();
    assert_eq!(failure(new.get("key").await).0, Code::Unauthenticated);

    site.secrets.replace(Keyrings { clients: ring("next", &[TOKEN]), ..keyrings() }).unwrap();
    old.put("key", "second").await.unwrap();
    assert_eq!(new.get("key").await, Ok(value("second")));

    site.secrets.replace(Keyrings { clients: ring("next", &[]), ..keyrings() }).unwrap();
    assert_eq!(failure(old.put("key", "third").await).0, Code::Unauthenticated);
    assert_eq!(new.get("key").await, Ok(value("second")));
}

#[tokio::test]
async fn sites_change_their_secret_one_at_a_time_and_no_call_is_refused() {
    let sites = Site::pair().await;
    for step in [ring(SECRET, &["next"]), ring("next", &[SECRET]), ring("next", &[])] {
        for rotated in &sites {
            rotated.secrets.replace(Keyrings { replication: step.clone(), ..keyrings() }).unwrap();
            for site in &sites {
                site.tree(SHARED).put("key", "value").await.unwrap();
                Replicator::new(&site.silo).unwrap().sync(SHARED).await.unwrap();
            }
        }
    }
    let refused = || sites.iter().any(|site| site.silo.metrics().encode().contains("\"refused\""));
    assert!(!refused());
    for error in refusals(&presenting(SECRET, &sites[0]), route(SHARED)).await {
        assert!(matches!(error, ReplicationError::Unauthenticated(_)), "{error:?}");
    }
    assert!(refused());
}

async fn site_with_a_secret_for_each_peer(authentication: PeerAuthentication) -> Site {
    let site = Site::tuned(|services| services.peer_authentication(authentication)).await;
    let peers = [("b".into(), Keyring::new("for b")), ("c".into(), Keyring::new("for c"))].into();
    site.secrets.replace(Keyrings { peers, ..keyrings() }).unwrap();
    site
}

#[tokio::test]
async fn one_site_cannot_pass_for_another() {
    let site = site_with_a_secret_for_each_peer(PeerAuthentication::default()).await;
    presenting("for b", &site).push(heartbeat(route(SHARED))).await.unwrap();
    for secret in ["for c", SECRET] {
        for error in refusals(&presenting(secret, &site), route(SHARED)).await {
            assert!(matches!(error, ReplicationError::Unauthenticated(_)), "{error:?}");
        }
    }

    let of_c = Secrets::new(Keyrings { replication: Keyring::new("for c"), ..keyrings() });
    let truthful_header = peers(of_c.unwrap(), "a", &site.url).origin("c").build().unwrap();
    for error in refusals(&truthful_header, route(SHARED)).await {
        assert_says(error, "site `c` cannot speak for site `b`");
    }
}

#[tokio::test]
async fn one_switch_loosens_the_check_for_pushes_and_snapshots_alike() {
    for (authentication, admitted) in
        [(PeerAuthentication::AnySecret, "for c"), (PeerAuthentication::Off, "anything")]
    {
        let site = site_with_a_secret_for_each_peer(authentication).await;
        let caller = presenting(admitted, &site);
        caller.push(heartbeat(route(SHARED))).await.unwrap();
        caller.metadata(SnapshotRequest::whole(route(SHARED))).await.unwrap();
        let stranger = Connection::open(&site.url, admitted, None).await.unwrap();
        assert_eq!(failure(stranger.status(None).await).0, Code::Unauthenticated);
    }
    let site = site_with_a_secret_for_each_peer(PeerAuthentication::AnySecret).await;
    for error in refusals(&presenting("anything", &site), route(SHARED)).await {
        assert!(matches!(error, ReplicationError::Unauthenticated(_)), "{error:?}");
    }
}

#[tokio::test]
async fn a_peer_reaches_only_replicated_trees() {
    let site = Site::alone().await;
    for tree in ["local", "sys-users"] {
        site.tree(tree).put("key", "private").await.unwrap();
        let expected = ReplicationError::NotEnrolled { site: "a".into(), tree: tree.into() };
        assert_eq!(refusals(&site.caller(), route(tree)).await, vec![expected; 5]);
    }
}

#[tokio::test]
async fn a_site_that_is_called_in_its_own_name_reports_a_duplicate() {
    let site = Site::alone().await;
    let caller = peers(secrets(), "b", &site.url).build().unwrap();
    let errors = refusals(&caller, Route::new(SHARED, "a", "b")).await;
    assert_eq!(errors, vec![ReplicationError::DuplicateSite("a".into()); 5]);
}

#[test]
fn unusable_secrets_are_refused() {
    for bad in ["", " padded", "two\nlines", "naïve"] {
        let error = Secrets::new(Keyrings { clients: ring(TOKEN, &[bad]), ..keyrings() });
        assert_says(error.unwrap_err(), "printable ASCII");
    }
    let shared = Keyrings { clients: ring(TOKEN, &[SECRET]), ..keyrings() };
    assert_says(secrets().replace(shared).unwrap_err(), "also a replication secret");
}

#[tokio::test]
async fn secrets_are_never_printed() {
    let site = Site::alone().await;
    let stranger = Connection::open(&site.url, "a-guess", None).await.unwrap();
    let printed = format!(
        "{:?} {:?} {:?} {:?} {:?} {:?}",
        site.secrets,
        site.caller(),
        site.remote("t").await,
        stranger.status(None).await,
        refusals(&presenting("a-guess", &site), route(SHARED)).await,
        Connection::open("https://me:a-guess@127.0.0.1:1", TOKEN, None).await,
    );
    for secret in [TOKEN, SECRET, "a-guess"] {
        assert!(!printed.contains(secret), "{printed}");
    }
}
