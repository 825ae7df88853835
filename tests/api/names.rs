//! Tests that a mistyped name does not create an unintended queue, topic or subscription.

use serde_json::json;

use crate::client::{Api, encoded};
use crate::common::{Broker, Stomp};

#[test]
fn a_mistyped_name_creates_nothing() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "stays");
    for (name, words) in [
        ("dst ", "white space"),
        ("\u{a0}dst", "white space"),
        (" ", "blank"),
        ("/queue/orders", "is an address"),
        ("topic://prices", "is an address"),
    ] {
        for (method, path) in [
            ("PUT", "queues/NAME"),
            ("POST", "queues/NAME/messages"),
            ("POST", "queues/NAME/receive"),
            ("POST", "topics/NAME/messages"),
            ("PUT", "topics/NAME/subscriptions/s"),
            ("POST", "topics/NAME/subscriptions/s/receive"),
        ] {
            api.call(method, &path.replace("NAME", &encoded(name)), "").fails(400, words);
        }
    }
    api.call("PUT", "topics/t/subscriptions/%20s", "").fails(400, "white space");
    for (to, words) in [
        ("dst ", "white space"),
        (" /queue/dst", "white space"),
        ("t ::s", "white space"),
        (" ", "blank"),
        ("", "empty"),
        ("/queue//queue/dst", "is an address"),
    ] {
        for path in ["queues/q/move", "queues/q/copy"] {
            api.call("POST", path, json!({"all": true, "to": to}).to_string()).fails(400, words);
        }
    }
    assert_eq!(api.column("queues", "name"), json!(["q"]));
    assert_eq!(api.get("subscriptions")["total"], 0);
    assert_eq!(api.texts("q"), ["stays"]);
}

#[test]
fn an_odd_name_that_a_client_uses_stays_usable() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for name in ["dst ", "/queue/orders"].map(encoded) {
        Stomp::connect(&broker).send(&format!("/queues/{name}"), &[], "first");
        api.send(&name, "", "second");
        assert_eq!(api.texts(&name), ["first", "second"]);
        let mut subscriber = Stomp::consumer(&broker, &format!("/exchanges/amq.topic/{name}"), &[]);
        api.call("POST", &format!("topics/{name}/messages"), "published").ok();
        assert_eq!(subscriber.receive().text(), "published");
    }
    api.call("POST", &format!("topics/{}/messages", encoded("/exchange/logs/.a")), "x").ok();
}

#[test]
fn a_blank_selector_is_refused_instead_of_matching_everything() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "stays");
    for body in [json!({"selector": "", "limit": 100}), json!({"selector": " ", "state": "ready"})]
    {
        api.call("POST", "queues/q/delete", body.to_string()).fails(400, "`selector` is blank");
    }
    assert_eq!(api.depth("q"), 1);
}

#[test]
fn a_subscription_name_is_refused_as_a_queue_or_topic_name() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.put("topics/prices/subscriptions/audit");
    for path in ["queues/prices::audit/messages", "topics/prices::audit/messages"] {
        api.call("POST", path, "lost").fails(400, "is a subscription's");
    }
}
