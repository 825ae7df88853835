//! Encodes a batch: the frames that are written and synced together.

use bytes::{BufMut, Bytes};
use serde::Serialize;

use super::Error;
use super::checkpoint_record::CheckpointRecord;
use super::ledger::Location;
use super::record::QueueOp;
use super::segment::{BATCH_HEADER_SIZE, BLOCK, FRAME_HEADER_SIZE, FrameKind, SegmentHeader};
use super::storage::SegmentId;

/// A message of at least this size is written from its own buffer, without a copy into the batch.
const SPLICE_FROM: usize = 128 << 10;

/// The most buffer capacity that is kept from one batch to the next.
const KEPT_CAPACITY: usize = 8 << 20;

/// The batch that is being encoded. The writer reuses one `Batch` for all its writes.
pub(super) struct Batch {
    /// False for the scratch log, whose batches hold only messages and are not written if empty.
    recoverable: bool,
    segment: SegmentHeader,
    /// The offset in the segment at which the batch will start.
    offset: u64,
    buffer: Vec<u8>,
    /// The large messages, each with the index in `buffer` at which it is to be inserted.
    splices: Vec<(usize, Bytes)>,
    spliced: usize,
}

impl Batch {
    pub(super) fn recoverable() -> Self {
        let (buffer, splices) = Default::default();
        Self {
            recoverable: true,
            segment: SegmentHeader::none(),
            offset: 0,
            buffer,
            splices,
            spliced: 0,
        }
    }

    pub(super) fn scratch() -> Self {
        Self { recoverable: false, ..Self::recoverable() }
    }

    pub(super) fn begin(&mut self, segment: &SegmentHeader, offset: u64) {
        (self.segment, self.offset) = (*segment, offset);
        self.buffer.put_bytes(0, BATCH_HEADER_SIZE);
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

    /// Adds a frame and returns its location. The payload is value `write` appends, followed by
    /// `rest`.
    pub(super) fn add(
        &mut self,
        kind: FrameKind,
        write: impl FnOnce(&mut Vec<u8>),
        rest: &Bytes,
    ) -> Location {
        let (start, offset) = (self.buffer.len(), self.offset + self.size() as u64);
        self.buffer.put_bytes(0, FRAME_HEADER_SIZE);
        self.buffer.push(kind as u8);
        write(&mut self.buffer);
        let spliced = if rest.len() < SPLICE_FROM {
            self.buffer.extend_from_slice(rest);
            &[][..]
        } else {
            self.spliced += rest.len();
            self.splices.push((self.buffer.len(), rest.clone()));
            rest
        };
        let size = self.buffer.len() - start + spliced.len();
        let size = u32::try_from(size).expect("limits keep a frame under 4 GiB");
        let (mut header, checked) = self.buffer[start..].split_at_mut(FRAME_HEADER_SIZE);
        header.put_u32_le(size - FRAME_HEADER_SIZE as u32);
        header.put_u32_le(self.segment.salt.checksum(&[checked, spliced]));
        Location { segment: self.segment.id, offset, size }
    }

    /// Passes the batch's bytes to `write` as a list of slices, resets the batch, and returns the
    /// number of bytes.
    pub(super) fn finish(
        &mut self,
        write: impl FnOnce(&[&[u8]]) -> Result<(), Error>,
    ) -> Result<u64, Error> {
        let length = self.size() - BATCH_HEADER_SIZE;
        let header = self.segment.salt.batch_header(self.offset, length as u64);
        self.buffer[..BATCH_HEADER_SIZE].copy_from_slice(&header);
        self.buffer.put_bytes(0, self.size().next_multiple_of(BLOCK) - self.size());
        let (mut pieces, mut from) = (Vec::new(), 0);
        for (index, message) in &self.splices {
            pieces.extend([&self.buffer[std::mem::replace(&mut from, *index)..*index], message]);
        }
        pieces.extend((self.recoverable || length > 0).then_some(&self.buffer[from..]));
        let size = write(&pieces).map(|()| pieces.iter().map(|piece| piece.len() as u64).sum());
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_CAPACITY);
        (self.splices, self.spliced) = (Vec::new(), 0);
        size
    }

    /// Frees the buffer capacity that was kept for the next batch.
    pub(super) fn shrink(&mut self) {
        self.buffer.shrink_to_fit();
    }

    fn size(&self) -> usize {
        self.buffer.len() + self.spliced
    }

    fn add_serialized(&mut self, kind: FrameKind, value: &impl Serialize) {
        if self.recoverable {
            self.add(kind, |buffer| serialize(value, buffer), &Bytes::new());
        }
    }
}

/// Appends a value in postcard's wire format.
pub fn serialize(value: &impl Serialize, buffer: &mut Vec<u8>) {
    *buffer = postcard::to_extend(value, std::mem::take(buffer))
        .expect("a journal record can be serialized into a Vec");
}
