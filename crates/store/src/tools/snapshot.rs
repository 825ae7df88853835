//! A read-only snapshot of a data directory's segments, which can be taken while a broker runs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::Error;
use crate::files::{self, SEGMENT, failed};
use crate::segment::BLOCK;
use crate::storage::{SegmentId, SegmentReader, Storage, SyncedOffset};

/// Holds each segment open under a shared lock, which makes the broker unlink the file instead of
/// recycling it. The locks and the disk space are released when the process ends, however it ends.
pub(super) struct Snapshot {
    path: PathBuf,
    segments: BTreeMap<SegmentId, File>,
    /// This is read before the segments are opened, so a running broker cannot put it ahead of
    /// them.
    synced_offset: Option<SyncedOffset>,
}

impl Snapshot {
    /// Opens segments until listing the directory finds no new one. A segment that was removed
    /// before then was consumed by batches in the open segments, so replay does not need it.
    pub(super) fn take(path: &Path) -> Result<Self, Error> {
        files::refuse_unfinished(path)?;
        let (synced_offset, mut segments) = (files::read_sync_marker(path)?, BTreeMap::new());
        // One listing can miss both a segment that is being created and the segment that it
        // replaces.
        let mut quiet_listings = 0;
        while quiet_listings < 2 {
            quiet_listings += 1;
            for id in files::list(path, SEGMENT)? {
                if !segments.contains_key(&id) {
                    let file = files::name(path, id, SEGMENT);
                    segments
                        .extend(hold(&file).map_err(failed("open", &file))?.map(|file| (id, file)));
                    quiet_listings = 0;
                }
            }
        }
        Ok(Self { path: path.into(), segments, synced_offset })
    }

    fn with_file<T>(
        &self,
        segment: SegmentId,
        read: impl FnOnce(&File) -> io::Result<T>,
    ) -> Result<T, Error> {
        let file = self.segments.get(&segment).ok_or(ErrorKind::NotFound.into());
        file.and_then(read)
            .map_err(|error| failed("read", &files::name(&self.path, segment, SEGMENT))(error))
    }

    fn refusal(&self) -> Error {
        failed("write", &self.path)(ErrorKind::ReadOnlyFilesystem.into())
    }
}

/// Opens a segment under a shared lock. Returns `None` if the broker removed the segment first.
fn hold(path: &Path) -> io::Result<Option<File>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        opened => opened?,
    };
    file.lock_shared()?;
    Ok(path.try_exists()?.then_some(file))
}

impl Storage for Snapshot {
    fn segments(&self) -> Result<Vec<SegmentId>, Error> {
        Ok(self.segments.keys().copied().collect())
    }

    fn synced_offset(&self) -> Result<Option<SyncedOffset>, Error> {
        Ok(self.synced_offset)
    }

    /// Reads the newest segment backwards, because it may be growing. A batch is then seen only if
    /// all earlier batches are complete, so a write in progress looks like a torn tail and never
    /// like damage.
    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        let is_newest = self.segments.keys().next_back() == Some(&segment);
        let step = if is_newest { BLOCK } else { usize::MAX };
        self.with_file(segment, |file| {
            let length = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
            let mut bytes = vec![0; length as usize];
            for (index, piece) in bytes.chunks_mut(step).enumerate().rev() {
                file.read_exact_at(piece, range.start + (index * step) as u64)?;
            }
            Ok(bytes.into())
        })
    }

    fn size(&self, segment: SegmentId) -> Result<u64, Error> {
        self.with_file(segment, |file| Ok(file.metadata()?.len()))
    }

    fn describe(&self, segment: SegmentId) -> String {
        files::name(&self.path, segment, SEGMENT).display().to_string()
    }

    fn reader(&self) -> Result<SegmentReader, Error> {
        Err(self.refusal())
    }

    fn create(&mut self, _: SegmentId, _: &[&[u8]]) -> Result<(), Error> {
        Err(self.refusal())
    }

    fn append(&mut self, _: &[&[u8]]) -> Result<(), Error> {
        Err(self.refusal())
    }

    fn remove(&mut self, _: SegmentId) -> Result<(), Error> {
        Err(self.refusal())
    }

    fn set_aside(&mut self, _: SegmentId, _: u64, _: &[u8]) -> Result<String, Error> {
        Err(self.refusal())
    }
}
