//! Tests of authentication and permissions in the API.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::client::Api;
use crate::common::{Broker, Stomp, ferrymq};

const PASSWORD: &str = "correct horse: battery";

/// Adds a user, and returns a client that logs in as that user.
pub(crate) fn user(broker: &Broker, name: &str, rights: &str) -> Api {
    let mut add = ferrymq();
    add.args(["user", "add", name, "--data-dir"]).arg(broker.data_dir()).args(rights.split(' '));
    let mut add = add.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    writeln!(add.stdin.take().unwrap(), "{PASSWORD}").unwrap();
    assert!(add.wait().unwrap().success());
    Api::of(broker).as_user(name, PASSWORD)
}

#[test]
fn with_users_everything_but_health_and_the_description_needs_a_login() {
    let broker = Broker::start();
    let (root, nobody) = (user(&broker, "root", "--admin"), Api::of(&broker));
    let description = nobody.get("openapi.json");
    for (template, operations) in description["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let response =
                nobody.call(&method.to_uppercase(), &template.replace(['{', '}'], ""), "");
            if ["/healthz", "/readyz"].contains(&template.as_str()) {
                assert_eq!(response.status, 200);
            } else {
                assert!(response.headers.contains_key("www-authenticate"), "{method} {template}");
                response.fails(401, "login");
            }
        }
    }
    nobody.as_user("root", "a guess").call("GET", "queues", "").fails(401, "wrong");
    assert_eq!(root.get("queues")["total"], 0);
    assert!(!broker.log().contains("a guess"));
}

#[test]
fn each_operation_needs_its_permission() {
    let broker = Broker::start();
    let root = user(&broker, "root", "--admin");
    let shop = user(
        &broker,
        "shop",
        "--send in --consume out --manage own.> --consume own.> --send own.>",
    );
    for queue in ["in", "out", "own.a", "secret"] {
        root.send(queue, "", "x");
    }
    assert_eq!(shop.column("queues", "name"), json!(["in", "out", "own.a"]));
    assert!(shop.get("queues?limit=1")["total"].is_null());
    let [to_in, to_out] = ["in", "out"].map(|to| json!({"all": true, "to": to}).to_string());
    for (method, path, body, words) in [
        ("GET", "queues/secret", "", "permission"),
        ("GET", "queues/no.such.secret", "", "permission"),
        ("GET", "topics/secret", "", "permission"),
        ("GET", "queues/in/messages", "", "consume"),
        ("POST", "queues/in/receive", "", "consume"),
        ("POST", "queues/out/messages", "x", "send"),
        ("POST", "queues/out/purge", "", "manage"),
        ("POST", "queues/out/pause", "", "manage"),
        ("DELETE", "queues/out", "", "manage"),
        ("PUT", "queues/out", "", "manage"),
        ("PUT", "topics/out/subscriptions/s", "", "manage"),
        ("POST", "queues/out/move", &to_in, "manage"),
        ("POST", "queues/in/copy", &to_out, "consume"),
        ("POST", "queues/own.a/move", &to_out, "send"),
        ("GET", "overview", "", "administrator"),
        ("GET", "history", "", "administrator"),
        ("GET", "connections", "", "administrator"),
        ("DELETE", "connections/0", "", "administrator"),
        ("GET", "/metrics", "", "administrator"),
    ] {
        shop.call(method, path, body).fails(403, words);
    }
    assert_eq!(root.column("queues", "messages"), json!([1, 1, 1, 1]));
    for path in ["queues/out/copy", "queues/own.a/move"] {
        assert_eq!(shop.call("POST", path, &to_in).ok()["done"], 1);
    }

    shop.send("in", "JMSXUserID=root&priority=9", "signed");
    assert_eq!(root.column("queues/in/messages", "headers")[0]["user_id"], "shop");
    let ack =
        format!("receipts/{}/ack", shop.post("queues/out/receive")["receipt"].as_str().unwrap());
    root.call("POST", &ack, "").fails(410, "unknown");
    shop.post(&ack);
}

#[test]
fn a_replay_needs_send_on_the_origin() {
    let broker = Broker::start();
    let (root, clerk) =
        (user(&broker, "root", "--admin"), user(&broker, "clerk", "--manage DLQ.q"));
    root.send("q", "", "x");
    root.post(&format!(
        "receipts/{}/reject",
        root.post("queues/q/receive")["receipt"].as_str().unwrap()
    ));
    let outcome = clerk.post_json("queues/DLQ.q/replay", json!({"all": true}));
    assert!(outcome["reason"].as_str().unwrap().contains("no send permission"), "{outcome}");
    assert_eq!(root.depth("DLQ.q"), 1);
}

#[test]
fn other_users_subscriptions_and_temporary_queues_are_hidden() {
    let broker = Broker::start();
    let root = user(&broker, "root", "--admin");
    let [ann, bob] = ["ann", "bob"].map(|name| user(&broker, name, "--consume >"));
    ann.post("topics/t/subscriptions/hers/receive");
    let mut requester = Stomp::connect_with(&broker, &[("login", "root"), ("passcode", PASSWORD)]);
    requester.subscribe("/temp-queue/replies", &[]);

    let id = ann.column("subscriptions", "id")[0].clone();
    ann.get(&format!("subscriptions/{id}/messages"));
    bob.call("GET", &format!("subscriptions/{id}/messages"), "").fails(404, "no subscription");
    let temporary = root.column("queues", "name")[0].clone();
    bob.call("GET", &format!("queues/{}/messages", temporary.as_str().unwrap()), "")
        .fails(404, "no queue");
    for list in ["queues", "subscriptions", "consumers", "topics/t/subscriptions"] {
        assert_eq!(bob.get(list)["items"], json!([]), "{list}");
    }
}
