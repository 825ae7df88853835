//! A replica's copy of the journal, which holds only what the group has committed.
//!
//! The copy is synced only for a snapshot. After a crash, Raft applies the entries since the last
//! snapshot again, which rewrites whatever was lost.

mod contents;
mod files;
mod writer;

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Weak};

use ferrymq_store::SegmentId;
use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::contents::{Contents, Effect};
#[cfg(test)]
pub(crate) use self::files::FileName;
pub(crate) use self::files::{DataDirectory, FileKind, SegmentFiles, pieces};
use self::writer::FileWriter;
use crate::host::Host;
use crate::log::Log;
use crate::manifest::{Digest, Manifest};
use crate::types::Entry;

pub(crate) struct JournalCopy {
    host: Arc<dyn Host>,
    pub(crate) files: Arc<dyn SegmentFiles>,
    log: Log,
    contents: Mutex<Contents>,
    writer: FileWriter,
    /// The last snapshot that is durable.
    snapshot: Mutex<Arc<Manifest>>,
    /// Snapshots that may still be in use, and whose segments are therefore kept.
    older_snapshots: Mutex<Vec<Weak<Manifest>>>,
    /// This is held while a snapshot is taken or installed.
    snapshot_turn: tokio::sync::Mutex<()>,
}

impl JournalCopy {
    /// Returns the copy as of its last snapshot, and the task that writes it, which ends only if a
    /// write fails.
    pub(crate) fn start(
        host: Arc<dyn Host>,
        files: Arc<dyn SegmentFiles>,
        log: Log,
    ) -> (Self, impl Future<Output = io::Result<()>>) {
        let (writer, task) = FileWriter::start(Arc::clone(&host), Arc::clone(&files), log.clone());
        let snapshot = log.metadata().manifest;
        let (contents, snapshot) =
            (Contents::new(Manifest::clone(&snapshot)).into(), snapshot.into());
        let (older_snapshots, snapshot_turn) = Default::default();
        (
            Self { host, files, log, contents, writer, snapshot, older_snapshots, snapshot_turn },
            task,
        )
    }

    /// Returns what the copy holds. The files follow with a delay.
    pub(crate) fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock()
    }

    pub(crate) fn digest(&self, segment: SegmentId) -> Option<Digest> {
        self.contents().manifest.segments.get(&segment).copied()
    }

    /// Returns the last snapshot. Its segments are kept for as long as the result is.
    pub(crate) fn snapshot(&self) -> Arc<Manifest> {
        Arc::clone(&self.snapshot.lock())
    }

    /// Applies a committed entry, and returns whether it took effect.
    pub(crate) fn apply(&self, entry: Entry) -> bool {
        match self.contents().apply(entry) {
            Effect::Rejected => return false,
            Effect::Write(write) => self.writer.write(write),
            Effect::None => {}
        }
        true
    }

    /// Waits until the files have all that has been applied so far.
    pub(crate) async fn flush(&self) -> io::Result<()> {
        self.writer.run(|_| Ok(())).await
    }

    /// Waits until less than `size` has yet to be written to the files.
    pub(crate) async fn wait_for_backlog_below(&self, size: u64) {
        self.writer.wait_for_backlog_below(size).await;
    }

    /// Makes `manifest`, which the copy has reached, the last snapshot, unless there is a later one.
    pub(crate) async fn take_snapshot(&self, manifest: Manifest) -> io::Result<Arc<Manifest>> {
        let _turn = self.snapshot_turn.lock().await;
        if manifest.applied > self.snapshot().applied {
            let (newest, _) = manifest.end();
            self.save_snapshot(manifest).await?;
            self.remove_unused(newest).await?;
        }
        Ok(self.snapshot())
    }

    /// Removes the files that a snapshot in use had kept, and returns whether a new snapshot would
    /// let more be removed.
    pub(crate) async fn needs_snapshot_to_free_space(&self) -> io::Result<bool> {
        let _turn = self.snapshot_turn.lock().await;
        let snapshot = self.snapshot();
        if snapshot.applied.is_none() {
            return Ok(false);
        }
        self.remove_unused(snapshot.end().0).await?;
        let files = Arc::clone(&self.files);
        let ids = self.host.blocking(move || files.list(FileKind::Segment)).await?;
        let manifest = &self.contents().manifest;
        Ok(ids.iter().any(|id| !manifest.segments.contains_key(id)))
    }

    /// Replaces the copy with a snapshot. The segments in which they differ have been downloaded.
    pub(crate) async fn install(
        &self,
        manifest: Manifest,
        downloaded: Vec<SegmentId>,
    ) -> io::Result<()> {
        let _turn = self.snapshot_turn.lock().await;
        let publish = move |files: &Arc<dyn SegmentFiles>| {
            downloaded.into_iter().try_for_each(|id| files.publish((id, FileKind::Download)))?;
            files.retain(FileKind::Download, |_| false)
        };
        self.writer.run(publish).await?;
        *self.contents() = Contents::new(manifest.clone());
        self.save_snapshot(manifest).await?;
        self.remove_unused(SegmentId::MAX).await
    }

    /// Replaces a damaged segment with a download of its first `size` bytes.
    pub(crate) async fn replace(&self, segment: SegmentId, size: u64) -> io::Result<()> {
        let _turn = self.snapshot_turn.lock().await;
        let [old, new] = [FileKind::Segment, FileKind::Download].map(|kind| (segment, kind));
        let replace = |end| {
            move |files: &Arc<dyn SegmentFiles>| {
                for range in pieces(size..end) {
                    files.write(new, range.start, &files.read(old, range)?)?;
                }
                files.sync(new)?;
                files.publish(new)?;
                files.sync_directory()
            }
        };
        // The job is queued under the lock, so that the end is the file's end when the job runs.
        let replaced = {
            let contents = self.contents();
            let end = contents.manifest.segments.get(&segment).map_or(size, |digest| digest.size);
            self.writer.run(replace(end))
        };
        replaced.await
    }

    /// Syncs the segments that have changed since the last snapshot, and then records the new one.
    async fn save_snapshot(&self, manifest: Manifest) -> io::Result<()> {
        self.flush().await?;
        let (previous, manifest) = (self.snapshot(), Arc::new(manifest));
        let is_changed = |(id, digest): &(_, &Digest)| previous.segments.get(*id) != Some(digest);
        let changed: Vec<_> =
            manifest.segments.iter().filter(is_changed).map(|(id, _)| *id).collect();
        let files = Arc::clone(&self.files);
        let sync = move || {
            for id in changed {
                match files.sync((id, FileKind::Segment)) {
                    // A missing segment is damage, which is repaired when it is found.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    synced => synced?,
                }
            }
            files.sync_directory()
        };
        self.host.blocking(sync).await?;
        self.older_snapshots.lock().push(Arc::downgrade(&previous));
        self.log.update(|metadata| metadata.manifest = Arc::clone(&manifest)).await?;
        *self.snapshot.lock() = manifest;
        Ok(())
    }

    /// Removes the files of the segments up to `newest` that no snapshot in use lists. A later
    /// segment has been created since the last snapshot.
    async fn remove_unused(&self, newest: SegmentId) -> io::Result<()> {
        let used: BTreeSet<_> = {
            let mut older = self.older_snapshots.lock();
            older.retain(|snapshot| snapshot.strong_count() > 0);
            let snapshots: Vec<_> =
                older.iter().filter_map(Weak::upgrade).chain([self.snapshot()]).collect();
            snapshots.iter().flat_map(|snapshot| snapshot.segments.keys().copied()).collect()
        };
        let files = Arc::clone(&self.files);
        let remove = move || {
            files.retain(FileKind::Segment, |id| id > newest || used.contains(&id))?;
            files.retain(FileKind::Partial, |id| id > newest)
        };
        self.host.blocking(remove).await
    }
}
