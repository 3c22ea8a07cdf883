//! The one thread that writes: it checks a group of batches, writes them, syncs, and only then
//! answers any of them.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    contain,
    directory::{Directory, blame},
    handover::{Gate, Queue},
    table::{Changes, Table, Writer},
};
use crate::storage::{Batch, StorageError};

/// How much joins the oldest job in a group. It bounds how long a small commit waits behind bulk.
const GROUP_BYTES: usize = 2 << 20;

/// Batches are refused before the disk is really full, because sled cannot then be read or
/// reopened. Those that only delete may use half of this.
const RESERVE_BYTES: u64 = 32 << 20;

pub(super) struct Shared {
    pub queue: Queue<Job>,
    pub gate: Gate<Table>,
}

pub(super) struct Job {
    pub work: Work,
    pub _room: OwnedSemaphorePermit,
}

pub(super) enum Work {
    Commit(Batch, oneshot::Sender<Result<(), StorageError>>),
    Read(Read),
}

type Read = Box<dyn FnOnce(Result<&Table, StorageError>) + Send>;

pub(super) struct Committer {
    shared: Arc<Shared>,
    writer: Result<Writer, StorageError>,
    // Last, so that the lock outlives the database.
    directory: Directory,
}

impl Committer {
    pub fn open(directory: Directory) -> Result<Self, StorageError> {
        let writer = open_writer(&directory)?;
        directory.unseal(writer.digest)?;
        let shared = Arc::new(Shared { queue: Queue::new(), gate: Gate::new() });
        shared.gate.set(Some(writer.table.clone()));
        Ok(Self { shared, writer: Ok(writer), directory })
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    pub fn run(mut self) {
        while let Some(group) = self.shared.queue.take(GROUP_BYTES) {
            self.serve(group);
        }
        if let Ok(writer) = &self.writer
            && let Err(error) = self.directory.seal(writer.digest)
        {
            tracing::warn!(%error, "could not seal the sled store");
        }
    }

    fn serve(&mut self, group: Vec<Job>) {
        let mut free = self.directory.free_bytes().unwrap_or(u64::MAX);
        // Only a full disk is recovered from. After any other failed sync the kernel may show
        // data that never reached the disk.
        if matches!(self.writer, Err(StorageError::Full)) && free >= RESERVE_BYTES {
            self.writer = open_writer(&self.directory);
            self.shared.gate.set(self.table().ok().cloned());
        }

        let mut changes = Changes::default();
        let mut verdicts = Vec::with_capacity(group.len());
        for job in group {
            match job.work {
                Work::Read(read) => read(self.table()),
                Work::Commit(_, reply) if reply.is_closed() => {}
                Work::Commit(batch, reply) => {
                    let verdict = claim(&mut free, &batch)
                        .and_then(|()| contain(|| changes.add(self.table()?, batch)));
                    verdicts.push((reply, verdict));
                }
            }
        }

        let written = self.write(changes);
        for (reply, verdict) in verdicts {
            _ = reply.send(written.clone().and(verdict));
        }
    }

    fn write(&mut self, changes: Changes) -> Result<(), StorageError> {
        let keys = changes.keys();
        let (Ok(writer), false) = (&mut self.writer, keys.is_empty()) else { return Ok(()) };
        self.shared.gate.write(keys, || contain(|| writer.write(changes))).inspect_err(|error| {
            tracing::error!(%error, "the sled store could not be written");
            self.writer = Err(error.clone());
        })
    }

    fn table(&self) -> Result<&Table, StorageError> {
        self.writer.as_ref().map(|writer| &writer.table).map_err(Clone::clone)
    }
}

impl Drop for Committer {
    /// Should the thread panic, callers get an error instead of waiting for ever.
    fn drop(&mut self) {
        self.shared.gate.set(None);
        self.shared.queue.close();
        while self.shared.queue.take(usize::MAX).is_some() {}
    }
}

fn open_writer(directory: &Directory) -> Result<Writer, StorageError> {
    contain(|| Writer::open(directory)).map_err(|error| blame(&directory.path, error))
}

fn claim(free: &mut u64, batch: &Batch) -> Result<(), StorageError> {
    let grows = batch.writes.iter().any(|(_, value)| value.is_some());
    let reserve = if grows { RESERVE_BYTES } else { RESERVE_BYTES / 2 };
    let left = free.checked_sub(2 * batch.size() as u64).filter(|&left| left >= reserve);
    *free = left.ok_or(StorageError::Full)?;
    Ok(())
}
