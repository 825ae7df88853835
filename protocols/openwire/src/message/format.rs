//! Implements [`Format`] for OpenWire: reads a stored frame as JMS headers, properties and a body.

use std::borrow::Cow;
use std::ops::ControlFlow;

use bytes::Bytes;
use ferrymq_jms::{
    Body, BodyType, Fields, Firing, Format, Id, IncomingMessage, Layout, Limits, Message, Property,
    Refusal, ReplyTo, SERIALIZED_OBJECT, Timestamp, Value, json,
};

use super::validate::{self, Findings};
use super::{CONTENT_ENCODING, CONTENT_TYPE, content, firing};
use crate::codec::primitive::Reader;
use crate::codec::{Structure, Text, Version, WireDestination, WireMessage, text};

const V9_TAG: u8 = 8;
const V10_TAG: u8 = 9;

/// The formats of messages that arrived over OpenWire: one for wire version 9, and one for the later
/// versions.
pub static FORMATS: [&dyn Format; 2] =
    [&OpenWireFormat(Version::MIN), &OpenWireFormat(Version::MAX)];

#[inline]
pub(super) fn of_version(version: Version) -> &'static dyn Format {
    FORMATS[usize::from(version.has_v10_fields())]
}

/// Returns the version in which a message is encoded, if it arrived over OpenWire.
#[inline]
pub(super) fn version_of(message: &Message) -> Option<Version> {
    match message.incoming().format.tag() {
        V10_TAG => Some(Version::MAX),
        V9_TAG => Some(Version::MIN),
        _ => None,
    }
}

/// Decodes a message that arrived in `version`.
#[inline(always)]
pub(super) fn decode(message: &Message, version: Version) -> WireMessage<'_> {
    WireMessage::parse(message.encoded(), version).expect("a validated message can be decoded").1
}

/// Returns the names and values of a stored message's properties.
pub(super) fn properties<'a>(
    message: &WireMessage<'a>,
) -> impl Iterator<Item = (Cow<'a, str>, Value<'a>)> + use<'a> {
    let map = message.tail.properties.unwrap_or_default();
    let mut reader = Reader::new(map, &Limits::for_stored_messages());
    let size = reader.map_size().unwrap_or(0);
    (0..size).map_while(move |_| Some((text::decode(reader.name().ok()?), reader.value().ok()?)))
}

/// Returns whether a property stands for the content type or encoding of the message's body.
fn describes_body(message: &Message, name: &str, value: &Value<'_>) -> bool {
    matches!(message.headers().body_type, BodyType::Text | BodyType::Bytes)
        && matches!(name, CONTENT_TYPE | CONTENT_ENCODING)
        && value.as_str().is_some_and(str::is_ascii)
}

struct OpenWireFormat(Version);

impl Format for OpenWireFormat {
    #[inline]
    fn tag(&self) -> u8 {
        if self.0.has_v10_fields() { V10_TAG } else { V9_TAG }
    }

    fn protocol(&self) -> &'static str {
        "openwire"
    }

    fn broker_sets_user_id(&self) -> bool {
        true
    }

    fn validate(
        &self,
        encoded: Bytes,
        limits: &Limits,
        now: Timestamp,
    ) -> Result<IncomingMessage, Refusal> {
        let message = WireMessage::parse_all(&encoded, self.0)?;
        Ok(validate::accept(&encoded, &message, self.0, limits, now)?.0)
    }

    fn layout(&self, encoded: &[u8]) -> Option<Layout> {
        validate::stored_layout(&WireMessage::parse_all(encoded, self.0).ok()?)
    }

    fn fields<'a>(&self, message: &'a Message) -> Fields<'a> {
        let wire = decode(message, self.0);
        let (head, is_object) = (&wire.head, message.headers().body_type == BodyType::Object);
        let reply_to = |to: &WireDestination<'_>| ReplyTo {
            address: to.address().into_owned().into(),
            kind: Some(to.kind),
        };
        let has_group_sequence = head.group_id.is_some() || head.group_sequence != 0;
        let mut fields = Fields {
            message_id: Some(Id::from_jms(head.message_id.to_string().into())),
            correlation_id: head.correlation_id.map(|id| Id::from_jms(id.decoded())),
            reply_to: head.reply_to.as_ref().map(reply_to),
            subject: head.jms_type.map(Text::decoded),
            content_type: is_object.then_some(SERIALIZED_OBJECT.into()),
            content_encoding: None,
            user_id: wire.tail.user_id.map(Text::decoded),
            group_id: head.group_id.map(Text::decoded),
            group_sequence: has_group_sequence.then_some(head.group_sequence),
        };
        for (name, value) in properties(&wire) {
            match (describes_body(message, &name, &value), value) {
                (true, Value::String(text)) if name == CONTENT_TYPE => {
                    fields.content_type = Some(text);
                }
                (true, Value::String(text)) => fields.content_encoding = Some(text),
                _ => {}
            }
        }
        fields
    }

    fn properties<'a>(
        &self,
        message: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
        let _ = properties(&decode(message, self.0))
            .filter(|(name, value)| !describes_body(message, name, value))
            .try_for_each(|(name, value)| {
                let value = match value {
                    Value::Map(_) | Value::List(_) => json::to_text(&value).into(),
                    simple => simple,
                };
                visit(Property { name, value, typed: true })
            });
    }

    fn encode_firing(&self, message: &Message, firing: &Firing) -> Bytes {
        firing::encode(decode(message, self.0), self.0, firing)
    }

    #[inline]
    fn decoded_size(&self, message: &Message) -> usize {
        message.encoded().len() + Findings::from_layout(message.incoming().layout).inflated_size
    }

    fn body<'a>(&self, message: &'a Message) -> Body<'a> {
        content::body(&decode(message, self.0), message.headers().body_type)
    }
}
