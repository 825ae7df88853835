//! A refusal pauses a bridge, unless the message is shown to be at fault.

use rand::prelude::*;

use crate::common::*;
use crate::mock::{Answer, MockTarget};
use crate::rig::*;

const QUEUES: [&str; 2] = ["/queue/from", "/queue/to"];

fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|n| n.to_string()).collect()
}

/// A broker with a bridge to `target`, which has been sent `texts`.
fn source_with(texts: &[String], target: &MockTarget, keys: &str) -> Broker {
    let (url, keys) = (format!("stomp://{}", target.address), format!("local = 'from'\n{keys}"));
    let near = Broker::with_settings(&bridge(&url, "out", &keys));
    let mut producer = Stomp::connect(&near);
    texts.iter().for_each(|text| producer.send(QUEUES[0], &[], text));
    near
}

#[test]
fn a_full_queue_pauses_the_bridge_and_all_crosses_once_there_is_room() {
    every_way(|protocol, direction| {
        let policy = "[[policy]]\nqueues = 'to'\nmax_messages = 10";
        let rig = Rig::new(protocol, direction, QUEUES, "", policy);
        let mut producer = Stomp::connect(rig.source());
        numbers(50).iter().for_each(|text| producer.send(QUEUES[0], &[], text));
        eventually("the rest wait", || rig.source().depth("from") == 40);
        assert_eq!(rig.target().depth("to"), 10);

        let mut texts = Stomp::consumer(rig.target(), QUEUES[1], &[("ack", "auto")]).texts(50);
        texts.sort_by_key(|text| text.parse::<u32>().unwrap());
        assert_eq!(texts, numbers(50));
        assert_eq!(state(&rig.near)["dead_lettered"], 0);
        // To reconnect would make the source count a redelivery.
        assert!(direction == "out" || state(&rig.near)["outages"] == 0);
    });
}

#[test]
fn a_message_that_could_never_fit_in_the_queue_is_dead_lettered() {
    every_way(|protocol, direction| {
        let policy = "[[policy]]\nqueues = 'to'\nmax_bytes = 10000";
        let rig = Rig::new(protocol, direction, QUEUES, "", policy);
        let (mut producer, large) = (Stomp::connect(rig.source()), "x".repeat(20_000));
        ["before", &large, "after"].iter().for_each(|text| producer.send(QUEUES[0], &[], text));
        assert_eq!(Stomp::consumer(rig.target(), QUEUES[1], &[]).texts(2), ["before", "after"]);
        let local = if direction == "out" { "DLQ.from" } else { "DLQ.to" };
        assert_eq!(Stomp::consumer(&rig.near, local, &[]).texts(1), [large]);
    });
}

#[test]
fn a_queue_that_has_room_only_for_smaller_messages_does_not_condemn_a_large_one() {
    every_way(|protocol, direction| {
        let policy = "[[policy]]\nqueues = 'to'\nmax_bytes = 10000";
        let rig = Rig::new(protocol, direction, QUEUES, "", policy);
        let mut producer = Stomp::connect(rig.source());
        let texts = ["a".repeat(6000), "b".repeat(6000), "small".into()];
        texts.iter().for_each(|text| producer.send(QUEUES[0], &[], text));
        eventually("the first has crossed", || rig.source().depth("from") < 3);
        if direction == "out" {
            eventually("it has been retried", || state(&rig.near)["outages"].as_u64() >= Some(7));
        }

        let mut received = Stomp::consumer(rig.target(), QUEUES[1], &[("ack", "auto")]).texts(3);
        received.sort();
        assert_eq!(received, texts);
    });
}

#[test]
fn an_unknown_refusal_of_every_message_loses_nothing() {
    let target = MockTarget::start(|_| Answer::Refuse);
    let near = source_with(&numbers(5), &target, "");
    eventually("it has been retried", || state(&near)["outages"].as_u64() >= Some(7));
    assert_eq!((near.depth("from"), near.depth("DLQ.from")), (5, 0));
    assert!(state(&near)["last_error"].to_string().contains("E4711"));
}

#[test]
fn a_target_that_finds_room_for_one_message_now_and_then_has_none_dead_lettered() {
    let mut dice = StdRng::seed_from_u64(1);
    let target =
        MockTarget::start(
            move |_| if dice.random_ratio(1, 3) { Answer::Accept } else { Answer::Refuse },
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
        eventually("it has been retried", || state(&near)["outages"].as_u64() >= Some(4));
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
