//! Sources and targets, which are the termini of a link (sections 3.5 and 4.5.1).

use super::field::codec;
use super::{
    Composite, Decode, DecodeError, Encode, Fields, Item, Outcome, Symbol, Symbols, composite,
    descriptor,
};

composite! {
    /// Where a link's messages come from.
    Source = descriptor::SOURCE, "source" {
        address: Option<String>,
        durable: u32 = 0,
        expiry_policy: Option<Symbol>,
        timeout: u32 = 0,
        dynamic: bool = false,
        dynamic_node_properties: Fields = Fields::default(),
        distribution_mode: Option<Symbol>,
        filter: Fields = Fields::default(),
        default_outcome: Option<Outcome>,
        outcomes: Symbols = Symbols::default(),
        capabilities: Symbols = Symbols::default(),
    }

    /// The node that a link's messages go to.
    Target = descriptor::TARGET, "target" {
        address: Option<String>,
        durable: u32 = 0,
        expiry_policy: Option<Symbol>,
        timeout: u32 = 0,
        dynamic: bool = false,
        dynamic_node_properties: Fields = Fields::default(),
        capabilities: Symbols = Symbols::default(),
    }

    /// The target of a link that declares and discharges transactions.
    Coordinator = descriptor::COORDINATOR, "coordinator" {
        capabilities: Symbols = Symbols::default(),
    }
}

/// Where a link's messages go.
#[derive(Clone, Debug, PartialEq)]
pub enum AnyTarget {
    /// A node, such as a queue or a topic.
    Node(Target),
    /// The transaction coordinator.
    Coordinator(Coordinator),
}

codec! {
    AnyTarget: |item| match item.described()? {
        (descriptor::TARGET, list) => Target::from_list(list).map(Self::Node),
        (descriptor::COORDINATOR, list) => Coordinator::from_list(list).map(Self::Coordinator),
        _ => Err(DecodeError::UnknownDescriptor),
    }, |target, out| match target {
        Self::Node(target) => target.encode(out),
        Self::Coordinator(coordinator) => coordinator.encode(out),
    };
}
