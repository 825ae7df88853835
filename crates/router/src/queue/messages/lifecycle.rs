//! What happens to a message after it has entered a queue: acknowledgement, requeueing, retries,
//! expiry, dead-lettering and removal.

use std::mem::take;
use std::time::Duration;

use ferrymq_jms::{ConsumerId, Timestamp};
use ferrymq_store::{DeliveryCounts, QueueOp, Seq};
use ferrymq_system::clock::{MonotonicTime, Now};

use super::Messages;
use crate::dead_letters::{Cause, PendingDeadLetter};
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::backlog::QueuePosition;
use crate::queue::dead_letters::ReadyLetter;
use crate::queue::deferred::Deferral;
use crate::queue::entry::{Entry, MAX_FAILURE_COUNT};
use crate::queue::releases::Releases;
use crate::queue::scan::Location;
use crate::queue::{MAX_STEPS_PER_LOCK, earlier};

/// How soon messages that cannot move to their dead-letter or expiry queue are tried again.
pub(super) const MOVE_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// How soon dead letters are tried again while another thread is moving earlier ones.
const BATCH_RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// A message that the journal has, and that is deferred for longer than this, is paged out at once.
const LONG_DEFERRAL: Duration = Duration::from_secs(5);

/// How the broker learned that a delivery has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::queue) enum Failure {
    /// The consumer said so.
    Reported,
    /// The consumer's connection was lost. The message is retried without a delay.
    ConnectionLost,
    /// The consumer did not settle the delivery in time.
    TimedOut,
}

impl Messages {
    /// Returns whether a message can be dead-lettered, which one in a dead-letter queue cannot.
    pub(in crate::queue) fn may_dead_letter(&self, entry: &Entry) -> bool {
        !(entry.is_dead_letter && self.policy.keeps_dead_letters)
    }

    /// Counts a delivery to a consumer that is not a browser.
    #[inline]
    pub(in crate::queue) fn count_delivery(&mut self, entry: &Entry) {
        self.tally.delivered += 1;
        self.tally.redelivered += u64::from(entry.counts.redeliveries > 0);
    }

    /// Records that a consumer has processed a delivery rather than given it back.
    #[inline]
    pub(in crate::queue) fn record_progress(&mut self) {
        self.releases.record_progress();
    }

    #[inline]
    pub(in crate::queue) fn acknowledge(&mut self, seq: Seq, entry: &Entry, effects: &mut Effects) {
        self.tally.acknowledged += 1;
        self.discard(seq, entry, effects);
    }

    /// Puts a message back at its original position in the backlog.
    pub(in crate::queue) fn requeue(&mut self, seq: Seq, mut entry: Entry, effects: &mut Effects) {
        if self.keep_last_value(seq, &entry, effects) {
            self.paging.shrink(seq, &mut entry, effects);
            self.backlog.reinsert(seq, entry);
        }
    }

    /// Requeues a message that `consumer` released, after a delay if it is released repeatedly.
    pub(in crate::queue) fn release(
        &mut self,
        seq: Seq,
        entry: Entry,
        consumer: ConsumerId,
        is_attached: impl FnOnce(ConsumerId) -> bool,
        effects: &mut Effects,
    ) {
        let releases = self.releases.record(seq, consumer, is_attached);
        self.retry_after(self.policy.back_off(releases), seq, entry, effects);
    }

    pub(in crate::queue) fn mark_redelivered(&mut self, seq: Seq, entry: &mut Entry) {
        entry.counts.redeliveries = entry.counts.redeliveries.saturating_add(1);
        self.barrier.keep_mark_above(seq);
    }

    /// Counts a failed delivery. The message is dead-lettered if that was its last attempt, and is
    /// otherwise retried.
    pub(in crate::queue) fn fail(
        &mut self,
        seq: Seq,
        mut entry: Entry,
        failure: Failure,
        effects: &mut Effects,
    ) {
        self.mark_redelivered(seq, &mut entry);
        let failures = entry.counts.failures.saturating_add(1);
        entry.counts.failures = failures.min(MAX_FAILURE_COUNT);
        if failures >= self.policy.max_failures && self.may_dead_letter(&entry) {
            let mut reason = format!("delivery failed {failures} times");
            if failure == Failure::TimedOut {
                reason.push_str(", the last time by ack_timeout");
            }
            return self.dead_letter(seq, entry, Cause::Failed(reason), effects);
        }
        if entry.log == Some(Log::Journal) {
            effects.record(Log::Journal, QueueOp::SetDeliveryCounts(self.queue, seq, entry.counts));
        }
        self.releases.forget(seq);
        let delay = match failure {
            Failure::ConnectionLost => Duration::ZERO,
            Failure::Reported | Failure::TimedOut => self.policy.back_off(failures),
        };
        self.retry_after(delay, seq, entry, effects);
    }

    /// Drops an expired message, or moves it to the policy's expiry queue.
    pub(in crate::queue) fn expire(&mut self, seq: Seq, entry: Entry, effects: &mut Effects) {
        effects.expired += 1;
        self.tally.expired += 1;
        match self.policy.expiry_queue.clone() {
            Some(queue) => self.dead_letter(seq, entry, Cause::Expired(queue), effects),
            None => self.discard(seq, &entry, effects),
        }
    }

    /// Expires a message that dispatch had already claimed for a consumer.
    pub(in crate::queue) fn expire_claimed(
        &mut self,
        seq: Seq,
        entry: Entry,
        effects: &mut Effects,
    ) {
        self.release_claim(entry.group);
        self.expire(seq, entry, effects);
    }

    /// Starts moving a message to a dead-letter or expiry queue.
    pub(in crate::queue) fn dead_letter(
        &mut self,
        seq: Seq,
        entry: Entry,
        cause: Cause,
        effects: &mut Effects,
    ) {
        if let (Cause::Failed(_), Some(Log::Journal)) = (&cause, entry.log) {
            // The move may be journaled some batches after the consumer's outcome was confirmed, so
            // the journal must know that the message is not to be delivered again.
            let pending =
                QueueOp::SetDeliveryCounts(self.queue, seq, DeliveryCounts::DEAD_LETTER_PENDING);
            effects.record(Log::Journal, pending);
        }
        self.dead_letters.insert(seq, entry, cause);
        self.emit_dead_letters(effects);
    }

    /// Dead-letters every message that no consumer has.
    pub(in crate::queue) fn dead_letter_all(&mut self, reason: &str, effects: &mut Effects) {
        while let Some(position) = self.backlog.oldest()
            && let Some(entry) = self.backlog.remove(position)
        {
            self.dead_letter(position.seq(), entry, Cause::Failed(reason.into()), effects);
        }
        while let Some((seq, _, entry)) = self.deferred.pop_first() {
            self.dead_letter(seq, entry, Cause::Failed(reason.into()), effects);
        }
    }

    /// Removes the message at `location` for an operator, and returns whether it was still there.
    /// A message that a consumer has is not removed.
    pub(in crate::queue) fn remove_at(
        &mut self,
        location: Location,
        effects: &mut Effects,
    ) -> bool {
        let (seq, entry) = match location {
            Location::Unacked(..) => return false,
            Location::Deferred(due, seq) => {
                let Some((deferral, entry)) = self.deferred.remove(due, seq) else { return false };
                if deferral == Deferral::Retry {
                    self.groups.end_retry(entry.group, &mut self.backlog);
                }
                (seq, entry)
            }
            Location::DeadLetter(seq) => {
                let Some((entry, _)) = self.dead_letters.remove(seq) else { return false };
                (seq, entry)
            }
            Location::Backlog(position) => {
                let Some(entry) = self.backlog.remove(position) else { return false };
                (position.seq(), entry)
            }
        };
        self.tally.removed += 1;
        self.discard(seq, &entry, effects);
        true
    }

    /// Removes a message that could not be read, unless it is deferred or a consumer has it. Its log
    /// keeps it unless its bytes have been `saved` elsewhere.
    pub(in crate::queue) fn remove_damaged(
        &mut self,
        seq: Seq,
        saved: bool,
        effects: &mut Effects,
    ) {
        let in_backlog = self.backlog.find(seq).and_then(|position| self.backlog.remove(position));
        if let Some(mut entry) = in_backlog.or_else(|| Some(self.dead_letters.remove(seq)?.0)) {
            entry.log.take_if(|log| *log == Log::Journal && !saved);
            self.discard(seq, &entry, effects);
        }
    }

    /// Drops all messages of a queue that is being deleted, except for its outgoing dead letters.
    pub(in crate::queue) fn close(&mut self, effects: &mut Effects) {
        if self.dead_letters.is_empty() {
            self.paging.store_mut().delete(effects);
        } else {
            // The dead letters must still be paged in. The end of the last fetch deletes the store.
            self.paging.store_mut().make_transient(effects);
        }
        let parts =
            (take(&mut self.backlog), take(&mut self.deferred), take(&mut self.last_values));
        if self.count > MAX_STEPS_PER_LOCK {
            effects.garbage.push(Box::new(parts));
        }
        self.groups = Default::default();
        self.releases = Releases::default();
    }

    /// Returns when a message next expires or becomes due, or paging next has work to do.
    #[inline]
    pub(in crate::queue) fn next_deadline(&mut self, now: Now) -> Option<MonotonicTime> {
        let expiry = self.backlog.next_expiry().map(|expiry| match now.monotonic_at(expiry) {
            due if self.may_expire_more() => due,
            due => due.max(now.monotonic + MOVE_RETRY_INTERVAL),
        });
        let retry = match self.dead_letters.awaits_earlier_batch() {
            true => Some(now.monotonic + BATCH_RETRY_INTERVAL),
            false => self.dead_letters.is_blocked().then(|| now.monotonic + MOVE_RETRY_INTERVAL),
        };
        let limit = self.has_backlog_limits().then(|| self.next_limit_deadline(now)).flatten();
        earlier(
            earlier(earlier(expiry, limit), retry),
            earlier(self.paging.deadline(), self.deferred.next_due(now)),
        )
    }

    /// Requeues deferred messages that are due and expires messages, up to a bounded number.
    pub(in crate::queue) fn process_due(&mut self, effects: &mut Effects) {
        self.dead_letters.check_room(self.paging.resources());
        self.emit_dead_letters(effects);
        for _ in 0..MAX_STEPS_PER_LOCK {
            if let Some((seq, deferral, entry)) = self.deferred.pop_due(effects.now) {
                if deferral == Deferral::Retry {
                    self.groups.end_retry(entry.group, &mut self.backlog);
                } else if entry.log == Some(Log::Journal) {
                    self.barrier.record_due(seq, effects);
                }
                self.requeue(seq, entry, effects);
            } else if self.may_expire_more()
                && let Some(position) = self.backlog.pop_expired(effects.now.wall)
            {
                if let Some(entry) = self.backlog.remove(position) {
                    self.expire(position.seq(), entry, effects);
                }
            } else {
                break;
            }
        }
    }

    pub(super) fn defer(
        &mut self,
        due: Timestamp,
        deferral: Deferral,
        seq: Seq,
        mut entry: Entry,
        effects: &mut Effects,
    ) {
        if entry.log == Some(Log::Journal) && due.since(effects.now.wall) > LONG_DEFERRAL {
            entry.message = None;
        }
        self.paging.shrink(seq, &mut entry, effects);
        self.deferred.insert((due, seq), deferral, entry, effects.now);
    }

    /// Applies the last-value rule to a message that is about to join the backlog: if a message
    /// there has the same key, the older one is discarded. Returns whether this message is kept.
    pub(super) fn keep_last_value(
        &mut self,
        seq: Seq,
        entry: &Entry,
        effects: &mut Effects,
    ) -> bool {
        match self.last_values.same_key_in(&self.backlog, seq) {
            Some(other) if other.seq() > seq => {
                self.discard(seq, entry, effects);
                return false;
            }
            Some(other) => {
                let replaced = self.backlog.remove(other);
                let replaced = replaced.expect("the message with the same key is in the backlog");
                self.discard(other.seq(), &replaced, effects);
            }
            None => {}
        }
        self.last_values.set_latest(QueuePosition::new(entry.priority, seq));
        true
    }

    /// Removes a message from the counts and from its log.
    pub(super) fn discard(&mut self, seq: Seq, entry: &Entry, effects: &mut Effects) {
        self.subtract_from_totals(seq, entry, effects.now.monotonic);
        if let Some(log) = entry.log {
            effects.record_removal(log, self.queue, seq);
        }
    }

    /// Hands the router, in order, the dead letters that can move now. The router removes each
    /// from its log as it moves it.
    pub(super) fn emit_dead_letters(&mut self, effects: &mut Effects) {
        while let Some(letter) =
            self.dead_letters.pop_ready(self.paging.resources(), &effects.dead_letters)
        {
            let ReadyLetter { seq, entry, message, cause, permits, batch } = letter;
            self.subtract_from_totals(seq, &entry, effects.now.monotonic);
            let own_dlq = self.policy.dead_letter_queue.clone();
            let is_dropped =
                message.metadata().destination.kind().is_temporary() && own_dlq.is_none();
            self.tally.dead_lettered += u64::from(matches!(cause, Cause::Failed(_)) && !is_dropped);
            effects.dead_letters.push(PendingDeadLetter {
                message,
                from: self.queue,
                is_from_journal: self.paging.store_mut().is_defined_in(Log::Journal),
                stored: entry.log.map(|log| (log, seq)),
                cause,
                own_dlq,
                tenant: self.tenant.clone(),
                permits,
                batch,
            });
        }
        self.dead_letters.shrink_waiting(|seq, entry| self.paging.shrink(seq, entry, effects));
    }

    /// Offers a message again after `delay`. Meanwhile it holds back the rest of its group.
    fn retry_after(&mut self, delay: Duration, seq: Seq, entry: Entry, effects: &mut Effects) {
        if delay.is_zero() {
            return self.requeue(seq, entry, effects);
        }
        self.groups.begin_retry(entry.group);
        self.defer(effects.now.wall + delay, Deferral::Retry, seq, entry, effects);
    }

    pub(super) fn may_expire_more(&self) -> bool {
        self.policy.expiry_queue.is_none() || self.may_move_more()
    }

    /// Returns whether more messages may begin to move to another queue now. Paged-out messages move
    /// only as fast as they are paged in, and only while the journal has room for them.
    pub(super) fn may_move_more(&self) -> bool {
        self.dead_letters.len() < MAX_STEPS_PER_LOCK && !self.dead_letters.is_blocked()
    }

    pub(super) fn subtract_from_totals(&mut self, seq: Seq, entry: &Entry, now: MonotonicTime) {
        self.count -= 1;
        self.bytes -= entry.size();
        self.last_activity = now;
        self.last_values.remove(seq);
        self.releases.forget(seq);
        // The rest of the message's group may have been parked behind it.
        self.groups.resume(entry.group, &mut self.backlog);
    }
}
