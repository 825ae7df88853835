//! The transaction manager, which owns every open transaction.
//!
//! A client session holds only the ids of its transactions. A transaction keeps its messages until it
//! commits. Deliveries that were settled in it stay in their queues until then.

use std::sync::Arc;

use dashmap::DashMap;
use ferrymq_jms::{Condition, ConsumerId, Refusal, RequestId, SelectorInput, TransactionId};
use ferrymq_store::Seq;
use ferrymq_system::Permit;

use crate::Router;
use crate::counters::Counter;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::publish::{PublishMode, RoutedMessage, TransactionCommit, publish};
use crate::queue::Queue;
use crate::queue_store::QueueStore;
use crate::resources::{ENTRY_SIZE, Holding, Resources};
use crate::subscriptions::Publisher;

/// A transaction that is larger than this is assumed to be slow, so its messages are copied out of
/// their read buffers.
const MAX_PINNED_BYTES: usize = 256 << 10;

/// The memory for an empty transaction, with its entries in the manager and in its session.
pub(crate) const TRANSACTION_SIZE: usize = 2 * size_of::<Transaction>() + 64;

/// All open transactions. No other lock of the router is taken while an entry is locked.
#[derive(Default)]
pub(crate) struct TransactionManager {
    next_id: Counter,
    open: DashMap<TransactionId, Transaction, foldhash::fast::RandomState>,
}

struct Transaction {
    messages: Vec<RoutedMessage>,
    /// The number of messages that were sent. One element of `messages` can stand for many.
    count: Seq,
    bytes: usize,
    /// Holds the messages that wait on disk, once there are any.
    store: Option<QueueStore>,
    /// The consumers that have settled deliveries in the transaction, in order of id.
    consumers: Vec<(ConsumerId, Arc<Queue>)>,
    /// The reason why the transaction can no longer commit.
    failure: Option<Refusal>,
    /// The number of queue entries that the commit will create.
    entries: usize,
    /// Counts the transaction's own metadata, and reserves that of those entries.
    metadata: Permit,
    /// Reserves the journal's space for the messages that are still in memory.
    space: Option<Permit>,
    /// Counts the messages against the sender's quota.
    quota: Option<Permit>,
}

impl TransactionManager {
    pub(crate) fn begin(&self, resources: &Resources) -> TransactionId {
        let id = TransactionId(self.next_id.add(1));
        self.open.insert(id, Transaction::new(resources));
        id
    }

    /// Returns what a transaction holds so far.
    pub(crate) fn holding(&self, id: TransactionId) -> Holding {
        let holding = |found: &Transaction| Holding { bytes: found.bytes, entries: found.entries };
        self.open.get(&id).map(|transaction| holding(&transaction)).unwrap_or_default()
    }

    /// Returns whether an open transaction has a message for `queue`.
    pub(crate) fn sends_to(&self, queue: &Queue) -> bool {
        let has_queue = |message: &RoutedMessage| {
            message.route.queues.binary_search_by_key(&queue.id, |other| other.id).is_ok()
        };
        self.open.iter().any(|transaction| transaction.messages.iter().any(has_queue))
    }

    /// Records that a consumer has settled a delivery in a transaction.
    pub(crate) fn enlist(&self, id: TransactionId, consumer: ConsumerId, queue: &Arc<Queue>) {
        if let Some(mut transaction) = self.open.get_mut(&id)
            && let Err(index) = transaction.consumers.binary_search_by_key(&consumer, |(id, _)| *id)
        {
            transaction.consumers.insert(index, (consumer, Arc::clone(queue)));
            transaction.update_permit();
        }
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
        let (_, mut transaction) =
            self.open.remove(&id).expect("a transaction is open until it ends");
        // The queues count the messages against the quota from here on.
        transaction.quota = None;
        let Transaction { messages, consumers, failure, .. } = &mut transaction;
        let failure = failure.take().or_else(|| {
            messages.iter_mut().for_each(|message| message.request_id = request_id);
            let mode = PublishMode::Commit(&TransactionCommit { transaction: id, consumers });
            publish(&mut router.change(effects), messages, from, mode).pop().map(|(_, cause)| cause)
        });
        let Some(cause) = failure else {
            transaction.delete_stored_messages(effects);
            return Ok(());
        };
        transaction.roll_back(id, router, effects);
        Err(Condition::RolledBack.because(format!("the transaction rolled back: {cause}")))
    }

    /// Drops a transaction's messages and undoes its settlements.
    pub(crate) fn roll_back(&self, id: TransactionId, router: &Router, effects: &mut Effects) {
        if let Some((_, transaction)) = self.open.remove(&id) {
            transaction.roll_back(id, router, effects);
        }
    }

    /// Frees a transaction whose session was dropped without being closed.
    pub(crate) fn forget(&self, id: TransactionId) {
        self.open.remove(&id);
    }
}

impl Transaction {
    fn new(resources: &Resources) -> Self {
        let (messages, count, bytes, store, consumers, failure) = Default::default();
        let (entries, metadata, space, quota) =
            (0, resources.metadata().charge(TRANSACTION_SIZE), None, None);
        Self { messages, count, bytes, store, consumers, failure, entries, metadata, space, quota }
    }

    fn add(
        &mut self,
        mut message: RoutedMessage,
        from: &[Publisher],
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let (resources, (_, size)) = (&router.resources, message.entry.amount());
        if let Some(tenant) = effects.tenant.as_ref().filter(|tenant| tenant.limits_stored()) {
            tenant.check_stored(size)?;
            self.quota = self.quota.take().or_else(|| tenant.stored_permit());
            self.quota.iter().for_each(|quota| quota.add(size));
        }
        self.bytes += size;
        self.count += 1;
        self.entries += message.route.queues.len();
        // Nothing pages a transaction's messages out later, so it keeps few in memory that is needed.
        let memory = resources.memory();
        let allowance = match memory.is_crowded_for(memory.limit() / 8) {
            false => memory.limit() / 8,
            true if memory.is_crowded() => 0,
            true => memory.limit() / 128,
        };
        let is_stored = (self.bytes > allowance || self.store.is_some())
            && (effects.has_reserved_scratch
                || resources.may_spill(size + effects.unstaged_size(Log::Scratch)));
        if is_stored {
            let store = self.store.get_or_insert_with(|| QueueStore::new(router.ids.next(), None));
            page_out(&mut message, store, self.count, from, effects);
        } else {
            self.keep_in_memory(&mut message, size, resources);
        }
        let last = self.messages.last_mut().filter(|last| Arc::ptr_eq(&last.route, &message.route));
        if !(is_stored && last.is_some_and(|last| last.entry.absorb(&message.entry))) {
            self.messages.push(message);
        }
        self.update_permit();
        Ok(())
    }

    fn keep_in_memory(&mut self, message: &mut RoutedMessage, size: usize, resources: &Resources) {
        if self.bytes > MAX_PINNED_BYTES || resources.memory().is_crowded() {
            message.entry.unpin();
        }
        if message.entry.persistent
            && let Some(space) = resources.space(Log::Journal)
        {
            let permit = self.space.get_or_insert_with(|| space.budget().charge(0));
            if self.bytes > permit.bytes() {
                permit.add(2 * size + self.bytes / 4);
            }
        }
    }

    /// The permit grows in steps, so that most sends do not touch the budget.
    fn update_permit(&mut self) {
        let size = TRANSACTION_SIZE
            + self.messages.capacity() * size_of::<RoutedMessage>()
            + self.consumers.capacity() * size_of::<(ConsumerId, Arc<Queue>)>()
            + self.entries * ENTRY_SIZE / 2;
        if size > self.metadata.bytes() {
            self.metadata.resize(size + size / 8);
        }
    }

    fn roll_back(mut self, id: TransactionId, router: &Router, effects: &mut Effects) {
        self.delete_stored_messages(effects);
        for (consumer, queue) in self.consumers {
            router.update(&queue, effects, |state, effects| state.roll_back(consumer, id, effects));
        }
    }

    fn delete_stored_messages(&mut self, effects: &mut Effects) {
        if let Some(store) = &mut self.store {
            store.delete(effects);
        }
    }
}

/// Writes a message to each log that its queues use, and drops it from memory. Selectors are
/// evaluated first, while the message can still be read.
fn page_out(
    routed: &mut RoutedMessage,
    store: &mut QueueStore,
    seq: Seq,
    from: &[Publisher],
    effects: &mut Effects,
) {
    let RoutedMessage { entry, route, .. } = routed;
    let Some(message) = entry.message() else { return };
    if route.unfiltered < route.queues.len() {
        *route = route.narrowed_to(&SelectorInput::new(message, 0), from).into();
    }
    for log in Log::BOTH {
        if route.queues.iter().any(|queue| Log::of(queue.durable, entry.persistent) == log) {
            store.put(log, Source::Memory(message), seq, effects);
        }
    }
    entry.leave_in(store.id, seq);
}
