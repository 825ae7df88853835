//! Writes the Raft log. All jobs that arrive during one sync share the next.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use ferrymq_store::{Error, RecordLocation, RecordLog, SegmentId, serialize};
use openraft::storage::IOFlushed;
use tokio::sync::{mpsc, oneshot};

use super::record::{Metadata, Record};
use super::{LogIndex, Shared};
use crate::types::{Chunk, Entry, LogId, Types};

/// When disk space is low, segments are this many times smaller, so that they are removed sooner.
const LOW_SPACE_DIVISOR: u64 = 16;

pub(super) enum Job {
    Append { entries: Vec<Entry>, size: u64, on_flushed: IOFlushed<Types> },
    Truncate(u64),
    Metadata(Metadata, oneshot::Sender<()>),
}

pub(super) struct LogWriter {
    records: RecordLog,
    /// The metadata as of the last job that has been written.
    metadata: Metadata,
    /// The highest index in each segment that has entries.
    last_indexes: BTreeMap<SegmentId, u64>,
}

impl LogWriter {
    pub(super) fn new(records: RecordLog, metadata: Metadata, index: &LogIndex) -> Self {
        Self { records, metadata, last_indexes: index.last_in_each_segment() }
    }

    pub(super) async fn run(
        mut self,
        shared: Arc<Shared>,
        mut receiver: mpsc::UnboundedReceiver<Job>,
    ) -> io::Result<()> {
        let mut jobs = Vec::new();
        while receiver.recv_many(&mut jobs, usize::MAX).await > 0 {
            let for_disk = Arc::clone(&shared);
            let write = move || {
                let locations = self.write(&jobs, &for_disk).map_err(io::Error::other)?;
                Ok((self, jobs, locations))
            };
            let locations;
            (self, jobs, locations) = shared.host.blocking(write).await?;
            let mut index = shared.index.lock();
            locations.into_iter().for_each(|(log_id, location)| index.locate(log_id, location));
            index.evict(shared.sizes.cache);
            drop(index);
            for job in jobs.drain(..) {
                match job {
                    Job::Append { size, on_flushed, .. } => {
                        shared.unsynced.send_modify(|unsynced| *unsynced -= size);
                        on_flushed.io_completed(Ok(()));
                    }
                    Job::Metadata(_, done) => _ = done.send(()),
                    Job::Truncate(_) => {}
                }
            }
        }
        Ok(())
    }

    /// Writes the jobs as one batch, and returns where their entries are.
    fn write(
        &mut self,
        jobs: &[Job],
        shared: &Shared,
    ) -> Result<Vec<(LogId, RecordLocation)>, Error> {
        self.roll_if_full(shared)?;
        let mut locations = Vec::new();
        for job in jobs {
            match job {
                Job::Append { entries, .. } => {
                    locations
                        .extend(entries.iter().map(|entry| (entry.log_id, self.add_entry(entry))));
                }
                Job::Truncate(from) => _ = self.add(&Record::Truncate(*from), &Bytes::new()),
                Job::Metadata(metadata, _) => {
                    self.add(&Record::Metadata(Cow::Borrowed(metadata)), &Bytes::new());
                    self.metadata = metadata.clone();
                }
            }
        }
        self.records.sync().map(|()| locations)
    }

    fn add_entry(&mut self, entry: &Entry) -> RecordLocation {
        let location = self.add(&Record::Entry(Cow::Borrowed(entry)), &Chunk::bytes_of(entry));
        let last = self.last_indexes.entry(location.segment()).or_default();
        *last = entry.log_id.index.max(*last);
        location
    }

    fn add(&mut self, record: &Record<'_>, data: &Bytes) -> RecordLocation {
        self.records.add(|buffer| serialize(record, buffer), data)
    }

    /// Starts a new segment if it is time, and then removes those whose entries are all purged.
    fn roll_if_full(&mut self, shared: &Shared) -> Result<(), Error> {
        let is_low = shared.is_low_on_space.load(Ordering::Relaxed);
        let limit = shared.sizes.log_segment / if is_low { LOW_SPACE_DIVISOR } else { 1 };
        if self.records.active_size() < limit {
            return Ok(());
        }
        let purged = self.metadata.purged.map(|purged| purged.index);
        self.last_indexes.retain(|_, last| Some(*last) > purged);
        self.records.set_low_on_space(is_low);
        self.records.roll(&self.metadata.encode(), self.last_indexes.keys().next().copied())
    }
}
