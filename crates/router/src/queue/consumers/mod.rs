//! The consumers of a queue, and the order in which they are served.
//!
//! `dispatch` assigns messages to them, `settle` applies their outcomes, `timeouts` takes back what
//! they do not settle in time, and `inspect` answers questions about them.

mod consumer;
mod dispatch;
mod exclusive;
mod fallback;
mod inspect;
mod ready_list;
mod settle;
mod timeouts;
mod unacked;

use std::sync::Arc;

use ferrymq_jms::{Access, Condition, ConsumerId, DetachReason, Event, Message, Refusal};
use ferrymq_store::{DeliveryCounts, Position, Seq};
use ferrymq_system::Budget;
use foldhash::HashMap;

use self::consumer::Liveness;
pub(crate) use self::consumer::{Allowance, Consumer, MemberStatus, SharedRoom, Taken};
use self::dispatch::{DispatchResult, Dispatcher};
use self::exclusive::ExclusiveConsumers;
use self::ready_list::ReadyList;
use self::timeouts::Timeouts;
use super::backlog::QueuePosition;
use super::messages::Messages;
use super::paging::{Paging, Readers};
use crate::effects::Effects;
use crate::policy::Policy;

/// The set of a queue's consumers.
#[derive(Default)]
pub(super) struct Consumers {
    /// Whether the queue may have more than one consumer.
    is_shared: bool,
    by_id: HashMap<ConsumerId, Box<Consumer>>,
    /// How many consumers have not detached.
    attached: usize,
    ready: ReadyList,
    exclusive: ExclusiveConsumers,
    timeouts: Option<Box<Timeouts>>,
    /// The consumers that have asked to be told when no more messages are available.
    draining: Vec<ConsumerId>,
    /// The consumers that another connection has taken over from, and that have yet to be told.
    taken_over: Vec<ConsumerId>,

    fallbacks: Vec<ConsumerId>,
    /// Whether a consumer has attached or detached since the fallbacks were given the selectors.
    are_fallbacks_stale: bool,

    last_dispatch: DispatchResult,
}

impl Consumers {
    pub(super) fn new(is_shared: bool) -> Self {
        Self { is_shared, ..Self::default() }
    }

    /// Returns whether there is no consumer, not even a detached one that still has deliveries.
    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn attached_count(&self) -> usize {
        self.attached
    }

    /// Returns whether any attached consumer is not a fallback.
    pub(super) fn has_non_fallback(&self) -> bool {
        self.attached > self.fallbacks.len()
    }

    /// Returns whether the consumer is in the set, or has yet to be told that it was taken over.
    pub(super) fn knows(&self, id: ConsumerId) -> bool {
        self.by_id.contains_key(&id) || self.taken_over.contains(&id)
    }

    /// Returns whether the last dispatch stopped early, and must be continued.
    pub(super) fn is_dispatch_unfinished(&self) -> bool {
        self.last_dispatch.is_unfinished()
    }

    /// Returns whether a consumer must be tried again when the metadata budget has room.
    pub(super) fn awaits_metadata(&self) -> bool {
        self.last_dispatch.awaits_metadata()
    }

    #[inline]
    pub(super) fn readers(&self) -> Readers<'_> {
        let waiting = self.last_dispatch.waiting_for_disk();
        let rooms = waiting.iter().filter_map(|(id, _)| Some(self.by_id.get(id)?.room()));
        Readers { waiting, room: rooms.fold(0, usize::saturating_add), has_any: self.attached > 0 }
    }

    /// Returns the budget for the lag of a consumer's connection.
    pub(super) fn index_lag(&self) -> Option<&Arc<Budget>> {
        self.by_id.values().next().map(|consumer| consumer.index_lag())
    }

    /// Lets the consumers that found no message look again. They keep their place at the front.
    #[inline]
    pub(super) fn wake_idle(&mut self) {
        self.ready.wake_idle();
    }

    pub(super) fn attach(
        &mut self,
        mut consumer: Consumer,
        policy: &Policy,
    ) -> Result<(), Refusal> {
        let is_private = |consumer: &Consumer| consumer.access() == Access::Private;
        let has_private = self.exclusive.active().is_some_and(|id| is_private(&self.by_id[&id]));
        let competes = self.has_non_fallback() && !consumer.is_fallback();
        if competes && (!self.is_shared || has_private || is_private(&consumer)) {
            return Err(Condition::Locked.because("another consumer has it, and it is not shared"));
        }
        let id = consumer.id();
        consumer.follow_ack_timeout(policy.ack_timeout);
        self.exclusive.add(&consumer, policy);
        self.fallbacks.extend(consumer.is_fallback().then_some(id));
        self.record_consumers_changed();
        self.by_id.insert(id, consumer.into());
        self.attached += 1;
        self.mark_ready(id);
        Ok(())
    }

    /// Applies a changed `policy` to the consumers that the queue has already.
    pub(super) fn follow_policy(&mut self, policy: &Policy, effects: &Effects) {
        for id in self.by_id.keys().copied().collect::<Vec<_>>() {
            let consumer = self.by_id.get_mut(&id).expect("a listed consumer is in the set");
            consumer.follow_ack_timeout(policy.ack_timeout);
            consumer.start_ack_timer(effects.now.monotonic);
            self.schedule_ack_timer(id);
        }
        self.relist_exclusive(policy);
        self.record_consumers_changed();
    }

    /// Sets a consumer's credit, and recalls the assigned messages that exceed it.
    pub(super) fn grant(
        &mut self,
        id: ConsumerId,
        credit: usize,
        drain: bool,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let consumer = self.by_id.get_mut(&id).filter(|consumer| consumer.is_attached());
        let Some(consumer) = consumer else { return };
        consumer.set_credit(credit);
        self.recall(id, credit, messages, effects);
        self.draining.retain(|other| *other != id);
        self.draining.extend(drain.then_some(id));
        self.mark_ready(id);
    }

    /// Assigns messages to the consumers that have room. While `is_paused`, only browsers get any.
    pub(super) fn dispatch(
        &mut self,
        is_paused: bool,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        if self.timeouts.as_ref().is_some_and(|timeouts| timeouts.needs_review()) {
            self.review_unresponsive(messages, effects);
        }
        if self.exclusive.is_handing_over() {
            self.continue_hand_over(messages, effects);
        }
        Dispatcher::new(self, is_paused, messages, effects).run();
        for id in self.draining.iter().filter(|id| !self.last_dispatch.may_find_more(**id)) {
            self.by_id.get_mut(id).expect("a draining consumer is in the set").signal(effects);
        }
    }

    /// Stands in for a dispatch while the backlog has expired messages, or lacks replayed ones.
    pub(super) fn postpone_dispatch(&mut self) {
        self.last_dispatch = DispatchResult::postponed();
    }

    /// Turns a consumer's assigned messages into deliveries, and completes its drain if it has none.
    pub(super) fn take(
        &mut self,
        id: ConsumerId,
        durable: Position,
        events: &mut Vec<Event>,
        messages: &mut Messages,
        effects: &mut Effects,
    ) -> Taken {
        let Some(consumer) = self.by_id.get_mut(&id) else { return Taken::default() };
        let was_stalled = consumer.mark_active() == Liveness::Stalled;
        // Every change ends with a dispatch, so if nothing is assigned then nothing is available.
        if !consumer.has_assigned()
            && !was_stalled
            && self.draining.contains(&id)
            && !self.last_dispatch.may_find_more(id)
        {
            self.draining.retain(|other| *other != id);
            consumer.set_credit(0);
            events.push(Event::Drained(id));
        }
        messages.barrier_mut().release(durable);
        let taken = consumer.take(messages, events, effects);
        if consumer.start_ack_timer(effects.now.monotonic) {
            self.schedule_ack_timer(id);
        }
        self.mark_ready(id);
        taken
    }

    /// See [`State::take_in_order`](super::State::take_in_order).
    pub(super) fn take_in_order(
        &mut self,
        id: ConsumerId,
        durable: Position,
        messages: &mut Messages,
        send: impl FnMut(Seq, DeliveryCounts, &Message),
    ) -> Option<Position> {
        let consumer = self.by_id.get_mut(&id)?;
        messages.barrier_mut().release(durable);
        let held_back = consumer.take_in_order(messages, send);
        self.mark_ready(id);
        held_back
    }

    /// Moves a consumer's assigned messages from `messages` to `target`, and returns their number.
    pub(super) fn transfer(
        &mut self,
        id: ConsumerId,
        messages: &mut Messages,
        target: &mut Messages,
        target_has_consumers: bool,
        effects: &mut Effects,
    ) -> u64 {
        let Some(consumer) = self.by_id.get_mut(&id) else { return 0 };
        let (live, expired) = consumer.take_for_transfer(effects.now.wall);
        messages.transfer(&live, target, target_has_consumers, effects);
        expired.into_iter().for_each(|(seq, entry)| messages.expire_claimed(seq, entry, effects));
        self.mark_ready(id);
        live.len() as u64
    }

    /// Cancels an attached consumer that is on another connection than `successor`, if there is one.
    pub(super) fn take_over(
        &mut self,
        successor: &Consumer,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let is_replaced =
            |other: &&Consumer| other.is_attached() && !other.shares_connection_with(successor);
        let Some(replaced) = self.all().find(is_replaced) else { return };
        let id = replaced.id();
        replaced.signal_cancellation(effects);
        self.detach(id, DetachReason::Unsure, false, messages, effects);
        self.taken_over.push(id);
    }

    /// Returns whether the consumer was taken over, and forgets that it was.
    pub(super) fn remove_taken_over(&mut self, id: ConsumerId) -> bool {
        self.taken_over.extract_if(.., |other| *other == id).next().is_some()
    }

    /// Cancels and removes all consumers of a queue that is being deleted.
    pub(super) fn cancel_all(&mut self, effects: &mut Effects) {
        self.by_id.drain().for_each(|(_, consumer)| consumer.signal_cancellation(effects));
        (self.ready, self.exclusive, self.timeouts, self.draining, self.fallbacks) =
            Default::default();
    }

    /// Recalls all assigned messages, except for the copies that browsers have.
    pub(super) fn recall_all(&mut self, messages: &mut Messages, effects: &mut Effects) {
        let affected = self.non_browsers().filter(|consumer| consumer.has_assigned());
        for id in affected.map(Consumer::id).collect::<Vec<_>>() {
            self.recall(id, 0, messages, effects);
            self.mark_ready(id);
        }
    }

    /// Recalls the messages of consumers that have taken nothing for two sweeps, if their memory is
    /// needed. Returns whether another sweep must check a consumer again.
    pub(super) fn recall_from_stalled(
        &mut self,
        messages: &mut Messages,
        effects: &mut Effects,
    ) -> bool {
        let (mut stalled, mut has_suspect) = (Vec::new(), false);
        for consumer in self.by_id.values_mut() {
            match consumer.check_liveness(messages.paging_mut(), effects) {
                Some(Liveness::Stalled) => stalled.push(consumer.id()),
                Some(Liveness::Suspect) => has_suspect = true,
                Some(Liveness::Active) | None => {}
            }
        }
        stalled.into_iter().for_each(|id| self.recall(id, 0, messages, effects));
        has_suspect
    }

    /// Shrinks the consumers' messages below the sequence number `end`.
    pub(super) fn shrink_below(&mut self, end: Seq, paging: &mut Paging, effects: &mut Effects) {
        self.by_id.values_mut().for_each(|consumer| consumer.shrink_below(end, paging, effects));
    }

    /// Makes the next [`Self::shrink_below`] cover the deliveries that earlier calls have covered.
    pub(super) fn restart_sweep(&mut self) {
        self.by_id.values_mut().for_each(|consumer| consumer.unacked_mut().restart_sweep());
    }

    fn all(&self) -> impl Iterator<Item = &Consumer> + Clone {
        self.by_id.values().map(Box::as_ref)
    }

    fn get(&self, id: ConsumerId) -> Option<&Consumer> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    /// Takes a consumer that has detached out of the lists.
    fn unlist(&mut self, id: ConsumerId) {
        for list in [&mut self.draining, &mut self.fallbacks] {
            list.retain(|other| *other != id);
        }
        self.clean_lists();
        self.record_consumers_changed();
    }

    /// Removes consumers that have detached from the long lists, as far as that is needed.
    fn clean_lists(&mut self) {
        let Self { by_id, attached, ready, exclusive, .. } = self;
        let is_attached =
            |id: &ConsumerId| by_id.get(id).is_some_and(|consumer| consumer.is_attached());
        ready.clean(*attached, is_attached);
        if exclusive.clean(*attached, is_attached) {
            ready.wake_idle();
        }
    }

    fn record_consumers_changed(&mut self) {
        self.are_fallbacks_stale = true;
        self.timeouts.iter_mut().for_each(|timeouts| timeouts.record_consumers_changed());
    }

    fn non_browsers(&self) -> impl Iterator<Item = &Consumer> + Clone {
        self.all().filter(|consumer| !consumer.is_browser())
    }

    /// Returns whether an exclusive consumer keeps this consumer from being served.
    fn is_excluded(&self, id: ConsumerId) -> bool {
        self.exclusive.excludes(id)
    }

    /// Ends a change to a consumer: updates its permit, and adds it to the ready list if it has room
    /// and is not there already.
    fn mark_ready(&mut self, id: ConsumerId) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        consumer.update_permit();
        if consumer.become_ready() {
            self.ready.push_back(id, consumer.rank());
        }
    }

    /// Requeues all of a consumer's assigned messages, and cancels its reservations.
    fn recall_with_reserved(
        &mut self,
        id: ConsumerId,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        self.recall(id, 0, messages, effects);
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        for (position, group) in consumer.take_reserved() {
            messages.backlog_mut().unpark(position);
            messages.release_claim(Some(group));
        }
    }

    /// Requeues all but the first `keep` of a consumer's assigned messages.
    fn recall(
        &mut self,
        id: ConsumerId,
        keep: usize,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        for (seq, entry) in consumer.recall(keep) {
            if consumer.is_browser() {
                messages.backlog_mut().rewind_browser(id, QueuePosition::new(entry.priority, seq));
            } else {
                messages.release_claim(entry.group);
                messages.requeue(seq, entry, effects);
            }
        }
    }
}
