//! Maps JMS properties to STOMP headers and back. The `property-types` header carries their types.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::ops::ControlFlow;

use ferrymq_jms::scan::find;
use ferrymq_jms::{Message, NameSet, Property, Refusal, Type, Value};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::header_index::HeaderIndex;
use super::reserved::ReservedHeader;
use super::translate::Recipient;
use crate::frame::{Head, Writer};
use crate::queue_arguments::is_argument;
use crate::values::invalid;

/// The prefix for a property whose name is empty or is that of a reserved header.
const PREFIX: &str = "property.";

/// The characters that are percent-encoded in a name within `property-types`.
const SYNTAX: &AsciiSet = &CONTROLS.add(b'%').add(b',').add(b'=').add(b' ');

/// Returns whether a property with this name needs [`PREFIX`] in order to be read back under the
/// same name.
fn needs_prefix(name: &str) -> bool {
    let name = if name.starts_with(PREFIX) { name.trim_start_matches(PREFIX) } else { name };
    let name = name.trim_ascii();
    name.is_empty()
        || ReservedHeader::named(name.as_bytes()).is_some()
        || is_argument(name.as_bytes())
}

/// Returns the name of the property that a header carries.
#[inline(always)]
pub(super) fn unprefixed(header: Cow<'_, str>) -> Cow<'_, str> {
    if header.strip_prefix(PREFIX).is_some_and(needs_prefix) {
        without_prefix(header)
    } else {
        header
    }
}

#[cold]
fn without_prefix(header: Cow<'_, str>) -> Cow<'_, str> {
    match header {
        Cow::Borrowed(header) => header[PREFIX.len()..].into(),
        Cow::Owned(header) => header[PREFIX.len()..].to_owned().into(),
    }
}

/// The types that `property-types` declares, sorted by the name of the property.
#[derive(Default)]
pub(super) struct Types<'a>(Vec<(Cow<'a, str>, Type)>);

impl<'a> Types<'a> {
    pub(super) fn of(index: &HeaderIndex<'a>) -> Result<Self, Refusal> {
        match index.get(ReservedHeader::PropertyTypes) {
            None => Ok(Self::default()),
            Some(Cow::Borrowed(list)) => Self::parse(list),
            Some(Cow::Owned(list)) => {
                let types = Types::parse(&list)?.0.into_iter();
                Ok(Self(types.map(|(name, kind)| (name.into_owned().into(), kind)).collect()))
            }
        }
    }

    fn parse(list: &'a str) -> Result<Self, Refusal> {
        let declaration = |pair: &'a str| {
            let (name, kind) = pair.rsplit_once('=')?;
            let name = percent_decode_str(name.trim_ascii()).decode_utf8().ok()?;
            Some((unprefixed(name), Type::named(kind.trim_ascii())?))
        };
        let bad =
            |pair| invalid(ReservedHeader::PropertyTypes.name(), "pairs such as count=long", pair);
        let mut types = list
            .split(',')
            .filter(|pair| !pair.trim_ascii().is_empty())
            .map(|pair| declaration(pair).ok_or_else(|| bad(pair)))
            .collect::<Result<Vec<_>, _>>()?;
        types.sort_by(|(one, _), (other, _)| one.cmp(other));
        types.dedup_by(|(later, _), (first, _)| later == first);
        Ok(Self(types))
    }

    fn get(&self, name: &str) -> Option<Type> {
        let index = self.0.binary_search_by(|(declared, _)| (**declared).cmp(name)).ok()?;
        Some(self.0[index].1)
    }
}

/// Refuses a property whose value is not valid for its declared type.
#[inline]
pub(super) fn check_types(index: &HeaderIndex<'_>) -> Result<(), Refusal> {
    if !index.has(ReservedHeader::PropertyTypes) {
        return Ok(());
    }
    read(index.head, &Types::of(index)?).try_for_each(|property| property.map(drop))
}

/// Returns the properties in a frame's head. Of a repeated header, only the first is returned.
pub(super) fn read<'a>(
    head: Head<'a>,
    types: &Types<'_>,
) -> impl Iterator<Item = Result<Property<'a>, Refusal>> {
    let (mut seen, mut seen_decoded) = (NameSet::default(), BTreeSet::new());
    head.headers()
        .filter(move |header| {
            ReservedHeader::named(header.raw_name()).is_none()
                && !is_argument(header.raw_name())
                && match header.has_ambiguous_name() {
                    true => seen_decoded.insert(header.name()),
                    false => seen.insert(header.raw_name()),
                }
        })
        .map(|header| {
            let name = unprefixed(header.name());
            let Some(kind) = types.get(&name) else {
                return Ok(Property { name, value: Value::String(header.value()), typed: false });
            };
            let value = Value::from_text(kind, header.value()).ok_or_else(|| {
                let expected = format!("of its declared type, {}", kind.name());
                invalid(&format!("the property {name:?}"), &expected, &header.value())
            })?;
            Ok(Property { name, value, typed: true })
        })
}

/// Writes the properties of a message that arrived over another protocol.
pub(super) fn write(frame: &mut Writer<'_>, message: &Message, recipient: Recipient) {
    let mut types = String::new();
    message.properties(|property| {
        if !recipient.gets(property.name.as_bytes()) {
            return ControlFlow::Continue(());
        }
        let name = match &*property.name {
            name if needs_prefix(name) => &format!("{PREFIX}{name}"),
            name => name,
        };
        let has_nul = |text: &str| find(text.as_bytes(), 0, [0]).is_some();
        let mut declare = |value: &Value<'_>| {
            frame.display(name, value);
            let name = utf8_percent_encode(name, SYNTAX);
            let _ = write!(types, ",{name}={}", value.kind().name());
        };
        match &property.value {
            Value::String(text) if !has_nul(text) => _ = frame.header(name, text),
            // A header cannot contain a NUL, so such text is sent and declared as binary.
            value if *value == Value::Char('\0') || value.as_str().is_some_and(has_nul) => {
                declare(&Value::Binary(value.to_string().into_bytes().into()));
            }
            value => declare(value),
        }
        ControlFlow::Continue(())
    });
    if let Some(types) = types.strip_prefix(',') {
        frame.header(ReservedHeader::PropertyTypes.name(), types);
    }
}
