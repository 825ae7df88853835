//! Links on which the peer receives.

use std::collections::VecDeque;
use std::vec::Drain;

use ferrymq_jms::{
    self as jms, Access, Condition, ConsumerId, Context, Delivery, DetachReason, Message, Refusal,
    Subscribe, SubscriptionName, Tag,
};
use foldhash::HashMap;

use super::Connection;
use super::attach::{Endpoint, Purpose};
use super::reply::Reply;
use crate::codec::{DeliveryState, Error, Outcome, condition};
use crate::message::Renderer;
use crate::transport::{LinkId, Sending, Sent, Transport};

/// How much of a consumer's reason for a rejection is kept with the dead letter.
const MAX_REASON_SIZE: usize = 1024;

#[derive(Debug)]
pub(super) struct Consumer {
    pub(super) id: ConsumerId,
    /// The subscription that closing the link deletes.
    pub(super) durable: Option<SubscriptionName>,
    /// What settling with no outcome means.
    pub(super) default_outcome: Option<Outcome>,
    pub(super) presettled: bool,
    /// The largest message that the peer takes.
    pub(super) max_size: u64,
    /// A delivery that is larger, with its size. It ends the link.
    oversized: Option<(Tag, usize)>,
    browsing: bool,
    /// Deliveries that found the session's window shut.
    backlog: VecDeque<Delivery>,
    /// The delivery during which it shut. Its message is kept so that its memory still counts.
    half_sent: Option<(Tag, Message)>,
    /// Whether it is in the connection's list of the stalled.
    pub(super) stalled: bool,
}

impl Consumer {
    pub(super) fn new(id: ConsumerId, request: &Subscribe) -> Self {
        let durable = request.named.as_ref().filter(|named| named.durable);
        Self {
            id,
            durable: durable.map(|named| named.name.clone()),
            default_outcome: None,
            presettled: request.settle_on_write,
            max_size: u64::MAX,
            oversized: None,
            browsing: request.access == Access::Browse,
            backlog: VecDeque::new(),
            half_sent: None,
            stalled: false,
        }
    }

    /// Leaves the router. What the peer never got in full goes back unmarked.
    pub(super) fn leave(&mut self, context: &mut Context<'_>, detach_reason: DetachReason) {
        if let Some((tag, _)) = self.half_sent.take() {
            self.release(context, tag);
        }
        self.release_beyond(context, 0);
        context.broker.unsubscribe(self.id, detach_reason);
    }

    #[inline(always)]
    fn send(
        &mut self,
        context: &mut Context<'_>,
        (transport, link): (&mut Transport, LinkId),
        renderer: &mut Renderer,
        Delivery { tag, redeliveries, message, .. }: Delivery,
    ) {
        let sending = Sending { tag, settled: self.presettled, transaction: None };
        let sent = renderer.render(&message, redeliveries, context.now, |payload| {
            match payload.head.len() + payload.tail.len() {
                size if size as u64 > self.max_size => Err(size),
                _ => Ok(transport.send(link, sending, payload, context.output)),
            }
        });
        match sent {
            Ok(true) => self.on_sent(context, tag, &message),
            Ok(false) => self.half_sent = Some((tag, message)),
            Err(size) => self.oversized = Some((tag, size)),
        }
    }

    #[inline]
    fn on_sent(&self, context: &mut Context<'_>, tag: Tag, message: &Message) {
        context.output.keep(message);
        if self.presettled && !self.browsing {
            context.output.settle_when_written(self.id, tag);
        }
    }

    #[inline]
    fn is_behind(&self) -> bool {
        !self.backlog.is_empty() || self.half_sent.is_some() || self.oversized.is_some()
    }

    fn release_beyond(&mut self, context: &mut Context<'_>, kept: usize) {
        while self.backlog.len() > kept
            && let Some(delivery) = self.backlog.pop_back()
        {
            self.release(context, delivery.tag);
        }
    }

    fn release(&self, context: &mut Context<'_>, tag: Tag) {
        // Only an enlistment can be refused.
        let _ = context.broker.settle(self.id, tag..tag + 1, jms::Outcome::Requeued, None);
    }
}

#[inline]
pub(super) fn consumer_on(
    endpoints: &mut HashMap<LinkId, Endpoint>,
    link: LinkId,
) -> Option<&mut Consumer> {
    match &mut endpoints.get_mut(&link)?.purpose {
        Purpose::Consumer(consumer) => Some(consumer),
        _ => None,
    }
}

impl Connection {
    #[inline]
    pub(super) fn on_deliveries(
        &mut self,
        context: &mut Context<'_>,
        first: Delivery,
        later: &mut Drain<'_, jms::Event>,
    ) {
        let Some(&link) = self.consumers.get(&first.consumer) else { return };
        let Some(consumer) = consumer_on(&mut self.endpoints, link) else { return };
        for delivery in first.with_its_run(later) {
            if consumer.is_behind() || !self.transport.can_send(link) {
                consumer.backlog.push_back(delivery);
            } else {
                consumer.send(context, (&mut self.transport, link), &mut self.renderer, delivery);
            }
        }
        if consumer.is_behind() && !consumer.stalled {
            self.pump(context, link);
        }
    }

    /// Sends what a consumer's credit and window allow, and tells the router what they still do.
    pub(super) fn pump(&mut self, context: &mut Context<'_>, link: LinkId) {
        let Some(consumer) = consumer_on(&mut self.endpoints, link) else { return };
        let transport = &mut self.transport;
        if !transport.is_attached(link) {
            return;
        }
        if let Some((tag, message)) = consumer.half_sent.take_if(|_| !transport.is_sending(link)) {
            consumer.on_sent(context, tag, &message);
        }
        while consumer.oversized.is_none()
            && let Some(delivery) = consumer.backlog.pop_front_if(|_| transport.can_send(link))
        {
            if delivery.message.headers().is_expired(context.now) {
                consumer.release(context, delivery.tag);
            } else {
                consumer.send(context, (transport, link), &mut self.renderer, delivery);
            }
        }
        if let Some((tag, size)) = consumer.oversized {
            // As a failure, so that in the end it is dead-lettered and out of the consumer's way.
            let _ = context.broker.settle(consumer.id, tag..tag + 1, jms::Outcome::Failed, None);
            let limit = consumer.max_size;
            let fault = format!("a message of {size} bytes passes the max-message-size of {limit}");
            let error = Error::new(condition::MESSAGE_SIZE_EXCEEDED, fault);
            return self.fail_link(context, link, error);
        }
        let credit = transport.credit(link);
        // A browser would never see again what it gave back, and holds up nobody.
        if !consumer.browsing {
            consumer.release_beyond(context, credit as usize);
        }
        if !consumer.is_behind() && !self.pending_outcomes.is_full() {
            return context.broker.grant(consumer.id, credit, transport.is_draining(link));
        }
        context.broker.grant(consumer.id, 0, false);
        if credit == 0 && consumer.half_sent.is_none() {
            transport.finish_drain(link, context.output);
        } else if !std::mem::replace(&mut consumer.stalled, true) {
            self.stalled.push(link);
        }
    }

    pub(super) fn on_writable(&mut self, context: &mut Context<'_>) {
        for link in std::mem::take(&mut self.stalled) {
            if let Some(consumer) = consumer_on(&mut self.endpoints, link) {
                consumer.stalled = false;
                self.pump(context, link);
            }
        }
    }

    pub(super) fn on_drained(&mut self, context: &mut Context<'_>, consumer: ConsumerId) {
        let Some(&link) = self.consumers.get(&consumer) else { return };
        if consumer_on(&mut self.endpoints, link).is_some_and(|consumer| !consumer.is_behind()) {
            self.transport.finish_drain(link, context.output);
        }
        // If this answered an older drain, the router and the link now disagree on the credit.
        self.pump(context, link);
    }

    pub(super) fn on_cancelled(&mut self, context: &mut Context<'_>, id: ConsumerId, why: Refusal) {
        let Some(&link) = self.consumers.get(&id) else { return };
        let error = match why.condition {
            Condition::Gone => Error::new(condition::RESOURCE_DELETED, why.reason),
            _ => why.into(),
        };
        self.fail_link(context, link, error);
    }

    #[inline]
    pub(super) fn on_disposition(
        &mut self,
        context: &mut Context<'_>,
        sent: Sent,
        state: Option<DeliveryState>,
        settled: bool,
    ) {
        let link = sent.link;
        let consumer = consumer_on(&mut self.endpoints, link);
        let id = consumer.as_ref().map(|consumer| consumer.id);
        let (transaction, outcome) = match state {
            Some(DeliveryState::Outcome(outcome)) => (None, Some(outcome)),
            Some(DeliveryState::Transactional(id, outcome)) => (Some(id), outcome),
            Some(DeliveryState::Received(..)) | None => (None, None),
        };
        let outcome = match outcome {
            Some(outcome) => outcome,
            None if settled => consumer
                .and_then(|consumer| consumer.default_outcome.clone())
                .unwrap_or(Outcome::Released),
            None => return,
        };
        let done = match (transaction, id) {
            (Some(transaction), _) => {
                self.enlist(context, transaction, (id, sent), outcome, settled)
            }
            (None, Some(id)) if settled => {
                context.broker.settle(id, sent.tags, meaning(&outcome), None)
            }
            (None, Some(id)) => self.settle_second(context, id, &sent, &outcome),
            (None, None) => Ok(()),
        };
        // A link that has gone cannot be told, and its commit reports the same refusal.
        if let (Err(refusal), Some(_)) = (done, id) {
            self.fail_link(context, link, refusal.into());
        }
    }

    /// Applies an outcome that the consumer has not settled, and settles it once it is on disk.
    fn settle_second(
        &mut self,
        context: &mut Context<'_>,
        consumer: ConsumerId,
        sent: &Sent,
        outcome: &Outcome,
    ) -> Result<(), Refusal> {
        for run in self.pending_outcomes.compare(sent, None).new {
            context.broker.settle(consumer, run.tags.clone(), meaning(outcome), None)?;
            self.pending_outcomes.insert(&run, None);
            self.reply(context, true, Reply::Settle(Box::new((run, outcome.clone()))));
        }
        if self.pending_outcomes.is_full() {
            self.pump(context, sent.link);
        }
        Ok(())
    }

    /// Settles deliveries whose outcome is now on disk, and resumes consumers that waited for that.
    pub(super) fn conclude_outcome(
        &mut self,
        context: &mut Context<'_>,
        sent: &Sent,
        outcome: Outcome,
    ) {
        let was_full = self.pending_outcomes.is_full();
        self.pending_outcomes.remove(sent);
        self.transport.settle_sent(sent, &outcome.into(), context.output);
        if was_full && !self.pending_outcomes.is_full() {
            self.on_writable(context);
        }
    }
}

/// What an outcome asks of the router.
#[inline]
pub(super) fn meaning(outcome: &Outcome) -> jms::Outcome {
    match *outcome {
        Outcome::Accepted => jms::Outcome::Accepted,
        Outcome::Modified { undeliverable_here: true, delivery_failed: failed } => {
            jms::Outcome::Undeliverable { failed }
        }
        Outcome::Modified { delivery_failed: true, .. } => jms::Outcome::Failed,
        Outcome::Modified { .. } | Outcome::Released | Outcome::Declared(_) => {
            jms::Outcome::Released
        }
        Outcome::Rejected(ref error) => {
            let reason = error.as_ref().map(|error| {
                let text = error.to_string();
                text[..text.floor_char_boundary(MAX_REASON_SIZE)].into()
            });
            jms::Outcome::Rejected { reason }
        }
    }
}
