//! Tests that drive a STOMP connection in memory, against a fake router that records its commands.

mod bodies;
mod headers;
mod memory;
mod order;
mod peer;
mod queue_arguments;
mod subscribe;
