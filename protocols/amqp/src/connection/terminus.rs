//! Reads the fields of an attach that several kinds of link have in common (section 3.5).

use ferrymq_jms::{Broker, Destination, Kind, Refusal};

use crate::codec::{Attach, Fields, Symbols};

/// The JMS mapping's capability for a subscription that several consumers share.
pub(super) const SHARED: &str = "shared";
/// The JMS mapping's capability for a subscription that belongs to no client id.
pub(super) const GLOBAL: &str = "global";
/// The expiry policy of a terminus that stays until it is deleted.
pub(super) const NEVER: &str = "never";
/// The expiry policy of a terminus that ends with its link.
pub(super) const LINK_DETACH: &str = "link-detach";

/// Returns the size of the largest message that the peer accepts on a link.
pub(super) fn max_message_size(attach: &Attach) -> u64 {
    attach.max_message_size.filter(|size| *size > 0).unwrap_or(u64::MAX)
}

/// Returns the kind of destination that a terminus's capabilities give to a bare name.
pub(super) fn destination_kind(capabilities: &Symbols) -> Option<Kind> {
    capabilities.0.iter().find_map(|capability| match &**capability {
        "queue" => Some(Kind::Queue),
        "topic" => Some(Kind::Topic),
        "temporary-queue" => Some(Kind::TemporaryQueue),
        "temporary-topic" => Some(Kind::TemporaryTopic),
        _ => None,
    })
}

/// Creates the temporary destination for a dynamic terminus, and writes its address to `address`.
pub(super) fn create_dynamic(
    broker: &mut dyn Broker,
    kind: Option<Kind>,
    address: &mut Option<String>,
    properties: &mut Fields,
) -> Result<Destination, Refusal> {
    let is_topic = kind.is_some_and(Kind::is_topic);
    let node = broker.create_temporary(if is_topic {
        Kind::TemporaryTopic
    } else {
        Kind::TemporaryQueue
    })?;
    *address = Some(node.to_string());
    // The default lifetime policy, delete-on-close, is the only one that the broker applies.
    properties.0.clear();
    Ok(node)
}
