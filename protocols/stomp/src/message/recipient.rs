//! From a delivery to a `MESSAGE` frame, or to a `SEND` for another broker.

use std::borrow::Cow;

use bytes::Bytes;
use ferrymq_jms::bridge::TRAIL;
use ferrymq_jms::{
    Address, Body, BodyType, DeadLetter, Delivery, Headers, Id, Message, MessageId, Output,
    SERIALIZED_OBJECT, is_textual,
};
use memchr::memchr;

use super::body::{self, Rendering, Wishes};
use super::format::Sent;
use super::known::Known;
use super::translate;
use crate::Dialect;
use crate::frame::{Command, END, Version, Writer};

const PLAIN_TEXT: &str = "text/plain;charset=utf-8";

/// How one subscription's messages are written.
pub(crate) struct Recipient {
    version: Version,
    dialect: Dialect,
    wishes: Wishes,
    /// The start of each frame: the command, and the headers that never vary.
    opening: Vec<u8>,
    naming: Naming,
    /// What comes before the tag in an `ack` header, if there is one.
    ack: Option<String>,
}

/// What `destination` says.
enum Naming {
    /// What the subscriber wrote, which is part of the opening.
    Echo,
    /// The concrete name after the subscriber's own prefix.
    Prefixed(Box<str>),
    Canonical,
    /// An address on another broker, in this start of a `SEND`.
    Onward(Vec<u8>),
}

impl Recipient {
    /// A recipient that subscribed to `address`, which it spelled as `destination`.
    pub(crate) fn new(
        version: Version,
        dialect: Dialect,
        id: Option<&str>,
        destination: &str,
        address: &Address,
    ) -> Self {
        let naming = match address.targets() {
            [one] if !one.destination.is_pattern() => Naming::Echo,
            [one] => destination
                .strip_suffix(one.destination.name())
                .map_or(Naming::Canonical, |prefix| Naming::Prefixed(prefix.into())),
            _ => Naming::Canonical,
        };
        let mut opening = Vec::new();
        let mut frame = Writer::new(&mut opening, version, Command::Message);
        if let Some(id) = id {
            frame.header(Known::Subscription.name(), id);
        }
        if matches!(naming, Naming::Echo) {
            frame.header(Known::Destination.name(), destination);
        }
        Self { version, dialect, wishes: Wishes::default(), opening, naming, ack: None }
    }

    /// Another broker, which is sent frames that begin with `start`.
    pub(crate) fn onward(version: Version, dialect: Dialect, start: Vec<u8>) -> Self {
        let (wishes, naming) = (Wishes::default(), Naming::Onward(start));
        Self { version, dialect, wishes, opening: Vec::new(), naming, ack: None }
    }

    pub(crate) fn with_wishes(self, wishes: Wishes) -> Self {
        Self { wishes, ..self }
    }

    /// Has each message carry an `ack` header: `prefix`, which needs no escaping, and its tag.
    pub(crate) fn with_ack(self, prefix: &str) -> Self {
        Self { ack: Some(format!("{}:{prefix}", Known::Ack.name())), ..self }
    }

    #[inline]
    pub(crate) fn write(&self, output: &mut Output, delivery: &Delivery) {
        let sent = Sent::of(&delivery.message);
        match (self.wishes.render(&delivery.message, sent.as_ref()), &sent) {
            (None, Some(sent)) => self.forward(output, delivery, sent),
            (None, None) => self.translate(output, delivery),
            (Some(rendering), _) => {
                self.write_rendered(output, delivery, sent.as_ref(), &rendering)
            }
        }
        output.keep(&delivery.message);
    }

    /// Writes a `SEND` whose receipt is the delivery's tag. This trail shadows the message's own.
    #[inline]
    pub(crate) fn write_onward(&self, output: &mut Output, it: &Delivery, trail: Option<&str>) {
        let Naming::Onward(start) = &self.naming else { return };
        let mut frame = Writer::resume(output.frames(), self.version);
        frame.verbatim(start).number(Known::Receipt.name(), it.tag);
        if let Some(trail) = trail {
            frame.header(TRAIL, trail);
        }
        self.write(output, it);
    }

    /// Tells a browser that it has seen all there is, as ActiveMQ does.
    pub(crate) fn write_end_of_browsing(&self, output: &mut Output, destination: &str) {
        let mut frame = self.open(output.frames());
        if !matches!(self.naming, Naming::Echo) {
            frame.header(Known::Destination.name(), destination);
        }
        frame.raw(Known::MessageId.name(), "0").raw("browser", "end").end();
        output.end_frame();
    }

    /// From STOMP, with the body as it came.
    #[inline]
    fn forward(&self, output: &mut Output, delivery: &Delivery, sent: &Sent<'_>) {
        let message = &delivery.message;
        let id = if sent.notes.has_senders_id { message.fields().message_id } else { None };
        let mut frame = self.begin(output.frames(), delivery, id.as_ref(), sent.body());
        if !sent.notes.declares_type {
            let amended = message.broker_annotations().and_then(|a| a.content_type.as_deref());
            let textual = amended.map_or(sent.notes.textual, is_textual);
            self.label(&mut frame, message.headers().body_type, textual);
        }
        translate::copy(&mut frame, message, sent, true);
        finish(output, message.encoded(), sent.body());
    }

    /// From another format, with a body that is octets there too.
    fn translate(&self, output: &mut Output, delivery: &Delivery) {
        let message = &delivery.message;
        let fields = message.fields();
        let given = fields.content_type.as_deref();
        let (octets, content_type) = match message.body() {
            Body::Text(octets) => (octets, given.or(Some(PLAIN_TEXT))),
            Body::Bytes(octets) => (octets, given),
            Body::Serialized(octets) => (octets, Some(SERIALIZED_OBJECT)),
            _ => (Cow::default(), given),
        };
        let mut frame = self.begin(output.frames(), delivery, fields.message_id.as_ref(), &octets);
        if let Some(content_type) = content_type {
            frame.header(Known::ContentType.name(), content_type);
        }
        let textual = content_type.is_some_and(is_textual);
        self.label(&mut frame, message.headers().body_type, textual);
        translate::from_model(&mut frame, message, &fields, self.dialect);
        finish(output, message.encoded(), &octets);
    }

    fn write_rendered(
        &self,
        output: &mut Output,
        delivery: &Delivery,
        sent: Option<&Sent<'_>>,
        rendering: &Rendering,
    ) {
        let message = &delivery.message;
        let fields = message.fields();
        let id = fields.message_id.as_ref();
        let mut frame = self.begin(output.frames(), delivery, id, rendering.octets());
        rendering.describe(&mut frame, message.headers().body_type);
        match sent {
            Some(sent) => translate::copy(&mut frame, message, sent, false),
            None => translate::from_model(&mut frame, message, &fields, self.dialect),
        }
        finish(output, rendering.owner(), rendering.octets());
    }

    #[inline]
    fn open<'o>(&self, out: &'o mut Vec<u8>) -> Writer<'o> {
        out.extend_from_slice(&self.opening);
        Writer::resume(out, self.version)
    }

    /// Writes the headers that are the broker's own. They come first, where none can be shadowed.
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
        match &self.naming {
            Naming::Echo | Naming::Onward(_) => &mut frame,
            // These would be read as part of an address's syntax.
            Naming::Prefixed(prefix)
                if !metadata.destination.name().contains([',', '%', '?', ':']) =>
            {
                frame
                    .verbatim(b"destination:")
                    .text(prefix)
                    .text(metadata.destination.name())
                    .end_line()
            }
            _ => frame.display(Known::Destination.name(), &metadata.destination),
        };
        let is_onward = matches!(self.naming, Naming::Onward(_));
        if !is_onward {
            write_message_id(&mut frame, metadata.id, senders_id);
        }
        if let Some(ack) = &self.ack {
            frame.verbatim(ack.as_bytes()).digits(*tag).end_line();
        }
        if self.states_length(headers.body_type, body) {
            frame.verbatim(b"content-length:").digits(body.len()).end_line();
        }
        match is_onward {
            false => write_delivery_headers(&mut frame, message, *redeliveries),
            true => write_sending_headers(&mut frame, message),
        }
        if let Some(broker_annotations) = message.broker_annotations() {
            if let Some(id) = broker_annotations.original_id {
                frame.display("original-message-id", id);
            }
            if let Some(dead_letter) = &broker_annotations.dead_letter {
                write_dead_letter(&mut frame, dead_letter);
            }
        }
        frame
    }

    /// Programs written for STOMP 1.0 or ActiveMQ take a body with a length for bytes.
    #[inline]
    fn states_length(&self, body_type: BodyType, body: &[u8]) -> bool {
        self.version > Version::V1_0 && self.dialect != Dialect::ActiveMq
            || matches!(body_type, BodyType::Bytes | BodyType::Object)
            || memchr(0, body).is_some()
    }

    /// Names the body's type, unless the other headers imply it to a relay. Many clients add a
    /// `content-length` to all they send, so its absence implies nothing.
    #[inline]
    fn label(&self, frame: &mut Writer<'_>, body_type: BodyType, textual: bool) {
        let implied = match body_type {
            BodyType::Text => textual && self.dialect != Dialect::ActiveMq,
            BodyType::Bytes => !textual,
            _ => false,
        };
        if !implied {
            frame.raw(Known::BodyType.name(), body::type_name(body_type));
        }
    }
}

#[inline]
fn write_message_id(frame: &mut Writer<'_>, ours: MessageId, senders: Option<&Id<'_>>) {
    frame.verbatim(b"message-id:");
    // Of our id, only that colon may need an escape.
    frame.verbatim(b"ID").colon();
    ours.write_rest(|piece| _ = frame.verbatim(piece.as_bytes()));
    if let Some(id) = senders {
        frame.displayed(format_args!("{}{id}", MessageId::CARRIES));
    }
    frame.end_line();
}

/// Every message has these, so they are written in as few pieces as can be.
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

/// Other brokers would keep the rest of the delivery headers as properties.
#[inline]
fn write_sending_headers(frame: &mut Writer<'_>, message: &Message) {
    let headers = message.headers();
    frame.raw(Known::Persistent.name(), if headers.persistent { "true" } else { "false" });
    frame.number(Known::Priority.name(), headers.priority);
    frame.number(Known::Timestamp.name(), message.timestamp().millis());
    if let Some(expiry) = headers.expires {
        frame.number(Known::Expires.name(), expiry.millis());
    }
}

fn write_dead_letter(frame: &mut Writer<'_>, dead_letter: &DeadLetter) {
    frame.display("original-destination", &dead_letter.origin);
    frame.header("dead-letter-reason", &dead_letter.reason);
    if let Some(expired) = dead_letter.expired {
        frame.number("original-expires", expired.millis());
    }
}

/// Appends the blank line, the body, which lies in `owner` if it can be shared, and the end.
#[inline]
fn finish(output: &mut Output, owner: &Bytes, body: &[u8]) {
    output.frames().push(b'\n');
    output.share(owner, body);
    output.frames().extend_from_slice(END);
    output.end_frame();
}
