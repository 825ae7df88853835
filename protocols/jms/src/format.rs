use std::borrow::Cow;
use std::ops::ControlFlow;

use bytes::Bytes;

use crate::{Id, IncomingMessage, Kind, Limits, Message, Refusal, Timestamp, Value};

/// The content type of a serialized Java object, which nothing here ever deserializes.
pub const SERIALIZED_OBJECT: &str = "application/x-java-serialized-object";

/// How the bytes of one protocol's messages are read as the model.
///
/// A message was validated on arrival, so reading it cannot fail. Callers use the methods of
/// [`Message`], which add what the broker has amended.
pub trait Format: Sync {
    /// Names the format in the journal, so it never changes. STOMP has 1 to 15, AMQP 16 to 31.
    fn tag(&self) -> u8;

    /// Whether the broker sets `JMSXUserID`. Otherwise it only checks what the sender has set.
    fn is_signed_by_broker(&self) -> bool {
        false
    }

    /// Validates a message from an export or another node, as if a client had just sent it.
    fn validate(
        &self,
        encoded: Bytes,
        limits: &Limits,
        now: Timestamp,
    ) -> Result<IncomingMessage, Refusal>;

    /// Finds the parts of a stored message again; `None` if the bytes are not of this format.
    fn layout(&self, encoded: &[u8]) -> Option<Layout>;

    /// The JMS headers that routing has no need of.
    fn fields<'a>(&self, message: &'a Message) -> Fields<'a>;

    /// Shows `visit` each property once, in the sender's order, until it breaks.
    fn properties<'a>(
        &self,
        message: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    );

    /// The body, as the type in [`Headers::body_type`](crate::Headers::body_type).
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

/// What a format noted about a message on arrival, such as where its parts begin, so that it
/// need not search for them again. Only that format knows the meaning. It is never stored.
pub type Layout = [u32; 6];

/// The JMS headers that stay in the sender's bytes until someone asks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields<'a> {
    /// The id that the sender chose.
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
    /// `JMSXGroupSeq`, which JMS makes an int and AMQP a uint with the same bits.
    pub group_sequence: Option<i32>,
}

/// Where replies go, as the sender spelled it.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplyTo<'a> {
    /// Text for [`Address::parse`](crate::Address::parse), though a sender may write anything.
    pub address: Cow<'a, str>,
    /// What a bare name means, if the sender said.
    pub kind: Option<Kind>,
}

/// An application property.
#[derive(Clone, Debug, PartialEq)]
pub struct Property<'a> {
    /// Its name.
    pub name: Cow<'a, str>,
    /// Its value, of a simple type.
    pub value: Value<'a>,
    /// False for text whose sender named no type, which a selector may read as another.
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

/// A message's body. Octets borrow from [`Message::encoded`] unless they were in pieces.
#[derive(Clone, Debug, PartialEq)]
pub enum Body<'a> {
    /// No body.
    Message,
    /// Valid UTF-8.
    Text(Cow<'a, [u8]>),
    /// Any octets.
    Bytes(Cow<'a, [u8]>),
    /// Entries in the sender's order.
    Map(Vec<(Value<'a>, Value<'a>)>),
    /// Values in order.
    Stream(Vec<Value<'a>>),
    /// An Object that holds a serialized Java object.
    Serialized(Cow<'a, [u8]>),
    /// An Object that holds a typed value.
    Object(Value<'a>),
}

/// Whether a body of this media type is UTF-8 text.
pub fn is_textual(content_type: &str) -> bool {
    // Most messages have one of these, which need no parsing.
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
