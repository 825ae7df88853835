//! The messages that one queue, or one large transaction, has on disk.

use super::disk::Log;
use super::effects::{Effects, Source};
use ferrymq_store::{Definition, QueueId, QueueOp, Seq};

pub(super) struct QueueStore {
    pub(super) id: QueueId,
    /// What the journal is to be told, which for an empty queue it never needs to be.
    definition: Option<Box<Definition>>,
    /// Which logs know of it.
    is_defined: [bool; 2],
}

impl QueueStore {
    /// Without a definition, it does not outlive the broker.
    pub(super) fn new(id: QueueId, definition: Option<Definition>) -> Self {
        Self { id, definition: definition.map(Box::new), is_defined: [false; 2] }
    }

    /// One that the journal already knows.
    pub(super) fn restored(id: QueueId) -> Self {
        Self { id, definition: None, is_defined: [true, false] }
    }

    pub(super) fn is_in(&self, log: Log) -> bool {
        self.is_defined[log as usize]
    }

    pub(super) fn define(&mut self, log: Log, effects: &mut Effects) {
        if !std::mem::replace(&mut self.is_defined[log as usize], true) {
            let definition = self.definition.take_if(|_| log == Log::Journal);
            effects.note(
                log,
                QueueOp::Define(self.id, definition.unwrap_or(Definition::Transient.into())),
            );
        }
    }

    pub(super) fn put(&mut self, log: Log, source: Source<'_>, seq: Seq, effects: &mut Effects) {
        self.define(log, effects);
        effects.note_arrival(log, source, self.id, seq);
    }

    /// Keeps its messages for now, though it no longer outlives the broker.
    pub(super) fn abandon(&self, effects: &mut Effects) {
        if self.is_in(Log::Journal) {
            effects.note(Log::Journal, QueueOp::Define(self.id, Definition::Transient.into()));
        }
    }

    pub(super) fn delete(&mut self, effects: &mut Effects) {
        for (log, is_defined) in Log::BOTH.into_iter().zip(std::mem::take(&mut self.is_defined)) {
            if is_defined {
                effects.note(log, QueueOp::Delete(self.id));
            }
        }
    }
}
