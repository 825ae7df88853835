//! Disk space that is reserved in a file, so that consumers can drain their queues on a full disk.
//!
//! The reserve is released one write at a time, and is refilled as segments are removed. Releasing
//! it all at once would let whatever filled the disk take the space.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use fs4::FileExt;

const NAME: &str = "reserve";

/// A reserve file. Failures are ignored, because some file systems cannot preallocate space.
pub(super) struct Reserve {
    /// This reserve's own file, followed by the files to draw on once it is exhausted.
    paths: Vec<PathBuf>,
    wanted: u64,
    is_full: bool,
}

impl Reserve {
    pub(super) fn new(directory: &Path) -> Self {
        Self { paths: vec![directory.join(NAME)], wanted: 0, is_full: true }
    }

    pub(super) fn add_fallback(&mut self, other: &Self) {
        self.paths.extend_from_slice(&other.paths);
    }

    /// Reserves at least `bytes` from now on, as far as that leaves `min_free` bytes free. The very
    /// first reserve is made even on a disk that has less than `min_free`.
    pub(super) fn hold(&mut self, bytes: u64, is_disk_short: bool, min_free: u64) {
        let is_first = self.wanted == 0 && !self.paths[0].exists();
        // The scratch log may have drawn on this reserve.
        self.is_full &= !is_disk_short;
        if !(bytes..4 * bytes).contains(&self.wanted) {
            (self.wanted, self.is_full) = (bytes + bytes / 4, false);
        }
        self.refill(|free| if is_first { free } else { free.saturating_sub(min_free) });
    }

    /// Grows the reserve toward its size, by at most `usable` of the disk's free bytes.
    pub(super) fn refill(&mut self, usable: impl Fn(u64) -> u64) {
        let (path, wanted) = (&self.paths[0], self.wanted);
        let resize = || {
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            let held = file.metadata()?.len();
            let size = wanted.min(held + usable(fs4::available_space(path)?));
            if size > held {
                file.allocate(size)?
            } else {
                file.set_len(size)?
            }
            io::Result::Ok(size == wanted)
        };
        self.is_full = self.is_full || wanted == 0 || resize().unwrap_or(true);
    }

    /// Releases `bytes`, as far as possible. Returns false if the reserve was already exhausted.
    pub(super) fn release(&mut self, bytes: u64) -> bool {
        self.is_full = false;
        let shrink = |path: &PathBuf| {
            let file = File::options().write(true).open(path)?;
            let held = file.metadata()?.len();
            file.set_len(held.saturating_sub(bytes)).map(|()| held > 0)
        };
        self.paths.iter().any(|path| shrink(path).unwrap_or(false))
    }

    pub(super) fn remove(&self) {
        let _ = std::fs::remove_file(&self.paths[0]);
    }
}
