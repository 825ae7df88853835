//! Validates and decodes values of any type.

use ferrymq_jms::{Limits, NameSet, Type, Value};
use foldhash::HashSet;
use uuid::Uuid;

use super::format_code as code;
use super::{Decode, DecodeError, Encode, Item, Items};

/// An array states its descriptor once, but decoding copies it to each element. To bound that
/// growth, every this many bytes of a descriptor count as one more element.
const DESCRIPTOR_BYTES_PER_ELEMENT: usize = 64;

const REPEATED_KEY: DecodeError = DecodeError::Invalid("a map has the same key twice");

/// Validates and decodes the first value in `input`. Returns the remaining input and the value.
pub fn decode_value<'a>(
    input: &'a [u8],
    limits: &Limits,
) -> Result<(&'a [u8], Value<'a>), DecodeError> {
    let (rest, item) = Item::parse(input)?;
    Validator::new(limits.nesting, limits.elements).check(item)?;
    Ok((rest, item.to_value()?))
}

/// Validates values, and limits their nesting depth and their total number of elements.
#[derive(Debug)]
pub(crate) struct Validator {
    nesting: usize,
    elements: usize,
    counted: usize,
    /// Whether any value that was checked holds a symbol that is not ASCII.
    pub(crate) saw_non_ascii_symbol: bool,
}

impl Validator {
    /// Creates a validator that has counted no elements yet.
    pub(crate) fn new(nesting: usize, elements: usize) -> Self {
        Self { nesting, elements, counted: 0, saw_non_ascii_symbol: false }
    }

    /// Validates a whole value, without building it.
    #[inline]
    pub(crate) fn check(&mut self, item: Item<'_>) -> Result<(), DecodeError> {
        self.check_at(item, 0)
    }

    #[inline(always)]
    fn check_at(&mut self, item: Item<'_>, depth: usize) -> Result<(), DecodeError> {
        match item.kind()? {
            Type::List | Type::Map | Type::Array | Type::Described => {
                self.check_compound(item, depth)
            }
            _ => {
                self.saw_non_ascii_symbol |= item.is_non_ascii_symbol();
                item.check_simple()
            }
        }
    }

    #[inline(never)]
    fn check_compound(&mut self, item: Item<'_>, depth: usize) -> Result<(), DecodeError> {
        match item.kind()? {
            Type::List => self.check_all(item.list()?, depth + 1),
            Type::Map => {
                self.check_all(item.map()?, depth + 1).and_then(|()| check_keys(item.map()?))
            }
            Type::Array => self.check_array(item, depth + 1),
            _ => {
                let (descriptor, value) = item.descriptor_and_value()?;
                self.count_elements(2, depth + 1)?;
                self.check_at(descriptor, depth + 1)?;
                self.check_at(value, depth + 1)
            }
        }
    }

    fn check_all(&mut self, mut items: Items<'_>, depth: usize) -> Result<(), DecodeError> {
        // The elements are counted first, because zero-width elements take time but no bytes.
        self.count_elements(items.left(), depth)?;
        items.try_for_each(|item| self.check_at(item?, depth))?;
        items.finish()
    }

    fn check_array(&mut self, array: Item<'_>, mut depth: usize) -> Result<(), DecodeError> {
        let (descriptors, items) = array.array()?;
        element_type(&items)?;
        for descriptor in descriptors {
            depth += 1;
            let before = self.counted;
            self.count_elements(2 + descriptor.body.len() / DESCRIPTOR_BYTES_PER_ELEMENT, depth)?;
            self.check_at(descriptor, depth)?;
            let repeats = items.left().saturating_sub(1);
            self.count_elements((self.counted - before).saturating_mul(repeats), depth)?;
        }
        self.check_all(items, depth)
    }

    fn count_elements(&mut self, elements: usize, depth: usize) -> Result<(), DecodeError> {
        self.counted = self.counted.saturating_add(elements);
        if depth > self.nesting {
            Err(DecodeError::Nesting(self.nesting))
        } else if self.counted > self.elements {
            Err(DecodeError::Elements(self.elements))
        } else {
            Ok(())
        }
    }
}

impl<'a> Item<'a> {
    /// Returns whether this is a symbol with a character that section 1.6.21 does not allow.
    #[inline(always)]
    pub(crate) fn is_non_ascii_symbol(self) -> bool {
        self.kind() == Ok(Type::Symbol) && !self.body.is_ascii()
    }

    /// Validates a value that contains no other values.
    #[inline(always)]
    pub(crate) fn check_simple(self) -> Result<(), DecodeError> {
        match self.kind()? {
            Type::String | Type::Symbol => self.utf8().map(drop),
            Type::Boolean | Type::Char => self.to_value().map(drop),
            _ => Ok(()),
        }
    }

    /// Decodes the value. A compound value from a peer must have been validated first, as
    /// [`decode_value`] does, because only that bounds the stack and the memory that this uses.
    #[inline]
    pub fn to_value(self) -> Result<Value<'a>, DecodeError> {
        Ok(match self.kind()? {
            Type::Null => Value::Null,
            Type::Boolean => Value::Boolean(bool::decode(self)?),
            Type::Ubyte => Value::Ubyte(u8::decode(self)?),
            Type::Ushort => Value::Ushort(u16::decode(self)?),
            Type::Uint => Value::Uint(u32::decode(self)?),
            Type::Ulong => Value::Ulong(u64::decode(self)?),
            Type::Byte => Value::Byte(i8::from_be_bytes(self.fixed()?)),
            Type::Short => Value::Short(i16::from_be_bytes(self.fixed()?)),
            Type::Int if self.code == code::INT => Value::Int(i32::from_be_bytes(self.fixed()?)),
            Type::Int => Value::Int(i8::from_be_bytes(self.fixed()?).into()),
            Type::Long if self.code == code::LONG => Value::Long(i64::from_be_bytes(self.fixed()?)),
            Type::Long => Value::Long(i8::from_be_bytes(self.fixed()?).into()),
            Type::Float => Value::Float(f32::from_be_bytes(self.fixed()?)),
            Type::Double => Value::Double(f64::from_be_bytes(self.fixed()?)),
            Type::Decimal32 => Value::Decimal32(self.fixed()?),
            Type::Decimal64 => Value::Decimal64(self.fixed()?),
            Type::Decimal128 => Value::Decimal128(self.fixed()?),
            Type::Char => Value::Char(
                char::from_u32(u32::from_be_bytes(self.fixed()?))
                    .ok_or(DecodeError::Invalid("a char is not a Unicode character"))?,
            ),
            Type::Timestamp => Value::Timestamp(i64::from_be_bytes(self.fixed()?)),
            Type::Uuid => Value::Uuid(Uuid::from_bytes(self.fixed()?)),
            Type::Binary => Value::Binary(self.body.into()),
            Type::String => Value::String(self.text()?.into()),
            Type::Symbol => Value::Symbol(self.text()?.into()),
            Type::List => Value::List(self.list()?.into_values()?),
            Type::Map => Value::Map(self.map()?.into_entries()?),
            Type::Array => self.to_array()?,
            Type::Described => {
                let (descriptor, value) = self.descriptor_and_value()?;
                Value::Described(Box::new((descriptor.to_value()?, value.to_value()?)))
            }
        })
    }

    fn to_array(self) -> Result<Value<'a>, DecodeError> {
        let (descriptors, items) = self.array()?;
        let descriptors = descriptors.map(Self::to_value).collect::<Result<Vec<_>, _>>()?;
        let mut kind = element_type(&items)?;
        let mut values = items.into_values()?;
        for descriptor in descriptors.iter().rev() {
            for value in &mut values {
                let plain = std::mem::replace(value, Value::Null);
                *value = Value::Described(Box::new((descriptor.clone(), plain)));
                kind = Type::Described;
            }
        }
        Ok(Value::Array(kind, values))
    }

    #[inline]
    pub(crate) fn fixed<const WIDTH: usize>(self) -> Result<[u8; WIDTH], DecodeError> {
        self.body.try_into().or(Err(DecodeError::Mismatch))
    }
}

impl<'a> Items<'a> {
    /// Decodes the elements, as [`Item::to_value`] does.
    pub fn into_values(self) -> Result<Vec<Value<'a>>, DecodeError> {
        self.map(|item| item?.to_value()).collect()
    }

    /// Decodes the entries of a map, as [`Item::to_value`] does.
    pub fn into_entries(mut self) -> Result<Vec<(Value<'a>, Value<'a>)>, DecodeError> {
        let mut entries = Vec::new();
        while let Some((key, value)) = self.entry()? {
            entries.push((key.to_value()?, value.to_value()?));
        }
        Ok(entries)
    }
}

/// Section 1.6.23: a map is invalid if two of its keys are the same.
fn check_keys(mut entries: Items<'_>) -> Result<(), DecodeError> {
    let (mut strings, mut others) = (NameSet::default(), HashSet::default());
    while let Some((key, _)) = entries.entry()? {
        let mut encoded = Vec::new();
        match key.kind()? {
            Type::String if strings.insert(key.body) => continue,
            Type::String => return Err(REPEATED_KEY),
            // Compound keys are compared as encoded, because decoding them at each level of nesting
            // would cost too much.
            Type::List | Type::Map | Type::Array | Type::Described => key.encode(&mut encoded),
            _ => key.to_value()?.encode(&mut encoded),
        }
        if !others.insert(encoded) {
            return Err(REPEATED_KEY);
        }
    }
    Ok(())
}

fn element_type(array: &Items<'_>) -> Result<Type, DecodeError> {
    Item { code: array.shared_code.unwrap_or(code::NULL), body: &[] }.kind()
}
