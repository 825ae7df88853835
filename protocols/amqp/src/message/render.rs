//! Encodes a message of any format for delivery to an AMQP consumer.

use std::borrow::Cow;
use std::ops::ControlFlow;

use bytes::Bytes;
use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{
    Address, Body, BodyType, DeadLetter, Destination, Fields, Id, Kind, Message, ReplyTo,
    SERIALIZED_OBJECT, Timestamp, Value,
};

use super::annotation::{self, Annotations, BODY_TYPES, KINDS};
use super::dead_letter;
use super::format::{self, Flag, TAG};
use super::repair;
use super::sections::{
    Header, MapSection, Part, Properties, Sections, write_data, write_data_prefix, write_value,
};
use crate::codec::{DecodeError, Encode, SymbolRef, descriptor, write_string_prefix};
use crate::transport::Payload;

/// A head buffer that has grown past this many bytes is not kept for the next message.
const KEPT_CAPACITY: usize = 4096;

/// Turns messages into payloads, reusing its buffers.
#[derive(Debug, Default)]
pub struct Renderer {
    /// The encoded bytes that precede the part of the message that is sent unchanged.
    head: Vec<u8>,
    /// The broker's message id as text, for a message whose sender gave none.
    id: String,
    is_for_qpid_jms: bool,
}

impl HeapSize for Renderer {
    #[inline]
    fn heap_size(&self) -> usize {
        self.head.buffer_size() + self.id.buffer_size()
    }
}

impl Renderer {
    /// Creates a renderer for Qpid JMS. It joins a body's sections into one, because that client
    /// keeps only the last. It also repeats a dead letter's annotations as properties, because JMS
    /// has no annotations.
    pub fn for_qpid_jms() -> Self {
        Self { is_for_qpid_jms: true, ..Self::default() }
    }

    /// Calls `send` with the bytes for a delivery of `message`. The remaining time to live counts
    /// from `now`.
    #[inline]
    pub fn render<T>(
        &mut self,
        message: &Message,
        redeliveries: u32,
        now: Timestamp,
        send: impl FnOnce(Payload<'_>) -> T,
    ) -> T {
        let (owner, headers) = (message.encoded(), message.headers());
        let is_amqp = message.incoming().format.tag() == TAG;
        let join_body = is_amqp && self.is_for_qpid_jms && format::has(message, Flag::SplitBody);
        if is_amqp
            && !join_body
            && redeliveries == 0
            && headers.expires.is_none()
            && message.broker_annotations().is_none()
            && !format::has(message, Flag::NeedsRewrite)
        {
            return send(owner.into());
        }
        let header = Header {
            durable: headers.persistent,
            priority: headers.priority,
            ttl: headers.expires.and_then(|at| at.since(now).as_millis().max(1).try_into().ok()),
            first_acquirer: false,
            delivery_count: redeliveries,
        };
        self.head.clear();
        let jms_letter = dead_letter(message).filter(|_| self.is_for_qpid_jms);
        let sent = if is_amqp {
            let copy = repaired(message, join_body);
            let sections = match &copy {
                Some(copy) => Sections::parse(copy).expect("a repaired message is valid"),
                None => format::sections(message),
            };
            let tail = rewrite_sections(message, &sections, header, jms_letter, &mut self.head);
            let tail = tail.expect("the sections of a validated message decode");
            send(Payload { head: &self.head, tail, owner: copy.as_ref().unwrap_or(owner) })
        } else {
            header.encode(&mut self.head);
            match self.translate(message, jms_letter) {
                Tail::Octets(tail) => send(Payload { head: &self.head, tail: &tail, owner }),
                Tail::Shared(body) => send(Payload { head: &self.head, ..(&body).into() }),
            }
        };
        if self.head.capacity() > KEPT_CAPACITY {
            self.head = Vec::new();
        }
        sent
    }

    /// Translates a message of another format. Writes everything between the header and the body's
    /// content to `self.head`, and returns that content. `jms_letter` is added to the properties.
    fn translate<'a>(&mut self, message: &'a Message, jms_letter: Option<&DeadLetter>) -> Tail<'a> {
        let (mut fields, out) = (message.fields(), &mut self.head);
        let reply_to = fields.reply_to.take().map(self_describing_reply_to);
        write_annotations(message, reply_to.as_ref().and_then(|reply_to| reply_to.kind), out);

        let body_type = message.headers().body_type;
        let serialized = fields.content_type.as_deref() == Some(SERIALIZED_OBJECT);
        let octets = || match message.shared_octets() {
            Some(shared) => Tail::Shared(shared),
            None => match message.body() {
                Body::Text(octets) | Body::Bytes(octets) | Body::Serialized(octets) => {
                    Tail::Octets(octets)
                }
                _ => Tail::NOTHING,
            },
        };
        let (prefix, tail): (fn(usize, &mut Vec<u8>), _) = match body_type {
            BodyType::Message => (|_, out| write_value(&Value::Null, out), Tail::NOTHING),
            BodyType::Text => (write_text_prefix, octets()),
            BodyType::Bytes => (write_data_prefix, octets()),
            BodyType::Object if serialized => (write_data_prefix, octets()),
            _ => {
                let section = message.rendering("amqp", || body_section(message.body()));
                // The sender's content type describes the original encoding, so it no longer
                // applies.
                let is_data = Sections::parse(&section)
                    .is_ok_and(|body| body.body().any(|(kind, _)| kind == descriptor::DATA));
                fields.content_type = is_data.then_some(SERIALIZED_OBJECT.into());
                (|_, _| (), Tail::Shared(section))
            }
        };

        if fields.message_id.is_none() {
            self.id.clear();
            message.metadata().id.write(|piece| self.id.push_str(piece));
        }
        write_properties(message, fields, &self.id, reply_to.as_ref(), out);
        let mut section = MapSection::begin(descriptor::APPLICATION_PROPERTIES, out);
        message.properties(|property| {
            if jms_letter.is_none() || !dead_letter::is_jms_property(&property.name) {
                section.entry(&&*property.name, &property.value);
            }
            ControlFlow::Continue(())
        });
        if let Some(letter) = jms_letter {
            dead_letter::add_jms_properties(letter, &mut section);
        }
        section.end();
        prefix(tail.len(), out);
        tail
    }
}

/// The part of a translated body that is not copied into the head.
enum Tail<'a> {
    /// The content of a section whose start is in the head.
    Octets(Cow<'a, [u8]>),
    /// Such content or a whole section, which all consumers of the message share.
    Shared(Bytes),
}

impl Tail<'_> {
    const NOTHING: Self = Self::Octets(Cow::Borrowed(&[]));

    fn len(&self) -> usize {
        match self {
            Self::Octets(octets) => octets.len(),
            Self::Shared(bytes) => bytes.len(),
        }
    }
}

/// Returns the copy to deliver in place of an AMQP message, if its bare message has to change.
#[inline]
fn repaired(message: &Message, join_body: bool) -> Option<Bytes> {
    (join_body || format::has(message, Flag::NeedsRepair)).then(|| {
        message.rendering(if join_body { "amqp-joined" } else { "amqp-repaired" }, || {
            repair::repaired(&format::sections(message), join_body)
                .expect("a validated message can be repaired")
        })
    })
}

/// Writes the sections of an AMQP message that change on delivery, and returns the unchanged rest.
/// `jms_letter` is added to the application properties.
fn rewrite_sections<'a>(
    message: &Message,
    sections: &Sections<'a>,
    broker_header: Header,
    jms_letter: Option<&DeadLetter>,
    out: &mut Vec<u8>,
) -> Result<&'a [u8], DecodeError> {
    let Header { priority, first_acquirer, .. } = sections.header()?;
    let first_acquirer = first_acquirer && broker_header.delivery_count == 0;
    Header { priority, first_acquirer, ..broker_header }.encode(out);
    let dead_letter = dead_letter(message);
    let was_dead_lettered =
        dead_letter.is_some() || message.broker_annotations().is_some_and(|added| added.revived);
    if !was_dead_lettered && !format::has(message, Flag::NeedsRewrite) {
        return Ok(sections.bytes_from(Part::MessageAnnotations));
    }

    use annotation::{BODY_TYPE, DESTINATION_KIND, REPLY_TO_KIND};
    use annotation::{DEAD_LETTER_REASON, ORIGINAL_DESTINATION, ORIGINAL_EXPIRY};
    let mut section = MapSection::begin(descriptor::MESSAGE_ANNOTATIONS, out);
    let mut entries = sections.message_annotations()?;
    let named = Annotations::read(entries.clone())?.body_type;
    let body_type = named.map(|named| repair::readable_type(sections, named));
    while let Some((key, value)) = entries.entry()? {
        // Qpid JMS fails on a numeric key, which is reserved, and Proton on one that is not ASCII.
        let Some(name) = key.text().ok().filter(|name| name.is_ascii()) else { continue };
        let key = SymbolRef(name);
        match name {
            ORIGINAL_DESTINATION | DEAD_LETTER_REASON | ORIGINAL_EXPIRY
                if dead_letter.is_some() => {}
            BODY_TYPE => section.entry(&key, &body_type.map(|known| code(&BODY_TYPES, known))),
            DESTINATION_KIND | REPLY_TO_KIND if !value.is_null() => {
                section.entry(&key, &Value::Byte(annotation::integer(BODY_TYPE, value)? as i8));
            }
            _ => section.entry(&key, &value),
        }
    }
    dead_letter.into_iter().for_each(|letter| dead_letter::annotate(letter, &mut section));
    section.end();

    let mut properties = sections.properties()?;
    if was_dead_lettered && properties.absolute_expiry_time.take().is_some() {
        properties.encode(out);
    } else if jms_letter.is_some() {
        out.extend_from_slice(sections.bytes(Part::Properties));
    } else {
        return Ok(sections.bytes_from(Part::Properties));
    }
    let Some(letter) = jms_letter else {
        return Ok(sections.bytes_from(Part::ApplicationProperties));
    };
    dead_letter::write_application_properties(letter, sections, out)?;
    Ok(sections.bytes_from(Part::Body))
}

fn dead_letter(message: &Message) -> Option<&DeadLetter> {
    message.broker_annotations()?.dead_letter.as_ref()
}

/// Returns the annotation value for `meaning`, which is its index in `meanings`.
fn code<T: PartialEq>(meanings: &[T], meaning: T) -> Value<'static> {
    Value::Byte(meanings.iter().take_while(|other| **other != meaning).count() as i8)
}

fn write_annotations(message: &Message, reply_to_kind: Option<Kind>, out: &mut Vec<u8>) {
    let (headers, kind) = (message.headers(), message.metadata().destination.kind());
    let mut section = MapSection::begin(descriptor::MESSAGE_ANNOTATIONS, out);
    section.entry(&SymbolRef(annotation::BODY_TYPE), &code(&BODY_TYPES, headers.body_type));
    section.entry(&SymbolRef(annotation::DESTINATION_KIND), &code(&KINDS, kind));
    if let Some(kind) = reply_to_kind {
        section.entry(&SymbolRef(annotation::REPLY_TO_KIND), &code(&KINDS, kind));
    }
    if let Some(time) = headers.deliver_at {
        section.entry(&SymbolRef(annotation::DELIVERY_TIME), &Value::Long(time.millis()));
    }
    if let Some(id) =
        message.broker_annotations().and_then(|broker_annotations| broker_annotations.original_id)
    {
        section.entry(&SymbolRef(annotation::ORIGINAL_MESSAGE_ID), &id.to_string());
    }
    dead_letter(message).into_iter().for_each(|letter| dead_letter::annotate(letter, &mut section));
    section.end();
}

fn write_properties(
    message: &Message,
    fields: Fields<'_>,
    broker_message_id: &str,
    reply_to: Option<&ReplyTo<'_>>,
    out: &mut Vec<u8>,
) {
    Properties {
        message_id: fields.message_id.or(Some(Id::String(broker_message_id.into()))),
        user_id: fields.user_id.as_deref().map(str::as_bytes),
        to: Some(&jms_name(&message.metadata().destination)),
        subject: fields.subject.as_deref(),
        reply_to: reply_to.map(|reply_to| &*reply_to.address),
        correlation_id: fields.correlation_id,
        content_type: fields.content_type.as_deref().map(SymbolRef),
        content_encoding: fields.content_encoding.as_deref().map(SymbolRef),
        absolute_expiry_time: message.headers().expires,
        creation_time: Some(message.timestamp()),
        group_id: fields.group_id.as_deref(),
        group_sequence: fields.group_sequence.map(i32::cast_unsigned),
        reply_to_group_id: None,
    }
    .encode(out);
}

/// Returns the destination's bare name, which is what a JMS program compares. It returns the full
/// address if the bare name would resolve to a different destination.
fn jms_name(destination: &Destination) -> Cow<'_, str> {
    let name = destination.name();
    let has_syntax = name.bytes().any(|byte| matches!(byte, b'/' | b':' | b',' | b'?'));
    if has_syntax || destination.kind().is_temporary() {
        destination.to_string().into()
    } else {
        name.into()
    }
}

/// Rewrites a reply-to address so that it means the same to a client that ignores its annotation.
fn self_describing_reply_to(reply_to: ReplyTo<'_>) -> ReplyTo<'_> {
    let ReplyTo { address, kind } = reply_to;
    let Ok(parsed) = Address::parse(&address, |_| kind.unwrap_or(Kind::Queue)) else {
        return ReplyTo { address, kind };
    };
    let needs_prefix = kind.is_some() && Address::is_bare(&address);
    let address = if needs_prefix { parsed.to_string().into() } else { address };
    ReplyTo { address, kind: Some(parsed.destination().kind()) }
}

fn write_text_prefix(size: usize, out: &mut Vec<u8>) {
    descriptor::write(descriptor::AMQP_VALUE, out);
    write_string_prefix(size, out);
}

fn body_section(body: Body<'_>) -> Bytes {
    let mut out = Vec::new();
    match body {
        Body::Message => write_value(&Value::Null, &mut out),
        Body::Text(octets) | Body::Bytes(octets) | Body::Serialized(octets) => {
            write_data(&octets, &mut out);
        }
        Body::Map(entries) => write_value(&Value::Map(entries), &mut out),
        Body::Object(value) => write_value(&value, &mut out),
        Body::Stream(values) => {
            descriptor::write(descriptor::AMQP_SEQUENCE, &mut out);
            Value::List(values).encode(&mut out);
        }
    }
    out.into_boxed_slice().into()
}
