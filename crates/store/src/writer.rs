//! Appends batches, and keeps the journal no larger than it needs to be.

use ferrymq_jms::Formats;
use std::ops::Range;

use tracing::info;

use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::journal::Fetched;
use super::ledger::{Item, Ledger};
use super::record::{MessageSummary, QueueId, Record, Seq};
use super::recovery::StoredQueue;
use super::segment::{BLOCK, Content, Header, Salt, VERSION};
use super::shelf::{Segment, SegmentSet};
use super::statement::CheckpointRecord;
use super::storage::{SegmentId, Storage};
use super::{Error, message, migration};

/// A checkpoint is written only for a gain of this many times its own size.
const CHECKPOINT_PAYBACK: u64 = 4;

/// On a disk that is short of space, segments are this many times smaller, so they go sooner.
const SHRINK_WHEN_SHORT: u64 = 64;

const ROWS_PER_STATEMENT: usize = 4096;

/// What a writer needs to be told.
#[derive(Clone)]
pub struct Options {
    /// A segment is sealed once it is this large.
    pub segment_size: u64,
    /// The formats that stored messages may be in.
    pub formats: Formats,
}

impl Options {
    /// Returns the options that a broker uses.
    pub fn new(formats: Formats) -> Self {
        Self { segment_size: 32 << 20, formats }
    }
}

/// The only one who touches the storage.
pub struct Writer {
    options: Options,
    ledger: Ledger,
    shelf: SegmentSet,
    active: Header,
    /// The size of all other segments.
    sealed_bytes: u64,
    /// Of those, the ones that replay would read.
    tail_bytes: u64,
    checkpoint: Option<Checkpoint>,
    batch: Batch,
}

impl Writer {
    /// Goes on after `last`, in a new segment, so that no offset is written twice under one salt.
    pub(super) fn resume(
        options: Options,
        ledger: Ledger,
        shelf: SegmentSet,
        last: Header,
    ) -> Result<Self, Error> {
        let mut writer = Self::new(options, ledger, shelf, last, Batch::recoverable());
        writer.roll(Some(Vec::new()))?;
        // These are left by a crash just before they would have been removed.
        for segment in writer.shelf.storage.segments()? {
            if !writer.shelf.segments.contains_key(&segment) {
                writer.shelf.storage.remove(segment)?;
            }
        }
        // New segments inherit the flag until this is done, so a crash makes it run again.
        if writer.active.may_share_ids {
            info!("upgrading the journal to format {VERSION}, which reads every stored message");
            migration::separate_shared_ids(&mut writer)?;
            writer.active.may_share_ids = false;
            writer.roll(None)?;
        }
        Ok(writer)
    }

    /// A writer for messages that need not outlive it, which therefore records nothing about them.
    pub fn scratch(storage: Box<dyn Storage>, options: Options) -> Result<Self, Error> {
        let shelf = SegmentSet { storage, segments: Default::default() };
        let mut writer =
            Self::new(options, Ledger::default(), shelf, Header::none(), Batch::scratch());
        writer.roll(Some(Vec::new()))?;
        Ok(writer)
    }

    fn new(
        options: Options,
        ledger: Ledger,
        shelf: SegmentSet,
        active: Header,
        batch: Batch,
    ) -> Self {
        Self {
            options,
            ledger,
            shelf,
            active,
            sealed_bytes: 0,
            tail_bytes: 0,
            checkpoint: None,
            batch,
        }
    }

    /// Above that of every earlier start.
    pub fn epoch(&self) -> u64 {
        self.active.epoch
    }

    pub fn next_queue(&self) -> QueueId {
        self.ledger.next_queue
    }

    pub fn queues(&self) -> impl Iterator<Item = StoredQueue<'_>> {
        self.ledger.accounts.iter().map(|(&id, account)| StoredQueue { id, account })
    }

    /// Returns one of the [`Self::queues`].
    pub(super) fn queue(&self, id: QueueId) -> StoredQueue<'_> {
        StoredQueue { id, account: &self.ledger.accounts[&id] }
    }

    /// The size of all segments.
    pub(super) fn size(&self) -> u64 {
        self.sealed_bytes + self.end()
    }

    /// Writes one batch, and returns once it is durable.
    pub(super) fn append(&mut self, records: &[Record]) -> Result<(), Error> {
        self.batch.begin(&self.active, self.end());
        for record in records {
            match record {
                Record::Message(message) => {
                    let summary = MessageSummary::of(message, &message.keys());
                    let preamble =
                        |buffer: &mut _| message::write_preamble(message, &summary, buffer);
                    let location = self.batch.add(Content::Message, preamble, message.encoded());
                    self.ledger.last_message = Item { location, summary };
                }
                Record::Transfer { from, seqs, to, first } => {
                    self.transfer(*from, seqs, *to, *first)
                }
                Record::QueueOp(note) => {
                    self.batch.note(note);
                    self.ledger.apply(note);
                }
            }
        }
        self.flush()
    }

    /// Those of a queue's messages that are still live.
    pub(super) fn read(&self, queue: QueueId, seqs: &[Seq]) -> Result<Fetched, Error> {
        let live =
            seqs.iter().filter_map(|&seq| Some((self.ledger.get(queue, seq)?.location, seq)));
        let mut messages = Vec::with_capacity(seqs.len());
        self.shelf.read(live.collect(), |at, &seq, payload| {
            let damage =
                || self.shelf.storage.damage(at.segment, at.offset, "a message cannot be read");
            let (incoming, metadata) =
                message::decode(payload, self.options.formats).ok_or_else(damage)?;
            messages.push((seq, incoming, metadata));
            Ok(())
        })?;
        Ok(messages)
    }

    /// Whether [`Self::maintain`] has more to do, even if nothing is appended.
    pub(super) fn is_busy(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// Does a bounded part of the upkeep: moves on from a full segment, writes a slice of a
    /// checkpoint, and gives back the space of consumed segments.
    pub(super) fn maintain(&mut self) -> Result<(), Error> {
        let worthwhile = CHECKPOINT_PAYBACK * self.ledger.checkpoint_size();
        let mut unit = self.options.segment_size;
        // Enough to go on recording acknowledgements until a checkpoint frees some space.
        let reserve = worthwhile + if self.sealed_bytes < unit { unit / 16 } else { unit / 2 };
        if !self.shelf.storage.has_room(reserve) {
            unit = (unit / SHRINK_WHEN_SHORT).max(worthwhile).min(unit);
        }
        // The next header must repeat a new users marker.
        let is_full = self.end() >= unit || self.ledger.has_users() != self.active.has_users;
        if let Some(checkpoint) = &mut self.checkpoint {
            self.batch.begin(&self.active, self.shelf.segments[&self.active.id].size);
            checkpoint.advance(&mut self.ledger, &self.shelf, &mut self.batch)?;
            let is_complete = checkpoint.is_complete();
            self.flush()?;
            if is_full || is_complete {
                self.roll(None)?;
            }
            if is_complete {
                // What was consumed meanwhile may call for another, and no batch may come to say so.
                return self.maintain();
            }
        } else if is_full && self.tail_bytes + self.end() >= worthwhile {
            self.roll(Some(self.victims(unit)))?;
        } else if let Some(victims) = self.victims_worth(worthwhile.max(2 * unit), unit) {
            self.roll(Some(victims))?;
        } else if is_full {
            self.roll(None)?;
        }
        if self.ledger.take_emptied() { self.drop_consumed() } else { Ok(()) }
    }

    /// Frees the memory that only more work would need.
    pub(super) fn rest(&mut self) {
        self.batch.shrink();
        ferrymq_system::allocator::release_free_memory();
    }

    /// Adds an empty batch, which vouches for all before it.
    pub(super) fn close(mut self) -> Result<(), Error> {
        self.append(&[])
    }

    /// Says where the messages lie, since a replay may not know their transaction.
    fn transfer(&mut self, from: QueueId, seqs: &Range<Seq>, to: QueueId, first: Seq) {
        for start in seqs.clone().step_by(ROWS_PER_STATEMENT) {
            let part = (start..seqs.end).take(ROWS_PER_STATEMENT);
            let item = |seq| self.ledger.get(from, seq).expect("it is live until its commit");
            let items: Vec<_> = part.map(|seq| (first + seq - seqs.start, item(seq))).collect();
            self.batch.state(&CheckpointRecord::committed(to, &items));
            self.ledger.put(to, items.into_iter());
        }
    }

    fn end(&self) -> u64 {
        self.shelf.segments.get(&self.active.id).map_or(0, |segment| segment.size)
    }

    fn victims_worth(&self, gain: u64, unit: u64) -> Option<Vec<SegmentId>> {
        let garbage = self.sealed_bytes.saturating_sub(self.ledger.live_bytes());
        let victims = (garbage >= gain).then(|| self.victims(unit))?;
        (victims.iter().map(|id| self.shelf.segments[id].size).sum::<u64>() >= gain)
            .then_some(victims)
    }

    /// The segments that a checkpoint would be rid of, in order: the consumed ones and, while the
    /// journal is more than twice its live data, the emptiest of those that stragglers pin.
    fn victims(&self, unit: u64) -> Vec<SegmentId> {
        let live = |segment: &SegmentId| self.ledger.live_bytes_in(*segment);
        let sealed = self.shelf.segments.range(..self.active.id);
        let mut victims: Vec<_> =
            sealed.filter(|(id, it)| live(id) < it.size / 2).map(|(id, _)| *id).collect();
        victims.sort_by_key(live);
        let (mut kept, tolerated) = (self.sealed_bytes, 2 * self.ledger.live_bytes() + unit);
        // No victim goes until all are copied.
        let mut room = self.shelf.storage.free_space() / 2;
        victims.retain(|id| {
            let is_chosen = live(id) == 0 || (kept > tolerated && live(id) <= room);
            if is_chosen {
                (kept, room) = (kept - self.shelf.segments[id].size, room - live(id));
            }
            is_chosen
        });
        victims.sort_unstable();
        victims
    }

    /// Seals the active segment and starts the next, with a checkpoint if given its victims. A
    /// checkpoint counts from the first header that is written after its last slice.
    fn roll(&mut self, checkpoint: Option<Vec<SegmentId>>) -> Result<(), Error> {
        let (id, salt, previous_end) = (self.active.id + 1, Salt::random(), self.end());
        let has_users = self.ledger.has_users();
        self.active = Header { id, salt, previous_end, has_users, ..self.active };
        self.batch.begin(&self.active, BLOCK as u64);
        if let Some(victims) = checkpoint {
            let begun = Checkpoint::begin(
                &self.ledger,
                victims,
                self.options.segment_size,
                &mut self.batch,
            );
            self.checkpoint.insert(begun).advance(
                &mut self.ledger,
                &self.shelf,
                &mut self.batch,
            )?;
        }
        if let Some(complete) = self.checkpoint.take_if(|checkpoint| checkpoint.is_complete()) {
            self.active.replay_from = complete.start;
        }
        let header = self.active.encode();
        let size = self
            .batch
            .finish(|pieces| self.shelf.storage.create(id, &[&[&header[..]], pieces].concat()))?;
        self.shelf.segments.insert(id, Segment { salt, size: BLOCK as u64 + size });
        self.drop_consumed()
    }

    /// A segment that replay would read stays, or the acknowledgements in it would be forgotten.
    fn drop_consumed(&mut self) -> Result<(), Error> {
        let (segments, replay_from) = (&mut self.shelf.segments, self.active.replay_from);
        let consumed =
            segments.extract_if(..replay_from, |id, _| self.ledger.live_bytes_in(*id) == 0);
        consumed
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|(id, _)| self.shelf.storage.remove(id))?;
        let size_from = |first| segments.range(first..self.active.id).map(|(_, it)| it.size).sum();
        (self.sealed_bytes, self.tail_bytes) = (size_from(0), size_from(replay_from));
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        let size = self.batch.finish(|pieces| match pieces {
            [] => Ok(()),
            _ => self.shelf.storage.append(pieces),
        })?;
        self.shelf.segments.get_mut(&self.active.id).expect("it was created").size += size;
        Ok(())
    }
}
