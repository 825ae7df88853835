//! Finds the patterns that match a name.

use std::collections::BTreeMap;
use std::ptr;

use ferrymq_jms::{Destination, Wildcard};
use foldhash::HashMap;

const ONE_WORD: &str = "*";
const ANY_WORDS: &str = "#";

/// Values filed by id under patterns of dot-separated words.
pub(super) struct Trie<T> {
    children: HashMap<Box<str>, Self>,
    values: BTreeMap<u64, T>,
    /// Reached by [`ANY_WORDS`], so it takes any further word as well.
    absorbs: bool,
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        Self { children: HashMap::default(), values: BTreeMap::new(), absorbs: false }
    }
}

impl<T> Trie<T> {
    pub(super) fn insert(&mut self, pattern: &str, id: u64, value: T) {
        let node = words(pattern).fold(self, |node, word| {
            let child = || Self { absorbs: word == ANY_WORDS, ..Self::default() };
            node.children.entry(word.into()).or_insert_with(child)
        });
        node.values.insert(id, value);
    }

    pub(super) fn remove(&mut self, pattern: &str, id: u64) {
        self.remove_below(&mut words(pattern), id);
    }

    /// The values whose pattern matches, in order of id, and each once.
    ///
    /// It follows all branches in step, so several `#` in a pattern cause no backtracking.
    pub(super) fn matches(&self, destination: &Destination) -> impl Iterator<Item = &T> {
        // An exchange is a namespace: a wildcard does not stand for its name.
        let mut wild = !destination.is_on_exchange();
        let mut nodes = vec![self];
        for word in destination.name().split('.') {
            if wild {
                Self::add_skips(&mut nodes);
            }
            let steps = nodes.iter().flat_map(|&node| {
                let one_word = node.children.get(ONE_WORD).filter(|_| wild);
                [node.children.get(word), one_word, node.absorbs.then_some(node)]
            });
            nodes = steps.flatten().collect();
            wild = true;
        }
        Self::add_skips(&mut nodes);
        nodes.into_iter().flat_map(|node| &node.values).collect::<BTreeMap<_, _>>().into_values()
    }

    pub(super) fn values(&self) -> Vec<&T> {
        let (mut nodes, mut values) = (vec![self], Vec::new());
        while let Some(node) = nodes.pop() {
            nodes.extend(node.children.values());
            values.extend(node.values.values());
        }
        values
    }

    /// Adds the nodes that a `#` reaches by matching no word.
    fn add_skips(nodes: &mut Vec<&Self>) {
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

/// A pattern's words, with one spelling for each wildcard and no `#` next to another.
fn words(pattern: &str) -> impl Iterator<Item = &str> {
    let mut previous = "";
    let spelled = pattern.split('.').map(|word| match Wildcard::of(word) {
        Some(Wildcard::OneWord) => ONE_WORD,
        Some(Wildcard::AnyWords) => ANY_WORDS,
        None => word,
    });
    spelled.filter(move |word| {
        (std::mem::replace(&mut previous, word), *word) != (ANY_WORDS, ANY_WORDS)
    })
}

#[cfg(test)]
mod tests {
    use ferrymq_jms::Kind;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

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

    fn phrase(words: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
        prop::collection::vec(prop::sample::select(words), 1..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_backtracking_and_leaves_nothing_behind(
            patterns in prop::collection::vec(phrase(&["a", "b", "*", "#", ">"]), 0..12),
            name in phrase(&["a", "b", "c"]),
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
