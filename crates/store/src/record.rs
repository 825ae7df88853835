//! What the journal records.
//!
//! The serialized types are the on-disk format: a variant or field is never moved or removed.

use std::ops::Range;

use ferrymq_jms::{Keys, Message, Timestamp};
use serde::{Deserialize, Serialize};

/// Names a queue, a subscription or a window of duplicate ids. Never reused.
pub type QueueId = u64;

/// Numbers a queue's messages in order of arrival.
pub type Seq = u64;

/// A hash that stands for a sender's key, so that keys of any length cost the same.
pub type KeyHash = [u8; 16];

pub fn key_hash(key: &str) -> KeyHash {
    xxhash_rust::xxh3::xxh3_128(key.as_bytes()).to_le_bytes()
}

/// One step of the broker's durable history.
#[derive(Debug)]
pub enum Record {
    /// A message, stored once for all the [`QueueOp::Enqueue`]s that follow it.
    Message(Message),
    /// Messages that a large transaction has here, and the queue that gets them from this number on.
    Transfer {
        from: QueueId,
        seqs: Range<Seq>,
        to: QueueId,
        first: Seq,
    },
    QueueOp(QueueOp),
}

/// A change to one queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueueOp {
    /// Precedes all other notes on a queue. A second one changes only its definition.
    Define(QueueId, Box<Definition>),
    /// The queue is gone, with all that it held.
    Delete(QueueId),
    /// The queue has the message that was recorded last.
    Enqueue(QueueId, Seq),
    /// These messages are done with.
    Remove(QueueId, Range<Seq>),
    /// A delivery of the message failed.
    Attempt(QueueId, Seq, DeliveryCounts),
    /// Messages below this may have reached a consumer, and no others have.
    Mark(QueueId, Seq),
    /// A duplicate id was seen, and the window holds this many.
    Remember(QueueId, KeyHash, usize),
    /// An operator has changed how the queue is run.
    Order(QueueId, AdminFlags),
    /// The delivery time of these messages has come, so a restart must not delay them again.
    Due(QueueId, Range<Seq>),
}

impl QueueOp {
    /// Returns the notes that put the message recorded last in a queue, with its delivery history.
    pub(super) fn restating(
        queue: QueueId,
        seq: Seq,
        attempts: DeliveryCounts,
        is_due: bool,
    ) -> impl Iterator<Item = Self> {
        let attempts =
            (attempts != DeliveryCounts::default()).then_some(Self::Attempt(queue, seq, attempts));
        let due = is_due.then_some(Self::Due(queue, seq..seq + 1));
        [Some(Self::Enqueue(queue, seq)), attempts, due].into_iter().flatten()
    }
}

/// What an operator has asked of a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdminFlags {
    /// It was made on purpose, so it stays while idle.
    pub kept: bool,
    /// It gives its consumers nothing.
    pub paused: bool,
}

impl AdminFlags {
    pub fn are_none(&self) -> bool {
        *self == Self::default()
    }
}

/// What a [`QueueId`] stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Definition {
    /// The queue of this name.
    Queue(String),
    /// A durable subscription.
    Subscription(SubscriptionRecord),
    /// The duplicate ids of the queue of this name.
    QueueDuplicates(String),
    /// The duplicate ids of the topic of this name.
    TopicDuplicates(String),
    /// Messages that are here only to save memory, and go at the next start.
    Transient,
    /// A durable subscription, and the user whom it belongs to.
    OwnedSubscription(SubscriptionRecord, String),
    /// What is on its way to the node of this name, and what names its numbering. No message has
    /// had a number above its mark.
    Outbox(String, u64),
    /// The numbering of that node's outbox. Its mark is above every message that has come from it.
    Inbox(String, u64),
    /// What subscribers on the node of this name want.
    Interest(String, Interest),
    /// The name of the node whose journal this is.
    Node(String),
    /// A marker which says that a broker with users has served this journal. It has no messages.
    HasUsers,
}

/// What one or more subscriptions on a node have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Interest {
    /// The name of a topic, with wildcards.
    pub topic: String,
    /// A selector's text, and whether it converts all strings.
    pub selector: Option<(Box<str>, bool)>,
    pub durable: bool,
}

/// A durable subscription. One with neither client id nor topic is in the global scope.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionRecord {
    pub name: String,
    pub of_client: Option<String>,
    pub of_topic: Option<String>,
    pub shared: bool,
    /// Names of topics, with wildcards.
    pub topics: Vec<String>,
    pub selector: Option<String>,
    pub selector_converts_strings: bool,
    pub no_local: bool,
}

/// How a message's deliveries have gone so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryCounts {
    /// How often it may have been seen, which consumers are told.
    pub redeliveries: u16,
    /// How often it has failed, which in the end dead-letters it.
    pub failures: u16,
}

impl DeliveryCounts {
    /// Marks a message that is on its way to a dead-letter queue.
    pub const DEAD_LETTER_PENDING: Self = Self { redeliveries: 0, failures: u16::MAX };

    pub fn is_dead_letter_pending(self) -> bool {
        self == Self::DEAD_LETTER_PENDING
    }
}

/// What a queue must know of a message that it leaves on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MessageSummary {
    pub priority: u8,
    pub expires: Option<Timestamp>,
    pub deliver_at: Option<Timestamp>,
    pub last_value: Option<KeyHash>,
    pub attempts: DeliveryCounts,
}

impl MessageSummary {
    pub fn of(message: &Message, keys: &Keys<'_>) -> Self {
        let headers = message.headers();
        // One dead letter must not replace another.
        let is_alive =
            || message.broker_annotations().is_none_or(|amended| amended.dead_letter.is_none());
        let name = keys.last_value_name.as_deref().filter(|_| is_alive());
        Self {
            priority: headers.priority,
            expires: headers.expires,
            deliver_at: headers.deliver_at,
            last_value: name.map(key_hash),
            attempts: DeliveryCounts::default(),
        }
    }
}
