//! Benchmarks of frame encoding and decoding, and of validating a message for the router.

use bytes::BytesMut;
use divan::{Bencher, black_box};
use ferrymq_amqp::message::Inspection;
use ferrymq_jms::Limits;
use ferrymq_stomp::frame::{Decoder, Version, Writer};

use crate::amqp_fixture::AmqpFixture;
use crate::samples::{BATCH, Sample, now};
use crate::stomp_fixture::StompFixture;

fn stomp_wire(sample: Sample, count: usize) -> BytesMut {
    let mut wire = Vec::new();
    sample.write_stomp(&mut wire);
    wire.repeat(count)[..].into()
}

/// Measures splitting a byte stream into frames.
#[divan::bench(args = Sample::ALL, items_count = BATCH)]
fn stomp_decode(bencher: Bencher, sample: Sample) {
    let mut decoder = Decoder::new(Version::V1_2, &Limits::default());
    bencher.with_inputs(|| stomp_wire(sample, BATCH)).bench_local_refs(|wire| {
        while let Some(frame) = decoder.decode(wire).expect("the sample message is valid") {
            black_box(frame);
        }
    });
}

/// Measures decoding frames and validating their headers and bodies.
#[divan::bench(args = Sample::ALL, items_count = BATCH)]
fn stomp_accept(bencher: Bencher, sample: Sample) {
    let mut fixture = StompFixture::new();
    bencher.with_inputs(|| stomp_wire(sample, BATCH)).bench_local_refs(|wire| {
        assert_eq!(fixture.read(wire).len(), BATCH);
    });
}

#[divan::bench(args = Sample::ALL, items_count = 1usize)]
fn stomp_encode(bencher: Bencher, sample: Sample) {
    let mut decoder = Decoder::new(Version::V1_2, &Limits::default());
    let frame = decoder.decode(&mut stomp_wire(sample, 1)).expect("the sample message is valid");
    let frame = frame.expect("the sample is a complete frame");
    let headers: Vec<_> = frame.headers().map(|header| (header.name(), header.value())).collect();
    let mut out = Vec::new();
    bencher.bench_local(|| {
        out.clear();
        let mut writer = Writer::new(black_box(&mut out), Version::V1_2, frame.command());
        for (name, value) in black_box(&headers) {
            writer.header(name, value);
        }
        writer.body(frame.body());
    });
}

/// Measures extracting messages from transfer frames. The work does not depend on the content.
#[divan::bench(items_count = BATCH)]
fn amqp_decode(bencher: Bencher) {
    let sections = Sample::Bytes.amqp_sections();
    let sent = || {
        let mut fixture = AmqpFixture::new();
        fixture.send_batch(&sections);
        fixture.transfer();
        fixture
    };
    bencher.with_inputs(sent).bench_local_refs(|fixture| assert_eq!(fixture.receive(), BATCH));
}

/// Measures parsing and validating the sections of a message.
#[divan::bench(args = Sample::ALL, items_count = 1usize)]
fn amqp_accept(bencher: Bencher, sample: Sample) {
    let (sections, limits) = (sample.amqp_sections(), Limits::default());
    bencher.bench_local(|| {
        black_box(
            Inspection::of(black_box(&sections), &limits, now())
                .expect("the sample message is valid"),
        );
    });
}

#[divan::bench(items_count = BATCH)]
fn amqp_encode(bencher: Bencher) {
    let sections = Sample::Bytes.amqp_sections();
    bencher.with_inputs(AmqpFixture::new).bench_local_refs(|fixture| fixture.send_batch(&sections));
}
