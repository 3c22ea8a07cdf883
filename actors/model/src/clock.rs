//! Wall time and the hybrid logical clock.

use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

const COUNTER_BITS: u32 = 16;

/// A moment in milliseconds since the Unix epoch, up to the year 9999.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Millis(pub u64);

impl Millis {
    /// The expiry of something that does not expire.
    pub const NEVER: Self = Self(u64::MAX);
    const LATEST: u64 = 253_402_300_799_999;

    /// The moment `span` later.
    pub fn after(self, span: Duration) -> Self {
        Self((u128::from(self.0) + span.as_millis()).min(Self::LATEST.into()) as u64)
    }

    /// The wall time, or `None` for [`NEVER`](Self::NEVER).
    pub fn time(self) -> Option<SystemTime> {
        (self != Self::NEVER).then(|| UNIX_EPOCH + Duration::from_millis(self.0.min(Self::LATEST)))
    }
}

impl Default for Millis {
    fn default() -> Self {
        Self::NEVER
    }
}

impl From<SystemTime> for Millis {
    fn from(time: SystemTime) -> Self {
        Self(0).after(time.duration_since(UNIX_EPOCH).unwrap_or_default())
    }
}

/// A hybrid logical clock reading: milliseconds in the high 48 bits and a counter in the low 16.
/// It follows wall time, but never runs backwards or behind a reading that its site has seen.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Hlc(pub u64);

impl Hlc {
    /// Before every write.
    pub const ZERO: Self = Self(0);

    /// The first reading of a millisecond.
    pub fn at(time: impl Into<Millis>) -> Self {
        Self(time.into().0.min(Millis::LATEST) << COUNTER_BITS)
    }

    /// The wall time that this reading stands for.
    pub fn time(self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.0 >> COUNTER_BITS)
    }

    /// The reading for a write made at `now`, when this was the last one.
    pub fn next(self, now: Millis) -> Self {
        Self(self.0.saturating_add(1)).max(Self::at(now))
    }

    /// How far this reading is ahead of `now`.
    pub fn lead(self, now: Millis) -> Duration {
        Duration::from_millis((self.0 >> COUNTER_BITS).saturating_sub(now.0))
    }
}

impl fmt::Display for Hlc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> COUNTER_BITS, self.0 as u16)
    }
}
