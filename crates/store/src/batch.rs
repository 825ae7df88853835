//! Encodes a batch: the frames that are written and synced together.

use std::mem::{replace, take};

use bytes::{BufMut, Bytes};
use ferrymq_jms::MemoryHandle;
use serde::Serialize;

use super::checkpoint_record::CheckpointRecord;
use super::ledger::{Location, MessageRef};
use super::record::{QueueId, QueueOp, Seq};
use super::segment::{BATCH_HEADER_SIZE, BLOCK, FRAME_HEADER_SIZE, FrameKind, SegmentHeader};
use super::storage::SegmentId;

/// A message of at least this size is written from its own buffer, without a copy into the batch.
const SPLICE_FROM: usize = 128 << 10;

/// The same, once the batch has more than its usual size. Copies would then double the memory of a
/// large transaction.
const SPLICE_FROM_WHEN_LARGE: usize = 512;

/// The batch that is being encoded.
pub(super) struct Batch {
    /// False for the scratch log, whose batches hold only messages and are not written if empty.
    recoverable: bool,
    usual_size: usize,
    segment: SegmentHeader,
    /// The offset in the segment at which the batch will start.
    offset: u64,
    content: BatchContent,
    /// An empty buffer for the next batch, which is encoded while this one is written.
    spare: Vec<u8>,
}

/// The bytes of a batch.
#[derive(Default)]
pub(super) struct BatchContent {
    buffer: Vec<u8>,
    /// The large messages, each with the index in `buffer` at which it is to be inserted.
    splices: Vec<(usize, Bytes)>,
    spliced: usize,
    /// Keeps the large messages counted until they are written.
    memory: Vec<MemoryHandle>,
}

impl Batch {
    pub(super) fn new(recoverable: bool, usual_size: usize) -> Self {
        let (content, spare) = Default::default();
        Self { recoverable, usual_size, segment: SegmentHeader::none(), offset: 0, content, spare }
    }

    pub(super) fn is_recoverable(&self) -> bool {
        self.recoverable
    }

    /// Returns whether the batch has been begun and not yet sealed.
    pub(super) fn is_open(&self) -> bool {
        !self.content.buffer.is_empty()
    }

    pub(super) fn begin(&mut self, segment: &SegmentHeader, offset: u64) {
        (self.segment, self.offset) = (*segment, offset);
        self.content.buffer = take(&mut self.spare);
        self.content.buffer.put_bytes(0, BATCH_HEADER_SIZE);
    }

    pub(super) fn segment(&self) -> SegmentId {
        self.segment.id
    }

    pub(super) fn add_op(&mut self, op: &QueueOp) {
        self.add_serialized(FrameKind::QueueOp, op);
    }

    pub(super) fn add_checkpoint_record(&mut self, record: &CheckpointRecord) {
        self.add_serialized(FrameKind::CheckpointRecord, record);
    }

    /// Adds the records that list some messages of a queue. `rows` creates the first of them.
    pub(super) fn add_rows(
        &mut self,
        rows: fn(QueueId, &[(Seq, MessageRef)]) -> CheckpointRecord,
        queue: QueueId,
        refs: &[(Seq, MessageRef)],
    ) {
        if self.recoverable {
            self.add_checkpoint_record(&rows(queue, refs));
            CheckpointRecord::bodies(queue, refs)
                .inspect(|bodies| self.add_checkpoint_record(bodies));
            CheckpointRecord::overheads(queue, refs)
                .inspect(|overheads| self.add_checkpoint_record(overheads));
            CheckpointRecord::arrivals(queue, refs)
                .inspect(|arrivals| self.add_checkpoint_record(arrivals));
        }
    }

    /// Adds a frame and returns its location. The payload is what `write` appends, followed by
    /// `rest`, whose memory is counted by `memory`.
    pub(super) fn add(
        &mut self,
        kind: FrameKind,
        write: impl FnOnce(&mut Vec<u8>),
        (rest, memory): (&Bytes, Option<&MemoryHandle>),
    ) -> Location {
        let content = &mut self.content;
        let (start, offset) = (content.buffer.len(), self.offset + content.size());
        content.buffer.put_bytes(0, FRAME_HEADER_SIZE);
        content.buffer.push(kind as u8);
        write(&mut content.buffer);
        let splice_from =
            if start < self.usual_size { SPLICE_FROM } else { SPLICE_FROM_WHEN_LARGE };
        let spliced = if rest.len() < splice_from {
            content.buffer.extend_from_slice(rest);
            &[][..]
        } else {
            content.spliced += rest.len();
            content.splices.push((content.buffer.len(), rest.clone()));
            content.memory.extend(memory.cloned());
            rest
        };
        let size = content.buffer.len() - start + spliced.len();
        let size = u32::try_from(size).expect("limits keep a frame under 4 GiB");
        let (mut header, checked) = content.buffer[start..].split_at_mut(FRAME_HEADER_SIZE);
        header.put_u32_le(size - FRAME_HEADER_SIZE as u32);
        header.put_u32_le(self.segment.salt.checksum(&[checked, spliced]));
        Location { segment: self.segment.id, offset, size }
    }

    /// Completes the batch's header and padding, and returns its bytes.
    pub(super) fn seal(&mut self) -> BatchContent {
        let mut content = take(&mut self.content);
        let size = content.size() as usize;
        if size == BATCH_HEADER_SIZE && !self.recoverable {
            content.buffer.clear();
            return content;
        }
        let header = self.segment.salt.batch_header(self.offset, (size - BATCH_HEADER_SIZE) as u64);
        content.buffer[..BATCH_HEADER_SIZE].copy_from_slice(&header);
        content.buffer.put_bytes(0, size.next_multiple_of(BLOCK) - size);
        content
    }

    /// Keeps the buffer of a batch that has been written, for a later batch.
    pub(super) fn recycle(&mut self, mut buffer: Vec<u8>) {
        if (self.spare.capacity()..=2 * self.usual_size).contains(&buffer.capacity()) {
            buffer.clear();
            self.spare = buffer;
        }
    }

    /// Frees the buffer that was kept for the next batch.
    pub(super) fn shrink(&mut self) {
        self.spare = Vec::new();
    }

    fn add_serialized(&mut self, kind: FrameKind, value: &impl Serialize) {
        if self.recoverable {
            self.add(kind, |buffer| serialize(value, buffer), (&Bytes::new(), None));
        }
    }
}

impl BatchContent {
    pub(super) fn size(&self) -> u64 {
        (self.buffer.len() + self.spliced) as u64
    }

    /// Returns the bytes as a list of slices.
    pub(super) fn pieces(&self) -> Vec<&[u8]> {
        let (mut pieces, mut from) = (Vec::new(), 0);
        for (index, message) in &self.splices {
            pieces.extend([&self.buffer[replace(&mut from, *index)..*index], message]);
        }
        pieces.push(&self.buffer[from..]);
        pieces
    }

    pub(super) fn into_buffer(self) -> Vec<u8> {
        self.buffer
    }
}

/// Appends a value in postcard's wire format.
pub fn serialize(value: &impl Serialize, buffer: &mut Vec<u8>) {
    *buffer = postcard::to_extend(value, take(buffer))
        .expect("a journal record can be serialized into a Vec");
}
