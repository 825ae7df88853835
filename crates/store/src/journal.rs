//! Group commit: the hand-over between the router's threads and the writer's thread.

use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use ferrymq_jms::{IncomingMessage, Metadata};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Error;
use super::adaptive_spin::AdaptiveSpin;
use super::record::{QueueId, QueueOp, Record, Seq};
use super::stats::JournalStats;
use super::writer::Writer;

/// The number of a batch. Everything staged at a position is on disk once that position is durable.
pub type Position = u64;

/// Messages that were read back from a log.
pub type Fetched = Vec<(Seq, IncomingMessage, Metadata)>;

/// How long acknowledgements that nobody waits for are held back, so that they can share a batch
/// with other records. If they had their own sync, the next send would wait for two syncs.
const ACK_LINGER: Duration = Duration::from_millis(2);

/// A writer that has been idle for this long frees its buffers.
const RELEASE_MEMORY_AFTER: Duration = Duration::from_secs(1);

/// The most read requests served between two batches, so that paging in many queues at once does
/// not delay a sync for long.
const FETCHES_PER_STEP: usize = 4;

/// The staging area for records that await writing, and for requests to read messages back. `R`
/// identifies who made a read request.
pub struct Journal<R> {
    staging: Mutex<Staging<R>>,
    staged: Condvar,
    durable: AtomicU64,
    stats: Mutex<JournalStats>,
}

struct Staging<R> {
    records: Vec<Record>,
    fetches: Vec<(QueueId, Vec<Seq>, R)>,
    /// The position of the last batch that the writer has taken.
    taken: Position,
    /// Whether the writer must start at once. It need not if only removals that nobody waits for
    /// are staged. See [`ACK_LINGER`].
    urgent: bool,
    closed: bool,
    waiters: Vec<(Position, Waker)>,
}

impl<R> Default for Journal<R> {
    fn default() -> Self {
        Self::new()
    }
}

impl<R> Journal<R> {
    /// Creates an empty staging area.
    pub fn new() -> Self {
        let (records, fetches, waiters) = Default::default();
        let staging = Staging { records, fetches, taken: 0, urgent: false, closed: false, waiters };
        let (staged, durable, stats) = Default::default();
        Self { staging: Mutex::new(staging), staged, durable, stats }
    }

    /// Adds `records` to the next batch, and returns its position. A batch is atomic across a
    /// crash.
    pub fn stage(&self, mut records: Vec<Record>) -> Position {
        let urgent =
            records.iter().any(|record| !matches!(record, Record::QueueOp(QueueOp::Remove(..))));
        let mut staging = self.staging.lock();
        let wake = staging.records.is_empty() || (urgent && !staging.urgent);
        staging.urgent |= urgent;
        if staging.records.is_empty() {
            staging.records = records;
        } else {
            staging.records.append(&mut records);
        }
        let position = staging.taken + 1;
        drop(staging);
        if wake {
            self.staged.notify_one();
        }
        position
    }

    /// Requests messages of a queue. The writer reads them after writing everything staged so far.
    pub fn fetch(&self, queue: QueueId, seqs: Vec<Seq>, requester: R) {
        let mut staging = self.staging.lock();
        staging.fetches.push((queue, seqs, requester));
        staging.urgent = true;
        self.staged.notify_one();
    }

    /// Returns the highest position that is durable.
    pub fn durable(&self) -> Position {
        self.durable.load(Ordering::Acquire)
    }

    /// Returns a copy of the log's statistics.
    pub fn log_stats(&self) -> JournalStats {
        self.stats.lock().clone()
    }

    /// Wakes `waker` once `position` is durable, or at once if it already is.
    pub fn wake_at(&self, position: Position, waker: &Waker) {
        let mut staging = self.staging.lock();
        if position <= self.durable() {
            return waker.wake_by_ref();
        }
        staging.waiters.push((position, waker.clone()));
        if position > staging.taken && !std::mem::replace(&mut staging.urgent, true) {
            self.staged.notify_one();
        }
    }

    /// Makes [`Self::run`] return once everything staged is durable.
    pub fn close(&self) {
        self.staging.lock().closed = true;
        self.staged.notify_one();
    }

    /// Writes batches and serves read requests until the journal is closed. An error ends the loop,
    /// and nothing more is confirmed, because the state of the disk is unknown after a failed write
    /// or sync.
    pub fn run(&self, mut writer: Writer, on_fetched: impl Fn(R, Fetched)) -> Result<(), Error> {
        self.stats.lock().bytes = writer.size();
        let mut spin = AdaptiveSpin::default();
        while self.wait_for_work(&mut writer, &mut spin) {
            self.step(&mut writer, &on_fetched)?;
            self.stats.lock().bytes = writer.size();
        }
        writer.close()
    }

    /// Writes the staged records, serves some read requests, and does one step of maintenance.
    pub fn step(&self, writer: &mut Writer, on_fetched: impl Fn(R, Fetched)) -> Result<(), Error> {
        let mut staging = self.staging.lock();
        let records = std::mem::take(&mut staging.records);
        let mut fetches = std::mem::take(&mut staging.fetches).into_iter();
        staging.urgent = false;
        staging.taken += u64::from(!records.is_empty());
        let position = staging.taken;
        drop(staging);

        if !records.is_empty() {
            let began = Instant::now();
            writer.append(&records)?;
            self.stats.lock().record_sync(began.elapsed());
            self.mark_durable(position);
            drop(records);
        }
        for (queue, seqs, requester) in fetches.by_ref().take(FETCHES_PER_STEP) {
            on_fetched(requester, writer.read(queue, &seqs)?);
        }
        if fetches.len() > 0 {
            let mut staging = self.staging.lock();
            staging.fetches.splice(..0, fetches);
            staging.urgent = true;
        }
        writer.maintain()
    }

    /// Blocks until there is work. Returns false once the journal is closed and fully written.
    fn wait_for_work(&self, writer: &mut Writer, spin: &mut AdaptiveSpin) -> bool {
        let is_checkpointing = writer.is_checkpointing();
        let may_wait =
            |staging: &mut Staging<R>| !staging.urgent && !staging.closed && !is_checkpointing;
        spin.spin_until(|| !may_wait(&mut self.staging.lock()));
        let mut staging = self.staging.lock();
        let is_idle = |staging: &mut Staging<R>| may_wait(staging) && staging.records.is_empty();
        if self.staged.wait_while_for(&mut staging, is_idle, RELEASE_MEMORY_AFTER).timed_out() {
            MutexGuard::unlocked(&mut staging, || writer.release_memory());
            self.staged.wait_while(&mut staging, is_idle);
        }
        self.staged.wait_while_for(&mut staging, may_wait, ACK_LINGER);
        !(staging.closed && staging.records.is_empty())
    }

    /// Marks `position` as durable, and wakes the tasks that wait for it.
    fn mark_durable(&self, position: Position) {
        let mut staging = self.staging.lock();
        self.durable.store(position, Ordering::Release);
        let due: Vec<_> = staging.waiters.extract_if(.., |(at, _)| *at <= position).collect();
        drop(staging);
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }
}
