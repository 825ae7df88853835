//! Benchmarks of compiling selectors, and of evaluating them on a message with twenty properties.

use divan::{Bencher, black_box};
use ferrymq_jms::{Conversion, Limits, Message, Selector, SelectorInput};

use crate::samples::Sample;

/// Each of these selectors matches the sample message.
const SELECTORS: [&str; 6] = [
    "JMSPriority > 3",
    "p00 = '0'",
    "p19 = '19'",
    "p12 LIKE '1_'",
    "p07 IN ('1', '3', '5', '7')",
    "p01 * 2 < p05 AND (p02 = 'x' OR p09 BETWEEN 5 AND 10)",
];

#[divan::bench(args = SELECTORS)]
fn compile(text: &str) -> Selector {
    let selector = Selector::parse(black_box(text), Conversion::AllStrings, &Limits::default());
    selector.expect("the selector is valid").expect("the selector is not blank")
}

/// Measures one evaluation, including the parsing that a message's first selector causes.
fn bench_match(bencher: Bencher, text: &str, message: &Message) {
    let selector = compile(text);
    bencher.counter(1usize).bench_local(|| {
        assert!(selector.matches(&SelectorInput::new(black_box(message), 0)));
    });
}

#[divan::bench(args = SELECTORS)]
fn on_stomp(bencher: Bencher, text: &str) {
    bench_match(bencher, text, &Sample::Properties.over_stomp()[0]);
}

#[divan::bench(args = SELECTORS)]
fn on_amqp(bencher: Bencher, text: &str) {
    bench_match(bencher, text, &Sample::Properties.over_amqp()[0]);
}

/// Measures 100 selectors that share one parsed message, as the subscribers of a topic do.
#[divan::bench]
fn a_hundred_on_one_message(bencher: Bencher) {
    let selectors: Vec<_> = (0..100).map(|value| compile(&format!("p19 = '{value}'"))).collect();
    let messages = Sample::Properties.over_amqp();
    bencher.counter(selectors.len()).bench_local(|| {
        let input = SelectorInput::new(black_box(&messages[0]), 0);
        assert_eq!(selectors.iter().filter(|selector| selector.matches(&input)).count(), 1);
    });
}
