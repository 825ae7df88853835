//! Destination names that an operator gives.
//!
//! The first use of a name creates its destination, so a mistyped name would leave messages where
//! no consumer looks. A name that is almost surely a mistake is therefore refused, unless a queue
//! or subscription has it already.

use ferrymq_jms::{Address, Destination, Kind, Target};

use super::Error;
use ferrymq_router::manage::{Listing, Manager, SubscriptionView};

/// The address of a bare name from an API path.
pub(super) async fn bare(manager: &Manager, kind: Kind, name: &str) -> Result<Address, Error> {
    checked(manager, manager.address(kind, name)?).await
}

/// The address of the shared durable subscription `topic::name`.
pub(super) async fn subscription(
    manager: &Manager,
    topic: &str,
    name: &str,
) -> Result<Address, Error> {
    checked(manager, manager.subscription_address(topic, name)?).await
}

/// Checks the target of a move or copy. The router reports one that is not an address at all.
pub(super) async fn check_move_target(manager: &Manager, to: &str) -> Result<(), Error> {
    match Address::parse(to, |_| Kind::Queue) {
        Ok(address) => checked(manager, address).await.map(drop),
        Err(_) => Ok(()),
    }
}

pub(super) async fn checked(manager: &Manager, address: Address) -> Result<Address, Error> {
    for target in address.targets() {
        if let Some(reason) = mistake(target).or(subscription_mistake(manager, target).await)
            && !exists(manager, target).await
        {
            return Err(Error::bad_request(reason));
        }
    }
    Ok(address)
}

fn mistake(Target { destination, subscription }: &Target) -> Option<String> {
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

/// Detects a queue or topic whose name is the displayed name of a subscription, `topic::name`.
async fn subscription_mistake(manager: &Manager, target: &Target) -> Option<String> {
    let name = target.destination.name();
    let (topic, subscription) = name.split_once("::")?;
    let destination = Destination::new(Kind::Topic, topic);
    let displayed = Target { destination, subscription: Some(subscription.into()) };
    let reason =
        format!("the name {name:?} is a subscription's: give the name of a queue or topic");
    exists(manager, &displayed).await.then_some(reason)
}

async fn exists(manager: &Manager, Target { destination, subscription }: &Target) -> bool {
    let name = destination.name();
    if !destination.kind().is_topic() {
        return manager.queue(name).await.is_ok();
    }
    let is_named = |view: &SubscriptionView| {
        view.topics.iter().any(|topic| topic == name)
            && (subscription.is_none() || view.name.as_deref() == subscription.as_deref())
    };
    let search = subscription.as_deref().unwrap_or(name).into();
    let listing = Listing { search, limit: usize::MAX, ..Listing::default() };
    manager.subscriptions_on(name, &listing).await.is_ok_and(|page| page.items.iter().any(is_named))
}
