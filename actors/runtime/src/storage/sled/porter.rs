//! The thread that writes bulky batches' values, so that they neither hold up small commits nor
//! are written a second time by way of the journal.

use std::sync::Arc;

use super::{Shared, job::Job, values::Values};

/// How much shares one sync.
const GROUP_BYTES: usize = 4 << 20;

pub(super) struct Porter {
    pub shared: Arc<Shared>,
    pub values: Values,
}

impl Porter {
    pub fn run(self) {
        while let Some(group) = self.shared.bulky.take(GROUP_BYTES) {
            self.carry(group);
        }
    }

    fn carry(&self, group: Vec<Job>) {
        let (mut free, mut jobs) = (self.shared.directory.free_space(), Vec::new());
        for job in group.into_iter().filter(|job| !job.reply.is_closed()) {
            match free.claim(&job) {
                Ok(()) => jobs.push(job),
                Err(error) => _ = job.reply.send(Err(error)),
            }
        }
        let writes = jobs.iter_mut().flat_map(|job| &mut job.writes);
        match self.values.store(writes.filter_map(|(_, head)| head.as_mut())) {
            Ok(()) => self.shared.commits.push(jobs.into_iter().map(|job| (job.size(), job))),
            Err(error) => jobs.into_iter().for_each(|job| _ = job.reply.send(Err(error.clone()))),
        }
    }
}

impl Drop for Porter {
    /// The committer ends last. Should this thread panic, callers get an error and do not wait.
    fn drop(&mut self) {
        self.shared.bulky.abandon();
        self.shared.commits.close();
    }
}
