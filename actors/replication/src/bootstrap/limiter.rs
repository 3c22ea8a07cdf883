//! The rate limit on operators' re-seeds.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// The answer to a request for a re-seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReseedDecision {
    /// Whether the request reached the coordinator.
    pub triggered: bool,
    /// When the last honoured request was made: this one, if it triggered.
    pub last_requested_at: SystemTime,
    /// How long to wait before asking again, if it did not trigger.
    pub retry_after: Option<Duration>,
}

/// Remembers the last honoured request for each tree and source.
#[derive(Debug, Default)]
pub(crate) struct ReseedLimiter {
    honoured: BTreeMap<(String, String), (Instant, SystemTime)>,
}

impl ReseedLimiter {
    /// The refusal for a request that comes within `interval` of the last honoured one.
    pub(crate) fn refusal(
        &self,
        tree: &str,
        source: &str,
        interval: Duration,
        now: Instant,
    ) -> Option<ReseedDecision> {
        let &(then, last_requested_at) = self.honoured.get(&(tree.into(), source.into()))?;
        let remaining = interval.saturating_sub(now - then);
        (!remaining.is_zero()).then_some(ReseedDecision {
            triggered: false,
            last_requested_at,
            retry_after: Some(remaining),
        })
    }

    /// Starts a new interval.
    pub(crate) fn honour(
        &mut self,
        tree: &str,
        source: &str,
        now: Instant,
        wall_clock: SystemTime,
    ) -> ReseedDecision {
        self.honoured.insert((tree.into(), source.into()), (now, wall_clock));
        ReseedDecision { triggered: true, last_requested_at: wall_clock, retry_after: None }
    }
}
