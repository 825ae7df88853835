//! The errors of decoding.

use ferrymq_jms::{Condition, Refusal};
use nom::IResult;
use nom::error::{ErrorKind, ParseError};

/// The result of a parser: the remaining input and the value.
pub type Parsed<'a, T> = IResult<&'a [u8], T, DecodeError>;

/// Why bytes are not the value that was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message documents it")]
pub enum DecodeError {
    #[error("a length or count claims more bytes than there are")]
    Truncated,
    #[error("bytes follow the last field")]
    Excess,
    #[error("a required field is null")]
    Null,
    #[error("the type code {0} is unknown or out of place")]
    UnexpectedType(u8),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("values are nested deeper than the limit of {0}")]
    Nesting(usize),
    #[error("there are more values than the limit of {0}")]
    Elements(usize),
    #[error("blob messages are not supported; send a bytes message")]
    Blob,
}

impl DecodeError {
    /// Returns this error as the result of a parser.
    #[cold]
    pub fn fail<'a, T>(self) -> Parsed<'a, T> {
        Err(nom::Err::Error(self))
    }

    /// Returns the condition with which input that has this error is refused.
    pub fn condition(self) -> Condition {
        match self {
            Self::Nesting(_) | Self::Elements(_) => Condition::LimitExceeded,
            Self::Blob => Condition::Unsupported,
            _ => Condition::Malformed,
        }
    }
}

/// The only way for nom's own parsers to fail here is by running out of input.
impl ParseError<&[u8]> for DecodeError {
    fn from_error_kind(_: &[u8], _: ErrorKind) -> Self {
        Self::Truncated
    }

    fn append(_: &[u8], _: ErrorKind, other: Self) -> Self {
        other
    }
}

impl From<nom::Err<Self>> for DecodeError {
    #[inline]
    fn from(error: nom::Err<Self>) -> Self {
        match error {
            nom::Err::Error(error) | nom::Err::Failure(error) => error,
            nom::Err::Incomplete(_) => Self::Truncated,
        }
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        error.condition().because(format!("an OpenWire frame cannot be decoded: {error}"))
    }
}
