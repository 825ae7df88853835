//! The outbound direction of a bridge, which moves messages from a local queue or topic to the
//! remote broker.

use std::collections::VecDeque;
use std::mem::take;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::diagnosis::{Diagnosis, Step};
use super::{BridgeSpec, VIA_PROPERTY};
use crate::heap::{Buffer, HeapSize};
use crate::{
    Broker, Condition, ConsumerId, Context, Delivery, DetachReason, Flow, MessageId,
    NamedSubscription, Outcome, Refusal, Scope, Subscribe, SubscriptionName, Tag,
};

/// The total size of the messages that may be in flight at once.
const WINDOW_BYTES: usize = 8 << 20;

/// The client id that owns the local durable subscriptions of bridges.
const CLIENT_ID: &str = "ferrymq-bridge";

/// Consumes from the local source, and settles each delivery once the remote broker has accepted
/// it.
///
/// A refused delivery stays unsettled until the consumer is removed. It is then requeued in its
/// original position, and no failure is counted.
pub struct Outbound {
    spec: Arc<BridgeSpec>,
    consumer: Consumer,
    /// The deliveries that have not been sent to the remote broker yet.
    waiting: VecDeque<Delivery>,
    /// The deliveries that were sent and await the remote broker's answer, in tag order.
    sent: VecDeque<(Tag, MessageId)>,
    /// Taken from [`BridgeStats`](super::Progress) while the connection lasts, and put back on drop.
    diagnosis: Box<Diagnosis>,
    has_accepted: bool,
    via: String,
}

/// The bridge's consumer on the local source.
struct Consumer {
    id: ConsumerId,
    number: u64,
    /// A probing consumer asks for one message at a time, so it can reach messages beyond the
    /// bridge's window.
    is_probing: bool,
    /// `Some` while the consumer has asked for one message. The flag says whether it has arrived.
    request: Option<bool>,
}

impl BridgeSpec {
    /// Returns the request for the bridge's local consumer. On a topic, it names a durable
    /// subscription.
    pub fn subscription(&self) -> Subscribe {
        let flow = Flow::Prefetch { messages: self.window as usize, bytes: WINDOW_BYTES };
        let name = self.name.as_str().into();
        let name = SubscriptionName { scope: Scope::Client(CLIENT_ID.into()), name };
        let is_topic = self.is_local_topic() && self.local.targets()[0].subscription.is_none();
        Subscribe {
            selector: self.selector.clone(),
            named: is_topic.then_some(NamedSubscription { name, durable: true, shared: false }),
            ..Subscribe::new(self.local.clone(), flow)
        }
    }

    /// Returns whether the local end is a topic, whose other subscribers get their own copy of each
    /// message.
    pub(super) fn is_local_topic(&self) -> bool {
        self.local.destination().kind().is_topic()
    }
}

impl Consumer {
    fn new(
        spec: &BridgeSpec,
        diagnosis: &mut Diagnosis,
        broker: &mut dyn Broker,
    ) -> Result<Self, Refusal> {
        let (mut request, is_probing) = (spec.subscription(), diagnosis.is_probing());
        if is_probing {
            request.flow = Flow::Credit;
        }
        let id = broker.subscribe(request)?;
        Ok(Self { id, number: diagnosis.next_consumer(), is_probing, request: None })
    }
}

impl Outbound {
    /// Starts consuming from the local source. The protocol calls this once the remote broker is
    /// ready.
    pub fn start(spec: &Arc<BridgeSpec>, broker: &mut dyn Broker) -> Result<Self, Refusal> {
        let mut diagnosis = spec.progress.diagnosis();
        let consumer = Consumer::new(spec, &mut diagnosis, broker)?;
        spec.progress.connected.store(true, Relaxed);
        Ok(Self {
            spec: Arc::clone(spec),
            consumer,
            waiting: VecDeque::new(),
            sent: VecDeque::new(),
            diagnosis: Box::new(take(&mut *diagnosis)),
            has_accepted: false,
            via: String::new(),
        })
    }

    /// Queues a delivery from the router until [`Self::next`] returns it.
    #[inline]
    pub fn enqueue(&mut self, delivery: Delivery) {
        self.consumer.request = self.consumer.request.map(|_| true);
        self.waiting.push_back(delivery);
    }

    /// Handles [`Event::Drained`](crate::Event::Drained).
    pub fn on_drained(&mut self) {
        if self.consumer.request.take() == Some(false) {
            self.diagnosis.on_source_empty();
        }
    }

    /// Returns the next delivery, which the caller must now send, and the value for its [`VIA_PROPERTY`]
    /// property. Messages that have expired, would loop or are at fault are settled here and not
    /// returned.
    #[inline]
    pub fn next(&mut self, context: &mut Context<'_>) -> Option<(Delivery, Option<&str>)> {
        loop {
            let delivery = self.waiting.pop_front_if(|_| !self.diagnosis.is_round_over())?;
            let (tag, message) = (delivery.tag, &delivery.message);
            let mut via = None;
            if self.spec.hop_id.is_some() {
                message.properties(|property| {
                    via = (property.name == VIA_PROPERTY).then_some(property.value);
                    if via.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                });
            }
            let via = via.as_ref().and_then(|value| value.as_str()).unwrap_or_default();
            let outcome = if message.headers().is_expired(context.now) {
                Outcome::Requeued
            } else if self.spec.count_crossings(via) > 0 {
                self.spec.progress.looped.fetch_add(1, Relaxed);
                // A queue holds the only copy of the message, so it is left for other consumers.
                let undeliverable = Outcome::Undeliverable { failed: false };
                if self.spec.is_local_topic() { Outcome::Accepted } else { undeliverable }
            } else {
                let id = message.metadata().id;
                match if self.consumer.is_probing { self.diagnosis.step(id) } else { Step::Send } {
                    Step::Send => {
                        self.sent.push_back((tag, id));
                        let via = self.spec.append_hop(via, &mut self.via);
                        return Some((delivery, via));
                    }
                    Step::Skip => continue,
                    Step::DeadLetter(reason) => self.dead_letter(1, &reason),
                }
            };
            self.settle(context.broker, tag..tag + 1, outcome);
        }
    }

    /// Asks the router for the next message while probing, and resumes normal consumption when
    /// probing ends. Call this after [`Self::next`] has returned `None`.
    ///
    /// # Errors
    /// The bridge must pause. The caller disconnects once [`Self::is_idle`] is true.
    #[inline]
    pub fn advance(&mut self, broker: &mut dyn Broker) -> Result<(), Refusal> {
        if self.diagnosis.is_round_over() {
            let reason = format!("the target refused a message: {}", self.diagnosis.last_refusal());
            return Err(Condition::Gone.because(reason));
        }
        self.waiting.trim();
        self.sent.trim();
        let is_ready = self.consumer.request.is_none() && self.waiting.is_empty() && self.is_idle();
        if self.consumer.is_probing && is_ready {
            if self.diagnosis.is_probing() {
                broker.grant(self.consumer.id, 1, true);
                self.consumer.request = Some(false);
            } else {
                broker.unsubscribe(self.consumer.id, DetachReason::Clean);
                self.consumer = Consumer::new(&self.spec, &mut self.diagnosis, broker)?;
            }
        }
        Ok(())
    }

    /// Settles the deliveries that the remote broker has accepted.
    #[inline]
    pub fn confirm(&mut self, broker: &mut dyn Broker, tags: Range<Tag>) {
        let mut answered = self.sent.drain(self.positions(&tags));
        let count = answered.len() as u64;
        let Some((tag, id)) = answered.next_back() else { return };
        drop(answered);
        match self.consumer.is_probing {
            true => self.diagnosis.on_probe_accepted(id, (self.consumer.number, tag)),
            false => self.diagnosis.on_accepted((self.consumer.number, tag)),
        }
        self.has_accepted = true;
        self.settle(broker, tags, Outcome::Accepted);
        self.spec.progress.moved.fetch_add(count, Relaxed);
    }

    /// Records that the remote broker refused these deliveries. Probing then decides whether the
    /// messages or the target are at fault.
    pub fn on_refused(&mut self, tags: Range<Tag>, reason: &str) {
        for (tag, id) in self.sent.drain(self.positions(&tags)) {
            let order = (self.consumer.number, tag);
            self.diagnosis.on_refused(id, order, reason, self.spec.window as usize);
            if !self.consumer.is_probing {
                self.diagnosis.end_round();
            }
        }
    }

    /// Dead-letters deliveries that the protocol knows to be at fault, for example because they are
    /// too large.
    pub fn reject(&mut self, broker: &mut dyn Broker, tags: Range<Tag>, reason: &str) {
        let count = self.sent.drain(self.positions(&tags)).len();
        self.settle(broker, tags, self.dead_letter(count as u64, reason));
    }

    /// Records that the remote broker closed the connection or the link. `named` is the delivery
    /// that its error referred to, if any.
    pub fn on_remote_closed(&mut self, named: Option<Tag>, reason: &str) {
        let only = match self.sent.front() {
            Some((tag, _)) if self.sent.len() == 1 && !self.has_accepted => Some(*tag),
            Some((tag, _)) if self.consumer.is_probing => Some(*tag),
            _ => None,
        };
        match named.or(only) {
            Some(tag) => {
                // The unanswered messages before it will be sent again first, so probing must cover
                // them.
                self.diagnosis.probe(self.positions(&(0..tag + 1)).len());
                self.on_refused(tag..tag + 1, reason);
            }
            // Without probing, a target that stores some messages and closes before it confirms any
            // would be sent the same messages for ever.
            None if !self.has_accepted => self.diagnosis.probe(self.sent.len()),
            None => {}
        }
    }

    /// Returns whether any delivery has not been sent to the remote broker yet.
    pub fn has_unsent(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Returns whether the remote broker has answered every message that was sent.
    pub fn is_idle(&self) -> bool {
        self.sent.is_empty()
    }

    /// Removes the consumer, and requeues every delivery that the remote broker has not accepted. A
    /// message that is still unanswered may have arrived, so it is marked as redelivered.
    pub fn stop(mut self, broker: &mut dyn Broker) {
        if self.is_idle() {
            return broker.unsubscribe(self.consumer.id, DetachReason::Clean);
        }
        for Delivery { tag, .. } in &self.waiting {
            self.settle(broker, *tag..tag + 1, Outcome::Requeued);
        }
        broker.unsubscribe(self.consumer.id, DetachReason::Unsure);
        self.sent.clear();
    }

    /// Returns the indexes in `self.sent` of the deliveries among `tags` that await an answer.
    #[inline]
    fn positions(&self, tags: &Range<Tag>) -> Range<usize> {
        let position = |tag| self.sent.partition_point(|(sent, _)| *sent < tag);
        match self.sent.front() {
            Some((first, _)) if *tags == (*first..first + 1) => 0..1,
            _ => position(tags.start)..position(tags.end),
        }
    }

    /// Adds `count` to the bridge's dead-letter counter, and returns the outcome that dead-letters
    /// those messages.
    fn dead_letter(&self, count: u64, reason: &str) -> Outcome {
        self.spec.progress.dead_lettered.fetch_add(count, Relaxed);
        let reason = format!("the target of the bridge {:?} refused it: {reason}", self.spec.name);
        Outcome::Rejected { reason: Some(reason.into()) }
    }

    #[inline]
    fn settle(&self, broker: &mut dyn Broker, tags: Range<Tag>, outcome: Outcome) {
        // A settlement can only be refused if it is part of a transaction.
        let _ = broker.settle(self.consumer.id, tags, outcome, None);
    }
}

impl HeapSize for Outbound {
    fn heap_size(&self) -> usize {
        let queues = self.waiting.buffer_size() + self.sent.buffer_size();
        queues + self.diagnosis.heap_size() + self.via.heap_size()
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        // If `stop` was not called, the socket has broken. That is how RabbitMQ refuses a large
        // STOMP frame, so it may count as a refusal.
        self.on_remote_closed(None, "it closed the connection without an answer");
        *self.spec.progress.diagnosis() = take(&mut *self.diagnosis);
    }
}
