//! Property tests that compare generated selectors with simple reference implementations.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

/// A reference implementation of `LIKE` without escapes, by dynamic programming over prefixes.
fn like(pattern: &str, text: &str) -> bool {
    let text: Vec<_> = text.chars().collect();
    let mut matched: Vec<_> = (0..=text.len()).map(|length| length == 0).collect();
    for symbol in pattern.chars() {
        let extends = |length: usize| match symbol {
            '%' => matched[..=length].contains(&true),
            _ => length > 0 && matched[length - 1] && [text[length - 1], '_'].contains(&symbol),
        };
        matched = (0..=text.len()).map(extends).collect();
    }
    matched[text.len()]
}

fn text_of(
    alphabet: &str,
    length: std::ops::Range<usize>,
) -> impl Strategy<Value = String> + use<> {
    vec(select(alphabet.chars().collect::<Vec<_>>()), length).prop_map(String::from_iter)
}

/// Generates conditions with their expected result: 0 for false, 1 for unknown and 2 for true, so
/// that AND is the minimum and OR the maximum. They assume a message in which `t` is true, `f` is
/// false and `n` is 1.
fn conditions() -> impl Strategy<Value = (String, u8)> {
    let leaves = [("f", 0), ("n > 1", 0), ("u", 1), ("u = n", 1), ("t", 2), ("u IS NULL", 2)];
    let leaves = select(leaves.to_vec()).prop_map(|(text, truth)| (text.to_owned(), truth));
    leaves.prop_recursive(4, 40, 4, |inner| {
        let negated = inner.clone().prop_map(|(text, truth)| (format!("NOT {text}"), 2 - truth));
        let unbracketed = vec(vec(inner, 1..4), 1..4).prop_map(|alternatives| {
            let all = |parts: Vec<(String, u8)>| {
                let (texts, truths): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
                (texts.join(" AND "), truths.into_iter().min().unwrap())
            };
            let (texts, truths): (Vec<_>, Vec<_>) = alternatives.into_iter().map(all).unzip();
            (format!("({})", texts.join(" OR ")), truths.into_iter().max().unwrap())
        });
        prop_oneof![negated, unbracketed]
    })
}

/// Checks that `text` either parses and can be evaluated, or is refused with a position.
fn check_no_panic(text: &str) {
    match parse(text) {
        Ok(Some(_)) => drop(truth(text, &[typed("n", Value::Long(i64::MIN)), untyped("s", "é1")])),
        Ok(None) => assert!(text.trim().is_empty()),
        Err(refusal) => assert!(refusal.reason.contains("at position "), "{refusal}"),
    }
}

const FRAGMENTS: &str = "n s u JMSType AND OR NOT IS NULL IN LIKE ESCAPE BETWEEN TRUE ( ) , = <> \
    < >= + - * / % 0 1 -1 0x 0b 1e . 9223372036854775807 ' '%_é' '_' \" [ ] é hyphenated_props:";

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn like_agrees_with_the_reference(pattern in text_of("aé_%%", 0..9), text in text_of("aaé😀", 0..9)) {
        let found = truth(&format!("s LIKE '{pattern}'"), &[string("s", &text)]);
        prop_assert_eq!(found, Some(like(&pattern, &text)));
    }

    #[test]
    fn like_finds_runs_longer_than_a_word(
        run in text_of("aaé_", 60..140),
        before in text_of("aé", 0..4),
        damage in 0..280_usize,
    ) {
        let filled = run.chars().enumerate().map(|(at, c)| if c == '_' || at == damage { 'x' } else { c });
        let text: String = before.chars().chain(filled).chain(['z']).collect();
        let pattern = format!("%{run}%z");
        let found = like::Pattern::new(&pattern, None).matches(&text);
        prop_assert_eq!(found, like(&pattern, &text));
    }

    #[test]
    fn an_escaped_pattern_matches_only_itself(own in text_of("a_%!", 0..4), text in text_of("a_%!", 0..4)) {
        let escaped = own.replace('!', "!!").replace('_', "!_").replace('%', "!%");
        let selector = format!("s LIKE '{escaped}' ESCAPE '!'");
        prop_assert_eq!(truth(&selector, &[string("s", &own)]), T);
        prop_assert_eq!(truth(&selector, &[string("s", &text)]), Some(own == text));
    }

    #[test]
    fn logic_has_three_values((text, expected) in conditions()) {
        let found = truth(&text, &[flag("t", true), flag("f", false), int("n", 1)]);
        prop_assert_eq!(found, [F, U, T][usize::from(expected)]);
    }

    #[test]
    fn arbitrary_text_never_panics(characters in vec(any::<char>(), 0..12)) {
        check_no_panic(&String::from_iter(characters));
    }

    #[test]
    fn arbitrary_tokens_never_panic(
        tokens in vec(select(FRAGMENTS.split(' ').collect::<Vec<_>>()), 0..6),
        start in select(vec!["", "n ", "n = ", "s LIKE "]),
    ) {
        check_no_panic(&[start, &tokens.join(" ")].concat());
        check_no_panic(&[start, &tokens.concat()].concat());
    }
}
