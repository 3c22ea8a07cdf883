//! Timers, which tick as turns and die with their activation.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};

use crate::{
    Error, Result, Schedule, Turn,
    activation::Life,
    call::{Encoded, Job, Typed},
    grain::Instance,
    observe::Outcome,
};

/// A grain's `async fn(&mut self) -> Result<()>`, as a timer runs it.
pub trait TimerFn<'a, G: 'a>: Fn(&'a mut G) -> Self::Tick + Clone + Send + 'static {
    /// The method's future.
    type Tick: Future<Output = Result<()>> + Send + 'a;
}

impl<'a, G: 'a, F, Tick> TimerFn<'a, G> for F
where
    F: Fn(&'a mut G) -> Tick + Clone + Send + 'static,
    Tick: Future<Output = Result<()>> + Send + 'a,
{
    type Tick = Tick;
}

/// Controls a timer, from anywhere, its own tick included. Dropping this does not cancel it.
#[derive(Clone)]
pub struct Timer(Arc<Shared>);

struct Shared {
    plan: Mutex<Plan>,
    changed: Notify,
}

#[derive(Clone, Copy)]
struct Plan {
    /// `None` once cancelled.
    schedule: Option<Schedule>,
    /// Counts changes, so that a tick that was queued before one does not run.
    revision: u64,
    keep_alive: bool,
}

impl Timer {
    pub(crate) fn start<G: 'static>(
        life: &Life,
        schedule: Schedule,
        method: impl for<'a> TimerFn<'a, G>,
    ) -> Self {
        let plan = Plan { schedule: Some(schedule), revision: 0, keep_alive: false };
        let timer = Self(Arc::new(Shared { plan: Mutex::new(plan), changed: Notify::new() }));
        let handle = timer.clone();
        let tick = move |revision, done| {
            let (timer, method) = (handle.clone(), method.clone());
            Job::timer(TimerTick { timer, revision, method, _done: done, grain: PhantomData })
        };
        life.spawn(timer.clone().run(life.clone(), Box::new(tick)));
        timer
    }

    /// Starts afresh on another schedule, unless it has been cancelled.
    pub fn change(&self, schedule: Schedule) {
        self.revise(|current| current.and(Some(schedule)));
    }

    /// Stops the timer for good. A tick that is queued does not run.
    pub fn cancel(&self) {
        self.revise(|_| None);
    }

    /// Makes each tick count as use, so that the grain is not collected as idle.
    pub fn keep_alive(self) -> Self {
        self.0.plan.lock().keep_alive = true;
        self
    }

    fn revise(&self, revise: impl FnOnce(Option<Schedule>) -> Option<Schedule>) {
        let mut plan = self.0.plan.lock();
        (plan.schedule, plan.revision) = (revise(plan.schedule), plan.revision + 1);
        self.0.changed.notify_one();
    }

    fn plan(&self) -> Plan {
        *self.0.plan.lock()
    }

    async fn run(self, life: Life, tick: Box<dyn Fn(u64, oneshot::Sender<()>) -> Job + Send>) {
        let mut last_ticked = None;
        while let Plan { schedule: Some(schedule), revision, .. } = self.plan() {
            let wait = match (last_ticked == Some(revision), schedule.period) {
                (false, _) => schedule.delay,
                (true, Some(period)) => period,
                // A spent timer stays only while somebody could still change it.
                (true, None) if Arc::strong_count(&self.0) > 2 => Duration::MAX,
                (true, None) => return,
            };
            if timeout(wait, self.0.changed.notified()).await.is_err() {
                let (done, ended) = oneshot::channel();
                life.queue_tick(tick(revision, done));
                let _ = ended.await;
                last_ticked = Some(revision);
                if self.plan().keep_alive {
                    life.touch();
                }
            }
        }
    }
}

struct TimerTick<G, F> {
    timer: Timer,
    revision: u64,
    method: F,
    /// Dropped with the tick, which tells the timer.
    _done: oneshot::Sender<()>,
    grain: PhantomData<fn() -> G>,
}

impl<G: 'static, F: for<'a> TimerFn<'a, G>> Typed for TimerTick<G, F> {
    fn run<'a>(&'a mut self, grain: &'a mut Instance) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            if self.timer.plan().revision == self.revision {
                let mut turn = Turn::<G>::new(grain);
                let tick = (self.method)(turn.exclusive());
                if let Err(error) = tick.await {
                    tracing::warn!(grain = %grain.slot.id(), %error, "a timer's tick failed");
                }
            }
            Outcome::Ok
        })
    }

    fn answer(self: Box<Self>, _failure: Option<Error>) {}

    fn encode(self: Box<Self>) -> Option<Encoded> {
        None
    }
}
