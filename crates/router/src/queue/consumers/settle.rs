//! Settling deliveries: their outcomes, transactions, and the deliveries of consumers that detach.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{ConsumerId, DetachReason, Enlistment, MessageId, Outcome, Tag, TransactionId};
use ferrymq_store::Seq;

use super::unacked::Unacked;
use super::{Consumer, Consumers};
use crate::dead_letters::Cause;
use crate::effects::Effects;
use crate::queue::messages::{Failure, Messages};

/// A consumer's reason for a rejection is cut to this many characters in the dead letter.
const MAX_REASON_LENGTH: usize = 500;

impl Consumers {
    pub(in crate::queue) fn has_unacked(&self, id: ConsumerId) -> bool {
        self.get(id).is_some_and(Consumer::has_unacked)
    }

    pub(in crate::queue) fn find_delivery(
        &mut self,
        id: ConsumerId,
        message: MessageId,
    ) -> Option<Tag> {
        self.by_id.get_mut(&id)?.find_delivery(message)
    }

    /// Applies `outcome` to the deliveries in `tags`, now or when their transaction commits.
    pub(in crate::queue) fn settle(
        &mut self,
        id: ConsumerId,
        tags: Range<Tag>,
        outcome: &Outcome,
        enlistment: Option<Enlistment>,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        if let Some(enlistment) = enlistment {
            consumer.settle_in_transaction(
                tags,
                outcome,
                enlistment,
                messages.paging_mut(),
                effects,
            );
        } else {
            let (tags, _) = consumer.check_settlement(tags);
            // The deliveries are moved out of the consumer while their outcomes are applied, because
            // `apply` needs all of `self`.
            let mut deliveries = std::mem::take(consumer.unacked_mut());
            deliveries
                .drain(tags, |_, unacked| self.apply(id, unacked, outcome, messages, effects));
            *self.settling_consumer(id).unacked_mut() = deliveries;
        }
        self.record_response(id);
        self.after_settling(id, messages, effects);
    }

    pub(in crate::queue) fn commit(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        let acks = consumer.end_transaction(transaction);
        acks.for_each(|_, unacked, run| self.apply(id, unacked, &run.outcome, messages, effects));
        self.record_response(id);
        self.after_settling(id, messages, effects);
    }

    /// See [`State::prepare`](crate::queue::State::prepare).
    pub(in crate::queue) fn prepare(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        messages: &mut Messages,
        effects: &mut Effects,
    ) -> Vec<Seq> {
        let Some(consumer) = self.by_id.get_mut(&id) else { return Vec::new() };
        consumer.prepare(transaction, messages.paging_mut(), effects)
    }

    /// See [`State::restore_prepared`](crate::queue::State::restore_prepared).
    pub(in crate::queue) fn restore_prepared(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        seqs: impl Iterator<Item = Seq>,
        messages: &mut Messages,
    ) {
        let metadata = Arc::clone(messages.paging().resources().metadata());
        let backlog = messages.backlog_mut();
        let entries = seqs.filter_map(|seq| {
            let mut entry = backlog.remove(backlog.find(seq)?)?;
            // The restart has counted this delivery, and a rollback would count it again.
            entry.counts.redeliveries = entry.counts.redeliveries.saturating_sub(1);
            Some((seq, entry))
        });
        self.by_id
            .insert(id, Consumer::for_restored_branch(id, transaction, entries, metadata).into());
        self.mark_ready(id);
    }

    /// See [`State::roll_back`](crate::queue::State::roll_back).
    pub(in crate::queue) fn roll_back(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        is_client_told: bool,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        let keeps_deliveries = is_client_told && consumer.is_attached();
        consumer.end_transaction(transaction).for_each(|tag, unacked, run| {
            if run.fail_on_rollback {
                self.apply(id, unacked, &Outcome::Failed, messages, effects);
            } else if keeps_deliveries {
                self.settling_consumer(id).unacked_mut().reinsert(tag, unacked);
            } else {
                unacked.abandon(DetachReason::Unsure, messages, effects);
            }
        });
        self.record_response(id);
        self.after_settling(id, messages, effects);
    }

    /// See [`State::detach`](crate::queue::State::detach).
    pub(in crate::queue) fn detach(
        &mut self,
        id: ConsumerId,
        reason: DetachReason,
        is_writing: bool,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        self.taken_over.retain(|other| *other != id);
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        self.attached -= usize::from(consumer.is_attached());
        let mut deliveries = consumer.detach(is_writing);
        self.unlist(id);
        messages.record_activity(effects.now.monotonic);

        self.recall_with_reserved(id, messages, effects);
        messages.backlog_mut().forget_cursor(id);
        let oldest = deliveries.first_tag();
        deliveries.drain(0..Tag::MAX, |tag, unacked| {
            // If the connection was lost, only the oldest delivery can have crashed the consumer, so
            // only that one counts as a failure.
            let skips_failure = reason == DetachReason::Lost && Some(tag) != oldest;
            unacked.abandon(
                if skips_failure { DetachReason::Unsure } else { reason },
                messages,
                effects,
            );
        });
        self.after_settling(id, messages, effects);
    }

    fn settling_consumer(&mut self, id: ConsumerId) -> &mut Consumer {
        self.by_id.get_mut(&id).expect("a consumer stays in the set while it settles")
    }

    /// Makes a consumer ready again, or removes it if it has detached and has no delivery left.
    pub(super) fn after_settling(
        &mut self,
        id: ConsumerId,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        if !self.get(id).is_some_and(Consumer::is_finished) {
            return self.mark_ready(id);
        }
        self.schedule_ack_timer(id);
        self.by_id.remove(&id);
        if self.by_id.len() < self.by_id.capacity() / 8 {
            self.by_id.shrink_to_fit();
        }
        if self.by_id.is_empty() {
            messages.barrier_mut().lower_mark(effects);
        }
    }

    /// Applies the outcome that the consumer `id` gave for one delivery.
    fn apply(
        &mut self,
        id: ConsumerId,
        Unacked { seq, entry, .. }: Unacked,
        outcome: &Outcome,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let group = entry.group;
        if group.is_some() && *outcome != Outcome::Accepted {
            // Later messages of the group must not overtake this one.
            self.recall(id, 0, messages, effects);
        }
        if !matches!(outcome, Outcome::Released | Outcome::Requeued) {
            messages.record_progress();
        }
        match outcome {
            Outcome::Accepted => messages.acknowledge(seq, &entry, effects),
            Outcome::Expired => messages.expire(seq, entry, effects),
            _ if entry.is_expired(effects.now.wall) => messages.expire(seq, entry, effects),
            Outcome::Requeued => messages.requeue(seq, entry, effects),
            Outcome::Released => {
                let is_attached = |id| self.get(id).is_some_and(Consumer::is_attached);
                messages.release(seq, entry, id, is_attached, effects);
            }
            Outcome::Rejected { reason } if messages.may_dead_letter(&entry) => {
                let detail = reason.as_ref().map(|reason| {
                    let is_cut = reason.chars().nth(MAX_REASON_LENGTH).is_some();
                    format!(": {reason:.MAX_REASON_LENGTH$}{}", if is_cut { "…" } else { "" })
                });
                let reason = format!("rejected by a consumer{}", detail.unwrap_or_default());
                messages.dead_letter(seq, entry, Cause::Failed(reason), effects);
            }
            Outcome::Failed | Outcome::Rejected { .. } => {
                messages.fail(seq, entry, Failure::Reported, effects)
            }
            Outcome::Undeliverable { .. } if !self.is_shared => {
                let reason = "undeliverable to the subscription's only consumer";
                messages.dead_letter(seq, entry, Cause::Failed(reason.into()), effects);
            }
            Outcome::Undeliverable { failed } => {
                self.settling_consumer(id).mark_undeliverable(seq);
                if *failed {
                    messages.fail(seq, entry, Failure::Reported, effects);
                } else {
                    messages.requeue(seq, entry, effects);
                }
            }
        }
        messages.release_claim(group);
    }
}

impl Unacked {
    /// Returns to the queue a delivery whose consumer has detached without settling it.
    fn abandon(self, reason: DetachReason, messages: &mut Messages, effects: &mut Effects) {
        let Self { seq, mut entry, .. } = self;
        let group = entry.group;
        match reason {
            DetachReason::Clean => messages.requeue(seq, entry, effects),
            DetachReason::Unsure => {
                messages.mark_redelivered(seq, &mut entry);
                messages.requeue(seq, entry, effects);
            }
            DetachReason::Lost => messages.fail(seq, entry, Failure::ConnectionLost, effects),
        }
        messages.release_claim(group);
    }
}
