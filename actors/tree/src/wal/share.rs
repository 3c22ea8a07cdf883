//! How the trees on one silo share its memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The weight of the changes that all of a silo's logs hold, and how many logs hold any.
#[derive(Clone, Default)]
pub(crate) struct Unfolded(Arc<(AtomicUsize, AtomicUsize)>);

/// One log's part of that.
pub(super) struct Share {
    all: Unfolded,
    weight: usize,
}

impl Share {
    pub fn new(all: Unfolded, weight: usize) -> Self {
        let mut share = Self { all, weight: 0 };
        share.set(weight);
        share
    }

    pub fn set(&mut self, weight: usize) {
        let ((total, logs), old) = (&*self.all.0, std::mem::replace(&mut self.weight, weight));
        total.fetch_add(weight.wrapping_sub(old), Relaxed);
        logs.fetch_add(weight.min(1).wrapping_sub(old.min(1)), Relaxed);
    }

    /// Whether the silo holds more than `limit`, and this log at least an even share of that.
    pub fn is_excessive(&self, limit: usize) -> bool {
        let (total, logs) = &*self.all.0;
        total.load(Relaxed) > limit && self.weight >= limit / logs.load(Relaxed).max(1)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}
