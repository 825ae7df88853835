//! Creates, pauses and deletes queues and subscriptions. Each operation returns once its result is
//! durable.

use ferrymq_auth::Permission;
use ferrymq_jms::{Condition, Kind, Refusal};
use ferrymq_store::AdminFlags;
use ferrymq_system::clock::Now;
use tracing::info;

use super::manager::{Manager, QueueRef};
use crate::effects::Effects;
use crate::queue::Queue;
use crate::quotas;
use crate::subscriptions::Subscription;

impl Manager {
    /// Returns effects under which new destinations belong to this manager's user.
    pub(super) fn new_effects(&self) -> Effects {
        let mut effects = Effects::new(Now::read());
        effects.tenant = self.user().name().map(|name| self.router().tenants.get(name));
        effects
    }

    /// Creates a queue unless it exists, and marks it to be kept while idle and across restarts.
    pub async fn create_queue(&self, name: &str) -> Result<(), Refusal> {
        let address = self.address(Kind::Queue, name)?;
        let name = address.destination();
        if name.kind() != Kind::Queue || name.is_pattern() {
            let reason = format!("{address} is not a name for a queue that lasts");
            return Err(Condition::Invalid.because(reason));
        }
        self.check_destination(Some(Permission::Manage), name)?;
        let effects = &mut self.new_effects();
        quotas::check_target(self.router(), effects, &address.targets()[0])?;
        if !self.router().queues.contains(name) {
            quotas::check_journal_space(self.router())?;
        }
        self.router().queues.update_or_create(
            &mut self.router().change(effects),
            name,
            |state, effects| {
                state.set_admin_flags(AdminFlags { kept: true, ..state.admin_flags() }, effects);
            },
        );
        self.router().disk.written(effects).await;
        Ok(())
    }

    /// Creates the shared durable subscription `topic::name` unless it exists, and returns its id.
    pub async fn create_subscription(&self, topic: &str, name: &str) -> Result<u64, Refusal> {
        let address = self.subscription_address(topic, name)?;
        let target = &address.targets()[0];
        self.check_target(Some(Permission::Manage), target)?;
        let effects = &mut self.new_effects();
        quotas::check_target(self.router(), effects, target)?;
        let wanted = Subscription::addressed(&target.destination, &name.into());
        let queue = self.router().subscriptions.update_or_create(
            &mut self.router().change(effects),
            wanted,
            None,
            |state, effects| {
                // Writing the flags again makes this call wait for durability even if another
                // client has only just created the subscription.
                state.set_admin_flags(state.admin_flags(), effects);
                Ok(())
            },
        )?;
        self.router().disk.written(effects).await;
        Ok(queue.id)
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
