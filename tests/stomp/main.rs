//! Tests STOMP against the real binary, frame by frame.

mod artemis_names;
mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod extension_headers;
mod lenient_input;
mod protocol;
mod subscriptions;
