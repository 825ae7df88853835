//! How queues reach a connection.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use ferrymq_jms::ConsumerId;
use parking_lot::Mutex;

/// The consumers of one connection for which their queues have news.
pub(super) struct Mailbox {
    pub(super) connection: u64,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    consumers: VecDeque<ConsumerId>,
    /// These are collected even by a connection that has no room for deliveries.
    cancelled: Vec<ConsumerId>,
    /// Set only while the connection sleeps, so a busy one is never woken.
    waker: Option<Waker>,
}

impl Mailbox {
    pub(super) fn new(connection: u64) -> Self {
        Self { connection, contents: Mutex::default() }
    }

    /// Returns whom to wake, which the caller does once it holds no lock.
    pub(super) fn post(&self, consumer: ConsumerId) -> Option<Waker> {
        let mut contents = self.contents.lock();
        contents.consumers.push_back(consumer);
        contents.waker.take()
    }

    pub(super) fn post_cancellation(&self, consumer: ConsumerId) -> Option<Waker> {
        let mut contents = self.contents.lock();
        contents.cancelled.push(consumer);
        contents.waker.take()
    }

    /// Returns the cancelled consumers, and adds the others to `ready`.
    pub(super) fn collect(&self, ready: &mut VecDeque<ConsumerId>) -> Vec<ConsumerId> {
        let mut contents = self.contents.lock();
        ready.append(&mut contents.consumers);
        contents.waker = None;
        std::mem::take(&mut contents.cancelled)
    }

    pub(super) fn poll(&self, waker: &Waker) -> Poll<()> {
        let mut contents = self.contents.lock();
        if contents.consumers.is_empty() && contents.cancelled.is_empty() {
            contents.waker = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}
