//! Translates a `ConsumerInfo` into the router's request.

use ferrymq_jms::{
    Access, Broker, Condition, Conversion, Flow, Limits, NamedSubscription, Scope, Selector,
    Subscribe, SubscriptionName,
};

use crate::codec::command::ConsumerInfo;
use crate::connection::failure::{Class, Failure};

pub(super) fn of(
    broker: &mut dyn Broker,
    info: &ConsumerInfo<'_>,
    client_id: Option<&str>,
    limits: &Limits,
) -> Result<Subscribe, Failure> {
    // The client has moved these two out of the destination's name. The router knows them as options.
    let mut address = info.destination.address().into_owned();
    let pending_limit = info.maximum_pending_message_limit;
    let options = [
        info.retroactive.then(|| "consumer.retroactive=true".to_owned()),
        (pending_limit > 0).then(|| format!("consumer.maximumPendingMessageLimit={pending_limit}")),
    ];
    for option in options.into_iter().flatten() {
        address.extend([if address.contains('?') { "&" } else { "?" }, &option]);
    }
    let address = broker.resolve(&address, Some(info.destination.kind));
    let address = address.map_err(|refusal| Class::Destination.of(refusal))?;
    let selector = info.selector.as_deref().unwrap_or_default();
    let selector = Selector::parse(selector, Conversion::Untyped, limits);
    let named = info.subscription_name.as_deref().filter(|_| address.is_topics());
    let named = named.map(|name| subscription_name(client_id, name)).transpose()?;
    Ok(Subscribe {
        selector: selector.map_err(|refusal| Class::Selector.of(refusal))?,
        no_local: info.no_local,
        named: named.map(|name| NamedSubscription { name, durable: true, shared: false }),
        access: match (info.browser, info.exclusive) {
            (true, _) => Access::Browse,
            (false, true) => Access::Exclusive,
            (false, false) => Access::Competing,
        },
        priority: info.priority.into(),
        ..Subscribe::new(address, Flow::Credit)
    })
}

/// Returns the name of one of the client's durable subscriptions.
pub(in crate::connection) fn subscription_name(
    client_id: Option<&str>,
    name: &str,
) -> Result<SubscriptionName, Failure> {
    let missing = || Condition::Invalid.because("a durable subscription needs a client id");
    Ok(SubscriptionName {
        scope: Scope::Client(client_id.ok_or_else(missing)?.into()),
        name: name.into(),
    })
}
