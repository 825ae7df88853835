//! The handle through which one user manages the broker, and how it resolves names.

use std::sync::Arc;

use ferrymq_auth::User;
use ferrymq_jms::{Address, Condition, Destination, Kind, Limits, Refusal, Target};

use crate::names;
use crate::queue::Queue;
use crate::router::Router;

/// Performs management operations on a router, with the permissions of one user.
#[derive(Clone)]
pub struct Manager {
    router: Arc<Router>,
    user: Arc<User>,
}

/// Identifies a queue or a subscription. The same operations apply to both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QueueRef {
    /// A queue, by its canonical name without a prefix.
    Queue(String),
    /// A subscription, by its id.
    Subscription(u64),
}

impl Manager {
    /// Creates a manager that acts as `user`.
    pub fn new(router: Arc<Router>, user: Arc<User>) -> Self {
        Self { router, user }
    }

    /// Returns the router.
    pub fn router(&self) -> &Arc<Router> {
        &self.router
    }

    /// Returns the user whose permissions apply.
    pub fn user(&self) -> &Arc<User> {
        &self.user
    }

    /// Returns the broker's protocol limits.
    pub fn limits(&self) -> Limits {
        self.router.settings.limits()
    }

    /// Returns the address for a canonical name, or a refusal if no client could use that name.
    pub fn address(&self, kind: Kind, name: &str) -> Result<Address, Refusal> {
        let temporary = if kind.is_topic() { Kind::TemporaryTopic } else { Kind::TemporaryQueue };
        let temporary = Destination::new(temporary, name);
        if self.router.temporaries.owner(&temporary).is_ok() {
            return Ok(temporary.into());
        }
        names::resolve(&self.router, &Destination::new(kind, name).to_string(), None)
    }

    /// Returns the address of the shared durable subscription that clients call `topic::name`.
    pub fn subscription_address(&self, topic: &str, name: &str) -> Result<Address, Refusal> {
        let destination = self.address(Kind::Topic, topic)?.destination().clone();
        let address = Address::from(Target { destination, subscription: Some(name.into()) });
        if names::resolve(&self.router, &address.to_string(), None)? != address {
            let reason = format!("no address can spell the subscription {name:?}");
            return Err(Condition::Invalid.because(reason));
        }
        Ok(address)
    }

    /// Returns the queue or subscription, without checking permissions.
    pub(super) async fn find(&self, queue_ref: &QueueRef) -> Result<Arc<Queue>, Refusal> {
        match queue_ref {
            QueueRef::Queue(name) => {
                let named = |kind| self.router.queues.get(&Destination::new(kind, name.as_str()));
                named(Kind::Queue).or_else(|| named(Kind::TemporaryQueue))
            }
            QueueRef::Subscription(id) => {
                let listed =
                    self.router.stats_cache.lock().await.find(*id, &self.router.queue_changes);
                listed.filter(|queue| queue.subscription().is_some() && !queue.lock().is_closed())
            }
        }
        .ok_or_else(|| queue_ref.not_found())
    }
}

impl QueueRef {
    pub(super) fn not_found(&self) -> Refusal {
        Condition::NotFound.because(match self {
            Self::Queue(name) => format!("there is no queue named {name:?}"),
            Self::Subscription(id) => format!("there is no subscription with the id {id}"),
        })
    }
}
