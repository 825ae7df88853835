//! Translates the source of a consumer's link into a subscribe request for the router.

use ferrymq_jms::{
    Access, Address, Broker, Condition, Flow, NamedSubscription, Refusal, Subscribe, Timestamp,
};
use tracing::warn;

use super::address::resolve;
use super::client::ClientInfo;
use super::consumer_options::{apply_filters, apply_link_properties};
use super::terminus::{GLOBAL, LINK_DETACH, NEVER, SHARED, destination_kind};
use crate::codec::{Attach, SenderSettleMode, Source};

/// Builds the subscribe request for a source, or refuses what the broker cannot honour. It
/// changes `source` to describe the actual terminus (section 2.6.3).
pub(super) fn subscribe_request(
    client: &ClientInfo,
    broker: &mut dyn Broker,
    attach: &Attach,
    source: &mut Source,
    now: Timestamp,
) -> Result<Subscribe, Refusal> {
    let text = source.address.as_deref().unwrap_or_default();
    let address = resolve(broker, text, destination_kind(&source.capabilities));
    let address = address.map_err(|why| client.address_refusal(why))?;
    let is_topic = address.is_topics();
    let has_topic = (address.targets().iter())
        .any(|to| to.destination.kind().is_topic() && to.subscription.is_none());
    let mut request = Subscribe::new(address, Flow::Credit);
    apply_filters(&source.filter, &client.limits, now, &mut request)?;
    apply_link_properties(&attach.properties, &mut request)?;

    let durable = source.durable > 0 && !source.dynamic;
    let outlasts_link = source.expiry_policy.as_deref() == Some(NEVER) || source.timeout > 0;
    if has_topic && outlasts_link && !durable && !source.dynamic {
        // Classic, Artemis and RabbitMQ also end such a subscription with its link.
        let address = &request.address;
        warn!(client = ?client.id, %address, "a source that is not durable will end with its link");
        (source.expiry_policy, source.timeout) = (Some(LINK_DETACH.into()), 0);
    }
    let shared = source.capabilities.contains(SHARED);
    if has_topic && (durable || shared) {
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

/// Returns whether an address refers to a subscription of a topic by name.
pub(super) fn names_subscription(address: &Address) -> bool {
    address.targets().iter().any(|target| target.subscription.is_some())
}
