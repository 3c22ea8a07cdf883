//! The task that makes checkpoints, one at a time, and deletes what they leave behind.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use grainery::Fault;
use grainery_model::ExportId;
use tokio::time::timeout;

use super::{
    engine::{Core, Engine, Pending},
    stored::Checkpoint,
};
use crate::{Result, TreeError, leaf::Leaf, shelf::Kind, staging::Slot};

const DELETES_PER_COMMIT: usize = 128;
const MOST_CHORES: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Chore {
    /// Stores the changes, rewriting a bounded part of the tree.
    Checkpoint,
    /// Folds all changes and overlays into the leaves.
    FoldAll,
    /// Folds some overlays, and leaves the changes in memory.
    FoldOverlays,
    Install(Slot, ExportId),
}

impl Core {
    pub fn has_a_chore(&self) -> bool {
        !self.chores.is_empty() || self.is_due_a_checkpoint() || self.has_garbage()
    }

    fn is_due_a_checkpoint(&self) -> bool {
        let unfolded = self.unfolded_log();
        unfolded > 0
            && (self.durable_weight >= self.options.checkpoint_bytes
                || unfolded >= self.options.wal_max_bytes / 2
                || self.share.is_excessive(self.options.checkpoint_bytes.saturating_mul(2))
                || self.condemned > self.view.checkpoint.end.position
                || self.waits_for_a_checkpoint())
    }

    fn has_garbage(&self) -> bool {
        !self.retired.is_empty() || self.kept.keys().any(|number| !self.pins.uses(*number))
    }

    /// The current checkpoint, and the older ones that readers may use.
    pub fn live_checkpoints(&self) -> Vec<Arc<Checkpoint>> {
        self.kept.values().chain([&self.view.checkpoint]).cloned().collect()
    }
}

impl Engine {
    pub fn request(&self, chore: Chore) -> Result<Pending<()>> {
        let (promise, reply) = Pending::new();
        let mut core = self.core.lock();
        core.by_name()?.chores.retain(|(_, promise)| !promise.is_abandoned());
        if core.chores.len() >= MOST_CHORES {
            return Err(TreeError::Unavailable(Fault::Overloaded));
        }
        core.chores.push((chore, promise));
        self.wake_folder.notify_one();
        Ok(reply)
    }

    pub async fn fold_forever(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let (chore, promises, sleeps) = {
                let mut core = self.core.lock();
                core.folder_sleeps = !core.has_a_chore();
                let asked = core.chores.first().map(|(chore, _)| *chore);
                let chore = asked.or(core.is_due_a_checkpoint().then_some(Chore::Checkpoint));
                let alike = core.chores.extract_if(.., |(asked, _)| Some(*asked) == chore);
                (chore, alike.map(|(_, promise)| promise).collect::<Vec<_>>(), core.folder_sleeps)
            };
            if sleeps {
                self.wake_folder.notified().await;
                continue;
            }
            let done = match chore {
                Some(chore) => self.perform(chore).await,
                None => Ok(()),
            };
            let swept = self.sweep(done.is_err()).await;
            let is_unasked = promises.iter().all(|promise| promise.is_abandoned());
            for promise in promises {
                promise.resolve(done.clone().map_err(Into::into));
            }
            let Some(error) = done.err().filter(|_| is_unasked).or(swept.err()) else {
                pause = FIRST_PAUSE;
                continue;
            };
            tracing::warn!(tree = self.shelf.tree, %error, "a checkpoint failed");
            if self.core.lock().chores.is_empty() {
                let _ = timeout(pause, self.wake_folder.notified()).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }

    async fn perform(&self, chore: Chore) -> Result<()> {
        let budget = self.options.checkpoint_bytes as u64 / 2;
        let done = match chore {
            Chore::Checkpoint => self.checkpoint(budget.max(1)).await,
            Chore::FoldAll => self.checkpoint(u64::MAX).await,
            Chore::FoldOverlays => self.fold_overlays(budget.max(1)).await,
            Chore::Install(slot, id) => self.install(slot, id).await,
        };
        self.with(|core| {
            (core.pins.folding, core.installing) = (None, None);
            if done.is_ok() || !matches!(chore, Chore::Install(..)) {
                core.fold_error = done.clone().err();
            }
        });
        done
    }

    /// Deletes the checkpoints that nobody reads, with the pages that only they list.
    async fn sweep(&self, after_failure: bool) -> Result<()> {
        // A failed commit may yet list the pages, but that also ends the activation.
        if after_failure && self.ctx.is_live() {
            let marks = self.shelf.all(Kind::Unlisted, &[self.id]).await?.into_iter();
            let with_page = |(mark, _): (Bytes, _)| [self.shelf.marked_page(&mark).key(), mark];
            self.delete(marks.flat_map(with_page).collect()).await?;
        }
        let (retired, live, flushed) = self.with(|core| {
            for (number, unused) in core.kept.extract_if(.., |number, _| !core.pins.uses(*number)) {
                core.retired.insert(number, unused);
                core.group.saves_state = true;
            }
            (core.retired.clone(), core.live_checkpoints(), core.flush())
        });
        flushed.await?;
        for (number, checkpoint) in retired {
            let mut dead: BTreeSet<_> = checkpoint.all_pages().map(|page| page.id).collect();
            for page in live.iter().flat_map(|live| live.all_pages()) {
                dead.remove(&page.id);
            }
            self.delete(dead.iter().map(|page| page.key()).collect()).await?;
            for page in dead {
                // A leaf that misses this is collected when it has been idle.
                let _ = self.ctx.grain::<Leaf>(page.0).retire();
                tokio::task::consume_budget().await;
            }
            let parts = self.shelf.all(Kind::Checkpoint, &[number]).await?;
            self.delete_at_once(&Vec::from_iter(parts.into_iter().map(|(key, _)| key))).await?;
            self.core.lock().retired.remove(&number);
        }
        while let Some(flushed) = self.with(|core| core.trim_now()) {
            flushed.await?;
        }
        Ok(())
    }

    async fn delete(&self, keys: Vec<Bytes>) -> Result<()> {
        for keys in keys.chunks(DELETES_PER_COMMIT) {
            self.delete_at_once(keys).await?;
        }
        Ok(())
    }

    async fn delete_at_once(&self, keys: &[Bytes]) -> Result<()> {
        let mut batch = self.shelf.store.batch();
        batch.writes.extend(keys.iter().map(|key| (key.clone(), None)));
        if !keys.is_empty() {
            self.shelf.store.commit(batch).await?;
        }
        Ok(())
    }
}
