//! The record of what arrived, and the checks on it.

use std::collections::VecDeque;

use hdrhistogram::Histogram;

use super::payload::Stamp;
use super::routing::Routing;
use super::{Error, Options};

/// A broker times a delay on a coarser clock than ours.
const DELAY_TOLERANCE_MICROS: u64 = 50_000;

/// An intact message, and the subscription that it came to.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) subscription: u32,
    pub(super) stamp: Stamp,
}

/// Among which messages a producer's order must hold.
#[derive(Clone, Copy)]
enum Order {
    PerSubscription,
    PerGroup,
    /// Delayed messages, and replies from competing responders, may overtake each other.
    Unpromised,
}

pub(super) struct Ledger {
    routing: Routing,
    order: Order,
    delay_micros: u64,
    producers: Vec<Account>,
    /// In microseconds, less the delay.
    pub(super) latency: Histogram<u64>,
    /// The microseconds from one read that brought messages to the next.
    pub(super) gaps: Histogram<u64>,
    pub(super) first_arrival: Option<u64>,
    pub(super) last_arrival: u64,
}

/// What arrived from one producer.
#[derive(Clone, Default)]
struct Account {
    /// By copy.
    seen: Vec<SequenceSet>,
    /// The last sequence number, by subscription or by group.
    latest: Vec<u64>,
}

impl Ledger {
    pub(super) fn new(options: &Options) -> Self {
        let competing_responders = options.reply_to.is_some() && options.all_subscriptions() > 1;
        let order = if options.delay.is_some() || competing_responders {
            Order::Unpromised
        } else if options.groups {
            Order::PerGroup
        } else {
            Order::PerSubscription
        };
        Self {
            routing: Routing::new(options),
            order,
            delay_micros: options.delay.map_or(0, |delay| delay.as_micros() as u64),
            producers: vec![Account::default(); options.producers.into()],
            latency: histogram(),
            gaps: histogram(),
            first_arrival: None,
            last_arrival: 0,
        }
    }

    /// Enters a message that arrived at `now`, when no producer had sent more than `sent`.
    #[inline]
    pub(super) fn check(&mut self, arrival: Arrival, now: u64, sent: u64) -> Result<(), Error> {
        let Arrival { subscription, stamp } = arrival;
        let account = self.producers.get_mut(usize::from(stamp.producer));
        let account = account.filter(|_| (1..=sent).contains(&stamp.sequence));
        let account = account.ok_or(Error::Altered)?;
        if !self.routing.allows(stamp.sequence, subscription) {
            return Err(Error::Misrouted(stamp, subscription));
        }
        if !slot(&mut account.seen, self.routing.copy_for(subscription)).insert(stamp.sequence) {
            return Err(Error::Repeated(stamp));
        }
        match self.order {
            Order::PerSubscription => account.advance(subscription, stamp)?,
            Order::PerGroup => account.advance(self.routing.key(stamp.sequence), stamp)?,
            Order::Unpromised => {}
        }
        if now.saturating_sub(stamp.sent_at) + DELAY_TOLERANCE_MICROS < self.delay_micros {
            return Err(Error::Early(stamp));
        }
        Ok(())
    }

    /// Counts in the figures all that one read brought at `now`.
    pub(super) fn time(&mut self, arrivals: &[Arrival], now: u64) {
        for batch in arrivals.chunk_by(|one, next| one.stamp.sent_at == next.stamp.sent_at) {
            let latency = now.saturating_sub(batch[0].stamp.sent_at + self.delay_micros);
            self.latency.record_n(latency, batch.len() as u64).expect("it grows to fit");
        }
        if self.first_arrival.is_some() {
            self.gaps.record(now.saturating_sub(self.last_arrival)).expect("it grows to fit");
        }
        self.first_arrival.get_or_insert(now);
        self.last_arrival = self.last_arrival.max(now);
    }
}

fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are within the supported precision")
}

impl Account {
    fn advance(&mut self, lane: u32, stamp: Stamp) -> Result<(), Error> {
        let latest = slot(&mut self.latest, lane);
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

/// The sequence numbers that have been seen.
#[derive(Clone, Default)]
struct SequenceSet {
    /// All up to this one have.
    unbroken: u64,
    /// A bit for each that follows. There are none while messages come in order.
    words: VecDeque<u64>,
}

impl SequenceSet {
    /// Returns whether `sequence` is new.
    #[inline]
    fn insert(&mut self, sequence: u64) -> bool {
        let Some(position) = sequence.checked_sub(self.unbroken + 1) else { return false };
        if position == 0 && self.words.is_empty() {
            self.unbroken = sequence;
            return true;
        }
        let (index, bit) = ((position / 64) as usize, 1 << (position % 64));
        if index >= self.words.len() {
            self.words.resize(index + 1, 0);
        }
        let is_new = self.words[index] & bit == 0;
        self.words[index] |= bit;
        while self.words.pop_front_if(|word| *word == u64::MAX).is_some() {
            self.unbroken += 64;
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records pairs of subscription and sequence number, and returns the first complaint.
    fn complaint(words: &str, arrivals: impl IntoIterator<Item = (u32, u64)>) -> Option<String> {
        let mut ledger = Ledger::new(&Options::from_words(words));
        arrivals.into_iter().find_map(|(subscription, sequence)| {
            let stamp = Stamp { producer: 0, sequence, sent_at: 0 };
            let outcome = ledger.check(Arrival { subscription, stamp }, 1_000_000, 1000);
            outcome.err().map(|error| error.to_string())
        })
    }

    #[test]
    fn a_repeat_is_noticed_long_after_and_on_another_consumer() {
        let arrivals = (1..=200).map(|sequence| (0, sequence)).chain([(1, 3)]);
        assert!(complaint("--consumers 2", arrivals).unwrap().contains("3 of producer 0 was rep"));
    }

    #[test]
    fn competing_consumers_keep_order_each_for_itself() {
        assert_eq!(complaint("--consumers 2", [(0, 2), (1, 1), (0, 3)]), None);
        assert!(complaint("--consumers 2", [(0, 2), (0, 1)]).unwrap().contains("reordered"));
    }

    #[test]
    fn groups_keep_order_across_consumers() {
        let words = "--consumers 2 --groups --keys 2";
        assert_eq!(complaint(words, [(0, 2), (0, 1)]), None);
        assert!(complaint(words, [(0, 3), (1, 1)]).unwrap().contains("reordered"));
    }

    #[test]
    fn a_fan_out_gives_each_subscription_one_copy() {
        let words = "--consumers 2 --fan-out";
        assert_eq!(complaint(words, [(0, 1), (1, 1)]), None);
        assert!(complaint(words, [(1, 1), (1, 1)]).unwrap().contains("repeated"));
    }

    #[test]
    fn a_subscription_gets_its_own_key_only() {
        let words = "--consumers 2 --keys 2 --to {key}";
        assert_eq!(complaint(words, [(1, 1), (0, 2)]), None);
        assert!(complaint(words, [(0, 1)]).unwrap().contains("misrouted"));
    }

    #[test]
    fn delayed_messages_come_in_any_order_but_not_early() {
        assert_eq!(complaint("--delay 1", [(0, 2), (0, 1)]), None);
        assert!(complaint("--delay 2", [(0, 1)]).unwrap().contains("before its delay"));
    }

    #[test]
    fn a_message_that_was_never_sent_is_altered() {
        for sequence in [0, 1001] {
            assert!(complaint("", [(0, sequence)]).unwrap().contains("altered"));
        }
    }
}
