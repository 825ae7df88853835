//! STOMP 1.0 to 1.2 for FerryMQ, free of I/O.
//!
//! [`frame`] is the codec. A [`Connection`] turns a client's frames into commands for the router,
//! and deliveries into `MESSAGE` frames. A message keeps the `SEND` frame that it arrived as,
//! which one of the [`FORMATS`] reads as the JMS model for everyone else. A [`Bridge`] is a
//! client of another broker.

mod bridge;
mod connection;
mod dialect;
pub mod frame;
mod message;
mod values;

pub use bridge::Bridge;
pub use connection::Connection;
pub use dialect::Dialect;
pub use message::{FORMATS, read_send, write_message};
