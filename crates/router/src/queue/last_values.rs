//! Last-value keys: of two messages in the backlog that have the same key, the older is dropped.

use std::collections::BTreeMap;

use ferrymq_store::{KeyHash, Seq, SeqMap};

use super::backlog::{Backlog, QueuePosition};
use super::tree_size;

/// An index of the messages that have a last-value key.
#[derive(Default)]
pub(super) struct LastValues {
    /// The key of each message that has one, including delivered and deferred messages.
    keys: SeqMap<u128>,
    /// For each key, the message that last joined the backlog. A hash table would double its memory at
    /// once, whatever the budget allows.
    latest: BTreeMap<u128, QueuePosition>,
}

impl LastValues {
    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        self.keys.heap_size() + tree_size(&self.latest)
    }

    pub(super) fn insert(&mut self, seq: Seq, key: KeyHash) {
        self.keys.insert(seq, u128::from_le_bytes(key));
    }

    pub(super) fn remove(&mut self, seq: Seq) {
        if !self.keys.is_empty()
            && let Some(key) = self.keys.remove(seq)
            && self.latest.get(&key).is_some_and(|position| position.seq() == seq)
        {
            self.latest.remove(&key);
        }
    }

    /// Returns the message in `backlog` that has the same key as the message `seq`.
    pub(super) fn same_key_in(&self, backlog: &Backlog, seq: Seq) -> Option<QueuePosition> {
        let position = self.latest.get(self.keys.get(seq)?)?;
        Some(*position).filter(|position| backlog.contains(*position))
    }

    /// Records that a message joins the backlog at `position`.
    pub(super) fn set_latest(&mut self, position: QueuePosition) {
        if let Some(key) = self.keys.get(position.seq()) {
            self.latest.insert(*key, position);
        }
    }
}
