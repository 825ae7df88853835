//! What a subscription takes from which topics, and whom it belongs to.

use std::sync::{Arc, OnceLock};

use ferrymq_auth::{Permission, User};
use ferrymq_jms::{
    Address, Condition, Destination, NamedSubscription, Refusal, Scope, Selector, SelectorInput,
    SubscriptionName, Target,
};
use ferrymq_store::SubscriptionRecord;
use foldhash::HashSet;

/// The owner of a bridge's subscription. It cannot be a user, because no user name has a colon.
pub(crate) const BRIDGE_OWNER: &str = "a:bridge";

/// The unchanging description of a subscription.
pub(crate) struct Subscription {
    pub(crate) topics: Address,
    pub(crate) filter: Filter,
    pub(crate) named: Option<NamedSubscription>,
    /// The first user who consumed from the subscription, if it is named.
    pub(crate) owner: OnceLock<Arc<str>>,
}

/// Decides which of its topics' messages a subscription takes.
#[derive(Default)]
pub(crate) struct Filter {
    pub(crate) selector: Option<Selector>,
    /// The publisher whose messages a no-local subscription leaves out.
    pub(crate) local: Option<Publisher>,
}

/// One identity of a sender, for no-local subscriptions to compare.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Publisher {
    Connection(u64),
    User(Arc<str>),
    /// In JMS, a durable no-local subscription leaves out every connection with its client id.
    Client(Arc<str>),
}

/// A subscription's name, and whether it is durable. The two kinds have separate namespaces.
pub(super) type SubscriptionKey = (SubscriptionName, bool);

impl Subscription {
    /// Returns the shared durable subscription that the address `topic::name` means.
    pub(crate) fn addressed(topic: &Destination, name: &Arc<str>) -> Self {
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

    /// Returns the subscription that holds a topic's retained messages.
    pub(super) fn retention(topic: &Destination) -> Self {
        let mut subscription = Self::addressed(topic, &SubscriptionRecord::RETENTION_NAME.into());
        subscription.named.iter_mut().for_each(|named| named.shared = false);
        subscription
    }

    /// Returns whether the subscription holds a topic's retained messages.
    pub(crate) fn is_retention(&self) -> bool {
        self.has_reserved_name() && !self.is_shared()
    }

    /// Returns whether the subscription has the name that is reserved for retained messages.
    pub(crate) fn has_reserved_name(&self) -> bool {
        self.named.as_ref().is_some_and(|NamedSubscription { name, .. }| {
            matches!(name.scope, Scope::Topic(_))
                && *name.name == *SubscriptionRecord::RETENTION_NAME
        })
    }

    /// Returns whether the subscription takes a message from a sender with these identities.
    pub(crate) fn takes(&self, message: &SelectorInput<'_>, from: &[Publisher]) -> bool {
        self.takes_from(from)
            && self.filter.selector.as_ref().is_none_or(|selector| selector.matches(message))
    }

    /// Returns false if the subscription is no-local and these are the identities of its own client.
    #[inline]
    pub(crate) fn takes_from(&self, from: &[Publisher]) -> bool {
        let local = &self.filter.local;
        // Client ids belong to their user, so another user's equal id is not the local one.
        let is_other_user = |publisher: &Publisher| match (publisher, self.owner.get()) {
            (Publisher::User(user), Some(owner)) => user != owner,
            _ => false,
        };
        local.as_ref().is_none_or(|local| !from.contains(local) || from.iter().any(is_other_user))
    }

    pub(crate) fn is_durable(&self) -> bool {
        self.named.as_ref().is_some_and(|named| named.durable)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.named.as_ref().is_some_and(|named| named.shared)
    }

    /// Refuses a user who neither owns nor may manage the subscription. Until it has an owner, anyone
    /// who may consume from its topics passes. `None` stands for a client with no restrictions.
    pub(crate) fn check_user(&self, user: Option<&User>) -> Result<(), Refusal> {
        let (Some(user), Some(named)) = (user, &self.named) else { return Ok(()) };
        let subscription = matches!(named.name.scope, Scope::Topic(_)).then_some(&named.name.name);
        let has_permission = |permission| {
            self.topics.targets().iter().all(|topic| {
                let target = Target { subscription: subscription.cloned(), ..topic.clone() };
                user.check_target(permission, &target).is_ok()
            })
        };
        let is_owner = match self.owner.get() {
            Some(owner) => user.name() == Some(owner),
            None => has_permission(Permission::Consume),
        };
        (is_owner || has_permission(Permission::Manage)).then_some(()).ok_or_else(|| {
            Condition::Forbidden.because(format!(
                "the subscription {:?} is another user's, and needs the manage permission",
                named.name.name
            ))
        })
    }

    pub(super) fn key(&self) -> Option<SubscriptionKey> {
        self.named.as_ref().map(|named| (named.name.clone(), named.durable))
    }

    /// Returns whether two subscriptions have the same topics and filter. Selectors are compared by
    /// their text, so that resuming a subscription over another protocol loses no messages.
    pub(super) fn takes_same_messages_as(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.filter, &other.filter);
        let topics = |of: &Self| of.topics.targets().iter().cloned().collect::<HashSet<_>>();
        topics(self) == topics(other)
            && ours.local == theirs.local
            && ours.selector.as_ref().map(Selector::text)
                == theirs.selector.as_ref().map(Selector::text)
    }
}
