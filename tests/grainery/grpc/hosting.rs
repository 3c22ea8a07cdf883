use futures::TryStreamExt;
use grainery::{grpc::Connection, replication::PushTransport};
use tonic::{
    Code, Request,
    service::Routes,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::support::{raw::*, *};

async fn health(url: &str) -> HealthClient<Channel> {
    HealthClient::new(Channel::from_shared(url.to_owned()).unwrap().connect().await.unwrap())
}

fn about(service: &str) -> Request<HealthCheckRequest> {
    let mut request = Request::new(HealthCheckRequest { service: service.into() });
    request.metadata_mut().insert(AUTHORIZATION, AS_CLIENT[0].1.parse().unwrap());
    request
}

async fn own_server(routes: Routes) -> String {
    let (listener, url) = listen().await;
    tokio::spawn(
        Server::builder().add_routes(routes).serve_with_incoming(TcpIncoming::from(listener)),
    );
    url
}

#[tokio::test]
async fn an_application_mounts_the_services_beside_its_own_and_on_separate_ports() {
    let silo = receiver(|it| it).await;
    let services = plaintext(&silo, secrets());
    let (_reporter, unguarded) = tonic_health::server::health_reporter();
    let for_clients = own_server(services.add_client_services(Routes::new(unguarded))).await;
    let for_peers = own_server(services.add_peer_services(Routes::default())).await;

    let own = health(&for_clients).await.check(HealthCheckRequest::default()).await;
    assert_eq!(own.unwrap().into_inner().status(), ServingStatus::Serving);
    let put =
        async |url, token| Connection::open(url, token, None).await?.tree("t").put("k", "v").await;
    assert_eq!(put(&for_clients, TOKEN).await, Ok(()));
    assert_eq!(failure(put(&for_clients, "wrong").await).0, Code::Unauthenticated);
    assert_eq!(failure(put(&for_peers, TOKEN).await).0, Code::Unimplemented);

    let push = async |url| {
        peers(secrets(), "a", url).build().unwrap().push(heartbeat(route(SHARED))).await
    };
    push(&for_peers).await.unwrap();
    push(&for_clients).await.unwrap_err();
}

#[tokio::test]
async fn draining_tells_health_watchers_and_lets_the_server_end() {
    let site = Site::alone().await;
    let (mut health, tree) = (health(&site.url).await, site.remote("t").await);
    for service in ["", "grainery.v1.Trees", "orleans.lattice.replication.LatticeRemoteSnapshot"] {
        let answer = health.check(about(service)).await.unwrap().into_inner();
        assert_eq!(answer.status(), ServingStatus::Serving);
    }
    assert_eq!(health.check(about("another")).await.unwrap_err().code(), Code::NotFound);
    let watch = health.watch(about("")).await.unwrap().into_inner();
    tree.put("key", "holds a stream open").await.unwrap();

    site.services.drain();
    let seen: Vec<_> = watch.map_ok(|answer| answer.status()).try_collect().await.unwrap();
    assert_eq!(seen, [ServingStatus::Serving, ServingStatus::NotServing]);
    site.server.await.unwrap().unwrap();
}
