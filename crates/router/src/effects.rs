//! The work that a queue asks for while it is locked: journal records, wake-ups and dead letters.

use std::ptr;
use std::sync::Arc;
use std::task::Waker;

use ferrymq_jms::Message;
use ferrymq_store::{IdChunk, MIN_SHARED_SIZE, Position, QueueId, QueueOp, Record, Seq};
use ferrymq_system::clock::Now;

use crate::dead_letters::PendingDeadLetter;
use crate::disk::Log;
use crate::send_report::SendReport;
use crate::tenants::Tenant;

/// About how many bytes a log takes for a message besides its own bytes, and for any other record.
const PREAMBLE_SIZE: usize = 120;
const RECORD_SIZE: usize = size_of::<Record>();

/// Collects work while queues are locked. A [`Change`](crate::change::Change) carries it out.
///
/// A client session keeps one for its whole life, so that it knows the log position which all of its
/// commands so far depend on.
pub(crate) struct Effects {
    /// The time of the current turn.
    pub(crate) now: Now,
    logs: [LogEffects; 2],
    /// The connections to wake once no lock is held.
    pub(crate) wakers: Vec<Waker>,
    /// The messages to move to a dead-letter or expiry queue once no lock is held.
    pub(crate) dead_letters: Vec<PendingDeadLetter>,
    /// The number of expired messages that the broker's total does not yet include.
    pub(crate) expired: u64,
    /// Values that are slow to free, and must not be dropped under a lock.
    pub(crate) garbage: Vec<Box<dyn Send + Sync>>,
    /// The user whom new destinations belong to.
    pub(crate) tenant: Option<Arc<Tenant>>,
    /// How many destinations have been created with these effects.
    pub(crate) created: usize,
    /// Whether the messages that are being published have space reserved in the scratch log.
    pub(crate) has_reserved_scratch: bool,
    /// What has become of the session's sends, if it has asked to know.
    pub(crate) send_report: Option<Box<SendReport>>,
}

/// The records for one log.
#[derive(Default)]
struct LogEffects {
    /// The records that are not yet staged.
    records: Vec<Record>,
    /// The index in `records` of the message that a [`QueueOp::Enqueue`] would now refer to.
    last_message: Option<usize>,
    /// Every record that was staged so far is durable once the log has reached this position.
    position: Position,
    /// The total size of all messages ever recorded.
    bytes: usize,
    /// The part of `bytes` that has been staged.
    staged_bytes: usize,
}

/// Where a log gets the bytes of a message that joins a queue.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Memory(&'a Message),
    /// The log already has the message, in that queue and under that sequence number.
    Stored(QueueId, Seq),
}

impl Effects {
    pub(crate) fn new(now: Now) -> Self {
        let (logs, wakers, dead_letters, garbage) = Default::default();
        let (expired, tenant, created, has_reserved_scratch) = Default::default();
        Self {
            now,
            logs,
            wakers,
            dead_letters,
            expired,
            garbage,
            tenant,
            created,
            has_reserved_scratch,
            send_report: None,
        }
    }

    /// Lets the ledger share the duplicate ids that were recorded last for a window.
    pub(crate) fn share_ids(&mut self, window: QueueId, chunk: IdChunk) {
        self.logs[Log::Journal as usize].records.push(Record::ShareIds(window, chunk));
    }

    /// Records an operation on a queue.
    pub(crate) fn record(&mut self, log: Log, op: QueueOp) {
        self.logs[log as usize].records.push(Record::QueueOp(op));
    }

    /// Records that a message has joined a queue. A message that joins several queues in a row is
    /// stored only once.
    pub(crate) fn record_enqueue(
        &mut self,
        log: Log,
        source: Source<'_>,
        queue: QueueId,
        seq: Seq,
    ) {
        let LogEffects { records, last_message, bytes, .. } = &mut self.logs[log as usize];
        match (source, records.last_mut()) {
            (Source::Memory(message), _) => {
                let last = match last_message.map(|index| &records[index]) {
                    Some(Record::Message(last)) => Some(last),
                    _ => None,
                };
                if !last.is_some_and(|last| ptr::eq(last.metadata(), message.metadata())) {
                    let encoded = &**message.encoded();
                    let is_stored = encoded.len() >= MIN_SHARED_SIZE
                        && (last.is_some_and(|last| ptr::eq(&**last.encoded(), encoded))
                            || message.stored_frame(log as usize).is_some());
                    *bytes += PREAMBLE_SIZE + if is_stored { 0 } else { encoded.len() };
                    *last_message = Some(records.len());
                    records.push(Record::Message(message.clone()));
                }
                records.push(Record::QueueOp(QueueOp::Enqueue(queue, seq)));
            }
            (Source::Stored(source, next), Some(Record::Transfer { from, seqs, to, first }))
                if (*from, seqs.end, *to, *first + seqs.end - seqs.start)
                    == (source, next, queue, seq) =>
            {
                seqs.end += 1;
            }
            (Source::Stored(from, next), _) => {
                records.push(Record::Transfer {
                    from,
                    seqs: next..next + 1,
                    to: queue,
                    first: seq,
                });
            }
        }
    }

    /// Records that a message has left a queue. Consecutive messages share one record.
    pub(crate) fn record_removal(&mut self, log: Log, queue: QueueId, seq: Seq) {
        match self.logs[log as usize].records.last_mut() {
            Some(Record::QueueOp(QueueOp::Remove(of, seqs))) if (*of, seqs.end) == (queue, seq) => {
                seqs.end += 1;
            }
            _ => self.record(log, QueueOp::Remove(queue, seq..seq + 1)),
        }
    }

    /// Records that a stored message's delay is over. Consecutive messages share one record.
    pub(crate) fn record_due(&mut self, queue: QueueId, seq: Seq) {
        match self.logs[Log::Journal as usize].records.last_mut() {
            Some(Record::QueueOp(QueueOp::Due(of, seqs))) if (*of, seqs.end) == (queue, seq) => {
                seqs.end += 1;
            }
            _ => self.record(Log::Journal, QueueOp::Due(queue, seq..seq + 1)),
        }
    }

    /// Gives a log's unstaged records, if there are any, to `stage` with their size. It returns their
    /// position.
    #[inline]
    pub(crate) fn stage_with(
        &mut self,
        log: Log,
        stage: impl FnOnce(Vec<Record>, usize) -> Position,
    ) {
        if !self.logs[log as usize].records.is_empty() {
            let (size, effects) = (self.unstaged_size(log), &mut self.logs[log as usize]);
            effects.position = stage(std::mem::take(&mut effects.records), size);
            (effects.last_message, effects.staged_bytes) = (None, effects.bytes);
        }
    }

    /// Returns about how many bytes a log will take for the records that are not yet staged.
    #[inline]
    pub(crate) fn unstaged_size(&self, log: Log) -> usize {
        let LogEffects { records, bytes, staged_bytes, .. } = &self.logs[log as usize];
        bytes - staged_bytes + records.len() * RECORD_SIZE
    }

    /// Returns the position at which everything that was staged in a log is durable.
    pub(crate) fn position(&self, log: Log) -> Position {
        self.logs[log as usize].position
    }

    /// Makes later confirmations also wait for a journal record that another session staged.
    pub(crate) fn depend_on(&mut self, position: Position) {
        let ours = &mut self.logs[Log::Journal as usize].position;
        *ours = position.max(*ours);
    }

    /// Returns the total size of all messages that were ever recorded for a log.
    pub(crate) fn bytes(&self, log: Log) -> usize {
        self.logs[log as usize].bytes
    }
}
