//! The stream under hyper. It counts hyper's read buffer against the memory budget, and spills a
//! blocked response to a file, so that a slow client cannot pin a large response in memory.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use ferrymq_admin::BrokerState;
use ferrymq_net::Stream;
use ferrymq_router::spool::SpoolManager;
use ferrymq_router::{ConnectionMemory, Pinned};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::server::slow_peer::{SlowPeerWatch, Slowness};

/// The size to which hyper lets its read buffer grow.
const MAX_HYPER_BUFFER: usize = 408 << 10;

pub(super) struct BudgetedStream {
    stream: Stream,
    state: watch::Receiver<BrokerState>,
    /// This is set once the connection holds a large buffer while the broker is active.
    account: Option<(Arc<SpoolManager>, ConnectionMemory)>,
    /// The most room that hyper has offered for one read, and the bytes of the current request.
    largest_read: usize,
    request_size: usize,
    slow_peer: SlowPeerWatch,
    timer: Option<Pin<Box<Sleep>>>,
}

impl BudgetedStream {
    pub(super) fn new(stream: Stream, state: watch::Receiver<BrokerState>) -> Self {
        let (account, largest_read, request_size, slow_peer, timer) = Default::default();
        Self { stream, state, account, largest_read, request_size, slow_peer, timer }
    }

    fn open_account(&mut self) {
        if self.account.is_none()
            && let BrokerState::Active(_, manager) = &*self.state.borrow()
        {
            self.account = Some((Arc::clone(manager), manager.connection_memory()));
        }
    }

    /// Waits until hyper may be given more input. Its buffer holds a request's head until that is
    /// complete, and grows to twice the size of its reads.
    fn poll_memory(&mut self, room: usize, task: &mut Context<'_>) -> Poll<()> {
        self.largest_read = self.largest_read.max(room.min(self.request_size));
        let held = self.request_size.min(MAX_HYPER_BUFFER).max(self.largest_read);
        if held > ConnectionMemory::UNCOUNTED {
            self.open_account();
        }
        let Some((_, memory)) = &mut self.account else { return Poll::Ready(()) };
        memory.set_output_size(held + self.stream.buffered_size());
        while memory.read_size(room, held, 0).is_none() {
            ready!(memory.poll_granted(task.waker()));
        }
        Poll::Ready(())
    }

    /// Watches a client that is not reading. Is ready once some of `slices` has been spilled, with the
    /// number of bytes, or the client must be disconnected.
    fn poll_blocked(
        &mut self,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.open_account();
        let Some((manager, memory)) = &self.account else { return Poll::Pending };
        let (size, mut taken) = (slices.iter().map(|slice| slice.len()).sum(), 0);
        loop {
            self.slow_peer.record_progress(self.stream.take_progress());
            if let Some(slowness) = self.slow_peer.check(Instant::now()) {
                let pinned =
                    Pinned { output: size > 0, input: false, disk: self.stream.has_spilled() };
                if pinned.output && !pinned.disk {
                    manager.spill_output(size, |spill| {
                        self.stream.spill_slices(slices, spill, &mut taken)
                    });
                }
                if taken > 0 {
                    return Poll::Ready(Ok(taken));
                } else if slowness == Slowness::Lasting {
                    memory.check_slow_peer(pinned).map_err(io::Error::other)?;
                }
            }
            let deadline =
                self.slow_peer.deadline().expect("a peer that has been checked is watched");
            ready!(self.timer.insert(Box::pin(sleep_until(deadline))).as_mut().poll(task));
        }
    }
}

impl AsyncRead for BudgetedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(self.poll_memory(room, task));
        let read = Pin::new(&mut self.stream).poll_read(task, buffer);
        self.request_size += room - buffer.remaining();
        read
    }
}

impl AsyncWrite for BudgetedStream {
    /// Without vectored writes, hyper copies a body and drops the original with its memory permit.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.request_size = 0;
        self.account.iter_mut().for_each(|(_, memory)| memory.leave_line());
        if self.stream.has_spilled() && Pin::new(&mut self.stream).poll_flush(task)?.is_pending() {
            return self.poll_blocked(task, slices);
        }
        let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write_vectored(task, slices)?
        else {
            return self.poll_blocked(task, slices);
        };
        self.slow_peer.record_progress(written);
        Poll::Ready(Ok(written))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        if Pin::new(&mut self.stream).poll_flush(task)?.is_pending() {
            return self.poll_blocked(task, &[]).map_ok(drop);
        }
        self.slow_peer.stop();
        self.timer = None;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
