//! The messages of a queue that wait for a delivery time or for a retry.

use std::collections::BTreeMap;

use ferrymq_jms::Timestamp;
use ferrymq_store::Seq;
use ferrymq_system::clock::{MonotonicTime, Now};

use super::entry::Entry;

/// Why a message is not yet offered to consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deferral {
    /// The sender named a time on the wall clock.
    Scheduled,
    /// The sender named a delay.
    Delayed,
    /// A delivery failed, or consumers keep releasing the message.
    Retry,
}

/// Messages in the order in which they become due.
///
/// The keys are times on the wall clock. When that clock is stepped, the messages that wait for an
/// interval are moved by the same step, so that the interval keeps its length.
#[derive(Default)]
pub(super) struct DeferredMessages {
    entries: BTreeMap<(Timestamp, Seq), (Deferral, Entry)>,
    /// The [`Now::wall_offset`] under which the keys were computed.
    wall_offset: i64,
}

impl DeferredMessages {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn insert(
        &mut self,
        (due, seq): (Timestamp, Seq),
        deferral: Deferral,
        entry: Entry,
        now: Now,
    ) {
        self.follow_clock(now);
        self.entries.insert((due, seq), (deferral, entry));
    }

    pub(super) fn remove(&mut self, due: Timestamp, seq: Seq) -> Option<(Deferral, Entry)> {
        self.entries.remove(&(due, seq))
    }

    /// Returns when the first message becomes due.
    #[inline]
    pub(super) fn next_due(&mut self, now: Now) -> Option<MonotonicTime> {
        self.follow_clock(now);
        self.entries.first_key_value().map(|((due, _), _)| now.monotonic_at(*due))
    }

    /// Removes the first message, if it is due.
    pub(super) fn pop_due(&mut self, now: Now) -> Option<(Seq, Deferral, Entry)> {
        self.next_due(now).filter(|due| *due <= now.monotonic).and_then(|_| self.pop_first())
    }

    pub(super) fn pop_first(&mut self) -> Option<(Seq, Deferral, Entry)> {
        self.entries.pop_first().map(|((_, seq), (deferral, entry))| (seq, deferral, entry))
    }

    pub(super) fn iter_from(
        &self,
        start: (Timestamp, Seq),
    ) -> impl Iterator<Item = (Timestamp, Seq, &Entry)> {
        self.entries.range(start..).map(|(&(due, seq), (_, entry))| (due, seq, entry))
    }

    #[inline]
    fn follow_clock(&mut self, now: Now) {
        let step = now.wall_offset() - std::mem::replace(&mut self.wall_offset, now.wall_offset());
        if step != 0 {
            self.shift_intervals(step);
        }
    }

    #[cold]
    fn shift_intervals(&mut self, step: i64) {
        let is_interval = |_: &_, (deferral, _): &mut _| *deferral != Deferral::Scheduled;
        let intervals: Vec<_> = self.entries.extract_if(.., is_interval).collect();
        let shifted =
            intervals.into_iter().map(|((due, seq), value)| ((due.shifted(step), seq), value));
        self.entries.extend(shifted);
    }
}
