//! Translates the source of a consumer's link into a subscribe request for the router.

use ferrymq_jms::{
    Access, Address, Broker, Condition, Conversion, Flow, Limits, NamedSubscription, Refusal,
    Selector, Subscribe,
};

use super::address::resolve;
use super::client::ClientInfo;
use super::terminus::{GLOBAL, NEVER, SHARED, destination_kind};
use crate::codec::{Attach, Fields, SenderSettleMode, Source, descriptor};

/// Builds the subscribe request for a source, or refuses what the broker cannot honour.
pub(super) fn subscribe_request(
    client: &ClientInfo,
    broker: &mut dyn Broker,
    attach: &Attach,
    source: &Source,
) -> Result<Subscribe, Refusal> {
    refuse_priority(&attach.properties)?;
    let text = source.address.as_deref().unwrap_or_default();
    let address = resolve(broker, text, destination_kind(&source.capabilities));
    let address = address.map_err(|why| client.address_refusal(why))?;
    let is_topic = address.destination().kind().is_topic() && !names_subscription(&address);
    let mut request = Subscribe::new(address, Flow::Credit);
    apply_filters(&client.limits, &source.filter, &mut request)?;

    let durable = source.durable > 0 && !source.dynamic;
    let outlasts_link = source.expiry_policy.as_deref() == Some(NEVER) || source.timeout > 0;
    if is_topic && outlasts_link && !durable && !source.dynamic {
        return Err(Condition::Unsupported.because(
            "only a durable subscription outlasts its link: \
                 make the source durable, or give it no timeout and another expiry-policy",
        ));
    }
    let shared = source.capabilities.contains(SHARED);
    if is_topic && (durable || shared) {
        let global = source.capabilities.contains(GLOBAL);
        let name = client.subscription_name(&attach.name, shared, global)?;
        request.named = Some(NamedSubscription { name, durable, shared });
    }
    match source.distribution_mode.as_deref() {
        // Every subscriber of a topic gets copies, so `copy` changes nothing there.
        Some("copy") if !is_topic => request.access = Access::Browse,
        Some("copy" | "move") | None => {
            request.settle_on_write = attach.snd_settle_mode == SenderSettleMode::Settled;
        }
        Some(other) => {
            let why = format!("the distribution-mode {other:?} is neither move nor copy");
            return Err(Condition::Unsupported.because(why));
        }
    }
    Ok(request)
}

/// Applies the selector and no-local filters. Any other filter is refused, because ignoring it
/// would deliver messages that the consumer meant to exclude.
fn apply_filters(
    limits: &Limits,
    filters: &Fields,
    request: &mut Subscribe,
) -> Result<(), Refusal> {
    let mut has_selector = false;
    for (key, filter) in filters.0.iter().filter(|(_, filter)| !filter.item().is_null()) {
        let refuse =
            |condition: Condition, why| condition.because(format!("the filter {:?} {why}", &**key));
        match filter.item().described() {
            Ok((descriptor::NO_LOCAL_FILTER, _)) => request.no_local = true,
            Ok((descriptor::SELECTOR_FILTER, _)) if has_selector => {
                return Err(refuse(Condition::Unsupported, "is a second selector"));
            }
            Ok((descriptor::SELECTOR_FILTER, text)) => {
                let text = text.text().map_err(|_| refuse(Condition::Invalid, "is not text"))?;
                request.selector = Selector::parse(text, Conversion::Untyped, limits)?;
                has_selector = true;
            }
            _ => return Err(refuse(Condition::Unsupported, "is not a selector or no-local")),
        }
    }
    Ok(())
}

/// Refuses a consumer priority other than the default of zero. Artemis and RabbitMQ read these
/// link properties.
fn refuse_priority(properties: &Fields) -> Result<(), Refusal> {
    for key in ["priority", "rabbitmq:priority"] {
        if let Some(priority) = properties.get(key).filter(|priority| !priority.is_null())
            && !priority.to_value().is_ok_and(|priority| priority.as_i64() == Some(0))
        {
            return Err(Condition::Unsupported.because(format!(
                "the link property {key} must be 0: consumers take turns; \
                 for a standby, add ?exclusive=true to the address"
            )));
        }
    }
    Ok(())
}

/// Returns whether an address refers to a subscription of a topic by name.
pub(super) fn names_subscription(address: &Address) -> bool {
    address.targets().iter().any(|target| target.subscription.is_some())
}
