//! Tells which cached routes a change to a queue or a subscription may have affected.

use std::hash::BuildHasher;

use ferrymq_jms::Wildcard;
use foldhash::fast::RandomState;

use crate::counters::Counter;

/// Names are hashed to this many counters. Two that collide merely invalidate each other's routes.
const STRIPES: u64 = 4096;

/// Counts changes by the names that they concern.
///
/// A change to a plain name counts for that name. A change to a pattern counts for the last of its
/// words that is no wildcard, because every name that the pattern matches has that word.
pub(crate) struct RouteChanges {
    /// Counts all changes, so that nothing else need be read while there are none.
    total: Counter,
    /// Counts the changes that may affect any name.
    general: Counter,
    stripes: Box<[Counter]>,
    hasher: RandomState,
}

#[derive(Hash)]
enum Key<'a> {
    Name(&'a str),
    Word(&'a str),
}

impl Default for RouteChanges {
    fn default() -> Self {
        let (total, general, hasher) = Default::default();
        Self { total, general, stripes: (0..STRIPES).map(|_| Counter::default()).collect(), hasher }
    }
}

impl RouteChanges {
    /// Records that the queues behind a name, or behind the names that match a pattern, have changed.
    pub(crate) fn record(&self, pattern: &str) {
        let is_literal = |word: &&str| Wildcard::of(word).is_none();
        let counter = match pattern.split('.').all(|word| is_literal(&word)) {
            true => Some(self.stripe(Key::Name(pattern))),
            false => pattern.split('.').rfind(is_literal).map(|word| self.stripe(Key::Word(word))),
        };
        // The total comes last, so that whoever sees its new value also sees the change.
        counter.unwrap_or(&self.general).add(1);
        self.total.add(1);
    }

    /// Records a change that may affect any route.
    pub(crate) fn record_general(&self) {
        self.record("#");
    }

    #[inline]
    pub(crate) fn total(&self) -> u64 {
        self.total.get()
    }

    /// Returns a number that grows with each change that may affect the route to `name`.
    pub(crate) fn version_of(&self, name: &str) -> u64 {
        let keys = name.split('.').map(Key::Word).chain([Key::Name(name)]);
        self.general.get() + keys.map(|key| self.stripe(key).get()).sum::<u64>()
    }

    fn stripe(&self, key: Key<'_>) -> &Counter {
        &self.stripes[(self.hasher.hash_one(key) % STRIPES) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_affects_the_names_that_it_matches_and_few_others() {
        let others: Vec<_> =
            (0..1000).map(|number| format!("stock{number}.level{number}")).collect();
        for pattern in ["orders.eu.new", "orders.>", "*.eu.*", "#.new", "orders.*.new"] {
            let changes = RouteChanges::default();
            changes.record(pattern);
            assert!(changes.version_of("orders.eu.new") > 0, "{pattern}");
            assert!(others.iter().filter(|name| changes.version_of(name) > 0).count() < 20);
        }
        let changes = RouteChanges::default();
        changes.record("*.>");
        assert!(others.iter().all(|name| changes.version_of(name) > 0));
    }
}
