//! Deactivates grains that are idle, and the coldest ones when the silo is over its budget.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, stream};
use tokio::{sync::Notify, time::sleep};

use super::{Slot, slot::State};
use crate::{DeactivationReason, SiloOptions, node::Node, time::Uptime};

/// How many deactivation hooks run at once.
const CONCURRENT_HOOKS: usize = 256;

/// The pause when the budget is exceeded and every grain is busy.
const PRESSURE_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Budget {
    activations: Gauge,
    weight: Gauge,
    exceeded: Notify,
}

struct Gauge {
    used: AtomicUsize,
    limit: usize,
}

impl Gauge {
    fn new(limit: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit }
    }

    /// How much to free: down to nine tenths of the limit, so that one search serves many calls.
    fn excess(&self) -> usize {
        let used = self.used.load(Relaxed);
        if used > self.limit { used - (self.limit - self.limit / 10) } else { 0 }
    }
}

impl Budget {
    pub fn new(options: &SiloOptions) -> Self {
        Self {
            activations: Gauge::new(options.max_activations),
            weight: Gauge::new(options.max_weight),
            exceeded: Notify::new(),
        }
    }

    pub fn activations(&self) -> usize {
        self.activations.used.load(Relaxed)
    }

    pub fn activated(&self) {
        self.activations.used.fetch_add(1, Relaxed);
        self.check();
    }

    pub fn deactivated(&self) {
        self.activations.used.fetch_sub(1, Relaxed);
    }

    pub fn reweigh(&self, old: usize, new: usize) {
        self.weight.used.fetch_add(new.wrapping_sub(old), Relaxed);
        self.check();
    }

    fn check(&self) {
        if self.activations.excess() > 0 || self.weight.excess() > 0 {
            self.exceeded.notify_one();
        }
    }
}

pub(crate) fn collect(node: &Arc<Node>) {
    node.tasks.spawn(sweep(node.clone()));
    node.tasks.spawn(relieve_pressure(node.clone()));
}

async fn sweep(node: Arc<Node>) {
    loop {
        sleep(node.options.sweep_interval).await;
        for kind in node.kinds() {
            let (now, timeout) = (node.uptime(), kind.options.idle_timeout);
            let is_idle = |state: &State| {
                let stay_until =
                    state.extras.as_ref().map_or(Uptime(0), |extras| extras.stay_until);
                is_unused(state) && state.last_used.after(timeout).max(stay_until) <= now
            };
            let idle = kind.slots().filter(|slot| is_idle(&slot.state.lock())).collect();
            close_all(idle, DeactivationReason::Idle, is_idle).await;
            kind.purge();
        }
        node.peers.sweep(&node);
        node.tasks.retire_idle_actors();
    }
}

/// Active, with no call running or waiting.
fn is_unused(state: &State) -> bool {
    state.turns.is_active() && state.turns.load() <= usize::from(state.ticking)
}

async fn relieve_pressure(node: Arc<Node>) {
    let budget = &node.budget;
    loop {
        budget.exceeded.notified().await;
        let coldest = coldest(&node, budget.activations.excess(), budget.weight.excess());
        if coldest.is_empty() {
            sleep(PRESSURE_PAUSE).await;
        }
        close_all(coldest, DeactivationReason::Pressure, is_unused).await;
        budget.check();
    }
}

/// The least recently used grains that together free this many activations and bytes.
fn coldest(node: &Node, mut activations: usize, mut weight: usize) -> Vec<Arc<Slot>> {
    let mut unused = Vec::new();
    for slot in node.slots() {
        let state = slot.state.lock();
        let its_weight = state.extras.as_ref().map_or(0, |extras| extras.weight);
        if is_unused(&state) && (activations > 0 || its_weight > 0) {
            unused.push((state.last_used, its_weight, slot.clone()));
        }
    }
    unused.sort_by_key(|(last_used, ..)| *last_used);
    let mut chosen = Vec::new();
    for (_, its_weight, slot) in unused {
        if activations > 0 || (weight > 0 && its_weight > 0) {
            activations = activations.saturating_sub(1);
            weight = weight.saturating_sub(its_weight);
            chosen.push(slot);
        }
    }
    chosen
}

/// Deactivates each slot for which `wanted` still holds when its turn comes.
pub(crate) async fn close_all(
    slots: Vec<Arc<Slot>>,
    reason: DeactivationReason,
    wanted: impl Fn(&State) -> bool + Copy,
) {
    let close = |slot: Arc<Slot>| async move {
        // It fails only if the node ends, which ends the activation too.
        let _ = slot.close_if(reason, wanted).wait().await;
        tokio::task::coop::consume_budget().await;
    };
    stream::iter(slots).for_each_concurrent(CONCURRENT_HOOKS, close).await;
}
