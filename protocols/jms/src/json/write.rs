//! Writes a [`Value`] as JSON.

use serde::ser::{Serialize, SerializeMap, Serializer};

use super::{Form, text};
use crate::Value;

/// Appends `value` to `out` as JSON. Check [`fits_plain`](super::fits_plain) before choosing
/// [`Form::Plain`].
pub fn write(out: &mut Vec<u8>, value: &Value<'_>, form: Form) {
    match form {
        Form::Plain => serde_json::to_writer(out, &Plain(value)),
        Form::Typed => serde_json::to_writer(out, &Typed(value)),
    }
    .expect("writing JSON to a Vec cannot fail, because every map key is a string");
}

struct Plain<'v>(&'v Value<'v>);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Null => json.serialize_unit(),
            Value::Boolean(truth) => json.serialize_bool(*truth),
            Value::Ulong(number) => json.serialize_u64(*number),
            Value::Float(number) if number.is_finite() => json.serialize_f32(*number),
            Value::Double(number) if number.is_finite() => json.serialize_f64(*number),
            Value::String(text) | Value::Symbol(text) => json.serialize_str(text),
            Value::List(values) | Value::Array(_, values) => {
                json.collect_seq(values.iter().map(Plain))
            }
            Value::Map(entries) => {
                json.collect_map(entries.iter().map(|(key, value)| (text(key), Plain(value))))
            }
            Value::Described(parts) => {
                json.collect_map([("descriptor", Plain(&parts.0)), ("value", Plain(&parts.1))])
            }
            other => match other.as_i64() {
                Some(number) => json.serialize_i64(number),
                None => json.collect_str(other),
            },
        }
    }
}

struct Typed<'v>(&'v Value<'v>);

impl Serialize for Typed<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let name = self.0.kind().name();
        match self.0 {
            Value::Null | Value::Boolean(_) | Value::String(_) => Plain(self.0).serialize(json),
            Value::List(values) => Elements(values).serialize(json),
            // 64-bit integers are written as strings, because JavaScript would round them as
            // numbers.
            Value::Long(_) | Value::Ulong(_) => tagged(json, name, format_args!("{}", self.0)),
            Value::Map(entries) => tagged(json, name, Pairs(entries)),
            Value::Array(kind, values) => tagged(json, name, (kind.name(), Elements(values))),
            Value::Described(parts) => tagged(json, name, (Typed(&parts.0), Typed(&parts.1))),
            simple => tagged(json, name, Plain(simple)),
        }
    }
}

fn tagged<S: Serializer>(json: S, name: &str, content: impl Serialize) -> Result<S::Ok, S::Error> {
    let mut object = json.serialize_map(Some(1))?;
    object.serialize_entry(name, &content)?;
    object.end()
}

struct Elements<'v>(&'v [Value<'v>]);

impl Serialize for Elements<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        json.collect_seq(self.0.iter().map(Typed))
    }
}

struct Pairs<'v>(&'v [(Value<'v>, Value<'v>)]);

impl Serialize for Pairs<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        json.collect_seq(self.0.iter().map(|(key, value)| (Typed(key), Typed(value))))
    }
}
