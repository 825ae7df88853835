//! A compact ordered map for integer keys that are mostly consecutive.

use std::collections::{BTreeMap, VecDeque};
use std::mem::replace;
use std::ops::Range;

const BLOCK: u64 = u64::BITS as u64;

/// The memory for the first node of the tree of blocks, and for each block in half-filled nodes.
const ROOT_SIZE: usize = 640;
const BLOCK_OVERHEAD: usize = 104;

/// An ordered map for sequence numbers and delivery tags, with about a byte of overhead per key.
///
/// Each block covers 64 consecutive keys, with a bitmap of those that are present. The map
/// therefore grows and shrinks in small steps. A single array of millions of entries would stall
/// its queue whenever it was reallocated.
#[derive(Debug)]
pub struct SeqMap<T> {
    /// The block with the highest keys, and the lowest key that it can hold. It is outside the tree,
    /// so that appending needs no search and a small map needs no tree. No block is empty.
    last: Option<Box<(u64, Block<T>)>>,
    /// The other blocks, by the lowest key that each can hold.
    earlier: BTreeMap<u64, Block<T>>,
    len: usize,
    /// How many values the blocks have room for.
    capacity: usize,
}

#[derive(Debug)]
struct Block<T> {
    present: u64,
    values: VecDeque<T>,
}

impl<T> Default for SeqMap<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> SeqMap<T> {
    /// Creates an empty map.
    pub const fn new() -> Self {
        Self { last: None, earlier: BTreeMap::new(), len: 0, capacity: 0 }
    }

    /// Returns the number of entries.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the map has no entries.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the memory that the map has allocated.
    #[inline]
    pub fn heap_size(&self) -> usize {
        let tree = match self.earlier.len() {
            0 => 0,
            blocks => ROOT_SIZE + blocks * BLOCK_OVERHEAD,
        };
        tree + self.last.as_deref().map_or(0, size_of_val) + self.capacity * size_of::<T>()
    }

    /// Returns the lowest key.
    pub fn first_key(&self) -> Option<u64> {
        let last = || self.last.as_deref().map(|(base, block)| (base, block));
        let (base, block) = self.earlier.first_key_value().or_else(last)?;
        Some(base + u64::from(block.present.trailing_zeros()))
    }

    pub(crate) fn last_key(&self) -> Option<u64> {
        let (base, block) = self.last.as_deref()?;
        Some(base + u64::from(block.present.ilog2()))
    }

    /// Inserts an entry, and returns the value that it replaces.
    #[inline]
    pub fn insert(&mut self, key: u64, value: T) -> Option<T> {
        let (block, capacity) = self.block_for(key);
        let replaced = block.insert(key, value, capacity);
        self.len += usize::from(replaced.is_none());
        replaced
    }

    /// Inserts many entries, with one search for each run of keys in the same block. Returns the
    /// values that were replaced.
    pub(crate) fn insert_all(&mut self, entries: impl Iterator<Item = (u64, T)>) -> Vec<T> {
        let (mut entries, mut replaced) = (entries.peekable(), Vec::new());
        while let Some(&(first, _)) = entries.peek() {
            let ((block, capacity), mut added) = (self.block_for(first), 0);
            while let Some((key, value)) =
                entries.next_if(|(key, _)| base_of(*key) == base_of(first))
            {
                match block.insert(key, value, capacity) {
                    Some(old) => replaced.push(old),
                    None => added += 1,
                }
            }
            self.len += added;
        }
        replaced
    }

    /// Returns the value for `key`.
    pub fn get(&self, key: u64) -> Option<&T> {
        let block = match self.last.as_deref()? {
            (base, last) if *base == base_of(key) => last,
            _ => self.earlier.get(&base_of(key))?,
        };
        block.values.get(block.index_of(key)?)
    }

    /// Returns the value for `key`, for modification.
    pub fn get_mut(&mut self, key: u64) -> Option<&mut T> {
        let block = self.block_of(key)?;
        block.values.get_mut(block.index_of(key)?)
    }

    /// Removes and returns the value for `key`.
    pub fn remove(&mut self, key: u64) -> Option<T> {
        let block = self.block_of(key)?;
        let value = match block.index_of(key)? {
            0 => block.values.pop_front(),
            index => block.values.remove(index),
        };
        block.present &= !(1 << (key % BLOCK));
        if block.present == 0 {
            self.remove_block(base_of(key));
        }
        self.len -= 1;
        value
    }

    /// Removes and returns the first entry, if `is_wanted` accepts it.
    #[inline]
    pub fn pop_first_if(&mut self, is_wanted: impl FnOnce(u64, &T) -> bool) -> Option<(u64, T)> {
        let (base, block) = match self.earlier.first_entry() {
            Some(first) => (*first.key(), first.into_mut()),
            None => self.last.as_deref_mut().map(|(base, block)| (*base, block))?,
        };
        let key = base + u64::from(block.present.trailing_zeros());
        let value = block.values.pop_front_if(|value| is_wanted(key, value))?;
        block.present &= block.present - 1;
        if block.present == 0 {
            self.remove_block(base);
        }
        self.len -= 1;
        Some((key, value))
    }

    /// Removes the entries in `keys`, and passes them to `visit` in key order.
    pub fn drain(&mut self, keys: Range<u64>, mut visit: impl FnMut(u64, T)) {
        if keys.is_empty() {
            return;
        }
        let bases = base_of(keys.start)..keys.end;
        let mut drain_to_empty = |base: u64, block: &mut Block<T>| {
            let (from, to) = (keys.start.saturating_sub(base), keys.end - base);
            let taken = block.present & below(to) & !below(from);
            let values = block.values.drain(block.rank(from)..block.rank(to));
            self.len -= values.len();
            keys_of(base, taken).zip(values).for_each(|(key, value)| visit(key, value));
            block.present &= !taken;
            block.present == 0
        };
        let emptied = self.earlier.extract_if(bases.clone(), |base, it| drain_to_empty(*base, it));
        self.capacity -= emptied.map(|(_, block)| block.values.capacity()).sum::<usize>();
        if let Some((base, last)) = self.last.as_deref_mut()
            && bases.contains(base)
            && drain_to_empty(*base, last)
        {
            let base = *base;
            self.remove_block(base);
        }
        self.free_empty_tree();
    }

    /// Iterates over the entries whose key is at least `key`.
    pub fn iter_from(&self, key: u64) -> impl Iterator<Item = (u64, &T)> {
        let last = self.last.as_deref().map(|(base, block)| (base, block));
        let last = last.filter(|(base, _)| **base >= base_of(key));
        self.earlier.range(base_of(key)..).chain(last).flat_map(move |(&base, block)| {
            let from = key.saturating_sub(base);
            keys_of(base, block.present & !below(from)).zip(block.values.range(block.rank(from)..))
        })
    }

    /// Iterates mutably over the entries whose key is at least `key`.
    pub fn iter_mut_from(&mut self, key: u64) -> impl Iterator<Item = (u64, &mut T)> {
        let last = self.last.as_deref_mut().map(|(base, block)| (&*base, block));
        let last = last.filter(|(base, _)| **base >= base_of(key));
        self.earlier.range_mut(base_of(key)..).chain(last).flat_map(move |(&base, block)| {
            let from = key.saturating_sub(base);
            let keys = keys_of(base, block.present & !below(from));
            keys.zip(block.values.range_mut(block.rank(from)..))
        })
    }

    /// Returns the block that would hold `key`, if there is one.
    #[inline]
    fn block_of(&mut self, key: u64) -> Option<&mut Block<T>> {
        match self.last.as_deref_mut()? {
            (base, last) if *base == base_of(key) => Some(last),
            _ => self.earlier.get_mut(&base_of(key)),
        }
    }

    /// Returns the block for `key`, which is created if necessary, and the map's capacity.
    #[inline]
    fn block_for(&mut self, key: u64) -> (&mut Block<T>, &mut usize) {
        let (wanted, Self { last, earlier, capacity, .. }) = (base_of(key), self);
        let (base, last) = &mut **last.get_or_insert_with(|| (wanted, Block::new(0)).into());
        if wanted < *base {
            return (earlier.entry(wanted).or_insert_with(|| Block::new(0)), capacity);
        } else if wanted > *base {
            // A block that follows a full block will most likely fill up too.
            let follows_full = wanted - *base == BLOCK && last.present == u64::MAX;
            let next = Block::new(if follows_full { BLOCK as usize } else { 0 });
            *capacity += next.values.capacity();
            earlier.insert(replace(base, wanted), replace(last, next));
        }
        (last, capacity)
    }

    /// Removes a block that has become empty.
    fn remove_block(&mut self, base: u64) {
        let removed = match self.last.take_if(|last| last.0 == base) {
            Some(last) => {
                self.last = self.earlier.pop_last().map(Box::new);
                last.1
            }
            None => self.earlier.remove(&base).expect("a block is the last or is in the tree"),
        };
        self.capacity -= removed.values.capacity();
        self.free_empty_tree();
    }

    /// Frees the node that an emptied tree would keep.
    #[inline]
    fn free_empty_tree(&mut self) {
        if self.earlier.is_empty() {
            self.earlier = BTreeMap::new();
        }
    }
}

impl<T> Block<T> {
    fn new(capacity: usize) -> Self {
        Self { present: 0, values: VecDeque::with_capacity(capacity) }
    }

    /// Adds to `capacity` the room that the block allocates.
    fn insert(&mut self, key: u64, value: T, capacity: &mut usize) -> Option<T> {
        let before = self.values.capacity();
        if self.present >> (key % BLOCK) == 0 {
            self.values.push_back(value);
        } else if let Some(index) = self.index_of(key) {
            return Some(replace(&mut self.values[index], value));
        } else {
            self.values.insert(self.rank(key % BLOCK), value);
        }
        self.present |= 1 << (key % BLOCK);
        *capacity += self.values.capacity() - before;
        None
    }

    /// Returns the index of the value for `key`, if the block has one.
    fn index_of(&self, key: u64) -> Option<usize> {
        (self.present & (1 << (key % BLOCK)) != 0).then(|| self.rank(key % BLOCK))
    }

    /// Returns how many values precede the one at `bit`.
    fn rank(&self, bit: u64) -> usize {
        (self.present & below(bit)).count_ones() as usize
    }
}

fn base_of(key: u64) -> u64 {
    key - key % BLOCK
}

/// Returns a mask of the bits that are lower than `bit`.
fn below(bit: u64) -> u64 {
    if bit < BLOCK { (1 << bit) - 1 } else { u64::MAX }
}

fn keys_of(base: u64, mut bits: u64) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(base + u64::from(lowest))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_a_b_tree(steps in prop::collection::vec((0..5, 0..200u64, 0..80u64), 0..40)) {
            let (mut map, mut model) = (SeqMap::default(), BTreeMap::new());
            for (step, key, span) in steps {
                let keys = key..key + span;
                match step {
                    0 => prop_assert_eq!(map.remove(key), model.remove(&key)),
                    1 => {
                        let mut drained = Vec::new();
                        map.drain(keys.clone(), |key, value| drained.push((key, value)));
                        prop_assert!(model.extract_if(keys, |_, _| true).eq(drained));
                    }
                    2 => {
                        let replaced = keys.clone().filter_map(|key| model.insert(key, span));
                        prop_assert!(replaced.eq(map.insert_all(keys.map(|key| (key, span)))));
                    }
                    3 => {
                        let first = model.first_entry().filter(|first| *first.key() < key);
                        let expected = first.map(|first| first.remove_entry());
                        prop_assert_eq!(map.pop_first_if(|first, _| first < key), expected);
                    }
                    _ => for key in keys.step_by(2) {
                        prop_assert_eq!(map.insert(key, span), model.insert(key, span));
                    },
                }
                prop_assert_eq!(map.len(), model.len());
                let blocks = map.earlier.values().chain(map.last.iter().map(|last| &last.1));
                let allocated = blocks.map(|block| block.values.capacity());
                prop_assert_eq!(map.capacity, allocated.sum::<usize>());
                prop_assert_eq!(map.get(key), model.get(&key));
                prop_assert_eq!(map.get_mut(key), model.get_mut(&key));
                prop_assert!(map.iter_mut_from(key).eq(model.range_mut(key..).map(|(k, v)| (*k, v))));
                prop_assert_eq!(map.first_key(), model.keys().next().copied());
                prop_assert_eq!(map.last_key(), model.keys().last().copied());
                prop_assert!(map.iter_from(key).eq(model.range(key..).map(|(k, v)| (*k, v))));
            }
        }
    }
}
