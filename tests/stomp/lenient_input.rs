//! Tests of frames that break STOMP's rules, but that other brokers accept and real clients send.

use std::io::BufRead;

use crate::common::{Broker, Stomp};

const QUEUE: &str = "/queue/q";

/// Returns the lines of the next frame, which need not be UTF-8.
fn raw_lines(client: &mut Stomp) -> Vec<Vec<u8>> {
    let mut frame = Vec::new();
    client.stream.read_until(0, &mut frame).unwrap();
    frame.split(|byte| *byte == b'\n').map(Vec::from).collect()
}

#[test]
fn header_bytes_that_are_not_utf8_reach_a_subscriber_unchanged_after_a_restart() {
    let mut broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    // The broker copies the second line as it is, and has to escape the third one again.
    let lines = [&b"line:one"[..], b"line:d\xe9j\xe0", b"n\xe4me:\xff\\c\xc3\xa9", b"line:four"];
    for line in lines {
        producer.write_bytes([b"SEND\ndestination:/queue/q\n", line, b"\n\nbody\0"].concat());
    }
    producer.disconnect();
    broker.crash_and_restart();
    let mut consumer = Stomp::consumer(&broker, QUEUE, &[]);
    for line in lines {
        let received = raw_lines(&mut consumer);
        assert!(received.iter().any(|other| other == line), "{received:?}");
    }
}

#[test]
fn an_unescaped_backslash_is_kept() {
    let broker = Broker::start();
    let mut modern = Stomp::consumer(&broker, "/topic/t", &[("selector", r"class = 'Shop\Order'")]);
    let mut old = Stomp::connect_with(&broker, &[("accept-version", "1.0")]);
    old.subscribe("/topic/t", &[]);
    modern.send("/topic/t", &[("class", r"Shop\Order"), ("path", r"C:\new\Order")], "");
    assert_eq!(modern.receive().header("class"), Some(r"Shop\\Order"));
    assert_eq!(old.receive().header("path"), Some(r"C:\new\Order"));
}

#[test]
fn persistent_may_be_a_digit() {
    let mut broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    client.send(QUEUE, &[("persistent", "0")], "lost");
    client.send(QUEUE, &[("persistent", "1")], "kept");
    broker.crash_and_restart();
    assert_eq!(Stomp::consumer(&broker, QUEUE, &[]).texts(1), ["kept"]);
}

#[test]
fn an_ack_may_repeat_the_headers_of_its_message_or_have_a_body() {
    let broker = Broker::start();
    let mut client = Stomp::consumer(&broker, QUEUE, &[]);
    for body in ["", "null"] {
        client.send(QUEUE, &[], "some text");
        let message = client.receive();
        let headers: Vec<_> = message.headers.iter().map(|(n, v)| (&**n, &**v)).collect();
        client.request("ACK", &headers, body);
        client.write_bytes("\0 \n");
    }
    client.disconnect();
    Stomp::consumer(&broker, QUEUE, &[]).expect_silence();
}

#[test]
fn connections_may_share_a_client_id_in_rabbitmqs_dialect() {
    let broker =
        Broker::with_settings("[[listener]]\naddress = '127.0.0.1:0'\ndialect = 'rabbitmq'");
    let [mut first, mut second] =
        [(); 2].map(|()| Stomp::connect_with(&broker, &[("client-id", "publisher")]));
    first.subscribe(QUEUE, &[]);
    second.send(QUEUE, &[], "shared");
    assert_eq!(first.texts(1), ["shared"]);
}
