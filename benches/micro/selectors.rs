//! Compiling selectors, and trying them on a message with twenty properties.

use divan::{Bencher, black_box};
use ferrymq_jms::{Conversion, Limits, Message, Selector, SelectorInput};

use crate::samples::Sample;

/// All are true of the message.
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
    selector.expect("it is valid").expect("it is not blank")
}

/// Reads the message anew each time, as its first selector does.
fn examine(bencher: Bencher, text: &str, message: &Message) {
    let selector = compile(text);
    bencher.counter(1usize).bench_local(|| {
        assert!(selector.matches(&SelectorInput::new(black_box(message), 0)));
    });
}

#[divan::bench(args = SELECTORS)]
fn on_stomp(bencher: Bencher, text: &str) {
    examine(bencher, text, &Sample::Properties.over_stomp()[0]);
}

#[divan::bench(args = SELECTORS)]
fn on_amqp(bencher: Bencher, text: &str) {
    examine(bencher, text, &Sample::Properties.over_amqp()[0]);
}

/// The subscribers of a topic share one reading of the message.
#[divan::bench]
fn a_hundred_on_one_message(bencher: Bencher) {
    let selectors: Vec<_> = (0..100).map(|value| compile(&format!("p19 = '{value}'"))).collect();
    let messages = Sample::Properties.over_amqp();
    bencher.counter(selectors.len()).bench_local(|| {
        let candidate = SelectorInput::new(black_box(&messages[0]), 0);
        assert_eq!(selectors.iter().filter(|selector| selector.matches(&candidate)).count(), 1);
    });
}
