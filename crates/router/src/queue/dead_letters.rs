//! Messages that must move to a dead-letter or expiry queue, and wait to be paged in or for room in
//! the journal.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use ferrymq_jms::Message;
use ferrymq_store::{MIN_SHARED_SIZE, Seq};
use ferrymq_system::Permit;

use super::entry::Entry;
use super::tree_size;
use crate::dead_letters::{Cause, MoveBatch, PendingDeadLetter};
use crate::disk::Log;
use crate::resources::Resources;

/// About how many bytes the journal takes for a move, apart from the message, its names and its
/// reason.
const MOVE_SIZE: usize = 256;

/// A queue's outgoing dead letters. They leave in sequence order, so one that is paged out holds
/// back those after it.
#[derive(Default)]
pub(super) struct OutgoingDeadLetters {
    letters: BTreeMap<Seq, (Entry, Cause)>,
    reasons_size: usize,
    /// The letters that have come into memory since the last [`Self::shrink_waiting`].
    unshrunk: Vec<Seq>,
    /// How much room the first letter needs in the journal, if it was not there.
    awaited_room: Option<usize>,
    /// The [`MoveBatch`] of the letters that left last.
    last_batch: Weak<()>,
}

/// A dead letter that can move now.
pub(super) struct ReadyLetter {
    pub(super) seq: Seq,
    /// The letter's entry, without its message.
    pub(super) entry: Entry,
    pub(super) message: Message,
    pub(super) cause: Cause,
    pub(super) permits: Vec<Permit>,
    pub(super) batch: MoveBatch,
}

impl OutgoingDeadLetters {
    pub(super) fn len(&self) -> usize {
        self.letters.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.letters.is_empty()
    }

    /// Returns whether the letters wait for room in the journal.
    pub(super) fn is_blocked(&self) -> bool {
        self.awaited_room.is_some()
    }

    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        tree_size(&self.letters) + self.reasons_size
    }

    pub(super) fn insert(&mut self, seq: Seq, entry: Entry, cause: Cause) {
        self.reasons_size += reason_size(&cause);
        self.unshrunk.extend(entry.message.is_some().then_some(seq));
        self.letters.insert(seq, (entry, cause));
    }

    pub(super) fn contains(&self, seq: Seq) -> bool {
        self.letters.contains_key(&seq)
    }

    /// Puts a message that was read from disk back into its letter, if the letter is still here.
    pub(super) fn page_in(&mut self, seq: Seq, message: Message) {
        if let Some((entry, _)) = self.letters.get_mut(&seq) {
            entry.fill(message);
            self.unshrunk.push(seq);
        }
    }

    /// Calls `shrink` on the letters that came into memory and could not move at once. They would
    /// otherwise hold the memory that is needed to read the letter in front of them.
    pub(super) fn shrink_waiting(&mut self, mut shrink: impl FnMut(Seq, &mut Entry)) {
        for seq in std::mem::take(&mut self.unshrunk) {
            if let Some((entry, _)) = self.letters.get_mut(&seq) {
                shrink(seq, entry);
            }
        }
    }

    /// Makes the next [`Self::shrink_waiting`] cover all letters.
    pub(super) fn restart_shrinking(&mut self) {
        self.unshrunk = self.letters.keys().copied().collect();
    }

    pub(super) fn remove(&mut self, seq: Seq) -> Option<(Entry, Cause)> {
        let (entry, cause) = self.letters.remove(&seq)?;
        self.reasons_size -= reason_size(&cause);
        self.awaited_room.take_if(|_| self.letters.is_empty());
        Some((entry, cause))
    }

    /// Ends the wait for room in the journal if there is enough now.
    pub(super) fn check_room(&mut self, resources: &Resources) {
        self.awaited_room.take_if(|size| resources.try_reserve_journal(*size).is_some());
    }

    /// Returns whether the first letter waits only for another change to move the ones before it.
    #[inline]
    pub(super) fn awaits_earlier_batch(&self) -> bool {
        let first = self.letters.first_key_value().filter(|_| !self.is_blocked());
        first.is_some_and(|(_, (entry, _))| entry.message.is_some())
    }

    /// Removes the first dead letter, if it is in memory, the journal has room for it, and no other
    /// change is moving earlier ones. `pending` is what the current change is to move so far.
    pub(super) fn pop_ready(
        &mut self,
        resources: &Resources,
        pending: &[PendingDeadLetter],
    ) -> Option<ReadyLetter> {
        let (&seq, (entry, cause)) =
            self.letters.first_key_value().filter(|_| !self.is_blocked())?;
        let message = entry.message.as_ref()?;
        let batch = pending.last().map(|letter| Arc::clone(&letter.batch)).unwrap_or_default();
        if self.last_batch.upgrade().is_some_and(|last| !Arc::ptr_eq(&last, &batch)) {
            return None;
        }
        let size = journal_size(message) + reason_size(cause);
        let permits = if message.headers().persistent {
            resources.try_reserve_journal(size)
        } else {
            Some(Vec::new())
        };
        let Some(permits) = permits else {
            self.awaited_room = Some(size);
            return None;
        };
        let (mut entry, cause) = self.remove(seq)?;
        self.last_batch = Arc::downgrade(&batch);
        Some(ReadyLetter { seq, message: entry.message.take()?, entry, cause, permits, batch })
    }

    pub(super) fn iter_from(&self, seq: Seq) -> impl Iterator<Item = (Seq, &Entry)> {
        self.letters.range(seq..).map(|(seq, (entry, _))| (*seq, entry))
    }

    /// Returns the sequence number, the size and the log of the first letters, as far as they are
    /// paged out to the same log. All of them can move as soon as one fetch has read them.
    pub(super) fn run(&self) -> impl Iterator<Item = (Seq, usize, Option<Log>)> {
        let letters =
            self.iter_from(0).map(|(seq, entry)| (seq, entry.size(), entry.paged_out_to()));
        let first_log = self.iter_from(0).next().and_then(|(_, entry)| entry.paged_out_to());
        letters.take_while(move |(.., log)| *log == first_log)
    }
}

/// Returns about how many bytes the journal takes to move a message.
fn journal_size(message: &Message) -> usize {
    let size = message.encoded().len();
    let is_stored =
        size >= MIN_SHARED_SIZE && message.stored_frame(Log::Journal as usize).is_some();
    MOVE_SIZE + 2 * message.metadata().destination.name().len() + if is_stored { 0 } else { size }
}

fn reason_size(cause: &Cause) -> usize {
    if let Cause::Failed(reason) = cause { reason.capacity() } else { 0 }
}
