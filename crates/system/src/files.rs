//! Changes to a directory that survive a power cut, and lock files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Makes a directory that only its owner can read, with any that it lies in.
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

/// The file to replace for `path` to show the change, so that a link stays a link.
pub fn target_of(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| std::path::absolute(path))
}

/// Puts a complete file in the place of `target` at one stroke. Both are in one directory.
pub fn replace(target: &Path, complete: NamedTempFile) -> io::Result<()> {
    complete.as_file().sync_all()?;
    complete.persist(target)?;
    File::open(target.with_file_name(""))?.sync_all()
}
