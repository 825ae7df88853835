//! Encodes the body of a message as OpenWire content, for one client's way of decoding text.

use std::borrow::Cow;

use bytes::Bytes;
use ferrymq_jms::{Body, BodyType, Limits, Message, SERIALIZED_OBJECT, Value, json};

use super::content;
use crate::codec::primitive::{self, TextForm};
use crate::codec::{WireMessage, length_prefixed, text, type_code};

/// The type and the content of a message for dispatch.
pub(super) enum Content<'a> {
    /// A plain message has none.
    None,
    /// Text that is the same in modified UTF-8, without its length.
    Text(&'a [u8]),
    /// Opaque bytes, and the type code of their message.
    Octets(u8, &'a [u8]),
    /// A type code followed by the content, which all consumers of the message share.
    Rendered(Bytes),
}

/// Translates the body of a message from another protocol.
#[inline]
pub(super) fn foreign<'a>(
    message: &'a Message,
    content_type: Option<&str>,
    form: TextForm,
) -> Content<'a> {
    let body_type = message.headers().body_type;
    let may_borrow = matches!(body_type, BodyType::Message | BodyType::Text | BodyType::Bytes)
        || content_type == Some(SERIALIZED_OBJECT);
    let mut body = may_borrow.then(|| message.body());
    match body {
        Some(Body::Message) => Content::None,
        Some(Body::Text(Cow::Borrowed(text))) if !text::is_divergent(text) => Content::Text(text),
        Some(Body::Bytes(Cow::Borrowed(bytes))) => Content::Octets(type_code::BYTES_MESSAGE, bytes),
        Some(Body::Serialized(Cow::Borrowed(bytes))) => {
            Content::Octets(type_code::OBJECT_MESSAGE, bytes)
        }
        _ => Content::Rendered(message.rendering(rendering_name(form), || {
            encode(body.take().unwrap_or_else(|| message.body()), form)
        })),
    }
}

/// Returns the body of an OpenWire map message with its text in `form`, unless it needs no change.
pub(super) fn recoded_map(
    message: &Message,
    wire: &WireMessage<'_>,
    form: TextForm,
) -> Option<Bytes> {
    let rendering = message.rendering(rendering_name(form), || {
        let (map, limits) = (content::plain(wire), &Limits::for_stored_messages());
        match primitive::check_map(&map, limits) {
            Ok(true) => primitive::read_map(&map, limits)
                .map_or(Bytes::new(), |entries| encode(Body::Map(entries), form)),
            _ => Bytes::new(),
        }
    });
    (!rendering.is_empty()).then_some(rendering)
}

fn rendering_name(form: TextForm) -> &'static str {
    match form {
        TextForm::Standard => "openwire",
        TextForm::Modified => "openwire-modified",
    }
}

/// Returns the bytes of [`Content::Rendered`].
fn encode(body: Body<'_>, form: TextForm) -> Bytes {
    let mut out = Vec::new();
    let write_text = |out: &mut Vec<u8>, string: &str| {
        length_prefixed(out, |out| out.extend_from_slice(&text::encode(string)));
    };
    out.push(type_code::MESSAGE);
    out[0] = match body {
        Body::Message | Body::Object(Value::Null) => type_code::MESSAGE,
        Body::Text(octets) => {
            write_text(&mut out, &String::from_utf8_lossy(&octets));
            type_code::TEXT_MESSAGE
        }
        Body::Bytes(octets) | Body::Object(Value::Binary(octets)) => {
            out.extend_from_slice(&octets);
            type_code::BYTES_MESSAGE
        }
        Body::Serialized(octets) => {
            out.extend_from_slice(&octets);
            type_code::OBJECT_MESSAGE
        }
        Body::Map(entries) | Body::Object(Value::Map(entries)) => {
            // A map whose keys do not all have different texts would lose entries.
            if json::repeated_key(&entries, json::Form::Plain).is_none() {
                primitive::write_map(&mut out, &entries, form);
                type_code::MAP_MESSAGE
            } else {
                write_text(&mut out, &json::to_text(&Value::Map(entries)));
                type_code::TEXT_MESSAGE
            }
        }
        Body::Stream(values) | Body::Object(Value::List(values) | Value::Array(_, values)) => {
            primitive::write_stream(&mut out, &values);
            type_code::STREAM_MESSAGE
        }
        // The broker cannot serialize a Java object, so a typed value is never an object message.
        Body::Object(value) => {
            write_text(&mut out, &primitive::as_text(&value));
            type_code::TEXT_MESSAGE
        }
    };
    out.into_boxed_slice().into()
}
