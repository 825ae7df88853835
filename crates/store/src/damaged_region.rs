//! Finds the intact frames in a damaged batch.

use std::ops::Range;

use bytes::Buf;

use crate::checkpoint_record::CheckpointRecord;
use crate::segment::{BATCH_HEADER_SIZE, BLOCK, FRAME_HEADER_SIZE, Frame, FrameKind, Salt};
use crate::{QueueOp, message};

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
        if bytes.get(gap.clone()).is_some_and(|gap| was_message(salt, gap)) {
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
    let kind = FrameKind::from_byte(kind)?;
    let left_over = match kind {
        FrameKind::QueueOp => postcard::take_from_bytes::<QueueOp>(payload).ok()?.1,
        FrameKind::CheckpointRecord => {
            postcard::take_from_bytes::<CheckpointRecord>(payload).ok()?.1
        }
        FrameKind::Message => message::read_summary(payload).map(|_| &[][..])?,
        FrameKind::Reference => message::read_reference(payload).map(|_| &[][..])?,
        FrameKind::Damaged => payload.strip_prefix(message::DAMAGED_PREFIX).map(|_| &[][..])?,
    };
    left_over.is_empty().then_some((kind, FRAME_HEADER_SIZE + length))
}

/// Returns whether the damaged frame in `bytes` held exactly one message. An operation whose kind
/// byte has changed must not pass for one.
fn was_message(salt: Salt, bytes: &[u8]) -> bool {
    let had_kind = |kind: FrameKind| {
        let checksum = salt.checksum(&[&[kind as u8], &bytes[FRAME_HEADER_SIZE + 1..]]);
        bytes[FRAME_HEADER_SIZE / 2..FRAME_HEADER_SIZE] == checksum.to_le_bytes()
    };
    parse_unverified(bytes, 0).is_some_and(|(kind, size)| kind.is_message() && size == bytes.len())
        && !had_kind(FrameKind::QueueOp)
        && !had_kind(FrameKind::CheckpointRecord)
}
