//! The format of a segment: a header, then batches of frames. Numbers are little-endian.
//!
//! The checksum of every batch and frame is seeded with the segment's random salt. So neither the
//! old content of a recycled file nor a message's body can be mistaken for a batch.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::Error;
use super::storage::{SegmentId, Storage};

/// The header and each batch are padded to a multiple of this size, so that a torn write never
/// affects an earlier batch.
pub(super) const BLOCK: usize = 4096;

const MAGIC: &[u8; 8] = b"FerryMQ\n";
pub(super) const VERSION: u16 = 2;

/// The bits of the header's flags, which are all zero in format 1.
const HAS_USERS: u16 = 1;
const MAY_SHARE_IDS: u16 = 2;

pub(super) const HEADER_SIZE: usize = 8 + 3 * 4 + 3 * 8;
pub(super) const BATCH_HEADER_SIZE: usize = 3 * 8 + 4;
pub(super) const FRAME_HEADER_SIZE: usize = 2 * 4;

/// What a frame holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameKind {
    QueueOp = 0,
    Message = 1,
    CheckpointRecord = 2,
    /// The metadata of a message whose bytes are in another message's frame.
    Reference = 3,
    /// The raw bytes of a message's frame that failed its checksum when it was copied forward.
    Damaged = 4,
}

impl FrameKind {
    pub(super) fn from_byte(byte: u8) -> Option<Self> {
        [Self::QueueOp, Self::Message, Self::CheckpointRecord, Self::Reference, Self::Damaged]
            .get(usize::from(byte))
            .copied()
    }

    pub(super) fn is_message(self) -> bool {
        matches!(self, Self::Message | Self::Reference | Self::Damaged)
    }
}

/// The first block of a segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct SegmentHeader {
    /// Repeats the users marker, so that a repair still knows of it if the marker itself is damaged.
    pub(super) has_users: bool,
    /// Whether the migration that gives distinct ids to format 1 messages has yet to finish.
    pub(super) may_share_ids: bool,
    pub(super) id: SegmentId,
    /// The epoch of the broker that created the segment. Each start has a higher epoch.
    pub(super) epoch: u64,
    pub(super) salt: Salt,
    /// The end offset of the previous segment, which proves that it was synced up to there.
    pub(super) previous_end: u64,
    /// The segment in which the last complete checkpoint begins.
    pub(super) replay_from: SegmentId,
}

impl SegmentHeader {
    /// Returns the placeholder header that precedes the first segment.
    pub(super) fn none() -> Self {
        Self {
            has_users: false,
            may_share_ids: false,
            id: 0,
            epoch: 0,
            salt: Salt(0),
            previous_end: 0,
            replay_from: 0,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut block = MAGIC.to_vec();
        let flags = (u16::from(self.has_users) * HAS_USERS)
            | (u16::from(self.may_share_ids) * MAY_SHARE_IDS);
        [VERSION, flags].into_iter().for_each(|field| block.put_u16_le(field));
        [self.id, self.replay_from].into_iter().for_each(|field| block.put_u32_le(field));
        [self.epoch, self.salt.0, self.previous_end]
            .into_iter()
            .for_each(|field| block.put_u64_le(field));
        block.put_u32_le(crc32fast::hash(&block));
        block.resize(BLOCK, 0);
        block
    }

    pub(super) fn read(storage: &dyn Storage, id: SegmentId) -> Result<Self, Error> {
        let bytes = storage.read(id, 0..HEADER_SIZE as u64 + 4)?;
        let Some(mut fields) = bytes.strip_prefix(MAGIC).filter(|_| bytes.len() == HEADER_SIZE + 4)
        else {
            return Err(storage.damage(id, 0, "it does not start as a segment does"));
        };
        let (version, flags) = (fields.get_u16_le(), fields.get_u16_le());
        if version > VERSION {
            return Err(Error::NewerFormat { segment: storage.describe(id), version });
        }
        let header = Self {
            has_users: flags & HAS_USERS != 0,
            may_share_ids: flags & MAY_SHARE_IDS != 0 || version == 1,
            id: fields.get_u32_le(),
            replay_from: fields.get_u32_le(),
            epoch: fields.get_u64_le(),
            salt: Salt(fields.get_u64_le()),
            previous_end: fields.get_u64_le(),
        };
        if !is_only_an_intact_header(&bytes) {
            return Err(storage.damage(id, 0, "its header fails its checksum"));
        } else if header.id != id {
            return Err(storage.damage(id, 0, "its header is that of another segment"));
        }
        Ok(header)
    }
}

/// Returns whether `bytes` is just a segment's header, and passes its checksum.
pub fn is_only_an_intact_header(bytes: &[u8]) -> bool {
    let parts = bytes.split_at_checked(HEADER_SIZE);
    parts.is_some_and(|(fields, checksum)| checksum == crc32fast::hash(fields).to_le_bytes())
}

/// The seed of a segment's checksums. It is random, and a recycled file gets a new one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Salt(pub(super) u64);

/// A frame with a valid checksum.
pub(super) struct Frame<'a> {
    pub(super) kind: FrameKind,
    pub(super) payload: &'a [u8],
    /// The frame's byte range, header included, in the buffer that it was read from.
    pub(super) span: Range<usize>,
}

impl Salt {
    pub(super) fn random() -> Self {
        Self(rand::random())
    }

    pub(super) fn checksum(self, pieces: &[&[u8]]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.0 as u32);
        pieces.iter().for_each(|piece| hasher.update(piece));
        hasher.finalize()
    }

    /// Returns the frame that starts at `offset`, if it is intact.
    pub(super) fn frame(self, bytes: &[u8], offset: usize) -> Option<Frame<'_>> {
        let mut rest = bytes.get(offset..)?;
        let (length, checksum) = (rest.try_get_u32_le().ok()?, rest.try_get_u32_le().ok()?);
        let checked =
            rest.get(..length as usize).filter(|data| self.checksum(&[data]) == checksum)?;
        let (&kind, payload) = checked.split_first()?;
        let span = offset..offset + FRAME_HEADER_SIZE + checked.len();
        Some(Frame { kind: FrameKind::from_byte(kind)?, payload, span })
    }

    /// Returns the end of the batch at `offset`, without its padding, if its header is intact.
    pub(super) fn batch_end(self, segment: &[u8], offset: usize) -> Option<usize> {
        let header = segment.get(offset..offset + BATCH_HEADER_SIZE)?;
        let length = (&header[16..]).get_u64_le();
        (*header == self.batch_header(offset as u64, length))
            .then(|| offset + BATCH_HEADER_SIZE + length as usize)
    }

    /// Returns the frames of the batch at `offset` and the offset of the next batch, if the entire
    /// batch is intact.
    pub(super) fn batch(self, segment: &[u8], offset: usize) -> Option<(Vec<Frame<'_>>, usize)> {
        let end = self.batch_end(segment, offset)?;
        let (segment, mut at) = (segment.get(..end)?, offset + BATCH_HEADER_SIZE);
        let mut frames = Vec::new();
        while at < end {
            at = frames.push_mut(self.frame(segment, at)?).span.end;
        }
        Some((frames, end.next_multiple_of(BLOCK)))
    }

    /// Returns whether a write of a batch was started at `offset`, however little of it remains.
    pub(super) fn has_trace_of_batch(self, segment: &[u8], offset: usize) -> bool {
        segment.get(offset..).is_some_and(|rest| rest.starts_with(&self.0.to_le_bytes()))
            || self.frame(segment, offset + BATCH_HEADER_SIZE).is_some()
    }

    /// Encodes a batch's header. The offset also proves that the segment was synced up to there,
    /// because each batch is synced before the next is written.
    pub(super) fn batch_header(self, offset: u64, length: u64) -> [u8; BATCH_HEADER_SIZE] {
        let mut header = [0; BATCH_HEADER_SIZE];
        let (fields, checksum) = header.split_at_mut(BATCH_HEADER_SIZE - 4);
        fields.copy_from_slice([self.0, offset, length].map(u64::to_le_bytes).as_flattened());
        checksum.copy_from_slice(&self.checksum(&[fields]).to_le_bytes());
        header
    }
}
