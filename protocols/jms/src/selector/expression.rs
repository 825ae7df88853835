//! A selector's expression tree, and its evaluation in SQL's three-valued logic.

use std::collections::HashSet;

use super::Conversion;
use super::input::SelectorInput;
use super::like::Pattern;
use super::operand::{Arithmetic, Comparison, Operand};
use super::variable::Variable;
use crate::heap::{self, Buffer};

/// The list of strings after `IN`.
pub(super) struct Strings(pub(super) HashSet<Box<str>>);

/// A node of the expression tree. A chain of operators with the same precedence is one node, so the
/// depth of the tree is bounded by the nesting of the text.
pub(super) enum Expression {
    /// A number or a boolean.
    Constant(Operand<'static>),
    String(Box<str>),
    Variable(Variable),
    /// The first operand, and the operations that are applied to it from left to right.
    Arithmetic(Box<Self>, Box<[(Arithmetic, Self)]>),
    Compare(Comparison, Box<[Self; 2]>),
    /// A value, its lower bound and its upper bound.
    Between(Box<[Self; 3]>),
    /// `NOT BETWEEN` is not the negation of `BETWEEN`: both are false for a string.
    NotBetween(Box<[Self; 3]>),
    /// `NOT IN` is not the negation of `IN`: both are false for a value that is not a string.
    In {
        variable: Variable,
        strings: Box<Strings>,
        negated: bool,
    },
    /// `LIKE` and `NOT LIKE` are also both false for a value that is not a string.
    Like {
        variable: Variable,
        pattern: Box<Pattern>,
        negated: bool,
    },
    IsNull(Variable),
    Not(Box<Self>),
    And(Vec<Self>),
    Or(Vec<Self>),
}

impl Expression {
    /// Returns the heap memory of everything below this node.
    pub(super) fn heap_size(&self) -> usize {
        let below = |nodes: &[Self]| nodes.iter().map(Self::heap_size).sum::<usize>();
        let boxed = |nodes: &[Self]| heap::allocation(size_of_val(nodes)) + below(nodes);
        match self {
            Self::Constant(_) => 0,
            Self::String(text) => heap::allocation(text.len()),
            Self::Variable(variable) | Self::IsNull(variable) => variable.heap_size(),
            Self::Arithmetic(first, steps) => {
                let operands: usize = steps.iter().map(|(_, operand)| operand.heap_size()).sum();
                let first = heap::boxed::<Self>() + first.heap_size();
                first + heap::allocation(size_of_val(&**steps)) + operands
            }
            Self::Compare(_, sides) => boxed(&**sides),
            Self::Between(operands) | Self::NotBetween(operands) => boxed(&**operands),
            Self::In { variable, strings, .. } => {
                let texts: usize = strings.0.iter().map(|text| heap::allocation(text.len())).sum();
                variable.heap_size()
                    + heap::boxed::<Strings>()
                    + heap::hash_table::<Box<str>>(strings.0.capacity())
                    + texts
            }
            Self::Like { variable, pattern, .. } => {
                variable.heap_size() + heap::boxed::<Pattern>() + pattern.heap_size()
            }
            Self::Not(condition) => heap::boxed::<Self>() + condition.heap_size(),
            Self::And(parts) | Self::Or(parts) => parts.buffer_size() + below(parts),
        }
    }

    /// Returns the value of a literal.
    pub(super) fn as_literal(&self) -> Option<Operand<'_>> {
        match self {
            Self::Constant(constant) => Some(*constant),
            Self::String(text) => Some(Operand::String(text)),
            _ => None,
        }
    }

    /// Returns whether the expression can evaluate to a number for some message.
    pub(super) fn may_be_number(&self) -> bool {
        matches!(
            self,
            Self::Constant(Operand::Integer(_) | Operand::Double(_))
                | Self::Variable(_)
                | Self::Arithmetic(..)
        )
    }

    /// Returns whether the expression can evaluate to a boolean for some message.
    pub(super) fn may_be_boolean(&self) -> bool {
        match self {
            Self::Variable(variable) => variable.may_be_boolean(),
            Self::String(_) => false,
            other => !other.may_be_number(),
        }
    }
}

/// The evaluation of one selector against one message.
#[derive(Clone, Copy)]
pub(super) struct Evaluation<'c, 'm> {
    pub(super) input: &'c SelectorInput<'m>,
    pub(super) conversion: Conversion,
}

impl<'c> Evaluation<'c, '_> {
    /// Evaluates a condition. `None` is SQL's unknown.
    pub(super) fn truth(self, expression: &'c Expression) -> Option<bool> {
        use Comparison::{Greater, GreaterOrEqual, Less, LessOrEqual};
        match expression {
            Expression::Compare(comparison, sides) => {
                comparison.apply(self.value(&sides[0]), self.value(&sides[1]), self.conversion)
            }
            Expression::Between(operands) => {
                decide(false, self.against_bounds(operands, [GreaterOrEqual, LessOrEqual]))
            }
            Expression::NotBetween(operands) => {
                decide(true, self.against_bounds(operands, [Less, Greater]))
            }
            Expression::In { variable, strings, negated } => {
                self.input.get(variable).test_text(|text| strings.0.contains(text) != *negated)
            }
            Expression::Like { variable, pattern, negated } => {
                self.input.get(variable).test_text(|text| pattern.matches(text) != *negated)
            }
            Expression::IsNull(variable) => Some(matches!(self.input.get(variable), Operand::Null)),
            Expression::Not(condition) => self.truth(condition).map(|truth| !truth),
            Expression::And(conditions) => decide(false, conditions.iter().map(|c| self.truth(c))),
            Expression::Or(conditions) => decide(true, conditions.iter().map(|c| self.truth(c))),
            Expression::Constant(_)
            | Expression::String(_)
            | Expression::Variable(_)
            | Expression::Arithmetic(..) => {
                match self.value(expression).for_boolean(self.conversion) {
                    Operand::Boolean(truth) => Some(truth),
                    _ => None,
                }
            }
        }
    }

    #[inline(always)]
    fn value(self, expression: &'c Expression) -> Operand<'c> {
        match expression {
            Expression::Constant(constant) => *constant,
            Expression::String(text) => Operand::String(text),
            Expression::Variable(variable) => self.input.get(variable),
            Expression::Arithmetic(first, steps) => self.compute(first, steps),
            condition => self.truth(condition).map_or(Operand::Null, Operand::Boolean),
        }
    }

    fn compute(self, first: &'c Expression, steps: &'c [(Arithmetic, Expression)]) -> Operand<'c> {
        let number = |expression| self.value(expression).for_number(self.conversion);
        steps.iter().fold(number(first), |left, (step, right)| step.apply(left, number(right)))
    }

    fn against_bounds(
        self,
        [value, lower, upper]: &'c [Expression; 3],
        [to_lower, to_upper]: [Comparison; 2],
    ) -> [Option<bool>; 2] {
        let value = self.value(value).for_number(self.conversion);
        [(to_lower, lower), (to_upper, upper)]
            .map(|(comparison, bound)| comparison.apply(value, self.value(bound), self.conversion))
    }
}

/// Computes a three-valued OR if `decisive` is true, and AND if it is false. Stops at the first
/// operand that equals `decisive`.
#[inline]
fn decide(decisive: bool, truths: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    let mut outcome = Some(!decisive);
    for truth in truths {
        match truth {
            Some(truth) if truth == decisive => return Some(decisive),
            Some(_) => {}
            None => outcome = None,
        }
    }
    outcome
}
