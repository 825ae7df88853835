//! Presents a stored AMQP message as the JMS model.

use bytes::Bytes;
use ferrymq_jms::{IncomingMessage, Limits, Refusal, Timestamp};
use std::borrow::Cow;
use std::ops::ControlFlow;

use ferrymq_jms::{
    Body, BodyType, Fields, Firing, Format, Layout, Message, Property, ReplyTo, SERIALIZED_OBJECT,
    Type, Value, json,
};

use super::annotation::Annotations;
use super::sections::{Header, Part, Sections};
use super::{firing, repair};
use crate::codec::{DecodeError, Item, descriptor};

/// Identifies the AMQP format in stored messages.
pub(crate) const TAG: u8 = 16;

/// The bit in each word of a `Layout` that holds a [`Flag`]. The other bits hold a section's end
/// offset.
const FLAG_BIT: u32 = 1 << 31;

/// A reason why a message cannot be delivered as it arrived. Each uses one word of the layout.
#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// The header and the annotations must be encoded again.
    NeedsRewrite,
    /// The bare message must be encoded again. [`Self::NeedsRewrite`] is set too.
    NeedsRepair,
    /// The body has several sections.
    SplitBody,
}

/// The format of messages that arrived over AMQP.
pub static FORMAT: AmqpFormat = AmqpFormat;

/// The type of [`FORMAT`].
#[derive(Debug)]
pub struct AmqpFormat;

// Each message was validated when it arrived, so the decode errors that are ignored here cannot
// occur.
impl Format for AmqpFormat {
    #[inline]
    fn validate(
        &self,
        encoded: Bytes,
        limits: &Limits,
        now: Timestamp,
    ) -> Result<IncomingMessage, Refusal> {
        super::read_message(encoded, limits, now)
    }

    fn tag(&self) -> u8 {
        TAG
    }

    fn protocol(&self) -> &'static str {
        "amqp"
    }

    fn layout(&self, encoded: &[u8]) -> Option<Layout> {
        let sections = Sections::parse(encoded).ok()?;
        let annotations = Annotations::read(sections.message_annotations().ok()?).ok()?;
        Some(layout(&sections, &sections.header().ok()?, &annotations))
    }

    fn fields<'a>(&self, message: &'a Message) -> Fields<'a> {
        let sections = sections(message);
        let properties = sections.properties().unwrap_or_default();
        let reply_to = properties.reply_to.map(|address| {
            let annotations = sections.message_annotations().and_then(Annotations::read);
            ReplyTo { address: address.into(), kind: annotations.unwrap_or_default().reply_to_kind }
        });
        Fields {
            message_id: properties.message_id,
            correlation_id: properties.correlation_id,
            reply_to,
            subject: properties.subject.map(Cow::from),
            content_type: properties.content_type.map(|symbol| symbol.0.into()),
            content_encoding: properties.content_encoding.map(|symbol| symbol.0.into()),
            user_id: properties.user_id.filter(|id| !id.is_empty()).map(String::from_utf8_lossy),
            group_id: properties.group_id.map(Cow::from),
            group_sequence: properties.group_sequence.map(u32::cast_signed),
        }
    }

    fn properties<'a>(
        &self,
        message: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
        let mut entries = sections(message).application_properties().unwrap_or_default();
        while let Ok(Some((key, value))) = entries.entry()
            && let Ok(name) = key.text()
            && let Ok(value) = property_value(value)
            && visit(Property { name: name.into(), value, typed: true }).is_continue()
        {}
    }

    fn annotations<'a>(
        &self,
        message: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
        let mut entries = sections(message).message_annotations().unwrap_or_default();
        while let Ok(Some((key, value))) = entries.entry() {
            let (Ok(name), value) = (key.text(), value.without_descriptors()) else { continue };
            let value = match value.kind() {
                // A selector can only test that such a value is present, so it is not decoded.
                Ok(Type::List | Type::Map | Type::Array) => Value::Binary(Cow::default()),
                _ => value.to_value().unwrap_or(Value::Null),
            };
            if visit(Property { name: name.into(), value, typed: true }).is_break() {
                return;
            }
        }
    }

    fn encode_firing(&self, message: &Message, firing: &Firing) -> Bytes {
        firing::encode(&sections(message), firing)
            .expect("the sections of a validated message decode")
    }

    fn body<'a>(&self, message: &'a Message) -> Body<'a> {
        body(&sections(message), message.headers().body_type).unwrap_or(Body::Message)
    }
}

/// Decodes an application property as one of JMS's simple values. A described value loses its
/// descriptor, and a list, map or array becomes JSON text.
#[inline]
pub(super) fn property_value(item: Item<'_>) -> Result<Value<'_>, DecodeError> {
    match item.kind()? {
        Type::List | Type::Map | Type::Array | Type::Described => simplified(item),
        _ => item.to_value(),
    }
}

#[cold]
fn simplified(item: Item<'_>) -> Result<Value<'_>, DecodeError> {
    let value = item.without_descriptors().to_value()?;
    if !matches!(value, Value::List(_) | Value::Map(_) | Value::Array(..)) {
        return Ok(value);
    }
    Ok(json::to_text(&value).into())
}

fn body<'a>(sections: &Sections<'a>, body_type: BodyType) -> Result<Body<'a>, DecodeError> {
    let first = || sections.body().next().unwrap_or((descriptor::AMQP_VALUE, Item::NULL));
    let elements = || {
        let lists = sections.body().filter_map(|(_, content)| content.list().ok());
        lists.flatten().map(|item| item?.to_value()).collect::<Result<Vec<_>, _>>()
    };
    let is_serialized = || {
        let content_type = sections.properties().unwrap_or_default().content_type;
        content_type.is_some_and(|symbol| symbol.0 == SERIALIZED_OBJECT)
    };
    Ok(match body_type {
        BodyType::Message => Body::Message,
        BodyType::Text => Body::Text(octets(sections)),
        BodyType::Bytes => Body::Bytes(octets(sections)),
        BodyType::Map => Body::Map(first().1.map()?.into_entries()?),
        BodyType::Stream => Body::Stream(elements()?),
        BodyType::Object => match first() {
            (descriptor::DATA, _) => Body::Serialized(octets(sections)),
            (descriptor::AMQP_SEQUENCE, _) => Body::Object(Value::List(elements()?)),
            (_, value) if value.kind()? == Type::Binary && is_serialized() => {
                Body::Serialized(octets(sections))
            }
            (_, value) => Body::Object(value.to_value()?),
        },
    })
}

/// Returns the octets of a body, joined if they are in several sections.
pub(super) fn octets<'a>(sections: &Sections<'a>) -> Cow<'a, [u8]> {
    let mut pieces = sections.body().filter_map(|(_, content)| content.octets().ok());
    let mut octets = Cow::from(pieces.next().unwrap_or_default());
    pieces.for_each(|piece| octets.to_mut().extend_from_slice(piece));
    octets
}

/// Returns the section offsets and the flags that are stored with a message.
#[inline(always)]
pub(super) fn layout(
    sections: &Sections<'_>,
    header: &Header,
    annotations: &Annotations,
) -> Layout {
    let needs_repair =
        repair::has_invalid_properties(sections) || repair::has_symbolic_section(sections);
    let needs_rewrite = needs_repair
        || header.delivery_count > 0
        || header.ttl.is_some()
        || annotations.needs_rewrite
        || !sections.bytes(Part::DeliveryAnnotations).is_empty()
        || repair::has_unreadable_start(sections)
        || annotations
            .body_type
            .is_some_and(|named| repair::readable_type(sections, named) != named);
    let mut layout = sections.ends;
    for (flag, is_set) in [
        (Flag::NeedsRewrite, needs_rewrite),
        (Flag::NeedsRepair, needs_repair),
        (Flag::SplitBody, repair::has_split_body(sections)),
    ] {
        layout[flag as usize] |= if is_set { FLAG_BIT } else { 0 };
    }
    layout
}

#[inline]
pub(super) fn has(message: &Message, flag: Flag) -> bool {
    message.incoming().layout[flag as usize] & FLAG_BIT != 0
}

/// Returns the sections of an AMQP message from its stored layout, without parsing it again.
#[inline]
pub(super) fn sections(message: &Message) -> Sections<'_> {
    Sections {
        encoded: message.encoded(),
        ends: message.incoming().layout.map(|end| end & !FLAG_BIT),
    }
}
