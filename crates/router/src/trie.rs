//! A trie that finds the wildcard patterns which match a destination name.

use std::collections::BTreeMap;
use std::ptr;

use ferrymq_jms::{Destination, Wildcard};
use foldhash::HashMap;

const ONE_WORD: &str = "*";
const ANY_WORDS: &str = "#";

/// Maps patterns of dot-separated words to values. Each value has an id that is unique in the trie.
pub(super) struct Trie<T> {
    children: HashMap<Box<str>, Self>,
    values: BTreeMap<u64, T>,
    /// Whether this node stands for [`ANY_WORDS`], and so matches any number of further words.
    is_any_words: bool,
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        Self { children: HashMap::default(), values: BTreeMap::new(), is_any_words: false }
    }
}

impl<T> Trie<T> {
    /// Adds a value under `pattern`.
    pub(super) fn insert(&mut self, pattern: &str, id: u64, value: T) {
        let node = words(pattern).fold(self, |node, word| {
            let child = || Self { is_any_words: word == ANY_WORDS, ..Self::default() };
            node.children.entry(word.into()).or_insert_with(child)
        });
        node.values.insert(id, value);
    }

    /// Removes the value with this pattern and id, and any nodes that this leaves empty.
    pub(super) fn remove(&mut self, pattern: &str, id: u64) {
        self.remove_below(&mut words(pattern), id);
    }

    /// Returns the values whose patterns match `destination`, once each and in order of id.
    ///
    /// The search follows all branches at once, so several `#` in a pattern cause no backtracking.
    pub(super) fn matches(&self, destination: &Destination) -> impl Iterator<Item = &T> {
        // An exchange is a namespace, so no wildcard matches the first word, which is its name.
        let mut allows_wildcards = !destination.is_on_exchange();
        let mut nodes = vec![self];
        for word in destination.name().split('.') {
            if allows_wildcards {
                Self::add_empty_matches(&mut nodes);
            }
            let steps = nodes.iter().flat_map(|&node| {
                let one_word = node.children.get(ONE_WORD).filter(|_| allows_wildcards);
                [node.children.get(word), one_word, node.is_any_words.then_some(node)]
            });
            nodes = steps.flatten().collect();
            allows_wildcards = true;
        }
        Self::add_empty_matches(&mut nodes);
        nodes.into_iter().flat_map(|node| &node.values).collect::<BTreeMap<_, _>>().into_values()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.children.is_empty()
    }

    /// Returns all values, in no particular order.
    pub(super) fn values(&self) -> Vec<&T> {
        let (mut nodes, mut values) = (vec![self], Vec::new());
        while let Some(node) = nodes.pop() {
            nodes.extend(node.children.values());
            values.extend(node.values.values());
        }
        values
    }

    /// Adds the nodes that a `#` reaches by matching zero words, and removes duplicates.
    fn add_empty_matches(nodes: &mut Vec<&Self>) {
        for index in 0..nodes.len() {
            nodes.extend(nodes[index].children.get(ANY_WORDS));
        }
        nodes.sort_unstable_by_key(|node| ptr::from_ref(*node));
        nodes.dedup_by_key(|node| ptr::from_ref(*node));
    }

    fn remove_below(&mut self, words: &mut dyn Iterator<Item = &str>, id: u64) {
        let Some(word) = words.next() else {
            self.values.remove(&id);
            return;
        };
        if let Some(child) = self.children.get_mut(word) {
            child.remove_below(words, id);
            if child.values.is_empty() && child.children.is_empty() {
                self.children.remove(word);
            }
        }
    }
}

/// Splits a pattern into words, with one spelling for each wildcard and consecutive `#` merged.
fn words(pattern: &str) -> impl Iterator<Item = &str> {
    let mut previous = "";
    let normalized = pattern.split('.').map(|word| match Wildcard::of(word) {
        Some(Wildcard::OneWord) => ONE_WORD,
        Some(Wildcard::AnyWords) => ANY_WORDS,
        None => word,
    });
    normalized.filter(move |word| {
        (std::mem::replace(&mut previous, word), *word) != (ANY_WORDS, ANY_WORDS)
    })
}

#[cfg(test)]
mod tests {
    use ferrymq_jms::Kind;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The reference implementation, which matches by backtracking.
    fn matches(pattern: &[&str], name: &[&str]) -> bool {
        match (pattern, name) {
            ([], _) => name.is_empty(),
            (["#" | ">", rest @ ..], _) => (0..=name.len()).any(|n| matches(rest, &name[n..])),
            ([word, rest @ ..], [first, others @ ..]) => {
                (*word == "*" || word == first) && matches(rest, others)
            }
            _ => false,
        }
    }

    fn word_list(words: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
        prop::collection::vec(prop::sample::select(words), 1..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_backtracking_and_leaves_nothing_behind(
            patterns in prop::collection::vec(word_list(&["a", "b", "*", "#", ">"]), 0..12),
            name in word_list(&["a", "b", "c"]),
        ) {
            let mut trie = Trie::default();
            for (id, pattern) in (0..).zip(&patterns) {
                trie.insert(&pattern.join("."), id, pattern);
            }
            let topic = Destination::new(Kind::Topic, name.join("."));
            let expected = patterns.iter().filter(|pattern| matches(pattern, &name));
            prop_assert!(trie.matches(&topic).copied().eq(expected));
            for (id, pattern) in (0..).zip(&patterns) {
                trie.remove(&pattern.join("."), id);
            }
            prop_assert!(trie.children.is_empty());
        }
    }
}
