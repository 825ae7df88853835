//! The contents of one transaction: its messages, and the consumers that have settled in it.

use std::sync::Arc;

use ferrymq_jms::{Condition, ConsumerId, Refusal, RequestId, SelectorInput, TransactionId};
use ferrymq_store::{QueueOp, Seq};
use ferrymq_system::Permit;

use crate::Router;
use crate::change::Change;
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

pub(super) struct Transaction {
    pub(super) messages: Vec<RoutedMessage>,
    /// The number of messages that were sent. One element of `messages` can stand for many.
    pub(super) count: Seq,
    bytes: usize,
    /// Holds the messages that wait on disk, once there are any.
    pub(super) store: Option<QueueStore>,
    /// The consumers that have settled deliveries in the transaction, in order of id.
    pub(super) consumers: Vec<(ConsumerId, Arc<Queue>)>,
    /// The reason why the transaction can no longer commit.
    pub(super) failure: Option<Refusal>,
    /// The number of queue entries that the commit will create.
    entries: usize,
    /// Counts the transaction's own metadata, and reserves that of those entries.
    metadata: Permit,
    /// Reserves the journal's space for the messages that are still in memory.
    pub(super) space: Option<Permit>,
    /// Counts the messages against the sender's quota.
    pub(super) quota: Option<Permit>,
}

impl Transaction {
    pub(super) fn new(resources: &Resources) -> Self {
        let (messages, count, bytes, store, consumers, failure) = Default::default();
        let (entries, metadata, space, quota) =
            (0, resources.metadata().charge(TRANSACTION_SIZE), None, None);
        Self { messages, count, bytes, store, consumers, failure, entries, metadata, space, quota }
    }

    pub(super) fn holding(&self) -> Holding {
        Holding { bytes: self.bytes, entries: self.entries }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0 && self.consumers.is_empty() && self.failure.is_none()
    }

    pub(super) fn sends_to(&self, queue: &Queue) -> bool {
        self.messages.iter().any(|RoutedMessage { route, .. }| {
            route.queues.binary_search_by_key(&queue.id, |other| other.id).is_ok()
        })
    }

    pub(super) fn enlist(&mut self, consumer: ConsumerId, queue: &Arc<Queue>) {
        if let Err(index) = self.consumers.binary_search_by_key(&consumer, |(id, _)| *id) {
            self.consumers.insert(index, (consumer, Arc::clone(queue)));
            self.update_permit();
        }
    }

    pub(super) fn add(
        &mut self,
        mut message: RoutedMessage,
        from: &[Publisher],
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let (resources, (_, size)) = (&router.resources, message.entry.amount());
        effects.tenant.iter().try_for_each(|tenant| tenant.check_stored(size))?;
        self.count += 1;
        self.add_to_totals(&message, effects);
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
        self.push(message);
        Ok(())
    }

    /// Counts a message that is about to be [pushed](Self::push).
    pub(super) fn add_to_totals(&mut self, message: &RoutedMessage, effects: &Effects) {
        let (_, size) = message.entry.amount();
        if let Some(tenant) = effects.tenant.as_ref().filter(|tenant| tenant.limits_stored()) {
            self.quota = self.quota.take().or_else(|| tenant.stored_permit());
            self.quota.iter().for_each(|quota| quota.add(size));
        }
        self.bytes += size;
        self.entries += message.route.max_copies();
    }

    pub(super) fn push(&mut self, message: RoutedMessage) {
        let is_stored = message.entry.message().is_none();
        let last = self.messages.last_mut().filter(|last| Arc::ptr_eq(&last.route, &message.route));
        if !(is_stored && last.is_some_and(|last| last.entry.absorb(&message.entry))) {
            self.messages.push(message);
        }
        self.update_permit();
    }

    pub(super) fn keep_in_memory(
        &mut self,
        message: &mut RoutedMessage,
        size: usize,
        resources: &Resources,
    ) {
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

    /// Commits in one phase, or else rolls back.
    pub(super) fn commit(
        mut self,
        id: TransactionId,
        request_id: RequestId,
        from: &[Publisher],
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let committed = match self.failure.take() {
            Some(cause) => Err(cause),
            None => self.publish(id, request_id, from, None, &mut router.change(effects)),
        };
        committed.map_err(|cause| self.abort(id, &cause, router, effects))
    }

    /// Publishes the messages and applies the settlements, or else changes nothing.
    pub(super) fn publish(
        &mut self,
        transaction: TransactionId,
        request_id: RequestId,
        from: &[Publisher],
        ends_prepared: Option<&[QueueOp]>,
        change: &mut Change<'_>,
    ) -> Result<(), Refusal> {
        // The queues count the messages against the quota from here on.
        self.quota = None;
        self.messages.iter_mut().for_each(|message| message.request_id = request_id);
        let commit = TransactionCommit { transaction, consumers: &self.consumers, ends_prepared };
        match publish(change, &mut self.messages, from, PublishMode::Commit(&commit)).pop() {
            Some((_, cause)) => Err(cause),
            None => {
                self.delete_stored_messages(change.effects);
                Ok(())
            }
        }
    }

    /// Rolls back because of `cause`, and returns the refusal that tells the client so.
    pub(super) fn abort(
        self,
        id: TransactionId,
        cause: &Refusal,
        router: &Router,
        effects: &mut Effects,
    ) -> Refusal {
        self.roll_back(id, true, router, effects);
        Condition::RolledBack.because(format!("the transaction rolled back: {cause}"))
    }

    /// Drops the messages and undoes the settlements, as [`State::roll_back`] describes.
    ///
    /// [`State::roll_back`]: crate::queue::State::roll_back
    pub(super) fn roll_back(
        mut self,
        id: TransactionId,
        is_client_told: bool,
        router: &Router,
        effects: &mut Effects,
    ) {
        self.delete_stored_messages(effects);
        for (consumer, queue) in self.consumers {
            router.update(&queue, effects, |state, effects| {
                state.roll_back(consumer, id, is_client_told, effects)
            });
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
pub(super) fn page_out(
    routed: &mut RoutedMessage,
    store: &mut QueueStore,
    seq: Seq,
    from: &[Publisher],
    effects: &mut Effects,
) {
    let RoutedMessage { entry, route, .. } = routed;
    let Some(message) = entry.message() else { return };
    if route.is_filtered() {
        *route = route.narrowed_to(&SelectorInput::new(message, 0), from).into();
    }
    for log in Log::BOTH {
        if route.queues.iter().any(|queue| Log::of(queue.durable, entry.persistent) == log) {
            store.put(log, Source::Memory(message), seq, effects);
        }
    }
    entry.leave_in(store.id, seq);
}
