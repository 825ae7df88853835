//! A message as the API and the console show it. Times are milliseconds since 1970.

use std::borrow::Cow;
use std::ops::ControlFlow;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ferrymq_jms::json::{self, Form};
use ferrymq_jms::{Body, Message, Timestamp, Value};
use ferrymq_router::manage::BrowsedMessage;
use ferrymq_stomp::frame::{Decoder, Version};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::views::messages::StateView;

/// A message, in a form that does not depend on the protocol by which it was sent.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MessageView {
    /// The id that the broker assigned to the message.
    pub id: String,
    /// The id that a published message had before it was moved out of its subscription and was
    /// given a new one.
    pub original_id: Option<String>,
    /// The address to which the message was sent or moved.
    pub destination: String,
    /// The format in which the message is stored: `amqp`, `openwire` or `stomp`. A message that was
    /// sent over HTTP is stored as `stomp`.
    pub format: String,
    /// The time at which the message reached the broker.
    pub arrived: i64,
    /// The size of the message in bytes, including its headers.
    pub size: usize,
    /// The number of earlier deliveries in which a consumer may have seen the message.
    pub redeliveries: u32,
    /// The JMS headers.
    pub headers: HeadersView,
    /// The application's properties.
    pub properties: Vec<Field>,
    /// The origin and the reason, if the message is a dead letter.
    pub dead_letter: Option<DeadLetterView>,
    /// The body, which may be truncated.
    pub body: BodyView,
}

/// A message together with its state in a queue or subscription.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueuedMessage {
    /// Whether the message is ready, delayed or unacknowledged.
    pub state: StateView,
    /// The position of the message. Pass it as `from` to find the message without a search, however
    /// long the queue is.
    pub cursor: String,
    /// The number of failed deliveries.
    pub failures: u16,
    /// The id of the consumer that holds the message, if it is unacknowledged.
    pub consumer: Option<u64>,
    /// The time at which the message becomes ready, if it is delayed.
    pub due: Option<i64>,
    /// The message itself.
    #[serde(flatten)]
    pub message: MessageView,
}

/// The JMS headers of a message.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HeadersView {
    /// Whether the sender asked for the message to survive a restart.
    pub persistent: bool,
    /// The priority, from 0 to 9.
    pub priority: u8,
    /// The time at which the message was sent, or its arrival time if the sender gave none.
    pub timestamp: i64,
    /// The time at which the message expires.
    pub expires: Option<i64>,
    /// The earliest time at which the message may be delivered.
    pub deliver_at: Option<i64>,
    /// The message id that the sender set.
    pub message_id: Option<String>,
    /// The id that relates the message to another, such as a reply to its request.
    pub correlation_id: Option<String>,
    /// The address to which a reply should be sent.
    pub reply_to: Option<String>,
    /// The JMS type, which AMQP calls the subject.
    #[serde(rename = "type")]
    pub subject: Option<String>,
    /// The MIME type of the body.
    pub content_type: Option<String>,
    /// The encoding that was applied to the body, such as `gzip`.
    pub content_encoding: Option<String>,
    /// The user id that the message carries.
    pub user_id: Option<String>,
    /// The message group to which the message belongs.
    pub group_id: Option<String>,
    /// The position of the message in its group.
    pub group_sequence: Option<i32>,
}

/// A named value with its type, such as a message property.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Field {
    /// The name of the field.
    pub name: String,
    /// The AMQP name of the value's type.
    #[serde(rename = "type")]
    pub kind: String,
    /// The value as plain JSON. Binary data is encoded as base64.
    pub value: serde_json::Value,
}

/// The origin of a dead letter, and the reason why it was dead-lettered.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterView {
    /// The address of the queue or topic that the message came from.
    pub origin: String,
    /// The id of the subscription that the message came from, if the origin is a topic.
    pub subscription: Option<u64>,
    /// The reason why the message was dead-lettered.
    pub reason: String,
    /// The expiry time that the message had before it was dead-lettered.
    pub expired: Option<i64>,
}

/// The body of a message, or the first part of it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BodyView {
    /// The type of the body: `message`, `text`, `bytes`, `map`, `stream` or `object`.
    #[serde(rename = "type")]
    pub kind: String,
    /// How `content` is encoded.
    pub encoding: Encoding,
    /// The body, up to the requested number of bytes.
    pub content: String,
    /// The size of the whole body in bytes, before any base64 encoding.
    pub size: usize,
    /// Whether `content` holds only the first part of the body.
    pub truncated: bool,
}

/// The encoding of a body's `content`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Encoding {
    /// The body is text, or bytes that are valid UTF-8 without control characters.
    Text,
    /// The body is binary, and is encoded as base64.
    Base64,
    /// The body is structured, and is written as plain JSON.
    Json,
    /// The body is structured, and is written as typed JSON because plain JSON would lose an entry.
    TypedJson,
}

impl MessageView {
    /// Creates the view of `message`, with at most `body_limit` bytes of its body.
    pub fn new(message: &Message, redeliveries: u32, body_limit: usize) -> Self {
        let metadata = message.metadata();
        let dead_letter =
            message.broker_annotations().and_then(|annotations| annotations.dead_letter.as_ref());
        Self {
            id: metadata.id.to_string(),
            original_id: message
                .broker_annotations()
                .and_then(|annotations| Some(annotations.original_id?.to_string())),
            destination: metadata.destination.to_string(),
            format: message.incoming().format.protocol().into(),
            arrived: metadata.arrived.millis(),
            size: message.encoded().len(),
            redeliveries,
            headers: HeadersView::new(message),
            properties: properties(message),
            dead_letter: dead_letter.map(|letter| DeadLetterView {
                origin: letter.origin.to_string(),
                subscription: letter.subscription,
                reason: letter.reason.clone(),
                expired: letter.expired.map(Timestamp::millis),
            }),
            body: BodyView::new(message, body_limit),
        }
    }
}

impl QueuedMessage {
    /// Creates the view of a browsed message, with at most `body_limit` bytes of its body.
    pub(crate) fn new(
        BrowsedMessage { message, at, attempts }: &BrowsedMessage,
        body_limit: usize,
    ) -> Self {
        Self {
            state: at.stage().into(),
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
    pub(crate) fn new(name: impl Into<String>, value: &Value<'_>) -> Self {
        let (_, text) = to_json(value);
        let value_as_json = serde_json::from_slice(&text).unwrap_or_default();
        Self { name: name.into(), kind: value.kind().name().into(), value: value_as_json }
    }
}

impl BodyView {
    pub(crate) fn new(message: &Message, limit: usize) -> Self {
        let kind = format!("{:?}", message.headers().body_type).to_lowercase();
        let (encoding, octets) = body_bytes(message);
        Self::of(kind, encoding, &octets, limit)
    }

    /// Creates the view of the first `limit` bytes. Without an `encoding`, the content is text if
    /// the bytes are readable, and base64 otherwise.
    pub(crate) fn of(kind: String, encoding: Option<Encoding>, bytes: &[u8], limit: usize) -> Self {
        let part = &bytes[..limit.min(bytes.len())];
        let text = match str::from_utf8(part) {
            // The limit has split a multi-byte character, so drop the partial character.
            Err(error) if error.error_len().is_none() && part.len() < bytes.len() => {
                str::from_utf8(&part[..error.valid_up_to()])
            }
            text => text,
        };
        let is_readable =
            |text: &&str| !text.contains(|c: char| c.is_control() && !c.is_whitespace());
        let (encoding, content) =
            match text.ok().filter(|text| encoding.is_some() || is_readable(text)) {
                Some(text) => (encoding.unwrap_or(Encoding::Text), text.into()),
                None => (Encoding::Base64, BASE64_STANDARD.encode(part)),
            };
        Self { kind, encoding, content, size: bytes.len(), truncated: part.len() < bytes.len() }
    }
}

/// The body of a message that arrived over STOMP or HTTP, exactly as it was sent.
struct SentBody {
    octets: Bytes,
    /// Whether a structured body is written as plain JSON, and not in a typed or ActiveMQ form.
    is_plain: bool,
}

impl SentBody {
    /// Returns `None` for a message that arrived over another protocol.
    fn of(message: &Message) -> Option<Self> {
        let tag = message.incoming().format.tag();
        let mut versions = Version::ALL.into_iter().zip(ferrymq_stomp::FORMATS);
        let (version, _) = versions.find(|(_, format)| format.tag() == tag)?;
        let mut decoder = Decoder::new(version, &ferrymq_jms::Limits::for_stored_messages());
        let frame = decoder.decode_whole(message.encoded().clone()).ok()?;
        let is_plain = frame.header("transformation").is_none()
            && frame.header("body-format").is_none_or(|format| format == "json");
        Some(Self { octets: frame.bytes().slice_ref(frame.body()), is_plain })
    }
}

/// Returns the bytes that were sent as the body. A structured AMQP body is converted to JSON.
pub(crate) fn download(message: &Message) -> Bytes {
    if let Some(sent) = SentBody::of(message) {
        return sent.octets;
    }
    match body_bytes(message).1 {
        Cow::Borrowed(octets) if message.encoded().as_ptr_range().contains(&octets.as_ptr()) => {
            message.encoded().slice_ref(octets)
        }
        octets => octets.into_owned().into(),
    }
}

/// Returns the body as bytes, with a structured body converted to JSON. The encoding is `None` for
/// a binary body.
pub fn body_bytes(message: &Message) -> (Option<Encoding>, Cow<'_, [u8]>) {
    let value = match message.body() {
        Body::Message => return (Some(Encoding::Text), Cow::default()),
        Body::Text(text) => return (Some(Encoding::Text), text),
        Body::Bytes(octets) | Body::Serialized(octets) => return (None, octets),
        Body::Map(entries) => Value::Map(entries),
        Body::Stream(values) => Value::List(values),
        Body::Object(value) => value,
    };
    // Prefer the sender's own JSON, which keeps the digits that a conversion to doubles would
    // round.
    let (encoding, text) = match SentBody::of(message) {
        Some(SentBody { octets, is_plain: true }) => (Encoding::Json, octets.into()),
        _ => to_json(&value),
    };
    (Some(encoding), text.into())
}

/// Returns the application properties of `message`.
pub(crate) fn properties(message: &Message) -> Vec<Field> {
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
