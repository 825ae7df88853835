//! Tracks a connection's subscriptions, writes their deliveries, and maps each `ACK` or `NACK` to
//! the deliveries that it covers.

use std::ops::Range;
use std::vec::Drain;

use ferrymq_jms::{
    Broker, Condition, ConsumerId, Context, Delivery, DetachReason, Event, MessageId, Outcome,
    Output, Refusal, Subscribe, SubscriptionName, Tag, Timestamp,
};
use foldhash::HashMap;

use super::request::{self, AckMode};
use crate::frame::{Frame, Version};
use crate::message::MessageWriter;
use crate::values::missing;

pub(super) struct Subscriptions {
    by_consumer: HashMap<ConsumerId, Subscription>,
    by_id: HashMap<Box<str>, ConsumerId>,
    version: Version,
    /// The start of every `ack` header, which is followed by `<consumer>.<tag>`. It is unique to
    /// this connection, so an acknowledgement that a client sends after reconnecting cannot settle
    /// a different message.
    ack_prefix: String,
}

/// The details of a subscription that only the STOMP layer needs.
pub(super) struct SubscriptionInfo {
    /// The `id` header. In STOMP 1.0 it defaults to the destination.
    pub(super) id: Box<str>,
    /// The destination, as the client spelled it.
    pub(super) destination: Box<str>,
    pub(super) ack_mode: AckMode,
    /// Whether the broker created the subscription for a `reply-to`. An explicit `SUBSCRIBE` to the
    /// same destination replaces it.
    pub(super) implicit: bool,
}

pub(super) struct Subscription {
    pub(super) info: SubscriptionInfo,
    pub(super) durable: Option<SubscriptionName>,
    writer: MessageWriter,
    settle_on_write: bool,
    /// Every delivery with a lower tag has been written to the output.
    next_tag: Tag,
}

impl Subscriptions {
    pub(super) fn new(version: Version, session_id: u64, now: Timestamp) -> Self {
        let ack_prefix = format!("{:x}.{session_id}.", now.millis());
        Self { by_consumer: HashMap::default(), by_id: HashMap::default(), version, ack_prefix }
    }

    pub(super) fn add(
        &mut self,
        broker: &mut dyn Broker,
        request: Subscribe,
        info: SubscriptionInfo,
        mut writer: MessageWriter,
    ) -> Result<ConsumerId, Refusal> {
        if self.by_id.contains_key(&info.id) {
            let reason = format!("the subscription id {:?} is in use", info.id);
            return Err(Condition::Invalid.because(reason));
        }
        let (durable, settle_on_write) = (request::durable_of(&request), request.settle_on_write);
        let consumer = broker.subscribe(request)?;
        if self.version == Version::V1_2 && info.ack_mode != AckMode::Auto {
            writer = writer.with_ack(&format!("{}{}.", self.ack_prefix, consumer.0));
        }
        self.by_id.insert(info.id.clone(), consumer);
        let subscription = Subscription { info, durable, writer, settle_on_write, next_tag: 0 };
        self.by_consumer.insert(consumer, subscription);
        Ok(consumer)
    }

    pub(super) fn get(&self, id: &str) -> Option<&Subscription> {
        self.by_consumer.get(self.by_id.get(id)?)
    }

    /// Removes a subscription without telling the router, which has already removed its consumer.
    pub(super) fn forget(&mut self, consumer: ConsumerId) -> Option<Subscription> {
        let subscription = self.by_consumer.remove(&consumer)?;
        self.by_id.remove(&subscription.info.id);
        Some(subscription)
    }

    pub(super) fn remove(&mut self, broker: &mut dyn Broker, id: &str) -> Option<Subscription> {
        let consumer = *self.by_id.get(id)?;
        broker.unsubscribe(consumer, DetachReason::Unsure);
        self.forget(consumer)
    }

    pub(super) fn remove_where(
        &mut self,
        broker: &mut dyn Broker,
        detach_reason: DetachReason,
        mut should_remove: impl FnMut(&Subscription) -> bool,
    ) {
        for (consumer, removed) in
            self.by_consumer.extract_if(|_, subscription| should_remove(subscription))
        {
            self.by_id.remove(&removed.info.id);
            broker.unsubscribe(consumer, detach_reason);
        }
    }

    pub(super) fn remove_all(&mut self, broker: &mut dyn Broker, detach_reason: DetachReason) {
        self.remove_where(broker, detach_reason, |_| true);
    }

    /// Writes `first`, and the deliveries for the same consumer that directly follow it in `later`.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        context: &mut Context<'_>,
        first: Delivery,
        later: &mut Drain<'_, Event>,
    ) {
        let mut subscription = self.by_consumer.get_mut(&first.consumer);
        for delivery in first.with_consecutive(later) {
            let Delivery { consumer, tag, .. } = delivery;
            let Some(subscription) = &mut subscription else {
                // The subscription is gone, so the delivery is requeued. That cannot be refused,
                // because it is not part of a transaction.
                let _ = context.broker.settle(consumer, tag..tag + 1, Outcome::Requeued, None);
                continue;
            };
            subscription.writer.write(context.output, &delivery);
            subscription.next_tag = tag + 1;
            if subscription.settle_on_write {
                context.output.settle_when_written(consumer, tag);
            }
        }
    }

    pub(super) fn end_browsing(&self, output: &mut Output, consumer: ConsumerId) {
        if let Some(Subscription { writer, info, .. }) = self.by_consumer.get(&consumer) {
            writer.write_end_of_browsing(output, &info.destination);
        }
    }

    /// Returns the deliveries that an `ACK` or `NACK` covers. Returns `None` for a stale
    /// acknowledgement, which is not an error.
    #[inline]
    pub(super) fn acknowledged(
        &self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
    ) -> Result<Option<(ConsumerId, Range<Tag>)>, Refusal> {
        let id = frame.header("id");
        let found = match id.as_deref().and_then(|id| id.strip_prefix(&self.ack_prefix)) {
            Some(ack) => parse_ack(ack),
            None => {
                let ids = [id, frame.header("message-id")];
                if ids == [None, None] {
                    let wanted = if self.version == Version::V1_2 { "id" } else { "message-id" };
                    return Err(missing(frame, wanted));
                }
                let message = ids.iter().flatten().find_map(|id| MessageId::parse(id));
                message.and_then(|(message, _)| self.find(broker, frame, message))
            }
        };
        Ok(found.and_then(|(consumer, tag)| {
            let subscription = self
                .by_consumer
                .get(&consumer)
                .filter(|subscription| tag < subscription.next_tag)?;
            match subscription.info.ack_mode {
                AckMode::Auto => None,
                AckMode::Client => Some((consumer, 0..tag + 1)),
                AckMode::ClientIndividual => Some((consumer, tag..tag + 1)),
            }
        }))
    }

    /// Finds the unacked delivery of `message`, for an acknowledgement that gives a message id.
    fn find(
        &self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
        message: MessageId,
    ) -> Option<(ConsumerId, Tag)> {
        let mut unacked_on = |consumer| Some((consumer, broker.find_delivery(consumer, message)?));
        match frame.header("subscription") {
            Some(id) => unacked_on(*self.by_id.get(&*id)?),
            None => self
                .by_consumer
                .iter()
                .filter(|(_, subscription)| subscription.info.ack_mode != AckMode::Auto)
                .find_map(|(consumer, _)| unacked_on(*consumer)),
        }
    }
}

#[inline]
fn parse_ack(text: &str) -> Option<(ConsumerId, Tag)> {
    let (consumer, tag) = text.split_once('.')?;
    Some((ConsumerId(consumer.parse().ok()?), tag.parse().ok()?))
}
