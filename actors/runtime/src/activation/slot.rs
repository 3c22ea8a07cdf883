//! One node's record of one grain: its queue, its activation, or the way to it.

use std::{mem, pin::pin, sync::Arc};

use crossbeam_utils::Backoff;
use tokio::task::coop;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Kind, Lent, Step, turns::Turns};
use crate::{
    Access, DeactivationReason, Deferred, Fault, GrainId, MAX_GRAIN_KEY_BYTES, Placement, Promise,
    call::{Frame, Job, Role},
    cluster::Route,
    grain::Instance,
    node::Node,
    observe::{Event, Outcome},
    sync::Mutex,
    tasks::leave_caller,
    time::Uptime,
    transport::NodeId,
};

pub(crate) struct Slot {
    pub kind: Arc<Kind>,
    pub key: Box<str>,
    /// Tells apart a stateless worker's activations. Zero for every other grain.
    pub worker: u16,
    pub state: Mutex<State>,
}

/// What every call writes comes last, beside the lock, so that few cache lines change cores.
#[repr(C)]
pub(crate) struct State {
    pub extras: Option<Box<Extras>>,
    /// Where it is if not here: the directory's entry on its home silo, and a cache on others.
    pub route: Option<Route>,
    pub turns: Turns<Job, Instance>,
    pub last_used: Uptime,
    pub calls: u64,
    /// Goes up as each activation ends, which fences whatever that one left running.
    pub activation: u32,
    /// The directory has given the grain to this silo.
    pub here: bool,
    /// The running turn is a timer's, which does not count as use.
    pub ticking: bool,
    /// The running turn is in its first poll on a caller's thread, so it is about to end.
    pub on_caller: bool,
}

/// What few activations need, kept apart so that the others stay small.
#[derive(Default)]
pub(crate) struct Extras {
    pub tasks: Option<CancellationToken>,
    pub stay_until: Uptime,
    pub weight: usize,
    pub moving_to: Option<NodeId>,
    pub awaiting_end: Vec<Promise<()>>,
    pub reminder_lock: Option<Arc<tokio::sync::Mutex<()>>>,
}

impl State {
    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Takes out the calls at the head of the queue whose callers have given up.
    pub fn take_expired(&mut self, now: Uptime) -> Vec<Job> {
        let queue = &mut self.turns.queue;
        let mut expired = Vec::new();
        while let Some(first) = queue.iter().position(|job| job.role() != Role::Timer)
            && queue[first].deadline <= now
        {
            expired.extend(queue.remove(first));
        }
        expired
    }
}

/// Where work starts when a call finds its grain free.
#[derive(Clone, Copy)]
pub(crate) enum Launch {
    Inline,
    OnActor,
}

impl Slot {
    pub fn new(kind: Arc<Kind>, key: &str, worker: u16, hash: u64) -> Self {
        let state = State {
            // Grains that are called in turn then use up their callers' budgets evenly.
            turns: Turns::new(hash >> 40),
            here: false,
            route: None,
            activation: 0,
            last_used: Uptime::default(),
            calls: 0,
            ticking: false,
            on_caller: false,
            extras: None,
        };
        Self { kind, key: key.into(), worker, state: Mutex::new(state) }
    }

    #[inline]
    pub fn node(&self) -> &Arc<Node> {
        &self.kind.node
    }

    pub fn id(&self) -> GrainId {
        GrainId { kind: self.kind.name.clone(), key: self.key.to_string() }
    }

    pub fn is(&self, id: &GrainId) -> bool {
        *self.key == id.key && self.kind.name == id.kind
    }

    /// Tells this slot from every other that has the same id.
    pub fn host_tag(&self) -> u64 {
        self.node().id.generation.wrapping_add(self.worker.into())
    }

    /// When a call that is made now times out.
    pub fn deadline(&self) -> Uptime {
        self.node().uptime().after(self.kind.options.call_timeout)
    }

    /// Lends the grain to a caller, if it is here and free.
    #[inline]
    pub fn enter(&self, access: Access) -> Option<Lent> {
        let backoff = Backoff::new();
        loop {
            // Reading the slot before locking it would fetch it from another core twice.
            let mut state = self.state.lock();
            let now = self.node().rough_uptime();
            if !(self.kind.lends_to_callers && self.node().is_serving(now)) {
                return None;
            } else if let Some(lent) = state.turns.enter(access) {
                (state.last_used, state.on_caller) = (now, true);
                state.calls += 1;
                return Some(lent);
            }
            // One queued call makes every later one queue too, so a short wait costs less.
            if !state.on_caller || !state.turns.queue.is_empty() || backoff.is_completed() {
                return None;
            }
            drop(state);
            backoff.snooze();
        }
    }

    #[inline]
    pub fn turn_started(&self, method: &'static str) {
        self.node().observe(|| Event::TurnStarted { grain: self.id(), method });
    }

    /// Takes the grain back after a turn.
    #[inline]
    pub fn leave(
        &self,
        grain: Option<Instance>,
        method: &'static str,
        took_time: bool,
    ) -> Option<Step> {
        self.node().observe(|| Event::TurnEnded { grain: self.id(), method });
        let mut state = self.state.lock();
        state.turns.leave(grain);
        (state.ticking, state.on_caller) = (false, false);
        if took_time {
            state.last_used = self.node().rough_uptime();
        }
        state.turns.next()
    }

    /// Runs a job, queues it, sends it to the grain's silo, or refuses it.
    pub fn submit(self: &Arc<Self>, job: Job, launch: Launch) {
        if self.key.len() > MAX_GRAIN_KEY_BYTES {
            let cause = format!("a grain's key is limited to {MAX_GRAIN_KEY_BYTES} bytes");
            return job.refuse(Fault::Failed(cause));
        }
        match self.kind.options.placement {
            Placement::StatelessWorker(workers) => self.freest_worker(workers).admit(job, launch),
            _ => self.admit(job, launch),
        }
    }

    fn freest_worker(self: &Arc<Self>, workers: u16) -> Arc<Self> {
        let mut freest = (usize::MAX, self.clone());
        for worker in 0..workers {
            let slot = self.kind.worker_slot(&self.key, worker);
            let load = slot.state.lock().turns.load();
            if load < freest.0 {
                freest = (load, slot);
            }
            if load == 0 {
                break;
            }
        }
        freest.1
    }

    fn admit(self: &Arc<Self>, job: Job, launch: Launch) {
        let node = self.node();
        let mut state = self.state.lock();
        let refusal = if node.has_ended() {
            Fault::Stopped
        } else if let Some(peer) = state.cached_host(node).filter(|_| !job.is_remote()) {
            drop(state);
            return peer.forward(self, job);
        } else if state.turns.busy_epoch().is_some_and(|epoch| job.lineage.includes(self, epoch)) {
            if let Some(lent) = state.turns.reenter(job.access) {
                drop(state);
                return self.launch(Step::Run(job, lent), launch);
            }
            Fault::Cycle(job.lineage.cycle(self.id()))
        } else if state.turns.queue.len() >= self.kind.options.queue_limit.max(1) {
            Fault::Overloaded
        } else {
            state.turns.queue.push_back(job);
            let step = state.turns.next();
            drop(state);
            return step.map_or((), |step| self.launch(step, launch));
        };
        drop(state);
        job.refuse(refusal);
    }

    /// Starts whatever can be done now.
    pub fn pump(self: &Arc<Self>, launch: Launch) {
        let step = self.state.lock().turns.next();
        if let Some(step) = step {
            self.launch(step, launch);
        }
    }

    pub fn launch(self: &Arc<Self>, step: Step, launch: Launch) {
        let (tasks, work) = (&self.node().tasks, Box::pin(self.clone().drive(step)));
        match launch {
            Launch::Inline if self.kind.options.inline => tasks.start(work),
            _ => tasks.hand_over(work),
        }
    }

    /// Does `step`, and then every step that follows from it.
    #[allow(clippy::manual_async_fn, reason = "a step can launch another, so `Send` is declared")]
    pub fn drive(self: Arc<Self>, mut step: Step) -> impl Future<Output = ()> + Send {
        async move {
            loop {
                let next = match step {
                    Step::Start { epoch } => Box::pin(self.start(epoch)).await,
                    Step::Run(job, lent) => self.run(job, lent).await,
                    Step::Stop { grain, reason, epoch } => {
                        Box::pin(self.stop(grain, reason, epoch)).await
                    }
                };
                let Some(next) = next else { return };
                step = next;
                coop::consume_budget().await;
            }
        }
    }

    async fn run(self: &Arc<Self>, mut job: Job, Lent { mut grain, epoch }: Lent) -> Option<Step> {
        if !job.inline {
            leave_caller().await;
        }
        if job.access == Access::Reentrant {
            self.pump(Launch::OnActor);
        }
        let now = self.node().serving().await;
        let ticking = job.role() == Role::Timer;
        self.turn_started(job.method);
        let outcome = if job.deadline <= now {
            Outcome::NotRun(Fault::Timeout)
        } else {
            {
                let mut state = self.state.lock();
                state.ticking = ticking;
                state.calls += u64::from(job.role() == Role::Call);
                // A burst leaves a large buffer, which an idle grain should not keep.
                if state.turns.queue.is_empty() {
                    state.turns.queue.shrink_to_fit();
                }
            }
            let lineage = job.lineage.clone();
            let frame = Frame::turn(self, epoch, &lineage);
            let span = mem::replace(&mut job.span, tracing::Span::none());
            let ended = frame.run(pin!(job.run(&mut grain, self))).instrument(span).await;
            ended.unwrap_or_else(|panic| Outcome::MaybeRan(self.panicked(panic)))
        };
        // The grain is free before the caller hears, so that its next call can run inline.
        let next = self.leave(Some(grain), job.method, !ticking);
        job.finish(outcome, self);
        next
    }

    pub fn report_panic(&self, message: String) -> Fault {
        tracing::error!(grain = %self.id(), panic = ?message, "a grain panicked");
        self.node().observe(|| Event::Panicked { grain: self.id(), message: message.clone() });
        Fault::Panicked(message)
    }

    /// Discards the activation, whose running turn has panicked.
    pub fn panicked(&self, message: String) -> Fault {
        self.state.lock().turns.close(DeactivationReason::Faulted);
        self.report_panic(message)
    }

    pub fn expire(&self) {
        let expired = self.state.lock().take_expired(self.node().uptime());
        expired.into_iter().for_each(|job| job.refuse(Fault::Timeout));
    }

    /// Ends the activation, if there is one and `wanted` agrees. The reply comes once it has ended.
    pub fn close_if(
        self: &Arc<Self>,
        reason: DeactivationReason,
        wanted: impl FnOnce(&State) -> bool,
    ) -> Deferred<()> {
        let mut state = self.state.lock();
        if !(state.here && wanted(&state) && state.turns.close(reason)) {
            return Deferred::ready(Ok(()));
        }
        let (promise, ended) = Deferred::new();
        state.extras().awaiting_end.push(promise);
        drop(state);
        self.pump(Launch::Inline);
        ended
    }

    /// Drops the grain with no hook, because the node has ended.
    pub fn abandon(&self) {
        let mut state = self.state.lock();
        let ((queue, _grain), _extras) = (state.turns.abandon(), state.extras.take());
        (state.here, state.route) = (false, None);
        drop(state);
        queue.into_iter().for_each(|job| job.refuse(Fault::Stopped));
    }
}
