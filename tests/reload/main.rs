//! Tests reloads of the settings file. Those on replicas and on a standby are in
//! `interop-tests/test_reload.py`.

#[allow(dead_code, reason = "these tests use a part of the client")]
#[path = "../api/client.rs"]
mod client;
mod command;
#[path = "../common/mod.rs"]
mod common;
mod connections;
mod destinations;
mod files;
mod fixture;
