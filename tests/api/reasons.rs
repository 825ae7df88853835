//! Tests of counting dead letters by reason, and of what a send reports.

use serde_json::{Value, json};

use crate::client::{Api, LOW_MEMORY, encoded, fill};
use crate::common::{Broker, eventually};

/// Dead-letters `count` new messages of this priority from the queue `q`.
fn reject(broker: &Broker, api: &Api, count: usize, priority: &str, reason: &str) {
    fill(broker, "q", count, &[("priority", priority)]);
    let mut remaining = count;
    while remaining > 0 {
        let received = api.post("queues/q/receive?max=1000&wait=10s");
        let receipt = received["receipt"].as_str().unwrap();
        api.post(&format!("receipts/{receipt}/reject?reason={}", encoded(reason)));
        remaining -= received["messages"].as_array().unwrap().len();
    }
}

/// Waits until the letters are counted and are as many as `expected`, and returns the groups.
fn groups(api: &Api, expected: u64) -> Vec<Value> {
    eventually("the dead letters have arrived", || api.depth("DLQ.q") == expected);
    let mut reasons = api.get("queues/DLQ.q/reasons?wait=1m");
    assert_eq!([&reasons["current"], &reasons["others"]], [&json!(true), &json!(0)], "{reasons}");
    std::mem::take(reasons["items"].as_array_mut().unwrap())
}

fn letters(groups: &[Value]) -> Vec<u64> {
    groups.iter().map(|group| group["letters"].as_u64().unwrap()).collect()
}

#[test]
fn counts_follow_arrivals_and_departures_and_a_group_outlives_a_restart() {
    let mut broker = Broker::with_settings(LOW_MEMORY);
    let api = Api::of(&broker);
    reject(&broker, &api, 2500, "4", "row 1 is locked");
    reject(&broker, &api, 30, "1", "no stock");
    assert_eq!(letters(&groups(&api, 2530)), [2500, 30]);

    // These letters join the queue before, between and after those that have been counted.
    for priority in ["9", "4", "0"] {
        reject(&broker, &api, 5, priority, &format!("row {priority}0 is locked"));
    }
    api.send("DLQ.q", "", "not a dead letter");
    let before = groups(&api, 2546);
    assert_eq!(letters(&before), [2515, 30, 1]);
    assert_eq!(before[0]["pattern"], "rejected by a consumer: row # is locked");
    assert_eq!([&before[0]["origin"], &before[2]["origin"]], [&json!("/queue/q"), &Value::Null]);
    assert_eq!(api.column("dead-letters/waiting", "messages"), json!([2546]));

    broker.stop_and_restart();
    let api = Api::of(&broker);
    assert_eq!(letters(&groups(&api, 2546)), [2515, 30, 1]);
    let replayed = api.post_json("queues/DLQ.q/replay", json!({"group": before[0]["group"]}));
    assert_eq!(replayed["done"], 2515);
    assert_eq!(letters(&groups(&api, 31)), [30, 1]);
}

#[test]
fn a_send_reports_where_its_message_went() {
    let broker = Broker::with_settings("[[policy]]\ntopics = 'kept'\nretain_messages = 1");
    let api = Api::of(&broker);
    for name in ["a", "b"] {
        api.put(&format!("topics/t/subscriptions/{name}"));
    }
    for (path, queues, duplicate, warning) in [
        ("topics/t/messages?_AMQ_DUPL_ID=1", 2, false, None),
        ("topics/t/messages?_AMQ_DUPL_ID=1", 0, true, Some("duplicate id")),
        ("topics/empty/messages", 0, false, Some("was dropped")),
        ("topics/kept/messages", 0, false, Some("only retains it")),
        ("queues/q/messages?x-delay=9000&expiration=8000", 1, false, Some("expires")),
        ("queues/q/messages?x-delay=8000&expiration=9000", 1, false, None),
    ] {
        let sent = api.post(path);
        assert_eq!([&sent["queues"], &sent["duplicate"]], [&json!(queues), &json!(duplicate)]);
        let given = sent["warning"].as_str();
        assert_eq!(given.is_some(), warning.is_some(), "{path}: {sent}");
        assert!(given.zip(warning).is_none_or(|(given, words)| given.contains(words)), "{sent}");
    }
}
