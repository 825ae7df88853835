//! Implements [`Format`] for STOMP: turns a `SEND` frame into a message, and reads the stored frame
//! as JMS headers, properties and a body.

use std::ops::ControlFlow;

use bytes::Bytes;
use ferrymq_jms::{
    Body, BodyType, Condition, Fields, Firing, Format, Id, IncomingMessage, Layout, Limits,
    Message, Property, Refusal, ReplyTo, Timestamp,
};

use super::header_index::HeaderIndex;
use super::reserved::ReservedHeader;
use super::send_frame::{SendFrame, format_tag};
use super::{body, firing, properties, validate};
use crate::Dialect;
use crate::frame::{Command, Decoder, Frame, Head, Version};
use crate::values::group_sequence;

/// The formats of messages that arrived over STOMP. There is one for each version, because the
/// versions escape headers differently.
pub static FORMATS: [&dyn Format; 3] =
    [&StompFormat(Version::V1_0), &StompFormat(Version::V1_1), &StompFormat(Version::V1_2)];

/// Validates a decoded `SEND` frame, and returns it as a message. The index is returned too,
/// because it holds the frame's `destination`, `transaction` and `receipt`.
#[inline(always)]
pub(crate) fn parse_send<'f>(
    frame: &Frame<'f>,
    version: Version,
    dialect: Dialect,
    limits: &Limits,
    now: Timestamp,
) -> Result<(IncomingMessage, HeaderIndex<'f>), Refusal> {
    let mut index = HeaderIndex::empty(frame.head());
    let (headers, layout) = validate::check_send(frame, &mut index, version, dialect, limits, now)?;
    let (format, encoded) = (FORMATS[version as usize], frame.bytes().clone());
    Ok((IncomingMessage { format, encoded, layout, headers, broker_annotations: None }, index))
}

/// Decodes one complete `SEND` frame from `bytes`, and validates it in the default dialect.
#[inline]
pub(crate) fn decode_send(
    bytes: Bytes,
    version: Version,
    limits: &Limits,
    now: Timestamp,
) -> Result<IncomingMessage, Refusal> {
    let mut decoder = Decoder::new(version, limits);
    let frame = decoder.decode_whole(bytes)?;
    if frame.command() != Command::Send {
        return Err(Condition::Malformed.because("the frame is not a SEND"));
    }
    Ok(parse_send(&frame, version, Dialect::Default, limits, now)?.0)
}

/// The format of the `SEND` frames of one STOMP version.
struct StompFormat(Version);

impl Format for StompFormat {
    fn validate(
        &self,
        encoded: Bytes,
        limits: &Limits,
        now: Timestamp,
    ) -> Result<IncomingMessage, Refusal> {
        decode_send(encoded, self.0, limits, now)
    }

    fn broker_sets_user_id(&self) -> bool {
        true
    }

    #[inline]
    fn tag(&self) -> u8 {
        format_tag(self.0)
    }

    fn protocol(&self) -> &'static str {
        "stomp"
    }

    fn layout(&self, encoded: &[u8]) -> Option<Layout> {
        let mut decoder = Decoder::new(self.0, &Limits::for_stored_messages());
        if decoder.measure(encoded).ok()?? != (Command::Send, encoded.len()) {
            return None;
        }
        let head = Head::new(&encoded[..decoder.head_size()], Command::Send, self.0);
        let index = HeaderIndex::of(head);
        Some(SendFrame::new(encoded, self.0, &index)?.layout())
    }

    fn fields<'a>(&self, message: &'a Message) -> Fields<'a> {
        let send = SendFrame::from_layout(message, self.0);
        if !send.has_fields && !message.headers().keyed {
            return Fields::default();
        }
        let index = send.header_index();
        // The content type of a structured body describes its JSON or XML encoding, which only
        // STOMP consumers receive.
        let structured = body::is_structured(message.headers().body_type, &index);
        let artemis_group = || message.headers().keyed.then(|| index.head.get("_AMQ_GROUP_ID"))?;
        Fields {
            message_id: index.get(ReservedHeader::SendersId).map(Id::from_text),
            correlation_id: index.get(ReservedHeader::CorrelationId).map(Id::from_text),
            reply_to: index
                .get(ReservedHeader::ReplyTo)
                .map(|address| ReplyTo { address, kind: None }),
            subject: index.get(ReservedHeader::Subject),
            content_type: index.get(ReservedHeader::ContentType).filter(|_| !structured),
            content_encoding: index.get(ReservedHeader::ContentEncoding),
            user_id: index.get(ReservedHeader::UserId),
            group_id: index.get(ReservedHeader::GroupId).or_else(artemis_group),
            group_sequence: index
                .parse(ReservedHeader::GroupSequence, group_sequence)
                .ok()
                .flatten(),
        }
    }

    fn properties<'a>(
        &self,
        message: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
        let send = SendFrame::from_layout(message, self.0);
        if !send.has_properties {
            return;
        }
        let types = send.declares_property_types.then(|| send.header_index());
        let types = types.and_then(|index| properties::Types::of(&index).ok());
        let _ =
            properties::read(send.head(), &types.unwrap_or_default()).flatten().try_for_each(visit);
    }

    fn encode_firing(&self, message: &Message, firing: &Firing) -> Bytes {
        firing::encode(SendFrame::from_layout(message, self.0), firing)
    }

    fn body<'a>(&self, message: &'a Message) -> Body<'a> {
        let send = SendFrame::from_layout(message, self.0);
        let octets = send.body();
        match message.headers().body_type {
            BodyType::Message => Body::Message,
            BodyType::Text => Body::Text(octets.into()),
            BodyType::Bytes => Body::Bytes(octets.into()),
            other => {
                body::decode(other, &send.header_index(), octets, &Limits::for_stored_messages())
                    .unwrap_or(Body::Bytes(octets.into()))
            }
        }
    }
}
