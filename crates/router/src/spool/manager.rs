//! What the spools of all connections share: their limits, and the budgets that they draw on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrymq_system::{Budget, DiskSpace, Spill};
use tokio::task::block_in_place;
use tracing::warn;

use crate::Router;
use crate::disk::Log;
use crate::resources::{ConnectionMemory, Resources, Shortage};

/// How many bytes of partly received messages a connection may keep in buffers at most.
pub(super) const MAX_BUFFERED: usize = 4 << 20;

/// The settings and budgets that the spools of all connections share.
pub struct SpoolManager {
    pub(super) resources: Arc<Resources>,
    max_message_size: AtomicUsize,
}

impl SpoolManager {
    /// Creates the shared state for messages of up to `max_message_size` bytes.
    pub fn new(router: &Router, max_message_size: usize) -> Arc<Self> {
        let resources = Arc::clone(&router.resources);
        Arc::new(Self { resources, max_message_size: max_message_size.into() })
    }

    /// Allows messages of up to `size` bytes. The size never falls, because a connection keeps the
    /// limit with which it was opened.
    pub fn allow_message_size(&self, size: usize) {
        self.max_message_size.fetch_max(size, Ordering::SeqCst);
    }

    pub(super) fn max_message_size(&self) -> usize {
        self.max_message_size.load(Ordering::SeqCst)
    }

    /// Creates the account for a connection's buffers.
    pub fn connection_memory(&self) -> ConnectionMemory {
        ConnectionMemory::new(Arc::clone(&self.resources))
    }

    /// Calls `fill` to move `size` unwritten bytes into a spill file, if memory is needed and the disk
    /// has space to spare. A message counts against the memory budget until it is completely written,
    /// so a few slow consumers could otherwise exhaust the budget.
    pub fn spill_output(&self, size: usize, fill: impl FnOnce(Spill) -> io::Result<()>) {
        let is_needed = self.resources.memory().is_crowded_for(size);
        if let Some(disks) = self.resources.disks().filter(|_| is_needed)
            && size <= disks.local.budget().available() / 2
            && let Some(_permit) = disks.local.budget().try_acquire(size..=size, 0)
        {
            block_in_place(|| {
                if let Err(error) = Spill::new_in(&disks.directory).and_then(fill) {
                    warn!(%error, "a half-sent message has to stay in memory");
                }
                disks.local.measure(0);
            });
        }
    }

    pub(super) fn disk(&self) -> Option<&Arc<DiskSpace>> {
        self.resources.space(Log::Scratch)
    }

    /// Returns the budget in which a message that outgrows its buffer reserves room for all of its
    /// bytes, and the shortage of that budget.
    pub(super) fn overflow_budget(&self) -> (&Arc<Budget>, Shortage) {
        match self.disk() {
            Some(disk) => (disk.budget(), Shortage::Space(Log::Scratch)),
            None => (self.resources.memory(), Shortage::Memory),
        }
    }

    /// Returns how many bytes one connection may keep in buffers now.
    pub(super) fn buffer_limit(&self) -> usize {
        let memory = self.resources.memory();
        let limit = if memory.is_crowded() { memory.fair_share() / 4 } else { memory.limit() / 16 };
        limit.clamp(2 * ConnectionMemory::UNCOUNTED, MAX_BUFFERED)
    }
}
