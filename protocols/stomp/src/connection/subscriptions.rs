//! A connection's subscriptions, and how an acknowledgement finds its delivery.

use std::ops::Range;
use std::vec::Drain;

use ferrymq_jms::{
    Broker, Condition, ConsumerId, Context, Delivery, DetachReason, Event, MessageId, Outcome,
    Output, Refusal, Subscribe, SubscriptionName, Tag, Timestamp,
};
use foldhash::HashMap;

use super::request::{self, AckMode};
use crate::frame::{Frame, Version};
use crate::message::Recipient;
use crate::values::missing;

pub(super) struct Subscriptions {
    by_consumer: HashMap<ConsumerId, Subscription>,
    by_id: HashMap<Box<str>, ConsumerId>,
    version: Version,
    /// Begins every `ack` header, before `<consumer>.<tag>`. No other connection has the same, so
    /// what a client acknowledges after reconnecting cannot settle some other message.
    ack_prefix: String,
}

/// What a client said of a subscription that the router has no need of.
pub(super) struct Label {
    /// Its `id`, or in STOMP 1.0 perhaps its destination.
    pub(super) id: Box<str>,
    /// As the client spelled it.
    pub(super) destination: Box<str>,
    pub(super) ack_mode: AckMode,
    /// We made it for the client's `reply-to`, and it gives way to one of the client's own.
    pub(super) implicit: bool,
}

pub(super) struct Subscription {
    pub(super) label: Label,
    pub(super) durable: Option<SubscriptionName>,
    recipient: Recipient,
    settle_on_write: bool,
    /// Every tag below this has been written.
    next_tag: Tag,
}

impl Subscriptions {
    pub(super) fn new(version: Version, session: u64, now: Timestamp) -> Self {
        let ack_prefix = format!("{:x}.{session}.", now.millis());
        Self { by_consumer: HashMap::default(), by_id: HashMap::default(), version, ack_prefix }
    }

    pub(super) fn add(
        &mut self,
        broker: &mut dyn Broker,
        request: Subscribe,
        label: Label,
        mut recipient: Recipient,
    ) -> Result<ConsumerId, Refusal> {
        if self.by_id.contains_key(&label.id) {
            let reason = format!("the subscription id {:?} is in use", label.id);
            return Err(Condition::Invalid.because(reason));
        }
        let (durable, settle_on_write) = (request::durable_of(&request), request.settle_on_write);
        let consumer = broker.subscribe(request)?;
        if self.version == Version::V1_2 && label.ack_mode != AckMode::Auto {
            recipient = recipient.with_ack(&format!("{}{}.", self.ack_prefix, consumer.0));
        }
        self.by_id.insert(label.id.clone(), consumer);
        let subscription = Subscription { label, durable, recipient, settle_on_write, next_tag: 0 };
        self.by_consumer.insert(consumer, subscription);
        Ok(consumer)
    }

    pub(super) fn get(&self, id: &str) -> Option<&Subscription> {
        self.by_consumer.get(self.by_id.get(id)?)
    }

    /// Drops a subscription whose consumer the router no longer has.
    pub(super) fn forget(&mut self, consumer: ConsumerId) -> Option<Subscription> {
        let subscription = self.by_consumer.remove(&consumer)?;
        self.by_id.remove(&subscription.label.id);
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
        mut doomed: impl FnMut(&Subscription) -> bool,
    ) {
        for (consumer, gone) in self.by_consumer.extract_if(|_, subscription| doomed(subscription))
        {
            self.by_id.remove(&gone.label.id);
            broker.unsubscribe(consumer, detach_reason);
        }
    }

    pub(super) fn remove_all(&mut self, broker: &mut dyn Broker, detach_reason: DetachReason) {
        self.remove_where(broker, detach_reason, |_| true);
    }

    #[inline]
    pub(super) fn deliver(
        &mut self,
        context: &mut Context<'_>,
        first: Delivery,
        later: &mut Drain<'_, Event>,
    ) {
        let mut subscription = self.by_consumer.get_mut(&first.consumer);
        for delivery in first.with_its_run(later) {
            let Delivery { consumer, tag, .. } = delivery;
            let Some(subscription) = &mut subscription else {
                // It will never be written. Only an outcome in a transaction can be refused.
                let _ = context.broker.settle(consumer, tag..tag + 1, Outcome::Requeued, None);
                continue;
            };
            subscription.recipient.write(context.output, &delivery);
            subscription.next_tag = tag + 1;
            if subscription.settle_on_write {
                context.output.settle_when_written(consumer, tag);
            }
        }
    }

    pub(super) fn end_browsing(&self, output: &mut Output, consumer: ConsumerId) {
        if let Some(Subscription { recipient, label, .. }) = self.by_consumer.get(&consumer) {
            recipient.write_end_of_browsing(output, &label.destination);
        }
    }

    /// The deliveries that an `ACK` or `NACK` covers; `None` if it is stale, which is no fault.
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
            let subscription = self.by_consumer.get(&consumer).filter(|s| tag < s.next_tag)?;
            match subscription.label.ack_mode {
                AckMode::Auto => None,
                AckMode::Client => Some((consumer, 0..tag + 1)),
                AckMode::ClientIndividual => Some((consumer, tag..tag + 1)),
            }
        }))
    }

    fn find(
        &self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
        message: MessageId,
    ) -> Option<(ConsumerId, Tag)> {
        let mut held_by = |consumer| Some((consumer, broker.find_delivery(consumer, message)?));
        match frame.header("subscription") {
            Some(id) => held_by(*self.by_id.get(&*id)?),
            None => self
                .by_consumer
                .iter()
                .filter(|(_, subscription)| subscription.label.ack_mode != AckMode::Auto)
                .find_map(|(consumer, _)| held_by(*consumer)),
        }
    }
}

#[inline]
fn parse_ack(text: &str) -> Option<(ConsumerId, Tag)> {
    let (consumer, tag) = text.split_once('.')?;
    Some((ConsumerId(consumer.parse().ok()?), tag.parse().ok()?))
}
