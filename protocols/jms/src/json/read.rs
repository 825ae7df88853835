//! Parses JSON into a [`Value`], within the broker's limits.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::{Form, repeated_key};
use crate::{Condition, Limits, Refusal, Type, Value};

/// Parses JSON, and stops as soon as it exceeds `limits.nesting` or `limits.elements`.
///
/// A whole number becomes the first of int, long and ulong that can hold it. Any other number
/// becomes a double. JSON that cannot be read without loss is refused: a repeated key, or a whole
/// number that needs more than 64 bits.
pub fn read<'a>(json: &'a [u8], form: Form, limits: &Limits) -> Result<Value<'a>, Refusal> {
    let state = ParseState {
        form,
        limits,
        elements: Cell::new(0),
        over_limit: Cell::new(false),
        saw_huge_double: Cell::new(false),
    };
    let mut parser = serde_json::Deserializer::from_slice(json);
    // `limits.nesting` applies instead. It counts values, and one value may take three levels of
    // typed JSON.
    parser.disable_recursion_limit();
    let parsed = ValueReader { state: &state, depth: 0 }.deserialize(&mut parser);
    let value = parsed.and_then(|value| parser.end().map(|()| value)).map_err(|error| {
        let condition =
            if state.over_limit.get() { Condition::LimitExceeded } else { Condition::Invalid };
        condition.because(format!("bad JSON: {error}"))
    })?;
    if state.saw_huge_double.get() && has_huge_integer(json) {
        let reason = "bad JSON: a whole number needs more than 64 bits; send it as a string";
        return Err(Condition::Invalid.because(reason));
    }
    Ok(value)
}

/// Returns whether the JSON has a whole number that needs more than 64 bits. serde_json rounds such
/// a number to a double, so only the text shows the difference.
fn has_huge_integer(json: &[u8]) -> bool {
    let (mut quoted, mut escaped) = (false, false);
    let mut tokens = json.split(|&byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        quoted || !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E')
    });
    tokens.any(|token| {
        let text = str::from_utf8(token).unwrap_or_default();
        let digits = text.strip_prefix('-').unwrap_or(text);
        !digits.is_empty()
            && digits.bytes().all(|byte| byte.is_ascii_digit())
            && text.parse::<i64>().is_err()
            && text.parse::<u64>().is_err()
    })
}

/// The settings and counters that are shared while one JSON text is parsed.
struct ParseState<'r> {
    form: Form,
    limits: &'r Limits,
    elements: Cell<usize>,
    over_limit: Cell<bool>,
    saw_huge_double: Cell<bool>,
}

/// Reads one value that is nested inside `depth` other values.
#[derive(Clone, Copy)]
struct ValueReader<'r> {
    state: &'r ParseState<'r>,
    depth: usize,
}

impl ValueReader<'_> {
    fn exceeded<E: Error>(self, limit: usize, name: &str) -> E {
        self.state.over_limit.set(true);
        E::custom(format_args!("it passes the limit of {limit} ({name})"))
    }

    /// Returns the reader for the elements of a compound value, or an error if they would be nested
    /// too deeply.
    fn nested<E: Error>(self) -> Result<Self, E> {
        match self.state.limits.nesting {
            limit if self.depth >= limit => Err(self.exceeded(limit, "nesting")),
            _ => Ok(Self { depth: self.depth + 1, ..self }),
        }
    }

    fn map<'de, E: Error>(self, entries: Vec<(Value<'de>, Value<'de>)>) -> Result<Value<'de>, E> {
        if let Some(key) = repeated_key(&entries, self.state.form) {
            return Err(E::custom(format_args!("the key {key:?} is repeated")));
        }
        Ok(Value::Map(entries))
    }

    /// Reads the value of a typed object, whose key has named the type `kind`.
    fn content<'de, A: MapAccess<'de>>(
        self,
        kind: Type,
        object: &mut A,
    ) -> Result<Value<'de>, A::Error> {
        match kind {
            Type::List => object.next_value_seed(Many(self.nested()?)).map(Value::List),
            Type::Map => {
                let nested = self.nested()?;
                self.map(object.next_value_seed(Many(Pair(nested, nested)))?)
            }
            Type::Described => {
                let nested = self.nested()?;
                Ok(Value::Described(Box::new(object.next_value_seed(Pair(nested, nested))?)))
            }
            Type::Array => {
                let (name, values) = object.next_value_seed(Pair(Text, Many(self.nested()?)))?;
                let kind = type_named(&name)?;
                if values
                    .iter()
                    .all(|value| value.kind() == kind && share_constructor(value, &values[0]))
                {
                    return Ok(Value::Array(kind, values));
                }
                Err(Error::custom(format_args!("an array of {name} holds another type")))
            }
            simple => Value::from_text(simple, object.next_value_seed(Text)?)
                .ok_or_else(|| Error::custom(format_args!("that is no {}", simple.name()))),
        }
    }
}

/// Returns whether two values can be in the same AMQP array, whose elements share one constructor.
fn share_constructor(one: &Value<'_>, other: &Value<'_>) -> bool {
    match (one, other) {
        (Value::Described(one), Value::Described(other)) => {
            one.0 == other.0 && share_constructor(&one.1, &other.1)
        }
        _ => one.kind() == other.kind(),
    }
}

fn type_named<E: Error>(name: &str) -> Result<Type, E> {
    Type::named(name).ok_or_else(|| E::custom(format_args!("{name:?} is not the name of a type")))
}

impl<'de> DeserializeSeed<'de> for ValueReader<'_> {
    type Value = Value<'de>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value<'de>, D::Error> {
        let ParseState { elements, limits, .. } = self.state;
        // The outermost value does not count as an element.
        if elements.replace(elements.get() + 1) > limits.elements {
            return Err(self.exceeded(limits.elements, "elements"));
        }
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueReader<'_> {
    type Value = Value<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Value<'de>, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value<'de>, E> {
        Ok(Value::Boolean(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value<'de>, E> {
        Ok(number.try_into().map_or(Value::Long(number), Value::Int))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Value<'de>, E> {
        number.try_into().map_or(Ok(Value::Ulong(number)), |number| self.visit_i64(number))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value<'de>, E> {
        if number.abs() >= i64::MAX as f64 {
            self.state.saw_huge_double.set(true);
        }
        Ok(Value::Double(number))
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Value<'de>, E> {
        Ok(Value::String(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value<'de>, E> {
        Ok(Value::String(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, array: A) -> Result<Value<'de>, A::Error> {
        Many(self.nested()?).visit_seq(array).map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Value<'de>, A::Error> {
        if self.state.form == Form::Plain {
            let nested = self.nested()?;
            let entries = std::iter::from_fn(|| object.next_entry_seed(nested, nested).transpose());
            return self.map(entries.collect::<Result<_, _>>()?);
        }
        let not_one_key = || Error::custom("a typed object has one key, which names its type");
        let name = object.next_key_seed(Text)?.ok_or_else(not_one_key)?;
        let value = self.content(type_named(&name)?, &mut object)?;
        object.next_key_seed(Text)?.map_or(Ok(value), |_| Err(not_one_key()))
    }
}

/// Implements `DeserializeSeed` for a visitor by passing it to the given deserializer method.
macro_rules! seed {
    ($method:ident: $visitor:ty $(where $($parameter:ident: $($bound:path)|+),+)?) => {
        impl<'de $($(, $parameter: $($bound +)+)+)?> DeserializeSeed<'de> for $visitor {
            type Value = <Self as Visitor<'de>>::Value;

            fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
                json.$method(self)
            }
        }
    };
}

seed!(deserialize_any: Text);
seed!(deserialize_seq: Many<S> where S: DeserializeSeed<'de> | Copy);
seed!(deserialize_seq: Pair<S, T> where S: DeserializeSeed<'de>, T: DeserializeSeed<'de>);

/// Reads a string, number, boolean or null as the text form of a simple value.
#[derive(Clone, Copy)]
struct Text;

impl<'de> Visitor<'de> for Text {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok("".into())
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Self::Value, E> {
        Ok(flag.to_string().into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    /// Keeps the decimal point or exponent, so that a number which may have been rounded is never
    /// accepted as an integer.
    fn visit_f64<E>(self, number: f64) -> Result<Self::Value, E> {
        Ok(format!("{number:?}").into())
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(text.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }
}

/// Reads a JSON array of any length.
#[derive(Clone, Copy)]
struct Many<S>(S);

impl<'de, S: DeserializeSeed<'de> + Copy> Visitor<'de> for Many<S> {
    type Value = Vec<S::Value>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| array.next_element_seed(self.0).transpose()).collect()
    }
}

/// Reads a JSON array of exactly two elements.
#[derive(Clone, Copy)]
struct Pair<S, T>(S, T);

impl<'de, S: DeserializeSeed<'de>, T: DeserializeSeed<'de>> Visitor<'de> for Pair<S, T> {
    type Value = (S::Value, T::Value);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of two")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let short = |length| Error::invalid_length(length, &"an array of two");
        let first = array.next_element_seed(self.0)?.ok_or_else(|| short(0))?;
        Ok((first, array.next_element_seed(self.1)?.ok_or_else(|| short(1))?))
    }
}
