//! What a seed picks before anything runs.

use std::{num::NonZeroU64, time::Duration};

use bytes::Bytes;
use grainery_replication::{ReplicationOptions, RetryOptions};
use grainery_runtime::SiloOptions;
use grainery_sim::Dice;
use grainery_tree::{GateOptions, Mode, TreeOptions};

use crate::{evidence::Cell, faults::Plan};

pub(crate) const SITE_NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// Keys that are empty, that begin one another, and that hold the bytes which encodings escape.
const AWKWARD_KEYS: [&[u8]; 6] = [b"", b"\0", b"k", b"k\0", b"k\0\x01", b"\xff\xff"];
const MEMBERS: [&[u8]; 3] = [b"x", b"", b"\0y"];

/// A wide tree has leaves enough for a checkpoint to leave some of them under overlays.
const WIDE_KEYS: usize = 80;
const WIDE_LEAF_BYTES: usize = 70;

#[derive(Debug)]
pub(crate) struct Scenario {
    /// How many silos each site has.
    pub silos: Vec<usize>,
    pub trees: Vec<TreePlan>,
    pub silo: SiloOptions,
    pub replication: ReplicationOptions,
    pub round_trip: Duration,
    /// How long the workload and the faults go on.
    pub span: Duration,
    /// How many operations the workload tries, on all sites together.
    pub operations: usize,
    pub faults: Plan,
    /// Whether to wait at the end until everything temporary has left the disks.
    pub audits_disks: bool,
}

#[derive(Debug)]
pub(crate) struct TreePlan {
    pub name: String,
    pub options: TreeOptions,
    pub is_replicated: bool,
    /// Everything that the workload may write, in the order of a scan.
    pub cells: Vec<Cell>,
}

impl Scenario {
    pub fn new(dice: &mut Dice) -> Self {
        let sites = *dice.pick(&[2, 2, 2, 2, 3, 3, 3, 3, 3, 4]);
        let most_silos = *dice.pick(&[1, 2, 3]);
        let trees = *dice.pick(&[1, 1, 1, 1, 1, 1, 1, 2]);
        // Many short runs find more than a few long ones, but some faults need time to meet.
        let size = *dice.pick(&[1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 8]);
        Self {
            silos: (0..sites).map(|_| dice.range(1..=most_silos)).collect(),
            trees: (0..trees).map(|number| TreePlan::new(number, dice)).collect(),
            silo: silo_options(dice),
            replication: replication_options(dice),
            round_trip: millis(dice, &[2, 10, 10, 60, 300]),
            span: dice.millis(1_000..5_000) * size,
            operations: dice.range(10..36) * size as usize,
            faults: Plan::new(dice, size as usize),
            audits_disks: dice.chance(0.1),
        }
    }
}

impl TreePlan {
    pub fn is_wide(&self) -> bool {
        self.options.leaf_bytes == WIDE_LEAF_BYTES
    }

    fn new(number: usize, dice: &mut Dice) -> Self {
        let mode = *dice.pick(&[Mode::Lww, Mode::Lww, Mode::OrSet, Mode::PnCounter]);
        let is_replicated = number == 0 || dice.chance(0.5);
        let mut options = tree_options(mode, dice);
        options.reap_interval = (!is_replicated).then(|| millis(dice, &[1_000, 4_000]));

        let mut keys = *dice.pick(&[1, 2, 4, 8, 20]);
        if number == 0 && dice.chance(0.04) {
            (keys, options.leaf_bytes, options.checkpoint_bytes) =
                (WIDE_KEYS, WIDE_LEAF_BYTES, *dice.pick(&[100, 200, 500]));
            options.gate = GateOptions::default();
        }
        let plain = (0..keys).map(|n| Bytes::from(format!("k{n}")));
        let awkward = AWKWARD_KEYS.into_iter().map(Bytes::from_static);
        let members =
            if mode == Mode::OrSet { &MEMBERS[..dice.range(1..=3)] } else { &MEMBERS[1..2] };
        let mut cells = Vec::new();
        for key in plain.chain(awkward.filter(|_| dice.chance(0.15))) {
            let cell = |member| Cell { key: key.clone(), member: Bytes::from_static(member) };
            cells.extend(members.iter().copied().map(cell));
        }
        cells.sort();
        Self { name: format!("{mode}-{number}"), options, is_replicated, cells }
    }
}

fn tree_options(mode: Mode, dice: &mut Dice) -> TreeOptions {
    let tight_gate = GateOptions {
        throttled_bytes: 100,
        saturated_bytes: 400,
        throttled_latency: Duration::from_millis(20),
        saturated_latency: Duration::from_millis(300),
        wait_budget: Duration::from_millis(500),
    };
    TreeOptions {
        leaf_bytes: *dice.pick(&[1, 100, 200, 600]),
        checkpoint_bytes: *dice.pick(&[200, 1_000, 4_000, 1 << 20]),
        wal_max_bytes: *dice.pick(&[200, 600, 2_000, 8_000, 1 << 20]),
        lease_timeout: millis(dice, &[3_000, 10_000]),
        transaction_timeout: millis(dice, &[500, 2_000, 8_000]),
        decision_retention: millis(dice, &[1_000, 3_600_000]),
        max_clock_drift: millis(dice, &[3_000, 300_000, 300_000]),
        gate: if dice.chance(0.25) { tight_gate } else { GateOptions::default() },
        ..TreeOptions::new(mode)
    }
}

fn silo_options(dice: &mut Dice) -> SiloOptions {
    let mut options = SiloOptions::default();
    if dice.chance(0.85) {
        options.probe_interval = Duration::from_secs(1);
        options.probe_timeout = Duration::from_secs(1);
        options.probe_misses = 2;
        options.lease = Duration::from_secs(2);
    }
    if dice.chance(0.2) {
        options.sweep_interval = Duration::from_secs(2);
        options.max_weight = 300;
    }
    options
}

fn replication_options(dice: &mut Dice) -> ReplicationOptions {
    let mut options = ReplicationOptions::default();
    options.ship_batch_size = *dice.pick(&[1, 3, 16, 4096]);
    options.ship_batch_bytes = *dice.pick(&[100, 1 << 20, 1 << 20]);
    options.ship_max_in_flight = *dice.pick(&[1, 1, 2, 8]);
    options.ship_backoff_max = millis(dice, &[1_000, 4_000]);
    options.peer_timeout = millis(dice, &[1_500, 5_000]);
    options.heartbeat_interval = millis(dice, &[2_000, 10_000]);
    options.relay_after = millis(dice, &[300, 1_000, 5_000]);
    options.reorder_wait = millis(dice, &[0, 250]);
    options.adaptive_batch_sizing_enabled = dice.chance(0.7);
    options.seed_threshold = *dice.pick(&[2, 10_000]);
    options.snapshot_chunk_bytes = *dice.pick(&[1, 1, 300, 1 << 20]);
    options.bootstrap_bytes_per_second = NonZeroU64::new(*dice.pick(&[0, 0, 0, 3_000]));
    options.bootstrap_transient_retry = RetryOptions {
        max_attempts: *dice.pick(&[1, 4, 4]),
        initial_delay: Duration::from_millis(200),
        max_delay: Duration::from_secs(3),
    };
    options.keepalive = millis(dice, &[5_000, 20_000]);
    options.operator_reseed_min_interval = Duration::from_secs(2);
    options.reap_interval = millis(dice, &[700, 3_000, 3_000, 20_000, 20_000]);
    options
}

fn millis(dice: &mut Dice, choices: &[u64]) -> Duration {
    Duration::from_millis(*dice.pick(choices))
}
