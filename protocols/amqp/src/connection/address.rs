//! Resolves the addresses that AMQP clients give.

use ferrymq_jms::{Address, Broker, Condition, Kind, Refusal};

/// The nodes that AMQP extensions reserve, and what clients use each for.
const RESERVED_NODES: [(&str, &str); 2] =
    [("$cbs", "claims-based security"), ("$management", "AMQP management")];

/// Resolves an address, unless it names a reserved node or one below an entity, such as
/// `orders/$management`. A client would wait for ever for that node's reply, and its request, which
/// may hold a token, would stay in a queue. A prefix, as in `/queue/$cbs`, names an ordinary queue.
pub(super) fn resolve(
    broker: &mut dyn Broker,
    address: &str,
    hint: Option<Kind>,
) -> Result<Address, Refusal> {
    let node = address.rsplit_once('/').map_or(address, |(_, last)| last);
    match RESERVED_NODES.iter().find(|(name, _)| node.eq_ignore_ascii_case(name)) {
        Some((_, purpose)) if Address::is_bare(address) => Err(Condition::Unsupported
            .because(format!("the address {address:?} is for {purpose}, which is not supported"))),
        _ => broker.resolve(address, hint),
    }
}
