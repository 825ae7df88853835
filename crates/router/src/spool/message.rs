//! Stores the bytes of one partly received message, in memory or in a spill file.

use std::io::{self, Write};
use std::mem::take;
use std::ops::RangeInclusive;
use std::task::Poll;

use bytes::Bytes;
use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::{Permit, Spill, allocator};
use memmap2::MmapMut;
use tokio::time::Instant;

use super::Reserved;
use super::manager::{MAX_BUFFERED, SpoolManager};
use crate::resources::MemoryPermit;

/// A complete message may keep a buffer that is larger by its size divided by this, because giving
/// pages back is slow.
const SLACK_DIVISOR: usize = 16;

/// A partly received message. New bytes go into a buffer, which may be moved to an [`Overflow`]
/// from time to time.
pub(super) struct SpooledMessage {
    pub(super) started_at: Instant,
    size: usize,
    /// The size that the sender announced, or an estimate.
    declared_size: usize,
    buffer: Vec<u8>,
    /// Counts the buffer.
    memory: Permit,
    /// The room for the message in the overflow budget. On a disk, it shrinks as the file grows.
    room: Option<Permit>,
    /// The size of message that room has been reserved for.
    reserved_size: usize,
    overflow: Option<Overflow>,
    stage: Stage,
}

/// Where a large message keeps the bytes that have left its buffer.
///
/// Large messages use memory maps instead of the allocator. A map uses memory only where it is
/// written, and returns it when dropped. The allocator would keep freed memory for a while, outside
/// the budget.
enum Overflow {
    File(Spill),
    /// Used by a broker without a disk. The map is as large as the largest allowed message, so the
    /// message is never copied as it grows.
    Map(MmapMut),
}

enum Stage {
    /// More bytes are expected.
    Receiving,
    /// The last byte has arrived, and the protocol waits for the message to be loaded.
    AwaitingLoad,
    /// The message has been loaded or refused.
    Done(Result<Bytes, Refusal>),
}

impl SpooledMessage {
    pub(super) fn new(manager: &SpoolManager, declared_size: usize) -> Self {
        let capacity = if declared_size <= manager.buffer_limit() { declared_size } else { 0 };
        Self {
            started_at: Instant::now(),
            size: 0,
            declared_size,
            buffer: Vec::with_capacity(capacity),
            memory: manager.resources.memory().charge(capacity),
            room: None,
            reserved_size: 0,
            overflow: None,
            stage: Stage::Receiving,
        }
    }

    /// Returns the number of bytes received so far.
    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// Returns the memory that the buffer takes.
    pub(super) fn buffered(&self) -> usize {
        self.buffer.capacity()
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.overflow.is_some()
    }

    pub(super) fn is_awaiting_load(&self) -> bool {
        matches!(self.stage, Stage::AwaitingLoad)
    }

    pub(super) fn append(&mut self, chunk: &[u8]) {
        if let Stage::Receiving = self.stage {
            self.size += chunk.len();
            if chunk.len() > self.buffer.capacity() {
                // A large frame is often followed by a small one that ends the message.
                self.buffer.reserve_exact(chunk.len() + chunk.len() / SLACK_DIVISOR);
            }
            self.buffer.extend_from_slice(chunk);
            self.memory.resize(self.buffer.capacity());
        }
    }

    /// Marks the message as complete, and returns it. Returns `Pending` if it must be loaded first.
    pub(super) fn finish(&mut self) -> Poll<Result<Bytes, Refusal>> {
        if let Stage::Done(result) = &self.stage {
            return Poll::Ready(result.clone());
        } else if self.overflow.is_none() {
            let mut buffer = self.take_buffer();
            buffer.shrink_to(self.size + self.size / SLACK_DIVISOR);
            return Poll::Ready(Ok(buffer.into()));
        }
        self.stage = Stage::AwaitingLoad;
        Poll::Pending
    }

    /// Refuses the message, and discards both the bytes received so far and those still to come.
    pub(super) fn refuse(&mut self, reason: String) {
        self.take_buffer();
        (self.size, self.reserved_size, self.room, self.overflow) = (0, 0, None, None);
        self.stage = Stage::Done(Err(Condition::LimitExceeded.because(reason)));
    }

    /// Returns how much more room must be reserved before the buffer can overflow, if any.
    ///
    /// A message reserves all that it may need to finish, so that halves cannot jam each other. If its
    /// size is unknown, that is as much of the largest allowed size as is free.
    pub(super) fn room_needed(&self, manager: &SpoolManager) -> Option<RangeInclusive<usize>> {
        let largest = manager.max_message_size().max(self.size);
        let sizes = if self.size <= self.reserved_size {
            return None;
        } else if self.size <= self.declared_size {
            self.declared_size..=self.declared_size
        } else if manager.disk().is_none() && self.size < MAX_BUFFERED {
            // Memory is too scarce to set the largest size aside for each message of a few frames.
            self.size..=MAX_BUFFERED.min(largest)
        } else {
            self.size..=largest
        };
        Some(sizes.start() - self.reserved_size..=sizes.end() - self.reserved_size)
    }

    pub(super) fn add_room(&mut self, permit: Permit) {
        self.reserved_size += permit.bytes();
        match &mut self.room {
            Some(room) => room.merge(permit),
            None => self.room = Some(permit),
        }
    }

    /// Returns how much of the reserved room the message is not known to need.
    pub(super) fn spare_room(&self) -> usize {
        self.reserved_size.saturating_sub(self.size.max(self.declared_size))
    }

    /// Gives up half of the spare room, or `needed` bytes if that is more, unless it has too little.
    pub(super) fn give_up_room(&mut self, needed: usize) -> Option<Permit> {
        let spare = Some(self.spare_room()).filter(|spare| *spare >= needed)?;
        let room = self.room.as_mut()?.split(needed.max(spare / 2));
        self.reserved_size -= room.bytes();
        Some(room)
    }

    /// Returns whether the message may finish beyond the memory limit. Only a very small budget
    /// allows a message larger than [its largest grant](crate::Memory::largest_grant), and such a
    /// message would otherwise wait for the room that it holds itself.
    pub(super) fn may_overdraw(&self, manager: &SpoolManager) -> bool {
        let held = self.reserved_size + self.buffered();
        manager.disk().is_none() && held >= manager.resources.memory().largest_grant()
    }

    /// Moves the buffer to the overflow, for which room must have been reserved. Blocks on I/O.
    pub(super) fn spill(&mut self, manager: &SpoolManager) -> io::Result<()> {
        let Some(disks) = manager.resources.disks() else {
            self.overflow = Some(Overflow::Map(self.take_contiguous(manager.max_message_size())?));
            return Ok(());
        };
        let mut spill = match self.overflow.take() {
            Some(Overflow::File(spill)) => spill,
            _ => Spill::new_in(&disks.directory)?,
        };
        spill.push(&self.buffer)?;
        self.take_buffer();
        self.overflow = Some(Overflow::File(spill));
        disks.local.measure(0);
        self.room.iter_mut().for_each(|room| room.resize(self.reserved_size - self.size));
        Ok(())
    }

    /// Loads the whole message into contiguous memory. `memory` covers that, unless the room that
    /// was reserved is memory itself. Blocks on I/O.
    pub(super) fn load(
        &mut self,
        manager: &SpoolManager,
        memory: Option<Permit>,
    ) -> io::Result<Reserved> {
        let (size, (budget, _)) = (self.size, manager.overflow_budget());
        // The space that the file gives back stays reserved for the message's log.
        let mut room = self.room.take().unwrap_or_else(|| budget.charge(0));
        room.resize(size);
        let bytes = Bytes::from_owner(self.take_contiguous(size)?).slice(..size);
        manager.disk().inspect(|disk| disk.measure(0));
        self.stage = Stage::Done(Ok(bytes));
        let (memory, room) = match memory {
            Some(memory) => (memory, room),
            None => (room, budget.charge(0)),
        };
        Ok(Reserved { memory: MemoryPermit::share(memory), room })
    }

    fn take_buffer(&mut self) -> Vec<u8> {
        self.memory.resize(0);
        take(&mut self.buffer)
    }

    /// Takes the overflow and the buffer, and returns their bytes in one memory map. A new map has
    /// `capacity` bytes.
    fn take_contiguous(&mut self, capacity: usize) -> io::Result<MmapMut> {
        let stored = self.size - self.buffer.len();
        let mut map = match self.overflow.take() {
            None => MmapMut::map_anon(capacity)?,
            Some(Overflow::Map(map)) => map,
            Some(Overflow::File(mut spill)) => {
                let mut map = allocator::map(capacity)?;
                spill.pop_into(&mut map)?;
                spill.close();
                map
            }
        };
        (&mut map[stored..]).write_all(&self.take_buffer())?;
        Ok(map)
    }
}
