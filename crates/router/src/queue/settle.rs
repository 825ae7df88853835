//! What becomes of a delivery: the retry table, transactions, and consumers that leave.

use std::ops::Range;
use std::time::Duration;

use ferrymq_jms::{ConsumerId, DetachReason, Enlistment, MessageId, Outcome, Tag, TransactionId};

use super::State;
use super::consumer::{Enlisted, Unacked};
use super::deferred::Deferral;
use super::entry::Entry;
use crate::dead_letters::Cause;
use crate::disk::Log;
use crate::effects::Effects;
use ferrymq_store::{DeliveryCounts, QueueOp, Seq};

/// A consumer's own words in a dead letter are cut to this many characters.
const REASON_LENGTH: usize = 500;

impl State {
    /// Whether the queue has that consumer, or has yet to tell it of its cancellation.
    pub(crate) fn knows(&self, id: ConsumerId) -> bool {
        self.consumers.contains_key(&id) || self.ousted.contains(&id) || self.is_closed()
    }

    /// Whether a consumer has deliveries that it is yet to settle.
    pub(crate) fn is_writing(&self, id: ConsumerId) -> bool {
        self.consumers.get(&id).is_some_and(|consumer| !consumer.held.is_empty())
    }

    pub(crate) fn find_delivery(&mut self, id: ConsumerId, message: MessageId) -> Option<Tag> {
        self.consumers.get_mut(&id)?.find(message)
    }

    pub(crate) fn settle(
        &mut self,
        id: ConsumerId,
        tags: Range<Tag>,
        outcome: &Outcome,
        enlistment: Option<Enlistment>,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let (mut held, mut freed) = (std::mem::take(&mut consumer.held), 0);
        let mut enlisted = Vec::new();
        held.drain(tags, |tag, mut held| {
            freed += held.entry.size();
            match enlistment {
                Some(Enlistment { forgotten, .. }) => {
                    self.paging.evict_if_tight(held.seq, &mut held.entry, effects);
                    enlisted.push(Enlisted { tag, held, outcome: outcome.clone(), forgotten });
                }
                None => self.conclude(id, held, outcome, effects),
            }
        });
        let consumer = self.consumers.get_mut(&id).expect("settling removes no consumer");
        consumer.held = held;
        consumer.held_bytes -= freed;
        if let Some(Enlistment { transaction, .. }) = enlistment {
            consumer.enlisted.entry(transaction).or_default().append(&mut enlisted);
        }
        self.review(id, effects);
    }

    pub(crate) fn commit(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        effects: &mut Effects,
    ) {
        for Enlisted { held, outcome, .. } in self.take_enlisted(id, transaction) {
            self.conclude(id, held, &outcome, effects);
        }
        self.review(id, effects);
    }

    pub(crate) fn roll_back(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        effects: &mut Effects,
    ) {
        for Enlisted { tag, held, forgotten, .. } in self.take_enlisted(id, transaction) {
            let consumer = self.consumers.get_mut(&id).expect("it had them");
            if forgotten {
                self.conclude(id, held, &Outcome::Failed, effects);
            } else if consumer.parted {
                self.take_back(held, DetachReason::Unsure, effects);
            } else {
                consumer.held_bytes += held.entry.size();
                consumer.held.insert(tag, held);
                consumer.forget_index();
            }
        }
        self.review(id, effects);
    }

    /// Gives a consumer nothing more, and takes back what it has. Deliveries that are being written
    /// stay with it while its connection is `writing`.
    pub(crate) fn detach(
        &mut self,
        id: ConsumerId,
        detach_reason: DetachReason,
        writing: bool,
        effects: &mut Effects,
    ) {
        self.ousted.retain(|other| *other != id);
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        if !std::mem::replace(&mut consumer.parted, true) {
            self.attached -= 1;
        }
        let owed = std::mem::take(&mut consumer.owed);
        let keeps = writing && consumer.settle_on_write;
        let mut held = if keeps { Default::default() } else { std::mem::take(&mut consumer.held) };
        for line in [&mut self.hungry, &mut self.exclusive] {
            line.retain(|other| *other != id);
        }
        self.draining.retain(|other| *other != id);
        self.abroad.note_departure(id);
        self.upkeep.note_departure(effects.now.monotonic);

        self.recall(id, 0, effects);
        self.backlog.forget(id);
        for (place, group) in owed {
            self.backlog.unpark(place);
            self.release_claim(Some(group));
        }
        let oldest = held.first_key();
        held.drain(0..Tag::MAX, |tag, held| {
            // Of a lost consumer's messages, only the oldest can be what brought it down.
            let blameless = detach_reason == DetachReason::Lost && Some(tag) != oldest;
            self.take_back(
                held,
                if blameless { DetachReason::Unsure } else { detach_reason },
                effects,
            );
        });
        self.review(id, effects);
    }

    fn take_enlisted(&mut self, id: ConsumerId, transaction: TransactionId) -> Vec<Enlisted> {
        let enlisted = self.consumers.get_mut(&id).and_then(|it| it.enlisted.remove(&transaction));
        enlisted.unwrap_or_default()
    }

    /// After a consumer has let go of deliveries: gives it more, or forgets it if it has left.
    fn review(&mut self, id: ConsumerId, effects: &mut Effects) {
        match self.consumers.get(&id) {
            Some(it) if it.parted && it.held.is_empty() && it.enlisted.is_empty() => {
                self.consumers.remove(&id);
                if self.consumers.is_empty() {
                    self.withdraw_mark(effects);
                }
            }
            _ => self.line_up(id),
        }
    }

    fn conclude(
        &mut self,
        id: ConsumerId,
        Unacked { seq, entry, .. }: Unacked,
        outcome: &Outcome,
        effects: &mut Effects,
    ) {
        let group = entry.group;
        if group.is_some() && *outcome != Outcome::Accepted {
            // Later messages of its group must not overtake it.
            self.recall(id, 0, effects);
        }
        if !matches!(outcome, Outcome::Released | Outcome::Requeued) {
            self.releases.note_progress();
        }
        match outcome {
            Outcome::Accepted => {
                self.books.tally.acknowledged += 1;
                self.discard(seq, &entry, effects);
            }
            _ if entry.is_expired(effects.now.wall) => self.expire(seq, entry, effects),
            Outcome::Requeued => self.requeue(seq, entry, effects),
            Outcome::Released => {
                let is_attached = |id| self.consumers.get(&id).is_some_and(|other| !other.parted);
                let releases = self.releases.record(seq, id, is_attached);
                self.retry_after(self.policy.back_off(releases), seq, entry, effects);
            }
            Outcome::Rejected { reason } if !entry.is_dead_letter => {
                let words = reason.as_ref().map(|it| format!(": {it:.REASON_LENGTH$}"));
                let reason = format!("rejected by a consumer{}", words.unwrap_or_default());
                self.exile(seq, entry, Cause::Failed(reason), effects);
            }
            Outcome::Failed | Outcome::Rejected { .. } => self.fail(seq, entry, true, effects),
            Outcome::Undeliverable { .. } if !self.shared => {
                let reason = "undeliverable to the subscription's only consumer";
                self.exile(seq, entry, Cause::Failed(reason.into()), effects);
            }
            Outcome::Undeliverable { failed } => {
                self.consumers.get_mut(&id).expect("it is settling").undeliverable_here.insert(seq);
                if *failed {
                    self.fail(seq, entry, true, effects);
                } else {
                    self.requeue(seq, entry, effects);
                }
            }
        }
        self.release_claim(group);
    }

    fn take_back(
        &mut self,
        Unacked { seq, mut entry, .. }: Unacked,
        detach_reason: DetachReason,
        effects: &mut Effects,
    ) {
        let group = entry.group;
        match detach_reason {
            DetachReason::Clean => self.requeue(seq, entry, effects),
            DetachReason::Unsure => {
                self.mark_redelivered(seq, &mut entry);
                self.requeue(seq, entry, effects);
            }
            DetachReason::Lost => self.fail(seq, entry, false, effects),
        }
        self.release_claim(group);
    }

    fn mark_redelivered(&mut self, seq: Seq, entry: &mut Entry) {
        entry.attempts.redeliveries = entry.attempts.redeliveries.saturating_add(1);
        self.gates.note_seen(seq);
    }

    fn fail(&mut self, seq: Seq, mut entry: Entry, back_off: bool, effects: &mut Effects) {
        self.mark_redelivered(seq, &mut entry);
        let failures = entry.attempts.failures.saturating_add(1);
        entry.attempts.failures = failures.min(DeliveryCounts::DEAD_LETTER_PENDING.failures - 1);
        if failures >= self.policy.max_failures && !entry.is_dead_letter {
            let reason = format!("delivery failed {failures} times");
            return self.exile(seq, entry, Cause::Failed(reason), effects);
        }
        if entry.home == Some(Log::Journal) {
            effects.note(Log::Journal, QueueOp::Attempt(self.id, seq, entry.attempts));
        }
        self.releases.forget(seq);
        let delay = if back_off { self.policy.back_off(failures) } else { Duration::ZERO };
        self.retry_after(delay, seq, entry, effects);
    }

    /// Offers a message again after a delay, during which it holds back its group.
    fn retry_after(&mut self, delay: Duration, seq: Seq, entry: Entry, effects: &mut Effects) {
        if delay.is_zero() {
            return self.requeue(seq, entry, effects);
        }
        self.begin_retry(entry.group);
        self.defer(effects.now.wall + delay, Deferral::Retry, seq, entry, effects);
    }
}
