//! Tests of counts, searches of bodies, and actions that run in the background.

use serde_json::{Value, json};

use crate::client::{Api, LOW_MEMORY, bodies, fill, numbers};
use crate::common::{Broker, ferrymq};
use crate::permissions::user;

/// Fills the queue `q`, and returns a request that takes minutes to run on it.
fn slow_request(broker: &Broker) -> Value {
    fill(broker, "q", 10_000, &[("pad", &"a".repeat(500)), ("persistent", "false")]);
    json!({"selector": vec!["pad LIKE '%a_a_a_a_b%'"; 500].join(" OR "), "background": true})
}

fn path_of(job: &Value) -> String {
    format!("jobs/{}", job["id"].as_str().unwrap())
}

#[test]
fn a_text_selects_the_same_messages_for_a_browse_a_count_and_an_action() {
    let broker = Broker::with_settings(LOW_MEMORY);
    let api = Api::of(&broker);
    fill(&broker, "q", 6000, &[]);
    let expected = numbers((0..6000).filter(|n| n % 1000 == 777));
    assert_eq!(bodies(&api.browse("queues/q/messages?text=777+")), expected);
    assert_eq!(api.post_json("queues/q/count", json!({"text": "777 "}))["done"], 6);
    api.call("POST", "queues/q/delete", r#"{"text": "", "all": true}"#).fails(400, "1 to 1000");

    let request = json!({"text": "777 ", "to": "parked", "background": true});
    let started = api.call("POST", "queues/q/move", request.to_string());
    assert_eq!(started.status, 202);
    let job = api.get(&format!("{}?wait=1m", path_of(&started.ok())));
    let shown = ["action", "state", "examined", "total", "done", "created"].map(|name| &job[name]);
    assert_eq!(json!(shown), json!(["move", "finished", 6000, 6000, 6, true]));
    assert_eq!(api.texts("parked"), expected);

    api.call("POST", "queues/maps/messages?body-type=map", r#"{"city": "Zürich"}"#).ok();
    assert_eq!(api.post_json("queues/maps/count", json!({"text": "ZÜRICH"}))["done"], 1);
}

#[test]
fn a_move_that_moves_nothing_leaves_no_new_target() {
    let broker = Broker::with_settings("[[policy]]\ntopics = 'tiny'\nmax_bytes = 1");
    let api = Api::of(&broker);
    fill(&broker, "q", 2, &[]);
    assert_eq!(api.post_json("queues/q/move", json!({"selector": "n = 9", "to": "r"}))["done"], 0);
    api.call("POST", "queues/q/move", r#"{"all": true, "to": "tiny::s"}"#).fails(429, "never fit");
    assert_eq!(api.column("queues", "name"), json!(["q"]));
    assert_eq!(api.column("subscriptions", "name"), json!([]));
}

#[test]
fn a_job_belongs_to_its_user_who_may_have_only_so_many() {
    let broker = Broker::start();
    let slow = slow_request(&broker);
    let root = user(&broker, "root", "--admin");
    let (owner, other) = (user(&broker, "ann", "--manage q"), user(&broker, "bob", "--manage q"));
    owner.call("POST", "queues/q/count", r#"{"all": true}"#).fails(403, "consume");
    owner.call("POST", "queues/q/delete", r#"{"text": "1"}"#).fails(403, "consume");

    let first = path_of(&owner.post_json("queues/q/delete", slow.clone()));
    other.call("GET", &first, "").fails(404, "no job");
    other.call("POST", &format!("{first}/stop"), "").fails(404, "no job");
    assert_eq!(other.column("jobs", "user"), json!([]));
    assert_eq!(root.column("jobs", "user"), json!(["ann"]));

    // Jobs that have ended give up their places, and one that is running does not.
    for _ in 0..20 {
        let job = owner.post_json("queues/q/delete", json!({"limit": 1, "background": true}));
        assert_eq!(owner.get(&format!("{}?wait=1m", path_of(&job)))["state"], "finished");
    }
    assert_eq!(owner.get("jobs")["items"].as_array().unwrap().len(), 16);
    assert_eq!(owner.post(&format!("{first}/stop"))["state"], "stopped");

    for _ in 0..16 {
        owner.post_json("queues/q/delete", slow.clone());
    }
    owner.call("POST", "queues/q/delete", slow.to_string()).fails(429, "16 jobs of one user");
    assert_eq!(other.post_json("queues/q/delete", slow)["state"], "running");
}

#[test]
fn a_job_fails_when_its_user_is_removed() {
    let broker = Broker::start();
    let slow = slow_request(&broker);
    let (root, owner) = (user(&broker, "root", "--admin"), user(&broker, "ann", "--manage q"));
    let job = path_of(&owner.post_json("queues/q/delete", slow));
    let mut remove = ferrymq();
    remove.args(["user", "remove", "ann", "--data-dir"]).arg(broker.data_dir());
    assert!(remove.output().unwrap().status.success());
    let job = root.get(&format!("{job}?wait=1m"));
    assert!(job["error"].as_str().unwrap().contains("was removed"), "{job}");
}
