//! Which faults a bootstrap outlasts, and for how long.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::{ReplicationError, RetryOptions};

/// Tells the faults that are worth retrying from those that fail a bootstrap at once.
///
/// The default is [`ReplicationError::is_transient`]. A closure will do, and can build on it:
/// `|error: &ReplicationError| error.is_transient() || is_ours(error)`.
pub trait FaultClassifier: Send + Sync + 'static {
    /// Whether to try again.
    fn is_transient(&self, error: &ReplicationError) -> bool;
}

impl<F: Fn(&ReplicationError) -> bool + Send + Sync + 'static> FaultClassifier for F {
    fn is_transient(&self, error: &ReplicationError) -> bool {
        self(error)
    }
}

/// The attempts that a bootstrap has left.
///
/// Progress renews them, so a long drain outlasts a flaky link. Starting over never does, so a
/// bootstrap whose exports keep being voided ends.
#[derive(Debug)]
pub(crate) struct Attempts {
    fresh_delays: ExponentialBuilder,
    delays: ExponentialBackoff,
    restarts_left: usize,
}

impl Attempts {
    pub(crate) fn new(options: RetryOptions, seed: u64) -> Self {
        let retries = options.max_attempts.saturating_sub(1);
        let fresh_delays = options.delays(seed).with_max_times(retries);
        Self { fresh_delays, delays: fresh_delays.build(), restarts_left: retries }
    }

    pub(crate) fn progressed(&mut self) {
        self.delays = self.fresh_delays.build();
    }

    /// How long to wait before the next attempt, if there is to be one.
    pub(crate) fn after(&mut self, error: &ReplicationError) -> Option<Duration> {
        if *error == ReplicationError::ExportGone {
            self.restarts_left = self.restarts_left.checked_sub(1)?;
        }
        self.delays.next()
    }
}

impl RetryOptions {
    /// The delays, without end. Unseeded, the builder would read the thread's generator.
    pub(crate) fn delays(self, seed: u64) -> ExponentialBuilder {
        ExponentialBuilder::new()
            .with_min_delay(self.initial_delay)
            .with_max_delay(self.max_delay)
            .without_max_times()
            .with_jitter_seed(seed)
    }
}
