//! The leader lease: a broker's right to serve a journal that other brokers could take over.

use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

/// While the lease is valid, no other broker is serving the journal.
///
/// An expired lease can be renewed, and until then the broker must send nothing to any client. A
/// revoked lease can never be renewed.
pub struct LeaderLease {
    duration: Duration,
    renewed: RwLock<Option<ClockReading>>,
    revoked: CancellationToken,
    cause: OnceLock<String>,
}

/// A reading of both the monotonic clock and the wall clock. Neither is enough alone: the monotonic
/// clock stops while the machine is suspended, and the wall clock can be set back.
#[derive(Clone, Copy)]
pub struct ClockReading(Instant, SystemTime);

impl ClockReading {
    /// Reads both clocks.
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    /// Returns what both clocks read at an earlier `instant`.
    pub fn at(instant: Instant) -> Option<Self> {
        Some(Self(instant, SystemTime::now().checked_sub(instant.elapsed())?))
    }

    fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

impl LeaderLease {
    /// How often to check again whether an expired lease has been renewed.
    pub const RECHECK: Duration = Duration::from_millis(50);

    /// Creates a lease that is not valid yet. It stays valid for `duration` after each renewal,
    /// which is therefore how long the next leader must wait.
    pub fn new(duration: Duration) -> Self {
        let (renewed, revoked, cause) = Default::default();
        Self { duration, renewed, revoked, cause }
    }

    /// Returns whether the lease is valid now.
    pub fn is_valid(&self) -> bool {
        self.renewed.read().is_some_and(|renewed| renewed.elapsed() < self.duration)
    }

    /// Waits until the lease is valid. Returns false if it has been revoked.
    pub async fn wait_until_valid(&self) -> bool {
        while !self.is_valid() {
            if self.is_revoked() {
                return false;
            }
            tokio::time::sleep(Self::RECHECK).await;
        }
        true
    }

    /// Returns whether the lease has been revoked.
    pub fn is_revoked(&self) -> bool {
        self.revoked.is_cancelled()
    }

    /// Waits until the lease is revoked, and returns the cause of the first revocation.
    pub async fn revoked(&self) -> &str {
        self.revoked.cancelled().await;
        self.cause.get().expect("a revoked lease has a cause")
    }

    /// Ends the lease permanently.
    pub fn revoke(&self, cause: impl ToString) {
        let mut renewed = self.renewed.write();
        *renewed = None;
        self.cause.get_or_init(|| cause.to_string());
        self.revoked.cancel();
    }

    /// Renews the lease, unless it has been revoked. The new period starts at `requested_at`, when the
    /// broker asked the store to confirm its leadership, because the reply may have been delayed.
    pub fn renew(&self, requested_at: ClockReading) {
        let mut renewed = self.renewed.write();
        *renewed = (!self.is_revoked()).then_some(requested_at);
    }

    /// Returns a token that is cancelled when the lease is revoked.
    pub fn token(&self) -> CancellationToken {
        self.revoked.child_token()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DURATION: Duration = Duration::from_secs(2);

    #[test]
    fn a_lease_expires_by_either_clock_and_can_be_renewed() {
        let (lease, ClockReading(monotonic, wall)) =
            (LeaderLease::new(DURATION), ClockReading::now());
        assert!(!lease.is_valid());
        for old in
            [ClockReading(monotonic - DURATION, wall), ClockReading(monotonic, wall - DURATION)]
        {
            lease.renew(old);
            assert!(!lease.is_valid());
            lease.renew(ClockReading::now());
            assert!(lease.is_valid());
        }
    }

    #[test]
    fn a_late_renewal_does_not_revive_a_revoked_lease() {
        let lease = LeaderLease::new(DURATION);
        lease.revoke("deposed");
        lease.renew(ClockReading::now());
        assert!(!lease.is_valid());
    }
}
