//! The [`Format`] trait, through which the broker reads a message in any protocol's encoding, and
//! the types that it returns.

use std::borrow::Cow;
use std::ops::ControlFlow;

use bytes::Bytes;

use crate::{Firing, Id, IncomingMessage, Kind, Limits, Message, Refusal, Timestamp, Value};

/// The content type of a serialized Java object. The broker never deserializes one.
pub const SERIALIZED_OBJECT: &str = "application/x-java-serialized-object";

/// Reads the encoded messages of one protocol as JMS headers, properties and a body.
///
/// A message is validated on arrival, so reading it cannot fail. Other code should call the methods
/// of [`Message`], which also apply the broker's annotations.
pub trait Format: Sync {
    /// Returns the number that identifies this format in the journal, which must never change.
    /// STOMP uses 1 to 7, OpenWire uses 8 to 15, and AMQP uses 16 to 31.
    fn tag(&self) -> u8;

    /// Returns the name of the format's protocol, in lower case.
    fn protocol(&self) -> &'static str;

    /// Returns whether the broker sets `JMSXUserID` on messages in this format. Otherwise the
    /// broker only checks the value that the sender set.
    fn broker_sets_user_id(&self) -> bool {
        false
    }

    /// Validates a message from an export or another node, as if a client had just sent it.
    fn validate(
        &self,
        encoded: Bytes,
        limits: &Limits,
        now: Timestamp,
    ) -> Result<IncomingMessage, Refusal>;

    /// Recomputes the [`Layout`] of a stored message. Returns `None` if the bytes are not in this
    /// format.
    fn layout(&self, encoded: &[u8]) -> Option<Layout>;

    /// Decodes the JMS header fields that are not in [`Headers`](crate::Headers).
    fn fields<'a>(&self, message: &'a Message) -> Fields<'a>;

    /// Calls `visit` once for each property, in the sender's order, until it returns `Break`.
    fn properties<'a>(
        &self,
        message: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    );

    /// Like [`Self::properties`], for the sender's message annotations, which only AMQP has.
    fn annotations<'a>(
        &self,
        _message: &'a Message,
        _visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
    }

    /// Encodes one firing of a scheduled message. It has the values of `firing`, and nothing that
    /// asks for a schedule or a delay. The default suits a format that can hold none of those.
    fn encode_firing(&self, message: &Message, _firing: &Firing) -> Bytes {
        message.encoded().clone()
    }

    /// Returns at most how many bytes the message has once its body is decompressed.
    fn decoded_size(&self, message: &Message) -> usize {
        message.encoded().len()
    }

    /// Decodes the body as the type in [`Headers::body_type`](crate::Headers::body_type).
    fn body<'a>(&self, message: &'a Message) -> Body<'a>;
}

/// The formats that a broker's messages may be in. The store and the router are given this list, so
/// that neither depends on a protocol.
#[derive(Clone, Copy)]
pub struct Formats(pub &'static [&'static dyn Format]);

impl Formats {
    /// Returns the format that has this [`Format::tag`].
    #[inline]
    pub fn by_tag(self, tag: u8) -> Option<&'static dyn Format> {
        self.0.iter().copied().find(|format| format.tag() == tag)
    }
}

/// Offsets and flags that a format records when a message arrives, so that it need not parse the
/// message again to find its parts. Only that format knows what they mean. A layout is never
/// stored.
pub type Layout = [u32; 6];

/// The JMS header fields that are decoded only on demand, by [`Message::fields`]. Those that
/// routing needs for every message are in [`Headers`](crate::Headers).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields<'a> {
    /// The message id that the sender chose. The broker's own id is a
    /// [`MessageId`](crate::MessageId).
    pub message_id: Option<Id<'a>>,
    /// `JMSCorrelationID`.
    pub correlation_id: Option<Id<'a>>,
    /// `JMSReplyTo`.
    pub reply_to: Option<ReplyTo<'a>>,
    /// `JMSType`.
    pub subject: Option<Cow<'a, str>>,
    /// The body's media type.
    pub content_type: Option<Cow<'a, str>>,
    /// The body's encoding, such as `gzip`.
    pub content_encoding: Option<Cow<'a, str>>,
    /// `JMSXUserID`.
    pub user_id: Option<Cow<'a, str>>,
    /// `JMSXGroupID`.
    pub group_id: Option<Cow<'a, str>>,
    /// `JMSXGroupSeq`. It is an int in JMS, and a uint with the same bits in AMQP.
    pub group_sequence: Option<i32>,
}

/// A reply-to address, as the sender spelled it.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplyTo<'a> {
    /// The text for [`Address::parse`](crate::Address::parse). It is not validated, so parsing may
    /// fail.
    pub address: Cow<'a, str>,
    /// The kind of destination that a name without a prefix means, if the sender specified it.
    pub kind: Option<Kind>,
}

/// An application property.
#[derive(Clone, Debug, PartialEq)]
pub struct Property<'a> {
    /// The property's name.
    pub name: Cow<'a, str>,
    /// The property's value, which is never a list, map or other compound value.
    pub value: Value<'a>,
    /// Whether the sender declared the value's type. A selector may read an untyped string as a
    /// number or a boolean.
    pub typed: bool,
}

/// The six JMS message types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is JMS's interface of that name")]
pub enum BodyType {
    Message,
    Text,
    Bytes,
    Map,
    Stream,
    Object,
}

/// A decoded message body. Its bytes borrow from [`Message::encoded`], unless the body arrived in
/// several pieces, compressed or in another encoding.
#[derive(Clone, Debug, PartialEq)]
pub enum Body<'a> {
    /// A plain JMS `Message`, which has no body.
    Message,
    /// The body of a `TextMessage`, which is valid UTF-8.
    Text(Cow<'a, [u8]>),
    /// The body of a `BytesMessage`.
    Bytes(Cow<'a, [u8]>),
    /// The entries of a `MapMessage`, in the sender's order.
    Map(Vec<(Value<'a>, Value<'a>)>),
    /// The values of a `StreamMessage`.
    Stream(Vec<Value<'a>>),
    /// An `ObjectMessage` that holds a serialized Java object.
    Serialized(Cow<'a, [u8]>),
    /// An `ObjectMessage` that holds a typed value.
    Object(Value<'a>),
}

/// Returns whether a body with this content type is UTF-8 text.
pub fn is_textual(content_type: &str) -> bool {
    // Most messages have one of these content types, which need no parsing.
    if matches!(content_type, "text/plain" | "text/plain;charset=utf-8" | "application/json") {
        return true;
    }
    let mut parts = content_type.split(';');
    let Some((kind, subtype)) = parts.next().and_then(|media| media.trim().split_once('/')) else {
        return false;
    };
    let among = |text: &str, names: &[&str]| names.iter().any(|n| text.eq_ignore_ascii_case(n));
    let textual = among(kind, &["text"])
        || among(kind, &["application"])
            && match subtype.rsplit_once('+') {
                Some((_, suffix)) => among(suffix, &["xml", "json"]),
                None => among(subtype, &["xml", "json", "javascript", "ecmascript", "xml-dtd"]),
            };
    textual
        && parts.filter_map(|parameter| parameter.split_once('=')).all(|(name, value)| {
            !among(name.trim(), &["charset"])
                || among(value.trim().trim_matches('"'), &["utf-8", "utf8", "us-ascii"])
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_utf8_text_types_are_textual() {
        for yes in ["text/plain", "Text/CSV; Charset=\"UTF-8\"", "application/problem+json"] {
            assert!(is_textual(yes), "{yes}");
        }
        for no in ["", "text", "image/svg+xml", "application/pdf", "text/plain;charset=utf-16"] {
            assert!(!is_textual(no), "{no}");
        }
    }
}
