//! Resource alarms: the lack of memory or disk space that makes sends wait.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use ferrymq_system::clock::{AtomicTime, MonotonicTime, Now};
use parking_lot::Mutex;
use tracing::warn;

use crate::memory::{Memory, Pressure};

/// An alarm is logged at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The free disk space is measured at most this often.
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// A send that is followed by an acknowledgement may exceed the memory limit by this many bytes.
const MAX_OVERCOMMIT: usize = 12 << 20;

/// Returns whether the data directory's disk has fewer free bytes than the argument.
pub(crate) type FreeSpaceCheck = Box<dyn Fn(u64) -> bool + Send + Sync>;

/// The resource that a send waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResourceAlarm {
    Memory,
    Disk,
}

/// Watches the memory budget and the free disk space.
pub(crate) struct Resources {
    memory: Arc<Memory>,
    /// This is `None` in an in-memory broker.
    has_less_free_than: Option<FreeSpaceCheck>,
    /// The `disk_free` setting.
    min_free_disk: u64,
    disk_checked_at: AtomicTime,
    /// No alarm is logged before this time.
    quiet_until: Mutex<MonotonicTime>,
}

/// A reading of the resources, taken once for a batch of sends.
#[derive(Clone, Copy)]
pub(crate) struct ResourceState {
    pressure: Pressure,
    may_spill: bool,
    has_disk: bool,
}

impl Resources {
    pub(crate) fn new(
        memory: Arc<Memory>,
        has_less_free_than: Option<FreeSpaceCheck>,
        min_free_disk: u64,
    ) -> Self {
        let (disk_checked_at, quiet_until) = (AtomicTime::default(), MonotonicTime::MIN.into());
        Self { memory, has_less_free_than, min_free_disk, disk_checked_at, quiet_until }
    }

    pub(crate) fn state(&self, now: Now) -> ResourceState {
        let (may_spill, has_disk) =
            (self.check_disk(now.monotonic), self.has_less_free_than.is_some());
        ResourceState { pressure: self.memory.pressure(), may_spill, has_disk }
    }

    /// Measures the free disk space if that is due, and returns whether messages may go to disk.
    pub(crate) fn check_disk(&self, now: MonotonicTime) -> bool {
        if let Some(has_less_free_than) = &self.has_less_free_than
            && now.since(self.disk_checked_at.get()) >= DISK_CHECK_INTERVAL
        {
            self.disk_checked_at.set(now);
            self.memory.set_disk_low(has_less_free_than(self.min_free_disk));
        }
        self.memory.may_spill()
    }

    /// Returns whether the broker has a disk with space for more messages.
    pub(crate) fn has_disk_room(&self) -> bool {
        self.check_disk(Now::read().monotonic)
    }

    /// Returns whether writing `bytes` would leave twice the free space that persistent sends need.
    pub(crate) fn has_disk_to_spare(&self, bytes: u64) -> bool {
        let needed = self.min_free_disk.saturating_mul(2).saturating_add(bytes);
        self.has_less_free_than.as_ref().is_some_and(|has_less| !has_less(needed))
    }

    /// Returns whether a send that is followed by an acknowledgement may proceed despite an alarm.
    pub(crate) fn allows_overcommit(&self) -> bool {
        self.memory.used() < self.memory.limit().saturating_add(MAX_OVERCOMMIT)
            && self
                .has_less_free_than
                .as_ref()
                .is_none_or(|has_less| !has_less(self.min_free_disk / 2))
    }

    /// Returns the cause of an alarm, for an error or the log.
    pub(crate) fn describe(&self, alarm: ResourceAlarm) -> String {
        let (memory, disk) = (ByteSize(self.memory.limit() as u64), ByteSize(self.min_free_disk));
        match alarm {
            ResourceAlarm::Memory => {
                format!("unconsumed messages fill the memory limit of {memory}")
            }
            ResourceAlarm::Disk => format!("the data directory's disk has less than {disk} free"),
        }
    }

    /// Logs that producers are waiting, unless that was logged recently.
    pub(crate) fn log_alarm(&self, alarm: ResourceAlarm, now: Now) {
        let mut quiet_until = self.quiet_until.lock();
        if *quiet_until <= now.monotonic {
            *quiet_until = now.monotonic + LOG_INTERVAL;
            warn!("producers are waiting: {}", self.describe(alarm));
        }
    }
}

impl ResourceState {
    /// The state under which every send is admitted.
    pub(crate) const UNLIMITED: Self =
        Self { pressure: Pressure::Low, may_spill: true, has_disk: true };

    /// Returns the alarm that a message must wait for, if there is one. `consumers_keep_up` tells
    /// whether the message would go straight to consumers.
    #[inline]
    pub(crate) fn alarm_for(
        self,
        persistent: bool,
        consumers_keep_up: impl FnOnce() -> bool,
    ) -> Option<ResourceAlarm> {
        let lacks_disk = self.has_disk && !self.may_spill;
        let alarm = if lacks_disk { ResourceAlarm::Disk } else { ResourceAlarm::Memory };
        match self.pressure {
            _ if lacks_disk && persistent => Some(alarm),
            Pressure::High | Pressure::Full if !self.may_spill => {
                (!consumers_keep_up() || self.pressure == Pressure::Full).then_some(alarm)
            }
            Pressure::Full => Some(alarm),
            _ => None,
        }
    }

    /// Returns the state that applies to a message whose memory is already reserved.
    pub(crate) fn with_reserved_memory(self) -> Self {
        Self { pressure: Pressure::Low, ..self }
    }
}
