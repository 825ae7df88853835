//! Tests of STOMP version negotiation, escaping, heart-beats and receipts.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread::sleep;
use std::time::Duration;

use crate::common::{Broker, Stomp};

const QUEUE: &str = "/queue/q";

fn connect_with_version(broker: &Broker, version: &str) -> Stomp {
    Stomp::connect_with(broker, &[("accept-version", version)])
}

#[test]
fn the_highest_shared_version_is_agreed() {
    let broker = Broker::start();
    for (greeting, version) in [
        ("CONNECT\n\n\0", "1.0"),
        ("CONNECT\naccept-version:1.0,1.1,2.0\nlogin:any\npasscode:a\\b\n\n\0", "1.1"),
        ("STOMP\r\naccept-version:1.2, 1.0\r\nhost:anywhere\r\n\r\n\0", "1.2"),
    ] {
        let mut client = Stomp::dial(&broker);
        client.write_bytes(greeting);
        let connected = client.expect("CONNECTED");
        assert_eq!(connected.header("version"), Some(version));
        assert_eq!(connected.header("heart-beat"), Some("0,0"));
        assert!(connected.header("server").unwrap().starts_with("FerryMQ/"));
    }
}

#[test]
fn with_no_shared_version_the_error_lists_the_supported_ones() {
    let broker = Broker::start();
    let mut client = Stomp::dial(&broker);
    client.write("CONNECT", &[("accept-version", "2.0")], "");
    assert_eq!(client.expect("ERROR").header("version"), Some("1.0,1.1,1.2"));
    assert!(client.read().is_none());
}

#[test]
fn a_header_is_escaped_for_each_subscribers_version() {
    let broker = Broker::start();
    let versions =
        [("1.0", "a:b\\nc\\d\\re"), ("1.1", "a\\cb\\nc\\\\d\re"), ("1.2", "a\\cb\\nc\\\\d\\re")];
    let subscribers = versions.map(|(version, value)| {
        let mut subscriber = connect_with_version(&broker, version);
        subscriber.subscribe("/topic/t", &[]);
        (subscriber, value)
    });
    Stomp::connect(&broker).send("/topic/t", &[("x\\cy", "a:b\\nc\\\\d\\re")], "");
    for (mut subscriber, value) in subscribers {
        assert_eq!(subscriber.receive().header("x\\cy"), Some(value));
    }
}

#[test]
fn stomp_1_0_headers_keep_their_meaning_across_a_restart() {
    let mut broker = Broker::start();
    connect_with_version(&broker, "1.0").send(" /queue/q", &[("path", " C:\\new ")], "body");
    broker.crash_and_restart();
    let message = Stomp::consumer(&broker, QUEUE, &[]).receive();
    assert_eq!((message.header("path"), message.text()), (Some("C\\c\\\\new"), "body"));
}

#[test]
fn frames_may_arrive_a_byte_at_a_time() {
    let broker = Broker::start();
    let mut client = Stomp::dial(&broker);
    let wire = "CONNECT\naccept-version:1.2\n\n\0\n\r\n\
                SEND\ndestination:q\ncontent-length:3\n\na\0b\0\n\
                SUBSCRIBE\nid:0\ndestination:q\n\n\0";
    for byte in wire.bytes() {
        client.write_bytes([byte]);
        sleep(Duration::from_millis(1));
    }
    client.expect("CONNECTED");
    assert_eq!(client.receive().body, b"a\0b");
}

#[test]
fn a_large_body_arrives_whole() {
    let broker = Broker::start();
    let body: Vec<u8> = (0..5_000_000u32).map(|n| (n % 251) as u8).collect();
    Stomp::connect(&broker).send(QUEUE, &[("content-length", "5000000")], &body);
    assert!(Stomp::consumer(&broker, QUEUE, &[]).receive().body == body);
}

#[test]
fn the_broker_sends_heart_beats_on_request_and_keeps_a_client_that_offered_none() {
    let broker = Broker::start();
    let mut client = Stomp::dial(&broker);
    client.write("CONNECT", &[("accept-version", "1.1"), ("heart-beat", "0,100")], "");
    assert_eq!(client.expect("CONNECTED").header("heart-beat"), Some("100,0"));
    // Thirty heart-beats take longer than any grace period for a silent client.
    let mut beats = [0; 30];
    client.stream.read_exact(&mut beats).unwrap();
    assert_eq!(beats, [b'\n'; 30]);
    client.sync();
}

#[test]
fn a_client_is_disconnected_only_when_its_heart_beats_stop() {
    let broker = Broker::start();
    let mut client = Stomp::connect_with(&broker, &[("heart-beat", "100,0")]);
    for _ in 0..30 {
        client.write_bytes("\n");
        sleep(Duration::from_millis(50));
    }
    client.sync();
    assert!(client.expect("ERROR").text().contains("heart-beat"));
    assert!(client.read().is_none());
}

#[test]
fn a_longer_grace_keeps_a_client_that_the_default_would_disconnect() {
    let patient = Broker::with_settings("[limits]\nheartbeat_grace = 1000");
    let usual = Broker::start();
    let mut kept = Stomp::connect_with(&patient, &[("heart-beat", "100,0")]);
    // The second client connects later and has the longer period.
    let mut dropped = Stomp::connect_with(&usual, &[("heart-beat", "400,0")]);
    assert!(dropped.expect("ERROR").text().contains("heart-beat"));
    kept.sync();
}

#[test]
fn receipts_keep_the_order_of_their_frames() {
    let broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    let frames = [
        ("SEND", &[("destination", QUEUE)][..]),
        ("SEND", &[("destination", QUEUE), ("persistent", "false")]),
        ("BEGIN", &[("transaction", "t")]),
        ("SEND", &[("destination", QUEUE), ("transaction", "t")]),
        ("COMMIT", &[("transaction", "t")]),
        ("ACK", &[("id", "stale")]),
        ("UNSUBSCRIBE", &[("id", "unknown")]),
    ];
    let frames = frames.into_iter().cycle().take(700).chain([("DISCONNECT", &[][..])]);
    let wire = frames.enumerate().flat_map(|(n, (command, headers))| {
        Stomp::encode(command, &[headers, &[("receipt", &n.to_string())]].concat(), "")
    });
    client.write_bytes(wire.collect::<Vec<_>>());
    for n in 0..=700 {
        assert_eq!(client.expect("RECEIPT").header("receipt-id"), Some(&*n.to_string()));
    }
    assert!(client.read().is_none());
}

#[test]
fn a_subscriptions_receipt_comes_before_its_first_message() {
    let broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    // The receipt must wait until this message is on disk, but its delivery need not.
    let send = Stomp::encode("SEND", &[("destination", QUEUE)], "");
    let subscribe = [("destination", QUEUE), ("id", "0"), ("receipt", "r")];
    client.write_bytes([send, Stomp::encode("SUBSCRIBE", &subscribe, "")].concat());
    client.expect("RECEIPT");
    client.receive();
}

#[test]
fn a_client_that_sends_and_closes_at_once_loses_nothing() {
    let broker = Broker::start();
    let texts: Vec<_> = (0..500).map(|n| n.to_string()).collect();
    for (queue, half_close) in [("closed", false), ("half-closed", true)] {
        let mut wire = Stomp::encode("CONNECT", &[], "");
        for text in &texts {
            wire.extend(Stomp::encode("SEND", &[("destination", queue), ("receipt", "r")], text));
        }
        let mut socket = Stomp::dial(&broker).stream.into_inner();
        socket.write_all(&wire).unwrap();
        let kept = half_close.then_some(socket).inspect(|s| s.shutdown(Shutdown::Write).unwrap());
        assert_eq!(Stomp::consumer(&broker, queue, &[]).texts(500), texts);
        drop(kept);
    }
}

#[test]
fn the_latest_of_several_delivery_times_counts() {
    let broker = Broker::start();
    let mut client = Stomp::consumer(&broker, "q", &[]);
    let (delay, time) = ("AMQ_SCHEDULED_DELAY", "AMQ_SCHEDULED_TIME");
    client.send("q", &[(delay, "3600000"), (time, "0")], "later");
    client.send("q", &[(time, "1"), (delay, "3600000")], "later");
    client.send("q", &[(time, "99999999999999"), (time, "1")], "later");
    client.send("q", &[(time, "1"), (delay, "0")], "now");
    assert_eq!(client.texts(1), ["now"]);
}
