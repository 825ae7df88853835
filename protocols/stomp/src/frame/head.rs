//! Reads the headers of a complete frame.

use std::borrow::Cow;
use std::ops::Range;

use ferrymq_jms::scan::find;
use ferrymq_jms::{Condition, Refusal};

use super::{Command, Version};

/// The command line, the header lines and the blank line of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Head<'a> {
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
    fn read(self, text: &str) -> Cow<'_, str> {
        if self == Self::Escaped && text.contains('\\') {
            unescape(text).into()
        } else {
            text.into()
        }
    }
}

impl<'a> Head<'a> {
    #[inline]
    pub(crate) fn new(text: &'a str, command: Command, version: Version) -> Self {
        let after_command = command.name().len();
        let crlf = text.as_bytes().get(after_command) == Some(&b'\r');
        let has_special = find(text.as_bytes(), 0, [b'\\', b'\r']).is_some();
        let encoding = match version {
            _ if command.is_handshake() => Encoding::Literal,
            Version::V1_0 => Encoding::Padded,
            _ if has_special => Encoding::Escaped,
            _ => Encoding::Literal,
        };
        // Before STOMP 1.2, a CR is part of the value, unless the command line also ends in CR LF.
        let strips_cr = has_special && (crlf || version == Version::V1_2 || command.is_handshake());
        Self {
            text,
            first: after_command + 1 + usize::from(crlf),
            has_special,
            strips_cr,
            encoding,
        }
    }

    /// Refuses an escape that STOMP does not define.
    #[inline]
    pub(super) fn check_escapes(&self) -> Result<(), Refusal> {
        let mut rest = if self.encoding == Encoding::Escaped { self.text } else { "" };
        while !rest.is_empty()
            && let Some((_, after)) = rest.split_once('\\')
        {
            let mut characters = after.chars();
            let escape = characters.next().unwrap_or_default();
            if unescaped(escape).is_none() {
                let reason = format!("a header has the undefined escape: backslash, {escape:?}");
                return Err(Condition::Malformed.because(reason));
            }
            rest = characters.as_str();
        }
        Ok(())
    }

    /// Returns the length of the head in bytes, which is the offset of the body.
    #[inline]
    pub fn size(&self) -> usize {
        self.text.len()
    }

    /// Returns the headers in order, including repeated ones.
    #[inline]
    pub fn headers(self) -> impl Iterator<Item = Header<'a>> {
        let mut start = self.first;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let next = |from| find(self.text.as_bytes(), from, [b':', b'\n']);
                let is_colon = |at: &usize| self.text.as_bytes()[*at] == b':';
                let colon = next(start).filter(is_colon)?;
                let mut end = next(colon + 1)?;
                let has_colons = is_colon(&end);
                if has_colons {
                    end = find(self.text.as_bytes(), end, [b'\n'])?;
                }
                let (mut name, mut value) =
                    (self.text.get(start..colon)?, self.text.get(colon + 1..end)?);
                let span = std::mem::replace(&mut start, end + 1)..end + 1;
                if self.strips_cr {
                    value = value.strip_suffix('\r').unwrap_or(value);
                }
                if self.encoding == Encoding::Padded {
                    (name, value) = (name.trim_ascii(), value.trim_ascii());
                }
                Some(Header {
                    name,
                    value,
                    span,
                    has_colons,
                    has_special: self.has_special,
                    encoding: self.encoding,
                })
            },
        )
    }

    /// Decodes the [raw value](Header::raw_value) of one of this head's headers.
    #[inline]
    pub(crate) fn decode_value(&self, raw: &'a str) -> Cow<'a, str> {
        self.encoding.read(raw)
    }

    /// Returns the value of the first header with this name.
    #[inline]
    pub fn get(self, name: &str) -> Option<Cow<'a, str>> {
        self.headers().find(|header| header.name() == name).map(|header| header.value())
    }
}

/// One header of a frame. Reading it allocates only if it contains an escape.
#[derive(Clone, Debug)]
pub struct Header<'a> {
    name: &'a str,
    value: &'a str,
    span: Range<usize>,
    /// Whether the value contains an unescaped colon.
    has_colons: bool,
    has_special: bool,
    encoding: Encoding,
}

impl<'a> Header<'a> {
    /// Returns the decoded name.
    #[inline]
    pub fn name(&self) -> Cow<'a, str> {
        self.encoding.read(self.name)
    }

    /// Returns the decoded value.
    #[inline]
    pub fn value(&self) -> Cow<'a, str> {
        self.encoding.read(self.value)
    }

    /// Returns the name as it was sent, with any escapes.
    #[inline]
    pub fn raw_name(&self) -> &'a str {
        self.name
    }

    /// Returns the value as it was sent, with any escapes, which
    /// [`Writer::raw`](super::Writer::raw) can write back.
    #[inline]
    pub fn raw_value(&self) -> &'a str {
        self.value
    }

    /// Returns the range of this header's line in the frame, if every STOMP version would encode
    /// the header as exactly those bytes.
    #[inline]
    pub(crate) fn portable_line(&self) -> Option<Range<usize>> {
        let exact = self.name.len() + self.value.len() + 2 == self.span.len();
        let has_special = |text: &str| self.has_special && text.contains(['\\', '\r']);
        (exact && !self.has_colons && !has_special(self.name) && !has_special(self.value))
            .then(|| self.span.clone())
    }
}

fn unescaped(escape: char) -> Option<char> {
    match escape {
        'n' => Some('\n'),
        'r' => Some('\r'),
        'c' => Some(':'),
        '\\' => Some('\\'),
        _ => None,
    }
}

pub(crate) fn unescape(mut text: &str) -> String {
    let mut meaning = String::with_capacity(text.len());
    while let Some((before, after)) = text.split_once('\\') {
        let mut characters = after.chars();
        meaning.push_str(before);
        meaning.extend(characters.next().and_then(unescaped));
        text = characters.as_str();
    }
    meaning + text
}
