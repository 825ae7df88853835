//! What is shown of queues, subscriptions, topics and the whole broker. Times are milliseconds
//! since 1970, and sizes are bytes.

use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use ferrymq_jms::{Destination, Scope, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::queue::{ConsumerFigures, Queue, Reading, Role, Tally};
use ferrymq_store::AdminFlags;

/// The state of one queue or subscription, or of several together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Figures {
    /// All that are ready, delayed or unacknowledged.
    pub messages: usize,
    /// Waiting for a consumer.
    pub ready: usize,
    /// Waiting for their delivery time, or for a retry.
    pub delayed: usize,
    /// With a consumer.
    pub unacknowledged: usize,
    pub bytes: usize,
    pub consumers: usize,
    /// When the oldest message that is not delayed reached the broker.
    pub oldest_arrived: Option<i64>,
    pub oldest_age_ms: Option<u64>,
    pub counts: Tally,
    pub rates: Rates,
}

/// Messages a second, over the last second. The first look after a quiet minute gets the average
/// since the look before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rates {
    pub enqueued: f64,
    pub delivered: f64,
    pub acknowledged: f64,
}

/// One second of a chart.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Point {
    pub at: i64,
    pub messages: usize,
    pub rates: Rates,
}

/// A queue.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueueView {
    pub name: String,
    /// It ends with the connection that made it.
    pub temporary: bool,
    /// It is a dead-letter queue.
    pub dead_letters: bool,
    /// It was made on purpose, so it stays while idle and across restarts.
    pub kept: bool,
    pub paused: bool,
    #[serde(flatten)]
    pub figures: Figures,
}

/// A subscription on one or more topics.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SubscriptionView {
    /// A durable subscription keeps it across restarts.
    pub id: u64,
    pub name: Option<String>,
    /// The client id within which the name is unique.
    pub client_id: Option<String>,
    /// Names, with any wildcards.
    pub topics: Vec<String>,
    pub selector: Option<String>,
    pub durable: bool,
    pub shared: bool,
    pub paused: bool,
    #[serde(flatten)]
    pub figures: Figures,
}

/// A topic, with the figures of its subscriptions added up.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TopicView {
    pub name: String,
    pub temporary: bool,
    pub subscriptions: usize,
    #[serde(flatten)]
    pub figures: Figures,
}

/// A consumer, and what it consumes from.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ConsumerView {
    /// The name of its queue, unless it is on a subscription.
    pub queue: Option<String>,
    /// The id of its subscription.
    pub subscription: Option<u64>,
    /// Either of those, in words.
    pub source: String,
    #[serde(flatten)]
    pub figures: ConsumerFigures,
}

/// The whole broker. Its counts include queues that are gone.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Overview {
    pub version: String,
    pub started: i64,
    pub connections: usize,
    pub queues: usize,
    pub topics: usize,
    pub subscriptions: usize,
    /// Messages in dead-letter queues.
    pub dead_letters: usize,
    /// Sends that repeated a duplicate id.
    pub duplicates: u64,
    /// Messages that were sent to a temporary destination that was gone, or failed on one.
    pub dropped: u64,
    pub memory_used: usize,
    pub memory_limit: usize,
    /// Missing if all is kept in memory.
    pub storage: Option<StorageView>,
    /// Why producers may be waiting.
    pub shortage: Option<String>,
    #[serde(flatten)]
    pub figures: Figures,
}

/// The journal, and the scratch log for non-persistent overflow.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StorageView {
    pub journal_bytes: u64,
    pub scratch_bytes: u64,
    /// Less than `disk_free` is free, so persistent sends wait.
    pub short: bool,
    pub syncs: u64,
    /// The mean time to write and sync a batch, in the last second that had any.
    pub sync_latency_ms: Option<f64>,
}

impl Figures {
    pub(super) fn new(reading: &Reading, rates: Rates) -> Self {
        let Reading { ready, delayed, unacknowledged, bytes, consumers, tally, .. } = *reading;
        Self {
            messages: ready + delayed + unacknowledged,
            ready,
            delayed,
            unacknowledged,
            bytes,
            consumers,
            oldest_arrived: reading.oldest.map(Timestamp::millis),
            oldest_age_ms: None,
            counts: tally,
            rates,
        }
    }

    /// With the age that goes with this moment.
    pub(super) fn at(self, now: Timestamp) -> Self {
        let age = |arrived: i64| (now.millis() - arrived).max(0).unsigned_abs();
        Self { oldest_age_ms: self.oldest_arrived.map(age), ..self }
    }

    pub(super) fn point(&self, now: Timestamp) -> Point {
        Point { at: now.millis(), messages: self.messages, rates: self.rates }
    }

    fn amounts(&mut self) -> [&mut usize; 6] {
        let Self { messages, ready, delayed, unacknowledged, bytes, consumers, .. } = self;
        [messages, ready, delayed, unacknowledged, bytes, consumers]
    }
}

impl AddAssign for Figures {
    fn add_assign(&mut self, mut other: Self) {
        self.amounts().into_iter().zip(other.amounts()).for_each(|(sum, part)| *sum += *part);
        self.oldest_arrived = self.oldest_arrived.into_iter().chain(other.oldest_arrived).min();
        self.counts += other.counts;
        self.rates.enqueued += other.rates.enqueued;
        self.rates.delivered += other.rates.delivered;
        self.rates.acknowledged += other.rates.acknowledged;
    }
}

/// Of amounts and counts. The oldest arrival and the rates then mean nothing.
impl SubAssign for Figures {
    fn sub_assign(&mut self, mut other: Self) {
        self.amounts().into_iter().zip(other.amounts()).for_each(|(sum, part)| *sum -= *part);
        self.counts -= other.counts;
    }
}

impl Rates {
    pub(super) fn between(before: Tally, mut after: Tally, elapsed: Duration) -> Self {
        after -= before;
        let rate = |count: u64| (count as f64 / elapsed.as_secs_f64() * 1000.0).round() / 1000.0;
        Self {
            enqueued: rate(after.enqueued),
            delivered: rate(after.delivered),
            acknowledged: rate(after.acknowledged),
        }
    }
}

impl Queue {
    pub(crate) fn name(&self) -> Option<&Destination> {
        if let Role::Queue(name) = &self.role { Some(name) } else { None }
    }

    pub(super) fn as_queue(&self, figures: Figures, orders: AdminFlags) -> Option<QueueView> {
        let name = self.name()?;
        Some(QueueView {
            name: name.name().into(),
            temporary: name.kind().is_temporary(),
            dead_letters: name.holds_dead_letters(),
            kept: orders.kept,
            paused: orders.paused,
            figures,
        })
    }

    pub(super) fn as_subscription(
        &self,
        figures: Figures,
        orders: AdminFlags,
    ) -> Option<SubscriptionView> {
        let subscription = self.subscription()?;
        let name = subscription.named.as_ref().map(|named| &named.name);
        Some(SubscriptionView {
            id: self.id,
            name: name.map(|name| name.name.to_string()),
            client_id: name.and_then(|name| match &name.scope {
                Scope::Client(id) => Some(id.to_string()),
                Scope::Global | Scope::Topic(_) => None,
            }),
            topics: self.topics().map(|topic| topic.name().into()).collect(),
            selector: subscription.filter.selector.as_ref().map(|it| it.text().into()),
            durable: subscription.is_durable(),
            shared: subscription.is_shared(),
            paused: orders.paused,
            figures,
        })
    }

    /// What it subscribes to, if it is a subscription.
    pub(super) fn topics(&self) -> impl Iterator<Item = &Destination> {
        let targets = self.subscription().into_iter().flat_map(|it| it.topics.targets());
        targets.map(|target| &target.destination)
    }

    pub(super) fn consumer_view(&self, figures: ConsumerFigures) -> ConsumerView {
        ConsumerView {
            queue: self.name().map(|name| name.name().into()),
            subscription: self.subscription().map(|_| self.id),
            source: self.to_string(),
            figures,
        }
    }
}
