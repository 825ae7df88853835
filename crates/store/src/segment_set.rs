//! The segments that a log retains, and the writes that its storage has yet to carry out.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Error;
use super::batch::BatchContent;
use super::segment::{BLOCK, Salt, SegmentHeader};
use super::storage::{SegmentId, Storage};

/// The segments as they will be once the pending writes have been carried out.
pub(super) struct SegmentSet {
    /// The segments that replay would read, and all segments that hold a live message.
    segments: BTreeMap<SegmentId, Segment>,
    /// The header of the segment that batches are appended to.
    pub(super) active: SegmentHeader,
    /// The total size of all segments except the active one.
    sealed_bytes: u64,
    /// The total size of the sealed segments that replay would read.
    replay_bytes: u64,
    /// Whether a fully consumed segment is kept because it is being read.
    has_pinned_garbage: bool,
    pending: Vec<Write>,
}

pub(super) struct Segment {
    /// A reader holds a clone, which keeps the segment from being removed.
    pub(super) salt: Arc<Salt>,
    pub(super) size: u64,
}

/// A change to a log's storage. Writes must be carried out in order.
pub(super) enum Write {
    Append(BatchContent),
    Create(SegmentHeader, BatchContent),
    Remove(SegmentId),
}

impl SegmentSet {
    /// Creates the set of a log whose newest segment has the header `active`.
    pub(super) fn new(segments: BTreeMap<SegmentId, Segment>, active: SegmentHeader) -> Self {
        let (sealed_bytes, replay_bytes, has_pinned_garbage, pending) = Default::default();
        Self { segments, active, sealed_bytes, replay_bytes, has_pinned_garbage, pending }
    }

    pub(super) fn get(&self, id: SegmentId) -> Option<&Segment> {
        self.segments.get(&id)
    }

    /// Returns the ids and sizes of all segments except the active one.
    pub(super) fn sealed(&self) -> impl Iterator<Item = (SegmentId, u64)> {
        self.segments.range(..self.active.id).map(|(id, segment)| (*id, segment.size))
    }

    pub(super) fn sealed_bytes(&self) -> u64 {
        self.sealed_bytes
    }

    pub(super) fn active_size(&self) -> u64 {
        self.segments.last_key_value().map_or(0, |(_, segment)| segment.size)
    }

    /// Returns the total size of the segments that replay would read.
    pub(super) fn replay_size(&self) -> u64 {
        self.replay_bytes + self.active_size()
    }

    pub(super) fn has_pinned_garbage(&self) -> bool {
        self.has_pinned_garbage
    }

    /// Appends a batch to the active segment.
    pub(super) fn append(&mut self, batch: BatchContent) {
        let mut active = self.segments.last_entry().expect("a log has an active segment");
        active.get_mut().size += batch.size();
        self.pending.push(Write::Append(batch));
    }

    /// Adds a segment that starts with `batch`, and makes it the active one.
    pub(super) fn create(&mut self, header: SegmentHeader, batch: BatchContent) {
        let size = BLOCK as u64 + batch.size();
        self.segments.insert(header.id, Segment { salt: header.salt.into(), size });
        self.active = header;
        self.pending.push(Write::Create(header, batch));
    }

    /// Removes the segments that are fully consumed. A segment that replay would read is kept,
    /// because its acknowledgements would otherwise be lost.
    pub(super) fn remove_consumed(&mut self, is_consumed: impl Fn(SegmentId) -> bool) {
        let (replay_from, mut has_pinned_garbage) = (self.active.replay_from, false);
        let removed = self.segments.extract_if(..replay_from, |id, segment| {
            let (is_consumed, is_pinned) = (is_consumed(*id), Arc::strong_count(&segment.salt) > 1);
            has_pinned_garbage |= is_consumed && is_pinned;
            is_consumed && !is_pinned
        });
        self.pending.extend(removed.map(|(id, _)| Write::Remove(id)));
        let size_from =
            |first| self.sealed().filter(|(id, _)| *id >= first).map(|(_, size)| size).sum();
        (self.sealed_bytes, self.replay_bytes) = (size_from(0), size_from(replay_from));
        self.has_pinned_garbage = has_pinned_garbage;
    }

    pub(super) fn take_pending(&mut self) -> Vec<Write> {
        std::mem::take(&mut self.pending)
    }
}

impl Write {
    /// Returns once the change is durable. The result is a buffer for a later batch.
    pub(super) fn carry_out(self, storage: &mut dyn Storage) -> Result<Vec<u8>, Error> {
        let batch = match self {
            Self::Append(batch) if batch.size() == 0 => batch,
            Self::Append(batch) => storage.append(&batch.pieces()).map(|()| batch)?,
            Self::Create(header, batch) => {
                storage.create(header.id, &[&[&*header.encode()], &*batch.pieces()].concat())?;
                batch
            }
            Self::Remove(segment) => storage.remove(segment).map(|()| BatchContent::default())?,
        };
        Ok(batch.into_buffer())
    }
}
