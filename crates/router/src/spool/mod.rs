//! Keeps partly received and partly sent messages within the memory budget.
//!
//! An incoming message that is small and arrives quickly stays in memory, under a memory permit.
//! Any other message is spilled to a temporary file. It is read back when it is complete and the
//! budget has space for all of it.

mod manager;
mod message;
mod output;

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use ferrymq_jms::{PartialMessage, Refusal};
use ferrymq_system::tasks::spawn_blocking;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;

pub use self::manager::SpoolManager;
use self::manager::{LARGE_BUFFER_LIMIT, SLOW_MESSAGE_TIME};
use self::message::SpooledMessage;
pub use self::output::OUTPUT_SPILL_DELAY;
use crate::MemoryPermit;

/// A buffer smaller than this is not worth a file write of its own.
const MIN_SPILL_SIZE: usize = 64 << 10;

/// How many partly received messages one connection may have. Each may keep a file open.
const MAX_PARTIAL_MESSAGES: usize = 1024;

/// How often a message that waits for memory or disk space tries again.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// The partly received messages of one connection.
///
/// The protocol owns the messages, and only appends to their buffers. Spilling and loading happen
/// in [`Self::poll_progress`], which the connection calls once per turn.
pub struct Spool {
    manager: Arc<SpoolManager>,
    connection: u64,
    messages: Vec<Weak<Mutex<SpooledMessage>>>,
    resident: usize,
    /// A spill or a load that is running on a blocking thread. The protocol gets no input
    /// meanwhile.
    job: Option<JoinHandle<Progress>>,
    /// When the connection began to wait for memory or disk space.
    waiting_since: Option<Instant>,
    deadline: Option<Instant>,
}

/// Whether a completely received message may reserve the memory that it needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// The message must wait, because earlier sends of its connection are waiting and it would take
    /// the memory that they need.
    AfterEarlierSends,
    /// The message is admitted when the memory budget allows it.
    WithinBudget,
    /// The message is admitted even if it exceeds the budget, because the broker is stopping.
    Forced,
}

/// The result of [`Spool::poll_progress`].
pub enum Progress {
    /// There is nothing to do until the next socket read, or until [`Spool::deadline`].
    Idle,
    /// The protocol can now take its message, which this permit covers, or its refusal if there is
    /// no permit. Before reading from the socket again, the caller must run the protocol on its
    /// input and then poll the spool again.
    Ready(Option<Arc<MemoryPermit>>),
}

/// The protocol's handle to a [`SpooledMessage`].
struct MessageHandle(Arc<Mutex<SpooledMessage>>);

impl Spool {
    /// Creates an empty spool for the connection with this id.
    pub fn new(manager: Arc<SpoolManager>, connection: u64) -> Self {
        Self {
            manager,
            connection,
            messages: Vec::new(),
            resident: 0,
            job: None,
            waiting_since: None,
            deadline: None,
        }
    }

    /// Returns whether the connection must stop reading from its socket for now.
    pub fn is_paused(&self) -> bool {
        self.job.is_some() || self.waiting_since.is_some()
    }

    /// Returns when to poll the spool again, if nothing is read before then.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Spills buffers that are too large or too old, and loads the message that the protocol waits
    /// for. Returns `Pending` while a spill or a load is running.
    pub fn poll_progress(
        &mut self,
        now: Instant,
        admission: Admission,
        task: &mut Context<'_>,
    ) -> Poll<Progress> {
        self.deadline = None;
        loop {
            if let Some(job) = &mut self.job {
                let progress = ready!(Pin::new(job).poll(task));
                self.job = None;
                if let Ok(ready @ Progress::Ready(_)) = progress {
                    return Poll::Ready(ready);
                }
            }
            self.messages.retain(|message| message.strong_count() > 0);
            let waiting_since = self.waiting_since.take();
            if self.messages.is_empty() {
                self.update_resident(0);
                return Poll::Ready(Progress::Idle);
            }
            let messages: Vec<_> = self.messages.iter().filter_map(Weak::upgrade).collect();
            self.job = self.start_spill(&messages, waiting_since.is_some(), now);
            if self.job.is_some() {
                self.waiting_since = waiting_since;
                continue;
            }
            let progress =
                self.admit_or_pause(&messages, admission, waiting_since.unwrap_or(now), now);
            if self.job.is_none() {
                return Poll::Ready(progress);
            }
        }
    }

    /// Returns the state that the spools of all connections share.
    pub fn manager(&self) -> &SpoolManager {
        &self.manager
    }

    /// Discards all partly received messages, because the connection has ended.
    pub fn clear(&mut self) {
        let messages = self.messages.drain(..).filter_map(|message| message.upgrade());
        // A running job may hold a message's lock. In that case the messages are freed when the
        // protocol is dropped.
        for message in messages.filter(|_| self.job.is_none()) {
            message.lock().refuse(self.manager.memory(), "the connection has ended".into());
        }
    }

    /// Updates this connection's share of the total that all spools have in memory.
    fn update_resident(&mut self, resident: usize) {
        if self.resident != resident {
            self.manager.update_resident(std::mem::replace(&mut self.resident, resident), resident);
        }
    }

    /// Starts to spill a buffer that is too large or too old, if there is one.
    ///
    /// A connection that is waiting for memory spills all its buffers, because they could be using
    /// the memory that it waits for.
    fn start_spill(
        &mut self,
        messages: &[Arc<Mutex<SpooledMessage>>],
        is_waiting: bool,
        now: Instant,
    ) -> Option<JoinHandle<Progress>> {
        let buffered: usize = messages.iter().map(|message| message.lock().buffered()).sum();
        self.update_resident(messages.iter().map(|message| message.lock().resident()).sum());
        let is_over_limit = buffered > self.manager.buffer_limit();
        let must_spill = |message: &&Arc<Mutex<SpooledMessage>>| {
            let message = message.lock();
            let is_worth_spilling = message.buffered() >= MIN_SPILL_SIZE;
            let slow_at = (is_worth_spilling && self.manager.has_disk())
                .then_some(message.started_at + SLOW_MESSAGE_TIME);
            self.deadline =
                self.deadline.into_iter().chain(slow_at.filter(|late| *late > now)).min();
            let is_due = is_over_limit && message.buffered() * messages.len() >= buffered
                || is_worth_spilling && message.has_overflowed()
                || slow_at.is_some_and(|late| late <= now);
            let may_block_admission =
                is_waiting && self.manager.has_disk() && message.buffered() > 0;
            is_due && !message.is_awaiting_load() || may_block_admission
        };
        let message = messages.iter().find(must_spill).filter(|_| !self.manager.is_disk_low())?;
        let (manager, message) = (Arc::clone(&self.manager), Arc::clone(message));
        Some(spawn_blocking(move || {
            let message = &mut message.lock();
            let was_awaiting_load = message.is_awaiting_load();
            manager.spill_buffer(message);
            // A failed spill refuses the message. If the message was complete, no further input
            // will make the protocol notice the refusal, so report it here.
            if was_awaiting_load && !message.is_awaiting_load() {
                Progress::Ready(None)
            } else {
                Progress::Idle
            }
        }))
    }

    /// Starts to load the message that the protocol waits for. If there is none, checks that the
    /// incomplete messages may grow. Pauses the connection if memory or disk space is lacking.
    fn admit_or_pause(
        &mut self,
        messages: &[Arc<Mutex<SpooledMessage>>],
        admission: Admission,
        since: Instant,
        now: Instant,
    ) -> Progress {
        if let Some(awaited) = messages.iter().find(|message| message.lock().is_awaiting_load()) {
            let message = &mut awaited.lock();
            if let Some(permit) =
                self.manager.admit(self.connection, message, admission, since, now)
            {
                let (manager, message) = (Arc::clone(&self.manager), Arc::clone(awaited));
                let load = move || Progress::Ready(manager.load(&mut message.lock(), permit));
                self.job = Some(spawn_blocking(load));
                return Progress::Idle;
            } else if self.manager.refuse_if_timed_out(message, now - since) {
                return Progress::Ready(None);
            }
        } else {
            let size = messages.iter().map(|message| message.lock().size()).sum();
            if self.manager.may_grow(self.connection, size, now) {
                return Progress::Idle;
            } else if let Some(largest) =
                messages.iter().max_by_key(|message| message.lock().size())
            {
                self.manager.refuse_if_timed_out(&mut largest.lock(), now - since);
            }
        }
        (self.waiting_since, self.deadline) = (Some(since), Some(now + RETRY_INTERVAL));
        Progress::Idle
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.update_resident(0);
    }
}

impl ferrymq_jms::Spool for Spool {
    fn begin(&mut self, declared_size: Option<usize>) -> Box<dyn PartialMessage> {
        let memory = self.manager.memory();
        let mut message = SpooledMessage::new(
            memory,
            declared_size.filter(|size| *size <= LARGE_BUFFER_LIMIT).unwrap_or(0),
        );
        if self.messages.len() == MAX_PARTIAL_MESSAGES {
            self.messages.retain(|message| message.strong_count() > 0);
        }
        if self.messages.len() == MAX_PARTIAL_MESSAGES {
            let reason =
                format!("a connection may be sending {MAX_PARTIAL_MESSAGES} messages at once");
            message.refuse(memory, reason + ", and no more");
            return Box::new(MessageHandle(Arc::new(Mutex::new(message))));
        }
        let message = Arc::new(Mutex::new(message));
        self.messages.push(Arc::downgrade(&message));
        Box::new(MessageHandle(message))
    }
}

impl PartialMessage for MessageHandle {
    fn append(&mut self, chunk: &[u8]) {
        self.0.lock().append(chunk);
    }

    fn finish(&mut self) -> Poll<Result<Bytes, Refusal>> {
        self.0.lock().finish()
    }
}

impl fmt::Debug for MessageHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("size", &self.0.lock().size()).finish_non_exhaustive()
    }
}
