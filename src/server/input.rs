//! Read buffers. Messages are sliced from them without copying, and idle connections hold none.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::AsyncRead;
use tokio_util::io::poll_read_buf;

/// The size of a new buffer, and the least free space that is worth reading into.
const BUFFER_SIZE: usize = 512 << 10;
const MIN_ROOM: usize = 32 << 10;

/// Input smaller than this is copied out, because a slice of it would pin the whole large buffer.
const MIN_SLICED_SIZE: usize = 16 << 10;

thread_local! {
    /// The unused part of the last buffer, which the next read on this thread reuses.
    static SPARE: Cell<BytesMut> = Cell::default();
}

/// Bytes that have been read from a peer and not yet consumed.
pub(super) struct Input {
    pub(super) bytes: BytesMut,
}

impl Input {
    pub(super) fn poll_read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        task: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        let has_room = |bytes: &BytesMut| bytes.capacity() - bytes.len() >= MIN_ROOM;
        if self.bytes.len() < MIN_SLICED_SIZE && !has_room(&self.bytes) {
            let start = std::mem::replace(&mut self.bytes, SPARE.take());
            if !has_room(&self.bytes) {
                self.bytes.reserve(BUFFER_SIZE);
            }
            self.bytes.extend_from_slice(&start);
        } else if !has_room(&self.bytes) {
            // The buffer grows by enough that a large frame is moved only once.
            self.bytes.reserve(BUFFER_SIZE + self.bytes.len());
        }
        let read = poll_read_buf(Pin::new(stream), task, &mut self.bytes);
        // Copying also stops a peer from holding a large buffer with the first few bytes of a
        // frame.
        if self.bytes.len() < MIN_SLICED_SIZE {
            let exact = BytesMut::from(&self.bytes[..]);
            let mut large = std::mem::replace(&mut self.bytes, exact);
            large.clear();
            SPARE.set(large);
        }
        read
    }

    /// Gives up the buffer if all of its bytes have been consumed.
    pub(super) fn release(&mut self) {
        if self.bytes.is_empty() {
            let rest = std::mem::take(&mut self.bytes);
            if rest.capacity() >= MIN_ROOM {
                SPARE.set(rest);
            }
        }
    }
}
