//! Tests of topics whose publishers and subscribers are on different nodes.

use crate::common::*;
use crate::fixture::*;

#[test]
fn each_subscriber_gets_a_message_once_and_it_crosses_each_link_once() {
    let [a, b, c] = chain();
    let mut subscribers = [(&a, "t.x"), (&b, "t.x"), (&b, "t.>"), (&c, "t.*")]
        .map(|(node, topic)| Stomp::consumer(node, &format!("/topic/{topic}"), &[]));
    for (node, other, count) in [(&a, "b", 2), (&a, "c", 1), (&b, "a", 1), (&b, "c", 1)] {
        node.await_peer_status(other, "subscriptions", count);
    }
    for (node, text) in [(&a, "from a"), (&b, "from b")] {
        Stomp::connect(node).send("/topic/t.x", &[], text);
        subscribers.iter_mut().for_each(|subscriber| assert_eq!(subscriber.texts(1), [text]));
    }
    subscribers[0].expect_silence();
    let received = |node: &Node, from| node.peer_status(from)["received"].clone();
    let crossings = [(&a, "b"), (&b, "a"), (&c, "a"), (&c, "b"), (&a, "c"), (&b, "c")];
    assert_eq!(crossings.map(|(node, from)| received(node, from)), [1, 1, 1, 1, 0, 0]);
}

#[test]
fn only_messages_that_match_a_remote_subscription_are_forwarded() {
    let [a, b] = chain();
    let mut subscriber = Stomp::consumer(&b, "/topic/t", &[("selector", "n > 1")]);
    a.await_peer_status("b", "subscriptions", 1);
    let mut publisher = Stomp::connect(&a);
    publisher.send("/topic/other", &[("n", "2")], "another topic");
    publisher.send("/topic/t", &[("n", "1")], "not selected");
    publisher.send("/topic/t", &[("n", "2")], "wanted");
    assert_eq!(subscriber.texts(1), ["wanted"]);
    subscriber.disconnect();
    a.await_peer_status("b", "subscriptions", 0);
    publisher.send("/topic/t", &[("n", "2")], "nobody is left");
    publisher.send("/queue/last@b", &[], "");
    eventually("the last message has arrived", || b.depth("last") == 1);
    assert_eq!(b.peer_status("a")["received"], 2);
}

#[test]
fn a_durable_subscriber_gets_what_was_published_during_a_partition_and_restarts() {
    let [mut a, mut b] = chain();
    Stomp::consumer(&b, "/topic/t::s", &[]).disconnect();
    a.await_peer_status("b", "subscriptions", 1);
    partition(&a, &b);
    Stomp::connect(&a).send("/topic/t", &[], "before the crash");
    a.crash_and_restart();
    b.crash_and_restart();
    Stomp::connect(&a).send("/topic/t", &[], "after it");
    heal(&[&a, &b]);
    let mut subscriber = Stomp::consumer(&b, "/topic/t::s", &[]);
    assert_eq!(subscriber.texts(2), ["before the crash", "after it"]);
    subscriber.expect_silence();
}

#[test]
fn a_short_partition_loses_no_message_and_ended_subscriptions_are_dropped_after_it() {
    let [a, b] = chain();
    let mut stays = Stomp::consumer(&b, "/topic/t", &[]);
    let leaves = Stomp::consumer(&b, "/topic/u", &[]);
    a.await_peer_status("b", "subscriptions", 2);
    partition(&a, &b);
    leaves.disconnect();
    Stomp::connect(&a).send("/topic/t", &[("persistent", "false")], "meanwhile");
    heal(&[&a, &b]);
    assert_eq!(stays.texts(1), ["meanwhile"]);
    a.await_peer_status("b", "subscriptions", 1);
}

#[test]
fn a_node_retains_what_is_published_on_another_before_it_has_any_subscriber() {
    let policy = "[[policy]]\ntopics = 't.>'\nretain_messages = 2";
    let a = Node::start("a", None, policy);
    let b = Node::start("b", Some(&a), policy);
    a.await_peer_status("b", "subscriptions", 1);
    let mut publisher = Stomp::connect(&a);
    ["1", "2", "3"].iter().for_each(|body| publisher.send("/topic/t.x", &[], body));
    b.await_peer_status("a", "received", 3);
    let mut subscriber = Stomp::consumer(&b, "/topic/t.x", &[("x-stream-offset", "first")]);
    publisher.send("/topic/t.x", &[], "live");
    assert_eq!(subscriber.texts(3), ["2", "3", "live"]);
    subscriber.expect_silence();
}

#[test]
fn a_schedule_fires_on_its_own_node_and_reaches_remote_subscribers() {
    let [a, b] = chain();
    let mut subscriber = Stomp::consumer(&b, "/topic/t", &[]);
    a.await_peer_status("b", "subscriptions", 1);
    let timing = [("AMQ_SCHEDULED_PERIOD", "10"), ("AMQ_SCHEDULED_REPEAT", "2")];
    Stomp::connect(&a).send("/topic/t", &timing, "tick");
    assert_eq!(subscriber.texts(3), ["tick"; 3]);
    subscriber.expect_silence();
    assert_eq!(b.json("/api/schedules")["total"], 0);
}
