//! The memory budget for messages, and the permits that count against it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrymq_jms::{IncomingMessage, MemoryHandle, Message, Metadata};
use ferrymq_system::clock::{AtomicTime, MonotonicTime};
use parking_lot::Mutex;

/// The approximate size of a queue's entry for one message, in bytes.
const ENTRY_SIZE: usize = 56;

/// A reservation of up to this many bytes never waits, so large messages do not delay small ones.
const SMALL_RESERVATION: usize = 64 << 10;

/// After waiting this long, a reservation may exceed the budget. Memory that has not been freed by
/// then may never be freed.
const OVERCOMMIT_AFTER: Duration = Duration::from_secs(2);

/// The broker's memory budget: how many bytes messages use, and how many they may use.
pub struct Memory {
    limit: usize,
    used: AtomicUsize,
    /// Whether the broker has a disk with space for messages that do not fit in memory.
    may_spill: AtomicBool,
    is_disk_low: AtomicBool,
    /// The permit of the one disk read that may exceed a budget which is already exhausted.
    overcommit_permit: Mutex<Weak<MemoryPermit>>,
    /// When a consumer last reserved memory to read a huge message (over an eighth of the budget).
    last_huge_read: AtomicTime,
}

/// How much of the memory budget is in use. Each level includes the measures of the lower ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    /// Less than half of the budget is in use.
    Low,
    /// At least half is in use. Messages that join a backlog are paged out, so that the rest of the
    /// budget stays free for queues whose consumers keep up.
    Moderate,
    /// At least three quarters are in use. Any message that stays in the broker is paged out,
    /// whether or not it is in a backlog.
    Elevated,
    /// At least seven eighths are in use. If messages cannot be paged out, sends to a queue with a
    /// backlog wait.
    High,
    /// The whole budget is in use. Every send waits.
    Full,
}

/// A share of the memory budget, which is released when the permit is dropped.
///
/// The messages from one socket read share one permit, just as they share one buffer. The budget
/// therefore counts the memory that is really in use, at the cost of two updates per batch.
pub struct MemoryPermit {
    memory: Arc<Memory>,
    bytes: AtomicUsize,
}

impl Memory {
    /// Creates a budget of `limit` bytes.
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        let (used, may_spill, is_disk_low, overcommit_permit, last_huge_read) = Default::default();
        Arc::new(Self { limit, used, may_spill, is_disk_low, overcommit_permit, last_huge_read })
    }

    /// Returns the size of the budget, in bytes.
    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Returns the number of bytes that all permits cover together. It can exceed the limit.
    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Returns the current level of memory pressure.
    pub(crate) fn pressure(&self) -> Pressure {
        let used = self.used();
        if used < self.limit / 2 {
            return Pressure::Low;
        }
        match used / (self.limit / 8) {
            ..6 => Pressure::Moderate,
            6 => Pressure::Elevated,
            7 => Pressure::High,
            _ => Pressure::Full,
        }
    }

    /// Returns whether the broker has a disk with space for messages that do not fit in memory.
    pub(super) fn may_spill(&self) -> bool {
        self.may_spill.load(Ordering::Relaxed)
    }

    /// Returns whether the broker has a disk that is low on free space.
    pub(super) fn is_disk_low(&self) -> bool {
        self.is_disk_low.load(Ordering::Relaxed)
    }

    /// Records the result of a check of free disk space. A broker without a disk never calls this.
    pub(super) fn set_disk_low(&self, is_low: bool) {
        self.may_spill.store(!is_low, Ordering::Relaxed);
        self.is_disk_low.store(is_low, Ordering::Relaxed);
    }

    /// Returns how many bytes one queue or transaction may keep in memory under `pressure`. The
    /// allowance keeps a short burst from being paged out when consumers keep up.
    pub(super) fn allowance(&self, pressure: Pressure) -> usize {
        match pressure {
            Pressure::Low => usize::MAX,
            Pressure::Moderate => self.limit / 32,
            Pressure::Elevated | Pressure::High | Pressure::Full => self.limit / 512,
        }
    }

    /// Creates an empty memory permit.
    pub fn empty_permit(self: &Arc<Self>) -> Arc<MemoryPermit> {
        Arc::new(MemoryPermit { memory: Arc::clone(self), bytes: AtomicUsize::new(0) })
    }

    /// Reserves memory for bytes that are about to be read from disk. Returns `None` if the caller
    /// must wait and try again. `waited` is how long the caller has waited so far.
    pub fn reserve(self: &Arc<Self>, bytes: usize, waited: Duration) -> Option<Arc<MemoryPermit>> {
        let fits = |used: usize| {
            let is_overdue = waited >= OVERCOMMIT_AFTER && used < self.limit;
            let is_allowed =
                bytes <= SMALL_RESERVATION || used == 0 || used + bytes <= self.limit || is_overdue;
            is_allowed.then_some(used + bytes)
        };
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits).ok()?;
        Some(Arc::new(MemoryPermit { memory: Arc::clone(self), bytes: bytes.into() }))
    }

    /// Reserves memory as [`Self::reserve`] does, for a delivery to a consumer.
    ///
    /// One delivery at a time may exceed even an exhausted budget. When the disk is full, the
    /// messages in memory cannot be paged out, so only consumers can free memory.
    pub(super) fn reserve_to_deliver(
        self: &Arc<Self>,
        bytes: usize,
        waited: Duration,
    ) -> Option<Arc<MemoryPermit>> {
        self.reserve(bytes, waited).or_else(|| {
            let mut overcommit_permit = self.overcommit_permit.lock();
            let permit = (waited >= OVERCOMMIT_AFTER && overcommit_permit.strong_count() == 0)
                .then(|| self.empty_permit())?;
            permit.add(bytes);
            *overcommit_permit = Arc::downgrade(&permit);
            Some(permit)
        })
    }

    /// Records that a consumer has reserved memory to read a huge message.
    pub(super) fn record_huge_read(&self, now: MonotonicTime) {
        self.last_huge_read.set(now);
    }

    /// Returns how much of a consumer's wait counts toward [`OVERCOMMIT_AFTER`].
    ///
    /// As little as an eighth counts while other consumers keep getting their reservations, because
    /// each of them will soon release its memory.
    pub(super) fn counted_wait(&self, waited: Duration, now: MonotonicTime) -> Duration {
        now.since(self.last_huge_read.get()).clamp(waited / 8, waited)
    }

    /// Creates a message with a memory permit of its own. The message must not share its buffer.
    pub(super) fn new_message(
        self: &Arc<Self>,
        incoming: IncomingMessage,
        metadata: Metadata,
    ) -> Message {
        let permit = self.message_permit(incoming.encoded.len());
        Message::new(incoming, metadata, permit)
    }

    /// Returns the memory that a message in `queues` queues uses in addition to its encoded bytes.
    pub(super) const fn overhead(queues: usize) -> usize {
        Message::OVERHEAD + queues * ENTRY_SIZE
    }

    /// Creates a permit for one message of `size` bytes in one queue, even if that exceeds the
    /// budget.
    pub(super) fn message_permit(self: &Arc<Self>, size: usize) -> MemoryHandle {
        let permit = self.empty_permit();
        permit.add(size + Self::overhead(1));
        permit
    }
}

impl MemoryPermit {
    /// Returns the number of bytes that the permit covers.
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Adds `bytes` to the permit, even if that exceeds the budget.
    pub fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.memory.used.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(*self.bytes.get_mut(), Ordering::Relaxed);
    }
}
