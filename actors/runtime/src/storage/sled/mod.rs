//! Rows on local disk. `docs/storage.md` describes the format and why it is durable.

mod committer;
mod directory;
mod head;
mod index;
mod job;
mod journal;
mod porter;
mod queue;
mod recovery;
mod space;
mod table;
mod values;

use std::{fmt, io, path::Path, sync::Arc, thread};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Semaphore, oneshot};

use self::{
    committer::Committer,
    directory::{Directory, blame},
    head::Head,
    index::contain,
    job::Job,
    porter::Porter,
    queue::Queue,
    table::Table,
    values::Values,
};
use super::{Batch, ETag, Row, Storage, StorageError};

type Result<T> = std::result::Result<T, StorageError>;

/// The journal and the file of values are written in whole blocks.
const BLOCK_BYTES: usize = 4096;

/// Callers wait while this many bytes are queued.
const QUEUE_BYTES: usize = 64 << 20;
/// What a job counts for at least, which bounds their number too.
const JOB_BYTES: usize = 1024;

/// A batch is bulky if its large values come to the first of these while the second is queued. The
/// porter's extra sync then costs less than writing them twice.
const BULKY_BYTES: usize = 32 << 10;
const BUSY_BYTES: usize = 256 << 10;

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
    threads: Mutex<Vec<thread::JoinHandle<()>>>,
}

struct Shared {
    bulky: Queue<Job>,
    commits: Queue<Job>,
    /// Readers hold it while they read a value, so that its blocks are not used again meanwhile.
    table: RwLock<Table>,
    // Last, so that the lock outlives the database.
    directory: Directory,
}

impl Sled {
    /// Opens the store in a directory, creating both if need be. It blocks while it checks them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let directory = Directory::lock(path.as_ref())?;
        let (table, journal, space) = contain(|| recovery::recover(&directory))
            .map_err(|error| blame(&directory.path, error))?;
        let (bulky, commits, space) = (Queue::new(), Queue::new(), Arc::new(Mutex::new(space)));
        let shared = Arc::new(Shared { bulky, commits, table: table.into(), directory });
        let values = || Values::open(&shared.directory.values(), space.clone());
        let porter = Porter { shared: shared.clone(), values: values()? };
        let mut committer = Committer { shared: shared.clone(), journal, values: values()? };
        if shared.directory.is_to_be_salvaged() {
            committer.empty_the_journal()?;
            committer
                .journal
                .erase()
                .and_then(|()| shared.directory.end_salvage())
                .map_err(from_io)?;
        }
        let named = |name: &str| thread::Builder::new().name(name.into());
        let threads = vec![
            named("grainery-porter").spawn(|| porter.run()).map_err(from_io)?,
            named("grainery-commit").spawn(|| committer.run()).map_err(from_io)?,
        ];
        let room = Arc::new(Semaphore::new(QUEUE_BYTES));
        Ok(Self(Arc::new(Open { shared, room, threads: threads.into() })))
    }

    /// Finishes the queued commits and frees the directory, as dropping the last clone does.
    /// Later calls on any clone fail.
    pub fn close(&self) {
        self.0.close();
    }

    async fn look<T>(&self, read: impl Fn(&Table) -> Result<T>) -> Result<T> {
        tokio::task::coop::consume_budget().await;
        let attempt = || contain(|| read(&self.0.shared.table.read()));
        match attempt() {
            Err(StorageError::Full) => {}
            other => return other,
        }
        // The committer reopens the index once there is space, but only when it has a job.
        self.commit(Batch::new(ETag(0))).await?;
        attempt()
    }
}

impl Open {
    fn close(&self) {
        self.shared.bulky.close();
        // Held across the joins, so that no second caller returns before the directory is free.
        let mut threads = self.threads.lock();
        if threads.drain(..).filter_map(|thread| thread.join().err()).count() > 0 {
            tracing::error!("a thread of the sled store had panicked");
        }
        self.shared.directory.unlock();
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
    async fn read(&self, key: &[u8]) -> Result<Option<Row>> {
        self.look(|table| table.read(key)).await
    }

    async fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Row)>> {
        let mut rows = Vec::new();
        let mut from = from.to_vec();
        // A slice at a time, because no commit is answered while one is being read.
        while rows.len() < limit && *from < *to {
            let wanted = limit - rows.len();
            let slice = self.look(|table| table.slice(&from, to, wanted)).await?;
            rows.extend(slice.rows);
            let Some(resume) = slice.resume else { break };
            from = resume;
        }
        Ok(rows)
    }

    async fn commit(&self, batch: Batch) -> Result<()> {
        batch.validate()?;
        let Open { shared, room, .. } = &*self.0;
        let cost = batch.size().clamp(JOB_BYTES, QUEUE_BYTES);
        let permit = room.clone().acquire_many_owned(cost as u32).await.map_err(|_| closed())?;
        let (reply, answer) = oneshot::channel();
        let job = Job::new(batch, reply, permit);
        let large: usize = job.heads().filter_map(Head::large_value).map(Bytes::len).sum();
        let is_bulky = large > BULKY_BYTES && QUEUE_BYTES - room.available_permits() > BUSY_BYTES;
        let queue = if is_bulky { &shared.bulky } else { &shared.commits };
        queue.push([(cost, job)]);
        answer.await.map_err(|_| closed())?
    }
}

fn closed() -> StorageError {
    StorageError::unavailable("the sled store has been closed")
}

fn from_io(error: io::Error) -> StorageError {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => StorageError::Full,
        _ => StorageError::unavailable(error),
    }
}
