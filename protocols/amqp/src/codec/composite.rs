//! Composite types: described lists whose elements are named fields (section 1.4).

use super::format_code::NULL;
use super::{Compound, DecodeError, Encode, Item, descriptor};

/// A type that [`composite!`] defined.
pub(crate) trait Composite<'a>: Sized {
    /// Reads the list that follows the descriptor.
    fn from_list(list: Item<'a>) -> Result<Self, DecodeError>;
}

/// Writes the fields of a composite, omitting trailing nulls.
pub(crate) struct FieldWriter<'a> {
    out: &'a mut Vec<u8>,
    list: Compound,
    written: usize,
    /// The count of fields, and the length of `out`, after the last field that is not null.
    needed: (usize, usize),
}

impl<'a> FieldWriter<'a> {
    #[inline]
    pub(crate) fn new(descriptor: u64, out: &'a mut Vec<u8>) -> Self {
        descriptor::write(descriptor, out);
        let list = Compound::list(out);
        Self { needed: (0, out.len()), out, list, written: 0 }
    }

    #[inline(always)]
    pub(crate) fn field(&mut self, value: &impl Encode) {
        let start = self.out.len();
        value.encode(self.out);
        self.written += 1;
        if self.out[start] != NULL {
            self.needed = (self.written, self.out.len());
        }
    }

    #[inline(always)]
    pub(crate) fn field_unless<T: Encode + PartialEq>(&mut self, value: &T, default: &T) {
        if value == default { self.field(&None::<bool>) } else { self.field(value) }
    }

    #[inline]
    pub(crate) fn end(self) {
        self.out.truncate(self.needed.1);
        self.list.end(self.needed.0, self.out);
    }
}

/// Defines a struct with its encoding. A field is mandatory unless it is an `Option` or has
/// `= default`. Fields beyond those named are skipped.
macro_rules! composite {
    ($(
        $(#[$attribute:meta])*
        $name:ident $(<$life:lifetime>)? = $descriptor:expr, $label:literal {
            $($field:ident: $kind:ty $(= $default:expr)?,)*
        }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name $(<$life>)? {
            $(#[doc = concat!("The standard's `", stringify!($field), "`.")] pub $field: $kind,)*
        }

        impl $(<$life>)? Default for $name $(<$life>)? {
            #[inline]
            fn default() -> Self {
                Self { $($field: composite!(@default $($default)?),)* }
            }
        }

        impl<'a> $crate::codec::Composite<'a> for $name $(<$life>)? {
            #[inline(always)]
            fn from_list(
                list: $crate::codec::Item<'a>,
            ) -> Result<Self, $crate::codec::DecodeError> {
                let mut fields = list.list().map_err(|error| error.in_field($label))?;
                let decoded = Self {$(
                    // Most fields are absent. Decoding a constant null lets the compiler remove
                    // that work.
                    $field: match fields.next_non_null()? {
                        Some(item) => composite!(@decode item, $kind $(, $default)?),
                        None => composite!(@decode $crate::codec::Item::NULL, $kind $(, $default)?),
                    }
                    .map_err(|error| error.in_field(concat!($label, ".", stringify!($field))))?,
                )*};
                fields.finish()?;
                Ok(decoded)
            }
        }

        impl<'a> $crate::codec::Decode<'a> for $name $(<$life>)? {
            fn decode(item: $crate::codec::Item<'a>) -> Result<Self, $crate::codec::DecodeError> {
                match item.described()? {
                    (found, list) if found == $descriptor => {
                        $crate::codec::Composite::from_list(list)
                    }
                    _ => Err($crate::codec::DecodeError::UnknownDescriptor),
                }
            }
        }

        impl $(<$life>)? $crate::codec::Encode for $name $(<$life>)? {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) {
                let mut writer = $crate::codec::FieldWriter::new($descriptor, out);
                $(composite!(@encode writer, &self.$field $(, $default)?);)*
                writer.end();
            }
        }
    )*};
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@decode $item:expr, $kind:ty) => { <$kind as $crate::codec::Decode>::decode($item) };
    (@decode $item:expr, $kind:ty, $default:expr) => {
        <Option<$kind> as $crate::codec::Decode>::decode($item)
            .map(|value| value.unwrap_or_else(|| $default))
    };
    (@encode $writer:ident, $value:expr) => { $writer.field($value) };
    (@encode $writer:ident, $value:expr, $default:expr) => {
        $writer.field_unless($value, &$default)
    };
}
pub(crate) use composite;
