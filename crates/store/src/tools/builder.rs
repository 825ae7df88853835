//! Fills a new journal, through the broker's own writer.

use ferrymq_jms::Formats;
use ferrymq_jms::{Message, Timestamp};

use super::{Place, Queue};
use crate::migration::separate_shared_ids;
use crate::{DeliveryCounts, Error, Options, QueueOp, Record, Writer, recover};
use crate::{JournalLocation, PendingJournal};
use ferrymq_system::clock;

/// A batch is written at about this many bytes, or records.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_RECORDS: usize = 16 << 10;

/// Unless it is finished, its home is left as it was found.
pub(super) struct Builder {
    writer: Writer,
    records: Vec<Record>,
    bytes: usize,
    /// Dropped after the writer.
    scaffold: Box<dyn PendingJournal>,
}

impl Builder {
    /// Brokers that start on it will give out ids of later epochs than `epoch`.
    pub(super) fn create(
        home: &dyn JournalLocation,
        epoch: u64,
        formats: Formats,
    ) -> Result<Self, Error> {
        let (scaffold, storage) = home.begin_new()?;
        let epoch = Timestamp::from_millis(epoch.cast_signed()).unwrap_or(Timestamp::MIN);
        let writer = recover(storage, Options::new(formats), epoch.max(clock::now()))?;
        Ok(Self { writer, records: Vec::new(), bytes: 0, scaffold })
    }

    pub(super) fn define(&mut self, queue: Queue) -> Result<(), Error> {
        let Queue { id, definition, mark, orders, duplicates } = queue;
        let window = duplicates.len();
        let duplicates = duplicates.into_iter().map(|seen| QueueOp::Remember(id, seen, window));
        let notes = [QueueOp::Define(id, definition.into()), QueueOp::Mark(id, mark)];
        let orders = (!orders.are_none()).then_some(QueueOp::Order(id, orders));
        self.records.extend(notes.into_iter().chain(orders).chain(duplicates).map(Record::QueueOp));
        self.write_if_due()
    }

    pub(super) fn add(&mut self, message: Message, places: &[Place]) -> Result<(), Error> {
        self.bytes += message.encoded().len();
        self.records.push(Record::Message(message));
        for &Place { queue, number, redeliveries, failures, due } in places {
            let attempts = DeliveryCounts { redeliveries, failures };
            self.records
                .extend(QueueOp::restating(queue, number, attempts, due).map(Record::QueueOp));
        }
        self.write_if_due()
    }

    pub(super) fn finish(mut self) -> Result<(), Error> {
        self.write()?;
        separate_shared_ids(&mut self.writer)?;
        self.writer.close()?;
        self.scaffold.commit()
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
        while self.writer.is_busy() {
            self.writer.maintain()?;
        }
        Ok(())
    }
}
