//! Settings for a grain type and for a silo.

use std::time::Duration;

use crate::Placement;

/// Settings for one grain type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GrainOptions {
    /// Where a new activation goes. Default: by hash.
    pub placement: Placement,
    /// How long it stays active without a call. Default: 15 minutes.
    pub idle_timeout: Duration,
    /// How long a caller waits. Default: 30 seconds.
    pub call_timeout: Duration,
    /// How long activation, and deactivation, may take. Default: 30 seconds.
    pub hook_timeout: Duration,
    /// How many calls may wait for one grain. Default: 10,000.
    pub queue_limit: usize,
    /// Whether a turn may start on the caller's thread. Turn it off for grains that compute for
    /// long, so that one caller can keep several cores busy. Default: on.
    pub inline: bool,
}

impl Default for GrainOptions {
    fn default() -> Self {
        Self {
            placement: Placement::Hash,
            idle_timeout: Duration::from_secs(15 * 60),
            call_timeout: Duration::from_secs(30),
            hook_timeout: Duration::from_secs(30),
            queue_limit: 10_000,
            inline: true,
        }
    }
}

/// Settings for one silo or client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SiloOptions {
    /// How often each other silo is probed. Default: 5 seconds.
    pub probe_interval: Duration,
    /// How long a probe, or a directory request, waits. Default: 5 seconds.
    pub probe_timeout: Duration,
    /// How many probes in a row a silo may miss before it is voted against. After twice as many,
    /// that one vote decides. Default: 3.
    pub probe_misses: u32,
    /// How many votes declare a silo dead, where the cluster has as many others. Default: 2.
    pub votes: usize,
    /// How long a silo serves after it last saw itself alive in the membership table, which it
    /// reads twice as often. Survivors wait this long before they take over. Default: 4 seconds.
    pub lease: Duration,
    /// How often idle grains are collected. Default: 1 minute.
    pub sweep_interval: Duration,
    /// Past this many activations, the coldest go. Default: no limit.
    pub max_activations: usize,
    /// Past this many bytes, as grains report them with
    /// [`Context::set_weight`](crate::Context::set_weight), the coldest go. Default: 256 MiB.
    pub max_weight: usize,
    /// How often the reminder table is read again, besides on each change of membership.
    /// Default: 10 minutes.
    pub reminder_reload: Duration,
    /// How long a stream waits for its consumer. Default: 45 seconds.
    pub stream_idle: Duration,
    /// How long a graceful stop waits for grains before it abandons them. Default: 1 minute.
    pub stop_timeout: Duration,
}

impl Default for SiloOptions {
    fn default() -> Self {
        Self {
            probe_interval: Duration::from_secs(5),
            probe_timeout: Duration::from_secs(5),
            probe_misses: 3,
            votes: 2,
            lease: Duration::from_secs(4),
            sweep_interval: Duration::from_secs(60),
            max_activations: usize::MAX,
            max_weight: 256 << 20,
            reminder_reload: Duration::from_secs(10 * 60),
            stream_idle: Duration::from_secs(45),
            stop_timeout: Duration::from_secs(60),
        }
    }
}

impl SiloOptions {
    /// The first period that is zero, which would make its loop spin.
    pub(crate) fn zero_period(&self) -> Option<&'static str> {
        let periods = [
            ("probe_interval", self.probe_interval),
            ("probe_timeout", self.probe_timeout),
            ("lease", self.lease),
            ("sweep_interval", self.sweep_interval),
            ("reminder_reload", self.reminder_reload),
        ];
        periods.into_iter().find_map(|(name, period)| period.is_zero().then_some(name))
    }
}
