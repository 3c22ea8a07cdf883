//! Timers, which tick as turns and die with their activation.

use std::marker::PhantomData;

use futures::future::BoxFuture;
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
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
pub struct Timer(watch::Sender<Plan>);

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
        let (timer, plan) = watch::channel(plan);
        let watched = plan.clone();
        let tick = move |revision, done| {
            let (plan, method) = (watched.clone(), method.clone());
            Job::timer(TimerTick { plan, revision, method, _done: done, grain: PhantomData })
        };
        life.spawn(keep_ticking(plan, life.clone(), Box::new(tick)));
        Self(timer)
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
        // Silently, or the wait for the next tick would begin again.
        self.0.send_if_modified(|plan| {
            plan.keep_alive = true;
            false
        });
        self
    }

    fn revise(&self, revise: impl FnOnce(Option<Schedule>) -> Option<Schedule>) {
        self.0.send_modify(|plan| {
            (plan.schedule, plan.revision) = (revise(plan.schedule), plan.revision + 1);
        });
    }
}

async fn keep_ticking(
    mut plan: watch::Receiver<Plan>,
    life: Life,
    tick: Box<dyn Fn(u64, oneshot::Sender<()>) -> Job + Send>,
) {
    let mut last_ticked = None;
    loop {
        let Plan { schedule, revision, .. } = *plan.borrow_and_update();
        let Some(Schedule { delay, period }) = schedule else { return };
        let wait = if last_ticked == Some(revision) { period } else { Some(delay) };
        tokio::select! {
            biased;
            Ok(()) = plan.changed() => continue,
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            // It is spent, and nobody is left who could change it.
            else => return,
        }
        let (done, ended) = oneshot::channel();
        life.queue_tick(tick(revision, done));
        let _ = ended.await;
        last_ticked = Some(revision);
        let Plan { keep_alive, .. } = *plan.borrow();
        if keep_alive {
            life.touch();
        }
    }
}

struct TimerTick<G, F> {
    plan: watch::Receiver<Plan>,
    revision: u64,
    method: F,
    /// Dropped with the tick, which tells the timer.
    _done: oneshot::Sender<()>,
    grain: PhantomData<fn() -> G>,
}

impl<G: 'static, F: for<'a> TimerFn<'a, G>> Typed for TimerTick<G, F> {
    fn run<'a>(&'a mut self, grain: &'a mut Instance) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let Plan { revision, .. } = *self.plan.borrow();
            if revision == self.revision {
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
