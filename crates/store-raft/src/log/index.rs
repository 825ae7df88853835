//! The entries of the Raft log, of which only the newest have their chunks in memory.

use std::collections::BTreeMap;
use std::ops::{Range, RangeBounds};

use ferrymq_store::{RecordLocation, SegmentId};

use crate::types::{Chunk, ChunkData, Entry, LogId};

/// An entry counts as this much more than its chunk, because the log's batches are padded.
const ENTRY_OVERHEAD: u64 = 4096;

#[derive(Default)]
pub(crate) struct LogIndex {
    slots: BTreeMap<u64, Slot>,
    /// The entries before this index have no chunk in memory.
    cached_from: u64,
}

struct Slot {
    entry: Entry,
    /// This is `None` until the entry has been written.
    location: Option<RecordLocation>,
    /// The entry's span on a scale that adds up the sizes of the entries.
    span: Range<u64>,
}

impl LogIndex {
    /// Adds the next entry, and returns its size.
    pub(super) fn push(&mut self, entry: Entry) -> u64 {
        let size = ENTRY_OVERHEAD + Chunk::of(&entry).map_or(0, |chunk| chunk.length.into());
        let span = self.end()..self.end() + size;
        self.slots.insert(entry.log_id.index, Slot { entry, location: None, span });
        size
    }

    /// Removes the entries from the index `from` on.
    pub(super) fn truncate(&mut self, from: u64) {
        self.slots.split_off(&from);
        self.cached_from = self.cached_from.min(from);
    }

    /// Removes the entries up to and including the index `last`.
    pub(super) fn purge(&mut self, last: u64) {
        self.slots = self.slots.split_off(&(last + 1));
    }

    /// Records where an entry has been written, unless it has been removed meanwhile.
    pub(super) fn locate(&mut self, log_id: LogId, location: RecordLocation) {
        let slot = self.slots.get_mut(&log_id.index).filter(|slot| slot.entry.log_id == log_id);
        slot.into_iter().for_each(|slot| slot.location = Some(location));
    }

    /// Frees the chunks of written entries that are not within `size` of the log's end.
    pub(super) fn evict(&mut self, size: u64) {
        let keep_from = self.end().saturating_sub(size);
        for (index, slot) in self.slots.range_mut(self.cached_from..) {
            let Some(location) = slot.location.filter(|_| slot.span.end <= keep_from) else {
                break;
            };
            if let Some(chunk) = Chunk::of_mut(&mut slot.entry) {
                chunk.data = ChunkData::InLog(location);
            }
            self.cached_from = index + 1;
        }
    }

    pub(crate) fn range(&self, indexes: impl RangeBounds<u64>) -> impl Iterator<Item = &Entry> {
        self.slots.range(indexes).map(|(_, slot)| &slot.entry)
    }

    /// Returns the first of `indexes`, and as many of the next as end within `size` of its start.
    pub(super) fn first_within(&self, indexes: Range<u64>, size: u64) -> Vec<Entry> {
        let mut slots = self.slots.range(indexes).map(|(_, slot)| slot);
        let Some(first) = slots.next() else { return Vec::new() };
        let more = slots.take_while(|slot| slot.span.end <= first.span.start + size);
        [first].into_iter().chain(more).map(|slot| slot.entry.clone()).collect()
    }

    pub(super) fn last_log_id(&self) -> Option<LogId> {
        self.slots.last_key_value().map(|(_, slot)| slot.entry.log_id)
    }

    /// Returns whether the entries are those that follow `purged`, with none missing.
    pub(super) fn follows(&self, purged: Option<LogId>) -> bool {
        self.slots.keys().zip(purged.map_or(0, |purged| purged.index + 1)..).all(|(a, b)| *a == b)
    }

    /// Returns the highest index in each of the log's segments.
    pub(super) fn last_in_each_segment(&self) -> BTreeMap<SegmentId, u64> {
        let located = |(index, slot): (&u64, &Slot)| Some((slot.location?.segment(), *index));
        self.slots.iter().filter_map(located).collect()
    }

    /// Returns the size of the entries that follow `log_id`.
    pub(crate) fn size_after(&self, log_id: Option<LogId>) -> u64 {
        let first = self.slots.range(log_id.map_or(0, |log_id| log_id.index + 1)..).next();
        first.map_or(0, |(_, slot)| self.end() - slot.span.start)
    }

    /// Returns the last entry that is followed by entries of at least `size`.
    pub(crate) fn last_followed_by(&self, size: u64) -> Option<LogId> {
        let limit = self.end().checked_sub(size)?;
        let older = self.slots.values().take_while(|slot| slot.span.end <= limit);
        older.last().map(|slot| slot.entry.log_id)
    }

    fn end(&self) -> u64 {
        self.slots.last_key_value().map_or(0, |(_, slot)| slot.span.end)
    }
}
