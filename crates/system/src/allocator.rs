//! Gives freed memory back to the operating system.
//!
//! The allocator does so only in the course of other calls, so left to itself a broker that falls
//! idle would stay as large as it was at its busiest.

use std::io;
use std::time::Duration;

use memmap2::MmapMut;

const TIDY_EVERY: Duration = Duration::from_secs(1);

/// A mapping this large is a good part of the memory budget.
const HUGE: usize = 32 << 20;

/// Gives up this thread's empty pages, and all that have been free for a few seconds.
pub fn release_free_memory() {
    mimalloc::collect(false);
}

/// Memory for a large message, which unlike an allocation is given back when it is dropped. A huge
/// one first has the allocator give up all that is free, or the two would pass the budget. Blocks.
pub fn map(size: usize) -> io::Result<MmapMut> {
    if size >= HUGE {
        mimalloc::collect(true);
    }
    MmapMut::map_anon(size)
}

/// Tidies for ever.
pub async fn release_memory_periodically() {
    loop {
        tokio::time::sleep(TIDY_EVERY).await;
        release_free_memory();
    }
}
