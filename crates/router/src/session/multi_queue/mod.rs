//! Multi-queue consumers: those whose address is a queue wildcard or a list with a queue in it.
//!
//! The protocol sees one consumer. Each of its queues sees an ordinary consumer, called a *member*,
//! which has an id and tags of its own. `consumer` adds and removes the members, `turns` shares the
//! consumer's credit among them, and `deliveries` translates between the two kinds of tag.

mod consumer;
mod deliveries;
mod turns;

use std::collections::VecDeque;
use std::sync::Arc;

use ferrymq_jms::{
    Address, ConsumerId, DetachReason, Event, MessageId, Refusal, Subscribe, Tag, Target,
    TransactionId,
};
use ferrymq_store::Position;
use foldhash::{HashMap, HashSet};

use self::consumer::{MultiQueueConsumer, Owners};
use super::context::SessionContext;
use super::settlements::Settlement;
use crate::mailbox::Mailbox;
use crate::queue::Taken;

/// The multi-queue consumers of one session.
///
/// Methods that take `ready`, the session's list of consumers to serve, add to it the consumers that
/// may have become able to deliver.
#[derive(Default)]
pub(super) struct MultiQueueConsumers {
    by_id: HashMap<ConsumerId, MultiQueueConsumer>,
    owners: Owners,
    /// The consumers that can go on only when the metadata budget has room.
    awaiting_metadata: HashSet<ConsumerId>,
}

type Ready = VecDeque<ConsumerId>;

/// Returns whether a consumer of `address` reads from more than one queue, or may come to do so.
pub(super) fn is_multi_queue(address: &Address) -> bool {
    match address.targets() {
        [only] => is_queue_wildcard(only),
        targets => !targets.iter().all(is_plain_topic),
    }
}

pub(super) fn is_queue_wildcard(Target { destination, .. }: &Target) -> bool {
    !destination.kind().is_topic() && destination.is_pattern()
}

/// Returns whether a target is a topic, and not a named subscription of one.
pub(super) fn is_plain_topic(target: &Target) -> bool {
    target.destination.kind().is_topic() && target.subscription.is_none()
}

impl MultiQueueConsumers {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn awaits_metadata(&self) -> bool {
        !self.awaiting_metadata.is_empty()
    }

    /// Creates a consumer, and attaches it to all its queues that exist or that it names.
    pub(super) fn add(
        &mut self,
        context: &mut SessionContext,
        mailbox: &Arc<Mailbox>,
        request: Subscribe,
        ready: &mut Ready,
    ) -> Result<ConsumerId, Refusal> {
        let id = ConsumerId(context.router.ids.next());
        let mut consumer = MultiQueueConsumer::new(id, mailbox, request);
        if let Err(refusal) = consumer.attach(context, &mut self.owners) {
            consumer.detach(context, &mut self.owners, DetachReason::Clean, false);
            return Err(refusal);
        }
        consumer.become_ready(ready);
        self.by_id.insert(id, consumer);
        Ok(id)
    }

    /// Holds back a new consumer's deliveries until the journal has reached `position`.
    pub(super) fn hold_until(&mut self, id: ConsumerId, position: Position) {
        self.by_id.get_mut(&id).into_iter().for_each(|consumer| consumer.held_until = position);
    }

    /// Acts on the cancellation of a member. The consumer ends too, unless the member's queue had
    /// only matched a wildcard.
    pub(super) fn cancel_member(
        &mut self,
        context: &mut SessionContext,
        member: ConsumerId,
        ready: &mut Ready,
    ) -> Option<Event> {
        let id = *self.owners.get(&member)?;
        let consumer = self.by_id.get_mut(&id)?;
        let reason = consumer.cancel_member(&mut self.owners, member);
        consumer.become_ready(ready);
        if reason.is_some() || consumer.is_finished() {
            self.detach(context, id, DetachReason::Unsure, false);
        }
        reason.map(|reason| Event::Cancelled(id, reason))
    }

    /// Acts on the signals for these consumers and their members, which are among the ids in `ready`
    /// from the index `first` on. This is done even if the connection has no room for deliveries.
    pub(super) fn begin_collection(
        &mut self,
        context: &mut SessionContext,
        ready: &mut Ready,
        first: usize,
    ) {
        let mut signals = ready.split_off(first);
        signals.extend(self.awaiting_metadata.drain());
        for signal in signals {
            let id = self.owners.get(&signal).copied().unwrap_or(signal);
            let Some(consumer) = self.by_id.get_mut(&id) else {
                ready.push_back(signal);
                continue;
            };
            if id != signal {
                consumer.handle_signal(signal);
            } else if !consumer.join_announced(context, &mut self.owners) {
                self.awaiting_metadata.insert(id);
            }
            consumer.become_ready(ready);
        }
    }

    /// Adds about `room` bytes of a consumer's deliveries to `events`. The ids that must be signalled
    /// when the journal has reached a position are added to `held_back`.
    pub(super) fn take(
        &mut self,
        context: &mut SessionContext,
        id: ConsumerId,
        (durable, room): (Position, usize),
        events: &mut Vec<Event>,
        held_back: &mut Vec<(Position, ConsumerId)>,
    ) -> Taken {
        let Some(consumer) = self.by_id.get_mut(&id) else { return Taken::default() };
        let taken = consumer.take(context, (durable, room), events, held_back);
        if consumer.exceeds_metadata_share() {
            self.awaiting_metadata.insert(id);
        }
        taken
    }

    pub(super) fn grant(
        &mut self,
        context: &mut SessionContext,
        id: ConsumerId,
        (credit, drain): (u32, bool),
        ready: &mut Ready,
    ) {
        if let Some(consumer) = self.by_id.get_mut(&id) {
            consumer.grant(context, credit as usize, drain);
            consumer.become_ready(ready);
        }
    }

    pub(super) fn find_delivery(&mut self, id: ConsumerId, message: MessageId) -> Option<Tag> {
        self.by_id.get_mut(&id)?.deliveries.find(message)
    }

    /// Applies settlements that are all for the consumer `id`.
    pub(super) fn settle(
        &mut self,
        context: &mut SessionContext,
        id: ConsumerId,
        settlements: &[Settlement],
        ready: &mut Ready,
    ) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        consumer.settle(context, settlements);
        consumer.become_ready(ready);
        if consumer.is_finished() {
            self.detach(context, id, DetachReason::Clean, false);
        }
    }

    /// Is called when a transaction has been committed or rolled back.
    pub(super) fn end_transaction(&mut self, transaction: TransactionId, is_committed: bool) {
        for consumer in self.by_id.values_mut() {
            consumer.end_transaction(transaction, is_committed);
        }
    }

    /// Detaches a consumer from all its queues. It stays listed while the connection `is_writing`
    /// deliveries that are settled by being written.
    pub(super) fn detach(
        &mut self,
        context: &mut SessionContext,
        id: ConsumerId,
        reason: DetachReason,
        is_writing: bool,
    ) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        consumer.detach(context, &mut self.owners, reason, is_writing);
        if consumer.is_finished() {
            self.by_id.remove(&id);
            self.owners.shrink_to(2 * self.owners.len());
        }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = ConsumerId> {
        self.by_id.keys().copied()
    }
}
