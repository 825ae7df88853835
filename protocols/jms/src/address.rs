//! Parses addresses as ActiveMQ Classic, Artemis and RabbitMQ spell them. An address means the same
//! in every protocol.

mod options;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use self::options::Options;
use crate::destination::{DEFAULT_EXCHANGE, EXCHANGE, FANOUT, TOPIC_EXCHANGE};
use crate::heap::{self, HeapSize};
use crate::{Condition, Destination, Kind, QueueSettings, Refusal};

/// One destination within an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The queue or topic.
    pub destination: Destination,
    /// The name of a shared durable subscription on the topic, if the address has the form
    /// `topic::subscription`.
    pub subscription: Option<Arc<str>>,
}

/// What a client sends to or consumes from: one target, or a comma-separated list of targets, which
/// is called a composite. `Display` writes the targets without the options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    targets: Arc<[Target]>,
    /// The options that follow a `?`, which apply to every target.
    options: Option<Arc<Options>>,
}

/// Says how the text after an address's prefix is parsed.
#[derive(Clone, Copy)]
enum Form {
    Named(Kind, Escapes),
    Exchange(Escapes),
}

/// The escape sequences that a name may contain.
#[derive(Clone, Copy)]
enum Escapes {
    None,
    /// RabbitMQ's older address forms write a slash as `%2F`, and escape nothing else.
    Slash,
    Percent,
}

const PREFIXES: [(&str, Form); 13] = [
    ("/queue/", Form::Named(Kind::Queue, Escapes::Slash)),
    ("/topic/", Form::Named(Kind::Topic, Escapes::Slash)),
    ("queue://", Form::Named(Kind::Queue, Escapes::None)),
    ("topic://", Form::Named(Kind::Topic, Escapes::None)),
    ("/queues/", Form::Named(Kind::Queue, Escapes::Percent)),
    ("/amq/queue/", Form::Named(Kind::Queue, Escapes::Slash)),
    (EXCHANGE, Form::Exchange(Escapes::Slash)),
    ("/exchanges/", Form::Exchange(Escapes::Percent)),
    ("/remote-temp-queue/", Form::Named(Kind::TemporaryQueue, Escapes::None)),
    ("/remote-temp-topic/", Form::Named(Kind::TemporaryTopic, Escapes::None)),
    ("temp-queue://", Form::Named(Kind::TemporaryQueue, Escapes::None)),
    ("temp-topic://", Form::Named(Kind::TemporaryTopic, Escapes::None)),
    ("/reply-queue/", Form::Named(Kind::TemporaryQueue, Escapes::None)),
];

impl Address {
    /// Parses an address in any supported spelling. `bare` returns the kind of destination for a
    /// name that has no prefix. Options are refused, because the caller would not apply them.
    pub fn parse(text: &str, bare: impl Fn(&str) -> Kind) -> Result<Self, Refusal> {
        Self::parse_with_options(text, bare)?.refuse_options()
    }

    /// Like [`Self::parse`], for the address of a producer or consumer, which may end in options
    /// such as `?consumer.priority=5`. The router applies those through [`Self::settings`] and
    /// [`Subscribe::with_address_options`](crate::Subscribe::with_address_options).
    pub fn parse_with_options(text: &str, bare: impl Fn(&str) -> Kind) -> Result<Self, Refusal> {
        let invalid =
            |reason: &str| Condition::Invalid.because(format!("the address {text:?} {reason}"));
        let (names, options) = match text.split_once('?') {
            Some((names, query)) if query.contains('=') => {
                (names, Some(Options::parse(query).map_err(|reason| invalid(&reason))?))
            }
            _ => (text, None),
        };
        let routing_type = options.as_ref().and_then(|options| options.routing_type);
        let mut targets = Vec::<Target>::new();
        for part in names.split(',') {
            let part = if part.len() < names.len() { part.trim() } else { part };
            // In a composite, a name without a prefix has the same kind as the first target.
            let first = targets.first().map(|first| first.destination.kind());
            let target =
                parse_target(part, |name| first.or(routing_type).unwrap_or_else(|| bare(name)));
            let target = target.map_err(invalid)?;
            if let Some(reason) = unsupported(part, target.destination.name()) {
                return Err(
                    Condition::Unsupported.because(format!("the address {text:?} {reason}"))
                );
            }
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        let has_subscription = targets.iter().any(|target| target.subscription.is_some());
        if has_subscription && options.as_ref().is_some_and(|options| options.auto_delete) {
            return Err(invalid("has auto-delete=true, but names a durable subscription"));
        }
        Ok(Self { targets: targets.into(), options: options.map(Arc::new) })
    }

    /// Returns the address if it has no options. This is for callers that neither send to it nor
    /// consume from it.
    pub fn refuse_options(self) -> Result<Self, Refusal> {
        match self.options {
            None => Ok(self),
            Some(_) => Err(Condition::Invalid.because(format!(
                "the address {:?} has options, which only a producer or consumer can give",
                self.to_string()
            ))),
        }
    }

    /// Returns this address with the options of `other`.
    pub fn with_options_of(self, other: &Self) -> Self {
        Self { options: other.options.clone(), ..self }
    }

    /// Creates a composite address of these destinations. An empty list is refused.
    pub fn composite(destinations: impl Iterator<Item = Destination>) -> Result<Self, Refusal> {
        let targets: Arc<[Target]> =
            destinations.map(|destination| Target { destination, subscription: None }).collect();
        if targets.is_empty() {
            return Err(Condition::Invalid.because("an address names no destination"));
        }
        Ok(Self { targets, options: None })
    }

    /// Returns a copy of the address in which `rename` has been applied to each destination.
    pub fn renamed(&self, rename: impl Fn(&Destination) -> Destination) -> Self {
        let mut targets = Vec::<Target>::new();
        for target in self.targets.iter() {
            let target = Target { destination: rename(&target.destination), ..target.clone() };
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        Self { targets: targets.into(), options: self.options.clone() }
    }

    /// Returns whether `text` lacks a prefix, such as `/queue/`, that gives the kind of
    /// destination.
    pub fn is_bare(text: &str) -> bool {
        PREFIXES.iter().all(|(prefix, _)| !text.starts_with(prefix))
    }

    /// Returns the address that a message with this `subject` goes to, if `target` is one of the
    /// targets of an AMQP link for which RabbitMQ takes the routing key from the subject.
    pub fn by_subject(target: &str, subject: &str) -> Option<String> {
        let exchange = if target == "/queue" { "" } else { target.strip_prefix(EXCHANGE)? };
        let exchange = exchange.strip_suffix('/').unwrap_or(exchange);
        let is_name = !exchange.contains(['/', ',', '?']) && !exchange.contains("::");
        let key = utf8_percent_encode(subject, NON_ALPHANUMERIC);
        (is_name && exchange != FANOUT).then(|| format!("/exchanges/{exchange}/{key}"))
    }

    /// Returns the targets. There is at least one, and there are no duplicates.
    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    /// Returns the destination of the first target. Only a composite has more than one.
    pub fn destination(&self) -> &Destination {
        &self.targets[0].destination
    }

    /// Returns the settings that the options ask for, if the address names a queue or a
    /// subscription that could have them. A producer [declares](crate::Broker::declare) them.
    #[inline]
    pub fn settings(&self) -> Option<&QueueSettings> {
        let settings = &self.options.as_ref()?.settings;
        (!settings.is_empty() && !self.is_topics()).then_some(settings)
    }

    /// Returns whether every target is a topic, and not a queue or a subscription.
    pub fn is_topics(&self) -> bool {
        self.targets.iter().all(|to| to.destination.kind().is_topic() && to.subscription.is_none())
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.targets.hash(state);
    }
}

impl HeapSize for Address {
    fn heap_size(&self) -> usize {
        let targets = self.targets();
        let names =
            targets.iter().map(|to| to.destination.heap_size() + to.subscription.heap_size());
        heap::allocation(heap::ARC_HEADER + size_of_val(targets))
            + names.sum::<usize>()
            + self.options.as_ref().map_or(0, |options| options.memory_size())
    }
}

impl From<Target> for Address {
    fn from(target: Target) -> Self {
        Self { targets: [target].into(), options: None }
    }
}

impl From<Destination> for Address {
    fn from(destination: Destination) -> Self {
        Target { destination, subscription: None }.into()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, target) in self.targets.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, target.destination)?;
            if let Some(subscription) = &target.subscription {
                write!(f, "::{subscription}")?;
            }
        }
        Ok(())
    }
}

fn parse_target(text: &str, bare: impl Fn(&str) -> Kind) -> Result<Target, &'static str> {
    if text.starts_with("/temp-queue/") || text.starts_with("/temp-topic/") {
        return Err("is private to one STOMP connection; use the name in its reply-to");
    }
    let (text, subscription) = text.split_once("::").map_or((text, None), |(t, q)| (t, Some(q)));
    let prefixed = PREFIXES.iter().find_map(|&(p, form)| Some((form, text.strip_prefix(p)?)));
    let (kind, name) = match prefixed {
        Some((Form::Named(kind, escapes), name)) => (kind, unescape(name, escapes)?),
        Some((Form::Exchange(escapes), rest)) => parse_exchange(rest, escapes)?,
        None => (bare(text), text.into()),
    };
    let (kind, name, subscription) = match (subscription, virtual_topic(&name)) {
        (Some(_), _) if kind.is_temporary() => return Err("names a subscription on a temporary"),
        (Some(_), _) => (Kind::Topic, &*name, subscription),
        (None, Some((consumer, topic))) if kind == Kind::Queue => {
            (Kind::Topic, topic, Some(consumer))
        }
        (None, _) => (kind, &*name, None),
    };
    for name in [Some(name), subscription].into_iter().flatten() {
        if name.is_empty() {
            return Err("has an empty name");
        } else if name.contains(char::is_control) {
            return Err("has a control character");
        }
    }
    // The names of subscriptions and temporary destinations have no escaped form, so an address
    // with these characters could not be printed and parsed again.
    let unescapable = subscription.or(kind.is_temporary().then_some(name)).unwrap_or_default();
    if unescapable.contains([',', '?']) || unescapable.ends_with(char::is_whitespace) {
        return Err("names a subscription or a temporary with a comma, a ? or a space at its end");
    }
    let destination = if kind == Kind::Topic && name.contains('#') {
        // `#` is normalized to `>`. Otherwise a subscriber that switched between the two would
        // appear to ask for different topics.
        let words = name.split('.').map(|word| if word == "#" { ">" } else { word });
        Destination::new(kind, words.collect::<Vec<_>>().join("."))
    } else {
        Destination::new(kind, name)
    };
    Ok(Target { destination, subscription: subscription.map(Arc::from) })
}

/// Returns the reason to refuse a name that has a special meaning on another broker, such as a
/// management address. Such a name must not silently become an ordinary destination.
fn unsupported(spelling: &str, name: &str) -> Option<&'static str> {
    const MANAGEMENT: [&str; 3] =
        ["activemq.management", "activemq.notifications", "ActiveMQ.Scheduler.Management"];
    const REPORTS: [&str; 2] = ["ActiveMQ.Advisory.", "ActiveMQ.Statistics."];
    if spelling == "/queue" {
        Some("names no queue; use /queue/<name>")
    } else if spelling == "/management"
        || MANAGEMENT.contains(&name)
        || REPORTS.iter().any(|prefix| name.starts_with(prefix))
    {
        Some("is for another broker's management or advisories, which are not supported")
    } else {
        None
    }
}

/// Maps RabbitMQ's `exchange/routing-key` to the kind and canonical name of a destination.
fn parse_exchange(text: &str, escapes: Escapes) -> Result<(Kind, Cow<'_, str>), &'static str> {
    let (exchange, key) = text.split_once('/').unwrap_or((text, ""));
    let key = unescape(key, escapes)?;
    Ok(match exchange {
        "" | DEFAULT_EXCHANGE => (Kind::Queue, key),
        TOPIC_EXCHANGE => (Kind::Topic, key),
        _ if key.is_empty() || exchange == FANOUT => {
            (Kind::Topic, format!("{EXCHANGE}{exchange}/").into())
        }
        _ => (Kind::Topic, format!("{EXCHANGE}{exchange}/.{key}").into()),
    })
}

fn unescape(name: &str, escapes: Escapes) -> Result<Cow<'_, str>, &'static str> {
    match escapes {
        Escapes::Slash if name.contains("%2F") => Ok(name.replace("%2F", "/").into()),
        Escapes::Percent => percent_decode_str(name).decode_utf8().or(Err("is not UTF-8")),
        Escapes::None | Escapes::Slash => Ok(name.into()),
    }
}

/// Splits ActiveMQ's `Consumer.q.VirtualTopic.x` into the subscription and its topic.
fn virtual_topic(queue: &str) -> Option<(&str, &str)> {
    let (consumer, topic) = queue.strip_prefix("Consumer.")?.split_once('.')?;
    topic.starts_with("VirtualTopic.").then_some((consumer, topic))
}
