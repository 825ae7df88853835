//! The stream under hyper, which keeps a slow client from holding a large response in memory.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep};

use ferrymq_admin::BrokerState;
use ferrymq_net::Stream;
use ferrymq_router::spool::HALF_SENT_PATIENCE;

pub(super) struct Outlet {
    stream: Stream,
    standing: watch::Receiver<BrokerState>,
    /// When to look again at a response that the client has not kept up with.
    timer: Option<Pin<Box<Sleep>>>,
    still_since: Option<Instant>,
}

impl Outlet {
    pub(super) fn new(stream: Stream, standing: watch::Receiver<BrokerState>) -> Self {
        Self { stream, standing, timer: None, still_since: None }
    }

    /// Ready once some of `slices` is set aside, with how much.
    fn poll_set_aside(
        &mut self,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(HALF_SENT_PATIENCE)));
        let still_since = *self.still_since.get_or_insert_with(Instant::now);
        let (size, mut taken) = (slices.iter().map(|slice| slice.len()).sum(), 0);
        while taken == 0 {
            ready!(timer.as_mut().poll(task));
            let BrokerState::Active(_, spools) = self.standing.borrow().clone() else {
                return Poll::Pending;
            };
            let fill = |spill| self.stream.spill_slices(slices, spill, &mut taken);
            let wait = spools.relieve_half_sent(size, still_since.elapsed(), fill)?;
            timer.as_mut().reset(Instant::now() + wait);
        }
        Poll::Ready(Ok(taken))
    }
}

impl AsyncRead for Outlet {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, buffer)
    }
}

impl AsyncWrite for Outlet {
    /// Otherwise hyper copies a body, and drops it with its charge.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.stream.has_spilled() {
            ready!(self.as_mut().poll_flush(task))?;
        }
        let written = match Pin::new(&mut self.stream).poll_write_vectored(task, slices) {
            Poll::Pending => ready!(self.poll_set_aside(task, slices)),
            Poll::Ready(written) => written,
        };
        self.still_since = None;
        Poll::Ready(written)
    }

    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.timer = None;
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
