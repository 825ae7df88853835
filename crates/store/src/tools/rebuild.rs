//! Rebuilds as much of the ledger as possible from a journal with damaged gaps. If there are no
//! gaps, the result is the ledger that recovery builds.
//!
//! | What is lost | Result |
//! |---|---|
//! | A message | Its queues refer to the gap, and reading the message fails. |
//! | The operation that enqueued a message | The message is an orphan, and goes to a new queue. |
//! | A queue's definition | Its messages are kept in a lost-and-found queue. |
//! | Rows of the checkpoint | The rows are taken from a replay of the older segments. |

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use super::report::display_name;
use crate::checkpoint_record::CheckpointRecord;
use crate::ledger::{Ledger, Location, MessageRef};
use crate::recovery::ReplayEntry;
use crate::{Definition, QueueId, QueueOp, Seq};

/// Identifies a row of a checkpoint. Keys sort in the order in which a checkpoint writes its rows.
type RowKey = (Reverse<QueueId>, Seq);
const FIRST_ROW: RowKey = (Reverse(QueueId::MAX), 0);
const LAST_ROW: RowKey = (Reverse(0), Seq::MAX);

#[derive(Default)]
pub(super) struct LedgerRebuilder {
    pub(super) ledger: Ledger,
    /// Whether queue operations or checkpoint records may have been lost, and not only messages.
    may_lack_ops: bool,
    unnamed: BTreeSet<QueueId>,
    orphans: BTreeMap<Location, MessageRef>,
    /// Messages that a gap follows, and that may have been enqueued in more queues than are known.
    interrupted: Vec<MessageRef>,
    damaged_batch: Option<DamagedBatch>,
    /// The row after the last checkpoint row that has been replayed.
    next_row: Option<RowKey>,
    /// The ranges of checkpoint rows that may have been lost. The last range may still be open.
    lost_rows: Vec<Range<RowKey>>,
}

#[derive(Default)]
struct DamagedBatch {
    messages: Vec<MessageRef>,
    claimed: BTreeSet<Location>,
    /// The message that the most recent enqueue operation referred to.
    current: Option<MessageRef>,
}

impl LedgerRebuilder {
    /// Creates a rebuilder for a replay that does not start at a checkpoint.
    pub(super) fn without_checkpoint() -> Self {
        Self { may_lack_ops: true, ..Self::default() }
    }

    pub(super) fn apply(&mut self, entry: ReplayEntry) {
        self.track_damaged_batch(&entry);
        match entry {
            ReplayEntry::QueueOp(QueueOp::Enqueue(queue, _)) => self.ensure_queue(queue),
            ReplayEntry::QueueOp(QueueOp::Define(queue, ref definition)) => {
                self.restore_definition(queue, definition)
            }
            ReplayEntry::CheckpointRecord(CheckpointRecord::Queue(queue, ref definition, ..)) => {
                self.restore_definition(queue, definition);
            }
            ReplayEntry::CheckpointRecord(record @ CheckpointRecord::Messages(queue, _)) => {
                return self.apply_rows(queue, rows(queue, record));
            }
            ReplayEntry::CheckpointRecord(record @ CheckpointRecord::Committed(queue, _)) => {
                return self.put(queue, rows(queue, record));
            }
            _ => {}
        }
        entry.apply(&mut self.ledger);
    }

    pub(super) fn begin_damaged_batch(&mut self) {
        self.damaged_batch = Some(DamagedBatch::default());
    }

    pub(super) fn end_damaged_batch(&mut self) {
        let DamagedBatch { messages, claimed, .. } = self.damaged_batch.take().unwrap_or_default();
        let unclaimed =
            messages.into_iter().filter(|message_ref| !claimed.contains(&message_ref.location));
        self.orphans.extend(unclaimed.map(|message_ref| (message_ref.location, message_ref)));
    }

    /// Records a gap. An enqueue operation after the gap must never refer to the message before it.
    pub(super) fn lose_message(&mut self, gap: Location) {
        self.ledger.last_message = MessageRef { location: gap, ..MessageRef::default() };
        self.damaged_batch.iter_mut().for_each(|batch| batch.current = None);
    }

    pub(super) fn lose_ops(&mut self, in_checkpoint: bool) {
        self.may_lack_ops = true;
        self.interrupted.extend(self.damaged_batch.as_ref().and_then(|batch| batch.current));
        if in_checkpoint && self.lost_rows.last().is_none_or(|rows| rows.end != LAST_ROW) {
            self.lost_rows.push(self.next_row.unwrap_or(FIRST_ROW)..LAST_ROW);
        }
    }

    pub(super) fn lacks_part_of_checkpoint(&self) -> bool {
        !self.lost_rows.is_empty()
    }

    /// Fills the checkpoint's gaps from `history`, which is a replay of all segments. `exists`
    /// tells whether a message's segment is still there.
    pub(super) fn fill_from(&mut self, history: Self, exists: impl Fn(&MessageRef) -> bool) {
        let lacks_definitions = self.lost_rows.iter().any(|rows| rows.start == FIRST_ROW);
        for (id, index) in history.ledger.indexes {
            let refs = index.refs_from(0).filter(|(_, message_ref)| exists(message_ref));
            let is_known = self.ledger.indexes.contains_key(&id) && !self.unnamed.contains(&id);
            if index.definition == Definition::Transient {
                // The commit that transferred these messages may be in a segment that is gone.
                self.orphans
                    .extend(refs.map(|(_, message_ref)| (message_ref.location, message_ref)));
                continue;
            } else if !is_known && lacks_definitions && !history.unnamed.contains(&id) {
                self.ensure_queue(id);
                self.restore_definition(id, &index.definition);
                self.ledger.set_duplicates(id, index.duplicates.clone());
            }
            for (seq, message_ref) in refs {
                let is_lost = self.lost_rows.iter().any(|rows| rows.contains(&(Reverse(id), seq)));
                if is_lost && self.ledger.get(id, seq).is_none() {
                    self.ensure_queue(id);
                    self.ledger.put(id, [(seq, message_ref)].into_iter());
                }
            }
        }
    }

    /// Returns the ledger for a broker to start on, and the ids of the lost-and-found queues.
    pub(super) fn finish(
        mut self,
        is_fan_out: impl Fn(&MessageRef) -> bool,
    ) -> (Ledger, Vec<QueueId>) {
        let abandoned = self.ledger.indexes.iter().filter(|(_, index)| {
            let is_dead_letter_pending = |(_, message_ref): (_, MessageRef)| {
                message_ref.summary.attempts.is_dead_letter_pending()
            };
            index.definition == Definition::Transient
                && !index.refs_from(0).any(is_dead_letter_pending)
        });
        for id in abandoned.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.ledger.apply(&QueueOp::Delete(id));
        }
        if self.may_lack_ops {
            self.adopt_orphans(is_fan_out);
            self.rename_duplicates();
            for index in self.ledger.indexes.values_mut() {
                index.mark = index.mark.max(index.end());
            }
        }
        let has_messages =
            |id: &_| self.ledger.indexes.get(id).is_some_and(|index| index.len() > 0);
        let (kept, empty): (Vec<_>, _) = self.unnamed.into_iter().partition(has_messages);
        empty.into_iter().for_each(|id| self.ledger.apply(&QueueOp::Delete(id)));
        (self.ledger, kept)
    }

    fn track_damaged_batch(&mut self, entry: &ReplayEntry) {
        let Some(batch) = &mut self.damaged_batch else { return };
        match entry {
            ReplayEntry::Message(message_ref) => batch.messages.push(*message_ref),
            ReplayEntry::QueueOp(QueueOp::Enqueue(..)) => {
                batch.claimed.insert(self.ledger.last_message.location);
                batch.current = Some(self.ledger.last_message);
            }
            // A large transaction keeps its messages in a transient queue, which its commit
            // deletes.
            ReplayEntry::QueueOp(QueueOp::Delete(queue)) => {
                let index = self.ledger.indexes.get(queue).into_iter();
                let transient = index.filter(|index| index.definition == Definition::Transient);
                batch.messages.extend(
                    transient
                        .flat_map(|index| index.refs_from(0))
                        .map(|(_, message_ref)| message_ref),
                );
            }
            _ => {}
        }
    }

    fn apply_rows(&mut self, queue: QueueId, refs: Vec<(Seq, MessageRef)>) {
        if let Some(((first, _), (last, _))) = refs.first().zip(refs.last())
            && self.next_row <= Some((Reverse(queue), *first))
        {
            if let Some(open) = self.lost_rows.last_mut().filter(|rows| rows.end == LAST_ROW) {
                open.end = (Reverse(queue), *first);
            }
            self.next_row = Some((Reverse(queue), last + 1));
        }
        self.put(queue, refs);
    }

    fn put(&mut self, queue: QueueId, refs: Vec<(Seq, MessageRef)>) {
        if let Some(batch) = &mut self.damaged_batch {
            batch.claimed.extend(refs.iter().map(|(_, message_ref)| message_ref.location));
        }
        self.ensure_queue(queue);
        self.ledger.put(queue, refs.into_iter());
    }

    /// Defines a lost-and-found queue for an unknown id, if its definition may have been in a gap.
    fn ensure_queue(&mut self, queue: QueueId) {
        if self.may_lack_ops && !self.ledger.indexes.contains_key(&queue) {
            self.ledger.apply(&QueueOp::Define(queue, lost_and_found(queue).into()));
            self.unnamed.insert(queue);
        }
    }

    fn restore_definition(&mut self, queue: QueueId, definition: &Definition) {
        if let Some(index) = self.ledger.indexes.get_mut(&queue)
            && self.unnamed.remove(&queue)
        {
            index.definition = definition.clone();
        }
    }

    fn adopt_orphans(&mut self, is_fan_out: impl Fn(&MessageRef) -> bool) {
        for (_, message_ref) in self.ledger.indexes.values().flat_map(|index| index.refs_from(0)) {
            self.orphans.remove(&message_ref.location);
        }
        let copies = self.interrupted.drain(..).filter(is_fan_out);
        self.orphans.extend(copies.map(|message_ref| (message_ref.location, message_ref)));
        let queue = self.ledger.next_queue;
        self.ensure_queue(queue);
        self.ledger.put(queue, (0..).zip(self.orphans.values().copied()));
    }

    /// Renames the older of two queues with the same name. Its deletion was lost, and it must not
    /// hide the newer queue.
    fn rename_duplicates(&mut self) {
        let mut names = HashSet::new();
        for (&id, index) in self.ledger.indexes.iter_mut().rev() {
            if !names.insert(display_name(id, &index.definition)) {
                index.definition = lost_and_found(id);
                self.unnamed.insert(id);
            }
        }
    }
}

fn lost_and_found(queue: QueueId) -> Definition {
    Definition::Queue(format!("lost-and-found.{queue}"))
}

/// Returns the messages that a checkpoint record lists for `queue`.
fn rows(queue: QueueId, record: CheckpointRecord) -> Vec<(Seq, MessageRef)> {
    let mut ledger = Ledger::default();
    ledger.apply(&QueueOp::Define(queue, Definition::Transient.into()));
    record.apply(&mut ledger);
    ledger.indexes[&queue].refs_from(0).collect()
}
