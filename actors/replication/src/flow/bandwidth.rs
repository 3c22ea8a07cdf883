use std::{num::NonZeroU64, time::Duration};

use tokio::time::Instant;

/// Spaces out a snapshot's chunks to a number of bytes a second. Idle time earns no burst.
#[derive(Clone, Copy, Debug)]
pub struct Bandwidth {
    bytes_per_second: NonZeroU64,
    free_at: Instant,
}

impl Bandwidth {
    /// A link that is free from `now`.
    pub fn new(bytes_per_second: NonZeroU64, now: Instant) -> Self {
        Self { bytes_per_second, free_at: now }
    }

    /// Books the link for a chunk that was asked for at `asked`, and returns when it is paid for.
    pub fn book(&mut self, bytes: usize, asked: Instant) -> Instant {
        let seconds = bytes as f64 / self.bytes_per_second.get() as f64;
        self.free_at = self.free_at.max(asked) + Duration::from_secs_f64(seconds);
        self.free_at
    }
}
