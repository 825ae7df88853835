//! Detects changes to files that an operator may edit while the broker runs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const RETRY_AFTER: Duration = Duration::from_secs(3);

/// Polls a set of files to see whether any was written, replaced or removed. It follows symbolic
/// links, which is how certbot and Kubernetes replace a file.
pub struct FileWatcher {
    files: Vec<(PathBuf, Option<Version>)>,
    retry_at: Option<Instant>,
}

/// The inode, the size, and the time of the last change in seconds and nanoseconds.
type Version = (u64, u64, i64, i64);

impl FileWatcher {
    /// Starts to watch `paths`. Call this before reading the files, so that no change is missed.
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let files = paths.into_iter().map(|path| (path, None)).collect();
        let mut watcher = Self { files, retry_at: None };
        watcher.has_changed();
        watcher
    }

    /// Reports a change again in a few seconds. Call this when a changed file could not be read,
    /// since the cause may be temporary.
    pub fn retry_soon(&mut self) {
        self.retry_at = Some(Instant::now() + RETRY_AFTER);
    }

    /// Returns whether any file has changed since the last call.
    pub fn has_changed(&mut self) -> bool {
        let is_due = self.retry_at.take_if(|at| *at <= Instant::now()).is_some();
        self.files.iter_mut().fold(is_due, |changed, (path, known)| {
            let file = fs::metadata(path).ok();
            let version =
                file.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
            changed | (std::mem::replace(known, version) != version)
        })
    }
}
