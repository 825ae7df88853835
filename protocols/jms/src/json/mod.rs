//! Converts [`Value`]s to and from JSON, for clients whose protocol has no maps or lists.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::borrow::Cow;
use std::collections::HashSet;

use crate::Value;

pub use read::read;
pub use write::write;

/// The two JSON representations of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Ordinary JSON. A value that is read back has the nearest of JSON's own types.
    Plain,
    /// Keeps every type. Null, booleans, strings and lists are JSON's own. Any other value is an
    /// object whose one key is its type:
    ///
    /// | Type | Example |
    /// |---|---|
    /// | integers to 32 bits, floats, timestamp | `{"short":7}`, `{"double":"NaN"}` |
    /// | any other simple type, as its text | `{"long":"7"}`, `{"binary":"AP8="}` |
    /// | map, as pairs | `{"map":[["key",{"int":7}]]}` |
    /// | array, with its element type | `{"array":["int",[{"int":7}]]}` |
    /// | described | `{"described":[{"symbol":"point"},[true]]}` |
    Typed,
}

/// Returns whether [`Form::Plain`] preserves every entry of every map in `value`. It does unless a
/// key is a compound value, or two keys have the same text.
pub fn fits_plain(value: &Value<'_>) -> bool {
    match value {
        Value::List(values) | Value::Array(_, values) => values.iter().all(fits_plain),
        Value::Described(parts) => fits_plain(&parts.0) && fits_plain(&parts.1),
        Value::Map(entries) => {
            entries.iter().all(|(key, value)| is_simple(key) && fits_plain(value))
                && repeated_key(entries, Form::Plain).is_none()
        }
        _ => true,
    }
}

/// Returns `value` as JSON text, which is plain unless that would lose an entry. A list or a map
/// takes this form where only a simple value is allowed, as in a JMS property.
pub fn to_text(value: &Value<'_>) -> String {
    let mut text = Vec::new();
    write(&mut text, value, if fits_plain(value) { Form::Plain } else { Form::Typed });
    String::from_utf8(text).expect("JSON is UTF-8")
}

/// Returns the first key that is indistinguishable from an earlier key when written in `form`.
pub fn repeated_key<'a>(entries: &'a [(Value<'_>, Value<'_>)], form: Form) -> Option<Cow<'a, str>> {
    let mut seen = HashSet::with_capacity(entries.len());
    let mut identities = entries.iter().map(|(key, _)| match (form, key) {
        (Form::Plain, _) | (_, Value::String(_)) => (true, text(key)),
        (Form::Typed, _) => {
            let mut json = Vec::new();
            write(&mut json, key, form);
            (false, String::from_utf8_lossy(&json).into_owned().into())
        }
    });
    identities.find_map(|identity| seen.replace(identity)).map(|(_, key)| key)
}

fn is_simple(value: &Value<'_>) -> bool {
    !matches!(value, Value::List(_) | Value::Map(_) | Value::Array(..) | Value::Described(_))
}

fn text<'a>(value: &'a Value<'_>) -> Cow<'a, str> {
    value.as_str().map_or_else(|| value.to_string().into(), Cow::Borrowed)
}
