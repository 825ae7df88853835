//! Tests of listing and managing queues, topics, subscriptions, consumers and connections.

use serde_json::json;

use crate::client::{Api, encoded, fill};
use crate::common::{Broker, Stomp, eventually};

#[test]
fn a_queue_reports_its_depth_by_state_and_its_message_counters() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let first = api.send("q", "", "acknowledged");
    let first = api.get(&format!("queues/q/messages/{first}"))["arrived"].as_i64().unwrap();
    for text in ["rejected", "retried", "ready"] {
        api.send("q", "", text);
    }
    api.send("q", "AMQ_SCHEDULED_DELAY=600000", "delayed");
    api.send("q", "expiration=1", "expired");
    assert_eq!(api.get("queues/q")["oldest_arrived"], first);

    let mut consumer = Stomp::consumer(&broker, "q", &[("prefetch-count", "1")]);
    let message = consumer.receive();
    consumer.ack(&message);
    let message = consumer.receive();
    consumer.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
    let message = consumer.receive();
    consumer.nack(&message);
    assert_eq!(consumer.receive().text(), "retried");
    eventually("the message has expired", || api.get("queues/q")["counts"]["expired"] == 1);

    let queue = api.get("queues/q");
    let depth =
        ["messages", "ready", "delayed", "unacknowledged", "consumers"].map(|key| &queue[key]);
    assert_eq!(depth, [3, 1, 1, 1, 1]);
    let counts = json!({"enqueued": 6, "delivered": 4, "acknowledged": 1, "redelivered": 1,
        "dead_lettered": 1, "expired": 1, "overflow_dropped": 0, "removed": 0});
    assert_eq!(queue["counts"], counts);
    let unacked = &api.get("queues/q/messages?state=unacknowledged")["items"][0];
    assert_eq!(queue["oldest_arrived"], unacked["arrived"]);
    assert_eq!(api.column("dead-letters", "name"), json!(["DLQ.q"]));
    assert_eq!(api.get("overview")["dead_letters"], 1);
}

#[test]
fn lists_are_sorted_searched_and_paged() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for (queue, depth) in [("b.Orders", 1), ("c", 3), ("a.orders", 2)] {
        fill(&broker, queue, depth, &[]);
        let arrived = api.get(&format!("queues/{queue}"));
        eventually("the oldest message has aged", || {
            api.get(&format!("queues/{queue}"))["oldest_age_ms"] != arrived["oldest_age_ms"]
        });
    }
    let _consumer = Stomp::consumer(&broker, "d", &[]);
    for (query, names) in [
        ("", "a.orders b.Orders c d"),
        ("reverse=true", "d c b.Orders a.orders"),
        ("sort=depth", "c a.orders b.Orders d"),
        ("sort=age", "b.Orders c a.orders d"),
        ("sort=consumers&limit=2", "d a.orders"),
        ("search=ORDERS&sort=age", "b.Orders a.orders"),
        ("offset=3", "d"),
    ] {
        let names: Vec<_> = names.split(' ').collect();
        assert_eq!(api.column(&format!("queues?{query}"), "name"), json!(names), "{query}");
    }
    let page = api.get("queues?offset=1&limit=2");
    assert_eq!([&page["next"], &page["total"]], [3, 4]);
    assert!(api.get("queues?offset=2&limit=2")["next"].is_null());
    api.call("GET", "queues?sort=colour", "").fails(400, "colour");
    api.call("GET", "queues?serch=a", "").fails(400, "serch");
}

#[test]
fn many_queues_that_change_at_once_are_all_listed() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    assert_eq!(api.get("queues")["total"], 0);
    let mut producer = Stomp::connect(&broker);
    for n in 0..1500 {
        producer.write("SEND", &[("destination", &format!("q{n:04}"))], "x");
    }
    producer.sync();
    eventually("all messages are counted", || api.get("overview")["messages"] == 1500);
    assert_eq!(api.column("queues?offset=1498", "name"), json!(["q1498", "q1499"]));
    assert_eq!(api.get("queues?limit=5000")["next"], 1000);
}

#[test]
fn a_name_may_have_any_characters() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for name in ["a/b", "50%", "a%2Fb", "größe ☃", "a,b", "a::b", "what?x=1", "/a/b", "<b>\"\\"]
    {
        let path = encoded(name);
        assert_eq!(api.put(&format!("queues/{path}"))["name"], name);
        api.send(&path, "", "hello");
        assert_eq!(api.column(&format!("queues?search={path}"), "name"), json!([name]));
        assert_eq!(api.texts(&path), ["hello"]);
        let mut consumer = Stomp::consumer(&broker, &format!("/queues/{path}"), &[]);
        assert_eq!(consumer.receive().text(), "hello");
        api.call("DELETE", &format!("queues/{path}"), "").ok();
    }
    api.call("PUT", "queues/a.*", "").fails(400, "not a name");
    api.call("PUT", "queues/a%0Ab", "").fails(400, "control character");
    api.call("PUT", "queues/%FF", "").fails(400, "UTF-8");
    api.call("PUT", &format!("queues/{}", "n".repeat(1025)), "").fails(429, "1024");
    api.call("GET", "queues/a/b", "").fails(404, "%2F");
    api.call("GET", "queues/none", "").fails(404, "no queue named \"none\"");
    assert_eq!(api.get("queues")["total"], 0);
}

#[test]
fn an_explicitly_created_or_paused_queue_is_not_removed_when_idle() {
    let broker = Broker::with_settings("[[policy]]\nqueues = '>'\nidle_timeout = '300ms'");
    let api = Api::of(&broker);
    api.put("queues/kept");
    let consumer = Stomp::consumer(&broker, "paused", &[]);
    api.post("queues/paused/pause");
    consumer.disconnect();
    Stomp::consumer(&broker, "passing", &[]).disconnect();
    eventually("the idle queue is removed", || {
        api.column("queues", "name") == json!(["kept", "paused"])
    });
    api.post("queues/paused/resume");
    eventually("the resumed queue is removed", || api.column("queues", "name") == json!(["kept"]));
}

#[test]
fn a_paused_queue_accepts_messages_but_delivers_none() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let mut consumer = Stomp::consumer(&broker, "q", &[]);
    api.post("queues/q/pause");
    api.send("q", "", "waits");
    consumer.expect_silence();
    assert_eq!(api.post("queues/q/receive")["messages"], json!([]));
    assert_eq!(Stomp::consumer(&broker, "q", &[("browser", "true")]).receive().text(), "waits");
    api.post("queues/q/resume");
    assert_eq!(consumer.receive().text(), "waits");
}

#[test]
fn deleting_a_queue_tells_its_consumers_and_keeps_the_brokers_counts() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let mut producer = Stomp::connect(&broker);
    producer.send("q", &[("_AMQ_DUPL_ID", "goes with the queue")], "old");
    let mut consumer = Stomp::consumer(&broker, "q", &[]);
    consumer.receive();
    api.call("DELETE", "queues/q", "").ok();
    assert!(consumer.expect("ERROR").text().contains("deleted by an operator"));
    producer.send("q", &[("_AMQ_DUPL_ID", "goes with the queue")], "new");
    assert_eq!(api.texts("q"), ["new"]);
    let overview = api.get("overview");
    assert_eq!([&overview["messages"], &overview["counts"]["enqueued"]], [1, 2]);
}

#[test]
fn subscriptions_are_listed_under_their_topics_and_managed_like_queues() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let durable = api.put("topics/prices.eu/subscriptions/audit")["id"].clone();
    let mut non_durable = Stomp::consumer(&broker, "/topic/prices.*", &[("selector", "n > 0")]);
    assert_eq!(api.column("topics", "name"), json!(["prices.*", "prices.eu"]));
    assert_eq!(api.column("subscriptions", "durable"), json!([false, true]));
    assert_eq!(api.column("topics/prices.eu/subscriptions", "selector"), json!(["n > 0", null]));
    assert_eq!(api.column("topics/prices.us/subscriptions", "topics"), json!([["prices.*"]]));

    let id = api.column("subscriptions", "id")[0].clone();
    api.post(&format!("subscriptions/{id}/pause"));
    fill(&broker, "/topic/prices.eu", 3, &[]);
    let topic = api.get("topics/prices.eu");
    assert_eq!([&topic["subscriptions"], &topic["messages"], &topic["consumers"]], [2, 5, 1]);
    assert_eq!(api.browse(&format!("subscriptions/{id}/messages?limit=1")).len(), 2);
    assert_eq!(api.post(&format!("subscriptions/{durable}/purge"))["done"], 3);

    api.call("DELETE", &format!("subscriptions/{id}"), "").ok();
    assert!(non_durable.expect("ERROR").text().contains("deleted by an operator"));
    assert_eq!(api.column("topics", "name"), json!(["prices.eu"]));
    api.call("GET", &format!("subscriptions/{id}"), "").fails(404, "no subscription");
    api.call("GET", "subscriptions/audit", "").fails(400, "id");
}

#[test]
fn a_consumer_leads_to_its_connection_which_can_be_closed() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "stuck");
    let mut client = Stomp::connect_with(&broker, &[("client-id", "worker")]);
    client.subscribe("q", &[("prefetch-count", "5"), ("selector", "n IS NULL")]);
    client.receive();
    assert_eq!(api.get("consumers"), api.get("queues/q/consumers"));
    let consumer = &api.get("consumers")["items"][0];
    assert_eq!([&consumer["queue"], &consumer["selector"]], ["q", "n IS NULL"]);
    assert_eq!([&consumer["unacknowledged"], &consumer["room"]], [1, 4]);
    assert_eq!(api.column("queues/q/messages", "consumer"), json!([consumer["id"]]));

    let path = format!("connections/{}", consumer["connection"]);
    assert_eq!(api.get(&path)["client_id"], "worker");
    assert_eq!(api.column("connections?search=WORK", "id"), json!([consumer["connection"]]));
    api.call("DELETE", &path, "").ok();
    assert!(client.expect("ERROR").text().contains("operator"));
    eventually("the message is requeued", || {
        api.column("queues/q/messages", "state") == json!(["ready"])
    });
    drop(client);
    eventually("the connection is removed", || api.call("GET", &path, "").status == 404);
}
