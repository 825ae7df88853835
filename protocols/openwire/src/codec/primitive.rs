//! Primitive maps, which hold a message's properties, the body of a `MapMessage` and the options in
//! `WireFormatInfo`. Each value has a tag for its type. The body of a `StreamMessage` is a sequence
//! of such values.

use std::borrow::Cow;

use ferrymq_jms::{Limits, Value};

use super::field::sized_bytes;
use super::{Decode, DecodeError, Encode, Parsed, text};

const NULL: u8 = 0;
const BOOLEAN: u8 = 1;
const BYTE: u8 = 2;
const CHAR: u8 = 3;
const SHORT: u8 = 4;
const INT: u8 = 5;
const LONG: u8 = 6;
const DOUBLE: u8 = 7;
const FLOAT: u8 = 8;
const STRING: u8 = 9;
const BYTES: u8 = 10;
const MAP: u8 = 11;
const LIST: u8 = 12;
const BIG_STRING: u8 = 13;

/// Which strings of a map a client decodes as standard UTF-8, although it writes them all as
/// modified UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextForm {
    /// None of them.
    Modified,
}

/// Decodes a whole map. Its keys are strings.
pub fn read_map<'a>(
    bytes: &'a [u8],
    limits: &Limits,
) -> Result<Vec<(Value<'a>, Value<'a>)>, DecodeError> {
    Ok(map(bytes, limits, limits.nesting)?.1)
}

fn map<'a>(
    input: &'a [u8],
    limits: &Limits,
    depth: usize,
) -> Parsed<'a, Vec<(Value<'a>, Value<'a>)>> {
    let ((mut input, count), mut entries) = (i32::decode(input)?, Vec::new());
    for _ in 0..count {
        let (rest, name) = text::short(input)?;
        let (rest, value) = value(rest, limits, depth)?;
        entries.push((Value::String(text::decode(name)), value));
        input = rest;
    }
    Ok((input, entries))
}

fn value<'a>(input: &'a [u8], limits: &Limits, depth: usize) -> Parsed<'a, Value<'a>> {
    fn simple<'a, T: Decode<'a> + Into<Value<'a>>>(input: &'a [u8]) -> Parsed<'a, Value<'a>> {
        T::decode(input).map(|(rest, value)| (rest, value.into()))
    }
    let string = |(rest, bytes)| (rest, Value::String(text::decode(bytes)));
    let (input, tag) = u8::decode(input)?;
    match tag {
        NULL => Ok((input, Value::Null)),
        BOOLEAN => simple::<bool>(input),
        BYTE => simple::<i8>(input),
        SHORT => simple::<i16>(input),
        INT => simple::<i32>(input),
        LONG => simple::<i64>(input),
        DOUBLE => simple::<f64>(input),
        FLOAT => simple::<f32>(input),
        CHAR => u16::decode(input).map(|(rest, unit)| {
            (rest, Value::Char(char::from_u32(unit.into()).unwrap_or(char::REPLACEMENT_CHARACTER)))
        }),
        STRING => text::short(input).map(string),
        BIG_STRING => sized_bytes(input).map(string),
        BYTES => sized_bytes(input).map(|(rest, bytes)| (rest, bytes.into())),
        MAP | LIST if depth == 0 => DecodeError::Nesting(limits.nesting).fail(),
        MAP => map(input, limits, depth - 1).map(|(rest, entries)| (rest, Value::Map(entries))),
        LIST => {
            let ((mut input, count), mut elements) = (i32::decode(input)?, Vec::new());
            for _ in 0..count {
                let (rest, element) = value(input, limits, depth - 1)?;
                elements.push(element);
                input = rest;
            }
            Ok((input, Value::List(elements)))
        }
        other => DecodeError::UnexpectedType(other).fail(),
    }
}

/// Appends a map.
pub fn write_map(out: &mut Vec<u8>, entries: &[(Value<'_>, Value<'_>)], _: TextForm) {
    (entries.len() as u32).encode(out);
    for (key, value) in entries {
        text::write_short(out, &text::encode(&key.to_string()));
        match value {
            Value::Boolean(value) => (BOOLEAN, value).encode(out),
            Value::Int(value) => (INT, value).encode(out),
            Value::Long(value) => (LONG, value).encode(out),
            other => {
                STRING.encode(out);
                text::write_short(out, &text::encode(&Cow::from(other.to_string())));
            }
        }
    }
}
