//! AMQP 1.0 for FerryMQ. This crate does no I/O, uses no async runtime and reads no clock.
//!
//! - [`codec`] reads and writes types, frames and performatives.
//! - [`transport`] is either end of a connection: SASL, sessions, links, credit and settlement.
//! - [`message`] reads and writes the sections of a message, and [`FORMAT`] shows them as the JMS
//!   model.
//! - [`Connection`] is the broker's side: it turns links and transfers into the router's commands.
//! - [`Bridge`] is the client that a bridge uses to connect to a remote broker.
//!
//! Section numbers in comments are those of the OASIS standard.

mod bridge;
pub mod codec;
mod connection;
pub mod message;
pub mod transport;

pub use bridge::Bridge;
pub use connection::Connection;
pub use message::format::FORMAT;
