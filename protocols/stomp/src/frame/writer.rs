//! Encodes frames. Header text is escaped, so that it cannot inject another header or frame.

use std::fmt;

use super::{Command, Version};

/// The bytes that end a frame. The line feed is optional in STOMP, but some clients need it.
pub const END: &[u8] = b"\0\n";

/// Marks the bytes that at least one version must escape. A table lookup is faster than five
/// comparisons.
const SPECIAL: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < table.len() {
        table[byte] = matches!(byte as u8, 0 | b'\n' | b'\r' | b':' | b'\\');
        byte += 1;
    }
    table
};

/// Appends one frame to a buffer. Add the headers first, and then call one of the methods that end
/// the head.
///
/// No version can encode a NUL in a header, so it is replaced by U+FFFD. STOMP 1.0 and the
/// handshake frames have no escapes. In those, a line break, or a colon in a name, is escaped as in
/// 1.2 anyway, and the peer reads the two characters of the escape literally.
#[derive(Debug)]
pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    version: Version,
}

impl<'a> Writer<'a> {
    /// Begins a frame.
    #[inline]
    pub fn new(out: &'a mut Vec<u8>, version: Version, command: Command) -> Self {
        out.extend_from_slice(command.name().as_bytes());
        out.push(b'\n');
        Self { out, version: if command.is_handshake() { Version::V1_0 } else { version } }
    }

    /// Continues a frame whose first lines are already in `out`.
    #[inline]
    pub(crate) fn resume(out: &'a mut Vec<u8>, version: Version) -> Self {
        Self { out, version }
    }

    /// Adds a header.
    #[inline]
    pub fn header(&mut self, name: &str, value: &str) -> &mut Self {
        self.header_bytes(name.as_bytes(), value.as_bytes())
    }

    /// Adds a header whose name and value need not be UTF-8.
    #[inline]
    pub fn header_bytes(&mut self, name: &[u8], value: &[u8]) -> &mut Self {
        let escapes_colons = self.version > Version::V1_0;
        self.name(name).escaped(value, escapes_colons).end_line()
    }

    /// Adds a header whose value is the `Display` output of `value`.
    pub fn display(&mut self, name: &str, value: impl fmt::Display) -> &mut Self {
        self.name(name.as_bytes()).displayed(value).end_line()
    }

    /// Adds a header whose name needs no escaping and whose value is a number.
    #[inline]
    pub fn number(&mut self, name: &str, value: impl itoa::Integer) -> &mut Self {
        self.raw(name, itoa::Buffer::new().format(value))
    }

    /// Adds a header that is already escaped for this version.
    #[inline]
    pub fn raw(&mut self, name: &str, value: &str) -> &mut Self {
        self.verbatim(name.as_bytes()).verbatim(b":").verbatim(value.as_bytes()).end_line()
    }

    /// Ends the frame with no body.
    #[inline]
    pub fn end(&mut self) {
        self.body(b"");
    }

    /// Ends the frame with a body. The body must not contain a NUL unless a `content-length` was
    /// added.
    #[inline]
    pub fn body(&mut self, body: &[u8]) {
        self.end_line().verbatim(body).verbatim(END);
    }

    /// Adds a `content-length`, and ends the frame with a body that may contain any bytes.
    #[inline]
    pub fn sized_body(&mut self, body: &[u8]) {
        self.number("content-length", body.len()).body(body);
    }

    /// Ends the head only. The caller appends the body and [`END`].
    #[inline]
    pub fn end_head(&mut self) {
        self.end_line();
    }

    /// Appends bytes of the head that are already escaped.
    #[inline]
    pub(crate) fn verbatim(&mut self, bytes: &[u8]) -> &mut Self {
        self.out.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub(crate) fn digits(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.verbatim(itoa::Buffer::new().format(number).as_bytes())
    }

    /// Appends a colon that is part of a value.
    #[inline]
    pub(crate) fn colon(&mut self) -> &mut Self {
        if self.version > Version::V1_0 { self.verbatim(b"\\c") } else { self.verbatim(b":") }
    }

    /// Escapes and appends part of a value.
    #[inline]
    pub(crate) fn text(&mut self, text: &str) -> &mut Self {
        self.escaped(text.as_bytes(), self.version > Version::V1_0)
    }

    /// Escapes and appends the `Display` output of `piece` as part of a value.
    pub(crate) fn displayed(&mut self, piece: impl fmt::Display) -> &mut Self {
        struct Escaping<'w, 'a>(&'w mut Writer<'a>);
        impl fmt::Write for Escaping<'_, '_> {
            fn write_str(&mut self, piece: &str) -> fmt::Result {
                self.0.text(piece);
                Ok(())
            }
        }
        fmt::write(&mut Escaping(self), format_args!("{piece}"))
            .expect("formatting a header value into a Vec cannot fail");
        self
    }

    #[inline]
    pub(crate) fn end_line(&mut self) -> &mut Self {
        self.out.push(b'\n');
        self
    }

    #[inline]
    fn name(&mut self, name: &[u8]) -> &mut Self {
        self.escaped(name, true).verbatim(b":")
    }

    #[inline]
    fn escaped(&mut self, bytes: &[u8], colons: bool) -> &mut Self {
        match bytes.iter().fold(false, |any, byte| any | SPECIAL[usize::from(*byte)]) {
            true => self.with_escapes(bytes, colons),
            false => self.verbatim(bytes),
        }
    }

    fn with_escapes(&mut self, mut rest: &[u8], colons: bool) -> &mut Self {
        while let Some(at) = rest.iter().position(|byte| SPECIAL[usize::from(*byte)]) {
            self.verbatim(&rest[..at]).escape(rest[at], colons);
            rest = &rest[at + 1..];
        }
        self.verbatim(rest)
    }

    #[inline]
    fn escape(&mut self, byte: u8, colons: bool) {
        match (byte, self.version) {
            (0, _) => self.verbatim("\u{fffd}".as_bytes()),
            (b'\n', _) => self.verbatim(b"\\n"),
            (b'\r', Version::V1_0 | Version::V1_2) => self.verbatim(b"\\r"),
            (b':', _) if colons => self.verbatim(b"\\c"),
            (b'\\', Version::V1_1 | Version::V1_2) => self.verbatim(b"\\\\"),
            _ => self.verbatim(&[byte]),
        };
    }
}
