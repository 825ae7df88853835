//! Links on which the client receives. The router's deliveries are sent as the link's credit and
//! the client's session window allow.

use std::collections::VecDeque;
use std::vec::Drain;

use ferrymq_jms::heap::{Buffer, CountedMap, HeapSize};
use ferrymq_jms::{
    self as jms, Access, ConsumerId, Context, Delivery, DetachReason, Subscribe, SubscriptionName,
    Tag,
};

use crate::codec::{Error, Outcome, condition};
use crate::message::Renderer;
use crate::transport::{LinkId, SendOptions, Transport};

/// One consumer, with the deliveries that it has not yet sent in full.
#[derive(Debug)]
pub(super) struct Consumer {
    pub(super) id: ConsumerId,
    /// The durable subscription that is deleted when the client closes the link.
    pub(super) durable: Option<Box<SubscriptionName>>,
    /// The outcome of a delivery that the client settles without giving one.
    pub(super) default_outcome: Option<Box<Outcome>>,
    pub(super) presettled: bool,
    /// The link's max-message-size.
    pub(super) max_size: u64,
    /// The tag and size of a delivery that exceeds `max_size`, which closes the link.
    oversized: Option<(Tag, usize)>,
    browsing: bool,
    /// Deliveries that wait for credit or for the client's session window.
    buffered: VecDeque<Delivery>,
    /// The delivery during which the window closed.
    partial_transfer: Option<Tag>,
    /// Whether the link is in [`Consumers::stalled`].
    stalled: bool,
}

/// The buffer of deliveries is counted by [`Consumers`].
impl HeapSize for Consumer {
    fn heap_size(&self) -> usize {
        self.durable.heap_size() + self.default_outcome.heap_size()
    }
}

impl Consumer {
    pub(super) fn new(id: ConsumerId, request: &Subscribe) -> Self {
        let durable = request.named.as_ref().filter(|named| named.durable);
        Self {
            id,
            durable: durable.map(|named| named.name.clone().into()),
            default_outcome: None,
            presettled: request.settle_on_write,
            max_size: u64::MAX,
            oversized: None,
            browsing: request.access == Access::Browse,
            buffered: VecDeque::new(),
            partial_transfer: None,
            stalled: false,
        }
    }

    /// Unsubscribes. Deliveries that were not sent in full are requeued, and not marked
    /// redelivered.
    fn unsubscribe(&mut self, context: &mut Context<'_>, detach_reason: DetachReason) {
        if let Some(tag) = self.partial_transfer.take() {
            self.requeue(context, tag);
        }
        self.requeue_beyond(context, 0);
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
        let options = SendOptions { tag, settled: self.presettled, transaction: None };
        let sent = renderer.render(&message, redeliveries, context.now, |payload| {
            match payload.head.len() + payload.tail.len() {
                size if size as u64 > self.max_size => Err(size),
                _ => Ok(transport.send_message(link, options, (&message, payload), context.output)),
            }
        });
        match sent {
            Ok(true) => self.on_sent(context, tag),
            Ok(false) => self.partial_transfer = Some(tag),
            Err(size) => self.oversized = Some((tag, size)),
        }
    }

    #[inline]
    fn on_sent(&self, context: &mut Context<'_>, tag: Tag) {
        if self.presettled && !self.browsing {
            context.output.settle_when_written(self.id, tag);
        }
    }

    /// Does the work of [`Consumers::send_buffered`]. Returns whether the link has just stalled.
    fn send_buffered(
        &mut self,
        context: &mut Context<'_>,
        (transport, link): (&mut Transport, LinkId),
        renderer: &mut Renderer,
        paused: bool,
    ) -> Result<bool, Error> {
        if let Some(tag) = self.partial_transfer.take_if(|_| !transport.is_sending(link)) {
            self.on_sent(context, tag);
        }
        while self.oversized.is_none()
            && let Some(delivery) = self.buffered.pop_front_if(|_| transport.can_send(link))
        {
            if delivery.message.headers().is_expired(context.now) {
                self.requeue(context, delivery.tag);
            } else {
                self.send(context, (transport, link), renderer, delivery);
            }
        }
        if let Some((tag, size)) = self.oversized {
            // This counts as a failure, so the message is eventually dead-lettered and stops
            // blocking the consumer.
            let _ = context.broker.settle(self.id, tag..tag + 1, jms::Outcome::Failed, None);
            let limit = self.max_size;
            let description =
                format!("a message of {size} bytes passes the max-message-size of {limit}");
            let error = Error::new(condition::MESSAGE_SIZE_EXCEEDED, description);
            return Err(error);
        }
        let credit = transport.credit(link);
        // A browser keeps its buffered deliveries. It would never get a requeued message again, and
        // they are copies, which withhold nothing from other consumers.
        if !self.browsing {
            self.requeue_beyond(context, credit as usize);
        }
        if !self.has_unsent() && !paused {
            context.broker.grant(self.id, credit, transport.is_draining(link));
            return Ok(false);
        }
        context.broker.grant(self.id, 0, false);
        if credit == 0 && self.partial_transfer.is_none() {
            transport.finish_drain(link, context.output);
            return Ok(false);
        }
        Ok(!std::mem::replace(&mut self.stalled, true))
    }

    #[inline]
    fn withholds_messages(&self) -> bool {
        !self.buffered.is_empty() || self.partial_transfer.is_some()
    }

    #[inline]
    fn has_unsent(&self) -> bool {
        self.withholds_messages() || self.oversized.is_some()
    }

    /// Requeues the buffered deliveries, except for the first `kept`.
    fn requeue_beyond(&mut self, context: &mut Context<'_>, kept: usize) {
        while self.buffered.len() > kept
            && let Some(delivery) = self.buffered.pop_back()
        {
            self.requeue(context, delivery.tag);
        }
    }

    fn requeue(&self, context: &mut Context<'_>, tag: Tag) {
        // The router can refuse only a transactional settlement.
        let _ = context.broker.settle(self.id, tag..tag + 1, jms::Outcome::Requeued, None);
    }
}

/// All the consumers of a connection.
#[derive(Debug, Default)]
pub(super) struct Consumers {
    by_link: CountedMap<LinkId, Box<Consumer>>,
    links: CountedMap<ConsumerId, LinkId>,
    /// The links that wait for a session window to reopen, or for pending outcomes to be stored. It
    /// may also list links that have since been removed.
    stalled: Vec<LinkId>,
    /// The number of consumers that hold a message which the client does not let them send.
    withholding: usize,
    /// The memory of those consumers' buffers of deliveries. The others have no buffer.
    buffer_bytes: usize,
    pub(super) renderer: Renderer,
}

impl HeapSize for Consumers {
    #[inline]
    fn heap_size(&self) -> usize {
        self.by_link.heap_size()
            + self.links.heap_size()
            + self.stalled.buffer_size()
            + self.buffer_bytes
            + self.renderer.heap_size()
    }
}

impl Consumers {
    #[inline]
    pub(super) fn get(&self, link: LinkId) -> Option<&Consumer> {
        Some(self.by_link.get(&link)?)
    }

    pub(super) fn link_of(&self, id: ConsumerId) -> Option<LinkId> {
        self.links.get(&id).copied()
    }

    pub(super) fn links(&self) -> Vec<LinkId> {
        self.links.values().copied().collect()
    }

    pub(super) fn insert(&mut self, link: LinkId, consumer: Consumer) {
        self.links.insert(consumer.id, link);
        self.by_link.insert(link, Box::new(consumer));
    }

    /// Removes a link's consumer, and unsubscribes it from the router.
    pub(super) fn remove(&mut self, context: &mut Context<'_>, link: LinkId, reason: DetachReason) {
        self.change(link, |consumer, _| consumer.unsubscribe(context, reason));
        let Some(consumer) = self.by_link.remove(&link) else { return };
        self.links.remove(&consumer.id);
        // Waiting until half of the list is stale makes a removal take amortized constant time.
        if self.stalled.len() > 2 * self.by_link.len() {
            self.stalled.retain(|stalled| self.by_link.contains_key(stalled));
            self.stalled.trim();
        }
    }

    /// Empties the list of stalled links. The caller must call [`Self::send_buffered`] for each
    /// of them.
    pub(super) fn take_stalled(&mut self) -> Vec<LinkId> {
        for link in &self.stalled {
            if let Some(consumer) = self.by_link.get_mut(link) {
                consumer.stalled = false;
            }
        }
        std::mem::take(&mut self.stalled)
    }

    /// Sends `first`, and the deliveries for the same consumer that follow it in `later`. If some
    /// could not be sent, this returns their link, for which the caller must call
    /// [`Self::send_buffered`].
    #[inline]
    pub(super) fn deliver(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        first: Delivery,
        later: &mut Drain<'_, jms::Event>,
    ) -> Option<LinkId> {
        let link = *self.links.get(&first.consumer)?;
        self.change(link, |consumer, renderer| {
            for delivery in first.with_consecutive(later) {
                if consumer.has_unsent() || !transport.can_send(link) {
                    consumer.buffered.push_back(delivery);
                } else {
                    consumer.send(context, (transport, link), renderer, delivery);
                }
            }
            (consumer.has_unsent() && !consumer.stalled).then_some(link)
        })?
    }

    /// Sends as many of a link's buffered deliveries as it can, and passes the remaining credit to
    /// the router. While `paused`, the router gets no credit. After an error, the caller must close
    /// the link.
    pub(super) fn send_buffered(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        link: LinkId,
        paused: bool,
    ) -> Result<(), Error> {
        if !transport.is_attached(link) {
            return Ok(());
        }
        let stalls = self.change(link, |consumer, renderer| {
            consumer.send_buffered(context, (transport, link), renderer, paused)
        });
        if stalls.transpose()? == Some(true) {
            self.stalled.push(link);
        }
        Ok(())
    }

    /// Returns whether any consumer has a message that waits for credit or for a session window.
    pub(super) fn withholds_messages(&self) -> bool {
        self.withholding > 0
    }

    /// Changes a link's consumer, and updates the totals over all consumers.
    #[inline(always)]
    fn change<T>(
        &mut self,
        link: LinkId,
        change: impl FnOnce(&mut Consumer, &mut Renderer) -> T,
    ) -> Option<T> {
        let consumer = self.by_link.get_mut(&link)?;
        if consumer.withholds_messages() {
            self.withholding -= 1;
            self.buffer_bytes -= consumer.buffered.buffer_size();
        }
        let result = change(consumer, &mut self.renderer);
        if consumer.withholds_messages() {
            self.withholding += 1;
            self.buffer_bytes += consumer.buffered.buffer_size();
        } else if consumer.buffered.capacity() > 0 {
            consumer.buffered = VecDeque::new();
        }
        Some(result)
    }

    /// Returns whether a link has a consumer that has sent all of its deliveries.
    pub(super) fn has_sent_all(&self, link: LinkId) -> bool {
        self.get(link).is_some_and(|consumer| !consumer.has_unsent())
    }
}
