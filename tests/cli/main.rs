//! The commands and their settings. Those that need a terminal or TLS are tested in
//! `interop-tests/test_command_line.py`.

#[path = "../common/mod.rs"]
mod common;
mod environment;
mod managing;
mod messaging;
mod perf;
mod rig;
mod settings;
mod starting;
mod usage;
