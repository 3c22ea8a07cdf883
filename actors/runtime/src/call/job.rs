//! A call that waits in a queue, whatever its method.

use std::marker::PhantomData;

use futures::future::BoxFuture;
use tracing::Span;

use super::{
    Call, Deferred, Encoded, Lineage, Next, Promise, ReplyTo,
    encoded::{decode_result, encode},
    filter::Verdict,
};
use crate::{
    Access, Error, Fault, Method, Turn,
    activation::{Queued, Slot},
    grain::Instance,
    observe::Outcome,
    time::Uptime,
};

pub(crate) struct Job {
    pub method: &'static str,
    pub access: Access,
    pub inline: bool,
    pub deadline: Uptime,
    pub lineage: Lineage,
    pub span: Span,
    /// How often it has been sent to a silo that did not have the grain.
    pub detours: u32,
    pub body: Body,
}

pub(crate) enum Body {
    Typed(Box<dyn Typed>),
    Encoded(Box<Encoded>),
}

/// What a job is for, which its method's name tells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Call,
    /// Belongs to one activation, and ends with it.
    Timer,
    /// Not worth activating the grain for.
    Deactivate,
    System,
}

impl Role {
    pub const TIMER: &str = "$timer";
    pub const DEACTIVATE: &str = "$deactivate";
}

/// A job whose arguments and reply are still Rust values.
pub(crate) trait Typed: Send {
    /// Runs the method and keeps its reply.
    fn run<'a>(&'a mut self, grain: &'a mut Instance) -> BoxFuture<'a, Outcome>;

    /// Sends the failure, or else the reply that `run` kept.
    fn answer(self: Box<Self>, failure: Option<Error>);

    /// Readies it for another node. If that fails, the caller has been told.
    fn encode(self: Box<Self>) -> Option<Encoded>;
}

impl Queued for Job {
    fn access(&self) -> Access {
        self.access
    }
}

impl Job {
    pub fn new(method: &'static str, deadline: Uptime, lineage: Lineage, body: Body) -> Self {
        let (access, inline, span) = (Access::Exclusive, true, Span::current());
        Self { method, access, inline, deadline, lineage, span, detours: 0, body }
    }

    pub fn timer(tick: impl Typed + 'static) -> Self {
        Self::new(Role::TIMER, Uptime::NEVER, Lineage::default(), Body::Typed(Box::new(tick)))
    }

    pub fn call<G: 'static, M: Method<G>>(
        args: M::Args,
        deadline: Uptime,
        lineage: Lineage,
    ) -> (Self, Deferred<M::Ok, M::Err>) {
        let (promise, reply) = Deferred::new();
        let call = TypedCall::<G, M> { args: Some(args), reply: None, promise, grain: PhantomData };
        let job = Self::new(M::NAME, deadline, lineage, Body::Typed(Box::new(call)));
        (Self { access: M::ACCESS, inline: M::INLINE, ..job }, reply)
    }

    pub fn role(&self) -> Role {
        match self.method {
            method if !method.starts_with('$') => Role::Call,
            Role::TIMER => Role::Timer,
            Role::DEACTIVATE => Role::Deactivate,
            _ => Role::System,
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(&self.body, Body::Encoded(call) if matches!(call.reply_to, ReplyTo::Remote { .. }))
    }

    /// Whether another node has named this one as the grain's host.
    pub fn was_directed_here(&self) -> bool {
        self.detours > 0 || self.is_remote()
    }

    /// Serializes the arguments, and binds the call to the method of that name on this node.
    pub fn encoded(mut self, slot: &Slot) -> Option<Self> {
        let mut call = match self.body {
            Body::Typed(call) => Box::new(call.encode()?),
            Body::Encoded(call) => call,
        };
        call.handler = slot.kind.handler(&call.method);
        if let Some(handler) = call.handler {
            (self.method, self.access, self.inline) =
                (handler.name, handler.access, handler.inline);
        }
        Some(Self { body: Body::Encoded(call), ..self })
    }

    /// Runs the filters and the method.
    pub async fn run(&mut self, grain: &mut Instance, slot: &Slot) -> Outcome {
        let filters = &slot.node().filters;
        let is_filtered = !filters.is_empty() && self.role() == Role::Call;
        let method = match &mut self.body {
            Body::Typed(call) => call.run(grain),
            Body::Encoded(call) => Box::pin(call.run(grain)),
        };
        if !is_filtered {
            return method.await;
        }
        let call = Call { grain: slot.id(), method: self.method, caller: self.lineage.caller() };
        // Boxed, so that a silo without filters allocates no room for them in every turn.
        Box::pin(
            async move { Next::new(&call, filters, method, &mut Verdict::default()).run().await },
        )
        .await
    }

    pub fn finish(self, outcome: Outcome, slot: &Slot) {
        let failure = match outcome {
            Outcome::NotRun(fault) => Error::NotRun(fault),
            Outcome::MaybeRan(fault) => Error::MaybeRan(fault),
            Outcome::Ok | Outcome::GrainError => {
                return match self.body {
                    Body::Typed(call) => call.answer(None),
                    Body::Encoded(call) => call.answer(slot.node(), self.deadline),
                };
            }
        };
        self.fail(failure);
    }

    pub fn fail(self, failure: Error) {
        match self.body {
            Body::Typed(call) => call.answer(Some(failure)),
            Body::Encoded(call) => call.reply_to.send(Err(failure.widen())),
        }
    }

    pub fn refuse(self, fault: Fault) {
        self.fail(Error::NotRun(fault));
    }
}

struct TypedCall<G, M: Method<G>> {
    args: Option<M::Args>,
    reply: Option<Deferred<M::Ok, M::Err>>,
    promise: Promise<M::Ok, M::Err>,
    grain: PhantomData<fn() -> G>,
}

impl<G: 'static, M: Method<G>> Typed for TypedCall<G, M> {
    fn run<'a>(&'a mut self, grain: &'a mut Instance) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let Some(args) = self.args.take() else { return Outcome::MaybeRan(Fault::Aborted) };
            self.reply.insert(M::run(Turn::new(grain), args).await).outcome_so_far()
        })
    }

    fn answer(self: Box<Self>, failure: Option<Error>) {
        let failure = failure.map(|error| Deferred::verbatim(Err(error.widen())));
        if let Some(reply) = failure.or(self.reply) {
            self.promise.forward(reply);
        }
    }

    fn encode(self: Box<Self>) -> Option<Encoded> {
        match encode(self.args.as_ref()?) {
            Ok(args) => {
                let promise = self.promise;
                let reply =
                    move |result| promise.forward(Deferred::verbatim(decode_result(result)));
                Some(Encoded::new(M::NAME.into(), args, ReplyTo::Local(Box::new(reply))))
            }
            Err(fault) => {
                self.answer(Some(Error::NotRun(fault)));
                None
            }
        }
    }
}
