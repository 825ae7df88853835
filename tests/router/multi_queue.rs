//! Tests of consumers whose address is a queue wildcard or a list with a queue in it.

use std::collections::BTreeSet;

use ferrymq_amqp::codec::{Attach, Outcome};

use crate::api::{Api, bodies};
use crate::common::{Broker, Frame, Headers, KIB, Stomp, Users, eventually, login, numbered};
use crate::peer::Peer;

const ONE_AT_A_TIME: Headers = &[("prefetch-count", "1")];

/// Sends each queue a message whose body is the queue's name.
fn send_names(broker: &Broker, queues: &[&str]) {
    let mut producer = Stomp::connect(broker);
    queues.iter().for_each(|queue| producer.send(queue, &[], queue));
}

fn sorted(mut texts: Vec<String>) -> Vec<String> {
    texts.sort();
    texts
}

fn try_subscribe(mut client: Stomp, destination: &str, headers: Headers) -> Frame {
    client.round_trip(
        "SUBSCRIBE",
        &[headers, &[("destination", destination), ("id", "0")]].concat(),
        "",
    )
}

#[test]
fn a_wildcard_covers_existing_and_later_queues_and_names_each_origin() {
    let broker = Broker::start();
    send_names(&broker, &["a.old", "a.too.deep", "b.old"]);
    let mut consumer = Stomp::consumer(&broker, "/queue/a.*", &[]);
    send_names(&broker, &["a.new", "b.new", "/topic/a.topic"]);
    for name in ["a.old", "a.new"] {
        let message = consumer.receive();
        let origin = format!("/queue/{name}");
        assert_eq!((message.text(), message.header("destination")), (name, Some(&*origin)));
    }
    consumer.expect_silence();
}

#[test]
fn a_list_may_mix_queues_wildcards_subscriptions_and_topics_and_overlap() {
    let broker = Broker::start();
    let address = "/queue/a,a.>,Consumer.c.VirtualTopic.v,/topic/t,/topic/t.>";
    let mut consumer = Stomp::consumer(&broker, address, &[("selector", "skip IS NULL")]);
    let names = ["/topic/VirtualTopic.v", "/topic/t", "a", "a.b"];
    send_names(&broker, &names);
    names.iter().for_each(|name| Stomp::connect(&broker).send(name, &[("skip", "1")], "skipped"));
    assert_eq!(sorted(consumer.texts(4)), names);
    consumer.expect_silence();
    assert_eq!(broker.json("/api/queues/a")["consumers"], 1);
}

#[test]
fn one_prefetch_covers_all_queues_and_they_take_turns() {
    let broker = Broker::start();
    send_names(&broker, &["q.a", "q.a", "q.a", "q.a", "q.b", "q.b", "q.c"]);
    let mut consumer = Stomp::consumer(&broker, "q.>", ONE_AT_A_TIME);
    for (index, name) in ["q.a", "q.b", "q.c", "q.a", "q.b", "q.a", "q.a"].into_iter().enumerate() {
        let message = consumer.receive();
        assert_eq!(message.text(), name);
        if index == 0 {
            consumer.expect_silence();
        }
        consumer.ack(&message);
    }
}

#[test]
fn a_full_wildcard_consumer_keeps_nothing_from_other_consumers() {
    let broker = Broker::start();
    let mut other = Stomp::consumer(&broker, "q.b", &[]);
    let mut full = Stomp::consumer(&broker, "q.*", ONE_AT_A_TIME);
    send_names(&broker, &["q.a"]);
    full.receive();
    send_names(&broker, &["q.b"; 4]);
    assert_eq!(other.texts(4), ["q.b"; 4]);
}

#[test]
fn amqp_credit_ranges_and_drains_span_the_queues() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q.a", &["a1", "a2"]);
    drop(Peer::filled(&broker, "q.b", &["b1", "b2"]));
    peer.consumer(Attach::receiver("in", "q.>"), 3);
    let first = peer.receive();
    assert_eq!((first.text, peer.texts(2)), ("a1".into(), vec!["a2".into(), "b1".into()]));
    peer.dispose(first.id, first.id + 2, true, Some(Outcome::Accepted.into()));
    eventually("three are acknowledged", || (broker.depth("q.a"), broker.depth("q.b")) == (0, 1));
    peer.grant(3, 1, false);
    assert_eq!(peer.texts(1), ["b2"]);
    peer.expect_empty(4);
}

#[test]
fn a_transaction_over_several_queues_is_atomic_across_a_crash() {
    let mut broker = Broker::start();
    send_names(&broker, &["q.a", "q.b", "q.c"]);
    for end in [None, Some("ABORT"), Some("COMMIT")] {
        let mut consumer = Stomp::consumer(&broker, "q.>", &[("ack", "client")]);
        let messages = [(); 3].map(|()| consumer.receive());
        assert!(
            messages.iter().all(|one| (one.header("redelivered") == Some("true")) == end.is_some())
        );
        consumer.request("BEGIN", &[("transaction", "t")], "");
        let id = messages[2].header("ack").unwrap();
        consumer.request("ACK", &[("transaction", "t"), ("id", id)], "");
        end.into_iter().for_each(|end| consumer.request(end, &[("transaction", "t")], ""));
        broker.crash_and_restart();
    }
    Stomp::consumer(&broker, "q.>", &[]).expect_silence();
}

#[test]
fn a_browser_sees_every_queue_and_removes_nothing() {
    let broker = Broker::start();
    send_names(&broker, &["q.a", "q.b", "q.b"]);
    let mut browser = Stomp::consumer(&broker, "q.>", &[("browser", "true")]);
    assert_eq!(sorted(browser.texts(3)), ["q.a", "q.b", "q.b"]);
    assert_eq!(browser.receive().header("browser"), Some("end"));
    assert_eq!((broker.depth("q.a"), broker.depth("q.b")), (1, 2));
}

#[test]
fn only_a_wildcard_that_names_them_matches_dead_letter_queues_and_none_a_temporary() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nmax_failures = 1");
    let mut everything = Stomp::consumer(&broker, "/queue/>", &[]);
    let mut requester = Stomp::connect(&broker);
    requester.send("q", &[("reply-to", "/temp-queue/r")], "fails");
    let message = everything.receive();
    everything.send(message.header("reply-to").unwrap(), &[], "reply");
    everything.nack(&message);
    everything.expect_silence();
    assert_eq!(Stomp::consumer(&broker, "DLQ.>", &[]).texts(1), ["fails"]);
}

#[test]
fn a_lost_connection_fails_only_the_oldest_delivery_of_all() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q.>'\nmax_failures = 1");
    send_names(&broker, &["q.a", "q.b"]);
    let oldest = Stomp::consumer(&broker, "q.>", &[]).texts(2).remove(0);
    assert_eq!(Stomp::consumer(&broker, "DLQ.>", &[]).texts(1), [&*oldest]);
    assert_ne!(Stomp::consumer(&broker, "q.>", &[]).texts(1), [oldest]);
}

#[test]
fn a_wildcard_keeps_no_idle_queue_alive_but_a_name_does() {
    let broker = Broker::with_settings("[[policy]]\nqueues = '>'\nidle_timeout = '100ms'");
    let mut consumer = Stomp::consumer(&broker, "q.named,q.>", &[("ack", "auto")]);
    for _ in 0..2 {
        send_names(&broker, &["q.job"]);
        assert_eq!(consumer.texts(1), ["q.job"]);
        eventually("the idle queue is removed", || broker.statistic("queues") == 1);
    }
    assert_eq!(broker.json("/api/queues/q.named")["consumers"], 1);
}

#[test]
fn a_wildcard_waits_for_a_private_consumer_and_a_list_is_refused_whole() {
    let broker = Broker::start();
    let private = Stomp::consumer(&broker, "q.own", &[("exclusive", "true")]);
    let refusal = try_subscribe(Stomp::connect(&broker), "free,q.own", &[]);
    assert!(refusal.text().contains("another consumer has it"), "{refusal:?}");
    assert_eq!(broker.json("/api/queues/free")["consumers"], 0);
    let mut wildcard = Stomp::consumer(&broker, "q.>", &[]);
    send_names(&broker, &["q.own"]);
    wildcard.expect_silence();
    private.disconnect();
    assert_eq!(wildcard.texts(1), ["q.own"]);
}

#[test]
fn a_user_needs_a_grant_for_all_that_the_address_can_match() {
    let users = Users::of(&[&["ann", "--consume", "q.*"]]);
    let broker = Broker::with_settings(&users.setting());
    for (address, is_allowed) in
        [("q.*", true), ("q.a,q.b", true), ("q.>", false), ("q.a,r", false), ("DLQ.q.*", false)]
    {
        let answer = try_subscribe(Stomp::connect_with(&broker, &login("ann")), address, &[]);
        assert_eq!(answer.text().contains("no consume permission"), !is_allowed, "{answer:?}");
        assert_eq!(answer.command == "RECEIPT", is_allowed);
    }
}

#[test]
fn paged_queues_are_consumed_in_order_within_the_memory_limit_after_a_crash() {
    let mut broker = Broker::with_settings("[limits]\nmemory = '2 MiB'");
    let mut producer = Stomp::connect(&broker);
    for n in 0..2000 {
        producer.write_bytes(numbered(
            &format!("q.{}", n % 50),
            &[("persistent", "true")],
            n,
            4 * KIB,
        ));
    }
    producer.sync();
    broker.crash_and_restart();
    let mut consumer = Stomp::consumer(&broker, "q.*", &[("ack", "auto")]);
    let mut next: Vec<usize> = (0..50).collect();
    for count in 0..2000 {
        let n: usize = consumer.receive().header("n").unwrap().parse().unwrap();
        assert_eq!(std::mem::replace(&mut next[n % 50], n + 50), n);
        assert!(count % 200 != 0 || broker.statistic("memory_used") < 2560 * KIB);
    }
}

#[test]
fn ten_thousand_queues_are_all_served_and_their_members_are_counted() {
    const QUEUES: usize = 10_000;
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    producer.write_bytes(
        (0..QUEUES).flat_map(|n| numbered(&format!("q.{n}"), &[], n, 8)).collect::<Vec<_>>(),
    );
    producer.sync();
    let mut first = Stomp::consumer(&broker, "q.*", &[("ack", "auto")]);
    assert_eq!(first.texts(QUEUES).into_iter().collect::<BTreeSet<_>>().len(), QUEUES);
    first.disconnect();
    let before = broker.statistic("metadata_used");
    let second = Stomp::consumer(&broker, "q.*", &[]);
    let with_second = broker.statistic("metadata_used");
    assert!(with_second > before + 400 * QUEUES, "{before} {with_second}");
    second.disconnect();
    assert!(broker.statistic("metadata_used") < with_second - 400 * QUEUES);
}

#[test]
fn a_wildcard_is_refused_if_its_members_do_not_fit_in_the_metadata_budget() {
    let broker = Broker::with_settings("[limits]\nmetadata = '1 MiB'");
    let mut producer = Stomp::connect(&broker);
    (0..100).for_each(|n| producer.send(&format!("q.{n}"), &[("persistent", "false")], ""));
    let mut client = Stomp::connect(&broker);
    let mut subscribe = |id: usize| {
        let headers = [("destination", "q.*"), ("id", &id.to_string()), ("selector", "n = 1")];
        client.round_trip("SUBSCRIBE", &headers, "")
    };
    let refusal = (0..100).map(&mut subscribe).find(|answer| answer.command == "ERROR").unwrap();
    assert!(refusal.text().contains("metadata limit"), "{refusal:?}");
}

#[test]
fn an_http_lease_spans_queues_and_withholds_no_later_message() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    ["q.a", "q.b"].iter().for_each(|queue| _ = api.send(queue, "", queue));
    let received = api.post("queues/q.*/receive?max=10");
    assert_eq!(bodies(received["messages"].as_array().unwrap()), ["q.a", "q.b"]);

    let mut other = Stomp::consumer(&broker, "q.a", &[]);
    ["1", "2"].iter().for_each(|body| other.send("q.a", &[], body));
    assert_eq!(other.texts(2), ["1", "2"]);
    api.post(&format!("receipts/{}/ack", received["receipt"].as_str().unwrap()));
    assert_eq!((api.depth("q.a"), api.depth("q.b")), (2, 0));
}

#[test]
fn a_wildcard_consumer_with_a_higher_priority_is_served_first_until_it_is_full() {
    let broker = Broker::start();
    let mut ordinary = Stomp::consumer(&broker, "q.a", &[]);
    let mut preferred =
        Stomp::consumer(&broker, "q.*", &[("x-priority", "1"), ("prefetch-count", "2")]);
    for _ in 0..2 {
        preferred.sync();
        send_names(&broker, &["q.a"]);
        preferred.receive();
    }
    send_names(&broker, &["q.a"]);
    ordinary.receive();
    ordinary.expect_silence();
}

#[test]
fn a_time_out_frees_the_prefetch_and_makes_a_transaction_that_forwards_the_message_fail() {
    for acks_first in [true, false] {
        let broker = Broker::with_settings("[[policy]]\nqueues = 'q.a'\nack_timeout = '200ms'");
        let mut hung = Stomp::consumer(&broker, "q.*", &[ONE_AT_A_TIME[0], ("x-priority", "1")]);
        hung.request("BEGIN", &[("transaction", "t")], "");
        send_names(&broker, &["q.a"]);
        let order = hung.receive();
        let ack = [("id", order.header("ack").unwrap()), ("transaction", "t")];
        if acks_first {
            hung.request("ACK", &ack, "");
        }
        let mut healthy =
            Stomp::consumer(&broker, "q.a", &[("x-consumer-timeout", "0"), ("x-priority", "2")]);
        assert_eq!(healthy.texts(1), ["q.a"]);
        if !acks_first {
            send_names(&broker, &["q.b"]);
            while hung.receive().text() != "q.b" {}
            hung.request("ACK", &ack, "");
        }
        hung.send("invoices", &[("transaction", "t")], "invoice");
        let answer = hung.round_trip("COMMIT", &[("transaction", "t")], "");
        assert!(answer.text().contains("ack_timeout"), "{answer:?}");
        assert_eq!((broker.depth("invoices"), broker.depth("q.a")), (0, 1));
    }
}

#[test]
fn a_late_cumulative_ack_by_id_settles_nothing_that_came_before_the_redelivery() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q.a'\nack_timeout = '300ms'");
    send_names(&broker, &["q.a", "q.b"]);
    let mut slow = Stomp::consumer(&broker, "q.*", &[("ack", "client")]);
    let first = slow.receive();
    assert_eq!((first.text(), slow.texts(2)), ("q.a", vec!["q.b".into(), "q.a".into()]));
    slow.request("ACK", &[("message-id", first.header("message-id").unwrap())], "");
    assert_eq!(broker.depth("q.b"), 1);
}

#[test]
fn a_wildcard_consumer_gets_the_first_message_of_a_queue_that_keeps_no_backlog() {
    let broker = Broker::start();
    let mut consumer = Stomp::consumer(&broker, "/queue/z.>", &[("ack", "auto")]);
    let mut producer = Stomp::connect(&broker);
    for (queue, argument) in [("/queue/z.a", "x-message-ttl"), ("/queue/z.b", "x-max-length")] {
        producer.send(queue, &[(argument, "0")], argument);
        assert_eq!(consumer.texts(1), [argument]);
    }
}
