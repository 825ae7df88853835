//! Tests of the plain and typed JSON forms.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uuid::Uuid;

use super::*;
use crate::{Condition, Limits, Refusal, Type};

fn written(value: &Value<'_>, form: Form) -> String {
    let mut json = Vec::new();
    write(&mut json, value, form);
    String::from_utf8(json).unwrap()
}

fn parsed(json: &str, form: Form) -> Result<Value<'_>, Refusal> {
    read(json.as_bytes(), form, &Limits::default())
}

fn string(text: &str) -> Value<'_> {
    Value::String(text.into())
}

#[test]
fn each_type_has_its_plain_and_its_typed_form() {
    let point = Box::new((Value::Symbol("p".into()), Value::List(vec![Value::Boolean(true)])));
    let uuid = "\"00000000-0000-0000-0000-000000000001\"";
    for (value, plain, typed) in [
        (Value::Null, "null", "null"),
        (Value::Short(-7), "-7", r#"{"short":-7}"#),
        (Value::Ulong(u64::MAX), "18446744073709551615", r#"{"ulong":"18446744073709551615"}"#),
        (Value::Float(0.1), "0.1", r#"{"float":0.1}"#),
        (Value::Double(2.0), "2.0", r#"{"double":2.0}"#),
        (Value::Double(f64::NEG_INFINITY), r#""-Infinity""#, r#"{"double":"-Infinity"}"#),
        (Value::Timestamp(5), "5", r#"{"timestamp":5}"#),
        (Value::Uuid(Uuid::from_u128(1)), uuid, &format!("{{\"uuid\":{uuid}}}")),
        (Value::Binary(b"\0\xff".into()), r#""AP8=""#, r#"{"binary":"AP8="}"#),
        (Value::Array(Type::Int, vec![Value::Int(7)]), "[7]", r#"{"array":["int",[{"int":7}]]}"#),
        (
            Value::Map(vec![(Value::Int(1), string("a"))]),
            r#"{"1":"a"}"#,
            r#"{"map":[[{"int":1},"a"]]}"#,
        ),
        (
            Value::Described(point),
            r#"{"descriptor":"p","value":[true]}"#,
            r#"{"described":[{"symbol":"p"},[true]]}"#,
        ),
    ] {
        assert_eq!(written(&value, Form::Plain), plain);
        assert_eq!(written(&value, Form::Typed), typed);
        assert_eq!(parsed(typed, Form::Typed), Ok(value));
    }
    assert_eq!(written(&Value::Float(f32::NAN), Form::Plain), r#""NaN""#);
}

#[test]
fn a_plain_number_takes_the_first_type_that_holds_it_and_keys_keep_their_order() {
    let json = r#"{"z":2147483647,"y":-2147483649,"x":9223372036854775808,"w":1.0,
        "\"123456789012345678901234567890":1e30}"#;
    let entries = vec![
        (string("z"), Value::Int(i32::MAX)),
        (string("y"), Value::Long(-2_147_483_649)),
        (string("x"), Value::Ulong(1 << 63)),
        (string("w"), Value::Double(1.0)),
        (string("\"123456789012345678901234567890"), Value::Double(1e30)),
    ];
    assert_eq!(parsed(json, Form::Plain), Ok(Value::Map(entries)));
}

#[test]
fn what_cannot_be_read_whole_is_refused_with_the_cause() {
    for (form, json, cause) in [
        (Form::Plain, r#"{"a":1,"\u0061":2}"#, r#"key "a" is repeated"#),
        (Form::Plain, r#"["\\",18446744073709551616]"#, "64 bits"),
        (Form::Plain, "-9223372036854775809", "64 bits"),
        (Form::Plain, "{} x", "trailing characters at line 1 column 4"),
        (Form::Typed, r#"{"map":[[{"int":1},1],[{"int":1},2]]}"#, "is repeated"),
        (Form::Typed, r#"{"map":[[1]]}"#, "array of two"),
        (Form::Typed, r#"{"byte":128}"#, "no byte"),
        (Form::Typed, r#"{"long":9007199254740993.0}"#, "no long"),
        (Form::Typed, r#"{"float":1e300}"#, "no float"),
        (Form::Typed, r#"{"symbol":"é"}"#, "no symbol"),
        (Form::Typed, r#"{"integer":1}"#, "not the name of a type"),
        (Form::Typed, r#"{"int":1,"long":1}"#, "one key"),
        (Form::Typed, r#"{"array":["int",["a"]]}"#, "another type"),
    ] {
        let reason = parsed(json, form).unwrap_err().reason;
        assert!(reason.contains(cause), "{json}: {reason}");
    }
}

#[test]
fn a_map_fits_plain_json_unless_it_would_lose_an_entry() {
    let map = |keys: [Value<'static>; 2]| {
        Value::List(vec![Value::Map(keys.map(|key| (key, Value::Null)).into())])
    };
    assert!(fits_plain(&map([Value::Int(1), string("2")])));
    assert!(!fits_plain(&map([Value::Int(1), string("1")])));
    assert!(!fits_plain(&map([Value::List(vec![]), string("1")])));
}

#[test]
fn the_limits_hold_exactly() {
    let limits = Limits { elements: 200, ..Limits::default() };
    let condition =
        |json: String, form| read(json.as_bytes(), form, &limits).err().map(|r| r.condition);
    let lists = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let maps = |depth| r#"{"map":[["k","#.repeat(depth) + "1" + &"]]}".repeat(depth);
    let nulls = |count| format!("[{}]", vec!["null"; count].join(","));
    for (extra, expected) in [(0, None), (1, Some(Condition::LimitExceeded))] {
        assert_eq!(condition(lists(64 + extra), Form::Plain), expected);
        assert_eq!(condition(maps(64 + extra), Form::Typed), expected);
        assert_eq!(condition(nulls(200 + extra), Form::Plain), expected);
    }
}

fn value() -> impl Strategy<Value = Value<'static>> {
    let simple = prop_oneof![
        any::<u8>().prop_map(Value::Ubyte),
        any::<u32>().prop_map(Value::Uint),
        any::<i64>().prop_map(Value::Long),
        any::<i64>().prop_map(Value::Timestamp),
        any::<f32>().prop_map(Value::Float),
        any::<f64>().prop_map(Value::Double),
        any::<[u8; 8]>().prop_map(Value::Decimal64),
        any::<char>().prop_map(Value::Char),
        any::<String>().prop_map(|text| Value::String(text.into())),
        any::<Vec<u8>>().prop_map(|bytes| Value::Binary(bytes.into())),
    ];
    simple.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
            inner.clone().prop_map(|value| Value::Array(value.kind(), vec![value; 2])),
            (inner.clone(), inner.clone()).prop_map(|entry| Value::Map(vec![entry])),
            (inner.clone(), inner).prop_map(|parts| Value::Described(Box::new(parts))),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_typed_form_keeps_any_value(value in value()) {
        let json = written(&value, Form::Typed);
        prop_assert_eq!(parsed(&json, Form::Typed), Ok(value));
    }

    #[test]
    fn the_plain_form_of_any_value_can_be_read(value in value()) {
        let json = written(&value, Form::Plain);
        prop_assert!(parsed(&json, Form::Plain).is_ok(), "{json}");
    }
}
