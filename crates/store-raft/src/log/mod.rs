//! The Raft log: an index in memory over records that one task writes and syncs in groups.

mod index;
mod record;
mod writer;

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use ferrymq_store::{RecordLog, RecordReader};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot, watch};

pub(crate) use self::index::LogIndex;
pub(crate) use self::record::{Metadata, StoredLog, load};
use self::writer::{Job, LogWriter};
use crate::host::{Host, Sizes, stopped};
use crate::types::{Chunk, ChunkData, Entry, LogId, Types, Vote};

/// A handle to the log. Changes are readable at once, and become durable in the order in which
/// they were made.
#[derive(Clone)]
pub(crate) struct Log {
    shared: Arc<Shared>,
    jobs: mpsc::UnboundedSender<Job>,
}

struct Shared {
    host: Arc<dyn Host>,
    sizes: Sizes,
    metadata: Mutex<Metadata>,
    index: Mutex<LogIndex>,
    reader: RecordReader,
    /// The size of the entries that have yet to be synced.
    unsynced: watch::Sender<u64>,
    is_low_on_space: AtomicBool,
}

impl Log {
    /// Returns the log, and the task that writes it, which ends only if a write fails.
    pub(crate) fn start(
        (records, metadata, index): (RecordLog, Metadata, LogIndex),
        host: Arc<dyn Host>,
        sizes: Sizes,
    ) -> Result<(Self, impl Future<Output = io::Result<()>>), ferrymq_store::Error> {
        let (reader, (jobs, receiver)) = (records.reader()?, mpsc::unbounded_channel());
        let writer = LogWriter::new(records, metadata.clone(), &index);
        let (metadata, index) = (metadata.into(), index.into());
        let (unsynced, is_low_on_space) = Default::default();
        let shared = Shared { host, sizes, metadata, index, reader, unsynced, is_low_on_space };
        let shared = Arc::new(shared);
        Ok((Self { shared: Arc::clone(&shared), jobs }, writer.run(shared, receiver)))
    }

    pub(crate) fn metadata(&self) -> Metadata {
        self.shared.metadata.lock().clone()
    }

    pub(crate) fn index(&self) -> MutexGuard<'_, LogIndex> {
        self.shared.index.lock()
    }

    /// Changes the metadata at once. The future completes when the change is durable.
    pub(crate) fn update<F: FnOnce(&mut Metadata)>(
        &self,
        change: F,
    ) -> impl Future<Output = io::Result<()>> + use<F> {
        let (mut metadata, (sender, done)) = (self.shared.metadata.lock(), oneshot::channel());
        change(&mut metadata);
        let _ = self.jobs.send(Job::Metadata(metadata.clone(), sender));
        async { done.await.map_err(|_| stopped()) }
    }

    /// Waits until the log is not too far behind with its writes.
    pub(crate) async fn wait_for_room(&self) {
        let has_room = |unsynced: &u64| *unsynced < self.shared.sizes.backlog;
        let _ = self.shared.unsynced.subscribe().wait_for(has_room).await;
    }

    /// Says whether the disk is short of space, in which case the log frees its files sooner.
    pub(crate) fn set_low_on_space(&self, is_low: bool) {
        self.shared.is_low_on_space.store(is_low, Ordering::Relaxed);
    }

    /// Returns a chunk's bytes. This may block on the disk.
    pub(crate) fn load(&self, chunk: &Chunk) -> io::Result<Bytes> {
        load(&self.shared.reader, chunk)
    }
}

impl RaftLogReader<Types> for Log {
    /// The chunks of these entries may not be in memory. Raft reads all committed entries at once
    /// to apply them, and the copy of the journal loads each chunk when it writes it.
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        Ok(self.index().range(range).cloned().collect())
    }

    /// Raft calls this for the entries that it sends, so their chunks are loaded.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.index().first_within(start..end, self.shared.sizes.chunk as u64);
        let is_in_memory = |chunk: &Chunk| matches!(chunk.data, ChunkData::InMemory(_));
        if entries.iter().filter_map(Chunk::of).all(is_in_memory) {
            return Ok(entries);
        }
        let log = self.clone();
        let load = move || {
            for chunk in entries.iter_mut().filter_map(Chunk::of_mut) {
                chunk.data = ChunkData::InMemory(log.load(chunk)?);
            }
            Ok(entries)
        };
        self.shared.host.blocking(load).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.shared.metadata.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.shared.metadata.lock().purged;
        let last_log_id = self.index().last_log_id().or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.update(|metadata| metadata.vote = Some(*vote)).await
    }

    async fn append<I>(&mut self, entries: I, on_flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        let size = entries.iter().map(|entry| self.index().push(entry.clone())).sum();
        self.shared.unsynced.send_modify(|unsynced| *unsynced += size);
        self.jobs.send(Job::Append { entries, size, on_flushed }).map_err(|_| stopped())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |last| last.index + 1);
        self.index().truncate(from);
        self.jobs.send(Job::Truncate(from)).map_err(|_| stopped())
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.index().purge(last.index);
        // Until the purge is durable, a restart only finds more entries than it needs.
        drop(self.update(|metadata| metadata.purged = Some(last)));
        Ok(())
    }
}
