//! Turns queued bytes and commit latency into the log's state. It takes the time as an argument.

use std::time::Duration;

use tokio::time::Instant;

use super::WalState;
use crate::GateOptions;

#[derive(Default)]
pub(super) struct Pressure {
    state: WalState,
    /// When the commit that is under way began.
    committing_since: Option<Instant>,
    /// When the last commit ended, and how long it took.
    last: Option<(Instant, Duration)>,
}

impl Pressure {
    pub fn commit_began(&mut self, now: Instant) {
        self.committing_since = Some(now);
    }

    pub fn commit_ended(&mut self, now: Instant) {
        self.last = self.committing_since.take().map(|since| (now, now - since));
    }

    /// How long the commit that is under way has taken.
    pub fn stalled_for(&self, now: Instant) -> Duration {
        self.committing_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// `waited` is how long the first write at the gate has been there.
    pub fn measure(
        &mut self,
        options: &GateOptions,
        now: Instant,
        bytes: usize,
        waited: Duration,
    ) -> WalState {
        // An idle log has no commits to show that the disk has recovered, so a reading ages out.
        let is_recent = |&(ended, took): &(Instant, Duration)| {
            now - ended <= options.saturated_latency.max(took)
        };
        let last = self.last.filter(is_recent).map_or(Duration::ZERO, |(_, took)| took);
        let latency = last.max(self.stalled_for(now)).max(waited);
        let reaches = |state, most_bytes: usize, longest: Duration| {
            let share: u32 = if self.state >= state { 2 } else { 1 };
            bytes >= most_bytes / share as usize || latency >= longest / share
        };
        self.state =
            if reaches(WalState::Saturated, options.saturated_bytes, options.saturated_latency) {
                WalState::Saturated
            } else if reaches(
                WalState::Throttled,
                options.throttled_bytes,
                options.throttled_latency,
            ) {
                WalState::Throttled
            } else {
                WalState::Healthy
            };
        self.state
    }
}
