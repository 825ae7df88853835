//! Returns freed memory to the operating system.
//!
//! The allocator does so only during other allocator calls, so an idle broker would otherwise stay
//! as large as it was at its busiest.

use std::io;
use std::time::Duration;

use memmap2::MmapMut;

const RELEASE_INTERVAL: Duration = Duration::from_secs(1);

/// A mapping of this size or more is a significant part of the memory budget.
const HUGE_MAPPING: usize = 32 << 20;

/// Releases this thread's empty pages, and all pages that have been free for a few seconds.
pub fn release_free_memory() {
    mimalloc::collect(false);
}

/// Maps anonymous memory for a large message. Unlike an allocation, a mapping is returned to the
/// operating system when it is dropped.
///
/// Before a very large mapping, the allocator releases all of its free memory, because the two
/// together could exceed the budget. That blocks the thread.
pub fn map(size: usize) -> io::Result<MmapMut> {
    if size >= HUGE_MAPPING {
        mimalloc::collect(true);
    }
    MmapMut::map_anon(size)
}

/// Calls [`release_free_memory`] once a second, and never returns.
pub async fn release_memory_periodically() {
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        release_free_memory();
    }
}
