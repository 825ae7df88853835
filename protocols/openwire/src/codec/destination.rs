//! Destinations as OpenWire names them, and their mapping to the broker's addresses.

use std::borrow::Cow;

use ferrymq_jms::heap::{self, HeapSize};
use ferrymq_jms::{Address, Destination, Kind, Target};

use super::field::object_type;
use super::{Decode, DecodeError, Encode, Parsed, decode, type_code};

/// A kind of destination and a name. The name of a composite is a list with commas, in which a
/// part of another kind has a prefix such as `topic://`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WireDestination<'a> {
    /// The kind of destination.
    pub kind: Kind,
    /// What the Java client calls the physical name.
    pub name: Cow<'a, str>,
}

impl Default for WireDestination<'_> {
    fn default() -> Self {
        Self { kind: Kind::Queue, name: Cow::Borrowed("") }
    }
}

impl WireDestination<'_> {
    /// Returns a destination that borrows this one's name.
    #[inline]
    pub fn borrowed(&self) -> WireDestination<'_> {
        WireDestination { kind: self.kind, name: Cow::Borrowed(&self.name) }
    }

    /// Returns a destination that does not borrow from its frame.
    pub fn into_owned(self) -> WireDestination<'static> {
        WireDestination { kind: self.kind, name: self.name.into_owned().into() }
    }

    /// Returns the text of the address, which is to be resolved with [`Self::kind`] as the hint.
    #[inline]
    pub fn address(&self) -> Cow<'_, str> {
        if !self.name.contains(',') && !self.kind.is_temporary() {
            return Cow::Borrowed(&self.name);
        }
        // A part without a prefix has the composite's kind. In an address it would have the kind
        // of the first part, and would never be temporary.
        let qualified = self.parts().map(|part| match Address::is_bare(part) {
            true => format!("{}{part}", prefix(self.kind)),
            false => part.to_owned(),
        });
        qualified.collect::<Vec<_>>().join(",").into()
    }

    /// Returns the names in a composite, or else the one name. Like the Java client, this trims
    /// them and skips the empty ones.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &str> {
        let parts = self.name.split(',').map(|part| part.trim_matches(|c| c <= ' '));
        parts.filter(|part| !part.is_empty())
    }
}

/// Returns the prefix that gives the kind of one part of a composite.
fn prefix(kind: Kind) -> &'static str {
    match kind {
        Kind::Queue => "queue://",
        Kind::Topic => "topic://",
        Kind::TemporaryQueue => "temp-queue://",
        Kind::TemporaryTopic => "temp-topic://",
    }
}

/// Returns whether a client and the address parser both take `name` as nothing but a name.
#[inline]
fn is_plain(name: &str) -> bool {
    Address::is_bare(name)
        && !name.contains([',', '?'])
        && !name.contains("::")
        && !name.ends_with(':')
        && name.trim().len() == name.len()
}

/// A name that would be read as syntax is written as a full address, in which it is escaped.
impl<'a> From<&'a Destination> for WireDestination<'a> {
    #[inline]
    fn from(destination: &'a Destination) -> Self {
        let name = match destination.name() {
            name if is_plain(name) => name.into(),
            _ => destination.to_string().into(),
        };
        Self { kind: destination.kind(), name }
    }
}

/// A subscription is a queue, and has Classic's name for it if its topic is a virtual topic.
impl<'a> From<&'a Target> for WireDestination<'a> {
    fn from(target: &'a Target) -> Self {
        let topic = Self::from(&target.destination);
        let name = match &target.subscription {
            None => return topic,
            Some(name) if topic.name.starts_with("VirtualTopic.") && !name.contains('.') => {
                format!("Consumer.{name}.{}", topic.name)
            }
            Some(name) => format!("{}::{name}", topic.name),
        };
        Self { kind: Kind::Queue, name: name.into() }
    }
}

impl<'a> From<&'a Address> for WireDestination<'a> {
    fn from(address: &'a Address) -> Self {
        let mut parts = address.targets().iter().map(Self::from);
        let mut composite = parts.next().expect("an address has at least one target");
        for Self { kind, name } in parts {
            let is_implied = kind == composite.kind || !Address::is_bare(&name);
            composite.name.to_mut().extend([
                ",",
                if is_implied { "" } else { prefix(kind) },
                &name,
            ]);
        }
        composite
    }
}

impl<'a> Decode<'a> for WireDestination<'a> {
    #[inline]
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        let (input, code) = object_type(input)?;
        let kind = match code {
            type_code::QUEUE => Kind::Queue,
            type_code::TOPIC => Kind::Topic,
            type_code::TEMP_QUEUE => Kind::TemporaryQueue,
            type_code::TEMP_TOPIC => Kind::TemporaryTopic,
            other => return DecodeError::UnexpectedType(other).fail(),
        };
        decode(input).map(|(rest, name)| (rest, Self { kind, name }))
    }
}

impl Encode for WireDestination<'_> {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        let code = match self.kind {
            Kind::Queue => type_code::QUEUE,
            Kind::Topic => type_code::TOPIC,
            Kind::TemporaryQueue => type_code::TEMP_QUEUE,
            Kind::TemporaryTopic => type_code::TEMP_TOPIC,
        };
        (true, code, &self.name).encode(out);
    }
}

impl HeapSize for WireDestination<'_> {
    fn heap_size(&self) -> usize {
        heap::allocation(self.name.len())
    }
}
