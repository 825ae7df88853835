//! STOMP 1.0 to 1.2 for FerryMQ. This crate does no I/O.
//!
//! - [`frame`] is the codec.
//! - A [`Connection`] turns a client's frames into commands for the router, and the router's
//!   deliveries into `MESSAGE` frames.
//! - A message is stored as the `SEND` frame that it arrived in. The router and the other protocols
//!   read it through one of the [`FORMATS`].
//! - A [`Bridge`] is a STOMP client that connects to another broker.

mod bridge;
mod connection;
mod dialect;
pub mod frame;
mod message;
mod queue_arguments;
mod values;

pub use bridge::Bridge;
pub use connection::Connection;
pub use dialect::Dialect;
pub use message::{FORMATS, read_send, write_message};
pub use queue_arguments::read_queue_arguments;
