//! What a child process runs: a silo with a user's grain and replicated trees.

use std::{net::SocketAddr, num::NonZeroU64, path::PathBuf, process, sync::Arc, time::Duration};

use grainery::{
    Client, Grain, Persistent, Result, Silo, SiloBuilder,
    grpc::{Keyring, Keyrings, Peers, Secrets, Services},
    postgres::Postgres,
    replication::{Phase, Replication, Replicator},
    storage::Sled,
    tcp::{Security, Tcp, Tls},
    tree::{Mode, Tree, TreeOptions, Trees},
};
use serde::{Deserialize, Serialize};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep},
};

use super::{SECRET, child, free_address};

pub const TOKEN: &str = "a token for tests only";
pub const RECORDS: &str = "records";
pub const COUNTERS: &str = "counters";
pub const SETS: &str = "sets";

#[derive(Grain)]
#[grain(name = "ledger", key = u64)]
pub struct Ledger {
    entries: Persistent<u64>,
}

#[grainery::methods]
impl Ledger {
    /// Returns how many entries there were before.
    pub async fn record(&mut self) -> Result<u64> {
        self.entries.update(|entries| std::mem::replace(entries, *entries + 1)).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub site: String,
    pub address: SocketAddr,
    peer: (String, SocketAddr),
    /// Shrinks logs to this, and other limits and periods too, so that a light load reaches them.
    pub log_bytes: Option<u64>,
    /// Checkpoints often, and says each [`Moment`] as it begins.
    pub narrate: bool,
    pub snapshot_bytes_per_second: Option<NonZeroU64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Home {
    Directory(PathBuf),
    Cluster { url: String, authority: String, identity: (String, String) },
}

/// What a site is doing with its records, besides taking writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Moment {
    Writes,
    Checkpoint,
    Drain,
    Merge,
}

impl Plan {
    /// Two sites that are each other's peer, with default settings.
    pub fn pair() -> [Self; 2] {
        let [a, b] = ["a", "b"].map(|site| (site.to_owned(), free_address()));
        [(a.clone(), b.clone()), (b, a)].map(|((site, address), peer)| Self {
            site,
            address,
            peer,
            log_bytes: None,
            narrate: false,
            snapshot_bytes_per_second: None,
        })
    }

    /// A silo's builder, or with `listen` off, a client's.
    pub async fn builder(&self, home: &Home, listen: bool) -> SiloBuilder {
        let builder = self.replication().install(Silo::builder().grain::<Ledger>());
        match home {
            Home::Directory(path) => builder.storage(Arc::new(Sled::open(path).unwrap())),
            Home::Cluster { url, authority, identity: (certificate, key) } => {
                let tls = Tls::trusting(authority.as_bytes()).unwrap();
                let tls = tls.identity(certificate.as_bytes(), key.as_bytes()).unwrap();
                let tcp = Tcp::new(SECRET, Security::Tls(tls));
                let tcp = if listen { tcp.listen("127.0.0.1:0".parse().unwrap()) } else { tcp };
                let storage = Postgres::connect(url, &self.site).await.unwrap();
                builder.storage(Arc::new(storage)).transport(Arc::new(tcp))
            }
        }
    }

    /// Answers clients and the peer at the site's address. Returns what drains the server.
    pub async fn serve(&self, node: &Client) -> impl AsyncFnOnce() + use<> {
        let services = Services::new(node, secrets()).unwrap().allow_plaintext(true);
        let server = services.serve(TcpListener::bind(self.address).await.unwrap(), None).unwrap();
        let server = tokio::spawn(server);
        async move || {
            services.drain();
            server.await.unwrap().unwrap();
        }
    }

    fn replication(&self) -> Replication {
        let modes = [(RECORDS, Mode::Lww), (COUNTERS, Mode::PnCounter), (SETS, Mode::OrSet)];
        let trees = modes.into_iter().fold(Trees::new(&self.site), |trees, (name, mode)| {
            let mut options = TreeOptions::new(mode);
            if let Some(log_bytes) = self.log_bytes {
                options.checkpoint_bytes = 2 << 20;
                options.wal_max_bytes = log_bytes;
                options.decision_retention = Duration::from_secs(60);
            }
            trees.tree(name, options)
        });
        let (peer, address) = &self.peer;
        let peers = Peers::builder(secrets()).peer(peer, format!("http://{address}"));
        let builder = Replication::builder(trees)
            .peer(peer)
            .transport(peers.allow_plaintext(true).build().unwrap())
            .options(|options| {
                options.bootstrap_bytes_per_second = self.snapshot_bytes_per_second;
                if self.log_bytes.is_some() {
                    options.snapshot_chunk_bytes = 128 << 10;
                    options.ship_backoff_max = Duration::from_millis(500);
                    options.reap_interval = Duration::from_secs(5);
                }
            });
        modes.into_iter().fold(builder, |builder, (name, _)| builder.enrol(name)).build().unwrap()
    }
}

fn secrets() -> Secrets {
    let (clients, replication) = (Keyring::new(TOKEN), Keyring::new(SECRET));
    Secrets::new(Keyrings { clients, replication, ..Keyrings::default() }).unwrap()
}

/// In a child, runs a silo and exits when it ends.
pub async fn serve_if_child() {
    let Some(part) = child::part() else { return };
    tracing_subscriber::fmt()
        .with_env_filter(tracing_subscriber::EnvFilter::from_default_env())
        .with_writer(std::io::stderr)
        .init();
    let (plan, home): (Plan, Home) = serde_json::from_str(&part).unwrap();
    let mut terminate = signal(SignalKind::terminate()).unwrap();
    let silo = plan.builder(&home, true).await.start().await.unwrap();
    let drain = match home {
        Home::Directory(_) => Some(plan.serve(&silo).await),
        Home::Cluster { .. } => None,
    };
    child::say(silo.id());
    if plan.narrate {
        silo.spawn(narrate(silo.client()));
    }
    tokio::select! {
        biased;
        _ = terminate.recv() => {
            if let Some(drain) = drain {
                drain().await;
            }
            silo.stop().await;
        }
        _ = silo.ended() => {}
    }
    child::say(format_args!("{:?}", silo.ended().await));
    process::exit(0);
}

async fn narrate(node: Client) {
    let (tree, replicator) = (Tree::open(&node, RECORDS).unwrap(), Replicator::new(&node).unwrap());
    let (mut last, mut since) = (None, Instant::now());
    loop {
        let moment = match replicator.phase(RECORDS).await {
            Ok(Phase::ApplyingSnapshot) => Moment::Drain,
            Ok(Phase::IncrementalHandoff) => Moment::Merge,
            _ if last == Some(Moment::Writes) && since.elapsed().as_millis() > 300 => {
                Moment::Checkpoint
            }
            _ => Moment::Writes,
        };
        if last.replace(moment) != Some(moment) {
            child::say(serde_json::to_string(&moment).unwrap());
            since = Instant::now();
        }
        match moment {
            Moment::Checkpoint => _ = tree.checkpoint().await,
            _ => sleep(Duration::from_millis(1)).await,
        }
    }
}
