//! A running log, whose stages overlap.
//!
//! | Stage | Thread |
//! |---|---|
//! | Stage records | any |
//! | Encode them | a producer's while the previous batch is being synced, and otherwise the log's |
//! | Write, sync and compact | the log's, in [`JournalThread`] |
//! | Read messages back | the readers', in [`Journal::run_reader`] |
//!
//! None of the store's threads calls the router. They wake its tasks, and send them what they read.

use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use ferrymq_jms::{Formats, MemoryHandle};
use ferrymq_system::{Budget, DiskSpace};
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use super::Error;
use super::encoder::Encoder;
use super::journal_thread::JournalThread;
use super::quarantine::{Quarantine, SetAside};
use super::read::{Fetched, SharedSource};
use super::read_pool::{ReadJob, ReadQueue, locate};
use super::record::{QueueId, Record, Seq};
use super::staging::{Position, Staging};
use super::stats::JournalStats;
use super::writer::Writer;

/// A request gets this many reads in a row before the others have their turn.
const READS_PER_TURN: usize = 32;

/// How often an idle reader checks whether an operator has removed the damaged messages.
const QUARANTINE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a log shares with the rest of the broker.
pub struct JournalContext<R> {
    /// The space that the log may take.
    pub space: Arc<DiskSpace>,
    /// The budget for records that are staged and not yet written. Staging never waits, so senders
    /// must take their turn in this budget first.
    pub write_buffer: Arc<Budget>,
    /// The budget that the ledger counts against.
    pub metadata: Arc<Budget>,
    /// Where damaged messages are set aside.
    pub quarantine: Arc<Quarantine>,
    /// Receives the result of each [`Journal::fetch`].
    pub completions: UnboundedSender<ReadCompletion<R>>,
}

/// The result of a [`Journal::fetch`].
pub struct ReadCompletion<R> {
    /// Who asked for the messages.
    pub requester: R,
    /// The messages, with no damaged ones left among them.
    pub fetched: Fetched,
    /// The damaged messages.
    pub set_aside: Vec<SetAside>,
}

/// The side of a log that all threads use. `R` identifies who made a read request.
pub struct Journal<R> {
    pub(super) context: JournalContext<R>,
    pub(super) staging: Arc<Staging>,
    /// This is `None` until the log is started. Its lock is taken before that of `staging`.
    pub(super) encoder: Mutex<Option<Encoder>>,
    pub(super) reads: ReadQueue<R>,
    pub(super) stats: Arc<Mutex<JournalStats>>,
    /// How to read a started log: its segments, its message formats, and its number.
    reader: OnceLock<(SharedSource, Formats, usize)>,
}

impl<R> Journal<R> {
    /// Creates a log that accepts records and read requests, which wait until it is started.
    pub fn new(batch_size: usize, context: JournalContext<R>) -> Self {
        let budgets = [&context.write_buffer, context.space.budget()].map(Arc::clone);
        let (staging, reads) = (Staging::new(batch_size, budgets).into(), ReadQueue::new());
        let (encoder, stats, reader) = Default::default();
        Self { context, staging, encoder, reads, stats, reader }
    }

    /// Takes over a recovered log, and returns the part that belongs to the log's own thread.
    pub fn start(&self, writer: Writer) -> Result<JournalThread, Error> {
        let Writer { options, encoder, compactor, storage } = writer;
        let reader = (SharedSource::of(&*storage)?, options.formats, encoder.log_number());
        assert!(self.reader.set(reader).is_ok(), "a log is started once");
        *self.encoder.lock() = Some(encoder);
        Ok(JournalThread::new(self, compactor, storage))
    }

    /// Returns the space that the log may take.
    pub(super) fn space(&self) -> &Arc<DiskSpace> {
        &self.context.space
    }

    /// Adds records of about `size` bytes to one batch, and returns its position. A batch is atomic
    /// across a crash.
    pub fn stage(&self, records: Vec<Record>, size: usize) -> Position {
        self.staging.add(records, size)
    }

    /// Encodes staged records on this thread, if the log's thread is busy with an earlier batch. The
    /// caller must hold no lock.
    #[inline]
    pub fn encode_ahead(&self) {
        if self.staging.may_encode_ahead()
            && let Some(mut guard) = self.encoder.try_lock()
            && let Some(encoder) = &mut *guard
            && let Some(records) = self.staging.take_ahead()
        {
            encoder.encode(&records);
            drop(guard);
        }
    }

    /// Requests messages of a queue, which `memory` will count. Those that were staged earlier are
    /// read once they have been written.
    pub fn fetch(&self, queue: QueueId, seqs: Vec<Seq>, memory: MemoryHandle, requester: R) {
        let after = self.staging.end();
        self.reads.push(ReadJob { queue, seqs, after, memory, requester, located: None });
    }

    /// Returns the highest position that is durable.
    #[inline]
    pub fn durable(&self) -> Position {
        self.staging.durable()
    }

    /// Returns a copy of the log's statistics.
    pub fn log_stats(&self) -> JournalStats {
        self.stats.lock().clone()
    }

    /// Wakes `waker` once `position` is durable, or at once if it already is.
    pub fn wake_at(&self, position: Position, waker: &Waker) {
        self.staging.wake_at(position, waker);
    }

    /// Ends the readers, and makes [`JournalThread::run`] return once everything staged is durable.
    pub fn close(&self) {
        self.staging.close();
        self.reads.close();
    }

    /// Serves read requests on the calling thread, until the log is closed or a read fails.
    pub fn run_reader(&self) -> Result<(), Error> {
        while !self.reads.is_closed() {
            if !self.serve_read(QUARANTINE_CHECK_INTERVAL)? {
                self.context.quarantine.recount();
            }
        }
        Ok(())
    }

    /// Gives one read request a turn. Returns false if there was none within `timeout`.
    pub fn serve_read(&self, timeout: Duration) -> Result<bool, Error> {
        let Some((mut job, written)) = self.reads.pop(timeout) else { return Ok(false) };
        let located = job.located.take().or_else(|| {
            let (refs, frames) = locate(self.encoder.lock().as_ref()?, job.queue, &job.seqs);
            let is_complete = refs.len() == job.seqs.len() || written.position >= job.after;
            (is_complete && frames.end() <= written.end).then_some((refs, frames))
        });
        let (Some((refs, mut frames)), Some((source, formats, log))) = (located, self.reader.get())
        else {
            self.reads.defer(job, written);
            return Ok(true);
        };
        if !frames.read(source, READS_PER_TURN)? {
            self.reads.push(ReadJob { located: Some((refs, frames)), ..job });
            return Ok(true);
        }
        let mut fetched = frames.into_messages(&refs, *formats, Some(*log), &job.memory);
        let quarantine = |damaged| self.context.quarantine.add(*log, damaged);
        let set_aside = fetched.damaged.drain(..).map(quarantine).collect();
        // The receiver is gone only when the broker stops.
        let _ = self.context.completions.send(ReadCompletion {
            requester: job.requester,
            fetched,
            set_aside,
        });
        Ok(true)
    }
}
