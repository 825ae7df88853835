//! Example selectors with their expected results or errors.

use super::*;
use crate::{Id, ReplyTo};

#[track_caller]
fn check(cases: &[(&str, &[Property<'static>], Option<bool>)]) {
    for (text, properties, expected) in cases {
        assert_eq!(truth(text, properties), *expected, "{text} of {properties:?}");
    }
}

#[track_caller]
fn check_true(input: &SelectorInput<'_>, texts: &[&str]) {
    for text in texts {
        assert!(compile(text).matches(input), "{text}");
    }
}

#[test]
fn unlike_types_compare_false_and_numbers_are_promoted() {
    check(&[
        ("n > 1", &[string("n", "5")], F),
        ("n <> 5", &[string("n", "x")], F),
        ("NOT (n = 5)", &[string("n", "x")], T),
        ("n = 3.0", &[typed("n", Value::Byte(3))], T),
        ("f = 0.1", &[typed("f", Value::Float(0.1))], F),
        ("f = 0.1f", &[typed("f", Value::Float(0.1))], T),
        ("n = 9007199254740992", &[typed("n", Value::Long(9_007_199_254_740_993))], F),
        ("n > 9e18", &[typed("n", Value::Ulong(u64::MAX))], T),
        ("n = 5", &[typed("n", Value::Timestamp(5))], T),
        ("n <> n AND NOT n >= n", &[typed("n", Value::Double(f64::NAN))], T),
        ("s = 'a'", &[typed("s", Value::Symbol("a".into()))], T),
        ("a < b OR a >= b", &[string("a", "a"), string("b", "b")], F),
        ("a < b OR a >= b", &[flag("a", false), flag("b", true)], F),
        ("b = b OR b IS NULL", &[typed("b", Value::Binary(b"a".into()))], F),
        ("n LIKE '5' OR n IN ('5')", &[int("n", 5)], F),
        ("JMSDeliveryMode = 2", &[], F),
    ]);
}

#[test]
fn a_negated_operator_is_false_of_a_value_of_the_wrong_type() {
    let others =
        [Value::Int(0), Value::Double(0.5), Value::Boolean(true), Value::Binary(b"b".into())];
    for value in others {
        let properties = [typed("p", value)];
        for text in ["p NOT IN ('a')", "p NOT LIKE 'a%'", "p <> 'a'", "JMSPriority NOT IN ('a')"] {
            check(&[(text, &properties, F)]);
        }
    }
    check(&[
        ("p NOT BETWEEN 1 AND 2", &[string("p", "b")], F),
        ("p NOT IN ('a') AND p NOT LIKE 'a%'", &[untyped("p", "0")], T),
        ("NOT (p IN ('a'))", &[int("p", 0)], T),
    ]);
}

#[test]
fn what_is_missing_is_unknown() {
    check(&[
        ("NOT (n = 5)", &[], U),
        ("a = b", &[], U),
        ("a = 1 OR b = 2", &[int("b", 2)], T),
        ("NOT (a = 1 AND b = 2)", &[int("b", 3)], T),
        ("n BETWEEN 1 AND x", &[int("n", 0)], F),
        ("n BETWEEN 1 AND x", &[int("n", 1)], U),
        ("s NOT IN ('a')", &[], U),
        ("s NOT LIKE 'a'", &[], U),
        ("n + 1 > 0", &[], U),
        ("n IS NULL", &[typed("n", Value::Null)], T),
        ("n IS NOT NULL", &[], F),
        ("NOT n", &[int("n", 0)], U),
    ]);
}

#[test]
fn operators_bind_as_in_sql() {
    check(&[
        ("a OR b AND c", &[flag("a", true), flag("b", false), flag("c", false)], T),
        ("NOT n = 1", &[int("n", 2)], T),
        ("n NOT BETWEEN 9 AND 1", &[int("n", 5)], T),
        ("n BETWEEN 5 AND 5 AND n != 6", &[int("n", 5)], T),
        ("n NOT BETWEEN 1 AND 2", &[string("n", "x")], F),
        ("2 + 3 * 4 = 14 AND 9 - 3 - 2 = 4 AND 24 / 4 * 2 = 12 AND -7 % 4 = -3", &[], T),
        ("- -n = +n AND -n * 2 = -6 AND 1 -1 = 0", &[int("n", 3)], T),
        ("(1 < 2) = TRUE", &[], T),
    ]);
}

#[test]
fn integers_neither_wrap_nor_divide_by_zero() {
    check(&[
        ("n / 2 = 4", &[int("n", 9)], T),
        ("n / 2. = 4.5", &[int("n", 9)], T),
        ("n / 0 > 1", &[int("n", 9)], U),
        ("n % 0 > 1", &[int("n", 9)], U),
        ("n / 0.0 > 1e308", &[int("n", 9)], T),
        ("n + 1 < 0", &[typed("n", Value::Long(i64::MAX))], U),
        ("-n > 0 OR n / -1 > 0", &[typed("n", Value::Long(i64::MIN))], U),
        ("n % -1 = 0 AND n = -9223372036854775808", &[typed("n", Value::Long(i64::MIN))], T),
    ]);
}

#[test]
fn literals_and_names_are_spelled_as_in_java() {
    let hyphenated = [int("a", 3), int("b", 2), int("a-b", 7)];
    check(&[
        ("n = 010", &[int("n", 8)], T),
        ("0x1F = 31 AND 0XfL = 15 AND 5L = 5 AND 0b11 = 3 AND 1_000 = 1000", &[], T),
        ("7. = 7 AND .5 = 0.5 AND 7E3 = 7000 AND 25e-1 = 2.5 AND 09.5 = 9.5 AND 2d = 2", &[], T),
        ("s = 'o''k' and S is null", &[string("s", "o'k")], T),
        ("s = '''' AND t = '' AND '\\' <> ''", &[string("s", "'"), string("t", "")], T),
        ("\tnotes\n=\r1\u{c}Or false", &[int("notes", 1)], T),
        ("$größe_2 = £", &[int("$größe_2", 1), int("£", 1)], T),
        ("a-b = 1", &hyphenated, T),
        ("\"a-b\" = 7 AND [a-b] = 7", &hyphenated, T),
        ("hyphenated_props:a-b = 7 AND a - b = 1", &hyphenated, T),
        ("hyphenated_props:no_hyphenated_props:a-b = 1", &hyphenated, T),
        ("hyphenated_props:not-found IS NULL AND \"in\" IS NULL", &[], T),
    ]);
}

#[test]
fn like_and_in_match_whole_strings() {
    check(&[
        ("s LIKE 'a.%'", &[string("s", "abc")], F),
        ("s LIKE '_!%' ESCAPE '!'", &[string("s", "é%")], T),
        ("s LIKE '_!%' ESCAPE '!'", &[string("s", "éa")], F),
        ("s LIKE 'a!!b!c!' ESCAPE '!'", &[string("s", "a!b!c!")], T),
        ("s LIKE 'a\\%'", &[string("s", "a\\b")], T),
        ("s LIKE 'a_b' AND s NOT LIKE 'A%'", &[string("s", "a\nb")], T),
        ("s LIKE 'ab%ba'", &[string("s", "aba")], F),
        ("s IN ('a', 'b') AND s NOT IN ('B', 'bb')", &[string("s", "b")], T),
    ]);
}

#[test]
fn like_finishes_where_backtracking_would_not() {
    let text = [string("s", &"a".repeat(100_000))];
    assert_eq!(truth(&format!("s LIKE '{}%b%'", "%a_".repeat(5000)), &text), F);
    assert_eq!(truth(&format!("s LIKE '%{}b%'", "a_".repeat(100)), &text), F);
}

#[test]
fn untyped_text_is_what_the_expression_needs() {
    check(&[
        ("n > 2 AND n = '2.5' AND n * 2 = 5 AND n LIKE '2%'", &[untyped("n", "2.5")], T),
        ("n BETWEEN 9 AND 11", &[untyped("n", " 010 ")], T),
        ("n = 9007199254740992", &[untyped("n", "9007199254740993")], F),
        ("a < b AND a <> b", &[untyped("a", "9"), untyped("b", "10")], T),
        ("a = b", &[untyped("a", "1"), untyped("b", "1.0")], F),
        ("a AND b = FALSE", &[untyped("a", "True"), untyped("b", "false")], T),
        ("n > 1", &[untyped("n", "Infinity")], T),
        ("n > 1", &[untyped("n", "inf")], U),
        ("NOT (n = 5)", &[untyped("n", "x")], U),
        ("NOT b", &[untyped("b", "no")], U),
    ]);
}

#[test]
fn typed_strings_convert_only_on_request() {
    check(&[
        ("convert_string_expressions:n > 2", &[string("n", "2.5")], T),
        ("convert_string_expressions:n > 2", &[string("n", "x")], F),
        ("convert_string_expressions:n = '2'", &[int("n", 2)], T),
        ("hyphenated_props:convert_string_expressions:a-b", &[string("a-b", "true")], T),
    ]);
    let message = message(fixed_format(Fields::default(), &[string("n", "5")]), persistent());
    for (text, expected) in [("n = 5", true), ("no_convert_string_expressions:n = 5", false)] {
        let selector =
            Selector::parse(text, Conversion::AllStrings, &Limits::default()).unwrap().unwrap();
        assert_eq!(selector.matches(&SelectorInput::new(&message, 0)), expected, "{text}");
        assert_eq!((selector.text(), selector.conversion()), (text, Conversion::AllStrings));
        assert_ne!(selector, compile(text));
    }
}

#[test]
fn headers_have_their_jms_and_artemis_names() {
    let fields = Fields {
        message_id: Some(Id::String("m".into())),
        correlation_id: Some(Id::Ulong(42)),
        reply_to: Some(ReplyTo { address: "replies".into(), kind: None }),
        subject: Some("car".into()),
        user_id: Some("ann".into()),
        group_id: Some("g".into()),
        group_sequence: Some(3),
        ..Fields::default()
    };
    let (timestamp, expires) = (Timestamp::from_millis(5), Timestamp::from_millis(6));
    let headers = Headers { priority: 7, timestamp, expires, ..persistent() };
    check_true(
        &SelectorInput::new(&message(fixed_format(fields, &[]), headers), 2),
        &[
            "JMSDeliveryMode = 'PERSISTENT' AND AMQDurable = 'DURABLE'",
            "JMSPriority = 7 AND AMQPriority = 7",
            "JMSTimestamp = 5 AND AMQTimestamp = 5 AND JMSExpiration = 6 AND AMQExpiration = 6",
            "JMSMessageID = 'ID:AMQP_NO_PREFIX:m' AND AMQUserID = JMSMessageID",
            "JMSCorrelationID = 'ID:AMQP_ULONG:42' AND JMSType = 'car' AND JMSXUserID = 'ann'",
            "JMSRedelivered AND JMSXDeliveryCount = 3",
            "JMSXGroupID = 'g' AND AMQGroupID = 'g' AND JMSXGroupSeq = 3",
            "JMSDestination = 'orders' AND AMQAddress = 'orders' AND JMSReplyTo = 'replies'",
            "AMQSize = 5 AND jmstype IS NULL",
        ],
    );
}

#[test]
fn headers_that_the_sender_left_out_have_defaults() {
    let format = fixed_format(Fields::default(), &[string("_AMQ_GROUP_ID", "g")]);
    check_true(
        &SelectorInput::new(&message(format, Headers::new(BodyType::Message, false)), 0),
        &[
            "JMSDeliveryMode = 'NON_PERSISTENT' AND AMQDurable = 'NON_DURABLE'",
            "JMSPriority = 4 AND JMSTimestamp = 1000 AND JMSExpiration = 0",
            "JMSMessageID = 'ID:ferrymq-7-9' AND JMSCorrelationID IS NULL AND JMSType IS NULL",
            "NOT JMSRedelivered AND JMSXDeliveryCount = 1",
            "JMSXGroupID = 'g' AND JMSXGroupSeq IS NULL",
        ],
    );
}

#[test]
fn a_message_is_read_once_and_only_on_demand() {
    let properties: Vec<_> = (0..100).map(|n| int(&format!("p{n}"), n)).collect();
    let format = fixed_format(Fields::default(), &properties);
    let message = message(format, persistent());
    let input = SelectorInput::new(&message, 0);
    let reads = || (format.property_reads.load(Relaxed), format.field_reads.load(Relaxed));
    check_true(&input, &["JMSPriority = 4 OR p0 = 0"]);
    assert_eq!(reads(), (0, 0));
    for n in 0..100 {
        check_true(&input, &[&format!("p{n} = {n} AND p{n}x IS NULL AND JMSType IS NULL")]);
    }
    assert_eq!(reads(), (1, 1));
}

#[test]
fn blank_text_is_no_selector() {
    assert_eq!(parse(""), Ok(None));
    assert_eq!(parse(" \t\n"), Ok(None));
}

#[test]
fn bad_syntax_is_refused_with_its_position() {
    assert_eq!(
        parse(" é = NULL").unwrap_err().reason,
        "invalid selector at position 6: expected a value, found \"NULL\""
    );
    for (text, position, expected) in [
        ("a =", 4, "a value"),
        ("a == 1", 4, "a value"),
        ("a = 1 AND", 10, "a value"),
        ("and = 1", 1, "a value"),
        ("a = ‘x’", 5, "a value"),
        ("a /* why = 1", 4, "a value"),
        ("hyphenated_props:", 18, "a value"),
        ("a = 1 b", 7, "an operator or the end"),
        ("1 < a < 3", 7, "an operator or the end"),
        ("XPATH '/a'", 7, "an operator or the end"),
        ("(a = 1", 7, "an operator or \")\""),
        ("a = 'x''", 9, "a closing quote"),
        ("[a = 1", 7, "\"]\""),
        ("a = 9223372036854775808", 5, "a number that"),
        ("a = 09", 5, "a number that"),
        ("a = 1e999", 5, "a number that"),
        ("a IS 1", 6, "NULL"),
        ("a NOT NULL", 7, "BETWEEN, IN or LIKE"),
        ("a BETWEEN 1 OR 2", 13, "AND"),
        ("a IN 'x'", 6, "\"(\""),
        ("a IN ()", 7, "a string"),
        ("a IN ('x', 1)", 12, "a string"),
        ("a LIKE b", 8, "a string"),
        ("a LIKE 'x' ESCAPE '!!'", 19, "a string of one character"),
        ("a + 1 IS NULL", 1, "the name"),
        ("'a' LIKE 'a'", 1, "the name"),
        ("a + 1", 1, "a condition"),
        ("('true')", 1, "a condition"),
        ("JMSPriority", 1, "a condition"),
        ("1 OR a", 1, "a condition"),
        ("a AND NOT 2", 11, "a condition"),
        ("a > 'x'", 5, "a number"),
        ("TRUE + 1 = 2", 1, "a number"),
        ("a BETWEEN 1 AND 'z'", 17, "a number"),
    ] {
        let refusal = parse(text).expect_err(text);
        let wanted = format!("position {position}: expected {expected}");
        assert!(refusal.reason.contains(&wanted), "{text}: {refusal}");
        assert_eq!(refusal.condition, Condition::Invalid);
    }
}

#[test]
fn size_and_nesting_are_limited() {
    let Limits { nesting, selector_size, .. } = Limits::default();
    let refused = |text: &str, limit: &str| {
        let refusal = parse(text).unwrap_err();
        assert_eq!(refusal.condition, Condition::LimitExceeded);
        assert!(refusal.reason.contains(limit), "{refusal}");
    };
    for (open, core, close, end) in [
        ("(", "TRUE", ")", ""),
        ("NOT ", "TRUE", "", ""),
        ("-", "n", "", " = 1"),
        ("FALSE OR TRUE AND TRUE = (", "TRUE", ")", ""),
        ("0 + 1 * (", "n", ")", " = 1"),
    ] {
        let nested = |depth| [&open.repeat(depth), core, &close.repeat(depth), end].concat();
        assert_eq!(truth(&nested(nesting), &[int("n", 1)]), T, "{open}");
        refused(&nested(nesting + 1), "limits.nesting");
    }
    refused(&"(".repeat(selector_size), "limits.nesting");
    assert_eq!(truth(&("a".repeat(selector_size)), &[]), U);
    refused(&"a".repeat(selector_size + 1), "limits.selector_size");
}

#[test]
fn twice_the_default_nesting_fits_an_ordinary_stack() {
    let limits = Limits { nesting: 128, ..Limits::default() };
    let run = move || {
        let parse = |text: &str| Selector::parse(text, Conversion::Untyped, &limits);
        let through_every_rule = "a OR b AND n BETWEEN 1 AND 1 + 1 * (".repeat(129);
        assert_eq!(parse(&through_every_rule).unwrap_err().condition, Condition::LimitExceeded);
        let deep = ["FALSE OR TRUE AND TRUE = (".repeat(128), ")".repeat(128)].join("TRUE");
        let message = message(fixed_format(Fields::default(), &[]), persistent());
        assert!(parse(&deep).unwrap().unwrap().matches(&SelectorInput::new(&message, 0)));
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(run).unwrap().join().unwrap();
}

#[test]
fn a_long_flat_expression_is_not_nesting() {
    let small_stack = std::thread::Builder::new().stack_size(128 << 10);
    let run = || {
        for (repeated, end) in
            [("(n=0)OR ", "n=1"), ("n>0 AND ", "n=1"), ("n+", "0=8000"), ("n*", "1=1")]
        {
            assert_eq!(truth(&(repeated.repeat(8000) + end), &[int("n", 1)]), T, "{repeated}");
        }
    };
    small_stack.spawn(run).unwrap().join().unwrap();
}

#[test]
fn a_block_comment_is_white_space_except_in_a_string() {
    let properties = [int("n", 6), string("s", "/* kept */")];
    for text in ["/* a */ /**/ n/* ' */ / /* b */2 = 3 /* c */", "s = '/* kept */'"] {
        assert_eq!(truth(text, &properties), T, "{text}");
    }
    for text in ["n = 6 /* open", "n = 1/**/2", "/* only a comment */"] {
        assert!(parse(text).is_err(), "{text}");
    }
}
