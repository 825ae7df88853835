//! Tests of the acknowledgement time-out.

use crate::common::{Broker, Frame, Stomp, eventually};

const QUEUE: &str = "/queue/q";
const SHORT: (&str, &str) = ("x-consumer-timeout", "100");

fn send(broker: &Broker, bodies: &[&str]) {
    let mut producer = Stomp::connect(broker);
    bodies.iter().for_each(|body| producer.send(QUEUE, &[], body));
}

fn ack_in_transaction(consumer: &mut Stomp, message: &Frame) {
    consumer.request("ACK", &[("id", message.header("ack").unwrap()), ("transaction", "t")], "");
}

#[test]
fn an_overdue_message_goes_to_another_consumer_and_the_late_ack_changes_nothing() {
    let broker = Broker::start();
    let mut hung = Stomp::consumer(&broker, QUEUE, &[SHORT, ("x-priority", "1")]);
    let mut healthy = Stomp::consumer(&broker, QUEUE, &[]);
    send(&broker, &["a"]);
    let (overdue, again) = (hung.receive(), healthy.receive());
    assert_eq!((again.text(), again.header("redelivered")), ("a", Some("true")));
    assert_eq!(broker.json("/api/queues/q/consumers")["items"][0]["unresponsive"], true);
    assert_eq!(broker.json("/api/queues/q/messages")["items"][0]["failures"], 1);
    broker.wait_for_log("after their ack_timeout");

    hung.ack(&overdue);
    assert_eq!(broker.depth("q"), 1);
    assert_eq!(broker.json("/api/queues/q/consumers")["items"][0]["unresponsive"], false);
    healthy.ack(&again);
    send(&broker, &["b"]);
    assert_eq!(hung.texts(1), ["b"]);
}

#[test]
fn time_outs_count_as_failures_across_a_restart_and_end_in_a_dead_letter() {
    let policy = "[[policy]]\nqueues = 'q'\nack_timeout = '100ms'\nmax_failures = 2";
    let mut broker = Broker::with_settings(policy);
    let mut hung = Stomp::consumer(&broker, QUEUE, &[]);
    // This consumer has no time-out, and keeps the message until the restart.
    let mut patient = Stomp::consumer(&broker, QUEUE, &[("x-consumer-timeout", "0")]);
    send(&broker, &["a"]);
    assert_eq!([hung.texts(1), patient.texts(1)], [["a"], ["a"]]);
    hung.disconnect();
    broker.stop_and_restart();

    let mut hung = Stomp::consumer(&broker, QUEUE, &[]);
    assert_eq!(hung.texts(1), ["a"]);
    let letter = Stomp::consumer(&broker, "/queue/DLQ.q", &[]).receive();
    let reason = "delivery failed 2 times, the last time by ack_timeout";
    assert_eq!(letter.header("dead-letter-reason"), Some(reason));
    hung.expect_silence();
}

#[test]
fn a_hung_consumer_that_is_alone_gets_one_message_at_a_time() {
    let policy = "[[policy]]\nqueues = 'q'\nretry_delay = '0s'\nmax_failures = 1000";
    let broker = Broker::with_settings(policy);
    send(&broker, &["a", "b"]);
    let mut hung = Stomp::consumer(&broker, QUEUE, &[SHORT]);
    assert_eq!(hung.texts(2), ["a", "b"]);
    assert_eq!(hung.texts(3), ["a", "a", "a"]);
}

#[test]
fn a_standby_takes_over_from_a_hung_exclusive_consumer_and_groups_move_in_order() {
    let broker = Broker::start();
    for (queue, header) in [("/queue/x", ("activemq.exclusive", "true")), ("/queue/g", ("a", "b"))]
    {
        let mut hung = Stomp::consumer(&broker, queue, &[SHORT, header, ("prefetch-count", "2")]);
        let mut standby = Stomp::consumer(&broker, queue, &[header]);
        let mut producer = Stomp::connect(&broker);
        let frame =
            |body| Stomp::encode("SEND", &[("destination", queue), ("JMSXGroupID", "g")], body);
        producer.write_bytes(["1", "2", "3"].map(frame).concat());
        assert_eq!(hung.texts(2), ["1", "2"]);
        assert_eq!(standby.texts(3), ["1", "2", "3"]);
    }
}

#[test]
fn a_transaction_whose_message_was_taken_back_sends_nothing() {
    for acks_first in [true, false] {
        let broker = Broker::start();
        let mut hung = Stomp::consumer(&broker, QUEUE, &[SHORT, ("x-priority", "1")]);
        let mut healthy = Stomp::consumer(&broker, QUEUE, &[]);
        hung.request("BEGIN", &[("transaction", "t")], "");
        send(&broker, &["order"]);
        let order = hung.receive();
        if acks_first {
            ack_in_transaction(&mut hung, &order);
        }
        assert_eq!(healthy.texts(1), ["order"]);
        if !acks_first {
            ack_in_transaction(&mut hung, &order);
        }
        hung.send("/queue/invoices", &[("transaction", "t")], "invoice");
        let answer = hung.round_trip("COMMIT", &[("transaction", "t")], "");
        assert_eq!(answer.command, "ERROR");
        assert!(answer.header("message").unwrap().contains("ack_timeout"), "{answer:?}");
        assert_eq!((broker.depth("invoices"), broker.depth("q")), (0, 1));
    }
}

#[test]
fn neither_an_automatic_acknowledgement_nor_a_browser_times_out() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nack_timeout = '1ms'");
    send(&broker, &["a"]);
    let mut browser = Stomp::consumer(&broker, QUEUE, &[("browser", "true")]);
    assert_eq!(browser.texts(1), ["a"]);
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[("ack", "auto")]);
    assert_eq!(consumer.texts(1), ["a"]);
    eventually("the queue is empty", || broker.depth("q") == 0);
    consumer.expect_silence();
    assert_eq!(broker.statistic("counts/redelivered"), 0);
}
