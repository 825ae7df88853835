//! Tests that the index leaves out no matching selector, and most of the others.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn index_of(texts: impl IntoIterator<Item = String>) -> SelectorIndex {
    let selectors: Vec<_> = texts.into_iter().map(|text| compile(&text)).collect();
    SelectorIndex::new(selectors.iter().map(Some))
}

fn candidates(index: &SelectorIndex, properties: &[Property<'static>]) -> Vec<usize> {
    let message = message(fixed_format(Fields::default(), properties), persistent());
    let mut found: Vec<_> = index.candidates(&SelectorInput::new(&message, 0)).collect();
    found.sort_unstable();
    found
}

#[test]
fn a_message_meets_only_the_selectors_that_name_its_value() {
    let forms: [fn(usize) -> String; 6] = [
        |n| format!("shard = '{n}'"),
        |n| format!("{n} = shard"),
        |n| format!("shard IN ('{n}', 'x{n}')"),
        |n| format!("shard = {n} OR shard = 'x{n}'"),
        |n| format!("kind = 'order' AND shard = {n} AND price > 10"),
        |n| format!("(shard = {n} AND price > 10) AND JMSPriority = 4"),
    ];
    for form in forms {
        let index = index_of((0..1000).map(form));
        assert_eq!(index.max_candidates(), 1, "{}", form(42));
        assert_eq!(candidates(&index, &[untyped("shard", "42"), string("kind", "order")]), [42]);
        assert_eq!(
            candidates(&index, &[untyped("shard", "none"), string("kind", "order")]),
            [0; 0]
        );
    }
}

#[test]
fn a_selector_that_needs_no_particular_value_is_always_a_candidate() {
    let many: Vec<_> = (0..65).map(|n| format!("'{n}'")).collect();
    let long_list = format!("a IN ({})", many.join(", "));
    let texts = ["a <> 1", "NOT a = 1", "a NOT IN ('x')", "a = 1 OR b = 1", "a = b", &long_list];
    assert_eq!(candidates(&index_of(texts.map(String::from)), &[]), [0, 1, 2, 3, 4, 5]);
}

/// Texts that are equal to one another under some conversion, or that nearly are.
const TEXTS: &[&str] = &["1", "01", " 1", "1.0", "0", "-0.0", "true", "TRUE", "NaN", "x", "X", ""];
const BEYOND_DOUBLES: i64 = (1 << 53) + 1;

fn conditions() -> impl Strategy<Value = String> {
    let quoted = || select(TEXTS).prop_map(|text| format!("'{text}'"));
    let bare = select(vec!["1", "1.0", "0", "-0.0", "TRUE", "FALSE", "9007199254740993", "b"]);
    let literal = prop_oneof![quoted(), bare.prop_map(String::from)];
    let test = prop_oneof![
        3 => literal.prop_map(|literal| format!("= {literal}")),
        1 => vec(quoted(), 1..4).prop_map(|list| format!("IN ({})", list.join(", "))),
        1 => select(vec!["<> 1", "NOT IN ('x')", "IS NULL"]).prop_map(String::from),
    ];
    let leaf =
        (select(vec!["a", "a", "b"]), test).prop_map(|(name, test)| format!("{name} {test}"));
    leaf.prop_recursive(2, 6, 3, |inner| {
        let joined = (vec(inner.clone(), 2..4), select(vec![" AND ", " OR "]));
        prop_oneof![
            4 => joined.prop_map(|(parts, word)| format!("({})", parts.join(word))),
            1 => inner.prop_map(|condition| format!("NOT ({condition})")),
        ]
    })
}

fn property(name: &'static str) -> impl Strategy<Value = Property<'static>> {
    use Value::{Boolean, Double, Int, Long, Null};
    let others = vec![
        Int(0),
        Int(1),
        Long(BEYOND_DOUBLES),
        Double(BEYOND_DOUBLES as f64),
        Double(1.0),
        Double(-0.0),
        Double(f64::NAN),
        Boolean(true),
        Null,
    ];
    prop_oneof![
        select(TEXTS).prop_map(move |text| string(name, text)),
        select(TEXTS).prop_map(move |text| untyped(name, text)),
        select(others).prop_map(move |value| typed(name, value)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_matching_selector_is_a_candidate_once(
        texts in vec((conditions(), select(vec![Conversion::Untyped, Conversion::AllStrings])), 1..20),
        properties in (property("a"), property("b")),
    ) {
        let parse = |(text, conversion): &(String, _)| Selector::parse(text, *conversion, &Limits::default());
        let selectors: Vec<_> = texts.iter().map(|text| parse(text).unwrap().unwrap()).collect();
        let index = SelectorIndex::new(selectors.iter().map(Some));
        let properties = <[_; 2]>::from(properties);
        let found = candidates(&index, &properties);
        prop_assert!(found.len() <= index.max_candidates());
        prop_assert!(found.is_sorted_by(|a, b| a < b));

        let message = message(fixed_format(Fields::default(), &properties), persistent());
        for (position, selector) in selectors.iter().enumerate() {
            let matches = selector.matches(&SelectorInput::new(&message, 0));
            prop_assert!(!matches || found.contains(&position), "{selector:?} was left out");
        }
    }
}
