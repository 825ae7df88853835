//! The sync marker: a small file that records how far the journal has been synced.
//!
//! Nothing inside a journal can prove where it ends. Without the marker, a damaged last batch would
//! look like a torn write, and the loss of the last segment would go unnoticed. The marker is
//! written after each sync and is never synced itself, so after a power cut it may be behind the
//! journal, but never ahead.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Buf;

use super::{failed, open, owner_only};
use crate::Error;
use crate::storage::SyncedOffset;

const NAME: &str = "synced";

pub(super) struct SyncMarker(File);

impl SyncMarker {
    pub(super) fn open(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(NAME);
        open(owner_only().truncate(false), &path).map(Self).map_err(failed("write", &path))
    }

    pub(super) fn set(&self, synced_offset: SyncedOffset) {
        // The write may fail on a full disk. The older value is then still a valid lower bound.
        let _ = self.0.write_all_at(&encode(synced_offset), 0);
    }
}

/// Reads the sync marker. Returns `None` if the file is missing or not intact.
pub(crate) fn read_sync_marker(directory: &Path) -> Result<Option<SyncedOffset>, Error> {
    let path = directory.join(NAME);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.map_err(failed("read", &path))?,
    };
    let mut fields = &bytes[..];
    let fields = fields.try_get_u32_le().ok().zip(fields.try_get_u64_le().ok());
    Ok(fields
        .map(|(segment, end)| SyncedOffset { segment, end })
        .filter(|offset| encode(*offset) == *bytes))
}

fn encode(SyncedOffset { segment, end }: SyncedOffset) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes[..4].copy_from_slice(&segment.to_le_bytes());
    bytes[4..12].copy_from_slice(&end.to_le_bytes());
    let checksum = crc32fast::hash(&bytes[..12]);
    bytes[12..].copy_from_slice(&checksum.to_le_bytes());
    bytes
}
