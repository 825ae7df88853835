//! A broker inside another program, with clients that use no socket.
//!
//! The broker has a runtime of its own. Each client and consumer is a handle, which works on any
//! executor, and a task on that runtime, which gives the router the same commands as a connection.
//! Between the two is a [`link::Link`], in which work gathers into batches as it would in a socket.

mod broker;
mod client;
mod consumer;
mod delivery;
mod link;
mod message;

pub use broker::{Broker, Builder};
pub use client::Client;
pub use consumer::{Consumer, Subscription};
pub use delivery::Delivery;
use ferrymq_jms::Refusal;
pub use message::Message;

/// Why an embedded broker, or one of its clients, could not do as it was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker could not start, its journal failed, or one of its tasks panicked.
    #[error(transparent)]
    Broker(Box<dyn std::error::Error + Send + Sync>),
    /// The broker would not take a message or a subscription, or has cancelled a consumer.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Of several messages that were [fed](Client::feed), some were refused. The rest are sent.
    #[error("the broker refused {count} of the messages, the first at index {first}: {why}")]
    SomeRefused {
        /// The place of the first among those fed since the last flush, from 0.
        first: u64,
        /// How many were refused.
        count: u64,
        /// Why the first was.
        why: Refusal,
    },
    /// The broker has stopped, or the consumer that a delivery belongs to is closed.
    #[error("the broker has stopped, or the consumer is closed")]
    Closed,
}

impl Error {
    fn broker(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Broker(cause.into())
    }
}
