//! Validates the destination names that an operator gives.
//!
//! The first use of a name creates its destination, so a mistyped name would leave messages where
//! no consumer looks. A name that is almost surely a mistake is therefore refused, unless a queue
//! or subscription has it already.

use ferrymq_jms::{Address, Destination, Kind, Target};
use ferrymq_router::manage::{ListQuery, Manager, SubscriptionSnapshot};

use crate::error::Error;

/// Returns the address for a bare name, which has no prefix such as `/queue/`.
pub(crate) async fn from_bare_name(
    manager: &Manager,
    kind: Kind,
    name: &str,
) -> Result<Address, Error> {
    check_address(manager, manager.address(kind, name)?).await
}

/// Returns the address of the shared durable subscription `topic::name`.
pub(crate) async fn subscription(
    manager: &Manager,
    topic: &str,
    name: &str,
) -> Result<Address, Error> {
    check_address(manager, manager.subscription_address(topic, name)?).await
}

/// Checks the target of a move or copy. Text that is not an address passes this check, because the
/// router refuses it later.
pub(crate) async fn check_move_target(manager: &Manager, to: &str) -> Result<(), Error> {
    match Address::parse(to, |_| Kind::Queue) {
        Ok(address) => check_address(manager, address).await.map(drop),
        Err(_) => Ok(()),
    }
}

/// Returns `address`, unless one of its names looks like a mistake and does not exist yet.
pub(crate) async fn check_address(manager: &Manager, address: Address) -> Result<Address, Error> {
    for target in address.targets() {
        if let Some(reason) = name_mistake(target).or(subscription_mistake(manager, target).await)
            && !exists(manager, target).await
        {
            return Err(Error::bad_request(reason));
        }
    }
    Ok(address)
}

/// Returns the reason if a name is blank, has white space around it, or is itself an address.
fn name_mistake(Target { destination, subscription }: &Target) -> Option<String> {
    let name = destination.name();
    for name in [Some(name), subscription.as_deref()].into_iter().flatten() {
        if name.trim().is_empty() {
            return Some(format!("the name {name:?} is blank"));
        } else if name.trim() != name {
            return Some(format!("the name {name:?} begins or ends with white space"));
        }
    }
    // The topics that stand for a RabbitMQ exchange have names that begin with this prefix.
    let is_exchange = destination.to_string().starts_with("/exchange/");
    (!Address::is_bare(name) && !is_exchange)
        .then(|| format!("the name {name:?} is an address: give the bare name, without the prefix"))
}

/// Returns the reason if the name of a queue or topic is the `topic::name` under which an existing
/// subscription is displayed.
async fn subscription_mistake(manager: &Manager, target: &Target) -> Option<String> {
    let name = target.destination.name();
    let (topic, subscription) = name.split_once("::")?;
    let destination = Destination::new(Kind::Topic, topic);
    let displayed = Target { destination, subscription: Some(subscription.into()) };
    let reason =
        format!("the name {name:?} is a subscription's: give the name of a queue or topic");
    exists(manager, &displayed).await.then_some(reason)
}

/// Returns whether the queue exists, or for a topic whether a matching subscription exists.
async fn exists(manager: &Manager, Target { destination, subscription }: &Target) -> bool {
    let name = destination.name();
    if !destination.kind().is_topic() {
        return manager.queue(name).await.is_ok();
    }
    let is_named = |view: &SubscriptionSnapshot| {
        view.topics.iter().any(|topic| topic == name)
            && (subscription.is_none() || view.name.as_deref() == subscription.as_deref())
    };
    let search = subscription.as_deref().unwrap_or(name).into();
    let query = ListQuery { search, limit: usize::MAX, ..ListQuery::default() };
    manager.subscriptions_on(name, &query).await.is_ok_and(|page| page.items.iter().any(is_named))
}
