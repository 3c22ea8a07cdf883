//! Replication's metrics, in each node's registry.

use std::time::Duration;

use grainery_runtime::Metrics;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Metric,
};

type Labels = [(&'static str, String); 2];

fn labels(tree: &str, peer: &str) -> Labels {
    [("tree", tree.into()), ("peer", peer.into())]
}

#[derive(Clone)]
pub(crate) struct ReplicationMetrics {
    transient_retries: Family<Labels, Counter>,
    fifo_violations: Family<Labels, Counter>,
    in_flight: Family<Labels, Gauge>,
    lag: Family<Labels, Gauge>,
    batch_size: Family<Labels, Histogram>,
    ack_latency: Family<Labels, Histogram>,
}

/// Prometheus has no dots in names, so the help text keeps the dotted name for searches.
fn add<M: Metric + Clone>(registry: &Metrics, name: &str, help: &str, metric: M) -> M {
    let name = format!("orleans.lattice.replication.{name}");
    registry.register(&name.replace('.', "_"), &format!("{name}: {help}"), metric.clone());
    metric
}

impl ReplicationMetrics {
    pub(crate) fn register(registry: &Metrics) -> Self {
        Self {
            transient_retries: add(
                registry,
                "bootstrap.transient_retries",
                "retries of a bootstrap after a transient fault",
                Family::default(),
            ),
            fifo_violations: add(
                registry,
                "apply.fifo_violations",
                "pushed batches that arrived before records they follow",
                Family::default(),
            ),
            in_flight: add(
                registry,
                "peer.ship_in_flight",
                "batches sent to the peer and not yet acknowledged",
                Family::default(),
            ),
            lag: add(
                registry,
                "peer.lag",
                "records that the peer has not acknowledged",
                Family::default(),
            ),
            batch_size: add(
                registry,
                "ship.effective_batch_size",
                "the cap in records on each acknowledged batch",
                Family::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 15))),
            ),
            ack_latency: add(
                registry,
                "ship.ack_latency",
                "milliseconds from sending a batch to its ack",
                Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.5, 2.0, 17))),
            ),
        }
    }

    pub(crate) fn transient_retry(&self, tree: &str, source: &str) {
        self.transient_retries.get_or_create(&labels(tree, source)).inc();
    }

    pub(crate) fn fifo_violation(&self, tree: &str, sender: &str) {
        self.fifo_violations.get_or_create(&labels(tree, sender)).inc();
    }

    pub(crate) fn shipper(&self, tree: &str, peer: &str) -> ShipperMetrics {
        ShipperMetrics { all: self.clone(), labels: labels(tree, peer) }
    }
}

/// One shipper's series.
pub(crate) struct ShipperMetrics {
    all: ReplicationMetrics,
    labels: Labels,
}

impl ShipperMetrics {
    pub(crate) fn acked(&self, cap: usize, latency: Duration) {
        self.all.batch_size.get_or_create(&self.labels).observe(cap as f64);
        self.all.ack_latency.get_or_create(&self.labels).observe(latency.as_secs_f64() * 1e3);
    }

    pub(crate) fn set(&self, in_flight: usize, lag: u64) {
        self.all.in_flight.get_or_create(&self.labels).set(in_flight as i64);
        self.all.lag.get_or_create(&self.labels).set(lag as i64);
    }
}

/// A shipper that has moved to another silo leaves no stale gauges behind.
impl Drop for ShipperMetrics {
    fn drop(&mut self) {
        self.all.in_flight.remove(&self.labels);
        self.all.lag.remove(&self.labels);
    }
}
