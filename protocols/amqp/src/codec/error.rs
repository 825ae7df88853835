//! Errors: the AMQP error type with its conditions, and the errors of decoding.

use std::fmt;

use ferrymq_jms::{Condition, Refusal};
use nom::error::{ErrorKind, ParseError};

use super::{Encoded, Fields, Symbol, SymbolRef, composite, descriptor};

/// The error conditions that we send (sections 2.8.15 to 2.8.18, and 4.5.8).
#[expect(missing_docs, reason = "each is the standard's condition of that name")]
pub mod condition {
    pub const NOT_FOUND: &str = "amqp:not-found";
    pub const UNAUTHORIZED_ACCESS: &str = "amqp:unauthorized-access";
    pub const DECODE_ERROR: &str = "amqp:decode-error";
    pub const RESOURCE_LIMIT_EXCEEDED: &str = "amqp:resource-limit-exceeded";
    pub const INVALID_FIELD: &str = "amqp:invalid-field";
    pub const NOT_IMPLEMENTED: &str = "amqp:not-implemented";
    pub const RESOURCE_LOCKED: &str = "amqp:resource-locked";
    pub const PRECONDITION_FAILED: &str = "amqp:precondition-failed";
    pub const RESOURCE_DELETED: &str = "amqp:resource-deleted";
    pub const ILLEGAL_STATE: &str = "amqp:illegal-state";
    pub const FRAME_SIZE_TOO_SMALL: &str = "amqp:frame-size-too-small";
    pub const CONNECTION_FORCED: &str = "amqp:connection:forced";
    pub const FRAMING_ERROR: &str = "amqp:connection:framing-error";
    pub const HANDLE_IN_USE: &str = "amqp:session:handle-in-use";
    pub const UNATTACHED_HANDLE: &str = "amqp:session:unattached-handle";
    pub const TRANSFER_LIMIT_EXCEEDED: &str = "amqp:link:transfer-limit-exceeded";
    pub const MESSAGE_SIZE_EXCEEDED: &str = "amqp:link:message-size-exceeded";
    pub const STOLEN: &str = "amqp:link:stolen";
    pub const UNKNOWN_TRANSACTION: &str = "amqp:transaction:unknown-id";
    pub const TRANSACTION_ROLLBACK: &str = "amqp:transaction:rollback";
}

/// Why bytes are not the value that was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message documents it")]
// The tag and all fields are whole words. With a one-byte field, the compiler would store the
// pointer in the `Ok` of each `Result` in pieces, which is slower.
#[repr(u64)]
pub enum DecodeError {
    #[error("a size or count claims more bytes than there are")]
    Truncated,
    #[error("a size claims more bytes than its elements take")]
    Excess,
    #[error("{0:#04x} is not a format code")]
    UnknownCode(u64),
    #[error("a descriptor is unknown or out of place")]
    UnknownDescriptor,
    #[error("a value is of the wrong type")]
    Mismatch,
    #[error("{0} is missing, or of the wrong type")]
    Field(&'static str),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("values are nested deeper than the limit of {0}")]
    Nesting(usize),
    #[error("a value has more elements than the limit of {0}")]
    Elements(usize),
}

impl DecodeError {
    /// Adds the name of the field that was being read, unless the error already names an inner
    /// field.
    #[cold]
    pub(crate) fn in_field(self, name: &'static str) -> Self {
        match self {
            Self::Mismatch | Self::UnknownDescriptor => Self::Field(name),
            other => other,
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
        match error {
            DecodeError::Nesting(_) | DecodeError::Elements(_) => Condition::LimitExceeded,
            _ => Condition::Malformed,
        }
        .because(error.to_string())
    }
}

composite! {
    /// An error as it is sent to the peer (section 2.8.14).
    Error = descriptor::ERROR, "error" {
        condition: Symbol,
        description: Option<String>,
        info: Fields = Fields::default(),
    }
}

impl Error {
    /// Creates an error with one of the [conditions](condition).
    #[cold]
    pub fn new(condition: &str, description: impl Into<String>) -> Self {
        let description = Some(description.into());
        Self { condition: condition.into(), description, info: Fields::default() }
    }

    /// Creates an `amqp:illegal-state` error.
    pub(crate) fn illegal_state(description: impl Into<String>) -> Self {
        Self::new(condition::ILLEGAL_STATE, description)
    }

    /// Truncates each field of a peer's error to about a kilobyte. The error of a rejection is
    /// copied for every run of deliveries that it covers, so the peer must not control its size.
    pub(super) fn truncated(self) -> Self {
        const MAX_FIELD_SIZE: usize = 1024;
        fn cut(text: &str) -> &str {
            &text[..text.floor_char_boundary(MAX_FIELD_SIZE)]
        }
        let mut size = 0;
        let info = self.info.0.into_iter().take_while(|(key, value)| {
            size += key.len() + value.size();
            size <= MAX_FIELD_SIZE
        });
        Self {
            condition: cut(&self.condition).into(),
            description: self.description.as_deref().map(|text| cut(text).into()),
            info: Fields(info.collect::<Box<[_]>>().into()),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.condition)?;
        self.description.iter().try_for_each(|description| write!(f, ": {description}"))
    }
}

impl std::error::Error for Error {}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Refusal::from(error).into()
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let condition = match refusal.condition {
            Condition::Malformed => condition::DECODE_ERROR,
            Condition::Invalid | Condition::ClientIdInUse => condition::INVALID_FIELD,
            Condition::Unsupported => condition::NOT_IMPLEMENTED,
            Condition::TooLarge => condition::MESSAGE_SIZE_EXCEEDED,
            Condition::LimitExceeded | Condition::TimedOut => condition::RESOURCE_LIMIT_EXCEEDED,
            Condition::NotFound | Condition::Gone => condition::NOT_FOUND,
            Condition::Forbidden => condition::UNAUTHORIZED_ACCESS,
            Condition::Locked => condition::RESOURCE_LOCKED,
            Condition::TakenOver => condition::STOLEN,
            Condition::UnknownTransaction => condition::UNKNOWN_TRANSACTION,
            Condition::RolledBack | Condition::Heuristic => condition::TRANSACTION_ROLLBACK,
            Condition::ShuttingDown => condition::CONNECTION_FORCED,
        };
        let mut error = Self::new(condition, refusal.reason);
        if refusal.condition == Condition::ClientIdInUse {
            // This entry makes Qpid JMS throw InvalidClientIDException.
            error.info.0.push(("invalid-field".into(), Encoded::new(&SymbolRef("container-id"))));
        }
        error
    }
}
