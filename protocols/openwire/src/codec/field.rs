//! The traits for reading and writing one field, and their implementations for the basic types.
//!
//! A string, an array or an object starts with a byte that says whether it is present. Its type
//! reads and writes that byte and refuses null, and an `Option` of the type allows null.

use std::borrow::Cow;
use std::marker::PhantomData;

use nom::Parser;
use nom::bytes::complete::take;

use super::{DecodeError, Parsed, Text, text};

/// A value that can be read from a field.
pub trait Decode<'a>: Sized {
    /// Parses the field at the start of `input`.
    fn decode(input: &'a [u8]) -> Parsed<'a, Self>;
}

/// A value that can be written as a field.
pub trait Encode {
    /// Appends the field to `out`.
    fn encode(&self, out: &mut Vec<u8>);
}

/// Parses a field, or a tuple of consecutive fields, whose type is inferred.
#[inline]
pub fn decode<'a, T: Decode<'a>>(input: &'a [u8]) -> Parsed<'a, T> {
    T::decode(input)
}

/// Allows null in place of the field that `parser` reads, including its presence byte.
#[inline]
pub(super) fn optional<'a, T>(
    mut parser: impl FnMut(&'a [u8]) -> Parsed<'a, T>,
) -> impl FnMut(&'a [u8]) -> Parsed<'a, Option<T>> {
    move |input| match input {
        [0, rest @ ..] => Ok((rest, None)),
        _ => parser(input).map(|(rest, value)| (rest, Some(value))),
    }
}

/// Parses an object that must have the type `code`, and whose fields `parser` reads.
#[inline]
pub(super) fn object<'a, T>(
    code: u8,
    mut parser: impl FnMut(&'a [u8]) -> Parsed<'a, T>,
) -> impl FnMut(&'a [u8]) -> Parsed<'a, T> {
    move |input| match object_type(input)? {
        (fields, found) if found == code => parser(fields),
        (_, found) => DecodeError::UnexpectedType(found).fail(),
    }
}

/// Parses the start of an object, and returns its type code.
#[inline]
pub(super) fn object_type(input: &[u8]) -> Parsed<'_, u8> {
    u8::decode(present(input)?.0)
}

/// Parses the presence byte of a field that must not be null.
#[inline]
pub(super) fn present(input: &[u8]) -> Parsed<'_, ()> {
    match bool::decode(input)? {
        (rest, true) => Ok((rest, ())),
        (_, false) => DecodeError::Null.fail(),
    }
}

/// Parses bytes that follow their 32-bit length.
#[inline]
pub(super) fn sized_bytes(input: &[u8]) -> Parsed<'_, &[u8]> {
    let (input, length) = u32::decode(input)?;
    take(length).parse(input)
}

/// Appends what `write` writes, after its 32-bit length.
#[inline]
pub(crate) fn length_prefixed(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    write(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl Decode<'_> for $number {
            #[inline]
            fn decode(input: &[u8]) -> Parsed<'_, Self> {
                match input.split_first_chunk() {
                    Some((bytes, rest)) => Ok((rest, Self::from_be_bytes(*bytes))),
                    None => DecodeError::Truncated.fail(),
                }
            }
        }

        impl Encode for $number {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}

numbers!(i8 u16 i16 u32 i32 i64 f32 f64 u8);

impl Decode<'_> for bool {
    #[inline]
    fn decode(input: &[u8]) -> Parsed<'_, Self> {
        u8::decode(input).map(|(rest, byte)| (rest, byte != 0))
    }
}

impl Encode for bool {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }
}

impl<'a> Decode<'a> for Cow<'a, str> {
    #[inline]
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        Text::decode(input).map(|(rest, text)| (rest, text.decoded()))
    }
}

impl Encode for str {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        Text(&text::encode(self)).encode(out);
    }
}

impl<T: Encode + ToOwned + ?Sized> Encode for Cow<'_, T> {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        T::encode(self, out);
    }
}

impl<T: Encode + ?Sized> Encode for &T {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        T::encode(self, out);
    }
}

impl<'a> Decode<'a> for &'a [u8] {
    #[inline]
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        sized_bytes(present(input)?.0)
    }
}

impl Encode for [u8] {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        (true, self.len() as u32).encode(out);
        out.extend_from_slice(self);
    }
}

/// An array of objects. It grows only as elements are found, whatever its count claims.
impl<'a, T: Decode<'a>> Decode<'a> for Vec<T> {
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        let (mut input, count) = u16::decode(present(input)?.0)?;
        let mut elements = Vec::new();
        for _ in 0..count {
            let (rest, element) = T::decode(input)?;
            elements.push(element);
            input = rest;
        }
        Ok((input, elements))
    }
}

/// An array of objects. Its count is a signed short, so only the first 32,767 are written.
impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        let count = i16::try_from(self.len()).unwrap_or(i16::MAX);
        (true, count).encode(out);
        self.iter().take(count as usize).for_each(|element| element.encode(out));
    }
}

/// An array of `T` that is skipped when it is read, and written as null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Skipped<T>(PhantomData<T>);

impl<'a, T: Decode<'a>> Decode<'a> for Skipped<T> {
    #[inline]
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        let (input, is_present) = bool::decode(input)?;
        let (mut input, count) = if is_present { u16::decode(input)? } else { (input, 0) };
        for _ in 0..count {
            input = Option::<T>::decode(input)?.0;
        }
        Ok((input, Self(PhantomData)))
    }
}

impl<T> Encode for Skipped<T> {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        false.encode(out);
    }
}

/// A field that must be null, because only a network of Classic brokers uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Absent;

impl Decode<'_> for Absent {
    fn decode(input: &[u8]) -> Parsed<'_, Self> {
        match bool::decode(input)? {
            (rest, false) => Ok((rest, Self)),
            (_, true) => DecodeError::Invalid("a field for networks of brokers is set").fail(),
        }
    }
}

impl Encode for Absent {
    fn encode(&self, out: &mut Vec<u8>) {
        false.encode(out);
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    #[inline]
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        optional(T::decode)(input)
    }
}

impl<T: Encode> Encode for Option<T> {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.encode(out),
            None => false.encode(out),
        }
    }
}

/// Implements both traits for the tuple of these fields, and for each shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $First:ident $($field:ident $Field:ident)*) => {
        impl<'a, $First: Decode<'a>, $($Field: Decode<'a>),*> Decode<'a> for ($First, $($Field,)*) {
            #[inline(always)]
            fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
                let (input, $first) = $First::decode(input)?;
                $(let (input, $field) = $Field::decode(input)?;)*
                Ok((input, ($first, $($field),*)))
            }
        }

        impl<$First: Encode, $($Field: Encode),*> Encode for ($First, $($Field),*) {
            #[inline(always)]
            fn encode(&self, out: &mut Vec<u8>) {
                let ($first, $($field),*) = self;
                $first.encode(out);
                $($field.encode(out);)*
            }
        }

        tuples!($($field $Field)*);
    };
}

tuples!(a A b B c C d D e E f F);
