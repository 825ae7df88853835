//! Whatever one protocol accepts must reach consumers of both, and mean the same to them.

use std::ops::ControlFlow;

use bytes::Bytes;
use ferrymq_amqp::message::Renderer;
use ferrymq_jms::{
    Body, Condition, DeadLetter, Destination, IncomingMessage, Kind, Limits, Message, Refusal,
    Value,
};
use ferrymq_stomp::frame::{Command, Decoder, Version};

use super::samples::{now, read_amqp, stamped};

/// Checks a message that has just been accepted.
pub(super) fn check(mut incoming: IncomingMessage) {
    assert_eq!(
        incoming.format.layout(&incoming.encoded),
        Some(incoming.layout),
        "read back from disk"
    );
    let message = stamped(incoming.clone());
    assert_eq!(meaning(&over_amqp(&message, 0)), meaning(&message), "over AMQP");
    match relayed(&over_stomp(&message)) {
        Ok(relayed) => compare_relayed(&message, &relayed),
        // A property may be named like a header that asks STOMP for what we do not do.
        Err(refusal) => assert_eq!(refusal.condition, Condition::Unsupported, "{refusal}"),
    }

    let (origin, expired) = (Destination::new(Kind::Queue, "b"), incoming.headers.expires.take());
    let reason = "it failed".into();
    incoming.annotate().dead_letter =
        Some(DeadLetter { origin, subscription: None, reason, expired });
    let dead_letter = stamped(incoming);
    assert_eq!(meaning(&over_amqp(&dead_letter, 1)), meaning(&message), "as a dead letter");
    over_stomp(&dead_letter);
}

/// What an AMQP consumer gets, which must be a valid message.
pub(super) fn over_amqp(message: &Message, redeliveries: u32) -> Message {
    let encoded = Renderer::default()
        .render(message, redeliveries, now(), |payload| [payload.head, payload.tail].concat());
    stamped(read_amqp(&encoded, &roomy()).expect("we write valid AMQP"))
}

/// What a STOMP subscriber gets, which must be one valid frame.
pub(super) fn over_stomp(message: &Message) -> Bytes {
    let wire = ferrymq_stomp::write_message(message, 0);
    let mut decoder = Decoder::new(Version::V1_2, &roomy());
    let frame = decoder.decode_whole(wire.clone()).expect("we write valid STOMP");
    assert_eq!(&wire[frame.bytes().len()..], b"\n", "something broke out of its frame");
    frame.bytes().clone()
}

/// The message that a relay makes by sending a `MESSAGE` on with all its headers.
pub(super) fn relayed(frame: &[u8]) -> Result<Message, Refusal> {
    let send = [Command::Send.name().as_bytes(), &frame[Command::Message.name().len()..]].concat();
    ferrymq_stomp::read_send(send.into(), &roomy(), now()).map(stamped)
}

/// Translation adds headers, and plain JSON a level for each descriptor.
fn roomy() -> Limits {
    Limits { nesting: 512, header_count: 10_000, ..Limits::default() }
}

/// As text, so that a NaN equals itself.
fn meaning(message: &Message) -> String {
    let (headers, fields) = (message.headers(), message.fields());
    let routing = (headers.persistent, headers.priority, message.keys());
    let fields = (fields.correlation_id, fields.subject, fields.content_encoding);
    format!("{routing:?} {fields:?} {:?} {:?}", properties(message), message.body())
}

fn properties(message: &Message) -> Vec<(String, Value<'_>)> {
    let mut all = Vec::new();
    message.properties(|property| {
        all.push((property.name.into(), property.value));
        ControlFlow::Continue(())
    });
    all
}

/// Plain JSON keeps no types, and no header can hold a NUL. All else is kept.
fn compare_relayed(message: &Message, relayed: &Message) {
    let (sent, got) = (message.headers(), relayed.headers());
    assert_eq!((sent.persistent, sent.priority), (got.persistent, got.priority));
    assert_eq!(sent.body_type, got.body_type);
    if let body @ (Body::Text(_) | Body::Bytes(_) | Body::Serialized(_)) = message.body() {
        assert_eq!(body, relayed.body());
    }
    let [sent, got] = [message, relayed].map(|message| {
        let fields = message.fields();
        format!("{:?} {:?}", (fields.correlation_id, fields.subject), properties(message))
    });
    assert!(sent == got || sent.contains("\\0"), "relayed over STOMP: {sent} became {got}");
}
