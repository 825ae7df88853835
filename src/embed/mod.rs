//! A broker inside another program, with clients that use no socket.
//!
//! The broker has its own runtime. Each client and each consumer has two halves: a handle, which
//! works on any executor, and a task on the broker's runtime, which gives the router the same
//! commands as a connection does. A [`channel::Channel`] joins the two, and work gathers into
//! batches there as it would in a socket.

mod broker;
mod channel;
mod client;
mod consumer;
mod delivery;

use ferrymq_jms::Refusal;
pub use ferrymq_message::Message;

pub use broker::{Broker, Builder};
pub use client::Client;
pub use consumer::{Consumer, Subscription};
pub use delivery::Delivery;

/// Why an operation of an embedded broker, or of one of its clients, failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker could not start, its journal failed, or one of its tasks panicked.
    #[error(transparent)]
    Broker(Box<dyn std::error::Error + Send + Sync>),
    /// The broker refused a message or a subscription, or cancelled a consumer.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Some of the messages given to [`Client::feed`] were refused. The others were sent.
    #[error("the broker refused {count} of the messages, the first at index {first}: {why}")]
    SomeRefused {
        /// The index of the first refused message among those fed since the last flush, from 0.
        first: u64,
        /// How many messages were refused.
        count: u64,
        /// Why the first message was refused.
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
