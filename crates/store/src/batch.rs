//! Builds one batch of frames.

use bytes::{BufMut, Bytes};
use serde::Serialize;

use super::Error;
use super::ledger::Location;
use super::record::QueueOp;
use super::segment::{BATCH_HEADER_SIZE, BLOCK, Content, FRAME_HEADER_SIZE, Header};
use super::statement::CheckpointRecord;
use super::storage::SegmentId;

/// From this size, a message is written from where it lies.
const SPLICE_FROM: usize = 128 << 10;

/// The most of its buffer that a batch keeps for the next.
const KEPT_CAPACITY: usize = 8 << 20;

pub(super) struct Batch {
    /// Without this it holds only messages, and is not written at all if it has none.
    recoverable: bool,
    segment: Header,
    /// Where it will start in the segment.
    offset: u64,
    buffer: Vec<u8>,
    /// Large messages, each with the index in `buffer` before which it goes.
    splices: Vec<(usize, Bytes)>,
    spliced: usize,
}

impl Batch {
    pub(super) fn recoverable() -> Self {
        let (buffer, splices) = Default::default();
        Self { recoverable: true, segment: Header::none(), offset: 0, buffer, splices, spliced: 0 }
    }

    pub(super) fn scratch() -> Self {
        Self { recoverable: false, ..Self::recoverable() }
    }

    pub(super) fn begin(&mut self, segment: &Header, offset: u64) {
        (self.segment, self.offset) = (*segment, offset);
        self.buffer.put_bytes(0, BATCH_HEADER_SIZE);
    }

    pub(super) fn segment(&self) -> SegmentId {
        self.segment.id
    }

    pub(super) fn note(&mut self, note: &QueueOp) {
        self.describe(Content::QueueOp, note);
    }

    pub(super) fn state(&mut self, statement: &CheckpointRecord) {
        self.describe(Content::CheckpointRecord, statement);
    }

    /// Adds a frame whose payload is what `write` appends, and then `rest`.
    pub(super) fn add(
        &mut self,
        content: Content,
        write: impl FnOnce(&mut Vec<u8>),
        rest: &Bytes,
    ) -> Location {
        let (start, offset) = (self.buffer.len(), self.offset + self.size() as u64);
        self.buffer.put_bytes(0, FRAME_HEADER_SIZE);
        self.buffer.push(content as u8);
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

    /// Hands the batch's bytes to `write`, in pieces, and returns how many they are.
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

    /// Gives up the buffer that it keeps for the next.
    pub(super) fn shrink(&mut self) {
        self.buffer.shrink_to_fit();
    }

    fn size(&self) -> usize {
        self.buffer.len() + self.spliced
    }

    fn describe(&mut self, content: Content, what: &impl Serialize) {
        if self.recoverable {
            self.add(content, |buffer| serialize(what, buffer), &Bytes::new());
        }
    }
}

/// Appends a value in postcard's wire format.
pub fn serialize(value: &impl Serialize, buffer: &mut Vec<u8>) {
    *buffer = postcard::to_extend(value, std::mem::take(buffer)).expect("a Vec has no end");
}
