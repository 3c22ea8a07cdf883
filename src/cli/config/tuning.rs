//! The options of `[replication]`, each of which a `[trees.NAME]` section can override.

use std::{num::NonZeroU64, time::Duration};

use bytesize::ByteSize;
use grainery::{
    replication::ReplicationOptions,
    tree::{Mode, TreeOptions},
};
use humantime_serde::Serde;
use serde::Deserialize;

type Span = Serde<Duration>;

/// Declares each option once: its name in the file, its type there, and the field that it sets.
macro_rules! tuning {
    ($($apply:ident($options:ty) { $($name:ident: $kind:ty => $($field:ident).+,)* })*) => {
        #[derive(Clone, Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct Tuning {
            pub mode: Option<Mode>,
            pub replicate: Option<bool>,
            $($($name: Option<$kind>,)*)*
        }

        impl Tuning {
            $(pub fn $apply(&self, options: &mut $options) {
                $(if let Some(value) = self.$name {
                    options.$($field).+ = value.setting();
                })*
            })*
        }
    };
}

tuning! {
    tune_tree(TreeOptions) {
        wal_max_bytes: ByteSize => wal_max_bytes,
        leaf_bytes: ByteSize => leaf_bytes,
        checkpoint_bytes: ByteSize => checkpoint_bytes,
        lease_timeout: Span => lease_timeout,
        transaction_timeout: Span => transaction_timeout,
        decision_retention: Span => decision_retention,
        max_clock_drift: Span => max_clock_drift,
        wal_throttled_bytes: ByteSize => gate.throttled_bytes,
        wal_saturated_bytes: ByteSize => gate.saturated_bytes,
        wal_throttled_latency: Span => gate.throttled_latency,
        wal_saturated_latency: Span => gate.saturated_latency,
        wal_wait_budget: Span => gate.wait_budget,
    }
    tune_replication(ReplicationOptions) {
        ship_batch_size: usize => ship_batch_size,
        ship_batch_bytes: ByteSize => ship_batch_bytes,
        ship_max_in_flight: usize => ship_max_in_flight,
        ship_backoff_initial: Span => ship_backoff_initial,
        ship_backoff_max: Span => ship_backoff_max,
        peer_timeout: Span => peer_timeout,
        heartbeat_interval: Span => heartbeat_interval,
        relay_after: Span => relay_after,
        reorder_wait: Span => reorder_wait,
        ship_linger: Span => ship_linger,
        adaptive_batch_sizing_enabled: bool => adaptive_batch_sizing_enabled,
        adaptive_batch_increment: usize => adaptive_batch_increment,
        adaptive_batch_decrease_factor: f64 => adaptive_batch_decrease_factor,
        adaptive_batch_latency_threshold: Span => adaptive_batch_latency_threshold,
        adaptive_batch_window_length: usize => adaptive_batch_window_length,
        throttled_batch_ratio: f64 => saturation.throttled_batch_ratio,
        throttled_pause_ms: i32 => saturation.throttled_pause_ms,
        saturated_batch_size: usize => saturation.saturated_batch_size,
        saturated_pause_ms: i32 => saturation.saturated_pause_ms,
        auto_bootstrap: bool => auto_bootstrap,
        seed_threshold: u64 => seed_threshold,
        snapshot_chunk_bytes: ByteSize => snapshot_chunk_bytes,
        bootstrap_max_attempts: usize => bootstrap_transient_retry.max_attempts,
        bootstrap_initial_delay: Span => bootstrap_transient_retry.initial_delay,
        bootstrap_max_delay: Span => bootstrap_transient_retry.max_delay,
        bootstrap_bytes_per_second: ByteSize => bootstrap_bytes_per_second,
        bootstrap_tick: Span => bootstrap_tick,
        keepalive: Span => keepalive,
        operator_reseed_min_interval: Span => operator_reseed_min_interval,
        reap_interval: Span => reap_interval,
    }
}

/// From a value as the file has it to the value that the library takes.
trait Setting<T> {
    fn setting(self) -> T;
}

impl<T> Setting<T> for T {
    fn setting(self) -> T {
        self
    }
}

impl Setting<Duration> for Span {
    fn setting(self) -> Duration {
        self.into_inner()
    }
}

impl Setting<u64> for ByteSize {
    fn setting(self) -> u64 {
        self.0
    }
}

impl Setting<usize> for ByteSize {
    fn setting(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

/// Zero means no limit.
impl Setting<Option<NonZeroU64>> for ByteSize {
    fn setting(self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.0)
    }
}
