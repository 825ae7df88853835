//! Budgets the process's file descriptors, so that clients can never use up those that the journal
//! needs.

use std::sync::LazyLock;

use rlimit::Resource;
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::warn;

/// A permit to keep one file or socket open.
pub type Descriptor = SemaphorePermit<'static>;

static POOL: LazyLock<Pool> = LazyLock::new(Pool::new);

struct Pool {
    limit: usize,
    for_clients: Semaphore,
    /// Permits for sockets that stay open only until the client has been told why it is refused.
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

/// Returns the limit on open files. The first use of this module raises the limit as far as the
/// system allows.
pub fn limit() -> usize {
    POOL.limit
}

/// Takes a permit for a new connection. The last few permits are reserved for the spill files of
/// clients that are already connected.
pub fn for_connection() -> Result<Descriptor, String> {
    let has_spare = POOL.for_clients.available_permits() > POOL.limit / 32;
    if has_spare { for_file() } else { Err(exhausted()) }
}

pub(crate) fn for_file() -> Result<Descriptor, String> {
    POOL.for_clients.try_acquire().map_err(|_| exhausted())
}

/// Takes a permit for a connection that will be refused, if one is free.
pub fn for_refusal() -> Option<Descriptor> {
    POOL.for_refusals.try_acquire().ok()
}

fn exhausted() -> String {
    format!("the limit of {} open files is reached (ulimit -n)", POOL.limit)
}
