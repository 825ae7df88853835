//! Keeps partly received and partly sent messages within the budgets.
//!
//! An incoming message that is small and arrives quickly stays in a buffer. Any other message first
//! reserves the disk space for all of its bytes, and is then spilled to a temporary file. When it is
//! complete, it waits in line for memory and is read back. A broker without a disk reserves memory
//! in the same way.

mod manager;
mod message;

use std::fmt;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use ferrymq_jms::{PartialMessage, Refusal};
use ferrymq_system::clock::{MonotonicTime, Now};
use ferrymq_system::tasks::spawn_blocking;
use ferrymq_system::{Budget, Permit, Request};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use self::manager::MAX_BUFFERED;
pub use self::manager::SpoolManager;
use self::message::SpooledMessage;
use crate::resources::{ConnectionMemory, MemoryPermit, Pinned, Shortage};

/// A buffer smaller than this is not worth a file write of its own, unless memory is tight.
const MIN_SPILL_SIZE: usize = 64 << 10;

/// A message that takes longer than this to arrive is spilled, however much memory is free.
const SLOW_MESSAGE_TIME: Duration = Duration::from_secs(1);

/// How many partly received messages one connection may have. Each may keep a file open.
const MAX_PARTIAL_MESSAGES: usize = 1024;

/// How often a message that waits checks whether it has waited too long.
pub const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

type SharedMessage = Arc<Mutex<SpooledMessage>>;

/// The partly received messages of one connection.
///
/// The protocol owns the messages, and only appends to their buffers. Spilling and loading happen
/// in [`Self::poll_progress`], which the connection calls once per turn.
pub struct Spool {
    manager: Arc<SpoolManager>,
    messages: Vec<Weak<Mutex<SpooledMessage>>>,
    /// A spill or a load that is running on a blocking thread. The protocol gets no input
    /// meanwhile.
    job: Option<JoinHandle<Progress>>,
    wait: Option<Box<Wait>>,
    pinned: Pinned,
    deadline: Option<Instant>,
}

/// The wait of one message for memory or disk space.
struct Wait {
    message: Weak<Mutex<SpooledMessage>>,
    since: MonotonicTime,
    /// This is `None` while the message waits for the earlier sends of its connection.
    request: Option<(Shortage, Request)>,
    /// Counts the connection's buffers as input, which limits how many more frames are completed.
    input: Permit,
}

/// What has been reserved for a large message that has arrived.
pub struct Reserved {
    /// Counts the message's bytes.
    pub memory: Arc<MemoryPermit>,
    /// Reserves the message's room in the budget where it will stay.
    pub(crate) room: Permit,
}

/// Whether a completely received message may reserve the memory that it needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// The message must wait, because earlier sends of its connection are waiting. It would hold
    /// memory that others need for as long as they do.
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
    /// The protocol can now take its message, or its refusal if nothing is reserved. Before reading
    /// from the socket again, the caller must run the protocol on its input and then poll the spool
    /// again.
    Ready(Option<Reserved>),
}

/// Why a message did not get a permit.
enum Denied {
    NotYet,
    /// The message has waited too long, and has been refused.
    Refused,
}

/// The protocol's handle to a [`SpooledMessage`].
struct MessageHandle(SharedMessage);

impl Spool {
    /// Creates an empty spool.
    pub fn new(manager: Arc<SpoolManager>) -> Self {
        let (messages, job, wait, pinned, deadline) = Default::default();
        Self { manager, messages, job, wait, pinned, deadline }
    }

    /// Returns whether the connection must stop reading from its socket for now.
    pub fn is_paused(&self) -> bool {
        self.job.is_some() || self.wait.is_some()
    }

    /// Returns when to poll the spool again, if nothing is read before then.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Returns what the partly received messages hold, as of the last poll.
    pub fn pinned(&self) -> Pinned {
        self.pinned
    }

    /// Returns the state that the spools of all connections share.
    pub fn manager(&self) -> &SpoolManager {
        &self.manager
    }

    /// Spills buffers that are too large or too old, and loads the message that the protocol waits
    /// for. Returns `Pending` while a spill or a load is running, or a message waits. The caller must
    /// then also poll again at the [`Self::deadline`].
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
            let messages: Vec<_> = self.messages.iter().filter_map(Weak::upgrade).collect();
            self.pinned = self.find_pinned(&messages);
            let started = match messages.iter().find(|message| message.lock().is_awaiting_load()) {
                Some(complete) => self.start_load(complete, admission, task),
                None => match self
                    .choose_spill(&messages, now)
                    .filter(|_| admission != Admission::Forced)
                {
                    Some(message) => self.start_spill(message, &messages, task),
                    None => {
                        self.wait = None;
                        return Poll::Ready(Progress::Idle);
                    }
                },
            };
            match started {
                Ok(job) => (self.job, self.wait) = (Some(job), None),
                Err(Denied::Refused) => return Poll::Ready(Progress::Ready(None)),
                Err(Denied::NotYet) => {
                    self.wait.iter_mut().for_each(|wait| wait.input.resize(buffered(&messages)));
                    self.deadline = Some(now + RECHECK_INTERVAL);
                    return Poll::Pending;
                }
            }
        }
    }

    /// Discards all partly received messages, because the connection has ended.
    pub fn clear(&mut self) {
        let messages = self.messages.drain(..).filter_map(|message| message.upgrade());
        // A running job may hold a message's lock. In that case the messages are freed when the
        // protocol is dropped.
        for message in messages.filter(|_| self.job.is_none()) {
            message.lock().refuse("the connection has ended".into());
        }
        (self.wait, self.pinned) = Default::default();
    }

    fn find_pinned(&self, messages: &[SharedMessage]) -> Pinned {
        let has_overflowed = messages.iter().any(|message| message.lock().has_overflowed());
        let disk = has_overflowed && self.manager.disk().is_some();
        let input =
            (has_overflowed && !disk) || buffered(messages) > 2 * ConnectionMemory::UNCOUNTED;
        Pinned { input, disk, output: false }
    }

    /// Returns the message whose buffer is to be spilled now, if there is one.
    fn choose_spill<'a>(
        &mut self,
        messages: &'a [SharedMessage],
        now: Instant,
    ) -> Option<&'a SharedMessage> {
        let largest = messages.iter().max_by_key(|message| message.lock().buffered())?;
        let (total, message) = (buffered(messages), largest.lock());
        let is_worthwhile = message.buffered() >= MIN_SPILL_SIZE;
        let slow_at = (is_worthwhile && self.manager.disk().is_some())
            .then(|| message.started_at + SLOW_MESSAGE_TIME);
        self.deadline = slow_at.filter(|late| *late > now);
        let is_due = total > self.manager.buffer_limit()
            || (is_worthwhile && message.has_overflowed())
            || slow_at.is_some_and(|late| late <= now);
        // A small message need not wait for a full disk while there is memory for it.
        let may_stay = |needed: RangeInclusive<usize>| {
            let lacks_room = self.manager.overflow_budget().0.allowance(0) < *needed.start();
            lacks_room
                && total <= MAX_BUFFERED
                && self.manager.resources.memory().allowance(total) > 0
        };
        let stays = message.size() == 0 || message.room_needed(&self.manager).is_some_and(may_stay);
        (is_due && !stays).then_some(largest)
    }

    fn start_spill(
        &mut self,
        message: &SharedMessage,
        all_messages: &[SharedMessage],
        task: &Context<'_>,
    ) -> Result<JoinHandle<Progress>, Denied> {
        let (manager, needed) =
            (Arc::clone(&self.manager), message.lock().room_needed(&self.manager));
        if let Some(needed) = needed {
            // The connection's other messages cannot finish while this one waits, so it must not
            // wait for room that they hold.
            let roomiest = all_messages.iter().max_by_key(|other| other.lock().spare_room());
            let room = match roomiest.and_then(|other| other.lock().give_up_room(*needed.start())) {
                Some(room) => room,
                None if message.lock().may_overdraw(&manager) => {
                    manager.resources.memory().charge(*needed.end())
                }
                None => self.acquire(message, manager.overflow_budget(), needed, task)?,
            };
            message.lock().add_room(room);
        }
        let message = Arc::clone(message);
        Ok(spawn_blocking(move || {
            let message = &mut message.lock();
            message.spill(&manager).unwrap_or_else(|error| message.refuse(failure(&error)));
            Progress::Idle
        }))
    }

    fn start_load(
        &mut self,
        message: &SharedMessage,
        admission: Admission,
        task: &Context<'_>,
    ) -> Result<JoinHandle<Progress>, Denied> {
        let (manager, size) = (Arc::clone(&self.manager), message.lock().size());
        let budget = manager.resources.memory();
        let memory = match admission {
            _ if manager.disk().is_none() => None,
            Admission::Forced => Some(budget.charge(size)),
            Admission::AfterEarlierSends => {
                self.wait_of(message).request = None;
                return Err(Denied::NotYet);
            }
            Admission::WithinBudget => {
                Some(self.acquire(message, (budget, Shortage::Memory), size..=size, task)?)
            }
        };
        let message = Arc::clone(message);
        Ok(spawn_blocking(move || {
            let message = &mut message.lock();
            let loaded = message.load(&manager, memory);
            Progress::Ready(loaded.inspect_err(|error| message.refuse(failure(error))).ok())
        }))
    }

    /// Takes a part of a budget for a message, at once or in its turn.
    fn acquire(
        &mut self,
        message: &SharedMessage,
        (budget, shortage): (&Arc<Budget>, Shortage),
        bytes: RangeInclusive<usize>,
        task: &Context<'_>,
    ) -> Result<Permit, Denied> {
        let wait = self.wait_of(message);
        wait.request.take_if(|(awaited, _)| *awaited != shortage);
        if wait.request.is_none()
            && let Some(permit) = budget.try_acquire(bytes.clone(), 0)
        {
            return Ok(permit);
        }
        let (_, request) = wait.request.get_or_insert_with(|| (shortage, budget.request(bytes)));
        if request.poll_granted(task.waker()).is_ready() {
            return Ok(request.take().expect("a request that was granted has a permit"));
        }
        let (since, now) = (wait.since, Now::read().monotonic);
        let (resources, send_wait) = (&self.manager.resources, self.manager.resources.send_wait());
        if now.since(since) < send_wait {
            resources.note_wait(shortage, since, now);
            return Err(Denied::NotYet);
        }
        let cause = resources.describe(shortage);
        message.lock().refuse(format!("a large message waited {send_wait:?} for room: {cause}"));
        self.wait = None;
        Err(Denied::Refused)
    }

    fn wait_of(&mut self, message: &SharedMessage) -> &mut Wait {
        let message = Arc::downgrade(message);
        self.wait.take_if(|wait| !wait.message.ptr_eq(&message));
        self.wait.get_or_insert_with(|| {
            let input = self.manager.resources.input().charge(0);
            Wait { message, since: Now::read().monotonic, request: None, input }.into()
        })
    }
}

fn buffered(messages: &[SharedMessage]) -> usize {
    messages.iter().map(|message| message.lock().buffered()).sum()
}

fn failure(error: &std::io::Error) -> String {
    format!("cannot keep a large message as it arrives: {error}")
}

impl ferrymq_jms::Spool for Spool {
    fn begin(&mut self, declared_size: Option<usize>) -> Box<dyn PartialMessage> {
        if self.messages.len() == MAX_PARTIAL_MESSAGES {
            self.messages.retain(|message| message.strong_count() > 0);
        }
        let declared_size = declared_size.unwrap_or(0).min(self.manager.max_message_size());
        let message = Arc::new(Mutex::new(SpooledMessage::new(&self.manager, declared_size)));
        if self.messages.len() == MAX_PARTIAL_MESSAGES {
            let reason =
                format!("a connection may be sending {MAX_PARTIAL_MESSAGES} messages at once");
            message.lock().refuse(reason + ", and no more");
        } else {
            self.messages.push(Arc::downgrade(&message));
        }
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
