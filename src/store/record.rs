//! What the journal records.
//!
//! The serialized types are the on-disk format: a variant or field is never moved or removed.

use std::ops::Range;

use ferrymq_jms::{Keys, Message, Timestamp};
use serde::{Deserialize, Serialize};

/// Names a queue, a subscription or a window of duplicate ids. Never reused.
pub(crate) type QueueId = u64;

/// Numbers a queue's messages in order of arrival.
pub(crate) type Seq = u64;

/// A hash that stands for a sender's key, so that keys of any length cost the same.
pub(crate) type Fingerprint = [u8; 16];

pub(crate) fn fingerprint(key: &str) -> Fingerprint {
    xxhash_rust::xxh3::xxh3_128(key.as_bytes()).to_le_bytes()
}

/// One step of the broker's durable history.
#[derive(Debug)]
pub(crate) enum Record {
    /// A message, stored once for all the [`Note::Enqueue`]s that follow it.
    Message(Message),
    /// Messages that a large transaction has here, and the queue that gets them from this number on.
    Transfer {
        from: QueueId,
        seqs: Range<Seq>,
        to: QueueId,
        first: Seq,
    },
    Note(Note),
}

/// A change to one queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Note {
    /// Precedes all other notes on a queue. A second one changes only its definition.
    Define(QueueId, Box<Definition>),
    /// The queue is gone, with all that it held.
    Delete(QueueId),
    /// The queue has the message that was recorded last.
    Enqueue(QueueId, Seq),
    /// These messages are done with.
    Remove(QueueId, Range<Seq>),
    /// A delivery of the message failed.
    Attempt(QueueId, Seq, Attempts),
    /// Messages below this may have reached a consumer, and no others have.
    Mark(QueueId, Seq),
    /// A duplicate id was seen, and the window holds this many.
    Remember(QueueId, Fingerprint, usize),
    /// An operator has changed how the queue is run.
    Order(QueueId, Orders),
    /// The delivery time of these messages has come, so a restart must not delay them again.
    Due(QueueId, Range<Seq>),
}

impl Note {
    /// Returns the notes that put the message recorded last in a queue, with its delivery history.
    pub(super) fn restating(
        queue: QueueId,
        seq: Seq,
        attempts: Attempts,
        is_due: bool,
    ) -> impl Iterator<Item = Self> {
        let attempts =
            (attempts != Attempts::default()).then_some(Self::Attempt(queue, seq, attempts));
        let due = is_due.then_some(Self::Due(queue, seq..seq + 1));
        [Some(Self::Enqueue(queue, seq)), attempts, due].into_iter().flatten()
    }
}

/// What an operator has asked of a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Orders {
    /// It was made on purpose, so it stays while idle.
    pub(crate) kept: bool,
    /// It gives its consumers nothing.
    pub(crate) paused: bool,
}

impl Orders {
    pub(crate) fn are_none(&self) -> bool {
        *self == Self::default()
    }
}

/// What a [`QueueId`] stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Definition {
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
pub(crate) struct Interest {
    /// The name of a topic, with wildcards.
    pub(crate) topic: String,
    /// A selector's text, and whether it converts all strings.
    pub(crate) selector: Option<(Box<str>, bool)>,
    pub(crate) durable: bool,
}

/// A durable subscription. One with neither client id nor topic is in the global scope.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SubscriptionRecord {
    pub(crate) name: String,
    pub(crate) of_client: Option<String>,
    pub(crate) of_topic: Option<String>,
    pub(crate) shared: bool,
    /// Names of topics, with wildcards.
    pub(crate) topics: Vec<String>,
    pub(crate) selector: Option<String>,
    pub(crate) selector_converts_strings: bool,
    pub(crate) no_local: bool,
}

/// How a message's deliveries have gone so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempts {
    /// How often it may have been seen, which consumers are told.
    pub(crate) redeliveries: u16,
    /// How often it has failed, which in the end dead-letters it.
    pub(crate) failures: u16,
}

impl Attempts {
    /// Marks a message that is on its way to a dead-letter queue.
    pub(crate) const CONDEMNED: Self = Self { redeliveries: 0, failures: u16::MAX };

    pub(crate) fn is_condemned(self) -> bool {
        self == Self::CONDEMNED
    }
}

/// What a queue must know of a message that it leaves on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Summary {
    pub(crate) priority: u8,
    pub(crate) expires: Option<Timestamp>,
    pub(crate) deliver_at: Option<Timestamp>,
    pub(crate) last_value: Option<Fingerprint>,
    pub(crate) attempts: Attempts,
}

impl Summary {
    pub(crate) fn of(message: &Message, keys: &Keys<'_>) -> Self {
        let headers = message.headers();
        // One dead letter must not replace another.
        let is_alive = || message.amendments().is_none_or(|amended| amended.dead_letter.is_none());
        let name = keys.last_value_name.as_deref().filter(|_| is_alive());
        Self {
            priority: headers.priority,
            expires: headers.expires,
            deliver_at: headers.deliver_at,
            last_value: name.map(fingerprint),
            attempts: Attempts::default(),
        }
    }
}
