//! Sequences of named fields, some of which only the later wire versions have.

use super::{Decode, DecodeError, Encode, Parsed, Version, decode, length_prefixed};

/// A value whose encoding may depend on the wire version.
pub trait Structure<'a>: Sized {
    /// Parses the value at the start of `input`.
    fn parse(input: &'a [u8], version: Version) -> Parsed<'a, Self>;

    /// Appends the value to `out`.
    fn write(&self, version: Version, out: &mut Vec<u8>);

    /// Parses a value that must fill `input`.
    #[inline]
    fn parse_all(input: &'a [u8], version: Version) -> Result<Self, DecodeError> {
        match Self::parse(input, version)? {
            ([], value) => Ok(value),
            _ => Err(DecodeError::Excess),
        }
    }
}

impl<'a, T: Decode<'a> + Encode> Structure<'a> for T {
    #[inline(always)]
    fn parse(input: &'a [u8], _: Version) -> Parsed<'a, Self> {
        T::decode(input)
    }

    #[inline(always)]
    fn write(&self, _: Version, out: &mut Vec<u8>) {
        self.encode(out);
    }
}

/// The fields that follow the type code of every command and message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommandHeader {
    /// The sender's number for the command, which a response repeats.
    pub id: i32,
    /// Whether the sender waits for a response.
    pub response_required: bool,
}

impl Decode<'_> for CommandHeader {
    #[inline]
    fn decode(input: &[u8]) -> Parsed<'_, Self> {
        decode(input).map(|(rest, (id, response_required))| (rest, Self { id, response_required }))
    }
}

impl Encode for CommandHeader {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        (self.id, self.response_required).encode(out);
    }
}

/// The fields of a frame that follow its [`CommandHeader`].
pub trait Command<'a>: Structure<'a> {
    /// The frame's type code.
    const TYPE_CODE: u8;

    /// Appends a whole frame that holds this command.
    #[inline]
    fn write_frame(&self, header: CommandHeader, version: Version, out: &mut Vec<u8>) {
        length_prefixed(out, |out| {
            (Self::TYPE_CODE, header).encode(out);
            self.write(version, out);
        });
    }
}

/// Defines structures from their fields in wire order. One that is given a type code is a
/// [`Command`]. A field that is followed by `where` and a method of [`Version`] is on the wire only if
/// that method returns true.
macro_rules! structures {
    ($(
        $(#[$attribute:meta])* $name:ident $(<$a:lifetime>)? $(= $code:ident)? {
            $($(#[$doc:meta])* $field:ident: $type:ty $(where $condition:ident)?,)*
        }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name $(<$a>)? {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl<'a> $crate::codec::Structure<'a> for $name $(<$a>)? {
            #[inline(always)]
            fn parse(input: &'a [u8], _version: Version) -> $crate::codec::Parsed<'a, Self> {
                $(let (input, $field) = match () {
                    $(() if !_version.$condition() => (input, Default::default()),)?
                    () => <$type as $crate::codec::Structure<'a>>::parse(input, _version)?,
                };)*
                Ok((input, Self { $($field),* }))
            }

            #[inline(always)]
            fn write(&self, _version: Version, _out: &mut Vec<u8>) {
                $(match () {
                    $(() if !_version.$condition() => {})?
                    () => $crate::codec::Structure::write(&self.$field, _version, _out),
                })*
            }
        }

        structures!(@command ($name $(<$a>)?) $($code)?);
    )*};
    (@command ($type:ty)) => {};
    (@command ($type:ty) $code:ident) => {
        impl<'a> $crate::codec::Command<'a> for $type {
            const TYPE_CODE: u8 = $crate::codec::type_code::$code;
        }
    };
}

pub(super) use structures;
