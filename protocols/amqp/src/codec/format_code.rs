//! Format codes: the first byte of each encoding (section 1.6). The high four bits give the width
//! of what follows.

use ferrymq_jms::Type;

pub(super) const DESCRIBED: u8 = 0x00;
pub(super) const NULL: u8 = 0x40;
pub(super) const TRUE: u8 = 0x41;
pub(super) const FALSE: u8 = 0x42;
pub(super) const UINT_0: u8 = 0x43;
pub(super) const ULONG_0: u8 = 0x44;
pub(super) const LIST_0: u8 = 0x45;
pub(super) const UBYTE: u8 = 0x50;
pub(super) const BYTE: u8 = 0x51;
pub(super) const UINT_8: u8 = 0x52;
pub(super) const ULONG_8: u8 = 0x53;
pub(super) const INT_8: u8 = 0x54;
pub(super) const LONG_8: u8 = 0x55;
pub(super) const BOOLEAN: u8 = 0x56;
pub(super) const USHORT: u8 = 0x60;
pub(super) const SHORT: u8 = 0x61;
pub(super) const UINT: u8 = 0x70;
pub(super) const INT: u8 = 0x71;
pub(super) const FLOAT: u8 = 0x72;
pub(super) const CHAR: u8 = 0x73;
pub(super) const DECIMAL_32: u8 = 0x74;
pub(super) const ULONG: u8 = 0x80;
pub(super) const LONG: u8 = 0x81;
pub(super) const DOUBLE: u8 = 0x82;
pub(super) const TIMESTAMP: u8 = 0x83;
pub(super) const DECIMAL_64: u8 = 0x84;
pub(super) const DECIMAL_128: u8 = 0x94;
pub(super) const UUID: u8 = 0x98;
pub(super) const BINARY_8: u8 = 0xa0;
pub(super) const STRING_8: u8 = 0xa1;
pub(super) const SYMBOL_8: u8 = 0xa3;
pub(super) const BINARY: u8 = 0xb0;
pub(super) const STRING: u8 = 0xb1;
pub(super) const SYMBOL: u8 = 0xb3;
pub(super) const LIST_8: u8 = 0xc0;
pub(super) const MAP_8: u8 = 0xc1;
pub(super) const LIST: u8 = 0xd0;
pub(super) const MAP: u8 = 0xd1;
pub(super) const ARRAY_8: u8 = 0xe0;
pub(super) const ARRAY: u8 = 0xf0;

/// Set in the code of a sized encoding whose size and count take four bytes rather than one.
pub(super) const WIDE: u8 = 0x10;

macro_rules! encodings {
    ($($kind:ident: $widest:ident $($narrow:ident)*,)*) => {
        /// Returns the type that a format code encodes.
        #[inline]
        pub(super) fn type_of(code: u8) -> Option<Type> {
            static TYPES: [Option<Type>; 256] = {
                let mut types = [None; 256];
                $(
                    types[$widest as usize] = Some(Type::$kind);
                    $(types[$narrow as usize] = Some(Type::$kind);)*
                )*
                types
            };
            TYPES[usize::from(code)]
        }

        /// Returns the format code that can encode every value of a type.
        pub(super) fn widest(kind: Type) -> u8 {
            match kind {
                $(Type::$kind => $widest,)*
            }
        }
    };
}

encodings! {
    Null: NULL,
    Boolean: BOOLEAN TRUE FALSE,
    Ubyte: UBYTE,
    Ushort: USHORT,
    Uint: UINT UINT_8 UINT_0,
    Ulong: ULONG ULONG_8 ULONG_0,
    Byte: BYTE,
    Short: SHORT,
    Int: INT INT_8,
    Long: LONG LONG_8,
    Float: FLOAT,
    Double: DOUBLE,
    Decimal32: DECIMAL_32,
    Decimal64: DECIMAL_64,
    Decimal128: DECIMAL_128,
    Char: CHAR,
    Timestamp: TIMESTAMP,
    Uuid: UUID,
    Binary: BINARY BINARY_8,
    String: STRING STRING_8,
    Symbol: SYMBOL SYMBOL_8,
    List: LIST LIST_8 LIST_0,
    Map: MAP MAP_8,
    Array: ARRAY ARRAY_8,
    Described: DESCRIBED,
}
