//! Rows on local disk. `docs/storage.md` describes the format and why it is durable.

mod committer;
mod directory;
mod handover;
mod head;
mod table;

use std::{
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
    thread,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use self::{
    committer::{Committer, Job, Shared, Work},
    directory::Directory,
    table::Table,
};
use super::{Batch, Row, Storage, StorageError};

/// Callers wait while this many bytes are queued for the committer.
const QUEUE_BYTES: usize = 64 << 20;

/// What a job counts for at least, which bounds their number too.
const JOB_BYTES: usize = 1024;

/// Rows in a directory on local disk. An acknowledged commit survives a power cut.
///
/// One process opens a directory at a time. Clones share it, so give one to each silo.
///
/// ```
/// use grainery_runtime::storage::{Batch, ETag, Sled, Storage};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// let mut batch = Batch::new(ETag(1));
/// batch.put("greeting", "hello");
/// Sled::open(&directory)?.commit(batch).await?;
///
/// let row = Sled::open(&directory)?.read(b"greeting").await?;
/// assert_eq!(row.map(|row| row.value), Some("hello".into()));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Sled(Arc<Open>);

struct Open {
    shared: Arc<Shared>,
    room: Arc<Semaphore>,
    committer: Mutex<Option<thread::JoinHandle<()>>>,
}

impl Sled {
    /// Opens the store in a directory, creating both if need be. It blocks while sled recovers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StorageError> {
        let committer = Committer::open(Directory::lock(path.as_ref())?)?;
        let shared = committer.shared();
        let thread = thread::Builder::new().name("grainery-commit".into());
        let committer = Mutex::new(Some(thread.spawn(|| committer.run()).map_err(from_io)?));
        Ok(Self(Arc::new(Open { shared, room: Arc::new(Semaphore::new(QUEUE_BYTES)), committer })))
    }

    /// Finishes the queued commits and frees the directory, as dropping the last clone does.
    /// Later calls on any clone fail.
    pub fn close(&self) {
        self.0.close();
    }

    async fn submit<T>(
        &self,
        bytes: usize,
        work: impl FnOnce(oneshot::Sender<Result<T, StorageError>>) -> Work,
    ) -> Result<T, StorageError> {
        let closed = || StorageError::unavailable("the sled store has been closed");
        let cost = bytes.clamp(JOB_BYTES, QUEUE_BYTES);
        let room = self.0.room.clone().acquire_many_owned(cost as u32).await;
        let (reply, answer) = oneshot::channel();
        let job = Job { work: work(reply), _room: room.map_err(|_| closed())? };
        self.0.shared.queue.push(job, cost);
        answer.await.map_err(|_| closed())?
    }

    /// Reads between two groups, for a reader whose rows are being written.
    async fn read_when_synced<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Table) -> Result<T, StorageError> + Send + 'static,
    ) -> Result<T, StorageError> {
        self.submit(0, |reply| {
            Work::Read(Box::new(|table| _ = reply.send(contain(|| read(table?)))))
        })
        .await
    }
}

impl Open {
    fn close(&self) {
        self.shared.queue.close();
        // Held across the join, so that no second caller returns before the directory is free.
        let mut committer = self.committer.lock();
        if committer.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the sled committer had panicked");
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Sled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sled").finish_non_exhaustive()
    }
}

#[async_trait]
impl Storage for Sled {
    async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError> {
        tokio::task::coop::consume_budget().await;
        let direct = |table: &Table| contain(|| table.read(key));
        if let Some(row) = self.0.shared.gate.read(key, |next| next == key, direct) {
            return row;
        }
        let key = key.to_vec();
        self.read_when_synced(move |table| table.read(&key)).await
    }

    async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError> {
        let mut rows = Vec::new();
        let mut from = from.to_vec();
        // A slice at a time, because the committer cannot start a group while one is being read.
        while rows.len() < limit && *from < *to {
            tokio::task::coop::consume_budget().await;
            let wanted = limit - rows.len();
            let direct = |table: &Table| contain(|| table.slice(&from, to, wanted));
            let slice = match self.0.shared.gate.read(&from, |next| next < to, direct) {
                Some(slice) => slice?,
                None => {
                    let to = to.to_vec();
                    self.read_when_synced(move |table| table.slice(&from, &to, wanted)).await?
                }
            };
            rows.extend(slice.rows);
            let Some(resume) = slice.resume else { break };
            from = resume;
        }
        Ok(rows)
    }

    async fn commit(&self, batch: Batch) -> Result<(), StorageError> {
        batch.validate()?;
        self.submit(batch.size(), |reply| Work::Commit(batch, reply)).await
    }
}

/// sled panics on some kinds of damage, such as a node that is missing from its log.
fn contain<T>(use_sled: impl FnOnce() -> Result<T, StorageError>) -> Result<T, StorageError> {
    catch_unwind(AssertUnwindSafe(use_sled))
        .unwrap_or_else(|_| Err(StorageError::Corrupt("sled's tree is inconsistent".into())))
}

fn from_io(error: io::Error) -> StorageError {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => StorageError::Full,
        _ => StorageError::unavailable(error),
    }
}

fn from_sled(error: sled::Error) -> StorageError {
    match error {
        sled::Error::Io(error) => from_io(error),
        sled::Error::Corruption { .. } => StorageError::Corrupt("sled's log fails a check".into()),
        other => StorageError::unavailable(other),
    }
}
