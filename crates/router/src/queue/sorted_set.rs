//! An ordered set of 128-bit numbers, at about 17 bytes for each.

use std::collections::{BTreeMap, VecDeque};

/// A chunk is split when it has this many numbers, and grows by a sixteenth of that at a time.
const CHUNK_LEN: usize = 256;
const GROWTH: usize = CHUNK_LEN / 16;

/// The memory for the first node of the tree of chunks, and for each chunk in half-filled nodes.
const ROOT_SIZE: usize = 640;
const CHUNK_OVERHEAD: usize = 104;

/// A set that is made of sorted chunks. It takes half the memory of a B-tree, and unlike a heap it
/// never has to be moved as a whole. Adding a new highest number and removing the lowest are fast.
#[derive(Default)]
pub(super) struct SortedSet {
    /// The chunks, each under a key that is above all numbers of the chunk before it, and not above
    /// any of its own. No chunk is empty.
    chunks: BTreeMap<u128, VecDeque<u128>>,
    len: usize,
    capacity: usize,
}

impl SortedSet {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn heap_size(&self) -> usize {
        match self.chunks.len() {
            0 => 0,
            chunks => ROOT_SIZE + chunks * CHUNK_OVERHEAD + self.capacity * size_of::<u128>(),
        }
    }

    #[inline]
    pub(super) fn first(&self) -> Option<u128> {
        self.chunks.first_key_value()?.1.front().copied()
    }

    pub(super) fn iter_from(&self, start: u128) -> impl Iterator<Item = u128> {
        let first = self.chunks.range(..=start).next_back().map_or(0, |(key, _)| *key);
        let numbers = self.chunks.range(first..).flat_map(|(_, chunk)| chunk).copied();
        numbers.skip_while(move |number| *number < start)
    }

    pub(super) fn insert(&mut self, number: u128) {
        if self.chunks.first_key_value().is_none_or(|(key, _)| number < *key) {
            let first = self.chunks.pop_first().map(|(_, chunk)| chunk);
            self.chunks.insert(0, first.unwrap_or_default());
        }
        let is_last = self.chunks.last_key_value().is_some_and(|(key, _)| *key <= number);
        let (_, chunk) =
            self.chunks.range_mut(..=number).next_back().expect("a chunk covers the number");
        let index = match chunk.back() {
            Some(highest) if *highest >= number => chunk.binary_search(&number),
            _ => Err(chunk.len()),
        };
        let Err(index) = index else { return };
        self.capacity -= chunk.capacity();
        if chunk.len() == CHUNK_LEN {
            // Numbers that arrive in order fill each chunk completely.
            let at = if is_last && index == CHUNK_LEN { CHUNK_LEN - 1 } else { CHUNK_LEN / 2 };
            let upper = chunk.split_off(at);
            chunk.shrink_to_fit();
            self.capacity += chunk.capacity() + upper.capacity();
            self.chunks.insert(upper[0], upper);
            return self.insert(number);
        } else if chunk.len() == chunk.capacity() {
            chunk.reserve_exact(GROWTH.min(CHUNK_LEN - chunk.len()));
        }
        chunk.insert(index, number);
        (self.len, self.capacity) = (self.len + 1, self.capacity + chunk.capacity());
    }

    /// Removes a number, and returns whether it was there.
    pub(super) fn remove(&mut self, number: u128) -> bool {
        let Some((&key, chunk)) = self.chunks.range_mut(..=number).next_back() else {
            return false;
        };
        let index = if chunk[0] == number { Ok(0) } else { chunk.binary_search(&number) };
        let Ok(index) = index else { return false };
        chunk.remove(index);
        self.len -= 1;
        if self.len == 0 {
            *self = Self::default();
        } else if chunk.is_empty() {
            self.capacity -= chunk.capacity();
            self.chunks.remove(&key);
        }
        true
    }

    /// Removes and returns all numbers in order, freeing the memory as it goes.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = u128> + use<> {
        std::mem::take(self).chunks.into_values().flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn agrees_with_a_b_tree_and_stays_compact() {
        let mut rng = fastrand::Rng::with_seed(1);
        for spread in [1, 50, 100_000] {
            let (mut set, mut model) = (SortedSet::default(), BTreeSet::new());
            for step in 0..20_000 {
                let number = step + rng.u128(..spread);
                set.insert(number);
                model.insert(number);
            }
            assert!(set.heap_size() < 18 * set.len(), "{} bytes", set.heap_size());
            for step in 0..30_000 {
                let number = if rng.bool() { set.first().unwrap_or(0) } else { rng.u128(..30_000) };
                assert_eq!(set.remove(number), model.remove(&number));
                if step % 7 == 0 {
                    set.insert(number / 2);
                    model.insert(number / 2);
                }
                assert!(set.iter_from(number).take(2).eq(model.range(number..).copied().take(2)));
            }
            assert_eq!(set.capacity, set.chunks.values().map(VecDeque::capacity).sum::<usize>());
            assert_eq!(set.len(), model.len());
            assert!(set.drain().eq(model));
        }
    }
}
