//! Turns the data directory of a stopped replica into that of a single broker.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use ferrymq_store::{Files, REPLICATION_DIRECTORY, RecordReader};

use crate::Error;
use crate::copy::{Contents, DataDirectory, Effect, FileKind, SegmentFiles};
use crate::log::{StoredLog, load};
use crate::manifest::Manifest;

/// The name that the Raft log has while it is being deleted.
const RETIRED: &str = "replication.retired";

/// Writes everything in a replica's Raft log to its copy of the journal, and deletes the log.
///
/// That includes entries which the replica did not know to be committed, because the group may have
/// confirmed them. If the log is or was damaged, the copy stays as it is, and the result says so.
pub fn recover_survivor(directory: &Path) -> Result<Option<String>, Error> {
    let log_directory = directory.join(REPLICATION_DIRECTORY);
    if !log_directory.is_dir() {
        return Err(Error::Refused(format!(
            "{} is not the data directory of a replica",
            directory.display()
        )));
    }
    let _lock = Files::open(directory, 0)?;
    let storage = Files::open(&log_directory, 0)?;
    let StoredLog { metadata, index, replayed } = StoredLog::read(&storage)?;
    let files: Arc<dyn SegmentFiles> = Arc::new(DataDirectory(directory.into()));
    let manifest = metadata.as_ref().map(|metadata| Manifest::clone(&metadata.manifest));
    let manifest = manifest.filter(|manifest| manifest.group.is_some());
    let mut damage = replayed.err().map(|error| error.to_string());
    if manifest.is_none()
        && damage.is_none()
        && !metadata.as_ref().is_some_and(|metadata| metadata.has_own_journal)
    {
        if !metadata.is_some_and(|metadata| metadata.has_leftovers)
            || files.list(FileKind::Segment)?.is_empty()
        {
            let directory = directory.display();
            return Err(Error::Refused(format!(
                "the replica in {directory} has no whole copy of the journal; recover from another"
            )));
        }
        damage = Some("this replica had given up a damaged Raft log".into());
    }
    // A log that ends early could replace a whole segment with its first part.
    if let Some(manifest) = manifest.filter(|_| damage.is_none()) {
        let (reader, mut contents) = (RecordReader::of(&storage)?, Contents::new(manifest));
        let next =
            |contents: &Contents| contents.manifest.applied.map_or(0, |applied| applied.index + 1);
        while let Some(entry) = index.range(next(&contents)..=next(&contents)).next() {
            if let Effect::Write(write) = contents.apply(entry.clone()) {
                write.carry_out(&*files, |chunk| load(&reader, chunk))?;
            }
        }
        contents
            .manifest
            .segments
            .keys()
            .try_for_each(|id| files.sync((*id, FileKind::Segment)))?;
    }
    for kind in [FileKind::Partial, FileKind::Download] {
        files.retain(kind, |_| false)?;
    }
    files.sync_directory()?;
    drop(storage);
    // The rename is atomic, so an interrupted run leaves either a whole replica or a single broker.
    let retired = directory.join(RETIRED);
    if retired.exists() {
        fs::remove_dir_all(&retired)?;
    }
    fs::rename(log_directory, &retired)?;
    files.sync_directory()?;
    fs::remove_dir_all(retired)?;
    Ok(damage)
}
