//! A log with its storage, for use by one thread: during recovery and in the offline tools.

use std::sync::Arc;

use ferrymq_jms::{Formats, MemoryHandle};
use tracing::info;

use super::batch::Batch;
use super::compactor::{Compactor, Headroom};
use super::encoder::Encoder;
use super::ledger::Ledger;
use super::read::Fetched;
use super::read_pool::locate;
use super::record::{QueueId, Record, Seq};
use super::recovery::StoredQueue;
use super::segment::{SegmentHeader, VERSION};
use super::segment_set::SegmentSet;
use super::storage::Storage;
use super::{Error, migration};

/// The settings of a log.
#[derive(Clone)]
pub struct Options {
    /// A segment is sealed once it is this large.
    pub segment_size: u64,
    /// A batch takes no more records once it is this large.
    pub batch_size: usize,
    /// The formats that stored messages may be in.
    pub formats: Formats,
}

impl Options {
    /// Returns the options of a broker with plenty of memory.
    pub fn new(formats: Formats) -> Self {
        Self { segment_size: 32 << 20, batch_size: 4 << 20, formats }
    }
}

/// A log whose every call returns once its writes are durable. A running broker hands it to a
/// [`Journal`](crate::Journal), which overlaps the stages.
pub struct Writer {
    pub(super) options: Options,
    pub(super) encoder: Encoder,
    pub(super) compactor: Compactor,
    pub(super) storage: Box<dyn Storage>,
}

impl Writer {
    /// Creates a writer that continues a recovered journal.
    pub(super) fn resume(
        options: Options,
        ledger: Ledger,
        segments: SegmentSet,
        storage: Box<dyn Storage>,
    ) -> Result<Self, Error> {
        let batch = Batch::new(true, options.batch_size);
        let mut writer = Self::start(options, Encoder { ledger, segments, batch }, storage)?;
        // A crash may have left segments that were about to be removed.
        for segment in writer.storage.segments()? {
            if writer.encoder.segments.get(segment).is_none() {
                writer.storage.remove(segment)?;
            }
        }
        // New segments inherit the flag until the migration is done, so it runs again after a
        // crash.
        if writer.encoder.segments.active.may_share_ids {
            info!("upgrading the journal to format {VERSION}, which reads every stored message");
            migration::separate_shared_ids(&mut writer)?;
            writer.encoder.segments.active.may_share_ids = false;
            writer.compactor.roll(&mut writer.encoder, &*writer.storage, None)?;
            writer.flush()?;
        }
        Ok(writer)
    }

    /// Creates the writer of a scratch log. The log is never recovered, so it stores only messages,
    /// without queue operations or checkpoints.
    pub fn scratch(storage: Box<dyn Storage>, options: Options) -> Result<Self, Error> {
        let segments = SegmentSet::new(Default::default(), SegmentHeader::none());
        let (ledger, batch) = (Ledger::default(), Batch::new(false, options.batch_size));
        Self::start(options, Encoder { ledger, segments, batch }, storage)
    }

    /// Starts a new segment, so that no offset is written twice with the same salt.
    fn start(options: Options, encoder: Encoder, storage: Box<dyn Storage>) -> Result<Self, Error> {
        let compactor = Compactor::new(options.segment_size);
        let mut writer = Self { options, encoder, compactor, storage };
        writer.compactor.roll(&mut writer.encoder, &*writer.storage, Some(Vec::new()))?;
        writer.flush().map(|()| writer)
    }

    /// Returns the epoch of this start, which is higher than that of every earlier start.
    pub fn epoch(&self) -> u64 {
        self.encoder.segments.active.epoch
    }

    /// Returns the lowest queue id that is above every id used so far.
    pub fn next_queue(&self) -> QueueId {
        self.encoder.ledger.next_queue
    }

    /// Returns all queues, in order of id.
    pub fn queues(&self) -> impl Iterator<Item = StoredQueue<'_>> {
        self.encoder.ledger.indexes.iter().map(|(&id, index)| StoredQueue { id, index })
    }

    /// Returns one of the [`Self::queues`].
    pub(super) fn queue(&self, id: QueueId) -> StoredQueue<'_> {
        StoredQueue { id, index: &self.encoder.ledger.indexes[&id] }
    }

    /// Writes one batch.
    pub(super) fn append(&mut self, records: &[Record]) -> Result<(), Error> {
        self.encoder.encode(records);
        self.encoder.seal_batch();
        self.flush()
    }

    /// Reads messages of a queue, and skips those that are no longer live.
    pub fn read(&self, queue: QueueId, seqs: &[Seq]) -> Result<Fetched, Error> {
        let (refs, mut frames) = locate(&self.encoder, queue, seqs);
        frames.read(&*self.storage, usize::MAX)?;
        let uncounted: MemoryHandle = Arc::new(());
        Ok(frames.into_messages(&refs, self.options.formats, None, &uncounted))
    }

    /// Returns whether [`Self::maintain`] has more to do even if nothing is appended.
    pub(super) fn is_checkpointing(&self) -> bool {
        self.compactor.is_busy(&self.encoder)
    }

    /// Does one step of compaction.
    pub(super) fn maintain(&mut self) -> Result<(), Error> {
        self.compactor.step(&mut self.encoder, &*self.storage, Headroom::UNLIMITED)?;
        self.flush()
    }

    /// Closes the log by appending an empty batch, which proves that all earlier batches were
    /// synced.
    pub(super) fn close(mut self) -> Result<(), Error> {
        self.append(&[])
    }

    fn flush(&mut self) -> Result<(), Error> {
        for write in self.encoder.segments.take_pending() {
            self.encoder.batch.recycle(write.carry_out(&mut *self.storage)?);
        }
        Ok(())
    }
}
