//! A message as the API and the console show it. Times are milliseconds since 1970.

use std::borrow::Cow;
use std::ops::ControlFlow;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ferrymq_jms::json::{self, Form};
use ferrymq_jms::{Body, Message, Timestamp, Value};
use ferrymq_stomp::frame::{Decoder, Version};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::renderings::no_limits;
use ferrymq_router::manage::{BrowsedMessage, Stage};

/// A message, whatever protocol it came by.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MessageView {
    /// The broker's own id for it.
    pub id: String,
    /// The id that a published message had before it left its subscription and got one of its own.
    pub(crate) original_id: Option<String>,
    /// Where it was sent, or moved, as an address.
    pub destination: String,
    /// The form that it is kept in: `amqp`, or `stomp`, which is that of HTTP sends too.
    pub format: String,
    pub arrived: i64,
    /// Bytes, with its headers.
    pub size: usize,
    /// How often it may have been seen before.
    pub redeliveries: u32,
    pub headers: HeadersView,
    pub properties: Vec<Field>,
    pub dead_letter: Option<DeadLetterView>,
    pub body: BodyView,
}

/// A message, and how it stands in its queue.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueuedMessage {
    pub state: Stage,
    /// Its place. Given as `from`, it finds the message at once in a queue of any length.
    pub cursor: String,
    /// How many of its deliveries have failed.
    pub failures: u16,
    /// Who has it, if it is unacknowledged.
    pub consumer: Option<u64>,
    /// When it will be ready, if it is delayed.
    pub due: Option<i64>,
    #[serde(flatten)]
    pub message: MessageView,
}

/// The JMS headers.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HeadersView {
    pub persistent: bool,
    pub priority: u8,
    pub timestamp: i64,
    pub expires: Option<i64>,
    pub deliver_at: Option<i64>,
    /// The id that its sender chose.
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub reply_to: Option<String>,
    #[serde(rename = "type")]
    pub subject: Option<String>,
    pub content_type: Option<String>,
    pub content_encoding: Option<String>,
    pub user_id: Option<String>,
    pub group_id: Option<String>,
    pub group_sequence: Option<i32>,
}

/// A name, and a value with its type.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Field {
    pub name: String,
    /// As AMQP names it.
    #[serde(rename = "type")]
    pub kind: String,
    /// As plain JSON, in which binary is base64.
    pub value: serde_json::Value,
}

/// Why a message left its destination undelivered.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterView {
    /// An address.
    pub origin: String,
    /// The id of the subscription on that topic.
    pub subscription: Option<u64>,
    pub reason: String,
    /// The expiry that it had.
    pub expired: Option<i64>,
}

/// A body, or its beginning.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BodyView {
    /// `message`, `text`, `bytes`, `map`, `stream` or `object`.
    #[serde(rename = "type")]
    pub kind: String,
    pub encoding: Encoding,
    pub content: String,
    /// The bytes of all of it, before any base64.
    pub size: usize,
    pub truncated: bool,
}

/// How a body's content is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Encoding {
    /// Text, or bytes that happen to be UTF-8 with no control characters.
    Text,
    Base64,
    Json,
    /// For a value of which plain JSON would lose an entry.
    TypedJson,
}

impl MessageView {
    /// With up to `body_limit` bytes of the body.
    pub fn new(message: &Message, redeliveries: u32, body_limit: usize) -> Self {
        let metadata = message.metadata();
        let is_amqp =
            message.incoming().format.tag() == ferrymq_jms::Format::tag(&ferrymq_amqp::FORMAT);
        let dead_letter = message.broker_annotations().and_then(|it| it.dead_letter.as_ref());
        Self {
            id: metadata.id.to_string(),
            original_id: message
                .broker_annotations()
                .and_then(|it| Some(it.original_id?.to_string())),
            destination: metadata.destination.to_string(),
            format: if is_amqp { "amqp" } else { "stomp" }.into(),
            arrived: metadata.arrived.millis(),
            size: message.encoded().len(),
            redeliveries,
            headers: HeadersView::new(message),
            properties: properties(message),
            dead_letter: dead_letter.map(|it| DeadLetterView {
                origin: it.origin.to_string(),
                subscription: it.subscription,
                reason: it.reason.clone(),
                expired: it.expired.map(Timestamp::millis),
            }),
            body: BodyView::new(message, body_limit),
        }
    }
}

impl QueuedMessage {
    pub fn new(
        BrowsedMessage { message, at, attempts }: &BrowsedMessage,
        body_limit: usize,
    ) -> Self {
        Self {
            state: at.stage(),
            cursor: at.to_string(),
            failures: attempts.failures,
            consumer: at.consumer().map(|consumer| consumer.0),
            due: at.due().map(Timestamp::millis),
            message: MessageView::new(message, attempts.redeliveries.into(), body_limit),
        }
    }
}

impl HeadersView {
    fn new(message: &Message) -> Self {
        let (headers, fields) = (message.headers(), message.fields());
        Self {
            persistent: headers.persistent,
            priority: headers.priority,
            timestamp: message.timestamp().millis(),
            expires: headers.expires.map(Timestamp::millis),
            deliver_at: headers.deliver_at.map(Timestamp::millis),
            message_id: fields.message_id.map(|id| id.to_string()),
            correlation_id: fields.correlation_id.map(|id| id.to_string()),
            reply_to: fields.reply_to.map(|reply_to| reply_to.address.into()),
            subject: fields.subject.map(Into::into),
            content_type: fields.content_type.map(Into::into),
            content_encoding: fields.content_encoding.map(Into::into),
            user_id: fields.user_id.map(Into::into),
            group_id: fields.group_id.map(Into::into),
            group_sequence: fields.group_sequence,
        }
    }
}

impl Field {
    pub(super) fn new(name: impl Into<String>, value: &Value<'_>) -> Self {
        let (_, text) = to_json(value);
        let value_as_json = serde_json::from_slice(&text).unwrap_or_default();
        Self { name: name.into(), kind: value.kind().name().into(), value: value_as_json }
    }
}

impl BodyView {
    pub(super) fn new(message: &Message, limit: usize) -> Self {
        let kind = format!("{:?}", message.headers().body_type).to_lowercase();
        let (encoding, octets) = octets(message);
        Self::of(kind, encoding, &octets, limit)
    }

    /// Without an `encoding`, it has the most readable one.
    pub(super) fn of(kind: String, encoding: Option<Encoding>, all: &[u8], limit: usize) -> Self {
        let part = &all[..limit.min(all.len())];
        let text = match str::from_utf8(part) {
            // The limit has cut a character in two.
            Err(error) if error.error_len().is_none() && part.len() < all.len() => {
                str::from_utf8(&part[..error.valid_up_to()])
            }
            text => text,
        };
        let is_readable =
            |text: &&str| !text.contains(|c: char| c.is_control() && !c.is_whitespace());
        let (encoding, content) = match text.ok().filter(|it| encoding.is_some() || is_readable(it))
        {
            Some(text) => (encoding.unwrap_or(Encoding::Text), text.into()),
            None => (Encoding::Base64, BASE64_STANDARD.encode(part)),
        };
        Self { kind, encoding, content, size: all.len(), truncated: part.len() < all.len() }
    }
}

/// The body of a message that arrived over STOMP or HTTP, exactly as it was sent.
struct SentBody {
    octets: Bytes,
    /// Whether a structured body is written as plain JSON, and not in a typed or ActiveMQ form.
    is_plain: bool,
}

impl SentBody {
    /// `None` for a message that arrived over another protocol.
    fn of(message: &Message) -> Option<Self> {
        let tag = message.incoming().format.tag();
        let mut versions = Version::ALL.into_iter().zip(ferrymq_stomp::FORMATS);
        let (version, _) = versions.find(|(_, format)| format.tag() == tag)?;
        let mut decoder = Decoder::new(version, &no_limits());
        let frame = decoder.decode_whole(message.encoded().clone()).ok()?;
        let is_plain = frame.header("transformation").is_none()
            && frame.header("body-format").is_none_or(|format| format == "json");
        Some(Self { octets: frame.bytes().slice_ref(frame.body()), is_plain })
    }
}

/// The bytes that were sent as the body. A structured AMQP body has none, and is given as JSON.
pub(super) fn download(message: &Message) -> Bytes {
    if let Some(sent) = SentBody::of(message) {
        return sent.octets;
    }
    match octets(message).1 {
        Cow::Borrowed(octets) if message.encoded().as_ptr_range().contains(&octets.as_ptr()) => {
            message.encoded().slice_ref(octets)
        }
        octets => octets.into_owned().into(),
    }
}

/// The body as bytes, which for a structured one are JSON. They have an encoding if they are text.
pub fn octets(message: &Message) -> (Option<Encoding>, Cow<'_, [u8]>) {
    let value = match message.body() {
        Body::Message => return (Some(Encoding::Text), Cow::default()),
        Body::Text(text) => return (Some(Encoding::Text), text),
        Body::Bytes(octets) | Body::Serialized(octets) => return (None, octets),
        Body::Map(entries) => Value::Map(entries),
        Body::Stream(values) => Value::List(values),
        Body::Object(value) => value,
    };
    // The sender's own JSON keeps the digits that a conversion to doubles would round.
    let (encoding, text) = match SentBody::of(message) {
        Some(SentBody { octets, is_plain: true }) => (Encoding::Json, octets.into()),
        _ => to_json(&value),
    };
    (Some(encoding), text.into())
}

pub(super) fn properties(message: &Message) -> Vec<Field> {
    let mut fields = Vec::new();
    message.properties(|property| {
        fields.push(Field::new(property.name, &property.value));
        ControlFlow::Continue(())
    });
    fields
}

fn to_json(value: &Value<'_>) -> (Encoding, Vec<u8>) {
    let (encoding, form) = match json::fits_plain(value) {
        true => (Encoding::Json, Form::Plain),
        false => (Encoding::TypedJson, Form::Typed),
    };
    let mut text = Vec::new();
    json::write(&mut text, value, form);
    (encoding, text)
}
