//! Tests that a client of a protocol which the broker does not support is failed at once.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::common::{Broker, TIMEOUT};

/// Sends a client's first bytes, and returns all that the broker answers before it closes.
fn answer(broker: &Broker, first_bytes: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect(broker.address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(first_bytes).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    answer
}

fn contains(bytes: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(text)
}

#[test]
fn a_binary_protocol_gets_its_own_refusal_and_the_log_names_it() {
    let broker = Broker::start();
    for (protocol, first_bytes, expected) in [
        ("AMQP 0-9-1", &b"AMQP\0\0\x09\x01"[..], &b"AMQP\0\x01\0\0"[..]),
        ("MQTT", b"\x10\x0c\0\x04MQTT\x04\x02\0\x3c\0\0", b"\x20\x02\0\x01"),
    ] {
        assert_eq!(answer(&broker, first_bytes), expected, "{protocol}");
        broker.wait_for_log(&format!("does not support {protocol}"));
    }

    let connack = answer(&broker, b"\x10\x0d\0\x04MQTT\x05\x02\0\x3c\0\0\0");
    let size = u8::try_from(connack.len()).unwrap();
    assert_eq!(connack[..8], [0x20, size - 2, 0, 0x84, size - 5, 0x1f, 0, size - 8]);
    assert!(size < 128 && contains(&connack, "use a STOMP or AMQP 1.0 client"));
}

#[test]
fn a_core_client_gets_a_topology_and_then_an_exception() {
    let broker = Broker::start();
    let packet = |kind: u8, channel: u64, body: &[u8]| {
        let size = u32::try_from(9 + body.len()).unwrap();
        [&size.to_be_bytes()[..], &[kind], &channel.to_be_bytes(), body].concat()
    };
    let (ping, subscribe, create_session) =
        (packet(10, 0, &[0; 8]), packet(113, 0, &[0; 5]), packet(30, 1, &[0; 69]));
    let answer = answer(&broker, &[b"ARTEMIS".to_vec(), ping, subscribe, create_session].concat());
    let exception = answer.strip_prefix(&*packet(110, 0, &[0, 0, 0, 0, 0, 0, 0, 1])).unwrap();
    assert_eq!(exception[..13], packet(20, 1, &exception[13..])[..13]);
    assert!(contains(exception, "use Qpid JMS"));
    broker.wait_for_log("does not support Artemis Core");
}

#[test]
fn sockjs_and_mqtt_over_websocket_get_an_http_error_that_names_them() {
    let broker = Broker::start();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";
    let mqtt = format!("{upgrade}Sec-WebSocket-Protocol: mqtt, mqttv3.1\r\n");
    for (protocol, path, headers) in [
        ("SockJS", "/stomp/info?t=1700000000000", ""),
        ("SockJS", "/stomp/042/k2x9q1ab/websocket", upgrade),
        ("MQTT", "/mqtt", &mqtt),
    ] {
        let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n");
        let (response, advice) =
            (answer(&broker, request.as_bytes()), format!("does not support {protocol}"));
        assert!(response.starts_with(b"HTTP/1.1 400 ") && contains(&response, &advice), "{path}");
        broker.wait_for_log(&advice);
    }
}
