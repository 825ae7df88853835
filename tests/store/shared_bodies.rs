//! Tests that a body is stored once, however many queues it joins.

use crate::common::{Broker, KIB, Stomp, eventually};
use crate::helpers::*;

const MARK: &str = "<the body>";

fn body() -> String {
    MARK.to_owned() + &"x".repeat(64 * KIB)
}

fn stored_copies(broker: &Broker) -> usize {
    let count =
        |bytes: Vec<u8>| bytes.windows(MARK.len()).filter(|it| *it == MARK.as_bytes()).count();
    read_segments(&broker.data_dir()).into_values().map(count).sum()
}

#[test]
fn a_send_to_many_queues_stores_one_body_that_each_delivers_after_a_crash() {
    let mut broker = Broker::start();
    let queues: Vec<_> = (0..10).map(|n| format!("q{n}")).collect();
    Stomp::connect(&broker).send(&queues.join(","), &[], body());
    assert_eq!(stored_copies(&broker), 1);
    for queue in &queues {
        broker.crash_and_restart();
        let mut consumer = Stomp::consumer(&broker, queue, &[]);
        let message = consumer.receive();
        assert!(message.text() == body());
        assert_eq!(message.header("destination"), Some(queue.as_str()));
        consumer.ack(&message);
    }
}

#[test]
fn a_dead_letter_keeps_the_body_that_was_stored_for_its_queue() {
    for is_read_back in [false, true] {
        let mut broker = Broker::start();
        Stomp::connect(&broker).send("q", &[], body());
        if is_read_back {
            broker.crash_and_restart();
        }
        let mut consumer = Stomp::consumer(&broker, "q", &[]);
        let message = consumer.receive();
        let reject = [("id", message.header("ack").unwrap()), ("requeue", "false")];
        consumer.request("NACK", &reject, "");
        eventually("the message is dead-lettered", || broker.depth("DLQ.q") == 1);
        assert_eq!(stored_copies(&broker), 1);

        broker.stop_and_restart();
        let letter = Stomp::consumer(&broker, "DLQ.q", &[]).receive();
        assert!(letter.text() == body());
        assert_eq!(letter.header("original-destination"), Some("/queue/q"));
    }
}
