//! An index of a frame's reserved headers, which is built in one pass over the headers.

use std::borrow::Cow;
use std::ops::Range;

use ferrymq_jms::Refusal;

use super::reserved::{HeaderRole, ReservedHeader};
use crate::frame::{Head, Header};

/// The first value of each [`ReservedHeader`] in a frame, and a summary of its other headers.
pub(crate) struct HeaderIndex<'a> {
    pub(super) head: Head<'a>,
    /// The values as they were sent, indexed by [`ReservedHeader`].
    values: [Option<&'a str>; ReservedHeader::COUNT],
    /// `None` if the forwarded headers cannot be copied byte for byte.
    pub(super) forwarded: Option<ForwardedRanges>,
    /// Whether the frame has a reserved header that is forwarded to consumers.
    pub(super) has_fields: bool,
    /// Whether the frame has a header that is not reserved.
    pub(super) has_properties: bool,
}

impl<'a> HeaderIndex<'a> {
    /// Creates an empty index. The caller must [`Self::add`] each header of `head`.
    #[inline]
    pub(super) fn empty(head: Head<'a>) -> Self {
        let (values, forwarded) = ([None; ReservedHeader::COUNT], Some(ForwardedRanges::default()));
        Self { head, values, forwarded, has_fields: false, has_properties: false }
    }

    /// Indexes all headers of `head`, without validating them.
    pub(super) fn of(head: Head<'a>) -> Self {
        let mut index = Self::empty(head);
        for header in head.headers() {
            index.add(&header);
        }
        index
    }

    /// Adds the next header. Returns which reserved header it is, or `None` for a property.
    #[inline(always)]
    pub(super) fn add(&mut self, header: &Header<'a>) -> Option<ReservedHeader> {
        let reserved = ReservedHeader::named(header.raw_name());
        if let Some(reserved) = reserved {
            self.values[reserved as usize].get_or_insert(header.raw_value());
            self.has_fields |= reserved.role() != HeaderRole::Frame;
        } else {
            self.has_properties = true;
        }
        if reserved == Some(ReservedHeader::UserId) {
            // The broker may have to replace this header with the authenticated user.
            self.forwarded = None;
        } else if reserved.is_none_or(|reserved| reserved.role() != HeaderRole::Frame)
            && let Some(forwarded) = &mut self.forwarded
            && header.portable_line().and_then(|line| forwarded.add(line)).is_none()
        {
            self.forwarded = None;
        }
        reserved
    }

    #[inline]
    pub(crate) fn has(&self, header: ReservedHeader) -> bool {
        self.values[header as usize].is_some()
    }

    /// Returns the decoded value of a header.
    #[inline(always)]
    pub(crate) fn get(&self, header: ReservedHeader) -> Option<Cow<'a, str>> {
        self.values[header as usize].map(|raw| self.head.decode_value(raw))
    }

    /// Calls `parse` with the name and value of a header. Returns `None` if the header is absent.
    #[inline(always)]
    pub(crate) fn parse<T>(
        &self,
        header: ReservedHeader,
        parse: impl FnOnce(&str, &str) -> Result<T, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        self.get(header).map(|value| parse(header.name(), &value)).transpose()
    }
}

/// Up to four byte ranges of a frame that hold all its forwarded headers, in a form that a
/// subscriber of any STOMP version can be sent. An unused range ends at zero.
#[derive(Clone, Copy, Default)]
pub(super) struct ForwardedRanges(pub(super) [(u16, u16); 4]);

impl ForwardedRanges {
    /// Adds a header line. Returns `None` if it needs a fifth range or ends beyond 64 KiB.
    #[inline]
    fn add(&mut self, line: Range<usize>) -> Option<()> {
        let (start, end) = (u16::try_from(line.start).ok()?, u16::try_from(line.end).ok()?);
        let range = self.0.iter_mut().find(|(_, range_end)| [start, 0].contains(range_end))?;
        *range = (if range.1 == 0 { start } else { range.0 }, end);
        Some(())
    }

    #[inline]
    pub(super) fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        self.0.into_iter().take_while(|(_, end)| *end > 0).map(|(from, to)| from.into()..to.into())
    }
}
