//! Property tests in which several clients use one queue at random under a simulated clock. The
//! results are checked against the guarantees of JMS.

mod settings;
mod steps;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferrymq_jms::{
    Access, Address, BodyType, Broker, ConsumerId, Conversion, Delivery, DetachReason, Enlistment,
    Event, Flow, Headers, IncomingMessage, Limits, Message, Outcome, QueueSettings, Selector,
    Subscribe, Timestamp, TransactionId,
};
use ferrymq_store::AdminFlags;
use ferrymq_system::clock::Now;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::effects::Effects;
use crate::queue::{Cursor, ScanLimit, Stage, State};
use crate::{ClientSession, Router, Settings};

/// How many consumers can be open at once.
const SLOTS: usize = 3;

/// The time-out of the consumers that have one. It is so short that deliveries share no deadline.
const ACK_TIMEOUT: Duration = Duration::from_millis(50);

/// What a consumer asks for besides its prefetch.
#[derive(Clone, Copy, Debug, Default)]
struct Options {
    has_selector: bool,
    exclusive: bool,
    priority: i32,
    has_timeout: bool,
}

#[derive(Clone, Debug)]
enum Step {
    Send {
        group: Option<u8>,
        closes_group: bool,
        delay_ms: u64,
        ttl_ms: Option<u64>,
    },
    Subscribe {
        slot: usize,
        prefetch: usize,
        options: Options,
    },
    Collect(usize),
    Settle {
        slot: usize,
        which: Index,
        outcome: Outcome,
        in_transaction: bool,
    },
    EndTransaction {
        slot: usize,
        commit: bool,
    },
    Close(usize, DetachReason),
    Wait(u64),
    Pause(bool),
    Delete(Index),
    /// Accepts a delivery that has timed out.
    AcceptLate(usize),
    Configure(QueueSettings),
}

struct Consumer {
    client: ClientSession,
    id: ConsumerId,
    unacked: Vec<Delivery>,
    transaction: TransactionId,
    enlisted: Vec<(Delivery, Outcome)>,
    /// When each delivery times out, indexed by tag. It is `None` if the consumer has no time-out.
    deadlines: Option<Vec<Timestamp>>,
    timed_out: Vec<Delivery>,
}

/// An in-memory router with one producer and several consumers, and a record of what they did.
struct Fixture {
    router: Arc<Router>,
    now: Now,
    producer: ClientSession,
    consumers: [Option<Consumer>; SLOTS],
    /// The group of each message that was sent, indexed by message number.
    sent: Vec<Option<u8>>,
    /// The messages that a consumer accepted or an operator deleted.
    accepted: BTreeSet<usize>,
    is_paused: bool,
}

fn number(delivery: &Delivery) -> usize {
    number_of(&delivery.message)
}

fn number_of(message: &Message) -> usize {
    let text = str::from_utf8(message.encoded()).unwrap();
    text.rsplit_once('\n').unwrap().1.trim_end_matches('\0').parse().unwrap()
}

fn address(name: &str) -> Address {
    Address::parse(name, |_| ferrymq_jms::Kind::Queue).unwrap()
}

impl Fixture {
    fn new() -> Self {
        let now = Now::simulated(Timestamp::MIN + Duration::from_secs(1 << 30));
        let settings = Settings {
            rules: vec![toml::from_str("queues = 'q'\nmax_failures = 4").unwrap()],
            ..Settings::for_tests(ferrymq_jms::Formats(&ferrymq_stomp::FORMATS))
        };
        let router = Arc::new(Router::in_memory(settings, now));
        let producer = ClientSession::new(Arc::clone(&router), crate::Principal::Broker, now);
        let (sent, accepted, is_paused) = Default::default();
        Self { router, now, producer, consumers: Default::default(), sent, accepted, is_paused }
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Send { group, closes_group, delay_ms, ttl_ms } => {
                self.send(group, closes_group, delay_ms, ttl_ms)
            }
            Step::Subscribe { slot, prefetch, options } => {
                self.close(slot, DetachReason::Unsure);
                self.subscribe(slot, "q", prefetch, options);
            }
            Step::Collect(slot) => self.collect(slot),
            Step::Settle { slot, which, outcome, in_transaction } => {
                let unacked =
                    self.consumers[slot].as_ref().map_or(0, |consumer| consumer.unacked.len());
                if unacked > 0 {
                    self.settle(slot, which.index(unacked), outcome, in_transaction);
                }
            }
            Step::EndTransaction { slot, commit } => self.end_transaction(slot, commit),
            Step::Close(slot, detach_reason) => self.close(slot, detach_reason),
            Step::Wait(millis) => self.wait(millis),
            Step::Pause(paused) => {
                self.is_paused = paused;
                self.update_queue(|state, effects| {
                    state.set_admin_flags(AdminFlags { kept: false, paused }, effects)
                });
            }
            Step::Delete(which) => {
                let deleted =
                    self.update_queue(|state, effects| remove_scanned(state, which, effects));
                self.accepted.extend(deleted);
            }
            Step::AcceptLate(slot) => {
                if let Some(consumer) = &mut self.consumers[slot]
                    && let Some(Delivery { tag, .. }) = consumer.timed_out.pop()
                {
                    consumer
                        .client
                        .settle(consumer.id, tag..tag + 1, Outcome::Accepted, None)
                        .unwrap();
                    consumer.client.flush();
                }
            }
            Step::Configure(settings) => self.update_queue(|state, effects| {
                state.set_settings(settings, QueueSettings::default(), effects);
            }),
        }
    }

    /// Updates the queue directly, as an operator's command does.
    fn update_queue<R>(&self, change: impl FnOnce(&mut State, &mut Effects) -> R) -> R {
        let effects = &mut Effects::new(self.now);
        let (_, result) = self.router.queues.update_or_create(
            &mut self.router.change(effects),
            address("q").destination(),
            change,
        );
        result
    }

    fn send(&mut self, group: Option<u8>, closes_group: bool, delay_ms: u64, ttl_ms: Option<u64>) {
        let group_header = group.map(|id| format!("JMSXGroupID:{id}\n")).unwrap_or_default();
        let closing = if closes_group { "JMSXGroupSeq:-1\n" } else { "" };
        self.publish(&format!("{group_header}{closing}"), delay_ms, ttl_ms);
        self.sent.push(group);
    }

    fn publish(&mut self, headers: &str, delay_ms: u64, ttl_ms: Option<u64>) {
        let incoming = self.incoming(headers, delay_ms, ttl_ms);
        self.producer.send(&address("q"), incoming, None);
        self.producer.flush();
    }

    fn incoming(&self, headers: &str, delay_ms: u64, ttl_ms: Option<u64>) -> IncomingMessage {
        let n = self.sent.len();
        let encoded = Bytes::from(format!("SEND\n{headers}n:{n}\n\n{n}\0"));
        let after = |millis| self.now.wall + Duration::from_millis(millis);
        let headers = Headers {
            keyed: true,
            deliver_at: Some(after(delay_ms)),
            expires: ttl_ms.map(after),
            ..Headers::new(BodyType::Text, false)
        };
        let format = ferrymq_stomp::FORMATS[0];
        let layout = format.layout(&encoded).unwrap();
        IncomingMessage { format, encoded, layout, headers, broker_annotations: None }
    }

    fn subscribe(
        &mut self,
        slot: usize,
        name: &str,
        prefetch: usize,
        Options { has_selector, exclusive, priority, has_timeout }: Options,
    ) {
        let flow = Flow::Prefetch { messages: prefetch, bytes: usize::MAX };
        let mut request = Subscribe::new(address(name), flow);
        let selector = if has_selector { "n % 2 = 0" } else { "" };
        request.selector =
            Selector::parse(selector, Conversion::Untyped, &Limits::default()).unwrap();
        request.access = if exclusive { Access::Exclusive } else { Access::Competing };
        (request.priority, request.ack_timeout) = (priority, has_timeout.then_some(ACK_TIMEOUT));
        let mut client =
            ClientSession::new(Arc::clone(&self.router), crate::Principal::Broker, self.now);
        let (id, transaction) = (client.subscribe(request).unwrap(), client.begin().unwrap());
        client.flush();
        let ((unacked, enlisted, timed_out), deadlines) =
            (Default::default(), has_timeout.then(Vec::new));
        self.consumers[slot] =
            Some(Consumer { client, id, transaction, unacked, enlisted, deadlines, timed_out });
    }

    fn collect(&mut self, slot: usize) {
        let Some(consumer) = &mut self.consumers[slot] else { return };
        let mut events = Vec::new();
        consumer.client.collect(usize::MAX, &mut events);
        for event in events {
            if let Event::Delivery(delivery) = event {
                self.check(slot, &delivery);
                let consumer = self.consumers[slot].as_mut().unwrap();
                consumer.deadlines.iter_mut().for_each(|all| all.push(self.now.wall + ACK_TIMEOUT));
                consumer.unacked.push(delivery);
            }
        }
    }

    fn check(&self, slot: usize, delivery: &Delivery) {
        let (n, headers) = (number(delivery), delivery.message.headers());
        assert!(!self.is_paused, "message {n} was delivered from a paused queue");
        assert!(!self.accepted.contains(&n), "message {n} was redelivered after it was accepted");
        assert!(!headers.is_expired(self.now.wall) && headers.deliver_at <= Some(self.now.wall));
        let group = self.sent[n];
        for (other, consumer) in self.consumers.iter().enumerate() {
            let Some(Consumer { unacked, enlisted, .. }) = consumer else { continue };
            for other_number in
                unacked.iter().chain(enlisted.iter().map(|(delivery, _)| delivery)).map(number)
            {
                assert_ne!(other_number, n, "message {n} was delivered while it was still unacked");
                let is_split = other != slot && group.is_some() && self.sent[other_number] == group;
                assert!(
                    !is_split,
                    "messages {other_number} and {n} of one group went to two consumers"
                );
            }
        }
    }

    fn settle(&mut self, slot: usize, index: usize, outcome: Outcome, in_transaction: bool) {
        let Some(consumer) = &mut self.consumers[slot] else { return };
        let delivery = consumer.unacked.remove(index);
        let enlistment = Enlistment { transaction: consumer.transaction, fail_on_rollback: false };
        let (tags, enlistment) =
            (delivery.tag..delivery.tag + 1, in_transaction.then_some(enlistment));
        consumer.client.settle(consumer.id, tags, outcome.clone(), enlistment).unwrap();
        consumer.client.flush();
        if in_transaction {
            consumer.enlisted.push((delivery, outcome));
        } else if outcome == Outcome::Accepted {
            self.accepted.insert(number(&delivery));
        }
    }

    fn end_transaction(&mut self, slot: usize, commit: bool) {
        let Some(consumer) = &mut self.consumers[slot] else { return };
        let enlisted = std::mem::take(&mut consumer.enlisted).into_iter();
        if commit {
            consumer.client.commit(consumer.transaction);
            let accepted = enlisted.filter(|(_, outcome)| *outcome == Outcome::Accepted);
            self.accepted.extend(accepted.map(|(delivery, _)| number(&delivery)));
        } else {
            consumer.client.rollback(consumer.transaction).unwrap();
            consumer.unacked.extend(enlisted.map(|(delivery, _)| delivery));
        }
        consumer.client.flush();
        consumer.transaction = consumer.client.begin().unwrap();
    }

    fn close(&mut self, slot: usize, detach_reason: DetachReason) {
        if let Some(mut consumer) = self.consumers[slot].take() {
            consumer.client.close(detach_reason, false);
        }
    }

    fn wait(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
        self.producer.begin_turn(self.now);
        for consumer in self.consumers.iter_mut().flatten() {
            consumer.client.begin_turn(self.now);
            let Some(deadlines) = &consumer.deadlines else { continue };
            let is_overdue =
                |delivery: &Delivery| deadlines[delivery.tag as usize] <= self.now.wall;
            consumer.timed_out.extend(consumer.unacked.extract_if(.., |found| is_overdue(found)));
            consumer.enlisted.retain(|(delivery, _)| !is_overdue(delivery));
        }
        while self.router.timers.fire_next(&self.router, self.now).is_ok() {}
    }

    /// Accepts every message in a queue, and returns their numbers in the order of delivery.
    fn drain(&mut self, name: &str) -> Vec<usize> {
        self.subscribe(0, name, 1, Options::default());
        let mut drained = Vec::new();
        loop {
            self.collect(0);
            let Some(delivery) = self.consumers[0].as_ref().unwrap().unacked.first() else { break };
            drained.push(number(delivery));
            self.settle(0, 0, Outcome::Accepted, false);
        }
        self.close(0, DetachReason::Clean);
        drained
    }
}

/// Scans a queue in small steps and checks that each message is found once. Then tries to delete
/// one message, and returns its number if that succeeds.
fn remove_scanned(state: &mut State, which: Index, effects: &mut Effects) -> Option<usize> {
    let limit = ScanLimit {
        messages: 2,
        bytes: usize::MAX,
        end: state.next_seq(),
        last_stage: Stage::Ready,
    };
    let (mut all, mut next) = (Vec::new(), Some(Cursor::default()));
    while let Some(from) = next {
        let (found, rest) = state.scan(from.to_string().parse().unwrap(), limit);
        all.extend(found);
        next = rest;
    }
    let report = state.report().unwrap();
    let at = |stage| all.iter().filter(|scanned| scanned.at.stage() == stage).count();
    assert_eq!(
        [Stage::Unacknowledged, Stage::Delayed, Stage::Ready].map(at),
        [report.unacknowledged, report.delayed, report.ready]
    );
    assert_eq!(all.iter().map(|scanned| scanned.seq).collect::<BTreeSet<_>>().len(), all.len());
    let chosen = all.get(which.index(all.len() + 1))?;
    state.remove_scanned(chosen, effects).then(|| number_of(chosen.message.as_ref().unwrap()))
}

#[test]
fn duplicate_ids_outlive_their_queue_by_a_day_and_then_expire() {
    const HOUR: u64 = 3_600_000;
    let mut fixture = Fixture::new();
    let wait_hours = |fixture: &mut Fixture, hours| (0..hours).for_each(|_| fixture.wait(HOUR));
    let send = |fixture: &mut Fixture| {
        fixture.publish("_AMQ_DUPL_ID:x\n", 0, None);
        fixture.sent.push(None);
    };
    send(&mut fixture);
    wait_hours(&mut fixture, 100);
    send(&mut fixture);
    assert_eq!(fixture.drain("q"), [0]);
    fixture.close(0, DetachReason::Clean);
    wait_hours(&mut fixture, 24);
    assert!(fixture.router.queues.len() == 0);
    send(&mut fixture);
    assert_eq!(fixture.router.counts.duplicates.get(), 2);
    wait_hours(&mut fixture, 50);
    assert!(fixture.router.duplicates.len() == 0);
    assert_eq!(fixture.router.timers.fire_next(&fixture.router, fixture.now), Err(None));
}

#[test]
fn a_producer_does_not_keep_a_deleted_queue_alive() {
    let mut fixture = Fixture::new();
    fixture.publish("", 0, Some(1));
    let queue = Arc::downgrade(&fixture.router.queues.all()[0]);
    (0..2).for_each(|_| fixture.wait(3_600_000));
    // A route cache drops its outdated routes only once it has grown beyond a few entries.
    for number in 0..crate::routing::SMALL_CACHE {
        let incoming = fixture.incoming("", 0, None);
        fixture.producer.send(&address(&format!("other{number}")), incoming, None);
        fixture.producer.flush();
    }
    assert_eq!(queue.strong_count(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_message_has_one_outcome_and_releases_its_memory(
        steps in prop::collection::vec(steps::step(), 0..200),
    ) {
        let mut fixture = Fixture::new();
        for step in steps {
            fixture.apply(step);
            fixture.check_counts();
        }
        (0..SLOTS).for_each(|slot| fixture.close(slot, DetachReason::Unsure));
        fixture.apply(Step::Pause(false));
        fixture.wait(60_000);
        let left = fixture.drain("q");
        prop_assert!(left.is_sorted(), "{left:?}");
        fixture.drain("DLQ.q");
        let expired = fixture.router.counts.expired.get() as usize;
        let dropped = fixture.update_queue(|state, _| state.report().unwrap().tally.overflow_dropped);
        prop_assert_eq!(fixture.accepted.len() + expired + dropped as usize, fixture.sent.len());
        fixture.apply(Step::Configure(QueueSettings::default()));
        prop_assert_eq!(fixture.router.memory().used(), 0);
        fixture.wait(3_600_000);
        prop_assert!(fixture.router.queues.len() == 0);
    }

    #[test]
    fn a_group_is_accepted_in_order_through_retries_and_hand_overs(
        groups in prop::collection::vec(0..4u8, 1..30),
        turns in prop::collection::vec((0..SLOTS, 0..8u8), 0..300),
    ) {
        let mut fixture = Fixture::new();
        (0..SLOTS).for_each(|slot| fixture.subscribe(slot, "q", 1, Options::default()));
        groups.iter().for_each(|group| fixture.send(Some(*group), false, 0, None));
        let mut last_of_group = BTreeMap::new();
        for (slot, choice) in turns {
            fixture.collect(slot);
            let Some(n) = fixture.consumers[slot].as_ref().unwrap().unacked.first().map(number) else {
                fixture.wait(70);
                continue;
            };
            prop_assert!(last_of_group.insert(groups[n], n) <= Some(n));
            match choice {
                0 => fixture.apply(Step::Subscribe { slot, prefetch: 1, options: Options::default() }),
                1..4 => fixture.settle(slot, 0, Outcome::Failed, false),
                _ => fixture.settle(slot, 0, Outcome::Accepted, false),
            }
        }
    }
}
