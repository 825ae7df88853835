//! The last known figures of every queue, brought up to date for only those that changed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Destination, Timestamp};
use foldhash::{HashMap, HashSet};

use super::index::{Index, Sort};
use super::views::{Figures, Point, Rates};
use crate::queue::{Changes, News, Queue, ScannedMessage, Tally};
use ferrymq_store::{AdminFlags, JournalStats, QueueId};
use ferrymq_system::clock::{MonotonicTime, Now};

/// How many points a chart has, and how many queues may have a chart of their own.
const POINTS: usize = 300;
const CHARTS: usize = 100;

/// How long sampling goes on after the last look.
pub(super) const ATTENTION: Duration = Duration::from_secs(60);

pub(crate) struct StatsCache {
    pub(super) started: Timestamp,
    pub(super) rows: HashMap<QueueId, Row>,
    pub(super) queues: Index<QueueId>,
    pub(super) dead_letter_queues: Index<QueueId>,
    pub(super) subscriptions: Index<QueueId>,
    /// The subscriptions that spell each topic or pattern that way.
    pub(super) topics: HashMap<Destination, HashSet<QueueId>>,
    pub(super) topic_index: Index<Destination>,

    /// Of all rows, with the counts of all queues that are gone.
    sum: Figures,
    pub(super) dead_letters: usize,
    /// The counts of `sum` at the last tick, and its rates until then.
    basis: Tally,
    rates: Rates,
    journal: JournalStats,
    pub(super) sync_latency: Option<Duration>,
    pub(super) history: VecDeque<Point>,
    /// Of the queues that are being viewed, each with when it last was.
    charts: HashMap<QueueId, (MonotonicTime, VecDeque<Point>)>,

    /// Queues that are yet to be read.
    pub(super) pending: BTreeMap<QueueId, Arc<Queue>>,
    /// Rows that the next tick must read even if they change no more.
    unsettled: HashSet<QueueId>,
    stale_topics: HashSet<Destination>,
    pub(super) last_tick: Now,
    /// Set while it is being sampled.
    pub(super) last_look: Option<MonotonicTime>,
}

pub(super) struct Row {
    pub(super) queue: Arc<Queue>,
    pub(super) figures: Figures,
    pub(super) orders: AdminFlags,
    /// Its counts at the last tick.
    basis: Tally,
}

impl StatsCache {
    pub(crate) fn new(now: Now) -> Self {
        let (rows, queues, dead_letter_queues, subscriptions, topics, topic_index) =
            Default::default();
        let (sum, dead_letters, basis, rates, journal, sync_latency) = Default::default();
        let (history, charts, pending, unsettled, stale_topics) = Default::default();
        Self {
            started: now.wall,
            rows,
            queues,
            dead_letter_queues,
            subscriptions,
            topics,
            topic_index,
            sum,
            dead_letters,
            basis,
            rates,
            journal,
            sync_latency,
            history,
            charts,
            pending,
            unsettled,
            stale_topics,
            last_tick: now,
            last_look: None,
        }
    }

    pub(super) fn find(&self, id: QueueId, changes: &Changes) -> Option<Arc<Queue>> {
        let known = self.rows.get(&id).map(|row| &row.queue).or(self.pending.get(&id));
        known.cloned().or_else(|| changes.find(id))
    }

    pub(super) fn total(&self) -> Figures {
        let oldest = [&self.queues, &self.subscriptions].into_iter().filter_map(|index| {
            self.rows[index.keys(Sort::Age, false, "").next()?].figures.oldest_arrived
        });
        Figures { oldest_arrived: oldest.min(), rates: self.rates, ..self.sum }
    }

    /// The figures of these queues together.
    pub(super) fn sum_of<'a>(&self, ids: impl IntoIterator<Item = &'a QueueId>) -> Figures {
        let mut sum = Figures::default();
        ids.into_iter().filter_map(|id| self.rows.get(id)).for_each(|row| sum += row.figures);
        sum
    }

    pub(super) fn take_in(&mut self, News { changed, closed, written_off }: News) {
        self.pending.extend(changed);
        closed.into_iter().for_each(|id| self.remove(id));
        self.sum.counts += written_off;
    }

    /// Has the rows read again whose rates are due.
    pub(super) fn begin_tick(&mut self) {
        let rows = self.unsettled.drain().filter_map(|id| self.rows.get(&id));
        self.pending.extend(rows.map(|row| (row.queue.id, Arc::clone(&row.queue))));
    }

    /// Reads a queue, with its rates if it has been `elapsed` since the last tick. Returns its
    /// oldest message if only the disk knows its age.
    pub(super) fn read(
        &mut self,
        queue: &Arc<Queue>,
        elapsed: Option<Duration>,
    ) -> Option<ScannedMessage> {
        let reading = queue.lock().report()?;
        let row = self.rows.entry(queue.id).or_insert_with(|| {
            let (figures, orders, basis) = Default::default();
            Row { queue: Arc::clone(queue), figures, orders, basis }
        });
        let rates = elapsed.map_or(row.figures.rates, |elapsed| {
            Rates::between(std::mem::replace(&mut row.basis, reading.tally), reading.tally, elapsed)
        });
        let figures = Figures::new(&reading, rates);
        let before = std::mem::replace(&mut row.figures, figures);
        row.orders = reading.orders;
        if row.basis != reading.tally || rates != Rates::default() || reading.undated.is_some() {
            self.unsettled.insert(queue.id);
        }
        self.sum += figures;
        self.sum -= before;
        self.file(queue, &before, &figures);
        reading.undated
    }

    /// Adds up the topics whose subscriptions were read.
    pub(super) fn sum_topics(&mut self) {
        for name in std::mem::take(&mut self.stale_topics) {
            let members = &self.topics[&name];
            if members.is_empty() {
                self.topics.remove(&name);
                self.topic_index.remove(&name);
            } else {
                let figures = self.sum_of(members);
                self.topic_index.set(&name, || name.name().into(), &figures);
            }
        }
    }

    pub(super) fn end_tick(&mut self, now: Now, elapsed: Duration, journal: JournalStats) {
        self.rates = Rates::between(self.basis, self.sum.counts, elapsed);
        let syncs = journal.sync_count() - self.journal.sync_count();
        if syncs > 0 {
            let took = journal.sync_time - self.journal.sync_time;
            self.sync_latency = Some(took.div_f64(syncs as f64));
        }
        (self.basis, self.journal, self.last_tick) = (self.sum.counts, journal, now);
        let point = self.total().point(now.wall);
        extend(&mut self.history, point);
        self.charts.retain(|id, (viewed, points)| {
            let row = self.rows.get(id).filter(|_| now.monotonic.since(*viewed) < ATTENTION);
            row.map(|row| extend(points, row.figures.point(now.wall))).is_some()
        });
    }

    /// The points of a queue, which are kept from the first call on.
    pub(super) fn chart(&mut self, id: QueueId, now: Now) -> Vec<Point> {
        if self.charts.len() >= CHARTS && !self.charts.contains_key(&id) {
            let stalest = self.charts.iter().min_by_key(|(_, (viewed, _))| *viewed);
            stalest.map(|(id, _)| *id).and_then(|id| self.charts.remove(&id));
        }
        let first = || self.rows.get(&id).map(|row| row.figures.point(self.last_tick.wall));
        let (viewed, points) =
            self.charts.entry(id).or_insert_with(|| (now.monotonic, first().into_iter().collect()));
        *viewed = now.monotonic;
        points.iter().copied().collect()
    }

    /// Ends the charts, which would otherwise go on after a gap.
    pub(super) fn rest(&mut self) {
        (self.last_look, self.history, self.charts) = Default::default();
    }

    fn file(&mut self, queue: &Queue, before: &Figures, figures: &Figures) {
        let Some(name) = queue.name() else {
            for topic in queue.topics() {
                self.topics.entry(topic.clone()).or_default().insert(queue.id);
                self.stale_topics.insert(topic.clone());
            }
            return self.subscriptions.set(&queue.id, || search_text(queue), figures);
        };
        self.queues.set(&queue.id, || name.name().into(), figures);
        if name.holds_dead_letters() {
            self.dead_letter_queues.set(&queue.id, || name.name().into(), figures);
            self.dead_letters = self.dead_letters + figures.messages - before.messages;
        }
    }

    fn remove(&mut self, id: QueueId) {
        let Some(Row { queue, figures, .. }) = self.rows.remove(&id) else { return };
        self.file(&queue, &figures, &Figures::default());
        self.sum -= figures;
        for index in [&mut self.queues, &mut self.dead_letter_queues, &mut self.subscriptions] {
            index.remove(&id);
        }
        for topic in queue.topics() {
            self.topics.entry(topic.clone()).or_default().remove(&id);
        }
    }
}

/// What a subscription is sorted and searched by: its topics, its name and its client id.
pub(super) fn search_text(queue: &Queue) -> String {
    let view = queue.as_subscription(Figures::default(), AdminFlags::default()).into_iter();
    let words = view.flat_map(|it| it.topics.into_iter().chain(it.name).chain(it.client_id));
    words.collect::<Vec<_>>().join(" ")
}

fn extend(points: &mut VecDeque<Point>, point: Point) {
    if points.len() == POINTS {
        points.pop_front();
    }
    points.push_back(point);
}
