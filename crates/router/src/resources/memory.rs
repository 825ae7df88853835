//! The memory budget, and how much of it queues may use to keep messages.
//!
//! Memory is *crowded* when half of it is in use. Messages that stay in a queue are then paged out,
//! and partly received and partly sent messages are spilled to files.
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
pub struct MemoryPermit {
    own: Permit,
    /// The permit of the read buffer, if this is the permit of one read into it.
    buffer: Option<Arc<MemoryPermit>>,
}

impl Memory {
    pub(super) fn new(limit: usize) -> Self {
        Self(Budget::with_max_awaited(limit, largest_grant(limit)))
    }

    pub(super) fn resize(&self, limit: usize) {
        self.set_limit_and_max_awaited(limit, largest_grant(limit));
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
        is_crowded(self, 0)
    }

    /// Returns whether something of this size is to leave memory. It may stay only if another like it
    /// would not make memory crowded, so a very large message leaves earlier than others.
    #[inline]
    pub(crate) fn is_crowded_for(&self, size: usize) -> bool {
        is_crowded(self, size)
    }
}

fn largest_grant(limit: usize) -> usize {
    limit / 5 * 2
}

#[inline]
fn is_crowded(budget: &Budget, more: usize) -> bool {
    budget.used() + more >= budget.limit() / 2
}

impl MemoryPermit {
    /// Wraps a permit of the memory budget, so that messages can share it.
    #[inline]
    pub fn share(permit: Permit) -> Arc<Self> {
        Arc::new(Self { own: permit, buffer: None })
    }

    /// Creates the permit for the messages of one read into this permit's buffer. If they shared the
    /// buffer's own, the threads that create and drop them would contend for its reference count.
    #[inline]
    pub(crate) fn for_read(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { own: self.budget().charge(0), buffer: Some(Arc::clone(self)) })
    }

    /// Returns the permit that counts the buffer which this permit's messages are in.
    pub(crate) fn of_buffer(self: &Arc<Self>) -> &Arc<Self> {
        self.buffer.as_ref().unwrap_or(self)
    }
}

impl MemoryAccount for MemoryPermit {
    fn charge(&self, bytes: usize) -> MemoryHandle {
        Self::share(self.budget().charge(bytes))
    }

    fn may_cache(&self) -> bool {
        !is_crowded(self.budget(), 0)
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
        &self.own
    }
}
