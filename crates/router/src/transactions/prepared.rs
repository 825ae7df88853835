//! The two phases of an XA branch: storing it, and then committing it or rolling it back.
//!
//! The journal has a prepared branch as a queue of its own. The queue's messages are the branch's
//! sends, and its definition lists the messages that the branch has acknowledged.

use std::collections::BTreeMap;
use std::ops::Range;

use ferrymq_jms::{Condition, Message, Refusal, RequestId, TransactionId};
use ferrymq_store::{BranchRecord, Definition, QueueId, QueueOp, Seq};
use ferrymq_system::Permit;

use super::Branch;
use super::transaction::{Transaction, page_out};
use crate::Router;
use crate::change::Change;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::publish::{self, RoutedMessage};
use crate::queue_store::QueueStore;

pub(super) struct PreparedTransaction {
    pub(super) transaction: Transaction,
    /// When it was prepared, in milliseconds since the Unix epoch.
    pub(super) prepared: i64,
    pub(super) acknowledgements: usize,
    /// Allows the messages to stay in memory, so that a commit need not read them back.
    pub(super) _memory: Option<Permit>,
}

impl PreparedTransaction {
    /// Prepares the transaction of `branch`, or else rolls it back.
    pub(super) fn new(
        mut transaction: Transaction,
        branch: &Branch,
        router: &Router,
        effects: &mut Effects,
    ) -> Result<Self, Refusal> {
        let mut record = branch.record(effects.now.wall.millis(), None);
        let checked = check(&mut transaction, branch, &mut router.change(effects));
        let checked = checked.and_then(|()| {
            hold_deliveries(&transaction, branch.transaction, &mut record, router, effects)
        });
        let acknowledgements = match checked {
            Ok(count) => count,
            Err(cause) => {
                return Err(transaction.abort(branch.transaction, &cause, router, effects));
            }
        };
        let in_memory = transaction.messages.iter().filter_map(|routed| routed.entry.message());
        let size = in_memory.map(|message| message.encoded().len() + Message::OVERHEAD).sum();
        let (prepared, memory) = (record.prepared, router.branches.try_keep_in_memory(size));
        transaction.messages.iter_mut().for_each(|routed| routed.entry.unpin());
        if router.disk.exists() {
            store(&mut transaction, branch, record, memory.is_some(), router, effects);
            router.disk.stage(effects);
            // Messages that stay in memory are written again by the commit.
            transaction.space.take_if(|_| memory.is_none());
        }
        Ok(Self { transaction, prepared, acknowledgements, _memory: memory })
    }

    /// Returns how many messages the branch has sent, and how many stored ones it has acknowledged.
    pub(super) fn counts(&self) -> (usize, usize) {
        let sends = self.transaction.messages.iter().map(|routed| routed.entry.amount().0).sum();
        (sends, self.acknowledgements)
    }

    /// Commits, and journals `heuristic` in the same batch. This fails, having changed nothing, only
    /// if a destination can no longer be reached.
    pub(super) fn commit(
        &mut self,
        branch: &Branch,
        heuristic: Option<QueueOp>,
        change: &mut Change<'_>,
    ) -> Result<(), Refusal> {
        let ops = self.ending_ops(heuristic);
        self.transaction.publish(branch.transaction, RequestId(0), &branch.from, Some(&ops), change)
    }

    /// Rolls back, and journals `heuristic` in the same batch.
    pub(super) fn roll_back(
        self,
        id: TransactionId,
        heuristic: Option<QueueOp>,
        change: &mut Change<'_>,
    ) {
        let is_client_told = heuristic.is_none();
        for op in self.ending_ops(heuristic) {
            change.effects.record(Log::Journal, op);
        }
        self.transaction.roll_back(id, is_client_told, change.router, change.effects);
    }

    /// Returns the operations that end the branch in the journal, if the broker has one.
    fn ending_ops(&self, heuristic: Option<QueueOp>) -> Vec<QueueOp> {
        let Some(store) = &self.transaction.store else { return Vec::new() };
        [QueueOp::Delete(store.id)].into_iter().chain(heuristic).collect()
    }
}

/// Makes all the checks of a commit, because the second phase must not fail.
fn check(
    transaction: &mut Transaction,
    branch: &Branch,
    change: &mut Change<'_>,
) -> Result<(), Refusal> {
    transaction.failure.take().map_or(Ok(()), Err)?;
    change.router.branches.check_room(change.router, branch)?;
    // The check adds the messages to the quota, so the transaction must not count them meanwhile.
    let quota = transaction.quota.take().map(|quota| (quota.budget().clone(), quota.bytes()));
    publish::check_room(change, &mut transaction.messages, &branch.from)?;
    transaction.quota = quota.map(|(budget, bytes)| budget.charge(bytes));
    Ok(())
}

/// Makes the queues keep the deliveries that were settled in the transaction. Lists in `record` those
/// that the journal has, and returns their number.
fn hold_deliveries(
    transaction: &Transaction,
    id: TransactionId,
    record: &mut BranchRecord,
    router: &Router,
    effects: &mut Effects,
) -> Result<usize, Refusal> {
    let mut by_queue = BTreeMap::<QueueId, Vec<Seq>>::new();
    for (consumer, queue) in &transaction.consumers {
        let seqs = router.update(queue, effects, |state, effects| {
            (!state.has_timed_out_in(*consumer, id)).then(|| state.prepare(*consumer, id, effects))
        });
        let reason = || format!("{queue} has taken a message back after its ack_timeout");
        let seqs = seqs.ok_or_else(|| Condition::TimedOut.because(reason()))?;
        by_queue.entry(queue.id).or_default().extend(seqs);
    }
    let count = by_queue.values().map(Vec::len).sum();
    record.acknowledged = by_queue.into_iter().map(|(queue, seqs)| (queue, ranges(seqs))).collect();
    Ok(count)
}

fn ranges(mut seqs: Vec<Seq>) -> Vec<Range<Seq>> {
    seqs.sort_unstable();
    seqs.chunk_by(|seq, next| seq + 1 == *next)
        .map(|run| run[0]..run[0] + run.len() as Seq)
        .collect()
}

/// Journals the messages that are still in memory, and then the branch's `record`.
fn store(
    Transaction { messages, store, .. }: &mut Transaction,
    branch: &Branch,
    mut record: BranchRecord,
    stays_in_memory: bool,
    router: &Router,
    effects: &mut Effects,
) {
    let (store, mut next) =
        (store.get_or_insert_with(|| QueueStore::new(router.ids.next(), None)), 1);
    for routed in messages {
        let seqs = routed.entry.stored_seqs().unwrap_or(next..next + 1);
        next = seqs.end;
        let may_leave = |RoutedMessage { entry, .. }: &RoutedMessage| {
            let size = entry.amount().1 + effects.unstaged_size(Log::Scratch);
            !stays_in_memory && !entry.starts_schedule && router.resources.may_spill(size)
        };
        if may_leave(routed) {
            page_out(routed, store, seqs.start, &branch.from, effects);
        } else if let Some(message) = routed.entry.message()
            && routed.entry.persistent
            && !routed.route.target.destination.kind().is_temporary()
        {
            store.put(Log::Journal, Source::Memory(message), seqs.start, effects);
        }
        match (routed.route.target.subscription.as_deref(), record.subscriptions.last_mut()) {
            (Some(name), Some((run, last))) if run.end == seqs.start && last == name => {
                run.end = next
            }
            (Some(name), _) => record.subscriptions.push((seqs, name.into())),
            (None, _) => {}
        }
    }
    store.redefine(Definition::Branch(record.into()), effects);
}
