//! Tests how messages are validated, read as the JMS model, and encoded for delivery.

mod properties;

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fe2o3_amqp_types::messaging::message::__private::{Deserializable, Serializable};
use fe2o3_amqp_types::messaging::{self as fe2o3, AmqpValue};
use ferrymq_amqp::FORMAT;
use ferrymq_amqp::codec::{Encode, SymbolRef, descriptor};
use ferrymq_amqp::message::{self, Header, Inspection, Properties, Renderer, Sections};
use ferrymq_jms::*;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::values::{mutated, simple, theirs, value};
use crate::{encoded, seeded};

type TheirMessage = fe2o3::Message<fe2o3::Body<serde_amqp::Value>>;

pub(crate) fn at(millis: i64) -> Timestamp {
    Timestamp::from_millis(millis).unwrap()
}

pub(crate) fn with_metadata(incoming: IncomingMessage) -> Message {
    let (id, destination) = (MessageId { epoch: 1, serial: 2 }, Destination::new(Kind::Queue, "q"));
    Message::new(incoming, Metadata { id, arrived: at(1000), destination }, Arc::new(()))
}

pub(crate) fn validated(bytes: &[u8]) -> Result<IncomingMessage, Refusal> {
    let inspection = Inspection::of(bytes, &Limits::default(), at(1000))?;
    let incoming = inspection.into_constructor()(Bytes::copy_from_slice(bytes));
    assert_eq!(FORMAT.layout(bytes), Some(incoming.layout));
    Ok(incoming)
}

fn render(message: &Message, redeliveries: u32) -> Vec<u8> {
    Renderer::default().render(message, redeliveries, at(1500), |p| [p.head, p.tail].concat())
}

fn section(descriptor: u64, content: Value<'_>) -> Vec<u8> {
    encoded(&Value::Described(Box::new((Value::Ulong(descriptor), content))))
}

fn map<'a>(descriptor: u64, entries: &[(&'a str, Value<'a>)]) -> Vec<u8> {
    let key = if descriptor == descriptor::APPLICATION_PROPERTIES {
        Value::String
    } else {
        Value::Symbol
    };
    let entries = entries.iter().map(|(name, value)| (key(Cow::from(*name)), value.clone()));
    section(descriptor, Value::Map(entries.collect()))
}

fn annotation<'a>(bytes: &'a [u8], name: &str) -> Option<Value<'a>> {
    let entries = Sections::parse(bytes).unwrap().message_annotations().unwrap();
    let mut found = entries.into_entries().unwrap();
    found.retain(|(key, _)| key.as_str() == Some(name));
    assert!(found.len() < 2, "{name} is given twice");
    found.pop().map(|(_, value)| value)
}

fn properties_of(message: &Message) -> Vec<(String, Value<'_>)> {
    let mut found = Vec::new();
    message.properties(|property| {
        found.push((property.name.into_owned(), property.value));
        ControlFlow::Continue(())
    });
    found
}

/// Stands in for another protocol's format. It stores messages as AMQP does, but has another tag,
/// so its messages are translated on delivery.
struct Foreign;

impl Format for Foreign {
    fn validate(
        &self,
        _: bytes::Bytes,
        _: &ferrymq_jms::Limits,
        _: ferrymq_jms::Timestamp,
    ) -> Result<ferrymq_jms::IncomingMessage, ferrymq_jms::Refusal> {
        unreachable!("these tests neither import nor relay a message")
    }

    fn tag(&self) -> u8 {
        1
    }

    fn protocol(&self) -> &'static str {
        "amqp"
    }

    fn layout(&self, encoded: &[u8]) -> Option<Layout> {
        FORMAT.layout(encoded)
    }

    fn fields<'a>(&self, message: &'a Message) -> Fields<'a> {
        FORMAT.fields(message)
    }

    fn properties<'a>(&self, of: &'a Message, to: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>) {
        FORMAT.properties(of, to);
    }

    fn body<'a>(&self, message: &'a Message) -> Body<'a> {
        FORMAT.body(message)
    }
}

fn foreign(bytes: &[u8]) -> Message {
    with_metadata(IncomingMessage { format: &Foreign, ..validated(bytes).unwrap() })
}

prop_compose! {
    fn their_message()(
        durable: bool, priority in 0..10u8, id: u64, created in 1..i64::MAX,
        properties in vec(simple(), 0..30), body in value(),
    ) -> (TheirMessage, Vec<(String, Value<'static>)>, Value<'static>) {
        let named: Vec<_> = (0..).map(|index| format!("p{index}")).zip(properties).collect();
        let simple = |(key, value): &(String, _)| (key.clone(), theirs(value).try_into().unwrap());
        let application = fe2o3::ApplicationProperties(named.iter().map(simple).collect());
        let properties = fe2o3::Properties::builder()
            .message_id(id)
            .correlation_id(String::from("asked"))
            .subject("subject")
            .reply_to("/topic/replies")
            .group_id(String::from("group"))
            .creation_time(Some(created.into()));
        let message = fe2o3::Message::builder()
            .header(fe2o3::Header::builder().durable(durable).priority(priority).build())
            .properties(properties.build())
            .application_properties(application)
            .body(fe2o3::Body::Value(AmqpValue(theirs(&body))));
        (message.build(), named, body)
    }
}

fn to_bytes(message: &TheirMessage) -> Vec<u8> {
    serde_amqp::to_vec(&Serializable(message)).unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_from_fe2o3_reads_as_the_model((sent, properties, body) in their_message()) {
        let bytes = to_bytes(&sent);
        let message = with_metadata(validated(&bytes).unwrap());
        let (header, headers) = (sent.header.unwrap(), message.headers());
        prop_assert_eq!(headers.persistent, header.durable);
        prop_assert_eq!(headers.priority, header.priority.0);
        prop_assert_eq!(message.keys().group, Some("group".into()));
        prop_assert_eq!(properties_of(&message), properties);
        prop_assert_eq!(message.body(), match body {
            Value::Null => Body::Message,
            Value::String(text) => Body::Text(text.as_bytes().to_vec().into()),
            Value::Binary(octets) => Body::Bytes(octets),
            Value::Map(entries) => Body::Map(entries),
            Value::List(values) => Body::Stream(values),
            other => Body::Object(other),
        });
        prop_assert_eq!(render(&message, 0), bytes);
    }

    #[test]
    fn fe2o3_reads_what_we_write_from_the_model((sent, ..) in their_message()) {
        let message = foreign(&to_bytes(&sent));
        let bytes = render(&message, 0);
        let Deserializable::<TheirMessage>(got) = serde_amqp::from_slice(&bytes).unwrap();
        let expected = sent.properties.map(|p| fe2o3::Properties { to: Some("q".into()), ..p });
        prop_assert_eq!((got.header, got.properties), (sent.header, expected));
        let sent_properties = sent.application_properties.filter(|map| !map.is_empty());
        prop_assert_eq!(got.application_properties, sent_properties);
        let again = with_metadata(validated(&bytes).unwrap());
        prop_assert_eq!(again.body(), message.body());
        prop_assert_eq!(*again.headers(), Headers { untyped: false, ..*message.headers() });
    }

    #[test]
    fn a_damaged_message_is_refused_or_can_be_delivered(
        bytes in mutated(their_message().prop_map(|(message, ..)| to_bytes(&message))),
    ) {
        if let Ok(incoming) = validated(&bytes) {
            let message = with_metadata(incoming);
            for delivered in [render(&message, 1), render(&foreign(&bytes), 1)] {
                let again = with_metadata(validated(&delivered).unwrap());
                prop_assert_eq!(format!("{:?}", again.body()), format!("{:?}", message.body()));
            }
        }
    }
}

#[test]
fn the_body_and_its_labels_decide_the_type() {
    let data = |octets: &'static [u8]| section(descriptor::DATA, Value::Binary(octets.into()));
    let value = |value| section(descriptor::AMQP_VALUE, value);
    let row = |n| section(descriptor::AMQP_SEQUENCE, Value::List(vec![Value::Int(n)]));
    let named =
        |code| map(descriptor::MESSAGE_ANNOTATIONS, &[("x-opt-jms-msg-type", Value::Byte(code))]);
    let media =
        |name| encoded(&Properties { content_type: Some(SymbolRef(name)), ..<_>::default() });
    for (sections, expected) in [
        (vec![media("text/plain")], Body::Message),
        (vec![data(b"a"), data(b"b")], Body::Bytes(b"ab".into())),
        (
            vec![media("text/plain"), data(b"\xc3"), data(b"\xa9")],
            Body::Text("é".as_bytes().into()),
        ),
        (vec![media("text/plain"), data(b"\xff")], Body::Bytes(b"\xff".into())),
        (vec![media(SERIALIZED_OBJECT), data(b"\xac")], Body::Serialized(b"\xac".into())),
        (vec![row(1), row(2)], Body::Stream(vec![Value::Int(1), Value::Int(2)])),
        (vec![named(5), value(Value::Null)], Body::Text(b"".into())),
        (vec![named(5), data(b"a")], Body::Text(b"a".into())),
        (vec![named(3), media("text/plain"), data(b"a")], Body::Bytes(b"a".into())),
        (vec![named(2), value(Value::Null)], Body::Map(vec![])),
        (vec![named(1), value(Value::Map(vec![]))], Body::Object(Value::Map(vec![]))),
        (vec![named(0), value(Value::String("a".into()))], Body::Text(b"a".into())),
    ] {
        let bytes = sections.concat();
        assert_eq!(with_metadata(validated(&bytes).unwrap()).body(), expected);
        assert_eq!(
            with_metadata(validated(&render(&foreign(&bytes), 0)).unwrap()).body(),
            expected
        );
    }
}

#[test]
fn forwarding_changes_only_the_header_and_annotations() {
    let mut bare = encoded(&Properties { subject: Some("s"), ..Properties::default() });
    message::write_application_properties([("n", 1u32)], &mut bare);
    message::write_data(b"body", &mut bare);
    bare.extend(map(descriptor::FOOTER, &[("x-signature", Value::Int(7))]));
    let header = Header { ttl: Some(2000), priority: 200, first_acquirer: true, ..<_>::default() };
    let hop = map(descriptor::DELIVERY_ANNOTATIONS, &[("x-hop", Value::Null)]);
    let annotations = |code| {
        map(descriptor::MESSAGE_ANNOTATIONS, &[("x-opt-jms-dest", code), ("x-own", Value::Int(1))])
    };
    let sent = [encoded(&header), hop, annotations(Value::Uint(1)), bare.clone()].concat();
    let message = with_metadata(validated(&sent).unwrap());
    assert_eq!((message.headers().priority, message.headers().expires), (9, Some(at(3000))));

    let header = Header { ttl: Some(1500), first_acquirer: false, delivery_count: 3, ..header };
    assert_eq!(render(&message, 3), [encoded(&header), annotations(Value::Byte(1)), bare].concat());
}

#[test]
fn what_stock_clients_cannot_read_is_repaired_on_delivery() {
    let entry = |descriptor, key, value| section(descriptor, Value::Map(vec![(key, value)]));
    let annotated = |key| entry(descriptor::MESSAGE_ANNOTATIONS, key, Value::Int(1));
    let property = |key| entry(descriptor::APPLICATION_PROPERTIES, key, Value::Int(1));
    let named =
        |code| map(descriptor::MESSAGE_ANNOTATIONS, &[("x-opt-jms-msg-type", Value::Byte(code))]);
    let nulls = |descriptor, count| section(descriptor, Value::List(vec![Value::Null; count]));
    let (string, symbol) = (Value::String("k".into()), Value::Symbol("k".into()));
    let body = section(descriptor::AMQP_VALUE, Value::Binary(b"body".into()));
    for (sent, delivered) in [
        (annotated(string.clone()), annotated(symbol.clone())),
        (annotated(Value::Ulong(7)), vec![]),
        (property(symbol), property(string)),
        (nulls(descriptor::HEADER, 6), vec![]),
        (b"\0\xa3\x10amqp:header:list\x45".to_vec(), vec![]),
        (nulls(descriptor::PROPERTIES, 14), encoded(&Properties::default())),
        (named(2), named(3)),
        (named(5), named(3)),
    ] {
        let message = with_metadata(validated(&[sent, body.clone()].concat()).unwrap());
        assert_eq!(
            render(&message, 0),
            [encoded(&Header::default()), delivered, body.clone()].concat()
        );
    }
    assert_eq!(render(&with_metadata(validated(&[]).unwrap()), 0), encoded(&Header::default()));
}

#[test]
fn a_ttl_of_zero_is_no_expiry() {
    let expiry =
        |ttl| validated(&encoded(&Header { ttl, ..<_>::default() })).unwrap().headers.expires;
    assert_eq!([Some(0), Some(1)].map(expiry), [None, Some(at(1001))]);
}

#[test]
fn a_dead_letter_says_why_and_does_not_expire() {
    let mut bytes =
        map(descriptor::MESSAGE_ANNOTATIONS, &[("x-opt-dead-letter-reason", Value::Null)]);
    Properties { absolute_expiry_time: Some(at(9000)), ..<_>::default() }.encode(&mut bytes);
    for format in [&FORMAT as &dyn Format, &Foreign] {
        let mut incoming = IncomingMessage { format, ..validated(&bytes).unwrap() };
        let (origin, expired) =
            (Destination::new(Kind::Queue, "a"), incoming.headers.expires.take());
        incoming.annotate().dead_letter =
            Some(DeadLetter { origin, subscription: None, reason: "bad".into(), expired });
        let delivered = render(&with_metadata(incoming), 0);
        assert_eq!(validated(&delivered).unwrap().headers.expires, None);
        for (name, value) in [
            ("x-opt-original-destination", Value::String("/queue/a".into())),
            ("x-opt-dead-letter-reason", Value::String("bad".into())),
            ("x-opt-original-expiry", Value::Timestamp(9000)),
        ] {
            assert_eq!(annotation(&delivered, name), Some(value));
        }
    }
}

#[test]
fn a_translated_message_has_our_id_and_a_reply_to_that_stands_alone() {
    let mut bytes = map(descriptor::MESSAGE_ANNOTATIONS, &[("x-opt-jms-reply-to", Value::Byte(1))]);
    Properties { reply_to: Some("news"), ..<_>::default() }.encode(&mut bytes);
    let delivered = render(&foreign(&bytes), 0);
    let properties = Sections::parse(&delivered).unwrap().properties().unwrap();
    assert_eq!(properties.message_id, Some(Id::String("ID:ferrymq-1-2".into())));
    assert_eq!(properties.reply_to, Some("/topic/news"));
    assert_eq!(annotation(&delivered, "x-opt-jms-reply-to"), Some(Value::Byte(1)));
    assert_eq!(annotation(&delivered, "x-opt-jms-dest"), Some(Value::Byte(0)));
}

#[test]
fn a_delivery_time_beats_a_delay() {
    let due = |entries| {
        validated(&map(descriptor::MESSAGE_ANNOTATIONS, entries)).unwrap().headers.deliver_at
    };
    let both = [
        ("x-opt-delivery-delay", Value::Uint(50)),
        ("x-opt-delivery-time", Value::Timestamp(7000)),
    ];
    assert_eq!(due(&both[..1]), Some(at(1000) + Duration::from_millis(50)));
    assert_eq!(due(&both), Some(at(7000)));
}

#[test]
fn a_map_with_the_same_key_twice_is_refused_however_that_is_written() {
    let with_keys = |one: &[u8], other: &[u8]| {
        let entries = [one, b"\x40", other, b"\x40"].concat();
        let map = [&[0xc1, entries.len() as u8 + 1, 4], &*entries].concat();
        validated(&[b"\0\x53\x77\xc0", &[map.len() as u8 + 1, 1][..], &map].concat())
    };
    let (string, symbol, int, list) = (b"\xa1\x01k", b"\xa3\x01k", b"\x54\x01", b"\x45");
    let (wide_string, wide_int) = (b"\xb1\0\0\0\x01k", b"\x71\0\0\0\x01");
    let same: [[&[u8]; 2]; 4] =
        [[string, wide_string], [symbol, symbol], [int, wide_int], [list, list]];
    for [one, other] in same {
        assert!(with_keys(one, other).unwrap_err().reason.contains("the same key twice"));
    }
    assert!(with_keys(string, symbol).is_ok() && with_keys(int, b"\x55\x01").is_ok());
}

#[test]
fn a_malformed_message_is_refused_with_the_cause() {
    let properties = |entries: &[_]| map(descriptor::APPLICATION_PROPERTIES, entries);
    let names: Vec<_> = (0..1001).map(|n| n.to_string()).collect();
    let mut many: Vec<_> = names.iter().map(|name| (name.as_str(), Value::Null)).collect();
    let too_many = properties(&many);
    many[99].0 = "98";
    let null = section(descriptor::AMQP_VALUE, Value::Null);
    for (bytes, cause) in [
        (vec![0x40], "a section is missing"),
        (section(descriptor::OPEN, Value::Null), "unknown kind"),
        ([null.clone(), null.clone()].concat(), "repeated or out of order"),
        ([null, encoded(&Header::default())].concat(), "repeated or out of order"),
        (section(descriptor::DATA, Value::Int(1)), "content of a body section"),
        (section(descriptor::HEADER, Value::List(vec![Value::Int(1)])), "header.durable"),
        (b"\0\x53\x74\xc1\x08\x02\xa1\x01a\xe0\x02\xff\x40".to_vec(), "more elements than bytes"),
        (properties(&[("a", Value::Null), ("a", Value::Null)]), "\"a\" is given twice"),
        (properties(&many[..100]), "\"98\" is given twice"),
        (too_many, "limit of 1000"),
        (properties(&[("a", Value::Binary(vec![0; 1 << 20].into()))]), "limit of 1048576 bytes"),
        (properties(&[("AMQ_SCHEDULED_DELAY", Value::Null)]), "whole milliseconds"),
        (
            map(descriptor::MESSAGE_ANNOTATIONS, &[("x-opt-jms-msg-type", Value::Byte(6))]),
            "msg-type",
        ),
    ] {
        let reason = validated(&bytes).unwrap_err().reason;
        assert!(reason.contains(cause), "{cause}: {reason}");
    }
}
