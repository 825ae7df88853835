//! Messages (section 3.2): their sections, and their translation to and from the JMS model.
//!
//! To write a message, [encode](crate::codec::Encode) a [`Header`] and [`Properties`] into one
//! buffer, then call [`write_application_properties`] and a `write_` function for the body. Any of
//! them may be left out. [`Sections::parse`] reads one.

mod annotation;
mod dead_letter;
mod firing;
pub(crate) mod format;
mod inspect;
mod render;
mod repair;
mod sections;
pub(crate) mod trail;

pub use annotation::write_jms_annotations;
pub use inspect::{Inspection, read_message};
pub use render::Renderer;
pub use sections::{
    Header, Properties, Sections, write_application_properties, write_data, write_data_prefix,
    write_value,
};
