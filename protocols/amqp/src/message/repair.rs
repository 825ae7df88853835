//! Detects and repairs messages that the broker can read but Proton or Qpid JMS cannot.
//!
//! The stored bytes never change. Repairs are made on delivery, so they also cover messages that
//! come from an earlier release's journal, from an export or over a bridge.

use bytes::Bytes;
use ferrymq_jms::{BodyType, Type};

use super::format::octets;
use super::inspect::body_type;
use super::sections::{MapSection, Part, Sections, write_data};
use crate::codec::{Compound, DecodeError, Encode, Item, descriptor};

/// The numbers of fields that the standard defines. Qpid JMS fails on a longer list.
const HEADER_FIELDS: usize = 5;
const PROPERTIES_FIELDS: usize = 13;

/// Returns whether the message has no bytes, a header with extra fields, or a header or message
/// annotations with a symbolic descriptor, which Proton would skip.
#[inline]
pub(super) fn has_unreadable_start(sections: &Sections<'_>) -> bool {
    sections.encoded.is_empty()
        || field_count(sections, Part::Header) > HEADER_FIELDS
        || is_symbolic(sections, Part::Header)
        || is_symbolic(sections, Part::MessageAnnotations)
}

/// Returns whether the properties have extra fields, or an application property's name is not a
/// string.
#[inline]
pub(super) fn has_invalid_properties(sections: &Sections<'_>) -> bool {
    let mut entries = sections.application_properties().unwrap_or_default();
    while let Ok(Some((name, _))) = entries.entry() {
        if name.kind() != Ok(Type::String) {
            return true;
        }
    }
    field_count(sections, Part::Properties) > PROPERTIES_FIELDS
}

/// Returns whether a section of the bare message has a symbolic descriptor that should become a
/// number. Proton silently skips such a section. The section is valid, so it is kept if the message
/// has a footer, which may hold a signature of the exact bytes.
#[inline]
pub(super) fn has_symbolic_section(sections: &Sections<'_>) -> bool {
    sections.bytes(Part::Footer).is_empty()
        && (is_symbolic(sections, Part::Properties)
            || is_symbolic(sections, Part::ApplicationProperties)
            || is_symbolic(sections, Part::Body))
}

/// Returns whether the body has several sections, of which Qpid JMS would keep only the last.
#[inline(always)]
pub(super) fn has_split_body(sections: &Sections<'_>) -> bool {
    let body = sections.bytes(Part::Body);
    !body.is_empty() && Item::parse_described(body).is_ok_and(|(rest, ..)| !rest.is_empty())
}

/// Returns the JMS body type that the sender `named`, if Qpid JMS can read the body as that type.
/// Otherwise it returns the type that the body's content implies.
#[inline]
pub(super) fn readable_type(sections: &Sections<'_>, named: BodyType) -> BodyType {
    let (section, content) = sections.body().next().unwrap_or((descriptor::AMQP_VALUE, Item::NULL));
    body_type(sections, (section, content.kind().unwrap_or(Type::Null)), None, Some(named))
}

/// Returns a copy of the message with valid properties and numeric descriptors. With `join_body`,
/// the copy has its body in one section.
#[cold]
pub(super) fn repaired(sections: &Sections<'_>, join_body: bool) -> Result<Bytes, DecodeError> {
    let mut out = Vec::with_capacity(sections.encoded.len());
    out.extend_from_slice(sections.bytes(Part::Header));
    out.extend_from_slice(sections.bytes(Part::MessageAnnotations));
    if field_count(sections, Part::Properties) > PROPERTIES_FIELDS {
        sections.properties()?.encode(&mut out);
    } else if let Some(list) = sections.content(Part::Properties)? {
        write_section(descriptor::PROPERTIES, list, &mut out);
    }
    let mut entries = sections.application_properties()?;
    let mut section = MapSection::begin(descriptor::APPLICATION_PROPERTIES, &mut out);
    while let Some((name, value)) = entries.entry()? {
        section.entry(&name.text()?, &value);
    }
    section.end();
    match sections.body().next().filter(|_| join_body) {
        Some((descriptor::DATA, _)) => write_data(&octets(sections), &mut out),
        Some((descriptor::AMQP_SEQUENCE, _)) => write_joined_sequences(sections, &mut out)?,
        _ => sections.body().for_each(|(kind, content)| write_section(kind, content, &mut out)),
    }
    out.extend_from_slice(sections.bytes(Part::Footer));
    Ok(out.into_boxed_slice().into())
}

fn write_section(kind: u64, content: Item<'_>, out: &mut Vec<u8>) {
    descriptor::write(kind, out);
    content.encode(out);
}

fn write_joined_sequences(sections: &Sections<'_>, out: &mut Vec<u8>) -> Result<(), DecodeError> {
    descriptor::write(descriptor::AMQP_SEQUENCE, out);
    let (list, mut count) = (Compound::list(out), 0);
    for (_, content) in sections.body() {
        for element in content.list()? {
            element?.encode(out);
            count += 1;
        }
    }
    list.end(count, out);
    Ok(())
}

#[inline(always)]
fn is_symbolic(sections: &Sections<'_>, part: Part) -> bool {
    descriptor::is_symbolic(sections.bytes(part))
}

#[inline(always)]
fn field_count(sections: &Sections<'_>, part: Part) -> usize {
    let list = sections.content(part).ok().flatten().and_then(|content| content.list().ok());
    list.map_or(0, |fields| fields.left())
}
