//! The names and patterns of destinations in the settings file.

use ferrymq_auth::check_wildcards;
use ferrymq_jms::{Address, Destination, Kind, Target};
use serde::Deserialize;

/// A topic name in the configuration, which may contain wildcards.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct TopicPattern(pub(super) Destination);

/// A queue name in the configuration, which may contain wildcards.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct QueuePattern(pub(super) Destination);

/// A queue name in the configuration, without wildcards.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "QueuePattern")]
pub(super) struct QueueName(pub(super) Destination);

/// One `[[queue]]` table of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredQueue {
    name: QueueName,
}

/// One `[[subscription]]` table of the configuration: the shared durable subscription that clients
/// call `topic::name`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredSubscription {
    topic: TopicPattern,
    name: String,
}

impl DeclaredQueue {
    pub(crate) fn target(&self) -> Target {
        Target { destination: self.name.0.clone(), subscription: None }
    }
}

impl DeclaredSubscription {
    pub(crate) fn target(&self) -> Target {
        Target { destination: self.topic.0.clone(), subscription: Some(self.name.as_str().into()) }
    }
}

impl TryFrom<String> for TopicPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_pattern(&text, Kind::Topic, "topic").map(Self)
    }
}

impl TryFrom<String> for QueuePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_pattern(&text, Kind::Queue, "queue").map(Self)
    }
}

impl TryFrom<QueuePattern> for QueueName {
    type Error = &'static str;

    fn try_from(QueuePattern(queue): QueuePattern) -> Result<Self, Self::Error> {
        if queue.is_pattern() { Err("expected no wildcards") } else { Ok(Self(queue)) }
    }
}

/// Parses one destination name or pattern of the given kind, in any syntax that a client could use.
fn parse_pattern(text: &str, kind: Kind, noun: &str) -> Result<Destination, String> {
    if text.trim() != text {
        return Err("expected no space at either end".into());
    }
    let address = Address::parse(text, |_| kind).map_err(|refusal| refusal.reason)?;
    match address.targets() {
        [only] if only.destination.kind() == kind && only.subscription.is_none() => {
            check_wildcards(only)?;
            Ok(only.destination.clone())
        }
        _ => Err(format!("expected one {noun} name, found {address}")),
    }
}
