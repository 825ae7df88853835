//! The last known figures of every queue. An update reads only the queues that have changed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Destination, NamedSubscription, Scope, SubscriptionName, Timestamp};
use ferrymq_store::{AdminFlags, JournalStats, QueueId};
use ferrymq_system::Permit;
use ferrymq_system::clock::{MonotonicTime, Now};
use foldhash::{HashMap, HashSet};

use super::figures::{Figures, Rates, rate};
use super::history::{History, HistoryPoint};
use super::index::{Index, Sort};
use super::status::{QueueStatus, StatusInputs};
use crate::queue::{ChangedQueues, Queue, QueueChanges, ScannedMessage, Tally};

/// About how much memory a row and a topic take, with their entries in the indexes. The queue's own
/// permit counts their names.
const ROW_SIZE: usize = 950;
const TOPIC_SIZE: usize = 500;

/// The figures of all queues and subscriptions, with the indexes from which lists are served.
pub(crate) struct StatsCache {
    pub(super) started: Timestamp,
    pub(super) rows: HashMap<QueueId, Row>,
    pub(super) queues: Index<QueueId>,
    pub(super) dead_letter_queues: Index<QueueId>,
    pub(super) subscriptions: Index<QueueId>,
    /// For each topic or pattern, the subscriptions that name exactly that topic or pattern.
    pub(super) topics: HashMap<Destination, HashSet<QueueId>>,
    pub(super) topic_index: Index<Destination>,

    /// The sum of all rows, plus the counters of the queues that no longer exist.
    sum: Figures,
    /// The number of messages in dead-letter queues.
    pub(super) dead_letters: usize,
    /// The number and total size of the retained messages.
    pub(super) retained: (usize, usize),
    /// The count of published messages at the last tick, and their rate until then.
    pub(super) published: (u64, f64),
    /// The counters of `sum` at the last tick, from which the next rates are computed.
    counts_at_tick: Tally,
    rates: Rates,
    journal: JournalStats,
    /// The mean time of a journal sync, during the last tick that had one.
    pub(super) sync_latency: Option<Duration>,
    history: History,

    /// The queues that have changed and have not been read yet.
    pub(super) pending: BTreeMap<QueueId, Arc<Queue>>,
    /// The rows that the next tick must read even if they do not change again, because their rates
    /// or their age are not final.
    due_next_tick: HashSet<QueueId>,
    stale_topics: HashSet<Destination>,
    pub(super) last_tick: Now,
    /// The time of the last request for statistics. It is `None` while the sampler is stopped.
    pub(super) last_request: Option<MonotonicTime>,
    metadata: Permit,
}

/// The cached state of one queue or subscription.
pub(super) struct Row {
    pub(super) queue: Arc<Queue>,
    pub(super) figures: Figures,
    pub(super) orders: AdminFlags,
    status_inputs: StatusInputs,
    /// The queue's counters at the last tick.
    counts_at_tick: Tally,
}

impl Row {
    pub(super) fn status(&self, now: Now) -> QueueStatus {
        self.status_inputs.status(&self.figures, now)
    }
}

impl StatsCache {
    pub(crate) fn new(now: Now, metadata: Permit) -> Self {
        let (rows, queues, dead_letter_queues, subscriptions, topics, topic_index) =
            Default::default();
        let (sum, dead_letters, counts_at_tick, rates, journal, sync_latency) = Default::default();
        let (history, pending, due_next_tick, stale_topics) = Default::default();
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
            retained: (0, 0),
            published: (0, 0.0),
            counts_at_tick,
            rates,
            journal,
            sync_latency,
            history,
            pending,
            due_next_tick,
            stale_topics,
            last_tick: now,
            last_request: None,
            metadata,
        }
    }

    /// Returns the queue with this id, even if the cache has not read it yet.
    pub(super) fn find(&self, id: QueueId, changes: &QueueChanges) -> Option<Arc<Queue>> {
        let known = self.rows.get(&id).map(|row| &row.queue).or(self.pending.get(&id));
        known.cloned().or_else(|| changes.find(id))
    }

    /// Returns the figures of the whole broker.
    pub(super) fn total(&self) -> Figures {
        let oldest = [&self.queues, &self.subscriptions].into_iter().filter_map(|index| {
            self.rows[index.keys(Sort::Age, false, "").next()?].figures.oldest_arrived
        });
        Figures { oldest_arrived: oldest.min(), rates: self.rates, ..self.sum }
    }

    /// Returns the sum of the figures of these queues.
    pub(super) fn sum_of<'a>(&self, ids: impl IntoIterator<Item = &'a QueueId>) -> Figures {
        let mut sum = Figures::default();
        ids.into_iter()
            .filter_map(|id| self.rows.get(id))
            .for_each(|row| sum += backlog_of(&row.queue, row.figures));
        sum
    }

    /// Marks the changed queues for reading, and removes the rows of the closed ones.
    pub(super) fn apply_changes(
        &mut self,
        ChangedQueues { changed, closed, closed_tally }: ChangedQueues,
    ) {
        self.pending.extend(changed);
        closed.into_iter().for_each(|id| self.remove(id));
        self.sum.counts += closed_tally;
    }

    /// Marks for reading the rows whose rates must be recomputed in this tick.
    pub(super) fn begin_tick(&mut self) {
        let rows = self.due_next_tick.drain().filter_map(|id| self.rows.get(&id));
        self.pending.extend(rows.map(|row| (row.queue.id, Arc::clone(&row.queue))));
    }

    /// Reads a queue's figures into its row. With `elapsed`, the time since the last tick, this
    /// also recomputes its rates. Returns the queue's oldest message if its arrival time must be
    /// read from disk.
    pub(super) fn read(
        &mut self,
        queue: &Arc<Queue>,
        elapsed: Option<Duration>,
    ) -> Option<ScannedMessage> {
        let mut reading = queue.lock().report()?;
        if queue.is_retention() {
            // Retained messages wait for nobody, so their age is no sign of trouble.
            reading.oldest = Default::default();
        }
        let row = self.rows.entry(queue.id).or_insert_with(|| {
            let (figures, orders, status_inputs, counts_at_tick) = Default::default();
            Row { queue: Arc::clone(queue), figures, orders, status_inputs, counts_at_tick }
        });
        let rates = elapsed.map_or(row.figures.rates, |elapsed| {
            Rates::between(
                std::mem::replace(&mut row.counts_at_tick, reading.tally),
                reading.tally,
                elapsed,
            )
        });
        let figures = Figures::new(&reading, rates);
        let before = std::mem::replace(&mut row.figures, figures);
        row.orders = reading.orders;
        row.status_inputs = StatusInputs {
            symptoms: reading.symptoms,
            is_paused: reading.orders.paused,
            holds_dead_letters: queue.name().is_some_and(Destination::holds_dead_letters),
            is_retention: queue.is_retention(),
        };
        if row.counts_at_tick != reading.tally
            || rates != Rates::default()
            || reading.oldest.undated.is_some()
        {
            self.due_next_tick.insert(queue.id);
        }
        self.sum += backlog_of(queue, figures);
        self.sum -= backlog_of(queue, before);
        self.update_indexes(queue, &before, &figures);
        reading.oldest.undated
    }

    /// Recomputes the totals of the topics whose subscriptions have been read.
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

    /// Counts the rows and the topics against the metadata budget.
    pub(super) fn update_permit(&mut self) {
        self.metadata.resize(self.rows.len() * ROW_SIZE + self.topics.len() * TOPIC_SIZE);
    }

    /// Computes the broker's rates and sync latency for this tick, and records the history.
    pub(super) fn end_tick(
        &mut self,
        now: Now,
        elapsed: Duration,
        journal: JournalStats,
        published: u64,
    ) {
        self.published = (published, rate(published - self.published.0, elapsed));
        self.rates = Rates::between(self.counts_at_tick, self.sum.counts, elapsed);
        let syncs = journal.sync_count() - self.journal.sync_count();
        if syncs > 0 {
            let took = journal.sync_time - self.journal.sync_time;
            self.sync_latency = Some(took.div_f64(syncs as f64));
        }
        (self.counts_at_tick, self.journal, self.last_tick) = (self.sum.counts, journal, now);
        let total = self.total();
        let figures_of = |id| self.rows.get(&id).map(|row| row.figures);
        self.history.record(now, &total, self.published.1, figures_of);
    }

    /// Returns the recent points of the whole broker.
    pub(super) fn broker_history(&self) -> Vec<HistoryPoint> {
        self.history.of_broker()
    }

    /// Returns the recent points of a queue. They are recorded from the first call onwards.
    pub(super) fn queue_history(&mut self, id: QueueId, now: Now) -> Vec<HistoryPoint> {
        let first =
            self.rows.get(&id).map(|row| HistoryPoint::new(&row.figures, self.last_tick.wall));
        self.history.of_queue(id, now, first)
    }

    /// Records that sampling has stopped. The history is discarded, because it would otherwise
    /// continue after a gap.
    pub(super) fn stop_sampling(&mut self) {
        (self.last_request, self.history) = Default::default();
    }

    /// Returns the queues and then the subscriptions that have consumers. Within each of the two
    /// groups, those with the most consumers come first.
    pub(super) fn with_consumers(&self) -> impl Iterator<Item = &Arc<Queue>> {
        [&self.queues, &self.subscriptions].into_iter().flat_map(move |index| {
            let rows = index.keys(Sort::Consumers, false, "").map(|id| &self.rows[id]);
            rows.take_while(|row| row.figures.consumers > 0).map(|row| &row.queue)
        })
    }

    /// Returns whether the name of a queue or subscription contains `search`, which is in lower case.
    pub(super) fn name_contains(&self, id: QueueId, search: &str) -> bool {
        let name = self.queues.name(&id).or_else(|| self.subscriptions.name(&id));
        name.is_some_and(|name| name.contains(search))
    }

    /// Updates a queue's position in each index that lists it.
    fn update_indexes(&mut self, queue: &Queue, before: &Figures, figures: &Figures) {
        let Some(name) = queue.name() else {
            if queue.is_retention() {
                self.retained.0 = self.retained.0 + figures.messages - before.messages;
                self.retained.1 = self.retained.1 + figures.bytes - before.bytes;
            }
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
        self.update_indexes(&queue, &figures, &Figures::default());
        self.sum -= backlog_of(&queue, figures);
        for index in [&mut self.queues, &mut self.dead_letter_queues, &mut self.subscriptions] {
            index.remove(&id);
        }
        for topic in queue.topics() {
            self.topics.entry(topic.clone()).or_default().remove(&id);
        }
    }
}

/// Returns what a queue's figures add to a total. Retained messages are no backlog, and add no depth.
fn backlog_of(queue: &Queue, figures: Figures) -> Figures {
    let Figures { counts, rates, .. } = figures;
    if queue.is_retention() { Figures { counts, rates, ..Figures::default() } } else { figures }
}

/// Returns the text by which a subscription is sorted and searched. It is the name that lists show,
/// such as `prices::audit` or `prices #7`, followed by the client id.
pub(super) fn search_text(queue: &Queue) -> String {
    let topics = queue.topics().map(Destination::name).collect::<Vec<_>>().join(",");
    match queue.subscription().and_then(|subscription| subscription.named.as_ref()) {
        Some(NamedSubscription { name: SubscriptionName { name, scope }, .. }) => match scope {
            Scope::Client(id) => format!("{topics}::{name} {id}"),
            Scope::Global | Scope::Topic(_) => format!("{topics}::{name}"),
        },
        None => format!("{topics} #{}", queue.id),
    }
}
