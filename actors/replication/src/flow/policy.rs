//! How a receiver decides what to ask of its senders.

use std::{error::Error, panic::AssertUnwindSafe, time::Duration};

use async_trait::async_trait;
use futures::FutureExt;
use grainery_tree::WalState;
use serde::{Deserialize, Serialize};

use crate::ReplicationOptions;

/// What a receiver asks of a sender, until its next ack. Both are optional on the wire, and zero
/// or less counts as absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hints {
    /// The most records for the next batch. It also narrows the window to one batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggested_batch_size: Option<i32>,
    /// How long to wait before the next push.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_for_ms: Option<i32>,
}

impl Hints {
    /// Full speed.
    pub const NONE: Self = Self { suggested_batch_size: None, pause_for_ms: None };

    /// The longest pause that a sender obeys before it asks again.
    pub const MAX_PAUSE: Duration = Duration::from_secs(300);

    /// The suggested size, if it is positive.
    pub fn batch_size(self) -> Option<usize> {
        positive(self.suggested_batch_size).map(|size| size as usize)
    }

    /// The pause, if it is positive.
    pub fn pause(self) -> Option<Duration> {
        positive(self.pause_for_ms).map(|ms| Duration::from_millis(ms as u64).min(Self::MAX_PAUSE))
    }
}

fn positive(hint: Option<i32>) -> Option<i32> {
    hint.filter(|value| *value > 0)
}

/// What a [`FlowControlPolicy`] is told about a push, or about a snapshot's chunk.
#[derive(Clone, Copy, Debug)]
pub struct FlowContext<'a> {
    /// The tree's logical name.
    pub tree: &'a str,
    /// The site at the other end.
    pub origin: &'a str,
    /// The records given to the applier, duplicates and refused ones included. A heartbeat has 0.
    pub entry_count: usize,
    /// How long the applier took. It is zero where nothing was timed.
    pub apply_duration: Duration,
    /// The state of the tree's log, unless it could not be read.
    pub wal_state: Option<WalState>,
    /// The tree's options on this site.
    pub options: &'a ReplicationOptions,
}

/// Why a policy gave no answer.
pub type PolicyError = Box<dyn Error + Send + Sync>;

/// Chooses the hints for an ack. It is called concurrently for different trees and origins.
///
/// A policy cannot fail a push: if it returns an error, panics or outlasts
/// [`policy_timeout`](ReplicationOptions::policy_timeout), a warning is logged and the ack carries
/// no hints.
#[async_trait]
pub trait FlowControlPolicy: Send + Sync + 'static {
    /// The hints for this push's ack.
    async fn evaluate(&self, push: FlowContext<'_>) -> Result<Hints, PolicyError>;
}

pub(crate) async fn consult(policy: &dyn FlowControlPolicy, push: FlowContext<'_>) -> Hints {
    let evaluation = AssertUnwindSafe(async { policy.evaluate(push).await }).catch_unwind();
    let cause = match tokio::time::timeout(push.options.policy_timeout, evaluation).await {
        Ok(Ok(Ok(hints))) => return hints,
        Ok(Ok(Err(error))) => error.to_string(),
        Ok(Err(_)) => "it panicked".into(),
        Err(_) => "it timed out".into(),
    };
    tracing::warn!(tree = push.tree, origin = push.origin, cause, "the flow-control policy failed");
    Hints::NONE
}

/// Never hints.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoOpPolicy;

#[async_trait]
impl FlowControlPolicy for NoOpPolicy {
    async fn evaluate(&self, _: FlowContext<'_>) -> Result<Hints, PolicyError> {
        Ok(Hints::NONE)
    }
}

/// The default policy: slows senders as the tree's log comes under pressure, by the tree's
/// [`SaturationOptions`].
#[derive(Clone, Copy, Debug, Default)]
pub struct SaturationPolicy;

#[async_trait]
impl FlowControlPolicy for SaturationPolicy {
    async fn evaluate(&self, push: FlowContext<'_>) -> Result<Hints, PolicyError> {
        let ReplicationOptions { saturation, ship_batch_size, .. } = *push.options;
        Ok(push.wal_state.map_or(Hints::NONE, |state| saturation.hints(state, ship_batch_size)))
    }
}

/// The hints that [`SaturationPolicy`] gives. A size is clamped to between 1 and
/// [`ship_batch_size`](ReplicationOptions::ship_batch_size); a pause of zero or less is no pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SaturationOptions {
    /// The share of the batch size to suggest while throttled, from 0 to 1.
    pub throttled_batch_ratio: f64,
    /// The pause while throttled.
    pub throttled_pause_ms: i32,
    /// The batch size to suggest while saturated.
    pub saturated_batch_size: usize,
    /// The pause while saturated.
    pub saturated_pause_ms: i32,
}

impl SaturationOptions {
    /// The default [`throttled_batch_ratio`](Self::throttled_batch_ratio).
    pub const DEFAULT_THROTTLED_BATCH_RATIO: f64 = 0.5;
    /// The default [`throttled_pause_ms`](Self::throttled_pause_ms).
    pub const DEFAULT_THROTTLED_PAUSE_MS: i32 = 50;
    /// The default [`saturated_batch_size`](Self::saturated_batch_size).
    pub const DEFAULT_SATURATED_BATCH_SIZE: usize = 1;
    /// The default [`saturated_pause_ms`](Self::saturated_pause_ms).
    pub const DEFAULT_SATURATED_PAUSE_MS: i32 = 500;

    fn hints(self, state: WalState, batch_size: usize) -> Hints {
        let (size, pause_ms) = match state {
            WalState::Healthy => return Hints::NONE,
            WalState::Throttled => {
                let size = (batch_size as f64 * self.throttled_batch_ratio).ceil();
                (size as usize, self.throttled_pause_ms)
            }
            WalState::Saturated => (self.saturated_batch_size, self.saturated_pause_ms),
        };
        Hints {
            suggested_batch_size: size.min(batch_size).max(1).try_into().ok(),
            pause_for_ms: positive(Some(pause_ms)),
        }
    }

    pub(crate) fn pause(self, state: WalState) -> Option<Duration> {
        self.hints(state, 1).pause()
    }
}

impl Default for SaturationOptions {
    fn default() -> Self {
        Self {
            throttled_batch_ratio: Self::DEFAULT_THROTTLED_BATCH_RATIO,
            throttled_pause_ms: Self::DEFAULT_THROTTLED_PAUSE_MS,
            saturated_batch_size: Self::DEFAULT_SATURATED_BATCH_SIZE,
            saturated_pause_ms: Self::DEFAULT_SATURATED_PAUSE_MS,
        }
    }
}
