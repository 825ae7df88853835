//! The typed values of properties and structured bodies, and their text form.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD as BASE64;
use uuid::Uuid;

/// A typed value in a property or a structured body.
///
/// These are AMQP's types, which include all of JMS's, so no type is lost in a conversion between
/// protocols. Text and binary values borrow from the message where they can.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants are the types of AMQP 1.0 part 1, section 1.6")]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    Ubyte(u8),
    Ushort(u16),
    Uint(u32),
    Ulong(u64),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    Decimal32([u8; 4]),
    Decimal64([u8; 8]),
    Decimal128([u8; 16]),
    Char(char),
    /// Milliseconds since the Unix epoch.
    Timestamp(i64),
    Uuid(Uuid),
    Binary(Cow<'a, [u8]>),
    String(Cow<'a, str>),
    Symbol(Cow<'a, str>),
    List(Vec<Value<'a>>),
    /// Entries in the sender's order.
    Map(Vec<(Value<'a>, Value<'a>)>),
    /// Elements that all have the given type.
    Array(Type, Vec<Value<'a>>),
    /// A descriptor, and the value that it describes.
    Described(Box<(Value<'a>, Value<'a>)>),
}

macro_rules! types {
    ($($variant:ident $name:literal)*) => {
        /// The type of a [`Value`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Type {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Type {
            /// Returns AMQP's name for the type.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Returns the type that has this [name](Self::name).
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl Value<'_> {
            /// Returns the value's type.
            pub fn kind(&self) -> Type {
                match self {
                    $(Self::$variant { .. } => Type::$variant,)*
                }
            }
        }
    };
}

types! {
    Null "null" Boolean "boolean"
    Ubyte "ubyte" Ushort "ushort" Uint "uint" Ulong "ulong"
    Byte "byte" Short "short" Int "int" Long "long"
    Float "float" Double "double"
    Decimal32 "decimal32" Decimal64 "decimal64" Decimal128 "decimal128"
    Char "char" Timestamp "timestamp" Uuid "uuid"
    Binary "binary" String "string" Symbol "symbol"
    List "list" Map "map" Array "array" Described "described"
}

macro_rules! conversions {
    ($($variant:ident $kind:ty,)*) => {$(
        impl<'a> From<$kind> for Value<'a> {
            fn from(value: $kind) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

// Only JMS types have a `From` conversion, because JMS clients cannot read unsigned numbers.
conversions! {
    Boolean bool, Byte i8, Short i16, Int i32, Long i64, Float f32, Double f64,
    String &'a str, String String, Binary &'a [u8], Binary Vec<u8>,
}

impl<'a> Value<'a> {
    /// Returns the text of a string or a symbol.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) | Self::Symbol(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the value of a timestamp, or of any integer that fits in an `i64`.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::Ubyte(n) => Some(n.into()),
            Self::Ushort(n) => Some(n.into()),
            Self::Uint(n) => Some(n.into()),
            Self::Ulong(n) => n.try_into().ok(),
            Self::Byte(n) => Some(n.into()),
            Self::Short(n) => Some(n.into()),
            Self::Int(n) => Some(n.into()),
            Self::Long(n) | Self::Timestamp(n) => Some(n),
            _ => None,
        }
    }

    /// Returns a value that borrows nothing.
    pub fn into_owned(self) -> Value<'static> {
        let all = |values: Vec<Self>| values.into_iter().map(Self::into_owned).collect();
        let pair = |(first, second): (Self, Self)| (first.into_owned(), second.into_owned());
        macro_rules! owned {
            ($($copied:ident)*) => {
                match self {
                    $(Self::$copied(value) => Value::$copied(value),)*
                    Self::Null => Value::Null,
                    Self::Binary(bytes) => Value::Binary(bytes.into_owned().into()),
                    Self::String(text) => Value::String(text.into_owned().into()),
                    Self::Symbol(text) => Value::Symbol(text.into_owned().into()),
                    Self::List(values) => Value::List(all(values)),
                    Self::Array(kind, values) => Value::Array(kind, all(values)),
                    Self::Map(entries) => Value::Map(entries.into_iter().map(pair).collect()),
                    Self::Described(parts) => Value::Described(pair(*parts).into()),
                }
            };
        }
        owned! {
            Boolean Ubyte Ushort Uint Ulong Byte Short Int Long Float Double
            Decimal32 Decimal64 Decimal128 Char Timestamp Uuid
        }
    }

    /// Parses the text that [`Display`](fmt::Display) writes for a value of the simple type `kind`.
    /// Returns `None` if the text is not valid for that type.
    pub fn from_text(kind: Type, text: Cow<'a, str>) -> Option<Self> {
        let binary = || BASE64.decode(&*text).ok();
        // A number that is too large for a float parses as infinity, and must be refused.
        let fits = |finite| finite || !text.contains(|c: char| c.is_ascii_digit());
        Some(match kind {
            Type::Null => text.is_empty().then_some(Self::Null)?,
            // Case is ignored because Python writes `True` and `False`.
            Type::Boolean if text.eq_ignore_ascii_case("true") => Self::Boolean(true),
            Type::Boolean if text.eq_ignore_ascii_case("false") => Self::Boolean(false),
            Type::Ubyte => Self::Ubyte(text.parse().ok()?),
            Type::Ushort => Self::Ushort(text.parse().ok()?),
            Type::Uint => Self::Uint(text.parse().ok()?),
            Type::Ulong => Self::Ulong(text.parse().ok()?),
            Type::Byte => Self::Byte(text.parse().ok()?),
            Type::Short => Self::Short(text.parse().ok()?),
            Type::Int => Self::Int(text.parse().ok()?),
            Type::Long => Self::Long(text.parse().ok()?),
            Type::Float => Self::Float(text.parse().ok().filter(|n: &f32| fits(n.is_finite()))?),
            Type::Double => Self::Double(text.parse().ok().filter(|n: &f64| fits(n.is_finite()))?),
            Type::Decimal32 => Self::Decimal32(binary()?.try_into().ok()?),
            Type::Decimal64 => Self::Decimal64(binary()?.try_into().ok()?),
            Type::Decimal128 => Self::Decimal128(binary()?.try_into().ok()?),
            Type::Char => Self::Char(text.parse().ok()?),
            Type::Timestamp => Self::Timestamp(text.parse().ok()?),
            Type::Uuid => Self::Uuid(text.parse().ok()?),
            Type::Binary => Self::Binary(binary()?.into()),
            Type::String => Self::String(text),
            Type::Symbol => text.is_ascii().then_some(Self::Symbol(text))?,
            Type::Boolean | Type::List | Type::Map | Type::Array | Type::Described => return None,
        })
    }
}

/// Writes the text form of a simple value, which loses nothing but the type. Binary values and the
/// bits of decimals are written in base64. A compound value has no text form, so the name of its
/// type is written.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => Ok(()),
            Self::Boolean(value) => value.fmt(f),
            Self::Ubyte(n) => n.fmt(f),
            Self::Ushort(n) => n.fmt(f),
            Self::Uint(n) => n.fmt(f),
            Self::Ulong(n) => n.fmt(f),
            Self::Byte(n) => n.fmt(f),
            Self::Short(n) => n.fmt(f),
            Self::Int(n) => n.fmt(f),
            Self::Long(n) | Self::Timestamp(n) => n.fmt(f),
            Self::Float(n) => write_float(f, *n),
            Self::Double(n) => write_float(f, *n),
            Self::Decimal32(bits) => Base64Display::new(bits, &BASE64).fmt(f),
            Self::Decimal64(bits) => Base64Display::new(bits, &BASE64).fmt(f),
            Self::Decimal128(bits) => Base64Display::new(bits, &BASE64).fmt(f),
            Self::Char(character) => character.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Binary(bytes) => Base64Display::new(bytes, &BASE64).fmt(f),
            Self::String(text) | Self::Symbol(text) => f.write_str(text),
            Self::List(_) | Self::Map(_) | Self::Array(..) | Self::Described(_) => {
                f.write_str(self.kind().name())
            }
        }
    }
}

/// Writes the shortest text that reads back exactly, with the infinities as Java and JavaScript
/// spell them.
fn write_float(f: &mut fmt::Formatter<'_>, n: impl Into<f64> + fmt::Debug + Copy) -> fmt::Result {
    match n.into() {
        f64::INFINITY => f.write_str("Infinity"),
        f64::NEG_INFINITY => f.write_str("-Infinity"),
        _ => write!(f, "{n:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn simple_values_survive_their_text_form() {
        for (value, text) in [
            (Value::Null, ""),
            (Value::Boolean(true), "true"),
            (Value::Ulong(u64::MAX), "18446744073709551615"),
            (Value::Byte(-128), "-128"),
            (Value::Float(0.1), "0.1"),
            (Value::Double(1e300), "1e300"),
            (Value::Double(f64::NEG_INFINITY), "-Infinity"),
            (Value::Decimal32([1, 2, 3, 4]), "AQIDBA=="),
            (Value::Char('é'), "é"),
            (Value::Uuid(Uuid::from_u128(1)), "00000000-0000-0000-0000-000000000001"),
            (Value::Binary(b"\0\xff".into()), "AP8="),
        ] {
            assert_eq!(value.to_string(), text);
            assert_eq!(Value::from_text(value.kind(), text.into()), Some(value));
        }
    }

    #[test]
    fn text_that_does_not_fit_the_type_is_no_value() {
        for (kind, text) in [(Type::Byte, "128"), (Type::Boolean, "yes"), (Type::Char, "ab")] {
            assert_eq!(Value::from_text(kind, text.into()), None);
        }
    }
}
