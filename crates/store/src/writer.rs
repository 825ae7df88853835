//! The journal's writer, which appends batches, writes checkpoints and reclaims segments.

use std::ops::Range;

use ferrymq_jms::Formats;
use tracing::info;

use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::checkpoint_record::CheckpointRecord;
use super::journal::Fetched;
use super::ledger::{Ledger, MessageRef};
use super::record::{MessageSummary, QueueId, Record, Seq};
use super::recovery::StoredQueue;
use super::segment::{BLOCK, FrameKind, Salt, SegmentHeader, VERSION};
use super::segment_set::{Segment, SegmentSet};
use super::storage::{SegmentId, Storage};
use super::{Error, message, migration};

/// A checkpoint is written only if it saves at least this many times its own size.
const MIN_CHECKPOINT_GAIN_RATIO: u64 = 4;

/// When disk space is low, segments are this many times smaller, so that they are reclaimed sooner.
const LOW_SPACE_DIVISOR: u64 = 64;

/// One record of a transfer lists at most this many messages.
const ROWS_PER_RECORD: usize = 4096;

/// The settings of a [`Writer`].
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

/// The owner of a log's storage and ledger. All reads and writes of the log go through it.
pub struct Writer {
    options: Options,
    ledger: Ledger,
    segment_set: SegmentSet,
    active: SegmentHeader,
    /// The total size of all segments except the active one.
    sealed_bytes: u64,
    /// The total size of the sealed segments that replay would read.
    replay_bytes: u64,
    checkpoint: Option<Checkpoint>,
    batch: Batch,
}

impl Writer {
    /// Creates a writer that continues after the segment `last`. It starts a new segment, so that
    /// no offset is written twice with the same salt.
    pub(super) fn resume(
        options: Options,
        ledger: Ledger,
        segment_set: SegmentSet,
        last: SegmentHeader,
    ) -> Result<Self, Error> {
        let mut writer = Self::new(options, ledger, segment_set, last, Batch::recoverable());
        writer.roll(Some(Vec::new()))?;
        // A crash may have left segments that were about to be removed.
        for segment in writer.segment_set.storage.segments()? {
            if !writer.segment_set.segments.contains_key(&segment) {
                writer.segment_set.storage.remove(segment)?;
            }
        }
        // New segments inherit the flag until the migration is done, so it runs again after a
        // crash.
        if writer.active.may_share_ids {
            info!("upgrading the journal to format {VERSION}, which reads every stored message");
            migration::separate_shared_ids(&mut writer)?;
            writer.active.may_share_ids = false;
            writer.roll(None)?;
        }
        Ok(writer)
    }

    /// Creates the writer of a scratch log. The log is never recovered, so it stores only messages,
    /// without queue operations or checkpoints.
    pub fn scratch(storage: Box<dyn Storage>, options: Options) -> Result<Self, Error> {
        let segment_set = SegmentSet { storage, segments: Default::default() };
        let mut writer = Self::new(
            options,
            Ledger::default(),
            segment_set,
            SegmentHeader::none(),
            Batch::scratch(),
        );
        writer.roll(Some(Vec::new()))?;
        Ok(writer)
    }

    fn new(
        options: Options,
        ledger: Ledger,
        segment_set: SegmentSet,
        active: SegmentHeader,
        batch: Batch,
    ) -> Self {
        Self {
            options,
            ledger,
            segment_set,
            active,
            sealed_bytes: 0,
            replay_bytes: 0,
            checkpoint: None,
            batch,
        }
    }

    /// Returns the epoch of this start, which is higher than that of every earlier start.
    pub fn epoch(&self) -> u64 {
        self.active.epoch
    }

    /// Returns the lowest queue id that is above every id used so far.
    pub fn next_queue(&self) -> QueueId {
        self.ledger.next_queue
    }

    /// Returns all queues, in order of id.
    pub fn queues(&self) -> impl Iterator<Item = StoredQueue<'_>> {
        self.ledger.indexes.iter().map(|(&id, index)| StoredQueue { id, index })
    }

    /// Returns one of the [`Self::queues`].
    pub(super) fn queue(&self, id: QueueId) -> StoredQueue<'_> {
        StoredQueue { id, index: &self.ledger.indexes[&id] }
    }

    /// Returns the total size of all segments.
    pub(super) fn size(&self) -> u64 {
        self.sealed_bytes + self.active_size()
    }

    /// Writes one batch, and returns once it is durable.
    pub(super) fn append(&mut self, records: &[Record]) -> Result<(), Error> {
        self.batch.begin(&self.active, self.active_size());
        for record in records {
            match record {
                Record::Message(message) => {
                    let summary = MessageSummary::of(message, &message.keys());
                    let preamble =
                        |buffer: &mut _| message::write_preamble(message, &summary, buffer);
                    let location = self.batch.add(FrameKind::Message, preamble, message.encoded());
                    self.ledger.last_message = MessageRef { location, summary };
                }
                Record::Transfer { from, seqs, to, first } => {
                    self.transfer(*from, seqs, *to, *first)
                }
                Record::QueueOp(op) => {
                    self.batch.add_op(op);
                    self.ledger.apply(op);
                }
            }
        }
        self.write_batch()
    }

    /// Reads messages of a queue, and skips those that are no longer live.
    pub(super) fn read(&self, queue: QueueId, seqs: &[Seq]) -> Result<Fetched, Error> {
        let live =
            seqs.iter().filter_map(|&seq| Some((self.ledger.get(queue, seq)?.location, seq)));
        let mut messages = Vec::with_capacity(seqs.len());
        self.segment_set.read(live.collect(), |at, &seq, payload| {
            let damage = || {
                self.segment_set.storage.damage(at.segment, at.offset, "a message cannot be read")
            };
            let (incoming, metadata) =
                message::decode(payload, self.options.formats).ok_or_else(damage)?;
            messages.push((seq, incoming, metadata));
            Ok(())
        })?;
        Ok(messages)
    }

    /// Returns whether a checkpoint is in progress, in which case [`Self::maintain`] has more to do
    /// even if nothing is appended.
    pub(super) fn is_checkpointing(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// Does a bounded amount of maintenance: seals a full segment, writes a slice of a checkpoint,
    /// and removes fully consumed segments.
    pub(super) fn maintain(&mut self) -> Result<(), Error> {
        let min_gain = MIN_CHECKPOINT_GAIN_RATIO * self.ledger.checkpoint_size();
        let mut target_size = self.options.segment_size;
        // The reserve must suffice to record acknowledgements until a checkpoint frees some space.
        let reserve = min_gain
            + if self.sealed_bytes < target_size { target_size / 16 } else { target_size / 2 };
        if !self.segment_set.storage.has_room(reserve) {
            target_size = (target_size / LOW_SPACE_DIVISOR).max(min_gain).min(target_size);
        }
        // The newest segment's header must say whether the broker has had users, so a change to that
        // starts a new segment.
        let is_full =
            self.active_size() >= target_size || self.ledger.has_users() != self.active.has_users;
        if let Some(checkpoint) = &mut self.checkpoint {
            self.batch.begin(&self.active, self.segment_set.segments[&self.active.id].size);
            checkpoint.advance(&mut self.ledger, &self.segment_set, &mut self.batch)?;
            let is_complete = checkpoint.is_complete();
            self.write_batch()?;
            if is_full || is_complete {
                self.roll(None)?;
            }
            if is_complete {
                // Messages consumed during this checkpoint may justify another one, and there may
                // be no further batch to trigger it.
                return self.maintain();
            }
        } else if is_full && self.replay_bytes + self.active_size() >= min_gain {
            self.roll(Some(self.victims(target_size)))?;
        } else if let Some(victims) =
            self.victims_freeing(min_gain.max(2 * target_size), target_size)
        {
            self.roll(Some(victims))?;
        } else if is_full {
            self.roll(None)?;
        }
        if self.ledger.take_emptied() { self.remove_consumed_segments() } else { Ok(()) }
    }

    /// Frees the memory that an idle writer does not need.
    pub(super) fn release_memory(&mut self) {
        self.batch.shrink();
        ferrymq_system::allocator::release_free_memory();
    }

    /// Closes the log by appending an empty batch, which proves that all earlier batches were
    /// synced.
    pub(super) fn close(mut self) -> Result<(), Error> {
        self.append(&[])
    }

    /// Applies a [`Record::Transfer`]. It records the messages' locations, because replay may start
    /// after the transaction's earlier records.
    fn transfer(&mut self, from: QueueId, seqs: &Range<Seq>, to: QueueId, first: Seq) {
        for start in seqs.clone().step_by(ROWS_PER_RECORD) {
            let part = (start..seqs.end).take(ROWS_PER_RECORD);
            let message_ref = |seq| {
                self.ledger
                    .get(from, seq)
                    .expect("a transaction's message is live until the commit")
            };
            let refs: Vec<_> =
                part.map(|seq| (first + seq - seqs.start, message_ref(seq))).collect();
            self.batch.add_checkpoint_record(&CheckpointRecord::committed(to, &refs));
            self.ledger.put(to, refs.into_iter());
        }
    }

    /// Returns the size of the active segment.
    fn active_size(&self) -> u64 {
        self.segment_set.segments.get(&self.active.id).map_or(0, |segment| segment.size)
    }

    /// Returns the [`Self::victims`], if removing them would free at least `gain` bytes.
    fn victims_freeing(&self, gain: u64, target_size: u64) -> Option<Vec<SegmentId>> {
        let garbage = self.sealed_bytes.saturating_sub(self.ledger.live_bytes());
        let victims = (garbage >= gain).then(|| self.victims(target_size))?;
        (victims.iter().map(|id| self.segment_set.segments[id].size).sum::<u64>() >= gain)
            .then_some(victims)
    }

    /// Returns the sorted ids of the segments that a checkpoint should compact. They are the fully
    /// consumed segments and, while the journal is more than twice the size of its live data, the
    /// segments with the fewest live bytes.
    fn victims(&self, target_size: u64) -> Vec<SegmentId> {
        let live = |segment: &SegmentId| self.ledger.live_bytes_in(*segment);
        let sealed = self.segment_set.segments.range(..self.active.id);
        let mut victims: Vec<_> =
            sealed.filter(|(id, segment)| live(id) < segment.size / 2).map(|(id, _)| *id).collect();
        victims.sort_by_key(live);
        let (mut kept, tolerated) = (self.sealed_bytes, 2 * self.ledger.live_bytes() + target_size);
        // No victim is removed until all have been copied, so all the copies must fit on the disk.
        let mut room = self.segment_set.storage.free_space() / 2;
        victims.retain(|id| {
            let is_chosen = live(id) == 0 || (kept > tolerated && live(id) <= room);
            if is_chosen {
                (kept, room) = (kept - self.segment_set.segments[id].size, room - live(id));
            }
            is_chosen
        });
        victims.sort_unstable();
        victims
    }

    /// Seals the active segment and starts the next. If `checkpoint` lists victims, the new segment
    /// begins a checkpoint. A checkpoint takes effect with the first header that is written after
    /// its last slice.
    fn roll(&mut self, checkpoint: Option<Vec<SegmentId>>) -> Result<(), Error> {
        let (id, salt, previous_end) = (self.active.id + 1, Salt::random(), self.active_size());
        let has_users = self.ledger.has_users();
        self.active = SegmentHeader { id, salt, previous_end, has_users, ..self.active };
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
                &self.segment_set,
                &mut self.batch,
            )?;
        }
        if let Some(complete) = self.checkpoint.take_if(|checkpoint| checkpoint.is_complete()) {
            self.active.replay_from = complete.start;
        }
        let header = self.active.encode();
        let size = self.batch.finish(|pieces| {
            self.segment_set.storage.create(id, &[&[&header[..]], pieces].concat())
        })?;
        self.segment_set.segments.insert(id, Segment { salt, size: BLOCK as u64 + size });
        self.remove_consumed_segments()
    }

    /// Removes the fully consumed segments. A segment that replay would read is kept, because its
    /// acknowledgements would otherwise be lost.
    fn remove_consumed_segments(&mut self) -> Result<(), Error> {
        let (segments, replay_from) = (&mut self.segment_set.segments, self.active.replay_from);
        let consumed =
            segments.extract_if(..replay_from, |id, _| self.ledger.live_bytes_in(*id) == 0);
        consumed
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|(id, _)| self.segment_set.storage.remove(id))?;
        let size_from =
            |first| segments.range(first..self.active.id).map(|(_, segment)| segment.size).sum();
        (self.sealed_bytes, self.replay_bytes) = (size_from(0), size_from(replay_from));
        Ok(())
    }

    /// Appends the current batch to the active segment, and returns once it is durable.
    fn write_batch(&mut self) -> Result<(), Error> {
        let size = self.batch.finish(|pieces| match pieces {
            [] => Ok(()),
            _ => self.segment_set.storage.append(pieces),
        })?;
        self.segment_set
            .segments
            .get_mut(&self.active.id)
            .expect("the active segment is in the segment set")
            .size += size;
        Ok(())
    }
}
