//! Everything that a node runs, so that all of it can be frozen or dropped at once.
//!
//! A grain whose turn suspends borrows a ractor actor, and gives it back when its queue is empty.
//! Memory therefore follows the number of busy grains, not of active ones.

use std::{
    cell::Cell,
    collections::BTreeMap,
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{self, Poll, Waker},
};

use futures::future::BoxFuture;
use ractor::{ActorProcessingErr, ActorRef, ActorRuntime};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::sync::Mutex;

/// Turns nest on the caller's stack up to this depth, and then move to an actor.
const MAX_INLINE_DEPTH: u8 = 16;

/// Actors beyond this many stop as soon as they are idle.
const MAX_IDLE_ACTORS: usize = 1024;

thread_local!(static INLINE_DEPTH: Cell<u8> = const { Cell::new(0) });

/// Polls once on the caller's stack, unless that stack is already deep. Whoever takes over a
/// pending future polls it again at once, so no waker is needed here.
pub(crate) fn poll_inline<T>(poll: impl FnOnce(&mut task::Context<'_>) -> Poll<T>) -> Poll<T> {
    let depth = INLINE_DEPTH.get();
    if depth >= MAX_INLINE_DEPTH {
        return Poll::Pending;
    }
    INLINE_DEPTH.set(depth + 1);
    let polled = poll(&mut task::Context::from_waker(Waker::noop()));
    INLINE_DEPTH.set(depth);
    polled
}

/// Suspends if this is an inline poll, so that the rest of the future runs on an actor.
pub(crate) async fn leave_caller() {
    poll_fn(|_| if INLINE_DEPTH.get() > 0 { Poll::Pending } else { Poll::Ready(()) }).await;
}

pub(crate) struct Tasks {
    runtime: Handle,
    /// Set while paused or ended, so that the usual poll reads one flag.
    halted: AtomicBool,
    ended: CancellationToken,
    frozen: Mutex<Vec<Waker>>,
    actors: Mutex<Pool<Worker>>,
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
    pub fn start(self: &Arc<Self>, mut work: BoxFuture<'static, ()>) {
        if self.is_halted() || poll_inline(|cx| work.as_mut().poll(cx)).is_pending() {
            self.hand_over(work);
        }
    }

    /// Runs a grain's work on an actor.
    pub fn hand_over(self: &Arc<Self>, work: BoxFuture<'static, ()>) {
        let worker = self.actors.lock().lease(|id| self.spawn_actor(id));
        if let Some((_, worker)) = worker {
            *worker.work.lock() = Some(work);
            // This fails only if the node has just ended, and then the work is meant to be dropped.
            let _ = worker.actor.cast(());
        }
    }

    fn spawn_actor(self: &Arc<Self>, id: u64) -> Option<Worker> {
        let _runtime = self.runtime.enter();
        let work = Arc::new(Mutex::new(None));
        let runner = Runner { id, tasks: self.clone(), work: Arc::clone(&work) };
        let (actor, _) = ActorRuntime::spawn_instant(None, runner, ()).ok()?;
        Some(Worker { actor, work })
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
        workers.iter().for_each(|worker| worker.actor.kill());
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

#[derive(Clone)]
struct Worker {
    actor: ActorRef<()>,
    /// The work travels beside the mailbox, because with ractor's `cluster` feature, which any
    /// crate in a build can turn on, a message must be serializable.
    work: Arc<Mutex<Option<BoxFuture<'static, ()>>>>,
}

struct Runner {
    id: u64,
    tasks: Arc<Tasks>,
    work: Arc<Mutex<Option<BoxFuture<'static, ()>>>>,
}

#[ractor::actor(message = ())]
impl Runner {
    async fn handle(
        &self,
        myself: ActorRef<()>,
        _wake: (),
        _state: &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let work = self.work.lock().take();
        if let Some(mut work) = work {
            self.tasks.gate(work.as_mut()).await;
        }
        if !self.tasks.actors.lock().give_back(self.id) {
            myself.stop(None);
        }
        Ok(())
    }
}

/// Which actors exist, and which of them are free. Only a free one is ever stopped, because
/// ractor drops whatever is in the mailbox of an actor that stops.
pub(crate) struct Pool<W> {
    all: BTreeMap<u64, W>,
    idle: Vec<u64>,
    max_idle: usize,
    next_id: u64,
    closed: bool,
}

impl<W: Clone> Pool<W> {
    pub fn new(max_idle: usize) -> Self {
        Self { all: BTreeMap::new(), idle: Vec::new(), max_idle, next_id: 0, closed: false }
    }

    pub fn lease(&mut self, spawn: impl FnOnce(u64) -> Option<W>) -> Option<(u64, W)> {
        if self.closed {
            return None;
        }
        if let Some(id) = self.idle.pop() {
            return Some((id, self.all.get(&id)?.clone()));
        }
        self.next_id += 1;
        let worker = spawn(self.next_id)?;
        self.all.insert(self.next_id, worker.clone());
        Some((self.next_id, worker))
    }

    /// Returns whether the actor is kept.
    pub fn give_back(&mut self, id: u64) -> bool {
        let keep = !self.closed && self.idle.len() < self.max_idle;
        if keep {
            self.idle.push(id);
        } else {
            self.all.remove(&id);
        }
        keep
    }

    pub fn retire_idle(&mut self) -> Vec<W> {
        self.idle.drain(..).filter_map(|id| self.all.remove(&id)).collect()
    }

    pub fn close(&mut self) -> Vec<W> {
        self.closed = true;
        mem::take(&mut self.all).into_values().collect()
    }
}
