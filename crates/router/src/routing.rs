//! Routes: the queues that a message joins when it is sent to a target.

use std::hash::Hash;
use std::sync::Arc;

use ferrymq_jms::{Condition, Kind, Refusal, Selector, SelectorInput, Target};
use ferrymq_store::QueueId;
use foldhash::HashMap;

use crate::Router;
use crate::change::Change;
use crate::policy::Policy;
use crate::queue::Queue;
use crate::subscriptions::{Publisher, Subscription};

/// A route cache is emptied when it holds this many routes.
const CACHE_CAPACITY: usize = 16 << 10;

/// A queue that takes a message only if one of the selectors matches it.
pub(crate) type RemoteFilter = (QueueId, Vec<Selector>);

/// The queues behind one target. A route is valid until the router's route generation changes.
pub(crate) struct Route {
    pub(crate) target: Target,
    pub(crate) generation: u64,
    pub(crate) policy: Policy,
    /// The queues, in order of id.
    pub(crate) queues: Vec<Arc<Queue>>,
    /// How many of the queues take every message.
    pub(crate) unfiltered: usize,
    remote_filters: Vec<RemoteFilter>,
}

/// The routes that one sender has used.
///
/// The cache holds routes of one generation only. An older route would keep deleted queues in
/// memory, such as every temporary queue that a responder has ever answered.
pub(crate) struct RouteCache<K> {
    generation: u64,
    routes: HashMap<K, Arc<Route>>,
}

impl Route {
    /// Finds the route to a target, and creates its queue or subscription on first use.
    pub(crate) fn find(change: &mut Change<'_>, target: &Target) -> Result<Self, Refusal> {
        let Router { queues, subscriptions, network, policies, .. } = change.router;
        let (generation, destination) = (change.router.route_generation.get(), &target.destination);
        let mut remote_filters = Vec::new();
        let queues = match (destination.kind(), &target.subscription) {
            _ if destination.is_pattern() => {
                let reason = format!("cannot send to {destination}, which has a wildcard");
                return Err(Condition::Invalid.because(reason));
            }
            (_, Some(name)) => {
                let wanted = Subscription::addressed(destination, name);
                vec![subscriptions.update_or_create(change, wanted, None, |_, _| Ok(()))?]
            }
            _ if let Some(queue) = network.queue_toward(destination)? => vec![queue],
            (Kind::Queue, _) => vec![queues.get_or_create(change, destination)],
            (Kind::TemporaryQueue, _) => vec![queues.temporary_queue(destination)?],
            (Kind::Topic, _) => {
                let mut queues = subscriptions.matching(destination);
                remote_filters = network.add_remote_subscribers(destination, &mut queues);
                queues
            }
            (Kind::TemporaryTopic, _) => {
                queues.temporary_owner(destination)?;
                subscriptions.matching(destination)
            }
        };
        let policy = policies.for_destination(&network.without_node(destination));
        let route = Self::new(target.clone(), generation, policy, queues);
        Ok(Self { unfiltered: route.unfiltered - remote_filters.len(), remote_filters, ..route })
    }

    /// Returns this route with only those queues that admit a message.
    pub(crate) fn narrowed_to(&self, message: &SelectorInput<'_>, from: &[Publisher]) -> Self {
        let queues = self.queues.iter().filter(|queue| self.admits(queue, message, from));
        Self::new(
            self.target.clone(),
            self.generation,
            self.policy.clone(),
            queues.cloned().collect(),
        )
    }

    /// Returns whether one of the route's queues takes a message from these publishers.
    pub(crate) fn admits(
        &self,
        queue: &Queue,
        message: &SelectorInput<'_>,
        from: &[Publisher],
    ) -> bool {
        match self.remote_filters.iter().find(|(id, _)| *id == queue.id) {
            Some((_, selectors)) => selectors.iter().any(|selector| selector.matches(message)),
            None => queue.takes(message, from),
        }
    }

    /// Returns whether the route leads to whoever subscribes to a topic. If one of its queues has
    /// been deleted, the message then simply skips that queue.
    pub(crate) fn fans_out(&self) -> bool {
        self.target.destination.kind().is_topic() && self.target.subscription.is_none()
    }

    fn new(target: Target, generation: u64, policy: Policy, queues: Vec<Arc<Queue>>) -> Self {
        let unfiltered = queues.iter().filter(|queue| queue.filter().is_none()).count();
        Self { target, generation, policy, queues, unfiltered, remote_filters: Vec::new() }
    }
}

impl<K> Default for RouteCache<K> {
    fn default() -> Self {
        Self { generation: 0, routes: HashMap::default() }
    }
}

impl<K: Hash + Eq> RouteCache<K> {
    #[inline]
    pub(crate) fn get(&self, key: &K, generation: u64) -> Option<Arc<Route>> {
        self.routes.get(key).filter(|route| route.generation == generation).cloned()
    }

    pub(crate) fn insert(&mut self, key: K, route: Route) -> Arc<Route> {
        if route.generation != self.generation || self.routes.len() >= CACHE_CAPACITY {
            *self = Self { generation: route.generation, ..Self::default() };
        }
        Arc::clone(self.routes.entry(key).insert_entry(route.into()).get())
    }
}
