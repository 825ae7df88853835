//! What a manager's user may see and do: the same as over any protocol.

use std::sync::Arc;

use ferrymq_jms::{Condition, Destination, Kind, Refusal, Scope, Target};

use super::{Manager, QueueRef};
use crate::queue::{Queue, Role};
use ferrymq_auth::Permission;

impl Manager {
    pub fn require_admin(&self) -> Result<(), Refusal> {
        let refusal = || Condition::Forbidden.because("only an administrator may do that");
        self.user.is_admin().then_some(()).ok_or_else(refusal)
    }

    /// Finds a queue on which the user has what is `needed`, or with none named, any permission.
    pub(super) async fn open(
        &self,
        which: &QueueRef,
        needed: Option<Permission>,
    ) -> Result<Arc<Queue>, Refusal> {
        // The answer must not tell a stranger whether a queue exists.
        if let QueueRef::Queue(name) = which {
            self.check_destination(needed, &Destination::new(Kind::Queue, name.as_str()))?;
        }
        let queue = self.find(which).await?;
        match self.check(needed, &queue) {
            Ok(()) => Ok(queue),
            Err(refusal) if self.sees(&queue) => Err(refusal),
            Err(_) => Err(which.not_found()),
        }
    }

    pub(super) fn sees(&self, queue: &Queue) -> bool {
        // A list may pass over thousands, so no refusal is worded for those that are plainly hidden.
        queue.targets().all(|it| self.has_any_permission(&it)) && self.check(None, queue).is_ok()
    }

    fn has_any_permission(&self, on: &Target) -> bool {
        Permission::ALL.into_iter().any(|permission| self.user.may(permission, on))
    }

    pub(super) fn check(&self, needed: Option<Permission>, queue: &Queue) -> Result<(), Refusal> {
        let subscription = match &queue.role {
            _ if self.user.is_admin() => return Ok(()),
            Role::Queue(name) => return self.check_destination(needed, name),
            Role::Subscription(subscription) => subscription,
            Role::Outbox(..) => return self.require_admin(),
        };
        subscription.check_user(Some(&self.user))?;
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
        let has = |permission| self.user.check_target(permission, on);
        match needed {
            Some(Permission::Send) => has(Permission::Send),
            // To learn its name is to be able to send to it, and its messages are its owner's.
            _ if on.destination.kind().is_temporary() => self.require_admin(),
            Some(permission) => has(permission),
            None if self.has_any_permission(on) => Ok(()),
            None => has(Permission::Consume),
        }
    }
}

impl Queue {
    /// What a client would write to reach it, as far as permissions go.
    pub(super) fn targets(&self) -> impl Iterator<Item = Target> {
        let named = self.subscription().and_then(|it| it.named.as_ref()).map(|it| &it.name);
        let name = named.filter(|it| matches!(it.scope, Scope::Topic(_))).map(|it| &it.name);
        let destinations = self.name().into_iter().chain(self.topics());
        destinations.map(move |it| Target { destination: it.clone(), subscription: name.cloned() })
    }
}
