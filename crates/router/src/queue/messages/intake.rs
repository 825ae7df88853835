//! How messages enter a queue: from a sender, from another queue, or from the journal at start-up.

use ferrymq_jms::Timestamp;
use ferrymq_store::{DeliveryCounts, QueueOp, Seq, StoredQueue};

use super::Messages;
use crate::dead_letters::Cause;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::queue::barrier::DurabilityBarrier;
use crate::queue::deferred::Deferral;
use crate::queue::entry::{Entry, NewEntry};
use crate::queue_store::QueueStore;

/// A strictly ordered queue has this many sequence numbers for each millisecond of the broker's
/// epoch. A broker that is restored from a backup thus continues above all numbers it has used.
const SEQS_PER_EPOCH: Seq = 1 << 18;

/// Keeps sequence numbers within the 60 bits of a queue position, whatever the clock says.
const MAX_EPOCH: u64 = (1 << 42) - (1 << 36);

impl Messages {
    /// Holds the next message, and all after it, until the current change is durable.
    pub(in crate::queue) fn hold_back_until_durable(&mut self) {
        self.barrier.hold_from(self.next_seq);
    }

    /// Adds the messages of `new_entry`.
    ///
    /// Calls `dispatch` before a message replaces another with the same last-value key, because
    /// only a message that no consumer can take is to be replaced.
    pub(in crate::queue) fn push(
        &mut self,
        new_entry: &NewEntry,
        has_consumers: bool,
        effects: &mut Effects,
        mut dispatch: impl FnMut(&mut Self, &mut Effects),
    ) {
        if self.is_strictly_ordered {
            return new_entry.for_each(|entry, source| {
                self.append(entry, source, new_entry.persistent, has_consumers, effects);
            });
        }
        let deferral =
            if new_entry.is_delay_relative { Deferral::Delayed } else { Deferral::Scheduled };
        let due =
            new_entry.deliver_at.filter(|due| *due > effects.now.wall).map(|due| (due, deferral));
        let log = Log::of(self.is_durable || self.refers_to_journal, new_entry.persistent);
        if self.ages.is_some() {
            self.record_age(log == Log::Journal, effects);
        }
        let largest_kept = self.largest_kept();
        new_entry.for_each(|mut entry, source| {
            let seq = self.next_seq;
            self.store(&mut entry, source, log, has_consumers && due.is_none(), effects);
            if log == Log::Journal && new_entry.deliver_at.is_some() && due.is_none() {
                effects.record_due(self.queue, seq);
            }
            self.tally.enqueued += 1;
            self.add_to_totals(seq, &entry);
            if u64::from(entry.size) > largest_kept {
                return self.drop_entry(seq, entry, effects);
            } else if let Some(key) = new_entry.last_value.as_deref() {
                self.last_values.insert(seq, *key);
                if self.last_values.same_key_in(&self.backlog, seq).is_some() {
                    dispatch(self, effects);
                }
            }
            self.enqueue(seq, entry, due, new_entry.last_value.is_some(), effects);
        });
    }

    /// Records in the journal that the persistent message `seq` arrived with a delivery history.
    pub(in crate::queue) fn record_history(
        &self,
        seq: Seq,
        counts: DeliveryCounts,
        effects: &mut Effects,
    ) {
        if self.is_durable && counts != DeliveryCounts::default() {
            effects.record(Log::Journal, QueueOp::SetDeliveryCounts(self.queue, seq, counts));
        }
    }

    /// Moves dispatched messages to the strictly ordered `target`. Here they count as delivered and
    /// acknowledged.
    pub(in crate::queue) fn transfer(
        &mut self,
        entries: &[(Seq, Entry)],
        target: &mut Self,
        target_has_consumers: bool,
        effects: &mut Effects,
    ) {
        self.tally.delivered += entries.len() as u64;
        self.tally.acknowledged += entries.len() as u64;
        for (seq, entry) in entries {
            // No part of a transaction may reach a consumer before all of it is durable.
            if let Some(position) = self.barrier.awaited_by(*seq) {
                effects.depend_on(position);
                target.hold_back_until_durable();
            }
            let source = match (entry.log, &entry.message) {
                (None | Some(Log::Scratch), Some(message)) => Source::Memory(message),
                _ => Source::Stored(self.queue, *seq),
            };
            let is_persistent = entry.log == Some(Log::Journal);
            target.append(entry.clone(), source, is_persistent, target_has_consumers, effects);
        }
        for (seq, entry) in entries {
            self.discard(*seq, entry, effects);
            self.release_claim(entry.group);
        }
    }

    /// Makes an empty queue strictly ordered, and restores it if the journal has it.
    pub(in crate::queue) fn open_strictly_ordered(
        &mut self,
        stored: Option<&StoredQueue<'_>>,
        epoch: u64,
        effects: &mut Effects,
    ) {
        self.is_strictly_ordered = true;
        match stored {
            Some(stored) => self.restore(stored, effects),
            None => self.define(effects),
        }
        self.next_seq = self.next_seq.max(epoch.min(MAX_EPOCH) * SEQS_PER_EPOCH);
        self.reserve_seqs(effects);
    }

    /// Creates entries for the messages that the journal has. The messages stay paged out.
    pub(in crate::queue) fn restore(&mut self, stored: &StoredQueue<'_>, effects: &mut Effects) {
        *self.paging.store_mut() = QueueStore::restored(self.queue);
        self.barrier = DurabilityBarrier::new(self.queue, stored.mark());
        for (seq, size, summary) in stored.messages() {
            let mut entry = Entry::recovered(size, summary);
            self.add_to_totals(seq, &entry);
            if entry.counts.is_dead_letter_pending() {
                let cause = Cause::Failed("failed just before a restart".into());
                self.dead_letter(seq, entry, cause, effects);
                continue;
            } else if self.is_strictly_ordered {
                entry.clear_ordering();
                self.backlog.push(seq, entry);
                continue;
            }
            let counts = &mut entry.counts;
            let due =
                summary.deliver_at.filter(|due| *due > effects.now.wall && counts.failures == 0);
            if summary.deliver_at.is_some() && due.is_none() {
                self.barrier.record_due(seq, effects);
            }
            let may_have_been_delivered = due.is_none() && seq < stored.mark();
            counts.redeliveries = counts.redeliveries.max(may_have_been_delivered.into());
            if let Some(key) = summary.last_value {
                self.last_values.insert(seq, key);
            }
            let due = due.map(|due| (due, Deferral::Scheduled));
            self.enqueue(seq, entry, due, summary.last_value.is_some(), effects);
        }
        self.next_seq = self.next_seq.max(stored.mark());
        self.restore_ages(stored.enqueue_times(), effects);
    }

    /// Adds a message to a strictly ordered queue.
    ///
    /// A persistent message is held until it is durable here. Otherwise a crash could put it back
    /// in the queue that it was transferred from after it has been delivered from this one.
    fn append(
        &mut self,
        mut entry: Entry,
        source: Source<'_>,
        is_persistent: bool,
        has_consumers: bool,
        effects: &mut Effects,
    ) {
        self.reserve_seqs(effects);
        let (seq, log) = (self.next_seq, Log::of(self.is_durable, is_persistent));
        entry.clear_ordering();
        entry.log = None;
        self.store(&mut entry, source, log, has_consumers, effects);
        if log == Log::Journal {
            self.hold_back_until_durable();
            self.record_history(seq, entry.counts, effects);
        }
        self.add_to_totals(seq, &entry);
        self.backlog.push(seq, entry);
    }

    /// Writes the next message to `log` if that is the journal, or if the message is to be paged out.
    #[inline]
    fn store(
        &mut self,
        entry: &mut Entry,
        source: Source<'_>,
        log: Log,
        is_needed_soon: bool,
        effects: &mut Effects,
    ) {
        if self.paging.should_page_out((entry.size(), log), is_needed_soon, &self.backlog, effects)
        {
            entry.message = None;
        }
        if log == Log::Journal || entry.message.is_none() {
            self.paging.store_mut().put(log, source, self.next_seq, effects);
            entry.log = Some(log);
        }
    }

    /// Puts a counted message into the backlog, or defers it until it is `due`.
    #[inline]
    fn enqueue(
        &mut self,
        seq: Seq,
        entry: Entry,
        due: Option<(Timestamp, Deferral)>,
        has_last_value_key: bool,
        effects: &mut Effects,
    ) {
        if let Some((due, deferral)) = due {
            self.defer(due, deferral, seq, entry, effects);
        } else if !has_last_value_key || self.keep_last_value(seq, &entry, effects) {
            self.backlog.push(seq, entry);
        }
    }

    fn add_to_totals(&mut self, seq: Seq, entry: &Entry) {
        self.next_seq = seq + 1;
        self.count += 1;
        self.bytes += entry.size();
    }

    #[inline]
    fn reserve_seqs(&mut self, effects: &mut Effects) {
        if self.is_durable {
            self.barrier.reserve_seqs(self.next_seq, effects);
        }
    }
}
