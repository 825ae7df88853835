//! Finds the intact frames, headers and salts in a damaged segment.

use std::ops::Range;

use bytes::Buf;

use crate::checkpoint_record::CheckpointRecord;
use crate::segment::{
    BATCH_HEADER_SIZE, BLOCK, FRAME_HEADER_SIZE, Frame, FrameKind, HEADER_SIZE, Salt,
    SegmentHeader, VERSION,
};
use crate::storage::{SegmentId, Storage};
use crate::{Error, QueueOp, message};

/// The position of the version field in a segment's header.
const VERSION_FIELD: Range<usize> = 8..10;

/// An intact frame or a gap in a damaged batch.
pub(super) enum Piece<'a> {
    Intact(Frame<'a>),
    /// A gap that held exactly one message.
    LostMessage(Range<usize>),
    /// A gap that may have held any frames.
    Lost(Range<usize>),
}

/// A damaged batch, together with any directly following batches whose headers are destroyed.
pub(super) struct DamagedRegion<'a> {
    pub(super) has_damaged_header: bool,
    pub(super) pieces: Vec<Piece<'a>>,
    /// The offset at which the next batch starts.
    pub(super) next: usize,
}

/// Splits the batch at `offset` into intact frames and gaps. `size` is the segment's expected size.
pub(super) fn split_batch(
    salt: Salt,
    bytes: &[u8],
    offset: usize,
    size: usize,
) -> DamagedRegion<'_> {
    let stated_end = salt.batch_end(bytes, offset);
    let end = stated_end.unwrap_or_else(|| {
        let mut later = (offset + BLOCK..bytes.len()).step_by(BLOCK);
        later.find(|at| salt.batch_end(bytes, *at).is_some()).unwrap_or(size.max(offset + BLOCK))
    });
    let bytes = &bytes[..end.min(bytes.len())];
    let (mut at, mut pieces) = (offset + BATCH_HEADER_SIZE, Vec::new());
    while at < end {
        if let Some(frame) = salt.frame(bytes, at) {
            at = frame.span.end;
            pieces.push(Piece::Intact(frame));
            continue;
        }
        // A damaged length may skip intact frames, so search for the next frame byte by byte.
        let is_frame =
            |at: &usize| parse_unverified(bytes, *at).is_some() && salt.frame(bytes, *at).is_some();
        let gap = at..(at + 1..bytes.len()).find(is_frame).unwrap_or(end);
        let is_blank = |bytes: &[u8]| bytes.len() < BLOCK && bytes.iter().all(|byte| *byte == 0);
        let is_padding = stated_end.is_none()
            && gap.end == end
            && !pieces.is_empty()
            && bytes.get(gap.clone()).is_some_and(is_blank);
        at = gap.end;
        if parse_unverified(bytes, gap.start) == Some((FrameKind::Message, gap.len())) {
            pieces.push(Piece::LostMessage(gap));
        } else if !is_padding {
            pieces.push(Piece::Lost(gap));
        }
    }
    DamagedRegion {
        has_damaged_header: stated_end.is_none(),
        pieces,
        next: end.next_multiple_of(BLOCK),
    }
}

/// Returns the kind and size of the frame at `offset`, if it parses, without verifying its
/// checksum. This rejects nearly all other bytes at once. Computing a checksum at every offset
/// would take quadratic time.
fn parse_unverified(bytes: &[u8], offset: usize) -> Option<(FrameKind, usize)> {
    let mut rest = bytes.get(offset..)?;
    let (length, _) = (rest.try_get_u32_le().ok()? as usize, rest.try_get_u32_le().ok()?);
    let (&kind, payload) = rest.get(..length)?.split_first()?;
    let mut kinds =
        [FrameKind::QueueOp, FrameKind::Message, FrameKind::CheckpointRecord].into_iter();
    let kind = kinds.find(|known| *known as u8 == kind)?;
    let left_over = match kind {
        FrameKind::QueueOp => postcard::take_from_bytes::<QueueOp>(payload).ok()?.1,
        FrameKind::CheckpointRecord => {
            postcard::take_from_bytes::<CheckpointRecord>(payload).ok()?.1
        }
        FrameKind::Message => message::read_summary(payload).map(|_| &[][..])?,
    };
    left_over.is_empty().then_some((kind, FRAME_HEADER_SIZE + length))
}

/// Returns a segment's header, or a description of the damage to it.
pub(super) fn header(
    storage: &dyn Storage,
    id: SegmentId,
) -> Result<Result<SegmentHeader, &'static str>, Error> {
    match SegmentHeader::read(storage, id) {
        Ok(header) => Ok(Ok(header)),
        Err(Error::Damaged { what, .. }) => Ok(Err(what)),
        Err(newer @ Error::NewerFormat { .. }) => {
            let mut bytes = storage.read(id, 0..BLOCK as u64)?.to_vec();
            let is_known_version = (1..=VERSION).any(|version| {
                bytes[VERSION_FIELD].copy_from_slice(&version.to_le_bytes());
                let (fields, mut checksum) = bytes.split_at(HEADER_SIZE);
                checksum.get_u32_le() == crc32fast::hash(fields)
            });
            if is_known_version {
                Ok(Err("its format version is not as written"))
            } else {
                Err(newer)
            }
        }
        Err(error) => Err(error),
    }
}

/// Recovers the salt of a segment whose header is damaged. Every batch starts with the salt. The
/// first intact batch header is trusted, because a recycled file's old content comes after all its
/// new content.
pub(super) fn salt(bytes: &[u8]) -> Option<Salt> {
    (BLOCK..bytes.len()).step_by(BLOCK).find_map(|offset| {
        let salt = Salt((&bytes[offset..]).try_get_u64_le().ok()?);
        salt.batch_end(bytes, offset).map(|_| salt)
    })
}
