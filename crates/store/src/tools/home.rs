//! The two places where a tool may find a journal, or make one.

use std::fmt;
use std::path::{Path, PathBuf};

use super::snapshot::Snapshot;
use crate::files::Unfinished;
use crate::postgres::{self, Database, Import};
use crate::recovery::MISSING;
use crate::storage::Storage;
use crate::{Error, InvalidUrl};

pub enum JournalLocation {
    Directory(PathBuf),
    Database(Database),
    #[cfg(any(test, feature = "testing"))]
    Simulated(crate::SimulatedDisk),
}

/// Keeps brokers off a new journal, and takes it away again unless it is finished.
pub(super) enum Scaffold {
    Directory(Unfinished),
    Database(Import),
    #[cfg(any(test, feature = "testing"))]
    Simulated,
}

impl JournalLocation {
    /// A URL, or else a directory.
    pub fn parse(text: PathBuf) -> Result<Self, InvalidUrl> {
        match text.to_str().filter(|text| text.contains("://")) {
            Some(url) => Database::parse(url).map(Self::Database),
            None => Ok(Self::Directory(text)),
        }
    }

    /// Whether this is a directory within `other`, or would be once it is made.
    pub(super) fn is_inside(&self, other: &Self) -> bool {
        let (Self::Directory(inner), Self::Directory(outer)) = (self, other) else { return false };
        let real = |path: &Path| {
            std::path::absolute(path).ok()?.ancestors().find_map(|it| it.canonicalize().ok())
        };
        real(inner).zip(real(outer)).is_some_and(|(inner, outer)| inner.starts_with(outer))
    }

    /// Its segments at one moment, if it has any. A journal that has lost them all is an error.
    pub(super) fn snapshot(&self) -> Result<Option<Box<dyn Storage>>, Error> {
        let storage: Option<Box<dyn Storage>> = match self {
            Self::Directory(path) => Some(Box::new(Snapshot::take(path)?)),
            Self::Database(database) => postgres::snapshot(database)?,
            #[cfg(any(test, feature = "testing"))]
            Self::Simulated(disk) => Some(Box::new(disk.clone())),
        };
        let Some(storage) = storage else { return Ok(None) };
        if !storage.segments()?.is_empty() {
            return Ok(Some(storage));
        }
        storage.reach()?.map_or(Ok(None), |lost| Err(storage.damage(lost.segment, 0, MISSING)))
    }

    /// Refuses one that is in use, or is not empty.
    pub(super) fn build(&self) -> Result<(Scaffold, Box<dyn Storage>), Error> {
        match self {
            Self::Directory(path) => Unfinished::begin(path)
                .map(|(directory, files)| (Scaffold::Directory(directory), Box::new(files) as _)),
            Self::Database(database) => {
                Import::begin(database).map(|(import, rows)| (Scaffold::Database(import), rows))
            }
            #[cfg(any(test, feature = "testing"))]
            Self::Simulated(disk) => Ok((Scaffold::Simulated, Box::new(disk.clone()))),
        }
    }
}

impl Scaffold {
    pub(super) fn finish(self) -> Result<(), Error> {
        match self {
            Self::Directory(directory) => directory.finish(),
            Self::Database(import) => import.finish(),
            #[cfg(any(test, feature = "testing"))]
            Self::Simulated => Ok(()),
        }
    }
}

impl fmt::Display for JournalLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => path.display().fmt(f),
            Self::Database(database) => database.fmt(f),
            #[cfg(any(test, feature = "testing"))]
            Self::Simulated(_) => f.write_str("a simulated disk"),
        }
    }
}
