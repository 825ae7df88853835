//! A queue's statistics, and how the management API learns which queues have changed.

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use ferrymq_store::{AdminFlags, QueueId, Seq};
use ferrymq_system::clock::MonotonicTime;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::arrivals::{Arrivals, Oldest};
use super::progress::Progress;
use super::scan::Cursor;
use super::traffic::{ActiveQueues, TrafficMeter};
use super::{Queue, State};

/// Counts of what happened to messages since the broker started or the queue was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Messages that were added.
    pub enqueued: u64,
    /// Deliveries to consumers. A message that is delivered several times counts each time.
    pub delivered: u64,
    /// Messages that consumers acknowledged.
    pub acknowledged: u64,
    /// Deliveries that were marked as redelivered.
    pub redelivered: u64,
    /// Messages that moved to a dead-letter queue.
    pub dead_lettered: u64,
    /// Messages that expired.
    pub expired: u64,
    /// Messages that a full queue dropped to make room.
    pub overflow_dropped: u64,
    /// Messages that an operator purged, deleted, moved or replayed.
    pub removed: u64,
}

/// One consumer of a queue or subscription.
#[derive(Clone, Debug)]
pub struct ConsumerFigures {
    /// The consumer's id.
    pub id: u64,
    /// The id of the consumer's connection.
    pub connection: u64,
    /// `compete`, `exclusive`, `private` or `browse`.
    pub access: String,
    /// The consumer's selector, if it has one.
    pub selector: Option<String>,
    /// The consumer gets a message only if none with a higher priority can take it.
    pub priority: i32,
    /// Whether a delivery has timed out, and the consumer has settled nothing since.
    pub unresponsive: bool,
    /// Whether a message counts as acknowledged once it is written to the consumer.
    pub auto_acknowledge: bool,
    /// How many more messages the consumer would take now.
    pub room: usize,
    /// Messages that the consumer has not yet acknowledged.
    pub unacknowledged: usize,
    /// Deliveries to the consumer so far.
    pub delivered: u64,
}

/// A snapshot of a queue's statistics.
#[derive(Default)]
pub(crate) struct QueueSnapshot {
    pub ready: usize,
    pub delayed: usize,
    pub unacknowledged: usize,
    pub bytes: usize,
    pub consumers: usize,
    pub tally: Tally,
    pub orders: AdminFlags,
    pub(crate) oldest: Oldest,
    pub(crate) symptoms: Symptoms,
}

/// What tells whether a queue is in trouble, besides its counts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Symptoms {
    /// Whether the queue's limits would refuse a message of its average size.
    pub(crate) is_full: bool,
    /// Whether a message waits for a retry.
    pub(crate) has_retries: bool,
    /// Whether dead letters cannot leave, because the journal has no room.
    pub(crate) has_blocked_dead_letters: bool,
    /// When the consumers count as stopped, if they have ever acknowledged a message.
    pub(crate) stops_at: Option<MonotonicTime>,
}

/// What a queue remembers between two reports of its statistics.
#[derive(Default)]
pub(super) struct QueueStats {
    pub(super) arrivals: Arrivals,
    /// The restored messages whose order of arrival is unknown: those from the cursor on, below the
    /// sequence number.
    pub(super) unchecked: Option<Box<(Cursor, Seq)>>,
    pub(super) progress: Progress,
    pub(super) meter: TrafficMeter,
    /// Whether the queue is in [`QueueChanges`] already.
    is_change_noted: bool,
    /// Whether the queue has ever been reported.
    is_listed: bool,
    /// Whether [`QueueChanges`] knows that the queue has closed.
    is_close_noted: bool,
}

/// The queues that changed since the statistics were last collected. A busy queue is added once
/// per collection, so it costs nothing while nobody collects.
#[derive(Default)]
pub(crate) struct QueueChanges {
    unreported: Mutex<ChangedQueues>,
    /// The history collects changes at its own pace.
    pub(crate) unsampled: ActiveQueues,
}

/// The contents of [`QueueChanges`].
#[derive(Default)]
pub(crate) struct ChangedQueues {
    pub changed: HashMap<QueueId, Arc<Queue>>,
    /// Queues that had been reported and have closed.
    pub closed: Vec<QueueId>,
    /// The sum of the final counters of all queues that have closed, reported or not.
    pub(crate) closed_tally: Tally,
}

impl QueueStats {
    /// Creates the statistics of a queue that appears in no list and no total.
    pub(super) fn unlisted() -> Self {
        let meter = TrafficMeter::unlisted();
        Self { meter, is_change_noted: true, is_close_noted: true, ..Self::default() }
    }

    /// Adds the open `queue` to `changes`, unless it is there already.
    #[inline]
    pub(super) fn record_change(&mut self, queue: &Arc<Queue>, changes: &QueueChanges) {
        if !std::mem::replace(&mut self.is_change_noted, true) {
            changes.unreported.lock().changed.insert(queue.id, Arc::clone(queue));
        }
        self.meter.record_change(queue, &changes.unsampled);
    }

    /// Tells `changes`, once, that the queue has closed with the counters in `tally`.
    pub(super) fn record_close(&mut self, queue: &Queue, tally: Tally, changes: &QueueChanges) {
        if !std::mem::replace(&mut self.is_close_noted, true) {
            self.meter.record_close(queue, tally, &changes.unsampled);
            let mut pending = changes.unreported.lock();
            pending.changed.remove(&queue.id);
            pending.closed.extend(self.is_listed.then_some(queue.id));
            pending.closed_tally += tally;
        }
    }

    /// Records that the queue is being reported, so that its next change is recorded again.
    pub(super) fn record_report(&mut self) {
        (self.is_change_noted, self.is_listed) = (false, true);
    }
}

impl QueueChanges {
    /// Records that a queue has changed. The router calls this at the end of each change.
    #[inline]
    pub(crate) fn record(&self, queue: &Arc<Queue>, state: &mut State) {
        state.record_change(queue, self);
    }

    /// Takes all recorded changes, unless they concern more than `most` queues.
    pub(crate) fn take(&self, most: usize) -> Option<ChangedQueues> {
        let mut pending = self.unreported.lock();
        (pending.changed.len() + pending.closed.len() <= most)
            .then(|| std::mem::take(&mut *pending))
    }

    /// Returns the queue with this id, if it has changed since the last collection.
    pub(crate) fn find(&self, id: QueueId) -> Option<Arc<Queue>> {
        self.unreported.lock().changed.get(&id).cloned()
    }
}

impl Tally {
    fn combine(&mut self, other: Self, combine: fn(&mut u64, u64)) {
        combine(&mut self.enqueued, other.enqueued);
        combine(&mut self.delivered, other.delivered);
        combine(&mut self.acknowledged, other.acknowledged);
        combine(&mut self.redelivered, other.redelivered);
        combine(&mut self.dead_lettered, other.dead_lettered);
        combine(&mut self.expired, other.expired);
        combine(&mut self.overflow_dropped, other.overflow_dropped);
        combine(&mut self.removed, other.removed);
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.combine(other, u64::add_assign);
    }
}

impl SubAssign for Tally {
    fn sub_assign(&mut self, other: Self) {
        self.combine(other, u64::sub_assign);
    }
}
