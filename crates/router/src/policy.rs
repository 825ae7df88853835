//! Per-destination settings, and the `[[policy]]` rules that set them.

mod in_force;
mod index;
mod names;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use ferrymq_jms::{
    Body, BodyType, Destination, IncomingMessage, Message, Metadata, Overflow, QueueSettings,
    is_textual,
};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

pub use self::in_force::{SettingInForce, SettingSource, SettingValue};
pub(crate) use self::index::{Assigned, Policies};
pub use self::names::{DeclaredQueue, DeclaredSubscription, TopicPattern};
use self::names::{QueueName, QueuePattern};
use super::retention::Retention;

/// The settings of one destination. A subscription uses the settings of its topic.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Policy {
    pub(super) max_messages: Option<usize>,
    pub(super) max_bytes: Option<ByteSize>,
    overflow: Overflow,
    /// Whether a rule has set `overflow`, and whether one has set `max_failures`.
    states_overflow: bool,
    states_max_failures: bool,
    /// The longest that a message waits in a queue.
    pub(super) message_ttl: Option<Duration>,
    /// The time in which a consumer must settle a delivery, or zero for no limit.
    pub(super) ack_timeout: Duration,
    pub(super) single_active_consumer: bool,
    /// The queue that gets dead letters and dropped messages, if the queue's settings name one.
    pub(super) dead_letter_queue: Option<Destination>,
    /// Whether a dead letter that fails here is retried, and not dead-lettered again.
    pub(super) keeps_dead_letters: bool,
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
            overflow: Overflow::Refuse,
            states_overflow: false,
            states_max_failures: false,
            message_ttl: None,
            ack_timeout: Duration::ZERO,
            single_active_consumer: false,
            dead_letter_queue: None,
            keeps_dead_letters: false,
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
    /// Returns whether a limit on the number or the size of messages can refuse a send.
    pub(super) fn may_refuse(&self) -> bool {
        self.max_bytes.is_some() || self.max_messages.is_some() && self.overflow == Overflow::Refuse
    }

    /// Returns whether the queue keeps within a limit by dropping its oldest messages.
    #[inline]
    pub(super) fn drops_oldest(&self) -> bool {
        self.overflow == Overflow::DropOldest
            && (self.max_messages.is_some() || self.max_bytes.is_some())
    }

    /// Returns the queue to which this one moves messages that no consumer has touched, because
    /// they have waited too long or it is full.
    pub(super) fn automatic_target(&self) -> Option<&Destination> {
        (self.expiry_queue.as_ref().filter(|_| self.message_ttl.is_some()))
            .or(self.dead_letter_queue.as_ref().filter(|_| self.drops_oldest()))
    }

    /// Returns this policy with the settings of one queue applied to it.
    pub(super) fn with_settings(&self, settings: &QueueSettings) -> Self {
        let (policy, dead_letter_queue) = (self.clone(), settings.dead_letter_queue.clone());
        let max_messages = settings.max_messages.map(|max| max.try_into().unwrap_or(usize::MAX));
        Self {
            max_messages: max_messages.or(policy.max_messages),
            max_bytes: settings.max_bytes.map(ByteSize).or(policy.max_bytes),
            overflow: settings.overflow.unwrap_or(policy.overflow),
            message_ttl: settings.message_ttl.or(policy.message_ttl),
            ack_timeout: settings.ack_timeout.unwrap_or(policy.ack_timeout),
            single_active_consumer: settings.single_active_consumer.unwrap_or(false),
            max_failures: settings.max_failures.map_or(policy.max_failures, NonZeroU16::get),
            keeps_dead_letters: policy.keeps_dead_letters && dead_letter_queue.is_none(),
            expiry_queue: dead_letter_queue.clone().or(policy.expiry_queue),
            dead_letter_queue,
            ..policy
        }
    }

    /// Returns this policy's value for each of the settings that one queue can have.
    pub(super) fn to_settings(&self) -> QueueSettings {
        QueueSettings {
            max_messages: self.max_messages.map(|max| max as u64),
            max_bytes: self.max_bytes.map(|max| max.0),
            overflow: Some(self.overflow),
            message_ttl: self.message_ttl,
            expires_after: None,
            dead_letter_queue: self.dead_letter_queue.clone(),
            max_failures: NonZeroU16::new(self.max_failures),
            single_active_consumer: Some(self.single_active_consumer),
            ack_timeout: Some(self.ack_timeout),
        }
    }

    /// Like [`Self::to_settings`], without the `overflow` and `max_failures` that are mere defaults.
    /// A cap settles the overflow too.
    pub(super) fn stated_settings(&self) -> QueueSettings {
        let all = self.to_settings();
        let has_cap = all.max_messages.or(all.max_bytes).is_some();
        QueueSettings {
            overflow: all.overflow.filter(|_| self.states_overflow || has_cap),
            max_failures: all.max_failures.filter(|_| self.states_max_failures),
            ..all
        }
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
    /// The line of the settings file on which the table begins.
    #[serde(skip)]
    pub line: usize,
    queues: Option<QueuePattern>,
    topics: Option<TopicPattern>,
    max_messages: Option<usize>,
    max_bytes: Option<ByteSize>,
    overflow: Option<Overflow>,
    #[serde(default, with = "humantime_serde")]
    message_ttl: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    ack_timeout: Option<Duration>,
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

    /// Returns whether the rule turns retention on.
    pub(crate) fn retains(&self) -> bool {
        self.retention().is_on()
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
            overflow: self.overflow.unwrap_or(policy.overflow),
            states_overflow: self.overflow.is_some() || policy.states_overflow,
            states_max_failures: self.max_failures.is_some() || policy.states_max_failures,
            message_ttl: self.message_ttl.or(policy.message_ttl).filter(|ttl| !ttl.is_zero()),
            ack_timeout: self.ack_timeout.unwrap_or(policy.ack_timeout),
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
            ..policy
        }
    }

    /// Returns the rule as it applies to a queue that has this purpose. A rule can delete dead
    /// letters only if it names their queue, so that a broad pattern never does.
    fn adapted_to(&self, purpose: Purpose) -> Self {
        let (rule, pattern) = (self.clone(), self.queues.as_ref().map(|pattern| &pattern.0));
        match purpose {
            Purpose::DeadLetters if pattern.is_some_and(Destination::holds_dead_letters) => {
                // A dead letter has no expiry, and gets none from its arrival in the queue.
                Self { message_ttl: rule.message_ttl.or(rule.default_ttl), ..rule }
            }
            Purpose::DeadLetters => Self {
                max_messages: None,
                max_bytes: None,
                overflow: None,
                message_ttl: None,
                default_ttl: None,
                expiry_queue: None,
                ..rule
            },
            Purpose::Expired if pattern.is_some_and(Destination::is_pattern) => {
                Self { overflow: None, message_ttl: None, ..rule }
            }
            Purpose::Expired | Purpose::Ordinary => rule,
        }
    }
}

/// Whether a destination is meant to hold dead letters.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Ordinary,
    /// A queue whose name begins with `DLQ.`.
    DeadLetters,
    /// Any other queue that a rule names as its `expiry_queue`.
    Expired,
}

impl Purpose {
    /// Returns the policy that the rules are applied to.
    fn default_policy(self) -> Policy {
        // A dead letter is never refused, so dropping is the only way to limit dead letters.
        let overflow =
            if self == Self::DeadLetters { Overflow::DropOldest } else { Overflow::Refuse };
        Policy { overflow, keeps_dead_letters: self != Self::Ordinary, ..Policy::default() }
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
