//! From names to queues.

use std::sync::Arc;

use ferrymq_jms::{
    Address, Condition, Destination, Kind, Refusal, Selector, SelectorInput, Target,
};
use tracing::debug;
use uuid::Uuid;

use super::Router;
use super::effects::Effects;
use super::policy::Policy;
use super::queue::{Queue, Role, State};
use super::subscriptions::{Publisher, Subscription};
use ferrymq_store::QueueId;

/// A composite address may be as long as this many names.
const NAMES_PER_ADDRESS: usize = 16;

/// Another node's outbox, and the selectors of which one must choose a message for it.
pub(super) type RemoteFilter = (QueueId, Vec<Selector>);

/// Where a message to one target goes, for as long as the router's generation stays the same.
pub(super) struct Route {
    pub(super) target: Target,
    pub(super) generation: u64,
    pub(super) policy: Policy,
    /// In order of id.
    pub(super) queues: Vec<Arc<Queue>>,
    /// How many of them take every message.
    pub(super) unfiltered: usize,
    sieves: Vec<RemoteFilter>,
}

impl Route {
    pub(super) fn new(
        target: Target,
        generation: u64,
        policy: Policy,
        queues: Vec<Arc<Queue>>,
    ) -> Self {
        let unfiltered = queues.iter().filter(|queue| queue.filter().is_none()).count();
        Self { target, generation, policy, queues, unfiltered, sieves: Vec::new() }
    }

    /// Whether one of its queues takes a message.
    pub(super) fn admits(
        &self,
        queue: &Queue,
        message: &SelectorInput<'_>,
        from: &[Publisher],
    ) -> bool {
        match self.sieves.iter().find(|(outbox, _)| *outbox == queue.id) {
            Some((_, selectors)) => selectors.iter().any(|selector| selector.matches(message)),
            None => queue.takes(message, from),
        }
    }

    /// Whether it leads to whoever subscribes, so that a queue that has gone needs no successor.
    pub(super) fn fans_out(&self) -> bool {
        self.target.destination.kind().is_topic() && self.target.subscription.is_none()
    }
}

impl Router {
    pub(super) fn resolve(&self, text: &str, hint: Option<Kind>) -> Result<Address, Refusal> {
        self.check_length("an address", text, NAMES_PER_ADDRESS)?;
        let address = Address::parse(text, |name| match hint {
            // Qpid JMS gives a reply-to the kind of its consumer when the sender did not say.
            Some(kind) if kind.is_temporary() && self.is_named_as_temporary(name) => kind,
            Some(Kind::Queue) => Kind::Queue,
            Some(Kind::Topic | Kind::TemporaryTopic) => Kind::Topic,
            _ if self.policies.declares_topic(name) => Kind::Topic,
            _ => Kind::Queue,
        })?;
        for Target { destination, subscription } in address.targets() {
            self.check_destination_name(destination.name())?;
            self.check_name("a subscription's name", subscription.as_deref().unwrap_or(""))?;
        }
        Ok(if self.network.is_some() { address.renamed(|it| self.localized(it)) } else { address })
    }

    /// Implements [`ferrymq_jms::Broker::prefer_existing_queues`].
    pub(super) fn prefer_existing_queues(&self, topics: &Address) -> Option<Address> {
        let is_topic =
            |it: &Target| it.destination.kind() == Kind::Topic && it.subscription.is_none();
        let topics = Some(topics.targets()).filter(|targets| targets.iter().all(is_topic))?;
        let queue_for = |topic: &Destination| {
            let queue = Destination::new(Kind::Queue, topic.name());
            (self.queues.contains_key(&queue) && !self.policies.declares_topic(topic.name()))
                .then_some(queue)
        };
        topics.iter().find_map(|topic| queue_for(&topic.destination))?;
        let destinations = topics.iter().flat_map(|Target { destination: topic, .. }| {
            let queue = queue_for(topic);
            let is_subscribed = || {
                let mut subscriptions = self.subscriptions.read().on(topic);
                self.add_outboxes(topic, &mut subscriptions);
                !subscriptions.is_empty()
            };
            let topic = (queue.is_none() || is_subscribed()).then(|| topic.clone());
            queue.into_iter().chain(topic)
        });
        Address::composite(destinations).ok()
    }

    pub(super) fn new_queue(
        &self,
        id: QueueId,
        role: Role,
        now: ferrymq_system::clock::Now,
    ) -> Arc<Queue> {
        let policy = match &role {
            Role::Queue(name) => self.policies.of(name),
            Role::Subscription(subscription) => self.policies.of(subscription.topics.destination()),
            Role::Outbox(..) => Policy::default(),
        };
        Queue::new(id, role, policy, &self.memory, self.disk.is_some(), now)
    }

    fn is_named_as_temporary(&self, name: &str) -> bool {
        let on_node = name.split_once('@').filter(|_| self.network.is_some());
        Uuid::try_parse(on_node.map_or(name, |(id, _)| id)).is_ok()
    }

    pub(super) fn check_destination_name(&self, name: &str) -> Result<(), Refusal> {
        let name = name.strip_prefix(Destination::DEAD_LETTERS).unwrap_or(name);
        self.check_name("a destination's name", name)
    }

    pub(super) fn check_name(&self, what: &str, name: &str) -> Result<(), Refusal> {
        self.check_length(what, name, 1)
    }

    fn check_length(&self, what: &str, text: &str, names: usize) -> Result<(), Refusal> {
        let limit = self.settings.limits.name_size.saturating_mul(names);
        if text.len() > limit {
            let reason = format!("{what} is longer than the limit of {limit} bytes");
            return Err(Condition::LimitExceeded.because(reason));
        }
        Ok(())
    }

    /// The route to `target`, whose queue or subscription is made if this is its first use.
    pub(super) fn route(&self, target: &Target, effects: &mut Effects) -> Result<Route, Refusal> {
        let (generation, destination) = (self.generation.get(), &target.destination);
        let mut sieves = Vec::new();
        let queues = match (destination.kind(), &target.subscription) {
            _ if destination.is_pattern() => {
                let reason = format!("cannot send to {destination}, which has a wildcard");
                return Err(Condition::Invalid.because(reason));
            }
            (_, Some(name)) => {
                let subscription = Subscription::addressed(destination, name);
                vec![self.with_subscription(subscription, None, effects, |_, _| Ok(()))?]
            }
            _ if let Some(outbox) = self.outbox_to(destination)? => vec![outbox],
            (Kind::Queue, _) => vec![self.queue(destination, effects)],
            (Kind::TemporaryQueue, _) => vec![self.temporary_queue(destination)?],
            (Kind::Topic, _) => {
                let mut queues = self.subscriptions.read().on(destination);
                sieves = self.add_outboxes(destination, &mut queues);
                queues
            }
            (Kind::TemporaryTopic, _) => {
                self.owner(destination)?;
                self.subscriptions.read().on(destination)
            }
        };
        let policy = self.policies.of(&self.without_node(destination));
        let route = Route::new(target.clone(), generation, policy, queues);
        Ok(Route { unfiltered: route.unfiltered - sieves.len(), sieves, ..route })
    }

    /// Changes the queue of that name, and returns it. The caller follows up.
    pub(super) fn with_queue<R>(
        &self,
        name: &Destination,
        effects: &mut Effects,
        change: impl FnOnce(&mut State, &mut Effects) -> R,
    ) -> (Arc<Queue>, R) {
        // While its entry is held, the queue cannot be removed as idle.
        let queue = self.queues.entry(name.clone()).or_insert_with(|| {
            self.new_queue(self.ids.add(1), Role::Queue(name.clone()), effects.now)
        });
        let mut state = queue.lock();
        let result = change(&mut state, effects);
        self.unlock(&[&queue], [state], effects);
        (Arc::clone(&queue), result)
    }

    fn queue(&self, name: &Destination, effects: &mut Effects) -> Arc<Queue> {
        let known = self.queues.get(name).map(|queue| Arc::clone(&queue));
        known.unwrap_or_else(|| self.with_queue(name, effects, |_, _| ()).0)
    }

    pub(super) fn remove_if_idle(&self, queue: &Arc<Queue>, effects: &mut Effects) {
        let Role::Queue(name) = &queue.role else { return };
        self.queues.remove_if(name, |_, current| {
            let mut state = current.lock();
            let idle = state.is_idle(effects.now.monotonic);
            if idle {
                debug!(%name, "removed an idle queue");
                self.close(&mut state, gone(name), effects);
            }
            self.unlock(&[current], [state], effects);
            idle
        });
    }

    /// Closes a queue that the caller is taking out of its map, under that map's lock. A sender
    /// that finds it closed sees a new generation, and so resolves its name again.
    pub(super) fn close(&self, state: &mut State, why: Refusal, effects: &mut Effects) {
        state.close(why, effects);
        self.generation.add(1);
    }

    pub(super) fn create_temporary(
        &self,
        kind: Kind,
        owner: u64,
        effects: &Effects,
    ) -> Destination {
        let kind = if kind.is_topic() { Kind::TemporaryTopic } else { Kind::TemporaryQueue };
        // With its node's name, a reply finds it from any other.
        let node = self.node_name().map(|node| format!("@{node}")).unwrap_or_default();
        let name = Destination::new(kind, format!("{}{node}", Uuid::new_v4().simple()));
        self.temporaries.insert(name.clone(), owner);
        if kind == Kind::TemporaryTopic {
            self.subscriptions.write().temporary_topic_count += 1;
        } else {
            let queue = self.new_queue(self.ids.add(1), Role::Queue(name.clone()), effects.now);
            self.queues.insert(name.clone(), queue);
        }
        name
    }

    pub(super) fn delete_temporary(&self, name: &Destination, effects: &mut Effects) {
        self.temporaries.remove(name);
        if name.kind().is_topic() {
            self.subscriptions.write().temporary_topic_count -= 1;
            self.delete_subscriptions_on(name, &gone(name), effects);
        }
        self.delete_queue(name, gone(name), effects);
        self.run_deferred(effects);
    }

    /// Deletes any queue of that name, and the name's duplicate ids. The caller follows up.
    pub(super) fn delete_queue(&self, name: &Destination, why: Refusal, effects: &mut Effects) {
        self.forget_duplicates(name, effects);
        self.queues.remove_if(name, |_, queue| {
            let mut state = queue.lock();
            self.close(&mut state, why, effects);
            self.unlock(&[queue], [state], effects);
            true
        });
    }

    pub(super) fn temporary_queue(&self, name: &Destination) -> Result<Arc<Queue>, Refusal> {
        self.queues.get(name).map(|queue| Arc::clone(&queue)).ok_or_else(|| gone(name))
    }

    /// The connection that made a temporary destination.
    pub(super) fn owner(&self, name: &Destination) -> Result<u64, Refusal> {
        self.temporaries.get(name).map(|owner| *owner).ok_or_else(|| gone(name))
    }
}

fn gone(name: &Destination) -> Refusal {
    Condition::Gone.because(format!("{name} no longer exists"))
}
