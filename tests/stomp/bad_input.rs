//! Tests that invalid STOMP input gets an `ERROR` that names the cause, and harms no other client.

use std::io::Write;

use crate::common::{Broker, Stomp};

const QUEUE: &str = "/queue/q";

/// Asserts that the client gets an ERROR with this cause, which is logged, and then nothing more.
#[track_caller]
fn assert_refused(broker: &Broker, mut client: Stomp, cause: &str) {
    let error = client.expect("ERROR");
    assert!(error.text().contains(cause), "{error:?} does not say {cause:?}");
    assert!(error.header("message").is_some());
    assert!(client.read().is_none());
    broker.wait_for_log(cause);
}

#[test]
fn each_bad_frame_gets_a_specific_error_and_other_clients_are_unaffected() {
    let broker = Broker::with_settings("[limits]\nmessage_size = '64 KiB'");
    let mut bystander = Stomp::consumer(&broker, QUEUE, &[]);
    let send = |rest: &[u8]| [b"SEND\ndestination:/queue/q\n", rest].concat();
    for (wire, cause) in [
        (b"PUBLISH\n\n\0".to_vec(), "unknown command"),
        (b"MESSAGE\n\n\0".to_vec(), "may not send MESSAGE"),
        (b"CONNECT\n\n\0".to_vec(), "may not send CONNECT"),
        (b"SEND\n\n\0".to_vec(), "SEND needs the header destination"),
        (b"UNSUBSCRIBE\ndestination:a\n\n\0".to_vec(), "UNSUBSCRIBE needs the header id"),
        (b"SUBSCRIBE\ndestination:a\nid:0\n\n\0".repeat(2), "is in use"),
        (b"ACK\n\n\0".to_vec(), "ACK needs the header id"),
        (b"BEGIN\ntransaction:t\n\n\0".repeat(2), "is open already"),
        (b"COMMIT\ntransaction:t\n\n\0".to_vec(), "is not open"),
        ([&b"UNSUBSCRIBE\nid:0\n\n"[..], &send(b"\n\0")].concat(), "no NUL before the next frame"),
        (send(b"no colon\n\n\0"), "must be name:value"),
        (send(b"a:b\0"), "before the blank line"),
        (send(b"priority:high\n\n\0"), "priority must be"),
        (send(b"body-type:map\n\n[1]\0"), "does not fit the type map"),
        (send(b"content-length:two\n\nab\0"), "content-length must be"),
        (send(b"content-length:1\n\nab\0"), "no NUL follows"),
        (send(b"content-length:9000000000000\n\n"), "65536 bytes (message_size)"),
        (send(&[b"\n", &[b'x'; 70_000][..]].concat()), "65536 bytes (message_size)"),
        (send(&b"a:b\n".repeat(1000)), "1000 entries (header_count)"),
    ] {
        let mut client = Stomp::connect(&broker);
        client.write_bytes(wire);
        assert_refused(&broker, client, cause);
        bystander.send(QUEUE, &[], cause);
        assert_eq!(bystander.texts(1), [cause]);
    }
}

#[test]
fn before_login_only_a_small_connect_frame_is_accepted() {
    let broker = Broker::start();
    for (wire, cause) in [
        (Stomp::encode("SEND", &[("destination", QUEUE)], ""), "must be CONNECT"),
        (Stomp::encode("CONNECT", &[("login", &"x".repeat(16 << 10))], ""), "(login_size)"),
        (b"CONNECT\naccept-version:1.2\nheart-beat:1\n\n\0".to_vec(), "heart-beat must be"),
    ] {
        let mut client = Stomp::dial(&broker);
        client.write_bytes(wire);
        assert_refused(&broker, client, cause);
    }
}

#[test]
fn an_endless_header_is_refused_and_not_kept() {
    let broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    let before = broker.resident_bytes();
    client.write_bytes("SEND\nendless:");
    let megabyte = vec![b'x'; 1 << 20];
    // The broker may hang up before all of it is written.
    let _ = (0..100).try_for_each(|_| client.stream.get_mut().write_all(&megabyte));
    assert!(broker.resident_bytes() < before + (32 << 20));
    assert_refused(&broker, client, "1048576 bytes (header_size)");
}

#[test]
fn a_declared_content_length_reserves_no_memory_and_a_partial_frame_is_not_delivered() {
    let broker = Broker::start();
    let before = broker.resident_bytes();
    let clients = [(); 10].map(|()| {
        let mut client = Stomp::connect(&broker);
        client.write_bytes("SEND\ndestination:/queue/q\ncontent-length:100000000\n\nshort\0");
        client
    });
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[]);
    consumer.expect_silence();
    assert!(broker.resident_bytes() < before + (32 << 20));
    drop(clients);
    broker.wait_for_log("in the middle of a frame");
    consumer.expect_silence();
}

#[test]
fn frames_before_a_bad_one_are_kept_and_receipted_and_those_after_it_are_not() {
    let mut broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    let send = |receipt, length| {
        let headers = [("destination", QUEUE), ("receipt", receipt), ("content-length", length)];
        Stomp::encode("SEND", &headers, receipt)
    };
    client.write_bytes([send("before", "6"), send("bad", "1"), send("after", "5")].concat());
    assert_eq!(client.expect("RECEIPT").header("receipt-id"), Some("before"));
    assert_eq!(client.expect("ERROR").header("receipt-id"), Some("bad"));
    broker.crash_and_restart();
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[]);
    assert_eq!(consumer.texts(1), ["before"]);
    consumer.expect_silence();
}
