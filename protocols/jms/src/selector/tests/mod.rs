//! Helpers for the selector tests.

mod aliases;
mod examples;
mod index;
mod properties;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::{
    Body, BodyType, Destination, Fields, Format, Headers, IncomingMessage, Kind, Layout, Message,
    MessageId, Metadata, Property, Timestamp, Value,
};

const T: Option<bool> = Some(true);
const F: Option<bool> = Some(false);
const U: Option<bool> = None;

/// A format that returns fixed fields and properties, and counts how often they are read.
#[derive(Default)]
struct FixedFormat {
    fields: Fields<'static>,
    properties: Vec<Property<'static>>,
    field_reads: AtomicUsize,
    property_reads: AtomicUsize,
}

impl Format for FixedFormat {
    fn validate(
        &self,
        _: bytes::Bytes,
        _: &Limits,
        _: Timestamp,
    ) -> Result<IncomingMessage, Refusal> {
        unreachable!("these tests neither import nor relay a message")
    }

    fn tag(&self) -> u8 {
        0
    }

    fn protocol(&self) -> &'static str {
        "test"
    }

    fn layout(&self, _: &[u8]) -> Option<Layout> {
        Some(Layout::default())
    }

    fn fields<'a>(&self, _: &'a Message) -> Fields<'a> {
        self.field_reads.fetch_add(1, Relaxed);
        self.fields.clone()
    }

    fn properties<'a>(
        &self,
        _: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
        self.property_reads.fetch_add(1, Relaxed);
        let _ = self.properties.iter().cloned().try_for_each(visit);
    }

    fn body<'a>(&self, _: &'a Message) -> Body<'a> {
        Body::Message
    }
}

fn fixed_format(fields: Fields<'static>, properties: &[Property<'static>]) -> &'static FixedFormat {
    Box::leak(Box::new(FixedFormat {
        fields,
        properties: properties.to_vec(),
        ..FixedFormat::default()
    }))
}

fn persistent() -> Headers {
    Headers::new(BodyType::Message, true)
}

fn message(format: &'static FixedFormat, headers: Headers) -> Message {
    let (encoded, layout) = ("12345".into(), Layout::default());
    let metadata = Metadata {
        id: MessageId { epoch: 7, serial: 9 },
        arrived: Timestamp::from_millis(1000).unwrap(),
        destination: Destination::new(Kind::Queue, "orders"),
    };
    Message::new(
        IncomingMessage { format, encoded, layout, headers, broker_annotations: None },
        metadata,
        Arc::new(()),
    )
}

fn typed(name: &str, value: Value<'static>) -> Property<'static> {
    Property { name: name.to_owned().into(), value, typed: true }
}

fn int(name: &str, n: i32) -> Property<'static> {
    typed(name, Value::Int(n))
}

fn flag(name: &str, value: bool) -> Property<'static> {
    typed(name, Value::Boolean(value))
}

fn string(name: &str, text: &str) -> Property<'static> {
    typed(name, Value::String(text.to_owned().into()))
}

fn untyped(name: &str, text: &str) -> Property<'static> {
    Property { typed: false, ..string(name, text) }
}

fn parse(text: &str) -> Result<Option<Selector>, Refusal> {
    Selector::parse(text, Conversion::Untyped, &Limits::default())
}

#[track_caller]
fn compile(text: &str) -> Selector {
    parse(text).unwrap_or_else(|refusal| panic!("{text}: {refusal}")).unwrap()
}

#[track_caller]
fn truth(text: &str, properties: &[Property<'static>]) -> Option<bool> {
    let message = message(fixed_format(Fields::default(), properties), persistent());
    compile(text).truth(&SelectorInput::new(&message, 0))
}

#[test]
fn the_memory_size_covers_the_compiled_form() {
    let size = |text: &str| {
        let selector = Selector::parse(text, Conversion::Untyped, &Limits::default());
        selector.unwrap().unwrap().memory_size()
    };
    assert!(size("color = 'red'") < 512);
    let finder = size_of::<memchr::memmem::Finder<'_>>();
    assert!(size(&format!("a LIKE '{}%'", "%x".repeat(200))) > 200 * finder);
    assert!(size(&format!("a = 1{}", "+1".repeat(200))) > 200 * size_of::<Expression>());
}
