//! Routes: the queues that a message joins when it is sent to a target.

mod cache;
mod lazy_index;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrymq_jms::{Condition, Kind, Refusal, Selector, SelectorIndex, SelectorInput, Target};
use ferrymq_store::QueueId;
use ferrymq_system::Permit;

pub(crate) use self::cache::{RouteCache, SMALL_CACHE};
use self::lazy_index::LazyIndex;
use crate::Router;
use crate::change::Change;
use crate::policy::Policy;
use crate::queue::Queue;
use crate::subscriptions::{Publisher, Subscription};

/// The memory for a route with its entry in a cache, apart from its name and its queues.
const ROUTE_SIZE: usize = size_of::<Route>() + 128;

/// A queue that takes a message only if one of the selectors matches it.
pub(crate) type RemoteFilter = (QueueId, Vec<Selector>);

/// The queues behind one target. A route is valid for as long as it [is current](Route::is_current).
pub(crate) struct Route {
    pub(crate) target: Target,
    /// The version of the target's name when the route was found.
    version: u64,
    /// The total number of changes when that version was last seen to be the newest.
    checked_at: AtomicU64,
    pub(crate) policy: Arc<Policy>,
    /// The queues, in order of id.
    pub(crate) queues: Vec<Arc<Queue>>,
    /// How many of the queues have a filter.
    filtered: usize,
    selectors: LazyIndex,
    /// How many of the queues are durable.
    pub(crate) durable: usize,
    /// The ids of the newest non-durable and the newest durable subscription that the target had when
    /// the route was first found. The two kinds take their ids from different ranges.
    newest_subscriptions: [QueueId; 2],
    remote_filters: Vec<RemoteFilter>,
    memory: Permit,
}

impl Route {
    /// Finds the route to a target, and creates its queue or subscription on first use.
    pub(crate) fn find(change: &mut Change<'_>, target: &Target) -> Result<Self, Refusal> {
        let Router { queues, subscriptions, network, settings, route_changes, .. } = change.router;
        let (checked_at, destination) = (route_changes.total().into(), &target.destination);
        let version = route_changes.version_of(destination.name());
        let policy = settings.policies().for_destination(&network.without_node(destination));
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
                if policy.retention.is_on() {
                    subscriptions.create_retention(change, destination);
                }
                let mut queues = subscriptions.matching(destination);
                queues.retain(|queue| policy.retention.is_on() || !queue.is_retention());
                remote_filters = network.add_remote_subscribers(destination, &mut queues);
                queues
            }
            (Kind::TemporaryTopic, _) => {
                change.router.temporaries.owner(destination)?;
                subscriptions.matching(destination)
            }
        };
        let memory = change.router.resources.metadata().charge(0);
        let (target, filtered, durable) = (target.clone(), 0, 0);
        let mut newest_subscriptions = [0; 2];
        for queue in queues.iter().filter(|queue| queue.subscription().is_some()) {
            newest_subscriptions[usize::from(!queue.is_transient())] = queue.id;
        }
        let route = Self {
            newest_subscriptions,
            target,
            version,
            checked_at,
            policy,
            selectors: LazyIndex::default(),
            queues,
            filtered,
            durable,
            remote_filters,
            memory,
        };
        Ok(route.with_totals())
    }

    /// Returns whether no queue or subscription that matters to the route has come or gone since it
    /// was found.
    #[inline]
    pub(crate) fn is_current(&self, router: &Router) -> bool {
        let total = router.route_changes.total();
        if self.checked_at.load(Ordering::Relaxed) == total {
            return true;
        }
        let is_current =
            router.route_changes.version_of(self.target.destination.name()) == self.version;
        if is_current {
            self.checked_at.store(total, Ordering::Relaxed);
        }
        is_current
    }

    /// Returns whether some of the queues take only certain messages.
    #[inline]
    pub(crate) fn is_filtered(&self) -> bool {
        self.filtered > 0
    }

    /// Returns the most queues that one message can join.
    #[inline]
    pub(crate) fn max_copies(&self) -> usize {
        self.selectors.get().map_or(self.queues.len(), SelectorIndex::max_candidates)
    }

    /// Calls `each` with every queue that takes a message from these publishers, in no particular
    /// order.
    #[inline]
    pub(crate) fn select<'a>(
        &'a self,
        message: &SelectorInput<'_>,
        from: &[Publisher],
        each: impl FnMut(&'a Arc<Queue>),
    ) {
        let admits = |queue: &&Arc<Queue>| self.admits(queue, message, from);
        match self.selectors.for_message(&self.queues, &self.memory) {
            Some(index) => {
                let candidates = index.candidates(message).map(|position| &self.queues[position]);
                candidates.filter(admits).for_each(each);
            }
            None => self.queues.iter().filter(admits).for_each(each),
        }
    }

    /// Returns this route with only those queues that admit a message.
    pub(crate) fn narrowed_to(&self, message: &SelectorInput<'_>, from: &[Publisher]) -> Self {
        let mut queues = Vec::new();
        self.select(message, from, |queue| queues.push(Arc::clone(queue)));
        queues.sort_unstable_by_key(|queue| queue.id);
        self.with_queues(queues, self)
    }

    /// Returns this route with the subscriptions of `current` that have begun since it was found,
    /// unless they leave out these publishers. Their selectors have yet to be applied.
    pub(crate) fn with_late_subscribers(&self, current: &Self, from: &[Publisher]) -> Self {
        let late = current.queues.iter().filter(|queue| {
            self.is_late(queue) && queue.subscription().is_some_and(|late| late.takes_from(from))
        });
        let mut queues: Vec<_> = self.queues.iter().chain(late).cloned().collect();
        queues.sort_by_key(|queue| queue.id);
        queues.dedup_by_key(|queue| queue.id);
        self.with_queues(queues, current)
    }

    /// Returns whether `queue` is a subscription that has begun since the route was first found.
    pub(crate) fn is_late(&self, queue: &Queue) -> bool {
        let newest = self.newest_subscriptions[usize::from(!queue.is_transient())];
        queue.id > newest && queue.subscription().is_some()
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

    /// Returns this route with other queues. The result is current for as long as `current` is.
    fn with_queues(&self, queues: Vec<Arc<Queue>>, current: &Self) -> Self {
        let route = Self {
            target: self.target.clone(),
            version: current.version,
            checked_at: current.checked_at.load(Ordering::Relaxed).into(),
            policy: Arc::clone(&self.policy),
            queues,
            selectors: LazyIndex::default(),
            remote_filters: Vec::new(),
            memory: self.memory.budget().charge(0),
            ..*self
        };
        route.with_totals()
    }

    fn with_totals(mut self) -> Self {
        let filtered = self.queues.iter().filter(|queue| queue.filter().is_some()).count();
        self.filtered = filtered + self.remote_filters.len();
        self.durable = self.queues.iter().filter(|queue| queue.durable).count();
        let queues = self.queues.capacity() * size_of::<Arc<Queue>>();
        self.memory.resize(ROUTE_SIZE + self.target.destination.name().len() + queues);
        self
    }
}
