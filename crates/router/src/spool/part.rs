//! The bytes of one half-received message, wherever they are.

use std::io::{self, Write};
use std::mem::take;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use ferrymq_jms::{Condition, Refusal};
use memmap2::MmapMut;
use tokio::time::Instant;

use crate::{Memory, MemoryPermit};
use ferrymq_system::{Spill, allocator};

/// A message grows in a buffer, which may be emptied into an overflow from time to time.
pub(super) struct Part {
    pub(super) begun: Instant,
    size: usize,
    buffer: Vec<u8>,
    /// For all of it that is in memory.
    permit: Arc<MemoryPermit>,
    overflow: Option<Overflow>,
    stage: Stage,
}

/// Large messages are mapped, not allocated: a mapping takes memory only where it is written, and
/// gives it back when dropped, whereas the allocator would keep it beside the budget for a while.
enum Overflow {
    File(Spill),
    /// Where there is no disk: room for the largest message, so that none is copied as it grows.
    Map(MmapMut),
}

enum Stage {
    Growing,
    /// Its last byte has come, and its protocol waits for it.
    Awaited,
    Done(Result<Bytes, Refusal>),
}

impl Part {
    pub(super) fn new(memory: &Arc<Memory>, capacity: usize) -> Self {
        Self {
            begun: Instant::now(),
            size: 0,
            buffer: Vec::with_capacity(capacity),
            permit: memory.permit(),
            overflow: None,
            stage: Stage::Growing,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// How much of it is in memory.
    pub(super) fn resident(&self) -> usize {
        if let Some(Overflow::File(_)) = self.overflow { self.buffer.len() } else { self.size }
    }

    pub(super) fn permit(&self) -> Arc<MemoryPermit> {
        Arc::clone(&self.permit)
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.overflow.is_some()
    }

    pub(super) fn is_awaited(&self) -> bool {
        matches!(self.stage, Stage::Awaited)
    }

    pub(super) fn append(&mut self, piece: &[u8]) {
        if let Stage::Growing = self.stage {
            self.size += piece.len();
            self.permit.add(piece.len());
            self.buffer.extend_from_slice(piece);
        }
    }

    pub(super) fn finish(&mut self) -> Poll<Result<Bytes, Refusal>> {
        if let Stage::Done(result) = &self.stage {
            return Poll::Ready(result.clone());
        } else if self.overflow.is_none() {
            return Poll::Ready(Ok(take(&mut self.buffer).into_boxed_slice().into()));
        }
        self.stage = Stage::Awaited;
        Poll::Pending
    }

    /// Discards what has come, and what is still to come.
    pub(super) fn refuse(&mut self, memory: &Arc<Memory>, reason: String) {
        *self = Self::new(memory, 0);
        self.stage = Stage::Done(Err(Condition::LimitExceeded.because(reason)));
    }

    /// Empties the buffer into a file in `directory`. Blocks.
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
        (self.overflow, self.permit) = (Some(Overflow::File(spill)), memory.permit());
        Ok(())
    }

    /// Empties the buffer into a mapping of `room` bytes.
    pub(super) fn move_to_map(&mut self, room: usize) -> io::Result<()> {
        self.overflow = Some(Overflow::Map(self.gather(room)?));
        Ok(())
    }

    /// Brings all of it into one piece of memory, which `permit` covers. Blocks.
    pub(super) fn load(&mut self, permit: Arc<MemoryPermit>) -> io::Result<()> {
        let whole = Bytes::from_owner(self.gather(self.size)?);
        (self.stage, self.permit) = (Stage::Done(Ok(whole.slice(..self.size))), permit);
        Ok(())
    }

    /// Takes the overflow and the buffer, in a mapping that has `room` bytes if it is new.
    fn gather(&mut self, room: usize) -> io::Result<MmapMut> {
        let stored = self.size - self.buffer.len();
        let mut map = match self.overflow.take() {
            None => MmapMut::map_anon(room)?,
            Some(Overflow::Map(map)) => map,
            Some(Overflow::File(mut spill)) => {
                let mut map = allocator::map(room)?;
                spill.pop_into(&mut map)?;
                map
            }
        };
        (&mut map[stored..]).write_all(&take(&mut self.buffer))?;
        Ok(map)
    }
}
