//! Writes a checkpoint: a copy of the whole ledger in the journal, at which replay can start.
//!
//! A checkpoint is written one slice at a time between ordinary batches, so that a backlog of ten
//! million messages delays no confirmation. This is correct because each slice describes its
//! messages as of its own position in the journal. Replay skips the operations on a message that
//! the checkpoint has not reached yet, and that message's slice already includes their effect.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Error;
use super::batch::Batch;
use super::checkpoint_record::CheckpointRecord;
use super::ledger::{Ledger, Location, MessageRef};
use super::record::{QueueId, QueueOp, Seq};
use super::segment::FrameKind;
use super::segment_set::SegmentSet;
use super::storage::SegmentId;

/// The size of a slice is proportional to the segment size. With segments of 32 MiB, a slice lists
/// up to 16,384 messages and copies up to 2 MiB.
const SEGMENT_BYTES_PER_ROW: u64 = 2048;
const SEGMENT_BYTES_PER_COPIED_BYTE: u64 = 16;

/// A checkpoint that is being written.
pub(super) struct Checkpoint {
    /// The segment in which the checkpoint begins.
    pub(super) start: SegmentId,
    /// The messages that the checkpoint has yet to list.
    remaining: Vec<(QueueId, Range<Seq>)>,
    /// The sorted ids of the segments to compact. Their live messages are copied to the active
    /// segment as the checkpoint lists them.
    victims: Vec<SegmentId>,
    /// The new location of each copied message, so that a message in several queues is copied once.
    copies: BTreeMap<Location, Location>,
    segment_size: u64,
}

impl Checkpoint {
    /// Starts a checkpoint by adding everything in the ledger except the messages to `batch`.
    pub(super) fn begin(
        ledger: &Ledger,
        victims: Vec<SegmentId>,
        segment_size: u64,
        batch: &mut Batch,
    ) -> Self {
        batch.add_checkpoint_record(&CheckpointRecord::NextQueue(ledger.next_queue));
        let mut remaining = Vec::new();
        for (&id, index) in &ledger.indexes {
            let (definition, duplicates) = (index.definition.clone(), index.duplicates.clone());
            batch.add_checkpoint_record(&CheckpointRecord::Queue(
                id, definition, index.mark, duplicates,
            ));
            if !index.admin_flags.are_none() {
                batch.add_op(&QueueOp::SetAdminFlags(id, index.admin_flags));
            }
            remaining.extend((index.len() > 0).then(|| (id, 0..index.end())));
        }
        Self { start: batch.segment(), remaining, victims, copies: BTreeMap::new(), segment_size }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.remaining.is_empty()
    }

    /// Adds the next slice to `batch`.
    pub(super) fn advance(
        &mut self,
        ledger: &mut Ledger,
        segment_set: &SegmentSet,
        batch: &mut Batch,
    ) -> Result<(), Error> {
        let to_copy: u64 = self.victims.iter().map(|id| ledger.live_bytes_in(*id)).sum();
        if to_copy > 0 && to_copy > segment_set.storage.free_space() {
            // Something else has filled the disk since the victims were chosen.
            self.victims.clear();
        }
        let mut rows = self.segment_size / SEGMENT_BYTES_PER_ROW;
        let mut bytes = self.segment_size / SEGMENT_BYTES_PER_COPIED_BYTE;
        while rows > 0
            && bytes > 0
            && let Some((queue, seqs)) = self.remaining.pop()
        {
            let Some(index) = ledger.indexes.get(&queue) else { continue };
            let mut refs = Vec::with_capacity(index.len().min(rows as usize));
            for (seq, message_ref) in
                index.refs_from(seqs.start).take_while(|(seq, _)| *seq < seqs.end)
            {
                if rows == 0 || bytes == 0 {
                    self.remaining.push((queue, seq..seqs.end));
                    break;
                } else if self.must_copy(&message_ref) {
                    bytes = bytes.saturating_sub(message_ref.location.size.into());
                }
                rows -= 1;
                refs.push((seq, message_ref));
            }
            if self.copy_forward(&mut refs, segment_set, batch)? {
                ledger.put(queue, refs.iter().copied());
            }
            batch.add_checkpoint_record(&CheckpointRecord::messages(queue, &refs));
        }
        Ok(())
    }

    fn must_copy(&self, message_ref: &MessageRef) -> bool {
        self.victims.binary_search(&message_ref.location.segment).is_ok()
            && !self.copies.contains_key(&message_ref.location)
    }

    /// Copies the messages that are in victim segments into `batch`, and updates their locations in
    /// `refs`. Returns whether any location changed.
    fn copy_forward(
        &mut self,
        refs: &mut [(Seq, MessageRef)],
        segment_set: &SegmentSet,
        batch: &mut Batch,
    ) -> Result<bool, Error> {
        if self.victims.is_empty() && self.copies.is_empty() {
            return Ok(false);
        }
        let to_copy = refs.iter().filter(|(_, message_ref)| self.must_copy(message_ref));
        let to_copy = to_copy.map(|(_, message_ref)| (message_ref.location, ())).collect();
        segment_set.read(to_copy, |at, _, payload| {
            self.copies.insert(at, batch.add(FrameKind::Message, |_| (), &payload));
            Ok(())
        })?;
        let mut moved = false;
        for (_, MessageRef { location, .. }) in refs {
            if let Some(copy) = self.copies.get(location) {
                (*location, moved) = (*copy, true);
            }
        }
        Ok(moved)
    }
}
