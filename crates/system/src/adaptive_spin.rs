//! Adaptive spinning, which keeps a thread awake between two pieces of work while that saves time.
//!
//! A client that waits for each answer sends its next request soon afterwards. Parking a thread and
//! waking it again can take 50 µs, which on a fast disk is half as long as a sync.

use std::thread;
use std::time::{Duration, Instant};

const MAX_SPIN: Duration = Duration::from_micros(200);

/// If spinning never finds work, it is still tried once in this many waits.
const MAX_PENALTY: u32 = 1024;

/// Remembers how often spinning has found work, and spins only while it usually does.
#[derive(Default)]
pub struct AdaptiveSpin {
    /// How many more waits go straight to sleep before spinning is tried again.
    skips: u32,
    /// The number of waits to skip after the next miss. It doubles after each spin that finds no
    /// work, and falls by an eighth after each spin that does.
    penalty: u32,
}

impl AdaptiveSpin {
    /// Spins until `has_work` returns true or it is time to sleep. It yields to other threads
    /// meanwhile.
    pub fn spin_until(&mut self, mut has_work: impl FnMut() -> bool) {
        if has_work() || !self.should_spin() {
            return;
        }
        let until = Instant::now() + MAX_SPIN;
        loop {
            thread::yield_now();
            // A yield that overran the deadline is a miss even if work has arrived, because a
            // sleeping thread would have been woken sooner.
            let is_in_time = Instant::now() < until;
            if !is_in_time || has_work() {
                return self.record_outcome(is_in_time);
            }
        }
    }

    /// Returns whether to spin during this wait.
    fn should_spin(&mut self) -> bool {
        let is_due = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        is_due
    }

    fn record_outcome(&mut self, found_work: bool) {
        if found_work {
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

    /// Returns in how many of 10,000 waits the thread spins. `is_on_time` says in which waits the work
    /// arrives in time.
    fn spins(spin: &mut AdaptiveSpin, is_on_time: impl Fn(u32) -> bool) -> usize {
        let mut spins = 0;
        for wait in 0..10_000 {
            if spin.should_spin() {
                spin.record_outcome(is_on_time(wait));
                spins += 1;
            }
        }
        spins
    }

    #[test]
    fn spinning_stops_for_a_slow_sender_and_resumes_for_a_fast_one() {
        let mut spin = AdaptiveSpin::default();
        assert!(spins(&mut spin, |_| false) < 25);
        assert!(spins(&mut spin, |_| true) >= 10_000 - MAX_PENALTY as usize);
    }

    #[test]
    fn spinning_stops_if_work_is_late_every_other_time() {
        assert!(spins(&mut AdaptiveSpin::default(), |wait| wait % 2 == 0) < 100);
    }

    #[test]
    fn a_spin_that_finds_no_work_ends_and_counts_as_a_miss() {
        let mut spin = AdaptiveSpin::default();
        spin.spin_until(|| true);
        assert_eq!(spin.penalty, 0);
        spin.spin_until(|| false);
        assert!(spin.penalty > 0);
    }

    #[test]
    fn a_rare_pause_does_not_stop_spinning_even_after_many_misses() {
        let mut spin = AdaptiveSpin { skips: 0, penalty: MAX_PENALTY };
        assert_eq!(spins(&mut spin, |wait| wait % 50 < 49), 10_000);
    }
}
