//! Files that an operator may change under a running broker.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const RETRY_AFTER: Duration = Duration::from_secs(3);

/// Tells when any of some files has been written, replaced or removed. It follows links, which is
/// how certbot and Kubernetes replace a file.
pub struct Watched {
    files: Vec<(PathBuf, Option<Version>)>,
    retry_at: Option<Instant>,
}

/// The inode, the size, and the time of the last change in seconds and nanoseconds.
type Version = (u64, u64, i64, i64);

impl Watched {
    /// Call it before reading the files, so that no change is missed.
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let files = paths.into_iter().map(|path| (path, None)).collect();
        let mut watched = Self { files, retry_at: None };
        watched.has_changed();
        watched
    }

    /// Has a change that could not be read told again, as the cause may have been a passing one.
    pub fn retry_soon(&mut self) {
        self.retry_at = Some(Instant::now() + RETRY_AFTER);
    }

    /// Since the last call.
    pub fn has_changed(&mut self) -> bool {
        let is_due = self.retry_at.take_if(|at| *at <= Instant::now()).is_some();
        self.files.iter_mut().fold(is_due, |changed, (path, known)| {
            let file = fs::metadata(path).ok();
            let version = file.map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()));
            changed | (std::mem::replace(known, version) != version)
        })
    }
}
