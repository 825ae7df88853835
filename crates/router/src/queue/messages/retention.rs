//! What retention does to a queue's messages: dropping the oldest, and copying them for a replay.

use ferrymq_jms::{Message, Timestamp};
use ferrymq_store::{QueueId, QueueOp, Seq};

use super::Messages;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::queue::backlog::QueuePosition;
use crate::queue::deferred::Deferral;
use crate::queue::entry::Entry;

impl Messages {
    /// Returns the number and total size of the messages that are ready, and of the delayed ones.
    pub(in crate::queue) fn ready_and_delayed_amounts(&self) -> [(usize, usize); 2] {
        let count = self.backlog.len();
        let bytes = self.backlog.memory_size() - count * Message::OVERHEAD;
        let delayed = self.deferred.len();
        [(count, bytes), (delayed, if delayed == 0 { 0 } else { self.bytes - bytes })]
    }

    /// Drops the message that has been ready longest, and returns its sequence number.
    pub(in crate::queue) fn drop_oldest_ready(&mut self, effects: &mut Effects) -> Option<Seq> {
        let position = self.backlog.oldest()?;
        let entry = self.backlog.remove(position)?;
        self.discard(position.seq(), &entry, effects);
        Some(position.seq())
    }

    /// Drops the delayed message that is due first, and returns its sequence number.
    pub(in crate::queue) fn drop_first_delayed(&mut self, effects: &mut Effects) -> Option<Seq> {
        let (seq, _, entry) = self.deferred.pop_first()?;
        self.discard(seq, &entry, effects);
        Some(seq)
    }

    /// Returns the ready messages of one priority, from the sequence number `first` on.
    pub(in crate::queue) fn ready_from(
        &self,
        priority: u8,
        first: Seq,
    ) -> impl Iterator<Item = (Seq, Entry)> {
        (self.backlog.iter_from(QueuePosition::new(priority, first), Seq::MAX))
            .take_while(move |(_, entry)| entry.priority == priority)
            .map(|(position, entry)| (position.seq(), entry))
    }

    /// Returns the delayed messages, each after the time when it is due.
    pub(in crate::queue) fn delayed(&self) -> impl Iterator<Item = (Timestamp, Seq, Entry)> {
        self.deferred.iter_from((Timestamp::MIN, 0))
    }

    /// Leaves the sequence numbers below `seq` unused.
    pub(in crate::queue) fn skip_to(&mut self, seq: Seq) {
        self.next_seq = self.next_seq.max(seq);
    }

    /// Holds the messages of a new queue until everything that the journal has been given so far is
    /// durable.
    pub(in crate::queue) fn hold_behind_journal(&mut self, effects: &mut Effects) {
        self.paging.store_mut().define(Log::Journal, effects);
        // A change has a position in the journal only if it writes a record.
        effects.record(Log::Journal, QueueOp::Mark(self.queue, 0));
        self.hold_back_until_durable();
    }

    /// Adds a copy of the entry that the queue `from` has under `stored_as`. A message that is on
    /// disk is referred to there, and is not written again.
    pub(in crate::queue) fn add_replayed(
        &mut self,
        (from, stored_as): (QueueId, Seq),
        mut entry: Entry,
        due: Option<Timestamp>,
        effects: &mut Effects,
    ) {
        let (seq, is_paged_out) = (self.next_seq, entry.message.is_none());
        entry.log = entry.log.filter(|log| is_paged_out || self.is_durable && *log == Log::Journal);
        if let Some(log) = entry.log {
            self.paging.store_mut().put(log, Source::Stored(from, stored_as), seq, effects);
        }
        self.tally.enqueued += 1;
        (self.next_seq, self.count, self.bytes) =
            (seq + 1, self.count + 1, self.bytes + entry.size());
        match due {
            Some(due) => self.defer(due, Deferral::Scheduled, seq, entry, effects),
            None => self.backlog.push(seq, entry),
        }
    }
}
