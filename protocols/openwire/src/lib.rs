//! OpenWire, the protocol of ActiveMQ Classic's clients, for FerryMQ. This crate does no I/O.
//!
//! - [`codec`] reads and writes wire versions 9 to 12 in the loose encoding, without the cache.
//!   Every client accepts that encoding when the broker asks for it, and it has no state, so a
//!   stored message can be read on its own.

pub mod codec;
