//! Exclusive consumers, of which one at a time is active and gets all the messages.

use std::cmp::Reverse;
use std::collections::VecDeque;

use ferrymq_jms::{Access, ConsumerId};

use super::ready_list::Rank;
use super::{Consumer, Consumers};
use crate::effects::Effects;
use crate::policy::Policy;
use crate::queue::messages::Messages;

/// The active exclusive consumer, followed by the standby consumers by rank and then by age. Any
/// but the first two may have detached.
///
/// A standby of a higher rank takes over, but only once the active consumer has settled all its
/// deliveries, so that two consumers never have messages at once. That wait is a *hand-over*.
#[derive(Default)]
pub(super) struct ExclusiveConsumers(VecDeque<(Reverse<Rank>, ConsumerId)>);

impl ExclusiveConsumers {
    pub(super) fn active(&self) -> Option<ConsumerId> {
        self.0.front().map(|(_, id)| *id)
    }

    #[inline]
    pub(super) fn is_handing_over(&self) -> bool {
        self.0.get(1).is_some_and(|(Reverse(standby), _)| *standby > self.0[0].0.0)
    }

    /// Returns whether an exclusive consumer keeps this consumer from being served.
    #[inline]
    pub(super) fn excludes(&self, id: ConsumerId) -> bool {
        self.0.front().is_some_and(|(_, active)| *active != id || self.is_handing_over())
    }

    /// Adds a new consumer, if it is exclusive by its own request or by the queue's `policy`.
    pub(super) fn add(&mut self, consumer: &Consumer, policy: &Policy) {
        if is_exclusive(consumer, policy) {
            self.insert((Reverse(consumer.exclusive_rank()), consumer.id()));
        }
    }

    /// Removes consumers that have detached, and returns whether another one may now be served. The
    /// whole list is cleaned only when they outnumber the `attached` ones.
    pub(super) fn clean(
        &mut self,
        attached: usize,
        is_attached: impl Fn(&ConsumerId) -> bool,
    ) -> bool {
        let before = (self.active(), self.is_handing_over());
        for index in [0, 1] {
            while self.0.get(index).is_some_and(|(_, id)| !is_attached(id)) {
                self.0.remove(index);
            }
        }
        if self.0.len() > 2 * attached {
            self.0.retain(|(_, id)| is_attached(id));
            self.0.shrink_to(2 * attached);
        }
        before != (self.active(), self.is_handing_over())
    }

    fn insert(&mut self, new: (Reverse<Rank>, ConsumerId)) {
        let active = self.active();
        let index = self.0.partition_point(|other| Some(other.1) == active || *other < new);
        self.0.insert(index, new);
    }
}

impl Consumers {
    /// Lists the exclusive consumers again, because their ranks or the queue's `policy` have
    /// changed. The active one stays first if it is still exclusive.
    pub(super) fn relist_exclusive(&mut self, policy: &Policy) {
        let exclusive = self.all().filter(|consumer| is_exclusive(consumer, policy));
        let mut list: Vec<_> =
            exclusive.map(|consumer| (Reverse(consumer.exclusive_rank()), consumer.id())).collect();
        let active = self.exclusive.active();
        list.sort_unstable_by_key(|entry| (Some(entry.1) != active, *entry));
        self.exclusive = ExclusiveConsumers(list.into());
        self.wake_idle();
    }

    /// Recalls what the active consumer has not taken, and makes the first standby active if nothing
    /// is left to settle.
    #[cold]
    pub(super) fn continue_hand_over(&mut self, messages: &mut Messages, effects: &mut Effects) {
        let Some(active) = self.exclusive.active() else { return };
        self.recall(active, 0, messages, effects);
        self.mark_ready(active);
        if !self.get(active).is_some_and(Consumer::has_deliveries)
            && let Some(former) = self.exclusive.0.pop_front()
        {
            self.exclusive.insert(former);
            self.clean_lists();
            self.wake_idle();
        }
    }
}

fn is_exclusive(consumer: &Consumer, policy: &Policy) -> bool {
    let has_asked = matches!(consumer.access(), Access::Exclusive | Access::Private);
    consumer.is_ordinary() && (has_asked || policy.single_active_consumer)
}
