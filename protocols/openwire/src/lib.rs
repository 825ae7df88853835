//! OpenWire, the protocol of ActiveMQ Classic's clients, for FerryMQ. This crate does no I/O.
//!
//! - [`codec`] reads and writes wire versions 9 to 12 in the loose encoding, without the cache.
//!   Every client accepts that encoding when the broker asks for it, and it has no state, so a
//!   stored message can be read on its own.
//! - A [`Connection`] turns a client's commands into commands for the router, and the router's
//!   deliveries into dispatches.
//! - A message is stored as the frame that it arrived in. The router and the other protocols read it
//!   through one of the [`FORMATS`].

pub mod codec;
mod connection;
mod message;

pub use connection::Connection;
pub use message::FORMATS;
