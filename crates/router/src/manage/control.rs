//! Making, pausing and deleting queues and subscriptions. Each returns once it is durable.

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
        self.router.check_room_for(&address.targets()[0])?;
        let effects = &mut Effects::new(Now::read());
        self.router.with_queue(name, effects, |state, effects| {
            state.set_admin_flags(AdminFlags { kept: true, ..state.orders() }, effects);
        });
        self.finish(effects).await;
        Ok(())
    }

    /// Makes the shared durable subscription `topic::name` if there is none, and returns its id.
    pub async fn create_subscription(&self, topic: &str, name: &str) -> Result<u64, Refusal> {
        let address = self.subscription_address(topic, name)?;
        let target = &address.targets()[0];
        self.check_target(Some(Permission::Manage), target)?;
        self.router.check_room_for(target)?;
        let effects = &mut Effects::new(Now::read());
        let wanted = Subscription::addressed(&target.destination, &name.into());
        let queue = self.router.with_subscription(wanted, None, effects, |state, effects| {
            // If another made it just now, this waits until that is durable too.
            state.set_admin_flags(state.orders(), effects);
            Ok(())
        })?;
        self.finish(effects).await;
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
        self.finish(effects).await;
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
            Some(name) => router.delete_queue(name, why, effects),
            None => router.cancel_subscription(&queue, why, effects),
        }
        self.finish(effects).await;
        self.log("deleted a queue", &queue);
        Ok(())
    }

    /// Forgets a node that is away, and counts the messages that this has dead-lettered.
    pub async fn forget_node(&self, node: &str) -> Result<usize, Refusal> {
        self.require_admin()?;
        let mut effects = Effects::new(Now::read());
        let messages = self.router.forget_node(node, &mut effects)?;
        self.router.written(&effects).await;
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

    async fn finish(&self, effects: &mut Effects) {
        self.router.run_deferred(effects);
        self.router.written(effects).await;
    }
}
