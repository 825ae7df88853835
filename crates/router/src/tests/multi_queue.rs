//! Checks the tags, credit and prefetch of a wildcard consumer against a model.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{
    Broker, ConsumerId, DetachReason, Enlistment, Event, Flow, Formats, Limits, MessageId, Outcome,
    Subscribe, Tag, Timestamp,
};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{ClientSession, Origin, Principal, Settings, SimulatedBroker};

#[derive(Clone, Debug)]
enum Step {
    /// Sends some messages of one size to the queue with this number.
    Send {
        queue: u8,
        count: usize,
        size: usize,
        is_persistent: bool,
    },
    Grant {
        credit: u32,
        drain: bool,
    },
    /// Settles a range of tags, counted from the oldest unsettled one.
    Settle {
        tags: Range<Tag>,
        is_accepted: bool,
    },
    /// Acknowledges a range of tags in a transaction.
    Transact {
        tags: Range<Tag>,
        commits: bool,
    },
    Collect {
        room: usize,
    },
    RunLogs,
}

/// A broker with one consumer of `w.>`, and what that consumer is expected to get.
struct Run {
    broker: SimulatedBroker,
    client: ClientSession,
    consumer: ConsumerId,
    flow: Flow,
    credit: u64,
    next_tag: Tag,
    /// The messages that have never been delivered, by queue. Ids grow in the order of sending.
    fresh: BTreeMap<String, BTreeSet<u64>>,
    requeued: BTreeSet<u64>,
    unsettled: BTreeMap<Tag, (MessageId, usize)>,
    /// The messages that were waiting when the current drain was requested.
    to_drain: Option<BTreeSet<u64>>,
}

impl Run {
    fn new(flow: Flow, memory: usize) -> Self {
        let settings = Settings { memory, ..Settings::for_tests(Formats(&ferrymq_stomp::FORMATS)) };
        let now = Now::simulated(Timestamp::MIN);
        let broker = SimulatedBroker::boot(&SimulatedDisk::new(0), settings, now).unwrap();
        let mut client = ClientSession::new(Arc::clone(&broker.router), Principal::Broker, now);
        let peer = ([127, 0, 0, 1], 1).into();
        client.register_connection(Origin { peer, protocol: "stomp", transport: "tcp" });
        let address = client.resolve("w.>", None).unwrap();
        let consumer = client.subscribe(Subscribe::new(address, flow)).unwrap();
        let credit = if flow == Flow::Credit { 0 } else { u64::MAX };
        let (next_tag, fresh, requeued, unsettled, to_drain) = Default::default();
        Self {
            broker,
            client,
            consumer,
            flow,
            credit,
            next_tag,
            fresh,
            requeued,
            unsettled,
            to_drain,
        }
    }

    fn apply(&mut self, step: Step) {
        let oldest = self.unsettled.keys().next().copied().unwrap_or(0);
        let shifted = |tags: Range<Tag>| oldest + tags.start..oldest + tags.end;
        match step {
            Step::Send { queue, count, size, is_persistent } => {
                (0..count).for_each(|_| self.send(&format!("w.{queue}"), size, is_persistent));
            }
            Step::Grant { credit, drain } if self.flow == Flow::Credit => {
                self.client.grant(self.consumer, credit, drain);
                self.credit = credit.into();
                self.to_drain = drain.then(|| self.waiting().collect());
            }
            Step::Grant { .. } => {}
            Step::Settle { tags, is_accepted } => {
                let outcome = if is_accepted { Outcome::Accepted } else { Outcome::Requeued };
                self.client.settle(self.consumer, shifted(tags.clone()), outcome, None).unwrap();
                let settled = self.unsettled.extract_if(shifted(tags), |_, _| true);
                self.requeued
                    .extend(settled.map(|(_, (id, _))| id.serial).filter(|_| !is_accepted));
            }
            Step::Transact { tags, commits } => {
                let (transaction, tags) = (self.client.begin().unwrap(), shifted(tags));
                let enlistment = Some(Enlistment { transaction, fail_on_rollback: false });
                self.client
                    .settle(self.consumer, tags.clone(), Outcome::Accepted, enlistment)
                    .unwrap();
                if commits {
                    self.client.commit(transaction);
                    self.unsettled.retain(|tag, _| !tags.contains(tag));
                } else {
                    self.client.rollback(transaction).unwrap();
                }
            }
            Step::Collect { room } => self.collect(room),
            Step::RunLogs => self.broker.try_round(0).unwrap(),
        }
    }

    fn send(&mut self, queue: &str, size: usize, is_persistent: bool) {
        let frame = format!("SEND\npersistent:{is_persistent}\n\n{}\0", "x".repeat(size)).into();
        let incoming = ferrymq_stomp::read_send(frame, &Limits::default(), Timestamp::MIN).unwrap();
        let router = Arc::clone(&self.broker.router);
        let mut producer = ClientSession::new(router, Principal::Broker, self.broker.now);
        let address = producer.resolve(queue, None).unwrap();
        producer.send(&address, incoming, None);
        producer.admit_pending_sends();
        producer.flush();
        self.fresh.entry(queue.into()).or_default().insert(producer.last_message_id().serial);
    }

    fn waiting(&self) -> impl Iterator<Item = u64> {
        self.fresh.values().flatten().chain(&self.requeued).copied()
    }

    fn has_room(&self) -> bool {
        let Flow::Prefetch { messages, bytes } = self.flow else { return self.credit > 0 };
        self.unsettled.len() < messages
            && self.unsettled.values().map(|(_, size)| size).sum::<usize>() < bytes
    }

    fn collect(&mut self, room: usize) {
        let mut events = Vec::new();
        self.client.begin_turn(self.broker.now);
        self.client.flush();
        self.client.collect(room, &mut events);
        for event in events {
            match event {
                Event::Delivery(delivery) => {
                    assert_eq!((delivery.consumer, delivery.tag), (self.consumer, self.next_tag));
                    assert!(self.has_room(), "a delivery exceeds the credit or the prefetch");
                    let (metadata, message) = (delivery.message.metadata(), &delivery.message);
                    if !self.requeued.remove(&metadata.id.serial) {
                        let fresh = self.fresh.get_mut(metadata.destination.name()).unwrap();
                        assert_eq!(fresh.pop_first(), Some(metadata.id.serial));
                    }
                    self.to_drain.iter_mut().for_each(|ids| _ = ids.remove(&metadata.id.serial));
                    self.unsettled.insert(delivery.tag, (metadata.id, message.encoded().len()));
                    (self.next_tag, self.credit) = (self.next_tag + 1, self.credit - 1);
                }
                Event::Drained(consumer) => {
                    let missed = self.to_drain.take().expect("a drain was requested");
                    assert!(consumer == self.consumer && (missed.is_empty() || self.credit == 0));
                    self.credit = 0;
                }
                Event::Confirmed(_) => {}
                other => panic!("unexpected {other:?}"),
            }
        }
        for (tag, (id, _)) in self.unsettled.iter().rev().take(2) {
            assert_eq!(self.client.find_delivery(self.consumer, *id), Some(*tag));
        }
    }

    /// Runs until nothing more is delivered, and checks that only the consumer's limits are the cause.
    fn settle_down(&mut self) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 30 && (self.to_drain.is_some() || self.may_deliver()) {
            let before = self.next_tag;
            self.collect(usize::MAX);
            self.broker.try_round(100).unwrap();
            quiet_rounds = if self.next_tag == before { quiet_rounds + 1 } else { 0 };
        }
        assert!(self.to_drain.is_none(), "a drain has not ended");
        assert!(!self.may_deliver(), "a message waits although the consumer has room");
    }

    fn may_deliver(&self) -> bool {
        self.has_room() && self.waiting().next().is_some()
    }

    fn finish(mut self) {
        self.settle_down();
        while self.waiting().next().is_some() || !self.unsettled.is_empty() {
            self.apply(Step::Settle { tags: 0..u32::MAX.into(), is_accepted: true });
            self.apply(Step::Grant { credit: 50, drain: false });
            self.settle_down();
        }
        self.client.close(DetachReason::Clean, false);
        for queue in self.broker.router.queues.all() {
            let state = queue.lock();
            assert!(state.depth() == 0 && !state.has_consumers());
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    let tags = || (0..4u64, 1..6u64).prop_map(|(start, len)| start..start + len);
    let size = prop::sample::select(&[1usize, 300, 20_000][..]);
    prop_oneof![
        3 => (0..24u8, 1..5usize, size, any::<bool>()).prop_map(|(queue, count, size, is_persistent)| {
            Step::Send { queue, count, size, is_persistent }
        }),
        2 => (0..9u32, any::<bool>()).prop_map(|(credit, drain)| Step::Grant { credit, drain }),
        2 => (tags(), any::<bool>()).prop_map(|(tags, is_accepted)| Step::Settle { tags, is_accepted }),
        1 => (tags(), any::<bool>()).prop_map(|(tags, commits)| Step::Transact { tags, commits }),
        4 => prop::sample::select(&[0, 1, usize::MAX][..]).prop_map(|room| Step::Collect { room }),
        2 => Just(Step::RunLogs),
    ]
}

fn flow() -> impl Strategy<Value = Flow> {
    let bytes = prop::sample::select(&[1, 1000, usize::MAX][..]);
    let messages = prop::sample::select(&[1, 3, 100, usize::MAX][..]);
    let prefetch =
        (messages, bytes).prop_map(|(messages, bytes)| Flow::Prefetch { messages, bytes });
    prop_oneof![Just(Flow::Credit), prefetch]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 200, ..Default::default()
    })]

    #[test]
    fn a_wildcard_consumer_gets_each_message_once_within_its_limits(
        flow in flow(),
        memory in prop::sample::select(&[512usize << 10, 1 << 30][..]),
        steps in prop::collection::vec(step(), 1..80),
    ) {
        let mut run = Run::new(flow, memory);
        steps.into_iter().for_each(|step| run.apply(step));
        run.finish();
    }
}

#[test]
fn a_paged_queue_is_not_starved_by_one_in_memory() {
    let mut run = Run::new(Flow::Prefetch { messages: 1, bytes: usize::MAX }, 1 << 20);
    (0..200).for_each(|_| run.send("w.memory", 1, false));
    run.send("other", 400 << 10, false);
    run.fresh.remove("other");
    run.collect(0);
    (0..20).for_each(|_| run.send("w.disk", 40 << 10, true));
    while !run.fresh["w.disk"].is_empty() {
        run.settle_down();
        run.apply(Step::Settle { tags: 0..1, is_accepted: true });
    }
    assert!(run.fresh["w.memory"].len() >= 179);
}

#[test]
fn a_competing_consumer_gets_in_order_what_a_wildcard_consumer_has_no_room_for() {
    let by_count = Flow::Prefetch { messages: 1, bytes: usize::MAX };
    let by_size = Flow::Prefetch { messages: usize::MAX, bytes: 1 };
    for flow in [by_count, by_size, Flow::Credit] {
        // The consumer is full before the other queue's messages arrive, or becomes full meanwhile.
        for is_full_already in [true, false] {
            let mut run = Run::new(flow, 1 << 30);
            run.apply(Step::Grant { credit: 2, drain: false });
            run.send("w.a", 1, false);
            run.send("w.b", 1, false);
            for _ in 0..2 {
                run.settle_down();
                run.apply(Step::Settle { tags: 0..2, is_accepted: true });
            }
            run.apply(Step::Grant { credit: 1, drain: false });
            run.collect(usize::MAX);

            let router = Arc::clone(&run.broker.router);
            let mut other = ClientSession::new(router, Principal::Broker, run.broker.now);
            let unlimited = Flow::Prefetch { messages: usize::MAX, bytes: usize::MAX };
            let request = Subscribe::new(other.resolve("w.b", None).unwrap(), unlimited);
            other.subscribe(Subscribe { priority: -1, ..request }).unwrap();
            other.flush();
            run.send("w.a", 1, false);
            if is_full_already {
                run.collect(usize::MAX);
            }
            (0..4).for_each(|_| run.send("w.b", 1, false));
            let mut events = Vec::new();
            for _ in 0..3 {
                other.collect(usize::MAX, &mut events);
                run.collect(usize::MAX);
                run.broker.try_round(0).unwrap();
            }
            let serials = events.iter().filter_map(|event| match event {
                Event::Delivery(delivery) => Some(delivery.message.metadata().id.serial),
                _ => None,
            });
            assert_eq!(serials.collect::<Vec<_>>(), Vec::from_iter(run.fresh["w.b"].clone()));
            assert!(run.fresh["w.a"].is_empty() && run.fresh["w.b"].len() == 4);
        }
    }
}

#[test]
fn a_new_queue_waits_a_short_time_for_its_wildcard_consumers() {
    let unlimited = Flow::Prefetch { messages: usize::MAX, bytes: usize::MAX };
    let mut run = Run::new(unlimited, 1 << 30);
    let router = Arc::clone(&run.broker.router);
    let mut preferred = ClientSession::new(router, Principal::Broker, run.broker.now);
    let request = Subscribe::new(preferred.resolve("w.>", None).unwrap(), unlimited);
    preferred.subscribe(Subscribe { priority: 5, ..request }).unwrap();
    preferred.flush();
    let mut events = Vec::new();
    run.send("w.a", 1, false);
    for _ in 0..3 {
        run.collect(usize::MAX);
        preferred.collect(usize::MAX, &mut events);
    }
    assert!(matches!(events[..], [Event::Delivery(_)]) && run.unsettled.is_empty());

    // The preferred consumer's connection has stalled.
    run.fresh.clear();
    run.send("w.b", 1, false);
    run.settle_down();
    assert_eq!(run.unsettled.len(), 1);
}
