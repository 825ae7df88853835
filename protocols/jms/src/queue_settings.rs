//! The settings that a client or an operator gives one queue or subscription.

use std::num::NonZeroU16;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Address, Condition, Destination, Kind, Refusal};

/// The settings of one queue or subscription. Each one that is set overrides the policy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSettings {
    /// The most messages that the queue holds.
    pub max_messages: Option<u64>,
    /// The most bytes of messages that the queue holds.
    pub max_bytes: Option<u64>,
    /// What happens to a send that would pass one of those two limits.
    pub overflow: Option<Overflow>,
    /// The longest that a message waits in the queue. A message's own expiry applies if it is
    /// earlier. With zero, only a consumer that has room when the message arrives gets it.
    pub message_ttl: Option<Duration>,
    /// The queue is deleted, with its messages, once it has had no consumer for this long.
    pub expires_after: Option<Duration>,
    /// The queue that gets the dead letters, in place of `DLQ.<name>`. It also gets the messages
    /// that expire or are dropped.
    pub dead_letter_queue: Option<Destination>,
    /// A message is dead-lettered when this many of its deliveries have failed.
    pub max_failures: Option<NonZeroU16>,
    /// Whether one consumer at a time gets all the messages.
    pub single_active_consumer: Option<bool>,
    /// A delivery that is not settled within this time is taken back, and counts as a failure.
    /// Zero turns the time-out off.
    pub ack_timeout: Option<Duration>,
}

/// What a full queue does with a further message.
///
/// The settings file, the API and exports have the names of the variants, and the journal has their
/// positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Overflow {
    /// The send is refused.
    Refuse,
    /// The oldest ready messages are dropped to make room. Only ready messages count against the
    /// limits.
    DropOldest,
}

impl QueueSettings {
    /// Returns whether nothing is set.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the dead-letter queue that a client means by `text`, which is a queue's name or
    /// address. Any other text yields a name that [`Self::validate`] refuses.
    pub fn dead_letter_queue_named(text: &str) -> Destination {
        parse_queue(text).unwrap_or_else(|| Destination::new(Kind::Queue, text))
    }

    /// Refuses values that no queue can have.
    pub fn validate(&self) -> Result<(), Refusal> {
        if self.expires_after.is_some_and(|duration| duration.as_millis() == 0) {
            return Err(Condition::Invalid.because("a queue cannot expire after a time of zero"));
        }
        let Some(queue) = &self.dead_letter_queue else { return Ok(()) };
        let is_meant_by = |text: &str| parse_queue(text).as_ref() == Some(queue);
        // Libraries put `DLQ.` in front of any address, including that of a subscription.
        let is_addressable = is_meant_by(&queue.to_string())
            && (queue.holds_dead_letters() || is_meant_by(queue.name()));
        if queue.is_pattern() || !is_addressable {
            let reason = format!("{:?} is not a name for a dead-letter queue", queue.name());
            return Err(Condition::Invalid.because(reason));
        }
        Ok(())
    }
}

/// Returns the queue that an address names, if it names one queue and nothing else.
fn parse_queue(text: &str) -> Option<Destination> {
    match Address::parse(text, |_| Kind::Queue).ok()?.targets() {
        [only] if only.destination.kind() == Kind::Queue => Some(only.destination.clone()),
        _ => None,
    }
}

/// Defines the methods that treat all settings alike. A setting that is missing from the list is a
/// compile error.
macro_rules! for_all_settings {
    ($($name:ident),*) => {
        impl QueueSettings {
            /// Returns these settings, with the value from `other` for each one that is not set.
            pub fn or(self, other: Self) -> Self {
                Self { $($name: self.$name.or(other.$name)),* }
            }

            /// Returns these settings without those that have the same value in `other`.
            pub fn differing_from(self, other: &Self) -> Self {
                Self { $($name: if self.$name == other.$name { None } else { self.$name }),* }
            }

            /// Returns the names of the settings that are set.
            pub fn names(&self) -> Vec<&'static str> {
                let all = [$(self.$name.is_some().then_some(stringify!($name))),*];
                all.into_iter().flatten().collect()
            }
        }
    };
}

for_all_settings!(
    max_messages,
    max_bytes,
    overflow,
    message_ttl,
    expires_after,
    dead_letter_queue,
    max_failures,
    single_active_consumer,
    ack_timeout
);
