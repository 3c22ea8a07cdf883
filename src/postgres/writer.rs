//! Group commit: the batches that arrive during one transaction share the next.

use std::sync::Arc;

use grainery_runtime::storage::{Batch, StorageError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::connection::{Connection, Query, failure};

/// Callers wait while this many bytes are queued.
const QUEUE_BYTES: usize = 32 << 20;
const QUEUE_BATCHES: usize = 1024;
const GROUP_BYTES: usize = 4 << 20;

/// Locks live in a table of fixed size on the server, so a batch with more steps than this locks
/// the whole cluster's rows instead of its own.
const GROUP_STEPS: usize = 128;

pub(super) struct Writer {
    queue: mpsc::Sender<Job>,
    room: Arc<Semaphore>,
}

struct Job {
    batch: Batch,
    reply: oneshot::Sender<Result<(), StorageError>>,
    room: OwnedSemaphorePermit,
}

impl Job {
    fn steps(&self) -> usize {
        self.batch.checks.len() + self.batch.writes.len()
    }
}

impl Writer {
    pub fn spawn(connection: Connection) -> Self {
        let (queue, jobs) = mpsc::channel(QUEUE_BATCHES);
        tokio::spawn(run(connection, jobs));
        Self { queue, room: Arc::new(Semaphore::new(QUEUE_BYTES)) }
    }

    pub async fn commit(&self, batch: Batch) -> Result<(), StorageError> {
        let ended =
            || StorageError::unavailable("the runtime that connected to PostgreSQL has ended");
        let room = self.room.clone().acquire_many_owned(batch.size().min(QUEUE_BYTES) as u32).await;
        let (reply, answer) = oneshot::channel();
        let job = Job { batch, reply, room: room.map_err(|_| ended())? };
        self.queue.send(job).await.map_err(|_| ended())?;
        answer.await.map_err(|_| ended())?
    }
}

async fn run(connection: Connection, mut jobs: mpsc::Receiver<Job>) {
    let mut held_over = None;
    loop {
        let first = match held_over.take() {
            None => jobs.recv().await,
            job => job,
        };
        let Some(first) = first else { return };
        // Connecting can take seconds, in which callers may give up and others arrive.
        let connected = connection.establish().await;
        let (mut steps, mut bytes) = (first.steps(), first.room.num_permits());
        let mut group = vec![first];
        while let Ok(job) = jobs.try_recv() {
            steps += job.steps().max(1);
            bytes += job.room.num_permits();
            if connected.is_ok() && (steps > GROUP_STEPS || bytes > GROUP_BYTES) {
                held_over = Some(job);
                break;
            }
            group.push(job);
        }
        group.retain(|job| !job.reply.is_closed());

        let conflicts = match connected {
            Ok(()) if group.is_empty() => continue,
            Ok(()) => execute(&connection, &group).await,
            Err(error) => Err(error),
        };
        for (index, job) in group.into_iter().enumerate() {
            _ = job.reply.send(match conflicts.as_ref().map(|conflicts| conflicts.get(index)) {
                Ok(Some(None)) => Ok(()),
                Ok(Some(Some(key))) => Err(StorageError::conflict(key)),
                Ok(None) => Err(StorageError::unavailable("PostgreSQL left a batch unanswered")),
                Err(error) => Err(error.clone()),
            });
        }
    }
}

/// For each batch, the key of a check that failed. `schema.sql` explains the arguments.
async fn execute(
    connection: &Connection,
    group: &[Job],
) -> Result<Vec<Option<Vec<u8>>>, StorageError> {
    let (mut check_ends, mut write_ends) = (Vec::new(), Vec::new());
    let (mut keys, mut etags, mut values) = (Vec::new(), Vec::new(), Vec::new());
    for Job { batch, .. } in group {
        for (key, expected) in &batch.checks {
            keys.push(&key[..]);
            etags.push(expected.map(|etag| etag.0.cast_signed()));
            values.push(None);
        }
        check_ends.push(keys.len() as i32);
        for (key, value) in &batch.writes {
            keys.push(&key[..]);
            etags.push(Some(batch.etag.0.cast_signed()));
            values.push(value.as_deref());
        }
        write_ends.push(keys.len() as i32);
    }
    let (cluster, lock_cluster) = (&connection.settings.cluster, keys.len() > GROUP_STEPS);
    let rows = connection
        .query(
            Query::Commit,
            &[cluster, &check_ends, &write_ends, &keys, &etags, &values, &lock_cluster],
        )
        .await?;
    rows.first().map_or(Ok(Vec::new()), |row| row.try_get(0).map_err(failure))
}
