//! How an activation begins and ends.

use std::{mem, pin::pin, sync::Arc};

use futures::future::poll_immediate;
use tokio::time::timeout;

use super::{Launch, Slot, Step, slot::State};
use crate::{
    DeactivationReason, Error, Fault, Result,
    call::{Frame, Job, Lineage, Role},
    cluster::{self, Peer, Place},
    grain::Instance,
    observe::{Event, Point},
    storage::StorageError,
};

impl Slot {
    pub(super) async fn start(self: &Arc<Self>, epoch: u64) -> Option<Step> {
        let outcome = match cluster::locate(self).await {
            Ok(Place::Here) => self.activate(epoch).await,
            Ok(Place::At(peer)) => return self.send_queue_to(&peer),
            Ok(Place::Unwanted) => Ok(None),
            Err(fault) => Err(fault),
        };
        match outcome {
            Ok(Some(grain)) => {
                self.node().observe(|| Event::Activated { grain: self.id() });
                self.node().budget.activated();
                let mut state = self.state.lock();
                state.turns.started(grain);
                state.last_used = self.node().rough_uptime();
                state.turns.next()
            }
            Ok(None) => self.retire(None),
            Err(fault) => self.retire(Some(fault)),
        }
    }

    /// The slot stays busy until the queue is empty, so that no later call overtakes it.
    fn send_queue_to(self: &Arc<Self>, peer: &Arc<Peer>) -> Option<Step> {
        loop {
            let mut state = self.state.lock();
            let jobs = mem::take(&mut state.turns.queue);
            if jobs.is_empty() {
                state.turns.cool();
                return None;
            }
            drop(state);
            jobs.into_iter().for_each(|job| peer.forward(self, job));
        }
    }

    /// Loads the grain and runs its hook, unless no queued call needs it.
    async fn activate(
        self: &Arc<Self>,
        epoch: u64,
    ) -> std::result::Result<Option<Instance>, Fault> {
        let code = self.kind.code.ok_or_else(|| Fault::UnknownGrain(self.kind.name.to_string()))?;
        let (first, life) = {
            let mut state = self.state.lock();
            let queue = &mut state.turns.queue;
            if queue.iter().all(|job| job.role() == Role::Deactivate) {
                let jobs = mem::take(queue);
                drop(state);
                jobs.into_iter().for_each(super::control::already_inactive);
                return Ok(None);
            }
            // The first caller waits for the hook, so a call back to that caller is a cycle.
            (queue.front().map(|job| job.lineage.clone()), Life::of(self, &state))
        };
        self.node().checkpoint(self, Point::Activating).await;
        let built = self.run_hook(epoch, first.unwrap_or_default(), (code.activate)(life)).await;
        let built = built.and_then(|grain| match self.state.lock().turns.is_faulted() {
            true => Err(StorageError::Fenced.into()),
            false => Ok(grain),
        });
        built.map(Some).map_err(|fault| {
            tracing::warn!(grain = %self.id(), %fault, "a grain could not be activated");
            self.node()
                .observe(|| Event::ActivationFailed { grain: self.id(), fault: fault.clone() });
            Fault::Activation(Box::new(fault))
        })
    }

    async fn run_hook<T>(
        self: &Arc<Self>,
        epoch: u64,
        lineage: Lineage,
        hook: impl Future<Output = Result<T>>,
    ) -> std::result::Result<T, Fault> {
        let frame = Frame::turn(self, epoch, &lineage);
        let mut hook = pin!(hook);
        // Most hooks end without waiting, and need no timer.
        let limited = async {
            match poll_immediate(hook.as_mut()).await {
                Some(result) => Ok(result),
                None => timeout(self.kind.options.hook_timeout, hook).await,
            }
        };
        match frame.run(pin!(limited)).await {
            Ok(Ok(result)) => result.map_err(Error::into_fault),
            Ok(Err(_elapsed)) => Err(Fault::Timeout),
            Err(panic) => Err(self.report_panic(panic)),
        }
    }

    pub(super) async fn stop(
        self: &Arc<Self>,
        grain: Option<Instance>,
        reason: DeactivationReason,
        epoch: u64,
    ) -> Option<Step> {
        self.node().checkpoint(self, Point::Deactivating).await;
        if let (Some(mut grain), Some(code)) = (grain, self.kind.code) {
            // The grain is dropped inside the hook's future, where a panic in `drop` is caught.
            let hook = async move {
                match reason {
                    DeactivationReason::Faulted => Ok(()),
                    _ => (code.deactivate)(&mut grain, reason).await,
                }
            };
            if let Err(fault) = self.run_hook(epoch, Lineage::default(), hook).await {
                tracing::warn!(grain = %self.id(), %fault, "a deactivation hook failed");
            }
        }
        self.node().budget.deactivated();
        self.node().observe(|| Event::Deactivated { grain: self.id(), reason });
        self.retire(None)
    }

    /// Fences the activation and leaves the directory. The queued calls get `failure`, or else
    /// stay for the next activation.
    fn retire(self: &Arc<Self>, failure: Option<Fault>) -> Option<Step> {
        let mut state = self.state.lock();
        state.activation = state.activation.wrapping_add(1);
        if mem::take(&mut state.here) {
            // Under the lock, so that it reaches the directory before this slot's next request.
            cluster::release(self);
        }
        let extras = state.extras.take();
        let (ended, kept): (Vec<Job>, Vec<Job>) = mem::take(&mut state.turns.queue)
            .into_iter()
            .partition(|job| failure.is_some() || job.role() == Role::Timer);
        state.turns.queue = kept.into();
        state.turns.cool();
        let next = state.turns.next();
        if let Some(silo) = extras.as_ref().and_then(|extras| extras.moving_to.clone())
            && next.is_some()
        {
            state.extras().moving_to = Some(silo);
        }
        drop(state);

        if let Some(extras) = extras {
            extras.tasks.inspect(|tasks| tasks.cancel());
            self.node().budget.reweigh(extras.weight, 0);
            extras.awaiting_end.into_iter().for_each(|promise| promise.resolve(Ok(())));
        }
        for job in ended {
            job.refuse(failure.clone().unwrap_or(Fault::Aborted));
        }
        next
    }
}

/// A hold on one activation, which stops working when that activation ends.
#[derive(Clone)]
pub(crate) struct Life {
    pub slot: Arc<Slot>,
    activation: u32,
}

impl Life {
    fn of(slot: &Arc<Slot>, state: &State) -> Self {
        Self { slot: slot.clone(), activation: state.activation }
    }

    /// The activation whose turn is running.
    pub fn current(slot: &Arc<Slot>) -> Self {
        Self::of(slot, &slot.state.lock())
    }

    /// Reads or changes the slot, unless the activation has ended or been discarded.
    pub fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.slot.state.lock();
        let live = state.activation == self.activation && state.here && !state.turns.is_faulted();
        live.then(|| change(&mut state))
    }

    pub fn is_live(&self) -> bool {
        self.with(|_| ()).is_some()
    }

    pub fn close(&self, reason: DeactivationReason) {
        if self.with(|state| state.turns.close(reason)).is_some() {
            self.slot.pump(Launch::OnActor);
        }
    }

    pub fn touch(&self) {
        self.with(|state| state.last_used = self.slot.node().uptime());
    }

    /// Runs a task outside turns until the activation ends. A panic in it discards the activation.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let Some(ended) = self.with(|state| state.extras().tasks.get_or_insert_default().clone())
        else {
            return;
        };
        let life = self.clone();
        self.slot.node().tasks.spawn(async move {
            if let Some(Err(panic)) =
                ended.run_until_cancelled(Frame::BACKGROUND.run(pin!(task))).await
            {
                life.slot.report_panic(panic);
                life.close(DeactivationReason::Faulted);
            }
        });
    }

    /// Queues a timer's tick, unless the activation is on its way out.
    pub fn queue_tick(&self, tick: Job) {
        let mut tick = Some(tick);
        self.with(|state| {
            if !state.turns.is_closing() {
                state.turns.queue.extend(tick.take());
            }
        });
        self.slot.pump(Launch::Inline);
    }
}
