//! The file that says how far the journal has been synced.
//!
//! Nothing in a journal can vouch for its own end, so without this a damaged last batch would pass
//! for a torn tail, and a lost segment would not be missed. It is written after each sync and is
//! never synced itself: it may be behind after a power cut, and is never ahead.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Buf;

use super::{failed, open, private};
use crate::Error;
use crate::storage::SyncedOffset;

const NAME: &str = "synced";

pub(super) struct Bookmark(File);

impl Bookmark {
    pub(super) fn open(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(NAME);
        open(private().truncate(false), &path).map(Self).map_err(failed("write", &path))
    }

    pub(super) fn set(&self, reach: SyncedOffset) {
        // A full disk may refuse it, and what is there then is still true.
        let _ = self.0.write_all_at(&encode(reach), 0);
    }
}

/// `None` if it is not there, or not whole.
pub(crate) fn read_bookmark(directory: &Path) -> Result<Option<SyncedOffset>, Error> {
    let path = directory.join(NAME);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.map_err(failed("read", &path))?,
    };
    let mut fields = &bytes[..];
    let fields = fields.try_get_u32_le().ok().zip(fields.try_get_u64_le().ok());
    Ok(fields
        .map(|(segment, end)| SyncedOffset { segment, end })
        .filter(|it| encode(*it) == *bytes))
}

fn encode(SyncedOffset { segment, end }: SyncedOffset) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes[..4].copy_from_slice(&segment.to_le_bytes());
    bytes[4..12].copy_from_slice(&end.to_le_bytes());
    let checksum = crc32fast::hash(&bytes[..12]);
    bytes[12..].copy_from_slice(&checksum.to_le_bytes());
    bytes
}
