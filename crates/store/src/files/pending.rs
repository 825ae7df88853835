//! Keeps brokers out of a directory until an import or a repair has filled it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::lock::{DirectoryLock, LOCK_FILE};
use super::{Files, failed};
use crate::{Error, PendingJournal, USERS_FILE};

/// The name of the marker file that such a directory contains.
const UNFINISHED: &str = "unfinished";

/// A directory that a tool is filling. Dropping this without a commit restores the directory to its
/// earlier state.
pub(crate) struct PendingDirectory {
    path: PathBuf,
    /// Held until the commit or the rollback, which may come after the [`Files`] are dropped.
    lock: Option<Arc<DirectoryLock>>,
    existed: bool,
    is_finished: bool,
}

impl PendingDirectory {
    /// Locks and marks a directory, which must be new or empty.
    pub(crate) fn begin(path: &Path) -> Result<(Self, Files), Error> {
        let existed = path.exists();
        let files = Files::open_empty(path)?;
        let lock = Some(Arc::clone(&files.lock));
        let unfinished = Self { path: path.into(), lock, existed, is_finished: false };
        File::create(path.join(UNFINISHED)).map_err(failed("write", path))?;
        files.sync_directory()?;
        Ok((unfinished, files))
    }

    /// Removes what the tool wrote. The marker is removed last, so that brokers still refuse the
    /// directory if a file cannot be removed.
    fn undo(&mut self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if path.is_file() && !path.ends_with(UNFINISHED) && !is_ignorable(&path) {
                fs::remove_file(path)?;
            }
        }
        File::open(&self.path)?.sync_all()?;
        fs::remove_file(self.path.join(UNFINISHED))?;
        fs::remove_file(self.path.join(LOCK_FILE))?;
        // NFS keeps a deleted file in its directory, under another name, until it is closed.
        self.lock = None;
        if self.existed { Ok(()) } else { fs::remove_dir(&self.path) }
    }
}

impl PendingJournal for PendingDirectory {
    fn commit(mut self: Box<Self>) -> Result<(), Error> {
        fs::remove_file(self.path.join(UNFINISHED))
            .and_then(|()| File::open(&self.path)?.sync_all())
            .map_err(failed("write", &self.path))?;
        self.is_finished = true;
        Ok(())
    }
}

impl Drop for PendingDirectory {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = self.undo();
        }
    }
}

/// Returns whether a directory with this entry still counts as empty. That is true of the users
/// file, the lock files, and the `lost+found` of a new file system.
fn is_ignorable(path: &Path) -> bool {
    let names = [USERS_FILE, &format!("{USERS_FILE}.lock"), LOCK_FILE, "lost+found"];
    names.iter().any(|name| path.ends_with(name))
}

/// Refuses a directory in which a new journal would mix with other files.
pub(super) fn require_empty(directory: &Path) -> Result<(), Error> {
    refuse_unfinished(directory)?;
    let mut entries = fs::read_dir(directory).map_err(failed("list", directory))?;
    let is_empty = entries.all(|entry| entry.is_ok_and(|entry| is_ignorable(&entry.path())));
    if is_empty { Ok(()) } else { Err(Error::NotEmpty(directory.into())) }
}

pub(crate) fn refuse_unfinished(directory: &Path) -> Result<(), Error> {
    if directory.join(UNFINISHED).exists() {
        Err(Error::Unfinished(directory.into()))
    } else {
        Ok(())
    }
}
