//! Notices a peer that makes its connection hold memory or disk space, by reading or writing slowly.

use std::time::Duration;

use tokio::time::Instant;

/// A peer is slow for as long as it has not moved this many bytes.
const MIN_PROGRESS: usize = 1 << 20;

/// A peer that has been slow for this long may have its output spilled. It is then checked again at
/// the same interval.
const SPILL_AFTER: Duration = Duration::from_millis(250);

/// A peer that has been slow for this long is disconnected if others wait for what it holds.
const DISCONNECT_AFTER: Duration = Duration::from_secs(5);

/// Measures the progress of one peer, while its connection holds anything on its account.
#[derive(Default)]
pub(super) struct SlowPeerWatch(Option<Watch>);

struct Watch {
    since: Instant,
    moved: usize,
    next_check: Instant,
}

/// How slow a peer is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slowness {
    Brief,
    Lasting,
}

impl SlowPeerWatch {
    /// Records that bytes were read from the peer or written to it.
    #[inline]
    pub(super) fn record_progress(&mut self, bytes: usize) {
        self.0.take_if(|watch| {
            watch.moved += bytes;
            watch.moved >= MIN_PROGRESS
        });
    }

    /// Records that the connection holds nothing on the peer's account.
    #[inline]
    pub(super) fn stop(&mut self) {
        self.0 = None;
    }

    /// Records that the connection holds something, and returns how slow the peer is if it is time
    /// to act on that.
    pub(super) fn check(&mut self, now: Instant) -> Option<Slowness> {
        let watch =
            self.0.get_or_insert(Watch { since: now, moved: 0, next_check: now + SPILL_AFTER });
        (watch.next_check <= now).then(|| {
            watch.next_check = now + SPILL_AFTER;
            if now - watch.since < DISCONNECT_AFTER { Slowness::Brief } else { Slowness::Lasting }
        })
    }

    /// Returns when to call [`Self::check`] again.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0.as_ref().map(|watch| watch.next_check)
    }
}
