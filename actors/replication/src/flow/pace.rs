use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use crate::{Hints, ReplicationOptions, flow::BatchController};

/// When a shipper may next send to its peer, and how much: the receiver's hints, the batch
/// controller and the backoff, combined.
#[derive(Debug)]
pub struct Pace {
    max_in_flight: usize,
    controller: BatchController,
    suggestion: Option<usize>,
    fresh_delays: ExponentialBuilder,
    delays: ExponentialBackoff,
    backoff_until: Option<Instant>,
    paused_until: Option<Instant>,
}

impl Pace {
    /// Full speed. `seed` draws the jitter, which adds up to as much again to each backoff.
    pub fn new(options: &ReplicationOptions, seed: u64) -> Self {
        let fresh_delays = ExponentialBuilder::new()
            .with_min_delay(options.ship_backoff_initial)
            .with_max_delay(options.ship_backoff_max)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(seed);
        Self {
            max_in_flight: options.ship_max_in_flight,
            controller: BatchController::new(options),
            suggestion: None,
            fresh_delays,
            delays: fresh_delays.build(),
            backoff_until: None,
            paused_until: None,
        }
    }

    /// The most records for the next batch.
    pub fn batch_size(&self) -> usize {
        self.controller.size().min(self.suggestion.unwrap_or(usize::MAX))
    }

    /// How many batches may be unacknowledged.
    pub fn window(&self) -> usize {
        if self.suggestion.is_some() { 1 } else { self.max_in_flight }
    }

    /// When a pause or backoff that is running at `now` ends.
    pub fn held_until(&self, now: Instant) -> Option<Instant> {
        self.backoff_until.max(self.paused_until).filter(|until| *until > now)
    }

    /// Takes the hints from an ack, in place of the last ones.
    pub fn hinted(&mut self, hints: Hints, now: Instant) {
        self.suggestion = hints.batch_size();
        self.paused_until = self.paused_until.max(hints.pause().map(|pause| now + pause));
    }

    /// A batch was acknowledged.
    pub fn batch_acked(&mut self, latency: Duration) {
        self.controller.acked(latency);
        self.recovered();
    }

    /// A batch was lost or refused.
    pub fn batch_failed(&mut self) {
        self.controller.failed();
    }

    /// Holds the next send for longer than the last time.
    pub fn back_off(&mut self, now: Instant) {
        self.backoff_until = self.delays.next().map(|delay| now + delay);
    }

    /// Clears the backoff. A pause stays.
    pub fn recovered(&mut self) {
        self.delays = self.fresh_delays.build();
        self.backoff_until = None;
    }
}
