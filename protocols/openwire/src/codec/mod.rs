//! OpenWire's loose encoding.
//!
//! A frame is a length, a [type code](type_code) and a fixed sequence of big-endian fields. A
//! [`Decoder`] splits a stream into frames. Each type of field implements [`Decode`], which is a nom
//! parser, and [`Encode`]. Decoded values borrow from the frame.

mod destination;
mod error;
mod exception;
mod field;
mod frame;
mod id;
pub mod primitive;
pub(crate) mod text;
pub mod type_code;
mod version;

pub use destination::WireDestination;
pub use error::{DecodeError, Parsed};
pub use exception::Exception;
pub use field::{Decode, Encode, decode, object, optional};
pub use frame::{Decoder, Frame, write_frame};
pub use id::{
    BrokerId, BrokerPath, ConnectionId, ConsumerId, Identity, MessageId, ProducerId, SessionId,
    TransactionId, Xid,
};
pub use primitive::TextForm;
pub use version::Version;

pub(crate) use field::length_prefixed;
