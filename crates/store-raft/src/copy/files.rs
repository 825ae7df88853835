//! The files that hold a replica's copy of the journal.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use bytes::Bytes;
use ferrymq_store::{SEGMENT_EXTENSION, SegmentId, list_segment_files, segment_file};

use crate::manifest::Digest;

/// How much of a segment is in memory while it is checked, copied or sent.
const PIECE_SIZE: u64 = 1 << 20;

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileKind {
    /// A segment of the journal. The tools that read a data directory see only these.
    Segment,
    /// A segment that is being created.
    Partial,
    /// A segment that is being fetched from another replica.
    Download,
}

pub(crate) type FileName = (SegmentId, FileKind);

/// A directory of files. Every call blocks, and nothing is durable until it has been synced.
pub(crate) trait SegmentFiles: Send + Sync {
    /// Returns the sorted ids of the files of one kind.
    fn list(&self, kind: FileKind) -> io::Result<Vec<SegmentId>>;

    /// Writes to a file, and creates it if necessary.
    fn write(&self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Reads as much of `range` as the file has.
    fn read(&self, name: FileName, range: Range<u64>) -> io::Result<Bytes>;

    fn sync(&self, name: FileName) -> io::Result<()>;

    /// Makes a file the segment with its id.
    fn publish(&self, name: FileName) -> io::Result<()>;

    fn remove(&self, name: FileName) -> io::Result<()>;

    /// Makes the names of the files durable.
    fn sync_directory(&self) -> io::Result<()>;

    /// Returns a segment's name, for errors and the log.
    fn describe(&self, segment: SegmentId) -> String;
}

impl dyn SegmentFiles {
    /// Returns the digest of up to `size` bytes of a segment.
    pub(crate) fn digest(&self, segment: SegmentId, size: u64) -> io::Result<Digest> {
        let mut digest = Digest::default();
        for range in pieces(0..size) {
            let bytes = self.read((segment, FileKind::Segment), range.clone())?;
            digest.add_bytes(&bytes);
            if digest.size < range.end {
                break;
            }
        }
        Ok(digest)
    }

    /// Removes the files of one kind whose ids are not to be kept.
    pub(crate) fn retain(
        &self,
        kind: FileKind,
        keep: impl Fn(SegmentId) -> bool,
    ) -> io::Result<()> {
        let mut others = self.list(kind)?.into_iter().filter(|id| !keep(*id));
        others.try_for_each(|id| self.remove((id, kind)))
    }
}

/// Splits a range of a segment into the ranges that are read one at a time.
pub(crate) fn pieces(Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (start..end).step_by(PIECE_SIZE as usize).map(move |at| at..end.min(at + PIECE_SIZE))
}

/// The data directory. It is written through the page cache, so a segment that is consumed before
/// the next snapshot need never reach the disk.
pub(crate) struct DataDirectory(pub(crate) PathBuf);

impl DataDirectory {
    /// Does `action` with a file's path, and names the file in any error.
    fn with_path<T>(
        &self,
        (id, kind): FileName,
        action: impl FnOnce(&PathBuf) -> io::Result<T>,
    ) -> io::Result<T> {
        let path = segment_file(&self.0, id, kind.extension());
        let describe = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display()))
        };
        action(&path).map_err(describe)
    }
}

impl FileKind {
    fn extension(self) -> &'static str {
        match self {
            Self::Segment => SEGMENT_EXTENSION,
            Self::Partial => "partial",
            Self::Download => "download",
        }
    }
}

impl SegmentFiles for DataDirectory {
    fn list(&self, kind: FileKind) -> io::Result<Vec<SegmentId>> {
        list_segment_files(&self.0, kind.extension()).map_err(io::Error::other)
    }

    fn write(&self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut options = File::options();
        options.write(true).create(true).truncate(false).mode(0o600);
        self.with_path(name, |path| options.open(path)?.write_all_at(bytes, offset))
    }

    fn read(&self, name: FileName, range: Range<u64>) -> io::Result<Bytes> {
        self.with_path(name, |path| {
            let file = File::open(path)?;
            let length = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
            let mut bytes = vec![0; length as usize];
            file.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
        })
    }

    fn sync(&self, name: FileName) -> io::Result<()> {
        self.with_path(name, |path| File::open(path)?.sync_data())
    }

    fn publish(&self, name @ (id, _): FileName) -> io::Result<()> {
        self.with_path(name, |path| fs::rename(path, segment_file(&self.0, id, SEGMENT_EXTENSION)))
    }

    fn remove(&self, name: FileName) -> io::Result<()> {
        self.with_path(name, |path| fs::remove_file(path))
    }

    fn sync_directory(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    fn describe(&self, segment: SegmentId) -> String {
        segment_file(&self.0, segment, SEGMENT_EXTENSION).display().to_string()
    }
}
