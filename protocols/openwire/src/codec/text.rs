//! Java's modified UTF-8, in which NUL takes two bytes, and a character above U+FFFF is a pair of
//! three-byte surrogates. All other text is the same as in standard UTF-8.

use std::borrow::Cow;

use nom::Parser;
use nom::bytes::complete::take;
use simd_cesu8::mutf8;

use super::field::present;
use super::{Decode, Encode, Parsed};

/// A string field that is not decoded until it is needed, and is passed on exactly as it arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Text<'a>(pub &'a [u8]);

impl<'a> Text<'a> {
    /// Decodes the string.
    #[inline]
    pub fn decoded(self) -> Cow<'a, str> {
        decode(self.0)
    }
}

impl<'a> Decode<'a> for Text<'a> {
    #[inline(always)]
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        short(present(input)?.0).map(|(rest, bytes)| (rest, Self(bytes)))
    }
}

impl Encode for Text<'_> {
    #[inline(always)]
    fn encode(&self, out: &mut Vec<u8>) {
        true.encode(out);
        write_short(out, self.0);
    }
}

/// Decodes modified or standard UTF-8. What is neither, such as the half of a surrogate pair that a
/// Java string may hold, becomes U+FFFD.
#[inline]
pub(crate) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    mutf8::decode_lossy(bytes)
}

/// Returns whether encoded text has a character that the two forms write differently.
#[inline]
pub(crate) fn is_divergent(bytes: &[u8]) -> bool {
    !bytes.is_ascii() && matches!(decode(bytes), Cow::Owned(_))
        || bytes.iter().fold(false, |found, &byte| found | (byte == 0) | (byte >= 0xf0))
}

/// Encodes `text` as modified UTF-8.
#[inline]
pub(crate) fn encode(text: &str) -> Cow<'_, [u8]> {
    mutf8::encode(text)
}

/// Parses the bytes of a string that has a 16-bit length.
#[inline]
pub(crate) fn short(input: &[u8]) -> Parsed<'_, &[u8]> {
    let (input, length) = u16::decode(input)?;
    take(length).parse(input)
}

/// Writes encoded text with a 16-bit length. Longer text is cut before the first character that
/// does not fit.
#[inline]
pub(crate) fn write_short(out: &mut Vec<u8>, bytes: &[u8]) {
    let mut length = bytes.len().min(u16::MAX.into());
    // A continuation byte and the second half of a surrogate pair do not start a character.
    while length > 0 && matches!(bytes[length..], [0x80..=0xbf, ..] | [0xed, 0xb0..=0xbf, ..]) {
        length -= 1;
    }
    out.extend_from_slice(&(length as u16).to_be_bytes());
    out.extend_from_slice(&bytes[..length]);
}
