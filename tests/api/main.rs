//! Tests the HTTP API against the real binary.

mod browsing;
mod client;
#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod declarations;
mod forms;
mod identity;
mod inputs;
mod jobs;
mod lists;
mod messaging;
mod monitoring;
mod moving;
mod names;
mod permissions;
mod reasons;
mod settings;
