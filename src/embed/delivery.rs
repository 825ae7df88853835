//! A message that an in-process consumer has received.

use std::borrow::Cow;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use ferrymq_jms::{Address, Body, Destination, Outcome, ReplyTo, Value};

use super::Error;
use super::channel::Channel;
use super::consumer::ReceiveState;

/// A received message, whichever protocol it was sent with.
///
/// The consumer holds the message until it is settled with [`ack`](Self::ack),
/// [`fail`](Self::fail), [`reject`](Self::reject) or [`release`](Self::release). These methods do
/// not wait. They fail only if the consumer is closed, in which case the message has been requeued.
#[must_use = "it counts against the consumer's prefetch until it is settled"]
pub struct Delivery {
    inner: ferrymq_jms::Delivery,
    channel: Arc<Channel<ReceiveState>>,
}

impl Delivery {
    pub(super) fn new(inner: ferrymq_jms::Delivery, channel: Arc<Channel<ReceiveState>>) -> Self {
        Self { inner, channel }
    }

    /// Acknowledges the message, which removes it from its queue.
    pub fn ack(self) -> Result<(), Error> {
        self.settle(Outcome::Accepted)
    }

    /// Reports that processing failed. The message is redelivered, and dead-lettered after too many
    /// failures.
    pub fn fail(self) -> Result<(), Error> {
        self.settle(Outcome::Failed)
    }

    /// Reports that the message can never be processed, which dead-letters it at once.
    pub fn reject(self, reason: &str) -> Result<(), Error> {
        self.settle(Outcome::Rejected { reason: Some(reason.into()) })
    }

    /// Requeues a message that was not processed, without marking it as redelivered.
    pub fn release(self) -> Result<(), Error> {
        self.settle(Outcome::Released)
    }

    /// Returns the body, whatever its type.
    pub fn body(&self) -> Body<'_> {
        self.inner.message.body()
    }

    /// Returns the body if it is text.
    pub fn text(&self) -> Option<Cow<'_, str>> {
        match self.body() {
            Body::Text(Cow::Borrowed(text)) => str::from_utf8(text).ok().map(Cow::from),
            Body::Text(Cow::Owned(text)) => String::from_utf8(text).ok().map(Cow::from),
            _ => None,
        }
    }

    /// Returns the body if it is bytes or text.
    pub fn bytes(&self) -> Option<Cow<'_, [u8]>> {
        match self.body() {
            Body::Text(bytes) | Body::Bytes(bytes) | Body::Serialized(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Returns the body's entries in the sender's order, if it is a map. A key that is not a string
    /// is converted to text.
    pub fn map(&self) -> Option<Vec<(String, Value<'_>)>> {
        let Body::Map(entries) = self.body() else { return None };
        Some(entries.into_iter().map(|(key, value)| (key.to_string(), value)).collect())
    }

    /// Returns the property with this name.
    pub fn property(&self, name: &str) -> Option<Value<'_>> {
        let mut found = None;
        self.inner.message.properties(|property| {
            found = (property.name == name).then_some(property.value);
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        found
    }

    /// Returns all properties, in the sender's order.
    pub fn properties(&self) -> Vec<(Cow<'_, str>, Value<'_>)> {
        let mut all = Vec::new();
        self.inner.message.properties(|property| {
            all.push((property.name, property.value));
            ControlFlow::Continue(())
        });
        all
    }

    /// Returns the id that the sender chose, or else the one that the broker assigned.
    pub fn id(&self) -> String {
        let message = &self.inner.message;
        let chosen = message.fields().message_id.map(|id| id.to_string());
        chosen.unwrap_or_else(|| message.metadata().id.to_string())
    }

    /// Returns the destination that the message was sent to, such as `/topic/prices.eur`.
    pub fn destination(&self) -> String {
        self.inner.message.metadata().destination.to_string()
    }

    /// Returns `JMSCorrelationID`.
    pub fn correlation_id(&self) -> Option<String> {
        self.inner.message.fields().correlation_id.map(|id| id.to_string())
    }

    /// Returns the address for replies.
    pub fn reply_to(&self) -> Option<String> {
        let ReplyTo { address, kind } = self.inner.message.fields().reply_to?;
        Some(match kind.filter(|_| Address::is_bare(&address)) {
            Some(kind) => Destination::new(kind, address).to_string(),
            None => address.into(),
        })
    }

    /// Returns `JMSType`, which is AMQP's subject and STOMP's `type`.
    pub fn subject(&self) -> Option<Cow<'_, str>> {
        self.inner.message.fields().subject
    }

    /// Returns the body's media type.
    pub fn content_type(&self) -> Option<Cow<'_, str>> {
        self.inner.message.fields().content_type
    }

    /// Returns `JMSXGroupID`.
    pub fn group(&self) -> Option<Cow<'_, str>> {
        self.inner.message.keys().group
    }

    /// Returns the priority, from 0 to 9.
    pub fn priority(&self) -> u8 {
        self.inner.message.headers().priority
    }

    /// Returns whether the message is persistent.
    pub fn is_persistent(&self) -> bool {
        self.inner.message.headers().persistent
    }

    /// Returns how many times the message may have been delivered before.
    pub fn redeliveries(&self) -> u32 {
        self.inner.redeliveries
    }

    /// Returns why the message was dead-lettered, if it was.
    pub fn dead_letter_reason(&self) -> Option<&str> {
        Some(&self.inner.message.broker_annotations()?.dead_letter.as_ref()?.reason)
    }

    fn settle(self, outcome: Outcome) -> Result<(), Error> {
        self.channel.settle(self.inner.tag, outcome)
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
