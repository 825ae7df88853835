//! Creates, configures, pauses and deletes queues and subscriptions. Each operation returns once its
//! result is durable.

use ferrymq_auth::Permission;
use ferrymq_jms::{Condition, Kind, QueueSettings, Refusal, Target};
use ferrymq_store::AdminFlags;
use ferrymq_system::clock::Now;
use tracing::info;

use super::manager::{Manager, QueueRef};
use crate::effects::Effects;
use crate::queue::{Queue, State};
use crate::subscriptions::Subscription;
use crate::{declaration, quotas};

/// Sets or unsets some of a queue's settings, and leaves the others as they are.
pub type SettingsEdit<'a> = &'a (dyn Fn(&mut QueueSettings) + Sync);

impl Manager {
    /// Returns effects under which new destinations belong to this manager's user.
    pub(super) fn new_effects(&self) -> Effects {
        let mut effects = Effects::new(Now::read());
        effects.tenant = self.user().name().map(|name| self.router().tenants.get(name));
        effects
    }

    /// Creates a queue unless it exists, marks it to be kept while idle and across restarts, and
    /// edits its settings.
    pub async fn create_queue(&self, name: &str, edit: SettingsEdit<'_>) -> Result<(), Refusal> {
        let address = self.address(Kind::Queue, name)?;
        let name = address.destination();
        if name.kind() != Kind::Queue || name.is_pattern() {
            let reason = format!("{address} is not a name for a queue that lasts");
            return Err(Condition::Invalid.because(reason));
        }
        self.check_destination(Some(Permission::Manage), name)?;
        self.check_edit(address.targets(), edit)?;
        let effects = &mut self.new_effects();
        quotas::check_target(self.router(), effects, &address.targets()[0])?;
        if !self.router().queues.contains(name) {
            quotas::check_journal_space(self.router())?;
        }
        let (queue, is_edited) = self.router().queues.update_or_create(
            &mut self.router().change(effects),
            name,
            |state, effects| {
                state.set_admin_flags(AdminFlags { kept: true, ..state.admin_flags() }, effects);
                edit_settings(state, edit, effects)
            },
        );
        self.finish_edit(&queue, is_edited, effects).await;
        Ok(())
    }

    /// Creates the shared durable subscription `topic::name` unless it exists, edits its settings,
    /// and returns its id.
    pub async fn create_subscription(
        &self,
        topic: &str,
        name: &str,
        edit: SettingsEdit<'_>,
    ) -> Result<u64, Refusal> {
        let address = self.subscription_address(topic, name)?;
        let target = &address.targets()[0];
        self.check_target(Some(Permission::Manage), target)?;
        self.check_edit(address.targets(), edit)?;
        let effects = &mut self.new_effects();
        quotas::check_target(self.router(), effects, target)?;
        let wanted = Subscription::addressed(&target.destination, &name.into());
        let mut is_edited = false;
        let queue = self.router().subscriptions.update_or_create(
            &mut self.router().change(effects),
            wanted,
            None,
            |state, effects| {
                // Writing the flags again makes this call wait for durability even if another
                // client has only just created the subscription.
                state.set_admin_flags(state.admin_flags(), effects);
                is_edited = edit_settings(state, edit, effects);
                Ok(())
            },
        )?;
        self.finish_edit(&queue, is_edited, effects).await;
        Ok(queue.id)
    }

    /// Edits the settings of a queue or subscription that exists.
    pub async fn configure(
        &self,
        queue_ref: &QueueRef,
        edit: SettingsEdit<'_>,
    ) -> Result<(), Refusal> {
        let queue = self.find_authorized(queue_ref, Some(Permission::Manage)).await?;
        if queue.is_retention() {
            let reason = format!("{queue} holds retained messages, which only a policy can limit");
            return Err(Condition::Invalid.because(reason));
        }
        self.check_edit(&queue.targets().collect::<Vec<_>>(), edit)?;
        let effects = &mut Effects::new(Now::read());
        let is_edited = self
            .router()
            .update(&queue, effects, |state, effects| edit_settings(state, edit, effects));
        self.finish_edit(&queue, is_edited, effects).await;
        Ok(())
    }

    /// Checks the values that an edit sets, for a queue or subscription with these `targets`.
    fn check_edit(&self, targets: &[Target], edit: SettingsEdit<'_>) -> Result<(), Refusal> {
        let mut given = QueueSettings::default();
        edit(&mut given);
        declaration::check_values(self.router(), &given)?;
        declaration::check_dead_letter_access(Some(self.user()), targets, &given)
    }

    async fn finish_edit(&self, queue: &Queue, is_edited: bool, effects: &Effects) {
        self.router().disk.written(effects).await;
        if is_edited {
            self.log_action("changed the settings of a queue", queue);
        }
    }

    /// Pauses or resumes deliveries. A paused queue still accepts messages and can be browsed.
    pub async fn set_paused(&self, queue_ref: &QueueRef, paused: bool) -> Result<(), Refusal> {
        let queue = self.find_authorized(queue_ref, Some(Permission::Manage)).await?;
        let effects = &mut Effects::new(Now::read());
        let was_closed = self.router().update(&queue, effects, |state, effects| {
            state.set_admin_flags(AdminFlags { paused, ..state.admin_flags() }, effects);
            state.is_closed()
        });
        self.router().disk.written(effects).await;
        if was_closed {
            return Err(queue_ref.not_found());
        }
        self.log_action(if paused { "paused a queue" } else { "resumed a queue" }, &queue);
        Ok(())
    }

    /// Deletes a queue or subscription with all its messages, and cancels its consumers.
    pub async fn delete(&self, queue_ref: &QueueRef) -> Result<(), Refusal> {
        let queue = self.find_authorized(queue_ref, Some(Permission::Manage)).await?;
        if queue.name().is_some_and(|name| name.kind().is_temporary()) {
            let reason = format!("{queue} is temporary: it ends with the connection that made it");
            return Err(Condition::Locked.because(reason));
        }
        queue.lock().check_not_declared(&queue)?;
        // Purge in batches first. Dropping millions of messages at once would stall the journal for
        // every client.
        self.purge(queue_ref).await?;
        let (router, effects) = (self.router(), &mut Effects::new(Now::read()));
        let reason = Condition::Gone.because(format!("{queue} was deleted by an operator"));
        match queue.name() {
            Some(name) => router.queues.delete(&mut router.change(effects), name, reason),
            None => router.subscriptions.cancel(&mut router.change(effects), &queue, reason),
        }
        self.router().disk.written(effects).await;
        self.log_action("deleted a queue", &queue);
        Ok(())
    }

    /// Forgets a node whose link is down, and returns the number of messages that were waiting for
    /// it and are now dead-lettered.
    pub async fn forget_node(&self, node: &str) -> Result<usize, Refusal> {
        self.require_admin()?;
        let mut effects = Effects::new(Now::read());
        let messages =
            self.router().network.forget_node(&mut self.router().change(&mut effects), node)?;
        self.router().disk.written(&effects).await;
        let user = self.user().name().map(|name| &**name);
        info!(user, node, messages, "an operator forgot a node");
        Ok(messages)
    }

    /// Logs which user changed which queue.
    pub(super) fn log_action(&self, what: &str, queue: &Queue) {
        info!(
            user = self.user().name().map(|name| &**name),
            queue = queue.to_string(),
            "an operator {what}"
        );
    }
}

/// Applies an operator's edit, and returns whether it changed anything.
fn edit_settings(state: &mut State, edit: SettingsEdit<'_>, effects: &mut Effects) -> bool {
    let before = state.settings().cloned().unwrap_or_default();
    let mut after = before.clone();
    edit(&mut after);
    let is_edited = after != before;
    if is_edited {
        state.set_settings(after, state.declared_settings().cloned().unwrap_or_default(), effects);
    }
    is_edited
}
