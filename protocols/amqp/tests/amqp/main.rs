//! Tests the codec against an independent implementation (fe2o3), and the state machines by
//! connecting them in memory.

mod broker;
mod connection;
mod messages;
mod performatives;
mod transport;
mod values;

use ferrymq_amqp::codec::Encode;
use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    bytes
}
