//! The admission gate: writes wait here, in order, while the log has no room for them.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{
    WalState,
    engine::{Core, Engine, Pending},
    pressure::Pressure,
};
use crate::{Result, TreeError, limits::MAX_MESSAGE_BYTES};

/// A group is one row, so this holds whatever the options say.
const LARGEST_GROUP: usize = 16 << 20;
const MOST_WAITING_BYTES: usize = 4 * MAX_MESSAGE_BYTES;
/// What a write takes at the gate besides its records.
const WAITER_BYTES: usize = 256;

/// Runs a write, or tells its caller why not.
type Admit = Box<dyn FnOnce(Result<&mut Core>) + Send>;

struct Waiter {
    since: Instant,
    bytes: usize,
    admit: Admit,
}

#[derive(Default)]
pub(super) struct Gate {
    waiters: VecDeque<Waiter>,
    waiting_bytes: usize,
    pub pressure: Pressure,
    /// Whether a task is watching the waiters' deadlines.
    is_timed: bool,
}

impl Gate {
    fn pop(&mut self) -> Option<Admit> {
        let waiter = self.waiters.pop_front()?;
        self.waiting_bytes -= waiter.bytes;
        Some(waiter.admit)
    }

    pub fn refuse_all(&mut self, error: &TreeError) {
        while let Some(admit) = self.pop() {
            admit(Err(error.clone()));
        }
    }
}

impl Engine {
    /// Runs `step` once the gate admits `bytes`, and answers once all it has done is durable.
    pub fn write<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: usize,
        step: impl FnOnce(&mut Core) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (promise, reply) = Pending::new();
        let admit =
            move |core: Result<&mut Core>| match core.and_then(|core| Ok((step(core)?, core))) {
                Ok((value, core)) => core.when_durable(promise, value),
                Err(error) => promise.resolve(Err(error.into())),
            };
        let mut core = self.core.lock();
        if let Some(error) = &core.ended {
            admit(Err(error.clone()));
        } else if core.gate.waiters.is_empty() && core.has_room(bytes) {
            admit(Ok(&mut core));
        } else if core.gate.waiting_bytes + core.gate.waiters.len() * WAITER_BYTES
            >= MOST_WAITING_BYTES
        {
            admit(Err(TreeError::Saturated));
        } else {
            core.gate.waiting_bytes += bytes;
            core.gate.waiters.push_back(Waiter {
                since: Instant::now(),
                bytes,
                admit: Box::new(admit),
            });
            if !std::mem::replace(&mut core.gate.is_timed, true) {
                self.ctx.spawn(self.clone().time_the_gate());
            }
        }
        self.unlock(core);
        reply
    }

    async fn time_the_gate(self: Arc<Self>) {
        while let Some(deadline) = self.turn_away_overdue() {
            sleep_until(deadline).await;
        }
    }

    /// Returns when the next waiter is due.
    fn turn_away_overdue(&self) -> Option<Instant> {
        let (mut core, budget) = (self.core.lock(), self.options.gate.wait_budget);
        let deadline = |core: &Core| core.gate.waiters.front().map(|first| first.since + budget);
        while deadline(&core).is_some_and(|deadline| deadline <= Instant::now()) {
            let cause = core.fold_error.clone().filter(|_| core.waits_for_a_checkpoint());
            if let Some(admit) = core.gate.pop() {
                admit(Err(cause.unwrap_or(TreeError::Saturated)));
            }
        }
        core.open_gate();
        let next = deadline(&core);
        core.gate.is_timed = next.is_some();
        self.unlock(core);
        next
    }
}

impl Core {
    /// Lets in as many waiters as there is room for.
    pub fn open_gate(&mut self) {
        while self.gate.waiters.front().is_some_and(|first| self.has_room(first.bytes))
            && let Some(admit) = self.gate.pop()
        {
            admit(Ok(self));
        }
    }

    fn has_room(&self, bytes: usize) -> bool {
        let (options, accepted) = (&self.options.gate, self.accepted_bytes());
        let keeps_up = || {
            accepted < options.saturated_bytes.min(LARGEST_GROUP)
                && self.gate.pressure.stalled_for(Instant::now()) < options.saturated_latency
        };
        (accepted == 0 || keeps_up()) && !self.needs_a_checkpoint_for(bytes)
    }

    fn needs_a_checkpoint_for(&self, bytes: usize) -> bool {
        let unfolded = self.unfolded_log() + self.accepted_bytes() as u64;
        let row = (bytes + self.frame_overhead()) as u64;
        self.weight >= self.options.checkpoint_bytes.saturating_mul(2)
            || (unfolded > 0 && unfolded + row > self.options.wal_max_bytes)
    }

    pub fn waits_for_a_checkpoint(&self) -> bool {
        self.gate.waiters.front().is_some_and(|first| self.needs_a_checkpoint_for(first.bytes))
    }

    pub fn queued_bytes(&self) -> usize {
        self.accepted_bytes() + self.gate.waiting_bytes
    }

    pub fn wal_state(&mut self) -> WalState {
        let (now, bytes) = (Instant::now(), self.queued_bytes());
        let waited = self.gate.waiters.front().map_or(Duration::ZERO, |first| now - first.since);
        self.gate.pressure.measure(&self.options.gate, now, bytes, waited)
    }
}
