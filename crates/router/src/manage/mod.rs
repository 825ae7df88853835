//! What an operator can see and do.
//!
//! A [`Manager`] acts for one user. Lists come from the `StatsCache`, which follows the queues only
//! while somebody is looking. Browsing and all that moves or removes messages share one `Scan`,
//! which holds a queue's lock for a window of messages at a time and reads from disk without it.

mod access;
mod browse;
mod census;
mod connections;
mod control;
mod diagnosis;
mod index;
mod lists;
mod sampler;
mod scan;
mod shift;
mod views;

use crate::names;
use std::sync::Arc;

pub use browse::{BrowsePage, BrowsedMessage};
pub(super) use census::StatsCache;
pub use connections::ConnectionView;
use ferrymq_jms::{Address, Condition, Destination, Kind, Limits, Refusal, Target};
pub use index::{Listing, Page, Sort};
pub use scan::Selection;
pub use shift::{Action, Handled};
pub use views::{ConsumerView, Figures, Overview, Point, QueueView, SubscriptionView, TopicView};

use super::Router;
use super::queue::Queue;
pub use super::queue::{BlockedReason, BlockingConsumer, Cursor, Stage};
use ferrymq_auth::User;

/// One user's hold on the router's queues, subscriptions and topics.
#[derive(Clone)]
pub struct Manager {
    router: Arc<Router>,
    user: Arc<User>,
}

/// Names a queue or a subscription, which are managed alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QueueRef {
    /// By its canonical name, with no prefix.
    Queue(String),
    /// By the id in its [`SubscriptionView`].
    Subscription(u64),
}

impl Manager {
    pub fn new(router: Arc<Router>, user: Arc<User>) -> Self {
        Self { router, user }
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.router
    }

    pub fn user(&self) -> &Arc<User> {
        &self.user
    }

    pub fn limits(&self) -> &Limits {
        &self.router.settings.limits
    }

    /// What a canonical name means to a client, if it is one that a client could use.
    pub fn address(&self, kind: Kind, name: &str) -> Result<Address, Refusal> {
        let temporary = if kind.is_topic() { Kind::TemporaryTopic } else { Kind::TemporaryQueue };
        let temporary = Destination::new(temporary, name);
        if self.router.queues.temporary_owner(&temporary).is_ok() {
            return Ok(temporary.into());
        }
        names::resolve(&self.router, &Destination::new(kind, name).to_string(), None)
    }

    /// The address of the shared durable subscription that clients call `topic::name`.
    pub fn subscription_address(&self, topic: &str, name: &str) -> Result<Address, Refusal> {
        let destination = self.address(Kind::Topic, topic)?.destination().clone();
        let address = Address::from(Target { destination, subscription: Some(name.into()) });
        if names::resolve(&self.router, &address.to_string(), None)? != address {
            let reason = format!("no address can spell the subscription {name:?}");
            return Err(Condition::Invalid.because(reason));
        }
        Ok(address)
    }

    async fn find(&self, which: &QueueRef) -> Result<Arc<Queue>, Refusal> {
        match which {
            QueueRef::Queue(name) => {
                let named = |kind| self.router.queues.get(&Destination::new(kind, name.as_str()));
                named(Kind::Queue).or_else(|| named(Kind::TemporaryQueue))
            }
            QueueRef::Subscription(id) => {
                let listed = self.router.census.lock().await.find(*id, &self.router.changes);
                listed.filter(|queue| queue.subscription().is_some() && !queue.lock().is_closed())
            }
        }
        .ok_or_else(|| which.not_found())
    }
}

impl QueueRef {
    fn not_found(&self) -> Refusal {
        Condition::NotFound.because(match self {
            Self::Queue(name) => format!("there is no queue named {name:?}"),
            Self::Subscription(id) => format!("there is no subscription with the id {id}"),
        })
    }
}
