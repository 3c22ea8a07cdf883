//! `grainery serve` in a process of its own, called over gRPC.

use std::{fs, process::Command, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, TryStreamExt, future::ready};
use grainery::{
    grpc::{
        Connection, RemoteTree,
        proto::{Mutation, PutRequest, trees_client::TreesClient},
    },
    tree::KeyRange,
};
use rcgen::CertifiedKey;
use tempfile::TempDir;
use tonic::{Request, metadata::AsciiMetadataValue, transport::Channel};

use super::{
    Client, Replica, Server, Store, System,
    process::{Process, directory, free_port, until},
};
use crate::data::Record;

/// The tree that holds the records.
pub const RECORDS: &str = "records";

/// Where sites `a` and `b` listen, and what they share.
#[derive(Clone)]
pub struct Network {
    pub ports: [u16; 2],
    pub secret: String,
    token: String,
    /// A self-signed certificate, and its key.
    tls: Option<(String, String)>,
}

impl Network {
    pub fn new(tls: bool) -> Self {
        let secret = || format!("{:x}", rand::random::<u128>());
        let tls = tls.then(|| {
            let CertifiedKey { cert, signing_key } =
                rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
            (cert.pem(), signing_key.serialize_pem())
        });
        Self { ports: [free_port(), free_port()], secret: secret(), token: secret(), tls }
    }

    pub fn url(&self, site: usize) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://127.0.0.1:{}", self.ports[site])
    }
}

pub struct Served {
    process: Option<Process>,
    directory: TempDir,
    network: Network,
    site: usize,
    system: System,
}

impl Served {
    /// Starts site `a`.
    pub async fn start(system: System, replicated: bool) -> Self {
        let mut server =
            Self::configure(Network::new(system == System::GrpcTls), 0, system, replicated);
        server.restart().await;
        server
    }

    /// Site `b`, which is not running yet.
    pub fn second(network: &Network) -> Self {
        Self::configure(network.clone(), 1, System::Grpc, true)
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub async fn connection(&self) -> Connection {
        self.try_connection().await.unwrap()
    }

    /// The `grainery` command, set to call this site.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_grainery"));
        command.args(arguments.split(' ')).current_dir(&self.directory);
        command.env("GRAINERY_SERVER", self.network.url(self.site));
        command.env("GRAINERY_TOKEN", &self.network.token);
        command.env("LATTICE_REPLICATION_SECRET", &self.network.secret);
        command
    }

    fn configure(network: Network, site: usize, system: System, replicated: bool) -> Self {
        let (directory, names) = (directory(), ["a", "b"]);
        let write = |name, text: &str| fs::write(directory.path().join(name), text).unwrap();
        let mut lines = vec![
            format!("site = '{}'\ndata_dir = 'data'", names[site]),
            format!("listen = '127.0.0.1:{}'", network.ports[site]),
        ];
        lines.push(match &network.tls {
            Some((certificate, key)) => {
                write("site.pem", certificate);
                write("site.key", key);
                "[tls]\ncertificate = 'site.pem'\nkey = 'site.key'\nauthority = 'site.pem'".into()
            }
            None => "allow_plaintext = true".into(),
        });
        if replicated {
            lines.push(format!("[peers]\n{} = '{}'", names[1 - site], network.url(1 - site)));
        }
        lines.push(format!("[trees.{RECORDS}]\nreplicate = {replicated}"));
        lines.push("[trees.sets]\nmode = 'or-set'\nreplicate = false".into());
        lines.push("[trees.counters]\nmode = 'pn-counter'\nreplicate = false".into());
        write("site.toml", &lines.join("\n"));
        Self { process: None, directory, network, site, system }
    }

    async fn try_connection(&self) -> Option<Connection> {
        let Network { token, tls, .. } = &self.network;
        let authority = tls.as_ref().map(|(certificate, _)| certificate.as_bytes());
        Connection::open(&self.network.url(self.site), token.as_str(), authority).await.ok()
    }
}

#[async_trait(?Send)]
impl Server for Served {
    async fn connect(&self) -> Client {
        let connection = self.connection().await;
        let [records, sets, counters] =
            [RECORDS, "sets", "counters"].map(|name| connection.tree(name));
        let mut unary = None;
        if self.system == System::GrpcUnary {
            let channel =
                Channel::from_shared(self.network.url(self.site)).unwrap().connect().await;
            let bearer = format!("Bearer {}", self.network.token).parse().unwrap();
            unary = Some((TreesClient::new(channel.unwrap()), bearer));
        }
        Arc::new(Remote { records, sets, counters, unary })
    }

    async fn restart(&mut self) {
        self.process = None;
        let mut command = self.command("serve --config site.toml");
        let mut process = Process::spawn(&mut command, self.directory.path(), "KILL");
        let status = async || self.try_connection().await?.status(None).await.ok();
        process.until_ready(async || status().await.is_some()).await;
        self.process = Some(process);
    }

    async fn standby(&self) -> Box<dyn Replica> {
        Box::new(Self::second(&self.network))
    }

    fn peak_memory(&self) -> f64 {
        self.process.as_ref().unwrap().peak_memory()
    }
}

#[async_trait(?Send)]
impl Replica for Served {
    /// A new site seeds itself, so this includes starting its process.
    async fn seed(&mut self) {
        self.restart().await;
        let connection = self.connection().await;
        until("the site is seeded", async || {
            let status = connection.status(Some(RECORDS)).await.unwrap().trees.remove(0);
            assert!(status.phase != "Failed", "{status:?}");
            status.phase == "LiveIncremental" || status.converged
        })
        .await;
    }

    async fn detach(&mut self) {
        self.process = None;
    }

    async fn reattach(&mut self) {
        self.restart().await;
    }
}

struct Remote {
    records: RemoteTree,
    sets: RemoteTree,
    counters: RemoteTree,
    unary: Option<(TreesClient<Channel>, AsciiMetadataValue)>,
}

pub async fn length<T, E: std::fmt::Debug>(items: impl Stream<Item = Result<T, E>>) -> u64 {
    items.try_fold(0, |count, _| ready(Ok(count + 1))).await.unwrap()
}

fn puts(records: Vec<Record>) -> impl Iterator<Item = Mutation> {
    records.into_iter().map(|(key, value)| Mutation::put(key, value))
}

#[async_trait]
impl Store for Remote {
    async fn put(&self, key: &[u8], value: &[u8]) {
        let Some((stub, bearer)) = &self.unary else {
            return self.records.put(key, value).await.unwrap();
        };
        let [key, value] = [key, value].map(Bytes::copy_from_slice);
        let mut request =
            Request::new(PutRequest { tree: RECORDS.into(), key, value, ttl_ms: None });
        request.metadata_mut().insert("authorization", bearer.clone());
        Box::pin(stub.clone().put(request)).await.unwrap();
    }

    async fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.records.get(key).await.unwrap()?.bytes().cloned()
    }

    async fn load(&self, records: Vec<Record>) {
        self.records.write(puts(records)).await.unwrap();
    }

    async fn atomic(&self, records: Vec<Record>) {
        self.records.atomic(puts(records)).await.unwrap();
    }

    async fn count(&self) -> u64 {
        self.scan(b"", None).await
    }

    async fn increment(&self, key: &[u8], by: i64) -> i64 {
        self.counters.increment(key, by).await.unwrap()
    }

    async fn add(&self, set: &[u8], member: &[u8]) {
        self.sets.add(set, member).await.unwrap();
    }

    async fn members(&self, set: &[u8]) -> u64 {
        length(self.sets.scan(KeyRange::single(set)).await.unwrap()).await
    }

    async fn scan(&self, from: &[u8], limit: Option<u64>) -> u64 {
        match limit {
            Some(limit) => self.records.first(from.., limit).await.unwrap().len() as u64,
            None => length(self.records.scan(from..).await.unwrap()).await,
        }
    }

    async fn delete_range(&self, from: &[u8], to: &[u8]) -> u64 {
        self.records.delete_range(from..to).await.unwrap()
    }
}
