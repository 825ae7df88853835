//! A connection, which gives each command to both the router and the model.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrymq_jms::{
    BodyType, Broker, ConsumerId, DetachReason, Enlistment, Event, Headers, IncomingMessage,
    Outcome, RequestId, Tag, TransactionId,
};

use super::machine::{address, subscribe, subscription_name};
use super::model::{Model, Number, Place, Version};
use crate::ClientSession;
use crate::SimulatedBroker;
use ferrymq_system::clock::Now;

/// It sends anywhere, and is the only one to consume from its place.
pub(super) struct Session {
    pub(super) place: Place,
    client: ClientSession,
    consumer: Option<ConsumerId>,
    held: BTreeMap<Tag, Held>,
    transaction: Option<Transaction>,
    /// Each ticket with the version that its confirmation vouches for.
    awaited: VecDeque<(RequestId, Version)>,
}

struct Held {
    n: Number,
    was_marked: bool,
}

struct Transaction {
    id: TransactionId,
    sends: Vec<Number>,
    /// Each with whether the consumer has forgotten it.
    settlements: Vec<(Tag, Held, Outcome, bool)>,
}

impl Session {
    pub(super) fn new(place: Place, machine: &SimulatedBroker) -> Self {
        let client =
            ClientSession::new(Arc::clone(&machine.router), crate::Principal::Broker, machine.now);
        let (consumer, held, transaction, awaited) = Default::default();
        Self { place, client, consumer, held, transaction, awaited }
    }

    pub(super) fn is_consuming(&self) -> bool {
        self.consumer.is_some()
    }

    pub(super) fn held(&self) -> Vec<Tag> {
        self.held.keys().copied().collect()
    }

    pub(super) fn uncommitted(&self) -> &[Number] {
        self.transaction.as_ref().map_or(&[], |transaction| &transaction.sends)
    }

    pub(super) fn set_time(&mut self, now: Now) {
        self.client.begin_turn(now, 0);
    }

    pub(super) fn send(&mut self, n: Number, in_transaction: bool, model: &mut Model) {
        let (sent, format) = (&model.sent[n], ferrymq_stomp::FORMATS[0]);
        let headers = Headers {
            priority: sent.priority,
            keyed: sent.duplicate_id.is_some(),
            ..Headers::new(BodyType::Text, sent.persistent)
        };
        let (encoded, layout) = (sent.encoded.clone(), format.layout(&sent.encoded).unwrap());
        let incoming =
            IncomingMessage { format, encoded, layout, headers, broker_annotations: None };
        let transaction = in_transaction.then(|| {
            self.transaction().sends.push(n);
            self.transaction().id
        });
        self.client.send(&address(sent.to), incoming, transaction);
        let original = if in_transaction { 0 } else { model.send(n, false) };
        self.end_command(original, model);
    }

    pub(super) fn subscribe(&mut self, prefetch: usize, model: &mut Model) {
        self.consumer = Some(subscribe(&mut self.client, self.place, prefetch));
        model.create(self.place);
        self.end_command(0, model);
    }

    pub(super) fn delete_durable(&mut self, name: &str, model: &mut Model) {
        self.client.delete_durable(&subscription_name(name)).unwrap();
        model.delete(self.place);
        self.end_command(0, model);
    }

    /// Within the transaction, if told whether the consumer has `forgotten` the delivery.
    pub(super) fn settle(
        &mut self,
        tag: Tag,
        outcome: Outcome,
        forgotten: Option<bool>,
        model: &mut Model,
    ) {
        let held = self.held.remove(&tag).unwrap();
        let enlistment =
            forgotten.map(|forgotten| Enlistment { transaction: self.transaction().id, forgotten });
        let consumer = self.consumer.unwrap();
        self.client.settle(consumer, tag..tag + 1, outcome.clone(), enlistment).unwrap();
        match forgotten {
            Some(forgotten) => self.transaction().settlements.push((tag, held, outcome, forgotten)),
            None => self.conclude(held, &outcome, model),
        }
        self.end_command(0, model);
    }

    pub(super) fn commit(&mut self, model: &mut Model) {
        let Some(Transaction { id, sends, settlements }) = self.transaction.take() else { return };
        self.client.commit(id);
        let originals = sends.into_iter().map(|n| model.send(n, true)).max();
        for (_, held, outcome, _) in settlements {
            self.conclude(held, &outcome, model);
        }
        self.end_command(originals.unwrap_or(0), model);
    }

    pub(super) fn roll_back(&mut self, model: &mut Model) {
        let Some(Transaction { id, settlements, .. }) = self.transaction.take() else { return };
        self.client.rollback(id).unwrap();
        for (tag, held, _, forgotten) in settlements {
            match forgotten {
                true => self.conclude(held, &Outcome::Failed, model),
                false => _ = self.held.insert(tag, held),
            }
        }
        self.end_command(0, model);
    }

    /// Closes the connection, and opens another.
    pub(super) fn reconnect(
        &mut self,
        detach_reason: DetachReason,
        machine: &SimulatedBroker,
        model: &mut Model,
    ) {
        self.roll_back(model);
        let is_blameless =
            detach_reason == DetachReason::Lost && self.place.dead_letters().is_none();
        let detach_reason = if is_blameless { DetachReason::Unsure } else { detach_reason };
        self.client.close(detach_reason, false);
        for (index, held) in std::mem::take(&mut self.held).into_values().enumerate() {
            match detach_reason {
                DetachReason::Clean => self.conclude(held, &Outcome::Released, model),
                DetachReason::Lost if index == 0 => self.conclude(held, &Outcome::Failed, model),
                DetachReason::Lost | DetachReason::Unsure => {
                    model.take_back(self.place, held.n, false)
                }
            }
        }
        if self.place == Place::NonDurable {
            model.delete(self.place);
        }
        model.end_command();
        *self = Self::new(self.place, machine);
    }

    pub(super) fn collect(&mut self, model: &mut Model) {
        let mut events = Vec::new();
        self.client.collect(usize::MAX, &mut events);
        for event in events {
            match event {
                Event::Delivery(delivery) => {
                    let n = model.deliver(self.place, &delivery);
                    let held = Held { n, was_marked: delivery.redeliveries > 0 };
                    self.held.insert(delivery.tag, held);
                }
                Event::Confirmed(request_id) => {
                    while let Some((_, version)) =
                        self.awaited.pop_front_if(|it| it.0 <= request_id)
                    {
                        model.confirm(version);
                    }
                }
                other => panic!("{other:?}"),
            }
        }
    }

    fn transaction(&mut self) -> &mut Transaction {
        self.transaction.get_or_insert_with(|| Transaction {
            id: self.client.begin().unwrap(),
            sends: Vec::new(),
            settlements: Vec::new(),
        })
    }

    fn conclude(&self, held: Held, outcome: &Outcome, model: &mut Model) {
        model.take_back(self.place, held.n, *outcome == Outcome::Released && !held.was_marked);
        model.settle(self.place, held.n, outcome);
    }

    /// Sends never wait for room, so commands take effect in the order in which they are given.
    fn end_command(&mut self, depends_on: Version, model: &mut Model) {
        let request_id = self.client.barrier();
        self.client.admit_pending_sends();
        self.client.flush();
        self.awaited.push_back((request_id, model.end_command().max(depends_on)));
    }
}
