//! The request that creates a consumer, and the names of subscriptions.

use std::sync::Arc;
use std::time::Duration;

use crate::{Address, QueueSettings, Selector, Timestamp};

/// A request to create a consumer.
#[derive(Clone, Debug)]
pub struct Subscribe {
    /// The source: a subscription such as `t::q`, one or more queues, or one or more topics. The
    /// names of queues and topics may have wildcards.
    pub address: Address,
    /// If set, the consumer gets only the messages that match this selector.
    pub selector: Option<Selector>,
    /// Whether to leave out the messages that this client itself publishes to the topic.
    pub no_local: bool,
    /// The topic subscription to use, if it is durable or shared.
    pub named: Option<NamedSubscription>,
    /// How the consumer shares the messages with other consumers.
    pub access: Access,
    /// The consumer's flow control.
    pub flow: Flow,
    /// Whether deliveries are acknowledged automatically once they are written to the socket,
    /// through [`Output::settle_when_written`](crate::Output::settle_when_written).
    pub settle_on_write: bool,
    /// A consumer gets a message only if no consumer with a higher priority can take it.
    pub priority: i32,
    /// This consumer's own [`QueueSettings::ack_timeout`], which overrides the queue's.
    pub ack_timeout: Option<Duration>,
    /// Which of a topic's retained messages a new subscription begins with.
    pub start: StartPosition,
    /// Whether the client has named `start`, so that even the default overrides an address option.
    pub has_own_start: bool,
    /// The settings for the queue or subscription, as in [`Broker::declare`](crate::Broker::declare).
    pub settings: QueueSettings,
}

impl Subscribe {
    /// Creates the request for an ordinary consumer, which has no selector and acknowledges its
    /// messages.
    pub fn new(address: Address, flow: Flow) -> Self {
        Self {
            address,
            selector: None,
            no_local: false,
            named: None,
            access: Access::Competing,
            flow,
            settle_on_write: false,
            priority: 0,
            ack_timeout: None,
            start: StartPosition::Next,
            has_own_start: false,
            settings: QueueSettings::default(),
        }
    }
}

/// The first message of a new subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartPosition {
    /// The next message that is published.
    Next,
    /// The oldest message that the topic retains.
    First,
    /// The first retained message that arrived at or after this time.
    Since(Timestamp),
}

/// How a consumer shares a queue with other consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The consumer takes turns with the other consumers.
    Competing,
    /// The oldest exclusive consumer gets every message, and the next one takes over when it
    /// leaves.
    Exclusive,
    /// The consumer must be the only one. It is refused if the queue has a consumer, and other
    /// consumers are refused while it exists.
    Private,
    /// The consumer is a browser: it gets a copy of each waiting message, and removes none.
    Browse,
}

/// The flow control that limits the deliveries to a consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The consumer gets as many messages as [`Broker::grant`](crate::Broker::grant) gives it
    /// credit for. It starts with no credit.
    Credit,
    /// The consumer gets more messages while its unacked messages are below both prefetch limits.
    Prefetch {
        /// The limit on the number of unacked messages.
        messages: usize,
        /// The limit on their total size. The last message delivered may exceed it.
        bytes: usize,
    },
}

/// A topic subscription that has a name, because it is durable or shared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedSubscription {
    /// The subscription's name. Durable and non-durable subscriptions have separate namespaces.
    pub name: SubscriptionName,
    /// Whether the subscription collects messages while it has no consumer, and survives a restart.
    pub durable: bool,
    /// Whether the subscription may have several consumers at once.
    pub shared: bool,
}

/// Identifies a named subscription.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SubscriptionName {
    /// The namespace in which the name is unique.
    pub scope: Scope,
    /// The name that the client chose.
    pub name: Arc<str>,
}

/// The namespaces of subscription names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// The subscriptions of one client id.
    Client(Arc<str>),
    /// The subscriptions of all clients that have no client id.
    Global,
    /// The subscriptions on this topic that are named by an address such as `t::q`.
    Topic(Arc<str>),
}
