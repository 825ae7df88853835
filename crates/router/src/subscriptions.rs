//! Topic subscriptions, each of which is a queue.

use std::sync::{Arc, OnceLock};

use ferrymq_jms::{
    Address, Condition, Destination, Flow, NamedSubscription, Refusal, Scope, Selector,
    SelectorInput, Subscribe, SubscriptionName, Target,
};
use foldhash::{HashMap, HashSet};
use tracing::warn;

use super::Router;
use super::disk::Log;
use super::effects::Effects;
use super::queue::{Consumer, Queue, Role, State};
use super::trie::Trie;
use ferrymq_auth::{Permission, User};
use ferrymq_store::QueueOp;

/// The owner of a bridge's subscription. No user's name has a colon.
pub(super) const BRIDGE: &str = "a:bridge";

/// What a subscription takes from which topics.
pub(super) struct Subscription {
    pub(super) topics: Address,
    pub(super) filter: Filter,
    pub(super) named: Option<NamedSubscription>,
    /// The first user to consume from it, if it is named.
    pub(super) owner: OnceLock<Arc<str>>,
}

#[derive(Default)]
pub(super) struct Filter {
    pub(super) selector: Option<Selector>,
    /// Whose messages it leaves out.
    pub(super) local: Option<Publisher>,
}

/// Who sends, as no-local sees it.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Publisher {
    Connection(u64),
    User(Arc<str>),
    /// JMS has a durable subscription leave out all connections with its client id.
    Client(Arc<str>),
}

impl Subscription {
    pub(super) fn takes(&self, message: &SelectorInput<'_>, from: &[Publisher]) -> bool {
        let Filter { selector, local } = &self.filter;
        // Another user's client id is another, however it is spelled.
        let is_stranger = |it: &Publisher| match (it, self.owner.get()) {
            (Publisher::User(user), Some(owner)) => user != owner,
            _ => false,
        };
        local.as_ref().is_none_or(|local| !from.contains(local) || from.iter().any(is_stranger))
            && selector.as_ref().is_none_or(|selector| selector.matches(message))
    }

    /// The shared durable subscription that `topic::name` means.
    pub(super) fn addressed(topic: &Destination, name: &Arc<str>) -> Self {
        let scope = Scope::Topic(topic.name().into());
        let name = SubscriptionName { scope, name: Arc::clone(name) };
        let named = Some(NamedSubscription { name, durable: true, shared: true });
        Self {
            topics: topic.clone().into(),
            filter: Filter::default(),
            named,
            owner: OnceLock::new(),
        }
    }

    pub(super) fn is_durable(&self) -> bool {
        self.named.as_ref().is_some_and(|named| named.durable)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.named.as_ref().is_some_and(|named| named.shared)
    }

    /// Refuses a user whom it does not belong to. One that has no owner yet is for whoever may
    /// consume from its topics.
    pub(super) fn check_user(&self, user: Option<&User>) -> Result<(), Refusal> {
        let (Some(user), Some(named)) = (user, &self.named) else { return Ok(()) };
        let subscription = matches!(named.name.scope, Scope::Topic(_)).then_some(&named.name.name);
        let may = |permission| {
            self.topics.targets().iter().all(|topic| {
                let target = Target { subscription: subscription.cloned(), ..topic.clone() };
                user.check_target(permission, &target).is_ok()
            })
        };
        let is_theirs = match self.owner.get() {
            Some(owner) => user.name() == Some(owner),
            None => may(Permission::Consume),
        };
        (is_theirs || may(Permission::Manage)).then_some(()).ok_or_else(|| {
            Condition::Forbidden.because(format!(
                "the subscription {:?} is another user's, and needs the manage permission",
                named.name.name
            ))
        })
    }

    fn key(&self) -> Option<Key> {
        self.named.as_ref().map(|named| (named.name.clone(), named.durable))
    }

    /// Compares selectors by their text, so that a change of protocol loses no messages.
    fn takes_the_same_as(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.filter, &other.filter);
        let topics = |it: &Self| it.topics.targets().iter().cloned().collect::<HashSet<_>>();
        topics(self) == topics(other)
            && ours.local == theirs.local
            && ours.selector.as_ref().map(Selector::text)
                == theirs.selector.as_ref().map(Selector::text)
    }
}

/// A name, and whether it is that of a durable subscription.
type Key = (SubscriptionName, bool);

#[derive(Default)]
pub(super) struct Subscriptions {
    topics: Trie<Arc<Queue>>,
    /// Apart from the others, so that no wildcard matches them.
    temporary_topics: Trie<Arc<Queue>>,
    named: HashMap<Key, Arc<Queue>>,
    count: usize,
    pub(super) temporary_topic_count: usize,
}

impl Subscriptions {
    /// Counts temporary topics too.
    pub(super) fn len(&self) -> usize {
        self.count + self.temporary_topic_count
    }

    pub(super) fn has(&self, subscription: &Subscription) -> bool {
        subscription.key().is_some_and(|key| self.named.contains_key(&key))
    }

    /// The subscriptions that a topic feeds, in order of id.
    pub(super) fn on(&self, topic: &Destination) -> Vec<Arc<Queue>> {
        let temporary = topic.kind().is_temporary();
        let trie = if temporary { &self.temporary_topics } else { &self.topics };
        trie.matches(topic).cloned().collect()
    }

    /// All but those on temporary topics. One on several topics comes several times.
    pub(super) fn all(&self) -> Vec<Arc<Queue>> {
        self.topics.values().into_iter().cloned().collect()
    }

    pub(super) fn insert(&mut self, queue: &Arc<Queue>) {
        let subscription = subscription_of(queue);
        for target in subscription.topics.targets() {
            let topic = &target.destination;
            self.trie(topic).insert(topic.name(), queue.id, Arc::clone(queue));
        }
        self.count += 1;
        self.named.extend(subscription.key().map(|key| (key, Arc::clone(queue))));
    }

    fn remove(&mut self, queue: &Queue) {
        let subscription = subscription_of(queue);
        for target in subscription.topics.targets() {
            self.trie(&target.destination).remove(target.destination.name(), queue.id);
        }
        self.count -= 1;
        if let Some(key) = subscription.key() {
            self.named.remove(&key);
        }
    }

    fn durable(&self, name: &SubscriptionName, user: Option<&User>) -> Result<Arc<Queue>, Refusal> {
        let queue = self.named.get(&(name.clone(), true)).ok_or_else(|| {
            let reason = format!("there is no durable subscription named {:?}", name.name);
            Condition::NotFound.because(reason)
        })?;
        subscription_of(queue).check_user(user).map(|()| Arc::clone(queue))
    }

    fn trie(&mut self, topic: &Destination) -> &mut Trie<Arc<Queue>> {
        if topic.kind().is_temporary() { &mut self.temporary_topics } else { &mut self.topics }
    }
}

impl Router {
    /// Changes the subscription that `wanted` describes, and returns it. It is made if it is new,
    /// and made afresh if it exists with other topics or another filter. A `consumer` must be
    /// its owner, or becomes that. The caller follows up.
    pub(super) fn with_subscription(
        &self,
        wanted: Subscription,
        consumer: Option<&User>,
        effects: &mut Effects,
        change: impl FnOnce(&mut State, &mut Effects) -> Result<(), Refusal>,
    ) -> Result<Arc<Queue>, Refusal> {
        let mut all = self.subscriptions.write();
        let mut existing = wanted.key().and_then(|key| all.named.get(&key)).cloned();
        if let Some(queue) = &existing {
            let current = subscription_of(queue);
            current.check_user(consumer)?;
            if current.is_shared() != wanted.is_shared() {
                let how = if current.is_shared() { "shared" } else { "not shared" };
                return Err(Condition::Locked.because(format!("{queue} exists, and is {how}")));
            } else if !current.takes_the_same_as(&wanted) {
                self.make_way(&mut all, queue, &wanted, effects)?;
                existing = None;
            }
        }
        let queue = existing.unwrap_or_else(|| {
            let queue = self.new_queue(self.ids.add(1), Role::Subscription(wanted), effects.now);
            all.insert(&queue);
            self.generation.add(1);
            queue
        });
        let mut state = queue.lock();
        state.define(effects);
        let result = change(&mut state, effects);
        if let Some(user) = consumer.and_then(User::name).filter(|_| result.is_ok())
            && subscription_of(&queue).owner.set(Arc::clone(user)).is_ok()
            && let Some(definition) = queue.role.definition().filter(|_| queue.durable)
        {
            effects.note(Log::Journal, QueueOp::Define(queue.id, definition.into()));
        }
        self.unlock(&[&queue], [state], effects);
        result.map(|()| queue)
    }

    /// Frees a client's own subscription for its new consumer. The client id being the same, the
    /// old connection is most likely one that is dead and has not yet timed out.
    pub(super) fn take_over(
        &self,
        wanted: &Subscription,
        (consumer, user): (&Consumer, Option<&User>),
        effects: &mut Effects,
    ) {
        let key = wanted.key().filter(|(name, _)| matches!(name.scope, Scope::Client(_)));
        let queue = key.and_then(|key| self.subscriptions.read().named.get(&key).cloned());
        let is_own = |it: &Subscription| !it.is_shared() && it.check_user(user).is_ok();
        if let Some(queue) = queue.filter(|it| !wanted.is_shared() && is_own(subscription_of(it))) {
            self.update(&queue, effects, |state, effects| state.take_over(consumer, effects));
        }
    }

    pub(super) fn find_durable(
        &self,
        name: &SubscriptionName,
        user: Option<&User>,
    ) -> Result<Subscribe, Refusal> {
        let queue = self.subscriptions.read().durable(name, user)?;
        let found = subscription_of(&queue);
        Ok(Subscribe {
            selector: found.filter.selector.clone(),
            no_local: found.filter.local.is_some(),
            named: found.named.clone(),
            ..Subscribe::new(found.topics.clone(), Flow::Credit)
        })
    }

    pub(super) fn delete_durable(
        &self,
        name: &SubscriptionName,
        user: Option<&User>,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let mut all = self.subscriptions.write();
        let queue = all.durable(name, user)?;
        self.delete_unused(&mut all, &queue, effects)
    }

    /// Ends a non-durable subscription if its last consumer has left.
    pub(super) fn delete_if_abandoned(&self, queue: &Arc<Queue>, effects: &mut Effects) {
        if queue.is_transient() {
            // A refusal means that it has other consumers.
            let _ = self.delete_unused(&mut self.subscriptions.write(), queue, effects);
        }
    }

    pub(super) fn delete_subscriptions_on(
        &self,
        topic: &Destination,
        why: &Refusal,
        effects: &mut Effects,
    ) {
        let queues = self.subscriptions.read().on(topic);
        for queue in &queues {
            self.cancel_subscription(queue, why.clone(), effects);
        }
        self.generation.add(1);
    }

    /// Deletes a subscription from under its consumers, who are told why.
    pub(super) fn cancel_subscription(
        &self,
        queue: &Arc<Queue>,
        why: Refusal,
        effects: &mut Effects,
    ) {
        let _ = self.delete_if(&mut self.subscriptions.write(), queue, effects, |_, _| Ok(why));
    }

    fn delete_unused(
        &self,
        all: &mut Subscriptions,
        queue: &Arc<Queue>,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        self.delete_if(all, queue, effects, |state, _| check_unused(queue, state))
    }

    /// Deletes a subscription for one of its name that takes other messages. JMS has a client mean
    /// to drop those that wait. Whoever edits a bridge's settings does not.
    fn make_way(
        &self,
        all: &mut Subscriptions,
        queue: &Arc<Queue>,
        successor: &Subscription,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        self.delete_if(all, queue, effects, |state, effects| {
            let why = check_unused(queue, state)?;
            if successor.owner.get().is_some_and(|owner| **owner == *BRIDGE) {
                state.dead_letter_all("the bridge's topic or selector was changed", effects);
            } else if let messages @ 1.. = state.depth() {
                warn!(messages, "emptied {queue}, which was resumed with another topic or filter");
            }
            Ok(why)
        })
    }

    /// Deletes a subscription if `decide` gives a reason, rather than refusing.
    fn delete_if(
        &self,
        all: &mut Subscriptions,
        queue: &Arc<Queue>,
        effects: &mut Effects,
        decide: impl FnOnce(&mut State, &mut Effects) -> Result<Refusal, Refusal>,
    ) -> Result<(), Refusal> {
        let mut state = queue.lock();
        if !state.is_closed() {
            let why = decide(&mut state, effects)?;
            self.close(&mut state, why, effects);
            self.unlock(&[queue], [state], effects);
            all.remove(queue);
        }
        Ok(())
    }
}

/// The reason to give for deleting a subscription, unless it has consumers.
fn check_unused(queue: &Queue, state: &State) -> Result<Refusal, Refusal> {
    match state.has_consumers() {
        true => Err(Condition::Locked.because(format!("{queue} is in use"))),
        false => Ok(Condition::Gone.because(format!("{queue} was deleted"))),
    }
}

fn subscription_of(queue: &Queue) -> &Subscription {
    queue.subscription().expect("only subscriptions are filed here")
}
