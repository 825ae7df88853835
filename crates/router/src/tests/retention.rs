//! Checks replays against a model, across crashes, checkpoints and paging.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;

use ferrymq_jms::{
    Broker, Conversion, DetachReason, Event, Flow, Formats, Limits, NamedSubscription, Outcome,
    Scope, Selector, StartPosition, Subscribe, SubscriptionName, Timestamp,
};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{ClientSession, Principal, Router, Settings, SimulatedBroker};

const RETAINED: usize = 12;
const AGE_MILLIS: u64 = 400;

#[derive(Clone, Debug)]
enum Step {
    Publish { topic: usize, count: usize, size: usize },
    Wait(u64),
    Restart,
}

#[derive(Clone, Copy)]
struct Published {
    number: u64,
    at: Timestamp,
}

struct Run {
    disk: SimulatedDisk,
    broker: SimulatedBroker,
    retained: [VecDeque<Published>; 3],
    published: u64,
}

impl Run {
    fn new() -> Self {
        let disk = SimulatedDisk::new(0);
        let broker = Self::boot(&disk, Now::simulated(Timestamp::MIN));
        Self { disk, broker, retained: Default::default(), published: 0 }
    }

    fn boot(disk: &SimulatedDisk, now: Now) -> SimulatedBroker {
        let rule =
            format!("topics = 't.>'\nretain_messages = {RETAINED}\nretain_for = '{AGE_MILLIS}ms'");
        let (rules, formats) =
            (vec![toml::from_str(&rule).unwrap()], Formats(&ferrymq_stomp::FORMATS));
        let settings = Settings { rules, memory: 512 << 10, ..Settings::for_tests(formats) };
        SimulatedBroker::boot(disk, settings, now).unwrap()
    }

    fn connect(&self) -> ClientSession {
        ClientSession::new(Arc::clone(&self.broker.router), Principal::Broker, self.broker.now)
    }

    /// Returns the numbers of the messages that the step publishes.
    fn apply(&mut self, step: &Step) -> std::ops::Range<u64> {
        let first = self.published;
        match *step {
            Step::Publish { topic, count, size } => {
                (0..count).for_each(|_| self.publish(topic, size))
            }
            Step::Wait(millis) => self.wait(millis),
            Step::Restart => {
                self.wait(0);
                self.broker = Self::boot(&self.disk, self.broker.now);
            }
        }
        first..self.published
    }

    fn publish(&mut self, topic: usize, size: usize) {
        let (number, at) = (self.published, self.broker.now.wall);
        let frame = format!("SEND\npersistent:true\nn:{number}\nodd:{}\n\n", number % 2);
        let frame = format!("{frame}{}\0", "x".repeat(size)).into();
        let mut producer = self.connect();
        let address = producer.resolve(&format!("/topic/t.{topic}"), None).unwrap();
        producer.send(
            &address,
            ferrymq_stomp::read_send(frame, &Limits::default(), at).unwrap(),
            None,
        );
        producer.admit_pending_sends();
        producer.flush();
        self.published += 1;
        self.retained[topic].push_back(Published { number, at });
        if self.retained[topic].len() > RETAINED {
            self.retained[topic].pop_front();
        }
        self.wait(1);
    }

    fn wait(&mut self, millis: u64) {
        self.broker.try_round(millis).unwrap();
        let oldest = self.broker.now.wall.millis() - AGE_MILLIS.cast_signed();
        self.retained.iter_mut().for_each(|all| all.retain(|one| one.at.millis() > oldest));
    }

    /// Returns the numbers of all the messages that `client` gets.
    fn consume(&mut self, client: &mut ClientSession) -> Vec<u64> {
        let (mut numbers, mut events) = (Vec::new(), Vec::new());
        for _ in 0..80 {
            client.begin_turn(self.broker.now);
            client.flush();
            client.collect(usize::MAX, &mut events);
            for event in events.drain(..) {
                let Event::Delivery(delivery) = event else { panic!("unexpected {event:?}") };
                let text = str::from_utf8(delivery.message.encoded()).unwrap();
                let number = text.lines().find_map(|line| line.strip_prefix("n:")).unwrap();
                numbers.push(number.parse().unwrap());
                let tags = delivery.tag..delivery.tag + 1;
                client.settle(delivery.consumer, tags, Outcome::Accepted, None).unwrap();
            }
            self.wait(50);
        }
        numbers
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let size = prop::sample::select(&[1usize, 9000][..]);
    let publish = (0..3usize, 1..8usize, size).prop_map(|(topic, count, size)| Step::Publish {
        topic,
        count,
        size,
    });
    let step =
        prop_oneof![8 => publish, 2 => (0..150u64).prop_map(Step::Wait), 1 => Just(Step::Restart)];
    prop::collection::vec(step, 0..25)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default()
    })]

    #[test]
    fn a_subscriber_gets_what_is_retained_and_then_all_that_follows(
        (before, mut after) in (steps(), steps()),
        millis_back in prop::option::of(0..200i64),
        (is_durable, has_selector) in any::<(bool, bool)>(),
    ) {
        let mut run = Run::new();
        before.iter().for_each(|step| _ = run.apply(step));
        let since = millis_back.map(|back| run.broker.now.wall.shifted(-back));
        let retained = run.retained.iter().flatten().filter(|one| Some(one.at) >= since);
        let mut expected: Vec<_> = retained.map(|one| one.number).collect();
        expected.sort_unstable();

        let mut client = run.connect();
        let name = SubscriptionName { scope: Scope::Global, name: "s".into() };
        let selector = if has_selector { "odd = '1'" } else { "" };
        let flow = Flow::Prefetch { messages: usize::MAX, bytes: usize::MAX };
        let request = Subscribe {
            named: is_durable.then_some(NamedSubscription { name, durable: true, shared: true }),
            selector: Selector::parse(selector, Conversion::Untyped, &Limits::default()).unwrap(),
            start: since.map_or(StartPosition::First, StartPosition::Since),
            ..Subscribe::new(client.resolve("/topic/t.*", None).unwrap(), flow)
        };
        client.subscribe(request.clone()).unwrap();
        client.flush();
        if is_durable {
            client.close(DetachReason::Clean, false);
        } else {
            after.retain(|step| !matches!(step, Step::Restart));
        }
        after.iter().for_each(|step| expected.extend(run.apply(step)));
        if is_durable {
            // A subscription that exists replays nothing again.
            client = run.connect();
            client.subscribe(request).unwrap();
        }
        expected.retain(|number| !has_selector || number % 2 == 1);
        prop_assert_eq!(run.consume(&mut client), expected);
    }
}

#[test]
fn a_topic_whose_messages_have_all_aged_out_leaves_nothing_behind() {
    let mut run = Run::new();
    run.publish(0, 1);
    assert_eq!(run.broker.router.subscriptions.len(), 1);
    [AGE_MILLIS, 3_600_000].into_iter().for_each(|millis| run.wait(millis));
    assert_eq!(run.broker.router.subscriptions.len(), 0);
    run.apply(&Step::Restart);
    assert_eq!(run.broker.router.subscriptions.len(), 0);
}

#[test]
fn a_subscription_that_begins_in_the_middle_of_a_send_misses_nothing() {
    const BATCH: usize = 100;
    const BATCHES: usize = 100;
    let rules = vec![toml::from_str("topics = 't'\nretain_messages = 1").unwrap()];
    let settings = Settings { rules, ..Settings::for_tests(Formats(&ferrymq_stomp::FORMATS)) };
    let now = Now::simulated(Timestamp::MIN);
    let router = Arc::new(Router::in_memory(settings, now));
    let connect = || ClientSession::new(Arc::clone(&router), Principal::Broker, now);
    let (mut producer, mut bystander) = (connect(), connect());
    let topic = producer.resolve("/topic/t", None).unwrap();
    let request = Subscribe::new(topic.clone(), Flow::Prefetch { messages: 2, bytes: usize::MAX });
    // Selectors are evaluated after a send has checked its route, and before it locks the queues.
    let selector =
        Selector::parse("a = 1 OR b = 2", Conversion::Untyped, &Limits::default()).unwrap();
    for _ in 0..20 {
        bystander.subscribe(Subscribe { selector: selector.clone(), ..request.clone() }).unwrap();
    }
    thread::scope(|scope| {
        let sending = scope.spawn(|| {
            let incoming =
                ferrymq_stomp::read_send("SEND\n\n\0".into(), &Limits::default(), now.wall)
                    .unwrap();
            for _ in 0..BATCHES {
                (0..BATCH).for_each(|_| _ = producer.send(&topic, incoming.clone(), None));
                producer.flush();
            }
        });
        while !sending.is_finished() {
            let (mut subscriber, mut events) = (connect(), Vec::new());
            subscriber
                .subscribe(Subscribe { start: StartPosition::First, ..request.clone() })
                .unwrap();
            while events.len() < 2 && !sending.is_finished() {
                thread::sleep(std::time::Duration::from_micros(300));
                subscriber.flush();
                subscriber.collect(usize::MAX, &mut events);
            }
            if let [Event::Delivery(first), Event::Delivery(second)] = &events[..] {
                let serials = [first, second].map(|delivery| delivery.message.metadata().id.serial);
                assert_eq!(serials[0] + 1, serials[1]);
            }
            subscriber.close(DetachReason::Clean, false);
        }
    });
}
