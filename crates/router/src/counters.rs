//! Counters that all threads share: the sources of ids, and the broker-wide message counts.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrymq_jms::{MessageId, Refusal, Timestamp};
use tracing::info;
use xxhash_rust::xxh3::xxh3_64;

/// Transient ids begin here, far above any id that a journal has counted up to.
const MIN_TRANSIENT_ID: u64 = 1 << 40;

/// A run has this many transient ids for each millisecond until the next run starts.
const IDS_PER_EPOCH: u64 = 1000;

/// Epochs count modulo this, which keeps ids below 2^53 and so exact in JavaScript. The clock reaches
/// it in the year 2223.
const EPOCH_LIMIT: u64 = 8_000_000_000_000;

/// The range of the jump that takes the place of a clock which has been set back.
const MAX_JUMP: u64 = 1 << 36;

/// A number that any thread may increase.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

/// Hands out the ids of messages, queues, consumers and connections.
///
/// Operators act on connections and subscriptions by id, so no later run may use such an id again.
/// The journal remembers the highest id that it has stored. What it does not store gets a transient
/// id, which is derived from the clock and is too long to repeat in every record.
pub(crate) struct Ids {
    epoch: u64,
    /// The next id that continues the journal's. Without it, all ids are transient.
    journaled: Option<Counter>,
    transient: Counter,
    serials: Counter,
}

/// Counts the messages that no single queue accounts for, since the broker started.
#[derive(Default)]
pub(crate) struct MessageCounts {
    /// Messages that were accepted. Each counts once, however many queues it joins.
    pub(crate) published: Counter,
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
    /// `first_unstored` is above every id in the journal, if there is a journal.
    pub(crate) fn new(
        epoch: u64,
        first_unstored: Option<u64>,
        first_serial: u64,
        now: Timestamp,
    ) -> Self {
        let by_clock = MIN_TRANSIENT_ID + epoch % EPOCH_LIMIT * IDS_PER_EPOCH;
        let mut transient = by_clock.max(first_unstored.unwrap_or(0));
        if transient > by_clock || epoch > now.millis().unsigned_abs() {
            transient += xxh3_64(&epoch.to_le_bytes()) % MAX_JUMP;
        }
        // Once the journal has stored a transient id, the ids after it belong to an earlier run.
        let journaled = first_unstored.filter(|first| *first < MIN_TRANSIENT_ID);
        let counter = |first: u64| Counter(first.into());
        Self {
            epoch,
            journaled: journaled.map(counter),
            transient: counter(transient),
            serials: counter(first_serial),
        }
    }

    /// Returns the epoch of this run of the broker, which is above that of every earlier run.
    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Returns a new id for a queue or a consumer. A later run may use it again, unless the journal
    /// stores it.
    pub(crate) fn next(&self) -> u64 {
        self.journaled.as_ref().unwrap_or(&self.transient).add(1)
    }

    /// Returns a new id for a connection or a non-durable subscription. No later run uses it again.
    pub(crate) fn next_transient(&self) -> u64 {
        self.transient.add(1)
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

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_run_repeats_an_id_that_an_operator_may_have_seen() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut clock, mut epoch, mut seen) = (1_800_000_000_000u64, 0, HashSet::new());
            let mut first_unstored = (seed % 4 != 0).then_some(0);
            for _ in 0..8 {
                let is_set_back = first_unstored.is_some() && rng.u8(..4) == 0;
                clock = if is_set_back { clock - 3_600_000 } else { clock + rng.u64(5..100) };
                epoch = clock.max(epoch + 1);
                let now = Timestamp::from_millis(clock as i64).unwrap();
                let ids = Ids::new(epoch, first_unstored, 0, now);
                for _ in 0..1500 {
                    let is_durable = rng.u8(..10) == 0;
                    let id = if is_durable { ids.next() } else { ids.next_transient() };
                    assert!(seen.insert(id) && id < 1 << 53, "seed {seed}: {id}");
                    // A dead letter makes the journal store the id of a non-durable subscription.
                    if is_durable || rng.u16(..5000) == 0 {
                        first_unstored = first_unstored.map(|first| first.max(id + 1));
                    }
                }
            }
        }
    }

    #[test]
    fn stored_ids_stay_short() {
        let now = Timestamp::from_millis(1_800_000_000_000).unwrap();
        assert_eq!(Ids::new(1_800_000_000_000, Some(7), 0, now).next(), 7);
    }
}
