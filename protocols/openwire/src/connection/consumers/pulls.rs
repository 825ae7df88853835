//! The time limits of pulls. A client with a prefetch of zero leaves it to the broker to end a
//! `receive` that has one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ferrymq_jms::ConsumerId;
use ferrymq_jms::heap::{self, HeapSize};

#[derive(Default)]
pub(super) struct PullTimers {
    /// The timers that start at the next call of [`Self::run`], which is given the time.
    starting: BTreeMap<ConsumerId, Duration>,
    deadlines: BTreeMap<ConsumerId, Instant>,
    by_deadline: BTreeSet<(Instant, ConsumerId)>,
}

impl HeapSize for PullTimers {
    fn heap_size(&self) -> usize {
        3 * heap::btree::<(Instant, ConsumerId)>(self.starting.len() + self.deadlines.len())
    }
}

impl PullTimers {
    /// Replaces a consumer's timer. A pull whose `timeout_ms` is not positive needs none.
    pub(super) fn restart(&mut self, consumer: ConsumerId, timeout_ms: i64) {
        self.cancel(consumer);
        if timeout_ms > 0 {
            self.starting.insert(consumer, Duration::from_millis(timeout_ms.unsigned_abs()));
        }
    }

    pub(super) fn cancel(&mut self, consumer: ConsumerId) {
        self.starting.remove(&consumer);
        if let Some(deadline) = self.deadlines.remove(&consumer) {
            self.by_deadline.remove(&(deadline, consumer));
        }
    }

    /// Calls `end` for each pull whose time is over, and returns the next deadline.
    #[inline]
    pub(super) fn run(&mut self, now: Instant, mut end: impl FnMut(ConsumerId)) -> Option<Instant> {
        while let Some((consumer, timeout)) = self.starting.pop_first() {
            if let Some(deadline) = now.checked_add(timeout) {
                self.deadlines.insert(consumer, deadline);
                self.by_deadline.insert((deadline, consumer));
            }
        }
        loop {
            let &(deadline, consumer) = self.by_deadline.first()?;
            if deadline > now {
                return Some(deadline);
            }
            self.cancel(consumer);
            end(consumer);
        }
    }
}
