//! One pipelined connection that is made again when it breaks.

use std::{error::Error as _, io, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use grainery_runtime::storage::StorageError;
use tokio::{
    sync::{Mutex, Semaphore},
    task::JoinHandle,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_postgres::{Client, Error, Row, Statement, error::SqlState, types::ToSql};

use super::settings::Settings;

const SCHEMA_VERSION: u32 = 1;

/// How long a call waits for a server that is restarting.
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const QUERY_PATIENCE: Duration = Duration::from_secs(30);
const MAX_IN_FLIGHT: usize = 256;

/// Whatever the server's defaults: commits are durable, each statement of a commit sees what the
/// lock's last holder wrote, and a plan made while the table was empty still uses its index.
const SESSION_SETUP: &str = "
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
    SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET plan_cache_mode = force_generic_plan;
    SET jit = off;
    SET statement_timeout = '25s'";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Query {
    Read,
    Scan,
    Commit,
}

pub(super) struct Connection {
    pub settings: Arc<Settings>,
    session: Mutex<Option<Arc<Session>>>,
    in_flight: Semaphore,
}

impl Connection {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, session: Mutex::new(None), in_flight: Semaphore::new(MAX_IN_FLIGHT) }
    }

    pub async fn establish(&self) -> Result<(), StorageError> {
        self.session().await.map(drop)
    }

    pub async fn query(
        &self,
        query: Query,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, StorageError> {
        let _turn = self.in_flight.acquire().await;
        let mut may_repeat = query != Query::Commit;
        loop {
            let session = self.session().await?;
            let rows = session.client.query(&session.statements[query as usize], parameters);
            let Ok(rows) = timeout(QUERY_PATIENCE, rows).await else {
                session.driver.abort();
                return Err(no_answer());
            };
            match rows {
                Err(error) if is_outage(&error) && may_repeat => {
                    may_repeat = false;
                    self.session.lock().await.take_if(|current| Arc::ptr_eq(current, &session));
                }
                rows => return rows.map_err(failure),
            }
        }
    }

    async fn session(&self) -> Result<Arc<Session>, StorageError> {
        let deadline = Instant::now() + CONNECT_PATIENCE;
        let mut current = self.session.lock().await;
        if let Some(session) = current.as_ref().filter(|session| !session.client.is_closed()) {
            return Ok(session.clone());
        }
        let mut last = no_answer();
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_max_delay(Duration::from_millis(200))
            .without_max_times();
        for pause in pauses.build().take_while(|_| Instant::now() < deadline) {
            match timeout_at(deadline, Session::open(&self.settings)).await {
                Ok(Ok(session)) => return Ok(current.insert(Arc::new(session)).clone()),
                Ok(Err(Refused::Driver(error))) if is_outage(&error) => last = failure(error),
                Ok(Err(Refused::Driver(error))) => return Err(failure(error)),
                Ok(Err(Refused::Schema(error))) => return Err(error),
                Err(_) => break,
            }
            sleep(pause).await;
        }
        Err(last)
    }
}

struct Session {
    client: Client,
    /// In the order of [`Query`].
    statements: [Statement; 3],
    driver: Driver,
}

/// The task that owns the socket.
struct Driver(JoinHandle<Result<(), Error>>);

impl Driver {
    fn abort(&self) {
        self.0.abort();
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.abort();
    }
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum Refused {
    Driver(#[from] Error),
    Schema(StorageError),
}

impl Session {
    async fn open(settings: &Settings) -> Result<Self, Refused> {
        let (client, socket) = settings.config.connect(settings.tls.clone()).await?;
        let driver = Driver(tokio::spawn(socket));
        client.batch_execute(SESSION_SETUP).await?;
        ensure_schema(&client).await?;
        let statements = futures::try_join!(
            client.prepare("SELECT etag, value FROM grainery_rows WHERE cluster = $1 AND key = $2"),
            client.prepare(
                "SELECT etag, value, key FROM grainery_rows
                 WHERE cluster = $1 AND key >= $2 AND key < $3 ORDER BY key LIMIT $4"
            ),
            client.prepare("SELECT grainery_commit_v1($1, $2, $3, $4, $5, $6, $7)"),
        )?;
        Ok(Self { client, statements: statements.into(), driver })
    }
}

/// Looks first, so that a role with no right to create tables can use existing ones.
async fn ensure_schema(client: &Client) -> Result<(), Refused> {
    let version = || client.query_one("SELECT version FROM grainery_schema", &[]);
    let row = match version().await {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => {
            client.batch_execute(include_str!("schema.sql")).await?;
            version().await?
        }
        row => row?,
    };
    match row.try_get::<_, i32>(0)?.cast_unsigned() {
        ..=SCHEMA_VERSION => Ok(()),
        found => Err(Refused::Schema(StorageError::NewerFormat {
            what: "the PostgreSQL schema".into(),
            found,
            known: SCHEMA_VERSION,
        })),
    }
}

/// Whether the server is down or restarting, as opposed to refusing what was asked.
fn is_outage(error: &Error) -> bool {
    let restarting =
        [SqlState::ADMIN_SHUTDOWN, SqlState::CRASH_SHUTDOWN, SqlState::CANNOT_CONNECT_NOW];
    // A certificate that fails to verify arrives as invalid data.
    let cut_off = |cause: &io::Error| cause.kind() != io::ErrorKind::InvalidData;
    error.is_closed()
        || error.code().is_some_and(|code| restarting.contains(code))
        || error.source().and_then(|cause| cause.downcast_ref()).is_some_and(cut_off)
}

pub(super) fn failure(error: Error) -> StorageError {
    match error.code() {
        Some(&SqlState::DISK_FULL) => StorageError::Full,
        Some(&SqlState::DATA_CORRUPTED | &SqlState::INDEX_CORRUPTED) => {
            StorageError::Corrupt(describe(&error))
        }
        _ => StorageError::Unavailable(format!("PostgreSQL: {}", describe(&error))),
    }
}

/// Leaves out the server's details, which can quote stored values.
pub(super) fn describe(error: &Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

fn no_answer() -> StorageError {
    StorageError::unavailable("PostgreSQL did not answer in time")
}
