//! Tests that every route either uses or refuses each query parameter and body field.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::client::{Api, encoded, fill, numbers};
use crate::common::Broker;

/// An operation of the OpenAPI document, with its path filled in to name existing resources.
struct Operation {
    method: String,
    path: String,
    parameters: Vec<String>,
    fields: Vec<String>,
}

/// Makes the queue `q` and the subscription `q::s`, with two messages each, and lists every
/// operation on them except the two sends, whose parameters are a message's headers.
fn operations(broker: &Broker, api: &Api) -> Vec<Operation> {
    let subscription = api.put("topics/q/subscriptions/s")["id"].to_string();
    fill(broker, "/queue/q,/topic/q", 2, &[]);
    let id = api.column("queues/q/messages", "id")[0].take();
    let (document, mut all, mut sends) = (api.get("openapi.json"), Vec::new(), 0);
    for (template, item) in document["paths"].as_object().unwrap() {
        let name = if template.starts_with("/api/subscriptions") { &subscription } else { "q" };
        let path = (template.replace("{name}", name).replace("{subscription}", "s"))
            .replace("{id}", id.as_str().unwrap())
            .replace("{receipt}", &"0".repeat(32));
        for (method, operation) in item.as_object().unwrap() {
            if method == "post" && path.ends_with("/messages") {
                sends += 1;
                continue;
            }
            let parameters = (operation["parameters"].as_array().into_iter().flatten())
                .filter(|parameter| parameter["in"] == "query")
                .map(|parameter| parameter["name"].as_str().unwrap().into());
            let body = operation["requestBody"].to_string();
            let schema = body.split("#/components/schemas/").nth(1);
            let fields = schema.into_iter().flat_map(|rest| {
                let schema = &document["components"]["schemas"][rest.split('"').next().unwrap()];
                schema["properties"].as_object().unwrap().keys().cloned()
            });
            all.push(Operation {
                method: method.to_uppercase(),
                path: path.clone(),
                parameters: parameters.collect(),
                fields: fields.collect(),
            });
        }
    }
    assert!(sends == 2 && all.len() > 50, "{sends} sends and {} other operations", all.len());
    all
}

fn assert_untouched(api: &Api) {
    let queue = api.get("queues/q");
    assert_eq!([&queue["ready"], &queue["paused"]], [&json!(2), &json!(false)]);
    assert_eq!(api.column("subscriptions", "ready"), json!([2]));
    assert_eq!(api.column("queues", "name"), json!(["q"]));
}

#[test]
fn every_operation_refuses_undocumented_parameters_and_fields() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let all = operations(&broker, &api);
    let described = all
        .iter()
        .flat_map(|operation| operation.parameters.iter().chain(&operation.fields).cloned());
    let names: BTreeSet<_> = described.chain(["if-empty".into()]).collect();
    for Operation { method, path, parameters, fields } in &all {
        for name in names.iter().filter(|name| !parameters.contains(name)) {
            let words = format!("does not take the query parameter {name:?}");
            api.call(method, &format!("{path}?{name}=1"), "").fails(400, &words);
        }
        for name in names.iter().filter(|name| !fields.contains(name)) {
            let words = format!("does not take the body field {name:?}");
            api.call(method, path, json!({ name: 1 }).to_string()).fails(400, &words);
        }
        api.call(method, path, "selector=n").fails(400, "body");
    }
    assert_untouched(&api);
}

#[test]
fn every_operation_validates_its_documented_parameters_and_fields() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for Operation { method, path, parameters, fields } in &operations(&broker, &api) {
        for name in parameters {
            api.call(method, &format!("{path}?{name}=1&{name}=2"), "").fails(400, "twice");
            api.call(method, &format!("{path}?{name}=%FF"), "").fails(400, "UTF-8");
            if name == "search" {
                assert_eq!(api.get(&format!("{path}?search=absent"))["items"], json!([]), "{path}");
            } else if !["reason", "text"].contains(&name.as_str()) {
                let response = api.call(method, &format!("{path}?{name}=("), "");
                assert_eq!(response.status, 400, "{method} {path} ignores {name}");
            }
        }
        for name in fields {
            api.call(method, path, json!({ name: {} }).to_string()).fails(400, "expected JSON");
        }
    }
    assert_untouched(&api);
}

#[test]
fn a_purge_deletes_only_what_its_selector_matches() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    fill(&broker, "q", 4, &[]);
    assert_eq!(api.post_json("queues/q/purge", json!({"selector": "n = 0"}))["done"], 1);
    assert_eq!(api.post(&format!("queues/q/purge?selector={}", encoded("n = 2")))["done"], 1);
    api.call("POST", "queues/q/purge?selector=", "").fails(400, "blank");
    api.call("POST", "queues/q/purge?selector=n%3D1", r#"{"selector": "n=3"}"#).fails(400, "both");
    assert_eq!(api.texts("q"), numbers([1, 3]));
    for (body, done) in [(json!({}), 2), (Value::Null, 0)] {
        assert_eq!(api.post_json("queues/q/purge", body)["done"], done);
    }
}

#[test]
fn the_error_for_a_misplaced_parameter_says_where_it_belongs() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "stays");
    for (method, path, body, advice) in [
        ("POST", "queues/q/delete?selector=a", r#"{"all": true}"#, "give it as a body field"),
        ("POST", "queues/q/receive", r#"{"max": 5}"#, "give it as a query parameter"),
        ("POST", "queues/q/purge?state=delayed", "", "POST /api/queues/{name}/delete (body field)"),
        ("DELETE", "queues/q?selector=a", "", "POST /api/queues/{name}/purge (query parameter)"),
        ("DELETE", "queues/q?if-empty=true", "", "it takes no query parameters"),
        ("PUT", "queues/new", r#"{"max_length": 5}"#, "max_messages"),
        ("POST", "queues/q/pause", r#"{"for": 5}"#, "it takes no body fields"),
        ("GET", "queues?serach=q", "", "it takes search, sort"),
    ] {
        api.call(method, path, body).fails(400, advice);
    }
    assert_eq!(api.column("queues", "ready"), json!([1]));
}
