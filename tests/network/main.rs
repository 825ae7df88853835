//! Tests of brokers that are joined as the nodes of a network.

#[path = "../common/mod.rs"]
mod common;
mod failures;
mod fixture;
mod joining;
mod queues;
mod topics;
