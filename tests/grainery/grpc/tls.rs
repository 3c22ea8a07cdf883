use grainery::{
    Silo,
    grpc::{ClientError, Connection, Peers, Services},
    replication::{PushTransport, Replicator},
    tree::Tree,
};
use tokio::net::TcpListener;
use tonic::{
    Code,
    transport::{Identity, Server, server::TcpIncoming},
};

use super::support::{raw::*, *};
use crate::providers::support::certificates::Authority;

fn serve(silo: &Silo, listener: TcpListener, (certificate, key): (String, String)) {
    let identity = Identity::from_pem(certificate, key);
    tokio::spawn(Services::new(silo, secrets()).unwrap().serve(listener, Some(identity)).unwrap());
}

fn https(url: &str) -> String {
    url.replace("http:", "https:")
}

#[tokio::test]
async fn sites_and_clients_talk_over_tls() {
    let (authority, a, (listener, url)) =
        (Authority::new(), receiver(|it| it).await, listen().await);
    serve(&a, listener, authority.issue("127.0.0.1"));
    let to_a = Peers::builder(secrets()).peer("a", https(&url)).trust(authority.pem());
    let b = silo(replication("b").peer("a").transport(to_a.build().unwrap())).await;

    Tree::open(&b, SHARED).unwrap().put("key", "from b").await.unwrap();
    Replicator::new(&b).unwrap().sync(SHARED).await.unwrap();
    let client = Connection::open(&https(&url), TOKEN, Some(authority.pem().as_bytes())).await;
    assert_eq!(client.unwrap().tree(SHARED).get("key").await, Ok(value("from b")));
}

#[tokio::test]
async fn plaintext_has_to_be_chosen() {
    let (silo, (listener, url)) = (receiver(|it| it).await, listen().await);
    let to_a = Peers::builder(secrets()).peer("a", &url).build();
    assert_says(to_a.unwrap_err(), "allow_plaintext");

    let services = Services::new(&silo, secrets()).unwrap();
    assert_says(services.serve(listen().await.0, None).err().unwrap(), "allow_plaintext");

    let own_server = Server::builder().add_routes(services.routes());
    tokio::spawn(own_server.serve_with_incoming(TcpIncoming::from(listener)));
    let raw = Raw::open(&url).await;
    for path in [PUSH, "/grainery.v1.Admin/Status"] {
        let refusal = raw.call(path, credentials(path), "").await.unwrap_err();
        assert_eq!(refusal.code(), Code::FailedPrecondition);
        assert_says(refusal.message(), "requires TLS");
    }
}

#[tokio::test]
async fn a_certificate_must_be_trusted_and_name_the_host() {
    let (trusted, silo) = (Authority::new(), receiver(|it| it).await);
    for identity in [Authority::new().issue("127.0.0.1"), trusted.issue("elsewhere.example")] {
        let (listener, url) = listen().await;
        serve(&silo, listener, identity);
        let error = Connection::open(&https(&url), TOKEN, Some(trusted.pem().as_bytes())).await;
        let error = error.unwrap_err();
        assert!(matches!(error, ClientError::Unreachable(_)), "{error:?}");
        assert_says(error, "certificate");

        let to_a = Peers::builder(secrets()).peer("a", https(&url)).trust(trusted.pem());
        let error = to_a.build().unwrap().push(heartbeat(route(SHARED))).await.unwrap_err();
        assert_says(error, "certificate");
    }
}

#[tokio::test]
async fn the_wrong_scheme_is_named_as_the_cause() {
    let (authority, site, (listener, url)) =
        (Authority::new(), Site::alone().await, listen().await);
    let pem = authority.pem();
    serve(&site.silo, listener, authority.issue("127.0.0.1"));
    for (url, advice) in [(url, "https://"), (https(&site.url), "http://")] {
        let call =
            async { Connection::open(&url, TOKEN, Some(pem.as_bytes())).await?.status(None).await };
        assert_says(call.await.unwrap_err(), advice);
        let to_a = peers(secrets(), "a", &url).trust(pem.clone()).build().unwrap();
        assert_says(to_a.push(heartbeat(route(SHARED))).await.unwrap_err(), advice);
    }
}

#[tokio::test]
async fn bad_addresses_and_certificates_are_refused_before_any_call() {
    for url in
        ["", "127.0.0.1:1", "grpc://127.0.0.1:1", "http://127.0.0.1:1/x", "http://127.0.0.1:99999"]
    {
        assert_says(peers(secrets(), "a", url).build().unwrap_err(), "is not an address");
    }
    let to_a = Peers::builder(secrets()).peer("a", "https://127.0.0.1:1").trust("not PEM");
    assert_says(to_a.build().unwrap_err(), "not a PEM certificate");

    let (authority, site) = (Authority::new(), Site::alone().await);
    let mismatched = Identity::from_pem(authority.issue("a").0, authority.issue("a").1);
    let error = site.services.serve(listen().await.0, Some(mismatched)).err().unwrap();
    assert_says(error, "the certificate and key cannot be used");
}
