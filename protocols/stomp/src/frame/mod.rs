//! The STOMP codec, for clients and servers alike.
//!
//! ```
//! use bytes::BytesMut;
//! use ferrymq_jms::Limits;
//! use ferrymq_stomp::frame::{Command, Decoder, Version, Writer};
//!
//! let mut wire = Vec::new();
//! Writer::new(&mut wire, Version::V1_2, Command::Send)
//!     .header("destination", "/queue/a:b")
//!     .sized_body(b"hello");
//! assert_eq!(wire, b"SEND\ndestination:/queue/a\\cb\ncontent-length:5\n\nhello\0\n");
//!
//! let mut input = BytesMut::from(&wire[..]);
//! let mut decoder = Decoder::new(Version::V1_2, &Limits::default());
//! while let Some(frame) = decoder.decode(&mut input)? {
//!     assert_eq!(frame.command(), Command::Send);
//!     assert_eq!(frame.header("destination").as_deref(), Some("/queue/a:b"));
//!     assert_eq!(frame.body(), b"hello");
//! }
//! # Ok::<(), ferrymq_jms::Refusal>(())
//! ```

mod decoder;
mod head;
#[cfg(test)]
mod tests;
mod writer;

use std::borrow::Cow;

use bytes::Bytes;

pub use decoder::Decoder;
pub use head::{Head, Header};
pub(crate) use head::{to_text, unescape};
pub use writer::{END, Writer};

/// The bytes of a heart-beat.
pub const HEART_BEAT: &[u8] = b"\n";

/// The versions of STOMP. They differ in how headers are encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    /// STOMP 1.0 has no escapes, and padding around names and values is trimmed.
    V1_0,
    /// STOMP 1.1 escapes line feed, colon and backslash.
    V1_1,
    /// STOMP 1.2 also escapes carriage return, because lines may end in CR LF.
    V1_2,
}

impl Version {
    /// Every version, oldest first.
    pub const ALL: [Self; 3] = [Self::V1_0, Self::V1_1, Self::V1_2];

    /// Returns the version as `accept-version` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::V1_0 => "1.0",
            Self::V1_1 => "1.1",
            Self::V1_2 => "1.2",
        }
    }

    /// Returns the version that has this [name](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|version| version.name() == name)
    }
}

macro_rules! commands {
    ($($variant:ident $name:literal)*) => {
        /// The command of a frame.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Command {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Command {
            /// Returns the command as it is spelled in a frame.
            #[inline]
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            #[inline]
            fn named(name: &[u8]) -> Option<Self> {
                $(if name == $name.as_bytes() {
                    return Some(Self::$variant);
                })*
                None
            }
        }
    };
}

commands! {
    Send "SEND" Message "MESSAGE" Ack "ACK" Receipt "RECEIPT" Nack "NACK"
    Begin "BEGIN" Commit "COMMIT" Abort "ABORT"
    Subscribe "SUBSCRIBE" Unsubscribe "UNSUBSCRIBE"
    Connect "CONNECT" Stomp "STOMP" Connected "CONNECTED" Disconnect "DISCONNECT" Error "ERROR"
}

impl Command {
    /// Returns whether the frame is sent before a version is negotiated, so that it has no escapes.
    fn is_handshake(self) -> bool {
        matches!(self, Self::Connect | Self::Stomp | Self::Connected)
    }

    /// Returns whether STOMP lets the frame have a body.
    #[inline]
    fn has_body(self) -> bool {
        matches!(self, Self::Send | Self::Message | Self::Error)
    }
}

/// A complete, well-formed frame that borrows the bytes it was decoded from.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    command: Command,
    bytes: &'a Bytes,
    head: Head<'a>,
}

impl<'a> Frame<'a> {
    /// Returns the frame's command.
    #[inline]
    pub fn command(&self) -> Command {
        self.command
    }

    /// Returns all bytes of the frame, from the command to the final NUL.
    #[inline]
    pub fn bytes(&self) -> &'a Bytes {
        self.bytes
    }

    /// Returns the part of the frame before the body.
    #[inline]
    pub fn head(&self) -> Head<'a> {
        self.head
    }

    /// Returns the headers in order, including repeated ones.
    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        self.head.headers()
    }

    /// Returns the value of the first header with this name. STOMP ignores later ones.
    #[inline]
    pub fn header(&self, name: &str) -> Option<Cow<'a, str>> {
        self.head.get(name)
    }

    /// Returns the body.
    #[inline]
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[self.head.size()..self.bytes.len() - 1]
    }

    /// Returns whether the frame lacks its NUL, so that the next frame has become its body.
    #[inline]
    pub(crate) fn swallows_next_frame(&self) -> bool {
        let first_word = || self.body().trim_ascii_start().split(u8::is_ascii_whitespace).next();
        !self.command.has_body()
            && !self.body().is_empty()
            && first_word().and_then(Command::named).is_some()
    }
}
