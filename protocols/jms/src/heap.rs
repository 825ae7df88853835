//! Upper estimates of the heap memory that values and collections hold, for
//! [`Connection::state_size`](crate::Connection::state_size).

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    CloseReason, ConsumerId, Destination, Kind, Refusal, Scope, SubscriptionName, TransactionId,
};

/// A collection may keep this many bytes for reuse, however few elements it has.
const RETAINED_BYTES: usize = 1024;

/// The size of the reference counts at the start of an `Arc`'s allocation.
pub(crate) const ARC_HEADER: usize = 2 * size_of::<usize>();

/// Returns the memory that an allocation of `bytes` takes. Allocators round a size up to a class.
/// There are four classes between two powers of two, and they are at least 16 bytes apart.
#[inline]
pub fn allocation(bytes: usize) -> usize {
    let mask = (bytes.next_power_of_two() / 8).max(16) - 1;
    (bytes + mask) & !mask
}

/// Returns the memory of the allocation in which a `Box<T>` keeps its value.
#[inline]
pub fn boxed<T>() -> usize {
    allocation(size_of::<T>())
}

/// Returns the memory of a hash table that has room for `capacity` entries of type `T`. It has a
/// power of two of buckets, each with a control byte, and 16 more control bytes.
#[inline]
pub fn hash_table<T>(capacity: usize) -> usize {
    match capacity {
        0 => 0,
        _ => allocation((capacity + 1).next_power_of_two() * (size_of::<T>() + 1) + 16),
    }
}

/// Returns the memory of a B-tree that has `len` entries of type `T`. A node has room for eleven,
/// and every node but the root has at least five. An emptied tree keeps its root.
#[inline]
pub fn btree<T>(len: usize) -> usize {
    (1 + len / 4) * allocation(11 * size_of::<T>() + 16)
}

/// A value that may own heap memory.
pub trait HeapSize {
    /// Returns the heap memory that the value owns or shares. The value's own size is not included.
    #[inline]
    fn heap_size(&self) -> usize {
        0
    }
}

impl HeapSize for u16 {}
impl HeapSize for u32 {}
impl HeapSize for i64 {}
impl HeapSize for u64 {}
impl HeapSize for Kind {}
impl HeapSize for ConsumerId {}
impl HeapSize for TransactionId {}

impl HeapSize for Box<str> {
    fn heap_size(&self) -> usize {
        allocation(self.len())
    }
}

impl HeapSize for Arc<str> {
    fn heap_size(&self) -> usize {
        allocation(ARC_HEADER + self.len())
    }
}

impl HeapSize for String {
    fn heap_size(&self) -> usize {
        self.buffer_size()
    }
}

impl<T: HeapSize> HeapSize for Box<T> {
    fn heap_size(&self) -> usize {
        boxed::<T>() + T::heap_size(self)
    }
}

impl<T: HeapSize> HeapSize for Option<T> {
    fn heap_size(&self) -> usize {
        self.as_ref().map_or(0, T::heap_size)
    }
}

impl<A: HeapSize, B: HeapSize> HeapSize for (A, B) {
    fn heap_size(&self) -> usize {
        self.0.heap_size() + self.1.heap_size()
    }
}

/// This visits every element.
impl<T: HeapSize> HeapSize for Vec<T> {
    fn heap_size(&self) -> usize {
        self.buffer_size() + self.iter().map(T::heap_size).sum::<usize>()
    }
}

impl HeapSize for Destination {
    fn heap_size(&self) -> usize {
        allocation(ARC_HEADER + self.name().len())
    }
}

impl HeapSize for SubscriptionName {
    fn heap_size(&self) -> usize {
        match &self.scope {
            Scope::Client(scope) | Scope::Topic(scope) => scope.heap_size() + self.name.heap_size(),
            Scope::Global => self.name.heap_size(),
        }
    }
}

impl HeapSize for Refusal {
    fn heap_size(&self) -> usize {
        self.reason.heap_size()
    }
}

impl HeapSize for CloseReason {
    fn heap_size(&self) -> usize {
        match self {
            Self::ClientClosed(error) => error.heap_size(),
            Self::Refused(refusal) => refusal.heap_size(),
            Self::Lost(cause) => cause.heap_size(),
        }
    }
}

/// A collection that keeps its elements in one array.
pub trait Buffer {
    /// Returns the memory of the array. Memory that the elements own is not included.
    fn buffer_size(&self) -> usize;

    /// Frees spare capacity if the array is large and less than a quarter of it is in use. This
    /// takes amortized constant time.
    fn trim(&mut self);
}

macro_rules! buffer {
    ($(<$parameter:ident>)? $collection:ident of $element:ty) => {
        impl$(<$parameter>)? Buffer for $collection$(<$parameter>)? {
            #[inline]
            fn buffer_size(&self) -> usize {
                allocation(self.capacity() * size_of::<$element>())
            }

            #[inline]
            fn trim(&mut self) {
                let retained = RETAINED_BYTES / size_of::<$element>();
                if self.capacity() > retained.max(4 * self.len()) {
                    self.shrink_to(retained.max(2 * self.len()));
                }
            }
        }
    };
}

buffer!(String of u8);
buffer!(<T> Vec of T);
buffer!(<T> VecDeque of T);

/// A hash map that reports its memory in constant time, including what its keys and values own, and
/// that shrinks as it empties.
#[derive(Debug)]
pub struct CountedMap<K, V> {
    map: HashMap<K, V>,
    /// The capacity of the allocated table. The map itself reports less after removals.
    capacity: usize,
    /// The total heap size of the keys and values.
    owned: usize,
}

impl<K, V> Default for CountedMap<K, V> {
    fn default() -> Self {
        Self { map: HashMap::default(), capacity: 0, owned: 0 }
    }
}

impl<K, V> Deref for CountedMap<K, V> {
    type Target = HashMap<K, V>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

impl<K, V> HeapSize for CountedMap<K, V> {
    #[inline]
    fn heap_size(&self) -> usize {
        hash_table::<(K, V)>(self.capacity) + self.owned
    }
}

impl<K: Eq + Hash + HeapSize, V: HeapSize> CountedMap<K, V> {
    /// Inserts an entry, and returns the value that it replaces.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let replaced = self.remove(&key);
        self.owned += key.heap_size() + value.heap_size();
        self.map.insert(key, value);
        self.capacity = self.capacity.max(self.map.capacity());
        replaced
    }

    /// Removes an entry, and returns its value.
    pub fn remove<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let entry = self.map.remove_entry(key)?;
        self.owned -= entry.heap_size();
        if self.capacity > (RETAINED_BYTES / 2 / size_of::<(K, V)>()).max(4 * self.map.len() + 4) {
            self.map.shrink_to(2 * self.map.len());
            self.capacity = self.map.capacity();
        }
        Some(entry.1)
    }

    /// Returns a value for a change that leaves its heap size as it is. Any other change must be
    /// made with [`Self::update`].
    #[inline]
    pub fn get_mut<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.map.get_mut(key)
    }

    /// Changes the value for `key`, if there is one, and counts its new heap size.
    #[inline]
    pub fn update<T>(&mut self, key: &K, change: impl FnOnce(&mut V) -> T) -> Option<T> {
        let value = self.map.get_mut(key)?;
        self.owned -= value.heap_size();
        let result = change(value);
        self.owned += value.heap_size();
        Some(result)
    }

    /// Returns the entries, in no particular order.
    pub fn into_entries(self) -> impl Iterator<Item = (K, V)> {
        self.map.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_counts_its_table_and_its_entries_until_they_are_removed() {
        let mut map = CountedMap::<u32, String>::default();
        (0..7000).for_each(|key| _ = map.insert(key, "x".repeat(100)));
        let full = map.heap_size();
        assert!(full >= 8192 * size_of::<(u32, String)>() + 7000 * 100);
        map.update(&0, |value| *value = "x".repeat(4096));
        assert_eq!(map.heap_size(), full + 4096 - allocation(100));

        // The table is still allocated while half of the entries remain.
        (0..3500).for_each(|key| _ = map.remove(&key));
        assert_eq!(map.heap_size(), full - 3500 * allocation(100));
        (3500..7000).for_each(|key| _ = map.remove(&key));
        assert!(map.heap_size() <= RETAINED_BYTES);
    }
}
