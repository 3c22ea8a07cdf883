//! What can be tuned, for all replicated trees or for one.

use std::{num::NonZeroU64, time::Duration};

use crate::{ReplicationError, SaturationOptions};

/// How one tree is shipped, received and bootstrapped.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplicationOptions {
    /// The most records in a batch. Default 4,096.
    pub ship_batch_size: usize,
    /// The most bytes in a batch. A larger record travels alone. Default 1 MiB.
    pub ship_batch_bytes: usize,
    /// How many batches may await their acks, per peer. Default 1.
    pub ship_max_in_flight: usize,
    /// The least time from a batch that emptied the log to the next, so that a stream of writes
    /// shares the peer's commits. A write after a lull, or a `sync`, does not wait. Default 5 ms.
    pub ship_linger: Duration,
    /// The delay after a failed push, which doubles with each further one. Default 100 ms.
    pub ship_backoff_initial: Duration,
    /// Where the doubling stops. Default 10 s.
    pub ship_backoff_max: Duration,
    /// How long to wait for a peer's ack, metadata, digests or next chunk. Default 30 s.
    pub peer_timeout: Duration,
    /// How often an idle shipper sends an empty push. Default 10 s.
    pub heartbeat_interval: Duration,
    /// How long a peer may lack a third site's records before this site relays them. Default 1 s.
    pub relay_after: Duration,
    /// How long a batch that arrives early waits for the records before it. Default 250 ms.
    pub reorder_wait: Duration,

    /// Whether the batch size follows ack latency and failures. Default on.
    pub adaptive_batch_sizing_enabled: bool,
    /// Records added to the batch size by each prompt ack. Default 8.
    pub adaptive_batch_increment: usize,
    /// What slow acks and failures multiply the batch size by. Default 0.5.
    pub adaptive_batch_decrease_factor: f64,
    /// The mean ack latency above which batches shrink. Default 1 s.
    pub adaptive_batch_latency_threshold: Duration,
    /// How many acks that mean is taken over. Default 16.
    pub adaptive_batch_window_length: usize,

    /// The hints that the saturation policy gives.
    pub saturation: SaturationOptions,
    /// How long the flow-control policy may take before it is cancelled. Default 100 ms.
    pub policy_timeout: Duration,

    /// Whether the tree bootstraps by itself when a peer's log cannot catch it up. Default on.
    pub auto_bootstrap: bool,
    /// A new tree takes a snapshot, not the log, of a peer that has more records than this.
    /// Default 10,000.
    pub seed_threshold: u64,
    /// About how large a snapshot's chunks are. Default 1 MiB.
    pub snapshot_chunk_bytes: usize,
    /// How a bootstrap retries transient faults.
    pub bootstrap_transient_retry: RetryOptions,
    /// The most that this site sends or fetches for one snapshot. Default: no limit.
    pub bootstrap_bytes_per_second: Option<NonZeroU64>,
    /// The period of the timer that revives a bootstrap's work in its coordinator. Default 2 s.
    pub bootstrap_tick: Duration,
    /// The period of the reminders that revive coordinators and shippers after their silo dies.
    /// Default 1 min.
    pub keepalive: Duration,
    /// The least time between routine re-seeds from one source. Zero turns the limit off.
    /// Default 1 min.
    pub operator_reseed_min_interval: Duration,
    /// How often deleted and expired keys that every site knows of are reaped. Default 1 min.
    pub reap_interval: Duration,
}

impl Default for ReplicationOptions {
    fn default() -> Self {
        Self {
            ship_batch_size: 4096,
            ship_batch_bytes: 1 << 20,
            ship_max_in_flight: 1,
            ship_linger: Duration::from_millis(5),
            ship_backoff_initial: Duration::from_millis(100),
            ship_backoff_max: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(30),
            heartbeat_interval: Duration::from_secs(10),
            relay_after: Duration::from_secs(1),
            reorder_wait: Duration::from_millis(250),
            adaptive_batch_sizing_enabled: true,
            adaptive_batch_increment: 8,
            adaptive_batch_decrease_factor: 0.5,
            adaptive_batch_latency_threshold: Duration::from_secs(1),
            adaptive_batch_window_length: 16,
            saturation: SaturationOptions::default(),
            policy_timeout: Duration::from_millis(100),
            auto_bootstrap: true,
            seed_threshold: 10_000,
            snapshot_chunk_bytes: 1 << 20,
            bootstrap_transient_retry: RetryOptions::default(),
            bootstrap_bytes_per_second: None,
            bootstrap_tick: Duration::from_secs(2),
            keepalive: Duration::from_secs(60),
            operator_reseed_min_interval: Duration::from_secs(60),
            reap_interval: Duration::from_secs(60),
        }
    }
}

impl ReplicationOptions {
    /// The largest `ship_batch_bytes` and `snapshot_chunk_bytes`, which every transport carries.
    pub const MAX_BATCH_BYTES: usize = 8 << 20;
    /// The largest `ship_max_in_flight`.
    pub const MAX_IN_FLIGHT: usize = 256;
    /// The longest that any delay, period or timeout can be.
    pub const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

    /// The chunk size to use in place of `wanted`, so that a limited stream is never long silent.
    pub(crate) fn chunk_bytes(&self, wanted: usize) -> usize {
        let quarter_second =
            self.bootstrap_bytes_per_second.map_or(u64::MAX, |rate| rate.get() / 4);
        (wanted as u64).min(quarter_second).clamp(1, Self::MAX_BATCH_BYTES as u64) as usize
    }

    /// Names the first option that is out of range.
    pub fn validate(&self) -> Result<(), ReplicationError> {
        let retry = &self.bootstrap_transient_retry;
        let counts = [
            ("ship_batch_size", self.ship_batch_size, i32::MAX as usize),
            ("ship_batch_bytes", self.ship_batch_bytes, Self::MAX_BATCH_BYTES),
            ("snapshot_chunk_bytes", self.snapshot_chunk_bytes, Self::MAX_BATCH_BYTES),
            ("ship_max_in_flight", self.ship_max_in_flight, Self::MAX_IN_FLIGHT),
            ("adaptive_batch_increment", self.adaptive_batch_increment, i32::MAX as usize),
            ("adaptive_batch_window_length", self.adaptive_batch_window_length, 1024),
            ("bootstrap_transient_retry.max_attempts", retry.max_attempts, i32::MAX as usize),
        ];
        for (name, value, most) in counts {
            require((1..=most).contains(&value), name, format_args!("from 1 to {most}"))?;
        }
        let periods = [
            ("ship_backoff_initial", self.ship_backoff_initial),
            ("ship_backoff_max", self.ship_backoff_max),
            ("peer_timeout", self.peer_timeout),
            ("heartbeat_interval", self.heartbeat_interval),
            ("relay_after", self.relay_after),
            ("policy_timeout", self.policy_timeout),
            ("bootstrap_transient_retry.initial_delay", retry.initial_delay),
            ("bootstrap_transient_retry.max_delay", retry.max_delay),
            ("bootstrap_tick", self.bootstrap_tick),
            ("keepalive", self.keepalive),
            ("reap_interval", self.reap_interval),
        ];
        for (name, value) in periods {
            let within = !value.is_zero() && value <= Self::MAX_DURATION;
            require(within, name, "above zero and at most a year")?;
        }
        require(self.ship_linger < self.peer_timeout, "ship_linger", "below `peer_timeout`")?;
        require(self.reorder_wait < self.peer_timeout, "reorder_wait", "below `peer_timeout`")?;
        let factor = self.adaptive_batch_decrease_factor;
        require(factor > 0.0 && factor < 1.0, "adaptive_batch_decrease_factor", "between 0 and 1")
    }
}

fn require(holds: bool, name: &str, range: impl std::fmt::Display) -> Result<(), ReplicationError> {
    match holds {
        true => Ok(()),
        false => Err(ReplicationError::Invalid(format!("the option `{name}` must be {range}"))),
    }
}

/// Bounded exponential backoff for a bootstrap's transient faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryOptions {
    /// How many attempts in a row may fail without staging anything. 1 turns retrying off.
    /// Default 4.
    pub max_attempts: usize,
    /// The first delay. Default 500 ms.
    pub initial_delay: Duration,
    /// The longest delay. Default 30 s.
    pub max_delay: Duration,
}

impl Default for RetryOptions {
    fn default() -> Self {
        Self {
            max_attempts: 4,
            initial_delay: Duration::from_millis(500),
            max_delay: Duration::from_secs(30),
        }
    }
}
