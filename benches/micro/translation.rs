//! Benchmarks of encoding a routed message for a consumer, for all four pairs of protocols.
//!
//! Each iteration uses new messages, because a message caches its translation.

use divan::{Bencher, black_box};
use ferrymq_amqp::message::Renderer;
use ferrymq_jms::Message;

use crate::samples::{BATCH, Sample, now};
use crate::stomp_fixture::StompFixture;

fn to_stomp(bencher: Bencher, batch: impl Fn() -> Vec<Message>) {
    let mut fixture = StompFixture::new();
    bencher.counter(BATCH).with_inputs(batch).bench_local_refs(|messages| {
        assert!(fixture.deliver(messages) > BATCH * 1024);
    });
}

fn to_amqp(bencher: Bencher, batch: impl Fn() -> Vec<Message>) {
    let (mut renderer, mut out) = (Renderer::default(), Vec::new());
    bencher.counter(BATCH).with_inputs(batch).bench_local_refs(|messages| {
        out.clear();
        for message in messages {
            renderer.render(message, 0, now(), |payload| {
                out.extend_from_slice(payload.head);
                out.extend_from_slice(payload.tail);
            });
        }
        black_box(&out);
    });
}

#[divan::bench(args = Sample::ALL)]
fn stomp_to_stomp(bencher: Bencher, sample: Sample) {
    to_stomp(bencher, || sample.over_stomp());
}

#[divan::bench(args = Sample::ALL)]
fn amqp_to_stomp(bencher: Bencher, sample: Sample) {
    to_stomp(bencher, || sample.over_amqp());
}

#[divan::bench(args = Sample::ALL)]
fn stomp_to_amqp(bencher: Bencher, sample: Sample) {
    to_amqp(bencher, || sample.over_stomp());
}

#[divan::bench(args = Sample::ALL)]
fn amqp_to_amqp(bencher: Bencher, sample: Sample) {
    to_amqp(bencher, || sample.over_amqp());
}
