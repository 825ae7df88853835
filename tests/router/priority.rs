//! Tests of consumer priority.

use crate::common::{Broker, Stomp};

const QUEUE: &str = "/queue/q";
const EXCLUSIVE: (&str, &str) = ("activemq.exclusive", "true");

fn consumer(broker: &Broker, priority: &str, prefetch: &str) -> Stomp {
    Stomp::consumer(broker, QUEUE, &[("x-priority", priority), ("prefetch-count", prefetch)])
}

fn send(broker: &Broker, bodies: &[&str]) {
    let mut producer = Stomp::connect(broker);
    bodies.iter().for_each(|body| producer.send(QUEUE, &[], body));
}

#[test]
fn a_lower_priority_gets_only_what_the_higher_ones_have_no_room_for() {
    let broker = Broker::start();
    let (mut low, mut plain) = (consumer(&broker, "-5", "9"), consumer(&broker, "0", "1"));
    let (mut first, mut second) = (consumer(&broker, "7", "2"), consumer(&broker, "7", "2"));
    send(&broker, &["a", "b", "c", "d", "e", "f"]);
    let oldest = first.receive();
    assert_eq!([oldest.text(), first.receive().text()], ["a", "c"]);
    assert_eq!(second.texts(2), ["b", "d"]);
    assert_eq!([plain.texts(1), low.texts(1)], [["e"], ["f"]]);

    first.ack(&oldest);
    send(&broker, &["g", "h"]);
    assert_eq!([first.texts(1), low.texts(1)], [["g"], ["h"]]);
    let listed = broker.json("/api/queues/q/consumers");
    assert_eq!([0, 1, 2].map(|index| listed["items"][index]["priority"].clone()), [-5, 0, 7]);
    assert_eq!(listed["items"][0]["access"], "compete");
}

#[test]
fn a_lower_priority_gets_what_the_selector_of_a_higher_one_leaves() {
    let broker = Broker::start();
    let mut low = consumer(&broker, "0", "9");
    let mut high = Stomp::consumer(&broker, QUEUE, &[("x-priority", "1"), ("selector", "n = 1")]);
    let mut producer = Stomp::connect(&broker);
    for (n, body) in [("0", "a"), ("1", "b"), ("0", "c"), ("1", "d")] {
        producer.send(QUEUE, &[("n", n)], body);
    }
    assert_eq!([high.texts(2), low.texts(2)], [["b", "d"], ["a", "c"]]);
}

#[test]
fn a_new_group_goes_to_the_highest_priority_and_an_old_one_stays() {
    let broker = Broker::start();
    let (mut low, mut producer) = (consumer(&broker, "0", "9"), Stomp::connect(&broker));
    producer.send(QUEUE, &[("JMSXGroupID", "old")], "old 1");
    let mut high = consumer(&broker, "1", "9");
    for (group, body) in [("x", "x 1"), ("old", "old 2"), ("y", "y 1")] {
        producer.send(QUEUE, &[("JMSXGroupID", group)], body);
    }
    assert_eq!([high.texts(2), low.texts(2)], [["x 1", "y 1"], ["old 1", "old 2"]]);
}

#[test]
fn a_higher_exclusive_consumer_takes_over_once_the_active_one_has_settled() {
    let broker = Broker::start();
    let exclusive =
        |priority| Stomp::consumer(&broker, QUEUE, &[EXCLUSIVE, ("x-priority", priority)]);
    let mut low = exclusive("1");
    send(&broker, &["a"]);
    let unacked = low.receive();
    let (mut middle, mut high) = (exclusive("2"), exclusive("3"));
    send(&broker, &["b"]);
    high.expect_silence();
    low.ack(&unacked);
    assert_eq!(high.texts(1), ["b"]);

    high.disconnect();
    assert_eq!(middle.texts(1), ["b"]);
    low.expect_silence();
}

#[test]
fn the_active_exclusive_consumer_goes_on_if_its_successor_leaves_first() {
    let broker = Broker::start();
    let mut low = Stomp::consumer(&broker, QUEUE, &[EXCLUSIVE]);
    send(&broker, &["a"]);
    assert_eq!(low.texts(1), ["a"]);
    let high = Stomp::consumer(&broker, QUEUE, &[EXCLUSIVE, ("x-priority", "1")]);
    send(&broker, &["b"]);
    high.disconnect();
    assert_eq!(low.texts(1), ["b"]);
}

#[test]
fn a_backlog_that_is_read_from_disk_goes_to_the_highest_priority_first() {
    let mut broker = Broker::start();
    send(&broker, &["a", "b", "c"]);
    broker.stop_and_restart();
    let subscribe = |id, priority| {
        let headers = [("id", id), ("x-priority", priority), ("prefetch-count", "2")];
        let usual = [("destination", QUEUE), ("ack", "client-individual")];
        Stomp::encode("SUBSCRIBE", &[&headers[..], &usual].concat(), "")
    };
    let mut client = Stomp::connect(&broker);
    client.write_bytes([subscribe("high", "1"), subscribe("low", "0")].concat());
    let mut received = [(); 3].map(|()| {
        let message = client.receive();
        format!("{} {}", message.text(), message.header("subscription").unwrap())
    });
    received.sort();
    assert_eq!(received, ["a high", "b high", "c low"]);
}
