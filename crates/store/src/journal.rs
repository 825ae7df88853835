//! Group commit: where the router's threads meet the writer's.

use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use ferrymq_jms::{IncomingMessage, Metadata};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Error;
use super::activity::JournalStats;
use super::record::{QueueId, QueueOp, Record, Seq};
use super::vigil::AdaptiveSpin;
use super::writer::Writer;

/// Counts batches. All that was staged at a position is on disk once that position is durable.
pub type Position = u64;

/// Messages that were read back.
pub type Fetched = Vec<(Seq, IncomingMessage, Metadata)>;

/// How long acknowledgements that nobody waits for look for a batch to ride in. A sync of their
/// own would make the next send wait for two.
const RIDE_WAIT: Duration = Duration::from_millis(2);

/// A writer that has had nothing to do for this long frees its buffers.
const REST_AFTER: Duration = Duration::from_secs(1);

/// So that many queues that page in at once delay a sync by little.
const FETCHES_PER_STEP: usize = 4;

/// Records on their way to disk, and requests by some `R` to read messages back.
pub struct Journal<R> {
    staging: Mutex<Staging<R>>,
    staged: Condvar,
    durable: AtomicU64,
    activity: Mutex<JournalStats>,
}

struct Staging<R> {
    records: Vec<Record>,
    fetches: Vec<(QueueId, Vec<Seq>, R)>,
    /// The position of the last batch that the writer took.
    taken: Position,
    urgent: bool,
    closed: bool,
    waiters: Vec<(Position, Waker)>,
}

impl<R> Journal<R> {
    pub fn new() -> Self {
        let (records, fetches, waiters) = Default::default();
        let staging = Staging { records, fetches, taken: 0, urgent: false, closed: false, waiters };
        let (staged, durable, activity) = Default::default();
        Self { staging: Mutex::new(staging), staged, durable, activity }
    }

    /// Moves `records` into the next batch, which after a crash is there whole or not at all.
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

    /// Asks for messages of a queue, which are read once all that is staged has been written.
    pub fn fetch(&self, queue: QueueId, seqs: Vec<Seq>, requester: R) {
        let mut staging = self.staging.lock();
        staging.fetches.push((queue, seqs, requester));
        staging.urgent = true;
        self.staged.notify_one();
    }

    pub fn durable(&self) -> Position {
        self.durable.load(Ordering::Acquire)
    }

    pub fn activity(&self) -> JournalStats {
        self.activity.lock().clone()
    }

    /// Has `waker` woken once `position` is durable, which may be now.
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

    /// Makes [`Self::run`] return once all that is staged is durable.
    pub fn close(&self) {
        self.staging.lock().closed = true;
        self.staged.notify_one();
    }

    /// Writes and reads until closed. After an error nothing more is confirmed, since what a
    /// failed write or sync left on disk cannot be known.
    pub fn run(&self, mut writer: Writer, deliver: impl Fn(R, Fetched)) -> Result<(), Error> {
        self.activity.lock().bytes = writer.size();
        let mut vigil = AdaptiveSpin::default();
        while self.wait_for_work(&mut writer, &mut vigil) {
            self.step(&mut writer, &deliver)?;
            self.activity.lock().bytes = writer.size();
        }
        writer.close()
    }

    /// Writes what is staged, reads what is asked for, and does some upkeep.
    pub fn step(&self, writer: &mut Writer, deliver: impl Fn(R, Fetched)) -> Result<(), Error> {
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
            self.activity.lock().note_sync(began.elapsed());
            self.publish(position);
            drop(records);
        }
        for (queue, seqs, requester) in fetches.by_ref().take(FETCHES_PER_STEP) {
            deliver(requester, writer.read(queue, &seqs)?);
        }
        if fetches.len() > 0 {
            let mut staging = self.staging.lock();
            staging.fetches.splice(..0, fetches);
            staging.urgent = true;
        }
        writer.maintain()
    }

    /// False once it is closed and all is written.
    fn wait_for_work(&self, writer: &mut Writer, vigil: &mut AdaptiveSpin) -> bool {
        let is_busy = writer.is_busy();
        let may_rest = |it: &mut Staging<R>| !it.urgent && !it.closed && !is_busy;
        vigil.keep(|| !may_rest(&mut self.staging.lock()));
        let mut staging = self.staging.lock();
        let is_idle = |it: &mut Staging<R>| may_rest(it) && it.records.is_empty();
        if self.staged.wait_while_for(&mut staging, is_idle, REST_AFTER).timed_out() {
            MutexGuard::unlocked(&mut staging, || writer.rest());
            self.staged.wait_while(&mut staging, is_idle);
        }
        self.staged.wait_while_for(&mut staging, may_rest, RIDE_WAIT);
        !(staging.closed && staging.records.is_empty())
    }

    fn publish(&self, position: Position) {
        let mut staging = self.staging.lock();
        self.durable.store(position, Ordering::Release);
        let due: Vec<_> = staging.waiters.extract_if(.., |(at, _)| *at <= position).collect();
        drop(staging);
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }
}
