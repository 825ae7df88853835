//! Keeps the writer awake between batches, for as long as that pays.
//!
//! A sender that waits for each confirmation is soon back, and to put the writer to sleep and wake
//! it again can take 50 µs: on a fast disk, half as long as the sync.

use std::thread;
use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(200);

/// Where watching never pays, it is tried once in this many waits.
const MAX_PENALTY: u32 = 1024;

#[derive(Default)]
pub(super) struct AdaptiveSpin {
    /// How many waits to sleep through before watching again.
    skips: u32,
    /// Doubles each time that watching is in vain, and falls by an eighth each time that it is not.
    penalty: u32,
}

impl AdaptiveSpin {
    /// Returns when `has_work`, or when it is time to sleep. Other threads may run meanwhile.
    pub(super) fn keep(&mut self, has_work: impl Fn() -> bool) {
        if has_work() || !self.take_turn() {
            return;
        }
        let until = Instant::now() + LONGEST;
        loop {
            thread::yield_now();
            // A yield that overran is a miss even if work came: a sleeper would have run sooner.
            let is_in_time = Instant::now() < until;
            if !is_in_time || has_work() {
                return self.learn(is_in_time);
            }
        }
    }

    /// Whether this wait is one to watch through.
    fn take_turn(&mut self) -> bool {
        let is_due = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        is_due
    }

    fn learn(&mut self, has_paid: bool) {
        if has_paid {
            self.penalty -= self.penalty.div_ceil(8);
        } else {
            self.skips = self.penalty;
            self.penalty = (2 * (self.penalty + 1)).min(MAX_PENALTY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 10,000 waits it watches, if the work comes in time for those that `pays`.
    fn watches(vigil: &mut AdaptiveSpin, pays: impl Fn(u32) -> bool) -> usize {
        let mut watches = 0;
        for wait in 0..10_000 {
            if vigil.take_turn() {
                vigil.learn(pays(wait));
                watches += 1;
            }
        }
        watches
    }

    #[test]
    fn it_gives_up_on_a_slow_sender_and_returns_for_a_quick_one() {
        let mut vigil = AdaptiveSpin::default();
        assert!(watches(&mut vigil, |_| false) < 25);
        assert!(watches(&mut vigil, |_| true) >= 10_000 - MAX_PENALTY as usize);
    }

    #[test]
    fn it_gives_up_if_work_is_late_every_other_time() {
        assert!(watches(&mut AdaptiveSpin::default(), |wait| wait % 2 == 0) < 100);
    }

    #[test]
    fn a_watch_that_sees_nothing_ends_and_counts_as_a_miss() {
        let mut vigil = AdaptiveSpin::default();
        vigil.keep(|| true);
        assert_eq!(vigil.penalty, 0);
        vigil.keep(|| false);
        assert!(vigil.penalty > 0);
    }

    #[test]
    fn a_rare_pause_does_not_put_it_off_even_after_many_misses() {
        let mut vigil = AdaptiveSpin { skips: 0, penalty: MAX_PENALTY };
        assert_eq!(watches(&mut vigil, |wait| wait % 50 < 49), 10_000);
    }
}
