pub mod raw;

use std::{fmt::Debug, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{TryStreamExt, poll};
use grainery::{
    Client, Silo,
    grpc::{
        ClientError, Connection, Keyring, Keyrings, Peers, PeersBuilder, RemoteTree, Secrets,
        Services,
    },
    replication::{Push, Replication, ReplicationBuilder, Route},
    storage::Memory,
    tree::{Entry, KeyRange, Mode, Tree, TreeOptions, Trees, Value},
};
use tokio::{net::TcpListener, task::JoinHandle, time};
use tonic::Code;

pub const TOKEN: &str = "the-client-token";
pub const SECRET: &str = "the-replication-secret";
/// Every site replicates it. `sets` and `counters` are local.
pub const SHARED: &str = "shared";

pub fn keyrings() -> Keyrings {
    Keyrings {
        clients: Keyring::new(TOKEN),
        replication: Keyring::new(SECRET),
        ..Keyrings::default()
    }
}

pub fn secrets() -> Secrets {
    Secrets::new(keyrings()).unwrap()
}

/// Reaches one site in plaintext.
pub fn peers(secrets: Secrets, site: &str, url: &str) -> PeersBuilder {
    Peers::builder(secrets).peer(site, url).allow_plaintext(true)
}

pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

pub fn replication(site: &str) -> ReplicationBuilder {
    let trees = Trees::new(site)
        .tree("sets", TreeOptions::new(Mode::OrSet))
        .tree("counters", TreeOptions::new(Mode::PnCounter));
    Replication::builder(trees).enrol(SHARED)
}

pub async fn silo(replication: ReplicationBuilder) -> Silo {
    let silo = Silo::builder().storage(Arc::new(Memory::default()));
    replication.build().unwrap().install(silo).start().await.unwrap()
}

/// Site `a`, which takes pushes from `b` and reaches nobody itself.
pub async fn receiver(change: impl FnOnce(ReplicationBuilder) -> ReplicationBuilder) -> Silo {
    let nobody = Peers::builder(secrets()).build().unwrap();
    silo(change(replication("a").peer("b").transport(nobody))).await
}

pub fn plaintext(node: &Client, secrets: Secrets) -> Services {
    Services::new(node, secrets).unwrap().allow_plaintext(true)
}

pub struct Site {
    pub silo: Silo,
    pub secrets: Secrets,
    pub services: Services,
    pub url: String,
    pub server: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Site {
    pub async fn alone() -> Self {
        Self::tuned(|services| services).await
    }

    pub async fn tuned(change: impl FnOnce(Services) -> Services) -> Self {
        Self::serve(receiver(|it| it).await, secrets(), listen().await, change)
    }

    /// Sites `a` and `b`, each the other's peer.
    pub async fn pair() -> [Self; 2] {
        let (at_a, at_b) = (listen().await, listen().await);
        let (url_a, url_b) = (at_a.1.clone(), at_b.1.clone());
        [Self::linked("a", at_a, "b", &url_b).await, Self::linked("b", at_b, "a", &url_a).await]
    }

    pub async fn linked(name: &str, at: (TcpListener, String), peer: &str, url: &str) -> Self {
        let secrets = secrets();
        let transport = peers(secrets.clone(), peer, url).build().unwrap();
        let silo = silo(replication(name).peer(peer).transport(transport)).await;
        Self::serve(silo, secrets, at, |services| services)
    }

    pub fn serve(
        silo: Silo,
        secrets: Secrets,
        (listener, url): (TcpListener, String),
        change: impl FnOnce(Services) -> Services,
    ) -> Self {
        let services = change(plaintext(&silo, secrets.clone()));
        let server = tokio::spawn(services.serve(listener, None).unwrap());
        Self { silo, secrets, services, url, server }
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(&self.url, TOKEN, None).await.unwrap()
    }

    pub async fn remote(&self, tree: &str) -> RemoteTree {
        self.connect().await.tree(tree)
    }

    pub fn tree(&self, name: &str) -> Tree {
        Tree::open(&self.silo, name).unwrap()
    }

    /// A transport with which another site calls this one as `a`.
    pub fn caller(&self) -> Peers {
        peers(secrets(), "a", &self.url).build().unwrap()
    }
}

pub fn route(tree: &str) -> Route {
    Route::new(tree, "b", "a")
}

pub fn heartbeat(route: Route) -> Push {
    Push {
        route,
        identity: 1,
        mode: Mode::Lww,
        records: Bytes::new(),
        count: 0,
        vector: Default::default(),
        floor: Default::default(),
        relaying: false,
        greeting: false,
    }
}

pub fn value(bytes: impl Into<Bytes>) -> Option<Value> {
    Some(Value::Bytes(bytes.into()))
}

pub async fn entries(tree: &RemoteTree, range: impl Into<KeyRange>) -> Vec<Entry> {
    tree.scan(range).await.unwrap().try_collect().await.unwrap()
}

pub async fn fill(tree: &Tree, keys: u32) {
    tree.put_many((0..keys).map(|n| (format!("key {n:05}"), [n as u8; 100]))).await.unwrap();
}

#[track_caller]
pub fn failure<T: Debug>(result: Result<T, ClientError>) -> (Code, String) {
    match result {
        Err(ClientError::Failed { code, message }) => (code, message),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[track_caller]
pub fn assert_says(error: impl ToString, words: &str) {
    let text = error.to_string();
    assert!(text.contains(words), "{text:?} should say {words:?}");
}

/// Runs with the clock racing ahead in small steps. Left to itself, a paused clock would jump past
/// every timeout while bytes are still in a socket.
pub async fn hurried<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    time::pause();
    for _ in 0..100_000 {
        if let std::task::Poll::Ready(result) = poll!(&mut work) {
            time::resume();
            return result;
        }
        time::advance(Duration::from_millis(10)).await;
    }
    panic!("the work did not end");
}
