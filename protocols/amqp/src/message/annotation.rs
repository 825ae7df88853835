//! The message annotations of the AMQP JMS mapping, and those that FerryMQ adds to dead letters.

use std::time::Duration;

use ferrymq_jms::{BodyType, Kind, ScheduleField, Timestamp, Type, Value};

use super::sections::MapSection;
use crate::codec::{DecodeError, Item, Items, SymbolRef, descriptor};

pub(super) const BODY_TYPE: &str = "x-opt-jms-msg-type";
pub(super) const DESTINATION_KIND: &str = "x-opt-jms-dest";
pub(super) const REPLY_TO_KIND: &str = "x-opt-jms-reply-to";
pub(super) const DELIVERY_TIME: &str = "x-opt-delivery-time";
pub(super) const DELIVERY_DELAY: &str = "x-opt-delivery-delay";
pub(super) const ORIGINAL_MESSAGE_ID: &str = "x-opt-original-message-id";
pub(super) const ORIGINAL_DESTINATION: &str = "x-opt-original-destination";
pub(super) const DEAD_LETTER_REASON: &str = "x-opt-dead-letter-reason";
pub(super) const ORIGINAL_EXPIRY: &str = "x-opt-original-expiry";

/// The body types, indexed by their code in [`BODY_TYPE`].
pub(super) const BODY_TYPES: [BodyType; 6] = [
    BodyType::Message,
    BodyType::Object,
    BodyType::Map,
    BodyType::Bytes,
    BodyType::Stream,
    BodyType::Text,
];
/// The destination kinds, indexed by their code in [`DESTINATION_KIND`] and [`REPLY_TO_KIND`].
pub(super) const KINDS: [Kind; 4] =
    [Kind::Queue, Kind::Topic, Kind::TemporaryQueue, Kind::TemporaryTopic];

/// Appends the message annotations for a body type and a delivery delay, if either is given.
/// `delay` holds the start and the length of the delay. The resulting delivery time is written too,
/// because some brokers read only that.
#[inline]
pub fn write_jms_annotations(
    body_type: Option<BodyType>,
    delay: Option<(Timestamp, Duration)>,
    out: &mut Vec<u8>,
) {
    let mut section = MapSection::begin(descriptor::MESSAGE_ANNOTATIONS, out);
    if let Some(code) = BODY_TYPES.iter().position(|known| Some(*known) == body_type) {
        section.entry(&SymbolRef(BODY_TYPE), &Value::Byte(code as i8));
    }
    if let Some((start, delay)) = delay {
        let due = (start + delay).millis();
        section.entry(&SymbolRef(DELIVERY_TIME), &Value::Long(due));
        section.entry(&SymbolRef(DELIVERY_DELAY), &Value::Long(due - start.millis()));
    }
    section.end();
}

/// The message annotations of an incoming message that the broker acts on.
#[derive(Debug, Default)]
pub(super) struct Annotations {
    pub(super) body_type: Option<BodyType>,
    pub(super) destination_kind: Option<Kind>,
    pub(super) reply_to_kind: Option<Kind>,
    pub(super) delivery_time: Option<i64>,
    pub(super) delivery_delay: Option<i64>,
    /// Whether an annotation asks for a schedule.
    pub(super) has_schedule: bool,
    /// Whether a key is not an ASCII symbol or a code is not a byte. Stock clients cannot read
    /// either.
    pub(super) needs_rewrite: bool,
}

impl Annotations {
    #[inline(always)]
    pub(super) fn read(mut entries: Items<'_>) -> Result<Self, DecodeError> {
        let mut read = Self::default();
        while let Some((key, value)) = entries.entry()? {
            read.needs_rewrite |= key.kind()? != Type::Symbol || key.is_non_ascii_symbol();
            // Keys are compared as bytes, which avoids validating their UTF-8.
            let is = |name: &str| key.octets() == Ok(name.as_bytes()) && !value.is_null();
            if is(BODY_TYPE) {
                read.body_type = read.code(BODY_TYPE, value, &BODY_TYPES)?;
            } else if is(DESTINATION_KIND) {
                read.destination_kind = read.code(DESTINATION_KIND, value, &KINDS)?;
            } else if is(REPLY_TO_KIND) {
                read.reply_to_kind = read.code(REPLY_TO_KIND, value, &KINDS)?;
            } else if is(DELIVERY_TIME) {
                read.delivery_time = Some(millis(DELIVERY_TIME, value)?);
            } else if is(DELIVERY_DELAY) {
                read.delivery_delay = Some(millis(DELIVERY_DELAY, value)?);
            } else if key.octets().ok().and_then(ScheduleField::of_annotation).is_some() {
                read.has_schedule = true;
            }
        }
        Ok(read)
    }

    #[inline(always)]
    fn code<T: Copy>(
        &mut self,
        name: &'static str,
        value: Item<'_>,
        meanings: &[T],
    ) -> Result<Option<T>, DecodeError> {
        self.needs_rewrite |= value.kind()? != Type::Byte;
        let index = usize::try_from(integer(name, value)?).ok();
        index
            .and_then(|index| meanings.get(index))
            .map(|m| Some(*m))
            .ok_or(DecodeError::Field(name))
    }
}

/// Reads milliseconds. Python and JavaScript programs often compute them as floating-point numbers.
fn millis(name: &'static str, value: Item<'_>) -> Result<i64, DecodeError> {
    let number = match value.kind()? {
        Type::Float | Type::Double => value.to_value()?,
        _ => return integer(name, value),
    };
    match number {
        Value::Float(millis) if millis.is_finite() => Ok(millis.ceil() as i64),
        Value::Double(millis) if millis.is_finite() => Ok(millis.ceil() as i64),
        _ => Err(DecodeError::Field(name)),
    }
}

#[inline]
pub(super) fn integer(name: &'static str, value: Item<'_>) -> Result<i64, DecodeError> {
    match value.kind()? {
        Type::Byte => Some(i8::from_be_bytes(value.fixed()?).into()),
        Type::List | Type::Map | Type::Array | Type::Described => None,
        _ => value.to_value()?.as_i64(),
    }
    .ok_or(DecodeError::Field(name))
}
