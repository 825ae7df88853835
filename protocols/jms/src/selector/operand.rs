//! The values that a selector computes with, and its comparison and arithmetic operators.

use std::cmp::Ordering;

use super::Conversion;
use crate::Value;

/// A value during evaluation.
#[derive(Clone, Copy)]
pub(super) enum Operand<'a> {
    /// A missing value, or SQL's unknown.
    Null,
    Boolean(bool),
    Integer(i64),
    Double(f64),
    String(&'a str),
    /// A string whose sender declared no type.
    Untyped(&'a str),
    /// A value of a type that selectors do not have, such as binary.
    Other,
}

#[derive(Clone, Copy)]
pub(super) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl<'a> Operand<'a> {
    #[inline]
    pub(super) fn of(value: &'a Value<'_>, typed: bool) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Boolean(value) => Self::Boolean(*value),
            Value::Float(n) => Self::Double((*n).into()),
            Value::Double(n) => Self::Double(*n),
            Value::Ulong(n) => i64::try_from(*n).map_or(Self::Double(*n as f64), Self::Integer),
            Value::String(text) | Value::Symbol(text) if typed => Self::String(text),
            Value::String(text) | Value::Symbol(text) => Self::Untyped(text),
            other => other.as_i64().map_or(Self::Other, Self::Integer),
        }
    }

    /// Returns `None` in place of null.
    pub(super) fn non_null(self) -> Option<Self> {
        (!matches!(self, Self::Null)).then_some(self)
    }

    /// Applies `test` to a string. The result is unknown for null, and false for any other type.
    #[inline]
    pub(super) fn test_text(self, test: impl FnOnce(&str) -> bool) -> Option<bool> {
        match self {
            Self::Null => None,
            Self::String(text) | Self::Untyped(text) => Some(test(text)),
            _ => Some(false),
        }
    }

    /// Converts a string to a number, if `conversion` allows it.
    #[inline]
    pub(super) fn for_number(self, conversion: Conversion) -> Self {
        self.convert(conversion, |text| {
            text.parse().map(Self::Integer).ok().or_else(|| parse_double(text).map(Self::Double))
        })
    }

    /// Converts a string to a boolean, if `conversion` allows it.
    pub(super) fn for_boolean(self, conversion: Conversion) -> Self {
        self.convert(conversion, |text| {
            [("true", true), ("false", false)]
                .into_iter()
                .find(|(word, _)| text.eq_ignore_ascii_case(word))
                .map(|(_, value)| Self::Boolean(value))
        })
    }

    /// Converts a string with `parse`. An untyped string that does not parse becomes unknown, so
    /// that `NOT` cannot turn it into a match. A typed string that does not parse stays a string,
    /// as in ActiveMQ.
    #[inline]
    fn convert(self, conversion: Conversion, parse: impl FnOnce(&str) -> Option<Self>) -> Self {
        let (text, unparsed) = match self {
            Self::Untyped(text) => (text, Self::Null),
            Self::String(text) if conversion == Conversion::AllStrings => (text, self),
            _ => return self,
        };
        parse(text.trim_ascii()).unwrap_or(unparsed)
    }

    /// Promotes a number to a double, as Java does. Returns `None` for other types.
    pub(super) fn promoted(self) -> Option<f64> {
        match self {
            Self::Integer(n) => Some(n as f64),
            Self::Double(n) => Some(n),
            _ => None,
        }
    }
}

/// Parses a double. Rust accepts `inf` and `nan` in any case, but only Java's spellings, `Infinity`
/// and `NaN`, count as numbers here.
fn parse_double(text: &str) -> Option<f64> {
    let unsigned = text.trim_start_matches(['+', '-']);
    let numeric =
        !unsigned.starts_with(char::is_alphabetic) || matches!(unsigned, "Infinity" | "NaN");
    text.parse().ok().filter(|_| numeric)
}

impl Comparison {
    /// Returns whether this is `<`, `<=`, `>` or `>=`, which apply only to numbers.
    pub(super) fn is_ordering(self) -> bool {
        !matches!(self, Self::Equal | Self::NotEqual)
    }

    /// Compares two operands. The result is unknown if either is null, and false if their types are
    /// not comparable.
    #[inline]
    pub(super) fn apply(
        self,
        left: Operand<'_>,
        right: Operand<'_>,
        conversion: Conversion,
    ) -> Option<bool> {
        use Operand::{Boolean, Integer, Null, String, Untyped};
        let equality = |equal: bool| Some(equal == matches!(self, Self::Equal));
        let (left, right) = match (left, right) {
            (Integer(left), Integer(right)) => return Some(self.holds(Some(left.cmp(&right)))),
            (String(left) | Untyped(left), String(right) | Untyped(right))
                if !self.is_ordering() =>
            {
                return equality(left == right);
            }
            (Boolean(_), _) | (_, Boolean(_)) => {
                (left.for_boolean(conversion), right.for_boolean(conversion))
            }
            _ => (left.for_number(conversion), right.for_number(conversion)),
        };
        match (left, right) {
            (Null, _) | (_, Null) => None,
            (Boolean(left), Boolean(right)) if !self.is_ordering() => equality(left == right),
            (Integer(left), Integer(right)) => Some(self.holds(Some(left.cmp(&right)))),
            _ => {
                let numbers = left.promoted().zip(right.promoted());
                Some(numbers.is_some_and(|(left, right)| self.holds(left.partial_cmp(&right))))
            }
        }
    }

    /// Returns whether the comparison holds for `order`, which is `None` if either side is NaN.
    #[inline]
    fn holds(self, order: Option<Ordering>) -> bool {
        match self {
            Self::Equal => order.is_some_and(Ordering::is_eq),
            Self::NotEqual => order.is_none_or(Ordering::is_ne),
            Self::Less => order.is_some_and(Ordering::is_lt),
            Self::LessOrEqual => order.is_some_and(Ordering::is_le),
            Self::Greater => order.is_some_and(Ordering::is_gt),
            Self::GreaterOrEqual => order.is_some_and(Ordering::is_ge),
        }
    }
}

impl Arithmetic {
    /// Applies the operator. The result is null if either side is not a number, and after an
    /// integer overflow or an integer division by zero.
    pub(super) fn apply(self, left: Operand<'_>, right: Operand<'_>) -> Operand<'static> {
        let result = match (left, right) {
            (Operand::Integer(left), Operand::Integer(right)) => {
                self.on_integers(left, right).map(Operand::Integer)
            }
            _ => {
                let numbers = left.promoted().zip(right.promoted());
                numbers.map(|(left, right)| Operand::Double(self.on_doubles(left, right)))
            }
        };
        result.unwrap_or(Operand::Null)
    }

    fn on_integers(self, left: i64, right: i64) -> Option<i64> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
            Self::Remainder => (right != 0).then(|| left.wrapping_rem(right)),
        }
    }

    fn on_doubles(self, left: f64, right: f64) -> f64 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Remainder => left % right,
        }
    }
}
