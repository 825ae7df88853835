//! Per-destination settings, and the `[[policy]]` rules that set them.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use dashmap::DashMap;
use ferrymq_auth::check_wildcards;
use ferrymq_jms::{
    Address, Body, BodyType, Destination, IncomingMessage, Kind, Message, Metadata, is_textual,
};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::retention::Retention;
use super::trie::Trie;

/// The settings of one destination. A subscription uses the settings of its topic.
#[derive(Clone, Debug)]
pub(super) struct Policy {
    pub(super) max_messages: Option<usize>,
    pub(super) max_bytes: Option<ByteSize>,
    /// A message is dead-lettered when this many of its deliveries have failed.
    pub(super) max_failures: u16,
    retry_delay: Duration,
    max_retry_delay: Duration,
    default_ttl: Option<Duration>,
    pub(super) expiry_queue: Option<Destination>,
    default_content_type: Option<String>,
    pub(super) idle_timeout: Duration,
    pub(super) duplicate_window: usize,
    pub(super) duplicate_timeout: Duration,
    pub(super) retention: Retention,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_messages: None,
            max_bytes: None,
            max_failures: 10,
            retry_delay: Duration::from_millis(100),
            max_retry_delay: Duration::from_secs(30),
            default_ttl: None,
            expiry_queue: None,
            default_content_type: None,
            idle_timeout: Duration::from_secs(5 * 60),
            duplicate_window: 100_000,
            duplicate_timeout: Duration::from_secs(24 * 60 * 60),
            retention: Retention::default(),
        }
    }
}

impl Policy {
    /// Returns whether the destination limits the number or the total size of its messages.
    pub(super) fn is_bounded(&self) -> bool {
        self.max_messages.is_some() || self.max_bytes.is_some()
    }

    /// Returns the redelivery delay for a message that has failed `failures` times. The first retry
    /// is immediate, and the delay then doubles up to `max_retry_delay`.
    pub(super) fn back_off(&self, failures: u16) -> Duration {
        let Some(doublings) = failures.checked_sub(2) else { return Duration::ZERO };
        let factor = 2u32.saturating_pow(doublings.into());
        self.retry_delay.saturating_mul(factor).min(self.max_retry_delay)
    }

    /// Applies the default time to live and content type to a message whose sender set none.
    pub(super) fn apply_defaults(&self, incoming: &mut IncomingMessage, metadata: &Metadata) {
        if let Some(ttl) = self.default_ttl {
            incoming.headers.expires.get_or_insert(metadata.arrived + ttl);
        }
        if let Some(content_type) = &self.default_content_type
            && incoming.headers.untyped
            && let Body::Text(bytes) | Body::Bytes(bytes) =
                Message::new(incoming.clone(), metadata.clone(), Arc::new(())).body()
        {
            let is_text = is_textual(content_type) && str::from_utf8(&bytes).is_ok();
            incoming.headers.body_type = if is_text { BodyType::Text } else { BodyType::Bytes };
            incoming.annotate().content_type = Some(content_type.clone());
        }
    }
}

/// One `[[policy]]` table of the configuration, which overrides settings for the destinations that
/// match its patterns.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PolicyRule {
    queues: Option<QueuePattern>,
    topics: Option<TopicPattern>,
    max_messages: Option<usize>,
    max_bytes: Option<ByteSize>,
    max_failures: Option<NonZeroU16>,
    #[serde(default, with = "humantime_serde")]
    retry_delay: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    max_retry_delay: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    default_ttl: Option<Duration>,
    expiry_queue: Option<QueueName>,
    #[serde(default, deserialize_with = "media_type")]
    default_content_type: Option<String>,
    #[serde(default, with = "humantime_serde")]
    idle_timeout: Option<Duration>,
    duplicate_window: Option<usize>,
    #[serde(default, with = "humantime_serde")]
    duplicate_timeout: Option<Duration>,
    retain_messages: Option<usize>,
    retain_bytes: Option<ByteSize>,
    #[serde(default, with = "humantime_serde")]
    retain_for: Option<Duration>,
}

impl PolicyRule {
    /// Returns a description of the missing key, if all or part of the rule would apply to no
    /// destination.
    pub fn missing_key(&self) -> Option<&'static str> {
        match (&self.queues, &self.topics) {
            (None, None) => Some("`queues` or `topics`"),
            (None, _) if self.idle_timeout.is_some() => {
                Some("`queues` with `idle_timeout`, which removes no subscription")
            }
            (_, None) if self.retention() != Retention::default() => {
                Some("`topics` with a `retain_` key, because only a topic retains messages")
            }
            _ => None,
        }
    }

    fn retention(&self) -> Retention {
        Retention { messages: self.retain_messages, bytes: self.retain_bytes, age: self.retain_for }
    }

    /// Returns `policy` with the settings of this rule applied to it.
    fn apply(&self, policy: Policy) -> Policy {
        // An inherited `max_retry_delay` must not shorten the `retry_delay` that this rule sets.
        let inherited_cap = policy.max_retry_delay.max(self.retry_delay.unwrap_or_default());
        Policy {
            max_messages: self.max_messages.or(policy.max_messages),
            max_bytes: self.max_bytes.or(policy.max_bytes),
            max_failures: self.max_failures.map_or(policy.max_failures, NonZeroU16::get),
            retry_delay: self.retry_delay.unwrap_or(policy.retry_delay),
            max_retry_delay: self.max_retry_delay.unwrap_or(inherited_cap),
            default_ttl: self.default_ttl.or(policy.default_ttl).filter(|ttl| !ttl.is_zero()),
            expiry_queue: self
                .expiry_queue
                .clone()
                .map(|QueueName(name)| name)
                .or(policy.expiry_queue),
            default_content_type: self.default_content_type.clone().or(policy.default_content_type),
            idle_timeout: self.idle_timeout.unwrap_or(policy.idle_timeout),
            duplicate_window: self.duplicate_window.unwrap_or(policy.duplicate_window),
            duplicate_timeout: self.duplicate_timeout.unwrap_or(policy.duplicate_timeout),
            retention: self.retention().or(policy.retention),
        }
    }
}

/// Clients choose their destinations' names, and with them the rules that match, so the number of
/// policies that are kept for sharing is limited.
const MAX_SHARED_POLICIES: usize = 1024;

/// All policy rules, indexed by pattern. Every matching rule applies, and a later rule overrides an
/// earlier one.
#[derive(Default)]
pub(super) struct Policies {
    rules: Vec<PolicyRule>,
    /// The indexes of the rules.
    queues: Trie<usize>,
    topics: Trie<usize>,
    declared_topics: Trie<()>,
    /// The policy of each combination of rules that has matched, so that destinations share it.
    by_rules: DashMap<Vec<usize>, Arc<Policy>>,
}

impl Policies {
    pub(super) fn new(rules: &[PolicyRule], declared_topics: &[TopicPattern]) -> Self {
        let mut policies = Self { rules: rules.to_vec(), ..Self::default() };
        for TopicPattern(pattern) in declared_topics {
            policies.declared_topics.insert(pattern.name(), 0, ());
        }
        for (index, rule) in rules.iter().enumerate() {
            if let Some(QueuePattern(pattern)) = &rule.queues {
                policies.queues.insert(pattern.name(), index as u64, index);
            }
            if let Some(TopicPattern(pattern)) = &rule.topics {
                policies.topics.insert(pattern.name(), index as u64, index);
            }
        }
        policies
    }

    /// Returns whether the configuration declares that `name`, without a prefix, is a topic.
    pub(super) fn declares_topic(&self, name: &str) -> bool {
        self.declared_topics.matches(&Destination::new(Kind::Topic, name)).next().is_some()
    }

    /// Returns the topic patterns of the rules that turn retention on.
    pub(super) fn retaining_patterns(&self) -> impl Iterator<Item = &Destination> {
        let retaining = self.rules.iter().filter(|rule| rule.retention().is_on());
        retaining.filter_map(|rule| rule.topics.as_ref()).map(|TopicPattern(pattern)| pattern)
    }

    /// Returns the policy of a destination. Temporary destinations always have the default policy.
    pub(super) fn for_destination(&self, destination: &Destination) -> Arc<Policy> {
        let patterns = match destination.kind() {
            Kind::Queue => &self.queues,
            Kind::Topic => &self.topics,
            Kind::TemporaryQueue | Kind::TemporaryTopic => return self.default_policy(),
        };
        self.combine(patterns.matches(destination).copied().collect())
    }

    /// Returns the policy that applies where no rule does.
    pub(super) fn default_policy(&self) -> Arc<Policy> {
        self.combine(Vec::new())
    }

    fn combine(&self, indexes: Vec<usize>) -> Arc<Policy> {
        if let Some(policy) = self.by_rules.get(&indexes) {
            return Arc::clone(&policy);
        }
        let rules = indexes.iter().map(|index| &self.rules[*index]);
        let policy = Arc::new(rules.fold(Policy::default(), |policy, rule| rule.apply(policy)));
        if self.by_rules.len() < MAX_SHARED_POLICIES {
            self.by_rules.insert(indexes, Arc::clone(&policy));
        }
        policy
    }
}

/// A topic name in the configuration, which may contain wildcards.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct TopicPattern(Destination);

/// A queue name in the configuration, which may contain wildcards.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct QueuePattern(Destination);

/// A queue name in the configuration, without wildcards.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "QueuePattern")]
struct QueueName(Destination);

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

/// Deserializes a media type, which must be printable ASCII and contain a slash.
fn media_type<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(input)?;
    if text.contains('/') && text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Ok(Some(text));
    }
    Err(D::Error::custom("expected a media type, such as \"text/plain\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_retry_is_at_once_and_later_ones_double_up_to_the_cap() {
        let millis = [1, 2, 3, 10, 11, u16::MAX].map(|n| Policy::default().back_off(n).as_millis());
        assert_eq!(millis, [0, 100, 200, 25_600, 30_000, 30_000]);
    }

    #[test]
    fn only_a_cap_that_is_set_with_it_shortens_a_retry_delay() {
        for (keys, seconds) in [("", 60), ("max_retry_delay = '5s'", 5)] {
            let rule: PolicyRule = toml::from_str(&format!("retry_delay = '1m'\n{keys}")).unwrap();
            assert_eq!(rule.apply(Policy::default()).back_off(3).as_secs(), seconds);
        }
    }
}
