//! From a queue or topic here to the other broker.

use std::collections::VecDeque;
use std::mem::take;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::diagnosis::{Diagnosis, Step};
use super::{Plan, TRAIL};
use crate::{
    Broker, Condition, ConsumerId, Context, Delivery, DetachReason, Flow, MessageId,
    NamedSubscription, Outcome, Refusal, Scope, Subscribe, SubscriptionName, Tag,
};

/// The size of the messages that may be on their way at once.
const WINDOW_BYTES: usize = 8 << 20;

/// The client id under which bridges keep their subscriptions here.
const CLIENT_ID: &str = "ferrymq-bridge";

/// A bridge's consumer, whose deliveries are settled once the other broker has accepted them.
///
/// A refused delivery stays unsettled until the consumer leaves. It then returns to its place in
/// the queue, with no failure counted.
pub struct Outbound {
    plan: Arc<Plan>,
    consumer: Consumer,
    /// Delivered, and not yet sent.
    waiting: VecDeque<Delivery>,
    /// Sent, and not yet answered, in order.
    sent: VecDeque<(Tag, MessageId)>,
    /// Borrowed from the plan's progress for as long as the connection lasts.
    diagnosis: Box<Diagnosis>,
    has_accepted: bool,
    trail: String,
}

struct Consumer {
    id: ConsumerId,
    number: u64,
    /// A probing consumer asks for one message at a time, and so can reach beyond the window.
    is_probing: bool,
    /// Set while it has asked for a message: whether one has come.
    request: Option<bool>,
}

impl Plan {
    /// What the bridge consumes. On a topic that is a durable subscription.
    pub fn subscription(&self) -> Subscribe {
        let flow = Flow::Window { messages: self.window as usize, bytes: WINDOW_BYTES };
        let name = self.name.as_str().into();
        let name = SubscriptionName { scope: Scope::Client(CLIENT_ID.into()), name };
        let is_topic = self.takes_copies() && self.local.targets()[0].subscription.is_none();
        Subscribe {
            selector: self.selector.clone(),
            named: is_topic.then_some(NamedSubscription { name, durable: true, shared: false }),
            ..Subscribe::new(self.local.clone(), flow)
        }
    }

    /// Whether others get the messages at the local end too.
    pub(super) fn takes_copies(&self) -> bool {
        self.local.destination().kind().is_topic()
    }
}

impl Consumer {
    fn new(
        plan: &Plan,
        diagnosis: &mut Diagnosis,
        broker: &mut dyn Broker,
    ) -> Result<Self, Refusal> {
        let (mut request, is_probing) = (plan.subscription(), diagnosis.is_probing());
        if is_probing {
            request.flow = Flow::Credit;
        }
        let id = broker.subscribe(request)?;
        Ok(Self { id, number: diagnosis.next_consumer(), is_probing, request: None })
    }
}

impl Outbound {
    /// Starts consuming, now that the other broker is ready.
    pub fn start(plan: &Arc<Plan>, broker: &mut dyn Broker) -> Result<Self, Refusal> {
        let mut diagnosis = plan.progress.diagnosis();
        let consumer = Consumer::new(plan, &mut diagnosis, broker)?;
        plan.progress.connected.store(true, Relaxed);
        Ok(Self {
            plan: Arc::clone(plan),
            consumer,
            waiting: VecDeque::new(),
            sent: VecDeque::new(),
            diagnosis: Box::new(take(&mut *diagnosis)),
            has_accepted: false,
            trail: String::new(),
        })
    }

    /// Keeps a delivery until [`Self::next`].
    #[inline]
    pub fn hold(&mut self, delivery: Delivery) {
        self.consumer.request = self.consumer.request.map(|_| true);
        self.waiting.push_back(delivery);
    }

    /// Handles [`Event::Drained`](crate::Event::Drained).
    pub fn on_drained(&mut self) {
        if self.consumer.request.take() == Some(false) {
            self.diagnosis.on_source_empty();
        }
    }

    /// The next message, which the caller must now send, and the [`TRAIL`] to give it.
    #[inline]
    pub fn next(&mut self, context: &mut Context<'_>) -> Option<(Delivery, Option<&str>)> {
        loop {
            let delivery = self.waiting.pop_front_if(|_| !self.diagnosis.is_round_over())?;
            let (tag, message) = (delivery.tag, &delivery.message);
            let mut trail = None;
            if self.plan.mark.is_some() {
                message.properties(|property| {
                    trail = (property.name == TRAIL).then_some(property.value);
                    if trail.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                });
            }
            let trail = trail.as_ref().and_then(|it| it.as_str()).unwrap_or_default();
            let outcome = if message.headers().is_expired(context.now) {
                Outcome::Requeued
            } else if self.plan.crossings(trail) > 0 {
                self.plan.progress.looped.fetch_add(1, Relaxed);
                // In a queue it is the only copy, and stays for other consumers.
                let stays = Outcome::Undeliverable { failed: false };
                if self.plan.takes_copies() { Outcome::Accepted } else { stays }
            } else {
                let id = message.metadata().id;
                match if self.consumer.is_probing { self.diagnosis.step(id) } else { Step::Send } {
                    Step::Send => {
                        self.sent.push_back((tag, id));
                        let trail = self.plan.extend(trail, &mut self.trail);
                        return Some((delivery, trail));
                    }
                    Step::Skip => continue,
                    Step::DeadLetter(why) => self.dead_letter(1, &why),
                }
            };
            self.settle(context.broker, tag..tag + 1, outcome);
        }
    }

    /// Comes after the calls of [`Self::next`], and asks the router for more if that is needed.
    ///
    /// # Errors
    /// The bridge is to pause, so the caller leaves once [`Self::is_idle`].
    #[inline]
    pub fn advance(&mut self, broker: &mut dyn Broker) -> Result<(), Refusal> {
        if self.diagnosis.is_round_over() {
            let why = format!("the target refused a message: {}", self.diagnosis.last_refusal());
            return Err(Condition::Gone.because(why));
        }
        let is_ready = self.consumer.request.is_none() && self.waiting.is_empty() && self.is_idle();
        if self.consumer.is_probing && is_ready {
            if self.diagnosis.is_probing() {
                broker.grant(self.consumer.id, 1, true);
                self.consumer.request = Some(false);
            } else {
                broker.unsubscribe(self.consumer.id, DetachReason::Clean);
                self.consumer = Consumer::new(&self.plan, &mut self.diagnosis, broker)?;
            }
        }
        Ok(())
    }

    /// The other broker has accepted these messages.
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
        self.plan.progress.moved.fetch_add(count, Relaxed);
    }

    /// The other broker has not accepted these messages. Whose fault that is remains to be seen.
    pub fn on_refused(&mut self, tags: Range<Tag>, why: &str) {
        for (tag, id) in self.sent.drain(self.positions(&tags)) {
            let order = (self.consumer.number, tag);
            self.diagnosis.on_refused(id, order, why, self.plan.window as usize);
            if !self.consumer.is_probing {
                self.diagnosis.end_round();
            }
        }
    }

    /// Dead-letters messages whose own fault the protocol has shown, such as their size.
    pub fn reject(&mut self, broker: &mut dyn Broker, tags: Range<Tag>, why: &str) {
        let count = self.sent.drain(self.positions(&tags)).len();
        self.settle(broker, tags, self.dead_letter(count as u64, why));
    }

    /// The other broker has ended the connection or the link, and may have named a message.
    pub fn on_ended(&mut self, named: Option<Tag>, why: &str) {
        let only = match self.sent.front() {
            Some((tag, _)) if self.sent.len() == 1 && !self.has_accepted => Some(*tag),
            Some((tag, _)) if self.consumer.is_probing => Some(*tag),
            _ => None,
        };
        match named.or(only) {
            Some(tag) => {
                // Those before it that have no answer will be sent first.
                self.diagnosis.probe(self.positions(&(0..tag + 1)).len());
                self.on_refused(tag..tag + 1, why);
            }
            // A target that takes some messages and confirms none would get them for ever.
            None if !self.has_accepted => self.diagnosis.probe(self.sent.len()),
            None => {}
        }
    }

    /// Whether all that was sent has its answer.
    pub fn is_idle(&self) -> bool {
        self.sent.is_empty()
    }

    /// Gives back all that the other broker has not accepted. What is unanswered may have arrived.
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

    /// Where in [`Self::sent`] those of `tags` are that await an answer.
    #[inline]
    fn positions(&self, tags: &Range<Tag>) -> Range<usize> {
        let position = |tag| self.sent.partition_point(|(sent, _)| *sent < tag);
        match self.sent.front() {
            Some((first, _)) if *tags == (*first..first + 1) => 0..1,
            _ => position(tags.start)..position(tags.end),
        }
    }

    /// Counts dead letters, and returns their outcome.
    fn dead_letter(&self, count: u64, why: &str) -> Outcome {
        self.plan.progress.dead_lettered.fetch_add(count, Relaxed);
        let reason = format!("the target of the bridge {:?} refused it: {why}", self.plan.name);
        Outcome::Rejected { reason: Some(reason.into()) }
    }

    #[inline]
    fn settle(&self, broker: &mut dyn Broker, tags: Range<Tag>, outcome: Outcome) {
        // Only an enlistment can be refused.
        let _ = broker.settle(self.consumer.id, tags, outcome, None);
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        // Without `stop`, the socket has broken. RabbitMQ refuses a large STOMP frame in that way.
        self.on_ended(None, "it closed the connection without an answer");
        *self.plan.progress.diagnosis() = take(&mut *self.diagnosis);
    }
}
