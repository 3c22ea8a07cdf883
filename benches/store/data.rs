//! Records that follow from their numbers, so that any read can be checked.

use std::{ops::Range, sync::LazyLock};

use futures::{StreamExt, stream};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::systems::Store;

const NOISE_BYTES: usize = 128 << 20;
const LOAD_BATCH_BYTES: usize = 1 << 20;
const SAMPLES: u64 = 200;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; NOISE_BYTES];
    ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut noise);
    noise
});

pub type Record = (Vec<u8>, &'static [u8]);

/// The usual number of keys: a million, or `GRAINERY_BENCH_KEYS`.
pub fn keys() -> u64 {
    std::env::var("GRAINERY_BENCH_KEYS").map_or(1_000_000, |keys| keys.parse().expect("a number"))
}

/// SplitMix64's finalizer, which maps no two numbers to one.
pub fn scramble(n: u64) -> u64 {
    let n = n.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let n = (n ^ (n >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let n = (n ^ (n >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    n ^ (n >> 31)
}

/// The `n`th draw below `count` from a power law with YCSB's exponent of 0.99.
pub fn skewed(n: u64, count: u64) -> u64 {
    let uniform = scramble(!n) as f64 / u64::MAX as f64;
    let rank = (((count + 1) as f64).powf(0.01) - 1.0).mul_add(uniform, 1.0).powi(100);
    (rank as u64).clamp(1, count) - 1
}

#[derive(Clone, Copy)]
pub struct Data {
    /// Bytes that every key begins with, before 16 of its own.
    pub prefix_bytes: usize,
    pub value_bytes: usize,
}

impl Data {
    pub const USUAL: Self = Self::of_size(100);

    pub const fn of_size(value_bytes: usize) -> Self {
        Self { prefix_bytes: 0, value_bytes }
    }

    /// Consecutive numbers give keys that are far apart.
    pub fn key(self, n: u64) -> Vec<u8> {
        let (mut key, bits) = (vec![b'/'; self.prefix_bytes + 16], scramble(n));
        for (at, digit) in key[self.prefix_bytes..].iter_mut().enumerate() {
            *digit = b"0123456789abcdef"[(bits >> (60 - 4 * at)) as usize % 16];
        }
        key
    }

    pub fn value(self, n: u64) -> &'static [u8] {
        let at = (n as usize).wrapping_mul(self.value_bytes) % (NOISE_BYTES - self.value_bytes);
        &NOISE[at..][..self.value_bytes]
    }

    pub fn records(self, numbers: Range<u64>) -> Vec<Record> {
        numbers.map(|n| (self.key(n), self.value(n))).collect()
    }

    /// Writes the first `count` records, in batches.
    pub async fn load(self, store: &dyn Store, count: u64) {
        let step = (LOAD_BATCH_BYTES / (self.prefix_bytes + 16 + self.value_bytes)).max(1);
        let batch = |first: u64| store.load(self.records(first..count.min(first + step as u64)));
        stream::iter((0..count).step_by(step)).for_each_concurrent(2, batch).await;
    }

    /// Checks the number of keys, and some values spread up to the last.
    pub async fn check(self, store: &dyn Store, count: u64) {
        assert_eq!(store.count().await, count, "the number of keys");
        for n in (0..count).rev().step_by(count.div_ceil(SAMPLES).max(1) as usize) {
            let found = store.get(&self.key(n)).await;
            assert!(found.as_deref() == Some(self.value(n)), "record {n} is wrong");
        }
    }
}
