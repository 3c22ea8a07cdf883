//! Storage in PostgreSQL, for a cluster whose silos are separate processes.

mod connection;
mod settings;
mod writer;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::storage::{Batch, ETag, Row, Storage, StorageError};

use self::{
    connection::{Connection, Query, failure},
    settings::Settings,
    writer::Writer,
};

/// A batch this large goes over a connection of its own, so that small ones never queue behind it.
const BULK_BYTES: usize = 256 << 10;

/// PostgreSQL refuses a message of a gibibyte.
const MAX_BATCH_BYTES: usize = 512 << 20;

/// One cluster's rows in a PostgreSQL database. Clones share up to five connections, which are
/// made again whenever they break.
///
/// ```no_run
/// # use std::sync::Arc;
/// # async fn start() -> Result<(), Box<dyn std::error::Error>> {
/// use grainery::postgres::Postgres;
///
/// let storage = Postgres::connect("postgres://app@127.0.0.1/grainery", "orders").await?;
/// let builder = grainery::Silo::builder().storage(Arc::new(storage));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Postgres(Arc<Pool>);

struct Pool {
    settings: Arc<Settings>,
    reads: Connection,
    scans: Connection,
    bulk: Writer,
    /// Two, so that one group is executed while another is synced.
    small: [Writer; 2],
    turn: AtomicUsize,
}

impl Postgres {
    /// Connects, and creates the tables if they are missing. Clusters with different names can
    /// share a database.
    ///
    /// The URL takes libpq's `sslmode` and `sslrootcert`. Without them, a server on this machine is
    /// reached in plaintext and any other over TLS. A server's certificate is always verified.
    pub async fn connect(url: &str, cluster: &str) -> Result<Self, StorageError> {
        let settings = Arc::new(Settings::parse(url, cluster)?);
        let connection = || Connection::new(settings.clone());
        let reads = connection();
        reads.establish().await?;
        Ok(Self(Arc::new(Pool {
            reads,
            scans: connection(),
            bulk: Writer::spawn(connection()),
            small: [Writer::spawn(connection()), Writer::spawn(connection())],
            turn: AtomicUsize::new(0),
            settings,
        })))
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres")
            .field("cluster", &self.0.settings.cluster)
            .finish_non_exhaustive()
    }
}

#[async_trait]
impl Storage for Postgres {
    async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError> {
        let found = self.0.reads.query(Query::Read, &[&self.0.settings.cluster, &key]).await?;
        found.first().map(row).transpose()
    }

    async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError> {
        let (cluster, limit) = (&self.0.settings.cluster, i64::try_from(limit).unwrap_or(i64::MAX));
        let found = self.0.scans.query(Query::Scan, &[cluster, &from, &to, &limit]).await?;
        found.iter().map(|found| Ok((column(found, 2)?, row(found)?))).collect()
    }

    async fn commit(&self, batch: Batch) -> Result<(), StorageError> {
        batch.validate()?;
        let writer = match batch.size() {
            size @ MAX_BATCH_BYTES.. => {
                let what = "batch".into();
                return Err(StorageError::TooLarge { what, size, limit: MAX_BATCH_BYTES });
            }
            BULK_BYTES.. => &self.0.bulk,
            _ => &self.0.small[self.0.turn.fetch_add(1, Ordering::Relaxed) % self.0.small.len()],
        };
        writer.commit(batch).await
    }
}

fn row(found: &tokio_postgres::Row) -> Result<Row, StorageError> {
    let etag: i64 = found.try_get(0).map_err(failure)?;
    Ok(Row { etag: ETag(etag.cast_unsigned()), value: column(found, 1)? })
}

fn column(found: &tokio_postgres::Row, index: usize) -> Result<Bytes, StorageError> {
    found.try_get(index).map(Bytes::copy_from_slice).map_err(failure)
}
