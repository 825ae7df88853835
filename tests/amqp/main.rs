//! Tests AMQP against the real binary. Most tests work frame by frame, to cover what stock clients
//! cannot send or do not expose.

mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod flow;
mod links;
mod other_protocols;
mod peer;
mod stock_client;
mod transactions;
