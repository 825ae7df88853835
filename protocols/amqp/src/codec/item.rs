//! Finds where encoded values begin and end.
//!
//! These functions run several times for each message, and returning their results through memory
//! costs more than their work, so they are always inlined.

use ferrymq_jms::Type;
use ferrymq_jms::scan::is_ascii;
use nom::bytes::complete::tag;
use nom::combinator::recognize;
use nom::multi::many0_count;
use nom::number::complete::{be_u8, be_u32};
use nom::sequence::preceded;
use nom::{IResult, Parser};

use super::format_code::{self as code, DESCRIBED, WIDE};
use super::{DecodeError, descriptor};

/// The most descriptors that one value may have. Finding the value's end takes a step for each.
const MAX_DESCRIPTORS: usize = 64;

type Parsed<'a, T> = IResult<&'a [u8], T, DecodeError>;

/// One encoded value, whose content has not been parsed or validated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item<'a> {
    pub(super) code: u8,
    /// The bytes after the format code and the size.
    pub(super) body: &'a [u8],
}

impl<'a> Item<'a> {
    /// The null value. An omitted field also reads as null.
    pub const NULL: Self = Self { code: code::NULL, body: &[] };

    /// Parses the first value in `input`. Returns the remaining input and the value.
    #[inline(always)]
    pub fn parse(input: &'a [u8]) -> Result<(&'a [u8], Self), DecodeError> {
        Ok(item(input)?)
    }

    /// Combines [`Self::parse`] and [`Self::described`]. Returns the remaining input, the
    /// descriptor and the value.
    #[inline(always)]
    pub fn parse_described(input: &'a [u8]) -> Result<(&'a [u8], u64, Self), DecodeError> {
        if let [DESCRIBED, code::ULONG_8, descriptor, code @ 1..=u8::MAX, value @ ..] = input {
            let (rest, value) = undescribed(*code, value)?;
            return Ok((rest, (*descriptor).into(), value));
        }
        let (rest, item) = Self::parse(input)?;
        item.descriptor_and_value()
            .and_then(|(name, value)| Ok((rest, descriptor::read(name)?, value)))
    }

    /// Returns the type of the value.
    #[inline(always)]
    pub fn kind(self) -> Result<Type, DecodeError> {
        code::type_of(self.code).ok_or(DecodeError::UnknownCode(self.code.into()))
    }

    /// Returns whether the value is null.
    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.code == code::NULL
    }

    /// Returns the octets of a binary, a string or a symbol, without validating them.
    #[inline(always)]
    pub fn octets(self) -> Result<&'a [u8], DecodeError> {
        match self.code & !WIDE {
            code::BINARY_8 | code::STRING_8 | code::SYMBOL_8 => Ok(self.body),
            _ => Err(DecodeError::Mismatch),
        }
    }

    /// Returns the text of a string or a symbol.
    #[inline(always)]
    pub fn text(self) -> Result<&'a str, DecodeError> {
        match self.code & !WIDE {
            code::STRING_8 | code::SYMBOL_8 => {
                str::from_utf8(self.body).or(Err(DecodeError::Invalid("a string is not UTF-8")))
            }
            _ => Err(DecodeError::Mismatch),
        }
    }

    /// Returns the validated text as bytes. For ASCII, this is several times as fast as
    /// [`Self::text`].
    #[inline(always)]
    pub fn utf8(self) -> Result<&'a [u8], DecodeError> {
        match self.code & !WIDE {
            code::STRING_8 | code::SYMBOL_8 if is_ascii(self.body) => Ok(self.body),
            _ => self.text().map(str::as_bytes),
        }
    }

    /// Returns the numeric descriptor and the value of a described value.
    #[inline(always)]
    pub fn described(self) -> Result<(u64, Self), DecodeError> {
        if let (DESCRIBED, [code::ULONG_8, descriptor, value @ ..]) = (self.code, self.body) {
            return Ok(((*descriptor).into(), item(value)?.1));
        }
        let (descriptor, value) = self.descriptor_and_value()?;
        Ok((descriptor::read(descriptor)?, value))
    }

    /// Returns the elements of a list.
    #[inline(always)]
    pub fn list(self) -> Result<Items<'a>, DecodeError> {
        match self.code {
            code::LIST_0 => Ok(Items::default()),
            code::LIST_8 | code::LIST => self.counted(),
            _ => Err(DecodeError::Mismatch),
        }
    }

    /// Returns the alternating keys and values of a map. Null reads as an empty map.
    #[inline(always)]
    pub fn map(self) -> Result<Items<'a>, DecodeError> {
        match self.code {
            code::NULL => Ok(Items::default()),
            code::MAP_8 | code::MAP => match self.counted()? {
                items if items.left % 2 == 0 => Ok(items),
                _ => Err(DecodeError::Invalid("a map has a key without a value")),
            },
            _ => Err(DecodeError::Mismatch),
        }
    }

    /// Returns the descriptors that an array's elements share, outermost first, and the elements.
    pub(super) fn array(self) -> Result<(impl Iterator<Item = Self>, Items<'a>), DecodeError> {
        if self.code & !WIDE != code::ARRAY_8 {
            return Err(DecodeError::Mismatch);
        }
        let Items { rest, left, .. } = self.counted()?;
        let descriptor = || preceded(tag(&[DESCRIBED][..]), item);
        let (rest, mut descriptors) = recognize(many0_count(descriptor())).parse(rest)?;
        let (rest, code) = be_u8::<_, DecodeError>(rest)?;
        if code == DESCRIBED {
            return Err(DecodeError::Truncated);
        }
        let descriptors = std::iter::from_fn(move || {
            let (rest, found) = descriptor().parse(descriptors).ok()?;
            descriptors = rest;
            Some(found)
        });
        Ok((descriptors, Items { rest, left, shared_code: Some(code) }))
    }

    /// Returns the value without any descriptors that it has.
    #[inline]
    pub(crate) fn without_descriptors(mut self) -> Self {
        while let Ok((_, value)) = self.descriptor_and_value() {
            self = value;
        }
        self
    }

    /// Returns the number of bytes that follow the value's format code and size.
    pub(crate) fn content_size(self) -> usize {
        self.body.len()
    }

    /// Returns the undecoded descriptor and the value of a described value.
    pub(crate) fn descriptor_and_value(self) -> Result<(Self, Self), DecodeError> {
        if self.code != DESCRIBED {
            return Err(DecodeError::Mismatch);
        }
        let (rest, descriptor) = item(self.body)?;
        Ok((descriptor, item(rest)?.1))
    }

    #[inline(always)]
    fn counted(self) -> Result<Items<'a>, DecodeError> {
        let (rest, left) = length(self.code, self.body)?;
        Ok(Items { rest, left, shared_code: None })
    }
}

/// The elements of a list, map or array. The count is unverified until all have been read.
#[derive(Clone, Debug, Default)]
pub struct Items<'a> {
    rest: &'a [u8],
    left: usize,
    /// The format code that all elements of an array share.
    pub(super) shared_code: Option<u8>,
}

impl<'a> Items<'a> {
    /// Returns how many elements are left.
    #[inline(always)]
    pub fn left(&self) -> usize {
        self.left
    }

    /// Returns the next element, or null after the last.
    #[inline(always)]
    pub fn field(&mut self) -> Result<Item<'a>, DecodeError> {
        if self.left == 0 {
            return Ok(Item::NULL);
        }
        self.left -= 1;
        let (rest, found) = match self.shared_code {
            None => item(self.rest)?,
            Some(code) => undescribed(code, self.rest)?,
        };
        self.rest = rest;
        Ok(found)
    }

    /// Returns the next field of a list, or `None` if it is null or omitted.
    #[inline(always)]
    pub(crate) fn next_non_null(&mut self) -> Result<Option<Item<'a>>, DecodeError> {
        match self.rest {
            _ if self.left == 0 => Ok(None),
            [code::NULL, rest @ ..] => {
                (self.rest, self.left) = (rest, self.left - 1);
                Ok(None)
            }
            _ => self.field().map(Some),
        }
    }

    /// Returns the next key and value of a map.
    #[inline(always)]
    pub fn entry(&mut self) -> Result<Option<(Item<'a>, Item<'a>)>, DecodeError> {
        Ok(if self.left == 0 { None } else { Some((self.field()?, self.field()?)) })
    }

    /// Checks that the elements fill their container, skipping any that are unread.
    #[inline(always)]
    pub fn finish(mut self) -> Result<(), DecodeError> {
        while self.left > 0 {
            self.field()?;
        }
        if self.rest.is_empty() { Ok(()) } else { Err(DecodeError::Excess) }
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = Result<Item<'a>, DecodeError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        (self.left > 0).then(|| self.field().inspect_err(|_| self.left = 0))
    }
}

#[inline(always)]
fn item(input: &[u8]) -> Parsed<'_, Item<'_>> {
    let (input, code) = be_u8(input)?;
    let rest = match (code, input) {
        (1.., _) => return undescribed(code, input),
        // Fast path: nearly every described value has one descriptor, which is a small number.
        (DESCRIBED, [code::ULONG_8, _, code @ 1..=u8::MAX, value @ ..]) => {
            undescribed(*code, value)?.0
        }
        (DESCRIBED, _) => skip_described(input)?.0,
    };
    Ok((rest, Item { code, body: &input[..input.len() - rest.len()] }))
}

/// Parses what follows the format code of a value that is not described.
#[inline(always)]
fn undescribed(code: u8, input: &[u8]) -> Parsed<'_, Item<'_>> {
    let (input, size) = match code {
        0x40..0x50 => return Ok((input, Item { code, body: &[] })),
        0xa0.. => length(code, input)?,
        0x50..0xa0 => (input, 1 << ((code >> 4) - 0x5)),
        _ => return Err(nom::Err::Failure(DecodeError::UnknownCode(code.into()))),
    };
    let (body, rest) =
        input.split_at_checked(size).ok_or(nom::Err::Error(DecodeError::Truncated))?;
    Ok((rest, Item { code, body }))
}

/// Skips a descriptor and its value. Either may itself be described, so this loops rather than
/// recursing, which keeps the stack bounded.
#[cold]
fn skip_described(input: &[u8]) -> Parsed<'_, ()> {
    let (mut rest, mut wanted, mut descriptors) = (input, 2, 1);
    while wanted > 0 {
        (rest, wanted) = match be_u8(rest)? {
            (_, DESCRIBED) if descriptors == MAX_DESCRIPTORS => {
                return Err(nom::Err::Failure(DecodeError::Nesting(MAX_DESCRIPTORS)));
            }
            (rest, DESCRIBED) => {
                descriptors += 1;
                (rest, wanted + 1)
            }
            (rest, code) => (undescribed(code, rest)?.0, wanted - 1),
        };
    }
    Ok((rest, ()))
}

/// Parses a size or count, whose width depends on `code`.
#[inline(always)]
fn length(code: u8, input: &[u8]) -> Parsed<'_, usize> {
    if code & WIDE == 0 {
        be_u8(input).map(|(rest, length)| (rest, length.into()))
    } else {
        be_u32(input).map(|(rest, length)| (rest, length as usize))
    }
}
