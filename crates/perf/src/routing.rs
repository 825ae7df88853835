//! Which subscriptions should get which messages.

use super::Options;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pattern {
    /// Any one subscription gets each message.
    Competing,
    /// Every subscription gets each message.
    FanOut,
    /// Subscription n gets the messages with key n. Nobody gets the other keys.
    ByKey,
}

#[derive(Clone, Copy)]
pub(super) struct Routing {
    pattern: Pattern,
    keys: u64,
    subscriptions: u64,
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
        }
    }

    /// Key 0 ends each round, so a run of whole rounds ends on a message that someone awaits.
    pub(super) fn key(self, sequence: u64) -> u32 {
        (sequence % self.keys) as u32
    }

    pub(super) fn allows(self, sequence: u64, subscription: u32) -> bool {
        self.pattern != Pattern::ByKey || self.key(sequence) == subscription
    }

    /// The most deliveries that one message calls for.
    pub(super) fn copies(self) -> u64 {
        if self.pattern == Pattern::FanOut { self.subscriptions } else { 1 }
    }

    /// Which of a message's copies `subscription` gets.
    pub(super) fn copy_for(self, subscription: u32) -> u32 {
        if self.pattern == Pattern::FanOut { subscription } else { 0 }
    }

    /// The deliveries that a producer's first `sent` messages call for.
    pub(super) fn deliveries(self, sent: u64) -> u64 {
        if self.pattern == Pattern::ByKey {
            sent / self.keys * self.subscriptions + (sent % self.keys).min(self.subscriptions - 1)
        } else {
            sent * self.copies()
        }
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
