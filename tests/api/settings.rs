//! Tests of the settings that an operator gives one queue or subscription.

use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;

use crate::client::{Api, LOW_MEMORY, fill, numbers};
use crate::common::{Broker, Stomp, eventually, ferrymq};

const HOUR: u64 = 3_600_000;

/// Stops the broker, replaces its data with an import of its export, and starts it again.
fn export_and_import(broker: &mut Broker) {
    broker.kill();
    let temp_dir = TempDir::new().unwrap();
    let store = |action| {
        let mut command = ferrymq();
        command.args(["store", "--data-dir"]).arg(broker.data_dir()).arg(action);
        let output = command.arg(temp_dir.path().join("export")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    store("export");
    std::fs::remove_dir_all(broker.data_dir()).unwrap();
    store("import");
    broker.restart();
}

fn reject(consumer: &mut Stomp) -> String {
    let message = consumer.receive();
    consumer.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
    message.text().into()
}

#[test]
fn settings_survive_a_crash_a_checkpoint_and_an_export() {
    let mut broker = Broker::start();
    let all = json!({
        "max_messages": 5, "max_bytes": 9000, "overflow": "drop-oldest", "message_ttl_ms": HOUR,
        "expires_after_ms": 2 * HOUR, "dead_letter_queue": "failed", "max_failures": 3,
        "single_active_consumer": true, "ack_timeout_ms": 3 * HOUR,
    });
    for path in ["queues/q", "topics/t/subscriptions/s"] {
        assert_eq!(Api::of(&broker).put_json(path, all.clone())["settings"], all);
    }
    for restart in [Broker::crash_and_restart, Broker::stop_and_restart, export_and_import] {
        restart(&mut broker);
        let api = Api::of(&broker);
        assert_eq!(api.column("queues", "settings"), json!([all]));
        assert_eq!(api.column("subscriptions", "settings"), json!([all]));
    }
    fill(&broker, "q", 7, &[]);
    let api = Api::of(&broker);
    assert_eq!([api.texts("q"), api.texts("failed")], [numbers(2..7), numbers(0..2)]);
}

#[test]
fn a_put_changes_only_what_it_names_and_null_restores_the_policy() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nmax_messages = 1");
    let api = Api::of(&broker);
    api.put_json("queues/q", json!({"max_messages": 3, "max_failures": 2}));
    assert_eq!(api.put("queues/q")["settings"], json!({"max_messages": 3, "max_failures": 2}));
    fill(&broker, "q", 2, &[]);
    let queue = api.put_json("queues/q", json!({"max_messages": null}));
    assert_eq!(queue["settings"], json!({"max_failures": 2}));
    api.call("POST", "queues/q/messages", "x").fails(429, "its limit is 1 messages");

    let _subscriber = Stomp::consumer(&broker, "/topic/t", &[]);
    let path = format!("subscriptions/{}", api.column("subscriptions", "id")[0]);
    assert_eq!(api.put_json(&path, json!({"max_bytes": 9}))["settings"], json!({"max_bytes": 9}));
    api.call("POST", "topics/t/messages", "x").fails(429, "can never fit");
}

#[test]
fn an_invalid_setting_is_refused_and_creates_nothing() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for (body, cause) in [
        (json!({"max_messages": -1}), "-1"),
        (json!({"max_failures": 0}), "nonzero"),
        (json!({"overflow": "drop-head"}), "drop-oldest"),
        (json!({"expires_after_ms": 0}), "a time of zero"),
        (json!({"dead_letter_queue": "failed.>"}), "not a name for a dead-letter queue"),
        (json!({"dead_letter_queue": "/queue/failed"}), "address"),
        (json!({"dead_letter_queue": "x".repeat(9000)}), "longer than"),
    ] {
        let response = api.call("PUT", "queues/q", body.to_string());
        assert!(response.status >= 400 && response.text().contains(cause), "{}", response.text());
    }
    assert_eq!(api.column("queues", "name"), json!([]));
}

#[test]
fn a_lower_cap_applies_at_once_and_a_move_drops_nothing() {
    let broker = Broker::with_settings(LOW_MEMORY);
    let api = Api::of(&broker);
    fill(&broker, "q", 40_000, &[]);
    api.put_json("queues/q", json!({"max_messages": 3, "overflow": "drop-oldest"}));
    eventually("the queue is within its cap", || api.depth("q") == 3);
    api.send("other", "", "x");
    api.call("POST", "queues/other/move", r#"{"all": true, "to": "q"}"#).fails(429, "is full");
    assert_eq!(api.texts("q"), numbers(39_997..40_000));
}

#[test]
fn a_time_to_live_counts_from_the_arrival_in_the_queue_across_restarts() {
    let mut broker = Broker::with_settings(LOW_MEMORY);
    Api::of(&broker).put_json("queues/q", json!({"message_ttl_ms": 60_000}));
    fill(&broker, "q", 5000, &[]);
    std::thread::sleep(Duration::from_millis(1100));
    broker.crash_and_restart();
    export_and_import(&mut broker);
    let api = Api::of(&broker);
    assert_eq!(api.depth("q"), 5000);
    // The messages expire in this very request only if their age was kept.
    let queue = api.put_json("queues/q", json!({"message_ttl_ms": 1000}));
    assert_eq!((&queue["messages"], &queue["counts"]["expired"]), (&json!(0), &json!(5000)));
}

#[test]
fn a_time_to_live_that_was_lifted_does_not_age_later_messages() {
    let mut broker = Broker::start();
    let api = Api::of(&broker);
    api.put_json("queues/q", json!({"message_ttl_ms": 60_000}));
    api.send("q", "", "early");
    api.put_json("queues/q", json!({"message_ttl_ms": null}));
    std::thread::sleep(Duration::from_millis(1100));
    api.send("q", "", "late");
    // A policy gives the queue a time to live at the next start, before any setting could.
    broker.kill();
    let file = broker.data_dir().with_file_name("settings.toml");
    let settings = std::fs::read_to_string(&file).unwrap();
    std::fs::write(file, settings + "\n[[policy]]\nqueues = 'q'\nmessage_ttl = '1h'").unwrap();
    let restarted = Instant::now();
    broker.restart();
    let ttl = restarted.elapsed().as_millis() as u64 + 1000;
    let queue = Api::of(&broker).put_json("queues/q", json!({"message_ttl_ms": ttl}));
    assert_eq!(queue["messages"], 2);
}

#[test]
fn a_backlog_on_disk_expires_or_overflows_to_its_dead_letter_queue_in_order() {
    let broker = Broker::with_settings(LOW_MEMORY);
    let api = Api::of(&broker);
    for (queue, mut settings) in [
        ("a", json!({"message_ttl_ms": 1})),
        ("b", json!({"max_messages": 0, "overflow": "drop-oldest"})),
    ] {
        fill(&broker, queue, 20_000, &[]);
        settings["dead_letter_queue"] = json!("failed");
        api.put_json(&format!("queues/{queue}"), settings);
        let mut reader = Stomp::consumer(&broker, "failed", &[("ack", "auto")]);
        let texts = reader.texts(20_000);
        let mut pairs = texts.iter().map(|text| text.trim_end()).zip(numbers(0..20_000));
        assert_eq!(pairs.find(|(found, expected)| found != expected), None);
        assert_eq!(api.depth(queue), 0);
        reader.disconnect();
    }
}

#[test]
fn a_subscriptions_time_to_live_leaves_the_other_copies_alone() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.put_json("topics/t/subscriptions/brief", json!({"message_ttl_ms": 0}));
    api.put("topics/t/subscriptions/lasting");
    let mut producer = Stomp::connect(&broker);
    producer.send("/topic/t", &[], "missed");
    eventually("one copy has expired", || broker.statistic("counts/expired") == 1);
    assert_eq!(Stomp::consumer(&broker, "t::lasting", &[]).texts(1), ["missed"]);
    let mut brief = Stomp::consumer(&broker, "t::brief", &[]);
    producer.send("/topic/t", &[], "live");
    assert_eq!(brief.texts(1), ["live"]);
}

#[test]
fn two_queues_that_dead_letter_to_each_other_retry_after_a_delay() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.put_json("queues/work", json!({"dead_letter_queue": "wait"}));
    api.put_json("queues/wait", json!({"dead_letter_queue": "work", "message_ttl_ms": 20}));
    api.send("work", "", "job");
    let mut worker = Stomp::consumer(&broker, "work", &[]);
    (0..3).for_each(|_| assert_eq!(reject(&mut worker), "job"));
    let job = worker.receive();
    assert_eq!(job.header("original-destination"), Some("/queue/wait"));

    // A message that reached a plain queue as a dead letter can fail there like any other.
    api.put_json("queues/work", json!({"dead_letter_queue": null}));
    worker.request("NACK", &[("id", job.header("ack").unwrap()), ("requeue", "false")], "");
    assert_eq!(api.texts("DLQ.work"), ["job"]);
}

#[test]
fn a_message_does_not_circle_among_queues_with_no_consumer() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for limit in
        [json!({"max_messages": 0, "overflow": "drop-oldest"}), json!({"message_ttl_ms": 0})]
    {
        for (queue, next) in [("in", "a"), ("a", "b"), ("b", "a")] {
            api.put_json(&format!("queues/{queue}"), limit.clone());
            api.put_json(&format!("queues/{queue}"), json!({"dead_letter_queue": next}));
        }
        api.send("in", "", "x");
        eventually("the message is gone", || broker.statistic("messages") == 0);
        for queue in ["in", "a", "b"] {
            assert!(api.get(&format!("queues/{queue}"))["counts"]["enqueued"].as_u64() <= Some(1));
            api.call("DELETE", &format!("queues/{queue}"), "").ok();
        }
    }
    assert_eq!(broker.statistic("dropped"), 2);
    broker.wait_for_log("would circle among queues");
}

#[test]
fn a_message_goes_round_a_cycle_until_it_reaches_a_consumer() {
    for ttl in [0, 20] {
        let broker = Broker::start();
        let api = Api::of(&broker);
        for (queue, next) in [("a", "b"), ("b", "c"), ("c", "a")] {
            let settings = json!({"message_ttl_ms": ttl, "dead_letter_queue": next});
            api.put_json(&format!("queues/{queue}"), settings);
        }
        let mut consumer = Stomp::consumer(&broker, "c", &[("selector", "wanted = 'yes'")]);
        api.send("a", "wanted=yes&persistent=false", "x");
        assert_eq!(consumer.texts(1), ["x"]);
        api.send("a", "wanted=no", "y");
        if ttl > 0 {
            let rounds = || api.get("queues/c")["counts"]["enqueued"].as_u64();
            eventually("it has come round again", || rounds() > Some(3));
            consumer.disconnect();
        }
        eventually("it is discarded", || broker.statistic("dropped") >= 1);
    }
}

#[test]
fn a_restart_drops_nothing_that_fitted() {
    let mut broker = Broker::with_settings("[[policy]]\ntopics = 't'\nretain_bytes = 20000");
    let limit = json!({"max_bytes": 20_000, "overflow": "drop-oldest"});
    Api::of(&broker).put_json("queues/q", limit);
    let mut producer = Stomp::connect(&broker);
    // The large messages are stored once for both destinations.
    for size in [3000, 20, 20, 20, 20].repeat(8) {
        producer.send("/queue/q,/topic/t", &[], "x".repeat(size));
    }
    let sizes = |broker: &Broker| {
        ["queues", "subscriptions"].map(|list| Api::of(broker).column(list, "bytes"))
    };
    let before = sizes(&broker);
    broker.crash_and_restart();
    assert_eq!(sizes(&broker), before);
    broker.stop_and_restart();
    assert_eq!(sizes(&broker), before);
}

#[test]
fn an_unused_destination_expires_with_its_messages_and_stays_deleted() {
    let mut broker = Broker::start();
    let api = Api::of(&broker);
    let consumers = ["q", "t::s"].map(|address| Stomp::consumer(&broker, address, &[]));
    for path in ["queues/q", "topics/t/subscriptions/s"] {
        api.put_json(path, json!({"expires_after_ms": 1}));
    }
    Stomp::connect(&broker).send("/queue/q,/topic/t", &[], "x");
    assert_eq!(broker.statistic("messages"), 2);
    consumers.into_iter().for_each(Stomp::disconnect);
    let count = |broker: &Broker| broker.statistic("queues") + broker.statistic("subscriptions");
    eventually("both are deleted", || count(&broker) == 0);
    broker.stop_and_restart();
    assert_eq!(count(&broker), 0);
}

#[test]
fn settings_apply_to_the_consumers_that_a_queue_has_already() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let [mut first, mut second] = [(); 2].map(|()| Stomp::consumer(&broker, "q", &[]));
    api.put_json("queues/q", json!({"single_active_consumer": true}));
    ["a", "b"].iter().for_each(|body| _ = api.send("q", "", body));
    assert_eq!(first.texts(2), ["a", "b"]);
    second.expect_silence();
    api.put_json("queues/q", json!({"ack_timeout_ms": 50}));
    assert_eq!(second.texts(2), ["a", "b"]);
}

#[test]
fn a_lease_takes_the_place_of_the_acknowledgement_time_out() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.put_json("queues/q", json!({"ack_timeout_ms": 1}));
    api.send("q", "", "x");
    let receipt = api.post("queues/q/receive")["receipt"].as_str().unwrap().to_owned();
    Stomp::consumer(&broker, "q", &[]).expect_silence();
    api.post(&format!("receipts/{receipt}/ack"));
    assert_eq!(api.depth("q"), 0);
}
