//! Shares out the process's file descriptors, so that clients can never take the journal's.

use std::sync::LazyLock;

use rlimit::Resource;
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::warn;

/// The right to have one file or socket open.
pub type Descriptor = SemaphorePermit<'static>;

static POOL: LazyLock<Pool> = LazyLock::new(Pool::new);

struct Pool {
    limit: usize,
    for_clients: Semaphore,
    /// For sockets that are open only to be told why they are refused.
    for_refusals: Semaphore,
}

impl Pool {
    fn new() -> Self {
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            warn!(%error, "cannot raise the limit on open files");
        }
        let limit = Resource::NOFILE.get_soft().unwrap_or(u64::MAX).min(1 << 28) as usize;
        let kept = (limit / 8).clamp(48, 1024);
        let for_clients = Semaphore::new(limit.saturating_sub(kept).max(1));
        Self { limit, for_clients, for_refusals: Semaphore::new(kept / 4) }
    }
}

/// Raises the limit on open files as far as it may, once, and returns it.
pub fn limit() -> usize {
    POOL.limit
}

/// The last few are for the large messages of clients that are already in.
pub fn for_connection() -> Result<Descriptor, String> {
    let is_plenty = POOL.for_clients.available_permits() > POOL.limit / 32;
    if is_plenty { for_file() } else { Err(exhausted()) }
}

pub(crate) fn for_file() -> Result<Descriptor, String> {
    POOL.for_clients.try_acquire().map_err(|_| exhausted())
}

pub fn for_refusal() -> Option<Descriptor> {
    POOL.for_refusals.try_acquire().ok()
}

fn exhausted() -> String {
    format!("the limit of {} open files is reached (ulimit -n)", POOL.limit)
}
