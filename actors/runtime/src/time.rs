//! Wall clocks, intervals and schedules.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use backon::{BackoffBuilder, ExponentialBuilder};

/// A node's wall clock. Intervals use tokio's clock instead, which never jumps.
pub trait Clock: Send + Sync + 'static {
    /// The time of day.
    fn now(&self) -> SystemTime;
}

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    #[allow(clippy::disallowed_methods, reason = "this is the clock that a simulation replaces")]
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}

/// When a timer or a reminder ticks.
///
/// ```
/// use std::time::Duration;
/// use grainery_runtime::Schedule;
///
/// let hourly = Schedule::every(Duration::from_secs(3600));
/// assert_ne!(hourly, hourly.starting_in(Duration::ZERO));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub(crate) delay: Duration,
    pub(crate) period: Option<Duration>,
}

impl Schedule {
    /// One tick, after `delay`.
    pub fn once(delay: Duration) -> Self {
        Self { delay, period: None }
    }

    /// A tick every `period`, the first one period from now. A period is at least a millisecond.
    pub fn every(period: Duration) -> Self {
        Self { delay: period, period: Some(period.max(Duration::from_millis(1))) }
    }

    /// Moves the first tick.
    pub fn starting_in(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

/// Nanoseconds since the node started: half the size of an `Instant`, and fit for an atomic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Uptime(pub u64);

impl Uptime {
    pub const NEVER: Self = Self(u64::MAX);

    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The uptime as of the kernel's last tick, which is several times cheaper to read.
pub(crate) struct RoughClock {
    /// The kernel's time at an uptime of zero.
    origin: AtomicU64,
}

impl RoughClock {
    /// The longest tick of any kernel that it runs on.
    pub const ERROR: Duration = Duration::from_millis(16);

    pub fn new() -> Self {
        Self { origin: AtomicU64::new(Self::kernel_nanos()) }
    }

    #[inline]
    fn kernel_nanos() -> u64 {
        let ticks = coarsetime::Instant::now_without_cache_update().as_ticks();
        coarsetime::Duration::from_ticks(ticks).as_nanos()
    }

    #[inline]
    pub fn now(&self) -> Uptime {
        let origin = self.origin.load(Ordering::Relaxed);
        Uptime(Self::kernel_nanos().wrapping_sub(origin))
    }

    pub fn set(&self, uptime: impl FnOnce() -> Uptime) {
        // In this order, a pause between the two readings can only end a lease early.
        let kernel = Self::kernel_nanos();
        self.origin.store(kernel.wrapping_sub(uptime().0), Ordering::Relaxed);
    }
}

/// The pause before a retry of the runtime's own. The caller's deadline bounds the retries.
pub(crate) fn retry_delay(attempt: u32) -> Duration {
    const LONGEST: Duration = Duration::from_millis(200);
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(1));
    delays.with_max_times(8).build().nth(attempt as usize).unwrap_or(LONGEST)
}
