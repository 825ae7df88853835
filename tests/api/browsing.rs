//! Tests of browsing, downloading and rendering messages through the API.

use fe2o3_amqp::types::messaging::{AmqpValue, ApplicationProperties, Message, Properties};
use fe2o3_amqp::types::primitives::OrderedMap;
use fe2o3_amqp::{Connection, Sender, Session};
use serde_json::{Value, json};

use crate::client::{Api, LOW_MEMORY, bodies, encoded, fill, numbers};
use crate::common::{Broker, Headers, Stomp, eventually};

#[test]
fn every_message_is_found_with_its_state_and_none_is_consumed() {
    let broker = Broker::with_settings(
        "[[policy]]\nqueues = 'q'\nretry_delay = '1h'\nmax_retry_delay = '1h'",
    );
    let api = Api::of(&broker);
    for text in ["failing", "held"] {
        api.send("q", "", text);
    }
    let mut consumer = Stomp::consumer(&broker, "q", &[("prefetch-count", "1")]);
    for _ in 0..2 {
        let message = consumer.receive();
        consumer.nack(&message);
    }
    assert_eq!(consumer.receive().text(), "held");
    api.send("q", "priority=1", "low");
    api.send("q", "priority=9", "high");
    api.send("q", "AMQ_SCHEDULED_DELAY=60000", "scheduled");

    for limit in [1, 2, 100] {
        let all = api.browse(&format!("queues/q/messages?limit={limit}"));
        assert_eq!(bodies(&all), ["held", "scheduled", "failing", "high", "low"]);
        let states: Vec<_> =
            all.iter().map(|message| json!([message["state"], message["failures"]])).collect();
        let expected = json!([
            ["unacknowledged", 0],
            ["delayed", 0],
            ["delayed", 2],
            ["ready", 0],
            ["ready", 0]
        ]);
        assert_eq!(json!(states), expected);
    }
    assert_eq!(
        bodies(&api.browse("queues/q/messages?state=delayed&limit=1")),
        ["scheduled", "failing"]
    );
    let selector = encoded("JMSPriority > 4 OR JMSXDeliveryCount > 1");
    assert_eq!(
        bodies(&api.browse(&format!("queues/q/messages?selector={selector}"))),
        ["failing", "high"]
    );
    api.call("GET", "queues/q/messages?selector=a+%3D", "").fails(400, "selector");
    api.call("GET", "queues/q/messages?from=x", "").fails(400, "not a cursor");
    assert_eq!(api.get("queues/q/messages?from=r18446744073709551615")["items"], json!([]));
    assert_eq!(api.depth("q"), 5);
}

#[test]
fn a_backlog_on_disk_is_browsed_in_bounded_pages_and_stays_on_disk() {
    const COUNT: usize = 30_000;
    let mut broker = Broker::with_settings(LOW_MEMORY);
    fill(&broker, "q", COUNT, &[]);
    broker.crash_and_restart();
    let api = Api::of(&broker);
    let first = &api.get("queues/q/messages?limit=3");
    assert_eq!(first["examined"], 3);
    assert_eq!(api.get("queues/q")["oldest_arrived"], first["items"][0]["arrived"]);

    let path = format!("queues/q/messages?selector={}", encoded("n = 7 OR n > 29997"));
    let page = api.get(&path);
    assert!(page["examined"].as_u64() < Some(25_000) && page["next"].is_string(), "{page}");
    let found = api.browse(&path);
    assert_eq!(bodies(&found), numbers([7, 29_998, 29_999]));

    // A cursor is only a hint, so a cursor that is past the message also finds it.
    let [early, late] = [&found[0], &found[2]]
        .map(|message| (message["id"].as_str().unwrap(), message["cursor"].as_str().unwrap()));
    for (id, cursor) in [late, (early.0, late.1)] {
        assert_eq!(api.get(&format!("queues/q/messages/{id}?from={cursor}"))["id"], id);
    }
    eventually("memory is free", || broker.statistic("memory_used") == 0);
    assert_eq!(Stomp::consumer(&broker, "q", &[]).receive().header("n"), Some("0"));
}

#[test]
fn non_persistent_overflow_is_browsed_in_order() {
    let broker = Broker::with_settings(LOW_MEMORY);
    fill(&broker, "q", 8000, &[("persistent", "false")]);
    let api = Api::of(&broker);
    assert_eq!(api.texts("q"), numbers(0..8000));
    assert!(api.get("overview")["storage"]["scratch_bytes"].as_u64() > Some(100_000));
}

#[test]
fn a_body_is_shown_readably_and_downloaded_as_it_is() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let html = [("content-type", "text/html")];
    for (query, headers, body, shown) in [
        ("", &html[..], "<b>ü</b>".as_bytes(), json!(["text", "text", "<b>", true])),
        ("", &[], b"\0\xff\x01", json!(["bytes", "base64", "AP8B", false])),
        ("", &[], b"ok", json!(["bytes", "text", "ok", false])),
        ("body-type=stream", &[], b"[1]", json!(["stream", "json", "[1]", false])),
        ("body-type=message", &[], b"", json!(["message", "text", "", false])),
    ] {
        let sent = api.try_call("POST", &format!("queues/q/messages?{query}"), headers, body);
        let path = format!("queues/q/messages/{}", sent.unwrap().ok()["id"].as_str().unwrap());
        let view = &api.get(&format!("{path}?body=4"))["body"];
        assert_eq!(
            json!(["type", "encoding", "content", "truncated"].map(|key| &view[key])),
            shown
        );
        let download = api.call("GET", &format!("{path}/body"), "");
        assert_eq!(download.body, body);
        assert_eq!(download.headers["content-type"], "application/octet-stream");
    }
    api.call("GET", "queues/q/messages/ID:ferrymq-1-1", "").fails(404, "no message");
    api.call("GET", "queues/q/messages/7", "").fails(400, "not an id");
}

#[test]
fn a_structured_body_is_downloaded_as_the_bytes_that_were_sent() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let prices = r#"{"price": 19.90, "rate": 0.12345678901234567890123}"#;
    let xml = "<map><entry><string>n</string><int>7</int></entry></map>";
    let mut producer = Stomp::connect(&broker);
    let cases: [(Headers, _, _); 5] = [
        (&[("body-type", "map")], prices, prices),
        (&[("body-type", "stream")], "[ 1.50, 1e2 ]\n", "[ 1.50, 1e2 ]\n"),
        (&[("body-type", "object")], "1.0E3", "1.0E3"),
        (&[("body-type", "stream"), ("body-format", "typed-json")], r#"[{"short": 7}]"#, "[7]"),
        (&[("transformation", "jms-map-xml")], xml, r#"{"n":7}"#),
    ];
    for (headers, sent, shown) in cases {
        producer.send("q", headers, sent);
        let received = api.post("queues/q/receive")["messages"][0].take();
        assert_eq!([&received["body"]["encoding"], &received["body"]["content"]], ["json", shown]);
        // A dead letter keeps the original body, and only gains annotations.
        api.post(&format!("receipts/{}/reject", received["receipt"].as_str().unwrap()));
        let id = api.column("queues/DLQ.q/messages", "id")[0].take();
        let path = format!("queues/DLQ.q/messages/{}/body", id.as_str().unwrap());
        assert_eq!(api.call("GET", &path, "").text(), sent);
        api.post("queues/DLQ.q/purge");
    }
}

/// Returns the type and value of one field of a rendering.
fn field(rendering: &Value, section: &str, name: &str) -> Value {
    let named = |all: &Value, name: &str| {
        let found = all.as_array().unwrap().iter().find(|entry| entry["name"] == name);
        found.unwrap_or_else(|| panic!("no {name} in {all}")).clone()
    };
    let field = named(&named(&rendering["sections"], section)["fields"], name);
    json!([field["type"], field["value"]])
}

#[tokio::test]
async fn one_message_is_shown_as_each_kind_of_consumer_gets_it() {
    let broker = Broker::start();
    let mut connection =
        Connection::open("c", &*format!("amqp://{}", broker.address)).await.unwrap();
    let mut session = Session::begin(&mut connection).await.unwrap();
    let mut sender = Sender::attach(&mut session, "s", "q").await.unwrap();
    let message = Message::builder()
        .properties(Properties::builder().message_id(7u64).subject("order").build())
        .application_properties(ApplicationProperties::builder().insert("count", 3i64).build())
        .body(AmqpValue(OrderedMap::from_iter([("sku", 5i32)])));
    sender.send(message.build()).await.unwrap();

    let api = Api::of(&broker);
    let message = &api.get("queues/q/messages")["items"][0];
    assert_eq!(message["properties"], json!([{"name": "count", "type": "long", "value": 3}]));
    assert_eq!([&message["format"], &message["headers"]["type"]], ["amqp", "order"]);
    let path = format!("queues/q/messages/{}/renderings", message["id"].as_str().unwrap());
    let Value::Object(all) = api.get(&path) else { panic!() };
    let (stomp, amqp, jms) = (&all["stomp"], &all["amqp"], &all["jms"]);
    assert_eq!(field(amqp, "properties", "message-id"), json!(["ulong", 7]));
    assert_eq!(field(amqp, "application-properties", "count"), json!(["long", 3]));
    assert_eq!(field(jms, "headers", "JMSMessageID"), json!(["string", "ID:AMQP_ULONG:7"]));
    assert_eq!(field(jms, "headers", "JMSType"), json!(["string", "order"]));
    assert_eq!([&amqp["body"]["type"], &jms["body"]["type"]], ["amqp-value", "MapMessage"]);

    let frame = Stomp::consumer(&broker, "/queue/q", &[("ack", "auto")]).receive();
    let shown = stomp["sections"][0]["fields"].as_array().unwrap().iter();
    let shown: Vec<_> = shown.map(|field| json!([field["name"], field["value"]])).collect();
    let got: Vec<_> = frame
        .headers
        .iter()
        .map(|header| json!([header.0, header.1.replace("\\c", ":")]))
        .collect();
    assert_eq!(shown, got);
    assert_eq!(stomp["body"]["content"], frame.text());
}
