//! A view into a running node, for traces and staged races. The test cluster is built on it.

use std::{fmt, sync::Arc};

use async_trait::async_trait;

use crate::{DeactivationReason, Fault, GrainId, storage::StorageError, transport::NodeId};

/// Watches one node. Without an observer, the runtime builds no events.
#[async_trait]
pub trait Observer: Send + Sync + 'static {
    /// Something happened. This must not call back into the runtime.
    fn event(&self, event: Event);

    /// A grain has reached a point in its life, and waits there until this returns.
    async fn checkpoint(&self, _grain: &GrainId, _point: Point) {}
}

/// A place where an [`Observer`] can hold a grain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Point {
    /// Registered in the directory, with its state not yet loaded.
    Activating,
    /// About to commit a write.
    BeforeWrite,
    /// Its write is durable, but it has not been told.
    AfterWrite,
    /// Its turns have finished, and its deactivation hook has not begun.
    Deactivating,
}

/// What an [`Observer`] is told.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's line covers its fields")]
pub enum Event {
    /// A call was made on this node, by a grain or by a client. `call` is unique within the node.
    Called { call: u64, caller: Option<GrainId>, grain: GrainId, method: &'static str },
    /// The caller stopped waiting: with the outcome, or with `None` because it dropped the call.
    Returned { call: u64, outcome: Option<Outcome> },
    /// A turn began on this node. A timer's tick has the method `$timer`, a reminder's `$reminder`.
    TurnStarted { grain: GrainId, method: &'static str },
    /// That turn ended.
    TurnEnded { grain: GrainId, method: &'static str },
    /// The grain's state is loaded and its hook has run.
    Activated { grain: GrainId },
    /// Loading or the hook failed.
    ActivationFailed { grain: GrainId, fault: Fault },
    /// The activation has ended.
    Deactivated { grain: GrainId, reason: DeactivationReason },
    /// The grain's commit of these keys returned.
    Wrote { grain: GrainId, keys: Vec<String>, result: Result<(), StorageError> },
    /// The grain's code panicked, in a turn, a hook or a task of its own.
    Panicked { grain: GrainId, message: String },
    /// This node adopted a new membership view.
    ViewChanged { version: u64, active: Arc<[NodeId]> },
    /// This silo learned that the cluster had declared it dead, and stopped.
    Evicted,
}

/// How a call ended, without its value.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The method returned a value.
    Ok,
    /// The method returned its own typed error.
    GrainError,
    /// The method did not run.
    NotRun(Fault),
    /// The method may have run.
    MaybeRan(Fault),
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ok => f.write_str("ok"),
            Self::GrainError => f.write_str("the grain's own error"),
            Self::NotRun(fault) => write!(f, "did not run: {fault}"),
            Self::MaybeRan(fault) => write!(f, "may have run: {fault}"),
        }
    }
}
