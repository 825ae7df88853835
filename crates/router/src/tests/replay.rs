//! Checks replays that take many steps, and transactions that are open when a subscription begins.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{
    Broker, Conversion, DetachReason, Event, Flow, Formats, Limits, NamedSubscription, Outcome,
    Refusal, Scope, Selector, StartPosition, Subscribe, SubscriptionName, Timestamp, TransactionId,
};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;

use crate::resources::ENTRY_SIZE;
use crate::{ClientSession, Principal, Settings, SimulatedBroker};

/// Enough messages for three steps.
const RETAINED: usize = 9000;

struct Run {
    disk: SimulatedDisk,
    settings: fn() -> Settings,
    broker: SimulatedBroker,
    /// The headers, besides its number, and the body of each message.
    content: String,
    /// The messages take turns among this many topics.
    topics: usize,
}

fn retaining(count: usize) -> Settings {
    let rule = format!("topics = 't.>'\nretain_messages = {count}");
    let rules = vec![toml::from_str(&rule).unwrap()];
    Settings { rules, ..Settings::for_tests(Formats(&ferrymq_stomp::FORMATS)) }
}

impl Run {
    fn new(settings: fn() -> Settings) -> Self {
        let (disk, now) = (SimulatedDisk::new(0), Now::simulated(Timestamp::MIN));
        let broker = SimulatedBroker::boot(&disk, settings(), now).unwrap();
        Self { disk, settings, broker, content: "persistent:true\n\n".into(), topics: 1 }
    }

    /// Restarts the broker with what its journal has written so far.
    fn crash(&mut self) {
        self.broker =
            SimulatedBroker::boot(&self.disk, (self.settings)(), self.broker.now).unwrap();
    }

    fn rounds(&mut self, count: usize) {
        (0..count).for_each(|_| self.broker.try_round(1).unwrap());
    }

    fn connect(&self) -> ClientSession {
        ClientSession::new(Arc::clone(&self.broker.router), Principal::Broker, self.broker.now)
    }

    fn send(&self, producer: &mut ClientSession, number: usize, within: Option<TransactionId>) {
        let frame = format!("SEND\nn:{number}\nodd:{}\n{}\0", number % 2, self.content).into();
        let incoming = ferrymq_stomp::read_send(frame, &Limits::default(), self.broker.now.wall);
        let topic = producer.resolve(&format!("/topic/t.{}", number % self.topics), None).unwrap();
        producer.send(&topic, incoming.unwrap(), within);
        producer.admit_pending_sends();
    }

    fn publish(&mut self, numbers: Range<usize>) {
        let mut producer = self.connect();
        numbers.for_each(|number| self.send(&mut producer, number, None));
        producer.flush();
    }

    fn subscribe(&self, name: Option<&str>, selector: &str) -> Result<ClientSession, Refusal> {
        let mut client = self.connect();
        let name = name.map(|name| SubscriptionName { scope: Scope::Global, name: name.into() });
        let flow = Flow::Prefetch { messages: usize::MAX, bytes: usize::MAX };
        let request = Subscribe {
            named: name.map(|name| NamedSubscription { name, durable: true, shared: true }),
            selector: Selector::parse(selector, Conversion::Untyped, &Limits::default()).unwrap(),
            start: StartPosition::First,
            ..Subscribe::new(client.resolve("/topic/t.*", None).unwrap(), flow)
        };
        client.subscribe(request)?;
        client.flush();
        Ok(client)
    }

    /// Returns the number of messages in the subscriptions of clients.
    fn depth(&self) -> usize {
        let all = self.broker.router.subscriptions.all();
        all.iter().filter(|queue| !queue.is_retention()).map(|queue| queue.lock().depth()).sum()
    }

    /// Returns the numbers of all the messages that `client` gets.
    fn consume(&mut self, client: &mut ClientSession) -> Vec<usize> {
        let (mut numbers, mut events, mut quiet_rounds) = (Vec::new(), Vec::new(), 0);
        while quiet_rounds < 30 {
            quiet_rounds += 1;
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
                quiet_rounds = 0;
            }
            self.rounds(1);
        }
        numbers
    }
}

#[track_caller]
fn assert_numbers(found: &[usize], expected: impl Iterator<Item = usize>) {
    let expected: Vec<_> = expected.collect();
    let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
    assert_eq!((difference, found.len()), (None, expected.len()));
}

#[test]
fn a_replay_takes_steps_and_gets_the_messages_that_sends_push_out_meanwhile() {
    for topics in [1, 300] {
        let settings = [|| retaining(RETAINED), || retaining(RETAINED / 300)];
        let mut run = Run { topics, ..Run::new(settings[usize::from(topics > 1)]) };
        run.publish(0..RETAINED);
        run.rounds(5);
        let mut first = run.subscribe(Some("first"), "").unwrap();
        assert!(run.depth() < RETAINED / 10);
        run.rounds(1);
        assert!((RETAINED / 10..RETAINED / 2).contains(&run.depth()));

        run.publish(RETAINED..2 * RETAINED);
        // What is kept only for the first replay is no longer retained.
        let mut second = run.subscribe(None, "odd = '1'").unwrap();
        assert_numbers(&run.consume(&mut first), 0..2 * RETAINED);
        assert_numbers(&run.consume(&mut second), (RETAINED + 1..2 * RETAINED).step_by(2));

        // The journal has forgotten those messages too, so higher limits do not bring them back.
        run.settings = || retaining(2 * RETAINED);
        run.crash();
        let _third = run.subscribe(None, "").unwrap();
        run.rounds(10);
        assert_eq!(run.depth(), RETAINED);
    }
}

#[test]
fn a_durable_subscription_gets_each_message_once_after_crashes_during_its_replay() {
    const LIVE: usize = 6000;
    for rounds in 1..5 {
        let mut run = Run::new(|| retaining(RETAINED));
        run.publish(0..RETAINED);
        run.rounds(5);
        let selector = if rounds % 2 == 0 { "odd = '1'" } else { "" };
        run.subscribe(Some("s"), selector).unwrap().close(DetachReason::Clean, false);
        for live in [RETAINED..RETAINED + LIVE, RETAINED + LIVE..RETAINED + LIVE + 10] {
            run.publish(live);
            run.rounds(rounds);
            run.crash();
        }
        let mut client = run.subscribe(Some("s"), selector).unwrap();
        let expected = (0..RETAINED + LIVE + 10).filter(|n| selector.is_empty() || n % 2 == 1);
        assert_numbers(&run.consume(&mut client), expected);
        run.crash();
        run.rounds(10);
        assert_eq!(run.depth(), 0);
    }
}

#[test]
fn delayed_messages_that_become_due_during_a_replay_arrive_once() {
    let mut run = Run::new(|| retaining(RETAINED));
    run.content = "persistent:true\nx-delay:7\n\n".into();
    run.publish(0..RETAINED);
    run.rounds(5);
    let mut client = run.subscribe(Some("s"), "").unwrap();
    assert_numbers(&run.consume(&mut client), 0..RETAINED);
}

#[test]
fn replays_that_run_together_stay_within_the_metadata_budget() {
    const METADATA: usize = 8 * RETAINED * ENTRY_SIZE;
    let mut run = Run::new(|| Settings { metadata: METADATA, ..retaining(RETAINED) });
    run.publish(0..RETAINED);
    run.rounds(5);
    let metadata = Arc::clone(run.broker.router.resources.metadata());
    let before = metadata.used();
    let subscribe = |n: usize| run.subscribe(Some(&n.to_string()), "");
    let leave = |mut client: ClientSession| client.close(DetachReason::Clean, false);
    let results: Vec<_> = (0..20).map(|n| subscribe(n).map(leave)).collect();
    let refusals: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    assert!((13..19).contains(&refusals.len()), "{refusals:?}");
    assert!(refusals.iter().all(|refusal| refusal.to_string().contains("metadata limit")));
    for _ in 0..30 {
        run.rounds(1);
        assert!((before..=METADATA).contains(&metadata.used()), "{}", metadata.used());
    }
    assert_eq!(run.depth(), (20 - refusals.len()) * RETAINED);
}

#[test]
fn a_transactions_paged_out_messages_reach_the_subscriptions_that_begin_before_its_commit() {
    const COUNT: usize = 60;
    // The early subscription is durable if it has a name. The two kinds have different ranges of ids.
    for (is_persistent, early_name) in [(true, Some("early")), (true, None), (false, Some("early"))]
    {
        let mut run = Run::new(|| Settings { memory: 1 << 20, ..retaining(1) });
        run.content = format!("persistent:{is_persistent}\n\n{}", "x".repeat(9000));
        let mut early = run.subscribe(early_name, "odd = '0'").unwrap();
        let mut producer = run.connect();
        let transaction = producer.begin().unwrap();
        for number in 0..COUNT {
            run.send(&mut producer, number, Some(transaction));
            producer.flush();
            run.rounds(1);
        }
        assert!(run.broker.router.memory().used() < COUNT * 9000 / 2);
        let mut plain = run.subscribe(None, "").unwrap();
        let mut selective = run.subscribe(None, "odd = '1'").unwrap();
        run.subscribe(Some("s"), "odd = '1'").unwrap().close(DetachReason::Clean, false);
        producer.commit(transaction);
        producer.flush();
        assert_numbers(&run.consume(&mut early), (0..COUNT).step_by(2));
        assert_numbers(&run.consume(&mut plain), 0..COUNT);
        assert_numbers(&run.consume(&mut selective), (1..COUNT).step_by(2));
        if is_persistent {
            run.crash();
        }
        let mut durable = run.subscribe(Some("s"), "odd = '1'").unwrap();
        assert_numbers(&run.consume(&mut durable), (1..COUNT).step_by(2));
    }
}
