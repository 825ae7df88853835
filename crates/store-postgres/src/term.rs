//! A broker's term as the leader, and the thread that renews its lease.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrymq_store::{BrokerRegistry, ClockReading, Error, LeaderLease, Storage, Term};

use super::cleaner::SegmentCleaner;
use super::connection::Connection;
use super::keepalive::keep_alive;
use super::leader_lock::LeaderLock;
use super::schema;
use super::storage::{PostgresStorage, WriteState};

const LEASE_DURATION: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(400);

/// How long a new leader waits beyond the lease's duration, to allow for clock drift.
const CLOCK_DRIFT_MARGIN: Duration = Duration::from_millis(100);

/// A term, which holds the leader lock until it is dropped or its lease is revoked.
pub(crate) struct PostgresTerm {
    /// The lease is not valid until the previous leader's lease must have expired.
    lease: Arc<LeaderLease>,
    registry: BrokerRegistry,
    pub(super) connection: Arc<Connection>,
    for_reads: Arc<Connection>,
    epoch: i64,
    cleaner: SegmentCleaner,
    renewer: Option<JoinHandle<()>>,
}

/// Renews the lease for as long as the database confirms that this broker is the leader.
struct LeaseRenewer {
    lock: LeaderLock,
    epoch: i64,
    lease: Arc<LeaderLease>,
    registry: BrokerRegistry,
    /// The time from which no earlier leader's lease can be valid.
    exclusive_from: Instant,
}

impl PostgresTerm {
    /// Begins a term. The caller has just acquired `lock`.
    pub(super) fn begin(mut lock: LeaderLock) -> Result<Self, Error> {
        // The previous leader may have lost the lock without knowing it, as when the server
        // restarts. Its last renewal was no later than now.
        let locked = Instant::now();
        let (epoch, had_resigned) = lock.fence()?;
        let exclusive_from =
            if had_resigned { locked } else { locked + LEASE_DURATION + CLOCK_DRIFT_MARGIN };

        let (lease, registry) =
            (Arc::new(LeaderLease::new(LEASE_DURATION)), BrokerRegistry::default());
        let connection = keep_alive(lock.open_worker_connection(lease.token())?);
        let for_reads = keep_alive(lock.open_worker_connection(lease.token())?);
        let cleaner = SegmentCleaner::start(
            lock.open_worker_connection(lease.token())?,
            epoch,
            Arc::clone(&lease),
        );
        lock.connection.waiter.cancel = lease.token();
        let renewer = LeaseRenewer {
            lock,
            epoch,
            lease: lease.clone(),
            registry: registry.clone(),
            exclusive_from,
        };
        let renewer = Some(thread::spawn(|| renewer.run()));
        Ok(Self { lease, registry, connection, for_reads, epoch, cleaner, renewer })
    }
}

impl Term for PostgresTerm {
    fn lease(&self) -> Arc<LeaderLease> {
        Arc::clone(&self.lease)
    }

    fn registry(&self) -> BrokerRegistry {
        Arc::clone(&self.registry)
    }

    /// Migrates any older tables, and then opens the storage.
    fn storage(&self) -> Result<Box<dyn Storage>, Error> {
        schema::migrate(&self.connection)?;
        let (cleaner, for_reads) = (self.cleaner.clone(), Arc::clone(&self.for_reads));
        let write_state = WriteState::new(&self.connection, self.epoch, cleaner, for_reads)?;
        Ok(Box::new(PostgresStorage::writable(Arc::clone(&self.connection), write_state)))
    }
}

impl Drop for PostgresTerm {
    fn drop(&mut self) {
        self.lease.revoke("the broker has resigned");
        let _ = self.renewer.take().map(JoinHandle::join);
    }
}

impl LeaseRenewer {
    fn run(mut self) {
        let Err(error) = self.renew_until_error();
        self.lease.revoke(error);
        if Instant::now() >= self.exclusive_from {
            self.lock.resign(self.epoch);
        }
    }

    fn renew_until_error(&mut self) -> Result<Infallible, Error> {
        self.lock
            .connection
            .sleep(self.exclusive_from.saturating_duration_since(Instant::now()))?;
        loop {
            let requested_at = ClockReading::now();
            let others = self.lock.verify(self.epoch)?;
            *self.registry.write() = others;
            self.lease.renew(requested_at);
            self.lock.connection.sleep(RENEW_EVERY)?;
        }
    }
}
