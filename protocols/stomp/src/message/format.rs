//! A stored `SEND` frame, read as the JMS model.

use super::Arrival;
use crate::Dialect;
use bytes::Bytes;
use ferrymq_jms::{IncomingMessage, Refusal, Timestamp};
use std::ops::ControlFlow;

use ferrymq_jms::{Body, BodyType, Fields, Format, Id, Layout, Limits, Message, Property, ReplyTo};

use super::draft::group_sequence;
use super::envelope::{Envelope, Notes};
use super::known::Known;
use super::{body, properties};
use crate::frame::{Command, Decoder, Head, Version};

/// The formats of messages that arrived over STOMP, one for each version's escaping.
pub static FORMATS: [&dyn Format; 3] =
    [&SendFrame(Version::V1_0), &SendFrame(Version::V1_1), &SendFrame(Version::V1_2)];

pub(super) fn of(version: Version) -> &'static dyn Format {
    FORMATS[version as usize]
}

/// A message was checked on arrival, under limits that may have been higher than today's.
pub(super) fn no_limits() -> Limits {
    let max = usize::MAX;
    Limits {
        message_size: max,
        header_size: max,
        header_count: max,
        nesting: max,
        elements: max,
        ..Limits::default()
    }
}

/// A message that arrived over STOMP.
#[derive(Clone, Copy)]
pub(super) struct Sent<'a> {
    pub(super) frame: &'a [u8],
    pub(super) notes: Notes,
    version: Version,
}

impl<'a> Sent<'a> {
    #[inline]
    pub(super) fn of(message: &'a Message) -> Option<Self> {
        let tag = message.incoming().format.tag();
        let version = Version::ALL.into_iter().find(|version| SendFrame(*version).tag() == tag)?;
        Some(SendFrame(version).open(message))
    }

    pub(super) fn head(&self) -> Head<'a> {
        let text = simdutf8::basic::from_utf8(&self.frame[..self.notes.head_size as usize]);
        Head::new(text.unwrap_or_default(), Command::Send, self.version)
    }

    pub(super) fn envelope(&self) -> Envelope<'a> {
        Envelope::of(self.head())
    }

    #[inline]
    pub(super) fn body(&self) -> &'a [u8] {
        &self.frame[self.notes.head_size as usize..self.frame.len() - 1]
    }
}

struct SendFrame(Version);

impl SendFrame {
    #[inline]
    fn open<'a>(&self, message: &'a Message) -> Sent<'a> {
        Sent { frame: message.encoded(), notes: message.incoming().layout.into(), version: self.0 }
    }
}

impl Format for SendFrame {
    fn validate(
        &self,
        encoded: Bytes,
        limits: &Limits,
        now: Timestamp,
    ) -> Result<IncomingMessage, Refusal> {
        Arrival { version: self.0, dialect: Dialect::default(), limits, now }.read_whole(encoded)
    }

    fn is_signed_by_broker(&self) -> bool {
        true
    }

    #[inline]
    fn tag(&self) -> u8 {
        match self.0 {
            Version::V1_0 => 1,
            Version::V1_1 => 2,
            Version::V1_2 => 3,
        }
    }

    fn layout(&self, encoded: &[u8]) -> Option<Layout> {
        let mut decoder = Decoder::new(self.0, &no_limits());
        if decoder.measure(encoded).ok()?? != (Command::Send, encoded.len()) {
            return None;
        }
        let text = str::from_utf8(&encoded[..decoder.head_size()]).ok()?;
        Some(Envelope::of(Head::new(text, Command::Send, self.0)).notes()?.into())
    }

    fn fields<'a>(&self, message: &'a Message) -> Fields<'a> {
        let sent = self.open(message);
        if !sent.notes.has_fields && !message.headers().keyed {
            return Fields::default();
        }
        let envelope = sent.envelope();
        // The content type of a structured body describes the JSON, which only STOMP gets.
        let structured = body::is_structured(message.headers().body_type, &envelope);
        let artemis_group =
            || message.headers().keyed.then(|| envelope.head.get("_AMQ_GROUP_ID"))?;
        Fields {
            message_id: envelope.get(Known::SendersId).map(Id::from_text),
            correlation_id: envelope.get(Known::CorrelationId).map(Id::from_text),
            reply_to: envelope.get(Known::ReplyTo).map(|address| ReplyTo { address, kind: None }),
            subject: envelope.get(Known::Subject),
            content_type: envelope.get(Known::ContentType).filter(|_| !structured),
            content_encoding: envelope.get(Known::ContentEncoding),
            user_id: envelope.get(Known::UserId),
            group_id: envelope.get(Known::GroupId).or_else(artemis_group),
            group_sequence: envelope.parse(Known::GroupSequence, group_sequence).ok().flatten(),
        }
    }

    fn properties<'a>(
        &self,
        message: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
        let sent = self.open(message);
        if !sent.notes.has_properties {
            return;
        }
        let types = sent.notes.declares_property_types.then(|| sent.envelope());
        let types = types.and_then(|envelope| properties::Types::of(&envelope).ok());
        let _ =
            properties::read(sent.head(), &types.unwrap_or_default()).flatten().try_for_each(visit);
    }

    fn body<'a>(&self, message: &'a Message) -> Body<'a> {
        let sent = self.open(message);
        let octets = sent.body();
        match message.headers().body_type {
            BodyType::Message => Body::Message,
            BodyType::Text => Body::Text(octets.into()),
            BodyType::Bytes => Body::Bytes(octets.into()),
            other => body::decode(other, &sent.envelope(), octets, &no_limits())
                .unwrap_or(Body::Bytes(octets.into())),
        }
    }
}
