//! The first stage of a log: turns records into a batch, and applies them to the ledger.
//!
//! The encoder does no I/O. Its ledger is ahead of the storage by the open batch and the pending
//! writes, and it runs while an earlier batch is being synced.

use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::{Message, StoredFrame};

use super::batch::Batch;
use super::checkpoint_record::CheckpointRecord;
use super::ledger::{Ledger, Location, MessageRef};
use super::message;
use super::record::{MessageSummary, QueueId, QueueOp, Record, Seq};
use super::segment::FrameKind;
use super::segment_set::SegmentSet;

/// A message of at least this size is stored once, however many other messages have its bytes. For
/// a smaller one, a reference saves too little to pay for a second read.
pub const MIN_SHARED_SIZE: usize = 2 << 10;

/// One record of a transfer lists at most this many messages.
const ROWS_PER_RECORD: usize = 4096;

/// The state of a log, apart from its storage.
pub(super) struct Encoder {
    pub(super) ledger: Ledger,
    pub(super) segments: SegmentSet,
    pub(super) batch: Batch,
}

impl Encoder {
    /// Returns the number by which messages remember their frames in this log.
    pub(super) fn log_number(&self) -> usize {
        usize::from(!self.batch.is_recoverable())
    }

    /// Begins a batch at the end of the active segment, unless one is open.
    pub(super) fn open_batch(&mut self) {
        if !self.batch.is_open() {
            self.batch.begin(&self.segments.active, self.segments.active_size());
        }
    }

    /// Adds records to the open batch.
    pub(super) fn encode(&mut self, records: &[Record]) {
        self.open_batch();
        for record in records {
            match record {
                Record::Message(message) => self.ledger.last_message = self.add_message(message),
                Record::Transfer { from, seqs, to, first } => {
                    self.transfer(*from, seqs, *to, *first)
                }
                Record::QueueOp(op) => {
                    self.batch.add_op(op);
                    match op {
                        // Releasing millions of messages at once would delay confirmations.
                        QueueOp::Delete(queue) => self.ledger.retire(*queue),
                        _ => self.ledger.apply(op),
                    }
                }
                Record::ShareIds(queue, chunk) => self.ledger.share_duplicates(*queue, chunk),
            }
        }
    }

    /// Ends the open batch, which becomes a pending write.
    pub(super) fn seal_batch(&mut self) {
        self.segments.append(self.batch.seal());
    }

    /// Stores a message. If this log still has a frame with its bytes, they are not written again.
    #[inline]
    fn add_message(&mut self, message: &Message) -> MessageRef {
        let (summary, log) = (MessageSummary::of(message, &message.keys()), self.log_number());
        let (is_large, is_scratch) =
            (message.encoded().len() >= MIN_SHARED_SIZE, !self.batch.is_recoverable());
        let size = message.encoded().len();
        let may_share = is_large || is_scratch;
        let stored = may_share.then(|| message.stored_frame(log)).flatten();
        match stored.filter(|frame| self.segments.get(frame.segment).is_some()) {
            // Nothing replays the scratch log, so a queue can simply use another queue's frame.
            Some(frame) if is_scratch && frame.is_own => {
                MessageRef::new(frame.into(), None, size, summary)
            }
            Some(frame) if is_large => {
                let body = frame.into();
                let write =
                    |buffer: &mut _| message::write_reference(message, &summary, body, buffer);
                let location = self.batch.add(FrameKind::Reference, write, (&Bytes::new(), None));
                MessageRef::new(location, Some(body), size, summary)
            }
            _ => {
                let write = |buffer: &mut _| message::write_preamble(message, &summary, buffer);
                let bytes = (message.encoded(), Some(message.memory()));
                let location = self.batch.add(FrameKind::Message, write, bytes);
                if may_share && message.is_shared() {
                    message.remember_frame(log, location.as_frame(true));
                }
                MessageRef::new(location, None, size, summary)
            }
        }
    }

    /// Applies a [`Record::Transfer`]. It records the messages' locations, because replay may start
    /// after the transaction's earlier records.
    fn transfer(&mut self, from: QueueId, seqs: &Range<Seq>, to: QueueId, first: Seq) {
        for start in seqs.clone().step_by(ROWS_PER_RECORD) {
            let part = (start..seqs.end).take(ROWS_PER_RECORD);
            let message_ref = |seq| {
                let found = self.ledger.get(from, seq);
                let mut found = found.expect("a message is live until it has been transferred");
                // No queue that keeps arrival times gets messages from another such queue.
                found.summary.arrived = None;
                found
            };
            let refs: Vec<_> =
                part.map(|seq| (first + seq - seqs.start, message_ref(seq))).collect();
            self.batch.add_rows(CheckpointRecord::committed, to, &refs);
            self.ledger.put(to, refs.into_iter());
        }
    }
}

impl Location {
    pub(super) fn as_frame(self, is_own: bool) -> StoredFrame {
        StoredFrame { segment: self.segment, offset: self.offset, size: self.size, is_own }
    }
}

impl From<StoredFrame> for Location {
    fn from(StoredFrame { segment, offset, size, .. }: StoredFrame) -> Self {
        Self { segment, offset, size }
    }
}
