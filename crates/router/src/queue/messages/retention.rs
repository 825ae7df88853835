//! What retention does to a queue's messages: dropping the oldest, and copying them for a replay.

use ferrymq_jms::Timestamp;
use ferrymq_store::{QueueId, QueueOp, Seq};

use super::Messages;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::queue::backlog::QueuePosition;
use crate::queue::deferred::{Deferral, DueTime};
use crate::queue::entry::Entry;

/// A message that has left its queue but not its log, with the time until which it was delayed.
pub(in crate::queue) type Trimmed = (Seq, Entry, Option<Timestamp>);

impl Messages {
    /// Returns the number and total size of the messages that are ready, and of the delayed ones.
    pub(in crate::queue) fn ready_and_delayed_amounts(&self) -> [(usize, usize); 2] {
        let (count, bytes) = (self.backlog.len(), self.backlog.bytes());
        let delayed = self.deferred.len();
        [(count, bytes), (delayed, if delayed == 0 { 0 } else { self.bytes - bytes })]
    }

    /// Removes the message that has been ready longest. The caller must [release](Self::release_trimmed)
    /// it.
    pub(in crate::queue) fn trim_oldest_ready(&mut self, effects: &Effects) -> Option<Trimmed> {
        let position = self.backlog.oldest()?;
        let entry = self.backlog.remove(position)?;
        self.subtract_from_totals(position.seq(), &entry, effects.now.monotonic);
        Some((position.seq(), entry, None))
    }

    /// Removes the delayed message that is due first. The caller must
    /// [release](Self::release_trimmed) it.
    pub(in crate::queue) fn trim_first_delayed(&mut self, effects: &Effects) -> Option<Trimmed> {
        let (due, ..) = self.deferred.iter_from((Timestamp::MIN, 0)).next()?;
        let (seq, _, entry) = self.deferred.pop_first()?;
        self.subtract_from_totals(seq, &entry, effects.now.monotonic);
        Some((seq, entry, Some(due)))
    }

    /// Removes a trimmed message from its log.
    pub(in crate::queue) fn release_trimmed(&self, seq: Seq, entry: &Entry, effects: &mut Effects) {
        if let Some(log) = entry.log {
            effects.record_removal(log, self.queue, seq);
        }
    }

    /// Returns the sequence numbers of the ready and the delayed messages.
    pub(in crate::queue) fn waiting_seqs(&self) -> impl Iterator<Item = Seq> {
        let ready = self.backlog.iter_from(QueuePosition(0), Seq::MAX);
        let delayed = self.deferred.iter_from((Timestamp::MIN, 0));
        ready.map(|(position, _)| position.seq()).chain(delayed.map(|(_, seq, _)| seq))
    }

    /// Returns a copy of a waiting message's entry, and when it is due if it is still delayed. `due`
    /// is the time that it was delayed until when it arrived.
    pub(in crate::queue) fn find_waiting(
        &self,
        seq: Seq,
        due: Option<DueTime>,
    ) -> Option<(Entry, Option<Timestamp>)> {
        match self.backlog.describe(seq) {
            Some(entry) => Some((entry, None)),
            None => self.deferred.find(seq, due?).map(|(due, entry)| (entry, Some(due))),
        }
    }

    /// Leaves the sequence numbers below `seq` unused.
    pub(in crate::queue) fn skip_to(&mut self, seq: Seq) {
        self.next_seq = self.next_seq.max(seq);
    }

    pub(in crate::queue) fn set_refers_to_journal(&mut self, refers_to_journal: bool) {
        self.refers_to_journal = refers_to_journal;
    }

    pub(in crate::queue) fn set_replaying(&mut self, is_replaying: bool) {
        self.is_replaying = is_replaying;
    }

    /// Holds all messages of a queue that has delivered none, until everything that the journal has
    /// been given so far is durable.
    pub(in crate::queue) fn hold_behind_journal(&mut self, effects: &mut Effects) {
        self.paging.store_mut().define(Log::Journal, effects);
        // A change has a position in the journal only if it writes a record.
        effects.record(Log::Journal, QueueOp::Mark(self.queue, 0));
        self.barrier.hold_from(0);
    }

    /// Drops a message that is ready, or delayed until `due`.
    pub(in crate::queue) fn discard_waiting(
        &mut self,
        seq: Seq,
        due: Option<Timestamp>,
        effects: &mut Effects,
    ) {
        let ready = self.backlog.find(seq).and_then(|position| self.backlog.remove(position));
        if let Some(entry) = ready.or_else(|| Some(self.deferred.remove(due?, seq)?.1)) {
            self.discard(seq, &entry, effects);
        }
    }

    /// Drops the ready and delayed messages whose sequence numbers are below `end`.
    pub(in crate::queue) fn discard_below(&mut self, end: Seq, effects: &mut Effects) {
        while let Some(position) = self.backlog.oldest().filter(|position| position.seq() < end) {
            self.discard_waiting(position.seq(), None, effects);
        }
        let delayed = self.deferred.iter_from((Timestamp::MIN, 0)).map(|(due, seq, _)| (due, seq));
        for (due, seq) in delayed.filter(|(_, seq)| *seq < end).collect::<Vec<_>>() {
            self.discard_waiting(seq, Some(due), effects);
        }
    }

    /// Adds, as `seq`, a copy of the entry that the queue `from` has under `stored_as`. A message that
    /// is on disk is referred to there, and is not written again.
    pub(in crate::queue) fn add_replayed(
        &mut self,
        (from, stored_as): (QueueId, Seq),
        seq: Seq,
        (mut entry, due): (Entry, Option<Timestamp>),
        effects: &mut Effects,
    ) {
        let is_paged_out = entry.message.is_none();
        entry.log = entry.log.filter(|log| is_paged_out || self.is_durable && *log == Log::Journal);
        if let Some(log) = entry.log {
            self.paging.store_mut().put(log, Source::Stored(from, stored_as), seq, effects);
        }
        self.tally.enqueued += 1;
        (self.count, self.bytes) = (self.count + 1, self.bytes + entry.size());
        match due {
            Some(due) => self.defer(due, Deferral::Scheduled, seq, entry, effects),
            None => self.backlog.push(seq, entry),
        }
    }
}
