//! The budget for messages in memory.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrymq_jms::{IncomingMessage, MemoryHandle, Message, Metadata};
use parking_lot::Mutex;

use ferrymq_system::clock::{AtomicTime, MonotonicTime};

/// About what a queue spends on its entry for a message.
const ENTRY_SIZE: usize = 56;

/// What is this small never waits for a reservation, so that large messages hold up no others.
const TRIFLE: usize = 64 << 10;

/// After this long, a reservation no longer waits for all the room that it needs. Memory that has
/// not come free by then may never.
const PATIENCE: Duration = Duration::from_secs(2);

/// How much memory messages hold, and may hold.
pub struct Memory {
    limit: usize,
    held: AtomicUsize,
    /// Whether there is a disk with room for what does not fit.
    may_spill: AtomicBool,
    is_disk_short: AtomicBool,
    /// The one read that may exceed a budget that is already spent.
    overdraft: Mutex<Weak<MemoryPermit>>,
    /// When a consumer last got the room for a huge message.
    line_moved: AtomicTime,
}

/// How much of the budget is held.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    Low,
    /// Half. What joins a backlog now goes to disk, so the rest stays free for what flows.
    Crowded,
    /// Three quarters. So does whatever lingers, wherever it is.
    Tight,
    /// Seven eighths. Where there is no disk to go to, sends to a backlog wait.
    High,
    /// All. Every send waits.
    Full,
}

/// A part of the budget, given back when the last message that shares it is gone.
///
/// The messages of one read share one charge, as they share its buffer. So the budget counts what
/// is really held, at the cost of two updates per batch.
pub struct MemoryPermit {
    memory: Arc<Memory>,
    bytes: AtomicUsize,
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Self> {
        let (held, may_spill, is_disk_short, overdraft, line_moved) = Default::default();
        Arc::new(Self { limit, held, may_spill, is_disk_short, overdraft, line_moved })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn held(&self) -> usize {
        self.held.load(Ordering::Relaxed)
    }

    pub(crate) fn pressure(&self) -> Pressure {
        let held = self.held();
        if held < self.limit / 2 {
            return Pressure::Low;
        }
        match held / (self.limit / 8) {
            ..6 => Pressure::Crowded,
            6 => Pressure::Tight,
            7 => Pressure::High,
            _ => Pressure::Full,
        }
    }

    pub(super) fn may_spill(&self) -> bool {
        self.may_spill.load(Ordering::Relaxed)
    }

    /// Whether there is a disk, and it has no such room.
    pub(super) fn is_disk_short(&self) -> bool {
        self.is_disk_short.load(Ordering::Relaxed)
    }

    pub(super) fn note_disk(&self, is_short: bool) {
        self.may_spill.store(!is_short, Ordering::Relaxed);
        self.is_disk_short.store(is_short, Ordering::Relaxed);
    }

    /// How much one queue or transaction may keep waiting in memory that is under `pressure`, so
    /// that a burst on a queue that keeps up does not go to disk.
    pub(super) fn allowance(&self, pressure: Pressure) -> usize {
        match pressure {
            Pressure::Low => usize::MAX,
            Pressure::Crowded => self.limit / 32,
            Pressure::Tight | Pressure::High | Pressure::Full => self.limit / 512,
        }
    }

    /// Nothing yet, to add to.
    pub fn permit(self: &Arc<Self>) -> Arc<MemoryPermit> {
        Arc::new(MemoryPermit { memory: Arc::clone(self), bytes: AtomicUsize::new(0) })
    }

    /// Makes room for bytes that are about to be read from disk, for one who has `waited` so far.
    pub fn reserve(self: &Arc<Self>, bytes: usize, waited: Duration) -> Option<Arc<MemoryPermit>> {
        let fits = |held: usize| {
            let is_overdue = waited >= PATIENCE && held < self.limit;
            let may = bytes <= TRIFLE || held == 0 || held + bytes <= self.limit || is_overdue;
            may.then_some(held + bytes)
        };
        self.held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits).ok()?;
        Some(Arc::new(MemoryPermit { memory: Arc::clone(self), bytes: bytes.into() }))
    }

    /// As [`Self::reserve`], for a consumer. It must get its turn even if what fills the memory
    /// cannot leave, since on a full disk nothing else would make room.
    pub(super) fn reserve_to_deliver(
        self: &Arc<Self>,
        bytes: usize,
        waited: Duration,
    ) -> Option<Arc<MemoryPermit>> {
        self.reserve(bytes, waited).or_else(|| {
            let mut overdraft = self.overdraft.lock();
            let permit =
                (waited >= PATIENCE && overdraft.strong_count() == 0).then(|| self.permit())?;
            permit.add(bytes);
            *overdraft = Arc::downgrade(&permit);
            Some(permit)
        })
    }

    pub(super) fn note_huge_read(&self, now: MonotonicTime) {
        self.line_moved.set(now);
    }

    /// How much of a consumer's wait counts toward passing the budget. Little does while others
    /// get their turns, since each is soon done with its room.
    pub(super) fn stuck_for(&self, waited: Duration, now: MonotonicTime) -> Duration {
        now.since(self.line_moved.get()).clamp(waited / 8, waited)
    }

    /// Makes a message that has its bytes to itself.
    pub(super) fn adopt(
        self: &Arc<Self>,
        incoming: IncomingMessage,
        metadata: Metadata,
    ) -> Message {
        let hold = self.hold(incoming.encoded.len());
        Message::new(incoming, metadata, hold)
    }

    /// What a message in `queues` queues takes beside its bytes.
    pub(super) const fn overhead(queues: usize) -> usize {
        Message::OVERHEAD + queues * ENTRY_SIZE
    }

    /// The charge for one message of this size.
    pub(super) fn hold(self: &Arc<Self>, size: usize) -> MemoryHandle {
        let permit = self.permit();
        permit.add(size + Self::overhead(1));
        permit
    }
}

impl MemoryPermit {
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.memory.held.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        self.memory.held.fetch_sub(*self.bytes.get_mut(), Ordering::Relaxed);
    }
}
