//! Keeps a queue from outgrowing the metadata budget as its backlog is read.
//!
//! A paged-out message has a compact entry. Once it has been read, it may be parked behind its group,
//! or fail and await a retry. It then keeps a full entry, which is several times as large. No send
//! causes that growth, so admission cannot limit it.

use std::time::Duration;

use ferrymq_system::Budget;
use ferrymq_system::clock::MonotonicTime;

/// A queue's full entries may take this much metadata, even if the budget is exhausted.
const MIN_SHARE: usize = 32 << 10;

/// How long reading stops after the full entries have grown. It does not stop for good, because an
/// unread message may be ahead of the ones that consumers could finish.
const PAUSE: Duration = Duration::from_secs(1);

/// Limits how many messages with compact entries a queue reads while metadata is scarce.
#[derive(Default)]
pub(super) struct ReadThrottle {
    /// The size up to which the full entries may grow without a pause.
    accepted_size: usize,
    paused_since: Option<MonotonicTime>,
}

impl ReadThrottle {
    /// Returns how many such messages the next fetch may read, if the full entries take `size` bytes.
    pub(super) fn limit(&mut self, size: usize, metadata: &Budget, now: MonotonicTime) -> usize {
        if size <= MIN_SHARE || metadata.allowance(size) > 0 {
            *self = Self { accepted_size: size, paused_since: None };
            return usize::MAX;
        }
        if size > self.accepted_size && now.since(*self.paused_since.get_or_insert(now)) < PAUSE {
            return 0;
        }
        *self = Self { accepted_size: size.max(self.accepted_size), paused_since: None };
        1
    }

    /// Records that no consumer is waiting for a read.
    #[inline]
    pub(super) fn end_pause(&mut self) {
        self.paused_since = None;
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.paused_since.is_some()
    }
}
