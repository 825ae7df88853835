//! The mailbox through which queues notify a connection.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use ferrymq_jms::ConsumerId;
use ferrymq_system::Budget;
use parking_lot::Mutex;

/// How much metadata the indexes of one connection's non-durable subscriptions may take, unless the
/// metadata budget is less than four times that.
const MAX_INDEX_LAG: usize = 256 << 20;

/// Lists the consumers of one connection that have something to collect from their queues.
pub(crate) struct Mailbox {
    pub(crate) connection: u64,
    /// The budget that the connection's consumers count against.
    pub(crate) metadata: Arc<Budget>,
    index_lag: OnceLock<Arc<Budget>>,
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
    pub(crate) fn new(connection: u64, metadata: Arc<Budget>) -> Self {
        Self { connection, metadata, index_lag: OnceLock::new(), contents: Mutex::default() }
    }

    /// Returns the budget that the indexes of the connection's non-durable subscriptions share.
    pub(crate) fn index_lag(&self) -> &Arc<Budget> {
        self.index_lag.get_or_init(|| Budget::new(MAX_INDEX_LAG.min(self.metadata.limit() / 4)))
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
