//! A per-connection cache of parsed addresses.

use crate::heap::{CountedMap, HeapSize};
use crate::{Address, Broker, Kind};

/// The cache is emptied when it reaches this size, which is about 16,000 typical addresses.
const CAPACITY_BYTES: usize = 4 << 20;

/// Caches the addresses that one connection has sent to, so that each is parsed only once.
#[derive(Debug, Default)]
pub struct AddressCache {
    /// Maps the text of an address to the kind hint that it was resolved with, and the result.
    addresses: CountedMap<Box<str>, (Option<Kind>, Address)>,
    naming_version: u64,
}

impl AddressCache {
    /// Empties the cache if names without a prefix or a hint may have changed their meaning.
    #[inline]
    pub fn revalidate(&mut self, broker: &dyn Broker) {
        let naming_version = broker.naming_version();
        if self.naming_version != naming_version {
            *self = Self { naming_version, ..Self::default() };
        }
    }

    /// Returns the cached address for `text`, if it was resolved with the same `hint`.
    #[inline]
    pub fn get(&self, text: &str, hint: Option<Kind>) -> Option<&Address> {
        self.addresses
            .get(text)
            .filter(|(cached_hint, _)| *cached_hint == hint)
            .map(|(_, address)| address)
    }

    /// Caches `address` as the result of resolving `text` with `hint`, and returns it.
    pub fn insert(&mut self, text: &str, hint: Option<Kind>, address: Address) -> &Address {
        if self.heap_size() >= CAPACITY_BYTES {
            self.addresses = CountedMap::default();
        }
        self.addresses.insert(text.into(), (hint, address));
        &self.addresses[text].1
    }
}

impl HeapSize for AddressCache {
    #[inline]
    fn heap_size(&self) -> usize {
        self.addresses.heap_size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Destination;

    /// Inserts `count` names of `length` bytes, and returns whether the first is still cached.
    fn keeps_first(count: usize, length: usize) -> bool {
        let (mut cache, name) = (AddressCache::default(), |n: usize| format!("{n:0length$}"));
        for name in (0..count).map(name) {
            cache.insert(&name, None, Destination::new(Kind::Queue, &*name).into());
            assert!(cache.get(&name, Some(Kind::Topic)).is_none());
        }
        cache.get(&name(0), None).is_some()
    }

    #[test]
    fn the_cache_is_bounded_in_bytes() {
        assert!(keeps_first(16_000, 30));
        assert!(!keeps_first(2_000, 1024));
    }
}
