//! Seeded random choices.

use std::{convert::Infallible, ops::Range, time::Duration};

use rand::{
    Rng, RngExt, SeedableRng, TryRng,
    distr::uniform::{SampleRange, SampleUniform},
};
use rand_chacha::ChaCha8Rng;

/// A random generator that follows from the run's seed. It also works wherever `rand` wants one.
#[derive(Clone, Debug)]
pub struct Dice(ChaCha8Rng);

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    /// A new generator, whose later use does not disturb this one.
    pub fn fork(&mut self) -> Self {
        Self::new(self.next_u64())
    }

    /// A number within `range`.
    ///
    /// # Panics
    /// If the range is empty.
    pub fn range<T: SampleUniform>(&mut self, range: impl SampleRange<T>) -> T {
        self.0.random_range(range)
    }

    /// A whole number of milliseconds within `range`.
    ///
    /// # Panics
    /// If the range is empty.
    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.range(range))
    }

    /// True with the given probability: never at 0 or less, and always at 1 or more.
    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.0.random::<f64>() < probability
    }

    /// One of the items.
    ///
    /// # Panics
    /// If there are none.
    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.range(0..items.len())]
    }
}

impl TryRng for Dice {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        self.0.try_next_u32()
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        self.0.try_next_u64()
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        self.0.try_fill_bytes(bytes)
    }
}
