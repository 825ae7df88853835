//! Why a send may have to wait.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use ferrymq_jms::Condition;
use tracing::warn;

use super::Router;
use super::effects::Effects;
use super::memory::Pressure;
use super::queue::Queue;
use ferrymq_system::clock::Now;

const REPORT_EVERY: Duration = Duration::from_secs(10);

/// How far over the memory limit sends may go that have an acknowledgement behind them.
const MEMORY_OVERDRAFT: usize = 12 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResourceAlarm {
    Memory,
    Disk,
}

/// What there is for new messages, as seen once for a batch of them.
#[derive(Clone, Copy)]
pub(super) struct ResourceState {
    pressure: Pressure,
    may_spill: bool,
    has_disk: bool,
}

impl ResourceState {
    /// For what must be let in whatever it costs.
    pub(super) const AMPLE: Self =
        Self { pressure: Pressure::Low, may_spill: true, has_disk: true };

    /// What a message would wait for. `keeps_up` tells whether it would go straight to consumers.
    pub(super) fn lacks(
        self,
        persistent: bool,
        keeps_up: impl FnOnce() -> bool,
    ) -> Option<ResourceAlarm> {
        let lacks_disk = self.has_disk && !self.may_spill;
        let cause = if lacks_disk { ResourceAlarm::Disk } else { ResourceAlarm::Memory };
        match self.pressure {
            _ if lacks_disk && persistent => Some(cause),
            Pressure::High | Pressure::Full if !self.may_spill => {
                (!keeps_up() || self.pressure == Pressure::Full).then_some(cause)
            }
            Pressure::Full => Some(cause),
            _ => None,
        }
    }

    /// The same, for a message whose memory is already counted.
    pub(super) fn prepaid(self) -> Self {
        Self { pressure: Pressure::Low, ..self }
    }
}

impl Router {
    /// Why producers are waiting, if any may be.
    pub fn resource_alarm(&self) -> Option<String> {
        self.supply(Now::read()).lacks(true, || false).map(|it| self.describe(it))
    }

    pub(super) fn supply(&self, now: Now) -> ResourceState {
        let (may_spill, has_disk) = (self.check_disk(now.monotonic), self.disk.is_some());
        ResourceState { pressure: self.memory.pressure(), may_spill, has_disk }
    }

    /// Whether a send that has an acknowledgement behind it may go in despite a shortage.
    pub(super) fn has_overdraft(&self) -> bool {
        self.memory.held() < self.memory.limit().saturating_add(MEMORY_OVERDRAFT)
            && self
                .disk
                .as_ref()
                .is_none_or(|disk| !disk.has_less_than(self.settings.disk_free / 2))
    }

    pub fn describe(&self, shortage: ResourceAlarm) -> String {
        let (memory, disk) =
            (ByteSize(self.memory.limit() as u64), ByteSize(self.settings.disk_free));
        match shortage {
            ResourceAlarm::Memory => {
                format!("unconsumed messages fill the memory limit of {memory}")
            }
            ResourceAlarm::Disk => format!("the data directory's disk has less than {disk} free"),
        }
    }

    pub fn report(&self, shortage: ResourceAlarm, now: Now) {
        let mut quiet_until = self.quiet_until.lock();
        if *quiet_until <= now.monotonic {
            *quiet_until = now.monotonic + REPORT_EVERY;
            warn!("producers are waiting: {}", self.describe(shortage));
        }
    }

    /// Cancels a non-durable subscription that is too far behind.
    pub(super) fn cut_off(&self, queue: &Arc<Queue>, behind: usize, effects: &mut Effects) {
        let reason = format!("{queue} has stalled, more than {} behind", ByteSize(behind as u64));
        warn!("cancelled a subscriber: {reason}");
        self.cancel_subscription(queue, Condition::LimitExceeded.because(reason), effects);
        self.run_deferred(effects);
    }
}
