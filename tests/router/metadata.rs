//! Tests of the metadata budget: what each item costs, and what happens at the limit.

use std::time::{Duration, Instant};

use crate::common::{Broker, Headers, Stomp, eventually, flood};

const FULL: &str = "fill the metadata limit of 1.0 MiB";

fn small_broker(more: &str) -> Broker {
    Broker::with_settings(&format!("[limits]\nmetadata = '1 MiB'\n{more}"))
}

/// Encodes an empty `SEND` to `q`. In a header's value, `#` stands for `n`.
fn send(headers: Headers, n: usize) -> Vec<u8> {
    let values: Vec<_> = headers.iter().map(|(_, it)| it.replace('#', &n.to_string())).collect();
    let headers = headers.iter().zip(&values).map(|((name, _), value)| (*name, value.as_str()));
    Stomp::encode("SEND", &headers.chain([("destination", "q")]).collect::<Vec<_>>(), "")
}

/// Writes batches of frames until the broker refuses one, and returns its reason.
fn write_until_refused(client: &mut Stomp, frame: impl Fn(usize) -> Vec<u8>) -> String {
    for batch in 0..2000 {
        client.write_bytes((batch * 500..(batch + 1) * 500).flat_map(&frame).collect::<Vec<_>>());
        let answer = client.round_trip("SEND", &[("destination", "/topic/nowhere")], "");
        if answer.command == "ERROR" {
            return answer.text().into();
        }
    }
    panic!("a million frames were accepted");
}

fn subscribe(n: usize) -> Vec<u8> {
    let (topic, id) = (format!("/topic/t.{n}"), n.to_string());
    Stomp::encode("SUBSCRIBE", &[("destination", &topic), ("id", &id)], "")
}

/// Returns how much metadata is counted for each of `count` frames.
fn cost_of_each(broker: &Broker, count: usize, frame: impl Fn(usize) -> Vec<u8>) -> usize {
    let mut client = Stomp::connect(broker);
    let before = broker.statistic("metadata_used");
    client.write_bytes((0..count).flat_map(frame).collect::<Vec<_>>());
    client.sync();
    (broker.statistic("metadata_used") - before) / count
}

#[test]
fn every_kind_of_index_entry_is_refused_at_the_limit_while_others_go_on() {
    for headers in [
        &[][..],
        &[("x-delay", "3600000")],
        &[("_AMQ_LVQ_NAME", "key-#")],
        &[("_AMQ_DUPL_ID", "id-#")],
        &[("JMSXGroupID", "group-#")],
    ] {
        let broker = small_broker("send_wait = '200ms'");
        let reason = write_until_refused(&mut Stomp::connect(&broker), |n| send(headers, n));
        assert!(reason.contains(FULL), "{headers:?}: {reason}");
        let used = broker.statistic("metadata_used");
        assert!((768 << 10..1280 << 10).contains(&used), "{headers:?}: {used}");

        let mut other = Stomp::consumer(&broker, "other", &[]);
        other.send("other", &[], "unrelated");
        assert_eq!(other.texts(1), ["unrelated"], "{headers:?}");
    }
}

#[test]
fn subscriptions_are_refused_at_the_limit_and_free_it_when_they_end() {
    let broker = small_broker("");
    let reason = write_until_refused(&mut Stomp::connect(&broker), subscribe);
    assert!(reason.contains(FULL), "{reason}");
    eventually("the metadata is free", || broker.statistic("metadata_used") < 128 << 10);
}

#[test]
fn a_queue_whose_consumer_is_held_up_takes_a_hundred_messages_at_the_limit() {
    let broker = small_broker("send_wait = '200ms'");
    let mut sender = Stomp::connect(&broker);
    sender.send("q", &[], "first");
    sender.sync();
    let mut subscribers = Vec::new();
    while let mut subscriber = Stomp::connect(&broker)
        && let topic = format!("/topic/t.{}", subscribers.len())
        && subscriber.round_trip("SUBSCRIBE", &[("destination", &topic), ("id", "0")], "").command
            != "ERROR"
    {
        subscribers.push(subscriber);
    }
    for _ in 0..100 {
        let answer = sender.round_trip("SEND", &[("destination", "q")], "");
        assert_eq!(answer.command, "RECEIPT", "{}", answer.text());
    }
}

#[test]
fn the_first_messages_and_the_statistics_of_idle_subscriptions_stay_within_the_limit() {
    let broker = Broker::with_settings("[limits]\nmetadata = '4 MiB'\nsend_wait = '200ms'");
    let mut subscribers = Vec::new();
    loop {
        let mut client = Stomp::connect(&broker);
        let accepted = (0..50).take_while(|id| {
            let (topic, id) = (format!("/topic/t.{}.{id}", subscribers.len()), id.to_string());
            let headers = [("destination", &*topic), ("id", &id), ("ack", "client")];
            client.round_trip("SUBSCRIBE", &headers, "").command == "RECEIPT"
        });
        if accepted.count() < 50 {
            break;
        }
        subscribers.push(client);
    }
    let mut publisher = Stomp::connect(&broker);
    for (index, subscriber) in subscribers.iter_mut().enumerate() {
        (0..50).for_each(|id| publisher.send(&format!("/topic/t.{index}.{id}"), &[], "x"));
        assert_eq!(subscriber.texts(50).len(), 50);
    }
    let used = broker.statistic("metadata_used");
    assert!((2 << 20..=4 << 20).contains(&used), "{used}");
}

#[test]
fn a_sender_waits_at_the_limit_and_resumes_when_a_consumer_drains() {
    const COUNT: usize = 100_000;
    let broker = small_broker("");
    let producer = Stomp::connect(&broker);
    let sending = flood(&producer, (0..COUNT).map(|n| send(&[], n)));
    broker.wait_for_log(FULL);
    let metrics = broker.get("/metrics", "Host: localhost\r\n");
    assert!(metrics.contains("metadata_limit_bytes 1048576\n"), "{metrics}");
    assert_eq!(Stomp::consumer(&broker, "q", &[("ack", "auto")]).texts(COUNT).len(), COUNT);
    sending.join().unwrap();
}

#[test]
fn a_stalled_connection_is_cancelled_for_the_index_entries_of_all_its_subscriptions() {
    let broker = Broker::with_settings("[limits]\nmetadata = '8 MiB'");
    let mut stalled = Stomp::connect(&broker);
    for id in 0..50 {
        stalled.subscribe("/topic/t", &[("id", &id.to_string()), ("prefetch-count", "1")]);
    }
    let mut publisher = Stomp::connect(&broker);
    (0..10_000).for_each(|_| publisher.write("SEND", &[("destination", "/topic/t")], ""));
    publisher.sync();
    broker.wait_for_log("behind by more than 2.0 MiB of index entries");
}

#[test]
fn a_delayed_message_and_a_duplicate_id_cost_little() {
    let delayed = cost_of_each(&Broker::start(), 100_000, |n| send(&[("x-delay", "3600000")], n));
    assert!((16..45).contains(&delayed), "a delayed message takes {delayed} bytes");

    let keyed = |n| send(&[("destination", "/topic/t"), ("_AMQ_DUPL_ID", "id-#")], n);
    let id = cost_of_each(&Broker::start(), 100_000, keyed);
    assert!((8..24).contains(&id), "a duplicate id takes {id} bytes");
}

#[test]
fn a_subscription_costs_little_and_is_counted_with_its_statistics() {
    const COUNT: usize = 50_000;
    let broker = Broker::start();
    let connect = |subscriptions: usize| {
        let mut client = Stomp::connect(&broker);
        client.write_bytes((0..subscriptions).flat_map(subscribe).collect::<Vec<_>>());
        client.sync();
        client
    };
    let _warm_up = connect(COUNT / 5);
    let before = broker.resident_bytes();
    let _clients = [COUNT / 5; 5].map(connect);
    let cost = (broker.resident_bytes() - before) / COUNT;
    assert!(cost < 3072, "a subscription takes {cost} bytes");

    let counted = broker.statistic("metadata_used") / (COUNT + COUNT / 5);
    let with_statistics = (broker.resident_bytes() - before) / COUNT;
    assert!(counted.abs_diff(with_statistics) < counted / 4, "{counted} and {with_statistics}");
}

#[test]
fn the_owners_of_many_groups_stay_within_the_limit() {
    let broker = small_broker("");
    let mut consumer = Stomp::consumer(&broker, "q", &[("ack", "auto")]);
    let mut producer = Stomp::connect(&broker);
    let headers = [("JMSXGroupID", "group-#"), ("persistent", "false")];
    for batch in 0..50 {
        let numbers = batch * 2000..(batch + 1) * 2000;
        producer.write_bytes(numbers.flat_map(|n| send(&headers, n)).collect::<Vec<_>>());
        consumer.texts(2000);
        let used = broker.statistic("metadata_used");
        assert!(used < 1280 << 10, "{used}");
    }
}

#[test]
fn the_groups_of_unacknowledged_messages_stay_within_the_limit() {
    let broker = small_broker("send_wait = '200ms'");
    let _consumer = Stomp::consumer(&broker, "q", &[("ack", "client"), ("prefetch-count", "0")]);
    let reason = write_until_refused(&mut Stomp::connect(&broker), |n| {
        if n % 500 == 0 {
            let used = broker.statistic("metadata_used");
            assert!(used < 1280 << 10, "{used}");
        }
        send(&[("JMSXGroupID", "group-#")], n)
    });
    assert!(reason.contains(FULL), "{reason}");
    assert!(broker.statistic("metadata_used") < 1280 << 10);
}

/// Starts a broker in which a paged-out backlog of `q` fills the metadata, and returns its depth.
fn broker_with_full_backlog(headers: Headers) -> (Broker, usize) {
    let broker = small_broker("memory = '2 MiB'\nsend_wait = '200ms'");
    let reason = write_until_refused(&mut Stomp::connect(&broker), |n| send(headers, n));
    assert!(reason.contains(FULL), "{reason}");
    let depth = broker.depth("q") as usize;
    (broker, depth)
}

#[test]
fn a_backlog_that_waits_for_its_groups_owner_stays_within_the_limit() {
    let (broker, depth) = broker_with_full_backlog(&[("JMSXGroupID", "g")]);
    let mut owner = Stomp::consumer(&broker, "q", &[("ack", "client"), ("prefetch-count", "1")]);
    owner.receive();
    let mut other = Stomp::consumer(&broker, "q", &[("ack", "auto")]);
    for _ in 0..20 {
        other.expect_silence();
        let used = broker.statistic("metadata_used");
        assert!(used < 1280 << 10, "{used}");
    }
    owner.disconnect();
    assert_eq!(other.texts(depth).len(), depth);
}

#[test]
fn a_backlog_whose_messages_all_fail_stays_within_the_limit() {
    let (broker, depth) = broker_with_full_backlog(&[]);
    let mut failing = Stomp::consumer(&broker, "q", &[("ack", "client-individual")]);
    let end = Instant::now() + Duration::from_secs(2);
    while Instant::now() < end {
        let message = failing.receive();
        failing.write("NACK", &[("id", message.header("ack").unwrap())], "");
    }
    let used = broker.statistic("metadata_used");
    assert!(used < 1280 << 10, "{used}");
    failing.disconnect();
    assert_eq!(Stomp::consumer(&broker, "q", &[("ack", "auto")]).texts(depth).len(), depth);
}
