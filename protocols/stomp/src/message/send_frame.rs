//! The `SEND` frame of a message that arrived over STOMP, and how the facts about it are packed
//! into the message's [`Layout`].

use ferrymq_jms::{Layout, Message, is_textual};

use super::header_index::{ForwardedRanges, HeaderIndex};
use super::reserved::ReservedHeader;
use crate::frame::{Command, Head, Version};
use crate::values::is_blank;

/// Returns the [format tag](ferrymq_jms::Format::tag) of the messages that arrived in `version`.
#[inline]
pub(super) fn format_tag(version: Version) -> u8 {
    match version {
        Version::V1_0 => 1,
        Version::V1_1 => 2,
        Version::V1_2 => 3,
    }
}

/// A complete `SEND` frame, with the facts that let most messages be forwarded without parsing
/// their headers again.
#[derive(Clone, Copy)]
pub(super) struct SendFrame<'a> {
    pub(super) bytes: &'a [u8],
    version: Version,
    head_size: u32,
    /// Whether `body-type` or `amq-msg-type` states the body's JMS type.
    pub(super) declares_type: bool,
    /// Whether the content type is that of UTF-8 text.
    pub(super) textual: bool,
    pub(super) has_senders_id: bool,
    pub(super) declares_property_types: bool,
    /// Whether the frame has a reserved header that is forwarded to consumers.
    pub(super) has_fields: bool,
    pub(super) has_properties: bool,
    /// `None` if the forwarded headers cannot be copied byte for byte.
    pub(super) forwarded: Option<ForwardedRanges>,
}

impl<'a> SendFrame<'a> {
    /// Collects the facts about the frame in `bytes` from its `index`. Returns `None` if the size
    /// of the head does not fit in 32 bits.
    #[inline]
    pub(super) fn new(bytes: &'a [u8], version: Version, index: &HeaderIndex<'_>) -> Option<Self> {
        let is_given = |header| index.get(header).is_some_and(|value| !is_blank(&value));
        Some(Self {
            bytes,
            version,
            head_size: index.head.size().try_into().ok()?,
            declares_type: is_given(ReservedHeader::BodyType)
                || is_given(ReservedHeader::ClassicType),
            textual: index.get(ReservedHeader::ContentType).is_some_and(|name| is_textual(&name)),
            has_senders_id: index.has(ReservedHeader::SendersId),
            declares_property_types: index.has(ReservedHeader::PropertyTypes),
            has_fields: index.has_fields,
            has_properties: index.has_properties,
            forwarded: index.forwarded,
        })
    }

    /// Returns the frame of `message`, or `None` if it arrived over another protocol.
    #[inline]
    pub(super) fn of(message: &'a Message) -> Option<Self> {
        let tag = message.incoming().format.tag();
        let version = Version::ALL.into_iter().find(|version| format_tag(*version) == tag)?;
        Some(Self::from_layout(message, version))
    }

    /// Returns the frame of a message that arrived in `version`. This reverses [`Self::layout`].
    #[inline]
    pub(super) fn from_layout(message: &'a Message, version: Version) -> Self {
        let [head_size, bits, ranges @ ..] = message.incoming().layout;
        let flag = |bit: u32| bits >> bit & 1 == 1;
        let unpack = |range: u32| ((range >> 16) as u16, range as u16);
        Self {
            bytes: message.encoded(),
            version,
            head_size,
            declares_type: flag(0),
            textual: flag(1),
            has_senders_id: flag(2),
            declares_property_types: flag(3),
            forwarded: flag(4).then(|| ForwardedRanges(ranges.map(unpack))),
            has_fields: flag(5),
            has_properties: flag(6),
        }
    }

    /// Packs the facts as the size of the head, a word of flags and the four forwarded ranges.
    #[inline]
    pub(super) fn layout(&self) -> Layout {
        let flags = [
            self.declares_type,
            self.textual,
            self.has_senders_id,
            self.declares_property_types,
            self.forwarded.is_some(),
            self.has_fields,
            self.has_properties,
        ];
        let bits = flags.into_iter().rfold(0, |bits, flag| bits << 1 | u32::from(flag));
        let ranges = self.forwarded.unwrap_or_default().0;
        let [a, b, c, d] = ranges.map(|(start, end)| u32::from(start) << 16 | u32::from(end));
        [self.head_size, bits, a, b, c, d]
    }

    pub(super) fn head(&self) -> Head<'a> {
        Head::new(&self.bytes[..self.head_size as usize], Command::Send, self.version)
    }

    /// Parses the headers again.
    pub(super) fn header_index(&self) -> HeaderIndex<'a> {
        HeaderIndex::of(self.head())
    }

    #[inline]
    pub(super) fn body(&self) -> &'a [u8] {
        &self.bytes[self.head_size as usize..self.bytes.len() - 1]
    }
}
