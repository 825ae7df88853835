//! A Java exception on the wire.

use std::borrow::Cow;

use super::field::present;
use super::{Decode, Encode, Parsed, decode};

/// The number of bytes that are kept of each string in a peer's exception.
const MAX_TEXT: usize = 1024;

/// An exception, as it is encoded when `StackTraceEnabled` is off: without stack frames or a cause.
///
/// A Java client constructs the class that an exception names. A name from a peer must therefore
/// only be logged, and never be sent to another client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exception<'a> {
    /// The full name of the Java class.
    pub class: Cow<'a, str>,
    /// The exception's message.
    pub message: Option<Cow<'a, str>>,
}

impl<'a> Decode<'a> for Exception<'a> {
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        let (input, (class, message)): (_, (Option<_>, Option<_>)) = decode(present(input)?.0)?;
        let class = class.map(shortened).unwrap_or_default();
        Ok((input, Self { class, message: message.map(shortened) }))
    }
}

impl Encode for Exception<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        (true, &self.class, &self.message).encode(out);
    }
}

fn shortened(text: Cow<'_, str>) -> Cow<'_, str> {
    match text.floor_char_boundary(MAX_TEXT) {
        end if end < text.len() => text[..end].to_owned().into(),
        _ => text,
    }
}
