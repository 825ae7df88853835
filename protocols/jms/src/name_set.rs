//! A small set for detecting duplicate property names.

use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::fast::FixedState;

/// A set of names for detecting a property that is given twice. For the number of properties that
/// most messages have, it does not allocate and seldom compares two names.
#[derive(Default)]
pub struct NameSet<'a> {
    /// A Bloom filter over `inline`, with one bit set for the hash of each name.
    hashes: [u64; 8],
    inline: [&'a [u8]; 24],
    count: usize,
    overflow: Option<HashSet<&'a [u8]>>,
}

impl<'a> NameSet<'a> {
    /// Adds a name, and returns whether it was not in the set yet.
    #[inline(always)]
    pub fn insert(&mut self, name: &'a [u8]) -> bool {
        let hash = FixedState::default().hash_one(name);
        let (word, bit) = (&mut self.hashes[(hash >> 61) as usize], 1 << (hash % 64));
        if *word & bit != 0 && self.inline[..self.count].contains(&name) {
            return false;
        }
        let Some(slot) = self.inline.get_mut(self.count) else {
            return self.overflow.get_or_insert_default().insert(name);
        };
        (*slot, *word) = (name, *word | bit);
        self.count += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_is_new_once() {
        let names: Vec<_> = (0..100).map(|number| number.to_string()).collect();
        let mut set = NameSet::default();
        assert!(names.iter().all(|name| set.insert(name.as_bytes())));
        assert!(names.iter().all(|name| !set.insert(name.as_bytes())));
    }
}
