//! Decides whether a message may join its queues now, and reserves what it needs there.
//!
//! A message is in memory already when it gets here. In its queues it will need metadata, and either
//! space in a log or memory for as long as it stays. Space and write buffers are reserved for a whole
//! batch of sends at a time.

use std::sync::Arc;
use std::task::{Poll, Waker};

use ferrymq_jms::{IncomingMessage, Message};
use ferrymq_store::MIN_SHARED_SIZE;
use ferrymq_system::{Budget, Permit, Request};

use super::{CONNECTION_METADATA, QUEUE_RESERVE, Resources, Shortage};
use crate::disk::Log;
use crate::queue::Queue;
use crate::routing::Route;

/// About how much metadata one message takes in one queue, or as one duplicate id.
pub(crate) const ENTRY_SIZE: usize = 64;

/// A queue's entries may take this much of its reserve, even if the budget is exhausted.
const MIN_QUEUE_SHARE: usize = QUEUE_RESERVE / 2;

/// About how many bytes a log takes for a message's preamble, and for each queue that it joins.
const PREAMBLE_SIZE: usize = 160;
const ENQUEUE_SIZE: usize = 40;

/// How far into the memory's reserve, or beyond it, sends that may unblock others are admitted.
const UNBLOCKING_MEMORY: usize = 8 << 20;

/// What a send will need.
#[derive(Default)]
pub(crate) struct Demand<'a> {
    /// For each log, the bytes that would be written to it.
    stored: [usize; 2],
    entries: usize,
    /// What the spool reserved for the message while it arrived.
    pub(crate) reserved: Option<&'a Permit>,
    /// Whether this send may be what lets others free memory, so that it may draw on the reserves
    /// whatever its queues hold.
    is_unblocking: bool,
    /// About how many bytes of further sends will follow at once.
    following: usize,
}

/// What the largest of a send's queues holds. It decides whether the send may draw on a reserve.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holding {
    pub(crate) bytes: usize,
    pub(crate) entries: usize,
}

/// One sender's reservations, and its place in line.
#[derive(Default)]
pub(crate) struct Admission {
    batch: Option<BatchRoom>,
    logs: [LogGrants; 2],
}

/// What the budgets allowed when a batch began, less what its sends have taken.
struct BatchRoom {
    metadata: usize,
    /// Whether messages that are in no log can stay in memory.
    has_memory: bool,
    /// What the batch's queues will hold in addition, once it is published.
    added: Holding,
}

#[derive(Default)]
struct LogGrants {
    space: Grant,
    buffer: Grant,
    /// The bytes that were admitted since the log last had nothing of this sender's to write.
    unwritten: usize,
}

/// A reservation in one budget, or the request for one.
#[derive(Default)]
struct Grant {
    permit: Option<Permit>,
    unspent: usize,
    request: Option<Request>,
}

impl Demand<'_> {
    #[inline]
    pub(crate) fn new(is_unblocking: bool, following: usize) -> Self {
        Self { is_unblocking, following, ..Self::default() }
    }

    /// Adds the copy of a message for one route.
    #[inline]
    pub(crate) fn add(&mut self, route: &Route, incoming: &IncomingMessage) {
        let (size, headers) = (incoming.encoded.len(), &incoming.headers);
        let is_used = [
            headers.persistent && (route.durable > 0 || headers.keyed),
            route.queues.len() > if headers.persistent { route.durable } else { 0 },
        ];
        for (stored, _) in self.stored.iter_mut().zip(is_used).filter(|(_, is_used)| *is_used) {
            let body = if *stored > 0 && size >= MIN_SHARED_SIZE { 0 } else { size };
            *stored += body + PREAMBLE_SIZE + route.max_copies() * ENQUEUE_SIZE;
        }
        self.entries += route.max_copies() + usize::from(headers.keyed);
    }

    /// Adds a message that an operator moves or copies to `queue`. A move frees as much metadata as it
    /// takes, and as much memory on a broker that has no disk.
    pub(crate) fn add_moved(
        &mut self,
        message: &Message,
        queue: &Queue,
        is_copy: bool,
        has_disk: bool,
    ) {
        let (log, size) =
            (Log::of(queue.durable, message.headers().persistent), message.encoded().len());
        let is_stored = size >= MIN_SHARED_SIZE && message.stored_frame(log as usize).is_some();
        if is_copy || has_disk {
            self.stored[log as usize] +=
                PREAMBLE_SIZE + ENQUEUE_SIZE + if is_stored { 0 } else { size };
        }
        self.entries += usize::from(is_copy);
    }

    fn is_reserved_in(&self, budget: &Arc<Budget>) -> bool {
        self.reserved.is_some_and(|permit| Arc::ptr_eq(permit.budget(), budget))
    }
}

impl Holding {
    pub(crate) fn of(queues: &[Arc<Queue>]) -> Self {
        let mut holding = Self::default();
        for state in queues.iter().map(|queue| queue.lock()) {
            holding.include(state.memory_size(), state.depth());
        }
        holding
    }

    pub(crate) fn include(&mut self, bytes: usize, entries: usize) {
        (self.bytes, self.entries) = (self.bytes.max(bytes), self.entries.max(entries));
    }
}

impl Admission {
    /// Admits a send, or returns what it must wait for. `holding` is asked only if a budget is down
    /// to its reserve.
    #[inline]
    pub(crate) fn admit(
        &mut self,
        resources: &Resources,
        demand: &Demand<'_>,
        holding: impl FnMut() -> Holding,
    ) -> Result<(), Shortage> {
        self.try_admit(resources, demand, holding)
            .inspect_err(|shortage| self.hold_only_for(*shortage))
    }

    /// Admits a non-persistent message without keys to `queues` queues, if the batch's earlier sends
    /// found so much room that it needs no reservation. Otherwise the caller must use [`Self::admit`].
    #[inline]
    pub(crate) fn admit_if_plenty(&mut self, size: usize, queues: usize) -> bool {
        let is_plenty = |room: &&mut BatchRoom| {
            room.has_memory && room.added.entries > 0 && room.metadata >= queues * ENTRY_SIZE
        };
        let Some(room) = self.batch.as_mut().filter(is_plenty) else { return false };
        room.take(size + PREAMBLE_SIZE + queues * ENQUEUE_SIZE, queues);
        true
    }

    /// Returns whether this batch has reserved the space to page its messages out.
    pub(crate) fn has_reserved_scratch(&self) -> bool {
        self.logs[Log::Scratch as usize].buffer.permit.is_some()
    }

    /// Gives back the reservations of a batch that has been staged. A send that waits in line keeps
    /// what it has been granted so far.
    #[inline]
    pub(crate) fn end_batch(&mut self) {
        if self.batch.take().is_some() {
            let is_in_line = self.requests().next().is_some();
            for LogGrants { space, buffer, .. } in &mut self.logs {
                space.end_batch(is_in_line);
                buffer.end_batch(is_in_line);
            }
        }
    }

    /// Leaves every line, because the send that waited is refused or no longer needs to wait.
    pub(crate) fn leave_lines(&mut self) {
        for LogGrants { space, buffer, .. } in &mut self.logs {
            (space.request, buffer.request) = (None, None);
        }
    }

    /// Records that a log has written everything that this sender staged.
    #[inline]
    pub(crate) fn record_written(&mut self, log: Log) {
        self.logs[log as usize].unwritten = 0;
    }

    pub(crate) fn is_in_line(&self) -> bool {
        self.requests().next().is_some()
    }

    /// Returns `Ready` once a send that waits in line should be tried again.
    pub(crate) fn poll_granted(&self, waker: &Waker) -> Poll<()> {
        let is_granted = self.requests().any(|request| request.poll_granted(waker).is_ready());
        if is_granted { Poll::Ready(()) } else { Poll::Pending }
    }

    fn requests(&self) -> impl Iterator<Item = &Request> {
        self.logs.iter().flat_map(|log| [&log.space.request, &log.buffer.request]).flatten()
    }

    #[inline]
    fn try_admit(
        &mut self,
        resources: &Resources,
        demand: &Demand<'_>,
        mut holding: impl FnMut() -> Holding,
    ) -> Result<(), Shortage> {
        let (memory, metadata) = (resources.memory(), resources.metadata());
        let room = self.batch.get_or_insert_with(|| BatchRoom::read(resources));
        let [to_journal, transient] = demand.stored;
        let added = Holding {
            bytes: room.added.bytes + transient,
            entries: room.added.entries + demand.entries,
        };
        if demand.entries * ENTRY_SIZE > room.metadata
            && !(demand.is_unblocking && metadata.has_reserve())
            && (holding().entries + added.entries) * ENTRY_SIZE > queue_share(resources, demand)
        {
            return Err(Shortage::Metadata);
        }
        let [journal, scratch] = &mut self.logs;
        let mut to_scratch = 0;
        if transient > 0 && !room.has_memory && !demand.is_reserved_in(memory) {
            match scratch.cover(resources, Log::Scratch, transient, demand) {
                Ok(()) => to_scratch = transient,
                Err(_) if may_stay_in_memory(resources, demand, holding().bytes + added.bytes) => {
                    (scratch.space.request, scratch.buffer.request) = (None, None);
                }
                Err(shortage) => return Err(shortage),
            }
        } else if scratch.space.request.is_some() || scratch.buffer.request.is_some() {
            (scratch.space.request, scratch.buffer.request) = (None, None);
        }
        if to_journal > 0 && resources.disks().is_some() {
            journal.cover(resources, Log::Journal, to_journal, demand)?;
            journal.spend(to_journal);
        }
        scratch.spend(to_scratch);
        room.take(transient, demand.entries);
        Ok(())
    }

    /// Leaves all lines but the one for `shortage`, and gives back what would be held for too long.
    #[cold]
    fn hold_only_for(&mut self, shortage: Shortage) {
        for (log, LogGrants { space, buffer, .. }) in Log::BOTH.into_iter().zip(&mut self.logs) {
            if shortage != Shortage::WriteBuffer {
                (buffer.request, buffer.unspent) = (None, 0);
            }
            if shortage != Shortage::Space(log) {
                space.request = None;
            }
        }
    }
}

/// Returns how much metadata a send's queues may each hold while the budget is down to its reserve.
#[cold]
fn queue_share(resources: &Resources, demand: &Demand<'_>) -> usize {
    let metadata = resources.metadata();
    // What idle queues have only reserved is lent to sends that add one entry, so that their
    // consumer can be held up for some seconds before their producer is.
    let may_borrow = demand.entries == 1 && resources.metadata_in_use() < metadata.limit();
    metadata.fair_share().max(if may_borrow { CONNECTION_METADATA } else { MIN_QUEUE_SHARE })
}

/// Returns whether a message that cannot be paged out may draw on the memory's reserve, if its queues
/// will then hold `held` bytes.
fn may_stay_in_memory(resources: &Resources, demand: &Demand<'_>, held: usize) -> bool {
    let (memory, queued) = (resources.memory(), resources.queued_memory());
    let may_unblock =
        demand.is_unblocking && memory.unreserved(queued.saturating_sub(UNBLOCKING_MEMORY)) > 0;
    may_unblock || held <= memory.share_at(queued)
}

impl BatchRoom {
    fn read(resources: &Resources) -> Self {
        let memory = resources.memory();
        let has_memory = match resources.disks() {
            Some(_) => !memory.is_crowded(),
            None => !memory.is_contended() && memory.unreserved(resources.queued_memory()) > 0,
        };
        // Other senders' batches see the same free metadata, and an entry's size is an estimate.
        let metadata = resources.metadata().available() / 2;
        Self { metadata, has_memory, added: Holding::default() }
    }

    #[inline]
    fn take(&mut self, bytes: usize, entries: usize) {
        self.metadata = self.metadata.saturating_sub(entries * ENTRY_SIZE);
        self.added.bytes += bytes;
        self.added.entries += entries;
    }
}

impl LogGrants {
    /// Makes sure that space and the write buffer are reserved for `bytes`, or joins a line.
    #[inline]
    fn cover(
        &mut self,
        resources: &Resources,
        log: Log,
        bytes: usize,
        demand: &Demand<'_>,
    ) -> Result<(), Shortage> {
        let space = resources.space(log).ok_or(Shortage::Memory)?.budget();
        let wanted = (bytes + 2 * demand.following).min(resources.batch_size());
        if !demand.is_reserved_in(space) && !self.space.cover(space, bytes, wanted, self.unwritten)
        {
            return Err(Shortage::Space(log));
        }
        let (buffer, needed) = (resources.write_buffer(log), bytes.min(resources.batch_size()));
        let is_covered = self.buffer.cover(buffer, needed, wanted, self.unwritten);
        is_covered.then_some(()).ok_or(Shortage::WriteBuffer)
    }

    #[inline]
    fn spend(&mut self, bytes: usize) {
        self.space.unspent = self.space.unspent.saturating_sub(bytes);
        self.buffer.unspent = self.buffer.unspent.saturating_sub(bytes);
        self.unwritten += bytes;
    }
}

impl Grant {
    /// Returns whether at least `needed` bytes are unspent, after taking up to `wanted` if they were
    /// not. Otherwise this waits in line.
    #[inline]
    fn cover(&mut self, budget: &Arc<Budget>, needed: usize, wanted: usize, held: usize) -> bool {
        self.unspent >= needed || self.take_more(budget, needed, wanted, held)
    }

    fn take_more(
        &mut self,
        budget: &Arc<Budget>,
        needed: usize,
        wanted: usize,
        held: usize,
    ) -> bool {
        let bytes = needed..=wanted.max(needed);
        let at_once = self.request.is_none().then(|| budget.try_acquire(bytes.clone(), held));
        let in_turn = || self.request.get_or_insert_with(|| budget.request(bytes)).take();
        let Some(granted) = at_once.flatten().or_else(in_turn) else { return false };
        (self.request, self.unspent) = (None, self.unspent + granted.bytes());
        match &mut self.permit {
            Some(permit) => permit.merge(granted),
            None => self.permit = Some(granted),
        }
        true
    }

    #[inline]
    fn end_batch(&mut self, keeps_unspent: bool) {
        match &mut self.permit {
            Some(permit) if keeps_unspent && self.unspent > 0 => permit.resize(self.unspent),
            _ => (self.permit, self.unspent) = (None, 0),
        }
    }
}
