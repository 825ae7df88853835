//! Keeps brokers off a directory until a tool has filled it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::lock::{DirectoryLock, LOCK_FILE};
use super::{Files, failed};
use crate::{Error, PendingJournal, USERS_FILE};

/// The file that marks such a directory.
const UNFINISHED: &str = "unfinished";

/// A directory that a tool is filling. Dropped before it is finished, it is as it was found.
pub(crate) struct Unfinished {
    path: PathBuf,
    /// Held until the work is finished or undone, which may be after the [`Files`] are dropped.
    lock: Option<Arc<DirectoryLock>>,
    was_there: bool,
    is_finished: bool,
}

impl Unfinished {
    /// Takes a directory that is new or empty.
    pub(crate) fn begin(path: &Path) -> Result<(Self, Files), Error> {
        let was_there = path.exists();
        let files = Files::open_empty(path)?;
        let lock = Some(Arc::clone(&files.lock));
        let unfinished = Self { path: path.into(), lock, was_there, is_finished: false };
        File::create(path.join(UNFINISHED)).map_err(failed("write", path))?;
        files.sync_names()?;
        Ok((unfinished, files))
    }

    /// The marker goes last, so whatever cannot be removed is still refused.
    fn undo(&mut self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if path.is_file() && !path.ends_with(UNFINISHED) && !is_bystander(&path) {
                fs::remove_file(path)?;
            }
        }
        File::open(&self.path)?.sync_all()?;
        fs::remove_file(self.path.join(UNFINISHED))?;
        fs::remove_file(self.path.join(LOCK_FILE))?;
        // NFS keeps a deleted file in its directory, under another name, until it is closed.
        self.lock = None;
        if self.was_there { Ok(()) } else { fs::remove_dir(&self.path) }
    }
}

impl PendingJournal for Unfinished {
    fn commit(mut self: Box<Self>) -> Result<(), Error> {
        fs::remove_file(self.path.join(UNFINISHED))
            .and_then(|()| File::open(&self.path)?.sync_all())
            .map_err(failed("write", &self.path))?;
        self.is_finished = true;
        Ok(())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = self.undo();
        }
    }
}

/// Whether a directory may have this entry and still count as empty: the users, a lock file, or
/// what the root of a new file system has.
fn is_bystander(path: &Path) -> bool {
    let names = [USERS_FILE, &format!("{USERS_FILE}.lock"), LOCK_FILE, "lost+found"];
    names.iter().any(|name| path.ends_with(name))
}

/// Refuses a directory in which a new journal would mix with other files.
pub(super) fn require_empty(directory: &Path) -> Result<(), Error> {
    refuse_unfinished(directory)?;
    let mut entries = fs::read_dir(directory).map_err(failed("list", directory))?;
    let is_empty = entries.all(|entry| entry.is_ok_and(|entry| is_bystander(&entry.path())));
    if is_empty { Ok(()) } else { Err(Error::NotEmpty(directory.into())) }
}

pub(crate) fn refuse_unfinished(directory: &Path) -> Result<(), Error> {
    if directory.join(UNFINISHED).exists() {
        Err(Error::Unfinished(directory.into()))
    } else {
        Ok(())
    }
}
