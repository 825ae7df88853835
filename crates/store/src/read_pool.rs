//! The queue of read requests, which a few threads serve beside the log's own thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::MemoryHandle;
use parking_lot::{Condvar, Mutex};

use super::encoder::Encoder;
use super::ledger::MessageRef;
use super::read::FrameReader;
use super::record::{QueueId, Seq};
use super::staging::Position;
use super::storage::SegmentId;

/// A request to read messages of one queue. `R` identifies who made it.
pub(super) struct ReadJob<R> {
    pub(super) queue: QueueId,
    pub(super) seqs: Vec<Seq>,
    /// The position at which everything that was staged before the request is written.
    pub(super) after: Position,
    pub(super) memory: MemoryHandle,
    pub(super) requester: R,
    /// The messages that the ledger has, and the progress of reading them.
    pub(super) located: Option<(Vec<(Seq, MessageRef)>, FrameReader)>,
}

/// How far a log has been written.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Written {
    pub(super) position: Position,
    /// The newest segment and its size.
    pub(super) end: (SegmentId, u64),
}

pub(super) struct ReadQueue<R> {
    state: Mutex<State<R>>,
    has_work: Condvar,
}

struct State<R> {
    ready: VecDeque<ReadJob<R>>,
    /// The jobs whose messages have not been written yet.
    deferred: Vec<ReadJob<R>>,
    written: Written,
    is_closed: bool,
}

impl<R> ReadQueue<R> {
    pub(super) fn new() -> Self {
        let (ready, deferred, written, is_closed) = Default::default();
        let state = Mutex::new(State { ready, deferred, written, is_closed });
        Self { state, has_work: Condvar::new() }
    }

    /// Puts a job behind the others.
    pub(super) fn push(&self, job: ReadJob<R>) {
        let mut state = self.state.lock();
        if !state.is_closed {
            state.ready.push_back(job);
            self.has_work.notify_one();
        }
    }

    /// Keeps a job until more has been written than `seen`.
    pub(super) fn defer(&self, job: ReadJob<R>, seen: Written) {
        let mut state = self.state.lock();
        match state.written == seen {
            true => state.deferred.push(job),
            false => state.ready.push_back(job),
        }
    }

    pub(super) fn set_written(&self, written: Written) {
        let State { ready, deferred, written: current, .. } = &mut *self.state.lock();
        if std::mem::replace(current, written) != written && !deferred.is_empty() {
            ready.extend(deferred.drain(..));
            self.has_work.notify_all();
        }
    }

    /// Waits for a job for at most `timeout`, and returns it with how far the log is written.
    pub(super) fn pop(&self, timeout: Duration) -> Option<(ReadJob<R>, Written)> {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State<R>| state.ready.is_empty() && !state.is_closed;
        self.has_work.wait_while_for(&mut state, is_idle, timeout);
        Some((state.ready.pop_front()?, state.written))
    }

    /// Drops all jobs, and any that are added later.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let jobs = (std::mem::take(&mut state.ready), std::mem::take(&mut state.deferred));
        drop(state);
        drop(jobs);
        self.has_work.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }
}

/// Finds those of a queue's messages that are live. Their segments are kept for as long as the
/// returned reader exists.
pub(super) fn locate(
    Encoder { ledger, segments, .. }: &Encoder,
    queue: QueueId,
    seqs: &[Seq],
) -> (Vec<(Seq, MessageRef)>, FrameReader) {
    let index = ledger.indexes.get(&queue);
    let refs: Vec<_> = seqs.iter().filter_map(|&seq| Some((seq, index?.get(seq)?))).collect();
    let salt_of = |id| Arc::clone(&segments.get(id).expect("a live message has a segment").salt);
    let frames = FrameReader::new(refs.iter().flat_map(|(_, found)| found.frames()), salt_of);
    (refs, frames)
}
