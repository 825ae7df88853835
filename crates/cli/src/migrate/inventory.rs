//! What the source broker holds, and where each part of it goes in FerryMQ.

use std::fmt;

use ferrymq_amqp::codec::{Encoded, Fields, Source, descriptor};
use ferrymq_jms::{Address, Destination, Kind, Value};

use crate::failure::{Failure, FailureKind};

/// The terminus durability `unsettled-state` (AMQP 1.0, section 3.5.5).
const UNSETTLED_STATE: u32 = 2;

/// The result of listing a source.
#[derive(Default)]
pub(super) struct Inventory {
    /// The backlogs, in the order in which they are moved.
    pub(super) backlogs: Vec<Backlog>,
    /// Messages that are in no backlog and cannot be moved. Each makes the command fail.
    pub(super) problems: Vec<String>,
    /// What the operator should know, although it does not make the command fail.
    pub(super) warnings: Vec<String>,
}

/// The messages of one queue, one durable subscription or Classic's scheduler.
pub(super) struct Backlog {
    /// The name that reports show and `--only` selects. It is unique in its inventory.
    pub(super) name: String,
    pub(super) origin: Origin,
    pub(super) placement: Placement,
    /// The number of messages, including the scheduled ones.
    pub(super) count: u64,
    pub(super) accuracy: Accuracy,
    pub(super) scheduled: u64,
    pub(super) consumers: u64,
    /// Why the backlog cannot be moved, if it cannot.
    pub(super) obstacle: Option<String>,
}

/// How far the source's count of a backlog can be trusted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Accuracy {
    Exact,
    /// The count can drift, so a queue that is counted as empty may have messages.
    Drifting,
    /// The count leaves out the messages that consumers hold.
    ReadyOnly,
}

/// How a backlog is read from the source.
pub(super) enum Origin {
    /// A queue, with its AMQP address and terminus capability.
    Queue { address: String, capability: &'static str },
    /// A dead-letter queue of Classic, whose MBean knows where each message came from.
    ClassicDeadLetters { address: String, mbean: String },
    /// A durable subscription of Classic.
    ClassicSubscription(Subscription),
    /// Classic's job scheduler.
    ClassicScheduler { mbean: String },
}

/// Where a backlog goes in FerryMQ.
pub(super) enum Placement {
    Queue(String),
    /// The shared subscription `topic::name`, which a send can address.
    Addressed {
        topic: String,
        name: String,
    },
    /// A subscription that only its client can name.
    Subscription(Subscription),
    /// Each message has its own destination.
    Various,
}

/// A JMS durable subscription. One without a client id is shared.
#[derive(Clone)]
pub(super) struct Subscription {
    pub(super) client_id: Option<String>,
    pub(super) name: String,
    pub(super) topic: String,
    pub(super) selector: Option<String>,
    pub(super) no_local: bool,
}

#[derive(clap::Args)]
pub(super) struct Selection {
    /// Moves only this, as the dry run names it; a final * matches any text [default: everything]
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Leaves this where it is; a final * matches any text
    #[arg(long, value_name = "NAME")]
    skip: Vec<String>,
}

impl Inventory {
    /// Returns the number of messages in a backlog. A broker may delete a queue that is empty.
    pub(super) fn count(&self, name: &str) -> u64 {
        self.find(name).map_or(0, |found| found.count)
    }

    /// Returns whether a backlog has consumers whose messages its count leaves out.
    pub(super) fn has_uncounted(&self, name: &str) -> bool {
        self.find(name).is_some_and(|one| one.accuracy == Accuracy::ReadyOnly && one.consumers > 0)
    }

    pub(super) fn find(&self, name: &str) -> Option<&Backlog> {
        self.backlogs.iter().find(|backlog| backlog.name == name)
    }
}

impl Backlog {
    pub(super) fn new(name: String, origin: Origin, placement: Placement, count: u64) -> Self {
        let accuracy = Accuracy::Exact;
        Self {
            name,
            origin,
            placement,
            count,
            accuracy,
            scheduled: 0,
            consumers: 0,
            obstacle: None,
        }
    }
}

impl Subscription {
    /// Returns the source of a link that creates or resumes it, on the topic at `address`.
    pub(super) fn terminus(&self, address: String) -> Source {
        let filter = |key: &str, code, value| {
            (key.into(), Encoded::new(&Value::Described((Value::Ulong(code), value).into())))
        };
        let selector = self.selector.iter().map(|text| {
            filter("jms-selector", descriptor::SELECTOR_FILTER, Value::String(text.into()))
        });
        let no_local = filter("no-local", descriptor::NO_LOCAL_FILTER, Value::List(Vec::new()));
        let sharing: &[&str] = if self.client_id.is_some() { &[] } else { &["shared", "global"] };
        Source {
            address: Some(address),
            durable: UNSETTLED_STATE,
            expiry_policy: Some("never".into()),
            filter: Fields(selector.chain(self.no_local.then_some(no_local)).collect()),
            capabilities: sharing.iter().copied().collect(),
            ..Source::default()
        }
    }
}

impl Placement {
    /// Returns the place of a queue. A virtual topic's consumer queue is a subscription here.
    pub(super) fn of_queue(name: &str) -> Self {
        let address = Address::parse(&queue_address(name), |_| Kind::Queue);
        let subscription = address.ok().and_then(|address| {
            let target = address.targets().first()?;
            let name = target.subscription.as_deref()?.into();
            Some(Self::Addressed { topic: target.destination.name().into(), name })
        });
        subscription.unwrap_or_else(|| Self::Queue(name.into()))
    }

    /// Returns whether the place is a client's subscription on many topics.
    pub(super) fn has_wildcard(&self) -> bool {
        matches!(self, Self::Subscription(Subscription { topic, .. })
            if Destination::new(Kind::Topic, &**topic).is_pattern())
    }

    /// Returns whether the place collects a topic's messages, and so matters even while empty.
    pub(super) fn is_subscription(&self) -> bool {
        matches!(self, Self::Addressed { .. } | Self::Subscription(_))
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => f.write_str(&queue_address(name)),
            Self::Addressed { topic, name } => write!(f, "{}::{name}", topic_address(topic)),
            Self::Subscription(Subscription { client_id, name, topic, .. }) => {
                let topic = topic_address(topic);
                match client_id {
                    Some(client) => write!(f, "{topic}, subscription {name} of client {client}"),
                    None => write!(f, "{topic}, shared subscription {name}"),
                }
            }
            Self::Various => f.write_str("their destinations"),
        }
    }
}

/// Returns FerryMQ's address of a queue, in which the name cannot be taken for address syntax.
pub(super) fn queue_address(name: &str) -> String {
    Destination::new(Kind::Queue, name).to_string()
}

/// Like [`queue_address`], for a topic.
pub(super) fn topic_address(name: &str) -> String {
    Destination::new(Kind::Topic, name).to_string()
}

impl Selection {
    /// Refuses a name that matches nothing, because a misspelt `--skip` would move too much.
    pub(super) fn check(&self, inventory: &Inventory) -> Result<(), Failure> {
        let is_used = |pattern: &&String| {
            inventory.backlogs.iter().any(|backlog| matches(pattern, &backlog.name))
        };
        match self.only.iter().chain(&self.skip).find(|pattern| !is_used(pattern)) {
            Some(pattern) => Err(FailureKind::NotFound
                .because(format!("the source has nothing named {pattern:?}"))
                .and("--dry-run lists the names")),
            None => Ok(()),
        }
    }

    /// Removes the backlogs that were not selected.
    pub(super) fn apply(&self, inventory: &mut Inventory) {
        inventory.backlogs.retain(|backlog| {
            let is_in = |list: &[String]| list.iter().any(|one| matches(one, &backlog.name));
            (self.only.is_empty() || is_in(&self.only)) && !is_in(&self.skip)
        });
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
}
