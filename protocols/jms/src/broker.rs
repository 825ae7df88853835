//! The interface between a connection and the router. The connection gives commands through
//! [`Broker`], and the router answers with [`Event`]s.

use std::ops::Range;
use std::vec::Drain;

use crate::{
    Address, Condition, Destination, IncomingMessage, Kind, Message, MessageId, PeerBatch,
    PeerChannel, QueueSettings, Refusal, Subscribe, SubscriptionName, XaResource,
};

/// Identifies a consumer within its connection. A connection never reuses an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConsumerId(pub u64);

/// Identifies a transaction within its connection. A connection never reuses an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransactionId(pub u64);

/// Identifies a command whose result arrives later, as [`Event::Confirmed`] or [`Event::Refused`].
/// Later commands have higher request ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// A delivery tag. Each consumer's deliveries are numbered 0, 1, 2 and so on, with no gaps.
pub type Tag = u64;

/// Identifies a send among all those of one client, across its reconnections.
#[derive(Clone, Copy, Debug)]
pub struct SendId {
    /// The numbers that the client has given the send.
    pub numbers: [i64; 3],
    /// How many earlier sends have no answer yet. The router remembers more sends than that.
    pub unanswered: usize,
}

/// The commands that one connection can give the router.
///
/// The commands are cheap and never block. The router collects sends and settlements, and applies
/// them to their queues together once the connection has handled all its input, so a protocol need
/// not batch them.
///
/// When a connection ends, the router rolls back its transactions, deletes its temporary
/// destinations, and removes its remaining consumers according to its
/// [`CloseReason`](crate::CloseReason).
pub trait Broker {
    /// Announces a client that has logged in. This must be the first command. `product` is the name
    /// of the client's library, if it gave one. A refusal closes the connection.
    fn greet(&mut self, product: Option<&str>) -> Result<(), Refusal>;

    /// Sets the connection's client id. The id is refused while another connection has it, if
    /// either connection asked to be its `sole` holder.
    fn identify(&mut self, client_id: &str, sole: bool) -> Result<(), Refusal>;

    /// Gives up all that the connection has, as the end of the connection would. The client may then
    /// [greet](Self::greet) the broker again.
    fn release(&mut self) {}

    /// Tells the router that any refusal other than [`Gone`](crate::Condition::Gone) closes the
    /// connection. No send, commit or settlement after a refused command then takes effect, so a
    /// client that forwards a message and then acknowledges the original cannot lose it.
    fn make_refusals_fatal(&mut self);

    /// Parses an address. `hint` is the kind of destination that the client gave for a name without
    /// a prefix. Protocols should keep the result in an [`AddressCache`](crate::AddressCache).
    fn resolve(&mut self, address: &str, hint: Option<Kind>) -> Result<Address, Refusal>;

    /// Returns a number that changes whenever [`Self::resolve`] may give another result than before.
    fn naming_version(&self) -> u64 {
        0
    }

    /// Gives names without a prefix the meaning that they have on Artemis, where such a name is a
    /// topic unless a queue of that name exists.
    ///
    /// `topics` is the address with its names resolved to topics. In the result, each name of an
    /// existing queue means that queue, followed by the topic if the topic has subscriptions.
    /// Returns `None` if none of the names is that of a queue. The result must not be cached.
    fn prefer_existing_queues(&mut self, _topics: &Address) -> Option<Address> {
        None
    }

    /// Checks that sends to `to` could succeed. This is for protocols that name a target before
    /// they send to it.
    fn check_target(&mut self, to: &Address) -> Result<(), Refusal>;

    /// Gives `settings` to the queues and subscriptions that `to` names, before a send to them. One
    /// that does not exist is created with the settings. Repeating the settings that it already has
    /// is cheap and changes nothing. A cap without an `overflow` drops the oldest messages, unless
    /// an operator has decided otherwise. A broker that has no such settings refuses.
    fn declare(&mut self, _to: &Address, _settings: &QueueSettings) -> Result<(), Refusal> {
        Err(Condition::Unsupported.because("this broker has no settings for one queue"))
    }

    /// Creates a temporary queue or topic that only this connection may consume from.
    fn create_temporary(&mut self, kind: Kind) -> Result<Destination, Refusal>;

    /// Like [`Self::create_temporary`], for a client that chooses the name. The name must begin with
    /// the id in the connection's [`ConnectionClaim`](crate::ConnectionClaim) and a colon.
    fn create_named_temporary(&mut self, _name: &Destination) -> Result<(), Refusal> {
        Err(Condition::Unsupported.because("this broker names its temporary destinations itself"))
    }

    /// Starts [`Event::TemporaryChanged`] for the temporary destinations of the user's other
    /// connections, beginning with those that exist.
    fn watch_temporaries(&mut self) {}

    /// Adds to the watched temporary destinations one that a delivery names. Returns whether the
    /// client must now be told that it exists, in which case no event says so.
    fn reveal_temporary(&mut self, _name: &Destination) -> bool {
        false
    }

    /// Returns a destination's name without what only the other nodes of a network need of it.
    fn local_name<'a>(&self, destination: &'a Destination) -> &'a str {
        destination.name()
    }

    /// Deletes one of this connection's temporary destinations, and cancels its consumers.
    fn delete_temporary(&mut self, destination: &Destination);

    /// Sends a message. The send may have to wait for memory, so its confirmation also signals that
    /// there is room for another message. In a transaction, a refusal other than
    /// [`Gone`](crate::Condition::Gone) makes the commit fail.
    fn send(
        &mut self,
        to: &Address,
        incoming: IncomingMessage,
        transaction: Option<TransactionId>,
    ) -> RequestId;

    /// Like [`Self::send`] outside a transaction, for a client that repeats its unanswered sends when
    /// it reconnects. A repeated send is confirmed and dropped.
    fn send_once(&mut self, to: &Address, incoming: IncomingMessage, _id: SendId) -> RequestId {
        self.send(to, incoming, None)
    }

    /// Returns a request id that is confirmed once every earlier command has taken effect and is on
    /// disk.
    fn barrier(&mut self) -> RequestId;

    /// Creates a consumer. If a [`Self::barrier`] directly follows this call, it is confirmed
    /// before the consumer's first delivery.
    fn subscribe(&mut self, request: Subscribe) -> Result<ConsumerId, Refusal>;

    /// Sets a consumer's credit: it may get `credit` deliveries in addition to those that the
    /// connection has already been given. This replaces any earlier credit. With `drain`, credit
    /// that cannot be used at once is dropped, and [`Event::Drained`] follows.
    fn grant(&mut self, consumer: ConsumerId, credit: u32, drain: bool);

    /// Returns the tag of the consumer's unsettled delivery of `message`, if it has one.
    fn find_delivery(&mut self, consumer: ConsumerId, message: MessageId) -> Option<Tag>;

    /// Settles deliveries with `outcome`, in a transaction if `enlistment` is given. Tags that are
    /// unknown, already settled or already in a transaction are skipped at no cost, so a cumulative
    /// acknowledgement may start from zero.
    fn settle(
        &mut self,
        consumer: ConsumerId,
        tags: Range<Tag>,
        outcome: Outcome,
        enlistment: Option<Enlistment>,
    ) -> Result<(), Refusal>;

    /// Removes a consumer, and requeues its unsettled deliveries. Deliveries that are in a
    /// transaction wait for the transaction to end.
    ///
    /// If the consumer settles on write, every delivery that the connection has been given waits to
    /// be written. The protocol must therefore first settle those that it will not write, as
    /// [`Outcome::Requeued`].
    fn unsubscribe(&mut self, consumer: ConsumerId, detach_reason: DetachReason);

    /// Returns the request that consumes from an existing durable subscription without replacing
    /// it.
    fn find_durable(&mut self, name: &SubscriptionName) -> Result<Subscribe, Refusal>;

    /// Deletes a durable subscription and its messages. This is refused while the subscription has
    /// a consumer.
    fn delete_durable(&mut self, name: &SubscriptionName) -> Result<(), Refusal>;

    /// Begins a transaction.
    fn begin(&mut self) -> Result<TransactionId, Refusal>;

    /// Commits a transaction. If the commit fails, the transaction is rolled back and
    /// [`Event::Refused`] follows.
    fn commit(&mut self, transaction: TransactionId) -> RequestId;

    /// Rolls back a transaction.
    fn rollback(&mut self, transaction: TransactionId) -> Result<(), Refusal>;

    /// Makes a transaction's commit fail, because the protocol has refused a part of it.
    fn fail(&mut self, _transaction: TransactionId, _cause: &Refusal) {}

    /// Returns the commands of XA. A broker that does not support it refuses.
    fn xa(&mut self) -> Result<&mut dyn XaResource, Refusal> {
        Err(Condition::Unsupported.because("this broker does not support XA"))
    }

    /// Returns the channel through which this connection talks to another node of a network of
    /// brokers. A broker that cannot be part of a network refuses.
    fn peer_channel(&mut self) -> Result<&mut dyn PeerChannel, Refusal> {
        Err(Condition::Unsupported.because("this broker is not a node"))
    }
}

/// The outcome with which a delivery is settled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The consumer acknowledged the message, which is removed from its queue.
    Accepted,
    /// The consumer did not process the message, which is requeued without being marked as
    /// redelivered. If that keeps happening while the queue makes no progress, the retry delays
    /// apply.
    Released,
    /// The broker itself did not complete the delivery. The message returns to its position in the
    /// queue at once, and is not marked as redelivered.
    Requeued,
    /// The consumer failed to process the message. It is redelivered, and is dead-lettered after
    /// too many failures.
    Failed,
    /// The consumer dropped the message because it had expired by the consumer's clock.
    Expired,
    /// The message must not be delivered to this consumer again.
    Undeliverable {
        /// Whether the delivery also counts as [`Self::Failed`].
        failed: bool,
    },
    /// The message can never be processed, and is dead-lettered immediately.
    Rejected {
        /// The reason that the consumer gave, if any.
        reason: Option<Box<str>>,
    },
}

/// Makes a settlement part of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enlistment {
    /// The transaction that the settlement belongs to.
    pub transaction: TransactionId,
    /// Whether a rollback counts as a failed delivery, because the consumer no longer tracks the
    /// delivery. Otherwise the delivery stays with the consumer after a rollback, to be settled
    /// again.
    pub fail_on_rollback: bool,
}

/// How a consumer was removed, which decides what happens to its unsettled deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DetachReason {
    /// The consumer settled every message that it had seen. The rest are requeued without being
    /// marked as redelivered.
    Clean,
    /// The consumer may have seen the unsettled messages, so they are requeued and marked as
    /// redelivered.
    Unsure,
    /// The consumer's connection was lost. This is like [`Self::Unsure`], and the oldest unsettled
    /// delivery also counts as a failure.
    Lost,
}

/// One delivery of a message to a consumer.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The consumer that receives the message.
    pub consumer: ConsumerId,
    /// The tag with which the delivery is settled. A browser's deliveries need not be settled.
    pub tag: Tag,
    /// How many times the message may have been delivered before. If this is above zero, the
    /// message is marked as redelivered.
    pub redeliveries: u32,
    /// The delivered message.
    pub message: Message,
}

impl Delivery {
    /// Returns this delivery, followed by the deliveries for the same consumer that come directly
    /// next in `events`. A protocol thus looks the consumer up once for all of them.
    #[inline]
    pub fn with_consecutive(self, events: &mut Drain<'_, Event>) -> impl Iterator<Item = Self> {
        let (consumer, mut first) = (self.consumer, Some(self));
        std::iter::from_fn(move || {
            first.take().or_else(|| {
                let Some(Event::Delivery(next)) = events.as_slice().first() else { return None };
                if next.consumer != consumer {
                    return None;
                }
                let Some(Event::Delivery(next)) = events.next() else { return None };
                Some(next)
            })
        })
    }
}

/// What the router reports to a connection. An event may refer to a consumer that the connection
/// has just removed.
#[derive(Clone, Debug)]
pub enum Event {
    /// A message is delivered to a consumer.
    Delivery(Delivery),
    /// A drain is complete. All its deliveries came before this event, and the consumer has no
    /// credit left.
    Drained(ConsumerId),
    /// The broker has removed a consumer, for the given reason.
    Cancelled(ConsumerId, Refusal),
    /// A command failed. This event comes after the confirmation of all earlier request ids, and
    /// before any confirmation that covers this one.
    Refused(RequestId, Refusal),
    /// Every command up to and including this request id has taken effect and is on disk, unless it
    /// was refused.
    Confirmed(RequestId),
    /// A [watched](Broker::watch_temporaries) temporary destination now exists, or no longer does.
    TemporaryChanged(Destination, bool),
    /// A batch to send to the peer node. Only a connection with an open [`PeerChannel`] gets these.
    PeerBatch(Box<PeerBatch>),
}
