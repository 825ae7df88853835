//! Queues and topics, identified by a canonical name that does not depend on how a client spelled
//! the address.

use std::fmt;
use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// The four kinds of destination. Each kind has its own namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "each is JMS's interface of that name")]
pub enum Kind {
    Queue,
    Topic,
    TemporaryQueue,
    TemporaryTopic,
}

impl Kind {
    /// Returns whether this is a kind of topic, on which every subscriber gets every message.
    pub fn is_topic(self) -> bool {
        matches!(self, Self::Topic | Self::TemporaryTopic)
    }

    /// Returns whether the destination lasts only as long as the connection that created it.
    pub fn is_temporary(self) -> bool {
        matches!(self, Self::TemporaryQueue | Self::TemporaryTopic)
    }
}

/// A queue or topic, identified by its kind and canonical name. `Display` writes an address that
/// parses back to the same destination.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    kind: Kind,
    name: Arc<str>,
}

/// A wildcard in a destination's name. A name consists of words that are separated by dots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wildcard {
    /// `*` matches exactly one word.
    OneWord,
    /// `>` and `#` match zero or more words.
    AnyWords,
}

impl Wildcard {
    /// Returns the wildcard that `word` spells, if any.
    pub fn of(word: &str) -> Option<Self> {
        match word {
            "*" => Some(Self::OneWord),
            ">" | "#" => Some(Self::AnyWords),
            _ => None,
        }
    }
}

/// The prefix of the names of topics on RabbitMQ exchanges other than `amq.topic`.
pub(crate) const EXCHANGE: &str = "/exchange/";
/// The exchange whose routing keys are the names of queues.
pub(crate) const DEFAULT_EXCHANGE: &str = "amq.default";
/// The exchange whose routing keys are the names of ordinary topics.
pub(crate) const TOPIC_EXCHANGE: &str = "amq.topic";
/// The only exchange that is known to ignore the routing key.
pub(crate) const FANOUT: &str = "amq.fanout";

impl Destination {
    /// The prefix of the name of every dead-letter queue (DLQ).
    pub const DLQ_PREFIX: &str = "DLQ.";

    /// Creates a destination from its kind and canonical name.
    pub fn new(kind: Kind, name: impl Into<Arc<str>>) -> Self {
        Self { kind, name: name.into() }
    }

    /// Returns the kind of destination.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Returns the canonical name, which has no prefix such as `/queue/`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns whether the name contains a wildcard.
    pub fn is_pattern(&self) -> bool {
        self.name.split('.').any(|word| Wildcard::of(word).is_some())
    }

    /// Returns whether this is a dead-letter queue.
    pub fn holds_dead_letters(&self) -> bool {
        self.kind == Kind::Queue && self.name.starts_with(Self::DLQ_PREFIX)
    }

    /// Returns whether this is a topic on a named RabbitMQ exchange. Only wildcards on the same
    /// exchange match such a topic.
    pub fn is_on_exchange(&self) -> bool {
        self.kind == Kind::Topic && self.name.starts_with(EXCHANGE)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SYNTAX: &AsciiSet =
            &CONTROLS.add(b'%').add(b',').add(b':').add(b'?').add(b'/').add(b' ');
        let name = self.name();
        let ambiguous = || is_ambiguous(name);
        let encoded = |text| utf8_percent_encode(text, SYNTAX);
        match (self.kind, exchange_and_key(name)) {
            (Kind::Topic, Some((exchange, ""))) => write!(f, "{EXCHANGE}{exchange}"),
            (Kind::Topic, Some((exchange, key))) => write!(f, "{EXCHANGE}{exchange}/{key}"),
            (Kind::Queue, _) if ambiguous() => write!(f, "/queues/{}", encoded(name)),
            (Kind::Topic, _) if ambiguous() => write!(f, "/exchanges/amq.topic/{}", encoded(name)),
            (Kind::Queue, _) => write!(f, "/queue/{name}"),
            (Kind::Topic, _) => write!(f, "/topic/{name}"),
            (Kind::TemporaryQueue, _) => write!(f, "/remote-temp-queue/{name}"),
            (Kind::TemporaryTopic, _) => write!(f, "/remote-temp-topic/{name}"),
        }
    }
}

/// Returns whether part of `name` would be parsed as address syntax, including when a subscription
/// or another target follows the name.
fn is_ambiguous(name: &str) -> bool {
    name.contains([',', '%', '?'])
        || name.contains("::")
        || name.ends_with(|last: char| last == ':' || last.is_whitespace())
}

/// Splits a topic's name into a RabbitMQ exchange and routing key, if the two can be written
/// without escapes.
fn exchange_and_key(topic: &str) -> Option<(&str, &str)> {
    let (exchange, rest) = topic.strip_prefix(EXCHANGE)?.split_once('/')?;
    let key = match rest {
        "" => "",
        _ => rest.strip_prefix('.').filter(|key| !key.is_empty() && exchange != FANOUT)?,
    };
    let is_built_in = matches!(exchange, "" | DEFAULT_EXCHANGE | TOPIC_EXCHANGE);
    (!is_built_in && !is_ambiguous(exchange) && !is_ambiguous(key)).then_some((exchange, key))
}
