//! Parses the headers of `SUBSCRIBE` and `UNSUBSCRIBE`, as ActiveMQ Classic, Artemis and RabbitMQ
//! spell them.

use std::borrow::Cow;
use std::sync::Arc;

use ferrymq_jms::{
    Access, Address, Condition, Conversion, Flow, Kind, NamedSubscription, Refusal, Scope,
    Selector, Subscribe, SubscriptionName, Target,
};

use super::consumer_options;
use super::session::Settings;
use crate::Dialect;
use crate::frame::Frame;
use crate::values::{choice, flag, parsed};

/// The headers that name a durable subscription. For a long time, ActiveMQ accepted only the
/// misspelled one.
const DURABLE_NAMES: [&str; 4] = [
    "durable-subscription-name",
    "durable-subscriber-name",
    "activemq.subscriptionName",
    "activemq.subcriptionName",
];
const NO_LOCAL: [&str; 2] = ["no-local", "activemq.noLocal"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AckMode {
    Auto,
    /// An acknowledgement also covers the subscription's earlier messages.
    Client,
    ClientIndividual,
}

impl AckMode {
    pub(super) fn of(frame: &Frame<'_>) -> Result<Self, Refusal> {
        let modes = [
            ("auto", Self::Auto),
            ("client", Self::Client),
            ("client-individual", Self::ClientIndividual),
        ];
        Ok(parsed(frame, "ack", |name, mode| choice(name, &modes, mode))?.unwrap_or(Self::Auto))
    }
}

/// Converts a `SUBSCRIBE` to `address` into a request for the router.
pub(super) fn read(
    frame: &Frame<'_>,
    address: Address,
    ack_mode: AckMode,
    client_id: Option<&Arc<str>>,
    settings: &Settings,
) -> Result<Subscribe, Refusal> {
    let access = access(frame)?;
    let prefetch = consumer_options::prefetch(frame, ack_mode)?;
    let selector = frame.header("selector").or_else(|| frame.header("activemq.selector"));
    let selector = selector.unwrap_or_default();
    let mut request = Subscribe {
        selector: Selector::parse(&selector, Conversion::AllStrings, &settings.limits)?,
        no_local: any_flag(frame, &NO_LOCAL)?,
        access,
        settle_on_write: ack_mode == AckMode::Auto && access != Access::Browse,
        ..Subscribe::new(address, if access == Access::Browse { Flow::Credit } else { prefetch })
    };
    if !request.address.targets().iter().any(is_plain_topic) {
        check_means_queue(frame, &request.address, settings.dialect)?;
    } else if let Some(name) = durable_name(frame, client_id)? {
        request.named = Some(NamedSubscription { name, durable: true, shared: false });
    } else {
        apply_rabbitmq_headers(frame, &mut request)?;
    }
    consumer_options::apply(frame, &mut request)?;
    Ok(request)
}

/// Checks a durable subscription's name on a queue. A queue keeps its messages anyway, so the name
/// is not needed. With a bare name, however, a program for Artemis means a topic, and would take
/// messages away from the other subscribers.
fn check_means_queue(
    frame: &Frame<'_>,
    address: &Address,
    dialect: Dialect,
) -> Result<(), Refusal> {
    let is_bare = |text: Cow<'_, str>| Address::is_bare(text.trim_ascii_start());
    if has_durable_name(frame)
        && address.destination().kind() == Kind::Queue
        && dialect != Dialect::RabbitMq
        && frame.header("destination").is_some_and(is_bare)
        && frame.header("subscription-type").is_none()
    {
        let reason = format!("a durable subscription needs a topic, and {address} is a queue");
        return Err(Condition::Invalid.because(reason));
    }
    Ok(())
}

fn any_flag(frame: &Frame<'_>, names: &[&str]) -> Result<bool, Refusal> {
    names.iter().try_fold(false, |any, name| Ok(flag(frame, name)?.unwrap_or(false) || any))
}

fn access(frame: &Frame<'_>) -> Result<Access, Refusal> {
    Ok(if any_flag(frame, &["browser", "activemq.browser"])? {
        Access::Browse
    } else if any_flag(frame, &["exclusive"])? {
        Access::Private
    } else if any_flag(frame, &["activemq.exclusive"])? {
        Access::Exclusive
    } else {
        Access::Competing
    })
}

/// Returns whether `target` is a topic, as opposed to a queue or a subscription such as `t::q`.
pub(super) fn is_plain_topic(target: &Target) -> bool {
    target.destination.kind().is_topic() && target.subscription.is_none()
}

/// Returns whether a frame has an ActiveMQ Classic or Artemis header for a durable subscription.
pub(super) fn has_durable_name(frame: &Frame<'_>) -> bool {
    DURABLE_NAMES.iter().any(|header| frame.header(header).is_some())
}

/// Returns the durable subscription that a frame names with an ActiveMQ Classic or Artemis header.
pub(super) fn durable_name(
    frame: &Frame<'_>,
    client_id: Option<&Arc<str>>,
) -> Result<Option<SubscriptionName>, Refusal> {
    let named = DURABLE_NAMES.iter().find_map(|header| Some((header, frame.header(header)?)));
    let Some((header, name)) = named else { return Ok(None) };
    let client_id = client_id.ok_or_else(|| {
        Condition::Invalid.because(format!("{header} needs a client-id in CONNECT"))
    })?;
    Ok(Some(SubscriptionName { scope: Scope::Client(client_id.clone()), name: name.into() }))
}

/// Returns whether a frame asks for something that only a topic's subscription offers.
pub(super) fn needs_topic(frame: &Frame<'_>) -> Result<bool, Refusal> {
    Ok(has_durable_name(frame)
        || frame.header("x-queue-name").is_some()
        || flag(frame, "auto-delete")? == Some(false)
        || any_flag(frame, &NO_LOCAL)?)
}

/// Returns whether a frame has one of RabbitMQ's flags for a durable subscription.
pub(super) fn has_durable_flag(frame: &Frame<'_>) -> Result<bool, Refusal> {
    any_flag(frame, &["durable", "persistent"])
}

/// Applies RabbitMQ's headers for shared and durable subscriptions. RabbitMQ gives each subscriber
/// of a topic a queue, and subscribers that use the same queue name share it. The queue outlives
/// them only with `auto-delete:false`, whatever `durable` says.
fn apply_rabbitmq_headers(frame: &Frame<'_>, request: &mut Subscribe) -> Result<(), Refusal> {
    has_durable_flag(frame)?;
    let is_durable = flag(frame, "auto-delete")? == Some(false);
    let is_temporary = request.address.destination().kind().is_temporary();
    if is_temporary || !is_durable && frame.header("x-queue-name").is_none() {
        return Ok(());
    }
    let name = shared_name(frame, &request.address)?;
    if is_durable {
        let destination = request.address.destination().clone();
        let target = Target { destination, subscription: Some(name.name) };
        request.address = Address::from(target).with_options_of(&request.address);
    } else {
        request.named = Some(NamedSubscription { name, durable: false, shared: true });
    }
    Ok(())
}

/// Returns the subscription on `topic` that a frame names with RabbitMQ's `x-queue-name` or `id`.
fn shared_name(frame: &Frame<'_>, topic: &Address) -> Result<SubscriptionName, Refusal> {
    let name = frame.header("x-queue-name").or_else(|| frame.header("id"));
    match (topic.targets(), name.filter(|name| !name.is_empty())) {
        ([topic], Some(name)) => {
            Ok(virtual_topic_queue(topic, &name).unwrap_or_else(|| on_topic(topic, &name)))
        }
        _ => Err(Condition::Invalid
            .because("a shared or durable subscription needs one topic, and id or x-queue-name")),
    }
}

/// Returns the subscription that `queue` stands for, if it has the form `Consumer.q.<topic>`. A
/// program that also runs on RabbitMQ binds that queue to its virtual topic before it consumes.
fn virtual_topic_queue(topic: &Target, queue: &str) -> Option<SubscriptionName> {
    let address = Address::parse(queue, |_| Kind::Queue).ok()?;
    named_by(&address)
        .filter(|_| queue.starts_with("Consumer.") && *address.destination() == topic.destination)
}

/// Returns the durable subscription that an `UNSUBSCRIBE` names by its address. This is used when
/// the connection has no consumer on the subscription.
pub(super) fn inactive_durable(
    frame: &Frame<'_>,
    address: &Address,
) -> Result<Option<SubscriptionName>, Refusal> {
    match named_by(address) {
        None if address.destination().kind() == Kind::Topic => {
            shared_name(frame, address).map(Some)
        }
        name => Ok(name),
    }
}

/// Returns the name of the durable subscription that a request consumes from, if any.
pub(super) fn durable_of(request: &Subscribe) -> Option<SubscriptionName> {
    match &request.named {
        Some(named) => named.durable.then(|| named.name.clone()),
        None => named_by(&request.address),
    }
}

/// Returns the subscription that an address such as `t::q` names.
fn named_by(address: &Address) -> Option<SubscriptionName> {
    let [target] = address.targets() else { return None };
    Some(on_topic(target, target.subscription.as_deref()?))
}

fn on_topic(topic: &Target, name: &str) -> SubscriptionName {
    SubscriptionName { scope: Scope::Topic(topic.destination.name().into()), name: name.into() }
}
