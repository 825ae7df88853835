//! A broker's right to speak for a journal that others could take over.

use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

/// While it holds, no other broker is serving the journal.
///
/// One that lapses may be renewed, and until then its broker says nothing to any client. One that
/// is revoked is gone for good.
#[derive(Default)]
pub struct LeaderLease {
    renewed: RwLock<Option<Moment>>,
    revoked: CancellationToken,
    cause: OnceLock<String>,
}

/// A reading of both clocks. The steady one stands still while a machine is suspended, and the
/// wall clock may be set back.
#[derive(Clone, Copy)]
pub struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

impl LeaderLease {
    /// How long a renewal lasts, and so how long a successor must wait.
    pub const LENGTH: Duration = Duration::from_secs(2);

    /// How often to look again at one that does not hold.
    pub const RECHECK: Duration = Duration::from_millis(50);

    pub fn holds(&self) -> bool {
        self.renewed.read().is_some_and(|renewed| renewed.elapsed() < Self::LENGTH)
    }

    /// Waits until it holds. False if it never will again.
    pub async fn held(&self) -> bool {
        while !self.holds() {
            if self.is_revoked() {
                return false;
            }
            tokio::time::sleep(Self::RECHECK).await;
        }
        true
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.is_cancelled()
    }

    /// Waits until it is revoked, and gives the first cause.
    pub async fn revoked(&self) -> &str {
        self.revoked.cancelled().await;
        self.cause.get().expect("it is set first")
    }

    pub fn revoke(&self, cause: impl ToString) {
        let mut renewed = self.renewed.write();
        *renewed = None;
        self.cause.get_or_init(|| cause.to_string());
        self.revoked.cancel();
    }

    /// Counts from when the proof was `asked` for, since its answer may have been long on the way.
    pub fn renew(&self, asked: Moment) {
        let mut renewed = self.renewed.write();
        *renewed = (!self.is_revoked()).then_some(asked);
    }

    /// Is cancelled when the lease is revoked.
    pub fn token(&self) -> CancellationToken {
        self.revoked.child_token()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lapses_by_either_clock_and_can_be_renewed() {
        let (lease, Moment(steady, wall)) = (LeaderLease::default(), Moment::now());
        assert!(!lease.holds());
        for old in
            [Moment(steady - LeaderLease::LENGTH, wall), Moment(steady, wall - LeaderLease::LENGTH)]
        {
            lease.renew(old);
            assert!(!lease.holds());
            lease.renew(Moment::now());
            assert!(lease.holds());
        }
    }

    #[test]
    fn a_late_answer_does_not_revive_one_that_is_revoked() {
        let lease = LeaderLease::default();
        lease.revoke("deposed");
        lease.renew(Moment::now());
        assert!(!lease.holds());
    }
}
