use std::ops::Range;

use bytes::Bytes;

use super::Error;

/// Numbers the segments, in the order they were made.
pub type SegmentId = u32;

/// A point up to which a journal was once durable.
#[derive(Clone, Copy)]
pub struct SyncedOffset {
    pub segment: SegmentId,
    pub end: u64,
}

impl SyncedOffset {
    /// How much of a segment it vouches for, if it lies there.
    pub(super) fn within(self, segment: SegmentId) -> Option<u64> {
        (self.segment == segment).then_some(self.end)
    }
}

/// A place where a journal can live. It holds numbered runs of bytes, and knows nothing of them.
///
/// Whoever has opened it is its only user, and all that it reads is durable.
pub trait Storage: Send {
    /// The segments there are, oldest first.
    fn segments(&self) -> Result<Vec<SegmentId>, Error>;

    /// How far it is known to have got, by other evidence than the segments.
    fn reach(&self) -> Result<Option<SyncedOffset>, Error> {
        Ok(None)
    }

    /// Makes a new segment that starts with `pieces`, durably, and either whole or not at all.
    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Adds to the segment that was created last, and returns once that is durable.
    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Reads as much of `range` as there is. Past what was appended there may be any bytes.
    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error>;

    /// The space that a segment takes.
    fn size(&self, segment: SegmentId) -> Result<u64, Error>;

    /// Drops a segment, though after a crash it may be there again.
    fn remove(&mut self, segment: SegmentId) -> Result<(), Error>;

    /// Whether space is plentiful. Also keeps `reserve` bytes for when it runs out.
    fn has_room(&mut self, reserve: u64) -> bool;

    /// How much more fits, without the reserve.
    fn free_space(&self) -> u64 {
        u64::MAX
    }

    /// Whether a crash can leave part of an append.
    fn can_tear(&self) -> bool {
        true
    }

    /// Keeps bytes that recovery left out, for people to look at, and says where.
    fn set_aside(&mut self, segment: SegmentId, offset: u64, bytes: &[u8])
    -> Result<String, Error>;

    /// What to call a segment in a message.
    fn describe(&self, segment: SegmentId) -> String;

    /// The error for damage in a segment.
    fn damage(&self, segment: SegmentId, offset: u64, what: &'static str) -> Error {
        Error::Damaged { segment: self.describe(segment), offset, what }
    }
}
