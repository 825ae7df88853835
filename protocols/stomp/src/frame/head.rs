//! Reads the headers of a complete frame.
//!
//! STOMP requires headers to be UTF-8 and defines four escapes, but real clients send other bytes
//! and unescaped backslashes. Every name and value therefore has a meaning, as bytes and as text.

use std::borrow::Cow;
use std::ops::Range;

use ferrymq_jms::scan::find;

use super::{Command, Version};

/// The command line, the header lines and the blank line of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Head<'a> {
    bytes: &'a [u8],
    /// The same as `bytes` if they are UTF-8, and otherwise empty.
    text: &'a str,
    /// The offset of the first header.
    first: usize,
    /// Whether the head contains a backslash or a CR.
    has_special: bool,
    /// Whether a CR at the end of a line is part of the line ending.
    strips_cr: bool,
    encoding: Encoding,
}

/// How header names and values are encoded: literally, with padding to trim (STOMP 1.0), or with
/// backslash escapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Encoding {
    Literal,
    Padded,
    Escaped,
}

impl Encoding {
    #[inline]
    fn decode(self, raw: &[u8]) -> Cow<'_, [u8]> {
        if self == Self::Escaped && raw.contains(&b'\\') { unescape(raw) } else { raw.into() }
    }
}

impl<'a> Head<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8], command: Command, version: Version) -> Self {
        let after_command = command.name().len();
        let line_end = bytes.iter().skip(after_command).take_while(|byte| **byte != b'\n');
        let (first, crlf) =
            line_end.fold((after_command + 1, false), |(at, _), byte| (at + 1, *byte == b'\r'));
        let has_special = find(bytes, 0, [b'\\', b'\r']).is_some();
        let encoding = match version {
            _ if command.is_handshake() => Encoding::Literal,
            Version::V1_0 => Encoding::Padded,
            _ if has_special => Encoding::Escaped,
            _ => Encoding::Literal,
        };
        // Before STOMP 1.2, a CR is part of the value, unless the command line also ends in CR LF.
        let strips_cr = has_special && (crlf || version == Version::V1_2 || command.is_handshake());
        let text = simdutf8::basic::from_utf8(bytes).unwrap_or_default();
        Self { bytes, text, first, has_special, strips_cr, encoding }
    }

    /// Returns the length of the head in bytes, which is the offset of the body.
    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the headers in order, including repeated ones.
    #[inline]
    pub fn headers(self) -> impl Iterator<Item = Header<'a>> {
        let mut start = self.first;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let next = |from| find(self.bytes, from, [b':', b'\n']);
                let is_colon = |at: &usize| self.bytes[*at] == b':';
                let colon = next(start).filter(is_colon)?;
                let mut end = next(colon + 1)?;
                let has_colons = is_colon(&end);
                if has_colons {
                    end = find(self.bytes, end, [b'\n'])?;
                }
                let (mut name, mut value) = (start..colon, colon + 1..end);
                let line = std::mem::replace(&mut start, end + 1)..end + 1;
                if self.strips_cr && self.bytes[end - 1] == b'\r' {
                    value.end -= 1;
                }
                if self.encoding == Encoding::Padded {
                    (name, value) = (trimmed(self.bytes, name), trimmed(self.bytes, value));
                }
                Some(Header { head: self, name, value, line, has_colons })
            },
        )
    }

    /// Returns the value of the first header with this name, which must need no escapes.
    #[inline]
    pub fn get(self, name: &str) -> Option<Cow<'a, str>> {
        let found = self.headers().find(|header| header.raw_name() == name.as_bytes());
        found.map(|header| header.value())
    }

    /// Decodes the name or value that is at `range` in the frame as text.
    #[inline(always)]
    pub(crate) fn text_at(&self, range: Range<usize>) -> Cow<'a, str> {
        match self.text.get(range.clone()) {
            Some(text) if self.encoding != Encoding::Escaped || !text.contains('\\') => text.into(),
            _ => to_text(self.encoding.decode(&self.bytes[range])),
        }
    }
}

/// One header of a frame. Reading it allocates only if it has an escape or is not UTF-8.
#[derive(Clone, Debug)]
pub struct Header<'a> {
    head: Head<'a>,
    name: Range<usize>,
    value: Range<usize>,
    line: Range<usize>,
    /// Whether the value contains an unescaped colon.
    has_colons: bool,
}

impl<'a> Header<'a> {
    /// Returns the decoded name. A byte that is not part of valid UTF-8 is read as ISO 8859-1.
    #[inline(always)]
    pub fn name(&self) -> Cow<'a, str> {
        self.head.text_at(self.name.clone())
    }

    /// Returns the decoded value. A byte that is not part of valid UTF-8 is read as ISO 8859-1.
    #[inline(always)]
    pub fn value(&self) -> Cow<'a, str> {
        self.head.text_at(self.value.clone())
    }

    /// Returns the decoded name and value as the bytes that the sender meant.
    #[inline]
    pub fn decoded_bytes(&self) -> (Cow<'a, [u8]>, Cow<'a, [u8]>) {
        (self.head.encoding.decode(self.raw_name()), self.head.encoding.decode(self.raw_value()))
    }

    /// Returns the name as it was sent, with any escapes.
    #[inline]
    pub fn raw_name(&self) -> &'a [u8] {
        &self.head.bytes[self.name.clone()]
    }

    /// Returns the value as it was sent, with any escapes.
    #[inline]
    pub fn raw_value(&self) -> &'a [u8] {
        &self.head.bytes[self.value.clone()]
    }

    /// Returns the value as it was sent, which [`Writer::raw`](super::Writer::raw) can write back.
    /// Returns `None` if it is not UTF-8.
    #[inline]
    pub fn raw_text(&self) -> Option<&'a str> {
        self.head.text.get(self.value.clone()).or_else(|| str::from_utf8(self.raw_value()).ok())
    }

    /// Returns whether the name may decode to the same text as a name that was sent differently.
    #[inline]
    pub(crate) fn has_ambiguous_name(&self) -> bool {
        let is_irregular = |byte: &u8| matches!(byte, b'\\' | b'\r' | 0x80..);
        (self.head.has_special || self.head.text.is_empty())
            && self.raw_name().iter().any(is_irregular)
    }

    /// Returns the range of the value in the frame, which [`Head::text_at`] decodes.
    #[inline]
    pub(crate) fn value_range(&self) -> Range<usize> {
        self.value.clone()
    }

    /// Returns the range of this header's line in the frame.
    #[inline]
    pub(crate) fn line(&self) -> Range<usize> {
        self.line.clone()
    }

    /// Returns the range of this header's line in the frame, if every STOMP version would encode
    /// the header as exactly those bytes.
    #[inline]
    pub(crate) fn portable_line(&self) -> Option<Range<usize>> {
        let exact = self.name.len() + self.value.len() + 2 == self.line.len();
        let is_special = |byte: &u8| matches!(byte, b'\\' | b'\r');
        let has_special =
            self.head.has_special && self.head.bytes[self.line()].iter().any(is_special);
        (exact && !self.has_colons && !has_special).then(|| self.line())
    }
}

/// Narrows `range` to leave out the white space at its ends.
#[inline]
fn trimmed(bytes: &[u8], range: Range<usize>) -> Range<usize> {
    let rest = bytes[range.clone()].trim_ascii_start();
    let start = range.end - rest.len();
    start..start + rest.trim_ascii_end().len()
}

/// Decodes the escapes of a name or value. An escape that STOMP does not define shows that the
/// sender escapes nothing, so the whole of `raw` is then literal: `App\new\Order` keeps its `\n`.
pub(crate) fn unescape(raw: &[u8]) -> Cow<'_, [u8]> {
    let (mut meaning, mut rest) = (Vec::with_capacity(raw.len()), raw);
    while let Some(backslash) = find(rest, 0, [b'\\']) {
        meaning.extend_from_slice(&rest[..backslash]);
        meaning.push(match rest.get(backslash + 1) {
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b'c') => b':',
            Some(b'\\') => b'\\',
            _ => return raw.into(),
        });
        rest = &rest[backslash + 2..];
    }
    meaning.extend_from_slice(rest);
    meaning.into()
}

/// Converts bytes to text. A byte that is not part of valid UTF-8 is read as ISO 8859-1.
pub(crate) fn to_text(bytes: Cow<'_, [u8]>) -> Cow<'_, str> {
    let repaired = |bytes: &[u8]| {
        let characters = bytes.utf8_chunks().flat_map(|chunk| {
            chunk.valid().chars().chain(chunk.invalid().iter().copied().map(char::from))
        });
        Cow::Owned(characters.collect())
    };
    match bytes {
        Cow::Borrowed(bytes) => str::from_utf8(bytes).map_or_else(|_| repaired(bytes), Cow::from),
        Cow::Owned(bytes) => {
            String::from_utf8(bytes).map_or_else(|error| repaired(error.as_bytes()), Cow::from)
        }
    }
}
