//! The clients that use expiry, message groups and last values. They have queues of their own, and
//! share the journal, the memory and the crashes with the rest of the simulation.

mod model;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ferrymq_jms::{
    BodyType, Broker, ConsumerId, DetachReason, Event, Headers, Outcome, RequestId, Tag, Timestamp,
};
use ferrymq_system::clock::Now;

pub(super) use self::model::RulesModel;
use self::model::{CLOSING_GROUP, Promise, Sent};
use super::broker::{STALL_ROUNDS, address, subscribe};
use super::frames;
use super::model::{MessageNumber, ModelQueue};
use crate::{ClientSession, PolicyRule, Principal, SimulatedBroker};

const EXPIRING: &str = "rules.expiring";
const GROUPS: &str = "rules.groups";
const VALUES: &str = "rules.values";
const EXPIRY_QUEUE: &str = "expired";

/// The queue that each client consumes from.
const CONSUMERS: [&str; 6] = [VALUES, EXPIRING, EXPIRY_QUEUE, GROUPS, GROUPS, GROUPS];

/// The index in [`CONSUMERS`] of the only consumer of last values.
const VALUES_CONSUMER: usize = 0;

pub(super) struct RulesWorkload<'a> {
    pub(super) model: &'a mut RulesModel,
    clients: [Client; CONSUMERS.len()],
    rng: Rng,
}

struct Client {
    session: ClientSession,
    consumer: Option<ConsumerId>,
    /// This is zero while the client has no consumer.
    prefetch: usize,
    unacked: BTreeMap<Tag, MessageNumber>,
    unconfirmed: VecDeque<(RequestId, Promise)>,
}

/// Returns the policies of these queues. No message fails often enough to be dead-lettered. A last
/// value is retried at once, because the model cannot tell when a delayed one rejoins the backlog.
pub(super) fn policy_rules() -> [PolicyRule; 2] {
    let all = format!(
        "queues = 'rules.>'\nexpiry_queue = '{EXPIRY_QUEUE}'\nmax_failures = 1000\n\
         max_retry_delay = '400ms'"
    );
    let values = format!("queues = '{VALUES}'\nretry_delay = '0s'");
    [all, values].map(|rule| toml::from_str(&rule).unwrap())
}

/// Consumes what a broker that has just started has in these queues, and returns the numbers.
pub(super) fn consume_recovered(
    broker: &mut SimulatedBroker,
    model: &RulesModel,
) -> Vec<MessageNumber> {
    let queues = [VALUES, EXPIRING, GROUPS, EXPIRY_QUEUE];
    let (mut session, mut found) = (Client::new(broker).session, Vec::new());
    let consumers = BTreeMap::from(
        queues.map(|name| (subscribe(&mut session, ModelQueue::Queue(name), usize::MAX), name)),
    );
    let is_empty = |broker: &SimulatedBroker, name| {
        broker.router.queues.get(address(name).destination()).unwrap().lock().depth() == 0
    };
    for round in 0.. {
        session.flush();
        if queues.iter().all(|name| is_empty(broker, name)) {
            break;
        }
        assert!(round < 10 * STALL_ROUNDS, "some recovered messages were never delivered");
        broker.round();
        session.begin_turn(broker.now);
        let mut events = Vec::new();
        session.collect(usize::MAX, &mut events);
        for event in events {
            let Event::Delivery(delivery) = event else {
                panic!("expected a delivery, got {event:?}")
            };
            found.push(model.identify(consumers[&delivery.consumer], &delivery, broker.now.wall));
            let tags = delivery.tag..delivery.tag + 1;
            session.settle(delivery.consumer, tags, Outcome::Accepted, None).unwrap();
        }
    }
    found
}

impl Client {
    fn new(broker: &SimulatedBroker) -> Self {
        let session = ClientSession::new(Arc::clone(&broker.router), Principal::Broker, broker.now);
        let (consumer, prefetch, unacked, unconfirmed) = Default::default();
        Self { session, consumer, prefetch, unacked, unconfirmed }
    }

    /// Flushes a command, and requests its confirmation.
    fn end_command(&mut self, promise: Promise) {
        self.unconfirmed.push_back((self.session.barrier(), promise));
        self.session.admit_pending_sends();
        self.session.flush();
        self.session.shrink_buffers();
    }
}

impl<'a> RulesWorkload<'a> {
    pub(super) fn new(broker: &SimulatedBroker, model: &'a mut RulesModel, rng: Rng) -> Self {
        Self { model, clients: CONSUMERS.map(|_| Client::new(broker)), rng }
    }

    /// Makes a random client give a command.
    pub(super) fn run_command(&mut self, broker: &SimulatedBroker) {
        let index = self.rng.usize(..CONSUMERS.len());
        self.clients[index].session.begin_turn(broker.now);
        match self.rng.u8(..20) {
            ..8 => self.send(index, broker.now.wall),
            8..19 => self.consume(index, broker.now),
            19.. => self.reconnect(index, broker),
        }
    }

    /// Makes every client collect its events from the broker.
    pub(super) fn collect(&mut self, now: Now) {
        (0..CONSUMERS.len()).for_each(|index| self.collect_for(index, now));
    }

    /// Empties a random queue, which shows that the running broker has lost no message. For the
    /// expiry queue, it shows that messages expire even if nobody consumes from their own queue.
    pub(super) fn drain(&mut self, broker: &mut SimulatedBroker) {
        let index = self.rng.usize(..CONSUMERS.len());
        let (queue, mut idle_rounds) = (CONSUMERS[index], 0);
        self.subscribe(index, broker.now);
        while let awaited @ [_, ..] = &*self.model.awaited(queue, broker.now.wall)
            && !broker.has_failed()
        {
            assert!(idle_rounds < STALL_ROUNDS, "{queue} has stalled or lost {awaited:?}");
            broker.round();
            self.collect(broker.now);
            idle_rounds += 1;
            for index in (0..CONSUMERS.len()).filter(|index| CONSUMERS[*index] == queue) {
                while let Some((&tag, _)) = self.clients[index].unacked.first_key_value() {
                    self.settle(index, tag, Outcome::Accepted);
                    idle_rounds = 0;
                }
            }
        }
    }

    /// Sends one message, or several in a transaction.
    fn send(&mut self, index: usize, now: Timestamp) {
        let queue = self.rng.choice([EXPIRING, GROUPS, GROUPS, VALUES, VALUES]).unwrap();
        let count = if self.rng.u8(..4) == 0 { self.rng.u8(2..7) } else { 1 };
        let session = &mut self.clients[index].session;
        let transaction = (count > 1).then(|| session.begin().unwrap());
        let (mut promise, mut is_journaled) = (Promise::default(), false);
        for _ in 0..count {
            let (n, sent) = self.model.send(|n| random_message(n, queue, now, &mut self.rng));
            let headers = Headers {
                keyed: queue != EXPIRING,
                expires: sent.expires,
                ..Headers::new(BodyType::Text, sent.persistent)
            };
            session.send(&address(queue), frames::incoming(&sent.encoded, headers), transaction);
            promise.sent.push(n);
            is_journaled |= sent.persistent;
        }
        if let Some(transaction) = transaction {
            session.commit(transaction);
        }
        promise.removed = self.model.replace_older_values(self.may_have_assigned_values());
        if is_journaled {
            // The journal is a single sequence, so all earlier removals are durable with this send.
            promise.removed = self.model.removed();
        }
        self.clients[index].end_command(promise);
    }

    fn subscribe(&mut self, index: usize, now: Now) {
        let (client, queue) = (&mut self.clients[index], ModelQueue::Queue(CONSUMERS[index]));
        if client.consumer.is_none() {
            client.session.begin_turn(now);
            client.prefetch = self.rng.usize(1..5);
            client.consumer = Some(subscribe(&mut client.session, queue, client.prefetch));
            client.end_command(Promise::default());
        }
    }

    fn consume(&mut self, index: usize, now: Now) {
        self.subscribe(index, now);
        self.collect_for(index, now);
        for tag in self.clients[index].unacked.keys().copied().collect::<Vec<_>>() {
            let outcome = match self.rng.u8(..10) {
                ..3 => continue,
                3 => Outcome::Released,
                4..6 if CONSUMERS[index] != EXPIRY_QUEUE => Outcome::Failed,
                _ => Outcome::Accepted,
            };
            self.settle(index, tag, outcome);
        }
    }

    fn settle(&mut self, index: usize, tag: Tag, outcome: Outcome) {
        let (may_have_assigned, client) =
            (self.may_have_assigned_values(), &mut self.clients[index]);
        let n = client.unacked.remove(&tag).unwrap();
        let removed = if outcome == Outcome::Accepted {
            self.model.accept(n);
            vec![n]
        } else {
            self.model.requeue(n);
            self.model.replace_older_values(may_have_assigned)
        };
        client.session.settle(client.consumer.unwrap(), tag..tag + 1, outcome, None).unwrap();
        client.end_command(Promise { sent: Vec::new(), removed });
    }

    fn reconnect(&mut self, index: usize, broker: &SimulatedBroker) {
        let reasons = [DetachReason::Clean, DetachReason::Unsure, DetachReason::Lost];
        self.clients[index].session.close(self.rng.choice(reasons).unwrap(), false);
        self.clients[index] = Client::new(broker);
        self.model.detach(index);
        self.model.replace_older_values(self.may_have_assigned_values());
    }

    fn collect_for(&mut self, index: usize, now: Now) {
        let (client, mut events) = (&mut self.clients[index], Vec::new());
        client.session.begin_turn(now);
        client.session.collect(usize::MAX, &mut events);
        for event in events {
            match event {
                Event::Delivery(delivery) => {
                    let n = self.model.deliver(index, &delivery, now.wall);
                    client.unacked.insert(delivery.tag, n);
                }
                Event::Confirmed(request_id) => {
                    while let Some((_, promise)) =
                        client.unconfirmed.pop_front_if(|request| request.0 <= request_id)
                    {
                        self.model.confirm(promise);
                    }
                }
                other => panic!("expected a delivery or a confirmation, got {other:?}"),
            }
        }
        self.model.replace_older_values(self.may_have_assigned_values());
    }

    /// Returns whether dispatch may have assigned last values that their consumer has not collected.
    /// Such messages have left the backlog, so no newer value replaces them.
    fn may_have_assigned_values(&self) -> bool {
        let client = &self.clients[VALUES_CONSUMER];
        client.unacked.len() < client.prefetch
    }
}

fn random_message(n: MessageNumber, queue: &'static str, now: Timestamp, rng: &mut Rng) -> Sent {
    let may_expire = queue == EXPIRING || queue == GROUPS && rng.u8(..4) == 0;
    let expires = may_expire.then(|| now + Duration::from_millis(rng.u64(1..1500)));
    let group = (queue == GROUPS).then(|| rng.u8(..4));
    let last_value_key = (queue == VALUES).then(|| rng.u8(..3));
    let headers = match (group, last_value_key) {
        (Some(group @ CLOSING_GROUP), _) if rng.bool() => {
            format!("JMSXGroupID:{group}\nJMSXGroupSeq:-1\n")
        }
        (Some(group), _) => format!("JMSXGroupID:{group}\n"),
        (_, Some(key)) => format!("_AMQ_LVQ_NAME:{key}\n"),
        (None, None) => String::new(),
    };
    let encoded = frames::encode(n, &headers, frames::body_size(rng));
    Sent { queue, encoded, persistent: rng.u8(..5) > 0, expires, group, last_value_key }
}
