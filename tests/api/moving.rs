//! Tests of purging, deleting, moving, copying and replaying messages.

use fe2o3_amqp::types::messaging::{Body, Message, Properties};
use fe2o3_amqp::types::primitives::{Timestamp, Value as AmqpValue};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use serde_json::json;

use crate::client::{Api, LOW_MEMORY, fill, numbers};
use crate::common::{Broker, Stomp, eventually};

/// Rejects the next message.
fn reject(consumer: &mut Stomp) {
    let message = consumer.receive();
    consumer.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
}

#[test]
fn chosen_messages_are_deleted_moved_and_copied() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    fill(&broker, "q", 8, &[]);
    let ids = api.column("queues/q/messages", "id");

    let outcome = api.post_json("queues/q/delete", json!({"ids": [ids[1], "ID:ferrymq-1-1"]}));
    assert_eq!(outcome, json!({"done": 1, "skipped": 1, "reason": "/queue/q has no such id"}));
    api.post_json(
        "queues/q/move",
        json!({"selector": "n % 2 = 0", "limit": 3, "to": "/queue/even"}),
    );
    api.post_json("queues/q/copy", json!({"all": true, "to": "t::copies"}));
    assert_eq!(api.texts("q"), numbers([3, 5, 6, 7]));
    assert_eq!(api.column("queues/even/messages", "id"), json!([ids[0], ids[2], ids[4]]));

    let copy = Stomp::consumer(&broker, "t::copies", &[]).receive();
    assert_eq!(copy.header("n"), Some("3"));
    assert_ne!(copy.header("message-id").unwrap().replace("\\c", ":"), ids[3]);
    reject(&mut Stomp::consumer(&broker, "even", &[]));
    assert_eq!(api.texts("DLQ.even"), ["0"]);
}

#[test]
fn an_ambiguous_or_invalid_request_changes_nothing() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "stays");
    for (action, body, words) in [
        ("delete", "", "say `all`"),
        ("delete", "[true]", "not a JSON object"),
        ("delete", "{}", "say `all`"),
        ("delete", r#"{"selector": " "}"#, "is blank"),
        ("delete", r#"{"selecter": "a = 1", "all": true}"#, "selecter"),
        ("delete", r#"{"all": true, "to": "r"}"#, "only for a move"),
        ("move", r#"{"all": true}"#, "where"),
        ("move", r#"{"all": true, "to": "q"}"#, "already"),
        ("move", r#"{"all": true, "to": "/topic/t"}"#, "not one queue"),
        ("move", r#"{"all": true, "to": "a,b"}"#, "not one queue"),
        ("copy", r#"{"all": true, "to": "a.*"}"#, "wildcard"),
    ] {
        api.call("POST", &format!("queues/q/{action}"), body).fails(400, words);
    }
    assert_eq!(api.post_json("queues/q/delete", json!({"ids": []}))["done"], 0);
    assert_eq!(
        api.post_json("queues/q/replay", json!({"all": true}))["reason"],
        "it is not a dead letter"
    );
    for action in ["purge", "pause", "delete", "replay", "receive"] {
        api.call("GET", &format!("queues/q/{action}"), "").fails(405, "GET");
    }
    assert_eq!(api.texts("q"), ["stays"]);
}

#[test]
fn a_purge_deletes_delayed_messages_and_skips_unacked_ones() {
    let broker = Broker::with_settings(LOW_MEMORY);
    let api = Api::of(&broker);
    fill(&broker, "q", 10_000, &[]);
    api.send("q", "AMQ_SCHEDULED_DELAY=600000&priority=9", "delayed");
    let mut consumer = Stomp::consumer(&broker, "q", &[("prefetch-count", "1")]);
    let unacked = consumer.receive();
    let purged = api.post("queues/q/purge");
    assert_eq!([&purged["done"], &purged["skipped"]], [10_000, 1]);
    consumer.ack(&unacked);
    consumer.expect_silence();
    let queue = api.get("queues/q");
    assert_eq!([&queue["messages"], &queue["bytes"], &queue["counts"]["removed"]], [0, 0, 10_000]);
}

#[test]
fn deleting_a_message_that_awaits_a_retry_frees_its_group() {
    let broker = Broker::with_settings(
        "[[policy]]\nqueues = 'q'\nretry_delay = '1h'\nmax_retry_delay = '1h'",
    );
    let api = Api::of(&broker);
    fill(&broker, "q", 2, &[("JMSXGroupID", "g")]);
    let mut consumer = Stomp::consumer(&broker, "q", &[("prefetch-count", "1")]);
    for _ in 0..2 {
        let message = consumer.receive();
        consumer.nack(&message);
    }
    consumer.expect_silence();
    assert_eq!(api.post_json("queues/q/delete", json!({"state": "delayed"}))["done"], 1);
    assert_eq!(consumer.receive().header("n"), Some("1"));
}

#[test]
fn a_move_stops_at_a_full_queue_and_loses_nothing() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'small'\nmax_messages = 2");
    let api = Api::of(&broker);
    fill(&broker, "q", 5, &[]);
    let body = json!({"all": true, "to": "small"}).to_string();
    api.call("POST", "queues/q/move", body).fails(429, "stopped after 2 messages");
    assert_eq!([api.texts("small"), api.texts("q")].concat(), numbers(0..5));
}

#[test]
fn a_replayed_dead_letter_has_its_delivery_count_reset_and_is_not_deduplicated() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let id = api.send("q", "_AMQ_DUPL_ID=once", "again");
    let mut consumer = Stomp::consumer(&broker, "q", &[]);
    for _ in 0..2 {
        reject(&mut consumer);
        let letter = &api.get("queues/DLQ.q/messages")["items"][0]["dead_letter"];
        assert_eq!([&letter["origin"], &letter["reason"]], ["/queue/q", "rejected by a consumer"]);
        assert_eq!(api.post_json("queues/DLQ.q/replay", json!({"ids": [id]}))["done"], 1);
    }
    let message = consumer.receive();
    assert_eq!(message.header("JMSXDeliveryCount"), Some("1"));
    assert_eq!(message.header("dead-letter-reason"), None);
    assert_eq!(api.depth("DLQ.q"), 0);
}

#[test]
fn a_subscriptions_dead_letter_goes_back_to_that_subscription_alone() {
    let mut broker = Broker::start();
    let api = Api::of(&broker);
    let [failed, other] =
        ["a", "b"].map(|name| api.put(&format!("topics/t/subscriptions/{name}"))["id"].clone());
    let mut non_durable = Stomp::consumer(&broker, "/topic/t", &[]);
    fill(&broker, "/topic/t", 1, &[]);
    reject(&mut non_durable);
    reject(&mut Stomp::consumer(&broker, "t::a", &[]));
    broker.crash_and_restart();

    // If ids were reused, one of these would get the id of the subscription that ended.
    let newcomers: Vec<_> = (0..8).map(|_| Stomp::consumer(&broker, "/topic/t", &[])).collect();
    let api = Api::of(&broker);
    let outcome = api.post_json("queues/DLQ.t/replay", json!({"all": true}));
    let reason = "its subscription on /topic/t no longer exists";
    assert_eq!(outcome, json!({"done": 1, "skipped": 1, "reason": reason}));
    for id in [failed, other] {
        assert_eq!(api.get(&format!("subscriptions/{id}"))["messages"], 1);
    }
    assert_eq!(api.get("topics/t")["messages"], 2);
    drop(newcomers);
}

#[tokio::test]
async fn an_expired_amqp_message_is_replayed_without_its_expiry() {
    let mut broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nexpiry_queue = 'late'");
    let mut connection =
        Connection::open("c", &*format!("amqp://{}", broker.address)).await.unwrap();
    let mut session = Session::begin(&mut connection).await.unwrap();
    let mut sender = Sender::attach(&mut session, "s", "q").await.unwrap();
    let properties = Properties::builder().absolute_expiry_time(Timestamp::from(1000)).build();
    let header = fe2o3_amqp::types::messaging::Header::builder().durable(true).build();
    sender
        .send(Message::builder().header(header).properties(properties).value("late").build())
        .await
        .unwrap();
    let api = Api::of(&broker);
    eventually("the message has expired", || {
        api.column("queues?search=late", "messages") == json!([1])
    });
    assert_eq!(api.post_json("queues/late/replay", json!({"all": true}))["done"], 1);
    broker.crash_and_restart();

    let mut connection =
        Connection::open("c", &*format!("amqp://{}", broker.address)).await.unwrap();
    let mut session = Session::begin(&mut connection).await.unwrap();
    let mut receiver = Receiver::attach(&mut session, "r", "q").await.unwrap();
    let message = receiver.recv::<Body<AmqpValue>>().await.unwrap().into_message();
    assert_eq!(message.properties.and_then(|properties| properties.absolute_expiry_time), None);
    assert_eq!(message.message_annotations, None);
}
