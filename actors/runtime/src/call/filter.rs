//! Code that wraps every call to a silo's grains.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;

use crate::{Fault, GrainId, observe::Outcome};

/// Wraps each call on the silo that runs it, inside its turn. Filters run in the order in which
/// they were added, the first one outermost. Timers and reminders are not filtered.
///
/// ```
/// use grainery_runtime::{Call, Fault, Filter, Next, RequestContext};
///
/// struct RequireTenant;
///
/// #[async_trait::async_trait]
/// impl Filter for RequireTenant {
///     async fn call(&self, call: &Call, next: Next<'_>) -> Result<(), Fault> {
///         if RequestContext::current().get("tenant").is_none() {
///             return Err(Fault::Failed(format!("{} needs a tenant", call.method)));
///         }
///         next.run().await;
///         Ok(())
///     }
/// }
/// ```
#[async_trait]
pub trait Filter: Send + Sync + 'static {
    /// Passes the call on with [`Next::run`], or refuses it. An error replaces the reply.
    async fn call(&self, call: &Call, next: Next<'_>) -> Result<(), Fault>;
}

/// The call that a [`Filter`] wraps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The callee.
    pub grain: GrainId,
    /// The method's name.
    pub method: &'static str,
    /// The grain that waits for it, if there is one.
    pub caller: Option<GrainId>,
}

/// The remaining filters, and then the method.
pub struct Next<'a> {
    call: &'a Call,
    filters: &'a [Arc<dyn Filter>],
    method: BoxFuture<'a, Outcome>,
    verdict: &'a mut Verdict,
}

/// What the filters made of a call.
#[derive(Default)]
pub(super) struct Verdict {
    started: bool,
    outcome: Option<Outcome>,
}

impl Verdict {
    fn refuse(&mut self, fault: Fault) {
        let outcome = if self.started { Outcome::MaybeRan } else { Outcome::NotRun };
        self.outcome = Some(outcome(fault));
    }
}

impl<'a> Next<'a> {
    pub(super) fn new(
        call: &'a Call,
        filters: &'a [Arc<dyn Filter>],
        method: BoxFuture<'a, Outcome>,
        verdict: &'a mut Verdict,
    ) -> Self {
        Self { call, filters, method, verdict }
    }

    /// Runs the rest, and tells how it ended. A deferred reply counts as a success.
    pub async fn run(self) -> Outcome {
        let Self { call, filters, method, verdict } = self;
        if let Some((filter, rest)) = filters.split_first() {
            match filter.call(call, Next::new(call, rest, method, verdict)).await {
                Err(fault) => verdict.refuse(fault),
                Ok(()) if verdict.outcome.is_some() => {}
                Ok(()) => verdict.refuse(Fault::Failed("a filter dropped the call".into())),
            }
        } else {
            verdict.started = true;
            verdict.outcome = Some(method.await);
        }
        verdict.outcome.clone().unwrap_or(Outcome::MaybeRan(Fault::Aborted))
    }
}
