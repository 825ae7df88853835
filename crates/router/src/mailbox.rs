//! The mailbox through which queues notify a connection.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use ferrymq_jms::ConsumerId;
use parking_lot::Mutex;

/// Lists the consumers of one connection that have something to collect from their queues.
pub(crate) struct Mailbox {
    pub(crate) connection: u64,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    ready: VecDeque<ConsumerId>,
    /// A connection collects cancellations even when it has no room for deliveries.
    cancelled: Vec<ConsumerId>,
    /// The connection's waker. It is set only while the connection sleeps, so a busy connection is
    /// never woken.
    waker: Option<Waker>,
}

impl Mailbox {
    pub(crate) fn new(connection: u64) -> Self {
        Self { connection, contents: Mutex::default() }
    }

    /// Marks a consumer as ready. The caller wakes the returned waker once it holds no lock.
    pub(crate) fn post(&self, consumer: ConsumerId) -> Option<Waker> {
        let mut contents = self.contents.lock();
        contents.ready.push_back(consumer);
        contents.waker.take()
    }

    /// Marks a consumer as cancelled. The caller wakes the returned waker once it holds no lock.
    pub(crate) fn post_cancellation(&self, consumer: ConsumerId) -> Option<Waker> {
        let mut contents = self.contents.lock();
        contents.cancelled.push(consumer);
        contents.waker.take()
    }

    /// Moves the ready consumers to `ready`, and returns the cancelled ones.
    pub(crate) fn collect(&self, ready: &mut VecDeque<ConsumerId>) -> Vec<ConsumerId> {
        let mut contents = self.contents.lock();
        ready.append(&mut contents.ready);
        contents.waker = None;
        std::mem::take(&mut contents.cancelled)
    }

    pub(crate) fn clear(&self) {
        *self.contents.lock() = Contents::default();
    }

    /// Returns `Ready` if the mailbox is not empty.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<()> {
        let mut contents = self.contents.lock();
        if contents.ready.is_empty() && contents.cancelled.is_empty() {
            contents.waker = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}
