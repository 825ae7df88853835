//! Works out which subscriptions should receive which messages.

use super::Options;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pattern {
    /// Exactly one of the subscriptions receives each message.
    Competing,
    /// Every subscription receives each message.
    FanOut,
    /// Subscription n receives the messages with key n. Messages with other keys are not delivered.
    ByKey,
}

#[derive(Clone, Copy)]
pub(super) struct Routing {
    pattern: Pattern,
    keys: u64,
    subscriptions: u64,
    occurrences: u64,
}

impl Routing {
    pub(super) fn new(options: &Options) -> Self {
        let pattern = if options.fan_out {
            Pattern::FanOut
        } else if options.subscribes_by_key() {
            Pattern::ByKey
        } else {
            Pattern::Competing
        };
        Self {
            pattern,
            keys: options.keys.into(),
            subscriptions: options.all_subscriptions().into(),
            occurrences: options.occurrences().into(),
        }
    }

    /// Returns a message's key. Key 0 comes last in each cycle of keys, so a run of whole cycles
    /// ends with a message that a subscription is waiting for.
    pub(super) fn key(self, sequence: u64) -> u32 {
        (sequence % self.keys) as u32
    }

    pub(super) fn allows(self, sequence: u64, subscription: u32) -> bool {
        self.pattern != Pattern::ByKey || self.key(sequence) == subscription
    }

    /// Returns the largest number of subscriptions that receive one message.
    pub(super) fn copies(self) -> u64 {
        if self.pattern == Pattern::FanOut { self.subscriptions } else { 1 }
    }

    /// Returns the index of the copy of a message that `subscription` receives.
    pub(super) fn copy_for(self, subscription: u32) -> u32 {
        if self.pattern == Pattern::FanOut { subscription } else { 0 }
    }

    /// Returns the number of deliveries that a producer's first `sent` messages cause.
    pub(super) fn deliveries(self, sent: u64) -> u64 {
        let once = if self.pattern == Pattern::ByKey {
            sent / self.keys * self.subscriptions + (sent % self.keys).min(self.subscriptions - 1)
        } else {
            sent * self.copies()
        };
        once * self.occurrences
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deliveries_by_key_are_the_messages_that_some_subscription_is_allowed() {
        for (keys, consumers) in [(1, 1), (5, 1), (5, 3), (5, 5)] {
            let words = format!("--to {{key}} --keys {keys} --consumers {consumers}");
            let routing = Routing::new(&Options::from_words(&words));
            let mut wanted = 0;
            for sequence in 1..20 {
                wanted += (0..consumers).filter(|&number| routing.allows(sequence, number)).count();
                assert_eq!(routing.deliveries(sequence), wanted as u64, "{words}: {sequence}");
            }
        }
    }
}
