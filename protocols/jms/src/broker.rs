//! What passes between a connection and the router.

use std::ops::Range;
use std::vec::Drain;

use crate::{
    Address, Condition, Destination, IncomingMessage, Kind, Message, MessageId, PeerBatch,
    PeerChannel, Refusal, Subscribe, SubscriptionName,
};

/// Names a consumer on its connection. Never reused there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConsumerId(pub u64);

/// Names a transaction on its connection. Never reused there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransactionId(pub u64);

/// Names a command whose answer comes later, as an [`Event`]. Later commands have higher tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// Numbers one consumer's deliveries: 0, 1, 2 and so on, with no gaps.
pub type Tag = u64;

/// The commands that one connection can give the router.
///
/// They are cheap and never block. Sends and settlements are gathered, and reach their queues
/// together once the connection has handled all its input, so a protocol need not batch them.
/// When a connection ends, the router rolls back its transactions, deletes its temporary
/// destinations, and parts from its remaining consumers as their [`CloseReason`](crate::Ending) says.
pub trait Broker {
    /// Comes first, once the client is logged in, with the name of its library if it gave one. A
    /// refusal ends the connection.
    fn greet(&mut self, product: Option<&str>) -> Result<(), Refusal>;

    /// Says who the client is. A client id is refused while another connection has it, if either
    /// asks to be its `sole` holder.
    fn identify(&mut self, client_id: &str, sole: bool) -> Result<(), Refusal>;

    /// Says that any refusal but [`Gone`](crate::Condition::Gone) ends the connection. No send,
    /// commit or settlement behind a refused command then takes effect, so a client that forwards
    /// a message and then acknowledges it cannot lose it.
    fn make_refusals_fatal(&mut self);

    /// Reads an address; `hint` is what the client said a bare name means. Worth caching.
    fn resolve(&mut self, address: &str, hint: Option<Kind>) -> Result<Address, Refusal>;

    /// Gives bare names the meaning that they have on Artemis, where a name is a topic only until a
    /// queue has it. `topics` is the address as resolved to topics. In the result, each name that
    /// a queue has now means that queue, followed by the topic if the topic has subscriptions.
    /// Returns `None` if no queue has any of the names. The result must not be cached.
    fn prefer_existing_queues(&mut self, _topics: &Address) -> Option<Address> {
        None
    }

    /// Tells whether sends to `to` could succeed, for protocols that name a target in advance.
    fn check_target(&mut self, to: &Address) -> Result<(), Refusal>;

    /// Makes a temporary queue or topic that only this connection may consume from.
    fn create_temporary(&mut self, kind: Kind) -> Result<Destination, Refusal>;

    /// Deletes one of this connection's temporary destinations, and cancels its consumers.
    fn delete_temporary(&mut self, destination: &Destination);

    /// Sends a message. It may have to wait for memory, so its confirmation is also the sign that
    /// there is room for another. In a transaction, a refusal other than
    /// [`Gone`](crate::Condition::Gone) makes the commit fail.
    fn send(
        &mut self,
        to: &Address,
        incoming: IncomingMessage,
        transaction: Option<TransactionId>,
    ) -> RequestId;

    /// A ticket that is confirmed once every earlier command has taken effect and is on disk.
    fn barrier(&mut self) -> RequestId;

    /// Adds a consumer. Its first delivery comes after the confirmation of a [`Self::barrier`]
    /// that directly follows this call.
    fn subscribe(&mut self, request: Subscribe) -> Result<ConsumerId, Refusal>;

    /// Allows `credit` deliveries beyond those already handed over, in place of any earlier grant.
    /// With `drain`, credit that cannot be used at once is dropped, and [`Event::Drained`] follows.
    fn grant(&mut self, consumer: ConsumerId, credit: u32, drain: bool);

    /// The tag of a consumer's unsettled delivery of that message.
    fn find_delivery(&mut self, consumer: ConsumerId, message: MessageId) -> Option<Tag>;

    /// Settles deliveries. Tags that are unknown, settled or in a transaction are skipped, at no
    /// cost, so a cumulative acknowledgement may start from zero.
    fn settle(
        &mut self,
        consumer: ConsumerId,
        tags: Range<Tag>,
        outcome: Outcome,
        enlistment: Option<Enlistment>,
    ) -> Result<(), Refusal>;

    /// Removes a consumer, and returns its unsettled deliveries to their queue. Those in a
    /// transaction await its end. If it settles on write, all it was handed await their write, so
    /// its protocol first settles as [`Outcome::Requeued`] any that it will not write.
    fn unsubscribe(&mut self, consumer: ConsumerId, detach_reason: DetachReason);

    /// The request that consumes from a durable subscription as it is, without replacing it.
    fn find_durable(&mut self, name: &SubscriptionName) -> Result<Subscribe, Refusal>;

    /// Deletes a durable subscription with its messages. Refused while it has a consumer.
    fn delete_durable(&mut self, name: &SubscriptionName) -> Result<(), Refusal>;

    /// Opens a transaction.
    fn begin(&mut self) -> Result<TransactionId, Refusal>;

    /// Applies all of a transaction or, with [`Event::Refused`], rolls it back.
    fn commit(&mut self, transaction: TransactionId) -> RequestId;

    /// Undoes a transaction.
    fn rollback(&mut self, transaction: TransactionId) -> Result<(), Refusal>;

    /// Returns the channel through which this connection talks to another node of a network of
    /// brokers. A broker that cannot be part of a network refuses.
    fn peer_channel(&mut self) -> Result<&mut dyn PeerChannel, Refusal> {
        Err(Condition::Unsupported.because("this broker is not a node"))
    }
}

/// What a consumer did with a delivery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is done with.
    Accepted,
    /// The consumer did not process it, and it comes back unmarked. If that keeps happening while
    /// the queue makes no progress, it comes back after the retry delays.
    Released,
    /// The broker itself gives back a delivery that it did not complete. It comes back unmarked, at
    /// once and in its place.
    Requeued,
    /// Processing failed. It is retried, and in the end dead-lettered.
    Failed,
    /// It must not come to this consumer again.
    Undeliverable {
        /// Whether that also counts as [`Self::Failed`].
        failed: bool,
    },
    /// It can never be processed, and is dead-lettered now.
    Rejected {
        /// The consumer's words, if it gave any.
        reason: Option<Box<str>>,
    },
}

/// Makes an outcome part of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enlistment {
    /// The transaction.
    pub transaction: TransactionId,
    /// The consumer has forgotten the delivery, so a rollback fails it. Otherwise a rollback
    /// leaves it with the consumer, to be settled again.
    pub forgotten: bool,
}

/// How a consumer left, which decides what becomes of its unsettled deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DetachReason {
    /// It reported all that it had looked at. The rest come back unmarked.
    Clean,
    /// It may have looked at them. They come back marked as redelivered.
    Unsure,
    /// It vanished. As [`Self::Unsure`], and the oldest counts as a failure.
    Lost,
}

/// A message on its way to a consumer.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// Whom it is for.
    pub consumer: ConsumerId,
    /// What settles it. A browser's deliveries need no settling.
    pub tag: Tag,
    /// How often it may have been seen before. Above zero, it is marked as redelivered.
    pub redeliveries: u32,
    /// The message.
    pub message: Message,
}

impl Delivery {
    /// It, and those for the same consumer that come next, so that a protocol looks that up once.
    #[inline]
    pub fn with_its_run(self, events: &mut Drain<'_, Event>) -> impl Iterator<Item = Self> {
        let (consumer, mut first) = (self.consumer, Some(self));
        std::iter::from_fn(move || {
            first.take().or_else(|| {
                let follows = matches!(events.as_slice(), [Event::Delivery(it), ..] if it.consumer == consumer);
                if follows && let Some(Event::Delivery(next)) = events.next() { Some(next) } else { None }
            })
        })
    }
}

/// What the router tells a connection. An event may name a consumer that has just left.
#[derive(Clone, Debug)]
pub enum Event {
    /// A consumer has a message.
    Delivery(Delivery),
    /// A drain is complete: all its deliveries came before, and the consumer has no credit.
    Drained(ConsumerId),
    /// The broker has removed a consumer.
    Cancelled(ConsumerId, Refusal),
    /// A command failed. This comes before any confirmation that covers its ticket, and after the
    /// confirmation of all earlier tickets.
    Refused(RequestId, Refusal),
    /// Every command up to this ticket, unless it was refused, has taken effect and is on disk.
    Confirmed(RequestId),
    /// A batch to send to the peer node. Only a connection with an open [`PeerChannel`] gets these.
    PeerBatch(Box<PeerBatch>),
}
