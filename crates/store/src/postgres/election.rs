//! Standing by: trying for the lock until this broker has it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::ballot::{BrokerAddress, LeaderLock};
use super::session::Session;
use super::{Database, Fault, Term};
use crate::Error;

/// A standby asks again and again, since one that waited inside a statement would hold up every
/// vacuum in the database, and would be given the lock even if it had frozen.
const TRY_EVERY: Duration = Duration::from_millis(200);

/// A broker that would like to be the active one.
#[derive(Clone)]
pub struct Candidate {
    database: Database,
    contact: Option<BrokerAddress>,
    /// Once the settings have worked, a refusal is the database's trouble, and may pass.
    is_proven: Arc<AtomicBool>,
}

impl Candidate {
    pub fn new(database: Database, contact: Option<BrokerAddress>) -> Self {
        Self { database, contact, is_proven: Arc::default() }
    }

    /// Returns once it is elected, the database fails, or `stop` is cancelled. Calls `stand_by` if
    /// another broker is active.
    pub fn campaign(
        &self,
        stop: &CancellationToken,
        stand_by: impl FnOnce(),
    ) -> Result<Term, Error> {
        let session = Session::to_primary(&self.database, stop.clone())?;
        let mut ballot = LeaderLock::new(session, self.contact.clone())?;
        self.is_proven.store(true, Ordering::Relaxed);
        let mut stand_by = Some(stand_by);
        while !ballot.try_lock()? {
            stand_by.take().into_iter().for_each(|tell| tell());
            ballot.session.rest(TRY_EVERY)?;
        }
        Term::begin(ballot)
    }

    /// Whether to campaign again after this has ended a campaign or a term.
    pub fn outlasts(&self, error: &Error) -> bool {
        match error {
            Error::Database { fault: Fault::NewerFormat(_) | Fault::Migration(_), .. } => false,
            Error::Database { fault, .. } => {
                self.is_proven.load(Ordering::Relaxed) || !fault.is_mistake()
            }
            _ => false,
        }
    }
}
