//! Which half-received messages may have memory, and which may have disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::part::Part;
use super::{Admission, RETRY};
use crate::Router;
use crate::memory::{Memory, MemoryPermit, Pressure};
use crate::resources::ResourceAlarm;
use ferrymq_system::clock;

/// How much a connection keeps in buffers while memory is plentiful, and otherwise.
pub(super) const AMPLE: usize = 4 << 20;
const SCANT: usize = 256 << 10;

/// Buffers are ample while all of them come to less than the budget divided by this. It is a small
/// part, because the allocator keeps several times what growing buffers have held.
const BUFFERS_SHARE: usize = 16;

/// A message that takes longer than this to arrive goes to disk, however much memory is free.
pub(super) const PROMPT: Duration = Duration::from_secs(1);

/// How long a message that has its room waits for the one before it to leave memory.
const PAGE_OUT_WAIT: Duration = Duration::from_secs(5);

/// What the spools of all connections share.
pub struct Spools {
    router: Arc<Router>,
    /// With none, everything stays in memory.
    directory: Option<PathBuf>,
    message_size: usize,
    send_wait: Duration,
    /// What all connections have in memory, as of their last turns.
    resident: AtomicUsize,
    /// When a message last got the room to be read back, and that room.
    last_admission: Mutex<(Instant, Weak<MemoryPermit>)>,
    last_loaded: Mutex<Weak<MemoryPermit>>,
    /// Without a disk, the one connection that may fill crowded memory, and when it last did.
    /// If all might, they would fill it with beginnings, and none could finish.
    right_of_way: Mutex<Option<(u64, Instant)>>,
    pub(super) setting_aside: Mutex<()>,
}

impl Spools {
    pub fn new(
        router: Arc<Router>,
        directory: Option<PathBuf>,
        message_size: usize,
        send_wait: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            router,
            directory,
            message_size,
            send_wait,
            resident: AtomicUsize::new(0),
            last_admission: Mutex::new((Instant::now(), Weak::new())),
            last_loaded: Mutex::default(),
            right_of_way: Mutex::default(),
            setting_aside: Mutex::default(),
        })
    }

    pub(super) fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    pub(super) fn has_disk(&self) -> bool {
        self.directory.is_some()
    }

    pub(super) fn lacks_disk(&self) -> bool {
        self.has_disk() && !self.router.resources.has_disk_room()
    }

    pub(super) fn has_disk_to_spare(&self, size: usize) -> bool {
        self.router.resources.has_disk_to_spare(size as u64)
    }

    pub(super) fn memory(&self) -> &Arc<Memory> {
        self.router.memory()
    }

    /// Notes that what one connection has in memory has gone from one size to another.
    pub(super) fn note_resident(&self, before: usize, after: usize) {
        self.resident.fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
    }

    /// How much one connection may keep in buffers.
    pub(super) fn allowance(&self) -> usize {
        let memory = self.memory();
        let is_crowded = memory.pressure() > Pressure::Low
            || self.resident.load(Ordering::Relaxed) > memory.limit() / BUFFERS_SHARE;
        if is_crowded && self.has_disk() { SCANT } else { AMPLE }
    }

    /// Blocks.
    pub(super) fn empty_buffer(&self, part: &mut Part) {
        let moved = match &self.directory {
            Some(directory) => part.move_to_file(self.memory(), directory),
            None => part.move_to_map(self.message_size),
        };
        moved.unwrap_or_else(|error| self.fail(part, &error));
    }

    /// Whether a connection that has `size` bytes of half-received messages may read more.
    pub(super) fn may_grow(&self, connection: u64, size: usize, now: Instant) -> bool {
        let memory = self.memory();
        if size <= AMPLE {
            return true;
        } else if self.has_disk() {
            return !self.lacks_disk();
        } else if memory.pressure() == Pressure::Low {
            return true;
        }
        // Whoever grew last can always finish once consumers have taken the rest. Like any send, it
        // may pass the budget if it has much of that to itself.
        let leaves_room =
            |all: usize| all.saturating_sub(size.min(self.message_size)) < memory.limit() / 8 * 5;
        let has_room = leaves_room(self.resident.load(Ordering::Relaxed))
            && (memory.pressure() < Pressure::High || leaves_room(memory.held()));
        let mut right_of_way = self.right_of_way.lock();
        let is_taken =
            right_of_way.is_some_and(|(holder, used)| holder != connection && now < used + PROMPT);
        if has_room && !is_taken {
            *right_of_way = Some((connection, now));
        }
        has_room && !is_taken
    }

    /// The charge for all of a complete message that has waited `since` then, if it may have it.
    pub(super) fn admit(
        &self,
        connection: u64,
        part: &Part,
        admission: Admission,
        since: Instant,
        now: Instant,
    ) -> Option<Arc<MemoryPermit>> {
        match admission {
            _ if !self.has_disk() => {
                self.right_of_way.lock().take_if(|(holder, _)| *holder == connection);
                Some(part.permit())
            }
            Admission::Forced => Some(self.memory().permit()).inspect(|it| it.add(part.size())),
            // Either way, it would take room that others need, and then wait in it.
            Admission::Behind => None,
            Admission::IfRoom if part.size() > AMPLE && self.lacks_disk() => None,
            Admission::IfRoom => self.reserve(part.size(), since, now),
        }
    }

    fn reserve(&self, size: usize, since: Instant, now: Instant) -> Option<Arc<MemoryPermit>> {
        // A long wait entitles it to pass the budget. But a wait in a line that moves counts only
        // when time is running out, and for less while the message in front may yet make room.
        let mut last_admission = self.last_admission.lock();
        let (admitted, room) = &*last_admission;
        let stuck = (now - since.max(*admitted)) / if room.strong_count() > 0 { 4 } else { 1 };
        let late = (now - since).saturating_sub(self.send_wait / 8 * 7);
        let permit = self.memory().reserve(size, stuck.max(late))?;
        *last_admission = (now, Arc::downgrade(&permit));
        Some(permit)
    }

    /// Returns `permit` unless the message is refused. Blocks.
    pub(super) fn load(
        &self,
        part: &mut Part,
        permit: Arc<MemoryPermit>,
    ) -> Option<Arc<MemoryPermit>> {
        if self.has_disk() && part.size() > AMPLE {
            self.await_turn(&permit);
        }
        part.load(permit).inspect_err(|error| self.fail(part, error)).ok()?;
        Some(part.permit())
    }

    /// A charge that makes memory tight also has the router page out. Waiting a little for that
    /// leaves the last quarter of the budget to read buffers and the allocator. Blocks.
    fn await_turn(&self, permit: &Arc<MemoryPermit>) {
        let deadline = Instant::now() + PAGE_OUT_WAIT;
        let mut last_loaded = self.last_loaded.lock();
        while last_loaded.strong_count() > 0
            && self.memory().pressure() >= Pressure::Tight
            && Instant::now() < deadline
        {
            std::thread::sleep(RETRY);
        }
        *last_loaded = Arc::downgrade(permit);
    }

    fn fail(&self, part: &mut Part, error: &io::Error) {
        part.refuse(self.memory(), format!("cannot keep a large message as it arrives: {error}"));
    }

    /// Refuses a message once it has waited too long, and tells whether it did.
    pub(super) fn give_up(&self, part: &mut Part, waited: Duration) -> bool {
        let shortage = if self.lacks_disk() { ResourceAlarm::Disk } else { ResourceAlarm::Memory };
        if waited >= self.send_wait {
            let (wait, cause) = (self.send_wait, self.router.resources.describe(shortage));
            let reason = format!("a large message waited {wait:?} for room: {cause}");
            part.refuse(self.memory(), reason);
        } else if waited >= PROMPT {
            self.router.resources.log_alarm(shortage, clock::Now::read());
        }
        waited >= self.send_wait
    }
}
