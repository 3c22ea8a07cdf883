//! The caller's side of a call, and the inline turn that makes most calls cheap.

use std::{
    any::TypeId,
    fmt,
    marker::PhantomData,
    ops::Deref,
    pin::pin,
    sync::Arc,
    task::{Poll, Waker},
};

use futures::FutureExt;
use tokio::{task::coop, time::timeout_at};
use tracing::{Instrument, Span};

use super::{Deferred, Frame, Job, Lineage};
use crate::{
    Error, Fault, Grain, GrainId, Key, Message, Method, Result, StreamHandle, Streaming, Turn,
    activation::{Deactivate, Launch, Lent, Slot, Wake, move_to},
    observe::{Event, Outcome},
    tasks::poll_inline,
    time::Uptime,
    transport::NodeId,
};

/// A task yields after 128 units of tokio's budget, and each yield rouses another thread, which
/// costs as much as a hundred inline calls.
const CALLS_PER_BUDGET_UNIT: u64 = 32;

/// Names a grain, wherever it is and whether or not it is active. Every typed reference
/// dereferences to one.
pub struct GrainRef<G> {
    slot: Arc<Slot>,
    /// False where this node lacks the type or has a fake under its name, so values are serialized.
    native: bool,
    /// Copied here, so that a call's first touch of its slot is to lock it.
    observed: bool,
    grain: PhantomData<fn() -> G>,
}

impl<G: Grain> GrainRef<G> {
    pub(crate) fn new(slot: Arc<Slot>) -> Self {
        let native = slot.kind.code.is_some_and(|code| code.type_id == TypeId::of::<G>());
        let observed = slot.node().observer.is_some();
        Self { slot, native, observed, grain: PhantomData }
    }

    /// The grain's key.
    ///
    /// # Panics
    /// If the key's [`Key::from_text`] does not invert its [`Key::to_text`].
    pub fn key(&self) -> G::Key {
        G::Key::from_text(&self.slot.key).expect("`Key::from_text` reads what `to_text` wrote")
    }

    /// The grain's type and key, as text.
    pub fn id(&self) -> GrainId {
        self.slot.id()
    }

    /// Calls a method. The call is sent when the future is first polled, and from then on runs
    /// whether or not the future is kept.
    pub fn call<M: Method<G>>(
        &self,
        args: M::Args,
    ) -> impl Future<Output = Result<M::Ok, M::Err>> + Send {
        call::<G, M>(&self.slot, self.native, self.observed, args)
    }

    /// Sends a call without waiting for it. It runs at most once, and its result is dropped.
    ///
    /// # Errors
    /// If it is refused at once, as when the grain is here and its queue is full.
    pub fn tell<M: Method<G>>(&self, args: M::Args) -> Result<()> {
        let deadline = self.slot.deadline();
        let (job, reply) = Job::call::<G, M>(args, deadline, Lineage::detached());
        submit(&self.slot, self.native, job, Launch::OnActor);
        match reply.wait().now_or_never() {
            Some(Err(Error::NotRun(fault))) => Err(Error::NotRun(fault)),
            _ => Ok(()),
        }
    }

    /// Calls a method that opens a stream.
    pub async fn stream<M, T, E>(&self, args: M::Args) -> Result<Streaming<T, E>, E>
    where
        M: Method<G, Ok = StreamHandle, Err = E>,
        T: Message,
        E: Message,
    {
        let handle = self.call::<M>(args).await?;
        Ok(handle.consume(self.slot.node(), self.slot.kind.options.call_timeout))
    }

    /// The silo that hosts the grain, which this activates if need be.
    pub async fn location(&self) -> Result<NodeId> {
        call_encoded::<Wake>(&self.slot, ()).await
    }

    /// Deactivates the grain if it is active, and waits until that is done.
    pub async fn deactivate(&self) -> Result<()> {
        call_encoded::<Deactivate>(&self.slot, ()).await
    }

    /// Deactivates the grain and activates it on `silo`. Its queued calls go with it.
    pub async fn move_to(&self, silo: &NodeId) -> Result<()> {
        move_to(&self.slot, silo).await
    }
}

impl<G: Grain, R: Deref<Target = GrainRef<G>>> From<&R> for GrainId {
    fn from(grain: &R) -> Self {
        grain.id()
    }
}

impl From<&GrainId> for GrainId {
    fn from(grain: &GrainId) -> Self {
        grain.clone()
    }
}

impl<G> Clone for GrainRef<G> {
    fn clone(&self) -> Self {
        Self { slot: self.slot.clone(), ..*self }
    }
}

impl<G> fmt::Debug for GrainRef<G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.slot.id(), f)
    }
}

/// Calls one of the methods that every grain has.
pub(crate) async fn call_encoded<M: Method<()>>(
    slot: &Arc<Slot>,
    args: M::Args,
) -> Result<M::Ok, M::Err> {
    call::<(), M>(slot, false, true, args).await
}

async fn call<G: 'static, M: Method<G>>(
    slot: &Arc<Slot>,
    native: bool,
    maybe_observed: bool,
    args: M::Args,
) -> Result<M::Ok, M::Err> {
    let mut watch = if maybe_observed { Watch::begin(slot, M::NAME) } else { Watch(None) };
    let lent = if native && M::INLINE { slot.enter(M::ACCESS) } else { None };
    let pays = lent.as_ref().is_none_or(|lent| lent.epoch.is_multiple_of(CALLS_PER_BUDGET_UNIT));
    let mut deadline = None;
    let reply = match lent {
        Some(lent) => take_turn::<G, M>(slot, lent, args),
        None => {
            let deadline = *deadline.insert(slot.deadline());
            let (job, reply) = Job::call::<G, M>(args, deadline, Lineage::current());
            submit(slot, native, job, Launch::Inline);
            reply
        }
    };
    let result = match reply.into_value() {
        // The usual way out. It keeps nothing across an await, so the value stays in registers.
        Ok(value) if !pays => {
            watch.end(|| Outcome::Ok);
            return Ok(value);
        }
        Ok(value) => Ok(value),
        Err(reply) => wait(slot, reply, deadline).await,
    };
    watch.end(|| Outcome::of(&result));
    // A loop of inline calls must not starve its thread. Yielding before the call was sent could
    // reorder calls that a caller polls together.
    if pays {
        coop::consume_budget().await;
    }
    result
}

fn submit(slot: &Arc<Slot>, native: bool, job: Job, launch: Launch) {
    if let Some(job) = if native { Some(job) } else { job.encoded(slot) } {
        slot.submit(job, launch);
    }
}

/// Runs the turn on the caller, and hands it to an actor only if it suspends.
#[inline]
fn take_turn<G: 'static, M: Method<G>>(
    slot: &Arc<Slot>,
    Lent { mut grain, epoch }: Lent,
    args: M::Args,
) -> Deferred<M::Ok, M::Err> {
    slot.turn_started(M::NAME);
    let lineage = Lineage::current();
    let turn = async move {
        let reply = M::run(Turn::new(&mut grain), args).await;
        (grain, reply)
    };
    let settle = |slot: &Slot, ended: std::result::Result<_, String>| match ended {
        Ok((grain, reply)) => (Some(grain), reply),
        Err(panic) => (None, Deferred::verbatim(Err(Error::MaybeRan(slot.panicked(panic))))),
    };
    let end_here = |ended| {
        let (grain, reply) = settle(slot, ended);
        if let Some(step) = slot.leave(grain, M::NAME, false) {
            slot.launch(step, Launch::OnActor);
        }
        reply
    };
    let frame = Frame::turn(slot, epoch, &lineage);
    if !M::SUSPENDS {
        let ended = frame.run(pin!(turn)).now_or_never();
        return end_here(ended.unwrap_or_else(|| Err("it waited, despite `SUSPENDS`".into())));
    }
    let mut turn = Box::pin(turn);
    if let Poll::Ready(ended) = poll_inline(Waker::noop(), |cx| frame.poll(turn.as_mut(), cx)) {
        return end_here(ended);
    }
    slot.state.lock().on_caller = false;
    let (promise, deferred) = Deferred::new();
    let (own, span) = (slot.clone(), Span::current());
    slot.node().tasks.hand_over_when_woken(Box::pin(async move {
        let frame = Frame::turn(&own, epoch, &lineage);
        let (grain, reply) = settle(&own, frame.run(turn).instrument(span).await);
        let next = own.leave(grain, M::NAME, true);
        promise.forward(reply);
        if let Some(step) = next {
            Box::pin(own.drive(step)).await;
        }
    }));
    deferred
}

async fn wait<T, E>(slot: &Slot, reply: Deferred<T, E>, deadline: Option<Uptime>) -> Result<T, E> {
    let mut reply = pin!(reply.wait());
    if let Some(result) = reply.as_mut().now_or_never() {
        return result;
    }
    let deadline = slot.node().instant(deadline.unwrap_or_else(|| slot.deadline()));
    if let Ok(result) = timeout_at(deadline, reply.as_mut()).await {
        return result;
    }
    // If the call is still queued here, this refuses it, and the caller learns that it did not run.
    slot.expire();
    coop::unconstrained(reply).now_or_never().unwrap_or(Err(Error::MaybeRan(Fault::Timeout)))
}

/// Tells the observer when a caller starts and stops waiting.
struct Watch<'a>(Option<(&'a Slot, u64)>);

impl<'a> Watch<'a> {
    #[inline]
    fn begin(slot: &'a Slot, method: &'static str) -> Self {
        let node = slot.node();
        Self(node.observer.as_ref().map(|observer| {
            let (call, caller) = (node.next_id(), Lineage::current().caller());
            observer.event(Event::Called { call, caller, grain: slot.id(), method });
            (slot, call)
        }))
    }

    #[inline]
    fn end(&mut self, outcome: impl FnOnce() -> Outcome) {
        if let Some((slot, call)) = self.0.take() {
            slot.node().observe(|| Event::Returned { call, outcome: Some(outcome()) });
        }
    }
}

impl Drop for Watch<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((slot, call)) = self.0 {
            slot.node().observe(|| Event::Returned { call, outcome: None });
        }
    }
}
