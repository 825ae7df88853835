//! Tests of STOMP's subscription options and acknowledgement modes.

use crate::common::{Broker, Frame, Stomp};

const QUEUE: &str = "/queue/q";

/// Starts a broker whose queue holds the texts `0`, `1` and so on.
fn broker_with_messages(count: usize) -> Broker {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    (0..count).for_each(|n| producer.write("SEND", &[("destination", QUEUE)], n.to_string()));
    producer.disconnect();
    broker
}

#[track_caller]
fn assert_left(broker: &Broker, texts: &[&str]) {
    let mut next = Stomp::consumer(broker, QUEUE, &[]);
    assert_eq!(next.texts(texts.len()), texts);
    next.expect_silence();
}

/// Returns the headers that identify a delivery in an `ACK` of this STOMP version.
fn ack_headers<'a>(version: &str, message: &'a Frame) -> Vec<(&'static str, &'a str)> {
    let header = |name| message.header(name).unwrap();
    match version {
        "1.0" => vec![("message-id", header("message-id"))],
        "1.1" => vec![("message-id", header("message-id")), ("subscription", "0")],
        _ => vec![("id", header("ack"))],
    }
}

#[test]
fn client_acks_are_cumulative_and_individual_acks_are_not_in_each_version() {
    for version in ["1.0", "1.1", "1.2"] {
        for (mode, left) in [("client", &["2"][..]), ("client-individual", &["0", "2"])] {
            let broker = broker_with_messages(3);
            let mut client = Stomp::connect_with(&broker, &[("accept-version", version)]);
            client.subscribe(QUEUE, &[("ack", mode)]);
            let messages = [(); 3].map(|()| client.receive());
            client.request("ACK", &ack_headers(version, &messages[1]), "");
            client.disconnect();
            assert_left(&broker, left);
        }
    }
}

#[test]
fn auto_mode_needs_no_ack_and_is_not_limited_by_prefetch() {
    let broker = broker_with_messages(5000);
    let mut client = Stomp::consumer(&broker, QUEUE, &[("ack", "auto")]);
    assert_eq!(client.receive().header("ack"), None);
    assert_eq!(client.texts(4999)[4998], "4999");
    client.disconnect();
    assert_left(&broker, &[]);
}

#[test]
fn a_message_id_may_stand_in_for_the_ack_header() {
    let broker = broker_with_messages(2);
    let mut client = Stomp::consumer(&broker, QUEUE, &[]);
    let first = client.receive();
    client.request("ACK", &[("id", first.header("message-id").unwrap())], "");
    client.disconnect();
    assert_left(&broker, &["1"]);
}

#[test]
fn an_ack_from_an_earlier_connection_settles_nothing() {
    let broker = broker_with_messages(2);
    let mut earlier = Stomp::consumer(&broker, QUEUE, &[]);
    let first = earlier.receive();
    earlier.ack(&first);
    earlier.disconnect();
    let mut later = Stomp::consumer(&broker, QUEUE, &[]);
    later.receive();
    later.ack(&first);
    later.disconnect();
    assert_left(&broker, &["1"]);
}

#[test]
fn nack_retries_unless_it_says_not_to_requeue() {
    let broker = broker_with_messages(1);
    let mut client = Stomp::consumer(&broker, QUEUE, &[]);
    let first = client.receive();
    client.nack(&first);
    let again = client.receive();
    assert_eq!(again.header("redelivered"), Some("true"));
    assert_eq!(again.header("JMSXDeliveryCount"), Some("2"));
    client.request("NACK", &[("id", again.header("ack").unwrap()), ("requeue", "false")], "");
    let dead = Stomp::consumer(&broker, "/queue/DLQ.q", &[]).receive();
    assert_eq!((dead.text(), dead.header("original-destination")), ("0", Some(QUEUE)));
}

#[test]
fn a_subscription_holds_no_more_than_its_prefetch() {
    for (header, prefetch) in [
        (("other", "header"), 1000),
        (("activemq.prefetchSize", "3"), 3),
        (("prefetch-count", "2"), 2),
        (("consumer-window-size", "0"), 1),
    ] {
        let broker = broker_with_messages(prefetch + 2);
        let mut client = Stomp::consumer(&broker, QUEUE, &[header]);
        let first = client.receive();
        client.texts(prefetch - 1);
        client.expect_silence();
        client.ack(&first);
        assert_eq!(client.texts(1), [prefetch.to_string()]);
        client.expect_silence();
    }
}

#[test]
fn stomp_1_0_needs_no_subscription_id() {
    let broker = broker_with_messages(1);
    let mut client = Stomp::connect_with(&broker, &[("accept-version", "1.0")]);
    client.request("SUBSCRIBE", &[("destination", QUEUE)], "");
    assert_eq!(client.receive().header("subscription"), None);
    client.request("UNSUBSCRIBE", &[("destination", QUEUE)], "");
    client.send(QUEUE, &[], "later");
    assert_left(&broker, &["later"]);
}

#[test]
fn a_browser_gets_every_waiting_message_and_then_an_end_marker() {
    for count in [0, 3000] {
        let broker = broker_with_messages(count);
        let mut client = Stomp::connect(&broker);
        let headers = [("destination", QUEUE), ("id", "b"), ("browser", "true"), ("receipt", "r")];
        client.write("SUBSCRIBE", &headers, "");
        client.expect("RECEIPT");
        let seen = client.texts(count);
        let end = client.receive();
        assert_eq!((end.header("browser"), end.header("subscription")), (Some("end"), Some("b")));
        assert_eq!(Stomp::consumer(&broker, QUEUE, &[("ack", "auto")]).texts(count), seen);
    }
}

#[test]
fn a_durable_subscription_in_each_dialect_collects_messages_until_it_is_deleted() {
    for naming in [
        &[("activemq.subscriptionName", "n")][..],
        &[("durable-subscription-name", "n")],
        &[("durable", "true"), ("auto-delete", "false")],
    ] {
        let broker = Broker::start();
        let mut client = Stomp::connect_with(&broker, &[("client-id", "me")]);
        client.subscribe("/topic/t", naming);
        client.request("UNSUBSCRIBE", &[("id", "0")], "");
        client.send("/topic/t", &[], "kept");
        client.subscribe("/topic/t", naming);
        assert_eq!(client.texts(1), ["kept"]);
        client.request("UNSUBSCRIBE", &[naming, &[("id", "0")]].concat(), "");
        client.send("/topic/t", &[], "missed");
        client.subscribe("/topic/t", naming);
        client.expect_silence();
    }
}

#[test]
fn subscribers_that_name_one_rabbitmq_queue_share_a_topic() {
    let broker = Broker::start();
    let sharers = [(); 2].map(|()| Stomp::consumer(&broker, "/topic/t", &[("x-queue-name", "n")]));
    let mut alone = Stomp::consumer(&broker, "/topic/t", &[("exclusive", "true")]);
    alone.send("/topic/t", &[], "a");
    alone.send("/topic/t", &[], "b");
    assert_eq!(alone.texts(2), ["a", "b"]);
    assert_eq!(sharers.map(|mut sharer| sharer.texts(1)), [["a"], ["b"]]);
}

#[test]
fn in_rabbitmqs_dialect_replies_arrive_with_or_without_a_subscription() {
    let broker =
        Broker::with_settings("[[listener]]\naddress = '127.0.0.1:0'\ndialect = 'rabbitmq'");
    let mut requester = Stomp::connect(&broker);
    requester.send(QUEUE, &[("reply-to", "/temp-queue/r")], "?");
    let mut responder = Stomp::consumer(&broker, QUEUE, &[]);
    let request = responder.receive();
    let reply_to = request.header("reply-to").unwrap();
    responder.send(reply_to, &[], "!");
    assert_eq!(requester.receive().header("subscription"), Some("/temp-queue/r"));

    requester.subscribe("/temp-queue/r", &[("id", "mine")]);
    for _ in 0..2 {
        responder.send(reply_to, &[], "!");
        assert_eq!(requester.receive().header("subscription"), Some("mine"));
    }
    requester.disconnect();
    responder.send(reply_to, &[], "dropped, with no ERROR");
}

#[test]
fn in_artemiss_dialect_a_bare_name_is_a_topic_unless_a_header_says_otherwise() {
    let broker =
        Broker::with_settings("[[listener]]\naddress = '127.0.0.1:0'\ndialect = 'artemis'");
    let mut on_topic = Stomp::consumer(&broker, "/topic/a", &[]);
    let mut on_queue = Stomp::consumer(&broker, "a", &[("subscription-type", "ANYCAST")]);
    on_topic.send("a", &[("destination-type", "ANYCAST")], "queued");
    on_topic.send("a", &[], "published");
    assert_eq!([on_topic.texts(1), on_queue.texts(1)], [["published"], ["queued"]]);
}

#[test]
fn each_of_many_selectors_on_a_topic_gets_exactly_its_messages() {
    let (broker, topic) = (Broker::start(), "/topic/shards");
    let expected: [(&str, &[&str]); 7] = [
        ("shard = '1'", &["1"]),
        ("shard = 1", &["1", "01"]),
        ("shard IN ('2', 'x')", &["2", "x"]),
        ("shard = 2 OR shard = 'x'", &["2", "x"]),
        ("shard = '2' AND JMSPriority > 8", &[]),
        ("shard LIKE '%1'", &["1", "01"]),
        ("", &["1", "01", "2", "x", "none"]),
    ];
    let mut subscribers =
        expected.map(|(selector, _)| Stomp::consumer(&broker, topic, &[("selector", selector)]));
    let mut producer = Stomp::connect(&broker);
    // The first messages are routed without an index, and the later ones with it.
    let rounds = 8;
    for shard in ["1", "01", "2", "x", "none"].repeat(rounds) {
        producer.write("SEND", &[("destination", topic), ("shard", shard)], shard);
    }
    producer.disconnect();
    for (subscriber, (selector, texts)) in subscribers.iter_mut().zip(expected) {
        assert_eq!(subscriber.texts(rounds * texts.len()), texts.repeat(rounds), "{selector}");
        subscriber.expect_silence();
    }
}
