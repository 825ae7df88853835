//! Making, pausing and deleting queues and subscriptions. Each returns once it is durable.

use crate::quotas;
use ferrymq_jms::{Condition, Kind, Refusal};
use tracing::info;

use super::{Manager, QueueRef};
use crate::effects::Effects;
use crate::queue::Queue;
use crate::subscriptions::Subscription;
use ferrymq_auth::Permission;
use ferrymq_store::AdminFlags;
use ferrymq_system::clock::Now;

impl Manager {
    /// Makes a queue if there is none of that name, and keeps it while idle and across restarts.
    pub async fn create_queue(&self, name: &str) -> Result<(), Refusal> {
        let address = self.address(Kind::Queue, name)?;
        let name = address.destination();
        if name.kind() != Kind::Queue || name.is_pattern() {
            let reason = format!("{address} is not a name for a queue that lasts");
            return Err(Condition::Invalid.because(reason));
        }
        self.check_destination(Some(Permission::Manage), name)?;
        quotas::check_target(&self.router, &address.targets()[0])?;
        let effects = &mut Effects::new(Now::read());
        self.router.queues.update_or_create(
            &mut self.router.change(effects),
            name,
            |state, effects| {
                state.set_admin_flags(AdminFlags { kept: true, ..state.orders() }, effects);
            },
        );
        self.router.disk.written(effects).await;
        Ok(())
    }

    /// Makes the shared durable subscription `topic::name` if there is none, and returns its id.
    pub async fn create_subscription(&self, topic: &str, name: &str) -> Result<u64, Refusal> {
        let address = self.subscription_address(topic, name)?;
        let target = &address.targets()[0];
        self.check_target(Some(Permission::Manage), target)?;
        quotas::check_target(&self.router, target)?;
        let effects = &mut Effects::new(Now::read());
        let wanted = Subscription::addressed(&target.destination, &name.into());
        let queue = self.router.subscriptions.update_or_create(
            &mut self.router.change(effects),
            wanted,
            None,
            |state, effects| {
                // If another made it just now, this waits until that is durable too.
                state.set_admin_flags(state.orders(), effects);
                Ok(())
            },
        )?;
        self.router.disk.written(effects).await;
        Ok(queue.id)
    }

    /// A paused queue takes messages and can be browsed, and gives its consumers nothing more.
    pub async fn set_paused(&self, which: &QueueRef, paused: bool) -> Result<(), Refusal> {
        let queue = self.open(which, Some(Permission::Manage)).await?;
        let effects = &mut Effects::new(Now::read());
        let was_closed = self.router.update(&queue, effects, |state, effects| {
            state.set_admin_flags(AdminFlags { paused, ..state.orders() }, effects);
            state.is_closed()
        });
        self.router.disk.written(effects).await;
        if was_closed {
            return Err(which.not_found());
        }
        self.log(if paused { "paused a queue" } else { "resumed a queue" }, &queue);
        Ok(())
    }

    /// Deletes a queue or subscription with all its messages, and cancels its consumers.
    pub async fn delete(&self, which: &QueueRef) -> Result<(), Refusal> {
        let queue = self.open(which, Some(Permission::Manage)).await?;
        if queue.name().is_some_and(|name| name.kind().is_temporary()) {
            let reason = format!("{queue} is temporary: it ends with the connection that made it");
            return Err(Condition::Locked.because(reason));
        }
        // To drop millions of messages at once would hold up the journal for everybody.
        self.purge(which).await?;
        let (router, effects) = (&self.router, &mut Effects::new(Now::read()));
        let why = Condition::Gone.because(format!("{queue} was deleted by an operator"));
        match queue.name() {
            Some(name) => router.queues.delete(&mut router.change(effects), name, why),
            None => router.subscriptions.cancel(&mut router.change(effects), &queue, why),
        }
        self.router.disk.written(effects).await;
        self.log("deleted a queue", &queue);
        Ok(())
    }

    /// Forgets a node that is away, and counts the messages that this has dead-lettered.
    pub async fn forget_node(&self, node: &str) -> Result<usize, Refusal> {
        self.require_admin()?;
        let mut effects = Effects::new(Now::read());
        let messages =
            self.router.network.forget_node(&mut self.router.change(&mut effects), node)?;
        self.router.disk.written(&effects).await;
        let user = self.user.name().map(|name| &**name);
        info!(user, node, messages, "an operator forgot a node");
        Ok(messages)
    }

    /// Leaves a trace of who changed what.
    pub(super) fn log(&self, what: &str, queue: &Queue) {
        info!(
            user = self.user.name().map(|name| &**name),
            queue = queue.to_string(),
            "an operator {what}"
        );
    }
}
