//! Encodes and decodes the types that occur as fields of composites.

use std::ops::Deref;

use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{Id, Timestamp, Type, Value};

use super::encode::{write_fixed, write_sized};
use super::format_code as code;
use super::{Compound, DecodeError, Encode, Item, Validator};

/// A type that can be read from one encoded value.
pub trait Decode<'a>: Sized {
    /// Decodes the item, or returns why it is not a value of this type.
    fn decode(item: Item<'a>) -> Result<Self, DecodeError>;
}

/// Implements `Decode` and `Encode` for a type, from one expression for each.
macro_rules! codec {
    ($($kind:ty: |$item:ident| $decode:expr, |$this:ident, $out:ident| $encode:expr;)*) => {$(
        impl<'a> Decode<'a> for $kind {
            #[inline]
            fn decode($item: Item<'a>) -> Result<Self, DecodeError> {
                $decode
            }
        }

        impl<'a> Encode for $kind {
            #[inline]
            fn encode(&self, $out: &mut Vec<u8>) {
                let $this = self;
                $encode
            }
        }
    )*};
}
pub(super) use codec;

impl Item<'_> {
    #[inline]
    fn of(self, kind: Type) -> Result<Self, DecodeError> {
        if code::type_of(self.code) == Some(kind) { Ok(self) } else { Err(DecodeError::Mismatch) }
    }
}

codec! {
    bool: |item| match (item.code, item.body) {
        (code::TRUE, _) | (code::BOOLEAN, [1]) => Ok(true),
        (code::FALSE, _) | (code::BOOLEAN, [0]) => Ok(false),
        (code::BOOLEAN, _) => Err(DecodeError::Invalid("a boolean is neither 0 nor 1")),
        _ => Err(DecodeError::Mismatch),
    }, |value, out| out.push(if *value { code::TRUE } else { code::FALSE });

    u8: |item| item.of(Type::Ubyte)?.fixed().map(u8::from_be_bytes),
        |n, out| write_fixed(code::UBYTE, [*n], out);

    u16: |item| item.of(Type::Ushort)?.fixed().map(u16::from_be_bytes),
        |n, out| write_fixed(code::USHORT, n.to_be_bytes(), out);

    u32: |item| match (item.code, item.body) {
        (code::UINT_0, _) => Ok(0),
        (code::UINT_8, &[n]) => Ok(n.into()),
        (code::UINT, _) => item.fixed().map(u32::from_be_bytes),
        _ => Err(DecodeError::Mismatch),
    }, |n, out| match *n {
        0 => out.push(code::UINT_0),
        1..=255 => out.extend_from_slice(&[code::UINT_8, *n as u8]),
        _ => write_fixed(code::UINT, n.to_be_bytes(), out),
    };

    u64: |item| match (item.code, item.body) {
        (code::ULONG_0, _) => Ok(0),
        (code::ULONG_8, &[n]) => Ok(n.into()),
        (code::ULONG, _) => item.fixed().map(u64::from_be_bytes),
        _ => Err(DecodeError::Mismatch),
    }, |n, out| match *n {
        0 => out.push(code::ULONG_0),
        1..=255 => out.extend_from_slice(&[code::ULONG_8, *n as u8]),
        _ => write_fixed(code::ULONG, n.to_be_bytes(), out),
    };

    &'a [u8]: |item| item.of(Type::Binary)?.octets(),
        |octets, out| write_sized(code::BINARY_8, octets, out);

    &'a str: |item| item.of(Type::String)?.text(),
        |text, out| write_sized(code::STRING_8, text.as_bytes(), out);

    SymbolRef<'a>: |item| item.of(Type::Symbol)?.text().map(SymbolRef),
        |symbol, out| write_sized(code::SYMBOL_8, symbol.0.as_bytes(), out);

    // The owned types are used in performatives, and accept both strings and symbols because
    // clients confuse the two.
    String: |item| item.text().map(String::from), |text, out| text.as_str().encode(out);

    Symbol: |item| item.text().map(Symbol::from), |symbol, out| SymbolRef(symbol).encode(out);

    Symbols: |item| match item.array() {
        Ok((_, items)) => items.map(|item| Symbol::decode(item?)).collect(),
        Err(_) => Symbol::decode(item).map(|symbol| Symbols(vec![symbol])),
    }, |symbols, out| {
        let values = symbols.0.iter().map(|symbol| Value::Symbol((**symbol).into()));
        Value::Array(Type::Symbol, values.collect()).encode(out)
    };

    Encoded: |item| {
        let max_elements = Encoded::MAX_ELEMENTS.min(item.body.len());
        Validator::new(Encoded::MAX_NESTING, max_elements).check(item)?;
        Ok(Encoded::new(&item))
    }, |encoded, out| out.extend_from_slice(&encoded.0);

    Fields: |item| {
        let (mut entries, mut fields) = (item.map()?, Fields::default());
        while let Some((key, value)) = entries.entry()? {
            fields.0.push((Symbol::decode(key)?, Encoded::decode(value)?));
        }
        entries.finish().map(|()| fields)
    }, |fields, out| {
        let map = Compound::map(out);
        for (key, value) in &fields.0 {
            key.encode(out);
            value.encode(out);
        }
        map.end(2 * fields.0.len(), out)
    };

    Id<'a>: |item| match item.kind()? {
        Type::String => item.text().map(|text| Id::String(text.into())),
        Type::Uuid => item.fixed().map(|bytes| Id::Uuid(uuid::Uuid::from_bytes(bytes))),
        Type::Ulong => u64::decode(item).map(Id::Ulong),
        _ => <&[u8]>::decode(item).map(|octets| Id::Binary(octets.into())),
    }, |id, out| match id {
        Id::String(text) => (&**text).encode(out),
        Id::Uuid(uuid) => write_fixed(code::UUID, *uuid.as_bytes(), out),
        Id::Ulong(n) => n.encode(out),
        Id::Binary(octets) => (&**octets).encode(out),
    };
}

/// A timestamp of zero or less means that the time is not set.
impl Decode<'_> for Option<Timestamp> {
    #[inline]
    fn decode(item: Item<'_>) -> Result<Self, DecodeError> {
        if item.is_null() {
            return Ok(None);
        }
        Ok(Timestamp::from_millis(i64::from_be_bytes(item.of(Type::Timestamp)?.fixed()?)))
    }
}

impl Encode for Timestamp {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        write_fixed(code::TIMESTAMP, self.millis().to_be_bytes(), out);
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    #[inline(always)]
    fn decode(item: Item<'a>) -> Result<Self, DecodeError> {
        if item.is_null() { Ok(None) } else { T::decode(item).map(Some) }
    }
}

impl<T: Encode> Encode for Option<T> {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.encode(out),
            None => out.push(code::NULL),
        }
    }
}

/// A symbol that borrows its text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SymbolRef<'a>(pub &'a str);

/// A symbol that owns its text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Symbol(Box<str>);

impl From<&str> for Symbol {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Deref for Symbol {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// A multiple-valued symbol field, such as capabilities. On the wire it is an array or one symbol.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Symbols(pub Vec<Symbol>);

impl Symbols {
    /// Returns whether `name` is one of the symbols.
    pub fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|symbol| &**symbol == name)
    }
}

impl<S: Into<Symbol>> FromIterator<S> for Symbols {
    fn from_iter<I: IntoIterator<Item = S>>(symbols: I) -> Self {
        Self(symbols.into_iter().map(Into::into).collect())
    }
}

/// A valid value of any type in a performative, kept as its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded(Vec<u8>);

impl Encoded {
    const MAX_NESTING: usize = 64;
    /// A value may also have no more elements than bytes, which bounds the work for a whole frame.
    const MAX_ELEMENTS: usize = 65_536;

    /// Encodes `value`.
    pub fn new(value: &impl Encode) -> Self {
        let mut bytes = Vec::new();
        value.encode(&mut bytes);
        Self(bytes)
    }

    /// Returns the size of the encoding in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Returns the value as an item that can be decoded.
    pub fn item(&self) -> Item<'_> {
        Item::parse(&self.0).map_or(Item::NULL, |(_, item)| item)
    }
}

impl HeapSize for Encoded {
    fn heap_size(&self) -> usize {
        self.0.buffer_size()
    }
}

/// A map whose keys are symbols: properties, filters, or the details of an error.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fields(pub Vec<(Symbol, Encoded)>);

impl Fields {
    /// Returns the value for `key`.
    pub fn get(&self, key: &str) -> Option<Item<'_>> {
        self.0.iter().find(|(name, _)| &**name == key).map(|(_, value)| value.item())
    }
}
