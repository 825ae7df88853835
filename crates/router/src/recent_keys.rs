//! A map of bounded size that forgets its oldest keys.

use ferrymq_store::{KeyHash, key_hash};
use foldhash::HashMap;

/// The map has at least this many of the latest keys, and at most twice as many.
const GENERATION_SIZE: usize = 7000;

/// Only the hash of a key is kept, so the whole map takes less than a mebibyte.
pub(crate) struct RecentKeys<V> {
    newer: HashMap<KeyHash, V>,
    older: HashMap<KeyHash, V>,
}

impl<V> Default for RecentKeys<V> {
    fn default() -> Self {
        Self { newer: HashMap::default(), older: HashMap::default() }
    }
}

impl<V> RecentKeys<V> {
    pub(crate) fn insert(&mut self, key: &str, value: V) {
        if self.newer.len() >= GENERATION_SIZE {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key_hash(key), value);
    }

    pub(crate) fn get(&self, key: &str) -> Option<&V> {
        let hash = key_hash(key);
        self.newer.get(&hash).or_else(|| self.older.get(&hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_keys_are_kept_and_the_oldest_forgotten() {
        let mut keys = RecentKeys::default();
        (0..=2 * GENERATION_SIZE).for_each(|n| keys.insert(&n.to_string(), n));
        assert_eq!(keys.get(&(GENERATION_SIZE - 1).to_string()), None);
        assert_eq!(keys.get(&GENERATION_SIZE.to_string()), Some(&GENERATION_SIZE));
    }
}
