//! Tests that a refused send or a deleted destination loses no other message.

use crate::common::{Broker, PASSWORD, Stomp, Users};

#[test]
fn frames_after_a_refused_send_have_no_effect() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'out'\nmax_messages = 0");
    let mut forwarder = Stomp::consumer(&broker, "in", &[]);
    forwarder.send("in", &[], "precious");
    let message = forwarder.receive();
    forwarder.write_bytes(
        [
            Stomp::encode("SEND", &[("destination", "out")], "precious"),
            Stomp::encode("SEND", &[("destination", "log")], "forwarded"),
            Stomp::encode("ACK", &[("id", message.header("ack").unwrap())], ""),
        ]
        .concat(),
    );
    forwarder.expect("ERROR");
    assert_eq!(Stomp::consumer(&broker, "in", &[]).texts(1), ["precious"]);
    Stomp::consumer(&broker, "log", &[]).expect_silence();
}

#[test]
fn a_composite_reaches_the_targets_that_still_exist() {
    let broker = Broker::start();
    Stomp::connect(&broker).send("/remote-temp-queue/gone,/queue/audit", &[], "copy");
    assert_eq!(Stomp::consumer(&broker, "audit", &[]).texts(1), ["copy"]);
    assert_eq!(broker.statistic("dropped"), 1);
}

#[test]
fn one_duplicate_id_may_go_to_each_subscription_of_a_topic() {
    let broker = Broker::start();
    for name in ["t::a", "t::b"] {
        Stomp::connect(&broker).send(name, &[("_AMQ_DUPL_ID", "1")], name);
        assert_eq!(Stomp::consumer(&broker, name, &[]).texts(1), [name]);
    }
}

#[test]
fn a_send_cannot_make_a_subscription_with_wildcards() {
    let broker = Broker::start();
    let error = Stomp::connect(&broker).round_trip("SEND", &[("destination", "/topic/#::all")], "");
    assert!(error.text().contains("wildcard"), "{error:?}");
}

#[test]
fn another_spelling_of_its_topics_resumes_a_durable_subscription() {
    let broker = Broker::start();
    let resume = |topics| {
        let mut client = Stomp::connect_with(&broker, &[("client-id", "c")]);
        client.subscribe(topics, &[("activemq.subscriptionName", "s")]);
        client
    };
    resume("/topic/a.>,/topic/b").disconnect();
    Stomp::connect(&broker).send("/topic/b", &[], "kept");
    assert_eq!(resume("/topic/b,/topic/a.#").texts(1), ["kept"]);
}

#[test]
fn the_log_counts_the_messages_deleted_when_a_subscription_changes() {
    let broker = Broker::start();
    for topic in ["/topic/old", "/topic/new"] {
        let mut client = Stomp::connect_with(&broker, &[("client-id", "c")]);
        client.subscribe(topic, &[("activemq.subscriptionName", "s")]);
        (0..2).for_each(|_| client.send(topic, &[], ""));
        client.disconnect();
    }
    broker.wait_for_log("another topic or filter messages=2");
}

#[test]
fn no_local_leaves_out_nothing_from_another_user_with_the_same_client_id() {
    let users = Users::of(&[&["ann", "--admin"], &["bob", "--admin"]]);
    let broker = Broker::with_settings(&users.setting());
    let [mut ann, mut bob] = ["ann", "bob"].map(|user| {
        let login = [("login", user), ("passcode", PASSWORD), ("client-id", "app")];
        Stomp::connect_with(&broker, &login)
    });
    ann.subscribe("/topic/t", &[("durable-subscription-name", "s"), ("no-local", "true")]);
    ann.send("/topic/t", &[], "own");
    bob.send("/topic/t", &[], "foreign");
    assert_eq!(ann.texts(1), ["foreign"]);
}

#[test]
fn the_dead_letters_of_the_longest_name_can_be_consumed() {
    let (broker, name) = (Broker::start(), "q".repeat(1024));
    let mut client = Stomp::consumer(&broker, &name, &[]);
    client.send(&name, &[], "bad");
    let message = client.receive();
    client.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
    assert_eq!(Stomp::consumer(&broker, &format!("DLQ.{name}"), &[]).texts(1), ["bad"]);
}

#[test]
fn messages_never_written_to_a_frozen_consumer_are_requeued() {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    (0..40).for_each(|_| producer.send("q", &[("persistent", "false")], "x".repeat(1 << 20)));
    let mut frozen = Stomp::connect_with(&broker, &[("heart-beat", "100,0")]);
    frozen.write("SUBSCRIBE", &[("destination", "q"), ("id", "0")], "");
    broker.wait_for_log("no heart-beat");
    let message = Stomp::consumer(&broker, "q", &[]).receive();
    assert_eq!(message.header("redelivered"), Some("true"));
}
