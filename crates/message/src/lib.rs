//! The message builder behind `ferrymq::Message`. The in-process client and `ferrymq send` both use
//! it, so it is in a crate that both can depend on.

use std::borrow::Cow;
use std::time::Duration;

use ferrymq_amqp::codec::{Encode, SymbolRef};
use ferrymq_amqp::message::{
    Header, Properties, write_application_properties, write_data, write_jms_annotations,
    write_value,
};
use ferrymq_jms::{BodyType, Headers, Id, Value};
use ferrymq_system::clock;

type Text<'a> = Cow<'a, str>;

/// A message to send. By default it is persistent and has priority 4. It can borrow its contents,
/// and can be sent any number of times.
///
/// ```
/// # use ferrymq_message::Message;
/// let note = Message::text("cast off").priority(9).property("deck", 2).property("rush", true);
/// let scan = Message::bytes(b"%PDF").content_type("application/pdf").persistent(false);
/// let order = Message::map([("item", "ticket".into()), ("count", 2.into())]);
/// ```
#[derive(Clone, Debug)]
#[must_use = "give it to `Client::send`"]
pub struct Message<'a> {
    body: Body<'a>,
    persistent: bool,
    priority: u8,
    time_to_live: Option<Duration>,
    delay: Option<Duration>,
    id: Option<Text<'a>>,
    correlation_id: Option<Text<'a>>,
    reply_to: Option<Text<'a>>,
    subject: Option<Text<'a>>,
    content_type: Option<Text<'a>>,
    group: Option<Text<'a>>,
    properties: Vec<(Text<'a>, Value<'a>)>,
}

#[derive(Clone, Debug)]
enum Body<'a> {
    Bytes(Cow<'a, [u8]>),
    /// A string or a map.
    Value(Value<'a>),
}

impl<'a> Message<'a> {
    /// Creates a JMS `TextMessage`.
    pub fn text(text: impl Into<Text<'a>>) -> Self {
        Self::new(Body::Value(Value::String(text.into())))
    }

    /// Creates a JMS `BytesMessage`.
    pub fn bytes(bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self::new(Body::Bytes(bytes.into()))
    }

    /// Creates a JMS `MapMessage`, which a STOMP consumer receives as JSON.
    pub fn map(entries: impl IntoIterator<Item = (impl Into<Text<'a>>, Value<'a>)>) -> Self {
        let entries = entries.into_iter().map(|(key, value)| (Value::String(key.into()), value));
        Self::new(Body::Value(Value::Map(entries.collect())))
    }

    /// Sets a property, which selectors can test. Its value must have a simple type.
    pub fn property(mut self, name: impl Into<Text<'a>>, value: impl Into<Value<'a>>) -> Self {
        let name = name.into();
        self.properties.retain(|(earlier, _)| *earlier != name);
        self.properties.push((name, value.into()));
        self
    }

    /// Sets whether the message survives a restart of a broker that has a data directory.
    pub fn persistent(self, persistent: bool) -> Self {
        Self { persistent, ..self }
    }

    /// Sets the priority, from 0 to 9, the most urgent. A higher value counts as 9.
    pub fn priority(self, priority: u8) -> Self {
        Self { priority, ..self }
    }

    /// Makes the message expire this long after it is sent.
    pub fn time_to_live(self, time: Duration) -> Self {
        Self { time_to_live: Some(time), ..self }
    }

    /// Delays delivery until this long after the message is sent.
    pub fn delay(self, time: Duration) -> Self {
        Self { delay: Some(time), ..self }
    }

    /// Sets `JMSMessageID`.
    pub fn id(self, id: impl Into<Text<'a>>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Sets `JMSCorrelationID`. Given the text from a request's `Delivery::id`, it restores that
    /// id's original AMQP type.
    pub fn correlation_id(self, id: impl Into<Text<'a>>) -> Self {
        Self { correlation_id: Some(id.into()), ..self }
    }

    /// Sets the address for replies.
    pub fn reply_to(self, address: impl Into<Text<'a>>) -> Self {
        Self { reply_to: Some(address.into()), ..self }
    }

    /// Sets `JMSType`, which is AMQP's subject and STOMP's `type`.
    pub fn subject(self, subject: impl Into<Text<'a>>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    /// Sets the body's media type.
    pub fn content_type(self, media_type: impl Into<Text<'a>>) -> Self {
        Self { content_type: Some(media_type.into()), ..self }
    }

    /// Sets `JMSXGroupID`. The messages of one group go to one consumer, in order.
    pub fn group(self, group: impl Into<Text<'a>>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    fn new(body: Body<'a>) -> Self {
        Self {
            body,
            persistent: true,
            priority: Headers::DEFAULT_PRIORITY,
            time_to_live: None,
            delay: None,
            id: None,
            correlation_id: None,
            reply_to: None,
            subject: None,
            content_type: None,
            group: None,
            properties: Vec::new(),
        }
    }

    /// Appends the message's AMQP encoding, which preserves every type. This is for FerryMQ's own
    /// crates, and is not part of the library's API.
    #[doc(hidden)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        // Some brokers read only `ttl` and others only the absolute expiry time, so both are
        // written.
        let ttl = self.time_to_live.and_then(|time| time.as_millis().max(1).try_into().ok());
        Header { durable: self.persistent, priority: self.priority, ttl, ..Header::default() }
            .encode(out);
        // Without a type annotation, JMS clients read a map as an object message, and bytes with a
        // JSON content type are read as text.
        let body_type = match self.body {
            Body::Value(Value::Map(_)) => Some(BodyType::Map),
            Body::Bytes(_) if self.content_type.is_some() => Some(BodyType::Bytes),
            _ => None,
        };
        write_jms_annotations(body_type, self.delay.map(|delay| (clock::now(), delay)), out);
        let properties = Properties {
            message_id: self.id.as_deref().map(|id| Id::String(id.into())),
            correlation_id: self.correlation_id.as_deref().map(|id| Id::from_text(id.into())),
            reply_to: self.reply_to.as_deref(),
            subject: self.subject.as_deref(),
            content_type: self.content_type.as_deref().map(SymbolRef),
            absolute_expiry_time: self.time_to_live.map(|time| clock::now() + time),
            group_id: self.group.as_deref(),
            ..Properties::default()
        };
        if properties != Properties::default() {
            properties.encode(out);
        }
        write_application_properties(
            self.properties.iter().map(|(name, value)| (&**name, value)),
            out,
        );
        match &self.body {
            Body::Bytes(bytes) => write_data(bytes, out),
            Body::Value(value) => write_value(value, out),
        }
    }
}
