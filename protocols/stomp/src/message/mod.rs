//! Translation between STOMP frames and the JMS model.

mod body;
mod classic_map;
mod draft;
mod envelope;
mod format;
mod known;
mod properties;
mod recipient;
mod standalone;
mod translate;
pub(crate) mod unsupported;

pub(crate) use body::Wishes;
pub(crate) use draft::Arrival;
pub use format::FORMATS;
pub(crate) use known::Known;
pub(crate) use recipient::Recipient;
pub use standalone::{read_send, write_message};
