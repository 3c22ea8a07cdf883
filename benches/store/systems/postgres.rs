//! PostgreSQL, with a primary-keyed table and logical replication.

use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    path::PathBuf,
    pin::pin,
    process::Command,
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{TryStreamExt, future::ready};
use tempfile::TempDir;
use tokio::sync::OnceCell;
use tokio_postgres::{
    NoTls, Row, Statement,
    binary_copy::BinaryCopyInWriter,
    types::{ToSql, Type},
};

use super::{
    Client, Replica, Server, Store,
    process::{Process, directory, free_port, on_path, run, until},
};
use crate::data::Record;

/// The last keeps a subscription's worker from waiting seconds before it starts.
const SETTINGS: &str = "-D data -c listen_addresses=127.0.0.1 -c unix_socket_directories= \
                        -c wal_level=logical -c shared_buffers=512MB \
                        -c wal_retrieve_retry_interval=10ms";
const SCHEMA: &str = "CREATE TABLE records (key bytea PRIMARY KEY, value bytea);
                      CREATE TABLE counters (key bytea PRIMARY KEY, value bigint);
                      CREATE TABLE sets (key bytea, member bytea, PRIMARY KEY (key, member))";

/// The folder of the server's programs. Debian keeps it off PATH.
pub fn programs() -> Result<PathBuf, &'static str> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debian = versions.map(|version| version.path().join("bin")).max();
    debian.or_else(|| Some(on_path("initdb")?.parent()?.into())).ok_or(
        "PostgreSQL is left out: put initdb on PATH (`apt install postgresql` or \
         `brew install postgresql`)",
    )
}

pub struct Postgres {
    process: Option<Process>,
    directory: TempDir,
    /// PostgreSQL refuses to run as root.
    owner: Option<u32>,
    port: u16,
    password: String,
    primary: String,
}

impl Postgres {
    pub async fn start(publishes: bool) -> Self {
        let directory = directory();
        let owner = (fs::metadata(&directory).unwrap().uid() == 0).then(|| {
            let id = run(Command::new("id").args(["-u", "postgres"]));
            str::from_utf8(&id).unwrap().trim().parse().unwrap()
        });
        chown(&directory, owner, None).unwrap();
        let password = format!("{:x}", rand::random::<u128>());
        fs::write(directory.path().join("password"), &password).unwrap();
        let (port, primary) = (free_port(), String::new());
        let mut server = Self { process: None, directory, owner, port, password, primary };
        let setup = "-D data -U bench -A scram-sha-256 --pwfile password --no-sync --no-locale";
        run(server.program("initdb").args(setup.split(' ')));
        fs::remove_file(server.directory.path().join("password")).unwrap();
        server.restart().await;
        server.sql(SCHEMA).await;
        if publishes {
            server.sql("CREATE PUBLICATION everything FOR TABLE records").await;
        }
        server
    }

    pub fn url(&self) -> String {
        format!(
            "postgres://bench:{}@127.0.0.1:{}/postgres?sslmode=disable",
            self.password, self.port
        )
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(programs().unwrap().join(name));
        command.current_dir(&self.directory);
        if let Some(owner) = self.owner {
            command.uid(owner);
        }
        command
    }

    async fn sql(&self, statements: &str) {
        open(&self.url()).await.unwrap().batch_execute(statements).await.unwrap();
    }
}

async fn open(url: &str) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

#[async_trait(?Send)]
impl Server for Postgres {
    async fn connect(&self) -> Client {
        Arc::new(Connection {
            client: open(&self.url()).await.unwrap(),
            prepared: Default::default(),
        })
    }

    async fn restart(&mut self) {
        self.process = None;
        let (mut command, url) = (self.program("postgres"), self.url());
        command.args(SETTINGS.split_whitespace()).args(["-p", &self.port.to_string()]);
        let process =
            self.process.insert(Process::spawn(&mut command, self.directory.path(), "QUIT"));
        process.until_ready(async || open(&url).await.is_ok()).await;
    }

    async fn standby(&self) -> Box<dyn Replica> {
        Box::new(Self { primary: self.url(), ..Self::start(false).await })
    }

    /// It has a process for each connection, so there is no one figure.
    fn peak_memory(&self) -> f64 {
        f64::NAN
    }
}

#[async_trait(?Send)]
impl Replica for Postgres {
    /// The subscription has its default, and faster, mode: it does not sync what it applies.
    async fn seed(&mut self) {
        let (admin, primary) = (open(&self.url()).await.unwrap(), &self.primary);
        let subscribe =
            format!("CREATE SUBSCRIPTION follow CONNECTION '{primary}' PUBLICATION everything");
        admin.batch_execute(&subscribe).await.unwrap();
        let copied = "SELECT 1 FROM pg_subscription_rel WHERE srsubstate IN ('f', 's', 'r')";
        until("PostgreSQL has copied", async || admin.execute(copied, &[]).await.unwrap() == 1)
            .await;
    }

    async fn detach(&mut self) {
        self.sql("ALTER SUBSCRIPTION follow DISABLE").await;
        let admin = open(&self.url()).await.unwrap();
        let running = "SELECT 1 FROM pg_stat_subscription WHERE pid IS NOT NULL";
        until("its worker has ended", async || admin.execute(running, &[]).await.unwrap() == 0)
            .await;
    }

    async fn reattach(&mut self) {
        self.sql("ALTER SUBSCRIPTION follow ENABLE").await;
    }
}

#[derive(Clone, Copy)]
enum Query {
    Put,
    Get,
    Atomic,
    Count,
    Increment,
    Add,
    Members,
    Scan,
    DeleteRange,
}

impl Query {
    fn text(self) -> &'static str {
        match self {
            Self::Put => {
                "INSERT INTO records VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = $2"
            }
            Self::Get => "SELECT value FROM records WHERE key = $1",
            Self::Atomic => {
                "INSERT INTO records SELECT * FROM unnest($1::bytea[], $2::bytea[])
                 ON CONFLICT (key) DO UPDATE SET value = excluded.value"
            }
            Self::Count => "SELECT count(*) FROM records",
            Self::Increment => {
                "INSERT INTO counters VALUES ($1, $2)
                 ON CONFLICT (key) DO UPDATE SET value = counters.value + $2 RETURNING value"
            }
            Self::Add => "INSERT INTO sets VALUES ($1, $2) ON CONFLICT DO NOTHING",
            Self::Members => "SELECT member FROM sets WHERE key = $1",
            Self::Scan => "SELECT key, value FROM records WHERE key >= $1 ORDER BY key LIMIT $2",
            Self::DeleteRange => "DELETE FROM records WHERE key >= $1 AND key < $2",
        }
    }
}

type Arguments<'a> = &'a [&'a (dyn ToSql + Sync)];

struct Connection {
    client: tokio_postgres::Client,
    prepared: [OnceCell<Statement>; Query::DeleteRange as usize + 1],
}

impl Connection {
    async fn statement(&self, query: Query) -> &Statement {
        self.prepared[query as usize]
            .get_or_try_init(|| self.client.prepare(query.text()))
            .await
            .unwrap()
    }

    async fn execute(&self, query: Query, arguments: Arguments<'_>) -> u64 {
        self.client.execute(self.statement(query).await, arguments).await.unwrap()
    }

    async fn row(&self, query: Query, arguments: Arguments<'_>) -> Option<Row> {
        self.client.query_opt(self.statement(query).await, arguments).await.unwrap()
    }

    async fn rows(&self, query: Query, arguments: Arguments<'_>) -> u64 {
        let rows = self.client.query_raw(self.statement(query).await, arguments.to_vec()).await;
        rows.unwrap().try_fold(0, |count, _| ready(Ok(count + 1))).await.unwrap()
    }
}

#[async_trait]
impl Store for Connection {
    async fn put(&self, key: &[u8], value: &[u8]) {
        self.execute(Query::Put, &[&key, &value]).await;
    }

    async fn get(&self, key: &[u8]) -> Option<Bytes> {
        Some(self.row(Query::Get, &[&key]).await?.get::<_, Vec<u8>>(0).into())
    }

    async fn load(&self, records: Vec<Record>) {
        let sink = self.client.copy_in("COPY records FROM STDIN BINARY").await.unwrap();
        let mut writer = pin!(BinaryCopyInWriter::new(sink, &[Type::BYTEA, Type::BYTEA]));
        for (key, value) in &records {
            writer.as_mut().write(&[key, value]).await.unwrap();
        }
        writer.finish().await.unwrap();
    }

    async fn atomic(&self, records: Vec<Record>) {
        let (keys, values): (Vec<_>, Vec<_>) = records.into_iter().unzip();
        self.execute(Query::Atomic, &[&keys, &values]).await;
    }

    async fn count(&self) -> u64 {
        self.row(Query::Count, &[]).await.unwrap().get::<_, i64>(0) as u64
    }

    async fn increment(&self, key: &[u8], by: i64) -> i64 {
        self.row(Query::Increment, &[&key, &by]).await.unwrap().get(0)
    }

    async fn add(&self, set: &[u8], member: &[u8]) {
        self.execute(Query::Add, &[&set, &member]).await;
    }

    async fn members(&self, set: &[u8]) -> u64 {
        self.rows(Query::Members, &[&set]).await
    }

    async fn scan(&self, from: &[u8], limit: Option<u64>) -> u64 {
        self.rows(Query::Scan, &[&from, &limit.map(|limit| limit as i64)]).await
    }

    async fn delete_range(&self, from: &[u8], to: &[u8]) -> u64 {
        self.execute(Query::DeleteRange, &[&from, &to]).await
    }
}
