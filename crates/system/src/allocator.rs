//! Returns freed memory to the operating system.
//!
//! The allocator does so only during other allocator calls, so an idle broker would otherwise stay
//! as large as it was at its busiest. It also keeps freed pages for some seconds, and no budget counts
//! those, so a busy broker would otherwise grow far beyond its limits.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use mimalloc::sys::mi_option_purge_delay as PURGE_DELAY;

use crate::machine::{ResidentMemory, file_backed_memory};
use crate::tasks::spawn_blocking;
use crate::{Budget, Permit};

/// How long an idle thread of the blocking pool is kept. Each thread has pages of its own, and the
/// allocator cannot release those of a thread that sleeps.
pub const IDLE_THREAD_LIFE: Duration = Duration::from_millis(100);

/// The bounds of the time between two checks of the resident memory.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_secs(1);

/// After the process has been too large, pages are released as soon as they are free for this long.
const PROMPT_RELEASE_TIME: Duration = Duration::from_secs(30);

/// About how many bytes a second the resident memory can grow at most.
const FASTEST_GROWTH: f64 = 1e9;

/// The resident memory that no budget counts: the program's code and the threads' stacks.
const UNCOUNTED: usize = 12 << 20;

/// A mapping of this size or more is a significant part of the memory budget.
const HUGE_MAPPING: usize = 32 << 20;

/// What the broker's data may take.
pub struct Allowance {
    /// The size that the data may have now.
    pub size: usize,
    /// The size that it would have if the memory and the metadata budgets were full.
    pub limit: usize,
    /// The memory budget.
    pub memory: Arc<Budget>,
}

impl Allowance {
    /// Returns how much of the memory budget to withhold from a process of this size. Pages that are
    /// only partly free cannot be released, so the messages have to make room for them. The excess
    /// counts twice, because messages that are in use leave memory only slowly.
    fn overhead(&self, resident: usize) -> usize {
        let excess = resident.saturating_sub(self.limit);
        let excess = if excess > 0 { excess.saturating_sub(file_backed_memory()) } else { 0 };
        (2 * excess).min(self.memory.limit() / 2)
    }
}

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

/// Releases free memory from time to time, and all of it whenever the process is larger than
/// `allowance` says that its data may be. The nearer it is to that, the more often this checks.
/// It never returns.
pub async fn release_memory_periodically(allowance: impl Fn() -> Option<Allowance>) {
    let mut withheld = None::<Permit>;
    let (mut resident, mut last_size, mut idle_wait) =
        (ResidentMemory::default(), 0, Duration::ZERO);
    let (usual_delay, mut too_large_at) = (mimalloc::option_get(PURGE_DELAY), None);
    loop {
        release_free_memory();
        let (size, allowance) = (resident.read(), allowance());
        let allowed = allowance.as_ref().map_or(usize::MAX, |it| it.size.saturating_add(UNCOUNTED));
        if let Some(allowance) = allowance {
            // A broker that has failed over has a new budget.
            withheld.take_if(|permit| !Arc::ptr_eq(permit.budget(), &allowance.memory));
            let permit = withheld.get_or_insert_with(|| allowance.memory.charge(0));
            permit.resize(allowance.overhead(size));
        }
        let is_idle = std::mem::replace(&mut last_size, size) == size;
        if size > allowed && !is_idle {
            too_large_at = Some(Instant::now());
            mimalloc::option_set(PURGE_DELAY, 0);
            let _ = spawn_blocking(|| mimalloc::collect(true)).await;
        } else if too_large_at.take_if(|at| at.elapsed() > PROMPT_RELEASE_TIME).is_some() {
            mimalloc::option_set(PURGE_DELAY, usual_delay);
        }
        let to_fill = Duration::from_secs_f64(allowed.saturating_sub(size) as f64 / FASTEST_GROWTH);
        idle_wait = if is_idle { idle_wait + MIN_INTERVAL } else { Duration::ZERO };
        tokio::time::sleep(to_fill.max(idle_wait).clamp(MIN_INTERVAL, MAX_INTERVAL)).await;
    }
}
