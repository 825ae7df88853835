//! Tests that administrative actions survive `kill -9`.

use std::thread;

use serde_json::json;

use crate::client::{Api, LOW_MEMORY, fill, numbers};
use crate::common::{Broker, Stomp, eventually, ferrymq};

const COUNT: usize = 12_000;

/// Kills the broker once an action on `queue` has made some progress, and starts it again.
fn interrupt(broker: &mut Broker, queue: &str, action: &str, body: serde_json::Value) -> Api {
    let (api, path) = (Api::of(broker), format!("queues/{queue}/{action}"));
    let before = api.depth(queue);
    thread::scope(|scope| {
        scope.spawn(|| api.try_call("POST", &path, &[], body.to_string().as_bytes()));
        eventually("the action has removed a message", || api.depth(queue) < before.max(1));
        broker.kill();
    });
    broker.restart();
    Api::of(broker)
}

#[test]
fn an_interrupted_move_leaves_each_message_in_one_place() {
    let mut broker = Broker::with_settings(LOW_MEMORY);
    fill(&broker, "from", COUNT, &[]);
    Api::of(&broker).put("queues/to");
    let body = json!({"all": true, "to": "to"});
    for _ in 0..3 {
        let api = interrupt(&mut broker, "from", "move", body.clone());
        assert_eq!(api.depth("from") + api.depth("to"), COUNT as u64);
    }
    Api::of(&broker).post_json("queues/from/move", body);
    broker.crash_and_restart();
    let api = Api::of(&broker);
    assert_eq!(api.depth("from"), 0);
    assert_eq!(api.texts("to"), numbers(0..COUNT));
}

#[test]
fn an_interrupted_replay_leaves_each_message_in_one_place() {
    let policy = "[[policy]]\nqueues = 'q'\nexpiry_queue = 'late'";
    let mut broker = Broker::with_settings(&format!("{LOW_MEMORY}\n{policy}"));
    let api = Api::of(&broker);
    api.put("queues/late");
    fill(&broker, "q", COUNT / 2, &[("expires", "1")]);
    eventually("all messages have expired", || api.depth("late") == COUNT as u64 / 2);
    let expired = api.texts("late");
    // The response to this request shows that all earlier changes are durable.
    api.put("queues/q");
    let api = interrupt(&mut broker, "late", "replay", json!({"all": true}));
    assert_eq!([api.texts("q"), api.texts("late")].concat(), expired);
}

#[test]
fn a_confirmed_purge_or_deletion_survives_a_crash() {
    let mut broker = Broker::with_settings(LOW_MEMORY);
    for queue in ["purged", "deleted"] {
        fill(&broker, queue, COUNT / 2, &[]);
    }
    let api = interrupt(&mut broker, "purged", "purge", json!({}));
    let left = api.depth("purged") as usize;
    assert_eq!(api.texts("purged"), numbers(COUNT / 2 - left..COUNT / 2));
    api.post("queues/purged/purge");
    api.call("DELETE", "queues/deleted", "").ok();
    broker.crash_and_restart();
    let api = Api::of(&broker);
    assert_eq!(api.column("queues", "name"), json!(["purged"]));
    assert_eq!(api.depth("purged"), 0);
}

#[test]
fn kept_and_paused_flags_survive_crashes_checkpoints_and_an_export() {
    let mut broker = Broker::start();
    let api = Api::of(&broker);
    api.put("queues/kept");
    let subscription = format!("subscriptions/{}", api.put("topics/t/subscriptions/s")["id"]);
    fill(&broker, "/topic/t", 1, &[]);
    let receipt = api.post("topics/t/subscriptions/s/receive")["receipt"].clone();
    api.post(&format!("receipts/{}/reject", receipt.as_str().unwrap()));
    api.send("paused", "", "waits");
    for path in [&*subscription, "queues/paused", "queues/kept"] {
        api.post(&format!("{path}/pause"));
    }
    api.post("queues/kept/resume");

    // Each start writes a checkpoint, which the next one reads.
    broker.crash_and_restart();
    broker.kill();
    let (data, backup) = (broker.data_dir(), broker.data_dir().with_file_name("backup.jsonl"));
    let tool = |verb| ferrymq().args(["store", verb, "--data-dir"]).args([&data, &backup]).output();
    assert!(tool("export").unwrap().status.success());
    std::fs::remove_dir_all(&data).unwrap();
    assert!(tool("import").unwrap().status.success());
    broker.restart();

    let api = Api::of(&broker);
    assert_eq!(api.column("queues", "name"), json!(["DLQ.t", "kept", "paused"]));
    assert_eq!(api.column("queues", "kept"), json!([false, true, false]));
    assert_eq!(api.column("queues", "paused"), json!([false, false, true]));
    Stomp::consumer(&broker, "paused", &[]).expect_silence();
    api.post_json("queues/DLQ.t/replay", json!({"all": true}));
    let subscription = api.get(&subscription);
    assert_eq!(json!([subscription["paused"], subscription["messages"]]), json!([true, 1]));
}
