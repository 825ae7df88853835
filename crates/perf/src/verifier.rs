//! Verifies each received message for duplication, order and routing, and records its latency.

use std::collections::VecDeque;

use hdrhistogram::Histogram;

use super::payload::Stamp;
use super::routing::Routing;
use super::{Error, Options};

/// How early a delayed message may arrive. A broker times delays on a coarser clock than the
/// generator's.
const DELAY_TOLERANCE_MICROS: u64 = 50_000;

/// An intact message, and the subscription that received it.
#[derive(Clone, Copy)]
pub(super) struct ReceivedMessage {
    pub(super) subscription: u32,
    pub(super) stamp: Stamp,
}

/// The scope within which one producer's messages must stay in order.
#[derive(Clone, Copy)]
enum Order {
    PerSubscription,
    PerKey,
    /// Order is not checked. Delayed messages, and replies from competing responders, may overtake
    /// each other.
    Unchecked,
}

/// The record of all messages that a run has received.
pub(super) struct Verifier {
    routing: Routing,
    order: Order,
    delay_micros: u64,
    /// How many times each message should arrive (`--repeat`), and how far apart.
    occurrences: u32,
    period_micros: u64,
    /// The last sequence number that the queue should have dropped.
    dropped: u64,
    producers: Vec<ProducerHistory>,
    /// The latency of each message in microseconds, without any delivery delay.
    pub(super) latency: Histogram<u64>,
    /// The time in microseconds between consecutive reads that contained messages.
    pub(super) gaps: Histogram<u64>,
    pub(super) first_arrival: Option<u64>,
    pub(super) last_arrival: u64,
}

/// The messages that have been received from one producer.
#[derive(Clone, Default)]
struct ProducerHistory {
    /// The sequence numbers received. A fan-out has one set for each subscription, and any other
    /// run has a single set. With `--repeat`, there are that many sets for each occurrence.
    seen: Vec<SequenceSet>,
    /// The last sequence number received, indexed by subscription or by key.
    latest: Vec<u64>,
}

impl Verifier {
    pub(super) fn new(options: &Options) -> Self {
        let competing_responders = options.reply_to.is_some() && options.all_subscriptions() > 1;
        let order = if options.delay.is_some() || competing_responders {
            Order::Unchecked
        } else if options.groups || options.order_by_key {
            Order::PerKey
        } else {
            Order::PerSubscription
        };
        Self {
            routing: Routing::new(options),
            order,
            delay_micros: options.delay.map_or(0, |delay| delay.as_micros() as u64),
            occurrences: options.occurrences(),
            period_micros: options.period.map_or(0, |period| period.as_micros() as u64),
            dropped: options.dropped.unwrap_or(0),
            producers: vec![ProducerHistory::default(); options.producers.into()],
            latency: histogram(),
            gaps: histogram(),
            first_arrival: None,
            last_arrival: 0,
        }
    }

    /// Checks and records a message that arrived at `now`. No producer has sent more than `sent`
    /// messages.
    #[inline]
    pub(super) fn check(
        &mut self,
        message: ReceivedMessage,
        now: u64,
        sent: u64,
    ) -> Result<(), Error> {
        let ReceivedMessage { subscription, stamp } = message;
        let history = self.producers.get_mut(usize::from(stamp.producer));
        let history = history.filter(|_| (1..=sent).contains(&stamp.sequence));
        let history = history.ok_or(Error::Altered)?;
        if !self.routing.allows(stamp.sequence, subscription) {
            return Err(Error::Misrouted(stamp, subscription));
        }
        if stamp.sequence <= self.dropped {
            return Err(Error::NotDropped(stamp));
        }
        let first_set = self.routing.copy_for(subscription) * self.occurrences;
        let occurrence = (0..self.occurrences)
            .find(|index| slot(&mut history.seen, first_set + index).insert(stamp.sequence))
            .ok_or(Error::Repeated(stamp))?;
        match self.order {
            Order::PerSubscription => history.advance(subscription, stamp)?,
            Order::PerKey => history.advance(self.routing.key(stamp.sequence), stamp)?,
            Order::Unchecked => {}
        }
        let delay = self.delay_micros + u64::from(occurrence) * self.period_micros;
        if now.saturating_sub(stamp.sent_at) + DELAY_TOLERANCE_MICROS < delay {
            return Err(Error::Early(stamp));
        }
        Ok(())
    }

    /// Records the latencies of the messages that one read returned at `now`.
    pub(super) fn time(&mut self, messages: &[ReceivedMessage], now: u64) {
        for batch in messages.chunk_by(|one, next| one.stamp.sent_at == next.stamp.sent_at) {
            let latency = now.saturating_sub(batch[0].stamp.sent_at + self.delay_micros);
            self.latency
                .record_n(latency, batch.len() as u64)
                .expect("an auto-resizing histogram accepts any value");
        }
        if self.first_arrival.is_some() {
            self.gaps
                .record(now.saturating_sub(self.last_arrival))
                .expect("an auto-resizing histogram accepts any value");
        }
        self.first_arrival.get_or_insert(now);
        self.last_arrival = self.last_arrival.max(now);
    }
}

fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("a histogram supports three significant digits")
}

impl ProducerHistory {
    fn advance(&mut self, scope: u32, stamp: Stamp) -> Result<(), Error> {
        let latest = slot(&mut self.latest, scope);
        if stamp.sequence < *latest {
            return Err(Error::Reordered(stamp, *latest));
        }
        *latest = stamp.sequence;
        Ok(())
    }
}

fn slot<T: Default>(slots: &mut Vec<T>, index: u32) -> &mut T {
    let index = index as usize;
    if index >= slots.len() {
        slots.resize_with(index + 1, T::default);
    }
    &mut slots[index]
}

/// A set of sequence numbers, which needs no memory while they are inserted in order.
#[derive(Clone, Default)]
struct SequenceSet {
    /// Every number up to and including this one is in the set.
    contiguous: u64,
    /// A bitmap of the numbers after `contiguous`. It is empty while messages arrive in order.
    words: VecDeque<u64>,
}

impl SequenceSet {
    /// Inserts `sequence`, and returns whether it was new.
    #[inline]
    fn insert(&mut self, sequence: u64) -> bool {
        let Some(position) = sequence.checked_sub(self.contiguous + 1) else { return false };
        if position == 0 && self.words.is_empty() {
            self.contiguous = sequence;
            return true;
        }
        let (index, bit) = ((position / 64) as usize, 1 << (position % 64));
        if index >= self.words.len() {
            self.words.resize(index + 1, 0);
        }
        let is_new = self.words[index] & bit == 0;
        self.words[index] |= bit;
        while self.words.pop_front_if(|word| *word == u64::MAX).is_some() {
            self.contiguous += 64;
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks pairs of subscription and sequence number, and returns the first error.
    fn first_error(words: &str, messages: impl IntoIterator<Item = (u32, u64)>) -> Option<String> {
        let mut verifier = Verifier::new(&Options::from_words(words));
        messages.into_iter().find_map(|(subscription, sequence)| {
            let stamp = Stamp { producer: 0, sequence, sent_at: 0 };
            let outcome = verifier.check(ReceivedMessage { subscription, stamp }, 1_000_000, 1000);
            outcome.err().map(|error| error.to_string())
        })
    }

    #[test]
    fn a_repeat_is_noticed_long_after_and_on_another_consumer() {
        let messages = (1..=200).map(|sequence| (0, sequence)).chain([(1, 3)]);
        assert!(
            first_error("--consumers 2", messages).unwrap().contains("3 of producer 0 was rep")
        );
    }

    #[test]
    fn competing_consumers_keep_order_each_for_itself() {
        assert_eq!(first_error("--consumers 2", [(0, 2), (1, 1), (0, 3)]), None);
        assert!(first_error("--consumers 2", [(0, 2), (0, 1)]).unwrap().contains("reordered"));
    }

    #[test]
    fn groups_keep_order_across_consumers() {
        let words = "--consumers 2 --groups --keys 2";
        assert_eq!(first_error(words, [(0, 2), (0, 1)]), None);
        assert!(first_error(words, [(0, 3), (1, 1)]).unwrap().contains("reordered"));
    }

    #[test]
    fn a_fan_out_gives_each_subscription_one_copy() {
        let words = "--consumers 2 --fan-out";
        assert_eq!(first_error(words, [(0, 1), (1, 1)]), None);
        assert!(first_error(words, [(1, 1), (1, 1)]).unwrap().contains("repeated"));
    }

    #[test]
    fn a_subscription_gets_its_own_key_only() {
        let words = "--consumers 2 --keys 2 --to {key}";
        assert_eq!(first_error(words, [(1, 1), (0, 2)]), None);
        assert!(first_error(words, [(0, 1)]).unwrap().contains("misrouted"));
    }

    #[test]
    fn delayed_messages_come_in_any_order_but_not_early() {
        assert_eq!(first_error("--delay 1", [(0, 2), (0, 1)]), None);
        assert!(first_error("--delay 2", [(0, 1)]).unwrap().contains("before its delay"));
    }

    #[test]
    fn a_scheduled_message_comes_neither_too_often_nor_too_soon() {
        let words = "--delay 0.1 --repeat 2 --period 0.1";
        assert_eq!(first_error(words, [(0, 1), (0, 1), (0, 2), (0, 1)]), None);
        assert!(first_error(words, [(0, 1); 4]).unwrap().contains("repeated"));
        let slow = "--delay 0.1 --repeat 2 --period 0.6";
        assert_eq!(first_error(slow, [(0, 1); 2]), None);
        assert!(first_error(slow, [(0, 1); 3]).unwrap().contains("before its delay"));
    }

    #[test]
    fn order_by_key_lets_only_different_keys_overtake() {
        let words = "--order-by-key --keys 2";
        assert_eq!(first_error(words, [(0, 2), (0, 1)]), None);
        assert!(first_error(words, [(0, 3), (0, 1)]).unwrap().contains("reordered"));
    }

    #[test]
    fn a_message_that_was_never_sent_is_altered() {
        for sequence in [0, 1001] {
            assert!(first_error("", [(0, sequence)]).unwrap().contains("altered"));
        }
    }
}
