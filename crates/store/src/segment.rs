//! The bytes of a segment: a header, then batches of frames. Numbers are little-endian.
//!
//! Every checksum starts from the segment's random salt, so neither what an earlier use left in
//! the file nor a message's body can pass for a batch.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::Error;
use super::storage::{SegmentId, Storage};

/// The header and each batch are padded to this, so a torn write never touches an earlier batch.
pub(super) const BLOCK: usize = 4096;

const MAGIC: &[u8; 8] = b"FerryMQ\n";
pub(super) const VERSION: u16 = 2;

/// The bits of a header's flags, which are zero in format 1.
const HAS_USERS: u16 = 1;
const MAY_SHARE_IDS: u16 = 2;

pub(super) const HEADER_SIZE: usize = 8 + 3 * 4 + 3 * 8;
pub(super) const BATCH_HEADER_SIZE: usize = 3 * 8 + 4;
pub(super) const FRAME_HEADER_SIZE: usize = 2 * 4;

/// What a frame holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    QueueOp = 0,
    Message = 1,
    CheckpointRecord = 2,
}

/// The first block of a segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    /// Repeats the users marker, so that a repair still knows of it if the marker itself is damaged.
    pub(super) has_users: bool,
    /// Whether messages of format 1 are yet to be given ids of their own.
    pub(super) may_share_ids: bool,
    pub(super) id: SegmentId,
    /// The start of the broker that made it.
    pub(super) epoch: u64,
    pub(super) salt: Salt,
    /// Where the segment before it ends, for which this vouches.
    pub(super) previous_end: u64,
    /// The segment in which the last complete checkpoint begins.
    pub(super) replay_from: SegmentId,
}

impl Header {
    /// What the first segment follows.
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
        [VERSION, flags].into_iter().for_each(|it| block.put_u16_le(it));
        [self.id, self.replay_from].into_iter().for_each(|it| block.put_u32_le(it));
        [self.epoch, self.salt.0, self.previous_end]
            .into_iter()
            .for_each(|it| block.put_u64_le(it));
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
        if fields.get_u32_le() != crc32fast::hash(&bytes[..HEADER_SIZE]) {
            return Err(storage.damage(id, 0, "its header fails its checksum"));
        } else if header.id != id {
            return Err(storage.damage(id, 0, "its header is that of another segment"));
        }
        Ok(header)
    }
}

/// Random, and new for each use of a segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Salt(pub(super) u64);

/// A frame whose checksum holds.
pub(super) struct Frame<'a> {
    pub(super) content: Content,
    pub(super) payload: &'a [u8],
    /// Its bytes, header included, within those that it was read from.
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

    /// The frame that starts at `offset`, if it is whole.
    pub(super) fn frame(self, bytes: &[u8], offset: usize) -> Option<Frame<'_>> {
        let mut rest = bytes.get(offset..)?;
        let (length, checksum) = (rest.try_get_u32_le().ok()?, rest.try_get_u32_le().ok()?);
        let checked = rest.get(..length as usize).filter(|it| self.checksum(&[it]) == checksum)?;
        let (&content, payload) = checked.split_first()?;
        let content = [Content::QueueOp, Content::Message, Content::CheckpointRecord]
            .get(content as usize)?;
        let span = offset..offset + FRAME_HEADER_SIZE + checked.len();
        Some(Frame { content: *content, payload, span })
    }

    /// Where the batch at `offset` ends, before its padding, if its header is whole.
    pub(super) fn batch_end(self, segment: &[u8], offset: usize) -> Option<usize> {
        let header = segment.get(offset..offset + BATCH_HEADER_SIZE)?;
        let length = (&header[16..]).get_u64_le();
        (*header == self.batch_header(offset as u64, length))
            .then(|| offset + BATCH_HEADER_SIZE + length as usize)
    }

    /// The frames of the batch at `offset` and where the next batch starts, if all of it is whole.
    pub(super) fn batch(self, segment: &[u8], offset: usize) -> Option<(Vec<Frame<'_>>, usize)> {
        let end = self.batch_end(segment, offset)?;
        let (segment, mut at) = (segment.get(..end)?, offset + BATCH_HEADER_SIZE);
        let mut frames = Vec::new();
        while at < end {
            at = frames.push_mut(self.frame(segment, at)?).span.end;
        }
        Some((frames, end.next_multiple_of(BLOCK)))
    }

    /// Whether a batch was ever begun at `offset`, however little of it is left.
    pub(super) fn has_trace_of_batch(self, segment: &[u8], offset: usize) -> bool {
        segment.get(offset..).is_some_and(|rest| rest.starts_with(&self.0.to_le_bytes()))
            || self.frame(segment, offset + BATCH_HEADER_SIZE).is_some()
    }

    /// A batch's offset is also the durable position before it, since each is synced in turn.
    pub(super) fn batch_header(self, offset: u64, length: u64) -> [u8; BATCH_HEADER_SIZE] {
        let mut header = [0; BATCH_HEADER_SIZE];
        let (fields, checksum) = header.split_at_mut(BATCH_HEADER_SIZE - 4);
        fields.copy_from_slice([self.0, offset, length].map(u64::to_le_bytes).as_flattened());
        checksum.copy_from_slice(&self.checksum(&[fields]).to_le_bytes());
        header
    }
}
