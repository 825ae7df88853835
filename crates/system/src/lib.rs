//! Operating system services that every part of the broker uses: clocks, tasks, files and memory.

pub mod allocator;
pub mod clock;
pub mod descriptors;
mod file_watcher;
pub mod files;
mod spill;
pub mod tasks;

pub use file_watcher::FileWatcher;
pub use spill::Spill;
