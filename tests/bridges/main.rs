//! Tests bridges between two FerryMQ brokers, in both protocols and both directions.

#[path = "../common/mod.rs"]
mod common;
mod failures;
mod fixture;
mod forwarding;
mod heartbeats;
mod mock;
mod queue_arguments;
mod refusals;
mod settings;
