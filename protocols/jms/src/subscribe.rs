use std::sync::Arc;

use crate::{Address, Selector};

/// A request to consume.
#[derive(Clone, Debug)]
pub struct Subscribe {
    /// A queue, a subscription such as `t::q`, or one or more topics, with wildcards.
    pub address: Address,
    /// Which messages are wanted.
    pub selector: Option<Selector>,
    /// Leaves out what this client itself publishes to a topic.
    pub no_local: bool,
    /// The subscription on a topic, if it outlives this consumer or is shared with others.
    pub named: Option<NamedSubscription>,
    /// How it shares the messages with other consumers.
    pub access: Access,
    /// How many messages it takes at a time.
    pub flow: Flow,
    /// Deliveries need no acknowledgement: each is settled once written to the socket, through
    /// [`Output::settle_when_written`](crate::Output::settle_when_written).
    pub settle_on_write: bool,
}

impl Subscribe {
    /// A plain, acknowledging consumer.
    pub fn new(address: Address, flow: Flow) -> Self {
        Self {
            address,
            selector: None,
            no_local: false,
            named: None,
            access: Access::Compete,
            flow,
            settle_on_write: false,
        }
    }
}

/// How a consumer shares a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It takes its turn with the others.
    Compete,
    /// The oldest such consumer gets every message; the next takes over when it leaves.
    Exclusive,
    /// It is refused if the queue has a consumer, and others are refused while it stays.
    Private,
    /// It gets a copy of each waiting message, and removes none.
    Browse,
}

/// What limits the deliveries to a consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// It gets what [`Broker::grant`](crate::Broker::grant) allows, which at first is nothing.
    Credit,
    /// It gets more while it holds less than this, unsettled.
    Window {
        /// A count of messages.
        messages: usize,
        /// Their size. The message that reaches it may pass it.
        bytes: usize,
    },
}

/// A topic subscription that has a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedSubscription {
    /// The name. Durable and non-durable subscriptions have separate namespaces.
    pub name: SubscriptionName,
    /// It collects messages while it has no consumer, and survives a restart.
    pub durable: bool,
    /// It may have several consumers at once.
    pub shared: bool,
}

/// What identifies a named subscription.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SubscriptionName {
    /// Among which others the name is unique.
    pub scope: Scope,
    /// The name.
    pub name: Arc<str>,
}

/// The namespaces of subscriptions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Those of one client id.
    Client(Arc<str>),
    /// Those of all clients that have no id.
    Global,
    /// Those on the topic of this name, which an address such as `t::q` names.
    Topic(Arc<str>),
}
