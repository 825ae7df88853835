//! Tests of a queue that spans several nodes, of `queue@node` addresses, and of replies.

use crate::common::*;
use crate::fixture::*;

const Q: &str = "/queue/q";

#[test]
fn a_message_is_forwarded_unchanged_and_only_to_a_node_with_a_consumer() {
    let [a, b, c] = chain();
    let headers =
        [("priority", "7"), ("expires", "4000000000000"), ("JMSXGroupID", "g"), ("x", "a\\cb")];
    let large = "0123456789".repeat(300_000);
    let mut producer = Stomp::connect(&a);
    producer.send(Q, &headers, "hello");
    producer.send(Q, &[("persistent", "false")], &large);
    let original = Stomp::consumer(&a, Q, &[("browser", "true")]).receive();
    assert_eq!([&a, &b, &c].map(|node| node.depth("q")), [2, 0, 0]);

    let mut consumer = Stomp::consumer(&c, Q, &[]);
    let mut moved = consumer.receive();
    moved.headers.retain(|(name, _)| name != "ack");
    let mut expected = original.headers.clone();
    expected.retain(|(name, _)| name != "ack");
    assert_eq!((moved.text(), &moved.headers), ("hello", &expected));
    assert!(consumer.receive().text() == large);
    assert_eq!(b.peer_status("a")["received"], 0);
}

#[test]
fn a_long_queue_is_forwarded_in_order() {
    let [a, b] = chain();
    let producer = Stomp::connect(&a);
    let persistence =
        |n: usize| [("persistent", if n.is_multiple_of(3) { "true" } else { "false" })];
    flood(&producer, (0..20_000).map(move |n| numbered(Q, &persistence(n), n, 256)));
    expect_in_order(&mut Stomp::consumer(&b, Q, &[("ack", "auto")]), 0..20_000);
}

#[test]
fn only_messages_that_match_a_remote_selector_are_forwarded() {
    let [a, b, c] = chain();
    let mut producer = Stomp::connect(&a);
    for colour in ["red", "green", "blue", "red"] {
        producer.send(Q, &[("colour", colour)], colour);
    }
    let mut red = Stomp::consumer(&b, Q, &[("selector", "colour = 'red'")]);
    let mut blue = Stomp::consumer(&c, Q, &[("selector", "colour = 'blue'")]);
    assert_eq!((red.texts(2), blue.texts(1)), (vec!["red".into(); 2], vec!["blue".into()]));
    assert_eq!([&a, &b, &c].map(|node| node.depth("q")), [1, 2, 1]);
}

#[test]
fn remote_consumers_get_only_what_local_consumers_have_no_credit_for() {
    let [a, b] = chain();
    let mut remote = Stomp::consumer(&b, Q, &[]);
    let mut producer = Stomp::connect(&a);
    producer.send(Q, &[], "the demand is known");
    remote.receive();
    let mut local = Stomp::consumer(&a, Q, &[("prefetch-count", "20")]);
    (0..25).for_each(|n| producer.write_bytes(numbered(Q, &[], n, 8)));
    expect_in_order(&mut local, 0..20);
    expect_in_order(&mut remote, 20..25);
}

#[test]
fn a_slow_consumer_fetches_no_more_than_it_has_room_for() {
    let [a, b] = chain();
    let mut producer = Stomp::connect(&a);
    (0..50).for_each(|n| producer.send(Q, &[], n.to_string()));
    let mut slow = Stomp::consumer(&b, Q, &[("prefetch-count", "2")]);
    assert_eq!(slow.texts(2), ["0", "1"]);
    slow.expect_silence();
    assert_eq!((a.depth("q"), b.depth("q")), (48, 2));
}

#[test]
fn a_message_that_has_moved_stays_until_its_consumer_leaves() {
    let [a, b, c] = chain();
    let busy = Stomp::consumer(&b, Q, &[("prefetch-count", "1")]);
    let mut producer = Stomp::connect(&a);
    ["held", "waiting"].iter().for_each(|text| producer.send("/queue/q@b", &[], text));
    eventually("both messages are on node b", || b.depth("q") == 2);
    let mut idle = Stomp::consumer(&c, Q, &[]);
    b.await_consumers("q", 2);
    idle.expect_silence();

    busy.disconnect();
    let (held, waiting) = (idle.receive(), idle.receive());
    assert_eq!((held.text(), held.header("JMSXDeliveryCount")), ("held", Some("2")));
    assert_eq!((waiting.text(), waiting.header("redelivered")), ("waiting", Some("false")));
}

#[test]
fn a_message_with_a_duplicate_id_can_return_to_its_first_node() {
    let [a, b] = chain();
    Stomp::connect(&a).send(Q, &[("_AMQ_DUPL_ID", "1")], "there and back");
    let mut first = Stomp::consumer(&b, Q, &[]);
    first.receive();
    first.disconnect();
    assert_eq!(Stomp::consumer(&a, Q, &[]).texts(1), ["there and back"]);
}

#[test]
fn failures_add_up_across_nodes_and_a_dead_letter_moves_with_its_reason() {
    let a = Node::start("a", None, "");
    let b = Node::start("b", Some(&a), "[[policy]]\nqueues = 'q'\nmax_failures = 2");
    Stomp::connect(&a).send(Q, &[], "poison");
    let mut first = Stomp::consumer(&a, Q, &[]);
    let message = first.receive();
    first.nack(&message);
    first.disconnect();
    let mut second = Stomp::consumer(&b, Q, &[]);
    let message = second.receive();
    second.nack(&message);
    let dead = Stomp::consumer(&a, "/queue/DLQ.q", &[]).receive();
    assert_eq!(dead.header("dead-letter-reason"), Some("delivery failed 2 times"));
}

#[test]
fn a_group_from_one_node_goes_to_one_consumer_in_order() {
    let [a, b, c] = chain();
    let mut consumers = [&b, &c].map(|node| Stomp::consumer(node, Q, &[("ack", "auto")]));
    a.await_consumers("q", 2);
    let mut producer = Stomp::connect(&a);
    (0..300).for_each(|n| producer.write_bytes(numbered(Q, &[("JMSXGroupID", "g")], n, 8)));
    let received = |node: &Node| node.peer_status("a")["received"] != 0;
    eventually("one node has received a message", || received(&b) || received(&c));
    expect_in_order(&mut consumers[usize::from(received(&c))], 0..300);
}

#[test]
fn a_send_to_an_offline_node_waits_on_disk() {
    let [mut a, mut b] = chain();
    b.kill();
    let mut producer = Stomp::connect(&a);
    producer.send("/queue/q@b", &[("priority", "1")], "low");
    producer.send("/queue/q@b", &[("expiration", "1")], "expired");
    producer.write("BEGIN", &[("transaction", "t")], "");
    producer.send("/queue/q@b", &[("priority", "9"), ("transaction", "t")], "high");
    producer.request("COMMIT", &[("transaction", "t")], "");
    producer.send("/queue/q@a", &[], "here");
    a.crash_and_restart();
    assert_eq!(a.peer_status("b")["waiting_messages"], 3);
    b.restart();
    a.await_peer_status("b", "waiting_messages", 0);

    let mut consumer = Stomp::consumer(&b, "/queue/q@b", &[]);
    let high = consumer.receive();
    assert_eq!((high.text(), high.header("redelivered")), ("high", Some("false")));
    assert_eq!(consumer.texts(2), ["low", "here"]);
}

#[test]
fn a_store_and_forward_queue_larger_than_memory_keeps_its_order() {
    let a = Node::start("a", None, "nodes = ['b']\n[limits]\nmemory = '4 MiB'");
    let mut producer = Stomp::connect(&a);
    let frames = (0..6000).map(|n| {
        let persistent = if n % 2 == 0 { "true" } else { "false" };
        numbered("/queue/q@b", &[("persistent", persistent), ("priority", "8")], n, 2 * KIB)
    });
    flood(&producer, frames).join().unwrap();
    producer.sync();
    let b = Node::start("b", Some(&a), "[limits]\nmemory = '4 MiB'");
    expect_in_order(&mut Stomp::consumer(&b, Q, &[("ack", "auto")]), 0..6000);
}

#[test]
fn a_name_with_an_at_sign_is_never_misrouted() {
    let [a, b] = chain();
    for (command, name, cause) in [
        ("SEND", "/queue/q@nowhere", "no node named"),
        ("SEND", "/queue/q@a@b", "more than one node"),
        ("SUBSCRIBE", "/queue/q@b", "connect to the node"),
    ] {
        let answer =
            Stomp::connect(&a).round_trip(command, &[("destination", name), ("id", "0")], "");
        assert!(answer.text().contains(cause), "{answer:?}");
    }
    Stomp::connect(&a).send("/queue/ann@example.com", &[], "mail");
    assert_eq!(Stomp::consumer(&b, "/queue/ann@example.com", &[]).texts(1), ["mail"]);

    let alone = Broker::start();
    Stomp::connect(&alone).send("/queue/q@b", &[], "ordinary");
    assert_eq!(Stomp::consumer(&alone, "/queue/q@b", &[]).texts(1), ["ordinary"]);
}

#[test]
fn a_reply_finds_its_temporary_destination_on_another_node() {
    let [a, _b, c] = chain();
    let mut responder = Stomp::consumer(&c, Q, &[]);
    for temporary in ["/temp-queue/r", "/temp-topic/r"] {
        let mut requester = Stomp::consumer(&a, temporary, &[]);
        requester.send(Q, &[("reply-to", temporary)], "question");
        let request = responder.receive();
        responder.send(request.header("reply-to").unwrap(), &[], "answer");
        assert_eq!(requester.texts(1), ["answer"]);
        requester.disconnect();
        responder.send(request.header("reply-to").unwrap(), &[], "too late");
    }
    c.await_peer_status("a", "sent", 4);
    assert_eq!(a.peer_status("c")["received"], 2);
}

#[test]
fn a_message_that_exceeds_the_other_nodes_limits_is_dead_lettered() {
    let a = Node::start("a", None, "nodes = ['b']");
    let b = Node::start("b", Some(&a), "[limits]\nmessage_size = 2000\nheader_size = 500");
    let mut producer = Stomp::connect(&a);
    producer.send("/queue/q@b", &[], "x".repeat(3000));
    producer.send("/queue/q@b", &[("long", &"x".repeat(600))], "");
    producer.send("/queue/q@b", &[], "fine");
    let mut dead = Stomp::consumer(&a, "/queue/DLQ.q", &[]);
    for cause in ["message_size", "header_size"] {
        assert!(dead.receive().header("dead-letter-reason").unwrap().contains(cause));
    }
    assert_eq!(Stomp::consumer(&b, Q, &[]).texts(1), ["fine"]);
}

#[test]
fn a_wildcard_consumer_gets_the_messages_of_queues_that_only_another_node_has() {
    let [a, b] = chain();
    let mut producer = Stomp::connect(&a);
    producer.send("/queue/w.old", &[], "old");
    let mut consumer = Stomp::consumer(&b, "/queue/w.*", &[]);
    assert_eq!(consumer.texts(1), ["old"]);
    producer.send("/queue/other", &[], "unmatched");
    producer.send("/queue/w.new", &[], "new");
    assert_eq!(consumer.texts(1), ["new"]);

    partition(&a, &b);
    producer.send("/queue/w.meanwhile", &[], "meanwhile");
    heal(&[&a, &b]);
    assert_eq!(consumer.texts(1), ["meanwhile"]);
    consumer.disconnect();
    a.await_consumers("w.meanwhile", 0);
    assert_eq!((a.depth("other"), b.statistic("queues")), (1, 3));
}
