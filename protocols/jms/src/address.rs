//! Parses addresses as ActiveMQ Classic, Artemis and RabbitMQ spell them. An address means the same
//! in every protocol.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use crate::destination::{DEFAULT_EXCHANGE, EXCHANGE, FANOUT, TOPIC_EXCHANGE};
use crate::{Condition, Destination, Kind, Refusal};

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
/// is called a composite.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    targets: Arc<[Target]>,
    exclusive: bool,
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
    /// name that has no prefix.
    pub fn parse(text: &str, bare: impl Fn(&str) -> Kind) -> Result<Self, Refusal> {
        let invalid = |reason| Condition::Invalid.because(format!("the address {text:?} {reason}"));
        let (names, exclusive) = match text.split_once('?') {
            Some((names, "consumer.exclusive=true" | "exclusive=true")) => (names, true),
            Some((_, options)) if options.contains('=') => {
                return Err(invalid("has an option other than consumer.exclusive=true"));
            }
            _ => (text, false),
        };
        let mut targets = Vec::<Target>::new();
        for part in names.split(',') {
            let part = if part.len() < names.len() { part.trim() } else { part };
            // In a composite, a name without a prefix has the same kind as the first target.
            let first = targets.first().map(|first| first.destination.kind());
            let target = parse_target(part, |name| first.unwrap_or_else(|| bare(name)));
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
        Ok(Self { targets: targets.into(), exclusive })
    }

    /// Creates a composite address of these destinations. An empty list is refused.
    pub fn composite(destinations: impl Iterator<Item = Destination>) -> Result<Self, Refusal> {
        let targets: Arc<[Target]> =
            destinations.map(|destination| Target { destination, subscription: None }).collect();
        if targets.is_empty() {
            return Err(Condition::Invalid.because("an address names no destination"));
        }
        Ok(Self { targets, exclusive: false })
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
        Self { targets: targets.into(), exclusive: self.exclusive }
    }

    /// Returns whether `text` lacks a prefix, such as `/queue/`, that gives the kind of
    /// destination.
    pub fn is_bare(text: &str) -> bool {
        PREFIXES.iter().all(|(prefix, _)| !text.starts_with(prefix))
    }

    /// Returns whether RabbitMQ routes each message by its subject when `text` is the target of an
    /// AMQP link.
    pub fn routes_by_subject(text: &str) -> bool {
        text.strip_prefix(EXCHANGE).is_some_and(|rest| {
            let (exchange, key) = rest.split_once('/').unwrap_or((rest, ""));
            key.is_empty() && exchange != FANOUT
        })
    }

    /// Returns the targets. There is at least one, and there are no duplicates.
    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    /// Returns the destination of the first target. Only a composite has more than one.
    pub fn destination(&self) -> &Destination {
        &self.targets[0].destination
    }

    /// Returns whether an option in the address asks for an exclusive consumer.
    pub fn is_exclusive(&self) -> bool {
        self.exclusive
    }
}

impl From<Target> for Address {
    fn from(target: Target) -> Self {
        Self { targets: [target].into(), exclusive: false }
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
        Some("names no queue, and a subject does not choose one; use /queue/<name>")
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Address, Refusal> {
        Address::parse(text, |_| Kind::Queue)
    }

    #[test]
    fn every_spelling_has_one_canonical_form_that_parses_back() {
        for (canonical, spellings) in [
            ("/queue/a", &["queue://a", "/queues/a", "/amq/queue/a", "a", "/exchange//a"][..]),
            ("/topic/a", &["topic://a", "/exchange/amq.topic/a", "/exchanges/amq.topic/a"]),
            ("/queue/a/b c", &["/queues/a%2Fb%20c", "/queue/a%2Fb c"]),
            ("/queues/a%2Cb", &["/queues/a%2cb"]),
            ("/topic/a.>", &["/topic/a.#"]),
            ("/topic/t::q", &["t::q", "/queue/t::q"]),
            ("/topic/VirtualTopic.x::q", &["/queue/Consumer.q.VirtualTopic.x"]),
            ("/topic/a,/topic/b,/queue/c", &["topic://a, b, queue://c, a"]),
            ("/exchange/logs/a.*", &["/exchanges/logs/a.*"]),
            ("/exchange/amq.fanout", &["/exchange/amq.fanout/ignored"]),
            ("/remote-temp-queue/x", &["temp-queue://x", "/reply-queue/x"]),
        ] {
            for spelling in spellings {
                assert_eq!(parse(spelling).unwrap().to_string(), canonical);
                assert_eq!(parse(spelling), parse(canonical));
            }
        }
    }

    #[test]
    fn a_name_that_looks_like_syntax_is_written_so_that_it_means_no_other() {
        for text in [
            "/exchanges/logs/a%2Cb",
            "/exchanges/logs/a%3A%3Ab",
            "/exchanges/logs/a%252Fb",
            "/exchange/logs:/::q",
            "/exchanges/amq.topic/a%3A::q",
            "/queues/a%20,b",
            "topic:///exchange/logs/a",
            "topic:///exchange/logs/.",
            "topic:///exchange/amq.topic/.a",
            "topic:///exchange//.a",
            "topic:///exchange/amq.fanout/.a",
        ] {
            assert_eq!(parse(&parse(text).unwrap().to_string()), parse(text), "{text}");
        }
    }

    #[test]
    fn a_name_that_only_another_broker_serves_is_refused() {
        for text in [
            "/queue",
            "/management",
            "activemq.management",
            "/queue/activemq.management",
            "activemq.notifications",
            "topic://ActiveMQ.Scheduler.Management",
            "/queue/ActiveMQ.Statistics.Broker",
            "/topic/a,/topic/ActiveMQ.Advisory.>",
        ] {
            assert_eq!(parse(text).unwrap_err().condition, Condition::Unsupported, "{text}");
        }
        for text in ["queue", "/queue/management", "/queues/%2Fqueue", "ActiveMQ.DLQ", "/topic/>"] {
            assert_eq!(parse(&parse(text).unwrap().to_string()), parse(text));
        }
    }

    #[test]
    fn a_bad_address_is_refused_with_the_cause() {
        for (text, cause) in [
            ("/queue/", "empty name"),
            ("a,,b", "empty name"),
            ("t::", "empty name"),
            ("a\nb", "control character"),
            ("/queues/%ff", "not UTF-8"),
            ("a?consumer.priority=1", "option"),
            ("/temp-queue/x", "private"),
            ("/queues/Consumer.a%2Cb.VirtualTopic.x", "a comma"),
            ("Consumer.a .VirtualTopic.x", "a space"),
            ("temp-queue://a?,/queues/%3D", "a ?"),
        ] {
            assert!(parse(text).unwrap_err().reason.contains(cause), "{text}");
        }
    }
}
