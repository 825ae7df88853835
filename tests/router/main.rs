//! Tests message routing and the memory limit against the real binary.

mod ack_timeout;
#[allow(unused, reason = "the API tests use the rest")]
#[path = "../api/client.rs"]
mod api;
mod back_pressure;
#[path = "../common/mod.rs"]
mod common;
mod dead_letter_limits;
mod large_messages;
mod metadata;
mod multi_queue;
mod overflow;
mod paging;
#[allow(unused, reason = "the AMQP tests use the rest")]
#[path = "../amqp/peer.rs"]
mod peer;
mod priority;
mod queues;
mod quotas;
mod refusals;
mod retention;
mod schedule_limits;
mod schedules;
mod stalled_consumers;
