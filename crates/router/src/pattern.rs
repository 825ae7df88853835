//! Tests the names of existing destinations against one wildcard.

use ferrymq_jms::{Destination, Wildcard};

use crate::trie::Trie;

/// A destination name that may have wildcards.
pub(crate) struct Pattern {
    name: Destination,
    prefix_len: usize,
    trie: Trie<()>,
}

impl Pattern {
    pub(crate) fn new(name: Destination) -> Self {
        let literal = name.name().split('.').take_while(|word| Wildcard::of(word).is_none());
        let prefix_len = literal.map(|word| word.len() + 1).sum::<usize>().saturating_sub(1);
        let mut trie = Trie::default();
        trie.insert(name.name(), 0, ());
        Self { name, prefix_len, trie }
    }

    pub(crate) fn name(&self) -> &Destination {
        &self.name
    }

    /// Returns the text that every matching name begins with.
    pub(crate) fn prefix(&self) -> &str {
        &self.name.name()[..self.prefix_len]
    }

    /// Returns whether the pattern matches a destination. Only a pattern that begins with `DLQ.`
    /// matches dead-letter queues. Otherwise a consumer of `>` would get back every message that it
    /// had failed on, and would empty the queues that an operator is meant to inspect.
    pub(crate) fn matches(&self, destination: &Destination) -> bool {
        destination.kind() == self.name.kind()
            && destination.name().starts_with(self.prefix())
            && (self.name.holds_dead_letters() || !destination.holds_dead_letters())
            && self.trie.matches(destination).next().is_some()
    }
}
