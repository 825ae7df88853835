//! How the journal restates what its ledger holds.
//!
//! The serialized types are the on-disk format: a variant or field is never moved or removed.

use std::collections::VecDeque;

use ferrymq_jms::{Headers, Timestamp};
use serde::{Deserialize, Serialize};

use super::ledger::{Item, Ledger, Location};
use super::record::{Definition, DeliveryCounts, KeyHash, MessageSummary, QueueId, QueueOp, Seq};

/// No broker counts its queues or messages this far, so there is always room to count on.
pub(super) const MAX_COUNT: u64 = 1 << 63;

/// The ledger keeps a priority in the same word as an offset.
const MAX_OFFSET: u64 = 1 << 56;

/// A part of the ledger as it stood at this point of the journal. To apply one twice is harmless.
#[derive(Serialize, Deserialize)]
pub(super) enum CheckpointRecord {
    /// No queue id below this may be used again.
    NextQueue(QueueId),
    /// A queue without its messages: its mark, and its duplicate ids.
    QueueIndex(QueueId, Definition, Seq, VecDeque<KeyHash>),
    /// Some messages of a queue.
    Messages(QueueId, Vec<Row>),
    /// Messages from earlier in the journal, which a commit has put in a queue.
    Committed(QueueId, Vec<Row>),
}

/// One message, as its differences from the one before, which usually makes it seven bytes.
#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    seq: u64,
    segment: i32,
    /// From the end of the one before.
    offset: i64,
    size: u32,
    priority: u8,
    extras: Option<Box<Extras>>,
}

/// The expiry, the delivery time, the last-value name and the attempts. Zero is no time.
type Extras = (i64, i64, Option<KeyHash>, DeliveryCounts);

impl CheckpointRecord {
    pub(super) fn messages(queue: QueueId, items: &[(Seq, Item)]) -> Self {
        Self::Messages(queue, rows(items))
    }

    pub(super) fn committed(queue: QueueId, items: &[(Seq, Item)]) -> Self {
        Self::Committed(queue, rows(items))
    }

    /// Whether all its numbers are ones that a broker could have written.
    pub(super) fn is_in_range(&self) -> bool {
        match self {
            Self::NextQueue(queue) | Self::QueueIndex(queue, ..) => *queue < MAX_COUNT,
            Self::Messages(queue, rows) | Self::Committed(queue, rows) => {
                let last = rows.iter().try_fold((0u64, 0u64), |(seq, end), row| {
                    let seq = seq.checked_add(row.seq).filter(|seq| *seq < MAX_COUNT)?;
                    let at = end.checked_add_signed(row.offset).filter(|at| *at < MAX_OFFSET)?;
                    (row.priority <= Headers::MAX_PRIORITY).then(|| (seq, at + u64::from(row.size)))
                });
                *queue < MAX_COUNT && last.is_some()
            }
        }
    }

    pub(super) fn apply(self, ledger: &mut Ledger) {
        match self {
            Self::NextQueue(id) => ledger.next_queue = ledger.next_queue.max(id),
            Self::QueueIndex(queue, definition, mark, duplicates) => {
                ledger.apply(&QueueOp::Define(queue, definition.into()));
                ledger.apply(&QueueOp::Mark(queue, mark));
                ledger.set_duplicates(queue, duplicates);
            }
            Self::Messages(queue, rows) | Self::Committed(queue, rows) => {
                let items = rows.into_iter().scan(Default::default(), |before, row| {
                    *before = row.after(before);
                    Some(*before)
                });
                ledger.put(queue, items);
            }
        }
    }
}

fn rows(items: &[(Seq, Item)]) -> Vec<Row> {
    let origin = Default::default();
    let before = [&origin].into_iter().chain(items);
    items.iter().zip(before).map(|(item, before)| Row::new(item, before)).collect()
}

impl Row {
    fn new((seq, item): &(Seq, Item), (seq_before, before): &(Seq, Item)) -> Self {
        let (at, summary) = (item.location, item.summary);
        let millis = |time: Option<Timestamp>| time.map_or(0, Timestamp::millis);
        let is_plain =
            summary == MessageSummary { priority: summary.priority, ..MessageSummary::default() };
        let MessageSummary { priority, expires, deliver_at, last_value, attempts } = summary;
        Self {
            seq: seq - seq_before,
            segment: at.segment.wrapping_sub(before.location.segment).cast_signed(),
            offset: at.offset.wrapping_sub(before.location.end()).cast_signed(),
            size: at.size,
            priority,
            extras: (!is_plain)
                .then(|| (millis(expires), millis(deliver_at), last_value, attempts).into()),
        }
    }

    fn after(self, (seq_before, before): &(Seq, Item)) -> (Seq, Item) {
        let (expires, deliver_at, last_value, attempts) =
            self.extras.map_or_else(Default::default, |it| *it);
        let [expires, deliver_at] = [expires, deliver_at].map(Timestamp::from_millis);
        let location = Location {
            segment: before.location.segment.wrapping_add_signed(self.segment),
            offset: before.location.end().wrapping_add_signed(self.offset),
            size: self.size,
        };
        let summary =
            MessageSummary { priority: self.priority, expires, deliver_at, last_value, attempts };
        (seq_before + self.seq, Item { location, summary })
    }
}
