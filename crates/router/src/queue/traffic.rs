//! Measures each queue's traffic for the hour of history. Only the queues that have changed are
//! sampled, so an idle queue costs no time.

use std::ops::AddAssign;
use std::sync::Arc;

use ferrymq_store::QueueId;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Queue, Tally};

/// The number of a sampling interval, counted from the broker's start.
pub(crate) type Interval = u32;

/// Numbers of messages. Each wraps around, which no single interval has enough messages to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    pub(crate) enqueued: u32,
    pub(crate) delivered: u32,
    pub(crate) acknowledged: u32,
}

/// A depth that a queue has had, with no traffic, from the interval `since` on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Steady {
    pub(crate) since: Interval,
    pub(crate) depth: u32,
}

/// What has happened to one queue since its last sample.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TrafficSample {
    /// The state until this interval. There is none at a queue's first sample.
    pub(crate) before: Option<Steady>,
    pub(crate) depth: u32,
    pub(crate) traffic: Traffic,
}

/// The sum of several samples.
#[derive(Clone, Copy, Default)]
pub(crate) struct TrafficTotal {
    pub(crate) depth_change: i64,
    pub(crate) traffic: Traffic,
}

/// What a queue remembers of its last sample.
#[derive(Default)]
pub(crate) struct TrafficMeter {
    steady: Option<Steady>,
    counts: Traffic,
    /// Whether the queue is in [`ActiveQueues`] already.
    is_noted: bool,
}

/// The queues that have changed since the last interval ended.
#[derive(Default)]
pub(crate) struct ActiveQueues(Mutex<Activity>);

/// The contents of [`ActiveQueues`].
#[derive(Default)]
pub(crate) struct Activity {
    pub(crate) changed: HashMap<QueueId, Arc<Queue>>,
    /// Queues that had been sampled and have closed.
    pub(crate) closed: Vec<QueueId>,
    /// The sum of the last samples of all queues that have closed.
    pub(crate) closed_total: TrafficTotal,
}

impl TrafficMeter {
    /// Creates the meter of a queue that is never sampled.
    pub(super) fn unlisted() -> Self {
        Self { is_noted: true, ..Self::default() }
    }

    /// Adds the open `queue` to `active`, unless it is there already.
    #[inline]
    pub(super) fn record_change(&mut self, queue: &Arc<Queue>, active: &ActiveQueues) {
        if !std::mem::replace(&mut self.is_noted, true) {
            active.0.lock().changed.insert(queue.id, Arc::clone(queue));
        }
    }

    /// Tells `active` that the queue has closed with the counters in `tally`.
    pub(super) fn record_close(&mut self, queue: &Queue, tally: Tally, active: &ActiveQueues) {
        let sample = self.sample(0, 0, tally);
        let mut activity = active.0.lock();
        activity.changed.remove(&queue.id);
        activity.closed.extend(sample.before.map(|_| queue.id));
        activity.closed_total.add(&sample, queue.is_retention());
    }

    /// Samples the queue at the end of `interval`. Its next change is then recorded again.
    pub(crate) fn sample(
        &mut self,
        interval: Interval,
        depth: usize,
        tally: Tally,
    ) -> TrafficSample {
        let (counts, before) = (Traffic::of(tally), self.steady);
        let traffic = counts.since(std::mem::replace(&mut self.counts, counts));
        let sample = TrafficSample { before, depth: depth.try_into().unwrap_or(u32::MAX), traffic };
        let since = match sample.is_quiet() {
            true => before.map_or(interval, |before| before.since),
            false => interval + 1,
        };
        (self.steady, self.is_noted) = (Some(Steady { since, depth: sample.depth }), false);
        sample
    }

    pub(crate) fn steady(&self) -> Option<Steady> {
        self.steady
    }
}

impl ActiveQueues {
    pub(crate) fn take(&self) -> Activity {
        std::mem::take(&mut *self.0.lock())
    }
}

impl TrafficSample {
    /// Returns whether the sample shows nothing that a chart would.
    pub(crate) fn is_quiet(&self) -> bool {
        self.traffic == Traffic::default()
            && self.before.is_none_or(|before| before.depth == self.depth)
    }
}

impl TrafficTotal {
    /// Adds a queue's sample. Retained messages are no backlog, and add no depth.
    pub(crate) fn add(&mut self, sample: &TrafficSample, is_retention: bool) {
        self.traffic += sample.traffic;
        if !is_retention {
            let before = sample.before.map_or(0, |before| before.depth);
            self.depth_change += i64::from(sample.depth) - i64::from(before);
        }
    }
}

impl Traffic {
    fn of(Tally { enqueued, delivered, acknowledged, .. }: Tally) -> Self {
        let [enqueued, delivered, acknowledged] =
            [enqueued, delivered, acknowledged].map(|count| count as u32);
        Self { enqueued, delivered, acknowledged }
    }

    fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u32::wrapping_sub)
    }

    fn combine(self, other: Self, combine: fn(u32, u32) -> u32) -> Self {
        Self {
            enqueued: combine(self.enqueued, other.enqueued),
            delivered: combine(self.delivered, other.delivered),
            acknowledged: combine(self.acknowledged, other.acknowledged),
        }
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u32::wrapping_add);
    }
}
