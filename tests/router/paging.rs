//! Tests that a backlog many times the memory limit, persistent or not, behaves like a small one.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::common::{Broker, Headers, KIB, Stomp, eventually, expect_in_order, numbered};

const COUNT: usize = 6000;
const SIZE: usize = 4 * KIB;
const AUTO: Headers = &[("ack", "auto")];

fn low_memory_broker(more: &str) -> Broker {
    Broker::with_settings(&format!("[limits]\nmemory = '2 MiB'\n{more}"))
}

/// Sends `COUNT` messages, of which every third is persistent, each with the headers for its number.
fn fill(client: &mut Stomp, to: &str, headers: impl Fn(usize) -> Vec<(&'static str, String)>) {
    for n in 0..COUNT {
        let own = [headers(n), vec![("persistent", (n % 3 == 0).to_string())]].concat();
        let own: Vec<_> = own.iter().map(|(name, value)| (*name, value.as_str())).collect();
        client.write_bytes(numbered(to, &own, n, SIZE));
    }
    client.sync();
}

fn filled(headers: impl Fn(usize) -> Vec<(&'static str, String)>) -> Broker {
    let broker = low_memory_broker("[[policy]]\nqueues = 'q'\nexpiry_queue = 'late'");
    fill(&mut Stomp::connect(&broker), "q", headers);
    assert_within_memory_limit(&broker);
    broker
}

#[track_caller]
fn assert_within_memory_limit(broker: &Broker) {
    let used = broker.statistic("memory_used");
    assert!(used < 2200 << 10, "{used}");
}

fn in_a_second() -> String {
    (SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() + 1000).to_string()
}

#[test]
fn a_backlog_drains_in_order_and_leaves_nothing_behind() {
    let broker = filled(|_| vec![]);
    expect_in_order(&mut Stomp::consumer(&broker, "q", AUTO), 0..COUNT);
    eventually("all memory is free", || broker.statistic("memory_used") == 0);
}

#[test]
fn priorities_hold_before_and_after_a_crash() {
    let mut broker = filled(|n| vec![("priority", (n % 10).to_string())]);
    let by_priority = || (0..10).rev().flat_map(|priority| (priority..COUNT).step_by(10));
    let browse = [("browser", "true"), ("ack", "auto")];
    expect_in_order(&mut Stomp::consumer(&broker, "q", &browse), by_priority());
    assert_within_memory_limit(&broker);
    broker.crash_and_restart();
    eventually("no message is in memory", || broker.statistic("memory_used") == 0);
    expect_in_order(&mut Stomp::consumer(&broker, "q", AUTO), by_priority().filter(|n| n % 3 == 0));
}

#[test]
fn selectors_match_paged_out_messages_and_leave_the_rest() {
    let broker = filled(|_| vec![]);
    let selective_consumer =
        |rest| Stomp::consumer(&broker, "q", &[("selector", &format!("n % 1000 = {rest}"))]);
    let (mut first, mut second) = (selective_consumer(998), selective_consumer(999));
    expect_in_order(&mut first, (998..COUNT).step_by(1000));
    expect_in_order(&mut second, (999..COUNT).step_by(1000));
    assert_within_memory_limit(&broker);
    expect_in_order(
        &mut Stomp::consumer(&broker, "q", AUTO),
        (0..COUNT).filter(|n| n % 1000 < 998),
    );
}

#[test]
fn messages_expire_on_disk_with_no_consumer() {
    let broker = filled(|n| if n % 5 > 0 { vec![("expires", in_a_second())] } else { vec![] });
    eventually("the messages have expired", || broker.statistic("counts/expired") == COUNT / 5 * 4);
    let mut late = Stomp::consumer(&broker, "late", AUTO);
    let mut numbers: Vec<usize> =
        (0..COUNT / 5 * 4).map(|_| late.receive().header("n").unwrap().parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq((0..COUNT).filter(|n| n % 5 > 0)));
    expect_in_order(&mut Stomp::consumer(&broker, "q", AUTO), (0..COUNT).step_by(5));
}

#[test]
fn delayed_messages_wait_on_disk() {
    let broker = filled(|_| vec![("AMQ_SCHEDULED_DELAY", "1000".into())]);
    expect_in_order(&mut Stomp::consumer(&broker, "q", AUTO), 0..COUNT);
}

#[test]
fn a_last_value_replaces_one_on_disk() {
    let mut broker = filled(|n| vec![("_AMQ_LVQ_NAME", (n % 3000).to_string())]);
    broker.crash_and_restart();
    let mut client = Stomp::connect(&broker);
    client.send("q", &[("_AMQ_LVQ_NAME", "0"), ("n", "7")], "00000007");
    client.subscribe("q", AUTO);
    expect_in_order(&mut client, (3003..COUNT).step_by(3).chain([7]));
}

#[test]
fn a_group_stays_in_order_while_its_consumer_is_slow() {
    let broker = filled(|n| vec![("JMSXGroupID", (n % 2).to_string())]);
    let mut slow = Stomp::consumer(&broker, "q", &[("prefetch-count", "1")]);
    expect_in_order(&mut slow, [0]);
    let mut quick = Stomp::consumer(&broker, "q", AUTO);
    expect_in_order(&mut quick, (1..COUNT).step_by(2));
    assert_within_memory_limit(&broker);
    slow.disconnect();
    expect_in_order(&mut quick, (0..COUNT).step_by(2));
}

#[test]
fn unacked_messages_may_exceed_memory_and_be_requeued_or_rejected() {
    let broker = filled(|_| vec![]);
    let everything = [("prefetch-count", "1000000"), ("ack", "client")];
    let mut consumer = Stomp::consumer(&broker, "q", &everything);
    expect_in_order(&mut consumer, 0..COUNT);
    assert_within_memory_limit(&broker);
    consumer.disconnect();

    let mut consumer = Stomp::consumer(&broker, "q", &everything);
    expect_in_order(&mut consumer, 0..COUNT - 1);
    let last = consumer.receive();
    assert_eq!(last.header("redelivered"), Some("true"));
    consumer.request("NACK", &[("id", last.header("ack").unwrap()), ("requeue", "false")], "");
    expect_in_order(&mut Stomp::consumer(&broker, "DLQ.q", AUTO), 0..COUNT);
}

#[test]
fn a_transaction_larger_than_memory_is_atomic() {
    let mut broker = low_memory_broker("");
    let mut selective_consumer =
        Stomp::consumer(&broker, "/topic/t", &[("selector", "n % 2 = 0"), ("ack", "auto")]);
    let mut client = Stomp::connect(&broker);
    for (name, to) in [("committed", "/topic/t,/queue/q"), ("aborted", "q"), ("open", "q")] {
        client.request("BEGIN", &[("transaction", name)], "");
        fill(&mut client, to, |_| vec![("transaction", name.into())]);
        match name {
            "committed" => client.request("COMMIT", &[("transaction", name)], ""),
            "aborted" => client.request("ABORT", &[("transaction", name)], ""),
            _ => assert_within_memory_limit(&broker),
        }
    }
    expect_in_order(&mut selective_consumer, (0..COUNT).step_by(2));
    broker.crash_and_restart();
    let mut consumer = Stomp::consumer(&broker, "q", AUTO);
    expect_in_order(&mut consumer, (0..COUNT).step_by(3));
    consumer.expect_silence();
}

#[test]
fn a_stalled_subscriber_slows_nobody_and_catches_up_or_is_cut_off_at_its_limit() {
    let broker = low_memory_broker("subscriber_lag = '40 MiB'");
    let stalled = || Stomp::consumer(&broker, "/topic/t", AUTO);
    let (mut recovers, mut never) = (stalled(), Stomp::consumer(&broker, "/topic/t", &[]));
    let mut publisher = Stomp::connect(&broker);
    for _ in 0..2 {
        fill(&mut publisher, "/topic/t", |_| vec![]);
        expect_in_order(&mut recovers, 0..COUNT);
    }
    let error = std::iter::from_fn(|| never.read()).last().unwrap();
    assert!(error.text().contains("more than 40.0 MiB behind"), "{}", error.command);
}

#[test]
fn deleting_a_subscription_purges_what_it_has_on_disk() {
    let mut broker = low_memory_broker("");
    let name = [("activemq.subscriptionName", "s")];
    let subscriber = |broker: &Broker| {
        let mut client = Stomp::connect_with(broker, &[("client-id", "c")]);
        client.subscribe("/topic/t", &name);
        client
    };
    subscriber(&broker).disconnect();
    let mut client = Stomp::connect_with(&broker, &[("client-id", "c")]);
    fill(&mut client, "/topic/t", |_| vec![]);
    client.request("UNSUBSCRIBE", &name, "");
    broker.crash_and_restart();
    subscriber(&broker).expect_silence();
}

#[test]
fn a_repeatedly_redelivered_message_does_not_starve_a_selector() {
    let broker =
        low_memory_broker("[[policy]]\nqueues = 'q'\nmax_failures = 60000\nretry_delay = '0s'");
    let mut failing = Stomp::consumer(&broker, "q", &[("selector", "n = 0")]);
    fill(&mut Stomp::connect(&broker), "q", |_| vec![("AMQ_SCHEDULED_DELAY", "500".into())]);
    let last = COUNT - 1;
    let mut selective_consumer =
        Stomp::consumer(&broker, "q", &[("selector", &format!("n = {last}"))]);
    let waiting = std::thread::spawn(move || expect_in_order(&mut selective_consumer, [last]));
    while !waiting.is_finished() {
        let message = failing.receive();
        failing.nack(&message);
    }
    waiting.join().unwrap();
}

#[test]
fn stalled_browsers_give_their_memory_back_and_still_see_everything() {
    let broker = low_memory_broker("");
    let mut client = Stomp::connect(&broker);
    let (queues, each) = (12, 400);
    for queue in (0..queues).map(|n| format!("q{n}")) {
        (0..each).for_each(|n| client.write_bytes(numbered(&queue, &[], n, SIZE)));
    }
    client.sync();
    let mut stalled = Stomp::connect(&broker);
    for queue in (0..queues).map(|n| format!("q{n}")) {
        stalled.write(
            "SUBSCRIBE",
            &[("destination", &queue), ("id", &queue), ("browser", "true")],
            "",
        );
    }
    std::thread::sleep(std::time::Duration::from_millis(500));
    client.send("other", &[], "passes");

    let mut seen = std::collections::HashMap::<String, usize>::new();
    for message in (0..queues * (each + 1)).map(|_| stalled.receive()) {
        let count = seen.entry(message.header("subscription").unwrap().into()).or_default();
        assert_eq!(message.header("n").map_or(each, |n| n.parse().unwrap()), *count);
        *count += 1;
    }
}

#[test]
fn many_small_transactions_wait_on_disk_too() {
    let broker = low_memory_broker("");
    let mut client = Stomp::connect(&broker);
    for name in (0..2000).map(|n| n.to_string()) {
        client.write("BEGIN", &[("transaction", &name)], "");
        client.write_bytes(numbered("q", &[("transaction", &name)], 0, 3 * KIB));
    }
    client.send("other", &[], "passes");
    assert_within_memory_limit(&broker);
}
