//! Tests of sending and receiving messages over HTTP.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;

use serde_json::{Value, json};

use crate::client::{Api, LOW_MEMORY, bodies, fill, numbers};
use crate::common::{Broker, Stomp, TIMEOUT, eventually};

fn settle(api: &Api, received: &Value, how: &str) -> crate::client::Response {
    api.call("POST", &format!("receipts/{}/{how}", received["receipt"].as_str().unwrap()), "")
}

/// Writes the head of a POST request to a raw socket, and returns the socket.
fn begin(broker: &Broker, path: &str, header: &str) -> TcpStream {
    let mut stream = TcpStream::connect(broker.http).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    write!(stream, "POST /api/{path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n").unwrap();
    stream
}

fn status(mut stream: TcpStream) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

#[test]
fn an_http_send_takes_stomp_headers_and_is_durable() {
    let mut broker = Broker::start();
    let query = "priority=7&correlation-id=c%3A1&Count=3&property-types=Count=long&note=a+b%0Ac";
    let form = [("content-type", "application/x-www-form-urlencoded")];
    let path = format!("queues/q/messages?{query}");
    let response = Api::of(&broker).try_call("POST", &path, &form, "grüße".as_bytes()).unwrap();
    assert_eq!(response.status, 201);
    broker.crash_and_restart();

    let message = Stomp::consumer(&broker, "q", &[("selector", "Count = 3")]).receive();
    assert_eq!(message.text(), "grüße");
    assert_eq!(message.header("message-id").unwrap().replace("\\c", ":"), response.ok()["id"]);
    let headers = ["priority", "correlation-id", "note", "body-type"]
        .map(|name| message.header(name).unwrap());
    assert_eq!(headers, ["7", "c\\c1", "a b\\nc", "text"]);
}

#[test]
fn every_property_of_a_send_reaches_the_message() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let types = "property-types=a=long&property-types=ack=boolean";
    api.send("q", &format!("a=1&ack=true&subscription=gold&{types}&property.receipt=r"), "x");
    let expected = json!([[
        {"name": "a", "type": "long", "value": 1},
        {"name": "ack", "type": "boolean", "value": true},
        {"name": "subscription", "type": "string", "value": "gold"},
        {"name": "receipt", "type": "string", "value": "r"},
    ]]);
    assert_eq!(api.column("queues/q/messages", "properties"), expected);
}

#[test]
fn a_send_that_cannot_be_honoured_is_refused_with_its_cause() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'full'\nmax_messages = 1");
    let api = Api::of(&broker);
    for (query, words) in [
        ("priority=high", "priority"),
        ("body-type=map", "JSON"),
        ("destination=elsewhere", "cannot be set"),
        ("reply-to=/temp-queue/r", "needs a connection"),
        ("a=%00", "NUL"),
        ("a=%FF", "UTF-8"),
        ("=1", "no name"),
        ("a=1&a=2", r#""a" is given two values"#),
        ("ack=1&property.ack=2", "two values"),
        ("a=1&property-types=a=int&property-types=a=long", r#""a" is given two types"#),
        ("message-id=mine", "amqp-message-id"),
        ("redelivered=true", "property.redelivered"),
        ("JMSXDeliveryCount=3", "property.JMSXDeliveryCount"),
    ] {
        api.call("POST", &format!("queues/q/messages?{query}"), "x").fails(400, words);
    }
    api.call("POST", "topics/a.*/messages", "x").fails(400, "wildcard");
    api.send("full", "", "fits");
    api.call("POST", "queues/full/messages", "x").fails(429, "is full");
    assert_eq!(api.get("overview")["messages"], 1);
}

#[test]
fn a_response_that_leaves_the_request_body_unread_has_connection_close() {
    let broker = Broker::start();
    let closes = |path, body: &str| {
        let mut stream = begin(&broker, path, "Content-Length: 1");
        stream.write_all(body.as_bytes()).unwrap();
        let lines = BufReader::new(stream).lines().map(Result::unwrap);
        lines.take_while(|line| !line.is_empty()).any(|line| line == "connection: close")
    };
    assert!(!closes("queues/q/messages", "x"));
    assert!(closes("queues/q/messages?destination=elsewhere", ""));
    assert!(closes("no/such/path", ""));
}

#[test]
fn stalled_receivers_hold_no_memory_and_get_every_byte() {
    let broker = Broker::with_settings("[limits]\nmemory = '16 MiB'");
    let (api, text) = (Api::of(&broker), |n: usize| format!("{n}2345678").repeat(1_040_000));
    let receive = |n| {
        api.send(&format!("q{n}"), "body-type=text", &text(n));
        begin(&broker, &format!("queues/q{n}/receive?wait=20s"), "Connection: close")
    };
    let stalled: Vec<_> = (0..3).map(receive).collect();
    let is_on_disk =
        || broker.spill_files().len() == 3 && broker.statistic("memory_used") < 1 << 20;
    eventually("the responses are spilled to disk", is_on_disk);
    for (n, stream) in stalled.into_iter().enumerate() {
        let answer = std::io::read_to_string(stream).unwrap();
        let json: Value = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
        assert!(json["messages"][0]["body"]["content"] == text(n), "answer {n} was altered");
    }
}

#[test]
fn an_oversized_body_is_refused_before_it_has_fully_arrived() {
    let broker = Broker::with_settings("[limits]\nmessage_size = '64 KiB'");
    assert_eq!(status(begin(&broker, "queues/q/messages", "Content-Length: 99999999999")), "413");
    let mut endless = begin(&broker, "queues/q/messages", "Transfer-Encoding: chunked");
    write!(endless, "ffffff\r\n{}", "x".repeat(65_537)).unwrap();
    assert_eq!(status(endless), "413");

    let mut cut_short = begin(&broker, "queues/q/messages", "Content-Length: 9");
    cut_short.write_all(b"half").unwrap();
    cut_short.shutdown(std::net::Shutdown::Write).unwrap();
    let _ = cut_short.read_to_end(&mut Vec::new());
    let mut chunked = begin(&broker, "queues/q/messages", "Transfer-Encoding: chunked");
    chunked.write_all(b"2\r\na\0\r\n1\r\nb\r\n0\r\n\r\n").unwrap();
    assert_eq!(status(chunked), "201");
    assert_eq!(Api::of(&broker).texts("q"), ["YQBi"]);
}

#[test]
fn a_large_body_waits_on_disk_while_it_arrives() {
    let broker = Broker::with_settings("[limits]\nmemory = '32 MiB'");
    let api = Api::of(&broker);
    let body: Vec<u8> = (0..=250).cycle().take(12 << 20).collect();
    let mut slow = begin(&broker, "queues/q/messages", &format!("Content-Length: {}", body.len()));
    slow.write_all(&body[..body.len() - 1]).unwrap();
    eventually("memory is free", || api.get("overview")["memory_used"].as_u64() < Some(1 << 20));
    slow.write_all(&body[body.len() - 1..]).unwrap();
    assert_eq!(status(slow), "201");
    let id = api.column("queues/q/messages", "id")[0].clone();
    assert!(
        api.call("GET", &format!("queues/q/messages/{}/body", id.as_str().unwrap()), "").body
            == body
    );
}

#[test]
fn a_receive_waits_for_a_message_and_an_ack_is_durable() {
    let mut broker = Broker::start();
    let api = Api::of(&broker);
    assert_eq!(api.post("queues/q/receive?wait=20ms"), json!({"receipt": null, "messages": []}));
    let received = thread::scope(|scope| {
        let waiting = scope.spawn(|| api.post("queues/q/receive?wait=20s&selector=n%3D1"));
        eventually("the receiver is waiting", || api.get("queues/q")["consumers"] == 1);
        fill(&broker, "q", 2, &[]);
        waiting.join().unwrap()
    });
    assert_eq!(bodies(received["messages"].as_array().unwrap()), ["1"]);
    settle(&api, &received, "ack").ok();
    settle(&api, &received, "ack").fails(410, "settled");
    assert_eq!(api.get("queues/q")["consumers"], 0);
    broker.crash_and_restart();
    assert_eq!(Api::of(&broker).texts("q"), ["0"]);
}

#[test]
fn each_message_of_a_lease_has_its_own_outcome() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.put("topics/t/subscriptions/s");
    for n in 0..6 {
        api.call("POST", "topics/t/messages", n.to_string()).ok();
    }
    let received = api.post("topics/t/subscriptions/s/receive?max=5");
    assert_eq!(received["messages"].as_array().unwrap().len(), 5);
    for (index, how) in ["nack", "release", "reject?reason=no+sku"].into_iter().enumerate() {
        settle(&api, &received["messages"][index], how).ok();
    }
    settle(&api, &received["messages"][0], "ack").fails(410, "settled");
    settle(&api, &received, "ack").ok();

    let rest = [(); 3].map(|()| api.post("topics/t/subscriptions/s/receive")["messages"][0].take());
    assert_eq!(bodies(&rest), numbers([0, 1, 5]));
    assert_eq!([&rest[0]["redeliveries"], &rest[1]["redeliveries"]], [1, 0]);
    let letters = api.column("queues/DLQ.t/messages", "dead_letter");
    assert_eq!(letters[0]["reason"], "rejected by a consumer: no sku");
}

#[test]
fn a_message_is_redelivered_when_its_lease_expires() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "slow");
    let first = api.post("queues/q/receive?lease=1h");
    assert_eq!(api.post("queues/q/receive")["messages"], json!([]));
    settle(&api, &first, "extend?lease=50ms").ok();
    let second = api.post("queues/q/receive?wait=20s");
    assert_eq!(second["messages"][0]["redeliveries"], 1);
    settle(&api, &first, "ack").fails(410, "lease has ended");
    assert_eq!(api.column("queues/q/messages", "failures"), json!([1]));

    api.call("DELETE", "queues/q", "").ok();
    settle(&api, &second, "ack").fails(410, "deleted");
    for (query, words) in
        [("max=0", "max"), ("wait=1h", "wait"), ("lease=0s", "lease"), ("wait=5", "wait")]
    {
        api.call("POST", &format!("queues/q/receive?{query}"), "").fails(400, words);
    }
}

#[test]
fn a_receiver_that_disconnects_while_waiting_consumes_nothing() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let waiting = begin(&broker, "queues/q/receive?wait=5m", "Content-Length: 0");
    eventually("the receiver is waiting", || api.get("overview")["consumers"] == 1);
    drop(waiting);
    eventually("the receiver is removed", || api.get("overview")["consumers"] == 0);

    api.send("q", "", "for the next receiver");
    assert_eq!(api.column("queues/q/messages", "state"), json!(["ready"]));
    let message = api.post("queues/q/receive")["messages"][0].take();
    assert_eq!(message["body"]["content"], "for the next receiver");
    assert_eq!(message["redeliveries"], 0);
}

#[test]
fn a_receive_without_a_wait_still_gets_paged_out_messages() {
    let mut broker = Broker::with_settings(LOW_MEMORY);
    fill(&broker, "q", 3000, &[]);
    broker.crash_and_restart();
    let received = Api::of(&broker).post("queues/q/receive?selector=n%3D2999");
    assert_eq!(bodies(received["messages"].as_array().unwrap()), ["2999"]);
}

#[test]
fn a_long_poll_does_not_delay_a_shutdown() {
    let mut broker = Broker::start();
    let api = Api::of(&broker);
    api.send("leased", "", "comes back");
    api.post("queues/leased/receive?lease=1h");
    let _waiting = begin(&broker, "queues/q/receive?wait=5m", "Content-Length: 0");
    eventually("the receiver is waiting", || api.get("overview")["consumers"] == 2);
    broker.stop_and_restart();
    assert_eq!(Api::of(&broker).column("queues/leased/messages", "redeliveries"), json!([1]));
}
