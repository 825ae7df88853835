//! The settings of one queue, which override its policy.

use std::sync::Arc;

use ferrymq_jms::{Condition, QueueSettings, Refusal};
use ferrymq_store::{QueueOp, SettingsRecord};
use ferrymq_system::clock::MonotonicTime;

use super::State;
use crate::disk::Log;
use crate::effects::Effects;
use crate::policy::{Assigned, Policy};
use crate::queue::Queue;

/// What a queue has once it has been given any settings.
pub(super) struct OwnSettings {
    current: QueueSettings,
    /// What clients last declared. Repeating it is no change, and so does not undo an operator's.
    declared: QueueSettings,
    /// The policy that the queue would have without its settings.
    base_policy: Arc<Policy>,
    /// The time from which `expires_after` counts. It is `None` while the queue has a consumer.
    unused_since: Option<MonotonicTime>,
}

impl OwnSettings {
    /// Returns the memory that the settings take, with the policy that is made from them.
    pub(super) fn memory_size(&self) -> usize {
        let name_size = |settings: &QueueSettings| {
            settings.dead_letter_queue.as_ref().map_or(0, |queue| queue.name().len())
        };
        size_of::<Self>()
            + size_of::<Policy>()
            + name_size(&self.current)
            + name_size(&self.declared)
    }

    /// Records whether the queue has a consumer now.
    pub(super) fn record_use(&mut self, is_used: bool, now: MonotonicTime) {
        self.unused_since = (!is_used).then(|| self.unused_since.unwrap_or(now));
    }

    /// Returns when the queue is deleted, unless it is used before then.
    pub(super) fn expires_at(&self) -> Option<MonotonicTime> {
        Some(self.unused_since? + self.current.expires_after?)
    }
}

impl State {
    /// Returns the queue's policy, with its own settings applied.
    pub(crate) fn policy(&self) -> &Policy {
        self.messages.policy()
    }

    /// Returns the queue's own settings, if it has any.
    pub(crate) fn settings(&self) -> Option<&QueueSettings> {
        self.settings.as_ref().map(|own| &own.current).filter(|current| !current.is_empty())
    }

    /// Returns the settings that clients last declared, if the queue has ever had settings.
    pub(crate) fn declared_settings(&self) -> Option<&QueueSettings> {
        self.settings.as_ref().map(|own| &own.declared)
    }

    /// Returns whether the queue has nothing that a new queue of its name would not have.
    pub(crate) fn is_blank(&self) -> bool {
        let is_unused = self.messages.count() == 0 && !self.is_named_by_consumer();
        is_unused && self.settings.is_none() && self.admin_flags.are_none()
    }

    pub(crate) fn is_declared(&self) -> bool {
        self.is_declared
    }

    /// Records that the settings file declares this new queue.
    pub(crate) fn mark_declared(&mut self) {
        self.is_declared = true;
    }

    /// Refuses to delete this state's `queue` if the settings file declares it.
    pub(crate) fn check_not_declared(&self, queue: &Queue) -> Result<(), Refusal> {
        let reason = || format!("the settings file declares {queue}; remove it from there first");
        if self.is_declared { Err(Condition::Locked.because(reason())) } else { Ok(()) }
    }

    /// Takes what a reloaded settings file gives the queue. Its own settings still override that.
    pub(crate) fn follow(&mut self, assigned: Assigned, effects: &mut Effects) {
        let Assigned { policy, retention, is_declared } = assigned;
        if self.is_closed() {
            return;
        }
        if std::mem::replace(&mut self.is_declared, is_declared) && !is_declared {
            self.postpone_expiry();
        }
        retention.into_iter().for_each(|limits| self.set_retention_limits(limits));
        let policy = match &mut self.settings {
            Some(own) => {
                own.base_policy = policy;
                own.base_policy.with_settings(&own.current).into()
            }
            None => policy,
        };
        if policy != *self.messages.policy() {
            self.set_policy(policy, effects);
        }
    }

    /// Makes `expires_after` count from the current change.
    pub(crate) fn postpone_expiry(&mut self) {
        self.settings.iter_mut().for_each(|own| own.unused_since = None);
    }

    /// Replaces and journals the queue's settings, and applies them to its messages and consumers.
    pub(crate) fn set_settings(
        &mut self,
        current: QueueSettings,
        declared: QueueSettings,
        effects: &mut Effects,
    ) {
        if self.is_closed() {
            return;
        } else if self.is_durable {
            self.define(effects);
            let record = SettingsRecord::new(&current, &declared);
            effects.record(Log::Journal, QueueOp::SetSettings(self.id, record.into()));
        }
        self.apply_settings(current, declared, effects);
    }

    pub(super) fn apply_settings(
        &mut self,
        current: QueueSettings,
        declared: QueueSettings,
        effects: &mut Effects,
    ) {
        let base_policy = match self.settings.take() {
            Some(former) => former.base_policy,
            None => Arc::clone(self.messages.policy()),
        };
        self.set_policy(base_policy.with_settings(&current).into(), effects);
        self.settings = (!current.is_empty() || !declared.is_empty())
            .then(|| OwnSettings { current, declared, base_policy, unused_since: None }.into());
    }

    fn set_policy(&mut self, policy: Arc<Policy>, effects: &mut Effects) {
        self.messages.set_policy(policy, effects);
        self.consumers.follow_policy(self.messages.policy(), effects);
    }
}
