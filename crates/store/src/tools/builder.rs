//! Fills a new journal for an import or a repair, using the broker's own writer.

use ferrymq_jms::{Formats, Message, Timestamp};
use ferrymq_system::clock;

use super::{Queue, QueueEntry};
use crate::migration::separate_shared_ids;
use crate::{
    DeliveryCounts, Error, JournalLocation, Options, PendingJournal, QueueOp, Record, Writer,
    recover,
};

/// A batch is written once it has about this many bytes or records.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_RECORDS: usize = 16 << 10;

/// A new journal that is being filled. Dropping it unfinished restores the location's earlier
/// state.
pub(super) struct JournalBuilder {
    writer: Writer,
    records: Vec<Record>,
    bytes: usize,
    /// This field comes last, so that it is dropped after the writer.
    pending: Box<dyn PendingJournal>,
}

impl JournalBuilder {
    /// Begins a new journal. Brokers that start on it will assign message ids with an epoch later
    /// than `epoch`.
    pub(super) fn create(
        location: &dyn JournalLocation,
        epoch: u64,
        formats: Formats,
    ) -> Result<Self, Error> {
        let (pending, storage) = location.begin_new()?;
        let epoch = Timestamp::from_millis(epoch.cast_signed()).unwrap_or(Timestamp::MIN);
        let writer = recover(storage, Options::new(formats), epoch.max(clock::now()))?;
        Ok(Self { writer, records: Vec::new(), bytes: 0, pending })
    }

    pub(super) fn define(&mut self, queue: Queue) -> Result<(), Error> {
        let Queue {
            id,
            definition,
            mark,
            admin_flags,
            creator,
            settings,
            enqueue_times,
            duplicates,
        } = queue;
        let window = duplicates.len();
        let duplicates =
            duplicates.into_iter().map(|seen| QueueOp::AddDuplicateId(id, seen, window));
        let ops = [QueueOp::Define(id, definition.into()), QueueOp::Mark(id, mark)];
        let admin_flags =
            (!admin_flags.are_none()).then_some(QueueOp::SetAdminFlags(id, admin_flags));
        let creator = creator.map(|user| QueueOp::SetCreator(id, user));
        let settings = QueueOp::for_settings(id, settings, enqueue_times.into_iter());
        let ops =
            ops.into_iter().chain(admin_flags).chain(creator).chain(settings).chain(duplicates);
        self.records.extend(ops.map(Record::QueueOp));
        self.write_if_due()
    }

    pub(super) fn add(&mut self, message: Message, places: &[QueueEntry]) -> Result<(), Error> {
        self.bytes += message.encoded().len();
        self.records.push(Record::Message(message));
        for &QueueEntry { queue, number, redeliveries, failures, due } in places {
            let attempts = DeliveryCounts { redeliveries, failures };
            self.records.extend(
                QueueOp::enqueue_with_history(queue, number, attempts, due).map(Record::QueueOp),
            );
        }
        self.write_if_due()
    }

    pub(super) fn finish(mut self) -> Result<(), Error> {
        self.write()?;
        separate_shared_ids(&mut self.writer)?;
        self.writer.close()?;
        self.pending.commit()
    }

    fn write_if_due(&mut self) -> Result<(), Error> {
        let is_due = self.bytes >= BATCH_BYTES || self.records.len() >= BATCH_RECORDS;
        if is_due { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> Result<(), Error> {
        self.writer.append(&self.records)?;
        self.records.clear();
        self.bytes = 0;
        self.writer.maintain()?;
        while self.writer.is_checkpointing() {
            self.writer.maintain()?;
        }
        Ok(())
    }
}
