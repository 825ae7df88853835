//! The broker's budgets, which decide what work is admitted.
//!
//! | Budget | Counts |
//! |---|---|
//! | memory | messages, read buffers, translations and unwritten output |
//! | metadata | queues with their indexes, consumers, duplicate ids, routes and protocol state |
//! | space, for each log | writes that the last measurement of the free space has not seen |
//! | write buffer, for each log | records that are staged and not yet written |
//!
//! Each is a [`Budget`], which serves waiters in order and keeps a reserve for small holders.
//! [`Admission`] applies them to sends, and [`ConnectionMemory`] to a connection's buffers.

mod admission;
mod connection;
mod memory;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytesize::ByteSize;
use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::allocator::Allowance;
use ferrymq_system::clock::{AtomicTime, MonotonicTime, Now};
use ferrymq_system::{Budget, DiskSpace, Permit};
use parking_lot::Mutex;
use tracing::warn;

pub(crate) use self::admission::{Admission, Demand, ENTRY_SIZE, Holding};
pub use self::connection::{ConnectionMemory, Pinned};
pub use self::memory::{Memory, MemoryPermit};
use crate::Settings;
use crate::disk::Log;

/// A shortage is logged at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// A shortage is reported once work has waited this long, and until this long after it last did.
const REPORT_AFTER: Duration = Duration::from_millis(500);

/// A write buffer holds this many batches: one is written while the next is encoded and the third
/// is staged. That bounds how long any batch waits.
const BATCHES_IN_FLIGHT: usize = 3;

/// Each connection may have this much metadata, even if the budget is exhausted.
const CONNECTION_METADATA: usize = 8 << 10;

/// A connection's protocol and transport may have this much state while the metadata budget is
/// exhausted, and half as much once it is overdrawn by [`MAX_STATE_OVERDRAFT`].
const CONNECTION_STATE: usize = 32 << 10;
const MAX_STATE_OVERDRAFT: usize = 4 << 20;

/// The metadata that each queue reserves from its start, for what it is given without asking: the
/// indexes of its first few messages, and its statistics.
const QUEUE_RESERVE: usize = 2 << 10;

/// Even with little memory, connections may hold this much input.
const MIN_INPUT: usize = 8 << 20;

/// The disks of a broker that has a journal.
#[derive(Clone)]
pub struct Disks {
    /// The data directory.
    pub directory: PathBuf,
    /// The space in the data directory, for the scratch log and for spill files.
    pub local: Arc<DiskSpace>,
    /// The space for the journal, which is the same unless the journal is in a database.
    pub journal: Arc<DiskSpace>,
}

/// What work waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shortage {
    Memory,
    Metadata,
    Space(Log),
    WriteBuffer,
}

/// All budgets of one broker.
pub struct Resources {
    memory: Memory,
    metadata: Arc<Budget>,
    /// Counts the part of `metadata` that queues have only reserved.
    queue_reserves: Arc<Budget>,
    /// Counts the sends that wait and the frames that are being completed, which `memory` counts
    /// too. Connections may hold this much even when messages fill the memory, because the
    /// acknowledgements that free it may be behind them.
    input: Arc<Budget>,
    /// Counts the unwritten output in the same way, because only deliveries can free the memory.
    output: Arc<Budget>,
    disks: Option<Disks>,
    write_buffers: [Arc<Budget>; 2],
    batch_size: usize,
    send_wait_nanos: AtomicU64,
    disk_free: u64,
    journal_size: u64,
    /// The shortage that work last waited for, and when.
    last_shortage: Mutex<Option<(Shortage, MonotonicTime)>>,
    logged_at: AtomicTime,
}

impl Resources {
    pub(crate) fn new(settings: &Settings, disks: Option<Disks>) -> Arc<Self> {
        let batch_size = settings.batch_size();
        let resources = Arc::new(Self {
            memory: Memory::new(0),
            metadata: Budget::new(0),
            queue_reserves: Budget::new(usize::MAX),
            input: Budget::new(0),
            output: Budget::new(0),
            disks,
            write_buffers: Log::BOTH.map(|_| Budget::new(BATCHES_IN_FLIGHT * batch_size)),
            batch_size,
            send_wait_nanos: AtomicU64::default(),
            disk_free: settings.disk_free,
            journal_size: settings.journal_size,
            last_shortage: Mutex::default(),
            logged_at: AtomicTime::default(),
        });
        resources.follow(settings);
        resources
    }

    /// Takes the limits that can change while the broker runs. The size of a batch is not one.
    pub(crate) fn follow(&self, settings: &Settings) {
        self.memory.resize(settings.memory);
        self.metadata.set_limit(settings.metadata);
        self.input.set_limit(MIN_INPUT.max(settings.memory / 16));
        self.output.set_limit(settings.memory / 16);
        let nanos = settings.send_wait.as_nanos().try_into().unwrap_or(u64::MAX);
        self.send_wait_nanos.store(nanos, Ordering::Relaxed);
    }

    /// Returns how long a send may wait for room before it is refused.
    #[inline]
    pub(crate) fn send_wait(&self) -> Duration {
        Duration::from_nanos(self.send_wait_nanos.load(Ordering::Relaxed))
    }

    /// Returns the budget for messages and buffers.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Returns the budget for indexes and other state.
    #[inline]
    pub fn metadata(&self) -> &Arc<Budget> {
        &self.metadata
    }

    /// Returns the memory that metadata takes now, without what is only reserved.
    pub fn metadata_in_use(&self) -> usize {
        self.metadata.used().saturating_sub(self.queue_reserves.used())
    }

    /// Returns the record of a new queue's reserve, which the queue adds to its metadata permit.
    pub(crate) fn reserve_for_queue(&self) -> Permit {
        self.queue_reserves.charge(QUEUE_RESERVE)
    }

    /// Returns how much state a connection may have without a share of the metadata budget.
    fn connection_state_floor(&self) -> usize {
        let overdraft = self.metadata_in_use().saturating_sub(self.metadata.limit());
        if overdraft < MAX_STATE_OVERDRAFT { CONNECTION_STATE } else { CONNECTION_STATE / 2 }
    }

    /// Returns how much memory the broker's data may take now: the limit for messages, and the
    /// metadata that is in use.
    pub fn allowance(&self) -> Allowance {
        let with_metadata = |metadata| self.memory.limit().saturating_add(metadata);
        Allowance {
            size: with_metadata(self.metadata_in_use()),
            limit: with_metadata(self.metadata.limit()),
            memory: Arc::clone(&self.memory),
        }
    }

    #[inline]
    pub(crate) fn disks(&self) -> Option<&Disks> {
        self.disks.as_ref()
    }

    /// Returns the space for a log, unless the broker has no disk.
    #[inline]
    pub(crate) fn space(&self, log: Log) -> Option<&Arc<DiskSpace>> {
        self.disks().map(|disks| if log == Log::Journal { &disks.journal } else { &disks.local })
    }

    #[inline]
    pub(crate) fn write_buffer(&self, log: Log) -> &Arc<Budget> {
        &self.write_buffers[log as usize]
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// Returns the budget that input which waits counts against, besides the memory.
    pub(crate) fn input(&self) -> &Arc<Budget> {
        &self.input
    }

    /// Returns the memory in use, less the input that may exceed the limit.
    fn queued_memory(&self) -> usize {
        self.memory.used().saturating_sub(self.input.used().min(self.input.limit()))
    }

    /// Returns whether the scratch log has space for `bytes` of messages that are in memory already.
    pub(crate) fn may_spill(&self, bytes: usize) -> bool {
        self.space(Log::Scratch).is_some_and(|space| bytes <= space.budget().free() / 2)
    }

    /// Reserves room in the journal for a write that the broker makes by itself, without waiting.
    /// The result has no permits if there is no journal.
    pub(crate) fn try_reserve_journal(&self, bytes: usize) -> Option<Vec<Permit>> {
        let Some(space) = self.space(Log::Journal) else { return Some(Vec::new()) };
        let buffered = bytes.min(self.batch_size);
        let buffer = self.write_buffer(Log::Journal).try_acquire(buffered..=buffered, 0)?;
        Some(vec![buffer, space.budget().try_acquire(bytes..=bytes, 0)?])
    }

    /// Checks that a connection which has `held` bytes of metadata may have `more`.
    pub(crate) fn check_connection_metadata(
        &self,
        held: usize,
        more: usize,
    ) -> Result<(), Refusal> {
        if held + more <= CONNECTION_METADATA { Ok(()) } else { self.check_metadata(held, more) }
    }

    /// Checks that a holder of `held` bytes of metadata may have `more`.
    pub(crate) fn check_metadata(&self, held: usize, more: usize) -> Result<(), Refusal> {
        // In a small budget, a fair share is less than one consumer or queue needs.
        let is_small = held + more <= CONNECTION_METADATA && self.metadata.has_reserve();
        let has_room = is_small || more <= self.metadata.allowance(held);
        has_room.then_some(()).ok_or_else(|| self.refusal(Shortage::Metadata))
    }

    /// Returns the refusal for work that cannot wait out a shortage.
    pub(crate) fn refusal(&self, shortage: Shortage) -> Refusal {
        Condition::LimitExceeded.because(self.describe(shortage))
    }

    /// Returns the cause of a shortage, for an error or the log.
    pub(crate) fn describe(&self, shortage: Shortage) -> String {
        let size = |budget: &Budget| ByteSize(budget.limit() as u64);
        let has_database =
            self.disks().is_some_and(|disks| !Arc::ptr_eq(&disks.local, &disks.journal));
        match shortage {
            Shortage::Memory => {
                format!("unconsumed messages fill the memory limit of {}", size(&self.memory))
            }
            Shortage::Metadata => format!(
                "queues, subscriptions and their indexes fill the metadata limit of {}",
                size(&self.metadata)
            ),
            Shortage::Space(Log::Journal) if has_database => {
                format!(
                    "the journal has reached its limit of {} (journal_size)",
                    ByteSize(self.journal_size)
                )
            }
            Shortage::Space(_) => {
                format!("the data directory's disk has less than {} free", ByteSize(self.disk_free))
            }
            Shortage::WriteBuffer => "the disk is not keeping up with the writes".into(),
        }
    }

    /// Returns the shortage that makes producers wait, if there is one.
    pub(crate) fn shortage(&self) -> Option<Shortage> {
        let is_full = |log: &Log| self.space(*log).is_some_and(|space| space.is_full());
        let is_recent = |(_, at): &(_, _)| Now::read().monotonic.since(*at) < REPORT_AFTER;
        let awaited = || self.last_shortage.lock().filter(is_recent).map(|(shortage, _)| shortage);
        Log::BOTH.into_iter().find(is_full).map(Shortage::Space).or_else(awaited)
    }

    /// Records that work has been waiting `since` some time, and logs that from time to time. Taking
    /// turns with others is no shortage, so a short wait and one for the write buffer do not count.
    pub(crate) fn note_wait(&self, shortage: Shortage, since: MonotonicTime, now: MonotonicTime) {
        let is_taking_turns = match shortage {
            Shortage::WriteBuffer => return,
            Shortage::Memory => self.disks.is_some(),
            Shortage::Metadata => false,
            Shortage::Space(log) => self.space(log).is_some_and(|space| !space.is_full()),
        };
        if is_taking_turns && now.since(since) < REPORT_AFTER {
            return;
        }
        let previous = self.last_shortage.lock().replace((shortage, now));
        if previous.is_none() || now.since(self.logged_at.get()) >= LOG_INTERVAL {
            self.logged_at.set(now);
            warn!("producers are waiting: {}", self.describe(shortage));
        }
    }
}
