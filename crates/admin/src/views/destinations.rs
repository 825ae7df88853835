//! Queues, subscriptions, topics and their consumers.

use super::figures::FiguresView;
use super::settings::SettingsView;

view! {
    /// A queue.
    pub struct QueueView from QueueSnapshot {
        /// The name of the queue, without a prefix.
        name: String,
        /// Whether the queue is deleted when the connection that created it closes.
        temporary: bool,
        /// Whether the queue is a dead-letter queue.
        dead_letters: bool,
        /// Whether the queue was created explicitly, and is therefore kept while it is idle and
        /// across restarts.
        kept: bool,
        /// Whether the settings file declares the queue, which is then never deleted.
        #[serde(default)]
        declared: bool,
        /// Whether deliveries are paused.
        paused: bool,
        /// The settings that override the policy.
        #[serde(default)]
        settings: SettingsView,
        /// `full`, `stalled`, `no_consumer`, `paused`, `behind`, `retrying`, `dead_letters`,
        /// `flowing`, `waiting`, `delayed`, `empty` or `retained`.
        #[serde(default)]
        status: String = status.name(),
        /// The statistics of the queue.
        #[serde(flatten)]
        figures: FiguresView,
    }
}

view! {
    /// A subscription on one or more topics.
    pub(crate) struct SubscriptionView from SubscriptionSnapshot {
        /// The id of the subscription. A durable subscription keeps its id across restarts, and
        /// no other subscription gets it.
        id: u64,
        name: Option<String>,
        /// The client id within which the name is unique.
        client_id: Option<String>,
        /// The names of the topics, which may contain wildcards.
        topics: Vec<String>,
        selector: Option<String>,
        durable: bool,
        shared: bool,
        /// Whether the subscription holds a topic's retained messages. They have no age, and do not
        /// count in the depth of their topic or of the broker.
        retained: bool,
        /// Whether the settings file declares the subscription, which is then never deleted.
        declared: bool,
        paused: bool,
        /// The settings that override the policy.
        #[serde(default)]
        settings: SettingsView,
        /// `full`, `stalled`, `no_consumer`, `paused`, `behind`, `retrying`, `dead_letters`,
        /// `flowing`, `waiting`, `delayed`, `empty` or `retained`.
        #[serde(default)]
        status: String = status.name(),
        #[serde(flatten)]
        figures: FiguresView,
    }
}

view! {
    /// A topic, with the sum of the statistics of its subscriptions.
    pub(crate) struct TopicView from TopicSnapshot {
        name: String,
        temporary: bool,
        subscriptions: usize,
        /// At least this many messages per second are published to the topic. Each counts once,
        /// whereas `rates.enqueued` counts it for each subscription that gets it.
        published_rate: f64,
        /// Whether `published_rate` is the whole rate. It is if the topic has a subscription with no
        /// filter and no other topic.
        published_rate_exact: bool,
        #[serde(flatten)]
        figures: FiguresView,
    }
}

view! {
    /// A consumer, and the queue or subscription from which it consumes.
    pub(crate) struct ConsumerView from ConsumerSnapshot {
        /// The name of the queue, or null for a consumer of a subscription.
        queue: Option<String>,
        /// The id of the subscription, or null for a consumer of a queue.
        subscription: Option<u64>,
        /// A readable description of the queue or subscription.
        source: String,
        /// What the consumer belongs to: `connection`, `http`, `bridge`, `node`, `embedded` or
        /// `closed`. Only for the first is `connection` the id of a listed connection.
        client_kind: String = client_kind.name(),
        /// The name of that client, if it has one and the user is an administrator.
        client: Option<String>,
        #[serde(flatten)]
        figures: ConsumerFiguresView,
    }
}

view! {
    /// The settings and statistics of one consumer.
    #[schema(as = ConsumerFigures)]
    pub(crate) struct ConsumerFiguresView from ConsumerDetails {
        id: u64,
        connection: u64,
        /// How the consumer shares its queue: `compete`, `exclusive`, `private` or `browse`.
        access: String,
        selector: Option<String>,
        /// The consumer gets a message only if none with a higher priority can take it.
        priority: i32,
        /// Whether a delivery has timed out, and the consumer has settled nothing since.
        unresponsive: bool,
        /// Whether messages count as acknowledged when they are delivered.
        auto_acknowledge: bool,
        /// The number of further messages that the consumer would accept now.
        room: usize,
        unacknowledged: usize,
        delivered: u64,
    }
}
