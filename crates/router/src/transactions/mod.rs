//! The transaction manager, which owns every open transaction and every XA branch.
//!
//! A client session holds only the ids of its transactions. A transaction keeps its messages until it
//! commits. Deliveries that were settled in it stay in their queues until then.

mod branch;
mod branches;
mod prepared;
mod restore;
mod transaction;

use std::sync::Arc;

use dashmap::DashMap;
use ferrymq_jms::{ConsumerId, Refusal, RequestId, TransactionId};

pub(crate) use self::branch::{Branch, BranchSummary, Decider};
pub(crate) use self::branches::{Branches, unknown_branch};
pub(crate) use self::restore::RestoredBranches;
pub(crate) use self::transaction::TRANSACTION_SIZE;
use self::transaction::Transaction;
use crate::Router;
use crate::counters::Counter;
use crate::effects::Effects;
use crate::publish::RoutedMessage;
use crate::queue::Queue;
use crate::resources::{Holding, Resources};
use crate::subscriptions::Publisher;

/// All open transactions. No other lock of the router is taken while an entry is locked.
#[derive(Default)]
pub(crate) struct TransactionManager {
    next_id: Counter,
    open: DashMap<TransactionId, Transaction, foldhash::fast::RandomState>,
}

impl TransactionManager {
    pub(crate) fn begin(&self, resources: &Resources) -> TransactionId {
        let id = self.new_id();
        self.open.insert(id, Transaction::new(resources));
        id
    }

    /// Returns what a transaction holds so far.
    pub(crate) fn holding(&self, id: TransactionId) -> Holding {
        self.open.get(&id).map(|transaction| transaction.holding()).unwrap_or_default()
    }

    /// Returns whether an open transaction has a message for `queue`.
    pub(crate) fn sends_to(&self, queue: &Queue) -> bool {
        self.open.iter().any(|transaction| transaction.sends_to(queue))
    }

    /// Returns whether a transaction is open, and nothing has been done in it.
    pub(crate) fn is_empty(&self, id: TransactionId) -> bool {
        self.open.get(&id).is_some_and(|transaction| transaction.is_empty())
    }

    /// Records that a consumer has settled a delivery in a transaction.
    pub(crate) fn enlist(&self, id: TransactionId, consumer: ConsumerId, queue: &Arc<Queue>) {
        self.open.get_mut(&id).iter_mut().for_each(|found| found.enlist(consumer, queue));
    }

    /// Adds messages to a transaction. They are dropped if the transaction has failed, or was rolled
    /// back while the send waited for memory. Messages beyond the sender's quota are refused.
    pub(crate) fn add_messages(
        &self,
        id: TransactionId,
        mut messages: impl Iterator<Item = RoutedMessage>,
        from: &[Publisher],
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        match self.open.get_mut(&id).filter(|transaction| transaction.failure.is_none()) {
            Some(mut transaction) => {
                messages.try_for_each(|message| transaction.add(message, from, router, effects))
            }
            None => Ok(()),
        }
    }

    /// Makes a transaction fail at its commit, and frees its messages.
    pub(crate) fn fail(&self, id: TransactionId, cause: &Refusal) {
        let messages = self.open.get_mut(&id).map(|mut transaction| {
            transaction.failure.get_or_insert_with(|| cause.clone());
            std::mem::take(&mut transaction.messages)
        });
        // The messages are freed outside the lock, which other transactions share.
        drop(messages);
    }

    /// Publishes a transaction's messages and applies its settlements in one journal batch. If that
    /// is not possible, the transaction is rolled back.
    pub(crate) fn commit(
        &self,
        id: TransactionId,
        request_id: RequestId,
        from: &[Publisher],
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        self.take(id).commit(id, request_id, from, router, effects)
    }

    /// Drops a transaction's messages and undoes its settlements.
    pub(crate) fn roll_back(&self, id: TransactionId, router: &Router, effects: &mut Effects) {
        if let Some((_, transaction)) = self.open.remove(&id) {
            transaction.roll_back(id, true, router, effects);
        }
    }

    /// Frees a transaction whose session was dropped without being closed.
    pub(crate) fn forget(&self, id: TransactionId) {
        self.open.remove(&id);
    }

    fn new_id(&self) -> TransactionId {
        TransactionId(self.next_id.add(1))
    }

    /// Removes a transaction from the open ones.
    fn take(&self, id: TransactionId) -> Transaction {
        self.open.remove(&id).expect("a transaction is open until it ends").1
    }
}
