//! The records of a checkpoint, which store the ledger's state in the journal.
//!
//! The serialized types define the on-disk format, so never reorder or remove a variant or a field.

use ferrymq_jms::{Headers, Timestamp};
use serde::{Deserialize, Serialize};

use super::ledger::{Ledger, Location, MessageRef};
use super::record::{Definition, DeliveryCounts, KeyHash, MessageSummary, QueueId, QueueOp, Seq};

/// The limit for stored queue ids and sequence numbers. No broker reaches it, and counting on from
/// below it cannot overflow.
pub(super) const MAX_COUNT: u64 = 1 << 63;

/// The limit for offsets, because the ledger packs an offset, an overhead and a priority into one word.
pub(super) const MAX_OFFSET: u64 = 1 << 40;

/// A part of the ledger as of this position in the journal. Applying a record twice is harmless.
#[derive(Serialize, Deserialize)]
pub(super) enum CheckpointRecord {
    /// No queue id below this may be used again.
    NextQueue(QueueId),
    /// A queue without its messages: id, definition, delivery mark and duplicate ids.
    Queue(QueueId, Definition, Seq, Vec<KeyHash>),
    /// Some messages of a queue.
    Messages(QueueId, Vec<Row>),
    /// Messages from earlier in the journal that a transaction's commit has added to a queue.
    Committed(QueueId, Vec<Row>),
    /// Where the bytes are of those messages in the preceding record whose frames are references.
    Bodies(QueueId, Vec<(Seq, Location)>),
    /// When messages that a preceding record has listed arrived, in milliseconds since 1970.
    Arrivals(QueueId, Vec<(Seq, i64)>),
    /// The [`MessageRef::overhead`] of the messages that a preceding record has listed: the number
    /// of the first, and then runs, each of a count of messages and their overhead.
    Overheads(QueueId, Seq, Vec<(usize, u16)>),
}

/// One message, delta-encoded against the previous row. A row usually takes seven bytes.
#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    seq: u64,
    segment: i32,
    /// The distance from the end of the previous row's message.
    offset: i64,
    size: u32,
    priority: u8,
    extras: Option<Box<Extras>>,
}

/// The expiry, the delivery time, the last-value key and the delivery counts. A time of zero means
/// that there is none.
type Extras = (i64, i64, Option<KeyHash>, DeliveryCounts);

impl CheckpointRecord {
    pub(super) fn messages(queue: QueueId, refs: &[(Seq, MessageRef)]) -> Self {
        Self::Messages(queue, rows(refs))
    }

    pub(super) fn committed(queue: QueueId, refs: &[(Seq, MessageRef)]) -> Self {
        Self::Committed(queue, rows(refs))
    }

    /// Returns the record that must follow the rows of `refs`, if any of them is a reference.
    pub(super) fn bodies(queue: QueueId, refs: &[(Seq, MessageRef)]) -> Option<Self> {
        let body = |(seq, message_ref): &(Seq, MessageRef)| Some((*seq, message_ref.body?));
        let bodies: Vec<_> = refs.iter().filter_map(body).collect();
        (!bodies.is_empty()).then_some(Self::Bodies(queue, bodies))
    }

    /// Returns the record that must follow the rows of `refs`, if their queue keeps arrival times.
    pub(super) fn arrivals(queue: QueueId, refs: &[(Seq, MessageRef)]) -> Option<Self> {
        let arrival = |(seq, message_ref): &(Seq, MessageRef)| {
            Some((*seq, message_ref.summary.arrived?.millis()))
        };
        let arrivals: Vec<_> = refs.iter().filter_map(arrival).collect();
        (!arrivals.is_empty()).then_some(Self::Arrivals(queue, arrivals))
    }

    /// Returns the record that must follow the rows of `refs`, if there are any.
    pub(super) fn overheads(queue: QueueId, refs: &[(Seq, MessageRef)]) -> Option<Self> {
        let runs = refs.chunk_by(|(_, one), (_, next)| one.overhead == next.overhead);
        let runs = runs.map(|run| (run.len(), run[0].1.overhead)).collect();
        refs.first().map(|(first, _)| Self::Overheads(queue, *first, runs))
    }

    /// Returns whether a broker could have written all the numbers in this record.
    pub(super) fn is_in_range(&self) -> bool {
        match self {
            Self::NextQueue(queue) | Self::Queue(queue, ..) => *queue < MAX_COUNT,
            Self::Messages(queue, rows) | Self::Committed(queue, rows) => {
                let last = rows.iter().try_fold((0u64, 0u64), |(seq, end), row| {
                    let seq = seq.checked_add(row.seq).filter(|seq| *seq < MAX_COUNT)?;
                    let at = end.checked_add_signed(row.offset).filter(|at| *at < MAX_OFFSET)?;
                    (row.priority <= Headers::MAX_PRIORITY).then(|| (seq, at + u64::from(row.size)))
                });
                *queue < MAX_COUNT && last.is_some()
            }
            Self::Bodies(_, bodies) => bodies.iter().all(|(_, body)| body.offset < MAX_OFFSET),
            Self::Arrivals(..) | Self::Overheads(..) => true,
        }
    }

    pub(super) fn apply(self, ledger: &mut Ledger) {
        match self {
            Self::NextQueue(id) => ledger.next_queue = ledger.next_queue.max(id),
            Self::Queue(queue, definition, mark, duplicates) => {
                ledger.apply(&QueueOp::Define(queue, definition.into()));
                ledger.apply(&QueueOp::Mark(queue, mark));
                ledger.set_duplicates(queue, duplicates.into_iter().collect());
            }
            Self::Messages(queue, rows) | Self::Committed(queue, rows) => {
                let refs = rows.into_iter().scan(Default::default(), |before, row| {
                    *before = row.after(before);
                    Some(*before)
                });
                ledger.put(queue, refs);
            }
            Self::Bodies(queue, bodies) => {
                let with_body = |(seq, body)| {
                    Some((seq, MessageRef { body: Some(body), ..ledger.get(queue, seq)? }))
                };
                let refs: Vec<_> = bodies.into_iter().filter_map(with_body).collect();
                ledger.put(queue, refs.into_iter());
            }
            Self::Overheads(queue, first, runs) => {
                let expand = |(count, overhead)| std::iter::repeat_n(overhead, count);
                ledger.set_overheads(queue, first, runs.into_iter().flat_map(expand));
            }
            Self::Arrivals(queue, arrivals) => {
                let with_arrival = |(seq, millis)| {
                    let mut message_ref = ledger.get(queue, seq)?;
                    message_ref.summary.arrived = Timestamp::from_millis(millis);
                    Some((seq, message_ref))
                };
                let refs: Vec<_> = arrivals.into_iter().filter_map(with_arrival).collect();
                ledger.put(queue, refs.into_iter());
            }
        }
    }
}

fn rows(refs: &[(Seq, MessageRef)]) -> Vec<Row> {
    let origin = Default::default();
    let before = [&origin].into_iter().chain(refs);
    refs.iter().zip(before).map(|(message_ref, before)| Row::new(message_ref, before)).collect()
}

impl Row {
    fn new(
        (seq, message_ref): &(Seq, MessageRef),
        (seq_before, before): &(Seq, MessageRef),
    ) -> Self {
        let (at, summary) = (message_ref.location, message_ref.summary);
        let millis = |time: Option<Timestamp>| time.map_or(0, Timestamp::millis);
        let MessageSummary { priority, expires, deliver_at, last_value, attempts, .. } = summary;
        Self {
            seq: seq - seq_before,
            segment: at.segment.wrapping_sub(before.location.segment).cast_signed(),
            offset: at.offset.wrapping_sub(before.location.end()).cast_signed(),
            size: at.size,
            priority,
            extras: (!summary.is_plain())
                .then(|| (millis(expires), millis(deliver_at), last_value, attempts).into()),
        }
    }

    fn after(self, (seq_before, before): &(Seq, MessageRef)) -> (Seq, MessageRef) {
        let (expires, deliver_at, last_value, attempts) =
            self.extras.map_or_else(Default::default, |extras| *extras);
        let [expires, deliver_at] = [expires, deliver_at].map(Timestamp::from_millis);
        let location = Location {
            segment: before.location.segment.wrapping_add_signed(self.segment),
            offset: before.location.end().wrapping_add_signed(self.offset),
            size: self.size,
        };
        let (priority, arrived) = (self.priority, None);
        let summary =
            MessageSummary { priority, expires, deliver_at, last_value, attempts, arrived };
        (seq_before + self.seq, MessageRef { location, body: None, overhead: 0, summary })
    }
}
