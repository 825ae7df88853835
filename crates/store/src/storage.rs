//! The interface between the journal and the medium that holds its segments.

use std::ops::Range;

use bytes::Bytes;

use super::Error;

/// Identifies a segment. Ids increase in the order of creation.
pub type SegmentId = u32;

/// Asks for up to a number of bytes of disk space, and returns how many are granted.
pub type GrantSpace<'a> = &'a mut dyn FnMut(u64) -> u64;

/// Does what [`Storage::read`] does, on any thread and while the storage is being written.
pub type SegmentReader = Box<dyn Fn(SegmentId, Range<u64>) -> Result<Bytes, Error> + Send + Sync>;

/// Checks a segment against other copies of it, and repairs it if it differs. It is an error if
/// it does, and no intact copy can be had at present.
pub type SegmentRepairer = Box<dyn Fn(SegmentId) -> Result<(), Error> + Send + Sync>;

/// Is called once an append is durable, on any thread. It is dropped if the append fails.
pub type OnDurable = Box<dyn FnOnce() + Send>;

/// A position up to which the journal is known to have been synced.
#[derive(Clone, Copy)]
pub struct SyncedOffset {
    /// The segment.
    pub segment: SegmentId,
    /// The offset in the segment at which the synced data ends.
    pub end: u64,
}

impl SyncedOffset {
    /// Returns the synced offset, if it is in `segment`.
    pub(super) fn within(self, segment: SegmentId) -> Option<u64> {
        (self.segment == segment).then_some(self.end)
    }
}

/// The state of the space that a storage keeps for when the disk is full.
#[derive(Clone, Copy)]
pub struct ReserveLevel {
    /// The bytes that the reserve has.
    pub held: u64,
    /// The bytes that the reserve must get before clients may write more.
    pub missing: u64,
}

/// A medium that holds a journal's segments, which it treats as opaque bytes.
///
/// The caller that opened the storage is its only user, and everything that it reads is durable.
pub trait Storage: Send {
    /// Returns the ids of all segments, oldest first.
    fn segments(&self) -> Result<Vec<SegmentId>, Error>;

    /// Returns how far the journal was synced, if the storage records that outside the segments.
    fn synced_offset(&self) -> Result<Option<SyncedOffset>, Error> {
        Ok(None)
    }

    /// Creates a segment that starts with `pieces`, atomically and durably.
    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Appends to the most recently created segment, and returns once the data is durable.
    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Starts an append, and returns when the storage is ready for the next. Appends become durable
    /// in order. A read of their bytes waits for them.
    fn start_append(&mut self, pieces: &[&[u8]], on_durable: OnDurable) -> Result<(), Error> {
        self.append(pieces).map(|()| on_durable())
    }

    /// Reads as much of `range` as exists. Beyond the appended data there may be arbitrary bytes.
    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error>;

    /// Returns a reader that never waits for a write.
    fn reader(&self) -> Result<SegmentReader, Error>;

    /// Returns what to call when a frame fails its checksum. By default there is no other copy.
    fn repairer(&self) -> SegmentRepairer {
        Box::new(|_| Ok(()))
    }

    /// Returns the space that a segment occupies.
    fn size(&self, segment: SegmentId) -> Result<u64, Error>;

    /// Removes a segment. The segment may reappear after a crash.
    fn remove(&mut self, segment: SegmentId) -> Result<(), Error>;

    /// Says how much of the free space has been granted to writes other than the next. The writes
    /// that need no grant, such as acknowledgements, must leave that much free.
    fn set_granted_space(&mut self, _bytes: u64) {}

    /// Keeps `bytes` in reserve for when the space runs out. While it `is_low`, the storage gives
    /// back whatever else it does not need.
    fn keep_reserve(&mut self, _bytes: u64, _is_low: bool, _grant: GrantSpace<'_>) {}

    /// Returns the state of the reserve. A storage that needs none has an unlimited one.
    fn reserve_level(&self) -> ReserveLevel {
        ReserveLevel { held: u64::MAX, missing: 0 }
    }

    /// Returns the free space in bytes, not counting the reserve.
    fn free_space(&self) -> u64 {
        u64::MAX
    }

    /// Returns whether a crash can leave an append partly written.
    fn can_tear(&self) -> bool {
        true
    }

    /// Saves the bytes of a torn write for inspection, and returns the name of the place that has
    /// them.
    fn set_aside(&mut self, segment: SegmentId, offset: u64, bytes: &[u8])
    -> Result<String, Error>;

    /// Returns the name of a segment, for use in errors and reports.
    fn describe(&self, segment: SegmentId) -> String;

    /// Returns the error for damage in a segment.
    fn damage(&self, segment: SegmentId, offset: u64, what: &'static str) -> Error {
        Error::Damaged { segment: self.describe(segment), offset, what }
    }
}
