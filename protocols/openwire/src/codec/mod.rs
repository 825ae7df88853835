//! OpenWire's loose encoding.
//!
//! A frame is a length, a [type code](type_code) and a fixed sequence of big-endian fields. A
//! [`Decoder`] splits a stream into frames. Each type of field implements [`Decode`], which is a nom
//! parser, and [`Encode`]. Each [`command`] is a [`Structure`] of such fields, and a message is a
//! [`WireMessage`]. Decoded values borrow from the frame.

pub mod command;
mod destination;
mod error;
mod exception;
mod field;
mod frame;
mod id;
mod message;
pub mod primitive;
mod structure;
pub(crate) mod text;
pub mod type_code;
mod version;
mod wire_format;

pub use destination::WireDestination;
pub use error::{DecodeError, Parsed};
pub use exception::Exception;
pub use field::{Absent, Decode, Encode, Skipped, decode};
pub use frame::{Decoder, Frame};
pub use id::{
    BrokerId, ConnectionId, ConsumerId, MessageId, ObjectId, ProducerId, SessionId, TransactionId,
    Xid,
};
pub use message::{Dispatch, MessageHead, MessageTail, WireMessage};
pub use structure::{Command, CommandHeader, Structure};
pub use text::Text;
pub use version::Version;
pub use wire_format::WireFormatInfo;

pub(crate) use field::length_prefixed;
