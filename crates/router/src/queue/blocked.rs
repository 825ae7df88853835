//! The reasons why a message has not left its queue, as an operator is shown them.

use ferrymq_jms::Timestamp;

/// What a message is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockedReason {
    /// A consumer has the message and has not acknowledged it.
    Held(BlockingConsumer),
    /// The message is acknowledged in a prepared XA branch, which has not ended.
    InDoubt,
    /// The sender or a policy delayed the message until this time.
    Scheduled(Timestamp),
    /// A delivery failed, and the message waits for its retry.
    Retry {
        /// When the message is offered again.
        due: Timestamp,
        /// How many deliveries have failed.
        failures: u16,
        /// The number of failures at which the message is dead-lettered.
        last: u16,
    },
    /// Consumers keep releasing the message, so it waits before its next delivery.
    Released {
        /// When the message is offered again.
        due: Timestamp,
        /// How many times in a row it was released.
        releases: u16,
    },
    /// The message has expired and is about to be removed.
    Expired,
    /// The message is to move to a dead-letter or expiry queue, and waits for room in the journal.
    DeadLetterPending,
    /// An operator has paused the queue.
    Paused,
    /// The queue has no consumer.
    NoConsumer,
    /// The message matches no consumer's selector.
    Unselected,
    /// Each consumer whose selector matches the message has declared it undeliverable.
    UndeliverableHere,
    /// The active exclusive consumer does not want the message, or has no room for it.
    Exclusive(BlockingConsumer),
    /// Another message of the same group waits for a retry.
    GroupRetry,
    /// The consumer that owns the message's group does not want it, or has no room for it.
    GroupOwner(BlockingConsumer),
    /// No consumer that wants the message has room for it. This is the oldest such consumer.
    Full(BlockingConsumer),
    /// The message is on disk and was not read, so the reason is unknown.
    Unexamined,
    /// The message waits only for the messages ahead of it.
    Turn,
}

/// The consumer that a message is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockingConsumer {
    /// The consumer's id.
    pub consumer: u64,
    /// The id of the consumer's connection.
    pub connection: u64,
}
