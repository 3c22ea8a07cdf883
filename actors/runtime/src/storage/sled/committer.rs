//! The thread that decides: it checks a group of batches, writes them to the journal, syncs, and
//! only then shows them to readers and answers.

use std::sync::Arc;

use super::{
    Result, Shared, closed, from_io,
    head::{Extent, Head},
    index::{Index, contain},
    job::Job,
    journal::{Changes, Journal},
    table::Table,
    values::Values,
};
use crate::storage::StorageError;

/// How much joins the oldest job in a group. It bounds how long a small commit waits.
const GROUP_BYTES: usize = 1 << 20;
/// Bounds how long commits wait while sled takes the journal's rows.
const MOST_RECENT_ROWS: usize = 2048;

pub(super) struct Committer {
    pub shared: Arc<Shared>,
    pub journal: Journal,
    pub values: Values,
}

/// What a group of batches does to the table.
struct Group {
    changes: Changes,
    digest: u64,
    /// The values that it replaces.
    replaced: Vec<Extent>,
}

impl Group {
    /// Adds the batch if its checks hold after those already added.
    fn add(&mut self, table: &Table, job: &mut Job) -> Result<()> {
        let head = |key: &[u8]| {
            self.changes.get(key).map_or_else(|| table.head(key), |head| Ok(head.clone()))
        };
        job.batch.verify(|key| Ok(head(key)?.map(|head| head.etag)))?;
        let before = job.writes.iter().map(|(key, _)| head(key)).collect::<Result<Vec<_>>>()?;
        for ((key, new), before) in job.writes.drain(..).zip(before) {
            let digest = |head: &Option<Head>| head.as_ref().map_or(0, |head| head.digest(&key));
            let gained = digest(&new);
            let old = self.changes.insert(key.clone(), new).unwrap_or(before);
            self.digest = self.digest.wrapping_add(gained).wrapping_sub(digest(&old));
            self.replaced.extend(old.and_then(|old| old.extent()));
        }
        Ok(())
    }
}

impl Committer {
    pub fn run(mut self) {
        while let Some(jobs) = self.shared.commits.take(GROUP_BYTES) {
            self.serve(jobs);
            // A failure is met again, and reported, before the next group.
            _ = self.make_room();
        }
        if let Err(error) = self.empty_the_journal() {
            tracing::warn!(%error, "the sled store's journal is left for its next opening");
        }
    }

    fn serve(&mut self, mut jobs: Vec<Job>) {
        let mut free = self.shared.directory.free_space();
        if free.is_ample() {
            self.recover_from_a_full_disk();
        }
        let has_room = self.make_room();
        let brought = |job: &Job| Vec::from_iter(job.heads().filter_map(Head::extent));
        let mut group = Group {
            changes: Changes::new(),
            digest: self.journal.mark.digest,
            replaced: Vec::new(),
        };
        let (table, mut verdicts) = (self.shared.table.read(), Vec::with_capacity(jobs.len()));
        for job in &mut jobs {
            let (extents, is_wanted) = (brought(job), !job.reply.is_closed());
            let verdict = is_wanted.then_some(()).ok_or_else(closed);
            let verdict = verdict.and(has_room.clone()).and_then(|()| free.claim(job));
            verdicts.push((verdict.and_then(|()| contain(|| group.add(&table, job))), extents));
        }
        drop(table);

        let written = self.write(group);
        for (job, (verdict, extents)) in jobs.into_iter().zip(verdicts) {
            let result = written.clone().and(verdict);
            // After a failed sync the journal may still refer to them.
            if result.is_err() && !extents.is_empty() && !self.has_failed() {
                self.values.release(extents);
            }
            drop(job.room);
            _ = job.reply.send(result);
        }
    }

    fn write(&mut self, Group { changes, digest, replaced }: Group) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.journal.write(&changes, digest).map_err(from_io)?;
        // The kernel may now show data that never reached the disk, so this is final.
        self.journal.sync().map_err(|error| self.fail(StorageError::unavailable(error)))?;
        self.shared.table.write().recent.extend(changes);
        self.values.release(replaced);
        Ok(())
    }

    fn make_room(&mut self) -> Result<()> {
        let is_crowded = self.shared.table.read().recent.len() >= MOST_RECENT_ROWS;
        if self.journal.is_full() || is_crowded { self.empty_the_journal() } else { Ok(()) }
    }

    /// Readers meanwhile find the changed rows among the recent ones, and not in the index.
    pub fn empty_the_journal(&mut self) -> Result<()> {
        let table = self.shared.table.read();
        let (index, mut changes) = (table.index()?, table.recent.clone());
        self.values.store(changes.values_mut().flatten())?;
        let advanced = contain(|| index.advance(&changes, self.journal.mark));
        drop(table);
        if let Err(error) = advanced {
            // The index may have the new mark after all, so its heads' blocks must stay as they are.
            self.shared.table.write().recent = changes;
            return Err(self.fail(error));
        }
        let _taken = std::mem::take(&mut self.shared.table.write().recent);
        self.journal.rewind().map_err(from_io)
    }

    /// sled can be neither read nor written after any error, until it is opened again.
    fn recover_from_a_full_disk(&self) {
        if matches!(self.shared.table.read().index, Err(StorageError::Full)) {
            let index = contain(|| Index::open(&self.shared.directory));
            self.shared.table.write().index = index;
        }
    }

    fn fail(&self, error: StorageError) -> StorageError {
        tracing::error!(%error, "the sled store could not be written");
        self.shared.table.write().index = Err(error.clone());
        error
    }

    fn has_failed(&self) -> bool {
        matches!(self.shared.table.read().index, Err(StorageError::Unavailable(_)))
    }
}

impl Drop for Committer {
    /// Should the thread panic, callers get an error and do not wait.
    fn drop(&mut self) {
        self.shared.table.write().index = Err(closed());
        self.shared.bulky.close();
        self.shared.commits.abandon();
    }
}
