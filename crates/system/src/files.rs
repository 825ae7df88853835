//! Directory changes that survive a power failure, and lock files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Durably creates a directory, and any missing parents, that only the owner can read.
pub fn create_directory(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

/// Opens or creates a file that is only ever locked.
///
/// NFS grants an exclusive lock only on a file that is open for writing. A file that root created
/// may be read-only to this account, and is then opened for reading, which is enough on a local disk.
pub fn open_lock_file(path: &Path) -> io::Result<File> {
    match File::options().write(true).create(true).truncate(false).open(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            File::open(path).or(Err(error))
        }
        opened => opened,
    }
}

/// Resolves `path` to the file that must be replaced to change it, so that a symbolic link stays a
/// link.
pub fn target_of(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| std::path::absolute(path))
}

/// Atomically and durably replaces `target` with `complete`. Both must be in the same directory.
pub fn replace(target: &Path, complete: NamedTempFile) -> io::Result<()> {
    complete.as_file().sync_all()?;
    complete.persist(target)?;
    File::open(target.with_file_name(""))?.sync_all()
}
