//! Message selectors: Jakarta Messaging 3.8.1, with the spellings that other brokers add.
//!
//! Text becomes a tree once, in [`parser`]. The tree is evaluated against a [`SelectorInput`], which
//! reads the message on behalf of all the selectors that examine it.

mod candidate;
mod expression;
mod like;
mod operand;
mod parser;
#[cfg(test)]
mod tests;
mod token;

use std::fmt;
use std::sync::Arc;

pub use candidate::SelectorInput;
use expression::{Evaluation, Expression};

use crate::{Condition, Limits, Refusal};

/// Which strings a selector reads as a number or boolean where the expression needs one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    /// Only text whose sender named no type. A typed string follows JMS.
    Untyped,
    /// Any string, as ActiveMQ does for STOMP subscribers.
    AllStrings,
}

/// A compiled selector. Cheap to clone. Two are equal if their text and conversion are.
#[derive(Clone)]
pub struct Selector(Arc<Compiled>);

struct Compiled {
    text: Box<str>,
    /// What the subscriber's protocol asked for.
    requested: Conversion,
    /// The same, unless a prefix of the text overrides it.
    effective: Conversion,
    condition: Expression,
}

impl Selector {
    /// Compiles `text`. Blank text is no selector. Bad syntax is refused with its position.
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
            parser::parse(text, conversion, limits.nesting).map_err(|fault| fault.refusal(text))?;
        let compiled = Compiled { text: text.into(), requested: conversion, effective, condition };
        Ok(Some(Self(Arc::new(compiled))))
    }

    /// The text that it was compiled from.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// The conversion that it was compiled with.
    pub fn conversion(&self) -> Conversion {
        self.0.requested
    }

    /// Whether the expression is true of the message.
    #[inline]
    pub fn matches(&self, candidate: &SelectorInput<'_>) -> bool {
        self.truth(candidate) == Some(true)
    }

    /// `None` is SQL's unknown.
    #[inline]
    fn truth(&self, candidate: &SelectorInput<'_>) -> Option<bool> {
        Evaluation { candidate, conversion: self.0.effective }.truth(&self.0.condition)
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
