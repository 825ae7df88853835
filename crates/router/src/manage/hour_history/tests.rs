//! Compares the hour of history with a model that keeps every point of every queue.

use super::*;
use crate::queue::Tally;
use crate::queue::traffic::TrafficMeter;

/// A depth, and the number of messages that were enqueued in the interval.
type Point = (usize, u64);

#[derive(Default)]
struct ModelQueue {
    meter: TrafficMeter,
    tally: Tally,
    depth: usize,
    points: Vec<Point>,
}

struct Model {
    history: HourHistory,
    queues: Vec<ModelQueue>,
    now: Now,
}

impl Model {
    /// Creates the queues, and records the interval with which a broker starts.
    fn new(queues: usize) -> Self {
        let queues = (0..queues).map(|_| ModelQueue::default()).collect();
        let mut model = Self { history: HourHistory::default(), queues, now: Now::read() };
        model.step(|_| Some((0, 0)));
        model
    }

    /// Runs one interval. `change` returns how many messages join a queue, and how many are purged.
    fn step(&mut self, mut change: impl FnMut(usize) -> Option<(usize, usize)>) {
        let mut report = IntervalReport::default();
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let change = change(index);
            let (added, purged) = change.unwrap_or_default();
            queue.depth = (queue.depth + added).saturating_sub(purged);
            queue.tally.enqueued += added as u64;
            queue.points.push((queue.depth, added as u64));
            if change.is_some() {
                let sample = queue.meter.sample(self.history.current(), queue.depth, queue.tally);
                report.add(index as QueueId, sample, false);
            }
        }
        self.now.monotonic = self.now.monotonic + INTERVAL;
        self.history.record(report, self.now.monotonic);
        assert!(self.history.series.len() <= MAX_SERIES);
        assert!(self.history.series.values().all(|series| series.samples.capacity() <= INTERVALS));
    }

    fn shown(&mut self, index: usize) -> Vec<Point> {
        let steady = self.queues[index].meter.steady();
        plain(self.history.of_queue(index as QueueId, steady, self.now))
    }
}

fn plain(points: Vec<HistoryPoint>) -> Vec<Point> {
    let count = |rate: f64| (rate * INTERVAL.as_secs_f64()).round() as u64;
    points.iter().map(|point| (point.messages, count(point.rates.enqueued))).collect()
}

fn last_hour(points: &[Point]) -> &[Point] {
    &points[points.len().saturating_sub(INTERVALS)..]
}

#[test]
fn every_queue_and_the_broker_have_their_whole_hour() {
    for seed in 0..20 {
        let (mut rng, mut model) = (fastrand::Rng::with_seed(seed), Model::new(12));
        for _ in 0..rng.usize(1..3 * INTERVALS) {
            // The first queue changes in every interval, and the last about once in six hours.
            model.step(|index| {
                (rng.usize(..1 << index) == 0).then(|| (rng.usize(..3), rng.usize(..3)))
            });
            if rng.u8(..100) == 0 {
                model.shown(rng.usize(..12));
            }
        }
        let mut totals = vec![(0, 0); model.queues[0].points.len()];
        for index in 0..12 {
            assert_eq!(model.shown(index), last_hour(&model.queues[index].points), "seed {seed}");
            for (total, point) in totals.iter_mut().zip(&model.queues[index].points) {
                *total = (total.0 + point.0, total.1 + point.1);
            }
        }
        assert_eq!(plain(model.history.of_broker(model.now)), last_hour(&totals), "seed {seed}");
    }
}

#[test]
fn with_too_many_queues_a_history_may_be_short_but_is_never_wrong() {
    let (queues, busy, wanted) = (3 * MAX_SERIES, 2999, 2998);
    let (mut rng, mut model) = (fastrand::Rng::with_seed(1), Model::new(queues));
    model.shown(wanted);
    for _ in 0..40 {
        model.step(|index| match index {
            _ if index == busy => Some((500, 500)),
            _ => (rng.u8(..4) == 0).then(|| (rng.usize(..9), rng.usize(..9))),
        });
    }
    assert_eq!([busy, wanted].map(|index| model.shown(index).len()), [41, 41]);
    for index in (0..queues).step_by(7).chain([busy, wanted]) {
        let shown = model.shown(index);
        assert!(model.queues[index].points.ends_with(&shown), "queue {index}");
    }
}

#[test]
fn idle_and_closed_queues_have_no_series() {
    let mut model = Model::new(2);
    model.step(|_| Some((1, 0)));
    let report = IntervalReport { closed: vec![0], ..IntervalReport::default() };
    model.history.record(report, model.now.monotonic);
    assert_eq!(model.history.series.len(), 1);
    (0..INTERVALS).for_each(|_| model.step(|_| None));
    assert!(model.history.series.is_empty());
    assert_eq!(model.shown(1), [(1, 0); INTERVALS]);
}
