//! Disk space that is reserved in a file, so that consumers can drain their queues on a full disk.
//!
//! The reserve is released one write at a time, and is refilled as segments are removed. Releasing
//! it all at once would let whatever filled the disk take the space.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use fs4::FileExt;

use crate::storage::{GrantSpace, ReserveLevel};

const NAME: &str = "reserve";

/// A reserve file. Failures are ignored, because some file systems cannot preallocate space.
pub(super) struct Reserve {
    /// This reserve's own file, followed by the files to draw on once it is exhausted.
    paths: Vec<PathBuf>,
    wanted: u64,
    /// The size of this reserve's own file when it was last resized.
    held: u64,
    is_full: bool,
}

impl Reserve {
    pub(super) fn new(directory: &Path) -> Self {
        Self { paths: vec![directory.join(NAME)], wanted: 0, held: 0, is_full: true }
    }

    pub(super) fn level(&self) -> ReserveLevel {
        let missing = if self.is_full { 0 } else { self.wanted.saturating_sub(self.held) };
        ReserveLevel { held: self.wanted - missing, missing }
    }

    pub(super) fn add_fallback(&mut self, other: &Self) {
        self.paths.extend_from_slice(&other.paths);
    }

    /// Reserves at least `bytes` from now on, as far as `grant` allows the file to grow. The very
    /// first reserve needs no grant, so that it is made even on a disk that is short of space. That
    /// does not hold for a reserve that can fall back on another.
    pub(super) fn hold(&mut self, bytes: u64, is_disk_short: bool, grant: GrantSpace<'_>) {
        let is_first = self.wanted == 0 && !self.paths.iter().any(|path| path.exists());
        // The scratch log may have drawn on this reserve.
        self.is_full &= !is_disk_short;
        if !(bytes..4 * bytes).contains(&self.wanted) {
            (self.wanted, self.is_full) = (bytes + bytes / 4, false);
        }
        self.refill(|missing| if is_first { missing } else { grant(missing) });
    }

    /// Grows the reserve toward its size, by as many of the missing bytes as `allowed` returns.
    pub(super) fn refill(&mut self, allowed: impl FnOnce(u64) -> u64) {
        let (path, wanted) = (&self.paths[0], self.wanted);
        let resize = || {
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            let held = file.metadata()?.len();
            let growth = allowed(wanted.saturating_sub(held)).min(fs4::available_space(path)?);
            let size = wanted.min(held + growth);
            if size > held {
                file.allocate(size)?
            } else {
                file.set_len(size)?
            }
            io::Result::Ok(size)
        };
        if !self.is_full && wanted > 0 {
            self.held = resize().unwrap_or(wanted);
            self.is_full = self.held == wanted;
        }
    }

    /// Releases `bytes`, as far as possible. Returns false if the reserve was already exhausted.
    pub(super) fn release(&mut self, bytes: u64) -> bool {
        (self.held, self.is_full) = (self.held.saturating_sub(bytes), false);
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
