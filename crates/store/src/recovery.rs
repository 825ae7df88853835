//! Reads the journal back, from the start of the last complete checkpoint. Messages from before
//! that stay on disk, unread.
//!
//! | A batch that is not whole, and | is | so |
//! |---|---|---|
//! | a later batch or segment, or the storage, vouches for it | damage | start-up stops |
//! | there is a trace of it | a torn tail, never confirmed | it is set aside |
//! | there is none | the end | |

use std::collections::{BTreeMap, VecDeque, btree_map};
use std::ops::Range;
use std::time::{Duration, Instant};

use ferrymq_jms::{Headers, Timestamp};
use tracing::{info, warn};

use super::ledger::{Item, Ledger, Location, QueueIndex};
use super::record::{AdminFlags, Definition, KeyHash, MessageSummary, QueueId, QueueOp, Seq};
use super::segment::{BLOCK, Content, Frame, Header, Salt};
use super::shelf::{Segment, SegmentSet};
use super::statement::{CheckpointRecord, MAX_COUNT};
use super::storage::{SegmentId, Storage, SyncedOffset};
use super::writer::{Options, Writer};
use super::{Error, message};

pub(super) const MISSING: &str = "the segment is missing";

const PROGRESS_EVERY: Duration = Duration::from_millis(250);

/// Recovers all that was confirmed, and readies the storage for more.
pub fn recover(
    storage: Box<dyn Storage>,
    options: Options,
    now: Timestamp,
) -> Result<Writer, Error> {
    let reach = storage.reach()?;
    let tail = tail(&*storage, reach)?;
    let (mut ledger, mut shelf) =
        (Ledger::default(), SegmentSet { storage, segments: BTreeMap::new() });
    let mut reported = Instant::now();
    for (index, header) in tail.iter().enumerate() {
        if index == 0 && tail.len() > 2 || reported.elapsed() >= PROGRESS_EVERY {
            info!("replaying segment {} of {}", index + 1, tail.len());
            reported = Instant::now();
        }
        let vouched = tail.get(index + 1).map(|next| next.previous_end);
        let size = restore(&mut *shelf.storage, header, vouched, reach, &mut ledger)?;
        shelf.segments.insert(header.id, Segment { salt: header.salt, size });
    }
    for segment in ledger.live_segments() {
        if let btree_map::Entry::Vacant(older) = shelf.segments.entry(segment) {
            let salt = Header::read(&*shelf.storage, segment)?.salt;
            older.insert(Segment { salt, size: shelf.storage.size(segment)? });
        }
    }
    let mut last = tail.last().copied().unwrap_or_else(Header::none);
    last.epoch = now.millis().unsigned_abs().max(last.epoch + 1);
    Writer::resume(options, ledger, shelf, last)
}

/// One queue, as the journal has it.
pub struct StoredQueue<'a> {
    pub id: QueueId,
    pub(super) account: &'a QueueIndex,
}

impl StoredQueue<'_> {
    pub fn definition(&self) -> &Definition {
        &self.account.definition
    }

    /// Messages below this may have reached a consumer.
    pub fn mark(&self) -> Seq {
        self.account.mark
    }

    pub fn orders(&self) -> AdminFlags {
        self.account.orders
    }

    pub fn duplicates(&self) -> &VecDeque<KeyHash> {
        &self.account.duplicates
    }

    pub fn len(&self) -> usize {
        self.account.len()
    }

    /// Each with its size on disk.
    pub fn messages(&self) -> impl Iterator<Item = (Seq, u32, MessageSummary)> {
        self.messages_from(0)
    }
}

impl<'a> StoredQueue<'a> {
    pub(super) fn messages_from(
        &self,
        first: Seq,
    ) -> impl Iterator<Item = (Seq, u32, MessageSummary)> + use<'a> {
        self.account.items_from(first).map(|(seq, item)| (seq, item.location.size, item.summary))
    }
}

/// The segments to replay.
fn tail(storage: &dyn Storage, reach: Option<SyncedOffset>) -> Result<Vec<Header>, Error> {
    let newest = storage.segments()?.last().copied();
    if let Some(lost) = reach.filter(|reach| Some(reach.segment) > newest) {
        return Err(storage.damage(lost.segment, 0, MISSING));
    }
    let Some(newest) = newest else { return Ok(Vec::new()) };
    let first = Header::read(storage, newest)?.replay_from;
    (first..=newest).map(|segment| Header::read(storage, segment)).collect()
}

/// Applies a segment's batches, and returns where they end.
fn restore(
    storage: &mut dyn Storage,
    &Header { id, salt, .. }: &Header,
    vouched: Option<u64>,
    reach: Option<SyncedOffset>,
    ledger: &mut Ledger,
) -> Result<u64, Error> {
    let bytes = storage.read(id, 0..vouched.unwrap_or(u64::MAX))?;
    let confirmed = vouched.or_else(|| reach?.within(id));
    match replay(id, salt, &bytes, BLOCK, confirmed, |entry| entry.apply(ledger)) {
        Stop::End(end) => Ok(end as u64),
        Stop::Torn(tail) => {
            let end = tail.start as u64;
            let file = storage.set_aside(id, end, &bytes[tail])?;
            warn!(file, "the last write before the crash was not whole, and is set aside");
            Ok(end)
        }
        Stop::Damage(at) => Err(storage.damage(id, at as u64, "a confirmed batch is not whole")),
        Stop::Unreadable(at) => Err(Stop::unreadable(storage, id, at)),
    }
}

/// Why the replay of a segment stopped, and where.
pub(super) enum Stop {
    End(usize),
    /// The last batch is not whole, and nothing vouches for it.
    Torn(Range<usize>),
    /// A confirmed batch is not whole.
    Damage(usize),
    /// A frame is as it was written, and still makes no sense.
    Unreadable(usize),
}

impl Stop {
    pub(super) fn unreadable(storage: &dyn Storage, segment: SegmentId, offset: usize) -> Error {
        storage.damage(segment, offset as u64, "a record cannot be read")
    }
}

/// Hands `apply` all that is in a segment's whole batches, starting with the one at `from`.
/// `vouched` is how much of the segment is known to have been durable.
pub(super) fn replay(
    segment: SegmentId,
    salt: Salt,
    bytes: &[u8],
    from: usize,
    vouched: Option<u64>,
    mut apply: impl FnMut(Entry),
) -> Stop {
    let mut end = from;
    while let Some((frames, next)) = salt.batch(bytes, end) {
        for frame in frames {
            let Some(entry) = Entry::read(segment, &frame) else {
                return Stop::Unreadable(frame.span.start);
            };
            apply(entry);
        }
        end = next;
    }
    let mut later = (end + BLOCK..bytes.len()).step_by(BLOCK);
    // The first batch is written together with the header.
    if end == BLOCK
        || vouched.is_some_and(|vouched| (end as u64) < vouched)
        || later.any(|offset| salt.batch_end(bytes, offset).is_some())
    {
        Stop::Damage(end)
    } else if salt.has_trace_of_batch(bytes, end) {
        Stop::Torn(end..salt.batch_end(bytes, end).unwrap_or(usize::MAX).min(bytes.len()))
    } else {
        Stop::End(end)
    }
}

/// What one frame tells the ledger.
pub(super) enum Entry {
    QueueOp(QueueOp),
    CheckpointRecord(CheckpointRecord),
    Message(Item),
}

impl Entry {
    pub(super) fn read(segment: SegmentId, frame: &Frame<'_>) -> Option<Self> {
        let entry = match frame.content {
            Content::QueueOp => Self::QueueOp(postcard::from_bytes(frame.payload).ok()?),
            Content::CheckpointRecord => {
                Self::CheckpointRecord(postcard::from_bytes(frame.payload).ok()?)
            }
            Content::Message => {
                let (offset, size) = (frame.span.start as u64, frame.span.len() as u32);
                let summary = message::read_summary(frame.payload)?;
                Self::Message(Item { location: Location { segment, offset, size }, summary })
            }
        };
        entry.is_in_range().then_some(entry)
    }

    /// A checksum shows only that a frame is as someone wrote it.
    fn is_in_range(&self) -> bool {
        match self {
            Self::QueueOp(QueueOp::Define(queue, _)) => *queue < MAX_COUNT,
            Self::QueueOp(QueueOp::Enqueue(queue, seq)) => *queue.max(seq) < MAX_COUNT,
            Self::QueueOp(_) => true,
            Self::CheckpointRecord(statement) => statement.is_in_range(),
            Self::Message(item) => item.summary.priority <= Headers::MAX_PRIORITY,
        }
    }

    pub(super) fn apply(self, ledger: &mut Ledger) {
        match self {
            Self::QueueOp(note) => ledger.apply(&note),
            Self::CheckpointRecord(statement) => statement.apply(ledger),
            Self::Message(item) => ledger.last_message = item,
        }
    }
}
