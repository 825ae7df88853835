//! What a queue asks of the world, and how the router sees to it.

use std::ptr;
use std::sync::Arc;
use std::task::Waker;

use ferrymq_jms::Message;
use parking_lot::MutexGuard;

use super::Router;
use super::dead_letters::PendingDeadLetter;
use super::disk::Log;
use super::queue::{Queue, State};
use ferrymq_store::{Position, QueueId, QueueOp, Record, Seq};
use ferrymq_system::clock::Now;

/// Gathered while queues are locked.
pub(super) struct Effects {
    pub(super) now: Now,
    entries: [Entries; 2],
    pub(super) wakers: Vec<Waker>,
    pub(super) dead_letters: Vec<PendingDeadLetter>,
    pub(super) expired: u64,
}

/// What is for one log.
#[derive(Default)]
struct Entries {
    records: Vec<Record>,
    /// The index of the message that the next [`QueueOp::Enqueue`] would refer to.
    last_message: Option<usize>,
    /// Once this is durable, so is all that was staged from here.
    position: Position,
    /// The size of all messages ever recorded.
    bytes: usize,
}

/// Where a log gets a message from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Memory(&'a Message),
    /// It already has it, under this number.
    Stashed(QueueId, Seq),
}

impl Effects {
    pub(super) fn new(now: Now) -> Self {
        let (entries, wakers, dead_letters) = Default::default();
        Self { now, entries, wakers, dead_letters, expired: 0 }
    }

    pub(super) fn note(&mut self, log: Log, note: QueueOp) {
        self.entries[log as usize].records.push(Record::QueueOp(note));
    }

    /// Notes that a queue has a message, which is recorded once for all queues that get it in a row.
    pub(super) fn note_arrival(&mut self, log: Log, source: Source<'_>, queue: QueueId, seq: Seq) {
        let Entries { records, last_message, bytes, .. } = &mut self.entries[log as usize];
        match (source, records.last_mut()) {
            (Source::Memory(message), _) => {
                let last = last_message.map(|index| &records[index]);
                if !matches!(last, Some(Record::Message(it)) if ptr::eq(it.metadata(), message.metadata()))
                {
                    *last_message = Some(records.len());
                    *bytes += message.encoded().len() + Message::OVERHEAD;
                    records.push(Record::Message(message.clone()));
                }
                records.push(Record::QueueOp(QueueOp::Enqueue(queue, seq)));
            }
            (Source::Stashed(stash, next), Some(Record::Transfer { from, seqs, to, first }))
                if (*from, seqs.end, *to, *first + seqs.end - seqs.start)
                    == (stash, next, queue, seq) =>
            {
                seqs.end += 1;
            }
            (Source::Stashed(from, next), _) => {
                records.push(Record::Transfer {
                    from,
                    seqs: next..next + 1,
                    to: queue,
                    first: seq,
                });
            }
        }
    }

    /// Notes that a message is done with, in one range with its predecessor if it can.
    pub(super) fn note_removal(&mut self, log: Log, queue: QueueId, seq: Seq) {
        match self.entries[log as usize].records.last_mut() {
            Some(Record::QueueOp(QueueOp::Remove(of, seqs))) if (*of, seqs.end) == (queue, seq) => {
                seqs.end += 1;
            }
            _ => self.note(log, QueueOp::Remove(queue, seq..seq + 1)),
        }
    }

    /// Notes that a stored message's delay is over, in one range with its predecessor if it can.
    pub(super) fn note_due(&mut self, queue: QueueId, seq: Seq) {
        match self.entries[Log::Journal as usize].records.last_mut() {
            Some(Record::QueueOp(QueueOp::Due(of, seqs))) if (*of, seqs.end) == (queue, seq) => {
                seqs.end += 1;
            }
            _ => self.note(Log::Journal, QueueOp::Due(queue, seq..seq + 1)),
        }
    }

    pub(super) fn position(&self, log: Log) -> Position {
        self.entries[log as usize].position
    }

    /// Makes what follows depend on another's record in the journal.
    pub(super) fn depend_on(&mut self, position: Position) {
        let ours = &mut self.entries[Log::Journal as usize].position;
        *ours = position.max(*ours);
    }

    /// The size of all messages that were ever recorded in a log from here.
    pub(super) fn bytes(&self, log: Log) -> usize {
        self.entries[log as usize].bytes
    }
}

impl Router {
    /// Changes one queue, and sees to all that follows from it.
    pub(super) fn update<R>(
        &self,
        queue: &Arc<Queue>,
        effects: &mut Effects,
        change: impl FnOnce(&mut State, &mut Effects) -> R,
    ) -> R {
        let mut state = queue.lock();
        let result = change(&mut state, effects);
        self.unlock(&[queue], [state], effects);
        self.run_deferred(effects);
        result
    }

    /// Ends a change to `queues`: dispatches, and stages all its records as one. That happens
    /// under their locks, so the journal has each queue's history in its true order.
    pub(super) fn unlock<'a>(
        &self,
        queues: &[&Arc<Queue>],
        mut states: impl AsMut<[MutexGuard<'a, State>]>,
        effects: &mut Effects,
    ) {
        for state in states.as_mut() {
            state.dispatch(effects);
        }
        self.stage(effects);
        for (queue, state) in queues.iter().zip(states.as_mut()) {
            state.staged_at(effects.position(Log::Journal), self.durable(Log::Journal));
            if let Some(disk) = &self.disk
                && let Some(fetch) = state.next_fetch(effects.now.monotonic)
            {
                disk.fetch(queue, fetch);
            }
            self.changes.note(queue, state);
            if let Some(network) = &self.network
                && state.take_news(queue.subscription().is_some())
            {
                network.stir(queue, effects);
            }
            if let Some(alarm) = state.update_deadline(effects.now) {
                self.timers.set(queue, alarm);
            }
        }
    }

    /// Does what must wait until no lock is held.
    pub(super) fn run_deferred(&self, effects: &mut Effects) {
        while !effects.dead_letters.is_empty() {
            self.dead_letter_pending(std::mem::take(&mut effects.dead_letters), effects);
        }
        self.stage(effects);
        if effects.expired > 0 {
            self.counts.expired.add(std::mem::take(&mut effects.expired));
        }
        effects.wakers.drain(..).for_each(Waker::wake);
    }

    pub(super) fn stage(&self, effects: &mut Effects) {
        let Some(disk) = &self.disk else { return };
        for (log, entries) in Log::BOTH.into_iter().zip(&mut effects.entries) {
            if !entries.records.is_empty() {
                entries.position = disk.log(log).stage(std::mem::take(&mut entries.records));
                entries.last_message = None;
            }
        }
    }
}
