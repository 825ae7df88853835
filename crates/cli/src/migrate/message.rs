//! Changes the headers of an encoded AMQP message. The body and the footer are never decoded.

use bytes::Bytes;
use ferrymq_amqp::codec::{DecodeError, Encode, Encoded, Item, descriptor};
use ferrymq_amqp::message::{Header, Properties, Sections, write_application_properties};
use ferrymq_jms::{Address, Kind, ScheduleField, Value};
use xxhash_rust::xxh3::Xxh3;

const DUPLICATE_ID: &str = "_AMQ_DUPL_ID";
/// The property that keeps a duplicate id which the message already had.
const ORIGINAL_DUPLICATE_ID: &str = "ferrymq_original_dupl_id";
/// The properties and the annotation whose delays count from a message's arrival.
const DELAYS: [&str; 3] = ["AMQ_SCHEDULED_DELAY", "x-delay", "x-opt-delivery-delay"];
/// The property that holds the address of a message's topic, while it waits in a staging queue.
pub(super) const TOPIC: &str = "ferrymq_topic";
/// The annotation that RabbitMQ gives a dead letter.
const RABBITMQ_DEATHS: &str = "x-opt-deaths";

/// A message whose headers can be changed. Its delivery annotations are left out, because they are
/// meant for one hop (AMQP 1.0, section 3.2.2).
#[derive(Default)]
pub(super) struct Message<'a> {
    pub(super) header: Header,
    annotations: Vec<(Value<'a>, Value<'a>)>,
    pub(super) properties: Properties<'a>,
    application_properties: Vec<(&'a str, Encoded)>,
    /// The encoded body and footer.
    pub(super) body: &'a [u8],
}

impl<'a> Message<'a> {
    pub(super) fn parse(encoded: &'a [u8]) -> Result<Self, DecodeError> {
        let sections = Sections::parse(encoded)?;
        let mut body = encoded;
        while let Ok((rest, ..descriptor::DATA, _)) = Item::parse_described(body) {
            body = rest;
        }
        let (mut entries, mut application_properties) =
            (sections.application_properties()?, Vec::new());
        while let Some((name, value)) = entries.entry()? {
            application_properties.push((name.text()?, Encoded::new(&value)));
        }
        Ok(Self {
            header: sections.header()?,
            annotations: sections.message_annotations()?.into_entries()?,
            properties: sections.properties()?,
            application_properties,
            body,
        })
    }

    /// Creates a message with an encoded body and no headers.
    pub(super) fn with_body(body: &'a [u8]) -> Self {
        Self { body, ..Self::default() }
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut out = Vec::with_capacity(self.body.len() + 256);
        self.header.encode(&mut out);
        if !self.annotations.is_empty() {
            descriptor::write(descriptor::MESSAGE_ANNOTATIONS, &mut out);
            Value::Map(self.annotations.clone()).encode(&mut out);
        }
        self.properties.encode(&mut out);
        let entries = self.application_properties.iter().map(|(name, value)| (*name, value.item()));
        write_application_properties(entries, &mut out);
        out.extend_from_slice(self.body);
        out.into()
    }

    /// Returns a hash of what stays the same when the source delivers the message again.
    pub(super) fn fingerprint(&self) -> String {
        let mut head = Vec::new();
        self.properties.encode(&mut head);
        for (name, value) in &self.application_properties {
            if *name != "JMSXDeliveryCount" {
                name.encode(&mut head);
                value.item().encode(&mut head);
            }
        }
        let mut hash = Xxh3::new();
        hash.update(&head);
        hash.update(self.body);
        format!("{:032x}", hash.digest128())
    }

    pub(super) fn property(&self, name: &str) -> Option<Value<'_>> {
        let (_, value) = self.application_properties.iter().find(|(key, _)| *key == name)?;
        value.item().to_value().ok()
    }

    pub(super) fn set_property(&mut self, name: &'a str, value: &impl Encode) {
        self.application_properties.retain(|(key, _)| *key != name);
        self.application_properties.push((name, Encoded::new(value)));
    }

    /// Sets an annotation, or removes it if `value` is `None`.
    pub(super) fn set_annotation(&mut self, name: &'a str, value: Option<Value<'a>>) {
        self.annotations.retain(|(key, _)| key.as_str() != Some(name));
        self.annotations.extend(value.map(|value| (Value::Symbol(name.into()), value)));
    }

    /// Gives the message the id by which FerryMQ recognises it when it is sent again. The sender's
    /// own id cannot serve, because the source may hold several messages that have it.
    pub(super) fn set_duplicate_id(&mut self, id: &str) {
        let own = self.application_properties.iter().find(|(name, _)| *name == DUPLICATE_ID);
        if let Some((_, own)) = own.cloned() {
            self.set_property(ORIGINAL_DUPLICATE_ID, &own.item());
        }
        self.set_property(DUPLICATE_ID, &id);
    }

    /// Removes the delays and repeats that FerryMQ would begin again. A delivery time stays.
    pub(super) fn remove_relative_schedule(&mut self) {
        self.application_properties.retain(|(name, _)| {
            !DELAYS.contains(name) && ScheduleField::of_property(name).is_none()
        });
        self.annotations.retain(|(key, _)| {
            let name = key.as_str().unwrap_or_default();
            !DELAYS.contains(&name) && ScheduleField::of_annotation(name.as_bytes()).is_none()
        });
    }

    /// Copies the topic from `to` into the property [`TOPIC`]. Returns false if there is none.
    pub(super) fn note_topic(&mut self) -> bool {
        let to = self.properties.to.and_then(|to| Address::parse(to, |_| Kind::Topic).ok());
        let Some(to) = to.filter(Address::is_topics) else { return false };
        self.set_property(TOPIC, &to.destination().to_string());
        true
    }

    pub(super) fn is_rabbitmq_dead_letter(&self) -> bool {
        self.annotations.iter().any(|(key, _)| key.as_str() == Some(RABBITMQ_DEATHS))
    }

    pub(super) fn remove_expiry(&mut self) {
        (self.header.ttl, self.properties.absolute_expiry_time) = (None, None);
    }
}
