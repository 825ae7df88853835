//! The wall-clock time in message headers.

use std::num::NonZeroU64;
use std::ops::Add;
use std::time::Duration;

/// A wall-clock time, in milliseconds since the Unix epoch.
///
/// It is never zero, because every protocol uses zero for "not set".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(NonZeroU64);

impl Timestamp {
    /// The earliest possible timestamp.
    pub const MIN: Self = Self(NonZeroU64::MIN);

    /// Creates a timestamp. Returns `None` if `millis` is zero or negative.
    pub fn from_millis(millis: i64) -> Option<Self> {
        u64::try_from(millis).ok().and_then(NonZeroU64::new).map(Self)
    }

    /// Returns the milliseconds since the Unix epoch.
    pub fn millis(self) -> i64 {
        i64::try_from(self.0.get()).unwrap_or(i64::MAX)
    }

    /// Returns this time moved by a number of milliseconds, which may be negative.
    pub fn shifted(self, millis: i64) -> Self {
        Self::from_millis(self.millis().saturating_add(millis)).unwrap_or(Self::MIN)
    }

    /// Returns the time from `earlier` to `self`, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.get().saturating_sub(earlier.0.get()))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    /// Saturates on overflow, because peers choose the durations.
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)))
    }
}
