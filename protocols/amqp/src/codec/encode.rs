//! Writes values, each in its shortest encoding.

use ferrymq_jms::{Type, Value};

use super::Item;
use super::format_code::{self as code, WIDE};

/// A type that has an AMQP encoding.
pub trait Encode {
    /// Appends the encoding to `out`.
    fn encode(&self, out: &mut Vec<u8>);
}

/// A list or map that is being written, whose size and count are filled in at the end.
pub(crate) struct Compound {
    start: usize,
}

impl Compound {
    /// The size of the format code, size and count in the one-byte encoding.
    const PREFIX: usize = 3;

    #[inline]
    pub(crate) fn list(out: &mut Vec<u8>) -> Self {
        Self::begin(code::LIST_8, out)
    }

    #[inline]
    pub(crate) fn map(out: &mut Vec<u8>) -> Self {
        Self::begin(code::MAP_8, out)
    }

    #[inline]
    fn begin(code: u8, out: &mut Vec<u8>) -> Self {
        let start = out.len();
        out.extend_from_slice(&[code, 0, 0]);
        Self { start }
    }

    /// Fills in the size and the `count` of elements. A map has two elements for each entry.
    #[inline]
    pub(crate) fn end(self, count: usize, out: &mut Vec<u8>) {
        let Self { start } = self;
        let content = out.len() - start - Self::PREFIX;
        if count == 0 && out[start] == code::LIST_8 {
            out.truncate(start);
            out.push(code::LIST_0);
        } else if let (Ok(size), Ok(count)) = (u8::try_from(content + 1), u8::try_from(count)) {
            out[start + 1..start + Self::PREFIX].copy_from_slice(&[size, count]);
        } else {
            out[start] |= WIDE;
            let lengths = [wide(content + 4), wide(count)];
            out.splice(start + 1..start + Self::PREFIX, lengths.as_flattened().iter().copied());
        }
    }
}

/// Writes the start of a binary. The caller must append `size` octets.
#[inline]
pub(crate) fn write_binary_prefix(size: usize, out: &mut Vec<u8>) {
    write_prefix(code::BINARY_8, size, out);
}

/// Writes the start of a string. The caller must append `size` bytes of UTF-8.
#[inline]
pub(crate) fn write_string_prefix(size: usize, out: &mut Vec<u8>) {
    write_prefix(code::STRING_8, size, out);
}

#[inline]
fn write_prefix(narrow: u8, size: usize, out: &mut Vec<u8>) {
    match u8::try_from(size) {
        Ok(size) => out.extend_from_slice(&[narrow, size]),
        Err(_) => write_fixed(narrow | WIDE, wide(size), out),
    }
}

#[inline]
pub(super) fn write_sized(narrow: u8, content: &[u8], out: &mut Vec<u8>) {
    write_prefix(narrow, content.len(), out);
    out.extend_from_slice(content);
}

#[inline]
pub(super) fn write_fixed<const WIDTH: usize>(code: u8, content: [u8; WIDTH], out: &mut Vec<u8>) {
    out.push(code);
    out.extend_from_slice(&content);
}

/// Encodes a size or count in four bytes. The limits keep every message far below 4 GiB.
#[inline]
fn wide(length: usize) -> [u8; 4] {
    (length as u32).to_be_bytes()
}

/// Writes the bytes from which the item was read.
impl Encode for Item<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.code);
        match self.code {
            ..code::BINARY_8 => {}
            sized if sized & WIDE == 0 => out.push(self.body.len() as u8),
            _ => out.extend_from_slice(&wide(self.body.len())),
        }
        out.extend_from_slice(self.body);
    }
}

impl Encode for Value<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Boolean(value) => value.encode(out),
            Self::Uint(n) => n.encode(out),
            Self::Ulong(n) => n.encode(out),
            Self::Int(n @ -128..=127) => write_fixed(code::INT_8, [*n as u8], out),
            Self::Long(n @ -128..=127) => write_fixed(code::LONG_8, [*n as u8], out),
            Self::Binary(octets) => write_sized(code::BINARY_8, octets, out),
            Self::String(text) => write_sized(code::STRING_8, text.as_bytes(), out),
            Self::Symbol(text) => write_sized(code::SYMBOL_8, text.as_bytes(), out),
            Self::List(values) => write_list(values, out),
            Self::Map(entries) => {
                let map = Compound::map(out);
                write_entries(entries, out);
                map.end(2 * entries.len(), out);
            }
            Self::Described(described) => {
                out.push(code::DESCRIBED);
                described.0.encode(out);
                described.1.encode(out);
            }
            Self::Array(_, values) if !is_uniform(values) => write_list(values, out),
            _ => {
                out.push(code::widest(self.kind()));
                write_element(self, out);
            }
        }
    }
}

impl Encode for &Value<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        (**self).encode(out);
    }
}

fn write_list(values: &[Value<'_>], out: &mut Vec<u8>) {
    let list = Compound::list(out);
    values.iter().for_each(|value| value.encode(out));
    list.end(values.len(), out);
}

fn write_entries(entries: &[(Value<'_>, Value<'_>)], out: &mut Vec<u8>) {
    for (key, value) in entries {
        key.encode(out);
        value.encode(out);
    }
}

/// Returns whether `values` can share one array constructor. If not, they are written as a list.
fn is_uniform(values: &[Value<'_>]) -> bool {
    fn same_constructor(a: &Value<'_>, b: &Value<'_>) -> bool {
        match (a, b) {
            (Value::Described(a), Value::Described(b)) => {
                a.0 == b.0 && same_constructor(&a.1, &b.1)
            }
            (_, Value::Array(_, inner)) if !is_uniform(inner) => false,
            _ => a.kind() == b.kind(),
        }
    }
    values.iter().all(|value| same_constructor(&values[0], value))
}

/// Writes a value without its constructor, in the widest encoding of its type.
fn write_element(value: &Value<'_>, out: &mut Vec<u8>) {
    let mut put = |bytes: &[u8]| out.extend_from_slice(bytes);
    match value {
        Value::Null => {}
        Value::Boolean(value) => put(&[u8::from(*value)]),
        Value::Ubyte(n) => put(&[*n]),
        Value::Ushort(n) => put(&n.to_be_bytes()),
        Value::Uint(n) => put(&n.to_be_bytes()),
        Value::Ulong(n) => put(&n.to_be_bytes()),
        Value::Byte(n) => put(&n.to_be_bytes()),
        Value::Short(n) => put(&n.to_be_bytes()),
        Value::Int(n) => put(&n.to_be_bytes()),
        Value::Long(n) | Value::Timestamp(n) => put(&n.to_be_bytes()),
        Value::Float(n) => put(&n.to_be_bytes()),
        Value::Double(n) => put(&n.to_be_bytes()),
        Value::Decimal32(bits) => put(bits),
        Value::Decimal64(bits) => put(bits),
        Value::Decimal128(bits) => put(bits),
        Value::Char(character) => put(&u32::from(*character).to_be_bytes()),
        Value::Uuid(uuid) => put(uuid.as_bytes()),
        Value::Binary(octets) => [&wide(octets.len()), &**octets].into_iter().for_each(put),
        Value::String(text) | Value::Symbol(text) => {
            [&wide(text.len()), text.as_bytes()].into_iter().for_each(put);
        }
        Value::List(values) => write_counted(values.len(), out, |out| {
            values.iter().for_each(|value| value.encode(out));
        }),
        Value::Map(entries) => {
            write_counted(2 * entries.len(), out, |out| write_entries(entries, out));
        }
        Value::Array(kind, values) => write_counted(values.len(), out, |out| {
            write_constructor(*kind, values.first(), out);
            values.iter().for_each(|value| write_element(value, out));
        }),
        Value::Described(described) => write_element(&described.1, out),
    }
}

fn write_constructor(kind: Type, example: Option<&Value<'_>>, out: &mut Vec<u8>) {
    match example {
        Some(Value::Described(described)) => {
            out.push(code::DESCRIBED);
            described.0.encode(out);
            write_constructor(kind, Some(&described.1), out);
        }
        Some(value) => out.push(code::widest(value.kind())),
        None if kind == Type::Described => out.push(code::NULL),
        None => out.push(code::widest(kind)),
    }
}

fn write_counted(count: usize, out: &mut Vec<u8>, content: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice([[0; 4], wide(count)].as_flattened());
    content(out);
    let size = wide(out.len() - start - 4);
    out[start..start + 4].copy_from_slice(&size);
}
