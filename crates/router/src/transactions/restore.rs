//! Rebuilds the XA branches that a recovered journal has.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{ConsumerId, Message, Refusal, RequestId, SelectorInput, Target, TransactionId};
use ferrymq_store::{BranchRecord, Definition, QueueId, Seq, StoredQueue, Writer};
use tracing::{error, warn};

use super::branch::{Branch, State as BranchState};
use super::prepared::PreparedTransaction;
use super::transaction::Transaction;
use crate::change::Change;
use crate::publish::RoutedMessage;
use crate::queue::{NewEntry, Queue, State};
use crate::queue_store::QueueStore;
use crate::restore::for_each_message;
use crate::routing::Route;
use crate::subscriptions::Publisher;
use crate::{Router, dead_letters, schedules};

/// A branch's id in the journal, and the messages of one queue that it has acknowledged.
type BranchAcks = (QueueId, Vec<Range<Seq>>);

/// The branches of a journal that is being restored.
pub(crate) struct RestoredBranches {
    /// The transaction of each branch, by the branch's id in the journal.
    transactions: BTreeMap<QueueId, (TransactionId, Transaction)>,
    /// For each queue, the branches that have acknowledged some of its messages.
    acknowledged: BTreeMap<QueueId, Vec<BranchAcks>>,
}

impl RestoredBranches {
    pub(crate) fn new(router: &Router, journal: &Writer) -> Self {
        let (mut transactions, mut acknowledged) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for stored in journal.queues() {
            let Definition::Branch(record) = stored.definition() else { continue };
            let transaction = Transaction::new(&router.resources);
            transactions.insert(stored.id, (router.transactions.new_id(), transaction));
            for (queue, seqs) in
                record.acknowledged.iter().filter(|_| record.heuristic_commit.is_none())
            {
                acknowledged.entry(*queue).or_default().push((stored.id, seqs.clone()));
            }
        }
        Self { transactions, acknowledged }
    }

    /// Keeps a queue that has just been restored from delivering what branches have acknowledged.
    pub(crate) fn hold_acknowledged(
        &mut self,
        router: &Router,
        (queue, state): (&Arc<Queue>, &mut State),
        stored: &StoredQueue<'_>,
    ) {
        for (branch, ranges) in self.acknowledged.remove(&queue.id).unwrap_or_default() {
            let Some((id, transaction)) = self.transactions.get_mut(&branch) else { continue };
            let seqs = ranges.into_iter().flat_map(|range| {
                let from_start = stored.messages_from(range.start).map(|(seq, ..)| seq);
                from_start.take_while(move |seq| *seq < range.end)
            });
            let consumer = ConsumerId(router.ids.next());
            state.restore_prepared(consumer, *id, seqs);
            transaction.enlist(consumer, queue);
        }
    }

    /// Routes the branches' messages, now that all queues are back, and lists the branches.
    pub(crate) fn finish(
        mut self,
        change: &mut Change<'_>,
        journal: &Writer,
    ) -> Result<(), Refusal> {
        for stored in journal.queues() {
            let (Definition::Branch(record), Some((id, transaction))) =
                (stored.definition(), self.transactions.remove(&stored.id))
            else {
                continue;
            };
            let user = record.user.as_deref().map(|user| Publisher::User(user.into()));
            let client = record.client_id.as_deref().map(|id| Publisher::Client(id.into()));
            let from = user.into_iter().chain(client).collect();
            let branch = Branch::new(change.router, record.xid.parse()?, id, from);
            change.effects.tenant =
                record.user.as_deref().map(|user| change.router.tenants.get(user));
            let state = match record.heuristic_commit {
                Some(is_committed) => BranchState::Heuristic {
                    record: stored.id,
                    prepared: record.prepared,
                    is_committed,
                },
                None => {
                    warn!(xid = record.xid, "an XA branch is in doubt, and waits for its outcome");
                    let prepared = read(change, journal, (&stored, record), &branch, transaction)?;
                    BranchState::Prepared(prepared.into())
                }
            };
            change.router.branches.insert_restored(branch.restored(state));
        }
        change.effects.tenant = None;
        Ok(())
    }
}

/// Reads and routes the messages that a prepared branch has sent.
fn read(
    change: &mut Change<'_>,
    journal: &Writer,
    (stored, record): (&StoredQueue<'_>, &BranchRecord),
    branch: &Branch,
    mut transaction: Transaction,
) -> Result<PreparedTransaction, Refusal> {
    let (router, mut last_route) = (change.router, None::<Arc<Route>>);
    let size = stored.messages().map(|(_, size, _)| size as usize + Message::OVERHEAD).sum();
    let memory = router.branches.try_keep_in_memory(size);
    let damaged = for_each_message(journal, stored, |seq, mut message| {
        let index = record.subscriptions.partition_point(|(seqs, _)| seqs.end <= seq);
        let subscription = record.subscriptions.get(index).filter(|(seqs, _)| seqs.contains(&seq));
        let subscription = subscription.map(|(_, name)| name.as_str().into());
        let target = Target { destination: message.metadata().destination.clone(), subscription };
        let mut route = match last_route.take().filter(|last| last.target == target) {
            Some(last) => last,
            None => find_route(change, &target)?.into(),
        };
        last_route = Some(Arc::clone(&route));
        if let Some(schedule) = schedules::restore_unstarted(router, &message) {
            message = schedule;
        } else if memory.is_some() {
            let counted = router.memory().permit(0);
            message = Message::new(message.incoming().clone(), message.metadata().clone(), counted);
            message = message.unpinned();
        } else if route.is_filtered() {
            route = route.narrowed_to(&SelectorInput::new(&message, 0), &branch.from).into();
        }
        let size = message.encoded().len();
        let mut routed =
            RoutedMessage { request_id: RequestId(0), entry: NewEntry::new(message), route };
        transaction.add_to_totals(&routed, change.effects);
        match memory {
            Some(_) => transaction.keep_in_memory(&mut routed, size, &router.resources),
            None => routed.entry.leave_in(stored.id, seq),
        }
        transaction.push(routed);
        Ok(())
    })?;
    if damaged > 0 {
        error!(xid = record.xid, messages = damaged, "skipping an XA branch's damaged messages");
    }
    transaction.store = Some(QueueStore::restored(stored.id));
    let ranges = record.acknowledged.iter().flat_map(|(_, ranges)| ranges);
    let acknowledgements = ranges.map(|seqs| seqs.clone().count()).fold(0, usize::saturating_add);
    Ok(PreparedTransaction {
        transaction,
        prepared: record.prepared,
        acknowledgements,
        _memory: memory,
    })
}

/// Returns the route to a target, or to its dead-letter queue if the target can no longer be reached.
fn find_route(change: &mut Change<'_>, target: &Target) -> Result<Route, Refusal> {
    Route::find(change, target).or_else(|cause| {
        let destination = dead_letters::dlq_name(change.router, &target.destination);
        warn!("a commit of an XA branch will send a message to {destination}: {cause}");
        Route::find(change, &Target { destination, subscription: None })
    })
}
