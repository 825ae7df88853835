//! The types of the records that the journal holds.
//!
//! The serialized types define the on-disk format, so never reorder or remove a variant or a field.
//! Exports also contain the variant and field names of [`Definition`] and [`AdminFlags`].

use std::ops::Range;

use ferrymq_jms::{Keys, Message, Timestamp};
use serde::{Deserialize, Serialize};

use super::id_history::IdChunk;
use super::settings_record::SettingsRecord;

/// Identifies a queue, a subscription, or anything else that has a [`Definition`]. An id is never
/// reused.
pub type QueueId = u64;

/// The sequence number of a message in its queue, in order of arrival.
pub type Seq = u64;

/// The hash of a duplicate id or a last-value key, so that keys of any length cost the same.
pub type KeyHash = [u8; 16];

/// Returns the hash of a duplicate id or a last-value key.
pub fn key_hash(key: &str) -> KeyHash {
    xxhash_rust::xxh3::xxh3_128(key.as_bytes()).to_le_bytes()
}

/// One change to the broker's durable state.
#[derive(Debug)]
pub enum Record {
    /// A message, which is stored once for all the [`QueueOp::Enqueue`] operations that follow it.
    Message(Message),
    /// Adds the stored messages of a large transaction to a queue, without writing them again.
    Transfer {
        /// The transient queue that holds the transaction's messages.
        from: QueueId,
        /// The messages' sequence numbers in `from`.
        seqs: Range<Seq>,
        /// The queue that receives the messages.
        to: QueueId,
        /// The sequence number that the first message gets in `to`.
        first: Seq,
    },
    /// A change to one queue.
    QueueOp(QueueOp),
    /// Lets the ledger [share](crate::IdHistory::share) the duplicate ids that the queue has just
    /// been given, so that they are in memory only once. Nothing is written.
    ShareIds(QueueId, IdChunk),
}

/// An operation on one queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueueOp {
    /// Creates the queue, and so precedes every other operation on it. If the queue exists, this
    /// changes only its definition.
    Define(QueueId, Box<Definition>),
    /// Deletes the queue and all its messages.
    Delete(QueueId),
    /// Adds the most recently recorded message to the queue, with this sequence number.
    Enqueue(QueueId, Seq),
    /// Removes these messages from the queue.
    Remove(QueueId, Range<Seq>),
    /// Sets a message's delivery counts after a failed delivery.
    SetDeliveryCounts(QueueId, Seq, DeliveryCounts),
    /// Sets the delivery mark: only messages with a lower sequence number may have reached a
    /// consumer.
    Mark(QueueId, Seq),
    /// Adds a duplicate id to the queue's history, and trims the history to this many ids.
    AddDuplicateId(QueueId, KeyHash, usize),
    /// Sets the flags that an operator controls.
    SetAdminFlags(QueueId, AdminFlags),
    /// Records that the delivery time of these messages has come, so that a restart does not delay
    /// them again.
    Due(QueueId, Range<Seq>),
    /// Sets the user whose quota the queue counts against.
    SetCreator(QueueId, Box<str>),
    /// Replaces the queue's own settings.
    SetSettings(QueueId, Box<SettingsRecord>),
    /// Records a time by which the messages from this sequence number on joined the queue. A time
    /// of zero means none. See [`EnqueueTimes::set`](crate::EnqueueTimes::set).
    SetEnqueueTime(QueueId, Seq, i64),
}

impl QueueOp {
    /// Returns the queue that the operation changes.
    pub(super) fn queue(&self) -> QueueId {
        let (Self::Define(queue, _)
        | Self::Delete(queue)
        | Self::Enqueue(queue, _)
        | Self::Remove(queue, _)
        | Self::SetDeliveryCounts(queue, ..)
        | Self::Mark(queue, _)
        | Self::SetAdminFlags(queue, _)
        | Self::Due(queue, _)
        | Self::SetCreator(queue, _)
        | Self::SetSettings(queue, _)
        | Self::SetEnqueueTime(queue, ..)
        | Self::AddDuplicateId(queue, ..)) = *self;
        queue
    }

    /// Returns the operations that give a queue its own settings and its enqueue times.
    pub(super) fn for_settings(
        queue: QueueId,
        settings: Option<SettingsRecord>,
        enqueue_times: impl Iterator<Item = (Seq, i64)>,
    ) -> impl Iterator<Item = Self> {
        let settings = settings.map(|settings| Self::SetSettings(queue, settings.into()));
        let times =
            enqueue_times.map(move |(first, time)| Self::SetEnqueueTime(queue, first, time));
        settings.into_iter().chain(times)
    }

    /// Returns the operations that add the most recently recorded message to a queue, with its
    /// delivery history.
    pub(super) fn enqueue_with_history(
        queue: QueueId,
        seq: Seq,
        attempts: DeliveryCounts,
        is_due: bool,
    ) -> impl Iterator<Item = Self> {
        let attempts = (attempts != DeliveryCounts::default())
            .then_some(Self::SetDeliveryCounts(queue, seq, attempts));
        let due = is_due.then_some(Self::Due(queue, seq..seq + 1));
        [Some(Self::Enqueue(queue, seq)), attempts, due].into_iter().flatten()
    }
}

/// The settings of a queue that an operator controls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdminFlags {
    /// The queue was created explicitly, so it is not deleted when idle.
    pub kept: bool,
    /// The queue delivers nothing to its consumers.
    pub paused: bool,
}

impl AdminFlags {
    /// Returns whether no flag is set.
    pub fn are_none(&self) -> bool {
        *self == Self::default()
    }
}

/// What a [`QueueId`] identifies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Definition {
    /// A queue, with its name.
    Queue(String),
    /// A durable subscription.
    Subscription(SubscriptionRecord),
    /// The history of duplicate ids for the queue with this name.
    QueueDuplicates(String),
    /// The history of duplicate ids for the topic with this name.
    TopicDuplicates(String),
    /// Messages that are stored only to save memory, and are discarded at the next start.
    Transient,
    /// A durable subscription, and the name of the user who owns it.
    OwnedSubscription(SubscriptionRecord, String),
    /// The store-and-forward queue for a peer: node name and stream id. No message has had a
    /// sequence number above the queue's mark.
    Outbox(String, u64),
    /// The progress of receiving from a peer: node name and the stream id of its store-and-forward
    /// queue. The mark is above the sequence number of every message received.
    Inbox(String, u64),
    /// The interest of subscribers on the peer with this node name.
    Interest(String, Interest),
    /// The name of the node that owns this journal.
    Node(String),
    /// A marker which says that a broker with users has served this journal. It has no messages.
    HasUsers,
    /// The repeating and cron schedules. Each is one message, which has its
    /// [`Schedule`](ferrymq_jms::Schedule).
    Schedules,
    /// An unfinished replay: the id of the durable subscription that it fills, and each subscription
    /// of retained messages with the sequence numbers to copy from it. It has no messages.
    Replay(QueueId, Vec<(QueueId, Range<Seq>)>),
    /// An XA branch that is prepared, or that an operator has ended. Its messages are its sends.
    Branch(Box<BranchRecord>),
    /// The ids of the latest sends of a client that repeats them when it reconnects, with the id of
    /// its connection. They are kept as duplicate ids, and the creator is the client's user.
    SendHistory(String),
}

/// What the journal has of an XA branch, besides its messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BranchRecord {
    /// The text form of the branch's [`Xid`](ferrymq_jms::Xid).
    pub xid: String,
    /// The user who began the branch.
    pub user: Option<String>,
    /// The client id of the connection that began it.
    pub client_id: Option<String>,
    /// When the branch was prepared, in milliseconds since the Unix epoch.
    pub prepared: i64,
    /// The messages that the branch has acknowledged, by queue and in ascending order. They stay in
    /// their queues, and are not delivered.
    pub acknowledged: Vec<(QueueId, Vec<Range<Seq>>)>,
    /// Those of the branch's messages that go to one subscription of their topic, with its name, in
    /// ascending order.
    pub subscriptions: Vec<(Range<Seq>, String)>,
    /// Whether the branch was committed, if an operator has ended it.
    pub heuristic_commit: Option<bool>,
}

impl Definition {
    /// Returns whether the ledger keeps the [arrival time](MessageSummary::arrived) of each of the
    /// queue's messages.
    #[inline]
    pub(super) fn keeps_arrivals(&self) -> bool {
        matches!(self, Self::Subscription(record) if record.is_retention())
    }
}

/// A topic and a selector that one or more subscriptions on a node have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Interest {
    /// The name of a topic, which may contain wildcards.
    pub topic: String,
    /// The text of the selector, and whether the selector converts all string properties.
    pub selector: Option<(Box<str>, bool)>,
    /// Whether the subscriptions are durable.
    pub durable: bool,
}

/// The definition of a durable subscription. Its name is in the global scope if it has neither
/// `of_client` nor `of_topic`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionRecord {
    /// The subscription's name, which is unique within its scope.
    pub name: String,
    /// The client id, if the name is scoped to a client.
    pub of_client: Option<String>,
    /// The topic, if the name is scoped to a topic.
    pub of_topic: Option<String>,
    /// Whether the subscription may have several consumers at once.
    pub shared: bool,
    /// The names of the subscribed topics, which may contain wildcards.
    pub topics: Vec<String>,
    /// The text of the selector.
    pub selector: Option<String>,
    /// Whether the selector converts all string properties.
    pub selector_converts_strings: bool,
    /// Whether messages that the subscriber itself published are left out.
    pub no_local: bool,
}

impl SubscriptionRecord {
    /// The name of the subscription that holds a topic's retained messages. It is scoped to the
    /// topic, and differs from every subscription of a client in that scope by not being shared.
    pub const RETENTION_NAME: &str = "$retained";

    pub(super) fn is_retention(&self) -> bool {
        self.of_topic.is_some() && !self.shared && self.name == Self::RETENTION_NAME
    }
}

/// The delivery history of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryCounts {
    /// How many earlier deliveries may have reached a consumer. Consumers are told this count.
    pub redeliveries: u16,
    /// How many deliveries have failed. The message is dead-lettered when this reaches the limit.
    pub failures: u16,
}

impl DeliveryCounts {
    /// The special value that marks a message which is being moved to a dead-letter queue.
    pub const DEAD_LETTER_PENDING: Self = Self { redeliveries: 0, failures: u16::MAX };

    /// Returns whether this is [`Self::DEAD_LETTER_PENDING`].
    pub fn is_dead_letter_pending(self) -> bool {
        self == Self::DEAD_LETTER_PENDING
    }
}

/// What a queue keeps in memory about a message that is paged out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MessageSummary {
    /// The priority, from 0 to 9.
    pub priority: u8,
    /// When the message expires.
    pub expires: Option<Timestamp>,
    /// The earliest time of delivery, if the message is delayed.
    pub deliver_at: Option<Timestamp>,
    /// The hash of the message's last-value key.
    pub last_value: Option<KeyHash>,
    /// The message's delivery history.
    pub attempts: DeliveryCounts,
    /// When the message arrived. The ledger keeps this only for the queues that need it, and does
    /// not have it for a message that a large transaction had paged out.
    pub arrived: Option<Timestamp>,
}

impl MessageSummary {
    /// Returns the summary of a message that has not been delivered yet.
    pub fn of(message: &Message, keys: &Keys<'_>) -> Self {
        let headers = message.headers();
        // A dead letter has no last-value key, because it must not replace another dead letter.
        let is_not_dead_letter = || {
            message.broker_annotations().is_none_or(|annotations| annotations.dead_letter.is_none())
        };
        let name = keys.last_value_name.as_deref().filter(|_| is_not_dead_letter());
        Self {
            priority: headers.priority,
            expires: headers.expires,
            deliver_at: headers.deliver_at,
            last_value: name.map(key_hash),
            attempts: DeliveryCounts::default(),
            arrived: Some(message.metadata().arrived),
        }
    }

    /// Returns whether the summary has nothing but a priority and an arrival time.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        *self == Self { priority: self.priority, arrived: self.arrived, ..Self::default() }
    }
}
