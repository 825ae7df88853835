//! An index of many selectors, so that a message meets only those that could match it.
//!
//! A selector such as `region = 'EU' AND price > 10` cannot match unless `region` has one value. It
//! is indexed by a hash of that value. Equal hashes prove nothing, so the caller still
//! evaluates each selector that the index returns.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::HashMap;
use foldhash::fast::RandomState;

use super::expression::Expression;
use super::operand::{Comparison, Operand};
use super::variable::Variable;
use super::{Conversion, Selector, SelectorInput};
use crate::heap::{self, Buffer, HeapSize};

/// A test for more values than this is not indexed, which bounds the index's size for each selector.
const MAX_VALUES: usize = 64;

/// Finds the candidates for a message in a list of selectors, by their positions in that list.
pub struct SelectorIndex {
    hasher: RandomState,
    /// The variables by whose values selectors are indexed.
    variables: Vec<(Variable, Buckets)>,
    positions: Vec<u32>,
    /// The positions that are candidates for every message.
    unindexed: Vec<u32>,
    max_candidates: usize,
}

/// For the key of each value of one variable, the range of positions that require that value.
type Buckets = HashMap<u64, Range<u32>>;

/// A condition that must hold for a selector to match: the variable has one of these values.
struct Requirement<'a> {
    variable: &'a Variable,
    /// The hashes of the variable with each value, sorted and without repeats.
    keys: Vec<u64>,
}

/// A value in a form that is the same for any two operands that can be equal, whichever strings a
/// selector converts.
#[derive(Hash)]
enum Canonical<'a> {
    Boolean(bool),
    /// The bits of a double.
    Number(u64),
    Text(&'a str),
}

impl SelectorIndex {
    /// Indexes a list. A position that has no selector is a candidate for every message.
    pub fn new<'a>(selectors: impl Iterator<Item = Option<&'a Selector>>) -> Self {
        let hasher = RandomState::default();
        let of_selector = |selector: &'a Selector| requirements(&selector.0.condition, &hasher);
        let choices: Vec<_> =
            selectors.map(|selector| selector.map(of_selector).unwrap_or_default()).collect();
        let mut uses = HashMap::<u64, usize>::default();
        for key in choices.iter().flatten().flat_map(|requirement| &requirement.keys) {
            *uses.entry(*key).or_default() += 1;
        }

        let (mut indexed, mut unindexed) = (HashMap::<_, Vec<_>>::default(), Vec::new());
        for (position, choices) in (0..).zip(&choices) {
            // Of `type = 'order' AND shard = 7`, the test that the fewest selectors share is used.
            let sharing = |choice: &&Requirement<'_>| -> usize {
                choice.keys.iter().map(|key| uses[key]).sum()
            };
            match choices.iter().min_by_key(sharing) {
                Some(Requirement { variable, keys }) => {
                    indexed
                        .entry(*variable)
                        .or_default()
                        .extend(keys.iter().map(|key| (*key, position)));
                }
                None => unindexed.push(position),
            }
        }

        let (variables, positions) = Default::default();
        let max_candidates = unindexed.len();
        let mut index = Self { hasher, variables, positions, unindexed, max_candidates };
        indexed.into_iter().for_each(|(variable, entries)| index.add_variable(variable, entries));
        index
    }

    /// Returns the most candidates that any message can have.
    pub fn max_candidates(&self) -> usize {
        self.max_candidates
    }

    /// Returns the positions of all selectors that match the message, and of some that do not. Each
    /// occurs once, in no particular order.
    #[inline]
    pub fn candidates(&self, message: &SelectorInput<'_>) -> impl Iterator<Item = usize> {
        let buckets = self.variables.iter().filter_map(|(variable, buckets)| {
            buckets.get(&key(variable, message.get(variable), &self.hasher)?)
        });
        let indexed =
            buckets.flat_map(|part| &self.positions[part.start as usize..part.end as usize]);
        self.unindexed.iter().chain(indexed).map(|position| *position as usize)
    }

    /// Adds the keys and positions that are indexed by one variable.
    fn add_variable(&mut self, variable: &Variable, mut entries: Vec<(u64, u32)>) {
        entries.sort_unstable();
        let (mut buckets, mut largest) = (Buckets::default(), 0);
        for bucket in entries.chunk_by(|a, b| a.0 == b.0) {
            let start = self.positions.len() as u32;
            self.positions.extend(bucket.iter().map(|(_, position)| position));
            buckets.insert(bucket[0].0, start..self.positions.len() as u32);
            largest = largest.max(bucket.len());
        }
        self.variables.push((variable.clone(), buckets));
        self.max_candidates += largest;
    }
}

impl HeapSize for SelectorIndex {
    fn heap_size(&self) -> usize {
        let variables = self.variables.iter().map(|(variable, buckets)| {
            variable.heap_size() + heap::hash_table::<(u64, Range<u32>)>(buckets.capacity())
        });
        let lists = self.positions.buffer_size() + self.unindexed.buffer_size();
        self.variables.buffer_size() + variables.sum::<usize>() + lists
    }
}

/// Returns requirements that must all hold for `condition` to be true.
fn requirements<'a>(condition: &'a Expression, hasher: &RandomState) -> Vec<Requirement<'a>> {
    let one_of = |variable, values: &mut dyn Iterator<Item = Operand<'_>>| {
        Requirement::new(variable, values.filter_map(|value| key(variable, value, hasher)))
    };
    let requirement = match condition {
        Expression::And(parts) => {
            return parts.iter().flat_map(|part| requirements(part, hasher)).collect();
        }
        Expression::Or(alternatives) => any_of(alternatives, hasher),
        Expression::In { variable, strings, negated: false } => {
            one_of(variable, &mut strings.0.iter().map(|text| Operand::String(text)))
        }
        Expression::Compare(Comparison::Equal, sides) => match &**sides {
            [Expression::Variable(variable), other] | [other, Expression::Variable(variable)] => {
                other.as_literal().and_then(|value| one_of(variable, &mut [value].into_iter()))
            }
            _ => None,
        },
        _ => None,
    };
    requirement.into_iter().collect()
}

/// Returns the requirement of a disjunction, if the first requirement of each alternative is about the
/// same variable.
fn any_of<'a>(alternatives: &'a [Expression], hasher: &RandomState) -> Option<Requirement<'a>> {
    let mut each = alternatives.iter().map(|part| requirements(part, hasher).into_iter().next());
    each.next()?.and_then(|first| {
        each.try_fold(first, |Requirement { variable, keys }, next| {
            let next = next.filter(|next| next.variable == variable)?;
            Requirement::new(variable, keys.into_iter().chain(next.keys))
        })
    })
}

impl<'a> Requirement<'a> {
    fn new(variable: &'a Variable, keys: impl Iterator<Item = u64>) -> Option<Self> {
        let mut keys: Vec<_> = keys.take(MAX_VALUES + 1).collect();
        (keys.len() <= MAX_VALUES).then(|| {
            keys.sort_unstable();
            keys.dedup();
            Self { variable, keys }
        })
    }
}

/// Returns the hash of a variable and its value, unless that value is equal to nothing.
#[inline]
fn key(variable: &Variable, value: Operand<'_>, hasher: &RandomState) -> Option<u64> {
    let converted = match value {
        Operand::String(text) | Operand::Untyped(text) => Operand::String(text)
            .for_number(Conversion::AllStrings)
            .for_boolean(Conversion::AllStrings),
        other => other,
    };
    let canonical = match converted {
        Operand::Boolean(truth) => Canonical::Boolean(truth),
        Operand::String(text) => Canonical::Text(text),
        // Adding zero turns -0.0 into 0.0, to which it is equal.
        number => Canonical::Number((number.promoted()? + 0.0).to_bits()),
    };
    Some(hasher.hash_one((variable, canonical)))
}
