//! A session's consumers: adding them, collecting their deliveries, and passing on their settlements.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use ferrymq_jms::{
    ConsumerId, DetachReason, Enlistment, Event, MessageId, Refusal, Selector, Subscribe, Tag,
    TransactionId,
};
use ferrymq_store::Position;
use foldhash::HashMap;

use super::attachments;
use super::context::SessionContext;
use super::multi_queue::{MultiQueueConsumers, is_multi_queue};
use super::settlements::Settlement;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue::{Consumer, Queue, State, Taken};
use crate::quotas;

/// How soon a multi-queue consumer that waits for metadata is tried again.
const METADATA_RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Consumers {
    mailbox: Arc<Mailbox>,
    /// The consumers that have one queue or subscription.
    attached: HashMap<ConsumerId, Attachment>,
    multi_queue: Option<Box<MultiQueueConsumers>>,
    /// The consumers that were added since the last flush.
    new: Vec<ConsumerId>,
    /// The consumers whose queues have deliveries or other events for them.
    ready: VecDeque<ConsumerId>,
    /// The consumers whose next delivery waits for the journal to reach a position.
    held_back: Vec<(Position, ConsumerId)>,
}

struct Attachment {
    queue: Arc<Queue>,
    /// Deliveries wait for this journal position, so none precedes the subscription's confirmation.
    held_until: Position,
}

impl Consumers {
    pub(super) fn new(SessionContext { router, identity, .. }: &SessionContext) -> Self {
        let (attached, multi_queue, new, ready, held_back) = Default::default();
        let mailbox = Mailbox::new(identity.connection(), Arc::clone(router.resources.metadata()));
        Self { mailbox: mailbox.into(), attached, multi_queue, new, ready, held_back }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn len(&self) -> usize {
        self.attached.len() + self.multi_queue.as_ref().map_or(0, |consumers| consumers.len())
    }

    pub(super) fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    fn queue_of(&self, id: ConsumerId) -> Option<&Arc<Queue>> {
        self.attached.get(&id).map(|attachment| &attachment.queue)
    }

    /// Attaches a new consumer to its queue or subscription, which is created if necessary.
    pub(super) fn add(
        &mut self,
        context: &mut SessionContext,
        request: Subscribe,
    ) -> Result<ConsumerId, Refusal> {
        let SessionContext { router, identity, .. } = &*context;
        let limit = router.settings.limits().subscriptions;
        quotas::check_quota(self.len(), limit, "consumers on a connection", "subscriptions")?;
        attachments::check_request(router, identity, &request)?;
        let size = Consumer::BASE_SIZE + request.selector.as_ref().map_or(0, Selector::memory_size);
        router.resources.check_connection_metadata(self.attached.len() * size, size)?;
        if is_multi_queue(&request.address) {
            let multi_queue = self.multi_queue.get_or_insert_default();
            let id = multi_queue.add(context, &self.mailbox, request, &mut self.ready)?;
            return Ok(*self.new.push_mut(id));
        }
        let (id, queue) = attachments::attach(context, &self.mailbox, request)?;
        self.attached.insert(id, Attachment { queue, held_until: Position::MAX });
        self.new.push(id);
        Ok(id)
    }

    /// Holds back the new consumers' deliveries until the journal has reached `position`.
    #[inline]
    pub(super) fn hold_new_until(&mut self, position: Position) {
        for id in self.new.drain(..) {
            if let Some(attachment) = self.attached.get_mut(&id) {
                attachment.held_until = position;
            } else if let Some(multi_queue) = &mut self.multi_queue {
                multi_queue.hold_until(id, position);
            }
        }
    }

    /// Adds cancellations to `events`, and then deliveries until they fill `room` bytes.
    pub(super) fn collect(
        &mut self,
        context: &mut SessionContext,
        durable: Position,
        mut room: usize,
        events: &mut Vec<Event>,
    ) {
        let first_signal = self.ready.len();
        let cancelled = self.mailbox.collect(&mut self.ready);
        let released = self.held_back.extract_if(.., |(position, _)| *position <= durable);
        self.ready.extend(released.map(|(_, id)| id));
        if let Some(multi_queue) = &mut self.multi_queue {
            multi_queue.begin_collection(context, &mut self.ready, first_signal);
        }
        for id in cancelled {
            if let Some(Attachment { queue, .. }) = self.attached.remove(&id) {
                let reason = queue.lock().cancellation(id);
                events.extend(reason.map(|reason| Event::Cancelled(id, reason)));
            } else if let Some(multi_queue) = &mut self.multi_queue {
                events.extend(multi_queue.cancel_member(context, id, &mut self.ready));
            }
        }
        while room > 0
            && let Some(id) = self.ready.pop_front()
        {
            let taken = match (self.attached.get(&id), &mut self.multi_queue) {
                (Some(Attachment { held_until, .. }), _) if *held_until > durable => {
                    Taken { held_back: Some(*held_until), ..Taken::default() }
                }
                (Some(Attachment { queue, .. }), _) => context
                    .change()
                    .update(queue, |state, effects| state.take(id, durable, events, effects)),
                (None, Some(multi_queue)) => {
                    multi_queue.take(context, id, (durable, room), events, &mut self.held_back)
                }
                (None, None) => continue,
            };
            room = room.saturating_sub(taken.bytes);
            self.ready.extend(taken.has_more.then_some(id));
            self.held_back.extend(taken.held_back.map(|position| (position, id)));
        }
    }

    /// Returns how soon to collect again, if a consumer waits for something that gives no signal.
    pub(super) fn retry_in(&self) -> Option<Duration> {
        self.multi_queue.as_ref()?.awaits_metadata().then_some(METADATA_RETRY_INTERVAL)
    }

    /// Returns the first journal position that any consumer's delivery waits for.
    pub(super) fn held_back_until(&self) -> Option<Position> {
        self.held_back.iter().map(|(position, _)| *position).min()
    }

    pub(super) fn poll_ready(&self, has_room: bool, waker: &Waker) -> Poll<()> {
        if has_room && !self.ready.is_empty() { Poll::Ready(()) } else { self.mailbox.poll(waker) }
    }

    /// Applies settlements, with one update of the queue for each consumer.
    #[inline]
    pub(super) fn settle(
        &mut self,
        context: &mut SessionContext,
        mut settlements: Vec<Settlement>,
    ) {
        settlements.sort_by_key(|settlement| settlement.consumer);
        for run in settlements.chunk_by(|a, b| a.consumer == b.consumer) {
            let Some(queue) = self.queue_of(run[0].consumer) else {
                if let Some(multi_queue) = &mut self.multi_queue {
                    multi_queue.settle(context, run[0].consumer, run, &mut self.ready);
                }
                continue;
            };
            for Enlistment { transaction, .. } in run.iter().filter_map(|one| one.enlistment) {
                context.router.transactions.enlist(transaction, run[0].consumer, queue);
            }
            self.update(context, run[0].consumer, |state, effects| {
                for Settlement { consumer, tags, outcome, enlistment, .. } in run {
                    state.settle(*consumer, tags.clone(), outcome, *enlistment, effects);
                }
            });
        }
    }

    pub(super) fn grant(
        &mut self,
        context: &mut SessionContext,
        id: ConsumerId,
        credit: u32,
        drain: bool,
    ) {
        self.update(context, id, |state, effects| state.grant(id, credit, drain, effects));
        if let Some(multi_queue) = &mut self.multi_queue {
            multi_queue.grant(context, id, (credit, drain), &mut self.ready);
        }
    }

    pub(super) fn find_delivery(&mut self, id: ConsumerId, message: MessageId) -> Option<Tag> {
        match self.queue_of(id) {
            Some(queue) => queue.lock().find_delivery(id, message),
            None => self.multi_queue.as_mut()?.find_delivery(id, message),
        }
    }

    /// Is called when a transaction has been committed or rolled back.
    pub(super) fn end_transaction(&mut self, transaction: TransactionId, is_committed: bool) {
        if let Some(multi_queue) = &mut self.multi_queue {
            multi_queue.end_transaction(transaction, is_committed);
        }
    }

    /// Updates a consumer's queue, and forgets the consumer if the queue no longer knows it.
    fn update(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
        id: ConsumerId,
        update: impl FnOnce(&mut State, &mut Effects),
    ) {
        let Some(queue) = self.queue_of(id) else { return };
        let remains = router.update(queue, effects, |state, effects| {
            update(state, effects);
            state.knows(id)
        });
        if !remains {
            self.attached.remove(&id);
        }
    }

    /// Detaches a consumer. It stays listed while the connection `is_writing` deliveries that are
    /// settled by being written.
    pub(super) fn detach(
        &mut self,
        context: &mut SessionContext,
        id: ConsumerId,
        reason: DetachReason,
        is_writing: bool,
    ) {
        if let Some(queue) = self.queue_of(id) {
            if !attachments::detach(context, (id, queue), reason, is_writing, false) {
                self.attached.remove(&id);
            }
        } else if let Some(multi_queue) = &mut self.multi_queue {
            multi_queue.detach(context, id, reason, is_writing);
        }
    }

    pub(super) fn detach_all(
        &mut self,
        context: &mut SessionContext,
        reason: DetachReason,
        is_writing: bool,
    ) {
        let multi_queue = self.multi_queue.iter().flat_map(|consumers| consumers.ids());
        for id in self.attached.keys().copied().chain(multi_queue).collect::<Vec<_>>() {
            self.detach(context, id, reason, is_writing);
        }
    }
}
