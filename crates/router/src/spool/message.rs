//! Stores the bytes of one partly received message, in memory or in a spill file.

use std::io::{self, Write};
use std::mem::take;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::{Spill, allocator};
use memmap2::MmapMut;
use tokio::time::Instant;

use crate::{Memory, MemoryPermit};

/// A partly received message. New bytes go into a buffer, which may be moved to an [`Overflow`]
/// from time to time.
pub(super) struct SpooledMessage {
    pub(super) started_at: Instant,
    size: usize,
    buffer: Vec<u8>,
    /// Covers the bytes of the message that are in memory.
    permit: Arc<MemoryPermit>,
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
    pub(super) fn new(memory: &Arc<Memory>, capacity: usize) -> Self {
        Self {
            started_at: Instant::now(),
            size: 0,
            buffer: Vec::with_capacity(capacity),
            permit: memory.empty_permit(),
            overflow: None,
            stage: Stage::Receiving,
        }
    }

    /// Returns the number of bytes received so far.
    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// Returns the number of bytes in the buffer.
    pub(super) fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Returns the number of bytes that are in memory.
    pub(super) fn resident(&self) -> usize {
        if let Some(Overflow::File(_)) = self.overflow { self.buffer.len() } else { self.size }
    }

    pub(super) fn clone_permit(&self) -> Arc<MemoryPermit> {
        Arc::clone(&self.permit)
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
            self.permit.add(chunk.len());
            self.buffer.extend_from_slice(chunk);
        }
    }

    /// Marks the message as complete, and returns it. Returns `Pending` if it must be loaded first.
    pub(super) fn finish(&mut self) -> Poll<Result<Bytes, Refusal>> {
        if let Stage::Done(result) = &self.stage {
            return Poll::Ready(result.clone());
        } else if self.overflow.is_none() {
            return Poll::Ready(Ok(take(&mut self.buffer).into_boxed_slice().into()));
        }
        self.stage = Stage::AwaitingLoad;
        Poll::Pending
    }

    /// Refuses the message, and discards both the bytes received so far and those still to come.
    pub(super) fn refuse(&mut self, memory: &Arc<Memory>, reason: String) {
        *self = Self::new(memory, 0);
        self.stage = Stage::Done(Err(Condition::LimitExceeded.because(reason)));
    }

    /// Moves the buffer to the message's spill file, which is created in `directory`. Blocks on
    /// I/O.
    pub(super) fn move_to_file(
        &mut self,
        memory: &Arc<Memory>,
        directory: &Path,
    ) -> io::Result<()> {
        let mut spill = match self.overflow.take() {
            Some(Overflow::File(spill)) => spill,
            _ => Spill::new_in(directory)?,
        };
        spill.push(&take(&mut self.buffer))?;
        (self.overflow, self.permit) = (Some(Overflow::File(spill)), memory.empty_permit());
        Ok(())
    }

    /// Moves the buffer to the message's memory map, which is created with `capacity` bytes.
    pub(super) fn move_to_map(&mut self, capacity: usize) -> io::Result<()> {
        self.overflow = Some(Overflow::Map(self.take_contiguous(capacity)?));
        Ok(())
    }

    /// Loads the whole message into contiguous memory, which `permit` covers. Blocks on I/O.
    pub(super) fn load(&mut self, permit: Arc<MemoryPermit>) -> io::Result<()> {
        let whole = Bytes::from_owner(self.take_contiguous(self.size)?);
        (self.stage, self.permit) = (Stage::Done(Ok(whole.slice(..self.size))), permit);
        Ok(())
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
                map
            }
        };
        (&mut map[stored..]).write_all(&take(&mut self.buffer))?;
        Ok(map)
    }
}
