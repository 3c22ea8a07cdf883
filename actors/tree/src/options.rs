//! Settings of one tree.

use std::time::Duration;

use grainery_model::Mode;

use crate::{Result, TreeError, limits};

/// Settings of one tree. Only the mode has to agree between sites, and only it cannot be changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TreeOptions {
    /// What the values are, and how concurrent writes merge.
    pub mode: Mode,
    /// A leaf splits above this size, and merges with a neighbour if both fit in half of it.
    pub leaf_bytes: usize,
    /// The memory that changes may take before they are folded into leaves. Writers go on during
    /// that checkpoint, and wait only at twice this. It can be 1 GiB at most.
    pub checkpoint_bytes: usize,
    /// The most log that is kept, whatever peers and exports still need.
    pub wal_max_bytes: u64,
    /// How long an idle scan or export keeps its snapshot.
    pub lease_timeout: Duration,
    /// How long a transaction may stay open after its first prepare.
    pub transaction_timeout: Duration,
    /// How long a transaction's outcome can be asked for.
    pub decision_retention: Duration,
    /// Records and exports stamped further ahead of this site's clock are refused.
    pub max_clock_drift: Duration,
    /// How often the tree reaps deleted and expired keys by itself. It does so only while it has no
    /// peer and no other site's writes, since it would otherwise have to ask those sites.
    pub reap_interval: Option<Duration>,
    /// When the log counts as under pressure.
    pub gate: GateOptions,
}

/// The thresholds of the admission gate. A state is entered at its threshold, by bytes or by
/// latency, and left when both are under half of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GateOptions {
    /// Bytes accepted but not yet durable, at which the log is throttled.
    pub throttled_bytes: usize,
    /// The same, at which it is saturated.
    pub saturated_bytes: usize,
    /// The time that a commit takes, at which the log is throttled.
    pub throttled_latency: Duration,
    /// The same, at which it is saturated.
    pub saturated_latency: Duration,
    /// How long a write waits at the gate before it fails.
    pub wait_budget: Duration,
}

impl TreeOptions {
    /// The defaults, for a tree in this mode.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            leaf_bytes: 60 << 10,
            checkpoint_bytes: 64 << 20,
            wal_max_bytes: 1 << 30,
            lease_timeout: Duration::from_secs(5 * 60),
            transaction_timeout: Duration::from_secs(30),
            decision_retention: Duration::from_secs(60 * 60),
            max_clock_drift: Duration::from_secs(5 * 60),
            reap_interval: Some(Duration::from_secs(10 * 60)),
            gate: GateOptions::default(),
        }
    }

    /// Refuses settings under which a tree could not work.
    pub fn validate(&self) -> Result<()> {
        const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
        let period = |span: Duration| !span.is_zero() && span <= YEAR;
        let rules = [
            ("leaf_bytes must be above zero", self.leaf_bytes > 0),
            (
                "checkpoint_bytes must be above zero and at most 1 GiB",
                (1..=1 << 30).contains(&self.checkpoint_bytes),
            ),
            ("wal_max_bytes must be above zero", self.wal_max_bytes > 0),
            ("lease_timeout must be above zero and at most a year", period(self.lease_timeout)),
            (
                "transaction_timeout must be above zero and at most a year",
                period(self.transaction_timeout),
            ),
            (
                "reap_interval must be above zero and at most a year",
                self.reap_interval.is_none_or(period),
            ),
            ("wait_budget must be at most a year", self.gate.wait_budget <= YEAR),
        ];
        match rules.into_iter().find(|(_, holds)| !holds) {
            Some((rule, _)) => Err(TreeError::Invalid(rule.into())),
            None => limits::within("leaf_bytes", self.leaf_bytes, limits::MAX_VALUE_BYTES),
        }
    }
}

impl Default for TreeOptions {
    fn default() -> Self {
        Self::new(Mode::default())
    }
}

impl Default for GateOptions {
    fn default() -> Self {
        Self {
            throttled_bytes: 4 << 20,
            saturated_bytes: 16 << 20,
            throttled_latency: Duration::from_millis(250),
            saturated_latency: Duration::from_secs(2),
            wait_budget: Duration::from_secs(5),
        }
    }
}
