//! An index of a frame's reserved headers, which is built in one pass over the headers.

use std::borrow::Cow;
use std::ops::Range;

use ferrymq_jms::Refusal;

use super::reserved::{HeaderRole, ReservedHeader};
use crate::frame::{Head, Header};
use crate::{queue_arguments, values};

/// The first value of each [`ReservedHeader`] in a frame, and a summary of its other headers.
pub(crate) struct HeaderIndex<'a> {
    pub(super) head: Head<'a>,
    /// The start and end of each value in the frame, indexed by [`ReservedHeader`]. Both are zero
    /// for a header that is absent. The offsets fit, because `header_size` is at most 1 GiB.
    values: [(u32, u32); ReservedHeader::COUNT],
    /// `None` if the forwarded headers cannot be copied byte for byte.
    pub(super) forwarded: Option<ForwardedRanges>,
    /// Whether the frame has a reserved header that is forwarded to consumers.
    pub(super) has_fields: bool,
    /// Whether the frame has a header that is not reserved.
    pub(super) has_properties: bool,
    /// The range of the frame from the first of RabbitMQ's queue arguments to the last. They are
    /// about the queue, so they are neither properties nor forwarded.
    pub(crate) queue_arguments: Option<Range<usize>>,
}

impl<'a> HeaderIndex<'a> {
    /// Creates an empty index. The caller must [`Self::add`] each header of `head`.
    #[inline]
    pub(super) fn empty(head: Head<'a>) -> Self {
        Self {
            head,
            values: [(0, 0); ReservedHeader::COUNT],
            forwarded: Some(ForwardedRanges::default()),
            has_fields: false,
            has_properties: false,
            queue_arguments: None,
        }
    }

    /// Indexes all headers of `head`, without validating them.
    pub(super) fn of(head: Head<'a>) -> Self {
        let mut index = Self::empty(head);
        for header in head.headers() {
            index.add(&header);
        }
        index
    }

    /// Adds the next header. Returns which reserved header it is, or `None` for any other.
    #[inline(always)]
    pub(super) fn add(&mut self, header: &Header<'a>) -> Option<ReservedHeader> {
        let reserved = ReservedHeader::named(header.raw_name());
        if let Some(reserved) = reserved {
            if !self.has(reserved) {
                let value = header.value_range();
                self.values[reserved as usize] = (value.start as u32, value.end as u32);
            }
            self.has_fields |= reserved.role() != HeaderRole::Frame;
        } else if queue_arguments::is_argument(header.raw_name()) {
            let line = header.line();
            self.queue_arguments.get_or_insert(line.clone()).end = line.end;
            return None;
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
        self.values[header as usize].0 > 0
    }

    /// Returns the decoded value of a header.
    #[inline(always)]
    pub(crate) fn get(&self, header: ReservedHeader) -> Option<Cow<'a, str>> {
        let (start, end) = self.values[header as usize];
        if start == 0 { None } else { Some(self.head.text_at(start as usize..end as usize)) }
    }

    /// Parses a header with [`values::optional`].
    #[inline(always)]
    pub(crate) fn parse<T>(
        &self,
        header: ReservedHeader,
        parse: impl FnOnce(&str, &str) -> Result<T, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        values::optional(header.name(), self.get(header), parse)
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
