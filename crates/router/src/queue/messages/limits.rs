//! The limits that a queue keeps by removing messages from its backlog: a time to live, and a size
//! beyond which the oldest messages are dropped.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::Timestamp;
use ferrymq_store::{EnqueueTimes, QueueOp, Seq};
use ferrymq_system::clock::{MonotonicTime, Now};

use super::Messages;
use super::lifecycle::MOVE_RETRY_INTERVAL;
use crate::dead_letters::Cause;
use crate::disk::Log;
use crate::effects::Effects;
use crate::policy::Policy;
use crate::publish::MAX_BATCH_ENTRIES;
use crate::queue::backlog::QueuePosition;
use crate::queue::earlier;
use crate::queue::entry::Entry;

/// Messages share an enqueue time, and so may expire late by the time to live divided by this. The
/// runs that are kept then cover twice the time to live.
const RUNS_PER_TTL: u32 = EnqueueTimes::MAX_RUNS as u32 / 2;

/// How many messages one change removes before it gives up the queue's lock. It is enough that the
/// queue is within its limits again after each batch of sends.
const MAX_REMOVALS: usize = 2 * MAX_BATCH_ENTRIES;

/// When the messages of a queue with a time to live joined it.
#[derive(Default)]
pub(super) struct MessageAges {
    times: EnqueueTimes,
    /// Whether the journal has the last run. It needs a run only for persistent messages.
    is_recorded: bool,
}

impl MessageAges {
    pub(super) fn memory_size(&self) -> usize {
        self.times.memory_size()
    }
}

impl Messages {
    /// Replaces the policy. A new time to live applies to the messages that are here already, and
    /// counts from now if the queue had none.
    pub(in crate::queue) fn set_policy(&mut self, policy: Arc<Policy>, effects: &mut Effects) {
        self.policy = policy;
        self.follow_ttl(effects);
    }

    /// Takes the enqueue times of restored messages from the journal.
    pub(super) fn restore_ages(&mut self, mut times: EnqueueTimes, effects: &mut Effects) {
        if times.last().is_some() {
            // The numbers of messages that have left may be used again.
            times.set(self.next_seq, None);
            self.ages = Some(MessageAges { times, is_recorded: false }.into());
        }
        self.follow_ttl(effects);
    }

    /// Records the enqueue time of the next messages, in a queue that has a time to live.
    pub(super) fn record_age(&mut self, is_journaled: bool, effects: &mut Effects) {
        let first = if self.count == 0 { 0 } else { self.next_seq };
        self.extend_ages(first, is_journaled, effects);
    }

    /// Returns whether [`Self::expire_by_age`] or [`Self::drop_oldest`] can have anything to do.
    #[inline]
    pub(in crate::queue) fn has_backlog_limits(&self) -> bool {
        self.ages.is_some() || self.policy.drops_oldest() || self.is_on_hold()
    }

    /// Expires the messages that have outlived the queue's time to live, and returns whether the
    /// backlog may be dispatched: none of them is left, and the queue is not on hold.
    pub(in crate::queue) fn expire_by_age(
        &mut self,
        has_consumers: bool,
        effects: &mut Effects,
    ) -> bool {
        if self.end_wait_for_joins(effects.now)
            && let Some(ages) = &mut self.ages
        {
            // The time to live begins now, because no consumer could have had the messages before.
            ages.times.set(0, Some(effects.now.wall));
            ages.is_recorded = false;
        }
        if self.is_on_hold() {
            return false;
        }
        // A replay of retained messages fills a new subscription without recording their age.
        self.follow_ttl(effects);
        for _ in 0..MAX_REMOVALS {
            let expired = self.next_to_age_out().filter(|(_, due)| *due <= effects.now.wall);
            let Some((position, _)) = expired else { return true };
            // Consumers must reach the later messages while the journal has no room for these.
            if !(self.may_expire_more() || has_consumers && self.dead_letters.is_blocked()) {
                break;
            }
            let entry =
                self.backlog.remove(position).expect("the oldest message is in the backlog");
            self.expire(position.seq(), entry, effects);
        }
        false
    }

    /// Drops the oldest messages of the backlog while it exceeds a limit, and returns whether it
    /// dropped any.
    pub(in crate::queue) fn drop_oldest(&mut self, effects: &mut Effects) -> bool {
        let mut dropped = 0;
        while dropped < MAX_REMOVALS
            && self.is_overflowing()
            && self.may_drop_more()
            && let Some(position) = self.backlog.oldest()
        {
            let entry =
                self.backlog.remove(position).expect("the oldest message is in the backlog");
            self.drop_entry(position.seq(), entry, effects);
            dropped += 1;
        }
        dropped > 0
    }

    /// Returns the size above which a new message is dropped at once, so that it does not push all
    /// the others out before it is dropped itself.
    #[inline]
    pub(super) fn largest_kept(&self) -> u64 {
        self.policy.max_bytes.filter(|_| self.policy.drops_oldest()).map_or(u64::MAX, |max| max.0)
    }

    /// Counts a message as dropped. It moves to the queue's own dead-letter queue if there is one.
    pub(super) fn drop_entry(&mut self, seq: Seq, entry: Entry, effects: &mut Effects) {
        self.tally.overflow_dropped += 1;
        match self.policy.dead_letter_queue.clone() {
            Some(queue) => self.dead_letter(seq, entry, Cause::Dropped(queue), effects),
            None => self.discard(seq, &entry, effects),
        }
    }

    /// Returns when a limit next removes a message, if the backlog does not change.
    pub(super) fn next_limit_deadline(&self, now: Now) -> Option<MonotonicTime> {
        if self.is_on_hold() {
            return self.awaited_joins.as_ref().map(|joins| joins.until);
        }
        let earliest = |may_move: bool| match may_move {
            true => now.monotonic,
            false => now.monotonic + MOVE_RETRY_INTERVAL,
        };
        let expiry = self.next_to_age_out().map(|(_, due)| now.monotonic_at(due));
        earlier(
            expiry.map(|due| due.max(earliest(self.may_expire_more()))),
            self.is_overflowing().then(|| earliest(self.may_drop_more())),
        )
    }

    /// Returns whether dispatch and the limits must wait for a replay, or for wildcard consumers.
    #[inline]
    fn is_on_hold(&self) -> bool {
        self.is_replaying || self.awaits_joins()
    }

    fn is_overflowing(&self) -> bool {
        let Policy { max_messages, max_bytes, .. } = *self.policy;
        self.policy.drops_oldest()
            && (max_messages.is_some_and(|max| self.backlog.len() > max)
                || max_bytes.is_some_and(|max| self.backlog.bytes() as u64 > max.0))
    }

    fn may_drop_more(&self) -> bool {
        self.policy.dead_letter_queue.is_none() || self.may_move_more()
    }

    /// Returns the oldest message of the backlog, and the time at which it is too old. That is a
    /// millisecond after its time to live, so that one of zero leaves time for a dispatch.
    fn next_to_age_out(&self) -> Option<(QueuePosition, Timestamp)> {
        let (ages, ttl) = self.ages.as_ref().zip(self.policy.message_ttl)?;
        let oldest = self.backlog.oldest()?;
        Some((oldest, ages.times.get(oldest.seq())? + ttl + Duration::from_millis(1)))
    }

    /// Starts or stops keeping enqueue times, as the policy requires.
    fn follow_ttl(&mut self, effects: &mut Effects) {
        if self.policy.message_ttl.is_some() {
            if self.ages.get_or_insert_default().times.last().is_none() && self.count > 0 {
                self.extend_ages(0, self.is_durable, effects);
            }
        } else if self.ages.take().is_some() && self.is_durable {
            // If the times stayed, a later time to live would apply them to newer messages.
            effects.record(Log::Journal, QueueOp::SetEnqueueTime(self.queue, 0, 0));
        }
    }

    /// Begins a run at the sequence number `first`, unless the last run still takes messages.
    fn extend_ages(&mut self, first: Seq, is_journaled: bool, effects: &mut Effects) {
        let Some((ages, ttl)) = self.ages.as_mut().zip(self.policy.message_ttl) else { return };
        let now = effects.now.wall;
        let (first, time) =
            ages.times.last().filter(|(_, time)| *time >= now).unwrap_or_else(|| {
                let time = now + ttl / RUNS_PER_TTL;
                ages.times.set(first, Some(time));
                ages.is_recorded = false;
                (first, time)
            });
        if is_journaled && !std::mem::replace(&mut ages.is_recorded, true) {
            self.define(effects);
            effects.record(Log::Journal, QueueOp::SetEnqueueTime(self.queue, first, time.millis()));
        }
    }
}
