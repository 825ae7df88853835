//! The memory of one connection: how much it may read and write at a time, and when it is too slow.
//!
//! Every connection may always move a few KiB, which no budget counts, so that acknowledgements and
//! small messages flow whatever others do. All larger buffers count against the memory budget.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::clock::{MonotonicTime, Now};
use ferrymq_system::{Budget, Permit, Request};

use super::{Memory, Resources, Shortage};
use crate::disk::Log;

/// The size of a read and of a write that are always allowed.
const MIN_READ: usize = 2 << 10;
const MIN_WRITE: usize = 4 << 10;

/// A connection that needs room to complete a frame gets this much more, which suffices for all but
/// unusual frames. Half-received frames therefore do not jam each other.
const FRAME_GRANT: usize = 256 << 10;

/// A slow peer is disconnected once others have waited this long for what it holds.
const OTHERS_WAIT: Duration = Duration::from_secs(2);

/// Which budgets a connection holds a part of, until its peer reads or writes more.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Pinned {
    /// It has messages or output that the peer has not taken.
    pub output: bool,
    /// It has part of a frame or of a message in memory.
    pub input: bool,
    /// It has a spill file, or has reserved the space for one.
    pub disk: bool,
}

/// One connection's part of the budgets, apart from its messages.
pub struct ConnectionMemory {
    resources: Arc<Resources>,
    /// Counts the unwritten output in the memory budget, and in the total over all connections.
    output: [Permit; 2],
    state: Permit,
    /// The room to complete a large frame when memory is short, and the request for more.
    frame_grant: Permit,
    frame_request: Option<(Request, MonotonicTime)>,
}

impl ConnectionMemory {
    /// A partial frame or unwritten output of up to this size is not counted.
    pub const UNCOUNTED: usize = 8 << 10;

    /// Creates the account of a connection that holds nothing.
    pub fn new(resources: Arc<Resources>) -> Self {
        let output = [resources.memory(), &resources.output].map(|budget| budget.charge(0));
        let (state, frame_grant) = (resources.metadata().charge(0), resources.input.charge(0));
        Self { resources, output, state, frame_grant, frame_request: None }
    }

    /// Returns the memory budget.
    #[inline]
    pub fn memory(&self) -> &Memory {
        self.resources.memory()
    }

    /// Returns how many bytes to read now, at most `wanted`. `partial` is the size of the incomplete
    /// frame, and `waiting` that of the sends which wait. `None` means that the connection waits in
    /// line for the memory to complete its frame.
    #[inline]
    pub fn read_size(&mut self, wanted: usize, partial: usize, waiting: usize) -> Option<usize> {
        let allowed = self.memory().allowance(partial + waiting).min(wanted);
        if partial < Self::UNCOUNTED || allowed >= MIN_READ {
            self.leave_line();
            return Some(allowed.max(MIN_READ));
        } else if self.frame_grant.bytes() < partial + MIN_READ {
            let needed = partial + FRAME_GRANT - self.frame_grant.bytes();
            let join = || (self.resources.input.request(needed..=needed), Now::read().monotonic);
            let (request, _) = self.frame_request.get_or_insert_with(join);
            self.frame_grant.merge(request.take()?);
            self.frame_request = None;
        }
        Some(partial.min(self.frame_grant.bytes() - partial))
    }

    /// Gives up the wait for the memory to complete a frame, and any that was granted.
    #[inline]
    pub fn leave_line(&mut self) {
        self.frame_grant.resize(0);
        self.frame_request = None;
    }

    /// Checks a connection that waits in line.
    ///
    /// # Errors
    /// It has waited for longer than a send may.
    pub fn check_wait(&self) -> Result<(), Refusal> {
        let Some((_, since)) = self.frame_request else { return Ok(()) };
        let (now, send_wait) = (Now::read().monotonic, self.resources.send_wait());
        self.resources.note_wait(Shortage::Memory, since, now);
        let reason = || {
            let cause = self.resources.describe(Shortage::Memory);
            Condition::LimitExceeded
                .because(format!("a frame waited {send_wait:?} for room: {cause}"))
        };
        (now.since(since) < send_wait).then_some(()).ok_or_else(reason)
    }

    /// Returns whether the connection waits in line for the memory to complete a frame.
    #[inline]
    pub fn is_in_line(&self) -> bool {
        self.frame_request.is_some()
    }

    /// Returns `Ready` once [`Self::read_size`] should be asked again.
    pub fn poll_granted(&self, waker: &Waker) -> Poll<()> {
        self.frame_request
            .as_ref()
            .map_or(Poll::Pending, |(request, _)| request.poll_granted(waker))
    }

    /// Returns how large the output may grow, at most `wanted`, if it has `unwritten` bytes now. That
    /// is zero only while the memory [is overdrawn](Self::is_overdrawn).
    #[inline]
    pub fn write_size(&self, wanted: usize, unwritten: usize) -> usize {
        match self.memory().allowance(unwritten) {
            0 if self.is_overdrawn() => 0,
            allowed => (unwritten + allowed).clamp(MIN_WRITE, wanted),
        }
    }

    /// Returns whether unwritten output has exhausted the memory, so that none may be added.
    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.resources.output.free() == 0 && self.memory().free() == 0
    }

    /// Counts the buffers that hold unwritten output.
    #[inline]
    pub fn set_output_size(&mut self, bytes: usize) {
        let counted = bytes.saturating_sub(Self::UNCOUNTED);
        self.output.iter_mut().for_each(|permit| permit.resize(counted));
    }

    /// Counts the state of the connection's protocol and transport. If that has grown beyond the
    /// connection's share of an exhausted budget, this calls `shrink`, which returns the new size.
    ///
    /// # Errors
    /// The state is still too large.
    #[inline]
    pub fn set_state_size(
        &mut self,
        bytes: usize,
        shrink: impl FnOnce() -> usize,
    ) -> Result<(), Refusal> {
        let before = self.state.bytes();
        self.resize_state(before, bytes).or_else(|_| self.resize_state(before, shrink()))
    }

    #[inline]
    fn resize_state(&mut self, before: usize, bytes: usize) -> Result<(), Refusal> {
        self.state.track(bytes);
        // Half of the reserve is left to connections that are in use, because closing one is harsher
        // than refusing a send or a new consumer.
        if bytes > before
            && !self.resources.metadata().has_reserve()
            && bytes > self.resources.connection_state_floor()
        {
            return self.resources.check_metadata(before, bytes - before);
        }
        Ok(())
    }

    /// Checks a peer that has been slow for some seconds.
    ///
    /// # Errors
    /// The peer must be disconnected, because others wait for what it has `pinned`.
    pub fn check_slow_peer(&self, pinned: Pinned) -> Result<(), Refusal> {
        let is_awaited = |budget: &Budget| budget.longest_wait() >= OTHERS_WAIT;
        let (memory, disk) = (self.memory(), self.resources.space(Log::Scratch));
        // Without a disk, the messages of a consumer that is disconnected stay in memory.
        let output_matters = (disk.is_some() && is_awaited(memory))
            || (self.resources.output.free() == 0 && memory.available() == 0);
        let reason = if pinned.output && output_matters {
            "others wait for memory, and the client has stopped reading or reads too slowly"
        } else if pinned.input && (is_awaited(memory) || is_awaited(&self.resources.input)) {
            "others wait for memory, and the client is too slow to finish its message"
        } else if pinned.disk && disk.is_some_and(|disk| is_awaited(disk.budget())) {
            "others wait for disk space, and the client is too slow to finish its message"
        } else {
            return Ok(());
        };
        Err(Condition::LimitExceeded.because(reason))
    }
}
