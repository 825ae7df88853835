//! The wall clock, for the times that messages carry, and the monotonic clock, for intervals.

use std::ops::Add;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant, UNIX_EPOCH};

use ferrymq_jms::Timestamp;

/// The wall clock counts as stepped once it has moved this far from the monotonic clock.
const STEP_THRESHOLD_MS: u64 = 20;

static PROCESS_START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The last measured [`Now::wall_offset`].
static WALL_OFFSET_MS: AtomicI64 = AtomicI64::new(0);

/// A time in milliseconds on a clock that a step of the wall clock does not affect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MonotonicTime(i64);

/// One moment, as both clocks show it.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The time on the wall clock.
    pub wall: Timestamp,
    /// The time on the monotonic clock.
    pub monotonic: MonotonicTime,
}

impl MonotonicTime {
    /// A time before every other.
    pub const MIN: Self = Self(i64::MIN);

    /// Returns the time that has passed since `earlier`, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

impl Add<Duration> for MonotonicTime {
    type Output = Self;

    /// The sum saturates, because settings choose the durations.
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

/// A [`MonotonicTime`] that threads share. It starts at [`MonotonicTime::MIN`].
pub struct AtomicTime(AtomicI64);

impl AtomicTime {
    /// Reads the time, with relaxed ordering.
    pub fn get(&self) -> MonotonicTime {
        MonotonicTime(self.0.load(Ordering::Relaxed))
    }

    /// Stores `time`, with relaxed ordering.
    pub fn set(&self, time: MonotonicTime) {
        self.0.store(time.0, Ordering::Relaxed);
    }
}

impl Default for AtomicTime {
    fn default() -> Self {
        Self(MonotonicTime::MIN.0.into())
    }
}

impl Now {
    /// Reads both clocks.
    pub fn read() -> Self {
        let uptime = || PROCESS_START.elapsed().as_millis() as i64;
        loop {
            let (before, wall) = (uptime(), now());
            let (offset, measured) =
                (WALL_OFFSET_MS.load(Ordering::Relaxed), wall.millis() - before);
            if offset.abs_diff(measured) < STEP_THRESHOLD_MS {
                // Deriving one time from the other keeps the offset exactly equal between steps.
                return Self { wall, monotonic: MonotonicTime(wall.millis() - offset) };
            }
            // A thread that was descheduled between the two readings has measured nothing.
            if uptime() - before <= 1 {
                WALL_OFFSET_MS.store(measured, Ordering::Relaxed);
            }
        }
    }

    /// Returns how far the wall clock is ahead of the monotonic clock, in milliseconds. The offset
    /// changes only when the wall clock is stepped.
    pub fn wall_offset(self) -> i64 {
        self.wall.millis() - self.monotonic.0
    }

    /// Returns when the wall clock will show `time`, unless it is stepped first.
    pub fn monotonic_at(self, time: Timestamp) -> MonotonicTime {
        MonotonicTime(time.millis().saturating_sub(self.wall_offset()))
    }

    /// Makes a simulated clock that shows `wall`.
    #[cfg(any(test, feature = "testing"))]
    pub fn simulated(wall: Timestamp) -> Self {
        Self { wall, monotonic: MonotonicTime(0) }
    }
}

impl Add<Duration> for Now {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self { wall: self.wall + duration, monotonic: self.monotonic + duration }
    }
}

/// Reads the wall clock. Use [`Now`] or [`Instant`] to measure an interval.
pub fn now() -> Timestamp {
    let millis = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    Timestamp::from_millis(millis as i64).unwrap_or(Timestamp::MIN)
}

/// Returns the milliseconds since `moment`, a Unix time in milliseconds, or zero if it is in the
/// future.
pub fn millis_since(moment: i64) -> u64 {
    now().millis().saturating_sub(moment).max(0).unsigned_abs()
}

/// Formats a Unix time in milliseconds. Returns `None` outside the years 1970 to 9999, which can
/// happen because senders choose some times.
pub fn rfc3339(millis: impl TryInto<u64>) -> Option<String> {
    const YEAR_10000: u64 = 253_402_300_800_000;
    let millis = millis.try_into().ok().filter(|millis| *millis < YEAR_10000)?;
    Some(humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(millis)).to_string())
}
