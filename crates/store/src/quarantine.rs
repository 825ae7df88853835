//! The directory in which the raw bytes of damaged messages are set aside.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrymq_system::DiskSpace;
use ferrymq_system::files::create_directory;

use super::ledger::Location;
use super::read::DamagedMessage;
use super::record::Seq;
use super::segment::BLOCK;

/// The name of the directory in the data directory.
const DIRECTORY: &str = "damaged";

/// Keeps and counts damaged messages, until an operator deletes their files.
pub struct Quarantine {
    directory: PathBuf,
    space: Arc<DiskSpace>,
    files: AtomicUsize,
    /// How many damaged messages could not be saved since the broker started.
    unsaved: AtomicUsize,
}

/// What became of a damaged message.
pub struct SetAside {
    /// The message's sequence number in its queue.
    pub seq: Seq,
    /// The file that has the message's raw bytes, or why it could not be written.
    pub file: io::Result<PathBuf>,
}

impl Quarantine {
    /// Opens the quarantine of a data directory, whose disk is `space`.
    pub fn open(data_directory: &Path, space: Arc<DiskSpace>) -> Arc<Self> {
        let directory = data_directory.join(DIRECTORY);
        let files = count_files(&directory).into();
        Arc::new(Self { directory, space, files, unsaved: AtomicUsize::new(0) })
    }

    /// Returns the directory that has the files.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Returns the number of damaged messages that an operator has yet to deal with.
    pub fn count(&self) -> usize {
        self.files.load(Ordering::Relaxed) + self.unsaved.load(Ordering::Relaxed)
    }

    /// Counts the files again, if there were any.
    pub(super) fn recount(&self) {
        if self.files.load(Ordering::Relaxed) > 0 {
            self.files.store(count_files(&self.directory), Ordering::Relaxed);
        }
    }

    /// Saves a message from the log with the number `log`, and returns once the file is durable.
    pub(super) fn add(&self, log: usize, damaged: DamagedMessage) -> SetAside {
        let Location { segment, offset, .. } = damaged.location;
        let name = format!("{}-{segment:010}-{offset}", ["journal", "scratch"][log]);
        let path = self.directory.join(name);
        let file = self.save(&path, &damaged.raw_bytes).map(|()| path);
        self.files.store(count_files(&self.directory), Ordering::Relaxed);
        self.unsaved.fetch_add(file.is_err().into(), Ordering::Relaxed);
        SetAside { seq: damaged.seq, file }
    }

    fn save(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let size = bytes.len() + 2 * BLOCK;
        let _permit =
            self.space.budget().try_acquire(size..=size, 0).ok_or(ErrorKind::StorageFull)?;
        create_directory(&self.directory)?;
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        self.space.measure(0);
        File::open(&self.directory)?.sync_all()
    }
}

fn count_files(directory: &Path) -> usize {
    fs::read_dir(directory).map_or(0, Iterator::count)
}
