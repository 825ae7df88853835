//! What a reload does to the queues and subscriptions that exist.

use serde_json::json;

use crate::client::Api;
use crate::common::{Broker, Stomp, eventually};
use crate::fixture::{assert_refused, policy, try_send};

#[test]
fn a_cap_is_raised_and_lowered_under_a_connected_producer() {
    let broker = Broker::with_settings(&policy("q", "max_messages = 1"));
    let mut producer = Stomp::connect(&broker);
    producer.send("q", &[], "1");
    broker.reload(&policy("q", "max_messages = 3"));
    producer.send("q", &[], "2");
    producer.send("q", &[], "3");
    broker.reload(&policy("q", "max_messages = 2\noverflow = 'drop-oldest'"));
    assert_eq!(Api::of(&broker).texts("q"), ["2", "3"]);
    broker.reload(&policy("q", "max_messages = 1"));
    assert_eq!(broker.depth("q"), 2);
    assert_refused(try_send(&mut producer, "q", "4"), "its limit is 1 messages");
}

#[test]
fn times_to_live_and_time_outs_reach_waiting_messages_routes_and_consumers() {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    ["waiting", "routed", "held"].into_iter().for_each(|to| producer.send(to, &[], "before"));
    let mut consumer = Stomp::consumer(&broker, "held", &[]);
    consumer.receive();
    let policies = [
        policy("waiting", "message_ttl = '1ms'"),
        policy("routed", "default_ttl = '1h'"),
        policy("held", "ack_timeout = '20ms'\nmax_failures = 1"),
    ];
    broker.reload(&policies.concat());
    producer.send("routed", &[], "after");
    let mut routed = Stomp::consumer(&broker, "routed", &[]);
    let expires = [(); 2].map(|()| routed.receive().header("expires").is_some_and(|at| at != "0"));
    assert_eq!(expires, [false, true]);
    eventually("both have left", || broker.depth("waiting") == 0 && broker.depth("DLQ.held") == 1);
}

#[test]
fn retention_is_turned_on_tightened_turned_off_and_restored() {
    let mut broker = Broker::start();
    let retain = |count: usize| format!("[[policy]]\ntopics = 't'\nretain_messages = {count}");
    let replay =
        |broker: &Broker| Stomp::consumer(broker, "/topic/t", &[("x-stream-offset", "first")]);
    let mut publisher = Stomp::connect(&broker);
    let mut publish = |text| publisher.send("/topic/t", &[("persistent", "true")], text);
    publish("0");
    broker.reload(&retain(3));
    ["1", "2", "3"].into_iter().for_each(&mut publish);
    assert_eq!(replay(&broker).texts(3), ["1", "2", "3"]);
    broker.reload(&retain(2));
    eventually("the oldest is dropped", || replay(&broker).texts(1) == ["2"]);
    broker.reload(&retain(0));
    publish("4");
    replay(&broker).expect_silence();
    broker.stop_and_restart();
    broker.reload(&retain(5));
    let mut subscriber = replay(&broker);
    assert_eq!(subscriber.texts(2), ["2", "3"]);
    subscriber.expect_silence();
}

#[test]
fn a_node_that_begins_to_retain_a_topic_asks_the_other_nodes_for_its_messages() {
    let publishing = Broker::with_settings("[network]\nnode = 'a'");
    let network = format!("[network]\nnode = 'b'\npeers = ['amqp://{}']\n", publishing.address);
    let retaining = Broker::with_settings(&network);
    let await_interests = |count: usize| {
        eventually("the other node knows the subscriptions", || {
            let node = publishing.json("/api/network")["nodes"][0].take();
            node["linked"] == true && node["subscriptions"] == count
        });
    };
    await_interests(0);
    retaining.reload(&format!("{network}[[policy]]\ntopics = 't'\nretain_messages = 1"));
    await_interests(1);
    retaining.reload(&network);
    await_interests(0);
}

#[test]
fn a_name_becomes_a_topic_for_a_connected_client() {
    let broker = Broker::start();
    let (mut publisher, mut subscriber) =
        (Stomp::connect(&broker), Stomp::consumer(&broker, "/topic/prices", &[]));
    publisher.send("prices", &[], "to the queue");
    publisher.sync();
    broker.reload("topics = ['prices']");
    publisher.send("prices", &[], "1");
    assert_eq!(subscriber.texts(1), ["1"]);
}

#[test]
fn the_name_of_a_queue_with_consumers_does_not_become_a_topic() {
    let broker = Broker::start();
    let mut consumer = Stomp::consumer(&broker, "orders", &[]);
    broker.try_reload("topics = ['>']").fails(422, "the producers of /queue/orders");
    Stomp::connect(&broker).send("orders", &[], "1");
    assert_eq!(consumer.texts(1), ["1"]);
}

#[test]
fn each_setting_names_its_source_and_a_queues_own_outlast_a_reload() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    Stomp::connect(&broker).send("a.b", &[("x-message-ttl", "60000")], "1");
    api.put_json("queues/a.b", json!({ "max_bytes": 1000 }));
    let broad = policy("a.>", "max_messages = 9\nmax_bytes = 5000\nretry_delay = '1m'");
    broker.reload(&(broad + &policy("a.b", "max_messages = 7")));
    for (name, expected) in [
        ("max_messages", json!([7, "policy", "a.b", 8])),
        ("max_retry_delay_ms", json!([60_000, "policy", "a.>", 3])),
        ("max_bytes", json!([1000, "operator", null, null])),
        ("message_ttl_ms", json!([60_000, "client", null, null])),
        ("max_failures", json!([10, "default", null, null])),
        ("dead_letter_queue", json!(["DLQ.a.b", "default", null, null])),
    ] {
        let setting = broker.setting("a.b", name);
        assert_eq!(
            json!(["value", "source", "pattern", "line"].map(|key| &setting[key])),
            expected
        );
    }
    assert_refused(try_send(&mut Stomp::connect(&broker), "a.b", [b'x'; 2000]), "is 1000 bytes");
    api.put_json("queues/a.b", json!({ "max_bytes": null }));
    assert_refused(try_send(&mut Stomp::connect(&broker), "a.b", [b'x'; 6000]), "is 5000 bytes");
}

#[test]
fn declared_destinations_exist_while_idle_and_only_the_file_releases_them() {
    let idle = policy(">", "idle_timeout = '20ms'");
    let queue = |name: &str| format!("[[queue]]\nname = '{name}'\n");
    let subscription = "[[subscription]]\ntopic = 'prices'\nname = 'audit'\n";
    let mut broker = Broker::with_settings(&(queue("first") + &idle));
    let names = |broker: &Broker| Api::of(broker).column("queues?sort=name", "name");
    assert_eq!(names(&broker), json!(["first"]));
    broker.reload(&[&queue("first"), &queue("second"), subscription, &idle].concat());
    broker.crash_and_restart();

    let api = Api::of(&broker);
    Stomp::consumer(&broker, "passing", &[]).disconnect();
    eventually("only the declared queues are left", || {
        names(&broker) == json!(["first", "second"])
    });
    assert!(broker.get("/metrics", "Host: localhost\r\n").contains("\"second\""));
    let mut publisher = Stomp::connect(&broker);
    ["0", "1"].into_iter().for_each(|text| publisher.send("/topic/prices", &[], text));
    let audit = api.get("subscriptions")["items"][0].take();
    assert_eq!([&audit["declared"], &audit["messages"]], [&json!(true), &json!(2)]);
    for path in ["queues/first".into(), format!("subscriptions/{}", audit["id"])] {
        api.call("DELETE", &path, "").fails(409, "the settings file declares");
    }

    broker.reload(&(queue("second") + &idle));
    eventually("the queue is removed as idle", || names(&broker) == json!(["second"]));
    assert_eq!(Stomp::consumer(&broker, "/topic/prices::audit", &[]).texts(2), ["0", "1"]);
}

#[test]
fn a_message_that_awaits_a_retry_is_the_oldest_and_a_scheduled_one_is_not() {
    let broker = Broker::with_settings(&policy("q", "retry_delay = '1h'"));
    let (api, mut client) = (Api::of(&broker), Stomp::consumer(&broker, "q", &[]));
    client.send("q", &[("AMQ_SCHEDULED_DELAY", "3600000")], "scheduled");
    assert!(api.get("queues/q")["oldest_arrived"].is_null());
    client.send("q", &[], "failing");
    let arrived = api.get("queues/q")["oldest_arrived"].take();
    for _ in 0..2 {
        let delivery = client.receive();
        client.nack(&delivery);
    }
    let queue = api.get("queues/q");
    assert!(
        queue["delayed"] == 2 && arrived.is_i64() && queue["oldest_arrived"] == arrived,
        "{queue}"
    );
    api.post("queues/q/purge");
    assert!(api.get("queues/q")["oldest_arrived"].is_null());
}
