//! Tests that a refusal by the target pauses a bridge, unless the message itself is the cause.

use rand::prelude::*;

use crate::common::*;
use crate::fixture::*;
use crate::mock::{Answer, MockTarget};

const QUEUES: [&str; 2] = ["/queue/from", "/queue/to"];

fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|n| n.to_string()).collect()
}

/// Starts a broker with a bridge to `target`, and sends `texts` to the bridge's source queue.
fn source_with(texts: &[String], target: &MockTarget, keys: &str) -> Broker {
    let (url, keys) = (format!("stomp://{}", target.address), format!("local = 'from'\n{keys}"));
    let near = Broker::with_settings(&bridge(&url, "out", &keys));
    let mut producer = Stomp::connect(&near);
    texts.iter().for_each(|text| producer.send(QUEUES[0], &[], text));
    near
}

#[test]
fn a_full_target_queue_pauses_the_bridge_until_there_is_room() {
    for_each_protocol_and_direction(|protocol, direction| {
        let policy = "[[policy]]\nqueues = 'to'\nmax_messages = 10";
        let fixture = BridgeFixture::new(protocol, direction, QUEUES, "", policy);
        let mut producer = Stomp::connect(fixture.source());
        numbers(50).iter().for_each(|text| producer.send(QUEUES[0], &[], text));
        eventually("the remaining messages wait at the source", || {
            fixture.source().depth("from") == 40
        });
        assert_eq!(fixture.target().depth("to"), 10);

        let mut texts = Stomp::consumer(fixture.target(), QUEUES[1], &[("ack", "auto")]).texts(50);
        texts.sort_by_key(|text| text.parse::<u32>().unwrap());
        assert_eq!(texts, numbers(50));
        assert_eq!(state(&fixture.near)["dead_lettered"], 0);
        // An inbound bridge must stay connected, or the source would count a redelivery.
        assert!(direction == "out" || state(&fixture.near)["outages"] == 0);
    });
}

#[test]
fn a_message_that_could_never_fit_in_the_queue_is_dead_lettered() {
    for_each_protocol_and_direction(|protocol, direction| {
        let policy = "[[policy]]\nqueues = 'to'\nmax_bytes = 10000";
        let fixture = BridgeFixture::new(protocol, direction, QUEUES, "", policy);
        let (mut producer, large) = (Stomp::connect(fixture.source()), "x".repeat(20_000));
        ["before", &large, "after"].iter().for_each(|text| producer.send(QUEUES[0], &[], text));
        assert_eq!(Stomp::consumer(fixture.target(), QUEUES[1], &[]).texts(2), ["before", "after"]);
        let local = if direction == "out" { "DLQ.from" } else { "DLQ.to" };
        assert_eq!(Stomp::consumer(&fixture.near, local, &[]).texts(1), [large]);
    });
}

#[test]
fn a_large_message_is_not_dead_lettered_while_only_smaller_ones_fit() {
    for_each_protocol_and_direction(|protocol, direction| {
        let policy = "[[policy]]\nqueues = 'to'\nmax_bytes = 10000";
        let fixture = BridgeFixture::new(protocol, direction, QUEUES, "", policy);
        let mut producer = Stomp::connect(fixture.source());
        let texts = ["a".repeat(6000), "b".repeat(6000), "small".into()];
        texts.iter().for_each(|text| producer.send(QUEUES[0], &[], text));
        eventually("the first message is forwarded", || fixture.source().depth("from") < 3);
        if direction == "out" {
            eventually("the bridge has retried", || {
                state(&fixture.near)["outages"].as_u64() >= Some(7)
            });
        }

        let mut received =
            Stomp::consumer(fixture.target(), QUEUES[1], &[("ack", "auto")]).texts(3);
        received.sort();
        assert_eq!(received, texts);
    });
}

#[test]
fn an_unknown_refusal_of_every_message_loses_nothing() {
    let target = MockTarget::start(|_| Answer::Refuse);
    let near = source_with(&numbers(5), &target, "");
    eventually("the bridge has retried", || state(&near)["outages"].as_u64() >= Some(7));
    assert_eq!((near.depth("from"), near.depth("DLQ.from")), (5, 0));
    assert!(state(&near)["last_error"].to_string().contains("E4711"));
}

#[test]
fn intermittent_refusals_dead_letter_no_message() {
    let mut rng = StdRng::seed_from_u64(1);
    let target =
        MockTarget::start(
            move |_| if rng.random_ratio(1, 3) { Answer::Accept } else { Answer::Refuse },
        );
    let near = source_with(&numbers(20), &target, "");
    eventually("the source is empty", || near.depth("from") == 0);
    assert_eq!((target.accepted().len(), near.depth("DLQ.from")), (20, 0));
}

#[test]
fn more_faulty_messages_than_the_window_holds_do_not_block_those_behind() {
    for hangs_up in [false, true] {
        let target = MockTarget::start(move |text| match text {
            "good" => Answer::Accept,
            _ if hangs_up => Answer::HangUp,
            _ => Answer::Refuse,
        });
        let texts = [numbers(20), vec!["good".into()]].concat();
        let keys = "window = 2\n[[policy]]\nqueues = 'from'\nmax_failures = 1";
        let near = source_with(&texts, &target, keys);
        eventually("the source is empty", || near.depth("from") == 0);
        assert_eq!(target.accepted(), ["good"]);
        assert_eq!(Stomp::consumer(&near, "DLQ.from", &[]).texts(20), numbers(20));
    }
}

#[test]
fn a_message_refused_for_its_user_id_is_dead_lettered_once_another_is_accepted() {
    let users = Users::of(&[&["ferry", "--send", "to"], &["root", "--admin"]]);
    for from in [QUEUES[0], "/topic/from"] {
        let far = Broker::with_settings(&users.setting());
        let url = format!("amqp://ferry:{PASSWORD}@{}", far.address);
        let keys = format!("local = '{from}'\nremote = 'to'");
        let near = Broker::with_settings(&bridge(&url, "out", &keys));
        let mut producer = Stomp::connect(&near);
        // The bridge's user is not trusted to pass this on.
        producer.send(from, &[("JMSXUserID", "alice")], "forbidden");
        eventually("the bridge has retried", || state(&near)["outages"].as_u64() >= Some(4));
        assert_eq!(state(&near)["dead_lettered"], 0);

        numbers(100).iter().for_each(|text| producer.send(from, &[], text));
        let dead = Stomp::consumer(&near, "DLQ.from", &[]).receive();
        assert_eq!(dead.text(), "forbidden");
        assert!(dead.header("dead-letter-reason").unwrap().contains("alice"), "{dead:?}");
        let mut consumer = Stomp::connect_with(&far, &[("login", "root"), ("passcode", PASSWORD)]);
        consumer.subscribe(QUEUES[1], &[]);
        assert_eq!(consumer.texts(100), numbers(100));
        consumer.expect_silence();
    }
}
