//! The memory budget, and how much of it queues may use to keep messages.
//!
//! | Memory in use | Effect |
//! |---|---|
//! | from three eighths | Messages that stay in a queue are paged out. |
//! | from half | Partly received and partly sent messages are spilled to files. |
//!
//! What stays for long therefore leaves room for the largest message, which is two fifths.

use std::ops::Deref;
use std::sync::Arc;

use ferrymq_jms::{MemoryAccount, MemoryHandle};
use ferrymq_system::{Budget, Permit};

/// Even a small budget allows a message of this size, one at a time.
const MIN_LARGEST_MESSAGE: usize = 8 << 20;

/// The budget for messages and buffers.
pub struct Memory(Arc<Budget>);

/// A part of the memory budget that messages share, as they share a read buffer. It is released with
/// the last of them, so the budget counts the memory that is really in use.
pub struct MemoryPermit(Permit);

impl Memory {
    pub(super) fn new(limit: usize) -> Self {
        Self(Budget::with_max_awaited(limit, largest_grant(limit)))
    }

    /// Returns the most memory that a request has to find free before it is granted.
    pub fn largest_grant(&self) -> usize {
        largest_grant(self.limit())
    }

    /// Returns the size of the largest message that a budget of `limit` bytes can hold.
    pub fn largest_message(limit: usize) -> usize {
        largest_grant(limit).max(MIN_LARGEST_MESSAGE)
    }

    /// Returns the smallest budget whose [largest message](Self::largest_message) has this size.
    pub fn needed_for(message_size: usize) -> usize {
        if message_size <= MIN_LARGEST_MESSAGE { 0 } else { message_size.div_ceil(2) * 5 }
    }

    /// Creates a permit for bytes that are in memory already.
    #[inline]
    pub fn permit(&self, bytes: usize) -> Arc<MemoryPermit> {
        MemoryPermit::share(self.charge(bytes))
    }

    /// Returns whether messages that stay in a queue are paged out.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        is_crowded(self)
    }

    /// Returns whether partly received and partly sent messages are spilled.
    #[inline]
    pub(crate) fn is_tight(&self) -> bool {
        self.used() >= self.limit() / 2
    }
}

fn largest_grant(limit: usize) -> usize {
    limit / 5 * 2
}

#[inline]
fn is_crowded(budget: &Budget) -> bool {
    budget.used() >= budget.limit() / 8 * 3
}

impl MemoryPermit {
    /// Wraps a permit of the memory budget, so that messages can share it.
    #[inline]
    pub fn share(permit: Permit) -> Arc<Self> {
        Arc::new(Self(permit))
    }
}

impl MemoryAccount for MemoryPermit {
    fn charge(&self, bytes: usize) -> MemoryHandle {
        Self::share(self.budget().charge(bytes))
    }

    fn may_cache(&self) -> bool {
        !is_crowded(self.budget())
    }
}

impl Deref for Memory {
    type Target = Arc<Budget>;

    #[inline]
    fn deref(&self) -> &Arc<Budget> {
        &self.0
    }
}

impl Deref for MemoryPermit {
    type Target = Permit;

    #[inline]
    fn deref(&self) -> &Permit {
        &self.0
    }
}
