//! The message counts and rates of a queue, and the arithmetic that adds them up.

use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use ferrymq_jms::Timestamp;

use crate::queue::{QueueSnapshot, Tally};

/// The cumulative counters of what has happened to a queue's messages.
pub type MessageCounters = Tally;

/// The statistics of one queue or subscription, or the sum of several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// The number of messages that are ready, delayed or unacknowledged.
    pub messages: usize,
    /// The number of messages that wait for a consumer.
    pub ready: usize,
    /// The number of messages that wait for their delivery time or for a retry.
    pub delayed: usize,
    /// The number of messages that are delivered and not yet acknowledged.
    pub unacknowledged: usize,
    /// The total size of the messages in bytes.
    pub bytes: usize,
    /// The number of consumers.
    pub consumers: usize,
    /// The arrival time of the oldest message that is not delayed, in milliseconds since 1970.
    pub oldest_arrived: Option<i64>,
    /// The age of that message when the figures were requested.
    pub oldest_age_ms: Option<u64>,
    /// The cumulative counters.
    pub counts: Tally,
    /// The current rates.
    pub rates: Rates,
}

/// Rates over the last tick of the sampler. If sampling had stopped, the first rates are the
/// average since the tick before it stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    /// The number of messages added per second.
    pub enqueued: f64,
    /// The number of deliveries per second.
    pub delivered: f64,
    /// The number of messages acknowledged per second.
    pub acknowledged: f64,
}

impl Figures {
    pub(super) fn new(reading: &QueueSnapshot, rates: Rates) -> Self {
        let QueueSnapshot { ready, delayed, unacknowledged, bytes, consumers, tally, .. } =
            *reading;
        Self {
            messages: ready + delayed + unacknowledged,
            ready,
            delayed,
            unacknowledged,
            bytes,
            consumers,
            oldest_arrived: reading.oldest.arrived.map(Timestamp::millis),
            oldest_age_ms: None,
            counts: tally,
            rates,
        }
    }

    /// Returns the figures with the age that the oldest message has at `now`.
    pub(super) fn with_age(self, now: Timestamp) -> Self {
        let age = |arrived: i64| (now.millis() - arrived).max(0).unsigned_abs();
        Self { oldest_age_ms: self.oldest_arrived.map(age), ..self }
    }

    fn amounts(&mut self) -> [&mut usize; 6] {
        let Self { messages, ready, delayed, unacknowledged, bytes, consumers, .. } = self;
        [messages, ready, delayed, unacknowledged, bytes, consumers]
    }
}

impl AddAssign for Figures {
    fn add_assign(&mut self, mut other: Self) {
        self.amounts().into_iter().zip(other.amounts()).for_each(|(sum, part)| *sum += *part);
        self.oldest_arrived = self.oldest_arrived.into_iter().chain(other.oldest_arrived).min();
        self.counts += other.counts;
        self.rates.enqueued += other.rates.enqueued;
        self.rates.delivered += other.rates.delivered;
        self.rates.acknowledged += other.rates.acknowledged;
    }
}

/// Subtracts the amounts and the counters. The oldest arrival and the rates of the result are not
/// meaningful.
impl SubAssign for Figures {
    fn sub_assign(&mut self, mut other: Self) {
        self.amounts().into_iter().zip(other.amounts()).for_each(|(sum, part)| *sum -= *part);
        self.counts -= other.counts;
    }
}

impl Rates {
    /// Computes the rates from two readings of the counters.
    pub(super) fn between(before: Tally, mut after: Tally, elapsed: Duration) -> Self {
        after -= before;
        let rate = |count| rate(count, elapsed);
        Self {
            enqueued: rate(after.enqueued),
            delivered: rate(after.delivered),
            acknowledged: rate(after.acknowledged),
        }
    }
}

/// Returns a count per second, rounded to three decimals.
pub(super) fn rate(count: u64, elapsed: Duration) -> f64 {
    (count as f64 / elapsed.as_secs_f64() * 1000.0).round() / 1000.0
}
