//! Decides how much memory and disk space the partly received messages of all connections may use.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrymq_system::clock;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::message::SpooledMessage;
use super::{Admission, RETRY_INTERVAL};
use crate::Router;
use crate::memory::{Memory, MemoryPermit, Pressure};
use crate::resources::ResourceAlarm;

/// How many bytes a connection may buffer while memory is plentiful, or when there is no disk.
pub(super) const LARGE_BUFFER_LIMIT: usize = 4 << 20;
/// How many bytes a connection may buffer under memory pressure.
const SMALL_BUFFER_LIMIT: usize = 256 << 10;

/// Connections get the large buffer limit while all buffers together are within the budget divided
/// by this. The share is small because the allocator retains several times the size of a buffer
/// that has grown.
const BUFFER_BUDGET_DIVISOR: usize = 16;

/// A message that takes longer than this to arrive is spilled, however much memory is free.
pub(super) const SLOW_MESSAGE_TIME: Duration = Duration::from_secs(1);

/// How long an admitted message waits for the previously loaded message to be paged out.
const PAGE_OUT_WAIT: Duration = Duration::from_secs(5);

/// The state and the limits that the spools of all connections share.
pub struct SpoolManager {
    router: Arc<Router>,
    /// The directory for spill files. Without one, everything stays in memory.
    directory: Option<PathBuf>,
    max_message_size: usize,
    send_wait: Duration,
    /// The bytes that all spools have in memory, as of each connection's last turn.
    resident: AtomicUsize,
    /// When a spilled message was last admitted to memory, and its permit.
    last_admission: Mutex<(Instant, Weak<MemoryPermit>)>,
    /// The permit of the large message that was loaded last.
    last_loaded: Mutex<Weak<MemoryPermit>>,
    /// On a broker without a disk, the one connection whose messages may grow under memory
    /// pressure, and when they last grew. If all connections could, they would fill the memory with
    /// incomplete messages and none could finish.
    growing_connection: Mutex<Option<(u64, Instant)>>,
    /// Held while a connection spills its unwritten output.
    pub(super) output_spill_lock: Mutex<()>,
}

impl SpoolManager {
    /// Creates the shared state. Spill files go into `directory`, if there is one. A message that
    /// waits longer than `send_wait` for memory or disk space is refused.
    pub fn new(
        router: Arc<Router>,
        directory: Option<PathBuf>,
        max_message_size: usize,
        send_wait: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            router,
            directory,
            max_message_size,
            send_wait,
            resident: AtomicUsize::new(0),
            last_admission: Mutex::new((Instant::now(), Weak::new())),
            last_loaded: Mutex::default(),
            growing_connection: Mutex::default(),
            output_spill_lock: Mutex::default(),
        })
    }

    pub(super) fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    pub(super) fn has_disk(&self) -> bool {
        self.directory.is_some()
    }

    /// Returns whether the broker has a disk that is low on free space.
    pub(super) fn is_disk_low(&self) -> bool {
        self.has_disk() && !self.router.resources.has_disk_room()
    }

    pub(super) fn has_disk_to_spare(&self, size: usize) -> bool {
        self.router.resources.has_disk_to_spare(size as u64)
    }

    pub(super) fn memory(&self) -> &Arc<Memory> {
        self.router.memory()
    }

    /// Records that the bytes which one spool has in memory have changed from `before` to `after`.
    pub(super) fn update_resident(&self, before: usize, after: usize) {
        self.resident.fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
    }

    /// Returns how many bytes one connection may keep in buffers.
    pub(super) fn buffer_limit(&self) -> usize {
        let memory = self.memory();
        let is_under_pressure = memory.pressure() > Pressure::Low
            || self.resident.load(Ordering::Relaxed) > memory.limit() / BUFFER_BUDGET_DIVISOR;
        if is_under_pressure && self.has_disk() { SMALL_BUFFER_LIMIT } else { LARGE_BUFFER_LIMIT }
    }

    /// Moves a message's buffer to its overflow, and refuses the message if that fails. Blocks on
    /// I/O.
    pub(super) fn spill_buffer(&self, message: &mut SpooledMessage) {
        let moved = match &self.directory {
            Some(directory) => message.move_to_file(self.memory(), directory),
            None => message.move_to_map(self.max_message_size),
        };
        moved.unwrap_or_else(|error| self.fail(message, &error));
    }

    /// Returns whether a connection with `size` bytes of partly received messages may read more.
    pub(super) fn may_grow(&self, connection: u64, size: usize, now: Instant) -> bool {
        let memory = self.memory();
        if size <= LARGE_BUFFER_LIMIT {
            return true;
        } else if self.has_disk() {
            return !self.is_disk_low();
        } else if memory.pressure() == Pressure::Low {
            return true;
        }
        // The connection that grew last can always finish once consumers have taken the other
        // messages. Like any send, it may exceed the budget if it has most of the budget to itself.
        let leaves_room = |all: usize| {
            all.saturating_sub(size.min(self.max_message_size)) < memory.limit() / 8 * 5
        };
        let has_room = leaves_room(self.resident.load(Ordering::Relaxed))
            && (memory.pressure() < Pressure::High || leaves_room(memory.used()));
        let mut growing_connection = self.growing_connection.lock();
        let is_taken = growing_connection
            .is_some_and(|(holder, used)| holder != connection && now < used + SLOW_MESSAGE_TIME);
        if has_room && !is_taken {
            *growing_connection = Some((connection, now));
        }
        has_room && !is_taken
    }

    /// Returns a permit for the whole of a complete message, or `None` if the message must go on
    /// waiting. `since` is when it began to wait.
    pub(super) fn admit(
        &self,
        connection: u64,
        message: &SpooledMessage,
        admission: Admission,
        since: Instant,
        now: Instant,
    ) -> Option<Arc<MemoryPermit>> {
        match admission {
            _ if !self.has_disk() => {
                self.growing_connection.lock().take_if(|(holder, _)| *holder == connection);
                Some(message.clone_permit())
            }
            Admission::Forced => {
                Some(self.memory().empty_permit()).inspect(|permit| permit.add(message.size()))
            }
            // In both of these cases, the message would take memory that others need and then wait
            // while holding it.
            Admission::AfterEarlierSends => None,
            Admission::WithinBudget
                if message.size() > LARGE_BUFFER_LIMIT && self.is_disk_low() =>
            {
                None
            }
            Admission::WithinBudget => self.reserve(message.size(), since, now),
        }
    }

    fn reserve(&self, size: usize, since: Instant, now: Instant) -> Option<Arc<MemoryPermit>> {
        // A long wait allows a message to exceed the budget. Normally only the time since the last
        // admission counts, and only a quarter of that while the previously admitted message may
        // still release its memory. In the last eighth of `send_wait`, time counts in full.
        let mut last_admission = self.last_admission.lock();
        let (admitted_at, previous) = &*last_admission;
        let counted_wait =
            (now - since.max(*admitted_at)) / if previous.strong_count() > 0 { 4 } else { 1 };
        let late = (now - since).saturating_sub(self.send_wait / 8 * 7);
        let permit = self.memory().reserve(size, counted_wait.max(late))?;
        *last_admission = (now, Arc::downgrade(&permit));
        Some(permit)
    }

    /// Loads a complete message into memory. Returns its permit, or `None` if loading failed and
    /// the message was refused. Blocks on I/O.
    pub(super) fn load(
        &self,
        message: &mut SpooledMessage,
        permit: Arc<MemoryPermit>,
    ) -> Option<Arc<MemoryPermit>> {
        if self.has_disk() && message.size() > LARGE_BUFFER_LIMIT {
            self.wait_for_page_out(&permit);
        }
        message.load(permit).inspect_err(|error| self.fail(message, error)).ok()?;
        Some(message.clone_permit())
    }

    /// Blocks, for a limited time, until the previously loaded message has left memory or the
    /// pressure has fallen.
    ///
    /// A permit that raises the pressure to [`Pressure::Elevated`] also makes the router page out.
    /// Waiting for that leaves the last quarter of the budget to read buffers and the allocator.
    fn wait_for_page_out(&self, permit: &Arc<MemoryPermit>) {
        let deadline = Instant::now() + PAGE_OUT_WAIT;
        let mut last_loaded = self.last_loaded.lock();
        while last_loaded.strong_count() > 0
            && self.memory().pressure() >= Pressure::Elevated
            && Instant::now() < deadline
        {
            std::thread::sleep(RETRY_INTERVAL);
        }
        *last_loaded = Arc::downgrade(permit);
    }

    fn fail(&self, message: &mut SpooledMessage, error: &io::Error) {
        message
            .refuse(self.memory(), format!("cannot keep a large message as it arrives: {error}"));
    }

    /// Refuses a message that has waited too long, and returns whether it did. A shorter wait logs
    /// a resource alarm.
    pub(super) fn refuse_if_timed_out(
        &self,
        message: &mut SpooledMessage,
        waited: Duration,
    ) -> bool {
        let alarm = if self.is_disk_low() { ResourceAlarm::Disk } else { ResourceAlarm::Memory };
        if waited >= self.send_wait {
            let (wait, cause) = (self.send_wait, self.router.resources.describe(alarm));
            let reason = format!("a large message waited {wait:?} for room: {cause}");
            message.refuse(self.memory(), reason);
        } else if waited >= SLOW_MESSAGE_TIME {
            self.router.resources.log_alarm(alarm, clock::Now::read());
        }
        waited >= self.send_wait
    }
}
