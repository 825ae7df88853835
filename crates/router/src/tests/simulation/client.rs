//! A simulated client, which applies each command to both the router and the model.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrymq_jms::{
    BodyType, Broker, ConsumerId, DetachReason, Enlistment, Event, Headers, Outcome, RequestId,
    Tag, TransactionId,
};
use ferrymq_system::clock::Now;

use super::broker::{address, subscribe, subscription_name};
use super::frames;
use super::model::{MessageNumber, Model, ModelQueue, Version};
use crate::{ClientSession, SimulatedBroker};

/// A client that sends to any destination, and is the only consumer of its own queue.
pub(super) struct SimulatedClient {
    pub(super) queue: ModelQueue,
    session: ClientSession,
    consumer: Option<ConsumerId>,
    unacked: BTreeMap<Tag, UnackedDelivery>,
    transaction: Option<Transaction>,
    /// The unconfirmed requests, each with the version that its confirmation guarantees to be
    /// durable.
    unconfirmed: VecDeque<(RequestId, Version)>,
}

struct UnackedDelivery {
    n: MessageNumber,
    was_redelivered: bool,
}

struct Transaction {
    id: TransactionId,
    sends: Vec<MessageNumber>,
    /// The settlements in the transaction. The flag says whether a rollback fails the delivery.
    settlements: Vec<(Tag, UnackedDelivery, Outcome, bool)>,
}

impl SimulatedClient {
    pub(super) fn new(queue: ModelQueue, broker: &SimulatedBroker) -> Self {
        let session =
            ClientSession::new(Arc::clone(&broker.router), crate::Principal::Broker, broker.now);
        let (consumer, unacked, transaction, unconfirmed) = Default::default();
        Self { queue, session, consumer, unacked, transaction, unconfirmed }
    }

    pub(super) fn is_consuming(&self) -> bool {
        self.consumer.is_some()
    }

    pub(super) fn unacked(&self) -> Vec<Tag> {
        self.unacked.keys().copied().collect()
    }

    pub(super) fn uncommitted(&self) -> &[MessageNumber] {
        self.transaction.as_ref().map_or(&[], |transaction| &transaction.sends)
    }

    pub(super) fn set_time(&mut self, now: Now) {
        self.session.begin_turn(now);
    }

    pub(super) fn send(&mut self, n: MessageNumber, in_transaction: bool, model: &mut Model) {
        let sent = &model.sent[n];
        let headers = Headers {
            priority: sent.priority,
            keyed: sent.duplicate_id.is_some(),
            ..Headers::new(BodyType::Text, sent.persistent)
        };
        let incoming = frames::incoming(&sent.encoded, headers);
        let transaction = in_transaction.then(|| {
            self.transaction().sends.push(n);
            self.transaction().id
        });
        self.session.send(&address(sent.to), incoming, transaction);
        let original = if in_transaction { 0 } else { model.send(n, false) };
        self.end_command(original, model);
    }

    pub(super) fn subscribe(&mut self, prefetch: usize, model: &mut Model) {
        self.consumer = Some(subscribe(&mut self.session, self.queue, prefetch));
        model.create(self.queue);
        self.end_command(0, model);
    }

    pub(super) fn delete_durable(&mut self, name: &str, model: &mut Model) {
        self.session.delete_durable(&subscription_name(name)).unwrap();
        model.delete(self.queue);
        self.end_command(0, model);
    }

    /// Settles a delivery. If `fail_on_rollback` is set, the settlement is part of the transaction, and
    /// the value says whether a rollback fails the delivery.
    pub(super) fn settle(
        &mut self,
        tag: Tag,
        outcome: Outcome,
        fail_on_rollback: Option<bool>,
        model: &mut Model,
    ) {
        let unacked = self.unacked.remove(&tag).unwrap();
        let enlistment = fail_on_rollback.map(|fail_on_rollback| Enlistment {
            transaction: self.transaction().id,
            fail_on_rollback,
        });
        let consumer = self.consumer.unwrap();
        self.session.settle(consumer, tag..tag + 1, outcome.clone(), enlistment).unwrap();
        match fail_on_rollback {
            Some(fail_on_rollback) => {
                self.transaction().settlements.push((tag, unacked, outcome, fail_on_rollback))
            }
            None => self.apply_outcome(unacked, &outcome, model),
        }
        self.end_command(0, model);
    }

    pub(super) fn commit(&mut self, model: &mut Model) {
        let Some(Transaction { id, sends, settlements }) = self.transaction.take() else { return };
        self.session.commit(id);
        let originals = sends.into_iter().map(|n| model.send(n, true)).max();
        for (_, unacked, outcome, _) in settlements {
            self.apply_outcome(unacked, &outcome, model);
        }
        self.end_command(originals.unwrap_or(0), model);
    }

    pub(super) fn roll_back(&mut self, model: &mut Model) {
        let Some(Transaction { id, settlements, .. }) = self.transaction.take() else { return };
        self.session.rollback(id).unwrap();
        for (tag, unacked, _, fail_on_rollback) in settlements {
            match fail_on_rollback {
                true => self.apply_outcome(unacked, &Outcome::Failed, model),
                false => _ = self.unacked.insert(tag, unacked),
            }
        }
        self.end_command(0, model);
    }

    /// Closes the client session, and opens a new one.
    pub(super) fn reconnect(
        &mut self,
        detach_reason: DetachReason,
        broker: &SimulatedBroker,
        model: &mut Model,
    ) {
        self.roll_back(model);
        let must_not_fail = detach_reason == DetachReason::Lost && self.queue.dlq().is_none();
        let detach_reason = if must_not_fail { DetachReason::Unsure } else { detach_reason };
        self.session.close(detach_reason, false);
        for (index, unacked) in std::mem::take(&mut self.unacked).into_values().enumerate() {
            match detach_reason {
                DetachReason::Clean => self.apply_outcome(unacked, &Outcome::Released, model),
                DetachReason::Lost if index == 0 => {
                    self.apply_outcome(unacked, &Outcome::Failed, model)
                }
                DetachReason::Lost | DetachReason::Unsure => {
                    model.end_delivery(self.queue, unacked.n, false)
                }
            }
        }
        if self.queue == ModelQueue::NonDurable {
            model.delete(self.queue);
        }
        model.end_command();
        *self = Self::new(self.queue, broker);
    }

    pub(super) fn collect(&mut self, model: &mut Model) {
        let mut events = Vec::new();
        self.session.collect(usize::MAX, &mut events);
        for event in events {
            match event {
                Event::Delivery(delivery) => {
                    let n = model.deliver(self.queue, &delivery);
                    let unacked = UnackedDelivery { n, was_redelivered: delivery.redeliveries > 0 };
                    self.unacked.insert(delivery.tag, unacked);
                }
                Event::Confirmed(request_id) => {
                    while let Some((_, version)) =
                        self.unconfirmed.pop_front_if(|request| request.0 <= request_id)
                    {
                        model.confirm(version);
                    }
                }
                // A stalled non-durable subscriber is dropped if its messages cannot be paged out.
                Event::Cancelled(_, reason)
                    if self.queue == ModelQueue::NonDurable
                        && reason.reason.contains("stalled") =>
                {
                    (self.consumer, self.unacked) = Default::default();
                    self.transaction.iter_mut().for_each(|open| open.settlements.clear());
                    model.delete(self.queue);
                }
                other => panic!("expected a delivery or a confirmation, got {other:?}"),
            }
        }
    }

    fn transaction(&mut self) -> &mut Transaction {
        self.transaction.get_or_insert_with(|| Transaction {
            id: self.session.begin().unwrap(),
            sends: Vec::new(),
            settlements: Vec::new(),
        })
    }

    /// Applies the final outcome of a delivery to the model.
    fn apply_outcome(&self, unacked: UnackedDelivery, outcome: &Outcome, model: &mut Model) {
        model.end_delivery(
            self.queue,
            unacked.n,
            *outcome == Outcome::Released && !unacked.was_redelivered,
        );
        model.settle(self.queue, unacked.n, outcome);
    }

    /// Flushes a command and requests its confirmation. Sends are admitted without back-pressure,
    /// so commands take effect in the order in which they are given.
    fn end_command(&mut self, depends_on: Version, model: &mut Model) {
        let request_id = self.session.barrier();
        self.session.admit_pending_sends();
        self.session.flush();
        self.session.shrink_buffers();
        self.unconfirmed.push_back((request_id, model.end_command().max(depends_on)));
    }
}
