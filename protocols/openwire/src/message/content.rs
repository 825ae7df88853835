//! Reads the content of a message, which may be compressed.

use std::borrow::Cow;
use std::io::{self, Read};

use ferrymq_jms::{Body, BodyType, Condition, Limits, Refusal, Value};
use flate2::bufread::ZlibDecoder;

use crate::codec::primitive::{read_map, read_stream};
use crate::codec::{WireMessage, text, type_code};

/// The size of the length that precedes a text, and the zlib stream of a bytes message.
pub(super) const LENGTH_PREFIX: usize = 4;

/// A deflate stream expands to at most this many times its size.
pub(super) const MAX_EXPANSION: usize = 1032;

/// Returns the type of a message's body.
#[inline]
pub(super) fn body_type(code: u8) -> BodyType {
    match code {
        type_code::TEXT_MESSAGE => BodyType::Text,
        type_code::BYTES_MESSAGE => BodyType::Bytes,
        type_code::MAP_MESSAGE => BodyType::Map,
        type_code::STREAM_MESSAGE => BodyType::Stream,
        type_code::OBJECT_MESSAGE => BodyType::Object,
        _ => BodyType::Message,
    }
}

/// Returns the zlib stream of a message that has a compressed body.
#[inline]
pub(super) fn compressed<'a>(message: &WireMessage<'a>) -> Option<&'a [u8]> {
    let content = message.content.filter(|_| message.tail.compressed)?;
    let start = if message.type_code == type_code::BYTES_MESSAGE { LENGTH_PREFIX } else { 0 };
    content.get(start..).filter(|stream| !stream.is_empty())
}

/// Decompresses `stream` into `sink`, and returns its size, which must not pass `limit`.
pub(super) fn inflate(
    stream: &[u8],
    sink: &mut impl io::Write,
    limit: usize,
) -> Result<usize, Refusal> {
    let mut plain = ZlibDecoder::new(stream).take((limit as u64).saturating_add(1));
    match io::copy(&mut plain, sink) {
        Ok(size) if size <= limit as u64 => Ok(size as usize),
        Ok(_) => Err(Condition::TooLarge
            .because(format!("a compressed message expands past the limit of {limit} bytes"))),
        Err(error) => {
            Err(Condition::Malformed.because(format!("a compressed body is damaged: {error}")))
        }
    }
}

/// Returns the content of a stored message, without any compression.
pub(super) fn plain<'a>(message: &WireMessage<'a>) -> Cow<'a, [u8]> {
    match compressed(message) {
        None if message.tail.compressed => Cow::Borrowed(&[]),
        None => message.content.unwrap_or_default().into(),
        Some(stream) => {
            let mut content = Vec::new();
            inflate(stream, &mut content, usize::MAX).expect("a validated body can be inflated");
            content.into()
        }
    }
}

/// Decodes the body of a stored message.
pub(super) fn body<'a>(message: &WireMessage<'a>, body_type: BodyType) -> Body<'a> {
    let (content, limits) = (plain(message), &Limits::for_stored_messages());
    let structured = match (body_type, content) {
        (BodyType::Message, _) => Ok(Body::Message),
        (BodyType::Bytes, content) => Ok(Body::Bytes(content)),
        (BodyType::Object, content) => Ok(Body::Serialized(content)),
        (BodyType::Text, content) => Ok(Body::Text(utf8(content))),
        (BodyType::Map, Cow::Borrowed(map)) => read_map(map, limits).map(Body::Map),
        (BodyType::Map, Cow::Owned(map)) => read_map(&map, limits).map(|entries| {
            let owned =
                |(key, value): (Value<'_>, Value<'_>)| (key.into_owned(), value.into_owned());
            Body::Map(entries.into_iter().map(owned).collect())
        }),
        (BodyType::Stream, Cow::Borrowed(stream)) => read_stream(stream, limits).map(Body::Stream),
        (BodyType::Stream, Cow::Owned(stream)) => read_stream(&stream, limits)
            .map(|values| Body::Stream(values.into_iter().map(Value::into_owned).collect())),
    };
    structured.expect("a validated body can be decoded")
}

/// Returns the content of a text message as standard UTF-8.
fn utf8(content: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    let start = LENGTH_PREFIX.min(content.len());
    if let Cow::Owned(converted) = text::decode(&content[start..]) {
        return converted.into_bytes().into();
    }
    match content {
        Cow::Borrowed(content) => content[start..].into(),
        Cow::Owned(mut content) => {
            content.drain(..start);
            content.into()
        }
    }
}
