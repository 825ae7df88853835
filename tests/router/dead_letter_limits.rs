//! Tests of the policies that limit the number and the age of dead letters.

use crate::common::{Broker, Stomp, eventually};

/// Sends each of `bodies` to `queue` and rejects it.
fn reject(broker: &Broker, queue: &str, bodies: &[&str]) {
    let mut client = Stomp::consumer(broker, queue, &[]);
    for body in bodies {
        client.send(queue, &[("expiration", "600000")], body);
        let message = client.receive();
        client.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
    }
}

#[test]
fn a_policy_that_names_dead_letter_queues_caps_them() {
    let mut broker = Broker::with_settings("[[policy]]\nqueues = 'DLQ.>'\nmax_messages = 2");
    reject(&broker, "q", &["a", "b", "c"]);
    assert_eq!(broker.json("/api/queues/DLQ.q")["counts"]["overflow_dropped"], 1);
    broker.crash_and_restart();
    reject(&broker, "q", &["d"]);
    assert_eq!(Stomp::consumer(&broker, "DLQ.q", &[]).texts(2), ["c", "d"]);
    assert_eq!(broker.depth("DLQ.q"), 2);
}

#[test]
fn dead_letters_expire_under_a_policy_that_names_them_by_either_key() {
    let broker = Broker::with_settings(
        "[[policy]]\nqueues = 'DLQ.a'\nmessage_ttl = '50ms'\n\
         [[policy]]\nqueues = 'DLQ.b.>'\ndefault_ttl = '50ms'",
    );
    ["a", "b", "c"].iter().for_each(|queue| reject(&broker, queue, &["x"]));
    eventually("two have expired", || broker.statistic("counts/expired") == 2);
    assert_eq!(["DLQ.a", "DLQ.b", "DLQ.c"].map(|queue| broker.depth(queue)), [0, 0, 1]);
}

#[test]
fn a_broad_pattern_deletes_neither_dead_letters_nor_what_is_in_an_expiry_queue() {
    let keys = "max_messages = 1\noverflow = 'drop-oldest'\nmessage_ttl = '300ms'\n\
                default_ttl = '300ms'\nexpiry_queue = 'expired'";
    let settings = format!("[[policy]]\nqueues = '>'\n{keys}\n[[policy]]\nqueues = '*.q'\n{keys}");
    let mut broker = Broker::with_settings(&settings);
    reject(&broker, "q", &["a", "b", "c"]);
    broker.stop_and_restart();
    // Each of these outlives the time to live after the messages before it have arrived.
    for count in 1..=2 {
        Stomp::connect(&broker).send("other", &[], "x");
        eventually("it has expired", || broker.depth("expired") == count);
    }
    assert_eq!(Stomp::consumer(&broker, "DLQ.q", &[]).texts(3), ["a", "b", "c"]);
}
