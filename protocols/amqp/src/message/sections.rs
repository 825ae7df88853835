//! Finds, reads and writes the sections of a message (section 3.2).

use ferrymq_jms::{Id, Timestamp};

use crate::codec::{
    Composite, Compound, Decode, DecodeError, Encode, Item, Items, SymbolRef, composite,
    descriptor, write_binary_prefix,
};

composite! {
    /// The header section, which says how a message is to be delivered. Brokers may change it.
    Header = descriptor::HEADER, "header" {
        durable: bool = false,
        priority: u8 = 4,
        ttl: Option<u32>,
        first_acquirer: bool = false,
        delivery_count: u32 = 0,
    }

    /// The standard properties of a message.
    Properties<'a> = descriptor::PROPERTIES, "properties" {
        message_id: Option<Id<'a>>,
        user_id: Option<&'a [u8]>,
        to: Option<&'a str>,
        subject: Option<&'a str>,
        reply_to: Option<&'a str>,
        correlation_id: Option<Id<'a>>,
        content_type: Option<SymbolRef<'a>>,
        content_encoding: Option<SymbolRef<'a>>,
        absolute_expiry_time: Option<Timestamp>,
        creation_time: Option<Timestamp>,
        group_id: Option<&'a str>,
        group_sequence: Option<u32>,
        reply_to_group_id: Option<&'a str>,
    }
}

/// Appends the application properties, unless there are none.
pub fn write_application_properties<'a, V: Encode>(
    properties: impl IntoIterator<Item = (&'a str, V)>,
    out: &mut Vec<u8>,
) {
    let mut section = MapSection::begin(descriptor::APPLICATION_PROPERTIES, out);
    for (name, value) in properties {
        section.entry(&name, &value);
    }
    section.end();
}

/// Appends a data section.
pub fn write_data(octets: &[u8], out: &mut Vec<u8>) {
    write_data_prefix(octets.len(), out);
    out.extend_from_slice(octets);
}

/// Writes the start of a data section. The caller must append `size` octets.
#[inline]
pub fn write_data_prefix(size: usize, out: &mut Vec<u8>) {
    descriptor::write(descriptor::DATA, out);
    write_binary_prefix(size, out);
}

/// Appends an amqp-value section.
pub fn write_value(value: &impl Encode, out: &mut Vec<u8>) {
    descriptor::write(descriptor::AMQP_VALUE, out);
    value.encode(out);
}

/// Writes a section that is a map. The section is omitted if it gets no entry.
pub(super) struct MapSection<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    map: Compound,
    entries: usize,
}

impl<'a> MapSection<'a> {
    #[inline]
    pub(super) fn begin(descriptor: u64, out: &'a mut Vec<u8>) -> Self {
        let start = out.len();
        descriptor::write(descriptor, out);
        Self { map: Compound::map(out), out, start, entries: 0 }
    }

    #[inline]
    pub(super) fn entry(&mut self, key: &impl Encode, value: &impl Encode) {
        key.encode(self.out);
        value.encode(self.out);
        self.entries += 1;
    }

    #[inline]
    pub(super) fn end(self) {
        match self.entries {
            0 => self.out.truncate(self.start),
            entries => self.map.end(2 * entries, self.out),
        }
    }
}

/// The parts of a message, in their order. The body may be several sections.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Header,
    DeliveryAnnotations,
    MessageAnnotations,
    Properties,
    ApplicationProperties,
    Body,
    Footer,
}

/// A message whose sections have been located and are in the right order. Their content is
/// validated only as it is read.
#[derive(Clone, Copy, Debug)]
pub struct Sections<'a> {
    pub(super) encoded: &'a [u8],
    /// The end offset of each [`Part`] except the footer.
    pub(super) ends: [u32; 6],
}

impl<'a> Sections<'a> {
    /// Finds the sections of a message.
    #[inline(always)]
    pub fn parse(encoded: &'a [u8]) -> Result<Self, DecodeError> {
        let size = u32::try_from(encoded.len())
            .or(Err(DecodeError::Invalid("a message is larger than 4 GiB")))?;
        let (mut rest, mut ends, mut previous) = (encoded, [0; 6], None);
        while !rest.is_empty() {
            let (after, descriptor, _) =
                Item::parse_described(rest).map_err(|error| error.in_field("a section"))?;
            let part = match descriptor {
                descriptor::HEADER => Part::Header,
                descriptor::DELIVERY_ANNOTATIONS => Part::DeliveryAnnotations,
                descriptor::MESSAGE_ANNOTATIONS => Part::MessageAnnotations,
                descriptor::PROPERTIES => Part::Properties,
                descriptor::APPLICATION_PROPERTIES => Part::ApplicationProperties,
                descriptor::DATA | descriptor::AMQP_SEQUENCE | descriptor::AMQP_VALUE => Part::Body,
                descriptor::FOOTER => Part::Footer,
                _ => return Err(DecodeError::Invalid("a section is of an unknown kind")),
            };
            let repeats = previous == Some((part, descriptor))
                && matches!(descriptor, descriptor::DATA | descriptor::AMQP_SEQUENCE);
            if previous.is_some_and(|(earlier, _)| earlier >= part) && !repeats {
                return Err(DecodeError::Invalid("sections are repeated or out of order"));
            }
            if let Some(end) = ends.get_mut(part as usize) {
                *end = size - after.len() as u32;
            }
            (rest, previous) = (after, Some((part, descriptor)));
        }
        // A part that is missing ends where the one before it does.
        for index in 1..ends.len() {
            ends[index] = ends[index].max(ends[index - 1]);
        }
        Ok(Self { encoded, ends })
    }

    /// Returns the header, or its defaults if the message has none.
    #[inline(always)]
    pub fn header(&self) -> Result<Header, DecodeError> {
        match self.content(Part::Header)? {
            Some(list) => Header::from_list(list),
            None => Ok(Header::default()),
        }
    }

    /// Returns the standard properties, or their defaults if the message has none.
    #[inline(always)]
    pub fn properties(&self) -> Result<Properties<'a>, DecodeError> {
        match self.content(Part::Properties)? {
            Some(list) => Properties::from_list(list),
            None => Ok(Properties::default()),
        }
    }

    /// Returns the keys and values of the message annotations.
    #[inline(always)]
    pub fn message_annotations(&self) -> Result<Items<'a>, DecodeError> {
        self.map(Part::MessageAnnotations)
    }

    /// Returns the keys and values of the application properties.
    #[inline(always)]
    pub fn application_properties(&self) -> Result<Items<'a>, DecodeError> {
        self.map(Part::ApplicationProperties)
    }

    /// Returns the descriptor and content of each section of the body.
    #[inline]
    pub fn body(&self) -> impl Iterator<Item = (u64, Item<'a>)> + use<'a> {
        let mut rest = self.bytes(Part::Body);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let (after, descriptor, content) =
                    Item::parse_described(Some(rest).filter(|rest| !rest.is_empty())?).ok()?;
                rest = after;
                Some((descriptor, content))
            },
        )
    }

    /// Returns the octets of the body's first section, if it holds data, a binary or a string.
    #[inline]
    pub fn octets(&self) -> Option<&'a [u8]> {
        self.body().next()?.1.octets().ok()
    }

    /// Decodes the body, which must be an amqp-value section of type `T`.
    pub fn value<T: Decode<'a>>(&self) -> Result<T, DecodeError> {
        match self.body().next() {
            Some((descriptor::AMQP_VALUE, value)) => T::decode(value),
            _ => Err(DecodeError::Mismatch),
        }
    }

    #[inline(always)]
    pub(super) fn map(&self, part: Part) -> Result<Items<'a>, DecodeError> {
        match self.content(part)? {
            Some(content) => content.map().map_err(|error| error.in_field("the map of a section")),
            None => Ok(Items::default()),
        }
    }

    /// Returns the value of a part without its descriptor, or `None` if the part is absent.
    #[inline(always)]
    pub(super) fn content(&self, part: Part) -> Result<Option<Item<'a>>, DecodeError> {
        match self.bytes(part) {
            [] => Ok(None),
            section => Ok(Some(Item::parse_described(section)?.2)),
        }
    }

    /// Returns the bytes from the start of a part to the end of the message.
    #[inline]
    pub(super) fn bytes_from(&self, part: Part) -> &'a [u8] {
        &self.encoded[self.start(part)..]
    }

    #[inline(always)]
    pub(super) fn bytes(&self, part: Part) -> &'a [u8] {
        let end = self.ends.get(part as usize).map_or(self.encoded.len(), |end| *end as usize);
        &self.encoded[self.start(part)..end]
    }

    #[inline]
    fn start(&self, part: Part) -> usize {
        (part as usize).checked_sub(1).map_or(0, |before| self.ends[before] as usize)
    }
}
