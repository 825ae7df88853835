//! Counters that all threads share: the sources of ids, and the broker-wide message counts.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrymq_jms::{MessageId, Refusal};
use tracing::info;

/// A number that any thread may increase.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

/// Hands out the ids of messages, queues, consumers and connections.
pub(crate) struct Ids {
    epoch: u64,
    objects: Counter,
    serials: Counter,
}

/// Counts the messages that were not delivered, since the broker started.
#[derive(Default)]
pub(crate) struct MessageCounts {
    pub(crate) expired: Counter,
    pub(crate) duplicates: Counter,
    /// Sends and commits that were refused.
    pub(crate) refused: Counter,
    /// Messages that were sent to a deleted temporary destination, that failed on one, or that would
    /// have circled among dead-letter queues.
    pub(crate) dropped: Counter,
}

impl Counter {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    /// Adds `count` and returns the previous value.
    #[inline]
    pub(crate) fn add(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::AcqRel)
    }
}

impl Ids {
    pub(crate) fn new(epoch: u64, first_object: u64, first_serial: u64) -> Self {
        Self { epoch, objects: Counter(first_object.into()), serials: Counter(first_serial.into()) }
    }

    /// Returns the epoch of this run of the broker, which is above that of every earlier run.
    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Returns a new id for a queue, a consumer or a connection.
    pub(crate) fn next(&self) -> u64 {
        self.objects.add(1)
    }

    pub(crate) fn next_message_id(&self) -> MessageId {
        MessageId { epoch: self.epoch, serial: self.serials.add(1) }
    }

    /// Reserves the serial numbers of `count` message ids.
    pub(crate) fn reserve_serials(&self, count: u64) -> Range<u64> {
        let first = self.serials.add(count);
        first..first + count
    }
}

impl MessageCounts {
    /// Counts and logs a message whose temporary destination no longer exists.
    pub(crate) fn count_drop(&self, reason: &Refusal) {
        self.dropped.add(1);
        info!("a message was not delivered: {reason}");
    }
}
