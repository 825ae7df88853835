//! Dispatch: assigning the messages of the backlog to the ready consumers, by their priority and
//! then round-robin.

use std::mem::take;

use ferrymq_jms::{ConsumerId, Selector};

use super::Consumers;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::backlog::QueuePosition;
use crate::queue::entry::{Entry, GroupId};
use crate::queue::messages::Messages;
use crate::queue::{MAX_STEPS_PER_LOCK, earlier};

/// What a dispatch left undone.
#[derive(Default)]
pub(super) struct DispatchResult {
    /// Whether the dispatch stopped early, so as not to hold the queue's lock for long.
    is_unfinished: bool,
    /// Whether no dispatch ran, because messages have yet to expire from the backlog or to be
    /// replayed into it.
    is_postponed: bool,
    /// Whether a consumer was passed over because its deliveries take too much scarce metadata.
    awaits_metadata: bool,
    /// The consumers whose next message is paged out, each with the position of that message.
    waiting_for_disk: Vec<(ConsumerId, QueuePosition)>,
}

/// One run of dispatch.
pub(super) struct Dispatcher<'a> {
    consumers: &'a mut Consumers,
    is_paused: bool,
    messages: &'a mut Messages,
    effects: &'a mut Effects,
    /// How many more messages this run may skip before it gives up the queue's lock.
    steps_left: usize,
}

impl DispatchResult {
    pub(super) fn postponed() -> Self {
        Self { is_postponed: true, ..Self::default() }
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.is_unfinished
    }

    pub(super) fn awaits_metadata(&self) -> bool {
        self.awaits_metadata
    }

    pub(super) fn waiting_for_disk(&self) -> &[(ConsumerId, QueuePosition)] {
        &self.waiting_for_disk
    }

    /// Returns whether the backlog may have a message for the consumer that was not assigned yet.
    pub(super) fn may_find_more(&self, id: ConsumerId) -> bool {
        self.is_unfinished
            || self.is_postponed
            || self.waiting_for_disk.iter().any(|(waiting, _)| *waiting == id)
    }
}

impl<'a> Dispatcher<'a> {
    pub(super) fn new(
        consumers: &'a mut Consumers,
        is_paused: bool,
        messages: &'a mut Messages,
        effects: &'a mut Effects,
    ) -> Self {
        Self { consumers, is_paused, messages, effects, steps_left: MAX_STEPS_PER_LOCK }
    }

    pub(super) fn run(mut self) {
        let mut has_news = self.messages.backlog_mut().take_has_news();
        if !self.consumers.fallbacks.is_empty() && take(&mut self.consumers.are_fallbacks_stale) {
            self.refresh_fallbacks();
        }
        loop {
            if has_news {
                self.consumers.wake_idle();
            }
            self.consumers.last_dispatch.waiting_for_disk.clear();
            self.consumers.last_dispatch.awaits_metadata = false;
            self.serve_ready_list();
            // A group that has resumed may have a message for a consumer that found none.
            has_news = self.messages.backlog_mut().take_has_news();
            if !has_news {
                break;
            }
        }
        self.consumers.last_dispatch.is_unfinished = self.steps_left == 0;
        self.consumers.last_dispatch.is_postponed = false;
    }

    /// Serves the ready consumers in turn, until none of them can be given a message.
    fn serve_ready_list(&mut self) {
        // Consumers that must look again without news keep their place at the front of the list.
        let mut unserved = Vec::new();
        while !self.messages.backlog().is_empty()
            && self.steps_left > 0
            && let Some(id) = self.consumers.ready.pop_front()
        {
            let Some(consumer) = self.consumers.by_id.get_mut(&id) else { continue };
            let rank = consumer.rank();
            if !consumer.has_room() {
                consumer.leave_ready_list();
                continue;
            } else if consumer.exceeds_metadata_share() {
                self.consumers.last_dispatch.awaits_metadata = true;
                unserved.push((id, rank));
                continue;
            }
            let (is_fallback, waiting) =
                (consumer.is_fallback(), self.consumers.last_dispatch.waiting_for_disk.len());
            let was_served = match consumer.is_browser() {
                true => self.serve_browser(id),
                false => !self.is_paused && (self.serve_fast_path(id) || self.serve_next(id)),
            };
            if was_served || self.steps_left == 0 {
                self.consumers.ready.push_back(id, rank);
            } else if is_fallback || self.consumers.last_dispatch.waiting_for_disk.len() > waiting {
                unserved.push((id, rank));
            } else {
                self.consumers.ready.push_idle(id, rank);
            }
        }
        unserved.into_iter().rev().for_each(|(id, rank)| self.consumers.ready.push_front(id, rank));
    }

    /// Gives each fallback the current selectors of the ordinary consumers. If they have changed,
    /// the fallback searches the backlog again from the start.
    fn refresh_fallbacks(&mut self) {
        let Consumers { by_id, fallbacks, .. } = &mut *self.consumers;
        let ordinary = by_id.values().filter(|consumer| consumer.is_ordinary());
        let mut selectors: Vec<_> = ordinary.map(|consumer| consumer.selector().cloned()).collect();
        selectors
            .sort_by(|a, b| a.as_ref().map(Selector::text).cmp(&b.as_ref().map(Selector::text)));
        selectors.dedup();
        for id in fallbacks {
            let fallback = by_id.get_mut(id).and_then(|consumer| consumer.fallback_mut());
            if fallback.is_some_and(|fallback| fallback.set_ordinary_selectors(&selectors)) {
                self.messages.backlog_mut().forget_cursor(*id);
            }
        }
    }

    /// The fast path of [`Self::serve_next`], for a consumer without a filter and messages without
    /// a group. If no other consumer of its rank is ready, it assigns all that there is room for.
    fn serve_fast_path(&mut self, id: ConsumerId) -> bool {
        let is_excluded = self.consumers.is_excluded(id);
        let Some(consumer) = self.consumers.by_id.get_mut(&id) else { return false };
        let may_take_many =
            !self.consumers.ready.has_other_of(consumer.rank()) && !consumer.is_metadata_scarce();
        if is_excluded || consumer.has_filter() || consumer.first_reserved().is_some() {
            return false;
        }
        let (mut was_served, mut last_journaled) = (false, None);
        let (backlog, now) = (self.messages.backlog_mut(), self.effects.now.wall);
        while let Some((seq, entry)) =
            backlog.pop_fast_path(now, |size| consumer.claim_room(size, self.effects))
        {
            last_journaled = last_journaled.max((entry.log == Some(Log::Journal)).then_some(seq));
            consumer.assign(seq, entry, self.effects);
            was_served = true;
            if !may_take_many || !consumer.has_room() {
                break;
            }
        }
        if let Some(seq) = last_journaled {
            self.messages.barrier_mut().advance_mark(seq, self.effects);
        }
        was_served
    }

    /// Assigns a consumer its next message, and returns whether there was one in memory.
    fn serve_next(&mut self, id: ConsumerId) -> bool {
        let is_excluded = self.consumers.is_excluded(id);
        loop {
            let Some(consumer) = self.consumers.by_id.get_mut(&id) else { return false };
            let (backlog, has_filter) = (self.messages.backlog_mut(), consumer.has_filter());
            let offered = if is_excluded {
                None
            } else if has_filter {
                backlog.search(id, &mut self.steps_left, |seq, entry| consumer.wants(seq, entry))
            } else {
                backlog.first()
            };
            let position =
                earlier(consumer.first_reserved(), offered).filter(|_| self.steps_left > 0);
            let Some(position) = position else { return false };
            let group = backlog.resident(position).map(|entry| entry.group);
            if group.is_none() && backlog.contains(position) {
                self.consumers.last_dispatch.waiting_for_disk.push((id, position));
                return false;
            }
            let size = backlog.resident(position).map(Entry::size);
            if size.is_some_and(|size| !consumer.claim_room(size, self.effects)) {
                return false;
            }
            let reserved_group = consumer.unreserve(position);
            let taker = match group {
                Some(None) => Some(id),
                Some(Some(group)) => self.claim(group, position, id),
                // The message was reserved, and has since expired or been replaced.
                None => None,
            };
            self.messages.release_claim(reserved_group);
            match (taker, group.flatten()) {
                (Some(owner), Some(group)) if owner != id => {
                    self.pass_to_owner(position, group, owner, has_filter);
                }
                (Some(_), _) if self.assign(position, id) => return true,
                _ => {}
            }
            self.steps_left -= 1;
        }
    }

    /// Chooses the consumer for a grouped message that dispatch found for `finder`, and counts the
    /// message as a claim on its group. A group cannot change owners while it has claims.
    fn claim(
        &mut self,
        group: GroupId,
        position: QueuePosition,
        finder: ConsumerId,
    ) -> Option<ConsumerId> {
        let would_take = |id: ConsumerId, entry: &Entry| {
            let owner = self.consumers.by_id.get(&id).filter(|owner| !owner.is_unresponsive());
            owner.is_some_and(|owner| owner.is_attached() && owner.wants(position.seq(), entry))
                && !self.consumers.is_excluded(id)
        };
        self.messages.claim(group, position, finder, would_take)
    }

    /// Assigns a message to its group's owner, or reserves it for the owner. A message that a
    /// filter found `out_of_order` is always reserved, since earlier ones of its group may wait.
    fn pass_to_owner(
        &mut self,
        position: QueuePosition,
        group: GroupId,
        owner: ConsumerId,
        out_of_order: bool,
    ) {
        let consumer = self.consumers.by_id.get_mut(&owner).expect("a group's owner is in the set");
        let size = self.messages.backlog().resident(position).map_or(0, Entry::size);
        let is_next = consumer.first_reserved().is_none() && !out_of_order;
        if is_next && consumer.has_room() && consumer.claim_room(size, self.effects) {
            self.assign(position, owner);
        } else {
            consumer.reserve(position, group);
            self.messages.backlog_mut().park(position);
        }
    }

    /// Moves a message from the backlog to a consumer. Returns false if it expired instead.
    fn assign(&mut self, position: QueuePosition, to: ConsumerId) -> bool {
        let entry = self.messages.backlog_mut().remove(position);
        let (seq, entry) = (position.seq(), entry.expect("a message to assign is in the backlog"));
        if entry.is_expired(self.effects.now.wall) {
            self.messages.expire_claimed(seq, entry, self.effects);
            return false;
        } else if entry.log == Some(Log::Journal) {
            self.messages.barrier_mut().advance_mark(seq, self.effects);
        }
        let consumer = self.consumers.by_id.get_mut(&to).expect("a chosen consumer is in the set");
        consumer.assign(seq, entry, self.effects);
        true
    }

    /// Assigns a browser a copy of its next message, and returns whether there was one in memory.
    fn serve_browser(&mut self, id: ConsumerId) -> bool {
        let Some(browser) = self.consumers.by_id.get_mut(&id) else { return false };
        let backlog = self.messages.backlog_mut();
        while self.steps_left > 0
            && let Some(position) = backlog.browse(id)
        {
            let Some(entry) = backlog.resident(position) else {
                self.consumers.last_dispatch.waiting_for_disk.push((id, position));
                break;
            };
            if browser.wants(position.seq(), entry) {
                browser.assign(position.seq(), entry.clone(), self.effects);
                return true;
            }
            self.steps_left -= 1;
        }
        false
    }
}
