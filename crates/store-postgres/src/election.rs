//! Standing by: trying for the lock until this broker has it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::ballot::LeaderLock;
use super::session::Session;
use super::{Database, Fault, PostgresTerm};
use ferrymq_store::{BrokerAddress, Candidate, Error, SharedStore, Term};

/// A standby asks again and again, since one that waited inside a statement would hold up every
/// vacuum in the database, and would be given the lock even if it had frozen.
const TRY_EVERY: Duration = Duration::from_millis(200);

/// A broker that would like to be the active one.
struct PostgresCandidate {
    database: Database,
    contact: Option<BrokerAddress>,
    /// Once the settings have worked, a refusal is the database's trouble, and may pass.
    is_proven: AtomicBool,
}

impl SharedStore for Database {
    fn candidate(&self, contact: Option<BrokerAddress>) -> Arc<dyn Candidate> {
        Arc::new(PostgresCandidate { database: self.clone(), contact, is_proven: false.into() })
    }
}

impl Candidate for PostgresCandidate {
    fn campaign(
        &self,
        stop: &CancellationToken,
        on_standby: &dyn Fn(),
    ) -> Result<Box<dyn Term>, Error> {
        let session = Session::to_primary(&self.database, stop.clone())?;
        let mut ballot = LeaderLock::new(session, self.contact.clone())?;
        self.is_proven.store(true, Ordering::Relaxed);
        let mut on_standby = Some(on_standby);
        while !ballot.try_lock()? {
            if let Some(notify) = on_standby.take() {
                notify();
            }
            ballot.session.rest(TRY_EVERY)?;
        }
        Ok(Box::new(PostgresTerm::begin(ballot)?))
    }

    fn should_retry(&self, error: &Error) -> bool {
        match Fault::of(error) {
            None | Some(Fault::NewerFormat(_) | Fault::Migration(_)) => false,
            Some(fault) => self.is_proven.load(Ordering::Relaxed) || !fault.is_mistake(),
        }
    }
}
