//! The last hour's depths and rates, of the broker and of its busiest queues, in a fixed amount of
//! memory.
//!
//! A queue has a sample only for the intervals in which something happened to it. One to which
//! nothing has happened needs no series, because the queue itself knows since when that is so.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use ferrymq_store::QueueId;
use ferrymq_system::clock::{MonotonicTime, Now};
use foldhash::HashMap;

use super::figures::{Rates, rate};
use super::history::HistoryPoint;
use crate::queue::traffic::{Interval, Steady, Traffic, TrafficSample, TrafficTotal};

/// The length of an interval.
pub(super) const INTERVAL: Duration = Duration::from_secs(10);

/// The number of intervals that are kept.
const INTERVALS: usize = 360;

/// The number of queues that can have a series.
const MAX_SERIES: usize = 1000;

/// The room in a series grows by this many samples, so that it never exceeds [`INTERVALS`].
const GROWTH: usize = INTERVALS / 12;

// The manual promises this limit. The table of series has at most four slots for each of them.
const _: () = assert!(
    MAX_SERIES * (INTERVALS * size_of::<Sample>() + 4 * (size_of::<(QueueId, Series)>() + 1))
        + 2 * INTERVALS * size_of::<Frame>()
        < 8 << 20
);

/// The hour of history.
#[derive(Default)]
pub(crate) struct HourHistory {
    /// One frame for each of the last intervals.
    frames: VecDeque<Frame>,
    /// The interval that has not ended yet.
    current: Interval,
    series: HashMap<QueueId, Series>,
}

/// One interval of the whole broker.
struct Frame {
    end: MonotonicTime,
    length: Duration,
    depth: u64,
    traffic: Traffic,
    published: u64,
}

/// The history of one queue.
struct Series {
    /// The state before the first sample. Nothing is known of earlier intervals.
    base: Steady,
    samples: VecDeque<Sample>,
    /// The series has precedence until this interval, because somebody has asked for it.
    wanted_until: Interval,
}

#[derive(Clone, Copy)]
struct Sample {
    interval: Interval,
    depth: u32,
    traffic: Traffic,
}

/// How much a series deserves its place: until when it is wanted, and then its number of messages.
type Weight = (Interval, u64);

/// Everything that has happened in one interval.
#[derive(Default)]
pub(super) struct IntervalReport {
    pub(super) total: TrafficTotal,
    pub(super) published: u64,
    pub(super) samples: Vec<(QueueId, TrafficSample)>,
    pub(super) closed: Vec<QueueId>,
}

impl IntervalReport {
    pub(super) fn add(&mut self, id: QueueId, sample: TrafficSample, is_retention: bool) {
        self.total.add(&sample, is_retention);
        self.samples.extend((!sample.is_quiet()).then_some((id, sample)));
    }
}

impl HourHistory {
    pub(super) fn current(&self) -> Interval {
        self.current
    }

    /// Ends the current interval.
    pub(super) fn record(&mut self, report: IntervalReport, end: MonotonicTime) {
        let IntervalReport { total, published, samples, closed } = report;
        let (start, depth) = self.frames.back().map_or((end, 0), |last| (last.end, last.depth));
        let (depth, traffic) = (depth.saturating_add_signed(total.depth_change), total.traffic);
        if self.frames.len() == INTERVALS {
            self.frames.pop_front();
        }
        let length = end.since(start).max(INTERVAL / 10);
        self.frames.push_back(Frame { end, length, depth, traffic, published });
        let interval = self.current;
        self.current += 1;

        closed.iter().for_each(|id| _ = self.series.remove(id));
        let first = self.first();
        self.series.retain(|_, series| {
            series.forget_before(first);
            !series.samples.is_empty() || series.wanted_until > interval
        });
        let mut newcomers = Vec::new();
        for (id, TrafficSample { before, depth, traffic }) in samples {
            let sample = Sample { interval, depth, traffic };
            match self.series.get_mut(&id) {
                Some(series) => series.push(sample),
                None => newcomers.push((id, before, sample)),
            }
        }
        self.admit(newcomers);
    }

    /// Gives a series to the queues that have none, in place of lighter series if there is no room.
    fn admit(&mut self, mut newcomers: Vec<(QueueId, Option<Steady>, Sample)>) {
        let weight = |sample: &Sample| (0, sample.messages() + u64::from(sample.depth));
        newcomers.sort_unstable_by_key(|(id, _, sample)| (Reverse(weight(sample)), *id));
        let mut lightest = None;
        for (id, before, sample) in newcomers {
            if self.series.len() == MAX_SERIES {
                match lightest.get_or_insert_with(|| self.by_weight()).pop() {
                    Some(Reverse((other, loser))) if other < weight(&sample) => {
                        self.series.remove(&loser);
                    }
                    _ => break,
                }
            }
            let new = Steady { since: sample.interval.saturating_sub(1), depth: 0 };
            self.series.entry(id).or_insert(Series::new(before.unwrap_or(new))).push(sample);
        }
    }

    fn by_weight(&self) -> BinaryHeap<Reverse<(Weight, QueueId)>> {
        self.series.iter().map(|(id, series)| Reverse((series.weight(self.current), *id))).collect()
    }

    /// Returns the points of the whole broker, oldest first.
    pub(super) fn of_broker(&self, now: Now) -> Vec<HistoryPoint> {
        let point = |frame: &Frame| HistoryPoint {
            published: Some(rate(frame.published, frame.length)),
            ..frame.point(frame.depth, frame.traffic, now)
        };
        self.frames.iter().map(point).collect()
    }

    /// Returns the points of a queue, oldest first, and gives its series precedence for an hour.
    /// `steady` is what the queue knows of itself.
    pub(super) fn of_queue(
        &mut self,
        id: QueueId,
        steady: Option<Steady>,
        now: Now,
    ) -> Vec<HistoryPoint> {
        if self.series.len() == MAX_SERIES && !self.series.contains_key(&id) {
            let lightest = self.by_weight().pop();
            lightest.inspect(|Reverse((_, loser))| _ = self.series.remove(loser));
        }
        let (first, new) =
            (self.first(), Steady { since: self.current.saturating_sub(1), depth: 0 });
        let series = self.series.entry(id).or_insert(Series::new(steady.unwrap_or(new)));
        series.wanted_until = self.current + INTERVALS as Interval;
        let (mut depth, mut samples) = (series.base.depth, series.samples.iter().peekable());
        let known = (first..).zip(&self.frames).filter(|(at, _)| *at >= series.base.since);
        let point = |(interval, frame): (Interval, &Frame)| {
            let sample = samples.next_if(|sample| sample.interval == interval);
            depth = sample.map_or(depth, |sample| sample.depth);
            frame.point(depth.into(), sample.map(|sample| sample.traffic).unwrap_or_default(), now)
        };
        known.map(point).collect()
    }

    /// Returns the oldest interval that is kept.
    fn first(&self) -> Interval {
        self.current - self.frames.len() as Interval
    }
}

impl Frame {
    fn point(&self, depth: u64, traffic: Traffic, now: Now) -> HistoryPoint {
        let rate = |count: u32| rate(count.into(), self.length);
        HistoryPoint {
            // The points stay evenly spaced when the wall clock is stepped.
            at: now.wall.millis() - now.monotonic.since(self.end).as_millis() as i64,
            messages: depth as usize,
            rates: Rates {
                enqueued: rate(traffic.enqueued),
                delivered: rate(traffic.delivered),
                acknowledged: rate(traffic.acknowledged),
            },
            published: None,
        }
    }
}

impl Series {
    fn new(base: Steady) -> Self {
        Self { base, samples: VecDeque::new(), wanted_until: 0 }
    }

    fn push(&mut self, sample: Sample) {
        // A series that was asked for while its queue was being sampled begins after that sample.
        self.base.since = self.base.since.min(sample.interval);
        if self.samples.len() == self.samples.capacity() {
            self.samples.reserve_exact(GROWTH);
        }
        self.samples.push_back(sample);
    }

    fn forget_before(&mut self, first: Interval) {
        while let Some(sample) = self.samples.pop_front_if(|sample| sample.interval < first) {
            self.base.depth = sample.depth;
        }
    }

    fn weight(&self, current: Interval) -> Weight {
        let depth = self.samples.back().map_or(self.base.depth, |last| last.depth);
        let messages = self.samples.iter().map(Sample::messages).sum::<u64>() + u64::from(depth);
        (if self.wanted_until > current { self.wanted_until } else { 0 }, messages)
    }
}

impl Sample {
    fn messages(&self) -> u64 {
        u64::from(self.traffic.enqueued) + u64::from(self.traffic.delivered)
    }
}

#[cfg(test)]
mod tests;
