//! Recovery: replays the journal from the start of the last complete checkpoint. Older messages
//! stay on disk and are not read.
//!
//! When replay reaches a batch that is not intact, it decides as follows:
//!
//! | Evidence | Meaning | Action |
//! |---|---|---|
//! | A later batch or segment, or the storage, shows that it was synced. | Damage | Start-up fails. |
//! | The same, but only the frames of messages are affected. | Damaged messages | Replay goes on, and the messages are set aside when they are read. |
//! | Only part of the batch is there. | A torn write, never confirmed | Its bytes are set aside. |
//! | There is no trace of a batch. | The end of the segment | Replay goes on. |

use std::collections::{BTreeMap, btree_map};
use std::ops::Range;
use std::time::{Duration, Instant};

use ferrymq_jms::{Headers, Timestamp};
use tracing::{info, warn};

use super::checkpoint_record::{CheckpointRecord, MAX_COUNT, MAX_OFFSET};
use super::damaged_region::{self, DamagedRegion, Piece};
use super::id_history::IdHistory;
use super::ledger::{Ledger, Location, MessageRef};
use super::queue_index::QueueIndex;
use super::record::{AdminFlags, Definition, MessageSummary, QueueId, QueueOp, Seq};
use super::segment::{BLOCK, Frame, FrameKind, Salt, SegmentHeader};
use super::segment_set::{Segment, SegmentSet};
use super::storage::{SegmentId, Storage, SyncedOffset};
use super::writer::{Options, Writer};
use super::{EnqueueTimes, Error, SettingsRecord, message};

pub(super) const MISSING: &str = "the segment is missing";
pub(super) const NOT_WHOLE: &str = "a confirmed batch is not whole";

const PROGRESS_EVERY: Duration = Duration::from_millis(250);

/// Recovers everything that was confirmed, and returns a writer that appends to the journal.
pub fn recover(
    mut storage: Box<dyn Storage>,
    options: Options,
    now: Timestamp,
) -> Result<Writer, Error> {
    let synced_offset = storage.synced_offset()?;
    let tail = tail(&*storage, synced_offset)?;
    let (mut ledger, mut segments) = (Ledger::default(), BTreeMap::new());
    let mut reported = Instant::now();
    for (index, header) in tail.iter().enumerate() {
        if index == 0 && tail.len() > 2 || reported.elapsed() >= PROGRESS_EVERY {
            info!("replaying segment {} of {}", index + 1, tail.len());
            reported = Instant::now();
        }
        let durable_end = tail.get(index + 1).map(|next| next.previous_end);
        let size = restore(&mut *storage, header, durable_end, synced_offset, &mut ledger)?;
        segments.insert(header.id, Segment { salt: header.salt.into(), size });
    }
    for segment in ledger.live_segments() {
        if let btree_map::Entry::Vacant(older) = segments.entry(segment) {
            let salt = SegmentHeader::read(&*storage, segment)?.salt.into();
            older.insert(Segment { salt, size: storage.size(segment)? });
        }
    }
    let mut last = tail.last().copied().unwrap_or_else(SegmentHeader::none);
    last.epoch = now.millis().unsigned_abs().max(last.epoch + 1);
    Writer::resume(options, ledger, SegmentSet::new(segments, last), storage)
}

/// A view of one queue in the ledger.
pub struct StoredQueue<'a> {
    /// The queue's id.
    pub id: QueueId,
    pub(super) index: &'a QueueIndex,
}

impl StoredQueue<'_> {
    /// Returns what kind of queue this is, with its name.
    pub fn definition(&self) -> &Definition {
        &self.index.definition
    }

    /// Returns the delivery mark. Messages with a lower sequence number may have reached a
    /// consumer.
    pub fn mark(&self) -> Seq {
        self.index.mark
    }

    /// Returns the flags that an operator has set.
    pub fn admin_flags(&self) -> AdminFlags {
        self.index.admin_flags
    }

    /// Returns the user whose quota the queue counts against, if there is one.
    pub fn creator(&self) -> Option<&str> {
        self.index.creator.as_deref()
    }

    /// Returns the queue's own settings, if it has ever had any.
    pub fn settings(&self) -> Option<&SettingsRecord> {
        self.index.settings()
    }

    /// Returns when the messages joined the queue. Only a queue with a time to live records that.
    pub fn enqueue_times(&self) -> EnqueueTimes {
        self.index.enqueue_times().cloned().unwrap_or_default()
    }

    /// Returns the history of duplicate ids.
    pub fn duplicates(&self) -> &IdHistory {
        &self.index.duplicates
    }

    /// Returns the number of messages.
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// Returns whether the queue has no messages.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns each message's sequence number, size and summary, in sequence order.
    pub fn messages(&self) -> impl Iterator<Item = (Seq, u32, MessageSummary)> {
        self.messages_from(0)
    }
}

impl<'a> StoredQueue<'a> {
    /// Like [`Self::messages`], from the sequence number `first` on.
    pub fn messages_from(
        &self,
        first: Seq,
    ) -> impl Iterator<Item = (Seq, u32, MessageSummary)> + use<'a> {
        self.index
            .refs_from(first)
            .map(|(seq, message_ref)| (seq, message_ref.size(), message_ref.summary))
    }
}

/// Returns the headers of the segments to replay.
pub(super) fn tail(
    storage: &dyn Storage,
    synced_offset: Option<SyncedOffset>,
) -> Result<Vec<SegmentHeader>, Error> {
    let newest = storage.segments()?.last().copied();
    if let Some(lost) = synced_offset.filter(|synced_offset| Some(synced_offset.segment) > newest) {
        return Err(storage.damage(lost.segment, 0, MISSING));
    }
    let Some(newest) = newest else { return Ok(Vec::new()) };
    let first = SegmentHeader::read(storage, newest)?.replay_from;
    (first..=newest).map(|segment| SegmentHeader::read(storage, segment)).collect()
}

/// Applies a segment's batches to the ledger, and returns the offset at which they end.
fn restore(
    storage: &mut dyn Storage,
    &SegmentHeader { id, salt, .. }: &SegmentHeader,
    durable_end: Option<u64>,
    synced_offset: Option<SyncedOffset>,
    ledger: &mut Ledger,
) -> Result<u64, Error> {
    let bytes = storage.read(id, 0..durable_end.unwrap_or(u64::MAX))?;
    let confirmed = durable_end.or_else(|| synced_offset?.within(id));
    let mut stop = replay(id, salt, &bytes, BLOCK, confirmed, |entry| entry.apply(ledger));
    while let ReplayStop::Damage(at) = stop
        && let region = damaged_region::split_batch(salt, &bytes, at, bytes.len())
        && let Some(entries) = entries_around_damaged_messages(id, &region)
    {
        warn!(segment = storage.describe(id), batch = at, "a batch has a damaged message");
        entries.into_iter().for_each(|entry| entry.apply(ledger));
        stop = replay(id, salt, &bytes, region.next, confirmed, |entry| entry.apply(ledger));
    }
    match stop {
        ReplayStop::End(end) => Ok(end as u64),
        ReplayStop::Torn(tail) => {
            let end = tail.start as u64;
            let file = storage.set_aside(id, end, &bytes[tail])?;
            warn!(file, "the last write before the crash was not whole, and is set aside");
            Ok(end)
        }
        ReplayStop::Damage(at) => Err(storage.damage(id, at as u64, NOT_WHOLE)),
        ReplayStop::Unreadable(at) => Err(ReplayStop::unreadable(storage, id, at)),
    }
}

/// Returns the entries of a damaged batch, if it is known what each of its gaps held: one message.
/// The entry for such a message trusts nothing but its location.
fn entries_around_damaged_messages(
    segment: SegmentId,
    region: &DamagedRegion<'_>,
) -> Option<Vec<ReplayEntry>> {
    let entry = |piece: &Piece<'_>| match piece {
        Piece::Intact(frame) => ReplayEntry::read(segment, frame),
        Piece::LostMessage(gap) => Some(ReplayEntry::Message(MessageRef::damaged(segment, gap))),
        Piece::Lost(_) => None,
    };
    (!region.has_damaged_header).then(|| region.pieces.iter().map(entry).collect())?
}

impl MessageRef {
    fn damaged(segment: SegmentId, span: &Range<usize>) -> Self {
        let location = Location { segment, offset: span.start as u64, size: span.len() as u32 };
        let summary = MessageSummary { priority: Headers::DEFAULT_PRIORITY, ..Default::default() };
        Self { location, body: None, overhead: 0, summary }
    }
}

/// Why the replay of a segment stopped, and at which offset.
pub(super) enum ReplayStop {
    /// There are no more batches.
    End(usize),
    /// The last batch is not intact, and nothing shows that it was synced.
    Torn(Range<usize>),
    /// A confirmed batch is not intact.
    Damage(usize),
    /// A frame has a valid checksum, but its content is invalid.
    Unreadable(usize),
}

impl ReplayStop {
    pub(super) fn unreadable(storage: &dyn Storage, segment: SegmentId, offset: usize) -> Error {
        storage.damage(segment, offset as u64, "a record cannot be read")
    }
}

/// Passes every entry of a segment's intact batches to `apply`, starting with the batch at offset
/// `from`. `durable_end` is the offset up to which the segment is known to have been synced.
pub(super) fn replay(
    segment: SegmentId,
    salt: Salt,
    bytes: &[u8],
    from: usize,
    durable_end: Option<u64>,
    mut apply: impl FnMut(ReplayEntry),
) -> ReplayStop {
    let visit = |frame: &Frame<'_>| ReplayEntry::read(segment, frame).map(&mut apply);
    replay_frames(salt, bytes, from, durable_end, visit)
}

/// Like [`replay`], for frames that are not decoded. `visit` returns `None` for an invalid one.
pub(super) fn replay_frames(
    salt: Salt,
    bytes: &[u8],
    from: usize,
    durable_end: Option<u64>,
    mut visit: impl FnMut(&Frame<'_>) -> Option<()>,
) -> ReplayStop {
    let mut end = from;
    while let Some((frames, next)) = salt.batch(bytes, end) {
        if let Some(invalid) = frames.iter().find(|frame| visit(frame).is_none()) {
            return ReplayStop::Unreadable(invalid.span.start);
        }
        end = next;
    }
    let mut later = (end + BLOCK..bytes.len()).step_by(BLOCK);
    // The first batch is written atomically with the header, so it can never be torn.
    if end == BLOCK
        || durable_end.is_some_and(|durable_end| (end as u64) < durable_end)
        || later.any(|offset| salt.batch_end(bytes, offset).is_some())
    {
        ReplayStop::Damage(end)
    } else if salt.has_trace_of_batch(bytes, end) {
        ReplayStop::Torn(end..salt.batch_end(bytes, end).unwrap_or(usize::MAX).min(bytes.len()))
    } else {
        ReplayStop::End(end)
    }
}

/// The decoded content of one frame.
pub(super) enum ReplayEntry {
    QueueOp(QueueOp),
    CheckpointRecord(CheckpointRecord),
    Message(MessageRef),
}

impl ReplayEntry {
    pub(super) fn read(segment: SegmentId, frame: &Frame<'_>) -> Option<Self> {
        let (offset, size) = (frame.span.start as u64, frame.span.len() as u32);
        let location = Location { segment, offset, size };
        let entry = match frame.kind {
            FrameKind::QueueOp => Self::QueueOp(postcard::from_bytes(frame.payload).ok()?),
            FrameKind::CheckpointRecord => {
                Self::CheckpointRecord(postcard::from_bytes(frame.payload).ok()?)
            }
            FrameKind::Message => {
                let (summary, bytes) = message::read_summary(frame.payload)?;
                Self::Message(MessageRef::new(location, None, bytes.len(), summary))
            }
            FrameKind::Reference => {
                let (body, size, summary) = message::read_reference(frame.payload)?;
                Self::Message(MessageRef::new(location, Some(body), size, summary))
            }
            FrameKind::Damaged => Self::Message(MessageRef::damaged(segment, &frame.span)),
        };
        entry.is_in_range().then_some(entry)
    }

    /// Returns whether a broker could have written the entry's numbers. A valid checksum does not
    /// prove that, since any program can compute one.
    fn is_in_range(&self) -> bool {
        match self {
            Self::QueueOp(QueueOp::Define(queue, _)) => *queue < MAX_COUNT,
            Self::QueueOp(QueueOp::Enqueue(queue, seq)) => *queue.max(seq) < MAX_COUNT,
            Self::QueueOp(_) => true,
            Self::CheckpointRecord(record) => record.is_in_range(),
            Self::Message(MessageRef { body, summary, .. }) => {
                summary.priority <= Headers::MAX_PRIORITY
                    && body.is_none_or(|body| body.offset < MAX_OFFSET)
            }
        }
    }

    pub(super) fn apply(self, ledger: &mut Ledger) {
        match self {
            Self::QueueOp(op) => ledger.apply(&op),
            Self::CheckpointRecord(record) => record.apply(ledger),
            Self::Message(message_ref) => ledger.last_message = message_ref,
        }
    }
}
