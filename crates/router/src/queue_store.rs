//! Records the messages of one queue, or of one large transaction, in the journal and the scratch
//! log.

use std::sync::Arc;

use ferrymq_store::{Definition, QueueId, QueueOp, Seq};

use super::disk::Log;
use super::effects::{Effects, Source};
use super::tenants::Tenant;

/// A queue's identity in the logs. The queue is defined in a log when it first needs that log.
pub(super) struct QueueStore {
    pub(super) id: QueueId,
    /// The definition that has yet to be written to the journal. A queue that stays empty does not
    /// need to write it.
    definition: Option<Box<Definition>>,
    /// The user who is recorded with the definition.
    creator: Option<Arc<Tenant>>,
    /// Whether the queue is defined in each log, indexed by [`Log`].
    is_defined: [bool; 2],
}

impl QueueStore {
    /// Creates the store of a new queue. A queue without a definition does not survive a restart.
    pub(super) fn new(id: QueueId, definition: Option<Definition>) -> Self {
        Self { id, definition: definition.map(Box::new), creator: None, is_defined: [false; 2] }
    }

    pub(super) fn created_by(self, creator: Option<Arc<Tenant>>) -> Self {
        Self { creator, ..self }
    }

    /// Creates the store of a queue that was recovered from the journal.
    pub(super) fn restored(id: QueueId) -> Self {
        Self { id, definition: None, creator: None, is_defined: [true, false] }
    }

    /// Returns whether the queue is defined in `log`.
    pub(super) fn is_defined_in(&self, log: Log) -> bool {
        self.is_defined[log as usize]
    }

    /// Defines the queue in `log`, unless it is already defined there.
    pub(super) fn define(&mut self, log: Log, effects: &mut Effects) {
        if !std::mem::replace(&mut self.is_defined[log as usize], true) {
            let definition = self.definition.take_if(|_| log == Log::Journal);
            effects.record(
                log,
                QueueOp::Define(self.id, definition.unwrap_or(Definition::Transient.into())),
            );
            if let Some(creator) = self.creator.take_if(|_| log == Log::Journal) {
                effects.record(log, QueueOp::SetCreator(self.id, creator.name().into()));
            }
        }
    }

    /// Records in `log` that a message has joined the queue with the sequence number `seq`.
    pub(super) fn put(&mut self, log: Log, source: Source<'_>, seq: Seq, effects: &mut Effects) {
        self.define(log, effects);
        effects.record_enqueue(log, source, self.id, seq);
    }

    /// Gives the queue a new definition in the journal.
    pub(super) fn redefine(&mut self, definition: Definition, effects: &mut Effects) {
        self.is_defined[Log::Journal as usize] = true;
        effects.record(Log::Journal, QueueOp::Define(self.id, definition.into()));
    }

    /// Makes the queue transient. It keeps its messages for now, but does not survive a restart.
    pub(super) fn make_transient(&self, effects: &mut Effects) {
        if self.is_defined_in(Log::Journal) {
            effects.record(Log::Journal, QueueOp::Define(self.id, Definition::Transient.into()));
        }
    }

    /// Deletes the queue and its messages from each log in which it is defined.
    pub(super) fn delete(&mut self, effects: &mut Effects) {
        for (log, is_defined) in Log::BOTH.into_iter().zip(std::mem::take(&mut self.is_defined)) {
            if is_defined {
                effects.record(log, QueueOp::Delete(self.id));
            }
        }
    }
}
