//! The stream under hyper. It spills a blocked response to a file, so that a slow client cannot pin
//! a large response in memory.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ferrymq_admin::BrokerState;
use ferrymq_net::Stream;
use ferrymq_router::spool::OUTPUT_SPILL_DELAY;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep};

pub(super) struct SpillingStream {
    stream: Stream,
    state: watch::Receiver<BrokerState>,
    /// When to check again whether a blocked response should be spilled.
    timer: Option<Pin<Box<Sleep>>>,
    blocked_since: Option<Instant>,
}

impl SpillingStream {
    pub(super) fn new(stream: Stream, state: watch::Receiver<BrokerState>) -> Self {
        Self { stream, state, timer: None, blocked_since: None }
    }

    /// Waits until some of `slices` has been spilled, and returns the number of bytes.
    fn poll_spill(
        &mut self,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(OUTPUT_SPILL_DELAY)));
        let blocked_since = *self.blocked_since.get_or_insert_with(Instant::now);
        let (size, mut taken) = (slices.iter().map(|slice| slice.len()).sum(), 0);
        while taken == 0 {
            ready!(timer.as_mut().poll(task));
            let BrokerState::Active(_, spool_manager) = self.state.borrow().clone() else {
                return Poll::Pending;
            };
            let fill = |spill| self.stream.spill_slices(slices, spill, &mut taken);
            let wait = spool_manager.spill_output(size, blocked_since.elapsed(), fill)?;
            timer.as_mut().reset(Instant::now() + wait);
        }
        Poll::Ready(Ok(taken))
    }
}

impl AsyncRead for SpillingStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, buffer)
    }
}

impl AsyncWrite for SpillingStream {
    /// Without vectored writes, hyper copies a body and drops the original with its memory permit.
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
            Poll::Pending => ready!(self.poll_spill(task, slices)),
            Poll::Ready(written) => written,
        };
        self.blocked_since = None;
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
