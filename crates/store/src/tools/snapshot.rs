//! The segments of a data directory at one moment, whether or not a broker is using it.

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
use crate::storage::{SegmentId, Storage, SyncedOffset};

/// Each segment is held open under a shared lock, which makes the broker unlink its file where it
/// would have written over it. The locks and the space go with the process, however that ends.
pub(super) struct Snapshot {
    path: PathBuf,
    segments: BTreeMap<SegmentId, File>,
    /// Read before the segments, which a running broker only adds to.
    reach: Option<SyncedOffset>,
}

impl Snapshot {
    /// Ends with a listing that has nothing new. A segment that went before then was consumed by
    /// batches in the segments that are held, so replaying those does not ask for it.
    pub(super) fn take(path: &Path) -> Result<Self, Error> {
        files::refuse_unfinished(path)?;
        let (reach, mut segments) = (files::read_bookmark(path)?, BTreeMap::new());
        // A listing can miss both a segment that is being made and the one that it replaces.
        let mut quiet_listings = 0;
        while quiet_listings < 2 {
            quiet_listings += 1;
            for id in files::list(path, SEGMENT)? {
                if !segments.contains_key(&id) {
                    let file = files::name(path, id, SEGMENT);
                    segments.extend(hold(&file).map_err(failed("open", &file))?.map(|it| (id, it)));
                    quiet_listings = 0;
                }
            }
        }
        Ok(Self { path: path.into(), segments, reach })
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

/// `None` if the broker dropped the segment first.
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

    fn reach(&self) -> Result<Option<SyncedOffset>, Error> {
        Ok(self.reach)
    }

    /// The newest segment may be growing. Read backwards, it shows a batch only if those before it
    /// are whole, so one that is being written looks like a torn tail and never like damage.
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

    fn has_room(&mut self, _: u64) -> bool {
        false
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
