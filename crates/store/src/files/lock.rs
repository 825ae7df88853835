//! The lock that gives one process exclusive use of a data directory.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ferrymq_system::files::open_lock_file;

use super::failed;
use crate::Error;

/// The name of the lock file. Its content means nothing, and it stays when the lock is released.
pub(super) const LOCK_FILE: &str = "lock";

/// Exclusive locks on a directory and on the lock file in it, held until this is dropped.
///
/// NFS passes only locks on regular files to its server, so the file keeps other machines out. The
/// lock on the directory keeps processes on this machine out even if someone deletes the file.
pub(super) struct DirectoryLock {
    directory: File,
    _file: File,
}

impl DirectoryLock {
    /// Takes both locks without waiting.
    pub(super) fn acquire(path: &Path) -> Result<Self, Error> {
        let try_lock = |file: &File, name: &Path| {
            file.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => Error::InUse(path.into()),
                TryLockError::Error(error) => failed("lock", name)(error),
            })
        };
        let directory = File::open(path).map_err(failed("open", path))?;
        try_lock(&directory, path)?;

        let name = path.join(LOCK_FILE);
        let file = open_lock_file(&name).map_err(failed("open", &name))?;
        try_lock(&file, &name)?;
        // A failed import deletes the lock file, and a lock on a deleted file excludes nobody.
        if !has_name(&file, &name).map_err(failed("lock", &name))? {
            return Err(Error::InUse(path.into()));
        }
        Ok(Self { directory, _file: file })
    }

    /// Makes changes to the names in the directory durable.
    pub(super) fn sync_directory(&self) -> io::Result<()> {
        self.directory.sync_all()
    }
}

fn has_name(file: &File, name: &Path) -> io::Result<bool> {
    Ok(file.metadata()?.ino() == fs::metadata(name)?.ino())
}
