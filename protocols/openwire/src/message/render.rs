//! Writes a message of any format as a dispatch to an OpenWire consumer.

use std::borrow::Cow;
use std::ops::ControlFlow;

use bytes::Bytes;
use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{
    BodyType, Context, DeadLetter, Delivery, Destination, Fields, Id, Message, Timestamp, Value,
};

use super::identity::BrokerIdentity;
use super::translate::{self, Content};
use super::validate::Findings;
use super::{CONTENT_ENCODING, CONTENT_TYPE, format};
use crate::codec::primitive::MapWriter;
use crate::codec::{
    ConsumerId, Dispatch, MessageHead, MessageId, MessageTail, Text, Version, WireDestination,
    WireMessage, text, type_code,
};

/// A buffer of properties that has grown past this many bytes is not kept for the next message.
const KEPT_CAPACITY: usize = 4096;

/// The property in which Classic gives a dead letter's former expiry time.
const ORIGINAL_EXPIRATION: &str = "originalExpiration";

/// The start of the names of the properties that Classic removes once it has delayed a message.
const SCHEDULED: &str = "AMQ_SCHEDULED_";

/// The parts of a dispatch that depend on the connection.
pub(crate) trait Addressing {
    /// Returns the id of the consumer, and the destination that it knows the message by.
    fn consumer<'a>(
        &'a self,
        context: &Context<'_>,
        destination: &'a Destination,
    ) -> (ConsumerId<'a>, WireDestination<'a>);

    /// Returns the client's name for a reply-to address. This may write an advisory.
    fn reply_to(
        &mut self,
        context: &mut Context<'_>,
        address: &WireDestination<'_>,
    ) -> WireDestination<'static>;

    /// Records the dispatch of the message with this id, and gives it a broker sequence number. If the
    /// id has to change further, this returns the text that the program must still see.
    fn record(&mut self, delivery: &Delivery, id: &mut MessageId<'_>) -> Option<String>;
}

/// Turns deliveries into dispatches, reusing its buffers.
pub(crate) struct Renderer {
    version: Version,
    properties: Vec<u8>,
    identity: BrokerIdentity,
}

impl HeapSize for Renderer {
    fn heap_size(&self) -> usize {
        self.properties.buffer_size()
    }
}

impl Renderer {
    pub(crate) fn new(version: Version) -> Self {
        Self { version, properties: Vec::new(), identity: BrokerIdentity::default() }
    }

    /// Appends the dispatch of `delivery` to the output.
    #[inline]
    pub(crate) fn write(
        &mut self,
        context: &mut Context<'_>,
        delivery: &Delivery,
        addressing: &mut impl Addressing,
    ) {
        self.properties.clear();
        match format::version_of(&delivery.message) {
            Some(version) => self.write_native(context, delivery, version, addressing),
            None => self.write_foreign(context, delivery, addressing),
        }
        context.output.retain_until_written(&delivery.message);
        if self.properties.capacity() > KEPT_CAPACITY {
            self.properties = Vec::new();
        }
    }

    /// Writes an OpenWire message. Its body and properties are passed on as they arrived, unless the
    /// consumer would read their text wrongly.
    #[inline(always)]
    fn write_native(
        &mut self,
        context: &mut Context<'_>,
        delivery: &Delivery,
        version: Version,
        addressing: &mut impl Addressing,
    ) {
        let (message, form) = (&delivery.message, self.version.map_text_form());
        let findings = Findings::from_layout(message.incoming().layout);
        let mut wire = format::decode(message, version);
        let is_delayed = message.headers().deliver_at.is_some();
        if findings.has_divergent_properties || is_delayed || dead_letter(message).is_some() {
            let mut map = MapWriter::new(&mut self.properties, form);
            format::properties(&wire)
                .for_each(|(name, value)| add_property(&mut map, message, &name, &value));
            add_dead_letter_properties(&mut map, message);
            wire.tail.properties = Some(&self.properties);
        }
        let recoded =
            findings.has_divergent_map.then(|| translate::recoded_map(message, &wire, form));
        let recoded = recoded.flatten();
        if let Some(rendering) = &recoded {
            (wire.content, wire.tail.compressed) = (Some(&rendering[1..]), false);
        }
        let annotations = message.broker_annotations();
        let user = annotations.and_then(|added| added.user.as_deref()).map(text::encode);
        wire.tail.user_id = user.as_deref().map(Text).or(wire.tail.user_id);
        if let Some(reply_to) = annotations.and_then(|added| added.reply_to.as_ref()) {
            wire.head.reply_to = Some(reply_to.into());
        }
        if let Some(reply_to) = wire.head.reply_to.as_mut().filter(|to| to.kind.is_temporary()) {
            *reply_to = addressing.reply_to(context, reply_to);
        }
        (wire.head.transaction_id, wire.tail.target_consumer_id) = (None, None);
        let owner = recoded.as_ref().unwrap_or(message.encoded());
        dispatch(context, delivery, wire, (&[], owner), self.version, addressing);
    }

    fn write_foreign(
        &mut self,
        context: &mut Context<'_>,
        delivery: &Delivery,
        addressing: &mut impl Addressing,
    ) {
        let (message, form) = (&delivery.message, self.version.map_text_form());
        let (fields, headers) = (message.fields(), message.headers());
        write_foreign_properties(MapWriter::new(&mut self.properties, form), message, &fields);

        let senders_id = fields.message_id.as_ref().map(Id::as_jms_message_id);
        let correlation_id = fields.correlation_id.as_ref().map(Id::as_jms_correlation_id);
        let texts =
            [&senders_id, &correlation_id, &fields.subject, &fields.group_id, &fields.user_id];
        let texts = texts.map(|field| field.as_deref().map(text::encode));
        let [senders_id, correlation_id, jms_type, group_id, user_id] =
            texts.each_ref().map(|field| field.as_deref().map(Text));
        let mut message_id = self.identity.of(message.metadata().id);
        message_id.text = senders_id.or(message_id.text);
        let reply_to = fields.reply_to.as_ref().map(|to| {
            let resolved = context.broker.resolve(&to.address, to.kind);
            let as_given =
                WireDestination { name: Cow::Borrowed(&to.address), ..Default::default() };
            addressing.reply_to(context, &resolved.as_ref().map_or(as_given, Into::into))
        });

        let translated = translate::foreign(message, fields.content_type.as_deref(), form);
        let text_length;
        let (type_code, prefix, content, owner) = match &translated {
            Content::None => (type_code::MESSAGE, &[][..], None, message.encoded()),
            Content::Text(text) => {
                text_length = (text.len() as u32).to_be_bytes();
                (type_code::TEXT_MESSAGE, &text_length[..], Some(*text), message.encoded())
            }
            Content::Octets(code, octets) => (*code, &[][..], Some(*octets), message.encoded()),
            Content::Rendered(bytes) => (bytes[0], &[][..], Some(&bytes[1..]), bytes),
        };
        let head = MessageHead {
            producer_id: Some(message_id.producer),
            message_id,
            group_id,
            group_sequence: fields.group_sequence.unwrap_or(0),
            correlation_id,
            priority: headers.priority.cast_signed(),
            reply_to,
            timestamp: message.timestamp().millis(),
            jms_type,
            ..MessageHead::default()
        };
        let tail =
            MessageTail { properties: Some(&self.properties), user_id, ..Default::default() };
        let wire = WireMessage { type_code, head, content, tail, ..WireMessage::default() };
        dispatch(context, delivery, wire, (prefix, owner), self.version, addressing);
    }
}

/// Sets the fields that the broker decides, and writes the dispatch.
#[inline(always)]
fn dispatch(
    context: &mut Context<'_>,
    delivery: &Delivery,
    wire: WireMessage<'_>,
    content: (&[u8], &Bytes),
    version: Version,
    addressing: &mut impl Addressing,
) {
    let (message, mut id) = (&delivery.message, wire.head.message_id);
    let former_id = addressing.record(delivery, &mut id);
    let (former_id, mut wire) = (former_id.as_deref().map(text::encode), wire);
    wire.head.message_id = MessageId { text: former_id.as_deref().map(Text).or(id.text), ..id };
    let (consumer_id, destination) = addressing.consumer(context, &message.metadata().destination);
    wire.head.destination = destination;
    wire.head.persistent = message.headers().persistent;
    wire.head.expiration = message.headers().expires.map_or(0, Timestamp::millis);
    if let Some(letter) = dead_letter(message) {
        wire.head.original_destination = Some((&letter.origin).into());
    }
    wire.tail.redelivery_counter = delivery.redeliveries.try_into().unwrap_or(i32::MAX);
    wire.tail.broker_in_time = message.metadata().arrived.millis();
    wire.tail.broker_out_time = context.now.millis();
    Dispatch::write(consumer_id, &wire, content, version, context.output);
}

fn write_foreign_properties(mut map: MapWriter<'_>, message: &Message, fields: &Fields<'_>) {
    let has_octets = matches!(message.headers().body_type, BodyType::Text | BodyType::Bytes);
    let described =
        [(CONTENT_TYPE, &fields.content_type), (CONTENT_ENCODING, &fields.content_encoding)].map(
            |(name, value)| value.as_deref().filter(|_| has_octets).map(|value| (name, value)),
        );
    described.iter().flatten().for_each(|&(name, value)| map.entry(name, &value.into()));
    message.properties(|property| {
        if described.iter().flatten().all(|(name, _)| property.name != *name) {
            add_property(&mut map, message, &property.name, &property.value);
        }
        ControlFlow::Continue(())
    });
    add_dead_letter_properties(&mut map, message);
}

/// Adds one of the sender's properties, unless the broker replaces or removes it. A program that
/// forwarded a message with its delay would delay it again.
#[inline]
fn add_property(map: &mut MapWriter<'_>, message: &Message, name: &str, value: &Value<'_>) {
    let is_replaced = dead_letter(message).is_some_and(|letter| {
        DeadLetter::JMS_PROPERTIES.contains(&name)
            || name == ORIGINAL_EXPIRATION && letter.expired.is_some()
    });
    let is_spent = message.headers().deliver_at.is_some() && name.starts_with(SCHEDULED);
    if !is_replaced && !is_spent {
        map.entry(name, value);
    }
}

fn add_dead_letter_properties(map: &mut MapWriter<'_>, message: &Message) {
    let Some(letter) = dead_letter(message) else { return };
    letter.jms_properties().for_each(|(name, value)| map.entry(name, &Value::String(value)));
    if let Some(expired) = letter.expired {
        map.entry(ORIGINAL_EXPIRATION, &expired.millis().into());
    }
}

#[inline]
fn dead_letter(message: &Message) -> Option<&DeadLetter> {
    message.broker_annotations()?.dead_letter.as_ref()
}
