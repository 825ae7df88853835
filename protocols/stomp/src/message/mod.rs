//! Converts between STOMP frames and the JMS model.
//!
//! On the way in, `validate` checks a `SEND` frame and `format` wraps it in an `IncomingMessage`.
//! The frame's bytes are stored unchanged. On the way out, `writer` writes a `MESSAGE` frame.
//!
//! Both directions use two views of a frame. A `HeaderIndex` holds the values of its reserved
//! headers, and takes a pass over the headers to build. A `SendFrame` holds only the few facts that
//! were recorded on arrival, which are enough to forward most messages without that pass.

mod body;
mod classic_map;
mod firing;
mod format;
mod header_index;
mod properties;
mod reserved;
mod send_frame;
mod standalone;
mod translate;
mod validate;
mod writer;

pub(crate) use body::BodyEncodings;
pub use format::FORMATS;
pub(crate) use format::{decode_send, parse_send};
pub(crate) use reserved::ReservedHeader;
pub use standalone::{read_send, write_message};
pub(crate) use writer::MessageWriter;
