//! Tests the encoding of values against fe2o3, and the limits on decoding.

use ferrymq_amqp::codec::{DecodeError, decode_value};
use ferrymq_jms::{Limits, Type, Value};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_amqp::Value as Theirs;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::Array;

use crate::{encoded, seeded};

fn decode(bytes: &[u8]) -> Result<Value<'_>, DecodeError> {
    let (rest, value) = decode_value(bytes, &Limits::default())?;
    assert!(rest.is_empty());
    Ok(value)
}

fn of_type(kind: u8) -> BoxedStrategy<Value<'static>> {
    let small = || prop_oneof![-200..300i64, any::<i64>()];
    match kind {
        0 => any::<bool>().prop_map(Value::Boolean).boxed(),
        1 => any::<u8>().prop_map(Value::Ubyte).boxed(),
        2 => any::<u16>().prop_map(Value::Ushort).boxed(),
        3 => small().prop_map(|n| Value::Uint(n as u32)).boxed(),
        4 => small().prop_map(|n| Value::Ulong(n as u64)).boxed(),
        5 => any::<i8>().prop_map(Value::Byte).boxed(),
        6 => any::<i16>().prop_map(Value::Short).boxed(),
        7 => small().prop_map(|n| Value::Int(n as i32)).boxed(),
        8 => small().prop_map(Value::Long).boxed(),
        9 => any::<f32>().prop_map(Value::Float).boxed(),
        10 => any::<f64>().prop_map(Value::Double).boxed(),
        11 => any::<[u8; 4]>().prop_map(Value::Decimal32).boxed(),
        12 => any::<[u8; 8]>().prop_map(Value::Decimal64).boxed(),
        13 => any::<[u8; 16]>().prop_map(Value::Decimal128).boxed(),
        14 => any::<char>().prop_map(Value::Char).boxed(),
        15 => any::<i64>().prop_map(Value::Timestamp).boxed(),
        16 => any::<u128>().prop_map(|n| Value::Uuid(uuid::Uuid::from_u128(n))).boxed(),
        17 => vec(any::<u8>(), 0..300).prop_map(|bytes| Value::Binary(bytes.into())).boxed(),
        18 => text(' '..='\u{500}').prop_map(|text| Value::String(text.into())).boxed(),
        19 => text('!'..='~').prop_map(|text| Value::Symbol(text.into())).boxed(),
        _ => Just(Value::Null).boxed(),
    }
}

fn text(letters: std::ops::RangeInclusive<char>) -> impl Strategy<Value = String> {
    vec(prop::char::range(*letters.start(), *letters.end()), 0..280).prop_map(String::from_iter)
}

pub(crate) fn simple() -> impl Strategy<Value = Value<'static>> {
    (0..21u8).prop_flat_map(of_type)
}

/// Generates every kind of value that both codecs can represent.
pub(crate) fn value() -> impl Strategy<Value = Value<'static>> {
    // In an array, serde_amqp sizes a string in characters rather than bytes.
    let ascii = || text(' '..='~').prop_map(|text| Value::String(text.into())).boxed();
    let element = move |kind| if kind == 18 { ascii() } else { of_type(kind) };
    let array = (0..20u8).prop_flat_map(move |kind| vec(element(kind), 1..5));
    let array = array.prop_map(|values| Value::Array(values[0].kind(), values));
    prop_oneof![4 => simple(), 1 => array].prop_recursive(4, 40, 6, |inner| {
        let keyed = |(index, value)| (Value::String(format!("key {index}").into()), value);
        prop_oneof![
            vec(inner.clone(), 0..6).prop_map(Value::List),
            vec(inner.clone(), 0..6).prop_map(move |values| {
                Value::Map(values.into_iter().enumerate().map(keyed).collect())
            }),
            (prop_oneof![of_type(4), of_type(19)], inner)
                .prop_map(|described| Value::Described(Box::new(described))),
        ]
    })
}

pub(crate) fn theirs(value: &Value<'_>) -> Theirs {
    match value.clone() {
        Value::Null => Theirs::Null,
        Value::Boolean(value) => Theirs::Bool(value),
        Value::Ubyte(n) => Theirs::Ubyte(n),
        Value::Ushort(n) => Theirs::Ushort(n),
        Value::Uint(n) => Theirs::Uint(n),
        Value::Ulong(n) => Theirs::Ulong(n),
        Value::Byte(n) => Theirs::Byte(n),
        Value::Short(n) => Theirs::Short(n),
        Value::Int(n) => Theirs::Int(n),
        Value::Long(n) => Theirs::Long(n),
        Value::Float(n) => Theirs::Float(n.into()),
        Value::Double(n) => Theirs::Double(n.into()),
        Value::Decimal32(bits) => Theirs::Decimal32(bits.into()),
        Value::Decimal64(bits) => Theirs::Decimal64(bits.into()),
        Value::Decimal128(bits) => Theirs::Decimal128(bits.into()),
        Value::Char(character) => Theirs::Char(character),
        Value::Timestamp(millis) => Theirs::Timestamp(millis.into()),
        Value::Uuid(uuid) => Theirs::Uuid(uuid.into_bytes().into()),
        Value::Binary(octets) => Theirs::Binary(octets.into_owned().into()),
        Value::String(text) => Theirs::String(text.into()),
        Value::Symbol(text) => Theirs::Symbol((*text).into()),
        Value::List(values) => Theirs::List(values.iter().map(theirs).collect()),
        Value::Map(entries) => {
            Theirs::Map(entries.iter().map(|(key, value)| (theirs(key), theirs(value))).collect())
        }
        Value::Array(_, values) => Theirs::Array(Array(values.iter().map(theirs).collect())),
        Value::Described(described) => {
            let descriptor = match &described.0 {
                Value::Ulong(code) => Descriptor::Code(*code),
                name => Descriptor::Name(name.to_string().into()),
            };
            Theirs::Described(Box::new(Described { descriptor, value: theirs(&described.1) }))
        }
    }
}

/// Overwrites a few bytes, and sometimes removes the last one.
pub(crate) fn mutated(bytes: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let changes = vec(any::<(prop::sample::Index, u8)>(), 1..4);
    (bytes, changes, 0..4usize).prop_map(|(mut bytes, changes, cut)| {
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(bytes.len().saturating_sub(cut / 3));
        bytes
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn fe2o3_reads_the_values_that_we_write(value in value()) {
        let read: Theirs = serde_amqp::from_slice(&encoded(&value)).unwrap();
        prop_assert_eq!(read, theirs(&value));
    }

    #[test]
    fn we_read_the_values_that_fe2o3_writes(value in value()) {
        let bytes = serde_amqp::to_vec(&theirs(&value)).unwrap();
        prop_assert_eq!(decode(&bytes), Ok(value));
    }

    #[test]
    fn no_part_of_a_value_reads_as_a_value(value in value(), cut: prop::sample::Index) {
        let bytes = encoded(&value);
        prop_assert_eq!(decode(&bytes[..cut.index(bytes.len())]), Err(DecodeError::Truncated));
    }

    #[test]
    fn any_bytes_are_refused_or_read_as_a_value_that_we_can_write(
        bytes in prop_oneof![vec(any::<u8>(), 0..40), mutated(value().prop_map(|v| encoded(&v)))],
    ) {
        if let Ok((_, value)) = decode_value(&bytes, &Limits::default()) {
            let written = encoded(&value);
            prop_assert_eq!(encoded(&decode(&written).unwrap()), written);
        }
    }
}

#[test]
fn arrays_of_every_shape_survive() {
    let described = |n| Value::Described(Box::new((Value::Symbol("d".into()), Value::Int(n))));
    let ints = Value::Array(Type::Int, vec![Value::Int(1)]);
    for (kind, values) in [
        (Type::Uuid, vec![]),
        (Type::String, vec![Value::String("é".into()); 2]),
        (Type::Null, vec![Value::Null; 3]),
        (Type::Described, vec![described(1), described(1000)]),
        (Type::List, vec![Value::List(vec![]), Value::List(vec![described(1)])]),
        (Type::Map, vec![Value::Map(vec![(Value::Null, ints.clone())])]),
        (Type::Array, vec![ints, Value::Array(Type::Long, vec![])]),
    ] {
        let array = Value::Array(kind, values);
        assert_eq!(decode(&encoded(&array)), Ok(array));
    }
    let narrow = [0xe0, 7, 2, 0x00, 0x53, 9, 0x52, 1, 2];
    let nine = |n| Value::Described(Box::new((Value::Ulong(9), Value::Uint(n))));
    assert_eq!(decode(&narrow), Ok(Value::Array(Type::Described, vec![nine(1), nine(2)])));
}

#[test]
fn limits_hold_exactly() {
    let nested = |depth| encoded(&(0..depth).fold(Value::Null, |v, _| Value::List(vec![v])));
    assert_eq!(decode(&nested(64)).map(drop), Ok(()));
    assert_eq!(decode(&nested(65)), Err(DecodeError::Nesting(64)));
    assert_eq!(decode(&[0; 100_000]), Err(DecodeError::Nesting(64)));

    let nulls = |count: u32| [&[0xf0, 0, 0, 0, 5][..], &count.to_be_bytes(), &[0x40]].concat();
    assert_eq!(decode(&nulls(1_000_000)).map(drop), Ok(()));
    for count in [1_000_001, u32::MAX] {
        assert_eq!(decode(&nulls(count)), Err(DecodeError::Elements(1_000_000)));
    }
}

#[test]
fn a_long_descriptor_cannot_be_multiplied_by_an_array() {
    let descriptor = encoded(&Value::Symbol("d".repeat(64_000).into()));
    let content = [&10_000u32.to_be_bytes()[..], &[0], &descriptor, &[0x40]].concat();
    let array = [&[0xf0][..], &(content.len() as u32).to_be_bytes(), &content].concat();
    assert_eq!(decode(&array), Err(DecodeError::Elements(1_000_000)));
}

#[test]
fn each_fault_is_named() {
    for (bytes, cause) in [
        (&[0x01][..], "0x01 is not a format code"),
        (&[0x57, 0], "0x57 is not a format code"),
        (&[0xe0, 2, 0, 0x4f], "0x4f is not a format code"),
        (&[0xb0, 0xff, 0xff, 0xff, 0xff], "more bytes than there are"),
        (&[0xc0, 2, 2, 0x40], "more bytes than there are"),
        (&[0xc0, 3, 1, 0x40, 0x40], "more bytes than its elements take"),
        (&[0xc1, 2, 1, 0x40], "key without a value"),
        (&[0xa1, 1, 0xff], "not UTF-8"),
        (&[0x56, 2], "neither 0 nor 1"),
        (&[0x73, 0, 0, 0xd8, 0], "not a Unicode character"),
    ] {
        let error = decode(bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{bytes:02x?}: {error}");
    }
}
