//! Checks that a message accepted in one protocol reaches consumers of each with the same meaning.

use std::ops::ControlFlow;

use bytes::Bytes;
use ferrymq_amqp::message::Renderer;
use ferrymq_jms::{
    Body, Condition, DeadLetter, Destination, IncomingMessage, Kind, Limits, Message, Refusal,
    Value,
};
use ferrymq_stomp::frame::{Command, Decoder, Version};

use super::samples::{now, read_amqp, stamped};

/// Checks the translations of an accepted message, both as it is and as a dead letter.
pub(super) fn check(mut incoming: IncomingMessage) {
    assert_eq!(
        incoming.format.layout(&incoming.encoded),
        Some(incoming.layout),
        "the layout should be the same when read back from disk"
    );
    let message = stamped(incoming.clone());
    assert_eq!(meaning(&over_amqp(&message, 0)), meaning(&message), "over AMQP");
    match relayed(&over_stomp(&message)) {
        Ok(relayed) => compare_relayed(&message, &relayed),
        // A property may have the name of a STOMP header that requests an unsupported feature.
        Err(refusal) => assert_eq!(refusal.condition, Condition::Unsupported, "{refusal}"),
    }

    compare_dispatched(&message);

    let (origin, expired) = (Destination::new(Kind::Queue, "b"), incoming.headers.expires.take());
    let reason = "it failed".into();
    incoming.annotate().dead_letter =
        Some(DeadLetter { origin, subscription: None, reason, expired });
    let dead_letter = stamped(incoming);
    assert_eq!(meaning(&over_amqp(&dead_letter, 1)), meaning(&message), "as a dead letter");
    over_stomp(&dead_letter);
    compare_dispatched(&dead_letter);
}

/// Asserts that an OpenWire consumer gets a valid message, which has the same opaque body. Structured
/// values may change to the nearest Java types.
fn compare_dispatched(message: &Message) {
    let encoded = super::openwire::dispatched(message.incoming().clone());
    let got = ferrymq_openwire::FORMATS[1].validate(encoded, &relaxed_limits(), now());
    let got = match got {
        // A property that asks for a delay is passed on, and may not be a number in Java.
        Err(refusal) if refusal.condition == Condition::Invalid => return,
        other => stamped(other.expect("we write valid OpenWire")),
    };
    assert_eq!(got.headers().priority, message.headers().priority);
    assert_eq!(got.fields().subject, message.fields().subject);
    if let body @ (Body::Text(_) | Body::Bytes(_) | Body::Serialized(_)) = message.body() {
        assert_eq!(got.body(), body, "over OpenWire");
    }
}

/// Returns the message as an AMQP consumer receives it. Panics if that is not valid AMQP.
pub(super) fn over_amqp(message: &Message, redeliveries: u32) -> Message {
    let encoded = Renderer::default()
        .render(message, redeliveries, now(), |payload| [payload.head, payload.tail].concat());
    stamped(read_amqp(&encoded, &relaxed_limits()).expect("we write valid AMQP"))
}

/// Returns the message as a STOMP subscriber receives it. Panics unless that is one valid frame.
pub(super) fn over_stomp(message: &Message) -> Bytes {
    let wire = ferrymq_stomp::write_message(message, 0);
    let mut decoder = Decoder::new(Version::V1_2, &relaxed_limits());
    let frame = decoder.decode_whole(wire.clone()).expect("we write valid STOMP");
    assert_eq!(&wire[frame.bytes().len()..], b"\n", "only a newline should follow the frame");
    frame.bytes().clone()
}

/// Returns the message that results when a client sends a `MESSAGE` frame on with all its headers.
pub(super) fn relayed(frame: &[u8]) -> Result<Message, Refusal> {
    let send = [Command::Send.name().as_bytes(), &frame[Command::Message.name().len()..]].concat();
    ferrymq_stomp::read_send(send.into(), &relaxed_limits(), now()).map(stamped)
}

/// Returns relaxed limits, because translation adds headers, and plain JSON adds a nesting level
/// for each descriptor.
fn relaxed_limits() -> Limits {
    Limits { nesting: 512, header_count: 10_000, ..Limits::default() }
}

/// Returns the content that translation must preserve. It is text, so that a NaN equals itself.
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

/// Asserts that relaying over STOMP preserves the message, with two exceptions: plain JSON keeps no
/// types, and a header cannot hold a NUL.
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
