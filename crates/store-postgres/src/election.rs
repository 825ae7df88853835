//! The election: a standby broker polls for the leader lock until it gets it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrymq_store::{BrokerAddress, Candidate, Error, SharedStore, Term};
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::leader_lock::LeaderLock;
use super::{Database, DatabaseError, PostgresTerm};

/// How often a standby tries to take the lock. It polls because a statement that waited for the
/// lock would hold up every vacuum in the database, and would get the lock even if its broker had
/// frozen.
const TRY_EVERY: Duration = Duration::from_millis(200);

/// A broker that takes part in the election.
struct PostgresCandidate {
    database: Database,
    address: Option<BrokerAddress>,
    /// Whether the settings have worked once. After that, a refusal is treated as a temporary
    /// problem of the database and not as a misconfiguration.
    has_connected: AtomicBool,
}

impl SharedStore for Database {
    fn candidate(&self, address: Option<BrokerAddress>) -> Arc<dyn Candidate> {
        Arc::new(PostgresCandidate { database: self.clone(), address, has_connected: false.into() })
    }
}

impl Candidate for PostgresCandidate {
    fn campaign(
        &self,
        stop: &CancellationToken,
        on_standby: &dyn Fn(),
    ) -> Result<Box<dyn Term>, Error> {
        let connection = Connection::to_primary(&self.database, stop.clone())?;
        let mut lock = LeaderLock::new(connection, self.address.clone())?;
        self.has_connected.store(true, Ordering::Relaxed);
        let mut on_standby = Some(on_standby);
        while !lock.try_lock()? {
            if let Some(notify) = on_standby.take() {
                notify();
            }
            lock.connection.sleep(TRY_EVERY)?;
        }
        Ok(Box::new(PostgresTerm::begin(lock)?))
    }

    fn should_retry(&self, error: &Error) -> bool {
        match DatabaseError::of(error) {
            None | Some(DatabaseError::NewerFormat(_) | DatabaseError::Migration(_)) => false,
            Some(cause) => {
                self.has_connected.load(Ordering::Relaxed) || !cause.is_misconfiguration()
            }
        }
    }
}
