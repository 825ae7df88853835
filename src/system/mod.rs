//! What any part may ask of the operating system.

pub(crate) mod allocator;
pub(crate) mod clock;
pub(crate) mod descriptors;
pub(crate) mod files;
mod spill;
pub(crate) mod tasks;
mod watched;

pub(crate) use spill::Spill;
pub(crate) use watched::Watched;
