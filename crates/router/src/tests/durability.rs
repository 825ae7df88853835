//! What must wait for the journal, and what must fail, checked one journal step at a time.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{
    Broker, Condition, ConsumerId, Delivery, DetachReason, Event, Flow, Limits, Outcome, Subscribe,
    Timestamp, TransactionId,
};

use crate::effects::Effects;
use crate::{ClientSession, Log, NodeSettings, Settings, SimulatedBroker};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;

/// A broker with a simulated disk and clock, and one client.
struct Fixture {
    machine: SimulatedBroker,
    client: ClientSession,
}

impl Fixture {
    fn start(membership: Option<NodeSettings>) -> Self {
        let settings = Settings {
            membership,
            limits: Limits::default(),
            memory: 1 << 30,
            formats: ferrymq_jms::Formats(&ferrymq_stomp::FORMATS),
            disk_free: 0,
            subscriber_lag: usize::MAX,
            send_wait: Duration::ZERO,
            topics: Vec::new(),
            rules: Vec::new(),
        };
        let now = Now::simulated(Timestamp::MIN + Duration::from_secs(1 << 30));
        let machine = SimulatedBroker::boot(&SimulatedDisk::new(0), settings, now).unwrap();
        Self {
            client: ClientSession::new(Arc::clone(&machine.router), crate::Principal::Broker, now),
            machine,
        }
    }

    fn send(&mut self, to: &str, headers: &str, transaction: Option<TransactionId>) {
        let frame = format!("SEND\n{headers}\nbody\0").into();
        let incoming = ferrymq_stomp::read_send(frame, &Limits::default(), self.machine.now.wall);
        let address = self.client.resolve(to, None).unwrap();
        self.client.send(&address, incoming.unwrap(), transaction);
        self.client.flush();
    }

    fn subscribe(&mut self, to: &str) -> ConsumerId {
        let flow = Flow::Window { messages: 100, bytes: usize::MAX };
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
        let delivery = |event| if let Event::Delivery(it) = event { Some(it) } else { None };
        self.events().into_iter().filter_map(delivery).collect()
    }

    fn sync(&mut self) {
        self.client.flush();
        self.machine.try_step(Log::Journal).unwrap();
    }

    fn wait(&mut self, millis: u64) {
        self.machine.wait(millis);
        self.client.begin_turn(self.machine.now, 0);
    }

    /// Settles the one delivery that is due.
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
    let mut broker = Fixture::start(None);
    let (_, dlq) = (broker.subscribe("q"), broker.subscribe("DLQ.q"));
    // This makes the redelivery mark of the dead-letter queue durable, so it holds nothing back.
    broker.send("DLQ.q", "", None);
    broker.settle_next(Outcome::Accepted);
    broker.send("q", "", None);
    broker.settle_next(Outcome::Rejected { reason: None });
    assert!(broker.deliveries().is_empty());
    assert_eq!(broker.settle_next(Outcome::Accepted).consumer, dlq);
}

#[test]
fn a_delayed_message_is_delivered_only_once_the_end_of_its_delay_is_durable() {
    let mut broker = Fixture::start(None);
    broker.subscribe("q");
    broker.send("q", "x-delay:300\n", None);
    broker.send("q", "", None);
    broker.settle_next(Outcome::Accepted);
    broker.wait(300);
    assert!(broker.deliveries().is_empty());
    assert!(broker.settle_next(Outcome::Accepted).message.headers().deliver_at.is_some());
}

#[test]
fn a_message_that_keeps_being_released_waits_as_a_retry_does_and_never_fails() {
    let mut broker = Fixture::start(None);
    broker.subscribe("q");
    broker.send("q", "JMSXGroupID:g\n", None);
    broker.settle_next(Outcome::Released);
    for delay in (0..12).map(|doublings| (100 << doublings).min(30_000)) {
        assert_eq!(broker.settle_next(Outcome::Released).redeliveries, 0);
        broker.sync();
        broker.wait(delay - 1);
        assert!(broker.deliveries().is_empty());
        broker.wait(1);
    }
    broker.settle_next(Outcome::Accepted);
}

#[test]
fn consumers_that_release_their_prefetch_as_they_close_delay_nothing() {
    let mut broker = Fixture::start(None);
    broker.send("q", "", None);
    for _ in 0..5 {
        let consumer = broker.subscribe("q");
        broker.settle_next(Outcome::Released);
        broker.client.unsubscribe(consumer, DetachReason::Clean);
    }
}

#[test]
fn a_commit_fails_if_its_message_can_no_longer_be_routed() {
    let (name, expected) = ("a".parse().unwrap(), vec!["b".parse().unwrap()]);
    let mut broker = Fixture::start(Some(NodeSettings { name, expected, host: None, port: 1 }));
    broker.subscribe("local");
    let transaction = broker.client.begin().unwrap();
    ["local", "q@b"].iter().for_each(|to| broker.send(to, "", Some(transaction)));
    let router = &broker.machine.router;
    router
        .network
        .forget_node(&mut router.change(&mut Effects::new(broker.machine.now)), "b")
        .unwrap();
    let commit = broker.client.commit(transaction);
    broker.sync();
    let events = broker.events();
    let is_rollback = |event: &Event| {
        matches!(event, Event::Refused(request_id, why)
            if (*request_id, why.condition) == (commit, Condition::RolledBack)
                && why.reason.contains("no node named \"b\""))
    };
    assert!(events.iter().any(is_rollback), "{events:?}");
    assert!(!events.iter().any(|event| matches!(event, Event::Delivery(_))), "{events:?}");
}

#[test]
fn a_prefetch_that_is_released_at_every_rollback_is_not_delayed() {
    let mut broker = Fixture::start(None);
    let consumer = broker.subscribe("q");
    (0..6).for_each(|_| broker.send("q", "", None));
    for remaining in (1..=6).rev() {
        broker.sync();
        let deliveries = broker.deliveries();
        assert_eq!(deliveries.len(), remaining);
        let first = deliveries[0].tag;
        broker.client.settle(consumer, first + 1..first + 6, Outcome::Released, None).unwrap();
        broker.client.settle(consumer, first..first + 1, Outcome::Accepted, None).unwrap();
    }
}
