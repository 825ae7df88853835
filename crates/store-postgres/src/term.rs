//! One broker's time as the active one.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::ballot::LeaderLock;
use super::keepalive::keep_alive;
use super::rows::{Rows, Writing};
use super::schema;
use super::session::Session;
use super::sweeper::Sweeper;
use ferrymq_store::Storage;
use ferrymq_store::{BrokerRegistry, Error, Term};
use ferrymq_store::{LeaderLease, Moment};

const RENEW_EVERY: Duration = Duration::from_millis(400);

/// What a successor waits beyond a lease's length, for clocks that run at different rates.
const MARGIN: Duration = Duration::from_millis(100);

/// Holds the lock until it is dropped, or its lease is revoked.
pub(crate) struct PostgresTerm {
    /// It does not hold until the last broker's must have lapsed.
    lease: Arc<LeaderLease>,
    roster: BrokerRegistry,
    pub(super) session: Arc<Session>,
    epoch: i64,
    sweeper: Sweeper,
    keeper: Option<JoinHandle<()>>,
}

/// Renews the lease for as long as the database says that the lock is ours.
struct LeaseRenewer {
    ballot: LeaderLock,
    epoch: i64,
    lease: Arc<LeaderLease>,
    roster: BrokerRegistry,
    /// From when no earlier lease can hold.
    alone_from: Instant,
}

impl PostgresTerm {
    /// `ballot` has just taken the lock.
    pub(super) fn begin(mut ballot: LeaderLock) -> Result<Self, Error> {
        // The last broker may have lost the lock without hearing of it, as when the server restarts.
        // It renewed its lease no later than now.
        let locked = Instant::now();
        let (epoch, had_resigned) = ballot.fence()?;
        let alone_from = if had_resigned { locked } else { locked + LeaderLease::LENGTH + MARGIN };

        let (lease, roster) = (Arc::new(LeaderLease::default()), BrokerRegistry::default());
        let session = keep_alive(ballot.enlist(lease.token())?);
        let sweeper = Sweeper::start(ballot.enlist(lease.token())?, epoch, Arc::clone(&lease));
        ballot.session.waiter.abandoned = lease.token();
        let keeper = LeaseRenewer {
            ballot,
            epoch,
            lease: lease.clone(),
            roster: roster.clone(),
            alone_from,
        };
        let keeper = Some(thread::spawn(|| keeper.run()));
        Ok(Self { lease, roster, session, epoch, sweeper, keeper })
    }
}

impl Term for PostgresTerm {
    fn lease(&self) -> Arc<LeaderLease> {
        Arc::clone(&self.lease)
    }

    fn registry(&self) -> BrokerRegistry {
        Arc::clone(&self.roster)
    }

    /// Migrates older tables first.
    fn storage(&self) -> Result<Box<dyn Storage>, Error> {
        schema::migrate(&self.session)?;
        let writing = Writing::new(&self.session, self.epoch, self.sweeper.clone())?;
        Ok(Box::new(Rows::writable(Arc::clone(&self.session), writing)))
    }
}

impl Drop for PostgresTerm {
    fn drop(&mut self) {
        self.lease.revoke("the broker has resigned");
        let _ = self.keeper.take().map(JoinHandle::join);
    }
}

impl LeaseRenewer {
    fn run(mut self) {
        let Err(error) = self.keep();
        self.lease.revoke(error);
        if Instant::now() >= self.alone_from {
            self.ballot.resign(self.epoch);
        }
    }

    fn keep(&mut self) -> Result<Infallible, Error> {
        self.ballot.session.rest(self.alone_from.saturating_duration_since(Instant::now()))?;
        loop {
            let asked = Moment::now();
            let others = self.ballot.confirm(self.epoch)?;
            *self.roster.write() = others;
            self.lease.renew(asked);
            self.ballot.session.rest(RENEW_EVERY)?;
        }
    }
}
