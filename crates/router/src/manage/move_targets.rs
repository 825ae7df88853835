//! Finds the queues and subscriptions that messages are moved, copied or replayed to.
//!
//! A target is created only when a message is about to join it, and is deleted again if none does.

use std::sync::Arc;

use ferrymq_auth::Permission;
use ferrymq_jms::{Condition, DeadLetter, Destination, Kind, Refusal, Target};
use ferrymq_store::QueueId;

use super::manager::{Manager, QueueRef};
use crate::effects::Effects;
use crate::queue::Queue;
use crate::routing::Route;
use crate::subscriptions::Subscription;
use crate::{names, quotas};

/// The prefix of a target that names a subscription by its id, because its name is ambiguous.
const SUBSCRIPTION_BY_ID: &str = "/subscriptions/";

/// Where messages are moved or copied to: a queue, or one subscription on a topic.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MoveTarget {
    /// The destination that the messages will have.
    pub(super) destination: Destination,
    subscription: Option<SubscriptionRef>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum SubscriptionRef {
    Existing(QueueId),
    /// The name of a shared durable subscription that has yet to be created.
    New(Arc<str>),
}

/// The targets of one action. Dropping it deletes those that it created and left empty.
pub(super) struct MoveTargets {
    manager: Manager,
    source: QueueId,
    created: Vec<Arc<Queue>>,
    has_kept_one: bool,
}

impl Manager {
    /// Checks the target of a move or copy, and returns whether the action would create it.
    pub async fn is_new_target(&self, to: &str) -> Result<bool, Refusal> {
        Ok(self.would_create(&self.resolve_target(to).await?.0.address()))
    }

    /// Returns the target that `text` names, and its queue if that exists.
    async fn resolve_target(
        &self,
        text: &str,
    ) -> Result<(MoveTarget, Option<Arc<Queue>>), Refusal> {
        let (destination, queue) = match text.strip_prefix(SUBSCRIPTION_BY_ID).map(str::parse) {
            Some(Ok(id)) => self.subscription_by_id(id).await?,
            _ => match self.one_target(text)? {
                target if let Some(queue) = self.subscription_displayed_as(&target)? => {
                    self.check(Some(Permission::Send), &queue)?;
                    (target.destination, queue)
                }
                target => {
                    let effects = &mut self.new_effects();
                    self.check_target(Some(Permission::Send), &target)?;
                    quotas::check_target(self.router(), effects, &target)?;
                    if self.would_create(&target) {
                        let Target { destination, subscription } = target;
                        let subscription = subscription.map(SubscriptionRef::New);
                        return Ok((MoveTarget { destination, subscription }, None));
                    }
                    let mut route = Route::find(&mut self.router().change(effects), &target)?;
                    (target.destination, route.queues.remove(0))
                }
            },
        };
        let subscription = queue.subscription().map(|_| SubscriptionRef::Existing(queue.id));
        Ok((MoveTarget { destination, subscription }, Some(queue)))
    }

    fn one_target(&self, text: &str) -> Result<Target, Refusal> {
        let address = names::resolve(self.router(), text, None)?;
        match address.targets() {
            [target] if target.subscription.is_some() || !target.destination.kind().is_topic() => {
                Ok(target.clone())
            }
            _ => Err(Condition::Invalid
                .because(format!("{address} is not one queue, or one subscription such as t::q"))),
        }
    }

    /// Returns a subscription, after the topic that messages moved there will have as destination.
    async fn subscription_by_id(&self, id: QueueId) -> Result<(Destination, Arc<Queue>), Refusal> {
        let queue =
            self.find_authorized(&QueueRef::Subscription(id), Some(Permission::Send)).await?;
        let topic = queue.topics().find(|topic| !topic.is_pattern()).cloned().ok_or_else(|| {
            let reason =
                format!("{queue} has only wildcards; name it as TOPIC::NAME with one topic");
            Condition::Invalid.because(reason)
        })?;
        Ok((topic, queue))
    }

    /// Finds the subscription that lists show as `topic::name`. For a client that address means
    /// only the shared subscription, but a client's own subscription is displayed the same way.
    fn subscription_displayed_as(&self, target: &Target) -> Result<Option<Arc<Queue>>, Refusal> {
        let Some(name) = target.subscription.as_ref().filter(|_| !target.destination.is_pattern())
        else {
            return Ok(None);
        };
        let mut found = self.router().subscriptions.matching(&target.destination);
        found.retain(|queue| {
            let named = queue.subscription().and_then(|subscription| subscription.named.as_ref());
            named.is_some_and(|named| named.name.name == *name) && self.can_see(queue)
        });
        if found.len() > 1 {
            let ids: Vec<_> =
                found.iter().map(|queue| format!("{SUBSCRIPTION_BY_ID}{}", queue.id)).collect();
            return Err(Condition::Invalid.because(format!(
                "{} subscriptions on {} are named {name:?}; choose one of {}",
                found.len(),
                target.destination,
                ids.join(", ")
            )));
        }
        Ok(found.pop())
    }

    /// Returns whether finding the route to `target` would create a queue or a subscription.
    fn would_create(&self, Target { destination, subscription }: &Target) -> bool {
        let router = self.router();
        match subscription {
            _ if destination.is_pattern() => false,
            Some(name) => {
                !router.subscriptions.contains(&Subscription::addressed(destination, name))
            }
            None => {
                destination.kind() == Kind::Queue
                    && !router.queues.contains(destination)
                    && matches!(router.network.queue_toward(destination), Ok(None))
            }
        }
    }
}

impl MoveTarget {
    /// Returns the queue or subscription that a dead letter came from.
    pub(super) fn origin_of(letter: &DeadLetter) -> Self {
        let subscription = letter.subscription.map(SubscriptionRef::Existing);
        Self { destination: letter.origin.clone(), subscription }
    }

    /// Returns the address of a queue or of a new subscription.
    fn address(&self) -> Target {
        let subscription = match &self.subscription {
            Some(SubscriptionRef::New(name)) => Some(Arc::clone(name)),
            Some(SubscriptionRef::Existing(_)) | None => None,
        };
        Target { destination: self.destination.clone(), subscription }
    }
}

impl MoveTargets {
    pub(super) fn new(manager: Manager, source: &Queue) -> Self {
        Self { manager, source: source.id, created: Vec::new(), has_kept_one: false }
    }

    /// Returns the target of a move or copy, if the user may send there.
    pub(super) async fn resolve(&self, text: &str) -> Result<MoveTarget, Refusal> {
        match self.manager.resolve_target(text).await? {
            (_, Some(queue)) if queue.id == self.source => {
                Err(Condition::Invalid.because(format!("the messages are in {queue} already")))
            }
            (target, _) => Ok(target),
        }
    }

    /// Refuses unless dead letters can go back to `origin`, and the user may send there.
    pub(super) fn check_origin(
        &mut self,
        origin: &MoveTarget,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        if origin.subscription.is_none() {
            // Check first, because `queue_for` creates the queue if it no longer exists.
            self.manager.check_target(Some(Permission::Send), &origin.address())?;
        }
        let queue = self.queue_for(origin, effects)?;
        let subscription = queue.targets().find_map(|target| target.subscription);
        let target = Target { destination: origin.destination.clone(), subscription };
        self.manager.check_target(Some(Permission::Send), &target)
    }

    /// Returns the queue of a target, which is created if necessary.
    pub(super) fn queue_for(
        &mut self,
        target: &MoveTarget,
        effects: &mut Effects,
    ) -> Result<Arc<Queue>, Refusal> {
        let (router, destination) = (self.manager.router(), &target.destination);
        let queue = match &target.subscription {
            Some(SubscriptionRef::Existing(id)) => {
                let mut subscriptions = router.subscriptions.matching(destination).into_iter();
                subscriptions.find(|queue| queue.id == *id).ok_or_else(|| {
                    let reason = format!("its subscription on {destination} no longer exists");
                    Condition::Gone.because(reason)
                })?
            }
            None if destination.kind().is_topic() => {
                let reason = format!("it does not say which subscription on {destination} had it");
                return Err(Condition::Gone.because(reason));
            }
            Some(SubscriptionRef::New(_)) | None => {
                let address = target.address();
                let is_new = self.manager.would_create(&address);
                let queue = Route::find(&mut router.change(effects), &address)?.queues.remove(0);
                self.created.extend(is_new.then(|| Arc::clone(&queue)));
                queue
            }
        };
        if queue.id == self.source {
            return Err(Condition::Invalid.because("it is where it came from"));
        }
        Ok(queue)
    }

    /// Deletes the targets that were created and that nobody has used. Returns whether a target
    /// that the action has created remains.
    pub(super) fn delete_unused(&mut self, effects: &mut Effects) -> bool {
        let router = self.manager.router();
        for queue in self.created.drain(..) {
            let change = &mut router.change(effects);
            match queue.name() {
                Some(name) => router.queues.remove_if_untouched(change, name),
                None => router.subscriptions.delete_if_untouched(change, &queue),
            }
            self.has_kept_one |= !queue.lock().is_closed();
        }
        self.has_kept_one
    }
}

impl Drop for MoveTargets {
    fn drop(&mut self) {
        if !self.created.is_empty() {
            self.delete_unused(&mut self.manager.new_effects());
        }
    }
}
