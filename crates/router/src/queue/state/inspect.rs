//! Queries about a queue: its size and limits, its messages, its consumers and its demand.

use ferrymq_jms::{Message, Refusal, Timestamp};
use ferrymq_store::{AdminFlags, DeliveryCounts, Seq};
use foldhash::HashMap;

use super::State;
use crate::queue::demand::{Demand, SelectorKey};
use crate::queue::entry::{Entry, NewEntry};
use crate::queue::scan::{Cursor, Location, ScanLimit, ScannedMessage};
use crate::queue::stats::ConsumerFigures;
use crate::queue::{BlockedReason, Queue};

impl State {
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// Returns whether a policy or a quota can refuse a send to the queue.
    pub(crate) fn is_bounded(&self) -> bool {
        self.messages.policy().may_refuse() || self.account.limits_stored()
    }

    pub(crate) fn has_consumers(&self) -> bool {
        self.consumers.attached_count() > 0
    }

    /// Returns whether the queue has never had a message, and nobody has declared it, configured it
    /// or named it as a consumer.
    pub(crate) fn is_untouched(&self) -> bool {
        let is_wanted = self.is_declared || self.settings.is_some() || self.is_named_by_consumer();
        self.next_seq() == 0 && self.admin_flags.are_none() && !is_wanted
    }

    /// Returns the number of messages, including deferred and unacknowledged ones.
    pub(crate) fn depth(&self) -> usize {
        self.messages.count()
    }

    /// Returns the total size of the messages, including those that are paged out.
    pub(crate) fn bytes(&self) -> usize {
        self.messages.bytes()
    }

    /// Returns how much memory the messages would take if none were paged out.
    pub(crate) fn memory_size(&self) -> usize {
        self.bytes() + self.depth() * Message::OVERHEAD
    }

    /// Returns the sequence number that the next message will get.
    pub(crate) fn next_seq(&self) -> Seq {
        self.messages.next_seq()
    }

    /// Returns the flags that an operator has set.
    pub(crate) fn admin_flags(&self) -> AdminFlags {
        self.admin_flags
    }

    /// Returns whether `size` bytes would fit if the queue were empty.
    pub(crate) fn could_hold(&self, size: usize) -> bool {
        self.messages.could_hold(size)
    }

    /// Refuses a send of `count` messages of `size` bytes in all if the queue `name` is full.
    ///
    /// A queue that drops its oldest messages refuses only a single message that can never fit. Such
    /// a subscription refuses nothing, because that would keep the message from all the others.
    pub(crate) fn check_room(
        &self,
        name: &Queue,
        count: usize,
        size: usize,
    ) -> Result<(), Refusal> {
        let can_never_fit =
            || count == 1 && !self.could_hold(size) && name.subscription().is_none();
        if self.policy().drops_oldest() && !can_never_fit() {
            return Ok(());
        }
        let (pending_count, pending_size) = self.pending_replay();
        self.messages.check_spare_room(name, count + pending_count, size + pending_size)
    }

    /// Refuses a message of `size` bytes unless it fits in the queue `name` with none dropped.
    pub(crate) fn check_spare_room(&self, name: &Queue, size: usize) -> Result<(), Refusal> {
        self.messages.check_spare_room(name, 1, size)
    }

    /// Returns the messages from `from` on, and the cursor for the next scan if more remain.
    pub(crate) fn scan(
        &self,
        from: Cursor,
        limit: ScanLimit,
    ) -> (Vec<ScannedMessage>, Option<Cursor>) {
        let unacked = self.consumers.scan(from.location(), limit.messages + 1);
        limit.apply(unacked.chain(self.messages.scan(from.location(), limit.end)))
    }

    /// Returns why the message that a scan found `at` a cursor has not left the queue. Without the
    /// `message`, a reason that depends on its group or on a selector is unknown.
    pub(crate) fn blocked_reason(
        &self,
        at: Cursor,
        counts: DeliveryCounts,
        message: Option<&Message>,
        now: Timestamp,
    ) -> BlockedReason {
        let seq = match at.location() {
            Location::Unacked(consumer, tag) => {
                return self.consumers.unacked_reason(consumer, tag);
            }
            Location::Deferred(due, seq) => {
                return self.messages.deferral_reason(due, seq, counts.failures);
            }
            Location::DeadLetter(_) => return BlockedReason::DeadLetterPending,
            Location::Backlog(position) => position.seq(),
        };
        let entry = message.map(|message| Entry { counts, ..NewEntry::new(message.clone()).entry });
        if entry.as_ref().is_some_and(|entry| entry.is_expired(now)) {
            BlockedReason::Expired
        } else if self.admin_flags.paused {
            BlockedReason::Paused
        } else {
            self.consumers.backlog_reason(seq, entry.as_ref(), self.messages.groups())
        }
    }

    /// Returns the statistics of the attached consumers, oldest first.
    pub(crate) fn consumer_stats(&self) -> Vec<ConsumerFigures> {
        self.consumers.stats()
    }

    /// Returns the demand of the queue's ordinary consumers, by selector.
    pub(crate) fn demand(&mut self) -> HashMap<SelectorKey, Demand> {
        let demand = self.consumers.demand(self.messages.backlog());
        self.demand_watch.record_query(!demand.is_empty());
        demand
    }

    /// Returns whether an observer of [`Self::demand`] must be told to look at the queue again. That
    /// is true once after each query, and once when the queue closes. A subscription is of interest
    /// even while it has no consumer, and an internal queue never is.
    pub(crate) fn take_demand_change(&mut self, is_subscription: bool) -> bool {
        let is_of_interest = is_subscription || self.consumers.has_non_fallback();
        !self.is_internal && self.demand_watch.take_change(is_of_interest)
    }
}
