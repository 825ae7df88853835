//! Validates an incoming message, and extracts what routing needs.

use std::time::Duration;

use bytes::Bytes;
use ferrymq_jms::{
    BodyType, Condition, Headers, IncomingMessage, Kind, Layout, Limits, NameSet, Refusal,
    SERIALIZED_OBJECT, Timestamp, Type, Value, is_textual,
};

use super::annotation::Annotations;
use super::format::{FORMAT, layout, octets, property_value};
use super::sections::{Part, Sections};
use crate::codec::{Decode, DecodeError, Item, Items, Validator, descriptor};

const MAPS: [Part; 4] = [
    Part::DeliveryAnnotations,
    Part::MessageAnnotations,
    Part::ApplicationProperties,
    Part::Footer,
];

/// The result of validating a message.
#[derive(Clone, Copy, Debug)]
pub struct Inspection<'a> {
    to: Option<&'a [u8]>,
    /// The kind of destination that the message's `to` address refers to, if that is a bare name.
    pub to_kind: Option<Kind>,
    /// The headers that routing needs.
    pub headers: Headers,
    layout: Layout,
    is_empty: bool,
    has_non_ascii_symbol: bool,
}

/// The fields of the properties section that routing needs.
#[derive(Default)]
struct RoutingProperties<'a> {
    to: Option<&'a [u8]>,
    content_type: Option<&'a [u8]>,
    names_user_or_group: bool,
    expires: Option<Timestamp>,
    created: Option<Timestamp>,
}

impl<'a> RoutingProperties<'a> {
    /// Accepts the same input as [`Sections::properties`] at half the cost, because it builds no
    /// `str`.
    #[inline(always)]
    fn read(list: Item<'a>) -> Result<Self, DecodeError> {
        let (mut read, mut fields) = (Self::default(), list.list()?);
        let text = |item: Item<'a>, kind| {
            if item.kind()? == kind { item.utf8() } else { Err(DecodeError::Mismatch) }
        };
        for index in 0..fields.left().min(13) {
            let Some(item) = fields.next_non_null()? else { continue };
            match index {
                0 | 5 if matches!(item.kind()?, Type::Uuid | Type::Ulong | Type::Binary) => {}
                1 => read.names_user_or_group = !<&[u8]>::decode(item)?.is_empty(),
                2 => read.to = Some(text(item, Type::String)?),
                6 => read.content_type = Some(text(item, Type::Symbol)?),
                7 => _ = text(item, Type::Symbol)?,
                8 => read.expires = Decode::decode(item)?,
                9 => read.created = Decode::decode(item)?,
                11 => _ = u32::decode(item)?,
                _ => {
                    text(item, Type::String)?;
                    read.names_user_or_group |= index == 10;
                }
            }
        }
        fields.finish().map(|()| read)
    }
}

impl<'a> Inspection<'a> {
    /// Returns the `to` address from the message's properties.
    pub fn to(&self) -> Option<&'a str> {
        str::from_utf8(self.to?).ok()
    }

    /// Refuses what a producer may not send. This is not part of [`Self::of`], because a message
    /// that another broker delivers, or that is already stored, must still be readable.
    #[inline]
    pub(crate) fn check_new_send(&self) -> Result<(), Refusal> {
        if self.is_empty {
            return Err(Condition::Malformed.because("the message is empty: it has no sections"));
        } else if self.has_non_ascii_symbol {
            return Err(
                Condition::Malformed.because("a symbol or an annotation's key is not ASCII")
            );
        }
        Ok(())
    }

    /// Validates a whole message. `now` is its arrival time, from which its time to live and delay
    /// count.
    pub fn of(encoded: &'a [u8], limits: &Limits, now: Timestamp) -> Result<Self, Refusal> {
        let sections = Sections::parse(encoded)?;
        let [mut map_validator, mut body_validator] =
            [(); 2].map(|()| Validator::new(limits.nesting, limits.elements));
        check_maps(&sections, limits, &mut map_validator)?;
        let shape = check_body(&sections, &mut body_validator).map_err(refusal_naming_setting)?;
        let header = sections.header()?;
        let properties =
            sections.content(Part::Properties)?.map(RoutingProperties::read).transpose();
        // The full decoder's error names the invalid field.
        let name_field = |error| sections.properties().err().unwrap_or(error);
        let properties = properties.map_err(name_field)?.unwrap_or_default();
        let annotations = Annotations::read(sections.message_annotations()?)?;

        let after = |millis: u64| now + Duration::from_millis(millis);
        let lifetime = header.ttl.filter(|ttl| *ttl > 0).map(|ttl| after(ttl.into()));
        let delay = annotations.delivery_delay.filter(|delay| *delay > 0);
        let delivery_time = annotations.delivery_time.and_then(Timestamp::from_millis);
        let body_type = body_type(&sections, shape, properties.content_type, annotations.body_type);
        let mut headers = Headers {
            body_type,
            untyped: body_type == BodyType::Bytes
                && annotations.body_type.is_none()
                && properties.content_type.is_none(),
            persistent: header.durable,
            priority: header.priority.min(Headers::MAX_PRIORITY),
            keyed: properties.names_user_or_group,
            timestamp: properties.created,
            expires: properties.expires.or(lifetime),
            deliver_at: delivery_time.or(delay.map(|delay| after(delay.unsigned_abs()))),
            is_delay_relative: delay.is_some(),
            has_schedule: annotations.has_schedule,
        };
        apply_application_properties(
            sections.application_properties()?,
            &mut headers,
            &mut map_validator,
            limits,
            now,
        )?;
        let layout = layout(&sections, &header, &annotations);
        Ok(Self {
            to: properties.to,
            to_kind: annotations.destination_kind,
            headers,
            layout,
            is_empty: encoded.is_empty(),
            has_non_ascii_symbol: map_validator.saw_non_ascii_symbol
                || body_validator.saw_non_ascii_symbol,
        })
    }

    /// Returns a function that builds the [`IncomingMessage`] from the inspected bytes. This ends
    /// the borrow of those bytes, so that they can be moved rather than cloned.
    #[inline]
    pub fn into_constructor(self) -> impl FnOnce(Bytes) -> IncomingMessage + use<> {
        let Self { headers, layout, .. } = self;
        move |encoded| IncomingMessage {
            format: &FORMAT,
            encoded,
            layout,
            headers,
            broker_annotations: None,
        }
    }
}

/// Validates a whole message, and returns it in the form that the router accepts.
#[inline]
pub fn read_message(
    encoded: Bytes,
    limits: &Limits,
    now: Timestamp,
) -> Result<IncomingMessage, Refusal> {
    Ok(Inspection::of(&encoded, limits, now)?.into_constructor()(encoded))
}

/// Converts a decode error to a refusal, and adds the name of the setting if a limit was exceeded.
fn refusal_naming_setting(error: DecodeError) -> Refusal {
    let mut refusal = Refusal::from(error);
    refusal.reason.push_str(match error {
        DecodeError::Nesting(_) => " (nesting)",
        DecodeError::Elements(_) => " (elements)",
        _ => "",
    });
    refusal
}

/// Checks the size of everything but the body, the number of map entries, and the annotations and
/// footer.
fn check_maps(
    sections: &Sections<'_>,
    limits: &Limits,
    validator: &mut Validator,
) -> Result<(), Refusal> {
    let exceeded = |reason| Err(Condition::LimitExceeded.because(reason));
    let size = sections.encoded.len() - sections.bytes(Part::Body).len();
    if size > limits.header_size {
        let limit = limits.header_size;
        return exceeded(format!("the headers pass the limit of {limit} bytes (header_size)"));
    } else if size == sections.bytes(Part::Header).len() + sections.bytes(Part::Properties).len() {
        return Ok(());
    }
    let mut count = 0;
    for part in MAPS {
        if sections.bytes(part).is_empty() {
            continue;
        }
        let mut entries = sections.map(part)?;
        count += entries.left() / 2;
        if count > limits.header_count {
            let limit = limits.header_count;
            return exceeded(format!(
                "the headers pass the limit of {limit} entries (header_count)"
            ));
        } else if part == Part::ApplicationProperties {
            continue;
        }
        while let Some((key, value)) = entries.entry()? {
            if !matches!(key.kind()?, Type::Symbol | Type::Ulong | Type::String) {
                return Err(DecodeError::Field("the key of an annotation").into());
            }
            // A key that is a string is delivered as a symbol.
            validator.saw_non_ascii_symbol |= key.octets().is_ok_and(|name| !name.is_ascii());
            validator
                .check(key)
                .and_then(|()| validator.check(value))
                .map_err(refusal_naming_setting)?;
        }
        entries.finish()?;
    }
    Ok(())
}

/// Validates the body. Returns the descriptor of its sections and the type of their content.
fn check_body(
    sections: &Sections<'_>,
    validator: &mut Validator,
) -> Result<(u64, Type), DecodeError> {
    let mut shape = (descriptor::AMQP_VALUE, Type::Null);
    for (descriptor, content) in sections.body() {
        shape = (descriptor, content.kind()?);
        match shape {
            (descriptor::DATA, Type::Binary) => {}
            (descriptor::AMQP_VALUE, _) | (descriptor::AMQP_SEQUENCE, Type::List) => {
                validator.check(content)?;
            }
            _ => return Err(DecodeError::Field("the content of a body section")),
        }
    }
    Ok(shape)
}

/// Returns the JMS body type that the sender `named`, if the body can be read as that type.
/// Otherwise it returns the type that the body's content implies.
#[inline(always)]
pub(super) fn body_type(
    sections: &Sections<'_>,
    (descriptor, content): (u64, Type),
    content_type: Option<&[u8]>,
    named: Option<BodyType>,
) -> BodyType {
    let content_type = content_type.and_then(|name| str::from_utf8(name).ok());
    let is_utf8 = || str::from_utf8(&octets(sections)).is_ok();
    match (content, named) {
        (_, Some(BodyType::Object)) => BodyType::Object,
        (Type::Null, named) => named.unwrap_or(BodyType::Message),
        // Qpid JMS reads text from a data section, but not from a binary value.
        (Type::Binary, Some(BodyType::Text)) if descriptor == descriptor::DATA && is_utf8() => {
            BodyType::Text
        }
        (Type::Binary, None) if content_type == Some(SERIALIZED_OBJECT) => BodyType::Object,
        (Type::Binary, None)
            if descriptor == descriptor::DATA
                && content_type.is_some_and(is_textual)
                && is_utf8() =>
        {
            BodyType::Text
        }
        (Type::Binary, _) => BodyType::Bytes,
        (Type::String, _) => BodyType::Text,
        (Type::Map, _) => BodyType::Map,
        (Type::List, _) => BodyType::Stream,
        _ => BodyType::Object,
    }
}

/// Validates the application properties, and applies those that instruct the broker to `headers`.
/// Section 3.2.5 allows only simple values, but clients send others and brokers pass them on.
#[inline(always)]
fn apply_application_properties(
    mut entries: Items<'_>,
    headers: &mut Headers,
    validator: &mut Validator,
    limits: &Limits,
    now: Timestamp,
) -> Result<(), Refusal> {
    if entries.left() == 0 {
        return Ok(entries.finish()?);
    }
    let mut names = NameSet::default();
    while let Some((key, value)) = entries.entry()? {
        let name = key.utf8().map_err(|error| error.in_field("the name of a property"))?;
        let malformed = |why| {
            let name = String::from_utf8_lossy(name);
            Condition::Malformed.because(format!("the property {name:?} {why}"))
        };
        if !names.insert(name) {
            return Err(malformed("is given twice"));
        }
        validator.check(value).map_err(refusal_naming_setting)?;
        if matches!(value.kind()?, Type::List | Type::Map | Type::Array | Type::Described) {
            // Each selector decodes the value again, so an array of nulls, which takes no bytes
            // for its elements, must not make that expensive.
            let mut in_proportion = Validator::new(limits.nesting, value.content_size());
            in_proportion.check(value).map_err(|_| malformed("has more elements than bytes"))?;
        }
        headers.apply_property(name, || property_value(value).unwrap_or(Value::Null), now)?;
    }
    Ok(entries.finish()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::codec::Composite;
    use crate::message::Properties;

    const VALUES: [&[u8]; 10] = [
        b"\x41",
        b"\x43",
        b"\x53\x07",
        b"\x83\0\0\0\0\0\0\0\x09",
        b"\xa0\0",
        b"\xa0\x01b",
        b"\xa1\x01s",
        b"\xa1\x01\xff",
        b"\xa3\x01y",
        b"\x98sixteen bytes id",
    ];

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 3000, ..Default::default()
        })]

        #[test]
        fn the_quick_reading_of_properties_agrees_with_the_full_one(
            fields in prop::collection::vec(
                prop::option::weighted(0.15, prop::sample::select(&VALUES)), 0..15,
            ),
        ) {
            let content = fields.iter().map(|field| field.unwrap_or(b"\x40"));
            let content = content.collect::<Vec<_>>().concat();
            let list = [&[0xc0, content.len() as u8 + 1, fields.len() as u8], &*content].concat();
            let list = Item::parse(&list).unwrap().1;
            let quick = RoutingProperties::read(list).map(|read| {
                (read.to, read.content_type, read.names_user_or_group, read.expires, read.created)
            });
            let full = Properties::from_list(list).map(|read| {
                let is_named =
                    read.group_id.is_some() || read.user_id.is_some_and(|id| !id.is_empty());
                let to = read.to.map(str::as_bytes);
                let kind = read.content_type.map(|symbol| symbol.0.as_bytes());
                (to, kind, is_named, read.absolute_expiry_time, read.creation_time)
            });
            prop_assert_eq!(quick.ok(), full.ok());
        }
    }
}
