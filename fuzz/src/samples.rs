//! Valid sample inputs, and the time, limits and settings that the targets share.

use std::env;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ferrymq_amqp::codec::{Encode, SymbolRef, descriptor};
use ferrymq_amqp::message::{
    Header, Inspection, Properties, write_application_properties, write_data, write_value,
};
use ferrymq_jms::Formats;
use ferrymq_jms::{
    Destination, Id, IncomingMessage, Kind, Limits, Message, MessageId, Metadata, Refusal,
    Timestamp, Type, Value,
};
use ferrymq_router::Settings;
use uuid::Uuid;

pub(super) fn now() -> Timestamp {
    Timestamp::MIN + Duration::from_secs(1_700_000_000)
}

/// How many times 4 KiB an input may have. `fuzz/run` sets this for its large inputs.
static SCALE: LazyLock<usize> =
    LazyLock::new(|| env::var("FUZZ_SCALE").ok().and_then(|scale| scale.parse().ok()).unwrap_or(1));

/// Returns limits that are low enough for an input to reach.
pub(super) fn limits() -> Limits {
    Limits {
        message_size: 3000 * *SCALE,
        header_size: 1500 * *SCALE,
        header_count: 40 * *SCALE,
        nesting: 8,
        elements: 300 * *SCALE,
        selector_size: 1000 * *SCALE,
        name_size: 100,
        login_size: 1000,
        sessions: 2,
        links: 4,
        subscriptions: 3,
        transactions: 2,
        destinations: 12,
        ..Limits::default()
    }
}

pub(super) fn settings(memory: usize) -> Settings {
    Settings {
        limits: limits(),
        memory,
        subscriber_lag: 8 << 10,
        send_wait: Duration::from_secs(30),
        ..Settings::for_tests(FORMATS)
    }
}

/// Gives an incoming message the id, arrival time and destination that the router would.
pub(super) fn stamped(incoming: IncomingMessage) -> Message {
    let (id, destination) = (MessageId { epoch: 1, serial: 2 }, Destination::new(Kind::Queue, "a"));
    Message::new(incoming, Metadata { id, arrived: now(), destination }, Arc::new(()))
}

pub(super) fn read_amqp(encoded: &[u8], limits: &Limits) -> Result<IncomingMessage, Refusal> {
    Ok(Inspection::of(encoded, limits, now())?.into_constructor()(encoded.to_vec().into()))
}

/// Returns one value of each non-compound type.
fn simple_values() -> Vec<Value<'static>> {
    let unsigned = [Value::Ubyte(1), Value::Ushort(2), Value::Uint(300), Value::Ulong(u64::MAX)];
    let signed = [Value::Byte(-1), Value::Short(2), Value::Int(-300), Value::Long(4)];
    let floats = [Value::Float(0.1), Value::Double(f64::NAN), Value::Decimal32([1; 4])];
    let wide = [Value::Decimal64([2; 8]), Value::Decimal128([3; 16]), Value::Uuid(Uuid::max())];
    let text = [Value::Char('é'), "a:b".into(), Value::Symbol("s".into()), vec![0, 255].into()];
    let others = [Value::Null, Value::Boolean(true), Value::Timestamp(5)];
    [&unsigned[..], &signed, &floats, &wide, &text, &others].concat()
}

pub(super) fn compound_values() -> [Value<'static>; 5] {
    let described = |value| Value::Described(Box::new((Value::Symbol("point".into()), value)));
    let named = simple_values().into_iter().map(|value| (value.kind().name().into(), value));
    let nested = Value::Array(Type::Array, vec![Value::Array(Type::Int, vec![1.into()])]);
    [
        Value::List(simple_values()),
        Value::Map(named.collect()),
        Value::Map(vec![("n".into(), 7.into()), ("k".into(), "<v>".into())]),
        Value::Map(vec![(Value::List(Vec::new()), nested)]),
        Value::Array(Type::Described, vec![described(1.into()), described(2.into())]),
    ]
}

pub(super) fn amqp_messages() -> Vec<Vec<u8>> {
    let section = |code, content: Value<'_>, out: &mut Vec<u8>| {
        descriptor::write(code, out);
        content.encode(out);
    };
    let annotations = |code, keys: &[&'static str], out: &mut Vec<u8>| {
        let entries = keys.iter().map(|key| (Value::Symbol((*key).into()), Value::Byte(1)));
        section(code, Value::Map(entries.collect()), out);
    };
    let mut full = Vec::new();
    Header { durable: true, ttl: Some(9000), ..Header::default() }.encode(&mut full);
    annotations(descriptor::DELIVERY_ANNOTATIONS, &["x-hop"], &mut full);
    let known = ["x-opt-jms-dest", "x-opt-jms-reply-to", "x-opt-delivery-delay"];
    annotations(descriptor::MESSAGE_ANNOTATIONS, &known, &mut full);
    Properties {
        message_id: Some(Id::Ulong(7)),
        user_id: Some(b"ann"),
        to: Some("a"),
        subject: Some("order"),
        reply_to: Some("b"),
        correlation_id: Some(Id::String("c".into())),
        content_type: Some(SymbolRef("text/plain")),
        content_encoding: Some(SymbolRef("gzip")),
        absolute_expiry_time: Some(now() + Duration::from_secs(9)),
        creation_time: Some(now()),
        group_id: Some("g"),
        group_sequence: Some(1),
        reply_to_group_id: None,
    }
    .encode(&mut full);
    write_data(b"hel", &mut full);
    write_data(b"lo", &mut full);
    annotations(descriptor::FOOTER, &["x-sum"], &mut full);

    let mut typed = Vec::new();
    annotations(descriptor::MESSAGE_ANNOTATIONS, &["x-opt-jms-msg-type"], &mut typed);
    let properties = simple_values().into_iter().map(|value| (value.kind().name(), value));
    write_application_properties(properties, &mut typed);
    section(descriptor::AMQP_SEQUENCE, Value::List(vec![1.into()]), &mut typed);

    let valued = compound_values().into_iter().chain(["text".into()]).map(|value| {
        let mut message = Vec::new();
        write_application_properties([("receipt", Value::from("r"))], &mut message);
        write_value(&value, &mut message);
        message
    });
    valued.chain([full, typed]).collect()
}

pub(super) const SENDS: [&str; 5] = [
    "SEND\ndestination:a\n\nhello\0",
    "SEND\r\ncontent-length:3\r\nk\\c:a\\nb\\\\\r\nk\\c:again\r\n\r\na\0b\0",
    "SEND\npriority:7\npersistent:false\nexpiration:9000\ntimestamp:5\ntype:order\nreply-to:/topic/t\n\
     correlation-id:ID\\cAMQP_ULONG\\c7\namqp-message-id:m\ncontent-type:text/plain\n\
     content-encoding:gzip\nJMSXGroupID:g\nJMSXGroupSeq:1\nJMSXUserID:ann\n\nhello\0",
    "SEND\nn:7\nt:true\nproperty.type:1.5\nproperty-types:n=long,t=boolean,property.type=float\n\
     _AMQ_DUPL_ID:d\n_AMQ_LVQ_NAME:l\nAMQ_SCHEDULED_DELAY:5\nbody-type:message\n\n\0",
    "SEND\nbody-type:map\n\n{\"n\":[1,2.5]}\0",
];

/// The message formats of all protocols.
pub(crate) static FORMATS: Formats = Formats(&[
    ferrymq_stomp::FORMATS[0],
    ferrymq_stomp::FORMATS[1],
    ferrymq_stomp::FORMATS[2],
    ferrymq_openwire::FORMATS[0],
    ferrymq_openwire::FORMATS[1],
    &ferrymq_amqp::FORMAT,
]);
