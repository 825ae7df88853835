//! The queue of what is on its way to one other node.
//!
//! Its messages leave strictly by number, so one number tells the other node which it already has.
//! Priority, expiry, delay and groups are therefore left to that node, and no number is used twice.

use ferrymq_jms::{ConsumerId, Headers, Message};

use super::State;
use super::consumer::{Attention, Unacked};
use super::entry::{Entry, NewEntry};
use super::figures::QueueStats;
use crate::dead_letters::Cause;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use ferrymq_store::{DeliveryCounts, Position, QueueOp, Seq, StoredQueue};

/// How many numbers the journal is told of in advance.
const LEASE: Seq = 1 << 32;

/// Each millisecond of an epoch stands for this many numbers, so that a node that is restored from
/// a backup goes on above all that it has used since.
const NUMBERS_PER_EPOCH: Seq = 1 << 18;
/// Keeps the numbers within a [`QueuePosition`](super::backlog::Place), whatever the clock says.
const LAST_EPOCH: u64 = (1 << 42) - (1 << 36);

impl Entry {
    /// Forgets all that could make it leave out of turn.
    pub(super) fn flatten(&mut self) {
        (self.priority, self.expires, self.group) = (Headers::DEFAULT_PRIORITY, None, None);
        (self.closes_group, self.is_dead_letter) = (false, false);
    }
}

impl State {
    /// Makes a new queue an outbox, with what the journal has of it.
    pub(crate) fn open_outbox(
        &mut self,
        stored: Option<&StoredQueue<'_>>,
        epoch: u64,
        effects: &mut Effects,
    ) {
        (self.abroad.is_outbox, self.books) = (true, QueueStats::unlisted());
        match stored {
            Some(stored) => self.restore(stored, effects),
            None => self.define(effects),
        }
        self.next_seq = self.next_seq.max(epoch.min(LAST_EPOCH) * NUMBERS_PER_EPOCH);
        self.lease_numbers(effects);
    }

    pub(super) fn post_arrival(&mut self, new_entry: &NewEntry, effects: &mut Effects) {
        new_entry.for_each(|entry, source| {
            self.post_entry(entry, source, new_entry.persistent, effects)
        });
    }

    /// A persistent message leaves only once it is durable here. Otherwise a crash could put it
    /// back in its queue while the other node has it too.
    pub(super) fn post_entry(
        &mut self,
        mut entry: Entry,
        source: Source<'_>,
        persistent: bool,
        effects: &mut Effects,
    ) {
        self.lease_numbers(effects);
        self.upkeep.note_arrival(effects.now.monotonic);
        let (seq, log) = (self.next_seq, Log::of(self.durable, persistent));
        entry.flatten();
        entry.message.take_if(|_| self.is_for_disk(entry.size as usize, false));
        entry.home = (log == Log::Journal || entry.message.is_none()).then_some(log);
        if entry.home.is_some() {
            self.paging.stash.put(log, source, seq, effects);
        }
        if log == Log::Journal {
            self.hold_back_until_durable();
            if entry.attempts != DeliveryCounts::default() {
                effects.note(log, QueueOp::Attempt(self.id, seq, entry.attempts));
            }
        }
        self.count(seq, &entry);
        self.backlog.push(seq, entry);
    }

    /// Shows `send` the link's next messages, whose numbers are their tags. Returns the position
    /// that the rest wait for, if they do.
    pub(crate) fn take_outbound(
        &mut self,
        id: ConsumerId,
        durable: Position,
        mut send: impl FnMut(Seq, DeliveryCounts, &Message),
    ) -> Option<Position> {
        let link = self.consumers.get_mut(&id)?;
        self.gates.open(durable);
        let mut held_back = None;
        while let Some((seq, mut entry)) = link.outbox.pop_front_if(|(seq, _)| {
            held_back = self.gates.holding_back(*seq);
            held_back.is_none()
        }) {
            let message = entry.message.as_ref().expect("only what is in memory is dispatched");
            send(seq, entry.attempts, message);
            let id = message.metadata().id;
            self.paging.evict_delivered(&mut entry);
            link.outbox_bytes -= entry.size();
            link.held_bytes += entry.size();
            link.held.insert(seq, Unacked { seq, id, entry });
        }
        link.attention = Attention::Present;
        link.signalled = held_back.is_some();
        self.line_up(id);
        held_back
    }

    /// How many messages it has, and the number that the next will get.
    pub(crate) fn outbox_extent(&self) -> (usize, Seq) {
        (self.messages, self.next_seq)
    }

    /// Dead-letters all that it has, which no link may be holding.
    pub(crate) fn empty_outbox(&mut self, reason: &str, effects: &mut Effects) {
        while let Some(place) = self.backlog.first()
            && let Some(entry) = self.backlog.remove(place)
        {
            self.exile(place.seq(), entry, Cause::Failed(reason.into()), effects);
        }
    }

    #[inline]
    fn lease_numbers(&mut self, effects: &mut Effects) {
        if self.durable && self.next_seq + LEASE / 2 >= self.gates.mark() {
            self.hold_back_until_durable();
            self.gates.note_seen(self.next_seq + LEASE);
            self.set_mark(self.next_seq + LEASE, effects);
        }
    }
}
