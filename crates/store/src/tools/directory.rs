//! A data directory as a location for the offline tools.

use std::fmt;
use std::path::{Path, PathBuf};

use super::snapshot::Snapshot;
use crate::files::PendingDirectory;
use crate::{Error, JournalLocation, NewJournal, Storage};

/// The path of a data directory.
pub struct Directory(pub PathBuf);

impl JournalLocation for Directory {
    fn snapshot(&self) -> Result<Option<Box<dyn Storage>>, Error> {
        Ok(Some(Box::new(Snapshot::take(&self.0)?)))
    }

    fn begin_new(&self) -> Result<NewJournal, Error> {
        let (pending, files) = PendingDirectory::begin(&self.0)?;
        Ok((Box::new(pending), Box::new(files)))
    }

    fn directory(&self) -> Option<&Path> {
        Some(&self.0)
    }
}

impl fmt::Display for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

/// Returns whether the directory `inner` is within `outer`, or would be once it is created.
pub(super) fn is_inside(inner: &dyn JournalLocation, outer: &dyn JournalLocation) -> bool {
    let resolve = |location: &dyn JournalLocation| {
        let path = std::path::absolute(location.directory()?).ok()?;
        path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok())
    };
    resolve(inner).zip(resolve(outer)).is_some_and(|(inner, outer)| inner.starts_with(outer))
}
