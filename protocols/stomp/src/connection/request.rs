//! Parses the headers of `SUBSCRIBE` and `UNSUBSCRIBE`, as ActiveMQ Classic, Artemis and RabbitMQ
//! spell them.

use std::sync::Arc;

use ferrymq_jms::{
    Access, Address, Condition, Conversion, Flow, Kind, Limits, NamedSubscription, Refusal, Scope,
    Selector, Subscribe, SubscriptionName, Target,
};

use crate::frame::Frame;
use crate::message::unsupported;
use crate::values::{choice, flag, number};

/// The number of unacked messages that a subscription may hold, unless it sets its own prefetch.
const DEFAULT_PREFETCH: usize = 1000;

/// The default prefetch with `ack:auto`, where it only limits the messages that wait to be written
/// to the socket.
pub(super) const AUTO_ACK_PREFETCH: Flow = Flow::Prefetch { messages: 4096, bytes: 4 << 20 };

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
        frame.header("ack").map_or(Ok(Self::Auto), |mode| choice("ack", &modes, &mode))
    }
}

/// Converts a `SUBSCRIBE` to `address` into a request for the router.
pub(super) fn read(
    frame: &Frame<'_>,
    address: Address,
    ack_mode: AckMode,
    client_id: Option<&Arc<str>>,
    limits: &Limits,
) -> Result<Subscribe, Refusal> {
    refuse_unsupported(frame)?;
    let access = access(frame)?;
    let prefetch = prefetch(frame, ack_mode)?;
    let selector = frame.header("selector").unwrap_or_default();
    let mut request = Subscribe {
        selector: Selector::parse(&selector, Conversion::AllStrings, limits)?,
        no_local: any_flag(frame, &NO_LOCAL)?,
        access,
        settle_on_write: ack_mode == AckMode::Auto && access != Access::Browse,
        ..Subscribe::new(address, if access == Access::Browse { Flow::Credit } else { prefetch })
    };
    match durable_name(frame, client_id)? {
        Some(_) if !request.address.destination().kind().is_topic() => {
            return Err(Condition::Invalid.because(format!(
                "a durable subscription needs a topic, and {} is a queue",
                request.address
            )));
        }
        Some(name) => {
            request.named = Some(NamedSubscription { name, durable: true, shared: false })
        }
        None => apply_rabbitmq_headers(frame, &mut request)?,
    }
    Ok(request)
}

fn refuse_unsupported(frame: &Frame<'_>) -> Result<(), Refusal> {
    frame.headers().try_for_each(|header| unsupported::check(&header))?;
    if any_flag(frame, &["activemq.retroactive"])? {
        return Err(unsupported::refusal("activemq.retroactive", "use a durable subscription"));
    }
    Ok(())
}

fn any_flag(frame: &Frame<'_>, names: &[&str]) -> Result<bool, Refusal> {
    names.iter().try_fold(false, |any, name| Ok(flag(frame, name)?.unwrap_or(false) || any))
}

fn access(frame: &Frame<'_>) -> Result<Access, Refusal> {
    Ok(if any_flag(frame, &["browser"])? {
        Access::Browse
    } else if any_flag(frame, &["exclusive"])? {
        Access::Private
    } else if any_flag(frame, &["activemq.exclusive"])? {
        Access::Exclusive
    } else {
        Access::Competing
    })
}

fn prefetch(frame: &Frame<'_>, ack_mode: AckMode) -> Result<Flow, Refusal> {
    let count = |name| {
        let count = frame.header(name).map(|text| number::<usize>(name, "a count", &text));
        count.transpose()
    };
    // Zero means unlimited in RabbitMQ's header, and the smallest prefetch in the other brokers'
    // headers.
    let rabbitmq =
        count("prefetch-count")?.map(|count| if count == 0 { usize::MAX } else { count });
    let messages = count("activemq.prefetchSize")?.map(|count| count.max(1)).or(rabbitmq);
    let bytes = match frame.header("consumer-window-size").as_deref() {
        Some("-1") => Some(usize::MAX),
        _ => count("consumer-window-size")?.map(|bytes| bytes.max(1)),
    };
    Ok(match (messages, bytes) {
        (None, None) if ack_mode == AckMode::Auto => AUTO_ACK_PREFETCH,
        (None, None) => Flow::Prefetch { messages: DEFAULT_PREFETCH, bytes: usize::MAX },
        _ => Flow::Prefetch {
            messages: messages.unwrap_or(usize::MAX),
            bytes: bytes.unwrap_or(usize::MAX),
        },
    })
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
    let names_subscription = |header: &&str| frame.header(header).is_some();
    Ok(DURABLE_NAMES.iter().chain(&["x-queue-name"]).any(names_subscription)
        || flag(frame, "auto-delete")? == Some(false)
        || any_flag(frame, &NO_LOCAL)?)
}

/// Returns whether a frame has one of RabbitMQ's flags for a durable subscription.
pub(super) fn has_durable_flag(frame: &Frame<'_>) -> Result<bool, Refusal> {
    any_flag(frame, &["durable", "persistent"])
}

/// Applies RabbitMQ's headers for shared and durable subscriptions. RabbitMQ gives each subscriber
/// of a topic a queue, and subscribers that use the same queue name share it. The queue outlives
/// them only with `auto-delete:false`.
fn apply_rabbitmq_headers(frame: &Frame<'_>, request: &mut Subscribe) -> Result<(), Refusal> {
    has_durable_flag(frame)?;
    let auto_delete = flag(frame, "auto-delete")?;
    let is_durable = auto_delete == Some(false);
    let is_plain_topic =
        |target: &Target| target.destination.kind() == Kind::Topic && target.subscription.is_none();
    if !request.address.targets().iter().any(is_plain_topic) {
        return Ok(());
    } else if auto_delete.is_none() && any_flag(frame, &["durable"])? {
        return Err(Condition::Invalid
            .because("durable:true keeps a subscription only with auto-delete:false"));
    } else if !is_durable && frame.header("x-queue-name").is_none() {
        return Ok(());
    }
    let name = shared_name(frame, &request.address)?;
    if is_durable {
        let destination = request.address.destination().clone();
        request.address = Target { destination, subscription: Some(name.name) }.into();
    } else {
        request.named = Some(NamedSubscription { name, durable: false, shared: true });
    }
    Ok(())
}

/// Returns the subscription on `topic` that a frame names with RabbitMQ's `x-queue-name` or `id`.
fn shared_name(frame: &Frame<'_>, topic: &Address) -> Result<SubscriptionName, Refusal> {
    let name = frame.header("x-queue-name").or_else(|| frame.header("id"));
    match (topic.targets(), name.filter(|name| !name.is_empty())) {
        ([topic], Some(name)) => Ok(on_topic(topic, &name)),
        _ => Err(Condition::Invalid
            .because("a shared or durable subscription needs one topic, and id or x-queue-name")),
    }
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
