//! The registry of subscriptions: finding them by topic or by name, creating and deleting them.

mod retention;

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrymq_auth::User;
use ferrymq_jms::{
    Condition, Destination, Flow, NamedSubscription, Refusal, Scope, StartPosition, Subscribe,
    SubscriptionName,
};
use ferrymq_store::QueueOp;
use foldhash::HashMap;
use parking_lot::RwLock;
use tracing::warn;

use super::subscription::{BRIDGE_OWNER, Subscription, SubscriptionKey};
use crate::Router;
use crate::change::Change;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::{Consumer, Lag, Queue, Role, State};
use crate::retention::Replay;
use crate::trie::Trie;

/// All subscriptions. Adding or deleting one outdates the routes to its topics.
#[derive(Default)]
pub(crate) struct SubscriptionRegistry(RwLock<Index>);

#[derive(Default)]
struct Index {
    by_topic: Trie<Arc<Queue>>,
    /// Temporary topics have their own trie, so that no wildcard matches them.
    by_temporary_topic: Trie<Arc<Queue>>,
    by_name: HashMap<SubscriptionKey, Arc<Queue>>,
    /// The subscriptions that hold retained messages, by the name of their topic.
    retaining: BTreeMap<Box<str>, Arc<Queue>>,
    subscriptions: usize,
    temporary_topics: usize,
}

impl SubscriptionRegistry {
    /// Returns the number of subscriptions and temporary topics together.
    pub(crate) fn len(&self) -> usize {
        let index = self.0.read();
        index.subscriptions + index.temporary_topics
    }

    /// Returns whether a subscription with the same name exists.
    pub(crate) fn contains(&self, subscription: &Subscription) -> bool {
        subscription.key().is_some_and(|key| self.0.read().by_name.contains_key(&key))
    }

    /// Returns the subscription with this name, if there is one.
    pub(crate) fn named(&self, named: NamedSubscription) -> Option<Arc<Queue>> {
        self.0.read().by_name.get(&(named.name, named.durable)).cloned()
    }

    /// Returns the subscriptions that a message published to `topic` is offered to, in order of id.
    pub(crate) fn matching(&self, topic: &Destination) -> Vec<Arc<Queue>> {
        let index = self.0.read();
        let trie =
            if topic.kind().is_temporary() { &index.by_temporary_topic } else { &index.by_topic };
        trie.matches(topic).cloned().collect()
    }

    /// Returns the subscriptions of all ordinary topics. One with several topics occurs several times.
    pub(crate) fn all(&self) -> Vec<Arc<Queue>> {
        self.0.read().by_topic.values().into_iter().cloned().collect()
    }

    /// Registers a subscription that was restored from the journal.
    pub(crate) fn insert(&self, queue: &Arc<Queue>) {
        self.0.write().insert(queue);
    }

    /// Updates the subscription that `wanted` describes, and returns it.
    ///
    /// The subscription is created if it is new, and replaced if it exists with other topics or
    /// another filter. A `consumer` must be its owner, and becomes the owner if there is none.
    pub(crate) fn update_or_create(
        &self,
        change: &mut Change<'_>,
        wanted: Subscription,
        consumer: Option<&User>,
        update: impl FnOnce(&mut State, &mut Effects) -> Result<(), Refusal>,
    ) -> Result<Arc<Queue>, Refusal> {
        self.update_or_create_from(change, (wanted, StartPosition::Next), consumer, update)
    }

    /// Does what [`Self::update_or_create`] does. A new subscription begins at `start`.
    pub(crate) fn update_or_create_from(
        &self,
        change: &mut Change<'_>,
        (wanted, start): (Subscription, StartPosition),
        consumer: Option<&User>,
        update: impl FnOnce(&mut State, &mut Effects) -> Result<(), Refusal>,
    ) -> Result<Arc<Queue>, Refusal> {
        retention::check_name(&wanted)?;
        let gate = (start != StartPosition::Next).then(|| change.router.retention_gate.close());
        let mut index = self.0.write();
        let mut existing = wanted.key().and_then(|key| index.by_name.get(&key)).cloned();
        if let Some(queue) = &existing {
            let current = subscription_of(queue);
            current.check_user(consumer)?;
            if current.is_shared() != wanted.is_shared() {
                let how = if current.is_shared() { "shared" } else { "not shared" };
                return Err(Condition::Locked.because(format!("{queue} exists, and is {how}")));
            } else if !current.takes_same_messages_as(&wanted) {
                index.delete_for_replacement(change, queue, &wanted)?;
                existing = None;
            }
        }
        let (queue, replay) = match existing {
            Some(queue) => (queue, None),
            None => index.create(change, wanted, start)?,
        };
        let updated = change.update(&queue, |state, effects| {
            state.define(effects);
            update(state, effects)?;
            if let Some(user) = consumer.and_then(User::name)
                && subscription_of(&queue).owner.set(Arc::clone(user)).is_ok()
                && let Some(definition) = queue.role.definition().filter(|_| queue.durable)
            {
                effects.record(Log::Journal, QueueOp::Define(queue.id, definition.into()));
            }
            Ok::<_, Refusal>(())
        });
        drop((index, gate));
        replay.into_iter().for_each(|replay| replay.run(change));
        updated.map(|()| queue)
    }

    /// Detaches the current consumer of a client's unshared subscription, so that `consumer` can
    /// attach. Both have the same client id, so the old connection is most likely dead already.
    pub(crate) fn take_over(
        &self,
        change: &mut Change<'_>,
        wanted: &Subscription,
        consumer: &Consumer,
        user: Option<&User>,
    ) {
        let key = wanted.key().filter(|(name, _)| matches!(name.scope, Scope::Client(_)));
        let queue = key.and_then(|key| self.0.read().by_name.get(&key).cloned());
        let is_own = |found: &Subscription| !found.is_shared() && found.check_user(user).is_ok();
        if let Some(queue) =
            queue.filter(|queue| !wanted.is_shared() && is_own(subscription_of(queue)))
        {
            change.update(&queue, |state, effects| state.take_over(consumer, effects));
        }
    }

    /// Returns the request with which a consumer would resume a durable subscription unchanged.
    pub(crate) fn find_durable(
        &self,
        name: &SubscriptionName,
        user: Option<&User>,
    ) -> Result<Subscribe, Refusal> {
        let queue = self.0.read().durable(name, user)?;
        let found = subscription_of(&queue);
        Ok(Subscribe {
            selector: found.filter.selector.clone(),
            no_local: found.filter.local.is_some(),
            named: found.named.clone(),
            ..Subscribe::new(found.topics.clone(), Flow::Credit)
        })
    }

    /// Deletes a durable subscription, unless it has consumers.
    pub(crate) fn delete_durable(
        &self,
        change: &mut Change<'_>,
        name: &SubscriptionName,
        user: Option<&User>,
    ) -> Result<(), Refusal> {
        let mut index = self.0.write();
        let queue = index.durable(name, user)?;
        index.delete_if(change, &queue, |state, _| {
            state.check_not_declared(&queue).and_then(|()| check_unused(&queue, state))
        })
    }

    /// Deletes a non-durable subscription if its last consumer has left.
    pub(crate) fn delete_if_abandoned(&self, change: &mut Change<'_>, queue: &Arc<Queue>) {
        if queue.is_transient() {
            // An error means that the subscription still has consumers.
            let _ = self.0.write().delete_if(change, queue, |state, _| check_unused(queue, state));
        }
    }

    /// Deletes a subscription even if it has consumers, which are cancelled with `reason`.
    pub(crate) fn cancel(&self, change: &mut Change<'_>, queue: &Arc<Queue>, reason: Refusal) {
        let _ = self.0.write().delete_if(change, queue, |_, _| Ok(reason));
    }

    /// Deletes a subscription if nobody has used it since it was created.
    pub(crate) fn delete_if_untouched(&self, change: &mut Change<'_>, queue: &Arc<Queue>) {
        let in_use = || Condition::Locked.because(format!("{queue} is in use"));
        let _ = self.0.write().delete_if(change, queue, |state, _| {
            if state.is_untouched() { check_unused(queue, state) } else { Err(in_use()) }
        });
    }

    /// Cancels a non-durable subscription that is too far behind.
    pub(crate) fn cancel_slow(&self, change: &mut Change<'_>, queue: &Arc<Queue>, lag: Lag) {
        let reason = format!("{queue} has stalled, {lag}");
        warn!("cancelled a subscriber: {reason}");
        self.cancel(change, queue, Condition::LimitExceeded.because(reason));
    }

    pub(crate) fn add_temporary_topic(&self) {
        self.0.write().temporary_topics += 1;
    }

    /// Cancels all subscriptions of a temporary topic that is being deleted.
    pub(crate) fn delete_temporary_topic(
        &self,
        change: &mut Change<'_>,
        topic: &Destination,
        reason: &Refusal,
    ) {
        self.0.write().temporary_topics -= 1;
        for queue in &self.matching(topic) {
            self.cancel(change, queue, reason.clone());
        }
        change.router.route_changes.record(topic.name());
    }
}

impl Index {
    /// Creates a subscription. The caller must run the replay that it begins with, if any.
    fn create(
        &mut self,
        change: &mut Change<'_>,
        wanted: Subscription,
        start: StartPosition,
    ) -> Result<(Arc<Queue>, Option<Replay>), Refusal> {
        let ids = &change.router.ids;
        let id = if wanted.is_durable() { ids.next() } else { ids.next_transient() };
        let queue = change.new_queue(id, Role::Subscription(wanted));
        let replay = self.begin_replay(change, &queue, start)?;
        self.insert(&queue);
        record_change(change.router, &queue);
        Ok((queue, replay))
    }

    fn insert(&mut self, queue: &Arc<Queue>) {
        let subscription = subscription_of(queue);
        for target in subscription.topics.targets() {
            let topic = &target.destination;
            self.trie_for(topic).insert(topic.name(), queue.id, Arc::clone(queue));
        }
        if subscription.is_retention() {
            let topic = subscription.topics.destination().name();
            self.retaining.insert(topic.into(), Arc::clone(queue));
        }
        self.subscriptions += 1;
        self.by_name.extend(subscription.key().map(|key| (key, Arc::clone(queue))));
    }

    fn remove(&mut self, queue: &Queue) {
        let subscription = subscription_of(queue);
        for target in subscription.topics.targets() {
            self.trie_for(&target.destination).remove(target.destination.name(), queue.id);
        }
        if subscription.is_retention() {
            self.retaining.remove(subscription.topics.destination().name());
        }
        self.subscriptions -= 1;
        if let Some(key) = subscription.key() {
            self.by_name.remove(&key);
        }
    }

    fn trie_for(&mut self, topic: &Destination) -> &mut Trie<Arc<Queue>> {
        if topic.kind().is_temporary() { &mut self.by_temporary_topic } else { &mut self.by_topic }
    }

    /// Finds a durable subscription that `user` may use.
    fn durable(&self, name: &SubscriptionName, user: Option<&User>) -> Result<Arc<Queue>, Refusal> {
        let found = self.by_name.get(&(name.clone(), true));
        let queue = found.filter(|queue| !queue.is_retention()).ok_or_else(|| {
            let reason = format!("there is no durable subscription named {:?}", name.name);
            Condition::NotFound.because(reason)
        })?;
        subscription_of(queue).check_user(user).map(|()| Arc::clone(queue))
    }

    /// Deletes a subscription that is resumed with other topics or another filter.
    ///
    /// JMS drops the waiting messages in that case. An operator who edits a bridge's settings does
    /// not intend that, so a bridge's messages are dead-lettered.
    fn delete_for_replacement(
        &mut self,
        change: &mut Change<'_>,
        queue: &Arc<Queue>,
        replacement: &Subscription,
    ) -> Result<(), Refusal> {
        self.delete_if(change, queue, |state, effects| {
            let reason = check_unused(queue, state)?;
            if replacement.owner.get().is_some_and(|owner| **owner == *BRIDGE_OWNER) {
                state.dead_letter_all("the bridge's topic or selector was changed", effects);
            } else if let messages @ 1.. = state.depth() {
                warn!(messages, "emptied {queue}, which was resumed with another topic or filter");
            }
            Ok(reason)
        })
    }

    /// Deletes a subscription if `decide` returns `Ok`, with the reason to give its consumers.
    fn delete_if(
        &mut self,
        change: &mut Change<'_>,
        queue: &Arc<Queue>,
        decide: impl FnOnce(&mut State, &mut Effects) -> Result<Refusal, Refusal>,
    ) -> Result<(), Refusal> {
        let router = change.router;
        let is_deleted = change.update(queue, |state, effects| {
            if state.is_closed() {
                return Ok::<_, Refusal>(false);
            }
            let reason = decide(state, effects)?;
            state.close(reason, effects);
            record_change(router, queue);
            Ok(true)
        })?;
        if is_deleted {
            self.remove(queue);
        }
        Ok(())
    }
}

/// Returns the reason to record for deleting a subscription, or an error if it has consumers.
fn check_unused(queue: &Queue, state: &State) -> Result<Refusal, Refusal> {
    match state.has_consumers() {
        true => Err(Condition::Locked.because(format!("{queue} is in use"))),
        false => Ok(Condition::Gone.because(format!("{queue} was deleted"))),
    }
}

fn record_change(router: &Router, queue: &Queue) {
    for target in subscription_of(queue).topics.targets() {
        router.route_changes.record(target.destination.name());
    }
}

fn subscription_of(queue: &Queue) -> &Subscription {
    queue.subscription().expect("the subscription registry holds only subscriptions")
}
