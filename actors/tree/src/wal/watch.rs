//! What the log does as time passes: it ends idle snapshots and abandoned transactions, folds
//! changes once writers pause, and reaps.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    engine::{Core, Engine},
    fold::Chore,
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

impl Core {
    pub fn needs_watching(&self) -> bool {
        !self.pins.is_empty() || !self.ledger.prepared.is_empty() || self.is_worth_folding()
    }

    fn is_worth_folding(&self) -> bool {
        self.durable_weight >= LEAST_IDLE_WEIGHT
            && self.durable_weight as u64 * MOST_IDLE_AMPLIFICATION
                >= self.view.checkpoint.pages.bytes
            && !self.settings.aliased
    }
}

impl Engine {
    pub async fn watch_forever(self: Arc<Self>) {
        if let Some(interval) = self.options.reap_interval {
            self.ctx.spawn(self.clone().reap_forever(interval));
        }
        let registry = self.ctx.grain::<Registry>(&self.shelf.tree);
        loop {
            let (sleeps, position) = {
                let mut core = self.core.lock();
                core.watcher_sleeps = !core.needs_watching();
                (core.watcher_sleeps, core.sealed)
            };
            if sleeps {
                self.wake_watcher.notified().await;
                continue;
            }
            sleep(TICK).await;
            let (overdue, is_idle) = self.with(|core| {
                core.group.saves_state |=
                    core.pins.lapse(self.options.lease_timeout) && core.pins.any_saved;
                let own = core.overdue().filter(|(_, site)| *site == core.origin.site);
                (own.collect::<Vec<_>>(), core.sealed == position && core.is_worth_folding())
            });
            if is_idle {
                // The folder logs a failure, and the next tick asks again.
                drop(self.request(Chore::Checkpoint));
            }
            for (tx, _) in overdue {
                if let Err(error) = registry.decide(tx, Outcome::Abort).await {
                    tracing::debug!(tree = self.shelf.tree, %tx, %error, "a transaction is overdue");
                    break;
                }
            }
        }
    }

    async fn reap_forever(self: Arc<Self>, interval: Duration) {
        loop {
            sleep(interval).await;
            let has_dead_rows =
                self.with(|core| !core.settings.aliased && core.view.dead_from() <= core.now());
            let reap = async {
                Replica::open(&self.ctx.client(), &self.shelf.tree)?.reap(Vec::new()).await
            };
            if has_dead_rows && let Err(error) = reap.await {
                tracing::warn!(tree = self.shelf.tree, %error, "reaping failed, and will be tried again");
            }
        }
    }
}
