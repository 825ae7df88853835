//! Tests OpenWire against the real binary, command by command. The tests in `interop-tests/activemq`
//! cover what a stock client does.

mod bad_input;
mod client;
#[path = "../common/mod.rs"]
mod common;
mod resources;
