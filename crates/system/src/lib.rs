//! Operating system services that every part of the broker uses: clocks, tasks, files and memory.

mod adaptive_spin;
pub mod allocator;
mod budget;
pub mod clock;
pub mod descriptors;
mod disk_space;
mod file_watcher;
pub mod files;
pub mod machine;
mod spill;
pub mod tasks;

pub use adaptive_spin::AdaptiveSpin;
pub use budget::{Budget, Permit, Request};
pub use disk_space::DiskSpace;
pub use file_watcher::FileWatcher;
pub use spill::Spill;
