//! Tests of queues and subscriptions that drop their oldest messages when they are full.

use crate::common::{Broker, Stomp, eventually};

const QUEUE: &str = "/queue/q";

fn broker_with(limit: &str) -> Broker {
    let policy = "[[policy]]\nqueues = 'q'\ntopics = 't'\noverflow = 'drop-oldest'";
    Broker::with_settings(&format!("[limits]\nmemory = '4 MiB'\n{policy}\n{limit}"))
}

fn send_numbers(broker: &Broker, to: &str, numbers: std::ops::Range<usize>) {
    let mut producer = Stomp::connect(broker);
    let frame = |n| Stomp::encode("SEND", &[("destination", to)], format!("{n:<200}"));
    producer.write_bytes(numbers.flat_map(frame).collect::<Vec<_>>());
    producer.disconnect();
}

fn numbers(consumer: &mut Stomp, count: usize) -> Vec<usize> {
    consumer.texts(count).iter().map(|text| text.trim().parse().unwrap()).collect()
}

#[test]
fn a_full_queue_keeps_its_newest_messages_through_a_crash_and_counts_the_others() {
    let mut broker = broker_with("max_messages = 20000");
    send_numbers(&broker, QUEUE, 0..30_000);
    assert_eq!(broker.json("/api/queues/q")["counts"]["overflow_dropped"], 10_000);
    let metrics = broker.get("/metrics", "Host: localhost\r\n");
    assert!(metrics.contains("ferrymq_queue_overflow_dropped_total{queue=\"q\"} 10000"));
    assert!(metrics.contains("ferrymq_overflow_dropped_total 10000"));

    broker.crash_and_restart();
    send_numbers(&broker, QUEUE, 30_000..30_002);
    assert_eq!(broker.depth("q"), 20_000);
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[("ack", "auto")]);
    assert!(numbers(&mut consumer, 20_000).into_iter().eq(10_002..30_002));
}

#[test]
fn only_ready_messages_count_and_the_oldest_goes_whatever_its_priority() {
    let broker = broker_with("max_messages = 2");
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[("prefetch-count", "3")]);
    let mut producer = Stomp::connect(&broker);
    producer.request("BEGIN", &[("transaction", "t")], "");
    ["a", "b", "c"].iter().for_each(|body| producer.send(QUEUE, &[("transaction", "t")], body));
    producer.request("COMMIT", &[("transaction", "t")], "");
    let unacked = [(); 3].map(|()| consumer.receive());
    producer.send(QUEUE, &[("x-delay", "600000")], "later");
    for (priority, body) in [("9", "d"), ("0", "e"), ("4", "f")] {
        producer.send(QUEUE, &[("priority", priority)], body);
    }
    assert_eq!(broker.depth("q"), 6);
    unacked.iter().for_each(|message| consumer.ack(message));
    assert_eq!(consumer.texts(2), ["f", "e"]);
}

#[test]
fn a_message_that_can_never_fit_is_refused_by_a_queue_and_pushes_nothing_out() {
    let broker = broker_with("max_bytes = '1000 B'");
    Stomp::consumer(&broker, "t::s", &[]).disconnect();
    send_numbers(&broker, "/queue/q,/topic/t", 0..10);
    let (kept, large) = (broker.depth("q"), "x".repeat(1000));
    assert!((1..5).contains(&kept), "{kept}");

    let mut producer = Stomp::connect(&broker);
    producer.send("/topic/t", &[], &large);
    let answer = producer.round_trip("SEND", &[("destination", QUEUE)], &large);
    assert!(answer.header("message").unwrap().contains("can never fit"), "{answer:?}");
    let topic = broker.json("/api/topics/t");
    assert_eq!((broker.depth("q"), topic["messages"].as_u64()), (kept, Some(kept)));
    assert_eq!(topic["counts"]["overflow_dropped"], 11 - kept);
}

#[test]
fn a_full_subscription_does_not_keep_messages_from_the_others() {
    let mut broker = broker_with("max_messages = 3");
    Stomp::consumer(&broker, "t::away", &[]).disconnect();
    let mut live = Stomp::consumer(&broker, "/topic/t", &[]);
    send_numbers(&broker, "/topic/t", 0..50);
    assert!(numbers(&mut live, 50).into_iter().eq(0..50));
    eventually("the drops are counted", || broker.statistic("counts/overflow_dropped") == 47);
    broker.crash_and_restart();
    assert_eq!(numbers(&mut Stomp::consumer(&broker, "t::away", &[]), 3), [47, 48, 49]);
}
