//! Primitive maps, which hold a message's properties, the body of a `MapMessage` and the options in
//! `WireFormatInfo`. Each value has a tag for its type. The body of a `StreamMessage` is a sequence
//! of such values.

use std::borrow::Cow;

use ferrymq_jms::{Limits, Value, json};
use foldhash::HashSet;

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

/// The entries of a map, whose keys are strings.
pub type Entries<'a> = Vec<(Value<'a>, Value<'a>)>;

/// The form of UTF-8 in which a client decodes the strings of a map. It always writes the modified
/// form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextForm {
    /// Java's modified UTF-8.
    Modified,
    /// Standard UTF-8, except for a long string in a nested map or list.
    Standard,
}

/// A value without the values that are nested in it.
enum Token<'a> {
    Simple(Value<'a>),
    Text(&'a [u8]),
    /// The number of entries that follow. A negative number stands for null.
    Map(i32),
    List(i32),
}

#[inline]
fn token(input: &[u8]) -> Parsed<'_, Token<'_>> {
    fn simple<'a, T: Decode<'a> + Into<Value<'a>>>(input: &'a [u8]) -> Parsed<'a, Token<'a>> {
        T::decode(input).map(|(rest, value)| (rest, Token::Simple(value.into())))
    }
    use nom::Parser;
    let character = |unit: u16| char::from_u32(unit.into()).unwrap_or(char::REPLACEMENT_CHARACTER);
    let (input, tag) = u8::decode(input)?;
    match tag {
        NULL => Ok((input, Token::Simple(Value::Null))),
        BOOLEAN => simple::<bool>(input),
        BYTE => simple::<i8>(input),
        SHORT => simple::<i16>(input),
        INT => simple::<i32>(input),
        LONG => simple::<i64>(input),
        DOUBLE => simple::<f64>(input),
        FLOAT => simple::<f32>(input),
        CHAR => u16::decode.map(|unit| Token::Simple(Value::Char(character(unit)))).parse(input),
        BYTES => sized_bytes.map(|bytes| Token::Simple(bytes.into())).parse(input),
        STRING => text::short.map(Token::Text).parse(input),
        BIG_STRING => sized_bytes.map(Token::Text).parse(input),
        MAP => i32::decode.map(Token::Map).parse(input),
        LIST => i32::decode.map(Token::List).parse(input),
        other => DecodeError::UnexpectedType(other).fail(),
    }
}

/// Reads values one after another, within the limits on their nesting and their number.
#[derive(Clone)]
pub struct Reader<'a> {
    input: &'a [u8],
    max_nesting: usize,
    max_elements: usize,
    elements: usize,
    /// Whether a string so far is written differently in the two forms of UTF-8.
    pub has_divergent_text: bool,
}

impl<'a> Reader<'a> {
    /// Starts reading at the start of `input`.
    #[inline]
    pub fn new(input: &'a [u8], limits: &Limits) -> Self {
        let (max_nesting, max_elements) = (limits.nesting, limits.elements);
        Self { input, max_nesting, max_elements, elements: 0, has_divergent_text: false }
    }

    /// Returns whether all input has been read.
    pub fn is_at_end(&self) -> bool {
        self.input.is_empty()
    }

    /// Reads the number of entries with which a map begins. An empty input is an empty map.
    #[inline]
    pub fn map_size(&mut self) -> Result<usize, DecodeError> {
        if self.is_at_end() { Ok(0) } else { Ok(self.read(i32::decode)?.max(0) as usize) }
    }

    /// Reads the name of a map's next entry, without decoding it.
    #[inline]
    pub fn name(&mut self) -> Result<&'a [u8], DecodeError> {
        let name = self.read(text::short)?;
        self.has_divergent_text |= text::is_divergent(name);
        Ok(name)
    }

    /// Reads and decodes one value.
    #[inline]
    pub fn value(&mut self) -> Result<Value<'a>, DecodeError> {
        self.nested::<true>(0)
    }

    /// Checks one value without allocating anything.
    #[inline]
    pub fn skip(&mut self) -> Result<(), DecodeError> {
        self.nested::<false>(0).map(drop)
    }

    /// Reads a value at this depth. Unless `KEEP` is set, the result lacks strings and elements.
    fn nested<const KEEP: bool>(&mut self, depth: usize) -> Result<Value<'a>, DecodeError> {
        self.elements += 1;
        if self.elements > self.max_elements {
            return Err(DecodeError::Elements(self.max_elements));
        }
        Ok(match self.read(token)? {
            Token::Simple(value) => value,
            Token::Text(bytes) if KEEP => Value::String(text::decode(bytes)),
            Token::Text(bytes) => {
                self.has_divergent_text |= text::is_divergent(bytes);
                Value::Null
            }
            Token::Map(..0) => Value::Null,
            _ if depth + 1 >= self.max_nesting => {
                return Err(DecodeError::Nesting(self.max_nesting));
            }
            Token::Map(size) => Value::Map(self.entries::<KEEP>(size as usize, depth + 1)?),
            Token::List(size) => {
                let mut elements = Vec::new();
                for _ in 0..size {
                    let element = self.nested::<KEEP>(depth + 1)?;
                    elements.extend(KEEP.then_some(element));
                }
                Value::List(elements)
            }
        })
    }

    fn entries<const KEEP: bool>(
        &mut self,
        size: usize,
        depth: usize,
    ) -> Result<Entries<'a>, DecodeError> {
        let mut entries = Vec::new();
        for _ in 0..size {
            let (name, value) = (self.name()?, self.nested::<KEEP>(depth)?);
            entries.extend(KEEP.then(|| (Value::String(text::decode(name)), value)));
        }
        if KEEP && json::repeated_key(&entries, json::Form::Plain).is_some() {
            keep_last_of_each_key(&mut entries);
        }
        Ok(entries)
    }

    #[inline]
    fn read<T>(&mut self, parser: fn(&'a [u8]) -> Parsed<'a, T>) -> Result<T, DecodeError> {
        let (rest, value) = parser(self.input)?;
        self.input = rest;
        Ok(value)
    }
}

/// Drops each entry whose key occurs again, as the Java client does when it reads a map. The other
/// protocols do not allow a repeated key.
#[cold]
fn keep_last_of_each_key(entries: &mut Entries<'_>) {
    let mut seen = HashSet::default();
    entries.reverse();
    entries.retain(|(key, _)| seen.insert(key.as_str().map(String::from)));
    entries.reverse();
}

/// Decodes a map.
pub fn read_map<'a>(bytes: &'a [u8], limits: &Limits) -> Result<Entries<'a>, DecodeError> {
    let mut reader = Reader::new(bytes, limits);
    let size = reader.map_size()?;
    reader.entries::<true>(size, 0)
}

/// Checks a map, and returns whether it has a string that differs between the two forms of UTF-8.
pub fn check_map(bytes: &[u8], limits: &Limits) -> Result<bool, DecodeError> {
    let mut reader = Reader::new(bytes, limits);
    let size = reader.map_size()?;
    reader.entries::<false>(size, 0).map(|_| reader.has_divergent_text)
}

/// Decodes the values of a stream.
pub fn read_stream<'a>(bytes: &'a [u8], limits: &Limits) -> Result<Vec<Value<'a>>, DecodeError> {
    let mut reader = Reader::new(bytes, limits);
    std::iter::from_fn(|| (!reader.is_at_end()).then(|| reader.value())).collect()
}

/// Checks the values of a stream.
pub fn check_stream(bytes: &[u8], limits: &Limits) -> Result<(), DecodeError> {
    let mut reader = Reader::new(bytes, limits);
    std::iter::from_fn(|| (!reader.is_at_end()).then(|| reader.skip())).collect()
}

/// Appends a map, one entry after another.
pub struct MapWriter<'a> {
    out: &'a mut Vec<u8>,
    form: TextForm,
    start: usize,
    size: u32,
}

impl<'a> MapWriter<'a> {
    /// Begins a map for a client that decodes strings in `form`.
    pub fn new(out: &'a mut Vec<u8>, form: TextForm) -> Self {
        let start = out.len();
        0_u32.encode(out);
        Self { out, form, start, size: 0 }
    }

    /// Appends an entry.
    pub fn entry(&mut self, name: &str, value: &Value<'_>) {
        text::write_short(self.out, &self.form.encode(name));
        write_value(self.out, value, self.form, false);
        self.size += 1;
        self.out[self.start..][..size_of::<u32>()].copy_from_slice(&self.size.to_be_bytes());
    }
}

/// Appends a map. A key that is not a string is written as text.
pub fn write_map(out: &mut Vec<u8>, entries: &[(Value<'_>, Value<'_>)], form: TextForm) {
    let mut map = MapWriter::new(out, form);
    entries.iter().for_each(|(key, value)| map.entry(&as_text(key), value));
}

/// Appends the values of a stream. A client cannot read a map or a list there, so those become JSON.
pub fn write_stream(out: &mut Vec<u8>, values: &[Value<'_>]) {
    for value in values {
        match value {
            Value::List(_) | Value::Map(_) | Value::Array(..) => {
                write_string(out, &as_text(value), TextForm::Modified, false);
            }
            simple => write_value(out, simple, TextForm::Modified, false),
        }
    }
}

/// Appends a value as the nearest Java type that loses nothing, which may be a string.
fn write_value(out: &mut Vec<u8>, value: &Value<'_>, form: TextForm, is_nested: bool) {
    match *value {
        Value::Null => NULL.encode(out),
        Value::Boolean(value) => (BOOLEAN, value).encode(out),
        Value::Byte(value) => (BYTE, value).encode(out),
        Value::Short(value) => (SHORT, value).encode(out),
        Value::Ubyte(value) => (SHORT, i16::from(value)).encode(out),
        Value::Int(value) => (INT, value).encode(out),
        Value::Ushort(value) => (INT, i32::from(value)).encode(out),
        Value::Float(value) => (FLOAT, value).encode(out),
        Value::Double(value) => (DOUBLE, value).encode(out),
        Value::Char(value) if value.len_utf16() == 1 => (CHAR, value as u16).encode(out),
        Value::Binary(ref bytes) => {
            (BYTES, bytes.len() as u32).encode(out);
            out.extend_from_slice(bytes);
        }
        Value::List(ref values) | Value::Array(_, ref values) => {
            (LIST, values.len() as u32).encode(out);
            values.iter().for_each(|value| write_value(out, value, form, true));
        }
        Value::Map(ref entries) if json::repeated_key(entries, json::Form::Plain).is_none() => {
            (MAP, entries.len() as u32).encode(out);
            for (key, value) in entries {
                text::write_short(out, &form.encode(&as_text(key)));
                write_value(out, value, form, true);
            }
        }
        _ => match value.as_i64() {
            Some(number) => (LONG, number).encode(out),
            None => write_string(out, &as_text(value), form, is_nested),
        },
    }
}

fn write_string(out: &mut Vec<u8>, string: &str, form: TextForm, is_nested: bool) {
    let bytes = form.encode(string);
    // Some clients read a short length as a signed number.
    if let Ok(length) = i16::try_from(bytes.len()) {
        (STRING, length).encode(out);
        return out.extend_from_slice(&bytes);
    }
    let bytes = if is_nested { text::encode(string) } else { bytes };
    (BIG_STRING, bytes.len() as u32).encode(out);
    out.extend_from_slice(&bytes);
}

/// Returns the text of a simple value, or a compound value as JSON.
pub(crate) fn as_text<'a>(value: &'a Value<'_>) -> Cow<'a, str> {
    match value {
        Value::String(text) | Value::Symbol(text) => Cow::Borrowed(text),
        Value::List(_) | Value::Map(_) | Value::Array(..) | Value::Described(_) => {
            json::to_text(value).into()
        }
        simple => simple.to_string().into(),
    }
}

impl TextForm {
    fn encode(self, string: &str) -> Cow<'_, [u8]> {
        match self {
            Self::Modified => text::encode(string),
            Self::Standard => string.as_bytes().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_value_of_a_repeated_key_counts() {
        let entries = [("a", 1), ("b", 2), ("a", 3)].map(|(key, n)| (key.into(), Value::Int(n)));
        let mut encoded = Vec::new();
        write_map(&mut encoded, &entries, TextForm::Modified);
        assert_eq!(read_map(&encoded, &Limits::default()).unwrap(), entries[1..]);
    }
}
