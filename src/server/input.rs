//! Read buffers. Messages are sliced from them without copying, and idle connections hold none.
//!
//! Each buffer has one memory permit for its whole allocation, which every message in it shares.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use bytes::{BufMut, BytesMut};
use ferrymq_router::{ConnectionMemory, Memory, MemoryPermit};
use tokio::io::AsyncRead;
use tokio_util::io::poll_read_buf;

/// The size of a new buffer is the memory budget divided by this, within these bounds.
const BUFFER_DIVISOR: usize = 128;
const MIN_BUFFER_SIZE: usize = 64 << 10;
const MAX_BUFFER_SIZE: usize = 512 << 10;

/// A buffer for frames that are larger than one read is this many times the usual size.
const LARGE_BUFFER_FACTOR: usize = 3;

/// The least free space that is worth reading into.
const MIN_ROOM: usize = 32 << 10;

/// Input smaller than this is copied out, because a slice of it would pin the whole large buffer.
const MIN_SLICED_SIZE: usize = 16 << 10;

thread_local! {
    /// The unused part of the last buffer, which the next read on this thread reuses.
    static SPARE: Cell<Spare> = Cell::default();
}

/// The end of a buffer whose start may be in use.
#[derive(Default)]
struct Spare {
    bytes: BytesMut,
    allocated: usize,
    /// The buffer's permit, for as long as any message has it.
    permit: Weak<MemoryPermit>,
}

/// Bytes that have been read from a peer and not yet consumed.
pub(super) struct Input {
    pub(super) bytes: BytesMut,
    /// The size of the allocation that `bytes` is a part of.
    allocated: usize,
    permit: Option<Arc<MemoryPermit>>,
}

impl Input {
    pub(super) fn new(bytes: BytesMut) -> Self {
        Self { allocated: bytes.capacity(), bytes, permit: None }
    }

    /// Returns how many bytes one read takes when memory is plentiful.
    #[inline]
    pub(super) fn buffer_size(memory: &Memory) -> usize {
        (memory.limit() / BUFFER_DIVISOR).clamp(MIN_BUFFER_SIZE, MAX_BUFFER_SIZE)
    }

    /// Returns the permit of the buffer that the bytes are in.
    pub(super) fn permit(&self) -> Option<&Arc<MemoryPermit>> {
        self.permit.as_ref()
    }

    /// Reads up to `size` bytes. If that is less than a full buffer, the bytes pin no larger one.
    pub(super) fn poll_read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        size: usize,
        memory: &Memory,
        task: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        let (buffer_size, partial) = (Self::buffer_size(memory), self.bytes.len());
        let mut spare_permit = Weak::new();
        if self.bytes.capacity() - partial < MIN_ROOM.min(size) {
            if partial < MIN_SLICED_SIZE {
                spare_permit = self.move_to_spare(buffer_size);
            } else if self.bytes.try_reclaim(size) {
                // No message uses the buffer any more, so its permit starts afresh.
                self.permit = None;
            } else {
                // The buffer grows by enough that a large frame is moved only a few times. The
                // allocator reuses memory best if most of these buffers have the same size.
                let usual = if size == buffer_size { LARGE_BUFFER_FACTOR * size } else { 0 };
                self.move_to(BytesMut::with_capacity(usual.max(partial + size.max(partial / 4))));
            }
        }
        let read = poll_read_buf(Pin::new(stream), task, &mut (&mut self.bytes).limit(size));
        // Copying also stops a peer from holding a large buffer with the first few bytes of a frame.
        if self.bytes.len() < MIN_SLICED_SIZE || (size < buffer_size && self.is_mostly_unused()) {
            self.copy_out(spare_permit);
        } else if self.permit.is_none() {
            self.permit = spare_permit.upgrade();
        }
        if self.permit.is_none() && self.bytes.len() > partial.min(ConnectionMemory::UNCOUNTED) {
            self.permit = Some(memory.permit(self.allocated));
        }
        read
    }

    /// Gives up the buffer if all of its bytes have been consumed.
    pub(super) fn release(&mut self) {
        if self.bytes.is_empty() {
            self.copy_out(Weak::new());
        }
    }

    /// Moves an incomplete frame out of a much larger buffer, before the connection sleeps.
    pub(super) fn shrink(&mut self, memory: &Memory) {
        if self.permit.is_some()
            && (self.is_mostly_unused() || self.bytes.len() <= ConnectionMemory::UNCOUNTED)
        {
            self.copy_out(Weak::new());
            self.permit = (self.allocated > ConnectionMemory::UNCOUNTED)
                .then(|| memory.permit(self.allocated));
        }
    }

    fn is_mostly_unused(&self) -> bool {
        self.allocated > 4 * self.bytes.len()
    }

    /// Continues in this thread's spare buffer, or in a new one. Returns that buffer's permit.
    fn move_to_spare(&mut self, buffer_size: usize) -> Weak<MemoryPermit> {
        let Spare { mut bytes, mut allocated, mut permit } = SPARE.take();
        if bytes.capacity() < MIN_ROOM + self.bytes.len() {
            // A buffer that no message uses any more is reused from its start.
            if !bytes.try_reclaim(buffer_size) {
                bytes = BytesMut::with_capacity(buffer_size);
            }
            (allocated, permit) = (bytes.capacity(), Weak::new());
        }
        self.move_to(bytes);
        self.allocated = allocated;
        permit
    }

    fn move_to(&mut self, mut buffer: BytesMut) -> BytesMut {
        buffer.extend_from_slice(&self.bytes);
        (self.allocated, self.permit) = (buffer.capacity(), None);
        std::mem::replace(&mut self.bytes, buffer)
    }

    /// Moves the bytes to an allocation of their exact size. What is left of a large buffer becomes
    /// this thread's spare. `spare_permit` is that buffer's permit, if the input does not hold it.
    fn copy_out(&mut self, spare_permit: Weak<MemoryPermit>) {
        let (allocated, permit) =
            (self.allocated, self.permit.as_ref().map_or(spare_permit, Arc::downgrade));
        let mut bytes = self.move_to(BytesMut::with_capacity(self.bytes.len()));
        if (MIN_BUFFER_SIZE..=LARGE_BUFFER_FACTOR * MAX_BUFFER_SIZE).contains(&allocated) {
            bytes.clear();
            SPARE.set(Spare { bytes, allocated, permit });
        }
    }
}
