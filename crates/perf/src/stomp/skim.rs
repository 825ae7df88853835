//! A short cut past the decoder, which would take more of the generator's time than all else.
//!
//! We know what every body must be, so a `MESSAGE` needs no parsing to find its end. Whatever does
//! not pass here goes to the decoder, which says what is wrong with it.

use memchr::memchr;
use memchr::memmem::Finder;

use super::Session;
use crate::options::Ack;
use crate::payload::Stamp;

/// An intact message, with the raw values of those headers that the session needs.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    pub(super) stamp: Stamp,
    pub(super) subscription: Option<&'a str>,
    pub(super) ack: Option<&'a str>,
}

pub(super) struct Skimmer {
    blank_line: Finder<'static>,
    subscription: Finder<'static>,
    ack: Finder<'static>,
}

impl Skimmer {
    pub(super) fn new() -> Self {
        let [blank_line, subscription, ack] =
            ["\n\n", "\nsubscription:", "\nack:"].map(Finder::new);
        Self { blank_line, subscription, ack }
    }

    /// The message at the start of `input`, and how many bytes it takes there.
    #[inline]
    pub(super) fn skim<'a>(
        &self,
        input: &'a [u8],
        session: &Session<'_>,
    ) -> Option<(Message<'a>, usize)> {
        let frame = input.strip_prefix(b"\n").unwrap_or(input);
        if !frame.starts_with(b"MESSAGE\n") {
            return None;
        }
        let (head, rest) = frame.split_at(self.blank_line.find(frame)? + 2);
        let (body, rest) = rest.split_at_checked(session.shared.payload.size())?;
        let rest = rest.strip_prefix(b"\0").filter(|_| session.properties.recognizes(head))?;
        let header = |name: &Finder<'_>, needed: bool| {
            let line = &head[needed.then(|| name.find(head))?? + name.needle().len()..];
            let value = &line[..memchr(b'\n', line)?];
            str::from_utf8(value.strip_suffix(b"\r").unwrap_or(value)).ok()
        };
        let message = Message {
            stamp: session.shared.payload.decode(body)?,
            subscription: header(&self.subscription, session.subscriptions.len() != 1),
            ack: header(&self.ack, session.shared.options.ack != Ack::Settled),
        };
        Some((message, input.len() - rest.len()))
    }
}
