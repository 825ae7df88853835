//! The permission checks of a [`Manager`]. Its user has the same permissions as over any protocol.

use std::sync::Arc;

use ferrymq_auth::Permission;
use ferrymq_jms::{Destination, Kind, Refusal, Scope, Target};

use super::manager::{Manager, QueueRef};
use crate::queue::{Queue, Role};

impl Manager {
    /// Refuses unless the user is an administrator.
    pub fn require_admin(&self) -> Result<(), Refusal> {
        self.user().require_admin()
    }

    /// Returns whether the queue exists and the user has `permission` on it.
    pub async fn may(&self, permission: Permission, on: &QueueRef) -> bool {
        self.find_authorized(on, Some(permission)).await.is_ok()
    }

    /// Returns the queue if the user has the `needed` permission on it. If `needed` is `None`, any
    /// permission is enough.
    pub(super) async fn find_authorized(
        &self,
        queue_ref: &QueueRef,
        needed: Option<Permission>,
    ) -> Result<Arc<Queue>, Refusal> {
        // Check the name first, so that the error does not reveal whether the queue exists.
        if let QueueRef::Queue(name) = queue_ref {
            self.check_destination(needed, &Destination::new(Kind::Queue, name.as_str()))?;
        }
        let queue = self.find(queue_ref).await?;
        match self.check(needed, &queue) {
            Ok(()) => Ok(queue),
            Err(refusal) if self.can_see(&queue) => Err(refusal),
            Err(_) => Err(queue_ref.not_found()),
        }
    }

    /// Refuses to go on with long-running work if the user has been revoked since it began.
    pub(super) fn check_can_continue(&self) -> Result<(), Refusal> {
        self.user().revocation().map_or(Ok(()), Err)
    }

    /// Returns whether the user has any permission on the queue, and may therefore see it listed.
    pub(super) fn can_see(&self, queue: &Queue) -> bool {
        // A list can test thousands of queues. The first test is cheap, because it formats no
        // refusal for a queue that is hidden.
        queue.targets().all(|target| self.has_any_permission(&target))
            && self.check(None, queue).is_ok()
    }

    /// A monitor counts as having one, which lets it see the figures and do nothing else.
    fn has_any_permission(&self, on: &Target) -> bool {
        self.user().is_monitor()
            || Permission::ALL.into_iter().any(|permission| self.user().may(permission, on))
    }

    /// Refuses unless the user has the `needed` permission on a queue, or on every topic of a
    /// subscription.
    pub(super) fn check(&self, needed: Option<Permission>, queue: &Queue) -> Result<(), Refusal> {
        let subscription = match &queue.role {
            _ if self.user().is_admin() => return Ok(()),
            Role::Queue(name) => return self.check_destination(needed, name),
            Role::Subscription(subscription) => subscription,
            Role::Internal { .. } => return self.require_admin(),
        };
        if needed.is_some() || !self.user().is_monitor() {
            subscription.check_user(Some(self.user()))?;
        }
        queue.targets().try_for_each(|target| self.check_target(needed, &target))
    }

    pub(super) fn check_destination(
        &self,
        needed: Option<Permission>,
        on: &Destination,
    ) -> Result<(), Refusal> {
        self.check_target(needed, &Target { destination: on.clone(), subscription: None })
    }

    pub(super) fn check_target(
        &self,
        needed: Option<Permission>,
        on: &Target,
    ) -> Result<(), Refusal> {
        let has = |permission| self.user().check_target(permission, on);
        match needed {
            Some(Permission::Send) => has(Permission::Send),
            // Anyone who knows the name of a temporary destination can send to it, and its messages
            // belong to its owner. Only an administrator may therefore see or manage it.
            _ if on.destination.kind().is_temporary() => self.require_admin(),
            Some(permission) => has(permission),
            None if self.has_any_permission(on) => Ok(()),
            None => has(Permission::Consume),
        }
    }
}

impl Queue {
    /// Returns the targets on which a user needs permissions to use this queue.
    pub(super) fn targets(&self) -> impl Iterator<Item = Target> {
        let named = self
            .subscription()
            .and_then(|subscription| subscription.named.as_ref())
            .map(|named| &named.name);
        let name =
            named.filter(|name| matches!(name.scope, Scope::Topic(_))).map(|name| &name.name);
        let destinations = self.name().into_iter().chain(self.topics());
        destinations.map(move |destination| Target {
            destination: destination.clone(),
            subscription: name.cloned(),
        })
    }
}
