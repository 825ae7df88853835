//! Writes a checkpoint: a copy of the whole ledger in the journal, at which replay can start.
//!
//! A checkpoint is written one slice at a time between ordinary batches, so that a backlog of ten
//! million messages delays no confirmation. This is correct because each slice describes its queues
//! and messages as of its own position in the journal. Replay skips the operations on what the
//! checkpoint has not reached yet, and the slice that reaches it already includes their effect.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::BufMut;

use super::checkpoint_record::CheckpointRecord;
use super::encoder::Encoder;
use super::ledger::{Ledger, Location, MessageRef};
use super::read::{FrameReader, MAX_GAP};
use super::record::{QueueId, QueueOp, Seq};
use super::segment::FrameKind;
use super::storage::{SegmentId, Storage};
use super::{Error, message};

/// The size of a slice is proportional to the segment size. With segments of 32 MiB, a slice lists
/// up to 16,384 messages, and reads or writes up to 2 MiB besides.
const SEGMENT_BYTES_PER_ROW: u64 = 2048;
const SEGMENT_BYTES_PER_SLICE_BYTE: u64 = 16;

/// However small the segments are, a slice has room for this many reads. With fewer, it would spread
/// the copies so thinly that they had to be compacted again.
const MIN_READS: u64 = 128;

/// The memory for one entry of [`Checkpoint::copies`], in a half-filled tree.
const COPY_ENTRY_SIZE: usize = 4 * size_of::<Location>();

/// A checkpoint that is being written.
pub(super) struct Checkpoint {
    /// The segment in which the checkpoint begins.
    pub(super) start: SegmentId,
    /// The ids of the queues that the checkpoint has yet to describe.
    undescribed: Range<QueueId>,
    /// The messages that the checkpoint has yet to list.
    remaining: Vec<(QueueId, Range<Seq>)>,
    /// The sorted ids of the segments to compact. Their live messages are copied to the active
    /// segment as the checkpoint lists them.
    victims: Vec<SegmentId>,
    /// The new location of each copied frame, so that a frame that several queues use is copied once.
    copies: BTreeMap<Location, Location>,
    segment_size: u64,
}

/// How much more one slice may do.
struct SliceLimit {
    rows: u64,
    bytes: u64,
}

impl Checkpoint {
    /// Starts a checkpoint in the open batch.
    pub(super) fn begin(encoder: &mut Encoder, victims: Vec<SegmentId>, segment_size: u64) -> Self {
        let (start, next_queue) = (encoder.batch.segment(), encoder.ledger.next_queue);
        encoder.batch.add_checkpoint_record(&CheckpointRecord::NextQueue(next_queue));
        let (remaining, copies) = Default::default();
        Self { start, undescribed: 0..next_queue, remaining, victims, copies, segment_size }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.undescribed.is_empty() && self.remaining.is_empty()
    }

    pub(super) fn memory_size(&self) -> usize {
        self.copies.len() * COPY_ENTRY_SIZE
    }

    /// Returns at most how many bytes of messages the checkpoint has yet to copy.
    pub(super) fn bytes_to_copy(&self, ledger: &Ledger) -> u64 {
        self.victims.iter().map(|id| ledger.live_bytes_in(*id)).sum()
    }

    /// Adds the next slice to the open batch.
    pub(super) fn advance(
        &mut self,
        encoder: &mut Encoder,
        storage: &dyn Storage,
    ) -> Result<(), Error> {
        let to_copy = self.bytes_to_copy(&encoder.ledger);
        if to_copy > 0 && to_copy > storage.free_space() {
            // Something else has filled the disk since the victims were chosen.
            self.victims.clear();
        }
        let limit = &mut SliceLimit {
            rows: self.segment_size / SEGMENT_BYTES_PER_ROW,
            bytes: self.segment_size / SEGMENT_BYTES_PER_SLICE_BYTE,
        };
        self.describe_queues(encoder, limit);
        while !limit.is_reached()
            && let Some((queue, seqs)) = self.remaining.pop()
        {
            let mut refs = self.select_rows(&encoder.ledger, queue, seqs, limit);
            if self.copy_forward(&mut refs, encoder, storage)? {
                encoder.ledger.put(queue, refs.iter().copied());
            }
            if !refs.is_empty() {
                encoder.batch.add_rows(CheckpointRecord::messages, queue, &refs);
            }
        }
        Ok(())
    }

    /// Adds everything about the next queues except their messages.
    fn describe_queues(
        &mut self,
        Encoder { ledger, batch, .. }: &mut Encoder,
        limit: &mut SliceLimit,
    ) {
        for (&id, index) in ledger.indexes.range(self.undescribed.clone()) {
            if limit.is_reached() {
                return self.undescribed.start = id;
            }
            limit.spend(index.record_size());
            let (definition, ids) = (index.definition.clone(), index.duplicates.iter().copied());
            let record = CheckpointRecord::Queue(id, definition, index.mark, ids.collect());
            batch.add_checkpoint_record(&record);
            if !index.admin_flags.are_none() {
                batch.add_op(&QueueOp::SetAdminFlags(id, index.admin_flags));
            }
            if let Some(user) = &index.creator {
                batch.add_op(&QueueOp::SetCreator(id, user.clone()));
            }
            index.settings_ops(id).for_each(|op| batch.add_op(&op));
            self.remaining.extend((index.len() > 0).then(|| (id, 0..index.end())));
        }
        self.undescribed.start = self.undescribed.end;
    }

    /// Returns as many of a queue's messages as the slice has room for, and keeps the rest for later.
    fn select_rows(
        &mut self,
        ledger: &Ledger,
        queue: QueueId,
        seqs: Range<Seq>,
        limit: &mut SliceLimit,
    ) -> Vec<(Seq, MessageRef)> {
        let Some(index) = ledger.indexes.get(&queue) else { return Vec::new() };
        let (mut refs, mut read_to) = (Vec::with_capacity(index.len().min(limit.rows as usize)), 0);
        let read_cost = MAX_GAP.min(self.segment_size / SEGMENT_BYTES_PER_SLICE_BYTE / MIN_READS);
        for (seq, message_ref) in index.refs_from(seqs.start).take_while(|(seq, _)| *seq < seqs.end)
        {
            if limit.is_reached() {
                self.remaining.push((queue, seq..seqs.end));
                break;
            }
            // A gap costs its size, and a read of its own costs as much as the largest gap.
            let cost = message_ref.frames().filter(|frame| self.must_copy(frame)).map(|frame| {
                let gap = frame.offset.wrapping_sub(std::mem::replace(&mut read_to, frame.end()));
                gap.min(read_cost) + u64::from(frame.size)
            });
            limit.spend(cost.sum());
            refs.push((seq, message_ref));
        }
        refs
    }

    fn must_copy(&self, frame: &Location) -> bool {
        self.victims.binary_search(&frame.segment).is_ok() && !self.copies.contains_key(frame)
    }

    /// Copies the frames that are in victim segments into the open batch, and updates their
    /// locations in `refs`. Returns whether any location changed.
    fn copy_forward(
        &mut self,
        refs: &mut [(Seq, MessageRef)],
        Encoder { segments, batch, .. }: &mut Encoder,
        storage: &dyn Storage,
    ) -> Result<bool, Error> {
        if self.victims.is_empty() && self.copies.is_empty() {
            return Ok(false);
        }
        let frames = refs.iter().flat_map(|(_, message_ref)| message_ref.frames());
        let salt_of = |id| Arc::clone(&segments.get(id).expect("a victim is a segment").salt);
        let mut reader = FrameReader::new(frames.filter(|frame| self.must_copy(frame)), salt_of);
        reader.read(storage, usize::MAX)?;
        for (at, (kind, bytes)) in reader.frames() {
            // Damage is reported when a queue reads the message, and must not stop the copying.
            let (kind, prefix) = match kind.filter(|kind| kind.is_message()) {
                Some(kind) => (kind, &[][..]),
                None => (FrameKind::Damaged, message::DAMAGED_PREFIX),
            };
            self.copies
                .insert(at, batch.add(kind, |buffer| buffer.put_slice(prefix), (bytes, None)));
        }
        let mut moved = false;
        for (_, MessageRef { location, body, .. }) in refs {
            for frame in [location].into_iter().chain(body) {
                if let Some(copy) = self.copies.get(frame) {
                    (*frame, moved) = (*copy, true);
                }
            }
        }
        Ok(moved)
    }
}

impl SliceLimit {
    fn is_reached(&self) -> bool {
        self.rows == 0 || self.bytes == 0
    }

    /// Counts one row that costs `bytes`.
    fn spend(&mut self, bytes: u64) {
        (self.rows, self.bytes) = (self.rows - 1, self.bytes.saturating_sub(bytes));
    }
}
