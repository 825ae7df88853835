//! Scans a journal for the tools: replays it as recovery does, but records damage and continues,
//! and then reads its messages.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{Formats, Kind, MemoryHandle, Message};

use super::rebuild::LedgerRebuilder;
use super::report::{Damage, Report, display_name};
use super::{Error, JournalLocation, Queue, QueueEntry, damaged_header, progress};
use crate::checkpoint_record::CheckpointRecord;
use crate::damaged_region::{self, Piece};
use crate::ledger::{Ledger, Location, MessageRef};
use crate::read::FrameReader;
use crate::recovery::{MISSING, ReplayEntry, ReplayStop, replay};
use crate::segment::{BATCH_HEADER_SIZE, BLOCK, Salt, SegmentHeader};
use crate::segment_set::Segment;
use crate::storage::{SegmentId, Storage, SyncedOffset};
use crate::{self as store, DeliveryCounts};

const CUT_SHORT: &str = "the segment is cut short";

/// The result of replaying a snapshot: its ledger, and the damage found so far.
pub(super) struct JournalScan {
    reader: SnapshotReader,
    ledger: Ledger,
    report: Report,
}

/// Reads the segments of a snapshot, tolerating damage.
struct SnapshotReader {
    formats: Formats,
    storage: Box<dyn Storage>,
    /// Every segment that exists.
    segments: BTreeMap<SegmentId, Segment>,
    /// For each segment, its header or a description of the damage to the header.
    headers: BTreeMap<SegmentId, Result<SegmentHeader, &'static str>>,
    synced_offset: Option<SyncedOffset>,
}

impl JournalScan {
    pub(super) fn open(location: &dyn JournalLocation, formats: Formats) -> Result<Self, Error> {
        let reader = SnapshotReader::open(location, formats)?;
        let (mut rebuilder, mut report) = (LedgerRebuilder::default(), Report::default());
        reader.replay(reader.start()?, &mut rebuilder, &mut report)?;
        if rebuilder.lacks_part_of_checkpoint() {
            let mut history = LedgerRebuilder::without_checkpoint();
            reader.replay(reader.ids().start, &mut history, &mut Report::default())?;
            rebuilder.fill_from(history, |message_ref| {
                reader.headers.contains_key(&message_ref.location.segment)
            });
        }
        let (ledger, named) = rebuilder.finish(|message_ref| {
            let message = reader.message(message_ref).ok().flatten();
            message.is_some_and(|message| message.metadata().destination.kind() == Kind::Topic)
        });
        ledger.live_segments().for_each(|id| reader.inspect(id, &mut report));
        let indexes = named.iter().map(|id| (*id, &ledger.indexes[id]));
        report.found =
            indexes.map(|(id, index)| (display_name(id, &index.definition), index.len())).collect();
        report.totals.queues = ledger.indexes.len() as u64;
        Ok(Self { reader, ledger, report })
    }

    /// Returns the highest epoch of any segment. No message id has a later one.
    pub(super) fn epoch(&self) -> u64 {
        self.reader.headers.values().flatten().map(|header| header.epoch).max().unwrap_or(0)
    }

    /// Returns whether damage may have destroyed a users marker that the newest intact header
    /// repeats.
    pub(super) fn may_have_lost_users_marker(&self) -> bool {
        let newest = self.reader.headers.values().flatten().next_back();
        self.report.has_damage() && newest.is_some_and(|header| header.has_users)
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = Queue> {
        self.ledger.indexes.iter().map(|(&id, index)| Queue {
            id,
            definition: index.definition.clone(),
            mark: index.mark,
            admin_flags: index.admin_flags,
            creator: index.creator.clone(),
            settings: index.settings().cloned(),
            enqueue_times: index.enqueue_times().map_or(Vec::new(), |times| times.iter().collect()),
            duplicates: index.duplicates.iter().copied().collect(),
        })
    }

    /// Passes each intact message to `visit`, in the order of every queue, and reports the others
    /// as lost. The queues are merged by location, so the disk is read sequentially and a message
    /// in several queues is read once.
    pub(super) fn for_each_message(
        &mut self,
        label: &'static str,
        mut visit: impl FnMut(Message, Vec<QueueEntry>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { reader, ledger, report } = self;
        let progress = progress(label, Some(ledger.live_bytes()));
        let indexes = ledger.indexes.iter();
        let mut queues: Vec<_> =
            indexes.map(|(id, index)| (*id, index.refs_from(0).peekable())).collect();
        let head = |index, next: Option<&(_, MessageRef)>| Some(Reverse((next?.1.location, index)));
        let heads =
            queues.iter_mut().enumerate().filter_map(|(at, (_, refs))| head(at, refs.peek()));
        let mut heads: BinaryHeap<_> = heads.collect();
        while let Some(&Reverse((location, _))) = heads.peek() {
            let (mut places, mut stored) = (Vec::new(), MessageRef::default());
            while let Some(&Reverse((next, index))) = heads.peek()
                && next == location
            {
                heads.pop();
                let (queue, refs) = &mut queues[index];
                let (number, message_ref) =
                    refs.next().expect("a queue in the merge heap has a next message");
                let DeliveryCounts { redeliveries, failures } = message_ref.summary.attempts;
                stored = message_ref;
                let due = message_ref.summary.deliver_at.is_none();
                places.push(QueueEntry { queue: *queue, number, redeliveries, failures, due });
                heads.extend(head(index, refs.peek()));
            }
            progress.inc(u64::from(stored.size()) * places.len() as u64);
            if let Some(message) = reader.message(&stored)? {
                report.totals.messages += places.len() as u64;
                let is_delayed = message.headers().deliver_at.is_some();
                places.iter_mut().for_each(|entry| entry.due &= is_delayed);
                visit(message, places)?;
            } else {
                let damage = reader.damage_at(stored.body.unwrap_or(location), report);
                for QueueEntry { queue, number, .. } in places {
                    damage.lose(display_name(queue, &ledger.indexes[&queue].definition), number);
                }
            }
        }
        Ok(())
    }

    pub(super) fn into_report(mut self) -> Report {
        self.report.name_files(&*self.reader.storage);
        self.report
    }
}

impl SnapshotReader {
    fn open(location: &dyn JournalLocation, formats: Formats) -> Result<Self, Error> {
        let no_journal = || Error::NoJournal(location.to_string());
        let storage = location.snapshot()?.ok_or_else(no_journal)?;
        if storage.segments()?.is_empty() {
            // A journal that has lost all its segments is damaged, not absent.
            let damage = |lost: SyncedOffset| storage.damage(lost.segment, 0, MISSING).into();
            return Err(storage.synced_offset()?.map_or_else(no_journal, damage));
        }
        let (mut segments, mut headers) = (BTreeMap::new(), BTreeMap::new());
        for id in storage.segments()? {
            let header = damaged_header::header(&*storage, id)?;
            let salt = match header {
                Ok(header) => header.salt,
                Err(_) => damaged_header::salt(&storage.read(id, 0..u64::MAX)?).unwrap_or(Salt(0)),
            };
            segments.insert(id, Segment { salt: salt.into(), size: storage.size(id)? });
            headers.insert(id, header);
        }
        Ok(Self { formats, synced_offset: storage.synced_offset()?, storage, segments, headers })
    }

    fn ids(&self) -> Range<SegmentId> {
        let mut ids = self.headers.keys().copied();
        let oldest = ids.next().expect("an opened journal has a segment");
        let newest =
            ids.next_back().max(self.synced_offset.map(|synced_offset| synced_offset.segment));
        oldest..newest.unwrap_or(0).max(oldest).saturating_add(1)
    }

    fn header(&self, id: SegmentId) -> Option<SegmentHeader> {
        self.headers.get(&id)?.ok()
    }

    /// Returns the segment at which replay starts. If the newest header is damaged, an older header
    /// is valid as long as all the segments that it needs exist. Those are removed only when a
    /// later checkpoint is complete.
    fn start(&self) -> Result<SegmentId, Error> {
        let ids = self.ids();
        if let Some(last) = self.headers.values().flatten().next_back()
            && (last.id + 1 == ids.end
                || (last.replay_from..ids.end).all(|id| self.headers.contains_key(&id)))
        {
            return Ok(last.replay_from);
        }
        for (&id, segment) in self.segments.iter().rev() {
            let bytes = self.storage.read(id, 0..2 * BLOCK as u64)?;
            let first = segment.salt.frame(&bytes, BLOCK + BATCH_HEADER_SIZE);
            let first = first.and_then(|frame| ReplayEntry::read(id, &frame));
            if let Some(ReplayEntry::CheckpointRecord(CheckpointRecord::NextQueue(_))) = first {
                return Ok(id);
            }
        }
        Ok(ids.start)
    }

    fn replay(
        &self,
        first: SegmentId,
        rebuilder: &mut LedgerRebuilder,
        report: &mut Report,
    ) -> Result<(), Error> {
        // A checkpoint is either a single batch, or it ends just before the first segment whose
        // header refers to it.
        let naming = self.headers.values().flatten().find(|header| header.replay_from >= first);
        let checkpoint_end = naming.map_or((SegmentId::MAX, 0), |header| match header.id {
            id if id == first => (id, BLOCK + 1),
            id => (id, 0),
        });
        let size = self.segments.range(first..).map(|(_, segment)| segment.size).sum();
        let progress = progress("replaying", Some(size));
        for id in first..self.ids().end {
            self.inspect(id, report);
            let in_checkpoint = |batch| (id, batch) < checkpoint_end;
            if let Some(segment) = self.segments.get(&id) {
                self.replay_segment(id, in_checkpoint, rebuilder, report)?;
                progress.inc(segment.size);
            } else {
                report.damage(id, 0..u64::MAX, MISSING).may_hold_ops = true;
                rebuilder.lose_ops(in_checkpoint(BLOCK));
            }
        }
        Ok(())
    }

    fn replay_segment(
        &self,
        id: SegmentId,
        in_checkpoint: impl Fn(usize) -> bool,
        rebuilder: &mut LedgerRebuilder,
        report: &mut Report,
    ) -> Result<(), store::Error> {
        let (storage, salt) = (&*self.storage, *self.segments[&id].salt);
        let durable_end = self.header(id + 1).map(|next| next.previous_end);
        let bytes = storage.read(id, 0..durable_end.unwrap_or(u64::MAX))?;
        let confirmed = durable_end.or_else(|| self.synced_offset?.within(id));
        let (size, mut from) = (bytes.len().max(confirmed.unwrap_or(0) as usize), BLOCK);
        loop {
            let batch =
                match replay(id, salt, &bytes, from, confirmed, |entry| rebuilder.apply(entry)) {
                    ReplayStop::End(_) => return Ok(()),
                    ReplayStop::Unreadable(offset) => {
                        return Err(ReplayStop::unreadable(storage, id, offset));
                    }
                    ReplayStop::Torn(tail) if id + 1 == self.ids().end && storage.can_tear() => {
                        report.torn_tail = Some((storage.describe(id), tail.start));
                        return Ok(());
                    }
                    // A torn batch counts as damage here, because the header that would say whether it
                    // was confirmed is lost.
                    ReplayStop::Torn(Range { start, .. }) | ReplayStop::Damage(start) => start,
                };
            let region = damaged_region::split_batch(salt, &bytes, batch, size);
            if region.has_damaged_header && batch < bytes.len() {
                let header = batch as u64..(batch + BATCH_HEADER_SIZE) as u64;
                report.damage(id, header, "a batch's header fails its checksum");
            }
            rebuilder.begin_damaged_batch();
            for piece in region.pieces {
                let (gap, may_hold_ops) = match piece {
                    Piece::Intact(frame) => {
                        let unreadable = || ReplayStop::unreadable(storage, id, frame.span.start);
                        rebuilder.apply(ReplayEntry::read(id, &frame).ok_or_else(unreadable)?);
                        continue;
                    }
                    Piece::LostMessage(gap) => (gap, false),
                    Piece::Lost(gap) => (gap, true),
                };
                let offset = gap.start.min(bytes.len()) as u64;
                let damage = match gap.end > bytes.len() {
                    true => report.damage_around(id, offset..u64::MAX, CUT_SHORT),
                    false => report.damage(id, offset..gap.end as u64, "a frame is not whole"),
                };
                damage.may_hold_ops |= may_hold_ops;
                if may_hold_ops {
                    rebuilder.lose_ops(in_checkpoint(batch));
                }
                rebuilder.lose_message(Location { segment: id, offset, size: 1 });
            }
            rebuilder.end_damaged_batch();
            from = region.next;
        }
    }

    /// Reports a segment that is missing or has a damaged header, either of which stops recovery.
    fn inspect(&self, id: SegmentId, report: &mut Report) {
        match self.headers.get(&id) {
            None => _ = report.damage(id, 0..u64::MAX, MISSING),
            Some(Err(what)) => _ = report.damage(id, 0..1, what),
            Some(Ok(_)) => {}
        }
    }

    /// Reads a message. Returns `None` if it is not intact.
    fn message(&self, message_ref: &MessageRef) -> Result<Option<Message>, Error> {
        if message_ref.frames().any(|frame| !self.segments.contains_key(&frame.segment)) {
            return Ok(None);
        }
        let mut frames =
            FrameReader::new(message_ref.frames(), |id| Arc::clone(&self.segments[&id].salt));
        frames.read(&*self.storage, usize::MAX)?;
        let uncounted: MemoryHandle = Arc::new(());
        let mut fetched =
            frames.into_messages(&[(0, *message_ref)], self.formats, None, &uncounted);
        Ok(fetched.messages.pop().map(|(_, message)| message))
    }

    /// Returns the report's entry for the damage that destroyed the message at `at`.
    fn damage_at<'a>(&self, at: Location, report: &'a mut Report) -> &'a mut Damage {
        match self.segments.get(&at.segment) {
            Some(segment) if at.end() > segment.size => {
                report.damage_around(at.segment, at.offset.min(segment.size)..u64::MAX, CUT_SHORT)
            }
            _ => report.damage_around(at.segment, at.offset..at.end(), "a message is not whole"),
        }
    }
}
