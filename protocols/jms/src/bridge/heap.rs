//! Upper estimates of the heap memory that collections hold, for
//! [`Connection::state_size`](crate::Connection::state_size).

use std::collections::{HashMap, HashSet, VecDeque};

/// An emptied collection may keep this many bytes for reuse.
const RETAINED_BYTES: usize = 1024;

/// Returns the memory that an allocation of `bytes` takes. Allocators round a size up to a class,
/// and the classes are at most a quarter or 16 bytes apart.
#[inline]
pub const fn allocation(bytes: usize) -> usize {
    (bytes + bytes / 4).next_multiple_of(16)
}

/// Returns the memory of the allocation in which a `Box<T>` keeps its value.
#[inline]
pub const fn boxed<T>() -> usize {
    allocation(size_of::<T>())
}

/// A collection that keeps its elements in one allocation.
pub trait Collection {
    /// Returns the size of that allocation. Memory that the elements point to is not included.
    fn heap_size(&self) -> usize;

    /// Frees spare capacity if the allocation is large and less than a quarter of it is in use.
    /// Calling this after every removal takes amortized constant time.
    fn trim(&mut self);
}

macro_rules! collection {
    ([$($generics:tt)*] $collection:ty, $bytes:expr) => {
        impl<$($generics)*> Collection for $collection {
            #[inline]
            fn heap_size(&self) -> usize {
                $bytes(self.capacity())
            }

            #[inline]
            fn trim(&mut self) {
                if self.len() < self.capacity() / 4 && self.heap_size() > RETAINED_BYTES {
                    self.shrink_to(2 * self.len());
                }
            }
        }
    };
}

collection!([] String, array::<u8>);
collection!([T] Vec<T>, array::<T>);
collection!([T] VecDeque<T>, array::<T>);
collection!([K: Eq + std::hash::Hash, S: std::hash::BuildHasher] HashSet<K, S>, table::<K>);
collection!([K: Eq + std::hash::Hash, V, S: std::hash::BuildHasher] HashMap<K, V, S>, table::<(K, V)>);

#[inline]
fn array<T>(capacity: usize) -> usize {
    allocation(capacity * size_of::<T>())
}

/// A hash table has a power of two of buckets, each with a control byte, and 16 more control bytes.
#[inline]
fn table<T>(capacity: usize) -> usize {
    match capacity {
        0 => 0,
        _ => allocation((capacity + 1).next_power_of_two() * (size_of::<T>() + 1) + 16),
    }
}
