//! Shows a message as a STOMP, an AMQP and a JMS consumer would receive it.
//!
//! Each protocol's own encoder writes the bytes that it would send, and this module decodes them.

use std::sync::Arc;

use bytes::Bytes;
use ferrymq_amqp::codec::{DecodeError, Item, descriptor};
use ferrymq_amqp::message::{Renderer, Sections, read_message};
use ferrymq_jms::{BodyType, Condition, Message, Refusal, Timestamp, Value};
use ferrymq_router::manage::{BrowsedMessage, Manager};
use ferrymq_stomp::frame::{Decoder, Version};
use ferrymq_system::clock;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::message::{BodyView, Field, properties};

/// The field names of the header section, from AMQP 1.0 section 3.2.1.
const HEADER: &str = "durable priority ttl first-acquirer delivery-count";
/// The field names of the properties section, from AMQP 1.0 section 3.2.4.
const PROPERTIES: &str = "message-id user-id to subject reply-to correlation-id content-type \
    content-encoding absolute-expiry-time creation-time group-id group-sequence reply-to-group-id";

/// One message as a STOMP, an AMQP and a JMS consumer would receive it now.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Renderings {
    pub stomp: Rendering,
    pub amqp: Rendering,
    /// The message as it reaches a JMS client that uses AMQP, such as Qpid JMS.
    pub jms: Rendering,
}

/// A message as one kind of consumer would receive it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Rendering {
    pub sections: Vec<Section>,
    /// The body. Its `type` is in the consumer's terms: `MESSAGE` for STOMP, the name of an AMQP
    /// body section, or the name of a JMS interface.
    pub body: BodyView,
}

/// A named group of fields, such as the headers or an AMQP section.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Section {
    pub name: String,
    pub fields: Vec<Field>,
}

impl Renderings {
    /// Renders a browsed message, with at most `body_limit` bytes of each body.
    pub(crate) fn new(
        manager: &Manager,
        found: &BrowsedMessage,
        body_limit: usize,
    ) -> Result<Self, Refusal> {
        let (message, redeliveries) = (&found.message, found.attempts.redeliveries.into());
        let size = message.encoded().len();
        let _permit = (manager.router().memory().try_acquire(size..=size, 0))
            .ok_or_else(|| Condition::LimitExceeded.because("memory has no room to render it"))?;
        let stomp = stomp(message, redeliveries, body_limit)?;
        let received = convert_to_amqp(message, redeliveries)?;
        let body = BodyView::new(&received, body_limit);
        let (sections, body_section) = amqp_sections(received.encoded())?;
        let amqp =
            Rendering { sections, body: BodyView { kind: body_section.into(), ..body.clone() } };
        Ok(Self { stomp, amqp, jms: jms(&received, redeliveries, body) })
    }
}

fn stomp(message: &Message, redeliveries: u32, body_limit: usize) -> Result<Rendering, Refusal> {
    let mut decoder = Decoder::new(Version::V1_2, &ferrymq_jms::Limits::for_stored_messages());
    let frame = decoder.decode_whole(ferrymq_stomp::write_message(message, redeliveries))?;
    let fields =
        frame.headers().map(|header| Field::new(header.name(), &Value::String(header.value())));
    Ok(Rendering {
        sections: vec![Section { name: "headers".into(), fields: fields.collect() }],
        body: BodyView::of(frame.command().name().into(), None, frame.body(), body_limit),
    })
}

/// Returns the message that an AMQP consumer would decode.
fn convert_to_amqp(message: &Message, redeliveries: u32) -> Result<Message, Refusal> {
    let now = clock::now();
    let encoded: Bytes = Renderer::default()
        .render(message, redeliveries, now, |payload| [payload.head, payload.tail].concat().into());
    let incoming = read_message(encoded, &ferrymq_jms::Limits::for_stored_messages(), now)?;
    Ok(Message::new(incoming, message.metadata().clone(), Arc::new(())))
}

/// Returns all sections except the body, and the name of the body's section type.
fn amqp_sections(mut encoded: &[u8]) -> Result<(Vec<Section>, &'static str), DecodeError> {
    let (mut sections, mut body) = (Vec::new(), "none");
    while !encoded.is_empty() {
        let (rest, section) = Item::parse(encoded)?;
        let (code, content) = section.described()?;
        encoded = rest;
        let (name, fields) = match code {
            descriptor::HEADER => ("header", list_fields(HEADER, content)?),
            descriptor::DELIVERY_ANNOTATIONS => ("delivery-annotations", map_fields(content)?),
            descriptor::MESSAGE_ANNOTATIONS => ("message-annotations", map_fields(content)?),
            descriptor::PROPERTIES => ("properties", list_fields(PROPERTIES, content)?),
            descriptor::APPLICATION_PROPERTIES => ("application-properties", map_fields(content)?),
            descriptor::FOOTER => ("footer", map_fields(content)?),
            _ => {
                body = match code {
                    descriptor::DATA => "data",
                    descriptor::AMQP_SEQUENCE => "amqp-sequence",
                    _ => "amqp-value",
                };
                continue;
            }
        };
        sections.push(Section { name: name.into(), fields });
    }
    Ok((sections, body))
}

fn list_fields(names: &str, list: Item<'_>) -> Result<Vec<Field>, DecodeError> {
    let fields = names.split(' ').zip(list.list()?.into_values()?);
    Ok(fields
        .filter(|(_, value)| *value != Value::Null)
        .map(|(name, value)| Field::new(name, &value))
        .collect())
}

fn map_fields(map: Item<'_>) -> Result<Vec<Field>, DecodeError> {
    let entries = map.map()?.into_entries()?;
    Ok(entries.iter().map(|(key, value)| Field::new(key.to_string(), value)).collect())
}

fn jms(message: &Message, redeliveries: u32, body: BodyView) -> Rendering {
    let (headers, fields) = (message.headers(), message.fields());
    let text = |text: &str| Value::String(text.to_owned().into());
    let time = |time: Option<Timestamp>| Some(Value::Long(time.map_or(0, Timestamp::millis)));
    let mode = if headers.persistent { "PERSISTENT" } else { "NON_PERSISTENT" };
    let to = Sections::parse(message.encoded())
        .and_then(|sections| sections.properties())
        .ok()
        .and_then(|list| list.to);
    let jms_headers = [
        ("JMSDestination", Some(text(to.unwrap_or(message.metadata().destination.name())))),
        ("JMSMessageID", fields.message_id.map(|id| text(&id.as_jms_message_id()))),
        ("JMSCorrelationID", fields.correlation_id.map(|id| text(&id.as_jms_correlation_id()))),
        ("JMSReplyTo", fields.reply_to.map(|reply_to| text(&reply_to.address))),
        ("JMSType", fields.subject.map(Value::String)),
        ("JMSDeliveryMode", Some(text(mode))),
        ("JMSPriority", Some(Value::Int(headers.priority.into()))),
        ("JMSTimestamp", time(headers.timestamp)),
        ("JMSExpiration", time(headers.expires)),
        ("JMSDeliveryTime", time(headers.deliver_at.or(headers.timestamp))),
        ("JMSRedelivered", Some(Value::Boolean(redeliveries > 0))),
    ];
    let defined = [
        ("JMSXDeliveryCount", Some(Value::Int(redeliveries.cast_signed() + 1))),
        ("JMSXUserID", fields.user_id.map(Value::String)),
        ("JMSXGroupID", fields.group_id.map(Value::String)),
        ("JMSXGroupSeq", fields.group_sequence.map(Value::Int)),
    ];
    let present = |(name, value): (&str, Option<Value<'_>>)| Some(Field::new(name, &value?));
    let all_properties =
        properties(message).into_iter().chain(defined.into_iter().flat_map(present));
    let interface = match headers.body_type {
        BodyType::Message => "Message".into(),
        other => format!("{other:?}Message"),
    };
    Rendering {
        sections: vec![
            Section {
                name: "headers".into(),
                fields: jms_headers.into_iter().flat_map(present).collect(),
            },
            Section { name: "properties".into(), fields: all_properties.collect() },
        ],
        body: BodyView { kind: interface, ..body },
    }
}
