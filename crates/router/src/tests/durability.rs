//! Checks what must wait for a journal sync and what must fail, by stepping the journal manually.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{
    Broker, Condition, ConsumerId, Delivery, DetachReason, Event, Flow, Limits, Outcome, Subscribe,
    Timestamp, TransactionId,
};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;

use crate::effects::Effects;
use crate::{ClientSession, Log, NodeSettings, Settings, SimulatedBroker};

/// A broker with a simulated disk and clock, and one client.
struct Fixture {
    broker: SimulatedBroker,
    client: ClientSession,
}

impl Fixture {
    fn start(node: Option<NodeSettings>) -> Self {
        let settings =
            Settings { node, ..Settings::for_tests(ferrymq_jms::Formats(&ferrymq_stomp::FORMATS)) };
        let now = Now::simulated(Timestamp::MIN + Duration::from_secs(1 << 30));
        let broker = SimulatedBroker::boot(&SimulatedDisk::new(0), settings, now).unwrap();
        Self {
            client: ClientSession::new(Arc::clone(&broker.router), crate::Principal::Broker, now),
            broker,
        }
    }

    fn send(&mut self, to: &str, headers: &str, transaction: Option<TransactionId>) {
        let frame = format!("SEND\n{headers}\nbody\0").into();
        let incoming = ferrymq_stomp::read_send(frame, &Limits::default(), self.broker.now.wall);
        let address = self.client.resolve(to, None).unwrap();
        self.client.send(&address, incoming.unwrap(), transaction);
        self.client.flush();
    }

    fn subscribe(&mut self, to: &str) -> ConsumerId {
        let flow = Flow::Prefetch { messages: 100, bytes: usize::MAX };
        let address = self.client.resolve(to, None).unwrap();
        self.client.subscribe(Subscribe::new(address, flow)).unwrap()
    }

    fn events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.client.flush();
        self.client.collect(usize::MAX, &mut events);
        events
    }

    fn deliveries(&mut self) -> Vec<Delivery> {
        let delivery =
            |event| if let Event::Delivery(delivery) = event { Some(delivery) } else { None };
        self.events().into_iter().filter_map(delivery).collect()
    }

    fn sync(&mut self) {
        self.client.flush();
        self.broker.try_step(Log::Journal).unwrap();
    }

    fn wait(&mut self, millis: u64) {
        self.broker.wait(millis);
        self.client.begin_turn(self.broker.now);
    }

    /// Syncs the journal, expects exactly one delivery, and settles it.
    fn settle_next(&mut self, outcome: Outcome) -> Delivery {
        self.sync();
        let [delivery] = self.deliveries().try_into().unwrap();
        self.client
            .settle(delivery.consumer, delivery.tag..delivery.tag + 1, outcome, None)
            .unwrap();
        delivery
    }
}

#[test]
fn a_dead_letter_is_delivered_only_once_its_move_is_durable() {
    let mut fixture = Fixture::start(None);
    let (_, dlq) = (fixture.subscribe("q"), fixture.subscribe("DLQ.q"));
    // This makes the DLQ's redelivery mark durable, so that the mark delays no later delivery.
    fixture.send("DLQ.q", "", None);
    fixture.settle_next(Outcome::Accepted);
    fixture.send("q", "", None);
    fixture.settle_next(Outcome::Rejected { reason: None });
    assert!(fixture.deliveries().is_empty());
    assert_eq!(fixture.settle_next(Outcome::Accepted).consumer, dlq);
}

#[test]
fn a_persistent_message_is_delivered_only_once_its_duplicate_id_is_durable() {
    let mut fixture = Fixture::start(None);
    fixture.subscribe("q");
    fixture.send("q", "", None);
    fixture.settle_next(Outcome::Accepted);
    for headers in ["", "persistent:false\n_AMQ_DUPL_ID:a\n"] {
        fixture.send("q", headers, None);
        assert_eq!(fixture.deliveries().len(), 1, "{headers}");
    }
    fixture.send("q", "_AMQ_DUPL_ID:b\n", None);
    assert!(fixture.deliveries().is_empty());
    fixture.settle_next(Outcome::Accepted);
}

#[test]
fn a_delayed_message_is_delivered_only_once_the_end_of_its_delay_is_durable() {
    let mut fixture = Fixture::start(None);
    fixture.subscribe("q");
    fixture.send("q", "x-delay:300\n", None);
    fixture.send("q", "", None);
    fixture.settle_next(Outcome::Accepted);
    fixture.wait(300);
    assert!(fixture.deliveries().is_empty());
    assert!(fixture.settle_next(Outcome::Accepted).message.headers().deliver_at.is_some());
}

#[test]
fn a_message_that_keeps_being_released_waits_as_a_retry_does_and_never_fails() {
    let mut fixture = Fixture::start(None);
    fixture.subscribe("q");
    fixture.send("q", "JMSXGroupID:g\n", None);
    fixture.settle_next(Outcome::Released);
    for delay in (0..12).map(|doublings| (100 << doublings).min(30_000)) {
        assert_eq!(fixture.settle_next(Outcome::Released).redeliveries, 0);
        fixture.sync();
        fixture.wait(delay - 1);
        assert!(fixture.deliveries().is_empty());
        fixture.wait(1);
    }
    fixture.settle_next(Outcome::Accepted);
}

#[test]
fn consumers_that_release_their_prefetch_as_they_close_delay_nothing() {
    let mut fixture = Fixture::start(None);
    fixture.send("q", "", None);
    for _ in 0..5 {
        let consumer = fixture.subscribe("q");
        fixture.settle_next(Outcome::Released);
        fixture.client.unsubscribe(consumer, DetachReason::Clean);
    }
}

#[test]
fn a_commit_fails_if_its_message_can_no_longer_be_routed() {
    let (name, expected) = ("a".parse().unwrap(), vec!["b".parse().unwrap()]);
    let mut fixture = Fixture::start(Some(NodeSettings { name, expected, host: None, port: 1 }));
    fixture.subscribe("local");
    let transaction = fixture.client.begin().unwrap();
    ["local", "q@b"].iter().for_each(|to| fixture.send(to, "", Some(transaction)));
    let router = &fixture.broker.router;
    router
        .network
        .forget_node(&mut router.change(&mut Effects::new(fixture.broker.now)), "b")
        .unwrap();
    let commit = fixture.client.commit(transaction);
    fixture.sync();
    let events = fixture.events();
    let is_rollback = |event: &Event| {
        matches!(event, Event::Refused(request_id, refusal)
            if (*request_id, refusal.condition) == (commit, Condition::RolledBack)
                && refusal.reason.contains("no node named \"b\""))
    };
    assert!(events.iter().any(is_rollback), "{events:?}");
    assert!(!events.iter().any(|event| matches!(event, Event::Delivery(_))), "{events:?}");
}

#[test]
fn a_prefetch_that_is_released_at_every_rollback_is_not_delayed() {
    let mut fixture = Fixture::start(None);
    let consumer = fixture.subscribe("q");
    (0..6).for_each(|_| fixture.send("q", "", None));
    for remaining in (1..=6).rev() {
        fixture.sync();
        let deliveries = fixture.deliveries();
        assert_eq!(deliveries.len(), remaining);
        let first = deliveries[0].tag;
        fixture.client.settle(consumer, first + 1..first + 6, Outcome::Released, None).unwrap();
        fixture.client.settle(consumer, first..first + 1, Outcome::Accepted, None).unwrap();
    }
}
