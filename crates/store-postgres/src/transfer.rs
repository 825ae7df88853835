//! What the tools need of a database: to read it as it stands, and to fill a new one.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::ballot::LeaderLock;
use super::keepalive::keep_alive;
use super::rows::Rows;
use super::session::Session;
use super::{Database, Fault, PostgresTerm, schema};
use ferrymq_store::Storage;
use ferrymq_store::{Error, JournalLocation, PendingJournal, Term};

impl JournalLocation for Database {
    fn snapshot(&self) -> Result<Option<Box<dyn Storage>>, Error> {
        let session = keep_alive(Session::open(self, CancellationToken::new())?);
        session.begin("ISOLATION LEVEL REPEATABLE READ, READ ONLY")?;
        Ok(schema::version(&session)?.map(|_| Box::new(Rows::read_only(session)) as _))
    }

    fn begin_new(&self) -> Result<(Box<dyn PendingJournal>, Box<dyn Storage>), Error> {
        let mut ballot = LeaderLock::new(Session::to_primary(self, Default::default())?, None)?;
        if !ballot.try_lock()? {
            return Err(ballot.session.error(Fault::InUse));
        }
        let term = PostgresTerm::begin(ballot)?;
        // This comes before the migration, so that a refused import leaves older tables as they are.
        let existing = Rows::read_only(Arc::clone(&term.session));
        if !existing.segments()?.is_empty() || existing.reach()?.is_some() {
            return Err(term.session.error(Fault::NotEmpty));
        }
        let storage = term.storage()?;
        term.session.begin("")?;
        Ok((Box::new(Import(term)), storage))
    }
}

/// A term whose writes are all one transaction. Until that commits, the database has no journal.
struct Import(PostgresTerm);

impl PendingJournal for Import {
    fn commit(self: Box<Self>) -> Result<(), Error> {
        self.0.session.run("COMMIT")
    }
}
