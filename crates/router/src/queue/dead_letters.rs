//! Messages that must move to a dead-letter or expiry queue, and wait to be paged in first.

use std::collections::BTreeMap;

use ferrymq_jms::Message;
use ferrymq_store::Seq;

use super::entry::Entry;
use crate::dead_letters::Cause;
use crate::disk::Log;

/// A queue's outgoing dead letters. They leave in sequence order, so one that is paged out holds
/// back those after it.
#[derive(Default)]
pub(super) struct OutgoingDeadLetters(BTreeMap<Seq, (Entry, Cause)>);

impl OutgoingDeadLetters {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn insert(&mut self, seq: Seq, entry: Entry, cause: Cause) {
        self.0.insert(seq, (entry, cause));
    }

    pub(super) fn get_mut(&mut self, seq: Seq) -> Option<&mut Entry> {
        self.0.get_mut(&seq).map(|(entry, _)| entry)
    }

    /// Removes the first dead letter if it is in memory, with its message taken out of its entry.
    pub(super) fn pop_resident(&mut self) -> Option<(Seq, Entry, Message, Cause)> {
        let mut first = self.0.first_entry()?;
        let message = first.get_mut().0.message.take()?;
        let (seq, (entry, cause)) = first.remove_entry();
        Some((seq, entry, message, cause))
    }

    /// Returns the sequence number and size of each dead letter, and its log if it is paged out.
    pub(super) fn run(&self) -> impl Iterator<Item = (Seq, usize, Option<Log>)> {
        self.0.iter().map(|(seq, (entry, _))| (*seq, entry.size(), entry.paged_out_to()))
    }
}
