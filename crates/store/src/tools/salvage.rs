//! Makes the best ledger that it can of a journal with gaps. Without gaps, it is the broker's.
//!
//! | Lost | and so |
//! |---|---|
//! | a message | the queues that had it point into the gap, and reading it fails |
//! | the note that put a message in a queue | the message is an orphan, for a queue of its own |
//! | a queue's definition | its messages are kept under a name that says so |
//! | rows of the checkpoint | they are taken from a replay of the older segments |

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use super::report::title;
use crate::ledger::{Item, Ledger, Location};
use crate::recovery::Entry;
use crate::statement::CheckpointRecord;
use crate::{Definition, MessageSummary, QueueId, QueueOp, Seq};

/// Sorts as a checkpoint restates messages.
type Row = (Reverse<QueueId>, Seq);
const FIRST_ROW: Row = (Reverse(QueueId::MAX), 0);
const LAST_ROW: Row = (Reverse(0), Seq::MAX);

#[derive(Default)]
pub(super) struct Salvage {
    pub(super) ledger: Ledger,
    /// Whether anything but messages may be lost.
    lacks_notes: bool,
    nameless: BTreeSet<QueueId>,
    orphans: BTreeMap<Location, Item>,
    /// Messages that may have gone to more queues than are known.
    interrupted: Vec<Item>,
    damaged_batch: Option<DamagedBatch>,
    /// The row after the last that the checkpoint has restated.
    restated: Option<Row>,
    /// Rows that the checkpoint may have had. The last range may still be open.
    lost_rows: Vec<Range<Row>>,
}

#[derive(Default)]
struct DamagedBatch {
    messages: Vec<Item>,
    claimed: BTreeSet<Location>,
    /// The message whose queues are being listed.
    current: Option<Item>,
}

impl Salvage {
    /// For a replay that starts at no checkpoint.
    pub(super) fn from_the_middle() -> Self {
        Self { lacks_notes: true, ..Self::default() }
    }

    pub(super) fn apply(&mut self, entry: Entry) {
        self.watch_batch(&entry);
        match entry {
            Entry::QueueOp(QueueOp::Enqueue(queue, _)) => self.presume(queue),
            Entry::QueueOp(QueueOp::Define(queue, ref definition)) => self.name(queue, definition),
            Entry::CheckpointRecord(CheckpointRecord::QueueIndex(queue, ref definition, ..)) => {
                self.name(queue, definition);
            }
            Entry::CheckpointRecord(statement @ CheckpointRecord::Messages(queue, _)) => {
                return self.restate(queue, rows(queue, statement));
            }
            Entry::CheckpointRecord(statement @ CheckpointRecord::Committed(queue, _)) => {
                return self.put(queue, rows(queue, statement));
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
        let unclaimed = messages.into_iter().filter(|item| !claimed.contains(&item.location));
        self.orphans.extend(unclaimed.map(|item| (item.location, item)));
    }

    /// A note that follows a gap must never get the message from before it.
    pub(super) fn lose_message(&mut self, gap: Location) {
        self.ledger.last_message = Item { location: gap, summary: MessageSummary::default() };
        self.damaged_batch.iter_mut().for_each(|batch| batch.current = None);
    }

    pub(super) fn lose_notes(&mut self, in_checkpoint: bool) {
        self.lacks_notes = true;
        self.interrupted.extend(self.damaged_batch.as_ref().and_then(|batch| batch.current));
        if in_checkpoint && self.lost_rows.last().is_none_or(|rows| rows.end != LAST_ROW) {
            self.lost_rows.push(self.restated.unwrap_or(FIRST_ROW)..LAST_ROW);
        }
    }

    pub(super) fn lacks_part_of_checkpoint(&self) -> bool {
        !self.lost_rows.is_empty()
    }

    /// Fills the checkpoint's gaps from a replay of all the segments that `exist`.
    pub(super) fn fill_from(&mut self, history: Self, exists: impl Fn(&Item) -> bool) {
        let lacks_definitions = self.lost_rows.iter().any(|rows| rows.start == FIRST_ROW);
        for (id, account) in history.ledger.accounts {
            let items = account.items_from(0).filter(|(_, item)| exists(item));
            let is_known = self.ledger.accounts.contains_key(&id) && !self.nameless.contains(&id);
            if account.definition == Definition::Transient {
                // The commit that moved them on may be in a segment that is gone.
                self.orphans.extend(items.map(|(_, item)| (item.location, item)));
                continue;
            } else if !is_known && lacks_definitions && !history.nameless.contains(&id) {
                self.presume(id);
                self.name(id, &account.definition);
                self.ledger.set_duplicates(id, account.duplicates.clone());
            }
            for (seq, item) in items {
                let is_lost = self.lost_rows.iter().any(|rows| rows.contains(&(Reverse(id), seq)));
                if is_lost && self.ledger.get(id, seq).is_none() {
                    self.presume(id);
                    self.ledger.put(id, [(seq, item)].into_iter());
                }
            }
        }
    }

    /// The ledger as a broker should start on it, and the queues that had to be named here.
    pub(super) fn finish(mut self, is_fan_out: impl Fn(&Item) -> bool) -> (Ledger, Vec<QueueId>) {
        let abandoned = self.ledger.accounts.iter().filter(|(_, account)| {
            let is_dead_letter_pending =
                |(_, item): (_, Item)| item.summary.attempts.is_dead_letter_pending();
            account.definition == Definition::Transient
                && !account.items_from(0).any(is_dead_letter_pending)
        });
        for id in abandoned.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.ledger.apply(&QueueOp::Delete(id));
        }
        if self.lacks_notes {
            self.adopt_orphans(is_fan_out);
            self.rename_namesakes();
            for account in self.ledger.accounts.values_mut() {
                account.mark = account.mark.max(account.end());
            }
        }
        let has_messages = |id: &_| self.ledger.accounts.get(id).is_some_and(|it| it.len() > 0);
        let (kept, empty): (Vec<_>, _) = self.nameless.into_iter().partition(has_messages);
        empty.into_iter().for_each(|id| self.ledger.apply(&QueueOp::Delete(id)));
        (self.ledger, kept)
    }

    fn watch_batch(&mut self, entry: &Entry) {
        let Some(batch) = &mut self.damaged_batch else { return };
        match entry {
            Entry::Message(item) => batch.messages.push(*item),
            Entry::QueueOp(QueueOp::Enqueue(..)) => {
                batch.claimed.insert(self.ledger.last_message.location);
                batch.current = Some(self.ledger.last_message);
            }
            // A large transaction's messages wait in such a queue, which its commit deletes.
            Entry::QueueOp(QueueOp::Delete(queue)) => {
                let account = self.ledger.accounts.get(queue).into_iter();
                let transient = account.filter(|it| it.definition == Definition::Transient);
                batch.messages.extend(transient.flat_map(|it| it.items_from(0)).map(|(_, it)| it));
            }
            _ => {}
        }
    }

    fn restate(&mut self, queue: QueueId, items: Vec<(Seq, Item)>) {
        if let Some(((first, _), (last, _))) = items.first().zip(items.last())
            && self.restated <= Some((Reverse(queue), *first))
        {
            if let Some(open) = self.lost_rows.last_mut().filter(|rows| rows.end == LAST_ROW) {
                open.end = (Reverse(queue), *first);
            }
            self.restated = Some((Reverse(queue), last + 1));
        }
        self.put(queue, items);
    }

    fn put(&mut self, queue: QueueId, items: Vec<(Seq, Item)>) {
        if let Some(batch) = &mut self.damaged_batch {
            batch.claimed.extend(items.iter().map(|(_, item)| item.location));
        }
        self.presume(queue);
        self.ledger.put(queue, items.into_iter());
    }

    /// Makes sure of a queue whose definition may have been in a gap.
    fn presume(&mut self, queue: QueueId) {
        if self.lacks_notes && !self.ledger.accounts.contains_key(&queue) {
            self.ledger.apply(&QueueOp::Define(queue, lost_and_found(queue).into()));
            self.nameless.insert(queue);
        }
    }

    fn name(&mut self, queue: QueueId, definition: &Definition) {
        if let Some(account) = self.ledger.accounts.get_mut(&queue)
            && self.nameless.remove(&queue)
        {
            account.definition = definition.clone();
        }
    }

    fn adopt_orphans(&mut self, is_fan_out: impl Fn(&Item) -> bool) {
        for (_, item) in self.ledger.accounts.values().flat_map(|it| it.items_from(0)) {
            self.orphans.remove(&item.location);
        }
        let copies = self.interrupted.drain(..).filter(is_fan_out);
        self.orphans.extend(copies.map(|item| (item.location, item)));
        let queue = self.ledger.next_queue;
        self.presume(queue);
        self.ledger.put(queue, (0..).zip(self.orphans.values().copied()));
    }

    /// A queue whose deletion is lost must not hide a later one of the same name.
    fn rename_namesakes(&mut self) {
        let mut names = HashSet::new();
        for (&id, account) in self.ledger.accounts.iter_mut().rev() {
            if !names.insert(title(id, &account.definition)) {
                account.definition = lost_and_found(id);
                self.nameless.insert(id);
            }
        }
    }
}

fn lost_and_found(queue: QueueId) -> Definition {
    Definition::Queue(format!("lost-and-found.{queue}"))
}

/// The messages that a statement on `queue` lists.
fn rows(queue: QueueId, statement: CheckpointRecord) -> Vec<(Seq, Item)> {
    let mut ledger = Ledger::default();
    ledger.apply(&QueueOp::Define(queue, Definition::Transient.into()));
    statement.apply(&mut ledger);
    ledger.accounts[&queue].items_from(0).collect()
}
