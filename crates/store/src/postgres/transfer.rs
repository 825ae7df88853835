//! What the tools need of a database: to read it as it stands, and to fill a new one.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::ballot::LeaderLock;
use super::keepalive::keep_alive;
use super::rows::Rows;
use super::session::Session;
use super::{Database, Fault, Term, schema};
use crate::Error;
use crate::storage::Storage;

/// The journal at one moment, whether or not a broker is using it. `None` if there are no tables.
pub(crate) fn snapshot(database: &Database) -> Result<Option<Box<dyn Storage>>, Error> {
    let session = keep_alive(Session::open(database, CancellationToken::new())?);
    session.begin("ISOLATION LEVEL REPEATABLE READ, READ ONLY")?;
    Ok(schema::version(&session)?.map(|_| Box::new(Rows::read_only(session)) as _))
}

/// A term that is one transaction. Unless it is finished, the database still has no journal.
pub(crate) struct Import(Term);

impl Import {
    pub(crate) fn begin(database: &Database) -> Result<(Self, Box<dyn Storage>), Error> {
        let mut ballot = LeaderLock::new(Session::to_primary(database, Default::default())?, None)?;
        if !ballot.try_lock()? {
            return Err(ballot.session.error(Fault::InUse));
        }
        let term = Term::begin(ballot)?;
        // This comes before the migration, so that a refused import leaves older tables as they are.
        let existing = Rows::read_only(Arc::clone(&term.session));
        if !existing.segments()?.is_empty() || existing.reach()?.is_some() {
            return Err(term.session.error(Fault::NotEmpty));
        }
        let storage = term.storage()?;
        term.session.begin("")?;
        Ok((Self(term), storage))
    }

    pub(crate) fn finish(self) -> Result<(), Error> {
        self.0.session.run("COMMIT")
    }
}
