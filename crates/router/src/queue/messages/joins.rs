//! Makes a new queue wait for the consumers whose wildcards match it, which join it a moment later.
//!
//! Its first messages would otherwise go to whichever consumer came first, whatever its priority, or
//! be removed by a limit although a consumer had room for them.

use std::time::Duration;

use ferrymq_system::clock::{MonotonicTime, Now};
use foldhash::HashSet;

use super::Messages;

/// A new queue waits no longer than this for a connection that is stalled.
const MAX_WAIT: Duration = Duration::from_millis(250);

pub(super) struct AwaitedJoins {
    watches: HashSet<u64>,
    pub(super) until: MonotonicTime,
}

impl Messages {
    /// Stops dispatch and the limits until the consumers with these watches have joined.
    pub(in crate::queue) fn await_joins(&mut self, watches: HashSet<u64>, now: Now) {
        self.awaited_joins = Some(AwaitedJoins { watches, until: now.monotonic + MAX_WAIT }.into());
    }

    pub(in crate::queue) fn awaits_joins(&self) -> bool {
        self.awaited_joins.is_some()
    }

    pub(in crate::queue) fn record_join(&mut self, watch: u64) {
        self.awaited_joins.iter_mut().for_each(|joins| _ = joins.watches.remove(&watch));
    }

    /// Ends the wait if all have joined or the time is up, and returns whether it did.
    pub(super) fn end_wait_for_joins(&mut self, now: Now) -> bool {
        let is_over = |joins: &mut Box<AwaitedJoins>| {
            joins.watches.is_empty() || joins.until <= now.monotonic
        };
        self.awaited_joins.take_if(is_over).is_some()
    }
}
