//! Resolves the destinations that a client names, and gives it names for the broker's.

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{Address, AddressCache, Broker, Destination, Refusal};

use crate::codec::WireDestination;

/// Resolves the destinations of sends, and caches the results.
#[derive(Default)]
pub(super) struct Destinations(AddressCache);

impl Destinations {
    #[inline]
    pub(super) fn resolve(
        &mut self,
        broker: &mut dyn Broker,
        destination: &WireDestination<'_>,
    ) -> Result<&Address, Refusal> {
        let (name, kind) = (&*destination.name, Some(destination.kind));
        if self.0.get(name, kind).is_none() {
            return Ok(self.0.insert(name, kind, broker.resolve(&destination.address(), kind)?));
        }
        Ok(self.0.get(name, kind).expect("the address is cached"))
    }
}

impl HeapSize for Destinations {
    fn heap_size(&self) -> usize {
        self.0.heap_size()
    }
}

/// Returns the name by which this broker's clients know a destination. The client that has created a
/// temporary destination recognises only the name that it chose.
#[inline]
pub(super) fn wire_name<'a>(broker: &dyn Broker, of: &'a Destination) -> WireDestination<'a> {
    match of.kind() {
        kind if kind.is_temporary() => WireDestination { kind, name: broker.local_name(of).into() },
        _ => of.into(),
    }
}
