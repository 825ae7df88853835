//! The depth and rates of the broker and of single queues for each second, while they are requested.

use std::collections::VecDeque;
use std::time::Duration;

use ferrymq_jms::Timestamp;
use ferrymq_store::QueueId;
use ferrymq_system::clock::{MonotonicTime, Now};
use foldhash::HashMap;

use super::figures::{Figures, Rates};

/// The number of points that one history keeps.
const MAX_POINTS: usize = 300;

/// The number of queues that can have their own history at the same time.
const MAX_QUEUES: usize = 100;

/// How long sampling continues after the last request for statistics.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// The depth at one moment, and the rates that led up to it.
#[derive(Clone, Copy, Debug)]
pub struct HistoryPoint {
    /// The time, in milliseconds since 1970.
    pub at: i64,
    /// The number of messages at that time.
    pub messages: usize,
    /// The rates since the previous point.
    pub rates: Rates,
    /// For the whole broker, the number of messages that were published per second.
    pub published: Option<f64>,
}

/// The points of the whole broker, and of the queues whose history was requested recently.
#[derive(Default)]
pub(super) struct History {
    broker: VecDeque<HistoryPoint>,
    /// For each queue, the time of the last request for its points, and the points.
    queues: HashMap<QueueId, (MonotonicTime, VecDeque<HistoryPoint>)>,
}

impl HistoryPoint {
    pub(super) fn new(figures: &Figures, at: Timestamp) -> Self {
        Self { at: at.millis(), messages: figures.messages, rates: figures.rates, published: None }
    }
}

impl History {
    /// Adds a point to each history. Drops the history of a queue that no longer exists, or that
    /// has not been requested for [`IDLE_TIMEOUT`].
    pub(super) fn record(
        &mut self,
        now: Now,
        total: &Figures,
        published: f64,
        figures_of: impl Fn(QueueId) -> Option<Figures>,
    ) {
        let published = Some(published);
        push(&mut self.broker, HistoryPoint { published, ..HistoryPoint::new(total, now.wall) });
        self.queues.retain(|id, (requested, points)| {
            let figures =
                figures_of(*id).filter(|_| now.monotonic.since(*requested) < IDLE_TIMEOUT);
            figures.map(|figures| push(points, HistoryPoint::new(&figures, now.wall))).is_some()
        });
    }

    /// Returns the points of the whole broker, oldest first.
    pub(super) fn of_broker(&self) -> Vec<HistoryPoint> {
        self.broker.iter().copied().collect()
    }

    /// Returns the points of one queue, oldest first. If the queue has no history, this starts one
    /// with the point `first`, and may evict the least recently requested history.
    pub(super) fn of_queue(
        &mut self,
        id: QueueId,
        now: Now,
        first: Option<HistoryPoint>,
    ) -> Vec<HistoryPoint> {
        if self.queues.len() >= MAX_QUEUES && !self.queues.contains_key(&id) {
            let oldest = self.queues.iter().min_by_key(|(_, (requested, _))| *requested);
            oldest.map(|(id, _)| *id).and_then(|id| self.queues.remove(&id));
        }
        let (requested, points) =
            self.queues.entry(id).or_insert_with(|| (now.monotonic, first.into_iter().collect()));
        *requested = now.monotonic;
        points.iter().copied().collect()
    }
}

fn push(points: &mut VecDeque<HistoryPoint>, point: HistoryPoint) {
    if points.len() == MAX_POINTS {
        points.pop_front();
    }
    points.push_back(point);
}
