//! One node's Prometheus metrics.

use std::{
    fmt,
    sync::{Weak, atomic::Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{
        MetricType,
        counter::ConstCounter,
        gauge::ConstGauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use crate::{activation::Kind, node::Node};

/// The metrics of one node. Each has a registry of its own, so that silos in one process do not
/// mix.
pub struct Metrics {
    registry: Mutex<Registry>,
    read_seconds: Histogram,
    commit_seconds: Histogram,
    reminder_lateness: Histogram,
}

impl Metrics {
    pub(crate) fn new(node: Weak<Node>) -> Self {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(Grains(node)));
        let mut histogram = |name: &str, help: &str| {
            let histogram = Histogram::new(exponential_buckets(0.000_1, 4.0, 11));
            registry.register(name, help, histogram.clone());
            histogram
        };
        Self {
            read_seconds: histogram("grainery_storage_read_seconds", "Time to read a row"),
            commit_seconds: histogram("grainery_storage_commit_seconds", "Time to commit a batch"),
            reminder_lateness: histogram(
                "grainery_reminder_lateness_seconds",
                "Time from a reminder being due to its tick",
            ),
            registry: Mutex::new(registry),
        }
    }

    /// Adds a metric from the `prometheus-client` crate.
    pub fn register(&self, name: &str, help: &str, metric: impl Metric) {
        self.registry.lock().register(name, help, metric);
    }

    /// Every metric, in the OpenMetrics text format.
    pub fn encode(&self) -> String {
        let mut page = String::new();
        if text::encode(&mut page, &self.registry.lock()).is_err() {
            tracing::warn!("a metric could not be encoded");
        }
        page
    }

    pub(crate) fn read_took(&self, time: Duration) {
        self.read_seconds.observe(time.as_secs_f64());
    }

    pub(crate) fn commit_took(&self, time: Duration) {
        self.commit_seconds.observe(time.as_secs_f64());
    }

    pub(crate) fn reminder_was_late(&self, time: Duration) {
        self.reminder_lateness.observe(time.as_secs_f64());
    }
}

/// Adds the slots up at each scrape, so that a call touches no counter that threads share.
#[derive(Debug)]
struct Grains(Weak<Node>);

#[derive(Default)]
struct Totals {
    activations: u64,
    calls: u64,
    queued: u64,
}

impl Totals {
    fn of(kind: &Kind) -> Self {
        let mut totals = Self { calls: kind.past_calls.load(Ordering::Relaxed), ..Self::default() };
        for slot in kind.slots() {
            let state = slot.state.lock();
            totals.activations += u64::from(state.turns.is_active());
            totals.calls += state.calls;
            totals.queued += state.turns.queue.len() as u64;
        }
        totals
    }
}

impl Collector for Grains {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let kinds = self.0.upgrade().map(|node| node.kinds()).unwrap_or_default();
        let totals: Vec<_> = kinds.iter().map(|kind| (&*kind.name, Totals::of(kind))).collect();
        let mut family = |name, help, metric_type, value: fn(&Totals) -> u64| {
            let mut family = encoder.encode_descriptor(name, help, None, metric_type)?;
            totals.iter().try_for_each(|(kind, totals)| {
                let labels = [("grain", *kind)];
                let sample = family.encode_family(&labels)?;
                match metric_type {
                    MetricType::Counter => ConstCounter::new(value(totals)).encode(sample),
                    _ => ConstGauge::new(value(totals)).encode(sample),
                }
            })
        };
        family("grainery_activations", "Active grains.", MetricType::Gauge, |t| t.activations)?;
        family("grainery_calls", "Calls served.", MetricType::Counter, |t| t.calls)?;
        family("grainery_queued_calls", "Calls that wait for a turn.", MetricType::Gauge, |t| {
            t.queued
        })
    }
}
