//! The operations of a member: a consumer that stands for a multi-queue consumer in one queue.

use ferrymq_jms::{ConsumerId, DetachReason, Refusal, Tag};
use ferrymq_system::clock::Now;
use foldhash::HashSet;

use super::State;
use crate::effects::Effects;
use crate::queue::{Allowance, Consumer, MemberStatus};

impl State {
    /// Adds a consumer whose wildcard matches the queue. It does not keep the queue from being
    /// removed when idle, and must leave through [`Self::detach_wildcard`].
    pub(crate) fn attach_wildcard(&mut self, consumer: Consumer) -> Result<(), Refusal> {
        self.attach(consumer).map(|()| self.wildcard_consumers += 1)
    }

    /// Makes a new queue deliver nothing until [`Self::record_join`] has been called for each of
    /// these watches, or for a short time at most.
    pub(crate) fn await_joins(&mut self, watches: HashSet<u64>, now: Now) {
        self.messages.await_joins(watches, now);
    }

    pub(crate) fn awaits_joins(&self) -> bool {
        self.messages.awaits_joins()
    }

    /// Records that the consumer with this watch has joined, and has given its member any room it has.
    pub(crate) fn record_join(&mut self, watch: u64) {
        self.messages.record_join(watch);
    }

    /// Does what [`Self::detach`] does, without making an idle queue count as used.
    pub(crate) fn detach_wildcard(
        &mut self,
        id: ConsumerId,
        reason: DetachReason,
        is_writing: bool,
        effects: &mut Effects,
    ) {
        let (attached, last_activity) =
            (self.consumers.attached_count(), self.messages.last_activity());
        self.detach(id, reason, is_writing, effects);
        self.wildcard_consumers -= u32::from(self.consumers.attached_count() < attached);
        self.messages.record_activity(last_activity);
    }

    /// Replaces a member's credit and prefetch, and recalls the assigned messages that exceed them.
    /// If `signals_when_done` is set, the member is signalled even if dispatch finds it nothing.
    pub(crate) fn allow(
        &mut self,
        id: ConsumerId,
        allowance: Allowance,
        signals_when_done: bool,
        effects: &mut Effects,
    ) {
        self.consumers.allow(id, allowance, signals_when_done, &mut self.messages, effects);
    }

    /// Returns what a member has, unless it is no longer in the queue. The queue signals the
    /// member again at its next event.
    pub(crate) fn inspect_member(&mut self, id: ConsumerId) -> Option<MemberStatus> {
        self.consumers.inspect_member(id, &self.messages)
    }

    /// Returns whether a consumer's delivery is neither settled nor in a transaction.
    pub(crate) fn is_unacked(&self, id: ConsumerId, tag: Tag) -> bool {
        self.consumers.is_unacked(id, tag)
    }

    /// Returns whether the queue has a consumer that has not reached it through a wildcard.
    pub(super) fn is_named_by_consumer(&self) -> bool {
        match self.wildcard_consumers {
            0 => !self.consumers.is_empty(),
            wildcards => self.consumers.attached_count() > wildcards as usize,
        }
    }
}
