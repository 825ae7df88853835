//! Writes a delivery as a `MESSAGE` frame for a subscriber, or as a `SEND` frame for a bridge's
//! remote broker.

use std::borrow::Cow;

use bytes::Bytes;
use ferrymq_jms::bridge::VIA_PROPERTY;
use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{
    Address, Body, BodyType, DeadLetter, Delivery, Headers, Id, Message, MessageId, Output,
    SERIALIZED_OBJECT, is_textual,
};
use memchr::memchr;

use super::body::{self, BodyEncodings, Rendering};
use super::reserved::ReservedHeader;
use super::send_frame::SendFrame;
use super::translate::{self, Recipient};
use crate::Dialect;
use crate::frame::{Command, END, Version, Writer};

const PLAIN_TEXT: &str = "text/plain;charset=utf-8";
const ORIGINAL_DESTINATION: &str = "original-destination";

/// Writes the messages of one subscription or outbound bridge.
pub(crate) struct MessageWriter {
    version: Version,
    dialect: Dialect,
    encodings: BodyEncodings,
    /// The start of each `MESSAGE` frame: the command, and the headers that never vary.
    frame_start: Vec<u8>,
    destination_header: DestinationHeader,
    /// Whether the client consumes from a virtual topic's queue, such as
    /// `Consumer.q.VirtualTopic.x`. ActiveMQ names the topic in `original-destination` for it.
    is_virtual_topic: bool,
    /// The text before the delivery tag in the `ack` header, or `None` if that header is not
    /// written.
    ack: Option<Box<str>>,
}

/// How the `destination` header is written.
enum DestinationHeader {
    /// It repeats the text of the `SUBSCRIBE`, and is part of `frame_start`.
    AsSubscribed,
    /// It has the prefix that a wildcard subscriber used, followed by the concrete name.
    Prefixed(Box<str>),
    Canonical,
    /// It is an address on a bridge's remote broker, and is part of these first lines of each
    /// `SEND`.
    Remote(Vec<u8>),
}

impl HeapSize for MessageWriter {
    fn heap_size(&self) -> usize {
        let destination = match &self.destination_header {
            DestinationHeader::AsSubscribed | DestinationHeader::Canonical => 0,
            DestinationHeader::Prefixed(prefix) => prefix.heap_size(),
            DestinationHeader::Remote(start) => start.buffer_size(),
        };
        self.frame_start.buffer_size() + destination + self.ack.heap_size()
    }
}

impl MessageWriter {
    /// Creates the writer for a subscription to `address`, which the client spelled as
    /// `destination`.
    pub(crate) fn new(
        version: Version,
        dialect: Dialect,
        id: Option<&str>,
        destination: &str,
        address: &Address,
    ) -> Self {
        let destination_header = match address.targets() {
            [one] if !one.destination.is_pattern() => DestinationHeader::AsSubscribed,
            [one] => destination
                .strip_suffix(one.destination.name())
                .map_or(DestinationHeader::Canonical, |prefix| {
                    DestinationHeader::Prefixed(prefix.into())
                }),
            _ => DestinationHeader::Canonical,
        };
        let mut frame_start = Vec::new();
        let mut frame = Writer::new(&mut frame_start, version, Command::Message);
        if let Some(id) = id {
            frame.header(ReservedHeader::Subscription.name(), id);
        }
        if matches!(destination_header, DestinationHeader::AsSubscribed) {
            frame.header(ReservedHeader::Destination.name(), destination);
        }
        frame_start.shrink_to_fit();
        let has_subscription = address.targets().iter().any(|target| target.subscription.is_some());
        Self {
            version,
            dialect,
            encodings: BodyEncodings::default(),
            frame_start,
            destination_header,
            is_virtual_topic: has_subscription && !destination.contains("::"),
            ack: None,
        }
    }

    /// Creates the writer for an outbound bridge, whose `SEND` frames begin with `start`.
    pub(crate) fn for_bridge(version: Version, dialect: Dialect, start: Vec<u8>) -> Self {
        Self {
            version,
            dialect,
            encodings: BodyEncodings::default(),
            frame_start: Vec::new(),
            destination_header: DestinationHeader::Remote(start),
            is_virtual_topic: false,
            ack: None,
        }
    }

    pub(crate) fn with_encodings(self, encodings: BodyEncodings) -> Self {
        Self { encodings, ..self }
    }

    /// Adds an `ack` header to each message. Its value is `prefix`, which must need no escaping,
    /// followed by the delivery tag.
    pub(crate) fn with_ack(self, prefix: &str) -> Self {
        Self { ack: Some(format!("{}:{prefix}", ReservedHeader::Ack.name()).into()), ..self }
    }

    /// Writes one delivery.
    #[inline]
    pub(crate) fn write(&self, output: &mut Output, delivery: &Delivery) {
        let send = SendFrame::of(&delivery.message);
        match (self.encodings.render(&delivery.message, send.as_ref()), &send) {
            (None, Some(send)) => self.forward(output, delivery, send),
            (None, None) => self.translate(output, delivery),
            (Some(rendering), _) => {
                self.write_rendered(output, delivery, send.as_ref(), &rendering)
            }
        }
        output.retain_until_written(&delivery.message);
    }

    /// Writes a delivery as a `SEND` whose receipt id is the delivery tag. `via` is written first,
    /// so it overrides the same header in the message.
    #[inline]
    pub(crate) fn write_send(&self, output: &mut Output, delivery: &Delivery, via: Option<&str>) {
        let DestinationHeader::Remote(start) = &self.destination_header else { return };
        let mut frame = Writer::resume(output.frames(), self.version);
        frame.verbatim(start).number(ReservedHeader::Receipt.name(), delivery.tag);
        if let Some(via) = via {
            frame.header(VIA_PROPERTY, via);
        }
        self.write(output, delivery);
    }

    /// Writes the frame with which ActiveMQ tells a browser that it has seen every message.
    pub(crate) fn write_end_of_browsing(&self, output: &mut Output, destination: &str) {
        let mut frame = self.open(output.frames());
        if !matches!(self.destination_header, DestinationHeader::AsSubscribed) {
            frame.header(ReservedHeader::Destination.name(), destination);
        }
        frame.raw(ReservedHeader::MessageId.name(), "0").raw("browser", "end").end();
        output.end_frame();
    }

    /// Writes a message that arrived over STOMP, with its body unchanged.
    #[inline]
    fn forward(&self, output: &mut Output, delivery: &Delivery, send: &SendFrame<'_>) {
        let message = &delivery.message;
        let id = if send.has_senders_id { message.fields().message_id } else { None };
        let mut frame = self.begin(output.frames(), delivery, id.as_ref(), send.body());
        if !send.declares_type {
            let policy_type = message
                .broker_annotations()
                .and_then(|annotations| annotations.content_type.as_deref());
            let textual = policy_type.map_or(send.textual, is_textual);
            self.write_body_type(&mut frame, message.headers().body_type, textual);
        }
        translate::copy(&mut frame, message, send, true, self.recipient());
        finish(output, message.encoded(), send.body());
    }

    /// Writes a message that arrived over another protocol, and whose body needs no encoding.
    fn translate(&self, output: &mut Output, delivery: &Delivery) {
        let message = &delivery.message;
        let fields = message.fields();
        let given = fields.content_type.as_deref();
        let joined = message.shared_octets();
        let body = match (&joined, message.headers().body_type) {
            (None, _) => message.body(),
            (Some(octets), BodyType::Text) => Body::Text(octets[..].into()),
            (Some(octets), BodyType::Bytes) => Body::Bytes(octets[..].into()),
            (Some(octets), _) => Body::Serialized(octets[..].into()),
        };
        let (octets, content_type) = match body {
            Body::Text(octets) => (octets, given.or(Some(PLAIN_TEXT))),
            Body::Bytes(octets) => (octets, given),
            Body::Serialized(octets) => (octets, Some(SERIALIZED_OBJECT)),
            _ => (Cow::default(), given),
        };
        let mut frame = self.begin(output.frames(), delivery, fields.message_id.as_ref(), &octets);
        if let Some(content_type) = content_type {
            frame.header(ReservedHeader::ContentType.name(), content_type);
        }
        let textual = content_type.is_some_and(is_textual);
        self.write_body_type(&mut frame, message.headers().body_type, textual);
        translate::from_model(&mut frame, message, &fields, self.dialect, self.recipient());
        finish(output, joined.as_ref().unwrap_or(message.encoded()), &octets);
    }

    /// Writes a message whose structured body has been encoded for this subscriber.
    fn write_rendered(
        &self,
        output: &mut Output,
        delivery: &Delivery,
        send: Option<&SendFrame<'_>>,
        rendering: &Rendering,
    ) {
        let message = &delivery.message;
        let fields = message.fields();
        let id = fields.message_id.as_ref();
        let mut frame = self.begin(output.frames(), delivery, id, rendering.octets());
        rendering.describe(&mut frame, message.headers().body_type);
        match send {
            Some(send) => translate::copy(&mut frame, message, send, false, self.recipient()),
            None => {
                translate::from_model(&mut frame, message, &fields, self.dialect, self.recipient())
            }
        }
        finish(output, rendering.owner(), rendering.octets());
    }

    #[inline]
    fn recipient(&self) -> Recipient {
        match self.destination_header {
            DestinationHeader::Remote(_) => Recipient::Broker,
            _ => Recipient::Subscriber,
        }
    }

    #[inline]
    fn open<'o>(&self, out: &'o mut Vec<u8>) -> Writer<'o> {
        out.extend_from_slice(&self.frame_start);
        Writer::resume(out, self.version)
    }

    /// Starts a frame with the headers that the broker sets. They come first, so that no header
    /// from the sender can override them.
    #[inline]
    fn begin<'o>(
        &self,
        out: &'o mut Vec<u8>,
        delivery: &Delivery,
        senders_id: Option<&Id<'_>>,
        body: &[u8],
    ) -> Writer<'o> {
        let Delivery { message, redeliveries, tag, .. } = delivery;
        let (headers, metadata) = (message.headers(), message.metadata());
        let mut frame = self.open(out);
        match &self.destination_header {
            DestinationHeader::AsSubscribed | DestinationHeader::Remote(_) => &mut frame,
            // A name with these characters would be parsed as address syntax after the prefix.
            DestinationHeader::Prefixed(prefix)
                if !metadata.destination.name().contains([',', '%', '?', ':']) =>
            {
                frame
                    .verbatim(b"destination:")
                    .text(prefix)
                    .text(metadata.destination.name())
                    .end_line()
            }
            _ => frame.display(ReservedHeader::Destination.name(), &metadata.destination),
        };
        let is_bridge = matches!(self.destination_header, DestinationHeader::Remote(_));
        if !is_bridge {
            write_message_id(&mut frame, metadata.id, senders_id);
        }
        if let Some(ack) = &self.ack {
            frame.verbatim(ack.as_bytes()).digits(*tag).end_line();
        }
        if self.needs_content_length(headers.body_type, body) {
            frame.verbatim(b"content-length:").digits(body.len()).end_line();
        }
        match is_bridge {
            false => write_delivery_headers(&mut frame, message, *redeliveries),
            true => write_bridge_headers(&mut frame, message),
        }
        if let Some(broker_annotations) = message.broker_annotations() {
            if let Some(id) = broker_annotations.original_id {
                frame.display("original-message-id", id);
            }
            if let Some(dead_letter) = &broker_annotations.dead_letter {
                write_dead_letter(&mut frame, dead_letter);
            }
        }
        if self.is_virtual_topic && metadata.destination.kind().is_topic() {
            frame.display(ORIGINAL_DESTINATION, &metadata.destination);
        }
        frame
    }

    /// Returns whether to write `content-length`. Programs written for STOMP 1.0 or ActiveMQ treat
    /// any body that has a length as bytes.
    #[inline]
    fn needs_content_length(&self, body_type: BodyType, body: &[u8]) -> bool {
        self.version > Version::V1_0 && self.dialect != Dialect::ActiveMq
            || matches!(body_type, BodyType::Bytes | BodyType::Object)
            || memchr(0, body).is_some()
    }

    /// Writes `body-type`, unless a client that sends the message on with the same headers would
    /// get the same type anyway. Many clients add `content-length` to everything they send, so the
    /// type cannot depend on its absence.
    #[inline]
    fn write_body_type(&self, frame: &mut Writer<'_>, body_type: BodyType, textual: bool) {
        let implied = match body_type {
            BodyType::Text => textual && self.dialect != Dialect::ActiveMq,
            BodyType::Bytes => !textual,
            _ => false,
        };
        if !implied {
            frame.raw(ReservedHeader::BodyType.name(), body::type_name(body_type));
        }
    }
}

#[inline]
fn write_message_id(frame: &mut Writer<'_>, broker_id: MessageId, senders_id: Option<&Id<'_>>) {
    frame.verbatim(b"message-id:");
    // This colon is the only character of the broker's id that may need an escape.
    frame.verbatim(b"ID").colon();
    broker_id.write_without_prefix(|piece| _ = frame.verbatim(piece.as_bytes()));
    if let Some(id) = senders_id {
        frame.displayed(format_args!("{}{id}", MessageId::SEPARATOR));
    }
    frame.end_line();
}

/// Writes the delivery headers of a `MESSAGE`. Every message has them, so they are appended in as
/// few pieces as possible.
#[inline]
fn write_delivery_headers(frame: &mut Writer<'_>, message: &Message, redeliveries: u32) {
    let headers = message.headers();
    match headers.persistent {
        true => frame.verbatim(b"persistent:true\npriority:"),
        false => frame.verbatim(b"persistent:false\npriority:"),
    };
    frame.verbatim(&[b'0' + headers.priority.min(Headers::MAX_PRIORITY)]);
    frame.verbatim(b"\ntimestamp:").digits(message.timestamp().millis());
    match headers.expires {
        None => frame.verbatim(b"\nexpires:0\n"),
        Some(expiry) => frame.verbatim(b"\nexpires:").digits(expiry.millis()).end_line(),
    };
    match redeliveries {
        0 => frame.verbatim(b"redelivered:false\nJMSXDeliveryCount:1\n"),
        earlier => frame
            .verbatim(b"redelivered:true\nJMSXDeliveryCount:")
            .digits(earlier.saturating_add(1))
            .end_line(),
    };
}

/// Writes the delivery headers of a bridge's `SEND`. The others are left out, because the remote
/// broker would keep them as properties.
#[inline]
fn write_bridge_headers(frame: &mut Writer<'_>, message: &Message) {
    let headers = message.headers();
    frame.raw(ReservedHeader::Persistent.name(), if headers.persistent { "true" } else { "false" });
    frame.number(ReservedHeader::Priority.name(), headers.priority);
    frame.number(ReservedHeader::Timestamp.name(), message.timestamp().millis());
    if let Some(expiry) = headers.expires {
        frame.number(ReservedHeader::Expires.name(), expiry.millis());
    }
}

fn write_dead_letter(frame: &mut Writer<'_>, dead_letter: &DeadLetter) {
    frame.display(ORIGINAL_DESTINATION, &dead_letter.origin);
    frame.header("dead-letter-reason", &dead_letter.reason);
    if let Some(expired) = dead_letter.expired {
        frame.number("original-expires", expired.millis());
    }
}

/// Appends the blank line, the body and the end of the frame. A large body is shared and not copied
/// if it lies within `owner`.
#[inline]
fn finish(output: &mut Output, owner: &Bytes, body: &[u8]) {
    output.frames().push(b'\n');
    output.share(owner, body);
    output.frames().extend_from_slice(END);
    output.end_frame();
}
