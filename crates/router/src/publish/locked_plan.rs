//! Adds a batch's messages to their locked queues, within the queues' limits.

use std::sync::Arc;

use ferrymq_jms::{Condition, Refusal};
use ferrymq_store::{KeyHash, QueueId, QueueOp, Seq};
use parking_lot::MutexGuard;

use super::plan::{Plan, Step};
use super::{NewSchedules, PublishMode, Refusals, RoutedMessage, TransactionCommit};
use crate::Router;
use crate::disk::Log;
use crate::duplicates::DuplicateIds;
use crate::effects::Effects;
use crate::queue::State;
use crate::tenants::{QuotaCheck, Tenant};

/// A plan whose queues and duplicate windows are locked.
pub(super) struct LockedPlan<'a, 'w, 'q> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) windows: &'a mut [MutexGuard<'w, DuplicateIds>],
    pub(super) states: &'a mut [MutexGuard<'q, State>],
}

impl LockedPlan<'_, '_, '_> {
    pub(super) fn has_closed_target(&self) -> bool {
        self.states.iter().any(|state| state.is_closed())
            && (self.plan.steps.iter().filter(|step| !step.message.route.fans_out()))
                .flat_map(|step| self.plan.targets_of(step))
                .any(|index| self.states[*index].is_closed())
    }

    pub(super) fn push_all(
        &mut self,
        router: &Router,
        mode: PublishMode<'_>,
        new_schedules: &mut NewSchedules,
        effects: &mut Effects,
    ) -> Refusals {
        let plan = self.plan;
        let ends_prepared = mode.commit().and_then(|commit| commit.ends_prepared);
        if let Some((commit, first)) = mode.commit().zip(plan.steps.first())
            && let Err(refusal) = self.check_timeouts(commit)
        {
            return vec![(first.message.request_id, refusal)];
        }
        let sender = effects.tenant.as_ref().filter(|tenant| tenant.limits_stored()).cloned();
        let is_bounded = ends_prepared.is_none()
            && (sender.is_some() || self.states.iter().any(|state| state.is_bounded()));
        // A consumer must not see a persistent message that a standby would not recover, or that a
        // schedule would send again after a crash.
        let holds_persistent = router.lease().is_some() || matches!(mode, PublishMode::Firing(_));
        let (mut refused, mut published) = (Vec::new(), 0);
        for request in plan.steps.chunk_by(|a, b| a.message.request_id == b.message.request_id) {
            if is_bounded && let Err(full) = self.check_room(request, sender.as_ref()) {
                refused.push((request[0].message.request_id, full));
                match mode {
                    PublishMode::Independent | PublishMode::Relayed(_) | PublishMode::Firing(_) => {
                        continue;
                    }
                    PublishMode::UntilRefused | PublishMode::Commit(_) => break,
                }
            }
            for step in request {
                let RoutedMessage { entry, route, .. } = step.message;
                if !self.is_new(step, effects) {
                    router.counts.duplicates.add(1);
                    effects.send_report.iter_mut().for_each(|report| report.duplicates += 1);
                } else if entry.starts_schedule
                    && let Some(message) = entry.message()
                {
                    let new = router.scheduler.record_new(router, message, &route.target, effects);
                    new_schedules.extend(new);
                } else {
                    // If a crash lost a duplicate id whose message had been delivered, the sender's
                    // repeat would be delivered too.
                    let is_held = holds_persistent || step.duplicate_id.is_some();
                    let waits = mode.commit().is_some() || is_held && entry.persistent;
                    self.push(step, waits, effects);
                    published += entry.count();
                }
            }
        }
        router.counts.published.add(published);
        if let PublishMode::Firing(record_progress) = mode
            && refused.is_empty()
        {
            record_progress(effects);
        }
        if let Some(commit) = mode.commit().filter(|_| refused.is_empty()) {
            let filtered = plan
                .queues
                .iter()
                .zip(&mut *self.states)
                .filter(|(queue, _)| queue.filter().is_some());
            filtered.for_each(|(_, state)| state.end_unselected());
            for (consumer, queue) in commit.consumers {
                self.states[plan.index_of(queue)].commit(*consumer, commit.transaction, effects);
            }
            for op in ends_prepared.unwrap_or_default() {
                effects.record(Log::Journal, op.clone());
            }
        }
        refused
    }

    pub(super) fn push_relayed(
        &mut self,
        router: &Router,
        mark: Option<(QueueId, Seq)>,
        effects: &mut Effects,
    ) -> Refusals {
        for step in &self.plan.steps {
            for &index in self.plan.targets_of(step) {
                self.states[index].push_relayed(&step.message.entry, effects);
            }
        }
        let published = self.plan.steps.iter().map(|step| step.message.entry.count());
        router.counts.published.add(published.sum());
        if let Some((id, next)) = mark {
            effects.record(Log::Journal, QueueOp::Mark(id, next));
        }
        Vec::new()
    }

    /// Refuses the sends of a transaction that has settled a delivery which timed out. Another
    /// consumer may have that message now, and would repeat the sends.
    fn check_timeouts(&self, commit: &TransactionCommit<'_>) -> Result<(), Refusal> {
        for (consumer, queue) in commit.consumers {
            if self.states[self.plan.index_of(queue)]
                .has_timed_out_in(*consumer, commit.transaction)
            {
                let reason = format!("{queue} has taken a message back after its ack_timeout");
                return Err(Condition::TimedOut.because(reason));
            }
        }
        Ok(())
    }

    /// Checks that every queue has room for its share of one request. Duplicates do not count.
    pub(super) fn check_room(
        &self,
        request: &[Step<'_>],
        sender: Option<&Arc<Tenant>>,
    ) -> Result<(), Refusal> {
        let is_known = |(window, id): &(usize, KeyHash)| self.windows[*window].contains(id);
        let mut additions: Vec<(usize, (usize, usize))> = Vec::new();
        for step in request.iter().filter(|step| !step.duplicate_id.as_ref().is_some_and(is_known))
        {
            let amount = step.message.entry.amount();
            additions.extend(self.plan.targets_of(step).iter().map(|index| (*index, amount)));
        }
        additions.sort_unstable();
        let mut quotas = QuotaCheck::new(sender);
        additions.chunk_by(|a, b| a.0 == b.0).try_for_each(|same_queue| {
            let (index, _) = same_queue[0];
            let (count, bytes) = (same_queue.iter())
                .fold((0, 0), |total, (_, (count, bytes))| (total.0 + count, total.1 + bytes));
            let (queue, state) = (self.plan.queues[index], &self.states[index]);
            state.check_room(queue, count, bytes)?;
            quotas.add(queue, state.bytes(), bytes)
        })
    }

    /// Returns whether a message is not a duplicate, and remembers its duplicate id.
    fn is_new(&mut self, step: &Step<'_>, effects: &mut Effects) -> bool {
        let persistent = step.message.entry.persistent;
        step.duplicate_id
            .is_none_or(|(window, id)| self.windows[window].insert(id, persistent, effects))
    }

    fn push(&mut self, step: &Step<'_>, waits_for_journal: bool, effects: &mut Effects) {
        if let Some(report) = &mut effects.send_report {
            let queues = self.plan.targets_of(step).iter().map(|index| &**self.plan.queues[*index]);
            report.record(&step.message.entry, queues);
        }
        for &index in self.plan.targets_of(step) {
            let state = &mut self.states[index];
            if waits_for_journal {
                state.hold_back_until_durable();
            }
            let (RoutedMessage { entry, route, .. }, queue) =
                (step.message, self.plan.queues[index]);
            if state.is_closed() {
                continue;
            } else if entry.message().is_none() && route.is_late(queue) {
                state.push_late(entry, queue.filter().is_some(), effects);
            } else {
                state.push(entry, effects);
            }
        }
    }
}
