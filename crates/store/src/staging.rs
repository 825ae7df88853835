//! Group commit: the records that wait to be written, and the tasks that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use ferrymq_system::{AdaptiveSpin, Budget, Permit};
use parking_lot::{Condvar, Mutex};

use super::record::{QueueOp, Record};
use super::segment::BLOCK;

/// The number of a batch. Everything staged at a position is on disk once that position is durable.
pub type Position = u64;

/// How long acknowledgements that nobody waits for are held back, so that they can share a batch
/// with other records. If they had their own sync, the next send would wait for two syncs.
const ACK_LINGER: Duration = Duration::from_millis(2);

/// Records of at least this size are worth encoding before the log's thread is ready for them.
pub const MIN_ENCODED_AHEAD: usize = 64 << 10;

/// The batches that a log's thread has not yet taken.
pub(super) struct Staging {
    state: Mutex<State>,
    has_work: Condvar,
    durable: AtomicU64,
    /// Whether [`Self::take_ahead`] would return records.
    may_encode_ahead: AtomicBool,
    batch_size: usize,
    /// The budgets that each batch counts against until it is written.
    budgets: [Arc<Budget>; 2],
}

#[derive(Default)]
struct State {
    batches: VecDeque<StagedBatch>,
    /// The position of the last batch that the log's thread has taken.
    taken: Position,
    /// Whether the log's thread must start at once. It need not if only removals that nobody waits
    /// for are staged. See [`ACK_LINGER`].
    is_urgent: bool,
    is_closed: bool,
    waiters: Vec<(Position, Waker)>,
}

pub(super) struct StagedBatch {
    /// The records that have not been encoded yet, and their size.
    pub(super) records: Vec<Record>,
    unencoded_size: usize,
    size: usize,
    permits: [Permit; 2],
}

impl StagedBatch {
    /// Returns the disk space that the batch has been granted.
    pub(super) fn granted_space(&self) -> usize {
        let [_, space] = &self.permits;
        space.bytes()
    }
}

/// Why [`Staging::wait`] returned.
#[derive(PartialEq, Eq)]
pub(super) enum Wakeup {
    Work,
    TimedOut,
    /// The log is closed, and every batch has been taken.
    Closed,
}

impl Staging {
    pub(super) fn new(batch_size: usize, budgets: [Arc<Budget>; 2]) -> Self {
        let (state, has_work, durable, may_encode_ahead) = Default::default();
        Self { state, has_work, durable, may_encode_ahead, batch_size, budgets }
    }

    /// Adds records of about `size` bytes to one batch, and returns its position.
    pub(super) fn add(&self, mut records: Vec<Record>, size: usize) -> Position {
        let is_urgent =
            records.iter().any(|record| !matches!(record, Record::QueueOp(QueueOp::Remove(..))));
        let mut state = self.state.lock();
        let must_wake = state.batches.is_empty() || (is_urgent && !state.is_urgent);
        state.is_urgent |= is_urgent;
        match state.batches.back_mut().filter(|last| last.size + size <= self.batch_size) {
            Some(last) => {
                last.records.append(&mut records);
                (last.size, last.unencoded_size) = (last.size + size, last.unencoded_size + size);
                last.permits.iter().for_each(|permit| permit.add(size));
            }
            None => {
                // A batch that is one large message counts as no more than a full batch in the
                // write buffer, so that it does not shut out small senders.
                let [buffer, disk] = &self.budgets;
                let permits = [buffer.charge(size.min(self.batch_size)), disk.charge(size + BLOCK)];
                state.batches.push_back(StagedBatch {
                    records,
                    unencoded_size: size,
                    size,
                    permits,
                });
            }
        }
        self.note_encodable(&state);
        let position = state.taken + state.batches.len() as Position;
        drop(state);
        if must_wake {
            self.has_work.notify_one();
        }
        position
    }

    /// Returns the position at which everything that has been staged is durable.
    pub(super) fn end(&self) -> Position {
        let state = self.state.lock();
        state.taken + state.batches.len() as Position
    }

    #[inline]
    pub(super) fn durable(&self) -> Position {
        self.durable.load(Ordering::Acquire)
    }

    #[inline]
    pub(super) fn may_encode_ahead(&self) -> bool {
        self.may_encode_ahead.load(Ordering::Relaxed)
    }

    /// Takes the records that the next batch has so far. The batch stays open for more.
    pub(super) fn take_ahead(&self) -> Option<Vec<Record>> {
        let mut state = self.state.lock();
        self.may_encode_ahead.swap(false, Ordering::Relaxed).then_some(())?;
        let next = state.batches.front_mut()?;
        next.unencoded_size = 0;
        Some(std::mem::take(&mut next.records))
    }

    /// Takes the next batch, with its position.
    pub(super) fn take_batch(&self) -> Option<(Position, StagedBatch)> {
        let mut state = self.state.lock();
        let batch = state.batches.pop_front();
        state.is_urgent = !state.batches.is_empty();
        state.taken += Position::from(batch.is_some());
        self.note_encodable(&state);
        Some((state.taken, batch?))
    }

    /// Wakes `waker` once `position` is durable, or at once if it already is.
    pub(super) fn wake_at(&self, position: Position, waker: &Waker) {
        let mut state = self.state.lock();
        if position <= self.durable() {
            return waker.wake_by_ref();
        }
        state.waiters.push((position, waker.clone()));
        if position > state.taken && !std::mem::replace(&mut state.is_urgent, true) {
            self.has_work.notify_one();
        }
    }

    /// Marks `position` as durable, and wakes the tasks that wait for it.
    pub(super) fn mark_durable(&self, position: Position) {
        let mut state = self.state.lock();
        self.durable.store(position, Ordering::Release);
        let due: Vec<_> = state.waiters.extract_if(.., |(at, _)| *at <= position).collect();
        drop(state);
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.has_work.notify_one();
    }

    /// Blocks until a batch is to be written, for at most `timeout`.
    pub(super) fn wait(&self, timeout: Duration, spin: &mut AdaptiveSpin) -> Wakeup {
        let may_wait =
            |state: &mut State| !state.is_urgent && !state.is_closed && !timeout.is_zero();
        spin.spin_until(|| !may_wait(&mut self.state.lock()));
        let mut state = self.state.lock();
        let is_idle = |state: &mut State| may_wait(state) && state.batches.is_empty();
        if self.has_work.wait_while_for(&mut state, is_idle, timeout).timed_out() {
            return Wakeup::TimedOut;
        }
        self.has_work.wait_while_for(&mut state, may_wait, ACK_LINGER);
        if state.is_closed && state.batches.is_empty() { Wakeup::Closed } else { Wakeup::Work }
    }

    /// Records whether the next batch is worth encoding while the log's thread is busy with an
    /// earlier one. An oversized batch is left to that thread, because it would occupy a producer's
    /// thread for too long.
    fn note_encodable(&self, state: &State) {
        let size = state.batches.front().map_or(0, |next| next.unencoded_size);
        let is_worthwhile =
            state.taken > self.durable() && (MIN_ENCODED_AHEAD..=self.batch_size).contains(&size);
        if self.may_encode_ahead() != is_worthwhile {
            self.may_encode_ahead.store(is_worthwhile, Ordering::Relaxed);
        }
    }
}
