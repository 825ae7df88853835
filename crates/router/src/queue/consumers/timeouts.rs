//! The acknowledgement time-outs of a queue's consumers: taking overdue deliveries back, and
//! keeping further messages from the consumers that had them.

use std::collections::BTreeSet;

use ferrymq_jms::{ConsumerId, Selector, TransactionId};
use ferrymq_system::clock::MonotonicTime;
use foldhash::HashSet;

use super::unacked::Unacked;
use super::{Consumer, Consumers};
use crate::effects::Effects;
use crate::queue::messages::{Failure, Messages};
use crate::queue::{DeadlineChange, MAX_STEPS_PER_LOCK};

/// What a queue knows about its consumers' time-outs, once one of them has been started.
#[derive(Default)]
pub(super) struct Timeouts {
    /// The next time at which each consumer's timer is due.
    schedule: BTreeSet<(MonotonicTime, ConsumerId)>,
    unresponsive: HashSet<ConsumerId>,
    /// Whether something has happened that may change which consumers are suspended or active.
    needs_review: bool,
}

impl Timeouts {
    pub(super) fn needs_review(&self) -> bool {
        self.needs_review
    }

    /// Records that a consumer has attached or detached.
    pub(super) fn record_consumers_changed(&mut self) {
        self.needs_review |= !self.unresponsive.is_empty();
    }
}

impl Consumers {
    /// Returns when [`Self::take_back_overdue`] next has work to do.
    #[inline]
    pub(in crate::queue) fn next_timeout(&self) -> Option<MonotonicTime> {
        self.timeouts.as_ref()?.schedule.first().map(|(due, _)| *due)
    }

    /// Fails the deliveries whose time is up, and returns how many there were.
    pub(in crate::queue) fn take_back_overdue(
        &mut self,
        messages: &mut Messages,
        effects: &mut Effects,
    ) -> usize {
        let (now, mut taken_back) = (effects.now.monotonic, 0);
        while taken_back < MAX_STEPS_PER_LOCK
            && let Some(timeouts) = &mut self.timeouts
            && let Some(&(_, id)) = timeouts.schedule.first().filter(|(due, _)| *due <= now)
        {
            let consumer = self.by_id.get_mut(&id).expect("a scheduled consumer is in the set");
            let overdue = consumer.take_overdue(now);
            if !overdue.is_empty() {
                timeouts.unresponsive.insert(id);
                timeouts.needs_review = true;
                consumer.signal(effects);
                self.recall_with_reserved(id, messages, effects);
            }
            taken_back += overdue.len();
            for (_, Unacked { seq, entry, .. }) in overdue {
                let group = entry.group;
                if entry.is_expired(effects.now.wall) {
                    messages.expire(seq, entry, effects);
                } else {
                    messages.fail(seq, entry, Failure::TimedOut, effects);
                }
                messages.release_claim(group);
            }
            self.schedule_ack_timer(id);
            self.after_settling(id, messages, effects);
        }
        taken_back
    }

    /// Returns whether a consumer has settled, in this transaction, a delivery that timed out.
    #[inline]
    pub(in crate::queue) fn has_timed_out_in(&self, id: ConsumerId, tx: TransactionId) -> bool {
        self.timeouts.is_some() && self.get(id).is_some_and(|found| found.has_timed_out_in(tx))
    }

    /// Brings the schedule up to date with a consumer's timer.
    pub(super) fn schedule_ack_timer(&mut self, id: ConsumerId) {
        let change = self.by_id.get_mut(&id).and_then(|consumer| consumer.reschedule_ack_timer());
        let Some(DeadlineChange { from, to }) = change else { return };
        let schedule = &mut self.timeouts.get_or_insert_default().schedule;
        from.inspect(|from| _ = schedule.remove(&(*from, id)));
        schedule.extend(to.map(|to| (to, id)));
    }

    /// Records that a consumer has settled something, which shows that it does not hang.
    #[inline]
    pub(super) fn record_response(&mut self, id: ConsumerId) {
        if let Some(timeouts) = &mut self.timeouts
            && timeouts.unresponsive.remove(&id)
        {
            timeouts.needs_review = true;
            self.by_id.get_mut(&id).into_iter().for_each(|consumer| consumer.mark_responsive());
            self.schedule_ack_timer(id);
        }
    }

    /// Suspends the unresponsive consumers for which a responsive one can stand in, and resumes the
    /// others. Among exclusive consumers, a responsive standby takes over instead.
    #[cold]
    pub(super) fn review_unresponsive(&mut self, messages: &mut Messages, effects: &mut Effects) {
        let Some(timeouts) = &mut self.timeouts else { return };
        timeouts.needs_review = false;
        timeouts.unresponsive.retain(|id| self.by_id.contains_key(id));
        let unresponsive: Vec<_> = timeouts.unresponsive.iter().copied().collect();
        let has_exclusive = self.exclusive.active().is_some();
        if has_exclusive {
            self.relist_exclusive(messages.policy());
        }
        let can_stand_in = |other: &&Consumer| other.is_ordinary() && !other.is_unresponsive();
        let substitutes = self.all().filter(|_| !has_exclusive).filter(can_stand_in);
        let selectors: HashSet<_> = substitutes.map(selector_text).collect();
        let has_substitute = |id| {
            selectors.contains(&None) || selectors.contains(&self.get(id).and_then(selector_text))
        };
        let decisions: Vec<_> = unresponsive.iter().map(|id| (*id, has_substitute(*id))).collect();
        for (id, has_substitute) in decisions {
            if self.by_id.get_mut(&id).is_some_and(|found| found.set_has_substitute(has_substitute))
            {
                self.recall(id, 0, messages, effects);
            }
            self.mark_ready(id);
        }
        self.wake_idle();
    }
}

fn selector_text(consumer: &Consumer) -> Option<&str> {
    consumer.selector().map(Selector::text)
}
