//! Snapshots of queues, subscriptions, topics, consumers and the whole broker. Times are
//! milliseconds since 1970, and sizes are bytes.

use ferrymq_jms::{Destination, QueueSettings, Scope};
use ferrymq_system::clock::Now;

use super::figures::Figures;
use super::stats_cache::Row;
use super::status::QueueStatus;
use crate::ClientKind;
use crate::queue::{ConsumerFigures, Queue, Role};

/// The settings and statistics of one consumer.
pub type ConsumerDetails = ConsumerFigures;

/// The state of a queue.
#[derive(Clone, Debug)]
pub struct QueueSnapshot {
    /// The name of the queue, without a prefix.
    pub name: String,
    /// Whether the queue is deleted when the connection that created it closes.
    pub temporary: bool,
    /// Whether the queue is a dead-letter queue.
    pub dead_letters: bool,
    /// Whether the queue was created explicitly, and is kept while idle and across restarts.
    pub kept: bool,
    /// Whether the settings file declares the queue.
    pub declared: bool,
    /// Whether deliveries are paused.
    pub paused: bool,
    /// The queue's own settings, if it has any.
    pub settings: Option<Box<QueueSettings>>,
    /// The state of the queue in one word.
    pub status: QueueStatus,
    /// The statistics of the queue.
    pub figures: Figures,
}

/// The state of a subscription on one or more topics.
#[derive(Clone, Debug)]
pub struct SubscriptionSnapshot {
    /// The id of the subscription. A durable subscription keeps its id across restarts.
    pub id: u64,
    /// The name of the subscription, if it has one.
    pub name: Option<String>,
    /// The client id within which the name is unique.
    pub client_id: Option<String>,
    /// The names of the topics, which may contain wildcards.
    pub topics: Vec<String>,
    /// The selector that a message must match to be added.
    pub selector: Option<String>,
    /// Whether the subscription is kept while it has no consumer.
    pub durable: bool,
    /// Whether the subscription can have several consumers.
    pub shared: bool,
    /// Whether the subscription holds a topic's retained messages, and never has a consumer.
    pub retained: bool,
    /// Whether the settings file declares the subscription.
    pub declared: bool,
    /// Whether deliveries are paused.
    pub paused: bool,
    /// The subscription's own settings, if it has any.
    pub settings: Option<Box<QueueSettings>>,
    /// The state of the subscription in one word.
    pub status: QueueStatus,
    /// The statistics of the subscription.
    pub figures: Figures,
}

/// The state of a topic or a wildcard pattern.
#[derive(Clone, Debug)]
pub struct TopicSnapshot {
    /// The name of the topic, without a prefix.
    pub name: String,
    /// Whether the topic is deleted when the connection that created it closes.
    pub temporary: bool,
    /// The number of its subscriptions that the user may see.
    pub subscriptions: usize,
    /// The number of messages per second that joined the busiest of those subscriptions that have no
    /// other topic. At least so many were published.
    pub published_rate: f64,
    /// Whether one of them takes every message, so that `published_rate` is the whole rate.
    pub published_rate_exact: bool,
    /// The sum of the statistics of those subscriptions.
    pub figures: Figures,
}

/// A consumer, and the queue or subscription from which it consumes.
#[derive(Clone, Debug)]
pub struct ConsumerSnapshot {
    /// The name of the queue, if the consumer is on a queue.
    pub queue: Option<String>,
    /// The id of the subscription, if the consumer is on a subscription.
    pub subscription: Option<u64>,
    /// A readable description of the queue or subscription.
    pub source: String,
    /// What the consumer belongs to.
    pub client_kind: ClientKind,
    /// The [name](super::ClientSnapshot::name) of that client.
    pub client: Option<String>,
    /// The settings and statistics of the consumer.
    pub figures: ConsumerFigures,
}

/// The totals of the whole broker. The counters include queues that no longer exist.
#[derive(Clone, Debug)]
pub struct BrokerSnapshot {
    /// The version of FerryMQ.
    pub version: String,
    /// The time at which the broker started.
    pub started: i64,
    /// The number of open connections.
    pub connections: usize,
    /// The number of queues.
    pub queues: usize,
    /// The number of topics and wildcard patterns that have subscriptions.
    pub topics: usize,
    /// The number of subscriptions.
    pub subscriptions: usize,
    /// The number of messages in dead-letter queues.
    pub dead_letters: usize,
    /// The number of messages that were accepted. Each counts once, however many subscriptions get it.
    pub published: u64,
    /// The number of those per second.
    pub published_rate: f64,
    /// The number of messages that topics retain.
    pub retained: usize,
    /// The size of those messages.
    pub retained_bytes: usize,
    /// The number of repeating and cron schedules.
    pub schedules: usize,
    /// The number of those that cannot send the message that is due.
    pub blocked_schedules: usize,
    /// The number of sends that repeated a duplicate id.
    pub duplicates: u64,
    /// The number of sends and commits that were refused.
    pub refused: u64,
    /// The number of messages that were dropped because their temporary destination no longer
    /// existed, because their delivery from one failed, or because they would have circled among
    /// dead-letter queues.
    pub dropped: u64,
    /// The memory that messages use.
    pub memory_used: usize,
    /// The memory that messages may use.
    pub memory_limit: usize,
    /// The memory that queues, their indexes and other state use.
    pub metadata_used: usize,
    /// The memory that they may use.
    pub metadata_limit: usize,
    /// The number of damaged messages that an operator has yet to deal with.
    pub damaged: usize,
    /// The number of XA branches that are prepared and have not ended.
    pub in_doubt: usize,
    /// For how long the oldest of them has been prepared.
    pub oldest_in_doubt_ms: Option<u64>,
    /// The state of the storage, or `None` if the broker keeps everything in memory.
    pub storage: Option<StorageSnapshot>,
    /// The description of the shortage that makes producers wait.
    pub shortage: Option<String>,
    /// The sum of the statistics of all queues and subscriptions.
    pub figures: Figures,
}

/// The state of the journal, and of the scratch log to which non-persistent messages are paged.
#[derive(Clone, Debug)]
pub struct StorageSnapshot {
    /// The size of the journal.
    pub journal_bytes: u64,
    /// The size of the scratch log.
    pub scratch_bytes: u64,
    /// Whether `disk_free` or `journal_size` is reached, so that persistent sends wait.
    pub short: bool,
    /// The number of times that the journal has been synced.
    pub syncs: u64,
    /// The mean time to write and sync a batch, during the last second that had a sync.
    pub sync_latency_ms: Option<f64>,
}

impl Queue {
    /// Returns the destination, unless this is a subscription or a store-and-forward queue.
    pub(crate) fn name(&self) -> Option<&Destination> {
        if let Role::Queue(name) = &self.role { Some(name) } else { None }
    }

    /// Returns the topics of a subscription. Any other queue has none.
    pub(super) fn topics(&self) -> impl Iterator<Item = &Destination> {
        let targets =
            self.subscription().into_iter().flat_map(|subscription| subscription.topics.targets());
        targets.map(|target| &target.destination)
    }
}

impl Row {
    /// Returns the snapshot of a queue, or `None` if the row is a subscription's.
    pub(super) fn queue_snapshot(&self, now: Now) -> Option<QueueSnapshot> {
        let name = self.queue.name()?;
        let state = self.queue.lock();
        Some(QueueSnapshot {
            name: name.name().into(),
            temporary: name.kind().is_temporary(),
            dead_letters: name.holds_dead_letters(),
            kept: self.orders.kept,
            paused: self.orders.paused,
            declared: state.is_declared(),
            settings: state.settings().cloned().map(Box::new),
            status: self.status(now),
            figures: self.figures.with_age(now.wall),
        })
    }

    /// Returns the snapshot of a subscription, or `None` if the row is a queue's.
    pub(super) fn subscription_snapshot(&self, now: Now) -> Option<SubscriptionSnapshot> {
        let subscription = self.queue.subscription()?;
        let name = subscription.named.as_ref().map(|named| &named.name);
        let state = self.queue.lock();
        Some(SubscriptionSnapshot {
            id: self.queue.id,
            name: name.map(|name| name.name.to_string()),
            client_id: name.and_then(|name| match &name.scope {
                Scope::Client(id) => Some(id.to_string()),
                Scope::Global | Scope::Topic(_) => None,
            }),
            topics: self.queue.topics().map(|topic| topic.name().into()).collect(),
            selector: subscription.filter.selector.as_ref().map(|selector| selector.text().into()),
            durable: subscription.is_durable(),
            shared: subscription.is_shared(),
            retained: subscription.is_retention(),
            paused: self.orders.paused,
            declared: state.is_declared(),
            settings: state.settings().cloned().map(Box::new),
            status: self.status(now),
            figures: self.figures.with_age(now.wall),
        })
    }
}
