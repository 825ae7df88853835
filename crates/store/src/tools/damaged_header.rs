//! Reads what is left of a segment's header when it is damaged.

use std::ops::Range;

use bytes::Buf;

use crate::Error;
use crate::segment::{BLOCK, HEADER_SIZE, Salt, SegmentHeader, VERSION};
use crate::storage::{SegmentId, Storage};

/// The position of the version field in a segment's header.
const VERSION_FIELD: Range<usize> = 8..10;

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
