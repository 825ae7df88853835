//! What any part may ask of the operating system.

pub mod allocator;
pub mod clock;
pub mod descriptors;
pub mod files;
mod spill;
pub mod tasks;
mod watched;

pub use spill::Spill;
pub use watched::Watched;
