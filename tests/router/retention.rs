//! Tests of topics that retain their last messages, and of subscribers that begin with them.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::common::{Broker, Headers, KIB, Stomp, eventually, expect_in_order, flood, numbered};

const FIRST: Headers = &[("x-stream-offset", "first"), ("ack", "auto")];
const PERSISTENT: Headers = &[("persistent", "true")];

fn retaining(keys: &str) -> Broker {
    Broker::with_settings(&format!("[[policy]]\ntopics = 't.>'\n{keys}"))
}

/// Publishes each body to the topic that its first letter names.
fn publish(broker: &Broker, bodies: &[&str]) {
    let mut publisher = Stomp::connect(broker);
    bodies.iter().for_each(|body| publisher.send(&format!("/topic/t.{}", &body[..1]), &[], body));
}

#[track_caller]
fn assert_replays(broker: &Broker, topic: &str, headers: Headers, bodies: &[&str]) {
    let mut subscriber = Stomp::consumer(broker, topic, headers);
    assert_eq!(subscriber.texts(bodies.len()), bodies);
    subscriber.expect_silence();
}

#[test]
fn each_topic_keeps_its_last_messages_and_a_wildcard_merges_them_in_order() {
    let mut broker = retaining("retain_messages = 2");
    publish(&broker, &["a1", "b1", "a2", "b2", "a3"]);
    assert_replays(&broker, "/topic/t.*", FIRST, &["b1", "a2", "b2", "a3"]);
    assert_replays(&broker, "/topic/t.a", &[], &[]);
    Stomp::connect(&broker).send("/topic/t.c", &[("persistent", "false")], "transient");
    broker.crash_and_restart();
    assert_replays(
        &broker,
        "/topic/t.a,/topic/t.c",
        &[("activemq.retroactive", "true")],
        &["a2", "a3"],
    );
}

#[test]
fn a_later_policy_turns_retention_off_and_the_caps_of_a_topic_do_not_limit_it() {
    let broker = retaining(
        "retain_messages = 3\nmax_messages = 2\n[[policy]]\ntopics = 't.b'\nretain_messages = 0",
    );
    publish(&broker, &["a1", "a2", "a3", "a4", "b1"]);
    assert_replays(&broker, "/topic/t.b", FIRST, &[]);
    let headers = [FIRST, &[("destination", "/topic/t.a"), ("id", "0")]].concat();
    let refusal = Stomp::connect(&broker).round_trip("SUBSCRIBE", &headers, "");
    assert!(refusal.text().contains("cannot replay the retained messages"), "{refusal:?}");
    publish(&broker, &["a5"]);
}

#[test]
fn a_limit_on_bytes_drops_the_oldest_and_those_that_can_never_fit() {
    let broker = retaining("retain_bytes = '25 KiB'");
    let mut publisher = Stomp::connect(&broker);
    for (n, size) in [100, 10, 10, 10, 100].into_iter().enumerate() {
        publisher.write_bytes(numbered("/topic/t.a", &[], n, size * KIB));
    }
    publisher.sync();
    expect_in_order(&mut Stomp::consumer(&broker, "/topic/t.a", FIRST), [2, 3]);
}

#[test]
fn messages_age_out_across_a_restart() {
    let mut broker = retaining("retain_for = '1s'");
    publish(&broker, &["a1"]);
    broker.kill();
    sleep(Duration::from_secs(1));
    broker.restart();
    assert_replays(&broker, "/topic/t.a", FIRST, &[]);
}

#[test]
fn a_subscriber_starts_from_a_time_before_and_after_a_crash() {
    let mut broker = retaining("retain_messages = 100");
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    publish(&broker, &["a1", "b1"]);
    let second = now() + 1;
    eventually("the next second has begun", || now() >= second);
    publish(&broker, &["a2", "a3"]);
    let since = format!("timestamp={second}");
    for _ in 0..2 {
        assert_replays(&broker, "/topic/t.>", &[("x-stream-offset", &since)], &["a2", "a3"]);
        broker.crash_and_restart();
    }
}

#[test]
fn subscribers_that_join_during_a_flood_see_no_gap_and_no_duplicate() {
    const COUNT: usize = 20_000;
    let broker = retaining("retain_messages = 50");
    let publisher = Stomp::connect(&broker);
    let frames =
        (0..COUNT).map(|n| numbered("/topic/t.a", if n % 3 == 0 { PERSISTENT } else { &[] }, n, 8));
    let flooding = flood(&publisher, frames);
    for _ in 0..60 {
        let mut subscriber = Stomp::consumer(&broker, "/topic/t.*", FIRST);
        let first: usize = subscriber.receive().header("n").unwrap().parse().unwrap();
        expect_in_order(&mut subscriber, first + 1..COUNT.min(first + 400));
    }
    flooding.join().unwrap();
}

#[test]
fn a_replay_larger_than_memory_and_lag_passes_a_selector_and_is_stored_once() {
    const COUNT: usize = 3000;
    let mut broker =
        retaining("retain_messages = 5000\n[limits]\nmemory = '2 MiB'\nsubscriber_lag = '1 MiB'");
    let mut publisher = Stomp::connect(&broker);
    for n in 0..COUNT {
        let headers = [("persistent", "true"), ("third", if n % 3 == 0 { "yes" } else { "no" })];
        publisher.write_bytes(numbered("/topic/t.a", &headers, n, 4 * KIB));
    }
    publisher.sync();
    let stored = broker.statistic("storage/journal_bytes");
    let selective = [FIRST, &[("selector", "third = 'yes'")]].concat();
    let durable = [
        &[("ack", "client"), ("prefetch-count", "1"), ("durable-subscription-name", "d")],
        &selective[..],
    ]
    .concat();
    let resume = |broker: &Broker, headers: Headers| {
        let mut client = Stomp::connect_with(broker, &[("client-id", "c")]);
        client.subscribe("/topic/t.a", headers);
        client
    };
    let mut slow = Stomp::consumer(&broker, "/topic/t.a", &selective);
    let _unacknowledging = resume(&broker, &durable);
    sleep(Duration::from_millis(300));
    expect_in_order(&mut slow, (0..COUNT).step_by(3));
    assert!(broker.statistic("storage/journal_bytes") < stored + 1024 * KIB);
    assert_eq!(broker.statistic("storage/scratch_bytes") / (1024 * KIB), 0);
    assert!(broker.statistic("memory_used") < 2560 * KIB);

    broker.crash_and_restart();
    Stomp::connect(&broker).send("/topic/t.a", &[("third", "yes")], "live");
    let mut resumed = resume(&broker, &durable[2..]);
    expect_in_order(&mut resumed, (0..COUNT).step_by(3));
    assert_eq!(resumed.texts(1), ["live"]);
}

#[test]
fn a_replay_keeps_delays_expiry_and_last_values() {
    let broker = retaining("retain_messages = 10");
    let mut publisher = Stomp::connect(&broker);
    for (header, body) in [
        (("x-delay", "3600000"), "later"),
        (("expires", "1"), "expired"),
        (("_AMQ_LVQ_NAME", "k"), "replaced"),
        (("_AMQ_LVQ_NAME", "k"), "latest"),
    ] {
        publisher.send("/topic/t.a", &[header], body);
    }
    assert_replays(&broker, "t.a::q", FIRST, &["latest"]);
    let subscriptions = broker.json("/api/topics/t.a/subscriptions")["items"].take();
    let delayed: Vec<_> =
        subscriptions.as_array().unwrap().iter().map(|one| &one["delayed"]).collect();
    assert_eq!(delayed, [1, 1]);
}

#[test]
fn no_client_can_use_the_retaining_subscription_or_replay_with_no_local() {
    let broker = retaining("retain_messages = 1");
    publish(&broker, &["a1"]);
    for (command, destination, cause) in [
        ("SUBSCRIBE", "t.a::$retained", "reserved"),
        ("SEND", "t.b::$retained", "reserved"),
        ("SUBSCRIBE", "/topic/t.a", "no-local"),
    ] {
        let no_local =
            if cause == "no-local" { &[FIRST[0], ("no-local", "true")][..] } else { &[] };
        let headers = [no_local, &[("destination", destination), ("id", "0")]].concat();
        let refusal = Stomp::connect(&broker).round_trip(command, &headers, "");
        assert!(refusal.text().contains(cause), "{refusal:?}");
    }
    assert_replays(&broker, "/topic/t.a", FIRST, &["a1"]);
}

#[test]
fn retained_messages_outlast_a_start_without_their_policy() {
    let mut broker = retaining("retain_messages = 5");
    publish(&broker, &["a1"]);
    let file = broker.data_dir().with_file_name("settings.toml");
    let settings = fs::read_to_string(&file).unwrap();
    fs::write(&file, settings.replace("retain_messages = 5", "")).unwrap();
    broker.crash_and_restart();
    broker.wait_for_log("no policy retains messages any more");
    publish(&broker, &["a2"]);
    assert_replays(&broker, "/topic/t.a", FIRST, &[]);
    fs::write(&file, settings).unwrap();
    broker.crash_and_restart();
    assert_replays(&broker, "/topic/t.a", FIRST, &["a1"]);
}

#[test]
fn every_spelling_of_a_start_is_obeyed_and_a_header_overrides_the_address() {
    let broker = retaining("retain_messages = 5");
    publish(&broker, &["a1"]);
    assert_replays(&broker, "/topic/t.a", &[("x-stream-offset", "0")], &["a1"]);
    assert_replays(&broker, "/topic/t.a,/queue/q", &[("activemq.retroactive", "true")], &["a1"]);
    assert_replays(&broker, "/topic/t.a,/queue/q?consumer.retroactive=true", &[], &["a1"]);
    let next = [("x-stream-offset", "next")];
    assert_replays(&broker, "/topic/t.a?consumer.retroactive=true", &next, &[]);
}

#[test]
fn a_long_replay_that_races_with_sends_and_a_crash_has_no_gap() {
    const COUNT: usize = 20_000;
    let mut broker = retaining("retain_messages = 20000");
    let frames = |numbers: std::ops::Range<usize>| {
        numbers.flat_map(|n| numbered("/topic/t.a", PERSISTENT, n, 8)).collect::<Vec<_>>()
    };
    let resume = |broker: &Broker, headers: Headers| {
        let mut client = Stomp::connect_with(broker, &[("client-id", "c")]);
        let durable = [("durable-subscription-name", "d"), ("ack", "client"), FIRST[0]];
        client.subscribe("/topic/t.a", &[&durable, headers].concat());
        client
    };
    let mut publisher = Stomp::connect(&broker);
    publisher.write_bytes(frames(0..COUNT));
    publisher.sync();
    let _unacknowledging = resume(&broker, &[("prefetch-count", "1")]);
    publisher.write_bytes(frames(COUNT..COUNT + 500));
    publisher.sync();
    broker.crash_and_restart();
    let mut resumed = resume(&broker, &[("prefetch-count", "0")]);
    expect_in_order(&mut resumed, 0..COUNT + 500);
    resumed.expect_silence();
}
