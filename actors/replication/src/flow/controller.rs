use std::{collections::VecDeque, time::Duration};

use crate::ReplicationOptions;

/// Sizes batches by additive increase and multiplicative decrease.
#[derive(Clone, Debug)]
pub struct BatchController {
    options: ReplicationOptions,
    size: usize,
    latencies: VecDeque<Duration>,
}

impl BatchController {
    /// Starts at the configured size.
    pub fn new(options: &ReplicationOptions) -> Self {
        Self { options: options.clone(), size: options.ship_batch_size, latencies: VecDeque::new() }
    }

    /// The most records for the next batch: from 1 to the configured size.
    pub fn size(&self) -> usize {
        self.size
    }

    /// A batch was acknowledged this long after it was sent.
    pub fn acked(&mut self, latency: Duration) {
        let options = &self.options;
        if self.latencies.len() >= options.adaptive_batch_window_length {
            self.latencies.pop_front();
        }
        self.latencies.push_back(latency);
        let mean = self.latencies.iter().sum::<Duration>() / self.latencies.len() as u32;
        if mean > options.adaptive_batch_latency_threshold {
            self.shrink();
        } else {
            let grown = self.size.saturating_add(options.adaptive_batch_increment);
            self.size = grown.min(options.ship_batch_size);
        }
    }

    /// A batch was lost or refused.
    pub fn failed(&mut self) {
        self.shrink();
    }

    fn shrink(&mut self) {
        if self.options.adaptive_batch_sizing_enabled {
            let shrunk = self.size as f64 * self.options.adaptive_batch_decrease_factor;
            self.size = (shrunk as usize).max(1);
        }
    }
}
