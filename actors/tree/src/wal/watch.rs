//! What the log does as time passes: it ends idle snapshots and abandoned transactions, folds
//! changes once writers pause, and reaps.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    chores::Chore,
    engine::{Core, Engine},
    stored::Settings,
};
use crate::{
    Replica,
    registry::{Outcome, Registry},
};

const TICK: Duration = Duration::from_secs(1);
/// Fewer changes than this cost readers and restarts too little to be worth a checkpoint.
const LEAST_IDLE_WEIGHT: usize = 1 << 20;
/// A pause is used for a checkpoint only if that rewrites at most this much for each byte changed.
const MOST_IDLE_AMPLIFICATION: u64 = 8;
/// Writers count as calm if they would take this long to log `checkpoint_bytes`.
const CALM_TICKS_PER_CHECKPOINT: usize = 64;

impl Core {
    pub fn needs_watching(&self) -> bool {
        !self.pins.is_empty() || !self.ledger.prepared.is_empty() || self.idle_chore(0).is_some()
    }

    /// What to do with a lull, in which the log grew by this many bytes.
    fn idle_chore(&self, written: usize) -> Option<Chore> {
        if self.settings.aliased || self.fold_error.is_some() || !self.pins.leases.is_empty() {
            return None;
        }
        let is_calm = written <= self.options.checkpoint_bytes / CALM_TICKS_PER_CHECKPOINT;
        match (self.view.checkpoint.stacks.is_empty(), written) {
            (_, 0) if self.is_worth_folding() => Some(Chore::FoldAll),
            (false, _) if is_calm => Some(Chore::FoldOverlays),
            _ => None,
        }
    }

    fn stands_alone(&self) -> bool {
        let Settings { aliased, bootstrapping, holds } = &self.settings;
        !aliased && !bootstrapping && holds.is_empty() && self.has_only_own_writes()
    }

    pub fn has_only_own_writes(&self) -> bool {
        self.ledger.vector.iter().all(|(origin, _)| origin.site == self.origin.site)
    }

    fn is_worth_folding(&self) -> bool {
        self.durable_weight >= LEAST_IDLE_WEIGHT
            && self.durable_weight as u64 * MOST_IDLE_AMPLIFICATION
                >= self.view.checkpoint.pages.bytes
    }
}

impl Engine {
    pub async fn watch_forever(self: Arc<Self>) {
        if let Some(interval) = self.options.reap_interval {
            self.ctx.spawn(self.clone().reap_forever(interval));
        }
        let registry = self.ctx.grain::<Registry>(&self.shelf.tree);
        loop {
            let (sleeps, logged) = {
                let mut core = self.core.lock();
                core.watcher_sleeps = !core.needs_watching();
                (core.watcher_sleeps, core.log.end.bytes)
            };
            if sleeps {
                self.wake_watcher.notified().await;
                continue;
            }
            sleep(TICK).await;
            let (overdue, chore) = self.with(|core| {
                core.group.saves_state |=
                    core.pins.lapse(self.options.lease_timeout) && core.pins.any_saved;
                let own = core.overdue().filter(|(_, site)| *site == core.origin.site);
                let chore = core.idle_chore((core.log.end.bytes - logged) as usize);
                (own.collect::<Vec<_>>(), chore.filter(|_| core.folder_sleeps))
            });
            if let Some(chore) = chore {
                // The folder logs a failure.
                drop(self.request(chore));
            }
            for (tx, _) in overdue {
                if let Err(error) = registry.decide(tx, Outcome::Abort).await {
                    tracing::debug!(tree = self.shelf.tree, %tx, %error, "an abort failed");
                    break;
                }
            }
        }
    }

    async fn reap_forever(self: Arc<Self>, interval: Duration) {
        loop {
            sleep(interval).await;
            let has_dead_rows =
                self.with(|core| core.stands_alone() && core.view.dead_from() <= core.now());
            let reap = async {
                Replica::open(&self.ctx.client(), &self.shelf.tree)?.reap(Vec::new()).await
            };
            if has_dead_rows && let Err(error) = reap.await {
                tracing::warn!(tree = self.shelf.tree, %error, "reaping failed");
            }
        }
    }
}
