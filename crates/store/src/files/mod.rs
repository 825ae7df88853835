//! The storage that keeps each segment as a file in a directory.

mod direct;
mod lock;
mod pending;
mod reserve;
mod sync_marker;

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferrymq_system::files::create_directory;
use rustix::io::Errno;
use tracing::warn;

use super::Error;
use super::segment::BLOCK;
use super::storage::{GrantSpace, ReserveLevel, SegmentId, SegmentReader, Storage, SyncedOffset};
use lock::{DirectoryLock, LOCK_FILE};
use pending::require_empty;
pub(super) use pending::{PendingDirectory, refuse_unfinished};
use reserve::Reserve;
use sync_marker::SyncMarker;
pub(super) use sync_marker::read_sync_marker;

/// The extension of a segment's file.
pub const SEGMENT: &str = "journal";
/// The extension of a file whose content is meaningless: a segment that is being created, or a
/// removed segment that is kept for recycling.
const SPARE: &str = "spare";
const MAX_SPARES: usize = 2;

/// How many zero bytes are preallocated after a small append. Syncing blocks that a file already
/// has is far cheaper than extending the file, which is also why segment files are recycled.
const GROWTH: usize = 1 << 20;

/// The space that is left for preallocation and for the file system's own metadata.
const UNRESERVED_WRITES: u64 = 2 * GROWTH as u64;

/// On a full disk, this much more than a write needs is taken from the reserve, for the file
/// system's own metadata.
const METADATA_SLACK: u64 = 64 << 10;

/// A directory of segment files, which is locked against other brokers.
pub struct Files {
    path: PathBuf,
    lock: Arc<DirectoryLock>,
    active: Option<ActiveSegment>,
    spares: Vec<PathBuf>,
    /// False for the scratch log, which is never synced and is deleted when the process stops.
    durable: bool,
    /// Writes that would leave fewer free bytes than this take their space from the reserve.
    min_free: u64,
    is_low_on_space: bool,
    /// See [`Storage::set_granted_space`].
    granted: u64,
    reserve: Reserve,
}

struct ActiveSegment {
    segment: SegmentId,
    path: PathBuf,
    file: File,
    end: u64,
    allocated: u64,
    /// `None` for the scratch log, which is never synced.
    sync_marker: Option<SyncMarker>,
}

impl ActiveSegment {
    fn record_synced(&self) {
        let synced_offset = SyncedOffset { segment: self.segment, end: self.end };
        self.sync_marker.iter().for_each(|sync_marker| sync_marker.set(synced_offset));
    }
}

impl Files {
    /// Opens and locks the directory, and creates it if necessary. While the reserve lasts,
    /// writes leave `min_free` bytes of the disk free.
    pub fn open(path: &Path, min_free: u64) -> Result<Self, Error> {
        create_directory(path).map_err(failed("create", path))?;
        let mut files = Self::lock(path, min_free, true)?;
        refuse_unfinished(path)?;
        files.spares = files.list(SPARE)?.into_iter().map(|id| files.file(id, SPARE)).collect();
        // A broker that was killed may have left writes that only the page cache has.
        if let Some(&newest) = files.segments()?.last() {
            let newest = files.file(newest, SEGMENT);
            File::open(&newest)
                .and_then(|file| file.sync_data())
                .map_err(failed("sync", &newest))?;
        }
        files.sync_directory()?;
        Ok(files)
    }

    fn open_empty(path: &Path) -> Result<Self, Error> {
        create_directory(path).map_err(failed("create", path))?;
        // A directory that is refused must not be left with a new lock file.
        if !path.join(LOCK_FILE).exists() {
            require_empty(path)?;
        }
        let files = Self::lock(path, 0, true)?;
        require_empty(path)?;
        Ok(files)
    }

    /// Opens an empty subdirectory for the scratch log, whose segments are never synced.
    pub fn scratch(&self) -> Result<Self, Error> {
        let path = self.path.join("scratch");
        fs::create_dir_all(&path).map_err(failed("create", &path))?;
        let mut files = Self::lock(&path, self.min_free, false)?;
        files.reserve.add_fallback(&self.reserve);
        files.remove_all()?;
        Ok(files)
    }

    fn lock(path: &Path, min_free: u64, durable: bool) -> Result<Self, Error> {
        let lock = Arc::new(DirectoryLock::acquire(path)?);
        let is_low_on_space = headroom(path, min_free) == 0;
        let (reserve, path, active, spares) = (Reserve::new(path), path.into(), None, Vec::new());
        Ok(Self {
            path,
            lock,
            active,
            spares,
            durable,
            min_free,
            is_low_on_space,
            granted: 0,
            reserve,
        })
    }

    fn remove_all(&self) -> Result<(), Error> {
        for extension in [SEGMENT, SPARE] {
            for path in self.list(extension)?.into_iter().map(|id| self.file(id, extension)) {
                fs::remove_file(&path).map_err(failed("remove", &path))?;
            }
        }
        Ok(())
    }

    /// Writes at `offset`. If the disk is full, this frees spare files or part of the reserve, and
    /// retries. Unlike retrying a failed sync, that is safe: the same bytes go to the same place.
    fn write_at(&mut self, file: &File, pieces: &[&[u8]], offset: u64) -> io::Result<u64> {
        let mut released = 0;
        loop {
            let result = direct::write(file, pieces, offset);
            let kind = result.as_ref().err().map(io::Error::kind);
            if !matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) {
                self.refill_reserve(released);
                return result;
            } else if !self.spares.is_empty() {
                self.remove_spares();
            } else if self.reserve.release(size_of_all(pieces) + METADATA_SLACK) {
                released += size_of_all(pieces) + METADATA_SLACK;
            } else {
                return result;
            }
        }
    }

    fn extend(&mut self, active: &mut ActiveSegment, pieces: &[&[u8]]) -> io::Result<()> {
        let start = active.end;
        let growth = (start + size_of_all(pieces)).saturating_sub(active.allocated.max(start));
        self.make_space_for(growth);
        active.end = self.write_at(&active.file, pieces, start)?;
        let is_small = active.end - start < GROWTH as u64 / 8;
        if self.durable
            && start > 0
            && is_small
            && active.end > active.allocated
            && !self.is_low_on_space
            && self.has_space_for(GROWTH as u64)
        {
            // Preallocation is only an optimization, so a failure on a full disk is ignored.
            let _ = direct::write(&active.file, &[&[0; BLOCK][..]; GROWTH / BLOCK], active.end);
            active.allocated = active.end + GROWTH as u64;
        }
        if self.durable { active.file.sync_data() } else { Ok(()) }
    }

    /// Draws on the reserve if a file could not otherwise grow by `growth` bytes.
    fn make_space_for(&mut self, growth: u64) {
        if growth > 0 && !self.has_space_for(growth) {
            self.reserve.release(growth);
        }
    }

    /// Returns whether a file can grow by `growth` bytes, so that neither that nor the writes that
    /// have been granted space pass `min_free`.
    fn has_space_for(&self, growth: u64) -> bool {
        let needed = UNRESERVED_WRITES / 2 + self.granted + growth;
        self.free_space() >= self.min_free.saturating_add(needed)
    }

    // Deletes the spare files. A file that cannot be deleted is recycled after the next start.
    fn remove_spares(&mut self) {
        self.spares.drain(..).for_each(|spare| _ = fs::remove_file(spare));
    }

    /// Refills the journal's reserve with up to `freed` bytes that this log has just freed. The
    /// scratch log does not compete with the journal for freed space.
    fn refill_reserve(&mut self, freed: u64) {
        if self.durable && freed > 0 {
            self.reserve.refill(|missing| missing.min(freed));
        }
    }

    fn file(&self, segment: SegmentId, extension: &str) -> PathBuf {
        name(&self.path, segment, extension)
    }

    fn list(&self, extension: &str) -> Result<Vec<SegmentId>, Error> {
        list(&self.path, extension)
    }

    fn sync_directory(&self) -> Result<(), Error> {
        if self.durable {
            self.lock.sync_directory().map_err(failed("sync", &self.path))
        } else {
            Ok(())
        }
    }
}

impl Storage for Files {
    fn segments(&self) -> Result<Vec<SegmentId>, Error> {
        self.list(SEGMENT)
    }

    fn synced_offset(&self) -> Result<Option<SyncedOffset>, Error> {
        read_sync_marker(&self.path)
    }

    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), Error> {
        let sync_marker = self.durable.then(|| SyncMarker::open(&self.path)).transpose()?;
        let spare = self.spares.pop().unwrap_or_else(|| self.file(segment, SPARE));
        let path = self.file(segment, SEGMENT);
        let create = || {
            let file = open(owner_only().truncate(false), &spare)?;
            direct::bypass_cache(&file);
            let allocated = file.metadata()?.len();
            let mut active = ActiveSegment { segment, path, file, end: 0, allocated, sync_marker };
            self.extend(&mut active, pieces)?;
            fs::rename(&spare, &active.path)?;
            Ok(active)
        };
        let active = create().map_err(failed("write", &spare))?;
        self.sync_directory()?;
        self.active.insert(active).record_synced();
        Ok(())
    }

    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), Error> {
        let mut active = self.active.take().expect("a segment is created before any append");
        self.extend(&mut active, pieces).map_err(failed("write", &active.path))?;
        self.active.insert(active).record_synced();
        Ok(())
    }

    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        read_segment(&self.path, segment, range)
    }

    fn reader(&self) -> Result<SegmentReader, Error> {
        let directory = self.path.clone();
        Ok(Box::new(move |segment, range| read_segment(&directory, segment, range)))
    }

    fn size(&self, segment: SegmentId) -> Result<u64, Error> {
        let path = self.file(segment, SEGMENT);
        Ok(fs::metadata(&path).map_err(failed("read", &path))?.len())
    }

    fn remove(&mut self, segment: SegmentId) -> Result<(), Error> {
        let path = self.file(segment, SEGMENT);
        // A backup holds a shared lock on each file that it reads, and such a file must not be
        // recycled. NFS grants an exclusive lock only on a file that is open for writing.
        let file = File::options().write(true).open(&path);
        let lock = file.ok().filter(|file| file.try_lock().is_ok());
        if lock.is_none() || self.spares.len() >= MAX_SPARES || self.is_low_on_space {
            let freed = self.size(segment)?;
            fs::remove_file(&path).map_err(failed("remove", &path))?;
            drop(lock);
            self.refill_reserve(freed);
            return Ok(());
        }
        let spare = self.file(segment, SPARE);
        fs::rename(&path, &spare).map_err(failed("rename", &path))?;
        self.spares.push(spare);
        // Without this sync, a crash could leave the file's next content under its old name.
        self.sync_directory()
    }

    fn set_granted_space(&mut self, bytes: u64) {
        self.granted = bytes;
    }

    fn keep_reserve(&mut self, bytes: u64, is_low: bool, grant: GrantSpace<'_>) {
        self.is_low_on_space =
            is_low || (self.is_low_on_space && headroom(&self.path, self.min_free) == 0);
        if self.is_low_on_space {
            self.remove_spares();
        }
        if self.durable || !self.is_low_on_space {
            self.reserve.hold(bytes, self.is_low_on_space, grant);
        }
    }

    fn reserve_level(&self) -> ReserveLevel {
        // The scratch log can fall back on the journal's reserve, so clients need not wait for its own.
        let level = self.reserve.level();
        ReserveLevel { missing: if self.durable { level.missing } else { 0 }, ..level }
    }

    fn free_space(&self) -> u64 {
        fs4::available_space(&self.path).unwrap_or(u64::MAX)
    }

    fn set_aside(
        &mut self,
        segment: SegmentId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<String, Error> {
        let path = self.file(segment, &format!("{offset}.torn"));
        self.make_space_for(bytes.len() as u64);
        let mut write = || {
            let file = owner_only().truncate(true).open(&path)?;
            self.write_at(&file, &[bytes], 0).and_then(|_| file.sync_data())
        };
        write().map_err(failed("write", &path))?;
        self.sync_directory()?;
        Ok(path.display().to_string())
    }

    fn describe(&self, segment: SegmentId) -> String {
        self.file(segment, SEGMENT).display().to_string()
    }
}

/// Returns options that create a file which only its owner can read, because a directory that the
/// broker did not create may be readable by anyone.
fn owner_only() -> OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}

/// Opens a file. If file descriptors have run out, this waits for one instead of stopping the
/// broker.
fn open(options: &OpenOptions, path: &Path) -> io::Result<File> {
    loop {
        match options.open(path) {
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) =>
            {
                warn!(%error, ?path, "the journal is waiting for a file descriptor");
                std::thread::sleep(Duration::from_millis(500));
            }
            opened => return opened,
        }
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.remove_spares();
        if !self.durable {
            self.reserve.remove();
            let _ = self.remove_all();
        }
    }
}

/// Returns the path of a file that is named after a segment.
pub fn name(directory: &Path, segment: SegmentId, extension: &str) -> PathBuf {
    directory.join(format!("{segment:010}.{extension}"))
}

/// Returns the sorted ids of the segments that have a file with `extension` in `directory`.
pub fn list(directory: &Path, extension: &str) -> Result<Vec<SegmentId>, Error> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(directory).map_err(failed("list", directory))? {
        let path = entry.map_err(failed("list", directory))?.path();
        let segment = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
        segments.extend(segment.filter(|segment| path == name(directory, *segment, extension)));
    }
    segments.sort_unstable();
    Ok(segments)
}

/// Returns how many bytes clients may still write to the file system that contains `path`, if
/// `min_free` bytes are to stay free.
pub fn headroom(path: &Path, min_free: u64) -> u64 {
    let kept = min_free.saturating_add(UNRESERVED_WRITES);
    fs4::available_space(path).map_or(u64::MAX, |free| free.saturating_sub(kept))
}

fn read_segment(directory: &Path, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
    let path = name(directory, segment, SEGMENT);
    let file = open(File::options().read(true), &path);
    file.and_then(|file| direct::read(&file, range)).map_err(failed("read", &path))
}

fn size_of_all(pieces: &[&[u8]]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

pub(super) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.into(), source }
}
