//! Half-received and half-sent messages, kept within the memory budget.
//!
//! One that is small and quick to arrive stays in memory, and is charged for. Any other goes on into
//! a temporary file, and is read back once it is complete and there is room for all of it.

mod half_sent;
mod part;
mod room;

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use ferrymq_jms::{PartialMessage, Refusal};
pub use half_sent::HALF_SENT_PATIENCE;
use parking_lot::Mutex;
use part::Part;
pub use room::Spools;
use room::{AMPLE, PROMPT};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::MemoryPermit;
use ferrymq_system::tasks::spawn_blocking;

/// Less than this is not worth a write of its own.
const WRITE_SIZE: usize = 64 << 10;

/// How many messages one connection may be in the middle of. Each may hold a file open.
const MAX_PARTS: usize = 1024;

/// How often a message that waits for room asks again.
const RETRY: Duration = Duration::from_millis(10);

/// One connection's half-received messages. Its protocol owns them, and only ever adds to their
/// buffers. All else happens in [`Self::poll_tend`], once a turn.
pub struct Spool {
    shared: Arc<Spools>,
    connection: u64,
    parts: Vec<Weak<Mutex<Part>>>,
    resident: usize,
    /// A write or a read, on another thread. The protocol gets no input meanwhile.
    job: Option<JoinHandle<Progress>>,
    /// Since when the connection has waited for room.
    waiting_since: Option<Instant>,
    due: Option<Instant>,
}

/// Whether a complete message may take the memory that it needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// Not yet: earlier sends of its connection are waiting, and it would take their room.
    Behind,
    IfRoom,
    /// Over the budget if need be, because the broker is stopping.
    Forced,
}

/// What came of tending a spool.
pub enum Progress {
    /// There is nothing to do before the next read, or before [`Spool::due`].
    Idle,
    /// The protocol can have its message, which this charge covers, or else its refusal. Give it
    /// its input again, and then tend the spool again, before any more is read.
    Ready(Option<Arc<MemoryPermit>>),
}

/// A protocol's end of a [`Part`].
struct Handle(Arc<Mutex<Part>>);

impl Spool {
    pub fn new(shared: Arc<Spools>, connection: u64) -> Self {
        Self {
            shared,
            connection,
            parts: Vec::new(),
            resident: 0,
            job: None,
            waiting_since: None,
            due: None,
        }
    }

    /// Whether the connection must read no more for now.
    pub fn is_paused(&self) -> bool {
        self.job.is_some() || self.waiting_since.is_some()
    }

    /// When to tend it again, if nothing is read before.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Moves bytes out of memory, or back into it. Pending while they are on their way.
    pub fn poll_tend(
        &mut self,
        now: Instant,
        admission: Admission,
        task: &mut Context<'_>,
    ) -> Poll<Progress> {
        self.due = None;
        loop {
            if let Some(job) = &mut self.job {
                let progress = ready!(Pin::new(job).poll(task));
                self.job = None;
                if let Ok(ready @ Progress::Ready(_)) = progress {
                    return Poll::Ready(ready);
                }
            }
            self.parts.retain(|part| part.strong_count() > 0);
            let waiting_since = self.waiting_since.take();
            if self.parts.is_empty() {
                self.note_resident(0);
                return Poll::Ready(Progress::Idle);
            }
            let parts: Vec<_> = self.parts.iter().filter_map(Weak::upgrade).collect();
            self.job = self.relieve(&parts, waiting_since.is_some(), now);
            if self.job.is_some() {
                self.waiting_since = waiting_since;
                continue;
            }
            let progress = self.seek_room(&parts, admission, waiting_since.unwrap_or(now), now);
            if self.job.is_none() {
                return Poll::Ready(progress);
            }
        }
    }

    pub fn shared(&self) -> &Spools {
        &self.shared
    }

    /// Discards everything, because the connection has ended.
    pub fn clear(&mut self) {
        let parts = self.parts.drain(..).filter_map(|part| part.upgrade());
        // A job may hold one for a moment. Then they go with the protocol instead.
        for part in parts.filter(|_| self.job.is_none()) {
            part.lock().refuse(self.shared.memory(), "the connection has ended".into());
        }
    }

    fn note_resident(&mut self, resident: usize) {
        if self.resident != resident {
            self.shared.note_resident(std::mem::replace(&mut self.resident, resident), resident);
        }
    }

    /// Sets about emptying a buffer that is too large or too old, if there is one. A connection
    /// that `is_waiting` for room empties them all, or they could be what it waits for.
    fn relieve(
        &mut self,
        parts: &[Arc<Mutex<Part>>],
        is_waiting: bool,
        now: Instant,
    ) -> Option<JoinHandle<Progress>> {
        let buffered: usize = parts.iter().map(|part| part.lock().buffered()).sum();
        self.note_resident(parts.iter().map(|part| part.lock().resident()).sum());
        let is_over = buffered > self.shared.allowance();
        let must_move = |part: &&Arc<Mutex<Part>>| {
            let part = part.lock();
            let is_sizeable = part.buffered() >= WRITE_SIZE;
            let late_from = (is_sizeable && self.shared.has_disk()).then_some(part.begun + PROMPT);
            self.due = self.due.into_iter().chain(late_from.filter(|late| *late > now)).min();
            let is_due = is_over && part.buffered() * parts.len() >= buffered
                || is_sizeable && part.has_overflowed()
                || late_from.is_some_and(|late| late <= now);
            let is_in_the_way = is_waiting && self.shared.has_disk() && part.buffered() > 0;
            is_due && !part.is_awaited() || is_in_the_way
        };
        let part = parts.iter().find(must_move).filter(|_| !self.shared.lacks_disk())?;
        let (shared, part) = (Arc::clone(&self.shared), Arc::clone(part));
        Some(spawn_blocking(move || {
            let part = &mut part.lock();
            let was_awaited = part.is_awaited();
            shared.empty_buffer(part);
            // A failure has refused it, and no more input will come to tell its protocol.
            if was_awaited && !part.is_awaited() { Progress::Ready(None) } else { Progress::Idle }
        }))
    }

    /// Sets about bringing back the message that the protocol awaits, or lets the others grow, or
    /// waits for the room to do so.
    fn seek_room(
        &mut self,
        parts: &[Arc<Mutex<Part>>],
        admission: Admission,
        since: Instant,
        now: Instant,
    ) -> Progress {
        if let Some(awaited) = parts.iter().find(|part| part.lock().is_awaited()) {
            let part = &mut awaited.lock();
            if let Some(permit) = self.shared.admit(self.connection, part, admission, since, now) {
                let (shared, part) = (Arc::clone(&self.shared), Arc::clone(awaited));
                let load = move || Progress::Ready(shared.load(&mut part.lock(), permit));
                self.job = Some(spawn_blocking(load));
                return Progress::Idle;
            } else if self.shared.give_up(part, now - since) {
                return Progress::Ready(None);
            }
        } else {
            let size = parts.iter().map(|part| part.lock().size()).sum();
            if self.shared.may_grow(self.connection, size, now) {
                return Progress::Idle;
            } else if let Some(largest) = parts.iter().max_by_key(|part| part.lock().size()) {
                self.shared.give_up(&mut largest.lock(), now - since);
            }
        }
        (self.waiting_since, self.due) = (Some(since), Some(now + RETRY));
        Progress::Idle
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.note_resident(0);
    }
}

impl ferrymq_jms::Spool for Spool {
    fn begin(&mut self, claimed: Option<usize>) -> Box<dyn PartialMessage> {
        let memory = self.shared.memory();
        let mut part = Part::new(memory, claimed.filter(|size| *size <= AMPLE).unwrap_or(0));
        if self.parts.len() == MAX_PARTS {
            self.parts.retain(|part| part.strong_count() > 0);
        }
        if self.parts.len() == MAX_PARTS {
            let reason = format!("a connection may be sending {MAX_PARTS} messages at once");
            part.refuse(memory, reason + ", and no more");
            return Box::new(Handle(Arc::new(Mutex::new(part))));
        }
        let part = Arc::new(Mutex::new(part));
        self.parts.push(Arc::downgrade(&part));
        Box::new(Handle(part))
    }
}

impl PartialMessage for Handle {
    fn append(&mut self, piece: &[u8]) {
        self.0.lock().append(piece);
    }

    fn finish(&mut self) -> Poll<Result<Bytes, Refusal>> {
        self.0.lock().finish()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("size", &self.0.lock().size()).finish_non_exhaustive()
    }
}
