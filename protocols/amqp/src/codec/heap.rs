//! The heap memory of the decoded fields that a connection keeps after their frame.

use ferrymq_jms::heap::{self, HeapSize};

use super::{
    AnyTarget, Attach, Coordinator, Error, Fields, Outcome, Role, Source, Symbol, Symbols, Target,
};

/// Implements [`HeapSize`] for each type as the sum over the listed fields.
macro_rules! sum_of_fields {
    ($($name:ident { $($field:tt),* })*) => {$(
        impl HeapSize for $name {
            fn heap_size(&self) -> usize {
                [$(self.$field.heap_size()),*].iter().sum()
            }
        }
    )*};
}

sum_of_fields! {
    Symbols { 0 }
    Fields { 0 }
    Error { condition, description, info }
    Coordinator { capabilities }
    Target { address, expiry_policy, dynamic_node_properties, capabilities }
    Source {
        address, expiry_policy, dynamic_node_properties, distribution_mode, filter,
        default_outcome, outcomes, capabilities
    }
    Attach {
        name, source, target, unsettled, offered_capabilities, desired_capabilities, properties
    }
}

impl HeapSize for Role {}

impl HeapSize for Symbol {
    fn heap_size(&self) -> usize {
        heap::allocation(self.len())
    }
}

impl HeapSize for AnyTarget {
    fn heap_size(&self) -> usize {
        match self {
            Self::Node(target) => target.heap_size(),
            Self::Coordinator(coordinator) => coordinator.heap_size(),
        }
    }
}

impl HeapSize for Outcome {
    #[inline]
    fn heap_size(&self) -> usize {
        if let Self::Rejected(error) = self { error.heap_size() } else { 0 }
    }
}
