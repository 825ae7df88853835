//! Tracks a connection's subscriptions, writes their deliveries, and maps each `ACK` or `NACK` to
//! the deliveries that it covers.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::Range;
use std::vec::Drain;

use ferrymq_jms::heap::{self, CountedMap, HeapSize};
use ferrymq_jms::{
    Broker, Condition, ConsumerId, Context, Delivery, DetachReason, Event, MessageId, Outcome,
    Output, Refusal, Subscribe, SubscriptionName, Tag, Timestamp,
};

use super::request::{self, AckMode};
use crate::frame::{Frame, Version};
use crate::message::MessageWriter;
use crate::values::missing;

pub(super) struct Subscriptions {
    by_consumer: CountedMap<ConsumerId, Box<Subscription>>,
    by_id: CountedMap<Box<str>, ConsumerId>,
    /// The hash of each [`Group`], paired with the id of each consumer in it.
    by_group: BTreeSet<(u64, u64)>,
    version: Version,
    /// The start of every `ack` header, which is followed by `<consumer>.<tag>`. It is unique to
    /// this connection, so an acknowledgement that a client sends after reconnecting cannot settle
    /// a different message.
    ack_prefix: String,
}

/// The details of a subscription that only the STOMP layer needs.
pub(super) struct SubscriptionInfo {
    /// The `id` header, which defaults to the destination.
    pub(super) id: Box<str>,
    /// Whether the client gave an `id`.
    pub(super) has_id: bool,
    /// The destination, as the client spelled it.
    pub(super) destination: Box<str>,
    pub(super) ack_mode: AckMode,
    /// Whether the broker created the subscription for a `reply-to`. An explicit `SUBSCRIBE` to the
    /// same destination replaces it.
    pub(super) implicit: bool,
    /// Whether the client gave a durable subscription's name for a queue, where it has no effect.
    pub(super) has_unused_name: bool,
}

pub(super) struct Subscription {
    pub(super) info: SubscriptionInfo,
    pub(super) durable: Option<SubscriptionName>,
    writer: MessageWriter,
    settle_on_write: bool,
    /// Every delivery with a lower tag has been written to the output.
    next_tag: Tag,
}

/// The subscriptions that one `UNSUBSCRIBE` can remove without giving their ids.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Group<'a> {
    /// The consumers of a durable subscription.
    Durable(&'a SubscriptionName),
    /// The subscriptions to a destination as the client spelled it. From STOMP 1.1 on, only those
    /// without an `id` are in this group.
    Destination(&'a str),
}

impl Subscription {
    fn groups(&self, version: Version) -> impl Iterator<Item = Group<'_>> {
        let destination = (version == Version::V1_0 || !self.info.has_id)
            .then_some(Group::Destination(&self.info.destination));
        self.durable.iter().map(Group::Durable).chain(destination)
    }
}

impl HeapSize for Subscription {
    fn heap_size(&self) -> usize {
        self.info.id.heap_size()
            + self.info.destination.heap_size()
            + self.durable.heap_size()
            + self.writer.heap_size()
    }
}

impl HeapSize for Subscriptions {
    fn heap_size(&self) -> usize {
        self.by_consumer.heap_size()
            + self.by_id.heap_size()
            + heap::btree::<(u64, u64)>(self.by_group.len())
    }
}

impl Subscriptions {
    pub(super) fn new(version: Version, session_id: u64, now: Timestamp) -> Self {
        let ack_prefix = format!("{:x}.{session_id}.", now.millis());
        let (by_consumer, by_id, by_group) = Default::default();
        Self { by_consumer, by_id, by_group, version, ack_prefix }
    }

    pub(super) fn add(
        &mut self,
        broker: &mut dyn Broker,
        request: Subscribe,
        mut info: SubscriptionInfo,
        mut writer: MessageWriter,
    ) -> Result<ConsumerId, Refusal> {
        let is_id_in_use = self.by_id.contains_key(&info.id);
        if is_id_in_use && info.has_id {
            let reason = format!("the subscription id {:?} is in use", info.id);
            return Err(Condition::Invalid.because(reason));
        }
        let (durable, settle_on_write) = (request::durable_of(&request), request.settle_on_write);
        let consumer = broker.subscribe(request)?;
        if is_id_in_use {
            // No header can contain a NUL, so this id is unique.
            info.id = format!("\0{}", consumer.0).into();
        }
        if self.version == Version::V1_2 && info.ack_mode != AckMode::Auto {
            writer = writer.with_ack(&format!("{}{}.", self.ack_prefix, consumer.0));
        }
        self.by_id.insert(info.id.clone(), consumer);
        let subscription = Subscription { info, durable, writer, settle_on_write, next_tag: 0 };
        for group in subscription.groups(self.version) {
            self.by_group.insert((self.by_id.hasher().hash_one(group), consumer.0));
        }
        self.by_consumer.insert(consumer, Box::new(subscription));
        Ok(consumer)
    }

    pub(super) fn get(&self, id: &str) -> Option<&Subscription> {
        Some(self.by_consumer.get(self.by_id.get(id)?)?)
    }

    /// Removes a subscription without telling the router, which has already removed its consumer.
    pub(super) fn forget(&mut self, consumer: ConsumerId) -> Option<Subscription> {
        let subscription = self.by_consumer.remove(&consumer)?;
        self.by_id.remove(&subscription.info.id);
        for group in subscription.groups(self.version) {
            self.by_group.remove(&(self.by_id.hasher().hash_one(group), consumer.0));
        }
        Some(*subscription)
    }

    pub(super) fn remove(&mut self, broker: &mut dyn Broker, id: &str) -> Option<Subscription> {
        let consumer = *self.by_id.get(id)?;
        broker.unsubscribe(consumer, DetachReason::Unsure);
        self.forget(consumer)
    }

    /// Removes every subscription in `group`, and returns whether there was one.
    pub(super) fn remove_group(&mut self, broker: &mut dyn Broker, group: Group<'_>) -> bool {
        let mut has_removed = false;
        let hash = self.by_id.hasher().hash_one(group);
        let candidates = self.by_group.range((hash, 0)..=(hash, u64::MAX));
        for consumer in candidates.map(|(_, id)| ConsumerId(*id)).collect::<Vec<_>>() {
            if self.by_consumer[&consumer].groups(self.version).any(|other| other == group) {
                broker.unsubscribe(consumer, DetachReason::Unsure);
                has_removed |= self.forget(consumer).is_some();
            }
        }
        has_removed
    }

    pub(super) fn remove_all(&mut self, broker: &mut dyn Broker, detach_reason: DetachReason) {
        (self.by_id, self.by_group) = Default::default();
        for (consumer, _) in std::mem::take(&mut self.by_consumer).into_entries() {
            broker.unsubscribe(consumer, detach_reason);
        }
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
        if let Some(Subscription { writer, info, .. }) =
            self.by_consumer.get(&consumer).map(Box::as_ref)
        {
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
