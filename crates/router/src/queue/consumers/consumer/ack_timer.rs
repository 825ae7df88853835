//! One consumer's acknowledgement time-out: when its deliveries become overdue, and what follows.
//!
//! A consumer with a delivery that has timed out is *unresponsive* until it next settles anything.
//! Sending it more would only make those messages fail too. It is therefore *suspended* for a while
//! if another consumer can stand in for it, and otherwise gets one message at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use ferrymq_jms::{MessageId, Tag};
use ferrymq_system::clock::MonotonicTime;

use super::Consumer;
use crate::queue::consumers::ready_list::Rank;
use crate::queue::consumers::unacked::Unacked;
use crate::queue::{DeadlineChange, earlier};

/// Deliveries share a deadline, and so may be taken back late by the time-out divided by this.
const DEADLINES_PER_TIMEOUT: u32 = 64;

/// How many of the deliveries that timed out are remembered by their message id.
const MAX_LATE_IDS: usize = 1024;

/// The time-out of a consumer that has one, or has had one.
#[derive(Default)]
pub(super) struct AckTimer {
    /// The time-out that the consumer asked for, which overrides the queue's.
    own_timeout: Option<Duration>,
    /// The time-out that applies, or zero for none.
    timeout: Duration,
    /// The deliveries below each tag are overdue at the time beside it.
    deadlines: VecDeque<(Tag, MonotonicTime)>,
    /// The time under which the queue has scheduled this timer.
    scheduled: Option<MonotonicTime>,

    /// Covers the deliveries that timed out and that the consumer has yet to settle. Deliveries time
    /// out in the order of their tags, so no unsettled delivery is in this range.
    late: Range<Tag>,
    late_ids: VecDeque<(MessageId, Tag)>,
    /// A delivery that was just found by its message id, when the consumer may have meant an earlier
    /// delivery of that message.
    ambiguous: Option<Tag>,

    /// How many suspensions have begun since the consumer last settled anything.
    strikes: u32,
    suspension_end: Option<MonotonicTime>,
    /// Whether another consumer would take all the messages that this one would.
    has_substitute: bool,
}

impl AckTimer {
    pub(super) fn with_own_timeout(timeout: Duration) -> Box<Self> {
        Box::new(Self { own_timeout: Some(timeout), ..Self::default() })
    }

    pub(super) fn memory_size(&self) -> usize {
        size_of::<Self>()
            + self.deadlines.capacity() * size_of::<(Tag, MonotonicTime)>()
            + self.late_ids.capacity() * size_of::<(MessageId, Tag)>()
    }

    /// Returns the most unsettled messages that the consumer may have.
    #[inline]
    pub(super) fn limit(&self) -> usize {
        match self.strikes {
            0 => usize::MAX,
            _ if self.suspension_end.is_some() && self.has_substitute => 0,
            _ => 1,
        }
    }

    /// Records that the `overdue` deliveries, which are all those below `end`, have timed out.
    fn record_overdue(&mut self, overdue: &[(Tag, Unacked)], end: Tag, now: MonotonicTime) {
        let Some((first, _)) = overdue.first() else { return };
        self.late = if self.late.is_empty() { *first } else { self.late.start }..end;
        for (tag, unacked) in overdue {
            if self.late_ids.len() == MAX_LATE_IDS {
                self.late_ids.pop_front();
            }
            self.late_ids.push_back((unacked.id, *tag));
        }
        if self.suspension_end.is_none() {
            self.strikes += 1;
            let suspension = self.timeout.saturating_mul(2u32.saturating_pow(self.strikes));
            self.suspension_end = Some(now + suspension);
        }
    }
}

impl Consumer {
    /// Gives the consumer its queue's time-out, unless it has its own or never settles anything
    /// itself. After a change, [`Self::start_ack_timer`] gives each delivery the whole new time.
    pub(in crate::queue::consumers) fn follow_ack_timeout(&mut self, of_queue: Duration) {
        let own = self.ack_timer.as_ref().and_then(|timer| timer.own_timeout);
        let is_exempt = self.settle_on_write || self.is_browser() || self.is_fallback();
        let timeout = if is_exempt { Duration::ZERO } else { own.unwrap_or(of_queue) };
        if self.ack_timer.as_ref().map_or(Duration::ZERO, |timer| timer.timeout) != timeout {
            let timer = self.ack_timer.get_or_insert_default();
            (timer.timeout, timer.deadlines) = (timeout, VecDeque::new());
        }
    }

    /// Gives a deadline to the deliveries that have none, and returns whether there were any.
    #[inline]
    pub(in crate::queue::consumers) fn start_ack_timer(&mut self, now: MonotonicTime) -> bool {
        let has_deliveries = self.ack_timer.is_some() && self.has_deliveries();
        let timer = self.ack_timer.as_deref_mut().filter(|timer| !timer.timeout.is_zero());
        let Some(timer) = timer.filter(|_| has_deliveries) else { return false };
        let due = now + timer.timeout;
        match timer.deadlines.back_mut() {
            Some((end, last_due)) if *end == self.next_tag || *last_due >= due => {
                *end = self.next_tag;
            }
            _ => {
                let shared_due = due + timer.timeout / DEADLINES_PER_TIMEOUT;
                timer.deadlines.push_back((self.next_tag, shared_due));
            }
        }
        true
    }

    /// Returns how the time at which the queue calls [`Self::take_overdue`] must change, if at all.
    pub(in crate::queue::consumers) fn reschedule_ack_timer(&mut self) -> Option<DeadlineChange> {
        let is_finished = self.is_finished();
        let timer = self.ack_timer.as_deref_mut()?;
        let to = earlier(timer.deadlines.front().map(|(_, due)| *due), timer.suspension_end);
        let to = to.filter(|_| !is_finished);
        let from = std::mem::replace(&mut timer.scheduled, to);
        (from != to).then_some(DeadlineChange { from, to })
    }

    /// Removes and returns the overdue deliveries, including those that were settled in a
    /// transaction that is still open. A suspension whose time is up ends.
    pub(in crate::queue::consumers) fn take_overdue(
        &mut self,
        now: MonotonicTime,
    ) -> Vec<(Tag, Unacked)> {
        let (mut overdue, mut end) = (Vec::new(), 0);
        let Some(timer) = self.ack_timer.as_deref_mut() else { return overdue };
        timer.suspension_end.take_if(|until| *until <= now);
        while let Some((tag, _)) = timer.deadlines.pop_front_if(|(_, due)| *due <= now) {
            end = tag;
        }
        self.transactions.values_mut().for_each(|acks| acks.take_overdue(end, &mut overdue));
        self.transacted -= overdue.len();
        self.unacked.drain(0..end, |tag, unacked| overdue.push((tag, unacked)));
        overdue.sort_by_key(|(tag, _)| *tag);
        timer.record_overdue(&overdue, end, now);
        overdue
    }

    /// Returns the tag of the delivery that the consumer means by a message id. That may be a
    /// delivery that has timed out.
    pub(in crate::queue::consumers) fn find_delivery(&mut self, id: MessageId) -> Option<Tag> {
        let unsettled = self.unacked.find(id, self.next_tag);
        let timer = self.ack_timer.as_deref_mut().filter(|timer| !timer.late.is_empty());
        let Some(timer) = timer else { return unsettled };
        let has_failed = |tag: &Tag| {
            let delivery = self.unacked.iter_from(*tag).next();
            delivery.is_some_and(|(_, unacked)| unacked.entry.counts.failures > 0)
        };
        timer.ambiguous = unsettled.filter(has_failed);
        unsettled.or_else(|| Some(timer.late_ids.iter().find(|(late, _)| *late == id)?.1))
    }

    /// Returns the tags that a settlement applies to, and whether it covers a delivery that has
    /// timed out.
    ///
    /// A cumulative acknowledgement by message id may have been meant for a delivery that timed out.
    /// It then settles the message's new delivery, but none of the others that came before that one.
    #[inline]
    pub(in crate::queue::consumers) fn check_settlement(
        &mut self,
        mut tags: Range<Tag>,
    ) -> (Range<Tag>, bool) {
        let timer = self.ack_timer.as_deref_mut().filter(|timer| !timer.late.is_empty());
        let Some(timer) = timer else { return (tags, false) };
        if let Some(tag) = timer.ambiguous.take_if(|tag| *tag + 1 == tags.end) {
            tags.start = tag;
        }
        let is_late = tags.start < timer.late.end && timer.late.start < tags.end;
        if is_late {
            timer.late_ids.retain(|(_, tag)| !tags.contains(tag));
            if tags.start <= timer.late.start {
                timer.late.start = tags.end.min(timer.late.end);
            }
        }
        (tags, is_late)
    }

    pub(in crate::queue::consumers) fn is_unresponsive(&self) -> bool {
        self.strikes() > 0
    }

    pub(in crate::queue::consumers) fn mark_responsive(&mut self) {
        if let Some(timer) = &mut self.ack_timer {
            (timer.strikes, timer.suspension_end) = (0, None);
        }
    }

    /// Records whether another consumer can stand in for this one, and returns whether this one is
    /// suspended now.
    pub(in crate::queue::consumers) fn set_has_substitute(&mut self, has_substitute: bool) -> bool {
        self.ack_timer.as_deref_mut().is_some_and(|timer| {
            timer.has_substitute = has_substitute;
            timer.limit() == 0
        })
    }

    /// Returns the consumer's rank among exclusive consumers. An unresponsive one is below every
    /// priority, and sinks further each time that it is tried again.
    pub(in crate::queue::consumers) fn exclusive_rank(&self) -> Rank {
        match self.strikes() {
            0 => self.rank(),
            strikes => Rank::from(i32::MIN) - Rank::from(strikes),
        }
    }

    fn strikes(&self) -> u32 {
        self.ack_timer.as_ref().map_or(0, |timer| timer.strikes)
    }
}
