//! Tests the commands and their settings. Commands that need a terminal or TLS are tested in
//! `interop-tests/test_command_line.py`.

#[path = "../common/mod.rs"]
mod common;
mod environment;
mod helpers;
mod managing;
mod messaging;
mod perf;
mod settings;
mod starting;
mod usage;
