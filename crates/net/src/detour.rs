//! A file in front of a socket, for bytes that a slow peer would otherwise keep in memory.

use std::io::{self, ErrorKind};
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;
use tokio::task::block_in_place;

use ferrymq_system::Spill;

/// The next bytes for the socket are in `loaded`, then in `spill`, then in `rest`.
pub(super) struct OutputSpill {
    loaded: Bytes,
    spill: Spill,
    /// The piece that the disk would not take.
    rest: Vec<u8>,
    has_moved: bool,
}

impl OutputSpill {
    pub(super) fn begin(place: &mut Option<Box<Self>>, spill: Spill) -> &mut Self {
        assert!(place.is_none(), "the last detour has yet to drain");
        place
            .insert(Self { loaded: Bytes::new(), spill, rest: Vec::new(), has_moved: false }.into())
    }

    /// Adds a piece. A failure loses nothing, but no other may follow it. Blocks.
    pub(super) fn push(&mut self, piece: Vec<u8>) -> io::Result<()> {
        self.spill.push(&piece).inspect_err(|_| self.rest = piece)
    }

    /// Writes all that it has. A fault of the disk's is [`ErrorKind::InvalidData`].
    pub(super) fn poll_drain(
        &mut self,
        socket: &mut (impl AsyncWrite + Unpin),
        task: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.loaded.has_remaining() || self.load()? {
            match ready!(Pin::new(&mut *socket).poll_write(task, &self.loaded))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => self.loaded.advance(count),
            }
            self.has_moved = true;
        }
        Poll::Ready(Ok(()))
    }

    /// Whether the socket has taken any of it since the last call.
    pub(super) fn take_progress(&mut self) -> bool {
        take(&mut self.has_moved)
    }

    /// False if there is no more.
    fn load(&mut self) -> io::Result<bool> {
        let piece = match self.spill.next_size() {
            Some(size) => {
                let mut piece = vec![0; size];
                block_in_place(|| self.spill.pop_into(&mut piece))
                    .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
                piece
            }
            None => take(&mut self.rest),
        };
        self.loaded = piece.into();
        Ok(self.loaded.has_remaining())
    }
}
