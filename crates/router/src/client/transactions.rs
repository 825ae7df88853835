//! Transactions, which live in their connection until they commit.

use std::sync::Arc;

use ferrymq_jms::{Condition, ConsumerId, Refusal, RequestId, TransactionId};

use super::ClientSession;
use crate::memory::Pressure;
use crate::post::{Commit, Mode, RoutedMessage};
use crate::queue::Queue;
use crate::stash::QueueStore;
use ferrymq_store::Seq;

/// A transaction larger than this is taken to be slow, and so lets go of its read buffers.
const PINNED_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Transaction {
    batch_messages: Vec<RoutedMessage>,
    /// The count and size of its messages.
    messages: Seq,
    bytes: usize,
    /// Those of them that wait on disk.
    stash: Option<QueueStore>,
    /// Those that have settled within it. Their queues keep the deliveries.
    consumers: Vec<(ConsumerId, Arc<Queue>)>,
    /// Why it cannot commit.
    failure: Option<Refusal>,
    /// The client has ended it, and it only waits its turn.
    sealed: bool,
}

impl ClientSession {
    pub(super) fn new_transaction(&mut self) -> TransactionId {
        let id = TransactionId(self.next_transaction);
        self.next_transaction += 1;
        self.transactions.insert(id, Transaction::default());
        id
    }

    pub(super) fn open_transaction(
        &mut self,
        id: TransactionId,
    ) -> Result<&mut Transaction, Refusal> {
        let open = self.transactions.get_mut(&id).filter(|transaction| !transaction.sealed);
        open.ok_or_else(|| Condition::UnknownTransaction.because("no such transaction is open"))
    }

    pub(super) fn seal(&mut self, id: TransactionId) -> Result<(), Refusal> {
        self.open_transaction(id).map(|transaction| transaction.sealed = true)
    }

    pub(super) fn enlist(
        &mut self,
        id: TransactionId,
        consumer: ConsumerId,
    ) -> Result<(), Refusal> {
        let queue = self.consumers.get(&consumer).map(|handle| Arc::clone(&handle.queue));
        let consumers = &mut self.open_transaction(id)?.consumers;
        if let Err(index) = consumers.binary_search_by_key(&consumer, |(known, _)| *known)
            && let Some(queue) = queue
        {
            consumers.insert(index, (consumer, queue));
        }
        Ok(())
    }

    /// The transaction may have been rolled back while the send waited for memory.
    pub(super) fn add_to_transaction(
        &mut self,
        id: TransactionId,
        batch_messages: impl Iterator<Item = RoutedMessage>,
    ) {
        let open = self.transactions.get_mut(&id).filter(|it| it.failure.is_none());
        let Some(transaction) = open else { return };
        let memory = &self.router.memory;
        for mut routed in batch_messages {
            let (_, size) = routed.new_entry.amount();
            transaction.bytes += size;
            transaction.messages += 1;
            // Nothing could move it later, so under pressure it keeps nothing in memory.
            let allowance = match memory.pressure() {
                Pressure::Low => memory.limit() / 8,
                Pressure::Crowded => memory.allowance(Pressure::Crowded),
                Pressure::Tight | Pressure::High | Pressure::Full => 0,
            };
            if (transaction.bytes > allowance || transaction.stash.is_some()) && memory.may_spill()
            {
                let stash = transaction
                    .stash
                    .get_or_insert_with(|| QueueStore::new(self.router.ids.add(1), None));
                routed.stash(stash, transaction.messages, &self.identities, &mut self.effects);
                let last = transaction.batch_messages.last_mut();
                let last = last.filter(|last| Arc::ptr_eq(&last.route, &routed.route));
                if last.is_some_and(|last| last.new_entry.absorb(&routed.new_entry)) {
                    continue;
                }
            } else if transaction.bytes > PINNED_BYTES {
                routed.new_entry.unpin(memory);
            }
            transaction.batch_messages.push(routed);
        }
    }

    pub(super) fn note_refused_send(
        &mut self,
        transaction: Option<TransactionId>,
        refusal: &Refusal,
    ) {
        if refusal.condition == Condition::Gone {
            // A reply to a requester that has left must not make its responder retry for ever.
            self.router.count_drop(refusal);
        } else if let Some(transaction) = transaction.and_then(|id| self.transactions.get_mut(&id))
        {
            transaction.failure.get_or_insert_with(|| refusal.clone());
            transaction.batch_messages = Vec::new();
        }
    }

    pub(super) fn carry_out_commit(
        &mut self,
        id: TransactionId,
        request_id: RequestId,
    ) -> Result<(), Refusal> {
        self.apply_settlements(request_id.0);
        let Some(Transaction { batch_messages, consumers, failure, .. }) =
            self.transactions.get_mut(&id)
        else {
            unreachable!("a sealed transaction stays until its commit");
        };
        let behind_refusal =
            self.fatal.map(|_| Condition::RolledBack.because("a send was refused"));
        let failure = failure.take().or(behind_refusal).or_else(|| {
            batch_messages.iter_mut().for_each(|routed| routed.request_id = request_id);
            let commit = Commit { transaction: id, consumers };
            let mut full = self.router.post(
                batch_messages,
                &self.identities,
                Mode::Commit(&commit),
                &mut self.effects,
            );
            full.pop().map(|(_, refusal)| refusal)
        });
        if let Some(cause) = failure {
            self.roll_back(id);
            return Err(
                Condition::RolledBack.because(format!("the transaction rolled back: {cause}"))
            );
        }
        self.remove_transaction(id);
        Ok(())
    }

    pub(super) fn roll_back(&mut self, id: TransactionId) {
        for (consumer, queue) in self.remove_transaction(id).consumers {
            self.router.update(&queue, &mut self.effects, |state, effects| {
                state.roll_back(consumer, id, effects);
            });
        }
    }

    fn remove_transaction(&mut self, id: TransactionId) -> Transaction {
        let mut transaction = self.transactions.remove(&id).unwrap_or_default();
        if let Some(stash) = &mut transaction.stash {
            stash.delete(&mut self.effects);
        }
        transaction
    }

    pub(super) fn roll_back_open(&mut self) {
        let open = self.transactions.iter().filter(|(_, transaction)| !transaction.sealed);
        for id in open.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.roll_back(id);
        }
    }
}
