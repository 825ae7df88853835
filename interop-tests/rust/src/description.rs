//! The JSON representation of an AMQP message in the driver protocol.

use std::collections::BTreeMap;

use fe2o3_amqp::types::messaging::{
    AmqpSequence, AmqpValue, ApplicationProperties, Body, Data, Header, Message,
    MessageAnnotations, MessageId, Priority, Properties,
};
use fe2o3_amqp::types::primitives::{SimpleValue, Value};
use serde::{Deserialize, Serialize};

use crate::Result;

/// A value tagged with the name of its AMQP type.
#[derive(Default, Deserialize, Serialize)]
#[serde(tag = "type", content = "value", rename_all = "lowercase")]
enum Typed {
    #[default]
    Null,
    Boolean(bool),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    String(String),
    Binary(#[serde(with = "hex")] Vec<u8>),
    List(Vec<Pair>),
    Map(BTreeMap<String, Pair>),
}

/// A [`Typed`] written as `[type, value]`.
#[derive(Default, Deserialize)]
struct Pair(Typed);

impl Serialize for Pair {
    fn serialize<S: serde::Serializer>(&self, to: S) -> std::result::Result<S::Ok, S::Error> {
        let tagged = serde_json::to_value(&self.0).map_err(serde::ser::Error::custom)?;
        (&tagged["type"], &tagged["value"]).serialize(to)
    }
}

impl From<Pair> for Value {
    fn from(pair: Pair) -> Self {
        match pair.0 {
            Typed::Null => Self::Null,
            Typed::Boolean(value) => value.into(),
            Typed::Byte(value) => value.into(),
            Typed::Short(value) => value.into(),
            Typed::Int(value) => value.into(),
            Typed::Long(value) => value.into(),
            Typed::Float(value) => value.into(),
            Typed::Double(value) => value.into(),
            Typed::String(value) => value.into(),
            Typed::Binary(bytes) => Self::Binary(bytes.into()),
            Typed::List(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Typed::Map(entries) => Self::Map(
                entries.into_iter().map(|(key, item)| (key.into(), item.into())).collect(),
            ),
        }
    }
}

impl Pair {
    fn of(value: Value) -> Result<Self> {
        Ok(Self(match value {
            Value::Null => Typed::Null,
            Value::Bool(value) => Typed::Boolean(value),
            Value::Byte(value) => Typed::Byte(value),
            Value::Short(value) => Typed::Short(value),
            Value::Int(value) => Typed::Int(value),
            Value::Long(value) => Typed::Long(value),
            Value::Float(value) => Typed::Float(value.0),
            Value::Double(value) => Typed::Double(value.0),
            Value::String(value) => Typed::String(value),
            Value::Binary(bytes) => Typed::Binary(bytes.into_vec()),
            Value::List(items) => {
                Typed::List(items.into_iter().map(Self::of).collect::<Result<_>>()?)
            }
            Value::Map(entries) => return Self::of_entries(entries),
            other => return Err(format!("no test sends {other:?}").into()),
        }))
    }

    fn of_entries(
        entries: impl IntoIterator<Item = (impl Into<Value>, impl Into<Value>)>,
    ) -> Result<Self> {
        let entries = entries.into_iter().map(|(key, item)| match key.into() {
            Value::String(key) => Ok((key, Self::of(item.into())?)),
            other => Err(format!("no test sends the key {other:?}").into()),
        });
        Ok(Self(Typed::Map(entries.collect::<Result<_>>()?)))
    }

    fn into_entries(self) -> impl Iterator<Item = (String, Value)> {
        let entries = match self.0 {
            Typed::Map(entries) => entries,
            _ => BTreeMap::new(),
        };
        entries.into_iter().map(|(key, item)| (key, item.into()))
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Description {
    section: String,
    body: Pair,
    properties: Pair,
    #[serde(skip_serializing)]
    annotations: Pair,
    durable: bool,
    priority: u8,
    subject: Option<String>,
    correlation_id: Option<String>,
    reply_to: Option<String>,
    group_id: Option<String>,
    content_type: Option<String>,
}

impl Description {
    pub(crate) fn of(message: Message<Body<Value>>) -> Result<Self> {
        let (section, body) = match message.body {
            Body::Empty => ("value", Value::Null),
            Body::Value(AmqpValue(value)) => ("value", value),
            Body::Data(sections) => ("data", Value::Binary(only(sections)?.0)),
            Body::Sequence(sections) => ("sequence", Value::List(only(sections)?.0)),
        };
        let header = message.header.unwrap_or_default();
        let fields = message.properties.unwrap_or_default();
        Ok(Self {
            section: section.into(),
            body: Pair::of(body)?,
            properties: Pair::of_entries(message.application_properties.unwrap_or_default().0)?,
            annotations: Pair::default(),
            durable: header.durable,
            priority: header.priority.0,
            subject: fields.subject,
            correlation_id: fields.correlation_id.map(|id| match id {
                MessageId::String(text) => text,
                other => format!("{other:?}"),
            }),
            reply_to: fields.reply_to,
            group_id: fields.group_id,
            content_type: fields.content_type.map(|symbol| symbol.0),
        })
    }

    pub(crate) fn build(self) -> Result<Message<Body<Value>>> {
        let body = match (self.section.as_str(), Value::from(self.body)) {
            ("data", Value::Binary(bytes)) => Body::Data(vec![Data(bytes)].into()),
            ("sequence", Value::List(items)) => Body::Sequence(vec![AmqpSequence(items)].into()),
            (_, value) => Body::Value(AmqpValue(value)),
        };
        let mut properties = ApplicationProperties::default();
        for (name, value) in self.properties.into_entries() {
            properties.insert(name, SimpleValue::try_from(value)?);
        }
        let annotations = self.annotations.into_entries().map(|(name, value)| (name.into(), value));
        Ok(Message {
            header: Some(Header {
                durable: self.durable,
                priority: Priority(self.priority),
                ..Header::default()
            }),
            delivery_annotations: None,
            message_annotations: Some(MessageAnnotations(annotations.collect())),
            properties: Some(Properties {
                subject: self.subject,
                correlation_id: self.correlation_id.map(MessageId::String),
                reply_to: self.reply_to,
                group_id: self.group_id,
                content_type: self.content_type.map(Into::into),
                ..Properties::default()
            }),
            application_properties: Some(properties),
            body,
            footer: None,
        })
    }
}

fn only<T>(sections: impl IntoIterator<Item = T>) -> Result<T> {
    let sections: Vec<T> = sections.into_iter().collect();
    let [section] = sections.try_into().map_err(|_| "expected one body section")?;
    Ok(section)
}
