//! Space that is held for when the disk is full, so that consumers can still drain their queues.
//!
//! It is given up a write at a time and taken back as segments go, because whatever filled the disk
//! would take any space that we left free.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use fs4::FileExt;

const NAME: &str = "reserve";

/// Covers what a file system needs beside the data.
const SLACK: u64 = 64 << 10;

/// A file system that cannot set space aside has to do without, so no failure here is an error.
pub(super) struct Reserve {
    /// Our own file, then any that we may draw on once that is spent.
    paths: Vec<PathBuf>,
    wanted: u64,
    is_whole: bool,
}

impl Reserve {
    pub(super) fn new(directory: &Path) -> Self {
        Self { paths: vec![directory.join(NAME)], wanted: 0, is_whole: true }
    }

    pub(super) fn fall_back_on(&mut self, other: &Self) {
        self.paths.extend_from_slice(&other.paths);
    }

    /// Holds at least `bytes` from now on, as far as there is space.
    pub(super) fn hold(&mut self, bytes: u64, is_disk_short: bool) {
        // Another may have drawn on it.
        self.is_whole &= !is_disk_short;
        if !(bytes..4 * bytes).contains(&self.wanted) {
            (self.wanted, self.is_whole) = (bytes + bytes / 4, false);
        }
        self.refill();
    }

    pub(super) fn refill(&mut self) {
        let (path, wanted) = (&self.paths[0], self.wanted);
        let resize = || {
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            let held = file.metadata()?.len();
            let size = wanted.min(held + fs4::available_space(path)?);
            if size > held {
                file.allocate(size)?
            } else {
                file.set_len(size)?
            }
            io::Result::Ok(size == wanted)
        };
        self.is_whole = self.is_whole || wanted == 0 || resize().unwrap_or(true);
    }

    /// Frees enough for a write of `bytes`, if it can. False if there was nothing left.
    pub(super) fn give_up(&mut self, bytes: u64) -> bool {
        self.is_whole = false;
        let shrink = |path: &PathBuf| {
            let file = File::options().write(true).open(path)?;
            let held = file.metadata()?.len();
            file.set_len(held.saturating_sub(bytes + SLACK)).map(|()| held > 0)
        };
        self.paths.iter().any(|path| shrink(path).unwrap_or(false))
    }

    pub(super) fn remove(&self) {
        let _ = std::fs::remove_file(&self.paths[0]);
    }
}
