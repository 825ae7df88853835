//! Last-value names: of two waiting messages with one name, the older is dropped.

use foldhash::HashMap;

use super::State;
use super::backlog::QueuePosition;
use super::entry::Entry;
use crate::effects::Effects;
use ferrymq_store::{KeyHash, Seq};

#[derive(Default)]
pub(super) struct LastValues {
    /// Of each message that has one, wherever it is.
    names: HashMap<Seq, KeyHash>,
    /// The last of each name to have joined the backlog.
    places: HashMap<KeyHash, QueuePosition>,
}

impl LastValues {
    pub(super) fn name(&mut self, seq: Seq, name: KeyHash) {
        self.names.insert(seq, name);
    }

    pub(super) fn forget(&mut self, seq: Seq) {
        if !self.names.is_empty()
            && let Some(name) = self.names.remove(&seq)
            && self.places.get(&name).is_some_and(|place| place.seq() == seq)
        {
            self.places.remove(&name);
        }
    }
}

impl State {
    /// The waiting message that has the same name.
    pub(super) fn rival(&self, seq: Seq) -> Option<QueuePosition> {
        let place = self.last_values.places.get(self.last_values.names.get(&seq)?)?;
        Some(*place).filter(|place| self.backlog.contains(*place))
    }

    /// Tells whether a message may join the backlog, and drops it or its rival as need be.
    pub(super) fn outranks_rival(
        &mut self,
        seq: Seq,
        entry: &Entry,
        effects: &mut Effects,
    ) -> bool {
        let Some(&name) = self.last_values.names.get(&seq) else { return true };
        match self.rival(seq) {
            Some(rival) if rival.seq() > seq => {
                self.discard(seq, entry, effects);
                return false;
            }
            Some(rival) => {
                let replaced = self.backlog.remove(rival).expect("a rival is waiting");
                self.discard(rival.seq(), &replaced, effects);
            }
            None => {}
        }
        self.last_values.places.insert(name, QueuePosition::new(entry.priority, seq));
        true
    }
}
