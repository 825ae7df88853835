//! Tests that the queue arguments of a message stay on its own broker.

use crate::common::*;
use crate::fixture::*;

const QUEUES: [&str; 2] = ["/queue/from", "/queue/to"];

#[test]
fn a_messages_queue_arguments_do_not_declare_the_remote_queue() {
    let fixture = BridgeFixture::new("stomp", "out", QUEUES, "", "");
    let headers = [("x-message-ttl", "3600000"), ("x-max-priority", "5"), ("x-trace", "kept")];
    let mut producer = Stomp::connect(fixture.source());
    // The bridge is using its queue already, so a STOMP client may not give it a time to live.
    producer.send(QUEUES[0], &headers[1..], "plain");
    producer.send(QUEUES[0], &[&headers[1..], &[("body-type", "map")]].concat(), "{}");
    // The command line sends over AMQP, so these headers are application properties.
    let mut command = ferrymq();
    command.args([
        "send",
        "from",
        "text",
        "--url",
        &format!("amqp://{}", fixture.source().address),
    ]);
    command.args(headers.iter().flat_map(|(name, value)| ["-p".into(), format!("{name}={value}")]));
    assert!(command.status().unwrap().success());
    await_state(&fixture.near, "moved", 3);

    assert!(!fixture.target().json("/api/queues/to")["settings"].to_string().contains("3600000"));
    let mut consumer = Stomp::consumer(fixture.target(), QUEUES[1], &[]);
    for _ in 0..3 {
        let message = consumer.receive();
        assert_eq!(headers.map(|(name, _)| message.header(name)), [None, None, Some("kept")]);
    }
}
