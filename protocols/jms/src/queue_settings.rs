//! The settings that a client or an operator gives one queue or subscription.

use std::num::NonZeroU16;
use std::time::Duration;

use crate::Destination;

/// The settings of one queue or subscription. Each one that is set overrides the policy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSettings {
    /// The most messages that the queue holds.
    pub max_messages: Option<u64>,
    /// The most bytes of messages that the queue holds.
    pub max_bytes: Option<u64>,
    /// What happens to a send that would pass one of those two limits.
    pub overflow: Option<Overflow>,
    /// The longest that a message stays in the queue. A message's own expiry applies if it is
    /// earlier.
    pub message_ttl: Option<Duration>,
    /// The queue is deleted, with its messages, once it has had no consumer for this long.
    pub expires_after: Option<Duration>,
    /// The queue that gets the dead letters, in place of `DLQ.<name>`.
    pub dead_letter_queue: Option<Destination>,
    /// A message is dead-lettered when this many of its deliveries have failed.
    pub max_failures: Option<NonZeroU16>,
    /// Whether one consumer at a time gets all the messages.
    pub single_active_consumer: Option<bool>,
    /// A delivery that is not settled within this time is taken back, and counts as a failure.
    pub ack_timeout: Option<Duration>,
}

/// What a full queue does with a further message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    /// The send is refused.
    Refuse,
    /// The oldest waiting messages are dropped to make room.
    DropOldest,
}

impl QueueSettings {
    /// Returns whether nothing is set.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
