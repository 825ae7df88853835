//! Tests of queue order, competing consumers and redelivery.

use crate::common::{Broker, Stomp};

const QUEUE: &str = "/queue/q";

fn filled(bodies: &[&str]) -> Broker {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    bodies.iter().for_each(|body| producer.send(QUEUE, &[], body));
    broker
}

#[test]
fn every_address_form_names_the_same_queue_and_topics_are_separate() {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    producer.send("/topic/a", &[], "elsewhere");
    let spellings = ["/queue/a", "queue://a", "/queues/a", "/amq/queue/a", "a"];
    spellings.iter().for_each(|spelling| producer.send(spelling, &[], spelling));
    assert_eq!(Stomp::consumer(&broker, "a", &[]).texts(5), spellings);
}

#[test]
fn messages_are_ordered_by_priority_and_then_by_arrival() {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    for (priority, body) in [("0", "e"), ("4", "c"), ("9", "a"), ("4", "d"), ("9", "b")] {
        producer.send(QUEUE, &[("priority", priority)], body);
    }
    assert_eq!(Stomp::consumer(&broker, QUEUE, &[]).texts(5), ["a", "b", "c", "d", "e"]);
}

#[test]
fn consumers_with_credit_are_served_round_robin() {
    let broker = Broker::start();
    let mut narrow = Stomp::consumer(&broker, QUEUE, &[("prefetch-count", "2")]);
    let mut wide = Stomp::consumer(&broker, QUEUE, &[]);
    let mut producer = Stomp::connect(&broker);
    (0..7).for_each(|n| producer.send(QUEUE, &[], n.to_string()));
    assert_eq!(narrow.texts(2), ["0", "2"]);
    assert_eq!(wide.texts(5), ["1", "3", "4", "5", "6"]);
}

#[test]
fn unacknowledged_messages_regain_their_place_marked_as_redelivered() {
    let broker = filled(&["a", "b", "c", "d"]);
    let mut first = Stomp::consumer(&broker, QUEUE, &[("prefetch-count", "3")]);
    let unacked = [first.receive(), first.receive(), first.receive()];
    let ack = Stomp::encode("ACK", &[("id", unacked[1].header("ack").unwrap())], "");
    first.write_bytes([ack, Stomp::encode("DISCONNECT", &[("receipt", "bye")], "")].concat());
    first.expect("RECEIPT");

    let mut second = Stomp::consumer(&broker, QUEUE, &[]);
    for (body, redelivered) in [("a", "true"), ("c", "true"), ("d", "false")] {
        let message = second.receive();
        assert_eq!((message.text(), message.header("redelivered")), (body, Some(redelivered)));
    }
}

#[test]
fn an_exclusive_consumer_gets_everything_until_the_next_takes_over() {
    let broker = Broker::start();
    let mut ordinary = Stomp::consumer(&broker, QUEUE, &[]);
    let mut active = Stomp::consumer(&broker, QUEUE, &[("activemq.exclusive", "true")]);
    let mut standby = Stomp::consumer(&broker, "/queue/q?consumer.exclusive=true", &[]);
    let mut producer = Stomp::connect(&broker);
    ["a", "b"].iter().for_each(|body| producer.send(QUEUE, &[], body));
    assert_eq!(active.texts(2), ["a", "b"]);
    drop(active);
    assert_eq!(standby.texts(2), ["a", "b"]);
    ordinary.expect_silence();
    standby.disconnect();
    assert_eq!(ordinary.texts(2), ["a", "b"]);
}

#[test]
fn a_selector_finds_its_messages_deep_in_a_backlog_and_leaves_the_rest() {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    let send = |n: u32| {
        Stomp::encode("SEND", &[("destination", QUEUE), ("n", &n.to_string())], n.to_string())
    };
    producer.write_bytes((0..40_000).flat_map(send).collect::<Vec<_>>());
    producer.sync();
    let mut selective_consumer = Stomp::consumer(&broker, QUEUE, &[("selector", "n % 19000 = 1")]);
    assert_eq!(selective_consumer.texts(3), ["1", "19001", "38001"]);
    assert_eq!(Stomp::consumer(&broker, QUEUE, &[]).texts(3), ["0", "2", "3"]);
}

#[test]
fn a_selector_sees_a_message_that_is_requeued_behind_its_cursor() {
    let broker = filled(&["a"]);
    let mut first = Stomp::consumer(&broker, QUEUE, &[]);
    first.receive();
    let mut selective_consumer =
        Stomp::consumer(&broker, QUEUE, &[("selector", "JMSPriority = 4")]);
    Stomp::connect(&broker).send(QUEUE, &[], "b");
    first.disconnect();
    let mut texts = selective_consumer.texts(2);
    texts.sort();
    assert_eq!(texts, ["a", "b"]);
}

#[test]
fn a_last_value_replaces_only_a_message_that_waits() {
    let mut broker = Broker::start();
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[("prefetch-count", "2")]);
    let mut producer = Stomp::connect(&broker);
    let send = |(name, body)| {
        Stomp::encode("SEND", &[("destination", QUEUE), ("_AMQ_LVQ_NAME", name)], body)
    };
    let sends = [("x", "x1"), ("x", "x2"), ("x", "x3"), ("y", "y1"), ("x", "x4")];
    producer.write_bytes(sends.map(send).concat());
    producer.sync();
    assert_eq!(consumer.texts(2), ["x1", "x2"]);
    broker.crash_and_restart();
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[]);
    assert_eq!(consumer.texts(2), ["y1", "x4"]);
    consumer.expect_silence();
}

#[test]
fn a_full_queue_refuses_rather_than_drops() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nmax_messages = 2");
    let mut producer = Stomp::connect(&broker);
    ["a", "b"].iter().for_each(|body| producer.send(QUEUE, &[], body));
    let error = producer.round_trip("SEND", &[("destination", "/queue/other,/queue/q")], "c");
    assert!(error.text().contains("its limit is 2 messages"), "{error:?}");
    Stomp::consumer(&broker, "/queue/other", &[]).expect_silence();

    let mut consumer = Stomp::consumer(&broker, QUEUE, &[]);
    let first = consumer.receive();
    consumer.ack(&first);
    consumer.send(QUEUE, &[], "d");
    assert_eq!(consumer.texts(2), ["b", "d"]);
}

#[test]
fn sends_that_race_with_the_removal_of_an_idle_queue_are_kept() {
    let mut broker = Broker::with_settings("[[policy]]\nqueues = '>'\nidle_timeout = '1ms'");
    let mut client = Stomp::connect(&broker);
    for n in 0..100 {
        client.send(QUEUE, &[], n.to_string());
        client.subscribe(QUEUE, &[]);
        let message = client.receive();
        assert_eq!(message.text(), n.to_string());
        client.ack(&message);
        client.request("UNSUBSCRIBE", &[("id", "0")], "");
        std::thread::sleep(std::time::Duration::from_micros(20 * n));
    }
    client.send(QUEUE, &[], "last");
    broker.crash_and_restart();
    assert_eq!(Stomp::consumer(&broker, QUEUE, &[]).texts(1), ["last"]);
}
