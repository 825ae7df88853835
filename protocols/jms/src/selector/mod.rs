//! Message selectors, as in section 3.8.1 of Jakarta Messaging, with the extensions of other
//! brokers.
//!
//! `parser` compiles the text to a tree once. The tree is evaluated against a [`SelectorInput`],
//! which decodes the message once for all the selectors that examine it.

mod expression;
mod index;
mod input;
mod like;
mod operand;
mod parser;
#[cfg(test)]
mod tests;
mod token;
mod variable;

use std::fmt;
use std::sync::Arc;

use expression::{Evaluation, Expression};
pub use index::SelectorIndex;
pub use input::SelectorInput;

use crate::heap;
use crate::{Condition, Limits, Refusal};

/// Says which strings a selector converts when the expression needs a number or a boolean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    /// Converts only strings whose sender declared no type. Typed strings follow the JMS rules.
    Untyped,
    /// Converts any string, as ActiveMQ does for STOMP subscribers.
    AllStrings,
}

/// A compiled selector, which is cheap to clone. Two selectors are equal if their text and
/// conversion are equal.
#[derive(Clone)]
pub struct Selector(Arc<Compiled>);

struct Compiled {
    text: Box<str>,
    /// The conversion that the subscriber's protocol asked for.
    requested: Conversion,
    /// The conversion in use. A prefix in the text can override the requested one.
    effective: Conversion,
    condition: Expression,
    memory_size: usize,
}

impl Selector {
    /// Compiles `text`. Returns `None` if the text is blank. A syntax error is refused with its
    /// position.
    pub fn parse(
        text: &str,
        conversion: Conversion,
        limits: &Limits,
    ) -> Result<Option<Self>, Refusal> {
        if text.len() > limits.selector_size {
            return Err(Condition::LimitExceeded.because(format!(
                "the selector has {} bytes, and limits.selector_size is {}",
                text.len(),
                limits.selector_size
            )));
        }
        if text.trim().is_empty() {
            return Ok(None);
        }
        let (condition, effective) =
            parser::parse(text, conversion, limits.nesting).map_err(|error| error.refusal(text))?;
        let memory_size = heap::boxed::<([usize; 2], Compiled)>()
            + heap::allocation(text.len())
            + condition.heap_size();
        let compiled = Compiled {
            text: text.into(),
            requested: conversion,
            effective,
            condition,
            memory_size,
        };
        Ok(Some(Self(Arc::new(compiled))))
    }

    /// Returns the selector for the messages that match both `first` and `text`. `conversion`
    /// applies if there is no `first`.
    pub fn narrow(
        first: Option<Self>,
        text: &str,
        conversion: Conversion,
        limits: &Limits,
    ) -> Result<Option<Self>, Refusal> {
        // The text is parsed on its own too, so that it cannot close the parenthesis around it.
        match (first, Self::parse(text, conversion, limits)?) {
            (Some(first), Some(second)) if first.text() != second.text() => {
                Self::parse(&format!("({}) AND ({text})", first.text()), first.conversion(), limits)
            }
            (first, second) => Ok(first.or(second)),
        }
    }

    /// Returns an upper estimate of the heap memory that the selector and its clones share.
    pub fn memory_size(&self) -> usize {
        self.0.memory_size
    }

    /// Returns the text that the selector was compiled from.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// Returns the conversion that was passed to [`Self::parse`].
    pub fn conversion(&self) -> Conversion {
        self.0.requested
    }

    /// Returns whether the selector evaluates to true for the message.
    #[inline]
    pub fn matches(&self, input: &SelectorInput<'_>) -> bool {
        self.truth(input) == Some(true)
    }

    /// Evaluates the selector. `None` is SQL's unknown.
    #[inline]
    fn truth(&self, input: &SelectorInput<'_>) -> Option<bool> {
        Evaluation { input, conversion: self.0.effective }.truth(&self.0.condition)
    }
}

impl PartialEq for Selector {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text() && self.conversion() == other.conversion()
    }
}

impl Eq for Selector {}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Selector").field(&self.text()).field(&self.conversion()).finish()
    }
}
