//! Finds what is whole among damaged bytes.

use std::ops::Range;

use bytes::Buf;

use crate::segment::{
    BATCH_HEADER_SIZE, BLOCK, Content, FRAME_HEADER_SIZE, Frame, HEADER_SIZE, Header, Salt, VERSION,
};
use crate::statement::CheckpointRecord;
use crate::storage::{SegmentId, Storage};
use crate::{Error, QueueOp, message};

/// Where a segment's header has its version.
const VERSION_FIELD: Range<usize> = 8..10;

pub(super) enum Piece<'a> {
    Whole(Frame<'a>),
    /// One message, and nothing else.
    LostMessage(Range<usize>),
    /// Any frames at all.
    Lost(Range<usize>),
}

/// A batch that is not whole, with any after it whose headers are gone.
pub(super) struct DamagedRegion<'a> {
    pub(super) is_headless: bool,
    pub(super) pieces: Vec<Piece<'a>>,
    /// Where the next batch starts.
    pub(super) next: usize,
}

/// Takes apart the batch at `offset`, in a segment that should have `size` bytes.
pub(super) fn sift(salt: Salt, bytes: &[u8], offset: usize, size: usize) -> DamagedRegion<'_> {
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
            pieces.push(Piece::Whole(frame));
            continue;
        }
        // A damaged length may point at a later frame, so it is not followed.
        let is_frame = |at: &usize| claim(bytes, *at).is_some() && salt.frame(bytes, *at).is_some();
        let gap = at..(at + 1..bytes.len()).find(is_frame).unwrap_or(end);
        let is_blank = |bytes: &[u8]| bytes.len() < BLOCK && bytes.iter().all(|byte| *byte == 0);
        let is_padding = stated_end.is_none()
            && gap.end == end
            && !pieces.is_empty()
            && bytes.get(gap.clone()).is_some_and(is_blank);
        at = gap.end;
        if claim(bytes, gap.start) == Some((Content::Message, gap.len())) {
            pieces.push(Piece::LostMessage(gap));
        } else if !is_padding {
            pieces.push(Piece::Lost(gap));
        }
    }
    DamagedRegion { is_headless: stated_end.is_none(), pieces, next: end.next_multiple_of(BLOCK) }
}

/// What the frame at `offset` seems to hold, and its size. This turns down nearly all other bytes
/// at once, where a checksum over each length that they claim would take quadratic time.
fn claim(bytes: &[u8], offset: usize) -> Option<(Content, usize)> {
    let mut rest = bytes.get(offset..)?;
    let (length, _) = (rest.try_get_u32_le().ok()? as usize, rest.try_get_u32_le().ok()?);
    let (&content, payload) = rest.get(..length)?.split_first()?;
    let mut contents = [Content::QueueOp, Content::Message, Content::CheckpointRecord].into_iter();
    let content = contents.find(|it| *it as u8 == content)?;
    let left_over = match content {
        Content::QueueOp => postcard::take_from_bytes::<QueueOp>(payload).ok()?.1,
        Content::CheckpointRecord => postcard::take_from_bytes::<CheckpointRecord>(payload).ok()?.1,
        Content::Message => message::read_summary(payload).map(|_| &[][..])?,
    };
    left_over.is_empty().then_some((content, FRAME_HEADER_SIZE + length))
}

/// A segment's header, or what is wrong with it.
pub(super) fn header(
    storage: &dyn Storage,
    id: SegmentId,
) -> Result<Result<Header, &'static str>, Error> {
    match Header::read(storage, id) {
        Ok(header) => Ok(Ok(header)),
        Err(Error::Damaged { what, .. }) => Ok(Err(what)),
        Err(newer @ Error::NewerFormat { .. }) => {
            let mut bytes = storage.read(id, 0..BLOCK as u64)?.to_vec();
            let was_ours = (1..=VERSION).any(|version| {
                bytes[VERSION_FIELD].copy_from_slice(&version.to_le_bytes());
                let (fields, mut checksum) = bytes.split_at(HEADER_SIZE);
                checksum.get_u32_le() == crc32fast::hash(fields)
            });
            if was_ours { Ok(Err("its format version is not as written")) } else { Err(newer) }
        }
        Err(error) => Err(error),
    }
}

/// The salt of a segment without a header: every batch starts with it. The first batch that is whole
/// is believed, since what an earlier use left in the file lies after all of this use's.
pub(super) fn salt(bytes: &[u8]) -> Option<Salt> {
    (BLOCK..bytes.len()).step_by(BLOCK).find_map(|offset| {
        let salt = Salt((&bytes[offset..]).try_get_u64_le().ok()?);
        salt.batch_end(bytes, offset).map(|_| salt)
    })
}
