//! Tests that the headers of ActiveMQ Classic and RabbitMQ have their effect on delivery.

use crate::common::{Broker, Stomp};

const QUEUE: &str = "/queue/q";
const TOPIC: &str = "/topic/t";

#[test]
fn arguments_on_every_send_cap_the_queue_and_name_its_dead_letter_queue() {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    let headers = [
        ("destination", QUEUE),
        ("x-max-length", "2"),
        ("x-dead-letter-exchange", ""),
        ("x-dead-letter-routing-key", "dropped"),
    ];
    let burst = (0..5).flat_map(|n| Stomp::encode("SEND", &headers, n.to_string()));
    producer.write_bytes(burst.collect::<Vec<_>>());
    producer.sync();
    assert_eq!(Stomp::consumer(&broker, "/queue/dropped", &[]).texts(3), ["0", "1", "2"]);
    assert_eq!(Stomp::consumer(&broker, QUEUE, &headers[1..]).texts(2), ["3", "4"]);
}

#[test]
fn a_consumer_of_a_wildcard_is_told_the_queue_of_each_message() {
    let broker = Broker::start();
    let mut client = Stomp::consumer(&broker, "/queue/a.*", &[]);
    let mut dead_letters = Stomp::consumer(&broker, "/queue/DLQ.a.>", &[]);
    for name in ["a.x", "a.y"] {
        client.send(name, &[], "");
        let message = client.receive();
        assert_eq!(message.header("destination"), Some(&*format!("/queue/{name}")));
        client.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "0")], "");
        let dead_letter = dead_letters.receive();
        assert_eq!(dead_letter.header("destination"), Some(&*format!("/queue/DLQ.{name}")));
    }
}

#[test]
fn a_consumer_of_virtual_topics_is_told_the_topic_of_each_message() {
    let broker = Broker::start();
    let mut client = Stomp::consumer(&broker, "/queue/Consumer.app.VirtualTopic.x.>", &[]);
    for topic in ["/topic/VirtualTopic.x.a", "/topic/VirtualTopic.x.b"] {
        client.send(topic, &[], "");
        assert_eq!(client.receive().header("original-destination"), Some(topic));
    }
}

#[test]
fn a_subscriber_starts_where_its_header_says() {
    let broker = Broker::with_settings("[[policy]]\ntopics = 't'\nretain_messages = 10");
    let mut producer = Stomp::connect(&broker);
    producer.send(TOPIC, &[], "old");
    let subscribers = [
        (("activemq.retroactive", "true"), "old"),
        (("x-stream-offset", "first"), "old"),
        (("x-stream-offset", "timestamp=1700000000"), "old"),
        (("x-stream-offset", "next"), "new"),
    ]
    .map(|(header, first)| (Stomp::consumer(&broker, TOPIC, &[header]), first));
    producer.send(TOPIC, &[], "new");
    for (mut subscriber, first) in subscribers {
        assert_eq!(subscriber.texts(1), [first]);
    }
}

#[test]
fn a_slow_subscriber_keeps_its_prefetch_and_its_newest_pending_messages() {
    let broker = Broker::start();
    let headers = [("activemq.prefetchSize", "1"), ("activemq.maximumPendingMessageLimit", "2")];
    let mut subscriber = Stomp::consumer(&broker, TOPIC, &headers);
    let mut producer = Stomp::connect(&broker);
    producer.send(TOPIC, &[], "0");
    let mut message = subscriber.receive();
    (1..6).for_each(|n| producer.send(TOPIC, &[], n.to_string()));
    for text in ["4", "5"] {
        subscriber.ack(&message);
        message = subscriber.receive();
        assert_eq!(message.text(), text);
    }
}
