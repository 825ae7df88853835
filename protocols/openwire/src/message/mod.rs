//! OpenWire messages in the JMS model, and any message as an OpenWire dispatch.

mod content;
mod firing;
mod format;
mod identity;
mod render;
mod translate;
mod validate;

pub use format::FORMATS;
pub(crate) use identity::numbered;
pub(crate) use render::{Addressing, Renderer};
pub(crate) use validate::accept;

/// The properties that stand for a text or binary body's media type and encoding. OpenWire has no
/// fields for them, and Classic gives a STOMP sender's headers these names.
const CONTENT_TYPE: &str = "content-type";
const CONTENT_ENCODING: &str = "content-encoding";
