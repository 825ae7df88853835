//! Tests that a message id is unique within a queue, and that a subscription's displayed name
//! addresses that subscription.

use serde_json::{Value, json};

use crate::client::Api;
use crate::common::{Broker, Stomp};

/// Publishes one message to the subscriptions `ev::a` and `ev::b`, and returns its id.
fn publish_to_two_subscriptions(broker: &Broker, api: &Api) -> Value {
    ["a", "b"].iter().for_each(|name| _ = api.put(&format!("topics/ev/subscriptions/{name}")));
    Stomp::connect(broker).send("/topic/ev", &[], "event");
    api.column(&format!("{}/messages", subscription(api, "a")), "id")[0].clone()
}

fn subscription(api: &Api, name: &str) -> String {
    let names = api.column("subscriptions", "name");
    let index = names.as_array().unwrap().iter().position(|other| other == name).unwrap();
    format!("subscriptions/{}", api.column("subscriptions", "id")[index])
}

fn reject_in(broker: &Broker, subscription: &str) {
    let mut consumer = Stomp::consumer(broker, subscription, &[]);
    let message = consumer.receive();
    consumer.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
    consumer.disconnect();
}

#[test]
fn each_dead_letter_of_a_published_message_has_its_own_id() {
    let mut broker = Broker::start();
    let api = Api::of(&broker);
    let published = publish_to_two_subscriptions(&broker, &api);
    ["ev::a", "ev::b"].iter().for_each(|name| reject_in(&broker, name));
    let ids = api.column("queues/DLQ.ev/messages", "id");
    assert_ne!(ids[0], ids[1]);

    broker.crash_and_restart();
    let api = Api::of(&broker);
    assert_eq!(api.column("queues/DLQ.ev/messages", "id"), ids);
    assert_eq!(api.column("queues/DLQ.ev/messages", "original_id"), json!([published, published]));
    api.post_json("queues/DLQ.ev/replay", json!({"ids": [ids[1]]}));
    assert_eq!(api.column("queues/DLQ.ev/messages", "id"), json!([ids[0]]));
    Stomp::consumer(&broker, "ev::a", &[]).expect_silence();
    let replayed = Stomp::consumer(&broker, "ev::b", &[]).receive();
    assert_eq!(replayed.header("original-message-id").unwrap().replace("\\c", ":"), published);
}

#[test]
fn a_copy_that_is_moved_beside_another_copy_gets_its_own_id() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let published = publish_to_two_subscriptions(&broker, &api);
    let (a, b) = (subscription(&api, "a"), subscription(&api, "b"));
    api.post_json(&format!("{a}/move"), json!({"all": true, "to": "ev::b"}));
    let ids = api.column(&format!("{b}/messages"), "id");
    assert!(ids[0] == published && ids[1] != published, "{ids}");

    api.post_json(&format!("{b}/move"), json!({"all": true, "to": "q"}));
    let moved = api.column("queues/q/messages", "id");
    assert!(moved[0] != moved[1] && moved[1] == ids[1], "{moved}");
    assert_eq!(api.column("queues/q/messages", "original_id"), json!([published, published]));
}

fn subscribe_durably(broker: &Broker, client_id: &str) -> Stomp {
    let mut client = Stomp::connect_with(broker, &[("client-id", client_id)]);
    client.subscribe("/topic/prices", &[("durable-subscription-name", "audit")]);
    client
}

#[test]
fn a_move_to_a_displayed_name_reaches_the_clients_own_subscription() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let mut first = subscribe_durably(&broker, "first");
    api.send("q", "", "moved");
    api.post_json("queues/q/copy", json!({"all": true, "to": "prices::audit"}));
    assert_eq!(first.texts(1), ["moved"]);
    assert_eq!(api.column("subscriptions", "client_id"), json!(["first"]));

    let mut second = subscribe_durably(&broker, "second");
    let ids = api.column("subscriptions", "id");
    let choices = format!("choose one of /subscriptions/{}, /subscriptions/{}", ids[0], ids[1]);
    let request = json!({"all": true, "to": "prices::audit"}).to_string();
    api.call("POST", "queues/q/move", request).fails(400, &choices);
    api.post_json(
        "queues/q/move",
        json!({"all": true, "to": format!("/subscriptions/{}", ids[1])}),
    );
    assert_eq!(second.texts(1), ["moved"]);
    first.expect_silence();
}
