//! Tests of back-pressure when unconsumed messages fill the memory limit and cannot go to disk.

use crate::common::{Broker, KIB, Stomp, eventually, expect_in_order, flood, numbered};

fn wait_for_memory_alarm(broker: &Broker) {
    let health = || broker.get("/healthz", "Host: localhost\r\n");
    eventually("the memory alarm is raised", || health().contains("producers may be waiting"));
}

#[test]
fn a_producer_waits_for_its_consumer_while_other_queues_flow() {
    let broker = Broker::with_settings("in_memory = true\n[limits]\nmemory = '16 MiB'");
    let idle = broker.resident_bytes();
    let producer = Stomp::connect(&broker);
    let sending = flood(&producer, (0..12_800).map(|n| numbered("backlog", &[], n, 16 * KIB)));
    wait_for_memory_alarm(&broker);

    let mut other = Stomp::consumer(&broker, "other", &[("ack", "auto")]);
    for _ in 0..100 {
        other.send("other", &[], "flows");
        other.receive();
    }
    assert!(!sending.is_finished());
    assert!(broker.resident_bytes() < idle + 100 * KIB * KIB);
    expect_in_order(&mut Stomp::consumer(&broker, "backlog", &[("ack", "auto")]), 0..12_800);
    sending.join().unwrap();
}

#[test]
fn a_send_that_waits_too_long_is_refused_with_the_reason() {
    let broker =
        Broker::with_settings("in_memory = true\n[limits]\nmemory = '1 MiB'\nsend_wait = '200ms'");
    let mut producer = Stomp::connect(&broker);
    let mut send = || producer.round_trip("SEND", &[("destination", "q")], "x".repeat(200 * KIB));
    let error = (0..10).map(|_| send()).find(|answer| answer.command == "ERROR").unwrap();
    assert!(error.text().contains("memory limit of 1.0 MiB"), "{error:?}");
    broker.wait_for_log("memory limit of 1.0 MiB");
}

#[test]
fn a_blocked_send_does_not_deadlock_with_the_acks_that_follow_it() {
    let broker = Broker::with_settings("in_memory = true\n[limits]\nmemory = '1 MiB'");
    let mut client = Stomp::consumer(&broker, "q", &[("prefetch-count", "1")]);
    client.write_bytes((0..100).flat_map(|n| numbered("q", &[], n, 32 * KIB)).collect::<Vec<_>>());
    for n in 0..100 {
        let message = client.receive();
        assert_eq!(message.header("n"), Some(&*n.to_string()));
        client.write("ACK", &[("id", message.header("ack").unwrap())], "");
    }
}

fn forward(client: &mut Stomp, headers: &[(&str, &str)]) {
    let message = client.receive();
    let to = [&[("destination", "out")], headers].concat();
    client.write("SEND", &to, &message.body);
    client.write("ACK", &[("id", message.header("ack").unwrap())], "");
}

#[test]
fn an_ack_is_discarded_if_the_blocked_send_before_it_is_refused() {
    let broker = Broker::with_settings("[limits]\ndisk_free = '1000 PB'\nsend_wait = '300ms'");
    let mut forwarder = Stomp::consumer(&broker, "in", &[("prefetch-count", "1")]);
    let (bodies, non_persistent) = (["done", "first", "second"], [("persistent", "false")]);
    bodies.iter().for_each(|body| forwarder.send("in", &non_persistent, body));
    forward(&mut forwarder, &non_persistent);
    // These sends are blocked by the disk alarm, while the consumer keeps receiving.
    (0..2).for_each(|_| forward(&mut forwarder, &[]));
    forwarder.write("DISCONNECT", &[("receipt", "all done")], "");
    assert!(forwarder.expect("ERROR").text().contains("waited"));
    assert_eq!(Stomp::consumer(&broker, "in", &[]).texts(2), bodies[1..]);
    assert_eq!(broker.depth("out"), 1);
}

#[test]
fn an_acknowledgement_that_waits_behind_a_send_takes_effect_with_it() {
    let broker = Broker::with_settings("in_memory = true\n[limits]\nmemory = '1 MiB'");
    let mut forwarder = Stomp::consumer(&broker, "in", &[]);
    [0, 1].iter().for_each(|_| forwarder.send("in", &[], vec![b'x'; 100 * KIB]));
    // With this message, the memory limit is exceeded by more than sends followed by an ack may.
    Stomp::connect(&broker).send("ballast", &[], vec![b'x'; 8 * KIB * KIB - KIB]);
    let first = forwarder.receive();
    (0..9).for_each(|_| forwarder.write("SEND", &[("destination", "out")], &first.body));
    forwarder.write("ACK", &[("id", first.header("ack").unwrap())], "");
    forward(&mut forwarder, &[]);
    forwarder.write("DISCONNECT", &[("receipt", "all done")], "");
    forwarder.expect_silence();
    assert_eq!(broker.depth("in"), 2);
    Stomp::consumer(&broker, "ballast", &[("ack", "auto")]).receive();
    forwarder.expect("RECEIPT");
    eventually("both messages are forwarded", || {
        [broker.depth("in"), broker.depth("out")] == [0, 10]
    });
}

#[test]
fn a_stalled_subscriber_is_cut_off_and_the_others_get_everything() {
    let broker = Broker::with_settings("in_memory = true\n[limits]\nmemory = '8 MiB'");
    let mut stalled = Stomp::consumer(&broker, "/topic/t", &[("prefetch-count", "1")]);
    let mut healthy = Stomp::consumer(&broker, "/topic/t", &[("ack", "auto")]);
    let publisher = Stomp::connect(&broker);
    let sending = flood(&publisher, (0..2000).map(|n| numbered("/topic/t", &[], n, 16 * KIB)));
    expect_in_order(&mut healthy, 0..2000);
    sending.join().unwrap();
    stalled.receive();
    assert!(stalled.expect("ERROR").text().contains("has stalled"));
}

#[test]
fn small_queued_messages_do_not_pin_their_read_buffers() {
    let broker = Broker::with_settings("in_memory = true\n[limits]\nmemory = '32 MiB'");
    let mut consumer = Stomp::consumer(&broker, "fast", &[("ack", "auto")]);
    let producer = Stomp::connect(&broker);
    let pair = |n| [numbered("slow", &[], n, 10), numbered("fast", &[], n, 64 * KIB)].concat();
    let sending = flood(&producer, (0..2000).map(pair));
    expect_in_order(&mut consumer, 0..2000);
    sending.join().unwrap();
    eventually("only the small messages are held", || {
        (1 << 10..1 << 20).contains(&broker.statistic("memory_used"))
    });
    expect_in_order(&mut Stomp::consumer(&broker, "slow", &[("ack", "auto")]), 0..2000);
}
