//! Spills a connection's unwritten output to a file, so that a slow peer does not pin it in memory.

use std::io::{self, ErrorKind};
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use ferrymq_system::Spill;
use tokio::io::AsyncWrite;
use tokio::task::block_in_place;

/// Output that waits for the socket. It is written in this order: `loaded`, `spill`, `rest`.
pub(super) struct OutputSpill {
    loaded: Bytes,
    spill: Spill,
    /// The chunk that could not be written to the file.
    rest: Vec<u8>,
    /// The size of the buffer that `loaded` is the rest of.
    loaded_size: usize,
    progress: usize,
}

impl OutputSpill {
    pub(super) fn begin(slot: &mut Option<Box<Self>>, spill: Spill) -> &mut Self {
        assert!(slot.is_none(), "the previous spill is drained before another begins");
        slot.insert(
            Self { loaded: Bytes::new(), spill, rest: Vec::new(), loaded_size: 0, progress: 0 }
                .into(),
        )
    }

    /// Appends a chunk, and blocks on the disk. After a failure the chunk stays in memory, and no
    /// other chunk may be appended.
    pub(super) fn push(&mut self, chunk: Vec<u8>) -> io::Result<()> {
        self.spill.push(&chunk).inspect_err(|_| self.rest = chunk)
    }

    /// Writes everything to `socket`. A failure of the file is reported as
    /// [`ErrorKind::InvalidData`].
    pub(super) fn poll_drain(
        &mut self,
        socket: &mut (impl AsyncWrite + Unpin),
        task: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.loaded.has_remaining() || self.load()? {
            match ready!(Pin::new(&mut *socket).poll_write(task, &self.loaded))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => {
                    self.loaded.advance(count);
                    self.progress += count;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Returns how many bytes the socket has accepted since the last call.
    pub(super) fn take_progress(&mut self) -> usize {
        take(&mut self.progress)
    }

    pub(super) fn buffered_size(&self) -> usize {
        self.loaded_size + self.rest.capacity()
    }

    /// Loads the next chunk into memory. Returns false if there is none.
    fn load(&mut self) -> io::Result<bool> {
        let chunk = match self.spill.next_size() {
            Some(size) => {
                let mut chunk = vec![0; size];
                block_in_place(|| self.spill.pop_into(&mut chunk))
                    .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
                chunk
            }
            None => take(&mut self.rest),
        };
        (self.loaded_size, self.loaded) = (chunk.capacity(), chunk.into());
        Ok(self.loaded.has_remaining())
    }
}
