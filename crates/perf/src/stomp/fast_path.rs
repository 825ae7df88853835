//! A fast path for `MESSAGE` frames. The full decoder would take more than half of the generator's
//! time.
//!
//! The size and content of every body are known, so the end of a frame can be found without parsing
//! its headers. Any frame that fails here goes to the full decoder, which reports what is wrong
//! with it.

use memchr::memchr;
use memchr::memmem::Finder;

use super::ClientState;
use crate::options::Ack;
use crate::payload::Stamp;

/// An intact message, with the raw values of the headers that the client needs.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    pub(super) stamp: Stamp,
    pub(super) subscription: Option<&'a str>,
    pub(super) ack: Option<&'a str>,
}

pub(super) struct FastParser {
    blank_line: Finder<'static>,
    subscription: Finder<'static>,
    ack: Finder<'static>,
}

impl FastParser {
    pub(super) fn new() -> Self {
        let [blank_line, subscription, ack] =
            ["\n\n", "\nsubscription:", "\nack:"].map(Finder::new);
        Self { blank_line, subscription, ack }
    }

    /// Returns the message at the start of `input` and the size of its frame, or `None` if the full
    /// decoder must handle the frame.
    #[inline]
    pub(super) fn parse_fast<'a>(
        &self,
        input: &'a [u8],
        state: &ClientState<'_>,
    ) -> Option<(Message<'a>, usize)> {
        let frame = input.strip_prefix(b"\n").unwrap_or(input);
        if !frame.starts_with(b"MESSAGE\n") {
            return None;
        }
        let (head, rest) = frame.split_at(self.blank_line.find(frame)? + 2);
        let (body, rest) = rest.split_at_checked(state.shared.payload.size())?;
        let rest = rest.strip_prefix(b"\0").filter(|_| state.properties.recognizes(head))?;
        let header = |name: &Finder<'_>, needed: bool| {
            let line = &head[needed.then(|| name.find(head))?? + name.needle().len()..];
            let value = &line[..memchr(b'\n', line)?];
            str::from_utf8(value.strip_suffix(b"\r").unwrap_or(value)).ok()
        };
        let message = Message {
            stamp: state.shared.payload.decode(body)?,
            subscription: header(&self.subscription, state.subscriptions.len() != 1),
            ack: header(&self.ack, state.shared.options.ack != Ack::Settled),
        };
        Some((message, input.len() - rest.len()))
    }
}
