//! Tests that RabbitMQ's queue arguments become the settings of a queue.

use std::num::NonZeroU16;
use std::time::Duration;

use ferrymq_jms::{Destination, Kind, Overflow, QueueSettings};

use crate::peer::Peer;

fn send(destination: &str, lines: &str) -> String {
    format!("SEND\n{lines}\ndestination:{destination}\n\n\0")
}

fn subscribe(lines: &str) -> String {
    format!("SUBSCRIBE\n{lines}\nid:0\ndestination:/queue/q\n\n\0")
}

#[test]
fn a_send_and_a_subscribe_ask_for_the_same_settings() {
    let none = QueueSettings::default;
    let (drop_oldest, refuse) = (Some(Overflow::DropOldest), Some(Overflow::Refuse));
    let dead_letter_queue = Some(Destination::new(Kind::Queue, "failed"));
    let second = Some(Duration::from_secs(1));
    for (lines, settings) in [
        ("x-message-ttl:1000\nx-message-ttl:5", QueueSettings { message_ttl: second, ..none() }),
        ("x-expires: 1000", QueueSettings { expires_after: second, ..none() }),
        ("x-max-length:5", QueueSettings { max_messages: Some(5), ..none() }),
        (
            "x-max-length-bytes:5\nother:1\nx-overflow:reject-publish",
            QueueSettings { max_bytes: Some(5), overflow: refuse, ..none() },
        ),
        (
            "x-dead-letter-exchange:\nx-dead-letter-routing-key:failed",
            QueueSettings { dead_letter_queue, ..none() },
        ),
        ("x-overflow:drop-head", QueueSettings { overflow: drop_oldest, ..none() }),
        ("x-delivery-limit:2", QueueSettings { max_failures: NonZeroU16::new(3), ..none() }),
        ("x-delivery-limit:-1", QueueSettings { max_failures: Some(NonZeroU16::MAX), ..none() }),
        (
            "x-single-active-consumer:True",
            QueueSettings { single_active_consumer: Some(true), ..none() },
        ),
        ("x-queue-type:quorum\nx-max-priority:10\nx-message-ttl:", none()),
        ("x-dead-letter-exchange:\nx-dead-letter-routing-key:DLQ.a.*", none()),
    ] {
        let mut peer = Peer::new();
        assert_eq!(peer.write(send("/queue/q", lines) + &subscribe(lines)), []);
        assert_eq!(peer.router.requests[0].settings, settings, "{lines}");
        let declared = (!settings.is_empty()).then(|| ("/queue/q".to_owned(), settings));
        assert_eq!(peer.router.declared, Vec::from_iter(declared), "{lines}");
    }
}

#[test]
fn auto_delete_makes_only_a_queue_with_settings_expire() {
    for (lines, seconds) in
        [("x-max-length:5", Some(60)), ("x-expires:2000", Some(2)), ("a:b", None)]
    {
        let mut peer = Peer::new();
        assert_eq!(peer.write(subscribe(&format!("auto-delete:true\n{lines}"))), []);
        let expires_after = peer.router.requests[0].settings.expires_after;
        assert_eq!(expires_after, seconds.map(Duration::from_secs));
    }
}

#[test]
fn an_argument_that_cannot_be_honoured_is_refused_by_name() {
    for lines in [
        "x-message-ttl:-1",
        "x-max-length:many",
        "x-overflow:reject-publish-dlx",
        "x-dead-letter-exchange:",
        "x-dead-letter-exchange:dlx\nx-dead-letter-routing-key:k",
        "x-max-age:1D",
        "x-queue-type:stream",
    ] {
        for frame in [send("/queue/q", lines), subscribe(lines)] {
            let mut peer = Peer::new();
            let [error] = peer.write(frame).try_into().unwrap();
            let (name, _) = lines.split_once(':').unwrap();
            assert!(error.get("message").unwrap().starts_with(name), "{error:?}");
            assert!(peer.router.sent.is_empty() && peer.router.requests.is_empty());
        }
    }
}

#[test]
fn a_send_declares_only_queues_and_subscriptions_and_does_not_deliver_its_arguments() {
    let mut peer = Peer::new();
    for destination in ["/topic/t", "/temp-queue/x", "/topic/t,/queue/q,/topic/t::s"] {
        assert_eq!(peer.write(send(destination, "x-max-length:5")), []);
    }
    let declared: Vec<_> = peer.router.declared.iter().map(|(address, _)| address).collect();
    assert_eq!(declared, ["/topic/t,/queue/q,/topic/t::s"]);
    for sent in &peer.router.sent {
        assert_eq!(Peer::new().receive("", sent).get("x-max-length"), None);
    }
}

#[test]
fn a_burst_declares_each_queue_once_for_the_same_arguments() {
    let mut peer = Peer::new();
    let burst = [send("a", "x-max-length:5"), send("b", "x-max-length:5")].concat().repeat(50);
    let mut count_after = |wire: &str, millis| {
        peer.now = peer.now.shifted(millis);
        assert_eq!(peer.write(wire), []);
        peer.router.declared.len()
    };
    assert_eq!(count_after(&burst, 0), 2);
    assert_eq!(count_after(&send("a", "x-max-length:6"), 0), 3);
    assert_eq!(count_after(&burst, 1), 5);
}
