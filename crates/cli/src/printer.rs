//! Writes out the messages that `ferrymq receive` takes.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use bytes::Bytes;
use fe2o3_amqp::types::messaging::Body;
use fe2o3_amqp::types::primitives::{LazyValue, Value};
use ferrymq_admin::{MessageView, body_bytes};
use ferrymq_amqp::message::{Sections, read_message};
use ferrymq_jms::{BodyType, Destination, Kind, Limits, Message, MessageId, Metadata};
use ferrymq_system::clock;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{Failure, amqp, output};

type Received = fe2o3_amqp::types::messaging::Message<Body<Encoded>>;

/// An AMQP value that is kept in its encoded form. The library's own `LazyValue` cannot be read
/// from a message that arrived in several frames.
#[derive(Serialize)]
#[serde(transparent)]
pub(crate) struct Encoded(LazyValue);

/// Writes to standard output without buffering, so that a message has left this process before it
/// is acknowledged.
pub(crate) struct Printer {
    out: File,
    json: bool,
    raw: bool,
    is_single: bool,
    is_terminal: bool,
    is_file: bool,
}

impl Printer {
    pub(crate) fn new(json: bool, raw: bool, is_single: bool) -> io::Result<Self> {
        let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let (is_terminal, is_file) = (out.is_terminal(), out.metadata()?.is_file());
        Ok(Self { out, json, raw, is_single, is_terminal, is_file })
    }

    pub(crate) fn write(&mut self, mut received: Received) -> Result<(), Failure> {
        if !self.json {
            // Other brokers pass on properties that the standard forbids, and only JSON output
            // needs them.
            received.application_properties = None;
        }
        // Compound annotations do not describe the body and have no text form, so they are dropped.
        if let Some(annotations) = &mut received.message_annotations {
            annotations.as_inner_mut().retain(|_, value| {
                !matches!(value, Value::List(_) | Value::Map(_) | Value::Array(_))
            });
        }
        let message = as_jms(&received).map_err(amqp::unreadable)?;
        let mut text = match self.json {
            true => as_json(&received, &message).into_bytes(),
            false => body_bytes(&message).1.into_owned(),
        };
        if self.is_terminal {
            text = output::escape_for_terminal(&text, &['\n', '\t']).into_bytes();
        }
        let is_a_file = self.is_single && message.headers().body_type == BodyType::Bytes;
        if self.json || !self.raw && (self.is_terminal || !is_a_file) {
            text.push(b'\n');
        }
        self.out.write_all(&text).map_err(Failure::from_write_error)
    }

    pub(crate) fn sync(&self) -> Result<(), Failure> {
        if self.is_file { self.out.sync_data().map_err(Failure::from_write_error) } else { Ok(()) }
    }
}

/// Parses the message as the broker would, so that it is shown as `browse` shows it.
fn as_jms(received: &Received) -> Result<Message, Box<dyn std::error::Error>> {
    fn section(section: Option<&impl serde::Serialize>) -> Result<Vec<u8>, serde_amqp::Error> {
        section.map_or(Ok(Vec::new()), serde_amqp::to_vec)
    }
    let sections = [
        section(received.header.as_ref())?,
        section(received.message_annotations.as_ref())?,
        section(received.properties.as_ref())?,
        section(received.application_properties.as_ref())?,
        section(Some(&received.body))?,
    ];
    let (encoded, arrived) = (Bytes::from(sections.concat()), clock::now());
    let (header_size, header_count, elements) = (usize::MAX, usize::MAX, 100_000_000);
    let limits = Limits { header_size, header_count, elements, nesting: 128, ..Limits::default() };
    let incoming = read_message(encoded, &limits, arrived)?;
    // The metadata is a placeholder, and is never shown.
    let (id, destination) = (MessageId { epoch: 0, serial: 0 }, Destination::new(Kind::Queue, ""));
    Ok(Message::new(incoming, Metadata { id, arrived, destination }, Arc::new(())))
}

fn as_json(received: &Received, message: &Message) -> String {
    let MessageView { headers, properties, body, .. } = MessageView::new(message, 0, usize::MAX);
    let mut annotations = serde_json::Map::new();
    let entries =
        Sections::parse(message.encoded()).and_then(|sections| sections.message_annotations());
    let mut entries = entries.unwrap_or_default();
    while let Ok(Some((key, value))) = entries.entry()
        && let (Ok(key), Ok(value)) = (key.to_value(), value.to_value())
    {
        annotations.insert(key.to_string(), value.to_string().into());
    }
    let mut shown = serde_json::json!({
        "annotations": annotations,
        "to": received.properties.as_ref().and_then(|properties| properties.to.as_ref()),
        "redeliveries": received.header.as_ref().map_or(0, |header| header.delivery_count),
        "headers": headers,
        "properties": properties,
        "body": body,
    });
    shown["headers"]["timestamp"] = message.headers().timestamp.map(|time| time.millis()).into();
    output::json(&shown)
}

impl<'de> Deserialize<'de> for Encoded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = Encoded;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an AMQP value")
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Encoded, E> {
                serde_amqp::from_slice(bytes).map(Encoded).map_err(E::custom)
            }
        }
        // serde_amqp gives the encoded bytes to a newtype of this name, as it does for `LazyValue`.
        deserializer.deserialize_newtype_struct("__LAZY_VALUE", Visitor)
    }
}
