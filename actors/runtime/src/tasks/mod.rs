//! Everything that a node runs, so that all of it can be frozen or dropped at once.
//!
//! A grain whose turn suspends borrows a ractor actor, and gives it back when its queue is empty.
//! Memory therefore follows the number of busy grains, not of active ones.

pub(crate) mod pool;

use std::{
    cell::Cell,
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::{self, Poll, Wake, Waker},
};

use futures::future::BoxFuture;
use ractor::{ActorProcessingErr, ActorRef, ActorRuntime};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use self::pool::{Handover, Pool};
use crate::sync::Mutex;

type Work = BoxFuture<'static, ()>;

/// Turns nest on the caller's stack up to this depth, and then move to an actor.
const MAX_INLINE_DEPTH: u8 = 16;

/// Actors beyond this many stop as soon as they are idle.
const MAX_IDLE_ACTORS: usize = 1024;

thread_local!(static INLINE_DEPTH: Cell<u8> = const { Cell::new(0) });

/// Polls once on the caller's stack, unless that stack is already deep.
#[inline]
pub(crate) fn poll_inline<T>(
    waker: &Waker,
    poll: impl FnOnce(&mut task::Context<'_>) -> Poll<T>,
) -> Poll<T> {
    let depth = INLINE_DEPTH.get();
    if depth >= MAX_INLINE_DEPTH {
        waker.wake_by_ref();
        return Poll::Pending;
    }
    INLINE_DEPTH.set(depth + 1);
    let polled = poll(&mut task::Context::from_waker(waker));
    INLINE_DEPTH.set(depth);
    polled
}

/// Yields if this is an inline poll, so that the rest of the future runs on an actor.
pub(crate) async fn leave_caller() {
    poll_fn(|cx| {
        if INLINE_DEPTH.get() == 0 {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

pub(crate) struct Tasks {
    runtime: Handle,
    /// Set while paused or ended, so that the usual poll reads one flag.
    halted: AtomicBool,
    ended: CancellationToken,
    frozen: Mutex<Vec<Waker>>,
    actors: Mutex<Pool<Arc<Worker>>>,
}

impl Tasks {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            runtime: Handle::current(),
            halted: AtomicBool::new(false),
            ended: CancellationToken::new(),
            frozen: Mutex::default(),
            actors: Mutex::new(Pool::new(MAX_IDLE_ACTORS)),
        })
    }

    /// Runs a background task until it finishes or the node ends.
    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_boxed(Box::pin(task));
    }

    fn spawn_boxed(self: &Arc<Self>, mut task: BoxFuture<'static, ()>) {
        let tasks = self.clone();
        self.runtime.spawn(async move {
            tasks.ended.run_until_cancelled(tasks.gate(task.as_mut())).await;
        });
    }

    /// Starts a grain's work on the caller, and moves it to an actor if it suspends.
    pub fn start(self: &Arc<Self>, mut work: Work) {
        if self.is_halted() {
            self.hand_over(work);
        } else if poll_inline(Waker::noop(), |cx| work.as_mut().poll(cx)).is_pending() {
            self.hand_over_when_woken(work);
        }
    }

    /// Runs a grain's work on an actor.
    pub fn hand_over(self: &Arc<Self>, work: Work) {
        if let Some(worker) = self.lease() {
            worker.leave(work, true);
        }
    }

    /// Gives suspended work to an actor, which sleeps on until the work can continue. Waking it at
    /// once, beside the task that the work waits for, makes tokio rouse another thread.
    pub fn hand_over_when_woken(self: &Arc<Self>, mut work: Work) {
        let Some(worker) = self.lease() else { return };
        match poll_inline(&Waker::from(worker.clone()), |cx| work.as_mut().poll(cx)) {
            Poll::Pending => worker.leave(work, false),
            Poll::Ready(()) => self.give_back(worker),
        }
    }

    fn lease(self: &Arc<Self>) -> Option<Arc<Worker>> {
        let worker = self.actors.lock().lease(|id| self.spawn_actor(id))?;
        worker.inbox.lock().reset();
        Some(worker)
    }

    fn give_back(&self, worker: Arc<Worker>) {
        let unwanted = self.actors.lock().give_back(worker.id, worker);
        if let Some(worker) = unwanted {
            worker.actor.stop(None);
        }
    }

    fn spawn_actor(self: &Arc<Self>, id: u64) -> Option<Arc<Worker>> {
        let _runtime = self.runtime.enter();
        let own = Arc::new(OnceLock::new());
        let runner = Runner { tasks: self.clone(), worker: Arc::clone(&own) };
        let (actor, _) = ActorRuntime::spawn_instant(None, runner, ()).ok()?;
        Some(own.get_or_init(|| Arc::new(Worker { id, actor, inbox: Mutex::default() })).clone())
    }

    pub fn retire_idle_actors(&self) {
        let idle = self.actors.lock().retire_idle();
        idle.iter().for_each(|worker| worker.actor.stop(None));
    }

    /// Polls `work` only while the node runs.
    async fn gate(&self, mut work: Pin<&mut (dyn Future<Output = ()> + Send)>) {
        poll_fn(|cx| {
            if self.is_halted() {
                let mut frozen = self.frozen.lock();
                if self.is_halted() {
                    frozen.push(cx.waker().clone());
                    return Poll::Pending;
                }
            }
            work.as_mut().poll(cx)
        })
        .await;
    }

    /// Waits until the node is not paused.
    pub async fn running(&self) {
        self.ended.run_until_cancelled(self.gate(pin!(async {}))).await;
    }

    pub fn is_halted(&self) -> bool {
        self.halted.load(Ordering::Acquire)
    }

    pub fn pause(&self) {
        self.halted.store(true, Ordering::Release);
    }

    pub fn resume(&self) {
        let mut frozen = self.frozen.lock();
        self.halted.store(self.ended.is_cancelled(), Ordering::Release);
        let wakers = mem::take(&mut *frozen);
        drop(frozen);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Drops every task and turn without polling it again.
    pub fn end(&self) {
        self.pause();
        self.ended.cancel();
        let workers = self.actors.lock().close();
        for worker in workers {
            worker.actor.kill();
            let _unstarted = worker.inbox.lock().close();
        }
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

struct Worker {
    id: u64,
    actor: ActorRef<()>,
    /// The work travels beside the mailbox, because with ractor's `cluster` feature, which any
    /// crate in a build can turn on, a message must be serializable.
    inbox: Mutex<Handover<Work>>,
}

impl Worker {
    fn leave(&self, work: Work, is_ready: bool) {
        let left = self.inbox.lock().leave(work, is_ready);
        self.rouse_if(left.unwrap_or(false));
    }

    fn rouse_if(&self, has_work: bool) {
        if has_work {
            // This fails only if the node has just ended, and then the work is meant to be dropped.
            let _ = self.actor.cast(());
        }
    }
}

impl Wake for Worker {
    fn wake(self: Arc<Self>) {
        let has_work = self.inbox.lock().wake();
        self.rouse_if(has_work);
    }
}

struct Runner {
    tasks: Arc<Tasks>,
    worker: Arc<OnceLock<Arc<Worker>>>,
}

#[ractor::actor(message = ())]
impl Runner {
    async fn handle(
        &self,
        _myself: ActorRef<()>,
        _rouse: (),
        _state: &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let Some(worker) = self.worker.get() else { return Ok(()) };
        let work = worker.inbox.lock().take();
        if let Some(mut work) = work {
            self.tasks.gate(work.as_mut()).await;
            self.tasks.give_back(worker.clone());
        }
        Ok(())
    }
}
