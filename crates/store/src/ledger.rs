//! The ledger: the in-memory index of the journal's live queues and messages.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::id_history::{IdChunk, IdHistory};
use super::queue_index::{QueueIndex, Usage};
use super::record::{Definition, MessageSummary, QueueId, QueueOp, Seq};
use super::storage::SegmentId;

/// The location of the frame that holds a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Location {
    pub(super) segment: SegmentId,
    pub(super) offset: u64,
    pub(super) size: u32,
}

/// A reference to a stored message: everything that is known without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MessageRef {
    pub(super) location: Location,
    /// The frame that has the message's bytes, if the message's own frame is a reference.
    pub(super) body: Option<Location>,
    /// How many bytes of the frame that has the message's bytes come before them. It is too low if
    /// the journal does not say, or if the true number does not fit.
    pub(super) overhead: u16,
    pub(super) summary: MessageSummary,
}

/// The state that results from all records so far. Writing and replay update it through the same
/// methods, so they cannot disagree.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) next_queue: QueueId,
    pub(super) indexes: BTreeMap<QueueId, QueueIndex>,
    /// The indexes of deleted queues whose messages still count as live.
    retired: Vec<QueueIndex>,
    usage: Usage,
    /// The memory that all indexes take.
    memory_size: usize,
    /// The id of the [`Definition::HasUsers`] marker, if one has been defined.
    users_marker: Option<QueueId>,
    /// The message that the next [`QueueOp::Enqueue`] refers to. Both are always in one batch.
    pub(super) last_message: MessageRef,
}

impl Location {
    pub(super) fn end(self) -> u64 {
        self.offset + u64::from(self.size)
    }
}

impl MessageRef {
    /// Returns the frames that must be read to get the message.
    pub(super) fn frames(&self) -> impl Iterator<Item = Location> + use<> {
        [self.location].into_iter().chain(self.body)
    }

    /// Returns the reference to a message whose own bytes number `size`.
    #[inline]
    pub(super) fn new(
        location: Location,
        body: Option<Location>,
        size: usize,
        summary: MessageSummary,
    ) -> Self {
        let overhead = (body.unwrap_or(location).size as usize).saturating_sub(size);
        Self { location, body, overhead: overhead.try_into().unwrap_or(u16::MAX), summary }
    }

    /// Returns the size of the message's own bytes, which is what its queue counted on its arrival.
    pub(super) fn size(&self) -> u32 {
        self.body.unwrap_or(self.location).size.saturating_sub(self.overhead.into())
    }
}

impl Ledger {
    /// Applies an operation, or skips it if its queue or message is unknown. That happens when a
    /// commit acknowledges messages of a deleted subscription, and when replay meets an operation
    /// on a queue or a message that the checkpoint has not listed yet.
    pub(super) fn apply(&mut self, op: &QueueOp) {
        match op {
            QueueOp::Define(queue, definition) if !self.indexes.contains_key(queue) => {
                self.next_queue = self.next_queue.max(queue + 1);
                if **definition == Definition::HasUsers {
                    self.users_marker = Some(*queue);
                }
                let index = QueueIndex::new(definition, &mut self.usage);
                self.memory_size += index.memory_size();
                self.indexes.insert(*queue, index);
            }
            QueueOp::Delete(queue) => {
                self.retire(*queue);
                self.release_retired(usize::MAX);
            }
            _ => {
                let message = self.last_message;
                self.update(op.queue(), |index, usage| index.apply(op, message, usage));
            }
        }
    }

    /// Deletes a queue at once. Its messages count as live until [`Self::release_retired`] has
    /// reached them.
    pub(super) fn retire(&mut self, queue: QueueId) {
        self.retired.extend(self.indexes.remove(&queue));
    }

    /// Releases up to about `most` messages of deleted queues.
    pub(super) fn release_retired(&mut self, mut most: usize) {
        while most > 0
            && let Some(mut index) = self.retired.pop()
        {
            self.memory_size -= index.memory_size();
            most = most.saturating_sub(index.remove_oldest(most, &mut self.usage) + 1);
            if index.len() > 0 {
                self.memory_size += self.retired.push_mut(index).memory_size();
            } else {
                index.release(&mut self.usage);
            }
        }
    }

    pub(super) fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    pub(super) fn get(&self, queue: QueueId, seq: Seq) -> Option<MessageRef> {
        self.indexes.get(&queue)?.get(seq)
    }

    /// Inserts or replaces messages in a queue's index.
    pub(super) fn put(&mut self, queue: QueueId, refs: impl Iterator<Item = (Seq, MessageRef)>) {
        self.update(queue, |index, usage| index.put(refs, usage));
    }

    pub(super) fn set_duplicates(&mut self, queue: QueueId, ids: IdHistory) {
        self.update(queue, |index, usage| index.set_duplicates(ids, usage));
    }

    pub(super) fn share_duplicates(&mut self, queue: QueueId, chunk: &IdChunk) {
        self.update(queue, |index, _| index.duplicates.share(chunk));
    }

    pub(super) fn has_users(&self) -> bool {
        self.users_marker.is_some_and(|id| self.indexes.contains_key(&id))
    }

    pub(super) fn live_segments(&self) -> impl Iterator<Item = SegmentId> {
        self.usage.bytes_by_segment.keys().copied()
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.usage.bytes
    }

    pub(super) fn live_bytes_in(&self, segment: SegmentId) -> u64 {
        self.usage.bytes_by_segment.get(&segment).copied().unwrap_or(0)
    }

    /// Returns whether a segment has lost its last live message since the previous call.
    pub(super) fn take_emptied(&mut self) -> bool {
        std::mem::take(&mut self.usage.has_emptied)
    }

    /// Returns the approximate size of a checkpoint, in bytes.
    pub(super) fn checkpoint_size(&self) -> u64 {
        self.usage.checkpoint_bytes
    }

    /// Sets the [`MessageRef::overhead`] of a queue's messages, in order from the number `first` on.
    pub(super) fn set_overheads(
        &mut self,
        queue: QueueId,
        first: Seq,
        overheads: impl Iterator<Item = u16>,
    ) {
        self.update(queue, |index, _| index.set_overheads(first, overheads));
    }

    /// Returns the memory that the ledger takes, without the duplicate ids that it shares.
    pub(super) fn memory_size(&self) -> usize {
        self.memory_size
    }

    #[inline]
    fn update(&mut self, queue: QueueId, update: impl FnOnce(&mut QueueIndex, &mut Usage)) {
        if let Some(index) = self.indexes.get_mut(&queue) {
            self.memory_size -= index.memory_size();
            update(index, &mut self.usage);
            self.memory_size += index.memory_size();
        }
    }
}
