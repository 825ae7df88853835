//! The journal as files in a directory.

mod bookmark;
mod direct;
mod lock;
mod reserve;
mod unfinished;

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bookmark::Bookmark;
pub(super) use bookmark::read_bookmark;
use bytes::Bytes;
use lock::{DirectoryLock, LOCK_FILE};
use reserve::Reserve;
use rustix::io::Errno;
use tracing::warn;
use unfinished::require_empty;
pub(super) use unfinished::{Unfinished, refuse_unfinished};

use super::Error;
use super::segment::BLOCK;
use super::storage::{SegmentId, Storage, SyncedOffset};
use ferrymq_system::files::create_directory;

pub(super) const SEGMENT: &str = "journal";
/// A file whose content means nothing: a segment being made, or one kept to be written over.
const SPARE: &str = "spare";
const MAX_SPARES: usize = 2;

/// A sync over blocks that a file already has is far cheaper than one that extends the file. So
/// small appends are followed by this many zeros for the next ones, and segments are used again.
const GROWTH: usize = 1 << 20;

/// Segments as files, under a lock on their directory.
pub struct Files {
    path: PathBuf,
    lock: Arc<DirectoryLock>,
    active: Option<Active>,
    spares: Vec<PathBuf>,
    /// Without this, nothing is synced, and nothing outlives the process.
    durable: bool,
    /// With less than this free, the disk is short.
    min_free: u64,
    has_less_free_than: bool,
    reserve: Reserve,
}

struct Active {
    segment: SegmentId,
    path: PathBuf,
    file: File,
    end: u64,
    allocated: u64,
    /// Missing if nothing is synced.
    bookmark: Option<Bookmark>,
}

impl Active {
    fn note_synced(&self) {
        let reach = SyncedOffset { segment: self.segment, end: self.end };
        self.bookmark.iter().for_each(|bookmark| bookmark.set(reach));
    }
}

impl Files {
    /// Opens the directory, making it if need be.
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
        files.sync_names()?;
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

    /// An empty directory inside this one, for segments that are never synced.
    pub fn scratch(&self) -> Result<Self, Error> {
        let path = self.path.join("scratch");
        fs::create_dir_all(&path).map_err(failed("create", &path))?;
        let mut files = Self::lock(&path, self.min_free, false)?;
        files.reserve.fall_back_on(&self.reserve);
        files.wipe()?;
        Ok(files)
    }

    fn lock(path: &Path, min_free: u64, durable: bool) -> Result<Self, Error> {
        let lock = Arc::new(DirectoryLock::acquire(path)?);
        let (reserve, path, active, spares) = (Reserve::new(path), path.into(), None, Vec::new());
        Ok(Self {
            path,
            lock,
            active,
            spares,
            durable,
            min_free,
            has_less_free_than: false,
            reserve,
        })
    }

    fn wipe(&self) -> Result<(), Error> {
        for extension in [SEGMENT, SPARE] {
            for path in self.list(extension)?.into_iter().map(|id| self.file(id, extension)) {
                fs::remove_file(&path).map_err(failed("remove", &path))?;
            }
        }
        Ok(())
    }

    /// Tries a write that found the disk full again, with the space that we can give up.
    /// That is safe where a failed sync would not be: the same bytes go to the same place.
    fn write_at(&mut self, file: &File, pieces: &[&[u8]], offset: u64) -> io::Result<u64> {
        loop {
            let result = direct::write(file, pieces, offset);
            let kind = result.as_ref().err().map(io::Error::kind);
            if !matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) {
                self.refill_reserve();
                return result;
            } else if !self.spares.is_empty() {
                self.remove_spares();
            } else if !self.reserve.give_up(pieces.iter().map(|it| it.len() as u64).sum()) {
                return result;
            }
        }
    }

    fn extend(&mut self, active: &mut Active, pieces: &[&[u8]]) -> io::Result<()> {
        let start = active.end;
        active.end = self.write_at(&active.file, pieces, start)?;
        let is_small = active.end - start < GROWTH as u64 / 8;
        if self.durable
            && start > 0
            && is_small
            && active.end > active.allocated
            && !self.has_less_free_than
        {
            // Only an aid to speed, which a full disk may well refuse.
            let _ = direct::write(&active.file, &[&[0; BLOCK][..]; GROWTH / BLOCK], active.end);
            active.allocated = active.end + GROWTH as u64;
        }
        if self.durable { active.file.sync_data() } else { Ok(()) }
    }

    // One that cannot be removed is found and used at the next start.
    fn remove_spares(&mut self) {
        self.spares.drain(..).for_each(|spare| _ = fs::remove_file(spare));
    }

    /// The journal's reserve comes before that of the scratch log.
    fn refill_reserve(&mut self) {
        if self.durable {
            self.reserve.refill();
        }
    }

    fn file(&self, segment: SegmentId, extension: &str) -> PathBuf {
        name(&self.path, segment, extension)
    }

    fn list(&self, extension: &str) -> Result<Vec<SegmentId>, Error> {
        list(&self.path, extension)
    }

    fn sync_names(&self) -> Result<(), Error> {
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

    fn reach(&self) -> Result<Option<SyncedOffset>, Error> {
        read_bookmark(&self.path)
    }

    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), Error> {
        let bookmark = self.durable.then(|| Bookmark::open(&self.path)).transpose()?;
        let spare = self.spares.pop().unwrap_or_else(|| self.file(segment, SPARE));
        let path = self.file(segment, SEGMENT);
        let create = || {
            let file = open(private().truncate(false), &spare)?;
            direct::bypass_cache(&file);
            let allocated = file.metadata()?.len();
            let mut active = Active { segment, path, file, end: 0, allocated, bookmark };
            self.extend(&mut active, pieces)?;
            fs::rename(&spare, &active.path)?;
            Ok(active)
        };
        let active = create().map_err(failed("write", &spare))?;
        self.sync_names()?;
        self.active.insert(active).note_synced();
        Ok(())
    }

    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), Error> {
        let mut active = self.active.take().expect("a segment is created before any append");
        self.extend(&mut active, pieces).map_err(failed("write", &active.path))?;
        self.active.insert(active).note_synced();
        Ok(())
    }

    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        let path = self.file(segment, SEGMENT);
        let file = open(File::options().read(true), &path);
        file.and_then(|file| direct::read(&file, range)).map_err(failed("read", &path))
    }

    fn size(&self, segment: SegmentId) -> Result<u64, Error> {
        let path = self.file(segment, SEGMENT);
        Ok(fs::metadata(&path).map_err(failed("read", &path))?.len())
    }

    fn remove(&mut self, segment: SegmentId) -> Result<(), Error> {
        let path = self.file(segment, SEGMENT);
        // A backup has a shared lock on each file that it reads, which must then stay as it is.
        // NFS grants an exclusive lock only on a file that is open for writing.
        let file = File::options().write(true).open(&path);
        let lock = file.ok().filter(|file| file.try_lock().is_ok());
        if lock.is_none() || self.spares.len() >= MAX_SPARES || self.has_less_free_than {
            fs::remove_file(&path).map_err(failed("remove", &path))?;
            drop(lock);
            self.refill_reserve();
            return Ok(());
        }
        let spare = self.file(segment, SPARE);
        fs::rename(&path, &spare).map_err(failed("rename", &path))?;
        self.spares.push(spare);
        // Otherwise a crash could show its next content under its old name.
        self.sync_names()
    }

    fn has_room(&mut self, reserve: u64) -> bool {
        self.has_less_free_than = has_less_free_than(&self.path, self.min_free);
        if self.has_less_free_than {
            self.remove_spares();
        }
        if self.durable || !self.has_less_free_than {
            self.reserve.hold(reserve, self.has_less_free_than);
        }
        !self.has_less_free_than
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
        let mut write = || {
            let file = private().truncate(true).open(&path)?;
            self.write_at(&file, &[bytes], 0).and_then(|_| file.sync_data())
        };
        write().map_err(failed("write", &path))?;
        self.sync_names()?;
        Ok(path.display().to_string())
    }

    fn describe(&self, segment: SegmentId) -> String {
        self.file(segment, SEGMENT).display().to_string()
    }
}

/// Makes a file that only its owner can read, since a directory that we did not make may let anyone.
fn private() -> OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}

/// Waits while there are no descriptors to be had, which is no reason to stop the broker.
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
            let _ = self.wipe();
        }
    }
}

pub(super) fn name(directory: &Path, segment: SegmentId, extension: &str) -> PathBuf {
    directory.join(format!("{segment:010}.{extension}"))
}

pub(super) fn list(directory: &Path, extension: &str) -> Result<Vec<SegmentId>, Error> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(directory).map_err(failed("list", directory))? {
        let path = entry.map_err(failed("list", directory))?.path();
        let segment = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
        segments.extend(segment.filter(|segment| path == name(directory, *segment, extension)));
    }
    segments.sort_unstable();
    Ok(segments)
}

/// Whether the disk that has `path` has less than `min_free` bytes free.
pub fn has_less_free_than(path: &Path, min_free: u64) -> bool {
    fs4::available_space(path).is_ok_and(|free| free < min_free)
}

pub(super) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.into(), source }
}
